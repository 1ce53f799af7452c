"""Loads one window into the tables of a routed task. `RoutedTask.run_tables` has the steps, from top to bottom."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from ..config import LoadConfig
from ..error_context import send_heartbeats, warn_of_retention
from ..errors import (
    ConnectionUnavailableError,
    LoadError,
    OffsetsExpiredError,
    TooFewRowsError,
    TopicListChangedError,
    format_list,
)
from ..kafka.reader import KafkaReader
from ..kafka.readiness import Readiness
from ..kafka.source import resolve_window
from ..ledger import DryRunLedger, Ledger, LedgerState, LedgerView, SliceEntry
from ..ledger.topic_transitions import record_losses
from ..load import MAX_RESTARTS, create_slicer, load_window, wait_for_records
from ..pipeline.masking import mask_errors
from ..planning.layout import PartitionLayout
from ..planning.plan import LoadPlan
from ..planning.planner import Planner
from ..planning.timezone import require_unambiguous_timezone
from ..planning.topics import detect_deleted_topics, fetch_retention, resolve_topics
from ..result import LoadResult, sum_counts
from ..retry import retry_call
from ..routes import Route
from ..sql.session import SqlSession
from ..sql.template import TableName
from ..sql.types import STRING, Column
from ..tables import TableMetadata, create_partition_manager
from ..task_settings import RouteSelection
from ..window import Window, enclose_windows
from .classifier import Classifier
from .config import RoutedConfig
from .result import RoutedResult, RoutedRun
from .router import PipelineFactory, Router, TableRecords
from .routing_table import find_routing_table, list_table_names, open_routing_table
from .session import SharedSession
from .tables import RoutedTables

logger = logging.getLogger(__name__)

_DAILY = {"day": "%Y-%m-%d"}

type LoadTable[T] = Callable[[LoadConfig, Window], T]


@dataclass(frozen=True)
class RoutedWindow:
    """The records that the tables load from. `config`, `plan` and `entries` are the routing table's."""

    config: LoadConfig
    window: Window
    plan: LoadPlan
    entries: Sequence[SliceEntry]
    readiness: Readiness
    tables: RoutedTables
    router: Router


@dataclass(frozen=True)
class TableLoads[T]:
    """Collects the result or the error of `load_table` for each table.

    :param is_reload: whether `load_table` rewrites committed slices
    :param reuse_result: converts the result of a table that an earlier try has committed. None loads it again
    """

    load_table: LoadTable[T]
    is_reload: bool = False
    reuse_result: Callable[[LoadResult], T] | None = None
    results: dict[str, T] = field(default_factory=dict)
    errors: dict[str, LoadError] = field(default_factory=dict)

    @contextmanager
    def record_error(self, table: str, session: SharedSession) -> Iterator[None]:
        """Keep the error and the settings of one table's load from affecting the next."""
        with session.isolate_settings():
            try:
                yield
            except ConnectionUnavailableError:
                raise
            except LoadError as error:
                logger.error("%s failed. %s", table, error)
                self.errors[table] = error


