"""Reads what Confluent's AvroConverter and JsonSchemaConverter wrote as JsonConverter's message with its schema."""

import json
from base64 import b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from string.templatelib import Template
from typing import Any

from ...errors import InvalidMappingError
from ...registry import RegisteredSchema
from ...sql.expressions import build_if, coalesce_strings
from ..avro.program import AvroProgram
from ..avro.resolution import ParsedSchema
from ..binary.cursor import UnsupportedSchemaError
from ..binary.interpreter import build_constant_table
from ..binary.program import EntryPoint, Program
from ..binary.typed_parser import add_to_layers, build_typed_json
from ..framing import parse_header, prepend_schema_id
from ..json.read_schema import ReadSchema
from ..layers import Layers
from ..text import remove_type_tags

type ConnectSchema = dict[str, Any]

_AVRO_TYPES = {"int": "int32", "long": "int64", "enum": "string", "fixed": "bytes", "record": "struct"}
_JSON_TYPES = {"integer": "int64", "number": "double", "float32": "float", "float64": "double", "object": "struct"}
# For Avro's logical types without a `connect.name`. An instant is decoded to text, and the others stay encoded.
_INSTANTS = ("timestamp-millis", "timestamp-micros", "timestamp-nanos")
_LOGICAL_NAMES = {
    "decimal": "org.apache.kafka.connect.data.Decimal",
    "date": "io.debezium.time.Date",
    "time-millis": "io.debezium.time.Time",
    "time-micros": "io.debezium.time.MicroTime",
    "local-timestamp-millis": "io.debezium.time.Timestamp",
    "local-timestamp-micros": "io.debezium.time.MicroTimestamp",
    "local-timestamp-nanos": "io.debezium.time.NanoTimestamp",
    **dict.fromkeys(_INSTANTS, "io.debezium.time.ZonedTimestamp"),
}
_MAX_DEPTH = 4  # an envelope, its row, an array, and the struct in that. It also ends a recursive schema


class ConnectProgram(Program):
    """Encloses each payload in an envelope. A subclass adds the schema of each start to `_schemas`."""

    has_field_numbers = False

    def __init__(self) -> None:
        self._schemas: dict[int, ConnectSchema] = {}

    def build_interpreter(self, start: Template, position: Template) -> Template:
        texts = {key: json.dumps(_trim_envelope(value), separators=(",", ":")) for key, value in self._schemas.items()}
        schema = t"try_element_at({build_constant_table(texts, t'MAP<STRING, STRING>')}, string({start}))"
        return t"""concat('{{"schema":', {schema}, ',"payload":', {self._build_payload(start, position)}, '}}')"""

    def _build_payload(self, start: Template, position: Template) -> Template:
        return t"string(substr(value, {position}))"


class JsonSchemaProgram(ConnectProgram):
    format = "json"

    def add_registered_schema(
        self, schema: RegisteredSchema, header: bytes, readers: Sequence[RegisteredSchema]
    ) -> list[EntryPoint]:
        try:
            self._schemas[start := len(self._schemas)] = convert_json_schema(schema)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InvalidMappingError(
                f"The registry's schema {parse_header(header)} is not a JSON Schema of Kafka Connect ({error!r:.200}).",
                'To read the records without their types, set format_options={"framed": True} instead of the registry.',
            ) from None
        return [EntryPoint(header, start)]


class ConnectAvroProgram(ConnectProgram):
    format = "avro"

    def __init__(self) -> None:
        super().__init__()
        self._program = AvroProgram([], None, ReadSchema())
        self._typed_texts: list[Template] = []

    def add_registered_schema(
        self, schema: RegisteredSchema, header: bytes, readers: Sequence[RegisteredSchema]
    ) -> list[EntryPoint]:
        connect_schema = convert_avro_schema(schema, f"The registry's schema {parse_header(header)}")
        references = {name: _remove_logical_types(text) for name, text in schema.references.items()}
        encoded = replace(schema, text=_remove_logical_types(schema.text), references=references)
        [entry] = self._program.add_registered_schema(encoded, header, ())
        assert entry.start is not None
        self._schemas[entry.start] = connect_schema
        return [entry]

    def add_typed_parsers(self, counts: Mapping[EntryPoint, int], layers: Layers) -> None:
        data = layers.bind_column(prepend_schema_id("value", t"value"))
        for entry, record_count in counts.items():
            assert entry.start is not None
            position = build_if(entry.has_prefix(data), len(entry.prefix) + 1)
            with suppress(UnsupportedSchemaError):
                text = add_to_layers(
                    partial(build_typed_json, *self._program.build_reader(entry.start), data, position),
                    layers,
                    record_count,
                )
                self._typed_texts.append(build_if(t"value = {data}", text))  # there, `value` can also be the key

    def _build_payload(self, start: Template, position: Template) -> Template:
        return remove_type_tags(
            coalesce_strings([*self._typed_texts, self._program.build_interpreter(start, position)])
        )


