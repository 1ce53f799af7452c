"""Decides which time a DAG run loads, from its window and the ledger."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..commands import BACKFILL_RUN_NAME
from ..config import LoadConfig
from ..error_context import report_table_state
from ..errors import InvalidWindowError
from ..kafka.reader import KafkaReader
from ..ledger import Ledger, LedgerState, LedgerView, SliceEntry
from ..load import wait_for_records
from ..planning.announcements import EventSink
from ..planning.backlog import find_loaded_windows
from ..planning.completeness import ALL_TIME, find_covered_windows
from ..planning.earliest import find_partition_start
from ..planning.layout import PartitionLayout
from ..planning.run_window import RunWindow, WindowSource
from ..planning.topic_change import is_task_run
from ..planning.topics import list_load_topics, resolve_topics
from ..result import LoadWindow, WindowResult
from ..sql.session import SqlSession
from ..window import DAY, HOUR, Window, merge_windows, subtract_windows
from .backfill import create_time_layout
from .catch_up import MAX_CATCH_UP_SLICES, CatchUp, find_skipped_intervals
from .first_load import EMPTY_VIEW, load_from_earliest

_SEARCH_STEP_MS = 7 * DAY


def load_dag_run[R: WindowResult](
    config: LoadConfig,
    run: RunWindow,
    kafka: KafkaReader,
    session: SqlSession,
    load: LoadWindow[R],
    open_ledger: Callable[[], Ledger | None],
    *,
    from_earliest: bool = False,
) -> R | None:
    """Load the run's window and any earlier time that is due. Return None if nothing is.

    :param open_ledger: returns that of `config.table`, or None if the table does not exist
    """
    window, is_backfill = run.window, run.run_type == "backfill"
    if run.source is WindowSource.IDLE_TICK or (run.starts_at_watermark and not is_backfill):
        with report_table_state(config):
            view = ledger.read_state() if (ledger := open_ledger()) else EMPTY_VIEW
        if is_backfill:  # the caller reports the watermark that was just read
            return None
        return _load_from_watermark(config, run, view, kafka, session, load, from_earliest=from_earliest)
    if from_earliest and (result := load_from_earliest(config, window, kafka, session, load)):
        return result
    if run.starts_at_watermark and not window.start_ms:
        raise InvalidWindowError("This backfill run has no previous tick to start from.", "Pass start and end.")
    if run.source is WindowSource.ARGUMENTS or run.catchup or is_backfill:
        return load(config, window, kafka, session)
    find_skipped = partial(find_skipped_intervals, config, window, is_scheduled=run.run_type == "scheduled")
    return CatchUp(config, window, kafka, session, find_skipped).load_windows(load)


def _load_from_watermark[R: WindowResult](
    config: LoadConfig,
    run: RunWindow,
    view: LedgerView,
    kafka: KafkaReader,
    session: SqlSession,
    load: LoadWindow[R],
    *,
    from_earliest: bool,
) -> R | None:
    backlog = Backlog.from_view(config, run, view)
    first_load = view.state.find_first_load(backlog.topics)
    is_first_load = (
        not first_load.end_ms or (first_load.end_ms == backlog.end_ms and bool(backlog.own_windows))
        if first_load
        else from_earliest or not backlog.origin_ms
    )
    if is_first_load and (from_earliest or not run.window.start_ms):
        window = Window(min(run.window.start_ms, backlog.end_ms - 1), backlog.end_ms)
        if result := load_from_earliest(_with_origin(config, 1), window, kafka, session, load):
            return result
    if not (latest := backlog.find_latest_window(view, create_time_layout(config))):
        if not _may_have_pending_events(config.run.event_sink, run, view.state):
            return None
        latest = run.window

    config = _with_origin(config, backlog.origin_ms)
    if latest.start_ms > run.window.start_ms and config.offset_strategy == "error":
        with report_table_state(config):  # a sensor has chosen the strategy for the whole window
            wait_for_records(resolve_topics(config, kafka), run.window, kafka)
        config = config.model_copy(update={"offset_strategy": "latest"})
    if run.source is not WindowSource.TRIGGER:  # `min_rows` is for a whole tick, of which other runs may have a part
        start_ms, end_ms = run.window.start_ms, run.window.end_ms
        own_ms = max(latest.end_ms - max(latest.start_ms, start_ms), 0)
        config = config.model_copy(update={"min_rows": config.min_rows * own_ms // (end_ms - start_ms)})

    def find_skipped(view: LedgerView) -> list[Window]:
        return subtract_windows(backlog.find_due_windows(view), [Window(latest.start_ms, ALL_TIME.end_ms)])

    return CatchUp(config, latest, kafka, session, find_skipped, from_watermark=True).load_windows(load)


def _may_have_pending_events(sink: EventSink | None, run: RunWindow, state: LedgerState) -> bool:
    """An earlier try may have committed another run's slice, and failed before Airflow recorded its events."""
    if not sink:
        return False
    if state.routed_tables:  # the announcements are in the tables' own ledgers
        return sink.is_retry and run.window.start_ms > 0
    return any(item.task_instance == sink.task_instance for item in state.completeness.announcements)


