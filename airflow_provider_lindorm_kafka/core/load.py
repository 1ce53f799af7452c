"""Loads one window of Kafka into one table, exactly once. `_run_load` has the steps, from top to bottom."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import partial
from math import ceil

from .config import LoadConfig
from .error_context import (
    detect_column_changes,
    mark_in_progress,
    release_leases_on_failure,
    report_progress,
    report_table_state,
    warn_of_retention,
    warn_of_retention_on_failure,
)
from .errors import (
    ColumnsChangedError,
    ConflictingArgumentsError,
    LoadError,
    TableNotFoundError,
    TooFewRowsError,
    TopicListChangedError,
)
from .kafka.reader import KafkaReader
from .kafka.readiness import Readiness, wait_for_window
from .ledger import Ledger, LedgerState, SliceKey
from .pipeline import PipelineExecutor, build_pipeline
from .pipeline.scan import group_adjacent_slices
from .planning.announcements import Announcer
from .planning.layout import PartitionLayout
from .planning.partition_values import require_storable_partitions
from .planning.plan import LoadPlan, WriteMode
from .planning.planner import Planner
from .planning.slices import Slicer
from .planning.timezone import require_unambiguous_timezone
from .planning.topics import detect_deleted_topics, resolve_topics
from .result import LoadResult, log_plan, log_slice_result, measure_lag
from .retry import retry_call
from .schema import apply_schema_evolution, create_table, resolve_renamed_keys
from .sql.session import SqlSession
from .tables import TableMetadata, create_partition_manager
from .tables.iceberg_capabilities import require_wap_support, supports_wap
from .tables.metadata import switch_to_hive_catalog
from .window import Window, subtract_windows
from .writers import SliceResult, create_writer, require_writable
from .writers.append.added_columns import require_filled_columns
from .writers.append.inventory import sum_written_rows
from .writers.compaction import compact_after_load
from .writers.orphans import drop_orphans
from .writers.quarantine import Quarantine
from .writers.replay import finish_replay
from .writers.upsert import resolve_primary_key
from .writers.upsert.table_replacement import restore_missing_table, widen_table

MAX_RESTARTS = 10

type OpenedTable = tuple[TableMetadata, Ledger]
type ResultCallback = Callable[[SliceResult], object]


def load_window(
    config: LoadConfig,
    window: Window,
    kafka: KafkaReader,
    session: SqlSession,
    on_result: ResultCallback = lambda _: None,
    opened: Iterable[OpenedTable] = (),
) -> LoadResult:
    """Load `window`, and start again if a concurrent run changes the table's columns, or a pattern's topics change.

    :param on_result: called after each slice is committed
    :param opened: the table, if the caller has just opened it. A restart opens it again
    """
    unused = iter(opened)
    written: set[SliceKey] = set()  # after a restart, the slices that this run wrote appear as loaded already

    def record_result(result: SliceResult) -> None:
        if not result.skip_reason:
            written.add(result.entry.key)
        on_result(result)

    def load_once() -> LoadResult:
        with report_table_state(config):
            resolved = resolve_topics(config, kafka)
        with detect_deleted_topics(resolved, kafka):
            return _run_load(resolved, window, kafka, session, record_result, next(unused, None))

    load = retry_call(load_once, MAX_RESTARTS, (ColumnsChangedError, TopicListChangedError))
    slices = [SliceResult(result.entry) if result.entry.key in written else result for result in load.slices]
    return replace(load, slices=slices)


class TableLoader:
    """Reads a table's ledger before a load, which then need not open the table again."""

    def __init__(self, config: LoadConfig, window: Window, kafka: KafkaReader, session: SqlSession) -> None:
        self._find_table = partial(find_target_table, config, window, kafka, session)
        self._session, self._database = session, config.connection.ledger_database
        self._opened: OpenedTable | None = None

    def open_ledger(self) -> Ledger | None:
        """Return None if the table does not exist yet."""
        if not self._opened and (table := self._find_table()):
            self._opened = table, Ledger(self._session, table, self._database)
        return self._opened[1] if self._opened else None

    def load_window(self, config: LoadConfig, window: Window, kafka: KafkaReader, session: SqlSession) -> LoadResult:
        opened, self._opened = filter(None, [self._opened]), None
        return load_window(config, window, kafka, session, lambda _: None, opened)


