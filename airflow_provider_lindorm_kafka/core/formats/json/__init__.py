"""The JSON format. Up to three parsers are chained, and each reads the records that the previous one does not.

`TemplateParser` splits a record that has the layout of the sample. `SchemaParser` calls from_json once, with the
columns' types. `GeneralParser` parses any record as text. The sample therefore affects only speed.
The optimistic plan omits `GeneralParser`, which is slow to plan and interrupts whole-stage code generation.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from string.templatelib import Template
from typing import Protocol

from ...sql.expressions import NULL_STRING, bind_value, build_if, coalesce_strings
from ..conversion import RECORD_TEXT
from ..failure import request_exact_plan
from ..format_plan import FormatContext, FormatPlan
from ..framing import is_framed, strip_header, strip_sample_header
from ..layers import Layers
from ..row import RowBuilder
from ..text import decode_utf8, strip_byte_order_mark
from .elements import build_split_expression, split_value
from .paths import JsonNode, follow_paths
from .read_schema import ReadSchema, find_unused_keys, get_path_values, parse_sample
from .schema_parser import SchemaParser
from .template import infer_template
from .template_parser import TemplateParser, UnsupportedColumnError

_RECORDS_PER_PARSER = 5000  # planning another parser takes as long as the general parser needs for this many records
_RECORDS_PER_LAYER = 10_000  # planning a layer of the template parser takes as long as it saves on this many
_MIN_LAYERS, _MAX_LAYERS = 5, 50
_MAX_SAMPLE_ELEMENTS = 5000
_MIN_TEMPLATE_MATCH_RATIO = 0.7
_MAX_TEMPLATE_NODES = 64  # with more, Spark no longer compiles the template parser
_FRAMED_REASON = 'the value starts with the header of a schema registry: set format_options={"framed": True}'


class JsonParser(Protocol):
    def build_row(self) -> Template:
        """Build the row, which is NULL for a record that falls back to the next parser."""


@dataclass(frozen=True)
class GeneralParser:
    """Parses each level of a record as text. It is the last parser, and reports the bad records."""

    builder: RowBuilder
    reason: Template = NULL_STRING  # takes precedence over a failure to parse the record

    def build_row(self) -> Template:
        text = strip_byte_order_mark(decode_utf8(t"value"))
        nodes = {field: JsonNode(text, RECORD_TEXT, field.path) for field in self.builder.value_fields}
        return follow_paths(nodes, self.builder.build_row, self.reason)


def build_plan(builder: RowBuilder, context: FormatContext, **format_options: object) -> FormatPlan:
    if not is_framed(format_options):
        has_framed = any(value[:1] == b"\0" and strip_sample_header(value)[:1] == b"{" for value in context.sample)
        reason = build_if(t"substr(value, 1, 1) = X'00'", _FRAMED_REASON) if has_framed else NULL_STRING
        return _plan_parsers(builder, context, reason)
    payload = strip_header(t"value")
    plan = _plan_parsers(builder, context, NULL_STRING)
    split_expression = plan.split_expression and t"transform(array({payload}), value -> {plan.split_expression})[0]"
    return replace(plan, payload=payload, split_expression=split_expression)


def _plan_parsers(builder: RowBuilder, context: FormatContext, reason: Template) -> FormatPlan:
    if not (fields := builder.value_fields):
        return FormatPlan(builder.build_row({}))
    splits_arrays = all(isinstance(field.path[0], str) for field in fields)  # $[0] reads an array as one row
    values = map(strip_sample_header, context.sample)
    splits = [(value, split_value(value, splits_arrays=splits_arrays)) for value in values]
    sample = [element for value, elements in splits for element in ([value] if elements is None else elements)]
    elements_per_record = max(len(sample) // max(len(splits), 1), 1)
    sample = sample[::elements_per_record] if len(sample) > _MAX_SAMPLE_ELEMENTS else sample
    row_count = context.record_count * elements_per_record
    return replace(
        chain_parsers(builder, sample, parse_sample(sample), row_count, GeneralParser(builder, reason)),
        split_expression=build_split_expression(splits_arrays=splits_arrays),
        sample_needs_splitting=any(elements is not None for _, elements in splits),
    )


def chain_parsers(
    builder: RowBuilder, sample: Sequence[bytes], records: Sequence[object], row_count: int, last_parser: JsonParser
) -> FormatPlan:
    """Put the parsers that are faster for `row_count` rows before `last_parser`. `records` is the parsed `sample`."""
    fields = builder.value_fields
    schema = ReadSchema.from_fields(fields)
    schema.adapt_to_sample(records)
    matches = {field.column.name: get_path_values(records, field.path) for field in fields} if records else {}
    sampled_values = {name: [value for value in values if value is not None] for name, values in matches.items()}

    fast_rows: list[Template] = []
    layers, is_pending, pending_count = Layers(), t"true", float(row_count)
    if parser := _create_template_parser(builder, schema, sample, row_count):
        fast_rows.append(parser.build_row())
        layers, is_pending, pending_count = parser.layers, parser.needs_fallback, row_count * (1 - parser.match_ratio)
    is_optimistic = 0 < len(records) == len(sample) and not schema.is_text
    exact_rows, exact_layers, request = list(fast_rows), layers.group_columns(), request_exact_plan()
    if pending_count >= _RECORDS_PER_PARSER and not schema.is_text:
        fast_rows.append(SchemaParser(builder, schema, sampled_values, layers, is_pending).build_row())
        exact_rows, exact_layers = fast_rows, layers.group_columns()
        # With a lambda, Spark splits the parser's checks into methods. As one method they are too long to be optimised.
        request = bind_value(t"0", lambda _: request_exact_plan())
    elif pending_count and is_optimistic:
        fast_rows.append(SchemaParser(builder, schema, sampled_values, layers, is_pending, is_short=True).build_row())
    optimistic = FormatPlan(coalesce_strings([*fast_rows, request]), layers=layers.group_columns())
    return FormatPlan(
        coalesce_strings([*exact_rows, last_parser.build_row()]),
        layers=exact_layers,
        optimistic=optimistic if is_optimistic and fast_rows else None,
        sampled_values=sampled_values,
        unmatched_columns=[name for name, values in matches.items() if not values],
        unused_keys=find_unused_keys(records, schema),
    )


def _create_template_parser(
    builder: RowBuilder, schema: ReadSchema, sample: Sequence[bytes], row_count: int
) -> TemplateParser | None:
    """Return None unless the parser supports the columns and saves more time than its planning takes."""
    if (
        row_count < _MIN_LAYERS * _RECORDS_PER_LAYER
        or schema.has_case_collisions
        or not (template := infer_template(sample))
    ):
        return None
    if template.match_ratio < _MIN_TEMPLATE_MATCH_RATIO or template.root.node_count > _MAX_TEMPLATE_NODES:
        return None
    try:
        parser = TemplateParser(builder, template)
    except UnsupportedColumnError:
        return None
    return parser if len(parser.layers.group_columns()) <= min(row_count / _RECORDS_PER_LAYER, _MAX_LAYERS) else None