def _with_origin(config: LoadConfig, origin_ms: int) -> LoadConfig:
    return config.model_copy(update={"task_settings": replace(config.task_settings, origin_ms=origin_ms)})


@dataclass(frozen=True)
class Backlog:
    """The time that a run without a data interval loads.

    :param origin_ms: where the search for gaps begins, or 0 if neither the ledger nor the run has a start
    :param own_windows: those of the slices that earlier tries of the run have registered
    """

    run: RunWindow
    topics: Sequence[str]
    origin_ms: int
    end_ms: int
    own_windows: Sequence[Window]

    @classmethod
    def from_view(cls, config: LoadConfig, run: RunWindow, view: LedgerView) -> Backlog:
        topics = list_load_topics(config, view.state)
        own_windows = merge_windows(entry.window for entry in _find_own_slices(config, run, view, topics))
        end_ms = run.window.end_ms
        if own_windows and not run.logical_ms:  # the first try has fixed the end, whatever the trigger time is now
            end_ms, first_load = own_windows[-1].end_ms, view.state.find_first_load(topics)
            if first_load and first_load.start_ms == own_windows[0].start_ms:  # it registers its last slice last
                end_ms = max(end_ms, first_load.end_ms)
        return cls(run, topics, _find_origin(run, view, topics), end_ms, own_windows)

    def find_due_windows(self, view: LedgerView) -> list[Window]:
        """Return the gaps before `end_ms`, and the run's own slices, so that a retry has the same result."""
        run, state = self.run, view.state
        start_ms = self.origin_ms
        if run.source is WindowSource.TICK or start_ms >= self.end_ms:
            start_ms = min(start_ms, run.window.start_ms or start_ms)
        covered = [Window(0, state.reset.until_ms if state.reset else 0)]
        # These runs are expected to overlap others, whose work they would repeat.
        if run.source is WindowSource.IDLE_TICK or (run.catchup and run.run_type == "scheduled"):
            running = (entry for entry in state.entries if entry.may_be_running)
            covered += (entry.window for entry in running if not set(self.topics).isdisjoint(entry.topics))
        gaps = subtract_windows(_find_gaps(state, self.topics, Window(start_ms, self.end_ms)), covered)
        return subtract_windows([*gaps, *self.own_windows], [Window(self.end_ms, ALL_TIME.end_ms)])

    def find_latest_window(self, view: LedgerView, layout: PartitionLayout) -> Window | None:
        """Return the part to load first, which an error in the earlier time must not block."""
        window, due = self.run.window, self.find_due_windows(view)
        if self.run.source is WindowSource.TICK and not any(map(window.overlaps, due)):
            return window  # like a run for a past data interval
        if not due:
            return None
        last, length_ms = due[-1], window.end_ms - window.start_ms if window.start_ms else DAY
        # The ticks of a timedelta drift, and the seconds between two windows are not worth a slice.
        if last.end_ms - last.start_ms < 2 * length_ms:
            return last
        is_current = 0 < window.start_ms < last.end_ms
        start_ms = window.start_ms if is_current else find_partition_start(layout, last.end_ms - 1)
        return Window(max(start_ms, last.start_ms), last.end_ms)


