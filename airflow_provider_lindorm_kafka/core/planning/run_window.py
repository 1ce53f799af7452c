"""The window of a DAG run, as far as it is known without the ledger."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from enum import Enum, auto
from typing import Any, Self

from ..partitioning import is_time_pattern
from ..sql.template import TableName
from ..sql.types import STRING, Column
from ..window import Window, parse_timezone
from .completeness import get_partition_window
from .layout import PartitionLayout


class WindowSource(Enum):
    ARGUMENTS = auto()
    INTERVAL = auto()
    PARTITION_KEY = auto()
    TICK = auto()
    """The time since the schedule's previous tick, rounded down to partition boundaries."""
    IDLE_TICK = auto()
    """No partition has ended since the previous tick. The window is the last complete partition."""
    TRIGGER = auto()
    """The run is at no tick. The window begins at the previous tick, or else the previous partition, or else 0."""


@dataclass(frozen=True)
class RunWindow:
    """
    :param run_type: Airflow's, such as "scheduled" or "backfill"
    :param interval_ms: the time between two runs, or 0 if no Airflow backfill can be suggested for a window
    :param logical_ms: the logical time or `end` that determines the window, or 0 for a trigger time
    """

    window: Window
    source: WindowSource
    run_type: str | None = None
    catchup: bool = True
    interval_ms: int = 0
    logical_ms: int = 0

    @property
    def starts_at_watermark(self) -> bool:
        return self.source in (WindowSource.TICK, WindowSource.IDLE_TICK, WindowSource.TRIGGER)


@dataclass(frozen=True)
class PartitionBoundaries:
    """The times at which a run without a data interval may stop, for one table."""

    layout: PartitionLayout | None = None
    days: PartitionLayout | None = None
    is_overwrite: bool = False
    has_event_time: bool = False

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], default_timezone: tzinfo) -> Self:
        """Read the operator's arguments. The table is not needed, so that a sensor can do the same."""
        partition, zone = arguments.get("partition"), parse_timezone(arguments.get("timezone") or default_timezone)
        items = partition.items() if isinstance(partition, Mapping) else ()
        if not (patterns := {str(name).strip(): pattern for name, pattern in items if is_time_pattern(pattern)}):
            return cls()
        layout, days = (
            PartitionLayout(TableName(("partition",)), [Column(name, STRING) for name in values], values, zone)
            for values in (patterns, {"day": "%Y-%m-%d"})
        )
        is_overwrite = str(arguments.get("mode")).strip().lower() == "overwrite"
        # Kafka's retention is usually too short to wait for the end of a week or a month.
        return cls(layout, None if is_overwrite else days, is_overwrite, bool(arguments.get("event_time")))

    def round_down(self, time_ms: int) -> int:
        """With `event_time`, a slice can write to any partition, so a run has no reason to stop early."""
        return time_ms if self.has_event_time or not self.layout else self._find_start(time_ms)

    def find_previous_start(self, time_ms: int) -> int:
        """Return the start of the last partition that ends at or before `time_ms`, or 0 if time selects none."""
        return self._find_start(self._find_start(time_ms) - 1) if self.layout else 0

    def _find_start(self, time_ms: int) -> int:
        return max(get_partition_window(layout, time_ms).start_ms for layout in (self.layout, self.days) if layout)


def align_window(
    tables: Sequence[PartitionBoundaries], previous_ms: int | None, time_ms: int, *, is_tick: bool, is_end_fixed: bool
) -> tuple[Window, WindowSource]:
    """Return the window of a run at `time_ms`, whose schedule's previous tick is `previous_ms`.

    Of several tables, the one with the shortest partitions decides, except that mode="overwrite" needs whole ones.
    """

    def round_down(time_ms: int) -> int:
        overwritten = [table.round_down(time_ms) for table in tables if table.is_overwrite]
        return min([max((table.round_down(time_ms) for table in tables), default=time_ms), *overwritten])

    end_ms = time_ms if is_end_fixed else round_down(time_ms)
    if previous_ms is not None and (start_ms := round_down(previous_ms)) < end_ms:
        return Window(start_ms, end_ms), WindowSource.TICK if is_tick else WindowSource.TRIGGER
    start_ms = max((table.find_previous_start(end_ms) for table in tables), default=0)
    return Window(
        start_ms and round_down(start_ms), end_ms
    ), WindowSource.IDLE_TICK if is_tick else WindowSource.TRIGGER
