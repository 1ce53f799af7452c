"""Builds the straight-line reader of one Avro schema. It leaves rare types and encodings to the interpreter."""

import io
import struct
from collections.abc import Collection as Container
from dataclasses import replace
from functools import partial
from string.templatelib import Template
from typing import Any

from fastavro import schemaless_reader

from ...sql.expressions import NULL_STRING, build_array, build_case, build_if, build_tuple
from ...sql.types import STRING
from ..binary.cursor import LENGTH_BITS, Cursor, Read, Reading, UnsupportedSchemaError
from ..binary.interpreter import decode_zigzag, encode_varint
from ..binary.json_values import decode_ieee_754
from ..binary.program import get_member_schema
from ..binary.shapes import (
    BIGINT,
    BINARY,
    BOOLEAN,
    DOUBLE,
    NULL_SHAPE,
    STRING_SHAPE,
    Collection,
    Member,
    Record,
    Scalar,
    Shape,
    build_decimal_check,
    create_scalar,
    pack_types,
    select_field,
)
from .interpreter import format_value
from .resolution import AvroNode, ParsedSchema, ResolvedField, resolve_record
from .values import (
    Projection,
    encode_constant,
    is_duration,
    promote_scalar,
    select_default_branch,
    select_instruction,
    select_keys,
)

_VALUE_TYPES = {
    "boolean": BOOLEAN,
    "string": STRING,
    "float": DOUBLE,
    "double": DOUBLE,
    "bytes": BINARY,
    "fixed": BINARY,
}
_VARINT_BITS = {"int": 32, "long": 64, "enum": 14}
_FLOAT_FORMATS = {"float": ">f", "double": ">d"}
_MAX_VALUES = 1000  # named types can expand exponentially


class AvroReaderBuilder:
    def __init__(self, writer: ParsedSchema, reader: ParsedSchema, nested_keys: Container[str]) -> None:
        self._writer, self._reader, self._nested_keys = writer, reader, nested_keys
        self._open_records: list[str] = []
        self._value_count = 0

    def build_value(self, schema: Any, reader_type: Any, projection: Projection) -> tuple[Shape, Read]:
        self._value_count += 1
        if self._value_count > _MAX_VALUES:
            raise UnsupportedSchemaError
        if isinstance(schema, list):
            return self._build_union(schema, reader_type, projection)
        node = self._writer.get_node(schema)
        reader = self._reader.find_match(reader_type, node) or {}
        if node.get("name") in self._open_records or is_duration(node) or node.get("logicalType") == "big-decimal":
            return NULL_SHAPE, lambda _, __: Reading(t"int(NULL)", lambda _: NULL_STRING)
        if "fields" in node:
            return self._build_record(node, reader, projection)
        if node["type"] in ("array", "map"):
            return self._build_collection(node, reader, projection.item if projection else None)
        node = promote_scalar(node, reader)
        return _describe_scalar(node, projection), partial(_read_scalar, node)

    def _build_union(self, schema: list[Any], reader_type: Any, projection: Projection) -> tuple[Shape, Read]:
        """Accept null and the first other branch."""
        is_null = [node["type"] == "null" for node in self._writer.get_branches(schema)]
        if all(is_null):
            raise UnsupportedSchemaError
        index = is_null.index(False)
        shape, read_branch = self.build_value(schema[index], reader_type, projection)

        def read_union(cursor: Cursor, position: Template) -> Reading:
            has_value, start = cursor.has_bytes(position, encode_varint(2 * index)), t"{position} + 1"
            # A scalar is read only inside the CASE, whereas other values add columns.
            guarded_start = start if isinstance(shape, Scalar) else cursor.bind_variable(build_if(has_value, start))
            branch = read_branch(cursor, guarded_start)
            ends = [(has_value, branch.end)]
            if any(is_null):
                ends.append((cursor.has_bytes(position, encode_varint(2 * is_null.index(True))), start))
            return Reading(build_case(ends), lambda end: build_if(has_value, branch.build_value(end)))

        if len(schema) > 64:  # an index then has two bytes
            raise UnsupportedSchemaError
        return shape, read_union

    def _build_record(self, node: AvroNode, reader: AvroNode, projection: Projection) -> tuple[Shape, Read]:
        self._open_records.append(node["name"])
        members, types, reads = [], [], []
        for index, field in enumerate(resolve_record(node, reader)):
            keys = select_keys(field, projection, self._nested_keys)
            projections = [get_member_schema(projection, key) for key in keys]
            if len(keys) > 1:  # the interpreter reads the field once for each
                raise UnsupportedSchemaError
            if field.writer_type is not None:
                shape, read = self.build_value(field.writer_type, field.reader_type, projections[0])
                members.append(Member(keys[0], shape, partial(select_field, index, len(node["fields"]))))
                types.append(shape.type)
                reads.append(read)
            elif projections[0] or not (projection and projection.members):
                members.append(self._build_default(field, keys[0], projections[0]))
        self._open_records.pop()

        def read_record(cursor: Cursor, position: Template) -> Reading:
            values = []
            for read in reads:
                value, position = cursor.bind_reading(read(cursor, position))
                values.append(value)
            return Reading(position, lambda _: cursor.pack_values(values))

        return Record(members, pack_types(types)), read_record

    def _build_default(self, field: ResolvedField, key: str, projection: Projection) -> Member:
        try:
            node = select_default_branch(self._reader, field.reader_type, field.default)
            if node["type"] in ("array", "map") and not field.default:
                empty = Collection(NULL_SHAPE, STRING_SHAPE if node["type"] == "map" else None)
                return Member(key, empty, partial(_select_default, t"CAST(array() AS {empty.type})"))
            if node["type"] in ("array", "map", "record"):
                raise UnsupportedSchemaError
            constant = encode_constant(node, field.default)
        except ValueError:
            raise UnsupportedSchemaError from None
        shape, value = _describe_scalar(node, projection), constant.get("number")
        if value is None:
            value = bytes.fromhex(constant["content"])
        elif node["type"] in _FLOAT_FORMATS:
            value = decode_ieee_754(t"bigint({value})", struct.calcsize(_FLOAT_FORMATS[node["type"]]))
        default = t"CAST({None if shape is NULL_SHAPE else value} AS {shape.type})"
        return Member(key, shape, partial(_select_default, default))

    def _build_collection(self, node: AvroNode, reader: AvroNode, projection: Projection) -> tuple[Shape, Read]:
        """Accept one block of items, as all common encoders write."""
        name = "items" if node["type"] == "array" else "values"
        item, read_item = self.build_value(node[name], reader.get(name), projection)
        shape = Collection(item, STRING_SHAPE if node["type"] == "map" else None)

        def read_entry(cursor: Cursor, position: Template) -> Reading:
            key, position = cursor.bind_reading(_read_scalar({"type": "string"}, cursor, position))
            value, end = cursor.bind_reading(read_item(cursor, position))
            return Reading(end, lambda _: build_tuple([key, value]))

        def read_block(cursor: Cursor, position: Template) -> Reading:
            number, position = cursor.bind_reading(cursor.read_varint(position, LENGTH_BITS))
            count = t"({number} + 1L) DIV 2L"
            # A negative count is followed by the block's size in bytes.
            start = build_if(t"({number} & 1) = 0", position, cursor.read_varint(position, LENGTH_BITS).end)
            block = cursor.read_items(
                start,
                count,
                lambda _, end, size: t"{end} IS NOT NULL AND {size} < {count}",
                read_entry if shape.key else read_item,
                shape.type.arguments[0],
            )
            ends = [(t"{number} = 0", position), (cursor.has_bytes(t"{block}.stop", b"\0"), t"{block}.stop + 1")]
            return Reading(build_case(ends), lambda _: t"{block}.items")

        return shape, read_block


