"""Loads a window, and then the earlier time that no run has loaded."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, takewhile

from ..config import LoadConfig
from ..errors import CatchUpError, LoadError, OffsetsExpiredError, PredecessorIncompleteError, format_list
from ..kafka.reader import KafkaReader
from ..ledger import LedgerState, LedgerView, SliceEntry
from ..planning.completeness import add_exempt_windows, find_covered_windows
from ..planning.layout import PartitionLayout
from ..planning.topic_change import is_task_run
from ..planning.topics import list_load_topics, resolve_topics
from ..result import LoadWindow, WindowResult
from ..routing.result import RoutedResult
from ..sql.session import SqlSession
from ..tables import create_partition_manager
from ..window import DAY, Window, enclose_windows, merge_windows, subtract_windows
from .backfill import split_into_batches
from .context import TableContext
from .gaps import Gap, accept_loss, find_gaps

logger = logging.getLogger(__name__)

MAX_CATCH_UP_SLICES = 1_000

_UNSCHEDULED_RUN_PREFIXES = ("manual__", "backfill__")


@dataclass(frozen=True)
class CatchUp:
    """
    :param find_skipped_windows: returns the time before `window` that the run must also load
    :param from_watermark: whether that time belongs to the run, so that its templates apply to it
    """

    config: LoadConfig
    window: Window
    kafka: KafkaReader
    session: SqlSession
    find_skipped_windows: Callable[[LedgerView], list[Window]]
    from_watermark: bool = False

    def load_windows[R: WindowResult](self, load: LoadWindow[R]) -> R:
        """Load `window` first, so that an error in the skipped time cannot block it, unless a snapshot needs that."""
        config, window = self.config, self.window
        try:
            result = self.load_own_window(load)
        except PredecessorIncompleteError:
            if not (completed := self.load_in_order(load)):
                raise
            return completed
        errors = result.errors.values() if isinstance(result, RoutedResult) else ()
        if any(isinstance(error, PredecessorIncompleteError) for error in errors):
            return self.load_in_order(load, result.plan.layout) or result
        if not (skipped_windows := self.find_skipped_windows(result.ledger.get_cached_state())):
            return result
        context = TableContext(
            self.session, self.kafka, config.connection, config.commands, result.table, result.ledger
        )
        try:
            return result.merge_results(self.load_skipped_windows(context, result.plan.layout, skipped_windows, load))
        except LoadError as error:
            is_partial = any(loss.window.overlaps(window) for loss in result.ledger.cached_state.losses)
            caveat = ", but some deleted records may have belonged to it" if is_partial else ""
            error.outcome = (
                f"The run's own window {window} is loaded{caveat}. "
                f"The skipped time {enclose_windows(skipped_windows)} is incomplete."
            )
            raise

    def load_own_window[R: WindowResult](self, load: LoadWindow[R]) -> R:
        try:
            return load(self.config, self.window, self.kafka, self.session)
        except OffsetsExpiredError:
            if not self.record_possible_loss():
                raise
        return load(self.config, self.window, self.kafka, self.session)

    def load_in_order[R: WindowResult](self, load: LoadWindow[R], layout: PartitionLayout | None = None) -> R | None:
        """Load the skipped time, and then the window. Return None if no time was skipped."""
        config = self.config
        context = TableContext.open(self.session, self.kafka, config.connection, config.commands)
        context = replace(context, table=context.table.with_partition_columns(config.partition_patterns))
        if not (windows := self.find_skipped_windows(context.ledger.read_state())):
            return None
        earlier = self.load_skipped_windows(context, layout or context.create_layout(config), windows, load)
        return self.load_own_window(load).merge_results(earlier)

    def record_possible_loss(self) -> bool:
        """Accept the window's loss if it has records, and the deleted offsets may all belong to the skipped time."""
        config, window = self.config, self.window
        context = TableContext.open(self.session, self.kafka, config.connection, config.commands)
        skipped_windows = self.find_skipped_windows(context.ledger.read_state())
        [gaps] = self._iterate_gaps(context, [window])
        follows_skipped_time = skipped_windows and skipped_windows[-1].end_ms == window.start_ms
        is_loss_uncertain = all(gap.expired.kind == "trimmed" for gap in gaps if gap.expired)
        if not (follows_skipped_time and is_loss_uncertain and any(gap.offset_range.offset_count for gap in gaps)):
            return False
        reason = "it follows skipped time that has expired"
        accept_loss(context, config.topics, window, reason=reason, author=config.run.name)
        return True

    def load_skipped_windows[R: WindowResult](
        self, context: TableContext, layout: PartitionLayout, windows: Sequence[Window], load: LoadWindow[R]
    ) -> list[R]:
        config = self.config
        slices_by_window = {
            window: list(islice(_split_into_slices(layout, [window]), MAX_CATCH_UP_SLICES + 1)) for window in windows
        }
        oversized = [window for window in windows if len(slices_by_window[window]) > MAX_CATCH_UP_SLICES]
        windows = subtract_windows(windows, oversized)
        slices = [part for window, parts in slices_by_window.items() if window not in oversized for part in parts]
        if config.on_existing == "skip":
            occupied = _find_occupied_slices(context, layout, slices)
            windows, slices = subtract_windows(windows, occupied), [part for part in slices if part not in occupied]
            if set(config.run.run_dependent) <= {"select"}:  # otherwise that time may belong to other partitions
                self._record_exempt_windows(context, occupied)
        if config.run.run_dependent and not self.from_watermark:
            reason = f"the templates in {format_list(config.run.run_dependent)} have other values for each run"
            self._require_no_records(context, sorted([*windows, *oversized]), reason)
            return []
        # Retention deletes the oldest records first, so the search ends at the first complete slice.
        lost_by_slice = ([gap for gap in gaps if gap.is_lost] for gaps in self._iterate_gaps(context, slices))
        lost = [gap for gaps in takewhile(bool, lost_by_slice) for gap in gaps]
        catch_up_config = config.model_copy(
            update={
                "mode": "auto" if config.mode == "overwrite" else config.mode,
                "min_rows": 0,
                "offset_strategy": "latest",
                "run": replace(config.run, updates_settings=False),
            }
        )
        results = []
        for window in subtract_windows(windows, (gap.window for gap in lost)):
            logger.warning("No earlier run has loaded %s, so this run loads it.", window)
            for batch in split_into_batches(catch_up_config, window):
                results.append(load(catch_up_config, batch, self.kafka, self.session))
        if lost:
            merged = replace(lost[0], window=enclose_windows(gap.window for gap in lost))
            commands = merged.format_remediation(context, context.ledger.cached_state)
            raise OffsetsExpiredError(
                f"No run loaded {merged.window} before its records expired. {merged.expired}",
                f"To record the loss and load the remaining records, run: {commands}",
            )
        if oversized:
            self._require_no_records(context, oversized, f"it has more than {MAX_CATCH_UP_SLICES:,} slices")
        return results

    def _iterate_gaps(self, context: TableContext, windows: Sequence[Window]) -> Iterator[list[Gap]]:
        view = context.ledger.read_state()
        topics = list_load_topics(resolve_topics(self.config, self.kafka), view.state)
        retention, _ = context.check_retention(view.state, topics)
        return (find_gaps(context, view, retention, window, split_current_hour=False) for window in windows)

    def _record_exempt_windows(self, context: TableContext, windows: Sequence[Window]) -> None:
        """Let the watermark pass `windows`, which get no slice. The next load announces their partitions."""

        def add_windows(view: LedgerView) -> LedgerState:
            topics, stored = list_load_topics(self.config, view.state), view.state.completeness
            added = subtract_windows(windows, find_covered_windows(view.state, *topics))
            stored = replace(stored, changed=tuple(merge_windows([*stored.changed, *added])))
            return add_exempt_windows(replace(view.state, completeness=stored), dict.fromkeys(topics, added))

        if windows:
            context.ledger.update_state(add_windows)

    def _require_no_records(self, context: TableContext, windows: Sequence[Window], reason: str) -> None:
        gaps = chain.from_iterable(self._iterate_gaps(context, windows))
        if not (gap := next((gap for gap in gaps if gap.offset_range.offset_count or gap.expired), None)):
            for window in windows:
                logger.warning("%s has no records, and stays a gap in the ledger because %s.", window, reason)
            self._record_exempt_windows(context, windows)
            return
        raise CatchUpError(
            f"No run has loaded {gap.window}, and this run cannot load that time because {reason}.",
            f"To load it, run: {gap.format_remediation(context, context.ledger.cached_state)}",
        )


