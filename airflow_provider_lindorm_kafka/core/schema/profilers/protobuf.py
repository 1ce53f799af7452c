"""Profiles Protobuf records by their descriptors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from ...formats import DecodeTarget
from ...formats.binary.resolver import SchemaOptions, SchemaResolver
from ...formats.format_plan import FormatContext
from ...formats.json.read_schema import ReadSchema
from ...formats.protobuf.program import ProtobufProgram, get_style, get_type_name, is_map, is_repeated
from ...sql.expressions import build_search
from ...sql.relation import Relation
from ...sql.session import fetch_value
from ...sql.types import STRING, DataType, parse_type
from ..profile import ARRAY, MAP, PathProfile
from .declared import DeclaredProfiler

_SCALAR_TYPES = {
    name: parse_type(data_type)
    for data_type, names in {
        "int": "int32 sint32 sfixed32",
        "bigint": "int64 sint64 sfixed64 uint32 fixed32",
        "decimal(20,0)": "uint64 fixed64",
        "float": "float",
        "double": "double",
        "boolean": "bool",
        "binary": "bytes",
        "string": "string enum",
    }.items()
    for name in names.split()
}
_JSON_MESSAGES = tuple(f"google.protobuf.{name}" for name in ("Struct", "Value", "ListValue"))
_TIME_WITH_NANOSECONDS = r'T\d\d:\d\d:\d\d\.\d{6}(?!000)\d{3}Z"'


def create_protobuf_profiler(
    context: FormatContext, target: DecodeTarget, options: SchemaOptions, records: Relation
) -> DeclaredProfiler:
    program = ProtobufProgram(options.message, ReadSchema())
    resolver = SchemaResolver(program, context, target, options)
    messages = list(map(program.get_message, resolver.find_used_starts(records.source)))

    @cache
    def infer_timestamp_type() -> DataType:
        """The schema does not tell whether the producer's clock has nanoseconds, which TIMESTAMP cannot hold."""
        parsed = resolver.build_parser(resolver.resolve_entries(records.source))
        has_nanoseconds = build_search(t"{parsed}.json", _TIME_WITH_NANOSECONDS)
        query = t"SELECT count_if({has_nanoseconds}) FROM {records.source}"
        return STRING if fetch_value(context.session, query) else DataType("timestamp")

    def add_schemas(root: PathProfile, depth: int) -> None:
        for message in reversed(messages):
            _MessageVisitor(infer_timestamp_type).add_message(root, message, depth)

    return DeclaredProfiler(add_schemas)


@dataclass(frozen=True)
class _MessageVisitor:
    infer_timestamp_type: Callable[[], DataType]
    ancestors: tuple[Descriptor, ...] = ()

    def add_message(self, profile: PathProfile, message: Descriptor, depth: int) -> None:
        style = get_style(message)
        if style == "timestamp":
            profile.declare_type(self.infer_timestamp_type)
        elif style == "wrapper" and message.full_name not in _JSON_MESSAGES:
            self._add_value(profile, message.fields[0], depth)
        elif style == "object" and depth and message not in self.ancestors:
            fields = [field for field in message.fields if get_type_name(field) != "group"]  # the decoder rejects one
            profile.add_object([field.name for field in fields])
            visitor = replace(self, ancestors=(*self.ancestors, message))
            for field in fields:
                visitor._add_field(profile.add_member(field.name), field, depth - 1)
        else:  # JSON text, or a decimal, each value of which has its own scale
            profile.declare_type(STRING)

    def _add_field(self, profile: PathProfile, field: FieldDescriptor, depth: int) -> None:
        if is_map(field):
            key, value = field.message_type.fields
            profile.declare_type(_SCALAR_TYPES[get_type_name(key)], MAP)
            self._add_value(profile.add_element(), value, depth)
        elif is_repeated(field):
            profile.add_type(ARRAY)
            self._add_value(profile.add_element(), field, depth)
        else:
            self._add_value(profile, field, depth)

    def _add_value(self, profile: PathProfile, field: FieldDescriptor, depth: int) -> None:
        if field.message_type:
            self.add_message(profile, field.message_type, depth)
        else:
            profile.declare_type(_SCALAR_TYPES[get_type_name(field)])
