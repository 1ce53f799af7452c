"""Builds the straight-line reader of one message type, whose fields must be in the order of their numbers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from string.templatelib import Template
from typing import Any

from google.protobuf.descriptor import Descriptor

from ...sql.expressions import NULL_STRING, build_array, build_if
from ...sql.template import join_sql
from ...sql.types import STRING
from ..binary.cursor import LENGTH_BITS, Cursor, Read, Reading, UnsupportedSchemaError
from ..binary.interpreter import decode_zigzag, encode_varint
from ..binary.json_values import decode_ieee_754, decode_unscaled_decimal, format_decimal, format_timestamp
from ..binary.shapes import (
    BIGINT,
    BINARY,
    BOOLEAN,
    DOUBLE,
    NULL_SHAPE,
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
from .interpreter import FIXED64, LENGTH_DELIMITED, VARINT, CompiledField, CompiledMessage

_SIGN_EXTENSION = b"\xff\xff\xff\xff\x01"
_MAX_FIELDS = 1000  # message types can expand exponentially


class ProtobufReaderBuilder:
    def __init__(self, messages: Sequence[CompiledMessage], descriptors: Sequence[Descriptor]) -> None:
        self._messages, self._descriptors = messages, descriptors
        self._open_messages: list[int] = []
        self._field_count = 0

    def build_root(self, index: int) -> tuple[Shape, Read]:
        shape, read_fields = self._build_message(index)
        return shape, lambda cursor, position: read_fields(cursor, position, t"length({cursor.data}) + 1")

    def _build_message(self, index: int) -> tuple[Shape, Any]:
        """Return the shape, and a `Read` that also takes the position after the message."""
        message, descriptors = self._messages[index], self._descriptors[index].fields
        self._open_messages.append(index)
        values = [self._build_value(field) for field in message.fields]
        self._open_messages.pop()
        shapes = [self._describe_field(field, shape) for field, (shape, _) in zip(message.fields, values, strict=True)]
        members = [
            Member(descriptor.name, shape, partial(select_field, number, len(shapes)), omits_null=True)
            for number, (descriptor, shape) in enumerate(zip(descriptors, shapes, strict=True))
        ]
        order = sorted(range(len(members)), key=lambda number: message.fields[number].slot)
        record = Record([members[number] for number in order], pack_types([shape.type for shape in shapes]))

        def read_fields(cursor: Cursor, position: Template, stop: Template) -> Reading:
            results, oneofs = {}, defaultdict(list)
            for number in sorted(range(len(values)), key=message.numbers.__getitem__):
                field, (shape, read) = message.fields[number], values[number]
                is_packed = field.repeated and field.wire != LENGTH_DELIMITED and descriptors[number].is_packed
                tag = encode_varint(message.numbers[number] << 3 | (LENGTH_DELIMITED if is_packed else field.wire))
                if field.repeated:
                    reading = (_read_packed if is_packed else _read_repeated)(cursor, position, stop, tag, shape, read)
                else:
                    default = None if message.slots[field.slot].absent is None else _build_default(field, shape)
                    reading = _read_singular(
                        cursor, position, stop, tag, read, default, has_columns=field.opcode == "message"
                    )
                results[number], position = cursor.bind_reading(reading)
                oneofs[field.slot].append(t"int({results[number]} IS NOT NULL)")
            cursor.checks += [t"{join_sql(flags, t' + ')} <= 1" for flags in oneofs.values() if len(flags) > 1]
            ordered = [results[number] for number in range(len(values))]
            end = build_if(t"{position} = {stop}", position)
            return Reading(end, lambda _: ordered[0] if message.style == "wrapper" else cursor.pack_values(ordered))

        return _apply_style(message.style, record), read_fields

    def _describe_field(self, field: CompiledField, shape: Shape) -> Shape:
        if field.message is not None and isinstance(shape, Record) and self._messages[field.message].style == "entry":
            key, item = (member.shape for member in shape.members)
            assert isinstance(key, Scalar)
            return Collection(item, key)
        return Collection(shape) if field.repeated else shape

    def _build_value(self, field: CompiledField) -> tuple[Shape, Read]:
        """Describe and read what follows one tag of `field`."""
        self._field_count += 1
        if self._field_count > _MAX_FIELDS:
            raise UnsupportedSchemaError
        if field.message is None and field.opcode != "group":
            return _describe_scalar(field), partial(_read_scalar, field)
        if field.message is None or field.message in self._open_messages or self._is_json_value(field.message):
            return NULL_SHAPE, lambda _, __: Reading(t"int(NULL)", lambda _: NULL_STRING)
        shape, read_fields = self._build_message(field.message)

        def read_message(cursor: Cursor, position: Template) -> Reading:
            reading: Reading = read_fields(cursor, *_bind_bounds(cursor, position))
            return reading

        return shape, read_message

    def _is_json_value(self, index: int) -> bool:
        message = self._messages[index]
        return message.style == "wrapper" and any(field.opcode == "message" for field in message.fields)


def _apply_style(style: str, record: Record) -> Shape:
    def format_instant(value: Template) -> Template:
        return format_timestamp(t"{value}.f0", t"lpad(string({value}.f1), 9, '0')", t"'Z'")

    def format_number(value: Template) -> Template:
        return format_decimal(decode_unscaled_decimal(t"{value}.f0"), t"int({value}.f2)")

    if style == "timestamp":
        return Scalar("instant", record.type, format_instant, 0, lambda value: t"{value}.f1 BETWEEN 0 AND 999999999")
    if style == "decimal":
        return Scalar("scaled", record.type, format_number, 0, lambda value: build_decimal_check(t"{value}.f0"))
    return record.members[0].shape if style == "wrapper" else record


def _describe_scalar(field: CompiledField) -> Scalar:
    opcode = field.opcode
    if opcode == "not bytes" or (field.texts and field.texts[0] == "null"):
        raise UnsupportedSchemaError
    if opcode == "enum":
        names = dict(reversed(list(zip(field.numbers, field.texts, strict=True))))  # the first alias names a number
        numbers, texts = build_array(t"{number}L" for number in names), build_array(names.values())

        def format_name(number: Template) -> Template:
            name = t"try_element_at(map_from_arrays({numbers}, {texts}), {number})" if names else NULL_STRING
            return t"coalesce({name}, string({number}))"

        return Scalar("enum" if names else "integer", BIGINT, format_name)
    if opcode == "unsigned":
        return Scalar(
            opcode, BIGINT, lambda value: build_if(t"{value} < 0", t"conv(hex({value}), 16, 10)", t"string({value})")
        )
    if opcode in ("integer", "int32", "zigzag"):
        return create_scalar("integer", BIGINT)
    types = {"boolean": BOOLEAN, "string": STRING, "bytes": BINARY, "unscaled": BINARY}
    return create_scalar(opcode, types.get(opcode, DOUBLE))


def _build_default(field: CompiledField, shape: Shape) -> Template | None:
    if field.opcode in ("message", "group"):
        return None
    return t"CAST({'' if field.wire == LENGTH_DELIMITED else next(iter(field.numbers), 0)} AS {shape.type})"


def _read_scalar(field: CompiledField, cursor: Cursor, position: Template) -> Reading:
    if field.opcode == "boolean":
        return cursor.read_boolean(position)
    if field.wire == LENGTH_DELIMITED:
        content, data_type = cursor.read_delimited(position, is_zigzag=False), _describe_scalar(field).type
        return Reading(content.end, lambda end: t"CAST({content.build_value(end)} AS {data_type})")
    size, is_int32 = 8 if field.wire == FIXED64 else 4, field.opcode in ("int32", "enum")
    if field.wire != VARINT:
        number = cursor.read_little_endian(position, size)
    elif is_int32:  # a negative one is extended to 64 bits
        number = cursor.read_varint(position, 32)
        has_sign = t"substr({cursor.data}, {position} + 4, 1) >= X'F8'"
        is_extended = t"{has_sign} AND {cursor.has_bytes(t'{position} + 5', _SIGN_EXTENSION)}"
        number = replace(number, end=t"coalesce({number.end}, {build_if(is_extended, t'{position} + 10')})")
    else:
        number = cursor.read_varint(position)
    if field.opcode.endswith(("float", "double")):
        return cursor.map_value(number, lambda bits: decode_ieee_754(bits, size))
    if is_int32:
        return Reading(number.end, lambda end: t"shiftright(shiftleft({number.build_value(end)}, 32), 32)")
    return cursor.map_value(number, decode_zigzag) if field.opcode == "zigzag" else number


def _bind_bounds(cursor: Cursor, position: Template) -> tuple[Template, Template]:
    """Return the start and the end of the bytes that follow a length."""
    start, stop = cursor.read_varint(position, LENGTH_BITS), cursor.read_delimited(position, is_zigzag=False)
    return cursor.bind_variable(start.end), cursor.bind_variable(stop.end)


def _has_tag(cursor: Cursor, position: Template, stop: Template, tag: bytes) -> Template:
    return t"({position} < {stop} AND {cursor.has_bytes(position, tag)})"


def _read_singular(
    cursor: Cursor,
    position: Template,
    stop: Template,
    tag: bytes,
    read: Read,
    default: Template | None,
    *,
    has_columns: bool,
) -> Reading:
    """With `has_columns`, `read` computes values outside of its `Reading`, so an absent field gives it no position."""
    is_present, start = _has_tag(cursor, position, stop, tag), t"{position} + {len(tag)}"
    value = read(cursor, cursor.bind_variable(build_if(is_present, start)) if has_columns else start)
    return Reading(
        build_if(is_present, value.end, position),
        lambda end: build_if(t"{end} > {position}", value.build_value(end), default),
    )


def _read_repeated(cursor: Cursor, position: Template, stop: Template, tag: bytes, item: Shape, read: Read) -> Reading:
    items = cursor.read_items(
        position,
        build_if(_has_tag(cursor, position, stop, tag), t"({stop} - ({position})) DIV 2"),
        lambda loop, start, _: _has_tag(loop, start, stop, tag),
        lambda loop, start: read(loop, t"{start} + {len(tag)}"),
        item.type,
    )
    return Reading(t"{items}.stop", lambda _: t"{items}.items")


def _read_packed(cursor: Cursor, position: Template, stop: Template, tag: bytes, item: Shape, read: Read) -> Reading:
    is_present = _has_tag(cursor, position, stop, tag)
    first, last = _bind_bounds(cursor, cursor.bind_variable(build_if(is_present, t"{position} + {len(tag)}")))
    items = cursor.read_items(first, t"{last} - {first}", lambda _, start, __: t"{start} < {last}", read, item.type)
    end = build_if(is_present, build_if(t"{items}.stop = {last}", last), position)
    return Reading(end, lambda _: t"{items}.items")