class RoutedTask:
    """Pass `config`, or a copy with changes, to the methods.

    :param window: the window that the run was asked to load
    :param is_dry_run: create no table, and keep the changes of the routing table's ledger in memory
    """

    def __init__(
        self, routed: RoutedConfig, window: Window, kafka: KafkaReader, session: SqlSession, *, is_dry_run: bool = False
    ) -> None:
        self._routed, self._window, self._kafka, self._is_dry_run = routed, window, kafka, is_dry_run
        self.session = session = SharedSession(session)
        name, self._table_names = self._find_routing_table()
        comment = f"The routing table of {format_list(self._table_names, 2)}. Do not drop or alter it."
        self.table = open_routing_table(session, name, None if is_dry_run else comment[-250:])
        self.ledger = Ledger(session, self.table, routed.base.connection.ledger_database)
        if is_dry_run:
            self.ledger = DryRunLedger(self.ledger, self.ledger.read_state())
        commands = replace(routed.base.commands, table=str(name))
        # With this `partition`, callers divide a long time at midnight, where most tables' partitions end too.
        self.config = routed.base.model_copy(update={"table": name, "commands": commands, "partition": _DAILY})

    def load_window(self, config: LoadConfig, window: Window, kafka: KafkaReader, _: SqlSession) -> RoutedResult:
        """Like the function of this name. Other time than the run's own window is cached one day at a time."""

        def run_part(part: Window) -> RoutedRun[LoadResult]:
            load_table = partial(load_window, kafka=kafka, session=self.session)
            return self.run_tables(config, part, TableLoads(load_table, reuse_result=lambda result: result))

        def load_part(part: Window) -> RoutedResult:
            return RoutedResult(**vars(retry_call(partial(run_part, part), MAX_RESTARTS, TopicListChangedError)))

        *earlier, last = map(load_part, [window] if window == self._window else split_into_days(config, window))
        return last.merge_results(earlier)

    def run_tables[T](self, config: LoadConfig, window: Window, loads: TableLoads[T]) -> RoutedRun[T]:
        """Load each table. Their errors are returned, so that the caller can report the others."""
        tables = self._create_tables()
        with ExitStack() as stack:
            with _report_no_change(window):
                config = resolve_topics(config, self._kafka).model_copy(update={"partition": None})
                stack.enter_context(detect_deleted_topics(config, self._kafka))
                tables.require_valid_expressions()
                tables.require_used_columns()
                planner, plan, readiness = self._plan_slices(config, window)
                factory = PipelineFactory(config, self.table, plan, self.ledger, self._kafka, self.session)
                router = Router(factory, self._routed.definition, self._routed.routes.value_pattern)
                stack.callback(router.release_caches)
                classifier = Classifier(self._routed, tables, router, factory, loads.is_reload)
                with self.session.isolate_settings(), mask_errors(tables.masked_paths):
                    # Before the offsets are fixed, so that a retry after too few records can include late ones.
                    entries = classifier.classify_slices(plan.entries)
                    self._validate_window(RoutedWindow(config, window, plan, entries, readiness, tables, router))
                    plan = planner.register_slices(plan)
                    if _list_ranges(plan.entries) != _list_ranges(entries):  # a concurrent run was first
                        entries = classifier.classify_slices(plan.entries)
                    if not self._is_dry_run:
                        classifier.store_bad_records(plan.new_slices)

            # A longer run may have registered a slice, which must not be committed until every table has all of it.
            extent = enclose_windows([window, *(entry.window for entry in plan.entries if not entry.is_committed)])
            routed = RoutedWindow(config, extent, plan, entries, readiness, tables, router)
            with send_heartbeats(self.ledger, plan.entries):
                entries = list(self._load_tables(routed, loads))

        warn_of_retention(config, plan, self.ledger, self._kafka)
        finished = {entry.key for entry in plan.entries if entry.is_committed or loads.errors}
        metrics = sum_counts(entry for entry in entries if entry.key not in finished)
        return RoutedRun(
            self.table, self.ledger, window, plan, entries, readiness, metrics, loads.results, loads.errors
        )

    def _find_routing_table(self) -> tuple[TableName, tuple[str, ...]]:
        """Return its name, and the value of `LedgerState.routed_tables`."""
        routed, names = self._routed, list_table_names(self.session, self._routed.routes)
        return find_routing_table(self.session, routed.base.connection, routed.routes, routed), names

    def _create_tables(self) -> RoutedTables:
        return RoutedTables(self._routed, self.session)

    def _validate_window(self, routed: RoutedWindow) -> None:
        row_count = sum(rows for entry in routed.entries for rows, _ in entry.routes.values())
        if row_count < (min_rows := routed.config.min_rows):
            raise TooFewRowsError(
                f"Window {routed.window} has {row_count:,} records with a route, fewer than min_rows={min_rows:,}.",
                "Check the producers and run the task again, or lower min_rows.",
            )

    def _load_tables[T](self, routed: RoutedWindow, loads: TableLoads[T]) -> Sequence[SliceEntry]:
        """Load each table, record the run in the routing table's ledger, and return its entries."""
        view = self.ledger.read_state()
        for route in routed.tables.list_routes(view.state, routed.entries, routed.plan.retention):
            config = self._build_table_config(routed, view, route)
            with loads.record_error(route.table, self.session):
                loads.results[route.table] = self._load_table(config, routed.window, view, loads.load_table)

        def record_run(view: LedgerView) -> LedgerState:
            state = self._record_slices(view, routed.entries, loads.errors)
            routes = filter(None, map(self._routed.routes.find_route, (*state.loaded_tables, *loads.results)))
            return replace(state, loaded_tables=tuple(sorted({route.table for route in routes})))

        self.ledger.update_state(record_run)
        return routed.entries

    def _build_table_config(self, routed: RoutedWindow, view: LedgerView, route: Route) -> LoadConfig:
        selection = routed.tables.select_route(route, routed.config.table)
        records = TableRecords(routed.router, selection, view, routed.config.topic_pattern)
        config = self._routed.build_table_config(route, selection, routed.config)
        # Only the run's own window may overwrite a partition that it does not cover.
        mode = "auto" if config.mode == "overwrite" and routed.window != self._window else config.mode
        return config.model_copy(update={"route": records, "mode": mode})

    def _plan_slices(self, config: LoadConfig, window: Window) -> tuple[Planner, LoadPlan, Readiness]:
        layout, slicer = create_slicer(config, window, self.table)
        readiness = wait_for_records(config, window, self._kafka)
        planner = Planner(config, window, slicer, self.ledger, self._kafka)
        plan = planner.plan_slices(layout, create_partition_manager(self.session, self.table))
        require_unambiguous_timezone(self.session, config, plan.retention.state)
        return planner, plan, readiness

    def _load_table[T](
        self, config: LoadConfig, window: Window, routing_view: LedgerView, load_table: LoadTable[T]
    ) -> T:
        """A loss that a user has accepted for the routing table applies to all tables."""
        try:
            return load_table(config, window)
        except OffsetsExpiredError:
            if self._is_dry_run or not (losses := routing_view.state.losses):
                raise
        table = TableMetadata.describe(self.session, config.table)
        record_losses(Ledger(self.session, table, config.connection.ledger_database), losses, [])
        return load_table(config, window)

    def _record_slices(
        self,
        view: LedgerView,
        entries: Sequence[SliceEntry],
        errors: Mapping[str, LoadError],
        *,
        loads_all: bool = True,
    ) -> LedgerState:
        """Store the routes' counts. A slice is committed only with all tables, so that a catch-up resumes it."""
        # A cause can quote a record, and all users of the ledger's database could read it.
        failures = {table: error.label for table, error in errors.items()}

        def update_entry(entry: SliceEntry) -> SliceEntry:
            stored = replace(view.get_entry(entry), routes=entry.routes)
            if loads_all and not errors:
                return replace(stored, counts=entry.counts, mapping_hash=entry.mapping_hash, failed_tables={})
            if stored.counts == entry.counts:
                return stored
            failed_tables = failures if loads_all else stored.failed_tables
            return replace(stored, counts=None, started_ms=0, heartbeat_ms=0, failed_tables=failed_tables)

        return replace(view.with_updated_entries(map(update_entry, entries)), routed_tables=self._table_names)


