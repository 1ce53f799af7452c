"""The parser that precedes the interpreter: it reads the records of one schema without JSON text in between.

It accepts a record only if the row is the same as the interpreter's, so the sample affects only speed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from string.templatelib import Template
from typing import Any

from ...sql.expressions import build_if, build_lambda, build_transform, build_tuple
from ...sql.template import join_sql
from ...sql.types import INTEGER_BITS, STRING, Column, DataType
from ..conversion import RECORD_TEXT
from ..fast_path import select_fast_path
from ..fields import WILDCARD_INDEX, Field, JsonPath
from ..json.paths import JsonNode, follow_paths
from ..json.read_schema import get_path_values
from ..json_text import parse_json_array
from ..layers import Layers, is_compiled
from ..precision import PrecisionLoss
from ..row import ABSENT, RowBuilder, TypedExpression
from .cursor import Cursor, Read, UnsupportedSchemaError
from .json_values import DAYS_OF_YEARS_1_TO_9999, decode_unscaled_decimal
from .shapes import NULL_SHAPE, Collection, Member, Record, Scalar, Shape, Transform, format_json, iterate_checks

_SECONDS_OF_YEARS_1_TO_9999 = (-62135596800, 253402300799)
_MAX_COMPILED_COLUMNS, _MAX_CHEAP_LAYERS = 40, 40
_NUMBER_OPCODES = ("integer", "date", "timestamp", "local-timestamp", "time")
_UNTAGGED_OPCODES = ("string", "integer", "unsigned", "enum", "boolean")
_IDENTICAL_TYPES = {
    "boolean": "boolean",
    "bytes": "binary",
    "float": "float",
    "double": "double",
    "widened float": "double",
}


def _read_record(
    data: Template, position: Template, shape: Shape, read: Read, layers: Layers
) -> tuple[Template, list[Template]]:
    """Return a column with the value of `data` from `position` onwards, and the conditions under which it is valid."""
    cursor = Cursor(data, layers)
    value, end = cursor.bind_reading(read(cursor, cursor.bind_variable(position)))
    return value, [t"{end} = length({data}) + 1 AND {value} IS NOT NULL", *cursor.checks, *iterate_checks(value, shape)]


def _bind_conditions(conditions: Sequence[Template], layers: Layers) -> Template:
    """Return a column that is true if all `conditions` are, without one long method."""
    while len(conditions) > 1:
        groups = (conditions[start : start + 5] for start in range(0, len(conditions), 5))
        conditions = [layers.bind_column(join_sql(group, t" AND ")) for group in groups]
    return conditions[0]


def add_to_layers(build: Callable[[Layers], Template], layers: Layers, record_count: float) -> Template:
    """Call `build`, or raise `UnsupportedSchemaError` and add no columns if that fails or does not pay off."""
    build(trial := Layers())
    # Analysis takes cubic time in the number of layers, and the interpreter linear time for each record.
    if (layer_count := len(trial.group_columns())) > _MAX_CHEAP_LAYERS and record_count < 10 * layer_count**2:
        raise UnsupportedSchemaError
    return build(layers)


def build_typed_json(shape: Shape, read: Read, data: Template, position: Template, layers: Layers) -> Template:
    """Build the interpreter's result for `data` from `position` onwards, or NULL if the record is not accepted."""
    record, conditions = _read_record(data, position, shape, read, layers)
    return build_if(_bind_conditions(conditions, layers), format_json(record, shape))


def build_typed_row(
    builder: RowBuilder,
    shape: Shape,
    read: Read,
    data: Template,
    position: Template,
    sample: Sequence[Any],
    layers: Layers,
) -> Template:
    """Build the row, which is NULL for a record that falls back to the interpreter. `sample` has parsed records."""
    if not isinstance(shape, Record) or _has_case_collisions([field.path for field in builder.value_fields]):
        raise UnsupportedSchemaError
    record, conditions = _read_record(data, position, shape, read, layers)
    nodes = {}
    for field in builder.value_fields:
        value, value_shape, path = _follow_path(record, shape, field.path)
        if path:
            nodes[field] = JsonNode(*_format_text(value, value_shape, is_parsed=True), path)
        else:
            converter = _Converter(field, layers.bind_column, conditions)
            examples = get_path_values(sample, field.path)
            converted, data_type = converter.convert_value(value, value_shape, field.column.type, examples)
            nodes[field] = JsonNode(converted, data_type)
    row = follow_paths(nodes, partial(builder.build_row, null_if_bad=True))
    row = build_if(_bind_conditions(conditions, layers), row)
    # Spark divides a long expression into methods only outside of the layers.
    return layers.bind_column(row) if is_compiled(row) and len(nodes) <= _MAX_COMPILED_COLUMNS else row


