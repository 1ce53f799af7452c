"""The CSV format, with one line for each row. Spark's from_csv is not used, because it accepts malformed quotes.

A `LineParser` reads the usual lines of a large load, and the general parser in this module reads the others.
"""

from collections.abc import Sequence
from functools import partial
from string.templatelib import Template
from typing import Any

from ...errors import InvalidMappingError, format_list, format_suggestion
from ...sql.expressions import (
    bind_value,
    build_case,
    build_if,
    build_lambda,
    build_or,
    build_struct,
    build_transform,
    coalesce_strings,
)
from ...sql.types import STRINGS, DataType
from ..conversion import RECORD_TEXT
from ..fields import Field, format_path
from ..format_plan import FormatContext, FormatPlan
from ..layers import Layers
from ..precision import NUMERIC_TYPES
from ..row import ABSENT, PathError, RowBuilder, TypedExpression, format_label
from ..text import INVALID_TEXT
from .layout import LineLayout
from .line_parser import LineParser
from .numbers import NumberFormat

OPTIONS = ("fields", "delimiter", "quote", "charset", "null", "decimal", "thousands", "detect_header")

_COMMON_DELIMITERS = ",;\t|"
_MIN_COMPILED_RECORDS = 5000  # fewer are parsed faster than a second parser is planned


def build_plan(builder: RowBuilder, context: FormatContext, **format_options: Any) -> FormatPlan:
    layout = LineLayout.parse(builder.target, builder.value_fields, **format_options)
    dialect, number_format, names, header = layout.dialect, layout.number_format, layout.names, layout.header
    indexes = _match_fields(builder.value_fields, names)
    unmatched_fields = [field for field in builder.value_fields if field not in indexes]
    if unmatched_fields and not indexes:
        raise InvalidMappingError(
            f"No column of {builder.target.table} matches any of the fields {format_list(names)}.",
            'Correct fields in format_options, or set the field of each column: columns={"id": "$.order_id"}.',
        )

    def build_row(line: Template, all_cells: Template) -> Template:
        cells = {field: t"try_element_at({all_cells}, {index + 1})" for field, index in indexes.items()}
        sources = {field: _read_cell(cell, field.column.type, number_format) for field, cell in cells.items()}
        numeric_fields = [field for field in cells if field.column.type.name in NUMERIC_TYPES]
        reasons = [
            build_if(dialect.is_empty(line), "the value is empty"),
            layout.build_header_reason(all_cells),
            _build_structure_reason(line, all_cells, layout),
        ]
        labels = {field: format_label(field.column.name) for field in numeric_fields}
        errors: list[PathError] = []
        if builder.defers_column_errors:  # `where` can then skip a row with invalid separators in another column
            errors = [(t"concat({labels[key]}, {number_format.build_error(cells[key])})", [key]) for key in labels]
        else:
            reasons.append(number_format.build_reason({label: cells[field] for field, label in labels.items()}))
        return builder.build_row(dict.fromkeys(unmatched_fields, ABSENT) | sources, coalesce_strings(reasons), errors)

    sample = [dialect.parse_sample_value(value) for value in context.sample]
    lines = [cells for record in sample for cells in record if len(cells) == len(names)]
    row = bind_value(
        dialect.decode_value(), lambda line: bind_value(dialect.split_cells(line), partial(build_row, line))
    )
    layers = Layers()
    if lines and context.record_count >= _MIN_COMPILED_RECORDS:
        has_quotes = any(dialect.quote in value.decode(dialect.charset, "replace") for value in context.sample)
        parser = LineParser(builder, layout, indexes, lines, has_quotes=has_quotes)
        row, layers = coalesce_strings([parser.row, row]), parser.layers
    return FormatPlan(
        row,
        layers=layers.group_columns(),
        sampled_values={
            field.column.name: [cells[indexes[field]] for cells in lines] if field in indexes else []
            for field in builder.value_fields
        },
        unmatched_columns=[field.column.name for field in unmatched_fields],
        unused_keys=[name for index, name in enumerate(names) if index not in indexes.values()],
        settings=dialect.settings,
        split_expression=_build_split_expression(layout),
        sample_needs_splitting=any(
            len(record) != 1 or not "".join(record[0]).strip() or (header and header.matches_sample(record[0]))
            for record in sample
        ),
    )


