"""Determines the schema of each record from `format_options`, and builds the interpreter for those schemas."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from string.templatelib import Template
from typing import Any, Self

from ...errors import (
    ConflictingArgumentsError,
    InvalidArgumentError,
    InvalidConnectionError,
    InvalidMappingError,
    LimitExceededError,
    format_list,
)
from ...registry import RegisteredSchema
from ...sql.expressions import bind_value, build_array, build_case, build_if, build_lambda, build_struct
from ...sql.template import Identifier
from ..fields import DecodeTarget, require_string
from ..format_plan import FormatContext
from ..framing import GUID_HEADER_SIZE, HEADER_SIZE, find_header, parse_framing, parse_header, prepend_schema_id
from ..layers import Layers
from ..text import replace_regex
from .interpreter import build_constant_table
from .program import EntryPoint, Program, RecordProgram

_MAX_SCHEMA_ID = 2**31 - 1  # an id is a Java int

_SCHEMA_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "avro": ((str, Mapping, list), "Pass its JSON, as a string or a dict."),
    "protobuf": ((str, bytes), "Pass the text of a .proto file, or the bytes of a descriptor set."),
}

MAX_SCHEMA_IDS = 1000
# The interpreter reads this many records in the time that planning a typed parser for their schema takes.
MIN_TYPED_RECORDS = 10_000
MAX_TYPED_SCHEMAS = 4

_USE_REGISTRY = 'Read each record with its own schema: format_options={"registry_conn_id": "schema_registry"}.'
_LIST_SCHEMA_IDS = 'add "schema_ids": [...] to format_options, with the ids that have the fields of that schema.'
MISSING_HEADER = "the value does not begin with a header that names a schema, as a registry's serializer writes"
_ENTRY_POINTS_TYPE = t"ARRAY<STRUCT<prefix: STRING, start: INT, error: STRING>>"


@dataclass(frozen=True)
class SchemaOptions:
    schema: Any  # the inline schema. It is the writer's, or with a registry the reader's
    registry_conn_id: str | None
    framed: bool  # whether each record starts with a registry's header although there is no registry
    schema_ids: tuple[int, ...]  # the ids in those headers that the inline schema can read
    message: str | None  # the Protobuf type of records that have no header

    @classmethod
    def parse(cls, format_name: str, options: Mapping[str, Any]) -> Self:
        schema, registry_conn_id, schema_ids = map(options.get, ("schema", "registry_conn_id", "schema_ids"))
        has_both = schema is not None and registry_conn_id is not None
        if (schema is None and registry_conn_id is None) or (has_both and format_name != "avro"):
            raise ConflictingArgumentsError(
                f"format={format_name!r} needs either a schema or a registry.",
                'Set format_options={"schema": ...} or format_options={"registry_conn_id": "schema_registry"}.',
            )
        schema_types, remediation = _SCHEMA_TYPES[format_name]
        if schema is not None and not isinstance(schema, schema_types):
            cause = f"schema in format_options cannot be of type {type(schema).__name__}."
            raise InvalidArgumentError(cause, remediation)
        registry_conn_id, framed = parse_framing(options)
        if schema_ids is not None and (registry_conn_id is not None or not framed):
            raise ConflictingArgumentsError(
                "schema_ids in format_options applies only to framed records that are read without a registry.",
                'Remove it, or set format_options={"schema": ..., "framed": True, "schema_ids": [...]}.',
            )
        if (message := options.get("message")) is not None:
            require_string("message in format_options", message)
        return cls(
            schema, registry_conn_id, framed, () if schema_ids is None else _parse_schema_ids(schema_ids), message
        )

    def compute_schema_hash(self) -> str:
        """Return the stored key of the schema's pinned id. An Avro schema has the same hash as text and as a dict."""
        if isinstance(self.schema, bytes):
            return hashlib.sha256(self.schema).hexdigest()[:16]
        is_json = isinstance(self.schema, str) and self.schema.lstrip().startswith(("{", "["))
        text = json.dumps(json.loads(self.schema) if is_json else self.schema, sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def _parse_schema_ids(ids: object) -> tuple[int, ...]:
    if isinstance(ids, list | tuple) and ids and all(type(item) is int and 0 <= item <= _MAX_SCHEMA_ID for item in ids):
        return tuple(sorted(set(ids)))
    raise InvalidArgumentError(
        f"schema_ids in format_options is {ids!r}, not a list of schema ids.", "Write it as [7, 8]."
    )


def _find_entry(entries: Sequence[EntryPoint], value: bytes, *, ignores_id: bool) -> EntryPoint | None:
    value = bytes(HEADER_SIZE) + value[HEADER_SIZE:] if ignores_id and value.startswith(b"\0") else value
    return next((entry for entry in entries if value.startswith(entry.prefix)), None)


def _frame_fields(fields: Sequence[str]) -> Template:
    return build_array(prepend_schema_id(field, t"{Identifier(field)}") for field in fields)


def _select_framed(source: Template, fields: Sequence[str]) -> Template:
    return t"(SELECT explode({_frame_fields(fields)}) AS value FROM {source})"


class SchemaResolver:
    """Compiles into `program` the schemas that the records need, each once."""

    def __init__(self, program: Program, context: FormatContext, target: DecodeTarget, options: SchemaOptions) -> None:
        self._program, self._context, self._target, self._options = program, context, target, options
        self._schemas: dict[bytes, RegisteredSchema | None] = {}
        self._latest_versions: dict[bytes, RegisteredSchema | None] = {}
        self._compiled: dict[tuple[bytes, tuple[bytes, ...]], list[EntryPoint]] = {}
        self._header_counts = Counter[bytes]()  # in the last scan
        # An inline schema has no id, so it is compiled for a header of zeros.
        header = bytes(HEADER_SIZE if options.framed else 0)
        self._inline: list[EntryPoint] = []
        if options.registry_conn_id is None:
            assert isinstance(program, RecordProgram)
            self._inline = program.add_inline_schema(options.schema, header)

    def group_sample(self) -> dict[EntryPoint, list[bytes]]:
        """Return the sampled payloads of each entry point that has a start. Its prefix is that of its records."""
        conn_id, entries, sample = self._options.registry_conn_id, self._inline, self._context.sample
        if conn_id is None and not self._options.framed:
            return {entries[0]: list(sample)}
        values = [value for value in sample if find_header(value)]
        if conn_id is not None:
            entries = self._get_registry_entries(conn_id, list(filter(None, map(find_header, values))))
        groups = defaultdict(list)
        for value in values:
            if (entry := _find_entry(entries, value, ignores_id=conn_id is None)) and entry.start is not None:
                groups[replace(entry, prefix=value[: len(entry.prefix)])].append(value[len(entry.prefix) :])
        return groups

    def resolve_entries(self, source: Template, fields: Sequence[str] = ("value",)) -> list[EntryPoint]:
        """Compile the schemas of the `fields` "key" and "value" of the records in `source`."""
        if conn_id := self._options.registry_conn_id:
            return self._get_registry_entries(
                conn_id, self._fetch_headers(_select_framed(source, fields), has_guids=True)
            )
        return self._get_framed_entries(source) if self._options.framed and not self._ignores_ids else self._inline

    def is_current(self, entry: EntryPoint, entries: Sequence[EntryPoint]) -> bool:
        """Whether `entries` read a prefix of `group_sample` in the same way. Other records can change its reader."""
        match = _find_entry(entries, entry.prefix, ignores_id=self._ignores_ids)
        return match is not None and match.start == entry.start

    def find_used_starts(self, source: Template) -> list[int]:
        """Return the start of each schema that the records in `source` use, in the order of their ids."""
        if len(starts := {entry.start for entry in self._inline}) > 1 or not starts:
            lookup = self._build_entry_lookup(self.resolve_entries(source))
            source = _select_framed(source, ["value"]) if self._options.registry_conn_id else source
            query = t"SELECT DISTINCT {lookup}.start FROM {source}"
            starts = {start for (start,) in self._context.session.execute(query)}
        return sorted(start for start in starts if start is not None)

    def build_parser(self, entries: Sequence[EntryPoint]) -> Template:
        """Build a struct of a record's `json`, and of the `error` if that is NULL."""
        parser = self._build_value_parser(entries)
        return (
            t"transform({_frame_fields(['value'])}, value -> {parser})[0]" if self._options.registry_conn_id else parser
        )

    def build_parser_layers(self, source: Template, fields: Sequence[str], name: str) -> list[dict[str, Template]]:
        """End with the column `name`, which has the result of `build_parser` for each of `fields`."""
        entries, layers = self.resolve_entries(source, fields), Layers()
        counts = Counter({entry: self._header_counts[entry.prefix] for entry in entries if entry.start is not None})
        if frequent := {
            entry: count for entry, count in counts.most_common(MAX_TYPED_SCHEMAS) if count >= MIN_TYPED_RECORDS
        }:
            self._program.add_typed_parsers(frequent, layers)
        parsers = t"transform({_frame_fields(fields)}, value -> {self._build_value_parser(entries)})"
        return [*layers.group_columns(), {name: parsers}]

    @property
    def _ignores_ids(self) -> bool:
        options = self._options
        is_inline = options.registry_conn_id is None and options.framed
        return is_inline and self._program.has_field_numbers and not options.schema_ids

    def _build_value_parser(self, entries: Sequence[EntryPoint]) -> Template:
        malformed = f"the value is not one complete {self._program.format.title()} record of its schema"

        def parse_value(entry: Template) -> Template:
            text = self._program.build_interpreter(t"{entry}.start", t"shiftright(length({entry}.prefix), 1) + 1")
            error = build_if(t"{entry} IS NULL", MISSING_HEADER, t"coalesce({entry}.error, {malformed})")
            return build_struct([("json", build_if(t"{entry}.start IS NOT NULL", text)), ("error", error)])

        return bind_value(self._build_entry_lookup(entries), parse_value)

    def _build_entry_lookup(self, entries: Sequence[EntryPoint]) -> Template:
        """Build the EntryPoint of a record."""
        rows = [vars(entry) | {"prefix": entry.prefix.hex().upper()} for entry in entries]
        prefix = t"hex(substring(value, 1, {max((len(entry.prefix) for entry in entries), default=0)}))"
        if self._ignores_ids:
            prefix = replace_regex(prefix, "^00.{8}", "00" * HEADER_SIZE)

        def find_entry(digits: Template) -> Template:
            is_match = build_lambda(lambda entry: t"startswith({digits}, {entry}.prefix)")
            return t"try_element_at(filter({build_constant_table(rows, _ENTRY_POINTS_TYPE)}, {is_match}), 1)"

        return bind_value(prefix, find_entry)

    def _get_framed_entries(self, source: Template) -> list[EntryPoint]:
        if not (schema_ids := self._options.schema_ids or self._pin_schema_id(source)):
            return []
        entries = [
            replace(entry, prefix=schema_id.to_bytes(HEADER_SIZE) + entry.prefix[HEADER_SIZE:])
            for schema_id in schema_ids
            for entry in self._inline
        ]
        error = f"its header does not name the schema in format_options, whose ids are: {format_list(schema_ids)}"
        return [*entries, EntryPoint(b"\0", error=error)]

    def _pin_schema_id(self, source: Template) -> list[int]:
        """Return the records' only id, if any. The bytes name no fields, so another version could be misread."""
        schema_ids = sorted(map(int.from_bytes, self._fetch_headers(source, has_guids=False)))
        if len(schema_ids) > 1:
            raise InvalidMappingError(
                f"The records were written with several schemas (ids {format_list(schema_ids)}), "
                "but format_options has one.",
                f"{_USE_REGISTRY} Or {_LIST_SCHEMA_IDS}",
            )
        if schema_ids and (store := self._target.schema_ids):
            pinned_id = store.pin_schema_id(self._options.compute_schema_hash(), schema_ids[0])
            if pinned_id != schema_ids[0]:
                raise InvalidMappingError(
                    f"The records were written with schema id {schema_ids[0]}, but {self._target.table} has "
                    f"pinned id {pinned_id} for the schema in format_options.",
                    f"{_USE_REGISTRY} Or set schema to the schema with id {schema_ids[0]}. Or {_LIST_SCHEMA_IDS}",
                )
        return schema_ids

    def _fetch_headers(self, source: Template, *, has_guids: bool) -> list[bytes]:
        """Scan all records without parsing them, since a sample can miss a version."""
        sizes = {b"\0": HEADER_SIZE} | ({b"\1": GUID_HEADER_SIZE} if has_guids else {})
        header = build_case(
            (t"substr(value, 1, 1) = {magic} AND length(value) >= {size}", t"hex(substr(value, 1, {size}))")
            for magic, size in sizes.items()
        )
        query = (
            t"SELECT {header}, count(*) FROM {source} WHERE {header} IS NOT NULL GROUP BY 1 LIMIT {MAX_SCHEMA_IDS + 1}"
        )
        if len(rows := self._context.session.execute(query)) > MAX_SCHEMA_IDS:
            raise LimitExceededError(
                f"The records name more than {MAX_SCHEMA_IDS:,} schema ids.",
                'If they have no registry header, set their schema: format_options={"schema": ...}.',
            )
        self._header_counts = Counter({bytes.fromhex(digits): count for digits, count in rows})
        return list(self._header_counts)

    def _get_registry_entries(self, conn_id: str, headers: Sequence[bytes]) -> list[EntryPoint]:
        headers = sorted(set(headers))
        self._fetch_schemas(conn_id, [header for header in headers if header not in self._schemas])
        entries = []
        for header in headers:
            # If the registry does not disclose the subject, the only known later versions are those of other records.
            has_latest = self._latest_versions.get(header) or not self._program.needs_reader_schemas
            numbered = (other for other in reversed(headers) if len(other) == HEADER_SIZE)  # GUIDs have no order
            later_headers = () if has_latest else tuple(other for other in numbered if other > header)
            if (header, later_headers) not in self._compiled:
                self._compiled[header, later_headers] = self._compile_registered_schema(header, later_headers)
            entries += self._compiled[header, later_headers]
        return entries

    def _fetch_schemas(self, conn_id: str, headers: Sequence[bytes]) -> None:
        if not (open_registry := self._context.open_registry):
            raise InvalidConnectionError(
                f"No schema registry client is available for registry_conn_id={conn_id!r}.",
                'Set format_options={"schema": ...} instead.',
            )
        with open_registry(conn_id) as registry:
            for header in headers:
                schema_id = parse_header(header)
                is_out_of_range = isinstance(schema_id, int) and schema_id > _MAX_SCHEMA_ID
                schema = None if is_out_of_range else registry.get_schema(schema_id)
                if schema and schema.format == self._program.format and self._program.needs_reader_schemas:
                    self._latest_versions[header] = registry.get_latest_version(schema_id, self._target.topics)
                self._schemas[header] = schema

    def _compile_registered_schema(self, header: bytes, later_headers: Sequence[bytes]) -> list[EntryPoint]:
        schema_id, schema = parse_header(header), self._schemas[header]
        if schema is None:
            return [EntryPoint(header, error=f"the registry has no schema {schema_id}")]
        if schema.format != self._program.format:
            return [EntryPoint(header, error=f"its schema {schema_id} is {schema.format}, not {self._program.format}")]
        candidates = [self._latest_versions.get(header), *(self._schemas[other] for other in later_headers)]
        readers = [reader for reader in candidates if reader and reader.format == schema.format]
        return self._program.add_registered_schema(schema, header, readers)
