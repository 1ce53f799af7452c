"""The partitions of mode="snapshot". Each starts as a copy of its predecessor, which must therefore be complete.

A partition has a committed slice only if all earlier time is loaded, so a run checks no more than its predecessor.
"""

import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile

from ..config import LoadConfig
from ..errors import (
    InvalidArgumentError,
    PartitionConflictError,
    PartitioningChangedError,
    PredecessorIncompleteError,
    SnapshotNotLoadableError,
    format_list,
)
from ..kafka.boundaries import find_boundaries
from ..kafka.reader import KafkaReader
from ..ledger import Ledger, LedgerState, LedgerView, SliceEntry
from ..ledger.snapshot_transitions import update_snapshot_state
from ..ledger.state import SnapshotState
from ..sql.session import SqlSession
from ..sql.template import TableName, join_sql
from ..sql.types import Column
from ..tables import PartitionValues, TableMetadata, create_partition_manager
from ..window import DAY, SECOND, Window, enclose_windows, get_time_ms, subtract_windows, to_datetime
from .backlog import find_loaded_windows
from .earliest import find_partition_start
from .layout import PartitionLayout
from .slices import build_offset_range

logger = logging.getLogger(__name__)

POLL_SECONDS = 3.0
REGISTRATION_TIMEOUT_MS = 30 * SECOND  # runs that are started together register their slices at about the same time

_CONCURRENT_RUN_NAME = re.compile(r"\b(?:backfill|scheduled__)")


@dataclass(frozen=True)
class Snapshot:
    """A partition, and the whole time that maps to it."""

    window: Window
    partition: PartitionValues

    @classmethod
    def from_time(cls, layout: PartitionLayout, time_ms: int) -> Snapshot:
        end_ms = next(layout.split_window(Window(time_ms, time_ms + 367 * DAY))).end_ms
        return cls(Window(find_partition_start(layout, time_ms), end_ms), layout.get_partition(time_ms))

    def list_entries(self, view: LedgerView) -> list[SliceEntry]:
        return view.find_overlapping(view.state.topics, self.window)

    def list_committed(self, view: LedgerView) -> list[SliceEntry]:
        return [entry for entry in self.list_entries(view) if entry.is_committed]


def list_snapshots(layout: PartitionLayout, entries: Sequence[SliceEntry]) -> list[Snapshot]:
    first_entries = {entry.partition: entry for entry in reversed(entries)}
    times = sorted(entry.window.start_ms for entry in first_entries.values())
    return [Snapshot.from_time(layout, time_ms) for time_ms in times]


def find_source(layout: PartitionLayout, view: LedgerView, snapshot: Snapshot) -> Snapshot | None:
    """Return the newest earlier partition that has slices or that the user has filled. None is an empty table."""
    origin, start_ms = view.state.snapshots, snapshot.window.start_ms
    if not origin or start_ms < origin.start_ms:
        return None
    loaded = (window for window in find_loaded_windows(view.state, *view.state.topics) if window.start_ms < start_ms)
    end_ms = min(max((window.end_ms for window in loaded), default=0), start_ms)
    if end_ms <= origin.start_ms:
        return Snapshot.from_time(layout, origin.start_ms - 1) if origin.is_seeded else None
    [entry, *_] = view.find_overlapping(view.state.topics, Window(end_ms - 1, end_ms))
    return Snapshot(Snapshot.from_time(layout, end_ms - 1).window, entry.partition)


def require_valid_snapshots(
    config: LoadConfig, layout: PartitionLayout, view: LedgerView, entries: Sequence[SliceEntry]
) -> None:
    """Reject the planned `entries` if no retry could load them."""
    for snapshot in list_snapshots(layout, entries):
        window = snapshot.window
        if not layout.covers_partition(window):
            raise InvalidArgumentError(
                f'mode="snapshot" needs a new partition for each period, but partition={config.partition!r} repeats.',
                'Include all larger units of time, as in partition={"dt": "%Y-%m-%d"}.',
            )
        if (origin := _find_origin(view.state, snapshot)) and origin.is_seeded and window.start_ms < origin.start_ms:
            raise build_precedence_error(config, window, origin)
        previous = view.find_overlapping(view.state.topics, Window(window.start_ms - 1, window.end_ms))
        for other in previous:
            if other.window.overlaps(window) != (other.partition == snapshot.partition):
                raise PartitioningChangedError(
                    f"The slice {other.window} is registered in the partition {format_list(other.partition)}, "
                    f"and this run would write {window} to {format_list(snapshot.partition)}.",
                    "Run it with the `partition` and `timezone` of the earlier runs, or load into a new table.",
                )
            if not config.selects_topics(other.topics) and any(other.window.overlaps(own.window) for own in entries):
                raise PartitionConflictError(
                    f"The slice {other.window} of {config.table} was loaded from {format_list(other.topics)}, "
                    "and a snapshot is complete only if one task loads all of its topics.",
                    "Name all topics in one task, or give each task its own table.",
                )