def find_skipped_intervals(config: LoadConfig, window: Window, view: LedgerView, *, is_scheduled: bool) -> list[Window]:
    """Return the unregistered time before a data interval, and what an earlier try of its run left unfinished."""
    state, run = view.state, config.run

    def is_previous_scheduled_slice(entry: SliceEntry) -> bool:
        run_id = entry.run.removeprefix(run.task_instance).strip()
        is_task_slice = is_task_run(entry.run, run.task_instance) and entry.run != run.name
        return entry.is_committed and is_task_slice and not run_id.startswith(_UNSCHEDULED_RUN_PREFIXES)

    topics = list_load_topics(config, state)
    extents = [extent for topic in topics if (extent := state.get_extent(topic))]
    if not extents or (not is_scheduled and max(extent.end_ms for extent in extents) > window.end_ms):
        return []  # a first load, or a manual run for a past interval
    preceding = view.find_overlapping(topics, Window(window.start_ms - 1, window.start_ms))
    if any(map(is_previous_scheduled_slice, preceding)):
        return []
    earlier = view.find_overlapping(topics, Window(0, window.start_ms))
    committed = [entry for entry in earlier if entry.is_committed]
    # A backfill in the middle of the skipped time must not hide the part before it.
    previous = (
        list(filter(is_previous_scheduled_slice, committed))
        or [entry for entry in committed if entry.run != run.name]
        or committed
    )
    start_ms = previous[-1].window.end_ms if previous else min(extent.start_ms for extent in extents)
    start_ms = max(start_ms, state.get_adoption_time(topics))
    covered = (entry.window for entry in earlier if entry.is_committed or entry.run != run.name)
    return subtract_windows([Window(start_ms, window.start_ms)], covered)


def _split_into_slices(layout: PartitionLayout, windows: Sequence[Window]) -> Iterator[Window]:
    """Split `windows` at partition boundaries, and into parts of at most a day."""
    for part in chain.from_iterable(map(layout.split_window, windows)):
        for start_ms in range(part.start_ms, part.end_ms, DAY):
            yield Window(start_ms, min(start_ms + DAY, part.end_ms))


def _find_occupied_slices(context: TableContext, layout: PartitionLayout, slices: Sequence[Window]) -> list[Window]:
    """Return the slices whose partitions have only untracked rows. With on_existing="skip", no run registers them."""
    view = context.ledger.get_cached_state()
    partitions = {window: layout.get_partition(window.start_ms) for window in slices}
    untracked = {partition for partition in partitions.values() if not any(view.find_in_partition(partition))}
    occupied = create_partition_manager(context.session, context.table).find_occupied(untracked)
    return [window for window in slices if partitions[window] in occupied]