def _follow_path(value: Template, shape: Shape, path: JsonPath) -> tuple[Template, Shape, JsonPath]:
    """Return the last value on `path` that has a shape, and the remaining steps."""
    if path and isinstance(shape, Record) and isinstance(path[0], str):
        if len(members := _match_members(shape, path[0])) == 1:
            return _follow_path(members[0].select_value(value), members[0].shape, path[1:])
        if not members:
            return ABSENT[0], NULL_SHAPE, ()
    if path and isinstance(shape, Collection) and not shape.key and isinstance(path[0], int):
        return _follow_path(t"try_element_at({value}, {path[0] + 1})", shape.item, path[1:])
    return value, shape, path


def _match_members(record: Record, key: str) -> list[Member]:
    return [member for member in record.members if member.key.lower() == key.lower()]


def _has_case_collisions(paths: Sequence[JsonPath]) -> bool:
    prefixes = {repr(path[:length]) for path in paths for length in range(1, len(path) + 1)}
    return len(set(map(str.lower, prefixes))) < len(prefixes)


def _format_text(value: Template, shape: Shape, *, is_parsed: bool) -> TypedExpression:
    """Build the text that the JSON parser would extract from the interpreter's result."""
    if not isinstance(shape, Scalar):
        text = format_json(value, shape)
        # The parser writes a nested value with its own escapes, which matter only if the text is stored.
        text = text if is_parsed else t"{parse_json_array(t"concat('[', {text}, ']')")}[0]"
        return build_if(t"{value} IS NOT NULL", text), RECORD_TEXT
    if shape.opcode in ("string", "null"):
        return t"string({value})", STRING
    text = shape.format_json(value)
    text = text if shape.opcode in ("integer", "unsigned") else t"""trim(BOTH '"' FROM {text})"""
    return build_if(t"{value} IS NOT NULL", text), STRING if shape.opcode in _UNTAGGED_OPCODES else RECORD_TEXT


