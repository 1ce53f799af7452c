"""Stages an event-time slice with one INSERT, on the assumption that its rows belong to partitions near its window.

That needs no cache and no shuffle. The first row that is too early or too late fails the INSERT, and `route_rows` then
finds the partitions before it writes. Only a file-based staging table can be checked after the write.
"""

import logging
from dataclasses import dataclass
from itertools import islice, pairwise
from math import ceil, gcd
from string.templatelib import Template

from ...errors import StatementError
from ...formats.columns import EVENT_TIME
from ...formats.failure import build_failure
from ...ledger import Ledger
from ...pipeline import ScanExecution
from ...pipeline.execution import ComputedColumns
from ...pipeline.scan import BYTES_PER_TASK
from ...planning.layout import PartitionLayout
from ...session.diagnosis import BAD_VALUE_TAGS
from ...sql.expressions import build_if
from ...sql.types import Column
from ...tables import PartitionManager, PartitionValues
from ...tables.partitions import build_partition_literal
from ...tables.storage import is_self_describing
from ...window import DAY, HOUR, Window
from .dynamic_partitions import RoutedRows, require_appendable

logger = logging.getLogger(__name__)

MAX_FILES = 64  # each task writes a file to each partition for which it has rows
MIN_EARLIER_PARTITIONS, MAX_EARLIER_PARTITIONS = 2, 30

_OUT_OF_RANGE = "An event time is far from its window"
_TIME_MS = t"unix_millis({EVENT_TIME})"


@dataclass(frozen=True)
class NearbyPartitions:
    """The partitions of adjacent intervals around `window`. No interval contains its start."""

    window: Window
    intervals: dict[Window, PartitionValues]

    @classmethod
    def find(cls, layout: PartitionLayout, window: Window, earlier_count: int) -> NearbyPartitions:
        for lookback_ms in (HOUR, 2 * DAY, 64 * DAY):
            earlier = list(layout.split_window(Window(window.start_ms - lookback_ms, window.start_ms)))
            if len(earlier) >= earlier_count:
                break
        own = islice(layout.split_window(window), MAX_FILES)
        following = next(layout.split_window(Window(window.end_ms, window.end_ms + DAY)))
        intervals = [*earlier[-earlier_count:], *own]
        intervals += [following] * (intervals[-1].end_ms == window.end_ms)
        return cls(window, {interval: layout.get_partition(interval.start_ms) for interval in intervals})

    @property
    def late_partitions(self) -> set[PartitionValues]:
        return set(self.intervals.values()) - set(self.without_late_rows().intervals.values())

    @property
    def has_mixed_partition(self) -> bool:
        """Whether one partition can get both late rows and others, as a daily one does from an hourly window."""
        earlier = {key for interval, key in self.intervals.items() if interval.start_ms < self.window.start_ms}
        return earlier != self.late_partitions

    def without_late_rows(self) -> NearbyPartitions:
        later = {interval: key for interval, key in self.intervals.items() if interval.start_ms >= self.window.start_ms}
        return NearbyPartitions(self.window, later)

    def build_columns(self, columns: tuple[Column, ...]) -> ComputedColumns:
        """Build each partition column's value. The last one fails for a time outside the intervals."""
        computed = {column: self._build_lookup(column, index) for index, column in enumerate(columns)}
        start_ms, end_ms = min(self.intervals).start_ms, max(self.intervals).end_ms
        is_inside = t"{_TIME_MS} >= {start_ms} AND {_TIME_MS} < {end_ms}"
        return computed | {columns[-1]: build_if(is_inside, computed[columns[-1]], build_failure(_OUT_OF_RANGE))}

    def _build_lookup(self, column: Column, column_index: int) -> Template:
        """Index an array, because a long CASE can make the generated method too long for the JIT compiler."""
        values = [(interval.start_ms, partition[column_index]) for interval, partition in self.intervals.items()]
        changes = {start_ms: value for (_, previous), (start_ms, value) in pairwise(values) if value != previous}
        literals = [build_partition_literal(column, values[0][1])]
        if not changes:
            return literals[0]
        step_ms = gcd(*(start_ms - min(changes) for start_ms in changes)) or 1
        for time_ms in range(min(changes), max(changes) + 1, step_ms):
            literals.append(build_partition_literal(column, changes[time_ms]) if time_ms in changes else literals[-1])
        index = t"({_TIME_MS} - {min(changes) - step_ms}) DIV {step_ms}"
        return t"array({literals})[int(least(greatest({index}, 0), {len(literals) - 1}))]"


