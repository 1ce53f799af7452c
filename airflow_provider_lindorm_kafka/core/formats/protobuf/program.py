"""Compiles Protobuf descriptors to the interpreter's table of messages."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from string.templatelib import Template
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor, FileDescriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto
from google.protobuf.json_format import Error as JsonError
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from ...errors import ConflictingArgumentsError, InvalidMappingError, format_list, format_suggestion
from ...registry import RegisteredSchema
from ...sql.types import INTEGERS
from ..binary.cursor import Read
from ..binary.interpreter import encode_varint
from ..binary.json_values import NOT_BYTES, format_key, select_opcode
from ..binary.program import EntryPoint, RecordProgram, get_member_schema
from ..binary.shapes import Shape
from ..framing import parse_header
from ..json.read_schema import ReadSchema
from ..text import BYTES_TAG
from .descriptors import iterate_messages, load_inline_file, load_registered_file
from .interpreter import (
    FIXED32,
    FIXED64,
    LENGTH_DELIMITED,
    VARINT,
    CompiledField,
    CompiledMessage,
    CompiledSlot,
    build_protobuf_interpreter,
)
from .reader import ProtobufReaderBuilder

# For each field type: its opcode, its wire type, and the JSON of its default value, which is not serialised.
_FIELD_TYPES = {
    "double": ("double", FIXED64, "0.0"),
    "float": ("float", FIXED32, "0.0"),
    "int64": ("integer", VARINT, "0"),
    "uint64": ("unsigned", VARINT, "0"),
    "sint64": ("zigzag", VARINT, "0"),
    "fixed64": ("unsigned", FIXED64, "0"),
    "sfixed64": ("integer", FIXED64, "0"),
    "int32": ("int32", VARINT, "0"),
    "uint32": ("unsigned", VARINT, "0"),
    "sint32": ("zigzag", VARINT, "0"),
    "fixed32": ("unsigned", FIXED32, "0"),
    "sfixed32": ("int32", FIXED32, "0"),
    "bool": ("boolean", VARINT, "false"),
    "string": ("string", LENGTH_DELIMITED, '""'),
    "bytes": ("bytes", LENGTH_DELIMITED, f'"{BYTES_TAG}"'),
    "enum": ("enum", VARINT, "0"),
    "message": ("message", LENGTH_DELIMITED, "null"),
    "group": ("group", LENGTH_DELIMITED, "null"),
}
# The messages that represent one value, as in Protobuf's JSON mapping.
_WRAPPERS = ("Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String", "Bytes", "List", "")
_STYLES = {
    **{f"google.protobuf.{name}Value": "wrapper" for name in _WRAPPERS},
    "google.protobuf.Struct": "wrapper",
    "google.protobuf.Timestamp": "timestamp",
    "confluent.type.Decimal": "decimal",
}


class ProtobufProgram(RecordProgram):
    """Reads `projection` of any number of schemas. `message_name` is the type of records that have no header."""

    format = "protobuf"
    has_field_numbers = True

    def __init__(self, message_name: str | None, projection: ReadSchema) -> None:
        self._message_name, self._projection = message_name, projection
        self._messages: list[CompiledMessage] = []
        self._descriptors: list[Descriptor] = []
        self._indexes: dict[tuple[Descriptor, int], int] = {}

    def add_inline_schema(self, schema: Any, header: bytes) -> list[EntryPoint]:
        file = load_inline_file(schema)
        if header:
            return self._add_file(file, header)
        return [EntryPoint(b"", self._compile_message(self._select_message(file), self._projection))]

    def add_registered_schema(
        self, schema: RegisteredSchema, header: bytes, readers: Sequence[RegisteredSchema]
    ) -> list[EntryPoint]:
        return self._add_file(load_registered_file(schema, parse_header(header)), header)

    def get_message(self, start: int) -> Descriptor:
        return self._descriptors[start]

    def build_example(self, start: int) -> Any:
        return _build_message_example(self._descriptors[start], self._projection)

    def build_reader(self, start: int) -> tuple[Shape, Read]:
        return ProtobufReaderBuilder(self._messages, self._descriptors).build_root(start)

    def parse_records(self, start: int, payloads: Sequence[bytes]) -> list[Any]:
        message_class, records = GetMessageClass(self._descriptors[start]), []
        for payload in payloads:
            with suppress(DecodeError, JsonError, ValueError, TypeError):  # the last two concern well-known types
                records.append(MessageToDict(message_class.FromString(payload), preserving_proto_field_name=True))
        return records

    def build_interpreter(self, start: Template, position: Template) -> Template:
        return build_protobuf_interpreter(self._messages, start, position)

    def _select_message(self, file: FileDescriptor) -> Descriptor:
        name = self._message_name
        if name is None and len(file.message_types_by_name) == 1:
            return next(iter(file.message_types_by_name.values()))
        messages = {item.full_name: item for _, item in iterate_messages(file) if get_style(item) != "entry"}
        matches = [name] if name in messages else [key for key in messages if key.endswith(f".{name}")]
        if len(matches) != 1:
            raise InvalidMappingError(
                f"format_options names no single message of the schema, which has: {format_list(messages) or 'none'}.",
                f'{format_suggestion(str(name), messages)}Set the type of the records: "message": "shop.Order".',
            )
        return messages[matches[0]]

    def _add_file(self, file: FileDescriptor, header: bytes) -> list[EntryPoint]:
        """Compile all messages. The header is followed by the length and the indexes of a message's path in `file`."""
        if self._message_name is not None:
            raise ConflictingArgumentsError(
                "format_options has a message, but each record's header names its own.", "Remove it."
            )
        entries = []
        for path, message in iterate_messages(file):
            start = self._compile_message(message, self._projection)
            indexes = b"".join(encode_varint(2 * number) for number in (len(path), *path))
            entries.append(EntryPoint(header + indexes, start))
            if path == (0,):
                entries.append(EntryPoint(header + b"\0", start))
        return entries

    def _compile_message(self, message: Descriptor, projection: ReadSchema | None) -> int:
        if (signature := (message, id(projection))) in self._indexes:
            return self._indexes[signature]
        style = get_style(message)
        compiled = CompiledMessage(style, [field.number for field in message.fields], [], [])
        self._indexes[signature] = len(self._messages)
        self._messages.append(compiled)
        self._descriptors.append(message)
        slot_indexes: dict[str, int] = {}
        for field in message.fields:
            member = get_member_schema(projection, field.name) if style == "object" else projection
            if style in ("timestamp", "decimal") or (style, field.number) == ("entry", 1):
                member = None
            compiled_field, slot = self._compile_field(field, style, member)
            # The members of a oneof share a slot, so the last value overwrites the others.
            slot_index = slot_indexes.setdefault((field.containing_oneof or field).name, len(slot_indexes))
            compiled.fields.append(replace(compiled_field, slot=slot_index))
            if slot_index == len(compiled.slots):
                compiled.slots.append(slot)
        return self._indexes[signature]

    def _compile_field(
        self, field: FieldDescriptor, style: str, projection: ReadSchema | None
    ) -> tuple[CompiledField, CompiledSlot]:
        opcode, wire, default = _FIELD_TYPES[get_type_name(field)]
        compiled = CompiledField(opcode, wire, repeated=is_repeated(field))
        if compiled.repeated:
            projection = projection.item if projection else None
        if opcode == "message":
            compiled = replace(compiled, message=self._compile_message(field.message_type, projection))
        elif opcode == "enum" and not (projection and projection.type_name in INTEGERS):
            values, is_null = field.enum_type.values, field.enum_type.full_name == "google.protobuf.NullValue"
            texts = ["null" if is_null else json.dumps(value.name) for value in values]
            compiled, default = replace(compiled, numbers=[value.number for value in values], texts=texts), texts[0]
        elif (opcode, style) == ("bytes", "decimal"):
            compiled, default = replace(compiled, opcode="unscaled"), "0"
        else:
            compiled = replace(compiled, opcode=select_opcode(opcode, projection))
            default = NOT_BYTES if compiled.opcode == "not bytes" else default
        label = format_key(field.name) if style == "object" else ""
        if compiled.repeated:
            opening, closing = "{}" if is_map(field) else "[]"
            return compiled, CompiledSlot(label + opening + closing, label + opening, closing)
        if (style, field.number) == ("entry", 1) and opcode != "string":
            return compiled, CompiledSlot(f'"{default}"', '"', '"')
        is_null_if_absent = field.has_presence and style != "entry"
        return replace(compiled, label=label), CompiledSlot(None if is_null_if_absent else label + default)


def _build_message_example(message: Descriptor | None, projection: ReadSchema | None) -> Any:
    if not (message and projection):
        return None
    if get_style(message) != "object":
        return dict.fromkeys(projection.members)
    example = {}
    for field in message.fields:
        member = get_member_schema(projection, field.name)
        if is_repeated(field) and not is_map(field):
            example[field.name] = [_build_message_example(field.message_type, member and member.item)]
        else:
            example[field.name] = _build_message_example(field.message_type, member)
    return example


def get_type_name(field: FieldDescriptor) -> str:
    """Return the type as a .proto file names it, or else "enum", "message" or "group"."""
    return str(FieldDescriptorProto.Type.Name(field.type)).removeprefix("TYPE_").lower()


def get_style(message: Descriptor) -> str:
    return "entry" if message.GetOptions().map_entry else _STYLES.get(message.full_name, "object")


def is_repeated(field: FieldDescriptor) -> bool:
    # Protobuf 5 has only the label, and Protobuf 7 only the property.
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)


def is_map(field: FieldDescriptor) -> bool:
    return bool(field.message_type and get_style(field.message_type) == "entry")
