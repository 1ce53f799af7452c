"""The CSV parser that Spark compiles. It reads the data lines whose cells have the forms of the sample."""

from collections.abc import Mapping, Sequence
from string.templatelib import Template

from ...sql.expressions import build_if, build_or
from ...sql.types import STRING, STRINGS
from ..fast_path import select_fast_path
from ..fields import Field
from ..layers import Layers, is_compiled
from ..precision import NUMERIC_TYPES
from ..row import ABSENT, RowBuilder, TypedExpression
from ..text import BYTE_ORDER_MARK, REPLACEMENT_CHARACTER
from .layout import LineLayout

_MIN_DIGIT_RATIO = 0.99


class LineParser:
    """`row` is NULL for a record that needs the general parser.

    :param indexes: the cell that each field reads
    :param lines: the cells of the sampled lines
    :param has_quotes: whether to read quoted cells, instead of leaving their lines to the general parser
    """

    def __init__(
        self,
        builder: RowBuilder,
        layout: LineLayout,
        indexes: Mapping[Field, int],
        lines: Sequence[Sequence[str]],
        *,
        has_quotes: bool,
    ) -> None:
        self.layers, self._layout, self._has_quotes = Layers(), layout, has_quotes
        self._bind, self._columns = self.layers.bind_column, list(zip(*lines, strict=True))
        line = self._bind(layout.dialect.decode_line())
        self._cells = self._bind(layout.dialect.split_raw_cells(line, has_quotes=has_quotes))
        self._fallback_conditions = [
            t"({layout.has_all_fields(self._cells)}) IS NOT TRUE",
            t"contains(array_join({self._cells}, ''), {REPLACEMENT_CHARACTER})",  # splitting replaces invalid bytes
            t"startswith({line}, {BYTE_ORDER_MARK})",
            t"({self._is_data(line)}) IS NOT TRUE",
        ]
        sources = dict.fromkeys(builder.value_fields, ABSENT)
        sources |= {field: self._convert_cell(field, index) for field, index in indexes.items()}
        needs_fallback = self._bind(t"{build_or(self._fallback_conditions)}")
        row = build_if(t"NOT {needs_fallback}", builder.build_row(sources, null_if_bad=True))
        self.row = self._bind(row) if is_compiled(row) else row

    def _read_cell(self, index: int) -> Template:
        cell = t"try_element_at({self._cells}, {index + 1})"
        return self._bind(self._layout.dialect.read_cell(cell, has_quotes=self._has_quotes))

    def _is_data(self, line: Template) -> Template:
        """Build a condition under which the line is neither empty nor a header."""
        header, is_filled = self._layout.header, t"NOT {self._layout.dialect.is_empty(line)}"
        if not header:
            return is_filled
        for index, cells in enumerate([] if header.has_numeric_name else self._columns):
            if sum("0" <= cell[:1] <= "9" for cell in cells) >= _MIN_DIGIT_RATIO * len(cells):
                return t"ascii({self._read_cell(index)}) BETWEEN {ord('0')} AND {ord('9')}"
        return t"{is_filled} AND {header.has_few_names(map(self._read_cell, range(len(self._columns))))}"

    def _convert_cell(self, field: Field, index: int) -> TypedExpression:
        text, target, number_format = self._read_cell(index), field.column.type, self._layout.number_format
        if target.name in STRINGS:
            return text, STRING
        examples = [cell for cell in self._columns[index] if cell not in ("", self._layout.dialect.null)]
        separator_check = t"{number_format.build_error(text)} IS NOT NULL"
        if target.name in NUMERIC_TYPES and number_format.decimal:
            examples = list(map(number_format.normalize_sample, examples))
            text = self._bind(number_format.normalize_number(text))
        converter = None if field.time_format else select_fast_path(text, target, examples, field.allowed_loss)
        if target.name in NUMERIC_TYPES and not (converter and number_format.accepts_plain_numbers):
            self._fallback_conditions.append(separator_check)
        if not converter:
            return build_if(t"trim({self._read_cell(index)}) != ''", text), STRING
        is_present = t"{self._read_cell(index)} != ''"
        value = self._bind(build_if(is_present, converter.value))
        self._fallback_conditions.append(
            self._bind(t"({is_present} AND ({converter.build_check(value)}) IS NOT TRUE) IS TRUE")
        )
        return value, target