def convert_avro_schema(schema: RegisteredSchema, title: str) -> ConnectSchema:
    parsed = ParsedSchema.parse(title, [*schema.references.values(), schema.text])

    def convert_field(name: str, avro_type: Any, depth: int) -> ConnectSchema:
        is_optional = any(node["type"] == "null" for node in parsed.get_branches(avro_type))
        return convert_type(avro_type, depth + 1) | {"field": name, "optional": is_optional}

    def convert_type(avro_type: Any, depth: int) -> ConnectSchema:
        branches = [node for node in parsed.get_branches(avro_type) if node["type"] != "null"]
        if len(branches) != 1 or depth > _MAX_DEPTH:
            return {"type": "struct"}
        [node] = branches
        logical_name = _LOGICAL_NAMES.get(node.get("logicalType", ""))
        result = _convert_annotations(node, node.get("connect.name") or logical_name or node.get("name"))
        if (default := node.get("connect.default")) is not None:  # Avro writes bytes as ISO-8859-1
            is_bytes = result["type"] == "bytes" and isinstance(default, str)
            result["default"] = b64encode(default.encode("iso-8859-1", "replace")).decode() if is_bytes else default
        if _is_instant(node):
            result["type"] = "string"
        elif node.get("logicalType") == "decimal":
            result["parameters"] = {"scale": str(node.get("scale", 0))} | result.get("parameters", {})
            if "connect.name" not in node:  # otherwise the precision may be the converter's default of 64
                result["parameters"]["connect.decimal.precision"] = str(node.get("precision"))
        if "fields" in node:
            result["fields"] = [convert_field(field["name"], field["type"], depth) for field in node["fields"]]
        elif "items" in node:
            result["items"] = convert_type(node["items"], depth + 1)
        elif "values" in node:
            result |= {"keys": {"type": "string"}, "values": convert_type(node["values"], depth + 1)}
        return result

    return convert_type(parsed.root, 0)


def convert_json_schema(schema: RegisteredSchema) -> ConnectSchema:
    documents = {name: json.loads(text) for name, text in {**schema.references, "": schema.text}.items()}

    def resolve_reference(node: Any) -> Any:
        if "$ref" not in node:
            return node
        name, _, pointer = node["$ref"].partition("#")
        target = documents[name]
        for step in pointer.split("/")[1:]:
            target = target[step]
        return target

    def list_branches(node: Any) -> list[Any]:
        node = {"type": "object"} | resolve_reference(node)
        types = node["type"] if isinstance(node["type"], list) else [node["type"]]
        branches = node.get("oneOf") or node.get("anyOf") or [{"type": name} for name in types]
        return [node | resolve_reference(branch) for branch in branches]

    def convert_field(name: str, node: Any, depth: int) -> ConnectSchema:
        is_optional = any(branch["type"] == "null" for branch in list_branches(node))
        return convert_type(node, depth + 1) | {"field": name, "optional": is_optional}

    def convert_type(node: Any, depth: int) -> ConnectSchema:
        branches = [branch for branch in list_branches(node) if branch["type"] != "null"]
        if len(branches) != 1 or depth > _MAX_DEPTH:
            return {"type": "struct"}
        [node] = branches
        result = _convert_annotations(node, node.get("title"))
        if node.get("default") is not None:
            result["default"] = node["default"]
        if "properties" in node:
            members = sorted(node["properties"].items(), key=lambda member: member[1].get("connect.index", 0))
            result["fields"] = [convert_field(name, member, depth) for name, member in members]
        elif "items" in node:
            result["items"] = convert_type(node["items"], depth + 1)
        elif result["type"] == "map":
            result |= {"keys": {"type": "string"}, "values": convert_type(node["additionalProperties"], depth + 1)}
        return result

    return convert_type(documents[""], 0)


def _convert_annotations(node: Mapping[str, Any], name: str | None) -> ConnectSchema:
    literal_type = node.get("connect.type", node["type"])
    members = {
        "type": (_AVRO_TYPES | _JSON_TYPES).get(literal_type, literal_type),
        "name": name,
        "parameters": node.get("connect.parameters"),
    }
    return {key: value for key, value in members.items() if value}


def _is_instant(node: Mapping[str, Any]) -> bool:
    return node.get("logicalType") in _INSTANTS and "connect.name" not in node


def _remove_logical_types(text: str) -> str:
    """Keep the values encoded as JsonConverter has them, so that Debezium's conversions apply to both."""

    def remove_annotations(node: dict[str, Any]) -> dict[str, Any]:
        removed = () if _is_instant(node) else ("logicalType", "connect.name")
        return {key: value for key, value in node.items() if key not in removed}

    return json.dumps(json.loads(text, object_hook=remove_annotations))


def _trim_envelope(schema: ConnectSchema) -> ConnectSchema:
    """Each message is parsed with its schema, so an envelope keeps only `after` and the name of `source`."""
    fields = {field["field"]: field for field in schema.get("fields", ())}
    if not (fields.keys() >= {"op", "source"} and "fields" in fields.get("after", ())):
        return schema
    return schema | {"fields": [fields["after"], {"field": "source", "name": fields["source"].get("name")}]}
