"""The route stage, which reads Kafka once into a cache, and each table's view of that cache."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from operator import attrgetter
from string.templatelib import Template
from typing import Any

from ..config import LoadConfig
from ..errors import InvalidMappingError, LoadError
from ..formats.cdc import find_dialect
from ..formats.cdc.wire import WireFormat
from ..formats.columns import INDEX, IS_SPLIT, OFFSET, PARTITION, RAW_KEY, RAW_VALUE, REASON, TIMESTAMP, TOPIC
from ..formats.failure import translate_fatal_errors
from ..formats.framing import prepend_schema_id
from ..kafka.reader import KafkaReader, OffsetRange, PartitionOffsets
from ..kafka.records import sample_values
from ..kafka.source import HEADERS_COLUMN, KAFKA_COLUMNS, create_kafka_view, includes_headers
from ..ledger import Ledger, LedgerView, SliceEntry
from ..pipeline import Pipeline, build_pipeline
from ..pipeline.scan import scan_slices
from ..pipeline.slice_expressions import build_long_array
from ..pipeline.stages import apply_stages, decode_records, validate_rows
from ..planning.plan import LoadPlan
from ..sql.expressions import build_case, build_if
from ..sql.relation import Relation
from ..sql.session import SqlSession, apply_settings, build_view_statement, create_views
from ..sql.template import Identifier
from ..sql.types import RESERVED_PREFIX, STRING, Column, DataType
from ..tables import TableMetadata
from ..task_settings import RouteSelection
from ..window import Window
from .change_routes import build_source_route, extract_name_parts, parse_members
from .config import CHANGE_PREFIX, is_source_route, select_columns
from .idle import find_idle_windows
from .routing_table import count_selected

ROUTE = Column(f"{RESERVED_PREFIX}route", STRING)  # NULL if it is missing, or if the row has a REASON
IS_EMPTY = Column(f"{RESERVED_PREFIX}is_empty", DataType("boolean"))  # a tombstone, a heartbeat or an empty array

MAX_CACHES = 3  # a window, the time before it that deduplication reads, and a slice that extends beyond the window
_BATCH_BYTES = 8 * 2**20  # Spark holds one batch of a cache in memory for each task
_SOURCE_VIEW = Identifier("lindorm_kafka_source")
_TIMESTAMP_TYPE = Column(f"{RESERVED_PREFIX}timestamp_type", DataType("int"))
_HEADERS = Column(f"{RESERVED_PREFIX}headers", HEADERS_COLUMN.type)
_CACHED_FIELDS = dict(
    zip(
        (*KAFKA_COLUMNS, HEADERS_COLUMN),
        (RAW_KEY, RAW_VALUE, TOPIC, PARTITION, OFFSET, TIMESTAMP, _TIMESTAMP_TYPE, _HEADERS),
        strict=True,
    )
)
_COORDINATES = (TOPIC, PARTITION, OFFSET, TIMESTAMP)
_SAMPLE_SIZE = 20  # for the size of a record
_cache_numbers = count()

type RouteCounts = Mapping[str | None, tuple[int, int, int]]
"""The fields of `ScanCounts` by route. DEFAULT_KEY stands for the values that are not counted separately."""


@dataclass(frozen=True)
class PipelineFactory:
    """Builds a pipeline that decodes some values of each record, for no table."""

    config: LoadConfig
    table: TableMetadata
    plan: LoadPlan
    ledger: Ledger
    kafka: KafkaReader
    session: SqlSession

    def build_pipeline(self, columns: Sequence[Column], arguments: Mapping[str, Any], *, is_sampled: bool) -> Pipeline:
        config, table = self.config.model_copy(update=arguments), replace(self.table, columns=tuple(columns))
        if is_sampled:
            with suppress(InvalidMappingError):  # records that lack these values are bad, but the mapping is valid
                return build_pipeline(config, table, self.plan, self.ledger, self.kafka, self.session)
        return build_pipeline(config, table, replace(self.plan, entries=[]), self.ledger, self.kafka, self.session)


class Router:
    """Caches the records with their ROUTE. Spark releases a cache when its session ends, also after a kill.

    :param definition: the result of `define_route`
    :param value_pattern: in a database sync, matches the selected source tables. Any message of another is valid
    """

    def __init__(
        self, factory: PipelineFactory, definition: Mapping[str, Any], value_pattern: str | None = None
    ) -> None:
        self.session, self._kafka = factory.session, factory.kafka
        self.counts: dict[tuple[OffsetRange, ...], RouteCounts] = {}
        self._caches: dict[tuple[OffsetRange, ...], Identifier] = {}  # the most recently used is last
        self._is_sync, self._value_pattern, self._wire = is_source_route(definition), value_pattern, None
        self._column = Column("unused" if self._is_sync else definition["route_by"], STRING)
        columns, undeclared = select_columns(definition["columns"], [self._column.name])
        arguments = {
            "columns": columns,
            "format": definition["format"],
            "format_options": definition.get("format_options"),
        }
        if find_dialect(definition["format"]):
            open_registry = factory.config.connection.open_registry
            self._wire = WireFormat.parse(definition["format"], definition.get("format_options"), open_registry)
            paths = {name: _to_path(source) for name, source in columns.items()}
            arguments = {"format": "json", "columns": paths}
        decoded = [Column(name, STRING) for name in dict.fromkeys([self._column.name, *undeclared])]
        self._pipeline = factory.build_pipeline(decoded, arguments, is_sampled=not self._wire)
        self._splits_records = not self._wire and self._pipeline.split_expression is not None
        self.may_have_schema_ids = not self._wire  # that a table's sample needs. A change log samples its rows instead

    def read_rows(self, offset_ranges: Sequence[OffsetRange]) -> Relation:
        """Return the cached rows of `offset_ranges`. Kafka is read only if no cache has them all."""
        requested = tuple(offset_range for offset_range in offset_ranges if offset_range.offset_count)
        cached = next((cached for cached in self._caches if _contains_ranges(cached, requested)), requested)
        self._caches[cached] = view = self._caches.pop(cached, None) or self._create_cache(cached)
        rows = Relation.from_view(view, (*_CACHED_FIELDS.values(), INDEX, IS_SPLIT, IS_EMPTY, REASON, ROUTE))
        return rows if cached == requested else rows.filter_rows(_build_range_filter(requested))

    def restore_records(self, rows: Relation, *, has_headers: bool) -> Relation:
        """Give cached rows the columns of a Kafka view."""
        fields = {name: field for name, field in _CACHED_FIELDS.items() if has_headers or name != HEADERS_COLUMN}
        position = [INDEX, IS_SPLIT] if self._splits_records else []
        items = [*(t"{field} AS {name}" for name, field in fields.items()), *position]
        return rows.with_query(t"SELECT {items} FROM {rows.source}", [*fields, *position])

    def release_caches(self, retained_count: int = 0) -> None:
        while len(self._caches) > retained_count:
            with suppress(LoadError):  # a closed session has released its caches
                self.session.execute(t"DROP VIEW IF EXISTS {self._caches.pop(next(iter(self._caches)))}")

    def _create_cache(self, offset_ranges: tuple[OffsetRange, ...]) -> Identifier:
        self.release_caches(MAX_CACHES - 1)
        session, record_bytes = self.session, self._pipeline.record_bytes
        if self._wire and offset_ranges:  # the pipeline has no sample
            sample = sample_values(
                self._kafka, None, [max(offset_ranges, key=attrgetter("offset_count"))], _SAMPLE_SIZE
            )
            record_bytes = sum(map(len, sample)) // max(len(sample), 1)
        entry = SliceEntry(Window(0, 0), offset_ranges, (), False, "")
        options = {**self._pipeline.source_options, "includeHeaders": "true"}  # any table may read them
        scan = scan_slices(session, self._kafka, [entry], options, record_bytes, _SOURCE_VIEW)
        rows = self._add_route(scan.records)
        # Sorted, so that a table skips the batches of the other routes.
        rows = rows.with_query(
            t"SELECT * FROM (SELECT {scan.hint} * FROM {rows.source}) SORT BY {ROUTE}, {TOPIC}, {PARTITION}, {OFFSET}"
        )
        view = Identifier(f"lindorm_kafka_routed{next(_cache_numbers)}")
        create_views(session, rows.as_view(view).views)
        batch_size = min(max(_BATCH_BYTES // max(record_bytes, 1), 1), 10_000)
        apply_settings(session, {"spark.sql.inMemoryColumnarStorage.batchSize": batch_size})
        session.execute(t"CACHE LAZY TABLE {view} OPTIONS ('storageLevel' = 'DISK_ONLY')")
        return view

    def _add_route(self, records: Relation) -> Relation:
        pipeline = self._pipeline
        assert pipeline.decoder
        records = pipeline.expand_records(records, split=self._splits_records)
        records = records.with_columns({_TIMESTAMP_TYPE: t"timestampType", _HEADERS: t"headers", RAW_VALUE: t"value"})
        if self._wire and self._is_sync:
            return self._add_source_route(records, self._wire)
        if self._wire:
            records = extract_name_parts(parse_members(records, self._wire, self.session), self._wire.dialect)
        records = records.with_columns({IS_EMPTY: t"value IS NULL"})
        decoder = replace(pipeline.decoder, plan=replace(pipeline.decoder.plan, keeps_tombstones=True))
        parser = None
        if decoder.plan.build_parser:
            create_views(self.session, records.views)
            parser = decoder.plan.build_parser(records.source)
        rows = decode_records(records, decoder, parser, "lindorm_kafka_route")
        rows = validate_rows(apply_stages(rows, pipeline.row_stages), [])
        has_route = t"true" if pipeline.decoder.plan.keeps_tombstones else t"NOT {IS_EMPTY}"
        route = build_if(t"{has_route} AND {REASON} IS NULL", self._column)
        items = [*_CACHED_FIELDS.values(), INDEX, IS_SPLIT, IS_EMPTY, t"{build_if(has_route, REASON)} AS {REASON}"]
        return rows.with_query(t"SELECT {items}, {route} AS {ROUTE} FROM {rows.source}")

    def _add_source_route(self, records: Relation, wire: WireFormat) -> Relation:
        records = records.with_columns({RAW_KEY: t"key"})
        messages = parse_members(records, wire, self.session)
        messages, route, is_empty, reason = build_source_route(messages, wire, self._value_pattern)
        fields = [t"{name if field in _COORDINATES else field} AS {field}" for name, field in _CACHED_FIELDS.items()]
        items = [*fields, t"0 AS {INDEX}", t"false AS {IS_SPLIT}", t"{is_empty} AS {IS_EMPTY}", t"{reason} AS {REASON}"]
        return messages.with_query(t"SELECT {items}, {route} AS {ROUTE} FROM {messages.source}")


@dataclass(frozen=True)
class TableRecords:
    """The `RouteSource` of one table. `view` is the routing table's ledger."""

    router: Router
    selection: RouteSelection
    view: LedgerView
    topic_pattern: str | None

    def get_boundaries(self, topic: str, window: Window) -> dict[int, PartitionOffsets]:
        return self.view.get_boundaries(topic, window, self.topic_pattern)

    def find_idle_windows(self, view: LedgerView, since_ms: int) -> dict[str, list[Window]]:
        return find_idle_windows(self.view, view, since_ms)

    def is_idle(self, entry: SliceEntry) -> bool:
        """Whether a slice of the routing table is known to have no records for this table."""
        return count_selected(entry, self.selection) == (0, 0)

    def create_view(
        self, session: SqlSession, name: Identifier, offset_ranges: Sequence[OffsetRange], options: Mapping[str, str]
    ) -> Relation:
        if not any(offset_range.offset_count for offset_range in offset_ranges):
            return create_kafka_view(session, name, [], options)
        records = self.router.restore_records(self._select_rows(offset_ranges), has_headers=includes_headers(options))
        session.execute(build_view_statement(name, records.query))
        return Relation.from_view(name, records.columns)

    def sample_values(self, offset_ranges: Sequence[OffsetRange], count: int) -> list[bytes]:
        row_count, *_ = self.get_counts(offset_ranges) or [sum(item.offset_count for item in offset_ranges)]
        if not row_count:
            return []
        rows = self._select_rows(offset_ranges).filter_rows(t"NOT {IS_EMPTY} AND {RAW_VALUE} IS NOT NULL")
        value = (
            prepend_schema_id("value", t"{RAW_VALUE}", t"{_HEADERS}") if self.router.may_have_schema_ids else RAW_VALUE
        )
        query = t"SELECT hex({value}) FROM {rows.source} LIMIT {count}"
        with translate_fatal_errors():
            return [bytes.fromhex(text) for (text,) in self.router.session.execute(query)]

    def get_counts(self, offset_ranges: Sequence[OffsetRange]) -> tuple[int, int, int] | None:
        if (counts := self.router.counts.get(tuple(offset_ranges))) is None:
            return None
        selection = self.selection
        own = [counts[key] for key in counts if key is not None and (key in selection.values) != selection.is_default]
        rows, tombstones, records = (sum(column) for column in zip((0, 0, 0), *own, strict=True))
        return rows, tombstones, records

    def _select_rows(self, offset_ranges: Sequence[OffsetRange]) -> Relation:
        values = self.selection.values
        condition = t"{ROUTE} IN ({values})"
        if self.selection.is_default:
            condition = t"NOT {condition}" if values else t"{ROUTE} IS NOT NULL"
        return self.router.read_rows(offset_ranges).filter_rows(condition)


