"""Converts the records of a change log to the plain JSON messages of its dialect."""

from dataclasses import dataclass
from string.templatelib import Template
from typing import Self

from ...arguments import select_wire_options
from ...errors import ConflictingArgumentsError, InvalidArgumentError, format_list
from ...registry import OpenRegistry
from ...sql.expressions import NULL_STRING, build_if, coalesce_strings
from ...sql.relation import Relation
from ...sql.session import SqlSession
from ..binary.resolver import MISSING_HEADER, SchemaOptions, SchemaResolver
from ..columns import REASON
from ..fields import DecodeTarget
from ..format_plan import FormatContext
from ..framing import parse_framing, strip_header
from .dialects import Dialect, find_dialect
from .flattened import DELETE_MODES, ERROR, MESSAGE, build_flattened_layers


@dataclass(frozen=True)
class WireFormat:
    """How a connector serializes the messages of `dialect`."""

    dialect: Dialect
    open_registry: OpenRegistry | None = None
    registry_conn_id: str | None = None
    is_framed: bool = False
    delete_mode: str | None = None  # one of DELETE_MODES if the messages are flattened
    required_fields: tuple[str, ...] = ()  # those of "table" and "op" without which a flattened record is bad

    @classmethod
    def parse(cls, format_name: str, format_options: object, open_registry: OpenRegistry | None) -> Self:
        """Keys of `format_options` other than WIRE_OPTIONS are ignored."""
        dialect, options = find_dialect(format_name), select_wire_options(format_options)
        assert dialect
        if options and not dialect.is_connect:
            raise ConflictingArgumentsError(
                f"format_options has {format_list(options)}, which {dialect.name} does not use.", "Remove it."
            )
        conn_id, is_framed = parse_framing(options)
        if dialect.is_avro and conn_id is None:
            raise ConflictingArgumentsError(
                f"format={dialect.name!r} needs a schema registry.",
                'Set format_options={"registry_conn_id": "schema_registry"}.',
            )
        return cls(dialect, open_registry, conn_id, is_framed, _parse_delete_mode(options.get("flattened")))

    @property
    def is_plain(self) -> bool:
        return not (self.registry_conn_id or self.is_framed or self.delete_mode)

    def list_errors(self) -> list[tuple[Template, Template | str]]:
        """List the reasons why the layers of `parse_messages` find no message in a normalised record."""
        not_json = "the value is not one complete JSON object"
        unknown = f"the value is not a message of {self.dialect.name} that inserts, updates or deletes"
        if self.dialect.is_connect and not (self.registry_conn_id or self.is_framed):
            not_json += ". For Confluent's converters, set format_options['registry_conn_id']"
        if self.dialect.is_connect and not self.delete_mode:
            unknown += ". For ExtractNewRecordState, set format_options['flattened']"
        unreadable = [] if self.is_plain else [(t"{REASON} IS NOT NULL", t"{REASON}")]
        return [*unreadable, (t"_root_ IS NULL", not_json), (t"_action_ IS NULL", unknown)]


def normalize_messages(
    records: Relation, wire: WireFormat, session: SqlSession, view_prefix: str, *, with_keys: bool = False
) -> Relation:
    """Replace each `value`, and `with_keys` each `key`, with what Kafka Connect's JsonConverter would have written.

    For plain JSON the result is `records`. Otherwise `records` needs `headers` and its views must exist, and the result
    has further views, and a REASON for each unreadable record.
    """
    if wire.is_plain:
        return records
    contents, reasons = {"value": t"value", "key": t"key"}, [NULL_STRING]
    fields = list(contents) if with_keys or wire.delete_mode else ["value"]
    layers: list[dict[str, Template]] = []
    if wire.registry_conn_id:
        layers += _create_resolver(wire, session).build_parser_layers(records.source, fields, "_decoded_")
        for index, field in enumerate(fields):
            contents[field] = t"coalesce(binary(_decoded_[{index}].json), {contents[field]})"
        reasons.append(_build_decoding_error(wire.dialect, t"_decoded_[0]"))
    elif wire.is_framed:
        contents = {field: strip_header(content) for field, content in contents.items()}
    if wire.delete_mode:
        layers += build_flattened_layers(contents["value"], contents["key"], wire.delete_mode, wire.required_fields)
        contents["value"], reasons = MESSAGE, [*reasons, ERROR]
    replaced = [column for column in records.columns if column.name == "value" or (column.name == "key" and with_keys)]
    columns = {column: contents[column.name] for column in replaced} | {REASON: coalesce_strings(reasons)}
    return records.add_layers(layers, view_prefix).with_columns(columns)


def _parse_delete_mode(option: object) -> str | None:
    if option is None or option is False:
        return None
    if (mode := str(option).strip().lower().replace("_", "-")) not in DELETE_MODES:
        raise InvalidArgumentError(
            f"format_options['flattened'] cannot be {option!r}.",
            f"Use the value of delete.tombstone.handling.mode in ExtractNewRecordState: {format_list(DELETE_MODES)}. "
            "The mode drop removes deletes from the topic, so change it in the connector.",
        )
    return mode


def _create_resolver(wire: WireFormat, session: SqlSession) -> SchemaResolver:
    from .connect_schemas import ConnectAvroProgram, JsonSchemaProgram  # imports fastavro, unlike DAG parsing

    program = ConnectAvroProgram() if wire.dialect.is_avro else JsonSchemaProgram()
    options = SchemaOptions(None, wire.registry_conn_id, False, (), None)
    return SchemaResolver(program, FormatContext([], 0, session, wire.open_registry), DecodeTarget("", []), options)


def _build_decoding_error(dialect: Dialect, decoded: Template) -> Template:
    has_failed = t"value IS NOT NULL AND {decoded}.json IS NULL"
    if not dialect.is_avro:  # JSON without a schema id is still readable
        has_failed += t" AND {decoded}.error != {MISSING_HEADER}"
    converter = "AvroConverter" if dialect.is_avro else "JsonSchemaConverter"
    remediation = f": {dialect.name} expects the value.converter {converter}, with the registry of registry_conn_id"
    return build_if(has_failed, t"concat({decoded}.error, {remediation})")