def _find_gaps(state: LedgerState, topics: Sequence[str], window: Window) -> list[Window]:
    """Return the time that has no committed slice, and that any of `topics` needs.

    A topic that has joined the task does not need earlier time, which must not hide a gap of the others.
    """
    groups = {tuple(state.list_peers(topic)) for topic in topics if topic in state.topics}
    needed = [] if groups else [window]
    for group in groups:
        # A retired topic is covered for all later time, but this task loads it again.
        end_ms = (state.get_extent(*group) or window).end_ms
        covered = find_covered_windows(state, *group)
        needed += subtract_windows(
            [window], (Window(part.start_ms, end_ms) if part.end_ms == ALL_TIME.end_ms else part for part in covered)
        )
    return subtract_windows(needed, find_loaded_windows(state, *topics))


def _find_origin(run: RunWindow, view: LedgerView, topics: Sequence[str]) -> int:
    """The origin is stored, because a later backfill of old time moves the table's watermark back."""
    state, start_ms = view.state, run.window.start_ms
    if not (extent := state.get_extent(*topics)):
        return start_ms
    settings = (state.topics[topic].settings for topic in topics if topic in state.topics)
    origin_ms = min((stored.origin_ms for stored in settings if stored and stored.origin_ms), default=0)
    if not origin_ms and all(map(_is_backfilled, state.entries)):  # as if this run had preceded a distant backfill
        gaps = _find_gaps(state, topics, Window(extent.start_ms, start_ms))
        origin_ms = max(
            (gap.end_ms for gap in gaps if gap.end_ms - gap.start_ms > MAX_CATCH_UP_SLICES * HOUR), default=0
        )
    origin_ms = max(origin_ms, extent.start_ms)
    # With catchup=True, the first runs register their slices in any order.
    return min(origin_ms, start_ms) if start_ms and run.run_type == "scheduled" else origin_ms


def _is_backfilled(entry: SliceEntry) -> bool:
    return entry.run.startswith(BACKFILL_RUN_NAME) or " backfill__" in entry.run


def _find_own_slices(config: LoadConfig, run: RunWindow, view: LedgerView, topics: Sequence[str]) -> list[SliceEntry]:
    """Older pages are read only after a slice of the run is found, so a first try reads none."""
    end_ms, task, name = run.window.end_ms, config.run.task_instance, config.run.name
    if name == task:  # the context has no run id
        return []
    adjacent = view.find_overlapping(topics, Window(end_ms - 1, end_ms + 1))
    recent = [entry for entry in view.state.entries if not set(topics).isdisjoint(entry.topics)]
    if not any(entry.run == name for entry in (*adjacent, *recent)):
        # `airflow dags test` repeats a logical time under a new run id.
        if not (adjacent and adjacent[0].window.end_ms == end_ms == run.logical_ms):
            return []
        if not is_task_run(name := adjacent[0].run, task) or name in (entry.run for entry in adjacent[1:]):
            return []
    own: list[SliceEntry] = []
    found = [entry for entry in (*adjacent, *recent) if entry.run == name]
    while found:
        own += found
        start_ms = min(entry.window.start_ms for entry in found)
        earlier = view.find_overlapping(topics, Window(start_ms - _SEARCH_STEP_MS, start_ms))
        found = [entry for entry in earlier if entry.run == name]
    return own