def _select_default(default: Template, record: Template) -> Template:
    """Like any other field, `default` is NULL if `record` is."""
    return build_if(t"{record} IS NOT NULL", default)


def _describe_scalar(node: AvroNode, projection: Projection) -> Scalar:
    instruction, data_type = select_instruction(node, projection), _VALUE_TYPES.get(node["type"], BIGINT)
    opcode, scale, texts = instruction.opcode, instruction.scale, build_array(instruction.texts)
    if opcode == "null":
        return NULL_SHAPE
    if data_type not in (BIGINT, BINARY):
        return create_scalar(opcode, data_type)
    shape = Scalar(opcode, data_type, lambda value: format_value(opcode, t"{scale}", texts, value, value), scale)
    if opcode == "enum":
        return replace(shape, build_check=lambda index: t"{index} BETWEEN 0 AND {len(instruction.texts) - 1}")
    return replace(shape, build_check=build_decimal_check) if opcode == "decimal" else shape


def _read_scalar(node: AvroNode, cursor: Cursor, position: Template) -> Reading:
    match avro_type := node["type"]:
        case "null":
            return Reading(position, lambda _: NULL_STRING)
        case "boolean":
            return cursor.read_boolean(position)
        case "fixed":
            return cursor.read_bytes(position, node["size"])
        case "float" | "double":
            size = struct.calcsize(_FLOAT_FORMATS[avro_type])
            return cursor.map_value(cursor.read_little_endian(position, size), lambda bits: decode_ieee_754(bits, size))
        case "string" | "bytes":
            content = cursor.read_delimited(position, is_zigzag=True)
            return Reading(content.end, lambda end: t"CAST({content.build_value(end)} AS {_VALUE_TYPES[avro_type]})")
    return cursor.map_value(cursor.read_varint(position, _VARINT_BITS[avro_type]), decode_zigzag)


def parse_datum(schema: ParsedSchema, payload: bytes) -> Any:
    """Return None if `payload` is malformed."""
    try:
        return schemaless_reader(io.BytesIO(payload), schema.root)
    except Exception:  # fastavro documents no exception types
        return None
