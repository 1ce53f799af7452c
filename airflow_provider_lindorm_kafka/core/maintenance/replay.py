"""Loads a committed slice's quarantined records again, with the quarantine table in place of Kafka.

The ordinary pipeline and writers stage the rows that are now valid, and a working table gets the records that are still
bad. One ledger update registers both, and from there any run can finish the replay. An upsert is idempotent, so its
rows are merged before that update.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ..config import LoadConfig
from ..error_context import detect_column_changes, release_leases_on_failure, report_table_state
from ..errors import (
    ColumnsChangedError,
    ConcurrentModificationError,
    ConflictingArgumentsError,
    ConnectionUnavailableError,
    InvalidMappingError,
    LoadError,
    ReplayError,
    RowCountMismatchError,
    format_count,
)
from ..formats.columns import RAW_KEY, RAW_VALUE, TOPIC
from ..ledger import RecordCounts, SliceEntry, StagedBatch
from ..ledger.replay_transitions import register_replay
from ..ledger.state import Replay
from ..load import MAX_RESTARTS, create_slicer
from ..pipeline import Pipeline, PipelineExecutor, ScanExecution, build_pipeline
from ..pipeline.quarantined import IS_REPLAYED, QUARANTINED_VIEW, STORED_COLUMNS, QuarantinedRecords
from ..pipeline.stages import drop_retractions
from ..planning.plan import LoadPlan
from ..planning.planner import require_same_upsert_mode
from ..planning.retention import RetentionChecker
from ..retry import retry_call
from ..schema import apply_schema_evolution, resolve_renamed_keys
from ..sql.session import STABLE_VIEW_PLANS, apply_settings, build_write_statement, cache_view, fetch_value
from ..sql.template import TableName
from ..sql.types import build_definitions
from ..tables import TableMetadata, create_partition_manager
from ..tables.files import try_drop_table
from ..writers import AppendWriter
from ..writers.append.dynamic_partitions import require_no_overwritten_partition
from ..writers.orphans import generate_batch_id
from ..writers.quarantine import Quarantine
from ..writers.replay import drop_replay_tables, finish_replay
from ..writers.staging import get_staging_table
from ..writers.swap import PartitionSwapper
from ..writers.upsert import UpsertWriter
from ..writers.upsert.table_replacement import widen_table
from .context import TableContext


def require_replayable(config: LoadConfig) -> None:
    """Reject a mapping under which a record's rows depend on other records, which Kafka may no longer have."""
    may_aggregate = config.select is not None and config.expect_rows != "same" and not config.primary_key
    conflicts = {
        "deduplicate_by": config.deduplicate_by,
        'mode="snapshot"': config.is_snapshot,
        "a select of kafka_tbl": not config.uses_decoder,
        'a select without expect_rows="same"': may_aggregate,
    }
    for argument in filter(conflicts.get, conflicts):
        raise ConflictingArgumentsError(
            f"--replay cannot be used with {argument}, because a record's rows can then depend on other records.",
            "Use --reload, while Kafka has the records.",
        )


def replay_slice(context: TableContext, config: LoadConfig, entry: SliceEntry) -> SliceEntry:
    """Return the slice's entry, with the counts of the rows that this run has added and left in the quarantine."""
    run = replace(config.run, is_replay=True)
    config = config.model_copy(update={"run": run, "on_bad_record": "quarantine", "max_bad_ratio": 1.0})
    session, ledger = context.session, context.ledger

    def replay_once() -> SliceEntry:
        table = context.table.refresh(session)
        current = ledger.read_state().get_entry(entry)
        PartitionSwapper(table, ledger, session, run.writes).finish_swaps(current.partitions)
        current = finish_replay(session, table, ledger, run.writes, ledger.get_cached_state().get_entry(entry))
        if not (counts := current.counts) or not counts.rejected:
            return replace(current, counts=RecordCounts())
        try:
            replay = _stage_replay(replace(context, table=table), config, current)
        except ConnectionUnavailableError:
            raise
        except LoadError:  # a concurrent run replaces the files that this one reads
            if ledger.read_state().get_entry(entry) == current:
                raise
            raise _build_conflict_error(entry) from None
        partitions = replay.batch.partitions if replay.batch else ()
        validate = partial(require_no_overwritten_partition, table, current, partitions)
        registered = register_replay(ledger, current, replay, validate)
        # A concurrent run may have finished this replay already, which also changes the entry.
        if registered.replay and registered.replay.id == replay.id:
            if (finished := finish_replay(session, table, ledger, run.writes, registered)).counts == replay.counts:
                added = RecordCounts(written=replay.counts.written - counts.written, rejected=replay.counts.rejected)
                return replace(finished, counts=added)
        else:
            drop_replay_tables(session, table, ledger, replay)
        raise _build_conflict_error(entry)

    with report_table_state(config), release_leases_on_failure(ledger):
        require_same_upsert_mode(config, ledger.cached_state)
        return retry_call(replay_once, MAX_RESTARTS, (ConcurrentModificationError, ColumnsChangedError))