@dataclass(frozen=True)
class _Converter:
    """Gives the values of `field` the column's type where that is cheap, and otherwise leaves text to `Conversion`."""

    field: Field
    bind_value: Transform
    conditions: list[Template]  # it appends those under which its results are correct

    def convert_value(
        self, value: Template, shape: Shape, target: DataType, examples: Sequence[Any]
    ) -> TypedExpression:
        if shape is NULL_SHAPE:
            return ABSENT
        if isinstance(shape, Scalar):
            return self._convert_scalar(value, shape, target, examples)
        if isinstance(shape, Collection) and target.name == ("map" if shape.key else "array"):
            return self._convert_collection(value, shape, target, examples)
        if isinstance(shape, Record) and target.name == "struct":
            paths = [(column.name,) for column in target.fields]
            children = [_follow_path(value, shape, path) for path in paths]
            if not _has_case_collisions(paths) and not any(path for *_, path in children):
                results = [
                    self.convert_value(child, child_shape, column.type, get_path_values(examples, (column.name,)))
                    for (child, child_shape, _), column in zip(children, target.fields, strict=True)
                ]
                fields = (Column(column.name, result[1]) for column, result in zip(target.fields, results, strict=True))
                struct = build_tuple(result for result, _ in results)
                return build_if(t"{value} IS NOT NULL", struct), DataType("struct", fields=tuple(fields))
        return _format_text(value, shape, is_parsed=bool(target.children))

    def _convert_collection(
        self, value: Template, shape: Collection, target: DataType, examples: Sequence[Any]
    ) -> TypedExpression:
        examples = [] if shape.key else get_path_values(examples, (WILDCARD_INDEX,))

        def convert_item(item: Template) -> tuple[Template, DataType, list[Template]]:
            converter = _Converter(self.field, lambda result: result, [])
            result = converter.convert_value(
                t"{item}.f1" if shape.key else item, shape.item, target.arguments[-1], examples
            )
            return *result, converter.conditions

        def build_item(item: Template) -> Template:
            result, *_ = convert_item(item)
            return (
                build_tuple([_format_text(t"{item}.f0", shape.key, is_parsed=True)[0], result]) if shape.key else result
            )

        _, item_type, conditions = convert_item(t"")
        if conditions:
            is_valid = build_lambda(lambda item: join_sql(convert_item(item)[2], t" AND "))
            self.conditions.append(t"({value} IS NULL OR forall({value}, {is_valid}))")
        if shape.key:
            return t"map_from_entries({build_transform(value, build_item)})", DataType(
                "map", arguments=(STRING, item_type)
            )
        return build_transform(value, build_item), DataType("array", arguments=(item_type,))

    def _convert_scalar(
        self, value: Template, shape: Scalar, target: DataType, examples: Sequence[Any]
    ) -> TypedExpression:
        if _IDENTICAL_TYPES.get(shape.opcode) == target.name:
            return t"CAST({value} AS {target})", target
        text, text_type = _format_text(value, shape, is_parsed=False)
        if self.field.time_format and target.name in ("date", "timestamp", "timestamp_ntz"):
            return text, text_type
        if exact := _convert_exactly(value, shape, target):
            result = self.bind_value(exact)
            self.conditions.append(t"({value} IS NULL OR {result} IS NOT NULL)")
            return result, target
        allowed_loss = self.field.allowed_loss
        if allowed_loss != PrecisionLoss.ALL:  # as in `RowBuilder`
            allowed_loss &= ~PrecisionLoss.FRACTION_DIGITS
        texts = [str(example) for example in examples if example is not None]
        if text_type == STRING and texts and (converter := select_fast_path(text, target, texts, allowed_loss)):
            result = self.bind_value(converter.value)
            self.conditions.append(t"({value} IS NULL OR {converter.build_check(result)})")
            return result, target
        return text, text_type


def _convert_exactly(value: Template, shape: Scalar, target: DataType) -> Template | None:
    """Build a value that is NULL unless it equals the conversion of the text. None if there is no such expression."""
    opcode, unit = shape.opcode, 10**shape.scale
    first_second, last_second = _SECONDS_OF_YEARS_1_TO_9999
    if target.name in INTEGER_BITS and opcode in (*_NUMBER_OPCODES, "unsigned"):
        limit = 2 ** (INTEGER_BITS[target.name] - 1)
        is_in_range = t"{value} BETWEEN {0 if opcode == 'unsigned' else -limit} AND {limit - 1}"
        return build_if(is_in_range, t"CAST({value} AS {target})")
    if (opcode, target.name) == ("decimal", "decimal") and 0 <= shape.scale <= target.sizes[1]:
        unscaled = decode_unscaled_decimal(value, is_compiled=True)
        return t"try_cast(concat({unscaled}, {f'E-{shape.scale}'}) AS {target})"
    if (opcode, target.name) == ("date", "date"):
        day = t"date_from_unix_date(int({value}))"  # a time zone can skip a day
        return build_if(t"{value} {DAYS_OF_YEARS_1_TO_9999}", build_if(t"date(timestamp({day})) = {day}", day))
    if (opcode, target.name) == ("timestamp", "timestamp") and unit <= 10**6:
        is_in_range = t"{value} BETWEEN {first_second * unit} AND {last_second * unit}"
        return build_if(is_in_range, t"timestamp_micros({value} * {10**6 // unit})")
    if (opcode, target.name) == ("timestamp", "timestamp"):
        return build_if(t"{value} % 1000 = 0", t"timestamp_micros({value} div 1000)")
    if (opcode, target.name) == ("instant", "timestamp"):
        is_exact = t"{value}.f0 BETWEEN {first_second} AND {last_second} AND {value}.f1 % 1000 = 0"
        return build_if(is_exact, t"timestamp_micros({value}.f0 * 1000000 + {value}.f1 div 1000)")
    return None