def _to_path(source: Any) -> Any:
    """Replace `change.table` with its path in the result of `extract_name_parts`."""
    if isinstance(source, Mapping):
        return {key: _to_path(value) if key == "path" else value for key, value in source.items()}
    text = source.strip().lower()
    return f"$.{text.removeprefix(CHANGE_PREFIX)}" if text.startswith(CHANGE_PREFIX) else source


def _contains_ranges(outer: Sequence[OffsetRange], inner: Sequence[OffsetRange]) -> bool:
    available = {(item.topic, key): offsets for item in outer for key, offsets in item.ranges.items()}
    return all(
        offsets[0] in (cached := available.get((item.topic, key), range(0))) and offsets[-1] in cached
        for item in inner
        for key, offsets in item.ranges.items()
    )


def _build_range_filter(offset_ranges: Sequence[OffsetRange]) -> Template:
    def build_condition(offset_range: OffsetRange) -> Template:
        bounds = (build_long_array(offsets) for offsets in (offset_range.start, offset_range.end))
        start, end = (t"try_element_at({offsets}, {PARTITION} + 1)" for offsets in bounds)
        return t"{OFFSET} >= {start} AND {OFFSET} < {end}"

    return build_case(((t"{TOPIC} = {item.topic}", build_condition(item)) for item in offset_ranges), False)
