"""The JSON parser that calls from_json once, with the columns' types."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from string.templatelib import Template
from typing import Any

from ...sql.expressions import build_if, build_or
from ...sql.types import STRING
from ..conversion import rename_fields_by_index
from ..fast_path import FastPathConverter, select_fast_path
from ..fields import Field
from ..json_text import parse_wrapped_json, wrap_json
from ..layers import Layers
from ..row import RowBuilder
from .fallback_conditions import VALUE_TEXT, build_fallback_condition
from .paths import JsonNode, follow_paths
from .read_schema import ReadSchema

_MAX_FAST_PATHS = 24  # each has its own SQL, whereas all columns of a type share the general conversion


@dataclass(frozen=True)
class SchemaParser:
    """A `JsonParser` that falls back whenever the result of from_json can be inexact."""

    builder: RowBuilder
    schema: ReadSchema
    sampled_values: Mapping[str, Sequence[Any]]
    layers: Layers  # receives the intermediate values
    is_pending: Template  # true for the records that no previous parser has read
    is_short: bool = False  # whether there are so few records that only the time for planning matters

    def build_row(self) -> Template:
        data_type = self.schema.build_type(uses_record_keys=True)
        cast_type = rename_fields_by_index(data_type)
        parsed = parse_wrapped_json(wrap_json(VALUE_TEXT), data_type, lambda value: value, cast_type)
        record = self.layers.bind_column(build_if(self.is_pending, parsed))
        nodes = {field: self.schema.find_node(record, field.path) for field in self.builder.value_fields}
        conditions = [build_fallback_condition(record, self.schema, self.layers, is_short=self.is_short)]
        for field, node in nodes.items():
            if len(conditions) <= _MAX_FAST_PATHS and (converter := self._select_converter(field, node)):
                value = self.layers.bind_column(converter.value)
                nodes[field] = JsonNode(value, field.column.type)
                conditions.append(t"{node.value} IS NOT NULL AND ({converter.build_check(value)}) IS NOT TRUE")
        row = follow_paths(nodes, partial(self.builder.build_row, null_if_bad=True))
        return build_if(build_or(conditions), t"NULL", row)

    def _select_converter(self, field: Field, node: JsonNode) -> FastPathConverter | None:
        values = self.sampled_values.get(field.column.name)
        if not values or node.type != STRING or node.remaining_path or field.time_format:
            return None
        examples = [value if isinstance(value, str) else json.dumps(value) for value in values]
        return select_fast_path(node.value, field.column.type, examples, field.allowed_loss)
