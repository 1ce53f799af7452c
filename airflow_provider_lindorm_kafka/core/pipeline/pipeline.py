"""Composes the stages that a `LoadConfig` asks for, and configures the session for them."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from string.templatelib import Template

from ..combinations import CHANGE_LOG_FORMATS
from ..config import LoadConfig
from ..errors import InvalidMappingError, format_list
from ..formats import REQUIRED_SETTINGS, Decoder, DecodeTarget, build_decoder
from ..formats.cdc import ChangeLog, sample_change_log, unnest_changes
from ..formats.columns import ABSENT_COLUMNS, IS_REMOVAL, OFFSET
from ..formats.declared_columns import find_masked_paths, parse_declarations
from ..formats.decoder import DATE_SETTINGS, DEFAULT_SETTINGS
from ..formats.fields import JsonPath, format_path
from ..kafka.reader import KafkaReader, OffsetRange
from ..kafka.records import create_records_view, sample_values
from ..kafka.source import KAFKA_VIEW, create_kafka_view, trim_to_last_record
from ..ledger import Ledger, SliceEntry
from ..planning.layout import PartitionLayout
from ..planning.plan import LoadPlan
from ..planning.slices import merge_offset_ranges
from ..sql.relation import Relation
from ..sql.session import (
    DYNAMIC_OVERWRITE,
    STABLE_VIEW_PLANS,
    SqlSession,
    apply_settings,
    create_views,
    require_fixed_settings,
)
from ..sql.types import Column, is_reserved
from ..tables import TableMetadata
from ..tables.files import LISTING_SETTINGS
from ..tables.validity import exclude_validity_columns, require_no_validity_names
from .changes import guard_absent_inputs, mark_changes
from .checks import list_checks, list_result_checks
from .decode_target import build_decode_target
from .deduplicate import mark_tombstones
from .explode import explode_rows
from .explode_check import require_exploded_array
from .mapping import ColumnMapping, resolve_mapping
from .masking import mask_sample
from .not_null import fetch_not_null_columns, require_static_partitions
from .select import SELECT_SETTINGS, Select, apply_to_changes, check_results, expose_decoded_rows, resolve_select
from .select_effects import NO_EFFECTS, SelectEffects, analyze_select
from .stages import Stage, apply_stages, decode_records, split_records, validate_rows

logger = logging.getLogger(__name__)

SAMPLE_SIZE = 400
_MIN_SAMPLED_BYTES = 4 * 2**20
# Each file is renamed once instead of twice, and on an object store a rename is a copy. This algorithm can expose the
# files of a failed job, but only staging directories are written.
_COMMITTER_SETTINGS = {"mapreduce.fileoutputcommitter.algorithm.version": "2"}
LOAD_SETTINGS = {
    **DEFAULT_SETTINGS,
    **REQUIRED_SETTINGS,
    **_COMMITTER_SETTINGS,
    **LISTING_SETTINGS,
    # Spark's default without kafka, whose V1 reader converts every record once more than its V2 reader.
    "spark.sql.sources.useV1SourceList": "avro,csv,json,orc,parquet,text",
}
"""What `_configure_session` applies in most loads. A session that is opened with them needs no SET for them."""


@dataclass(frozen=True)
class Pipeline:
    """The transformation of a Kafka view into the table's rows. Its methods build SQL and execute none.

    The stages run in this order: `expand_records`, `decode_rows`, deduplication, the handling of bad and skipped rows,
    `apply_select`.

    :param mapping: None, like `decoder`, if `select` reads only the raw records
    :param row_stages: they follow the decoder in this order: explode, compute, filter
    :param reads_other_data: `select` joins a table, or it or a computed column calls a function whose result can change
    :param record_bytes: the average size of the sampled records
    """

    config: LoadConfig
    table: TableMetadata
    layout: PartitionLayout
    source_options: Mapping[str, str] = field(repr=False)  # it can contain credentials
    record_bytes: int
    mapping: ColumnMapping | None = None
    decoder: Decoder | None = None
    change_log: ChangeLog | None = None
    select: Select | None = None
    not_null_columns: Collection[Column] = ()
    reads_other_data: bool = False
    row_stages: Sequence[Stage] = ()

    @property
    def skips_rows(self) -> bool:
        """Whether a stage can mark a row as skipped or as a duplicate."""
        return bool(self.config.where or self.config.explode or self.config.deduplicate_by)

    @cached_property
    def masked_paths(self) -> dict[str, JsonPath]:
        """If there are any, no value of a record may appear in the quarantine or in an error."""
        return find_masked_paths(self.config, [column.name for column in (*self.table.columns, *self.layout.fields)])

    @property
    def split_expression(self) -> Template | None:
        """None if a record always holds one row."""
        return self.decoder.plan.split_expression if self.decoder and not self.change_log else None

    @property
    def unmatched_names(self) -> dict[str, list[str]]:
        """The columns and the record keys that have no counterpart in the sample."""
        decoder = None if self.select else self.decoder
        columns, keys = (decoder.unmatched_columns, decoder.unused_keys) if decoder else ([], [])
        return {"unmatched_columns": list(columns), "unused_keys": list(keys)}

    def expand_records(self, records: Relation, *, split: bool) -> Relation:
        """Produce one record for each row. Without `split`, the decoder rejects a record that holds several."""
        if self.change_log:
            return unnest_changes(records, self.change_log)
        return split_records(records, self.split_expression) if split and self.split_expression else records

    def decode_rows(self, records: Relation, entries: Sequence[SliceEntry], parser: Template | None) -> Relation:
        assert self.decoder
        assert self.mapping
        rows = apply_stages(decode_records(records, self.decoder, parser), self.row_stages)
        array_name = format_path(self.decoder.explode.array_path) if self.decoder.explode else None
        return validate_rows(rows, list_checks(self.config, self.mapping, self.layout, entries), array_name)

    def apply_select(self, rows: Relation, entries: Sequence[SliceEntry]) -> Relation:
        if not self.select:
            return rows
        checks = list_result_checks(self.config, self.layout, entries, self.select.columns)
        if self.mapping and self.mapping.primary_key:
            return apply_to_changes(rows, self.select, self.mapping, checks)
        results = self.select.apply_query(rows)
        return check_results(results, checks) if self.config.is_dynamic else results


def build_pipeline(
    config: LoadConfig, table: TableMetadata, plan: LoadPlan, ledger: Ledger, kafka: KafkaReader, session: SqlSession
) -> Pipeline:
    """Validate the mapping against `table` and a sample of the planned records, and apply the settings it needs."""
    table = exclude_validity_columns(config.mode, table)
    offset_ranges = merge_offset_ranges(plan.readable_entries)
    sample = sample_values(kafka, config.route, offset_ranges, SAMPLE_SIZE)
    record_bytes = sum(map(len, sample)) // max(len(sample), 1)
    not_null_columns = fetch_not_null_columns(session, table)
    if table.overwrites_by_filter and any(entry.is_overwrite for entry in plan.entries):
        require_static_partitions(session, table, not_null_columns)
    pipeline = Pipeline(
        config, table, plan.layout, config.connection.source_options, record_bytes, not_null_columns=not_null_columns
    )
    target = build_decode_target(config, table, plan.retention, ledger, kafka)
    effects = _analyze_select(pipeline, target, session)
    if config.uses_decoder:
        require_no_validity_names(config.mode, table.name, parse_declarations(config.columns))
        mapping = resolve_mapping(config, plan.layout, target, session, not_null_columns, effects)
        mapping.require_pure("The table's partitioning", table.description.partition_columns)
        mapping = guard_absent_inputs(mapping) if config.appends_changes else mapping
        pipeline = _add_decoder(pipeline, mapping, sample, plan.readable_entries, kafka, session)
        filter_stage = partial(mark_changes, mapping=mapping) if mapping.marks_changes else None
        pipeline = replace(
            pipeline,
            row_stages=[*pipeline.row_stages, *mapping.list_stages(filter_stage)],
            reads_other_data=any(item.expression.is_impure for item in mapping.computed),
        )
    if pipeline.masked_paths and config.on_bad_record == "quarantine":
        names = format_list(pipeline.masked_paths)
        logger.info("The quarantine omits each record's key and value, because these values are masked: %s.", names)
    _configure_session(session, pipeline)
    if pipeline.decoder and pipeline.mapping:
        require_exploded_array(config, pipeline.mapping, pipeline.decoder, offset_ranges, ledger, kafka, session)
    if config.select is not None:
        _create_empty_views(pipeline, effects, session)
        select = resolve_select(session, config, effects, table, plan.layout, target)
        return replace(pipeline, select=select, reads_other_data=select.reads_other_data or pipeline.reads_other_data)
    _check_unmatched_names(pipeline)
    return pipeline


def _analyze_select(pipeline: Pipeline, target: DecodeTarget, session: SqlSession) -> SelectEffects:
    """The mapping depends on the result, so the columns of `kafka_rows` come from one without keys or an event time."""
    config, layout, inputs = pipeline.config, pipeline.layout, []
    if config.select is None or not (config.is_dynamic or config.primary_key):
        return NO_EFFECTS
    if config.uses_decoder:
        unkeyed = config.model_copy(update={"primary_key": (), "order_by": (), "event_time": None})
        columns = resolve_mapping(unkeyed, layout, target, session).columns.values()
        inputs = [column for column in columns if not is_reserved(column.name)]
    return analyze_select(session, config, pipeline.table, layout, inputs)


def _add_decoder(
    pipeline: Pipeline,
    mapping: ColumnMapping,
    sample: list[bytes],
    entries: Sequence[SliceEntry],
    kafka: KafkaReader,
    session: SqlSession,
) -> Pipeline:
    options, change_log, source_options = mapping.options, None, pipeline.source_options
    route, offset_ranges = pipeline.config.route, merge_offset_ranges(entries)
    record_count, *_ = (route and route.get_counts(offset_ranges)) or [sum(entry.offset_count for entry in entries)]
    if pipeline.config.format in CHANGE_LOG_FORMATS:  # the decoder reads the rows of its changes, which are JSON
        primary_key, order_by = map(mapping.find_key_inputs, (mapping.primary_key, mapping.order_by))
        is_appended = pipeline.config.appends_changes
        change_log = ChangeLog(options, mapping.target, primary_key, order_by, session, is_appended=is_appended)
        if not change_log.wire.is_plain:
            source_options = {**source_options, "includeHeaders": "true"}
        apply_load_settings(session, pipeline.config, REQUIRED_SETTINGS, DEFAULT_SETTINGS)
        # Columns that follow the source's schemas match, and no other parser is faster for a small input.
        follows_source = pipeline.config.source_schemas and pipeline.config.schema_mode == "evolve"
        needs_rows = not follows_source or record_count * pipeline.record_bytes >= _MIN_SAMPLED_BYTES

        def open_records() -> Relation:
            limited = (trim_to_last_record(kafka, _limit_range(whole)) for whole in offset_ranges)
            # The first offsets may have no record of a route.
            return create_records_view(session, route, offset_ranges if route else list(limited), source_options)

        change_log, sample = sample_change_log(change_log, sample, open_records, SAMPLE_SIZE, needs_rows=needs_rows)
        options = replace(options, format="json", format_options={})
    sample = mask_sample(sample, pipeline.masked_paths, mapping.columns)
    decoder = build_decoder(options, mapping.target, sample, record_count, session, pipeline.config.explode)
    if decoder.explode:
        pipeline = replace(pipeline, row_stages=[partial(explode_rows, decoder=decoder)])
    if mapping.deletes_tombstones:  # the upsert writer decodes them from their keys
        decoder = replace(decoder, plan=replace(decoder.plan, keeps_tombstones=False))
    if mapping.deduplication_key and decoder.plan.keeps_tombstones:
        pipeline = replace(pipeline, row_stages=[mark_tombstones, *pipeline.row_stages])
    if decoder.needs_headers or (change_log and change_log.needs_headers):
        source_options = {**source_options, "includeHeaders": "true"}
    return replace(pipeline, mapping=mapping, decoder=decoder, change_log=change_log, source_options=source_options)


def _limit_range(offset_range: OffsetRange) -> OffsetRange:
    """Keep about SAMPLE_SIZE offsets, from the start of each partition."""
    count = SAMPLE_SIZE // max(len(offset_range.ranges), 1) + 1
    bounds = zip(offset_range.start, offset_range.end, strict=True)
    return replace(offset_range, end=tuple(min(end, start + count) for start, end in bounds))


def _configure_session(session: SqlSession, pipeline: Pipeline) -> None:
    config, decoder, mapping = pipeline.config, pipeline.decoder, pipeline.mapping
    [(key, v1_sources)] = session.execute(t"SET spark.sql.sources.useV1SourceList")
    defaults = {key: ",".join(source for source in v1_sources.split(",") if source.strip() != "kafka")}
    defaults |= _COMMITTER_SETTINGS | LISTING_SETTINGS
    required = DYNAMIC_OVERWRITE | STABLE_VIEW_PLANS
    timezone = {"spark.sql.session.timeZone": str(config.timezone)}
    if decoder:
        required |= timezone | dict(decoder.required_settings)
        defaults |= decoder.default_settings
    else:
        # A user's select may repeat an expression, and LOAD_SETTINGS can have disabled this.
        defaults |= (
            timezone | REQUIRED_SETTINGS | DATE_SETTINGS | {"spark.sql.subexpressionElimination.enabled": "true"}
        )
    # Otherwise each cached result of a shuffle takes 200 tasks.
    if config.deduplicate_by or (mapping and mapping.marks_changes):
        defaults["spark.sql.optimizer.canChangeCachedPlanOutputPartitioning"] = "true"
    apply_load_settings(session, config, required, defaults | (SELECT_SETTINGS if config.select is not None else {}))


def apply_load_settings(
    session: SqlSession, config: LoadConfig, required: Mapping[str, str], defaults: Mapping[str, str]
) -> None:
    """`session_conf` may override `defaults`, but not `required`."""
    user_settings = config.connection.user_settings
    require_fixed_settings(required, user_settings)
    apply_settings(session, {**{key: defaults[key] for key in defaults if key not in user_settings}, **required})


def _create_empty_views(pipeline: Pipeline, effects: SelectEffects, session: SqlSession) -> None:
    """Define the views that a select reads, so that Spark can analyse it."""
    records = create_kafka_view(session, KAFKA_VIEW, [], pipeline.source_options)
    if decoder := pipeline.decoder:
        parser = decoder.plan.build_parser(records.source) if decoder.plan.build_parser else None
        if pipeline.config.appends_changes:
            records = records.with_columns(
                {mark: t"CAST(NULL AS {mark.type})" for mark in (ABSENT_COLUMNS, IS_REMOVAL)}
            )
        rows = apply_stages(decode_records(records, decoder, parser), pipeline.row_stages)
        source = t"struct({OFFSET})" if effects.source_query else None
        create_views(session, expose_decoded_rows(rows, source).views)


def _check_unmatched_names(pipeline: Pipeline) -> None:
    table, (columns, keys) = pipeline.table, pipeline.unmatched_names.values()
    require_no_validity_names(pipeline.config.mode, table.name, keys)
    # Iceberg would put all rows in the NULL partition.
    unfilled = {column.name for column in table.columns}.intersection(columns)
    if missing := [name for name in table.description.partition_columns if name in unfilled]:
        raise InvalidMappingError(
            f"{table.name} is partitioned by {format_list(missing)}, for which neither partition nor the records "
            "provide a value.",
            'Give it a strftime pattern, a constant or a field, as in partition={"dt": "%Y-%m-%d"}.',
        )
    if columns:
        logger.warning("No sampled record has a key for these columns: %s.", format_list(columns, 50))
    if keys:
        logger.info("No column is mapped to these keys: %s.", format_list(keys, 50))