def build_precedence_error(config: LoadConfig, window: Window, origin: SnapshotState) -> SnapshotNotLoadableError:
    return SnapshotNotLoadableError(
        f"{window} precedes the first snapshot of {config.table}, which starts at {_format_time(origin.start_ms)}, "
        "so the later partitions would lack its changes.",
        "Exclude it from the run. To start earlier, load into a new table.",
    )


@dataclass(frozen=True)
class PredecessorChecker:
    """Checks that the time before a run's registered slices is loaded, and records how the first partition starts."""

    config: LoadConfig
    table: TableMetadata
    layout: PartitionLayout
    key_columns: Sequence[Column]
    ledger: Ledger
    kafka: KafkaReader
    session: SqlSession

    def require_predecessors(self, entries: Sequence[SliceEntry], *, may_wait: bool) -> None:
        config, snapshots = self.config, list_snapshots(self.layout, entries)
        view, routing_view = self.ledger.get_cached_state(), config.route and config.route.view
        is_cached = may_wait
        while missing := self._find_missing(view, routing_view, snapshots, entries):
            if not is_cached:
                if not (may_wait and self._is_loading(missing, view, routing_view)):
                    raise self._build_error(missing)
                logger.info("Waiting for a concurrent run to load %s.", _describe_windows(missing))
                time.sleep(POLL_SECONDS)
            # In this order, because a task finishes its routing table's slice after those of its tables.
            routing_view, view, is_cached = self._read_routing_view(), self.ledger.read_state(), False

    def _find_missing(
        self,
        view: LedgerView,
        routing_view: LedgerView | None,
        snapshots: Sequence[Snapshot],
        own: Sequence[SliceEntry],
    ) -> list[Window]:
        if snapshots and not _find_origin(view.state, snapshots[0]):
            first = snapshots[0]
            is_seeded = self._has_seed(view.state, first)
            if not is_seeded and (missing := self._find_earlier_rows(view, routing_view, first)):
                return missing
            origin = SnapshotState(first.window.start_ms, is_seeded)
            view = update_snapshot_state(self.ledger, lambda state: _find_origin(state, first) or origin)
        require_valid_snapshots(self.config, self.layout, view, own)
        required = []
        for snapshot in (snapshot for snapshot in snapshots if not snapshot.list_committed(view)):
            assert view.state.snapshots
            source = find_source(self.layout, view, snapshot)
            start_ms = max(source.window.start_ms if source else 0, view.state.snapshots.start_ms)
            required.append(Window(start_ms, snapshot.window.start_ms))
        return self._find_unloaded(view, routing_view, subtract_windows(required, (entry.window for entry in own)))

    def _has_seed(self, state: LedgerState, first: Snapshot) -> bool:
        """Return whether the user or a previous writer has filled the partition before `first`."""
        table, key = self.table, self.key_columns
        if not table.exists or not (self.config.on_existing == "keep" or state.get_adoption_time(self.config.topics)):
            return False
        partitions = create_partition_manager(self.session, table)
        seed = Snapshot.from_time(self.layout, first.window.start_ms - 1).partition
        if not partitions.find_registered([seed]):
            return False
        partitions.refresh_files()
        is_invalid = join_sql([t"count(*) > 1", *(t"{column} IS NULL" for column in key)], t" OR ")
        if self.session.execute(
            t"SELECT 1 FROM {table.name} WHERE {partitions.build_filter([seed, first.partition])} "
            t"GROUP BY {table.partition_columns}, {key} HAVING {is_invalid} LIMIT 1"
        ):
            raise SnapshotNotLoadableError(
                f"{table.format_partition_label(seed)}, or the next one, has rows whose "
                f"primary_key={list(self.config.primary_key)} is NULL or not unique.",
                "Remove those rows, or correct primary_key.",
            )
        return True

    def _find_earlier_rows(self, view: LedgerView, routing_view: LedgerView | None, first: Snapshot) -> list[Window]:
        """Return the time that keeps `first` from starting as an empty table."""
        earlier = Window(0, first.window.start_ms)
        missing = self._find_unloaded(view, routing_view, [earlier])
        # The user has filled the tables that existed when the task started, and this one has had no record since.
        is_new_route = self.config.on_existing == "keep" and len(missing) == 1 and missing[0].end_ms < earlier.end_ms
        if missing and not (is_new_route and missing[0].start_ms == 0):
            return missing
        partitions = create_partition_manager(self.session, self.table)
        other_rows = t"SELECT 1 FROM {self.table.name} WHERE NOT ({partitions.build_filter([first.partition])}) LIMIT 1"
        return [earlier] if self.table.exists and self.session.execute(other_rows) else []

    def _find_unloaded(self, view: LedgerView, routing_view: LedgerView | None, windows: list[Window]) -> list[Window]:
        config, state = self.config, view.state
        missing = subtract_windows(windows, find_loaded_windows(state, *state.topics))
        if missing and routing_view:
            routed = routing_view.find_overlapping(routing_view.state.topics, enclose_windows(missing))
            idle = [entry.window for entry in routed if config.route.is_idle(entry)]
            # A slice that a sync has deferred can truncate the rows of an earlier partition.
            deferred = (entry.window for entry in routing_view.state.deferred_slices if not config.route.is_idle(entry))
            blocking = (window for window in deferred if state.snapshots and window.end_ms > state.snapshots.start_ms)
            missing = subtract_windows(missing, subtract_windows(idle, blocking))
        if state.snapshots and state.snapshots.is_seeded:
            return subtract_windows(missing, [Window(0, state.get_adoption_time(list(state.topics)))])
        views = [*filter(None, [routing_view]), view]
        return list(dropwhile(lambda window: not self._has_records_before(views, window.end_ms), missing))

    def _has_records_before(self, views: Sequence[LedgerView], time_ms: int) -> bool:
        """Deleted records count too, unless start="earliest" has excluded them."""
        for topic in self.config.topics:
            stored: dict[int, tuple[int, ...]] = {}
            first_offsets: tuple[int, ...] = ()
            for view in views:
                stored |= view.get_boundaries(topic, Window(time_ms, time_ms), self.config.topic_pattern)
                if first_load := view.state.find_first_load([topic]):
                    first_offsets = first_load.offsets[topic]
            boundaries = find_boundaries(self.kafka, self.kafka.get_watermarks(topic), [time_ms], stored)
            if build_offset_range(topic, first_offsets, boundaries[time_ms]).offset_count:
                return True
        return False

    def _read_routing_view(self) -> LedgerView | None:
        if not (route := self.config.route):
            return None
        table = TableMetadata.describe(self.session, TableName.parse(route.selection.routing_table))
        return Ledger(self.session, table, self.config.connection.ledger_database).read_state()

    def _is_loading(self, missing: Sequence[Window], *views: LedgerView | None) -> bool:
        run = self.config.run
        if _CONCURRENT_RUN_NAME.search(run.name) and get_time_ms() - run.started_ms < REGISTRATION_TIMEOUT_MS:
            return True
        return any(
            entry.may_be_running and any(map(entry.window.overlaps, missing))
            for view in filter(None, views)
            for entry in view.state.entries
            if not (run.task and entry.run == run.name)  # an earlier try of this run
        )

    def _build_error(self, missing: Sequence[Window]) -> PredecessorIncompleteError:
        cause = (
            f"A snapshot of {self.table.name} starts as a copy of the previous partition, "
            f"but {_describe_windows(missing)} is not loaded."
        )
        window = enclose_windows(missing)
        command = self.config.format_backfill(window)
        if window.start_ms:
            return PredecessorIncompleteError(cause, f"Run the task for that time, or run: {command}")
        seed = self.table.format_partition(Snapshot.from_time(self.layout, window.end_ms - 1).partition)
        return PredecessorIncompleteError(
            f"{cause} Kafka has or had records of that time, or the table has other partitions.",
            'If the records that Kafka still has make up the whole table, set start="earliest", or run: '
            f"{command.replace('1970-01-01T00:00:00Z', 'earliest', 1)}\n"
            f'Otherwise fill the previous partition, {seed}, with a copy of the source, and set on_existing="keep".',
        )


def _find_origin(state: LedgerState, snapshot: Snapshot) -> SnapshotState | None:
    """Return None if `snapshot` can become the first. It can replace a later one that no run has loaded."""
    if not (origin := state.snapshots) or origin.start_ms <= snapshot.window.start_ms:
        return origin
    later = (entry for entry in state.entries if entry.window.start_ms >= origin.start_ms)
    return origin if state.pages or any(entry.is_committed or entry.may_be_paused for entry in later) else None


def _describe_windows(windows: Sequence[Window]) -> str:
    return format_list(
        (window if window.start_ms else f"the time before {_format_time(window.end_ms)}" for window in windows), 3
    )


def _format_time(time_ms: int) -> str:
    return f"{to_datetime(time_ms):%Y-%m-%d %H:%M} UTC"
