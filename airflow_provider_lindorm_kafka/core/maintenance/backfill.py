"""Loads the missing, unfinished and altered slices of a window in batches, concurrently with the DAG's runs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

from ..commands import BACKFILL_RUN_NAME
from ..config import LoadConfig
from ..error_context import report_table_state, send_heartbeats
from ..errors import (
    ColumnsChangedError,
    ConflictingArgumentsError,
    InvalidWindowError,
    MappingChangedError,
    NonRetryableError,
    PartitioningChangedError,
    RowsMissingError,
    format_list,
)
from ..kafka.reader import KafkaReader
from ..ledger import LedgerState, LedgerView, SliceEntry, SliceKey
from ..load import MAX_RESTARTS, adapt_config, load_window
from ..pipeline import PipelineExecutor, build_pipeline
from ..pipeline.scan import MAX_SLICES
from ..planning.layout import PartitionLayout
from ..planning.plan import LoadPlan
from ..planning.stored_arguments import store_arguments
from ..planning.timezone import find_other_timezone
from ..planning.topics import list_load_topics, resolve_topics
from ..result import format_skipped_partitions
from ..retry import retry_call
from ..schema import apply_schema_evolution
from ..sql.session import SqlSession
from ..sql.types import STRING, Column
from ..window import DAY, Window, enclose_windows, get_time_ms, merge_windows, subtract_windows
from ..writers import AppendWriter, SliceResult
from ..writers.append.inventory import FileInventory, collect_partitions, group_by_shared_partitions
from ..writers.replay import finish_replay
from .audit import build_finding
from .cleanup import finish_swap
from .context import TableContext, inspect_consistently
from .reconciliation import Discrepancy, reconcile_counts
from .reload import Reload
from .replay import replay_slice, require_replayable

type StartStage = Callable[[str, int], Callable[[int], object]]
"""Takes a stage's name and its total amount of work, and returns the function that reports completed work."""