def _run_load(
    config: LoadConfig,
    window: Window,
    kafka: KafkaReader,
    session: SqlSession,
    on_result: ResultCallback,
    opened: OpenedTable | None,
) -> LoadResult:
    with report_table_state(config):
        # Plan: divide the window into slices, and resolve their offsets.
        table = (opened[0] if opened else find_target_table(config, window, kafka, session)) or _use_table_catalog(
            config, session, restore_missing_table(session, config) or create_table(session, kafka, config, window)
        )
        config = adapt_config(config, table)
        table = table.with_partition_columns(config.partition_patterns)
        layout, slicer = create_slicer(config, window, table, partial(supports_wap, session, table))
        readiness = wait_for_records(config, window, kafka)
        ledger = opened[1] if opened else Ledger(session, table, config.connection.ledger_database)
        require_storable_partitions(
            session, table, ledger, slicer.partitions or [layout.get_partition(window.start_ms)]
        )
        planner = Planner(config, window, slicer, ledger, kafka)
        plan = planner.plan_slices(layout, create_partition_manager(session, table))
        require_unambiguous_timezone(session, config, plan.retention.state)

        # Pipeline: built before the slices are registered, so that an invalid mapping writes no ledger entry.
        with warn_of_retention_on_failure(config, plan, ledger, kafka):
            table = apply_schema_evolution(config, table, plan, ledger, kafka, session)
            config = resolve_renamed_keys(config, ledger.cached_state)
            pipeline = build_pipeline(config, table, plan, ledger, kafka, session)
            executor = PipelineExecutor(pipeline, plan.retention, ledger, kafka, session)
            require_min_rows(config, window, plan, executor)
            require_append_support(session, table, plan)
        announcer = Announcer.from_plan(config, table, window, plan, reads_other_data=pipeline.reads_other_data)
        ledger.amend_update = announcer.amend_update
        plan = planner.register_slices(plan)
    log_plan(table, window, plan)

    # Write and commit.
    results: list[SliceResult] = []
    with (
        warn_of_retention_on_failure(config, plan, ledger, kafka),
        report_progress(config, plan.entries, results),
        mark_in_progress(ledger, plan.entries),
        release_leases_on_failure(ledger),
        detect_column_changes(session, table),
    ):
        widen_table(pipeline, table, ledger, session)
        Quarantine(session, table, ledger).migrate_after_rename()
        entries = [finish_replay(session, table, ledger, config.run.writes, entry) for entry in plan.entries]
        for write in replace(plan, entries=entries).writes:
            writer = create_writer(write.mode, config, table, ledger, session)
            for result in writer.write_slices(executor, write):
                log_slice_result(table, result)
                results.append(result)
                on_result(result)
        require_filled_columns(executor, session, (result.entry for result in results))
        announcer.finish_load(ledger)

    # The rows are committed, so nothing below may fail the task.
    warn_of_retention(config, plan, ledger, kafka)
    with suppress(LoadError):
        resumed = [result.entry for result in results if result.entry.key not in plan.new_slices]
        if not table.is_iceberg:  # its loads stage snapshots, not tables, and its listing reads the whole database
            drop_orphans(session, ledger, resumed)
    lag = measure_lag(ledger, plan)
    if config.compact:
        compact_after_load(table, layout, [result.entry for result in results], ledger, session)
    return LoadResult(pipeline, ledger, window, plan, results, readiness, lag)


def adapt_config(config: LoadConfig, table: TableMetadata) -> LoadConfig:
    """Add the arguments that `table` implies. Iceberg partitions by a computed column without an argument."""
    config = resolve_primary_key(config, table)
    return config if table.is_iceberg else config.with_computed_partitions(table.partition_columns)


def create_slicer(
    config: LoadConfig, window: Window, table: TableMetadata, can_append: Callable[[], bool] = lambda: True
) -> tuple[PartitionLayout, Slicer]:
    """Check the partitioning arguments against `table`."""
    require_writable(config, table)
    layout = PartitionLayout(table.name, table.partition_columns, config.partition, config.timezone)
    return layout, Slicer(table, config, layout, config.topics, window, can_append)


def require_append_support(session: SqlSession, table: TableMetadata, plan: LoadPlan) -> None:
    """Probe before the slices are registered, which fixes their write mode."""
    appended = (entry for write in plan.writes if write.mode is WriteMode.APPEND for entry in write.entries)
    if table.is_iceberg and any(entry.key in plan.new_slices for entry in appended):
        require_wap_support(session, table)


def wait_for_records(config: LoadConfig, window: Window, kafka: KafkaReader) -> Readiness:
    return wait_for_window(
        kafka, config.topics, window, grace_ms=config.grace_ms, offset_strategy=config.offset_strategy
    )


def find_target_table(
    config: LoadConfig, window: Window, kafka: KafkaReader, session: SqlSession
) -> TableMetadata | None:
    """Return None if the table is missing, and the records from which to infer its columns have arrived."""
    try:
        return _use_table_catalog(config, session, TableMetadata.describe(session, config.table))
    except TableNotFoundError:
        if config.schema_mode == "keep":
            raise
    require_unambiguous_timezone(session, config, LedgerState())
    wait_for_records(config, window, kafka)
    return None


def _use_table_catalog(config: LoadConfig, session: SqlSession, table: TableMetadata) -> TableMetadata:
    if switch_to_hive_catalog(session, table) and config.select is not None:
        raise ConflictingArgumentsError(
            f"Spark 3.3 can load {table.name} only if spark_catalog is the default catalog, "
            "and changing that could change the tables that `select` reads.",
            'Set session_conf={"spark.sql.defaultCatalog": "spark_catalog"}, and name each joined table\'s catalog.',
        )
    return table


def require_min_rows(config: LoadConfig, window: Window, plan: LoadPlan, executor: PipelineExecutor) -> None:
    """Check `min_rows` before the offsets are fixed, so that a retry can still include late records.

    No retry can add rows to skipped, adopted or expired intervals, so `min_rows` is prorated to the rest.
    """
    lost = (loss.window for loss in plan.retention.state.losses if loss.offsets.topic in config.topics)
    exempt = [*subtract_windows([window], (entry.window for entry in plan.entries)), *lost]
    loadable_ms = sum(part.end_ms - part.start_ms for part in subtract_windows([window], exempt))
    required_count = ceil(Fraction(config.min_rows * loadable_ms, window.end_ms - window.start_ms))
    row_count = sum_written_rows(plan.entries)
    for group in group_adjacent_slices(entry for entry in plan.entries if not entry.is_committed):
        if row_count < required_count:
            with executor.open_scan(group) as execution:
                row_count += execution.count_valid_rows(required_count - row_count)
    if row_count < required_count:
        prorated = f", prorated to {required_count:,} for the time that is not skipped" * (
            required_count < config.min_rows
        )
        raise TooFewRowsError(
            f"Window {window} has {row_count:,} rows, fewer than min_rows={config.min_rows:,}{prorated}.",
            "Check the producers and run the task again, or lower min_rows.",
        )