class _NoRetention(RetentionChecker):
    """Kafka's retention does not apply to the quarantine."""

    def is_expired(self, entry: SliceEntry) -> bool:
        return False

    def trim_entry(self, entry: SliceEntry) -> SliceEntry:
        return entry


class _ReplayExecutor(PipelineExecutor):
    """Skips the rows that are loaded, and writes the records that remain bad to `remaining_table`."""

    remaining_table: TableName
    loaded_count = 0
    """The rows that were skipped because the slice's counts include them."""
    unread_count = 0

    @contextmanager
    def open_scan(self, entries: Sequence[SliceEntry]) -> Iterator[ScanExecution]:
        source: QuarantinedRecords = self.pipeline.config.route
        with super().open_scan(entries) as execution:
            execution.stages.append(source.mark_loaded_rows)
            yield execution
            if not (rows := execution.validated_rows):  # the writer opens another scan
                return
            rows, bad_records = drop_retractions(rows), execution.bad_records
            if self.pipeline.masked_paths:
                bad_records = bad_records.with_columns(dict.fromkeys((RAW_KEY, RAW_VALUE), t"CAST(NULL AS BINARY)"))
            unread_rows = source.select_unread_rows(rows)
            query = t"{bad_records.select_columns(STORED_COLUMNS).query} UNION ALL {unread_rows}"
            self._session.execute(build_write_statement(t"INSERT OVERWRITE TABLE {self.remaining_table} {query}"))
            self.loaded_count = fetch_value(self._session, t"SELECT count_if(NOT {IS_REPLAYED}) FROM {rows.source}")
            self.unread_count = fetch_value(self._session, t"SELECT count(*) FROM ({unread_rows})")


def _stage_replay(context: TableContext, config: LoadConfig, entry: SliceEntry) -> Replay:
    session, ledger, source = context.session, context.ledger, QuarantinedRecords(config, context.session)
    stored_rows = Quarantine(session, context.table, ledger).select_records(entry)
    replay_id = generate_batch_id(None)
    name = get_staging_table(ledger, replay_id)
    apply_settings(session, STABLE_VIEW_PLANS)
    try:
        with cache_view(session, QUARANTINED_VIEW, source.parse_positions(stored_rows)):
            _require_ledger_counts(context, config, entry)
            table, executor = _build_executor(context, config.model_copy(update={"route": source}), entry)
            location, executor.remaining_table = ledger.tables.build_location_clause(), name
            session.execute(t"CREATE TABLE {name} ({build_definitions(STORED_COLUMNS)}) USING parquet{location}")
            with detect_column_changes(session, table):
                added, batch = _write_rows(replace(context, table=table), executor, entry)
        rejected_counts: dict[str, int] = dict(session.execute(t"SELECT {TOPIC}, count(*) FROM {name} GROUP BY 1"))
        counts = _add_counts(entry, added, executor)
        if (staged_count := sum(rejected_counts.values())) != counts.rejected:
            raise RowCountMismatchError(
                f"Spark staged {staged_count:,} bad records for {entry.window}, not {counts.rejected:,}.",
                "Run this again.",
            )
    except BaseException:
        try_drop_table(session, name)
        raise
    return Replay(replay_id, counts, rejected_counts, batch)