@dataclass
class Backfill:
    config: LoadConfig
    window: Window
    kafka: KafkaReader
    session: SqlSession
    start_stage: StartStage
    _written: dict[SliceKey, SliceEntry] = field(default_factory=dict)
    _skipped_partitions: list[str] = field(default_factory=list)

    def run(
        self,
        context: TableContext | None,
        *,
        reload: bool,
        allows_new_mapping: bool,
        inherited_arguments: Sequence[str] = (),
        replay: bool = False,
    ) -> dict[str, Any]:
        """Load the window or, with `replay`, only its quarantined records. Return the report.

        :param context: the table, whose ledger the caller has just read. None if the table does not exist
        :param allows_new_mapping: whether the mapping may differ from the one that the table's task last used
        :param inherited_arguments: the mapping arguments that a reload omitted, perhaps in order to remove them
        """
        config, window = self.config, self.window
        if window.end_ms > get_time_ms():
            raise InvalidWindowError(
                f"The window {window} has not ended, so records may still arrive.", "Pass an earlier --end."
            )
        if not context:
            self._load_windows([window])  # creates the table, or reports that it is missing
            context = TableContext.open(self.session, self.kafka, config.connection, config.commands)
            return self._build_report(self._with_partition_columns(context), [])
        with report_table_state(config):
            self.config = config = adapt_config(resolve_topics(config, self.kafka), context.table)
        context = self._with_partition_columns(context)
        view = context.ledger.get_cached_state()
        entries = self._find_entries(view)
        with report_table_state(config):
            slicer = context.create_slicer(config)
            for entry in entries:
                slicer.require_same_partitioning(entry)
            _reject_ambiguous_reload(config, entries, inherited_arguments)
            if not allows_new_mapping:
                _require_table_timezone(config, view.state)
                if reload or replay:
                    self._require_task_mapping(context, view)

        for swap in view.state.swaps:  # a killed re-run leaves its slices committed
            finish_swap(context, swap)
        entries = [
            finish_replay(self.session, context.table, context.ledger, config.run.writes, item) for item in entries
        ]
        if replay:
            self._replay_slices(context, entries)
            return self._build_report(context, [])
        discrepancies = []
        if not reload:
            for result in _restore_appended_slices(context, config, entries):
                self._record_result(result)
            discrepancies = self._find_discrepancies(context)
        elif entries:
            self._reload_slices(context, entries, include_neighbors=True)

        loaded = [entry.window for entry in entries if entry.is_committed or entry.key in self._written]
        adopted = Window(0, view.state.get_adoption_time(list_load_topics(config, view.state)))
        unloaded = subtract_windows([window], [adopted, *loaded])
        if (unloaded or discrepancies) and not allows_new_mapping:
            with report_table_state(config):
                self._require_task_mapping(context, context.ledger.read_state())
        altered = [entry.window for entry in self._find_repairable(context, discrepancies)]
        self._load_windows(merge_windows([*unloaded, *altered]))

        discrepancies = self._find_discrepancies(context) if discrepancies else []
        # A load adds nothing to an appended slice whose batch appears to be published.
        if appended := [entry for entry in self._find_repairable(context, discrepancies) if entry.batch]:
            self._reload_slices(context, appended, include_neighbors=False)
            discrepancies = self._find_discrepancies(context)
        if allows_new_mapping and self._written:
            updating_config = config.model_copy(update={"run": replace(config.run, updates_settings=True)})
            context.ledger.update_state(lambda view: store_arguments(view.state, updating_config, window))
        return self._build_report(context, discrepancies)

    def _with_partition_columns(self, context: TableContext) -> TableContext:
        return replace(context, table=context.table.with_partition_columns(self.config.partition_patterns))

    def _find_entries(self, view: LedgerView) -> list[SliceEntry]:
        return view.find_overlapping(list_load_topics(self.config, view.state), self.window)

    def _find_discrepancies(self, context: TableContext) -> list[Discrepancy]:
        def reconcile_window(view: LedgerView) -> list[Discrepancy]:
            return reconcile_counts(context, view, self._find_entries(view))

        return inspect_consistently(context.ledger.read_state, reconcile_window, bool)

    def _find_repairable(self, context: TableContext, discrepancies: Sequence[Discrepancy]) -> list[SliceEntry]:
        """Return the slices that a load can repair. The others are reported, and do not block the backfill."""
        config, state = self.config, context.ledger.cached_state
        affected = (entry for item in discrepancies if not item.manual_step for entry in item.entries)
        if not (entries := {entry.key: entry for entry in affected if config.selects_topics(entry.topics)}):
            return []
        retention, _ = context.check_retention(state, list_load_topics(config, state))
        return context.find_reloadable(retention, entries.values())

    def _require_task_mapping(self, context: TableContext, view: LedgerView) -> None:
        """Raise unless the rows and their partitions would be the same as if the table's task loaded them."""
        config, state = self.config, view.state
        nearby, topics = (*self._find_entries(view), *state.entries), set(list_load_topics(config, state))
        if not (loaded := [entry for entry in nearby if entry.mapping_hash and set(entry.topics) & topics]):
            return
        reference = max(
            reversed(loaded), key=lambda entry: (entry.is_committed, not entry.run.startswith(BACKFILL_RUN_NAME))
        )
        reference_run = f"{reference.run or 'an earlier run'} used for {reference.window}"
        remediation = (
            "Pass the task's own arguments, for example with --config FILE. If the difference is intended, add "
            "--reload to apply it to loaded slices too, or --new-mapping to leave those unchanged."
        )
        if not config.matches_hash(reference.mapping_hash):
            raise MappingChangedError(f"This backfill has another mapping or select than {reference_run}.", remediation)
        cause = f"This backfill has another partitioning than {reference_run}."
        partitionings = (state.topics[topic].partitioning for topic in config.topics if topic in state.topics)
        if config.mode != "append" and any(partitioning and partitioning.is_append for partitioning in partitionings):
            raise PartitioningChangedError(f'{cause} That run had mode="append".', remediation)
        try:
            context.create_slicer(config).require_same_partitioning(reference)
        except NonRetryableError as error:
            raise PartitioningChangedError(f"{cause} {error.cause}", remediation) from None

    def _load_windows(self, windows: Sequence[Window]) -> None:
        advance = self.start_stage("Loading", sum(window.end_ms - window.start_ms for window in windows))
        for window in windows:
            for batch in split_into_batches(self.config, window):
                self._load_batch(batch, advance)

    def _load_batch(self, batch: Window, advance: Callable[[int], object]) -> None:
        config, remaining_ms = self.config, batch.end_ms - batch.start_ms

        def report_slice(result: SliceResult) -> None:
            nonlocal remaining_ms
            self._record_result(result)
            advance(step_ms := min(remaining_ms, result.entry.window.end_ms - result.entry.window.start_ms))
            remaining_ms -= step_ms

        # Only the requested window itself may overwrite a partition that it does not cover.
        if config.mode == "overwrite" and batch != self.window:
            config = config.model_copy(update={"mode": "auto"})
        load = load_window(config, batch, self.kafka, self.session, report_slice)
        self._skipped_partitions += format_skipped_partitions(load.table, load.plan)
        advance(remaining_ms)

    def _reload_slices(self, context: TableContext, entries: Sequence[SliceEntry], *, include_neighbors: bool) -> None:
        def reload_once() -> None:
            # The unfinished replay of a slice outside the window would block the reload of its partitions.
            for entry in chain(*group_by_shared_partitions(context.ledger.read_state(), entries)):
                finish_replay(self.session, context.table, context.ledger, self.config.run.writes, entry)
            reload = Reload(context, self.config, entries, include_neighbors=include_neighbors)
            reload.check_records(self.start_stage("Checking", len(reload.entries)))
            advance = self.start_stage("Reloading", len(reload.entries))
            for result in reload.write_slices():
                self._record_result(result)
                advance(1)

        def refresh_table(_: ColumnsChangedError) -> bool:
            """Return whether to retry. An upsert restarts after it has widened the table's columns."""
            nonlocal context
            context = replace(context, table=context.table.refresh(self.session))
            return bool(self.config.primary_key)

        retry_call(reload_once, MAX_RESTARTS, ColumnsChangedError, refresh_table)

    def _replay_slices(self, context: TableContext, entries: Sequence[SliceEntry]) -> None:
        with report_table_state(self.config):
            require_replayable(self.config)
            context.get_topics(context.ledger.cached_state)  # raises if the table has no ledger
        entries = [entry for entry in entries if entry.counts and entry.counts.rejected]
        advance = self.start_stage("Replaying", len(entries))
        for entry in entries:
            self._record_result(SliceResult(replay_slice(context, self.config, entry)))
            advance(1)

    def _record_result(self, result: SliceResult) -> None:
        if not result.skip_reason:
            self._written[result.entry.key] = result.entry

    def _build_report(self, context: TableContext, discrepancies: Sequence[Discrepancy]) -> dict[str, Any]:
        config, view, written = self.config, context.ledger.read_state(), list(self._written.values())
        entries = self._find_entries(view)
        unchanged = [entry for entry in entries if entry.key not in self._written]
        counts = [entry.counts for entry in written if entry.counts]
        partitions = sorted({partition for entry in written for partition in entry.partitions if partition})
        findings = []
        if discrepancies:
            retention, _ = context.check_retention(view.state, list_load_topics(config, view.state))
            findings = [build_finding(context, retention, item, self.window).to_dict() for item in discrepancies]
        return {
            "table": str(context.table.name),
            "window": enclose_windows([self.window, *(entry.window for entry in written)]).to_dict(),
            "ok": not findings,
            "slices_loaded": len(written),
            "slices_left": len(unchanged),
            "slices_with_other_mapping": sum(not config.matches_hash(entry.mapping_hash) for entry in unchanged),
            "rows_added": sum(slice_counts.written for slice_counts in counts),
            "rows_rejected": sum(slice_counts.rejected for slice_counts in counts),
            "partitions": list(map(context.table.format_partition, partitions)),
            "skipped_partitions": self._skipped_partitions,
            "findings": findings,
        }