def split_into_days(config: LoadConfig, window: Window) -> list[Window]:
    return list(PartitionLayout(config.table, [Column("day", STRING)], _DAILY, config.timezone).split_window(window))


def attach_route(
    config: LoadConfig, selection: RouteSelection, window: Window, kafka: KafkaReader, session: SqlSession
) -> LoadConfig:
    """Return the configuration with which a command loads one table of a routed task, without the others."""
    table = open_routing_table(session, TableName.parse(selection.routing_table))
    ledger = Ledger(session, table, config.connection.ledger_database)
    view, config = ledger.read_state(), resolve_topics(config, kafka)
    sampled = SliceEntry(window, tuple(resolve_window(kafka, config.topics, window)), (), False, "")
    layout = PartitionLayout(table.name, (), None, config.timezone)
    plan = LoadPlan([sampled], layout, fetch_retention(config, kafka, view.state), is_upsert=False)
    arguments = {"table": table.name.sql, "topic": config.topics, "timezone": config.timezone}
    factory = PipelineFactory(
        LoadConfig.from_arguments(arguments, config.connection), table, plan, DryRunLedger(ledger, view), kafka, session
    )
    records = TableRecords(Router(factory, selection.definition), selection, view, config.topic_pattern)
    return config.model_copy(update={"route": records})


@contextmanager
def _report_no_change(window: Window) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        error.outcome = f"No table was changed for {window}."
        raise


def _list_ranges(entries: Sequence[SliceEntry]) -> list[object]:
    return [(entry.window, entry.offset_ranges) for entry in entries]