def _match_fields(fields: Sequence[Field], names: Sequence[str]) -> dict[Field, int]:
    """Return the index of the cell that each column reads. A column without a path can be unmatched."""
    by_name = {name.lower(): index for index, name in enumerate(names)}
    indexes = {}
    for field in fields:
        step = field.path[0]
        index = step if isinstance(step, int) and step < len(names) else by_name.get(str(step).lower())
        if len(field.path) == 1 and index is not None:
            indexes[field] = index
        elif not field.has_default_path:
            raise InvalidMappingError(
                f"The path {format_path(field.path)} of {format_label(field.column.name)} is not one of the fields.",
                f"{format_suggestion(str(step), names)}The fields are: {format_list(names, 30)}.",
            )
    return indexes


def _read_cell(cell: Template, target: DataType, number_format: NumberFormat) -> TypedExpression:
    if target.name in STRINGS:
        return cell, RECORD_TEXT
    text = number_format.normalize_number(cell) if target.name in NUMERIC_TYPES else cell
    # A producer that quotes every cell writes a missing number as "".
    return build_if(t"trim({cell}) != ''", text), RECORD_TEXT


def _build_structure_reason(line: Template, cells: Template, layout: LineLayout) -> Template:
    dialect, field_count = layout.dialect, len(layout.names)
    hints = (
        (t"contains({line}, {delimiter})", f". If {delimiter!r} separates the fields, set delimiter to it")
        for delimiter in _COMMON_DELIMITERS
        if delimiter not in dialect.delimiter
    )
    hint, fields = build_case(hints, ""), f"fields with delimiter={dialect.delimiter!r}"
    malformed = (
        f"the value has a misplaced quote, or has several lines that are not all valid text of {field_count} {fields}"
    )
    wrong_count = ["the value has ", t"size({cells})", f" {fields}, not {field_count}"]
    branches = [
        (t"{cells} IS NULL", t"concat({malformed}, {hint})"),
        (t"NOT {layout.has_all_fields(cells)}", t"concat({wrong_count}, {hint})"),
    ]
    return build_case(branches)


def _build_split_expression(layout: LineLayout) -> Template:
    """Split a record into its lines, with NULL for an empty line or a header.

    A record is split only if every line has all fields. Otherwise a line break can be inside an unquoted field,
    and the line before it would load with that field truncated.
    """
    dialect, header = layout.dialect, layout.header

    def classify_line(line: Template) -> Template:
        def classify_cells(cells: Template) -> Template:
            is_skipped = build_or([dialect.is_empty(line), header.matches_cells(cells) if header else None])
            # Encoding would turn bytes that are invalid in the charset into valid ones.
            is_complete = t"{layout.has_all_fields(cells)} AND NOT contains({line}, {INVALID_TEXT})"
            return build_struct([("text", line), ("is_skipped", is_skipped), ("is_complete", is_complete)])

        return bind_value(dialect.split_cells(line), classify_cells)

    def encode_line(line: Template) -> Template:
        return build_if(t"NOT {line}.is_skipped", t"encode({line}.text, {dialect.charset})")

    def encode_lines(lines: Template) -> Template:
        is_valid = build_lambda(lambda line: t"{line}.is_skipped OR (size({lines}) > 1 AND {line}.is_complete)")
        return build_if(t"forall({lines}, {is_valid})", build_transform(lines, encode_line))

    lines = bind_value(dialect.decode_value(), dialect.split_lines)
    return bind_value(build_transform(lines, classify_line), encode_lines)