def write_in_single_pass(execution: ScanExecution, staging: PartitionManager, ledger: Ledger) -> RoutedRows | None:
    """Return None if nothing was staged, because the slice needs `route_rows`."""
    time_column = _find_time_column(execution)
    if not (nearby := _plan_partitions(execution, ledger, can_count_late_rows=bool(time_column))):
        return None
    name, columns = staging.target.name, staging.target.partition_columns
    try:  # a failed dynamic overwrite leaves no files
        execution.insert_rows(t"INSERT OVERWRITE TABLE {name} {staging.build_spec(())}", nearby.build_columns(columns))
    except StatementError as error:
        if BAD_VALUE_TAGS[0] + _OUT_OF_RANGE not in error.trace:
            raise
        logger.info("%s, so the records are read again to find their partitions.", _OUT_OF_RANGE)
        return None
    is_late = t"unix_millis({time_column}) < {nearby.window.start_ms}" if nearby.has_mixed_partition else t"false"
    query = t"SELECT count(*), count_if({is_late}), {columns} FROM {name} GROUP BY {columns}"
    groups = {tuple(map(str, row[2:])): row[:2] for row in staging.session.execute(query)}
    if groups:
        require_appendable(execution, ledger, groups)
    late_partitions = nearby.late_partitions
    late_count = sum(total if partition in late_partitions else late for partition, (total, late) in groups.items())
    return RoutedRows(None, tuple(sorted(groups)), late_count, sum(total for total, _ in groups.values()))


def _plan_partitions(execution: ScanExecution, ledger: Ledger, *, can_count_late_rows: bool) -> NearbyPartitions | None:
    """A field's values must be checked before the metastore gets them, and a select's rows are cached anyway."""
    pipeline, scan, [entry] = execution.pipeline, execution.scan, execution.entries
    layout = pipeline.layout
    if pipeline.table.is_iceberg or pipeline.select or layout.fields or not (layout.patterns and scan.offset_count):
        return None
    reader_count = 1 if scan.hint else sum(len(offsets.ranges) for offsets in entry.offset_ranges)
    task_count = max(ceil(scan.offset_count * pipeline.record_bytes / BYTES_PER_TASK), reader_count)
    earlier_count = min(max(MAX_FILES // task_count - 2, MIN_EARLIER_PARTITIONS), MAX_EARLIER_PARTITIONS)

    def find_nearby(window: Window) -> NearbyPartitions:
        nearby = NearbyPartitions.find(layout, window, earlier_count)
        return nearby if can_count_late_rows or not nearby.has_mixed_partition else nearby.without_late_rows()

    # A topic whose previous slice had such a row probably has one again.
    history = [other for other in ledger.cached_state.entries if other.is_dynamic and other.counts and other.partitions]
    for previous in history[-1:]:
        nearby = find_nearby(previous.window)
        rejects_late_rows = nearby == nearby.without_late_rows() and previous.counts and previous.counts.late
        if rejects_late_rows or not set(previous.partitions) <= set(nearby.intervals.values()):
            return None
    nearby = find_nearby(entry.window)
    return nearby if all("".join(partition).isascii() for partition in nearby.intervals.values()) else None


def _find_time_column(execution: ScanExecution) -> Column | None:
    """Return the column that stores the event time exactly, if there is one."""
    table, name = execution.pipeline.table, str(execution.pipeline.config.event_time).strip().lower()
    matches = (column for column in table.columns if (column.name.lower(), column.type.name) == (name, "timestamp"))
    return next(matches, None) if is_self_describing(table.description) else None