def create_time_layout(config: LoadConfig) -> PartitionLayout:
    """Create a layout that only divides time, for which the table need not exist."""
    columns = [Column(str(name).strip(), STRING) for name in config.partition_patterns]
    return PartitionLayout(config.table, columns, config.partition, config.timezone)


def split_into_batches(config: LoadConfig, window: Window) -> Iterator[Window]:
    """Yield as many whole partitions as one statement writes, or single days if the window selects no partition."""
    layout = create_time_layout(config)
    is_time_partitioned = layout.granularity_ms < DAY
    is_split_by_day = config.is_dynamic or not (is_time_partitioned or config.mode == "overwrite")
    start_ms = window.start_ms
    while start_ms < window.end_ms:
        remaining = Window(start_ms, min(window.end_ms, start_ms + DAY) if is_split_by_day else window.end_ms)
        *_, last_slice = islice(layout.split_window(remaining), MAX_SLICES)
        yield Window(start_ms, last_slice.end_ms)
        start_ms = last_slice.end_ms


def _require_table_timezone(config: LoadConfig, state: LedgerState) -> None:
    if table_timezone := find_other_timezone(state, config):
        raise PartitioningChangedError(
            f"This backfill has timezone={config.timezone}, but the table's task has timezone={table_timezone}.",
            "Omit --timezone, and add a UTC offset to --start and --end. To change the zone, add --new-mapping.",
        )


