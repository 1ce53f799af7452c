"""Assigns each complete partition to one try of one task, which emits its asset event.

The assignment is part of the ledger update that completes the partition, so exactly one of any concurrent runs gets it.
Airflow records events only with the task's success, so the assignment is kept until a later run has seen that.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import tzinfo
from enum import Enum, auto
from itertools import chain, islice
from typing import NamedTuple, Protocol, Self

from ..config import LoadConfig
from ..ledger import Ledger, LedgerState, LedgerView
from ..ledger.completeness_state import Announcement, CompletenessState, TaskInstanceKey
from ..partitioning import is_time_pattern
from ..sql.template import TableName
from ..tables import TableMetadata
from ..window import DAY, SECOND, Window, merge_windows, subtract_windows, to_datetime
from .backlog import find_loaded_windows
from .completeness import (
    ALL_TIME,
    add_exempt_windows,
    find_complete_partitions,
    get_max_lateness_ms,
    get_partition_window,
)
from .earliest import find_partition_start
from .layout import PartitionLayout
from .plan import LoadPlan

MAX_EVENTS = 500  # of one table in one run, because Airflow records them in one request. Later runs emit the rest
KEY_FORMAT = "%Y-%m-%dT%H:%M:%S"  # the default input_format of Airflow's partition mappers


class Delivery(Enum):
    PENDING = auto()
    RECORDED = auto()
    FAILED = auto()


class PartitionEvent(NamedTuple):
    key: str
    is_revision: bool


class EventSink(Protocol):
    """The type of `RunInfo.event_sink`: the current try of a task. `names` are the spellings of one table."""

    @property
    def id(self) -> str: ...

    @property
    def task_instance(self) -> TaskInstanceKey: ...

    @property
    def is_retry(self) -> bool: ...

    def get_delivery(self, names: tuple[TableName, ...], announcement: Announcement) -> Delivery: ...

    def set_events(self, names: tuple[TableName, ...], events: Sequence[PartitionEvent]) -> None: ...


@dataclass(frozen=True)
class Announcer:
    """Maintains the `CompletenessState` of one table during a load of `window`.

    :param sink: None for a command, whose changes the next task announces
    :param skipped: by topic, the time whose partitions this load leaves to a previous writer
    :param find_idle_windows: returns, by topic, the time since its argument in which the table's route had no records
    :param reads_other_data: whether `select` joins a table, so that equal counts do not imply equal rows
    """

    names: tuple[TableName, ...]
    layout: PartitionLayout
    timezone: tzinfo
    window: Window
    sink: EventSink | None
    skipped: Mapping[str, Sequence[Window]]
    find_idle_windows: Callable[[LedgerView, int], Mapping[str, Sequence[Window]]] | None
    reads_other_data: bool = False

    @classmethod
    def from_plan(
        cls, config: LoadConfig, table: TableMetadata, window: Window, plan: LoadPlan, *, reads_other_data: bool
    ) -> Self:
        adopted = Window(0, plan.retention.state.get_adoption_time(config.topics))
        skipped = dict.fromkeys(config.topics, subtract_windows((part.window for part in plan.skipped), [adopted]))
        names, find_idle = (config.table, table.name), config.route and config.route.find_idle_windows
        return cls(
            names, plan.layout, config.timezone, window, config.run.event_sink, skipped, find_idle, reads_other_data
        )

    def amend_update(self, previous: LedgerState, view: LedgerView) -> LedgerState:
        """Extend an update that a load writes anyway. `layout` must have all partition columns of the table."""
        state = add_exempt_windows(view.state, self._find_time_before_joining(previous, view.state))
        changed = [*state.completeness.changed, *self._locate_changed_partitions(state)]
        if self.reads_other_data:
            hashes = {entry.key: entry.content_hash for entry in previous.entries}
            changed += (entry.window for entry in state.entries if entry.content_hash != hashes.get(entry.key, ""))
        # An unpartitioned table has no events, so nothing would ever remove its windows.
        windows = _merge(changed) if self.layout.columns else ()
        stored = replace(state.completeness, changed=windows, changed_partitions=())
        return self._announce_partitions(replace(view, state=replace(state, completeness=stored)))

    def finish_load(self, ledger: Ledger) -> None:
        """Pass the events to the sink. It executes a statement only if no update of the load has stored them."""
        old, new = ledger.cached_state.completeness, self._announce_partitions(ledger.get_cached_state()).completeness
        if old.exempt != new.exempt or self._find_own(old) != self._find_own(new):
            ledger.update_state(self._announce_partitions)
        ledger.amend_update = None  # a later update, such as a compaction's, would assign events that no one emits
        if self.sink:
            self.sink.set_events(self.names, list(self._iterate_events(ledger.cached_state.completeness)))

    def _iterate_events(self, stored: CompletenessState) -> Iterator[PartitionEvent]:
        if own := self._find_own(stored):
            for partition in chain.from_iterable(map(self.layout.split_window, own.windows)):
                key = to_datetime(partition.start_ms, self.timezone).strftime(KEY_FORMAT)
                yield PartitionEvent(key, any(map(partition.overlaps, own.revised)))

    def _announce_partitions(self, view: LedgerView) -> LedgerState:
        state = add_exempt_windows(view.state, self.skipped)
        if self.find_idle_windows and (extent := state.get_extent(*state.topics)):
            state = add_exempt_windows(state, self.find_idle_windows(view, self._round_down(extent.start_ms)))
        # An upsert can change any partition at any time.
        if not (sink := self.sink) or not self.layout.has_time_pattern or (state.upsert and not state.snapshots):
            return state
        stored = self._release_announcements(state.completeness, sink)
        # Time without a slice is announced too, because a rollup waits for every hour of the day.
        start_ms = self._round_down(self.window.start_ms - get_max_lateness_ms(state, *state.topics))
        due = [*stored.changed, *subtract_windows([Window(start_ms, self.window.end_ms)], stored.announced)]
        if windows := _merge(islice(find_complete_partitions(state, self.layout, due), MAX_EVENTS)):
            revised = subtract_windows(windows, subtract_windows(windows, stored.announced))
            stored = replace(
                stored,
                changed=tuple(subtract_windows(due, windows)),
                announced=_merge(stored.announced, windows),
                announcements=(
                    *stored.announcements,
                    Announcement(sink.id, sink.task_instance, windows, tuple(revised)),
                ),
            )
        # The order is fixed, so that concurrent runs do not keep reordering them.
        stored = replace(stored, announcements=tuple(sorted(stored.announcements, key=lambda item: item.id)))
        return replace(state, completeness=stored)

    def _release_announcements(self, stored: CompletenessState, sink: EventSink) -> CompletenessState:
        """Remove the recorded announcements, and undo the failed ones and this try's, which is computed again."""
        pending, changed, announced = [], stored.changed, stored.announced
        for item in stored.announcements:
            delivery = Delivery.FAILED if item.id == sink.id else sink.get_delivery(self.names, item)
            if delivery is Delivery.PENDING:
                pending.append(item)
            elif delivery is Delivery.FAILED:
                changed = _merge(changed, item.windows)
                announced = tuple(subtract_windows(announced, subtract_windows(item.windows, item.revised)))
        return replace(stored, announcements=tuple(pending), changed=changed, announced=announced)

    def _find_own(self, stored: CompletenessState) -> Announcement | None:
        return next((item for item in stored.announcements if self.sink and item.id == self.sink.id), None)

    def _locate_changed_partitions(self, state: LedgerState) -> Iterator[Window]:
        """Yield the time of each changed partition. Patterns cannot be inverted, so this searches, newest first."""
        stored, layout = state.completeness, self.layout
        columns = [column for column, pattern in layout.patterns.items() if is_time_pattern(pattern)]
        partitions = (dict(zip(layout.columns, values, strict=False)) for values in stored.changed_partitions)
        missing = {tuple(map(partition.get, columns)) for partition in partitions}
        if not (columns and stored.announced and (extent := state.get_extent(*state.topics))):
            return
        for time_ms in range(extent.end_ms + DAY, stored.announced[0].start_ms - 1, -layout.granularity_ms):
            if not missing:
                return
            values = dict(zip(layout.patterns, layout.get_partition(time_ms), strict=True))
            if (key := tuple(map(values.get, columns))) in missing:
                missing.remove(key)
                yield get_partition_window(layout, time_ms)

    def _find_time_before_joining(self, previous: LedgerState, state: LedgerState) -> dict[str, list[Window]]:
        """Return the time that stays complete without each topic that `state` adds to a loaded table."""
        known, exempt = previous.topics.keys(), {}
        has_retired = any(state.topics[name].is_retired > previous.topics[name].is_retired for name in known)
        for topic in state.topics.keys() - known:
            entries = sorted((entry for entry in state.entries if topic in entry.topics), key=lambda item: item.window)
            if not (known and entries and known.isdisjoint(state.list_peers(topic))):
                continue
            start_ms = entries[0].window.start_ms
            if has_retired or not known.isdisjoint(entries[0].topics):  # the task's earlier slices cannot gain it
                exempt[topic] = [Window(0, start_ms)]
            else:  # another task, whose backfill may still load the rest of its first day
                later = Window(self._get_day_start(start_ms), ALL_TIME.end_ms)
                exempt[topic] = subtract_windows(find_loaded_windows(previous, *known), [later])
        return exempt

    def _round_down(self, time_ms: int) -> int:
        """Return the start of the day of `time_ms`, or of its partition if that is longer."""
        start_ms = self._get_day_start(max(time_ms, 0))
        return max(find_partition_start(self.layout, start_ms) if self.layout.has_time_pattern else start_ms, 0)

    def _get_day_start(self, time_ms: int) -> int:
        midnight = to_datetime(time_ms, self.timezone).replace(hour=0, minute=0, second=0, microsecond=0)
        return int(midnight.timestamp()) * SECOND


def _merge(*groups: Iterable[Window]) -> tuple[Window, ...]:
    return tuple(merge_windows(window for windows in groups for window in windows))