def _require_ledger_counts(context: TableContext, config: LoadConfig, entry: SliceEntry) -> None:
    """A killed re-run can leave a record in both the partition and the quarantine."""
    session, table, counts = context.session, context.table, entry.counts or RecordCounts()
    checks = [("quarantine", fetch_value(session, t"SELECT count(*) FROM {QUARANTINED_VIEW}"), counts.rejected)]
    if entry.is_overwrite:
        row_count = create_partition_manager(session, table).count_rows([entry.partition])[entry.partition]
        checks.append((f"partition {table.format_partition(entry.partition)}", row_count, counts.written))
    for subject, actual, expected in checks:
        if actual != expected:
            raise ReplayError(
                f"The {subject} of {table.name} has {format_count(actual, 'row')} of {entry.window}, and the ledger "
                f"records {expected:,}, so a replay could duplicate or omit records.",
                "Exclude that slice or, if Kafka has its records, load it again: "
                + config.format_backfill(entry.window, "--reload"),
            )


def _build_executor(
    context: TableContext, config: LoadConfig, entry: SliceEntry
) -> tuple[TableMetadata, _ReplayExecutor]:
    session, kafka, ledger = context.session, context.kafka, context.ledger
    layout, _ = create_slicer(config, entry.window, context.table)
    plan = LoadPlan([entry], layout, _NoRetention({}, ledger.cached_state), bool(config.primary_key))
    table = apply_schema_evolution(config, context.table, plan, ledger, kafka, session)
    config = resolve_renamed_keys(config, ledger.cached_state)
    try:
        pipeline = build_pipeline(config, table, plan, ledger, kafka, session)
    except InvalidMappingError:  # a sample of bad records does not disprove a mapping that has loaded rows
        entries = ledger.get_cached_state().list_entries()
        if not any(item.counts and item.counts.written and config.matches_hash(item.mapping_hash) for item in entries):
            raise
        pipeline = build_pipeline(config, table, replace(plan, entries=[]), ledger, kafka, session)
    _require_no_headers(pipeline)
    source = replace(config.route, split_expression=pipeline.split_expression)
    pipeline = replace(pipeline, config=config.model_copy(update={"route": source}))
    return table, _ReplayExecutor(pipeline, plan.retention, ledger, kafka, session)


def _require_no_headers(pipeline: Pipeline) -> None:
    decoder = pipeline.decoder
    for field in decoder.fields if decoder and decoder.needs_headers else ():
        if field.path[:1] == ("headers",):
            raise ReplayError(
                f"Column {field.column.name} reads Kafka headers, which the quarantine does not store.",
                "Use --reload, while Kafka has the records.",
            )


def _write_rows(
    context: TableContext, executor: PipelineExecutor, entry: SliceEntry
) -> tuple[RecordCounts, StagedBatch | None]:
    """The rows of an overwritten slice are appended too, because its partition may have the only copy of the others."""
    config, table, ledger, session = executor.pipeline.config, context.table, context.ledger, context.session
    if config.primary_key:
        widen_table(executor.pipeline, table, ledger, session)
        return UpsertWriter(config, table, ledger, session).merge_slice(executor, entry), None
    writer = AppendWriter(config, table, ledger, session)
    if (batch := writer.stage_batch(executor, entry)).is_empty:
        writer.committer.discard_batch(batch)
    return batch.counts, None if batch.is_empty else batch


def _add_counts(entry: SliceEntry, added: RecordCounts, executor: _ReplayExecutor) -> RecordCounts:
    counts = entry.counts or RecordCounts()
    rejected, skipped = added.rejected + executor.unread_count, counts.skipped + added.skipped - executor.loaded_count
    written = counts.written + added.written
    # Format 1 stored no position, so all changes of a message were merged again, and are counted already.
    if executor.pipeline.change_log and not entry.columns_hash:
        written = max(counts.read - rejected - skipped, 0)
    read = written + rejected + skipped + counts.duplicate
    messages = None if counts.messages is None and read == counts.read else counts.record_count
    return RecordCounts(read, written, rejected, skipped, counts.late + added.late, messages, counts.duplicate)


def _build_conflict_error(entry: SliceEntry) -> ConcurrentModificationError:
    return ConcurrentModificationError(f"Concurrent runs kept changing {entry.window}.", "Run this again.")