def _reject_ambiguous_reload(config: LoadConfig, entries: Sequence[SliceEntry], inherited: Sequence[str]) -> None:
    if inherited and entries and all(config.matches_hash(entry.mapping_hash) for entry in entries):
        raise ConflictingArgumentsError(
            f"--reload is ambiguous: the command omits {format_list(inherited)}, "
            "which the table's task sets and the slices were loaded with.",
            "Add --same-mapping to use the task's mapping, or --new-mapping to use only the command's options.",
        )


def _restore_appended_slices(
    context: TableContext, config: LoadConfig, entries: Sequence[SliceEntry]
) -> Iterator[SliceResult]:
    """Restore the rows that an external writer has removed. The ledger records those that stay missing."""
    session, kafka, ledger = context.session, context.kafka, context.ledger
    appended = (
        entry for entry in entries if entry.batch and entry.is_committed and config.selects_topics(entry.topics)
    )
    if not (entries := [entry for entry in appended if config.matches_hash(entry.mapping_hash)]):
        return
    retention, _ = context.check_retention(ledger.cached_state, list_load_topics(config, ledger.cached_state))
    if not (entries := list(filter(retention.is_retained, entries))):
        return
    inventory = FileInventory(session, context.table, ledger, collect_partitions(entries))
    current = map(inventory.view.get_entry, entries)
    changed = (entry for entry in current if entry.batch and not inventory.is_complete(entry))
    for entry in context.find_reloadable(retention, changed):
        # Each slice needs a new pipeline, because a reload configures the session for its own decoder.
        plan = LoadPlan([entry], context.create_layout(config), retention, is_upsert=False)
        table = apply_schema_evolution(config, context.table, plan, ledger, kafka, session)
        pipeline = build_pipeline(config, table, plan, ledger, kafka, session)
        executor = PipelineExecutor(pipeline, retention, ledger, kafka, session)
        writer = AppendWriter(config, table, ledger, session)
        try:
            with send_heartbeats(ledger, [entry]):
                result = writer.write_slice(executor, ledger.read_state().get_entry(entry))
            yield result
        except RowsMissingError as error:
            if error.can_reload:
                yield from Reload(context, config, [entry], include_neighbors=False).write_slices()
