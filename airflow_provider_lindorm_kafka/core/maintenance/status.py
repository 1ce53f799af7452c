"""Computes the status of a table's loads from the ledger and Kafka's watermarks, without reading rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import LoadError
from ..kafka.reader import pad_offsets
from ..ledger import LedgerState, LedgerView, SliceEntry
from ..ledger.state import AcceptedLoss
from ..planning.backlog import (
    RetentionDeadline,
    count_lag_offsets,
    find_deadline,
    find_unloaded_windows,
    get_loaded_until,
)
from ..planning.completeness import get_table_watermark
from ..planning.retention import RetentionChecker
from ..routing.idle import add_idle_time
from ..window import DAY, SECOND, Window, enclose_windows, get_time_ms, merge_windows, subtract_windows, to_datetime
from .context import TableContext
from .gaps import Gap, describe_loss, find_gaps, is_not_due

STATES = ("adopted", "empty", "loaded", "partial", "waiting", "loading", "missing", "failed", "expired")
"""In order of increasing severity."""


@dataclass(frozen=True)
class IntervalStatus:
    """The state of a slice, or of a window that has none."""

    window: Window
    state: str
    topics: tuple[str, ...]
    offset_count: int = 0
    entry: SliceEntry | None = None
    remediation: str | None = None


@dataclass(frozen=True)
class TopicStatus:
    """`earlier_gaps` precede the reported window. `error` prevents a comparison with the ledger."""

    topic: str
    loaded_until_ms: int | None
    earlier_gaps: list[Window]
    is_retired: bool
    error: LoadError | None
    lag_offsets: int | None = None
    deadline: RetentionDeadline | None = None

    @property
    def is_near_retention(self) -> bool:
        return bool(self.deadline and self.deadline.is_near)

    def to_dict(self) -> dict[str, Any]:
        until_ms, error = self.loaded_until_ms, self.error
        return {
            "topic": self.topic,
            "loaded_until": None if until_ms is None else to_datetime(until_ms).isoformat(),
            "retired": self.is_retired,
            "lag_seconds": None if until_ms is None or self.is_retired else (get_time_ms() - until_ms) // SECOND,
            "lag_offsets": self.lag_offsets,
            "retention_left_seconds": max(self.deadline.remaining_ms, 0) // SECOND if self.deadline else None,
            "near_retention": self.is_near_retention,
            "earlier_holes": [gap.to_dict() for gap in self.earlier_gaps],
            "trouble": {"cause": error.cause, "remedy": error.remediation} if error else None,
        }


@dataclass(frozen=True)
class TableSummary:
    """One table of a routed task.

    :param changed_ms: the end of the newest slice in the window that has written rows
    :param error: why its last load failed
    """

    name: str
    state: str
    written_count: int = 0
    changed_ms: int | None = None
    error: str = ""
    remediation: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "state": self.state,
            "rows_written": self.written_count,
            "changed_until": self.changed_ms and to_datetime(self.changed_ms).isoformat(),
            "error": self.error or None,
            "mend": self.remediation,
        }


@dataclass(frozen=True)
class TableStatus:
    """`tables` are those of a routing table's task."""

    context: TableContext
    window: Window
    intervals: list[IntervalStatus]
    topics: list[TopicStatus]
    losses: list[AcceptedLoss]
    watermark_ms: int | None
    tables: Sequence[TableSummary] = ()

    @property
    def is_ok(self) -> bool:
        is_at_risk = any(topic.error or topic.is_near_retention for topic in self.topics)
        return not (is_at_risk or self.list_remediations())

    def list_remediations(self) -> list[str]:
        """List the commands for each expired interval, and one backfill for each sequence of adjacent others."""
        expired = [interval for interval in self.intervals if interval.state == "expired"]
        others = [interval for interval in self.intervals if interval.remediation and interval.state != "expired"]
        remediations = [interval.remediation for interval in expired if interval.remediation] + [
            self.context.format_backfill(self.context.ledger.cached_state, topics, window)
            for topics in dict.fromkeys(interval.topics for interval in others)
            for window in merge_windows(interval.window for interval in others if interval.topics == topics)
        ]
        return list(dict.fromkeys([*remediations, *(table.remediation for table in self.tables if table.remediation)]))

    def to_dict(self) -> dict[str, Any]:
        return {
            "table": str(self.context.table.name),
            "window": self.window.to_dict(),
            "ok": self.is_ok,
            "watermark": self.watermark_ms and to_datetime(self.watermark_ms).isoformat(),
            "topics": [topic.to_dict() for topic in self.topics],
            "slices": list(map(self._describe_interval, self.intervals)),
            "accepted_losses": list(map(describe_loss, self.losses)),
            **({"tables": {table.name: table.to_dict() for table in self.tables}} if self.tables else {}),
        }

    def _describe_interval(self, interval: IntervalStatus) -> dict[str, Any]:
        entry = interval.entry
        counts, partitions = (entry.counts, entry.partitions) if entry else (None, ())
        return {
            **interval.window.to_dict(),
            "state": interval.state,
            "topics": list(interval.topics),
            "partitions": [self.context.table.format_partition(partition) for partition in partitions if partition],
            "offsets": interval.offset_count,
            "rows_written": counts.written if counts else None,
            "rows_rejected": counts.rejected if counts else None,
            "run": entry.run if entry else None,
            "taken_up": to_datetime(entry.started_ms).isoformat() if entry and entry.started_ms else None,
            "mend": interval.remediation,
        }


def get_table_status(context: TableContext, view: LedgerView, window: Window, *, until_ms: int) -> TableStatus:
    """Return the status of `window`, and of the intervals from its end to `until_ms` that need a remediation."""
    state = view.state
    context, topics = context.with_loaded_partition_columns(state), context.get_topics(state)
    retention, read_errors = context.check_retention(state, topics)
    errors = context.find_topic_errors(view, topics, read_errors)
    intervals = {
        entry.key: IntervalStatus(entry.window, get_slice_state(state, entry), entry.topics, entry.offset_count, entry)
        for entry in view.find_overlapping(topics, window)
    }
    for gap in find_gaps(context, view, retention, Window(window.start_ms, until_ms)):
        interval, key = _get_gap_status(context, state, gap), (gap.topics, gap.window)
        if gap.window.start_ms >= window.end_ms and not interval.remediation:
            continue
        # Topics that are loaded together each have a gap in the same interval.
        previous = intervals.get(key, replace(interval, offset_count=0))
        offset_count = gap.entry.offset_count if gap.entry else interval.offset_count + previous.offset_count
        most_severe = max(interval, previous, key=lambda item: (STATES.index(item.state), bool(item.remediation)))
        intervals[key] = replace(most_severe, offset_count=offset_count, entry=gap.entry)
    return TableStatus(
        context,
        window,
        sorted([*_find_adopted_intervals(state, window), *intervals.values()], key=lambda interval: interval.window),
        [_get_topic_status(context, view, retention, topic, window, errors.get(topic)) for topic in topics],
        [loss for loss in state.losses if loss.window.overlaps(window)],
        get_table_watermark(add_idle_time(view, context.read_routing_ledger)),
    )


def list_topic_statuses(context: TableContext, view: LedgerView) -> list[TopicStatus]:
    """Return the status of each topic, without `earlier_gaps`."""
    retention, read_errors = context.check_retention(view.state, topics := sorted(view.state.topics))
    errors = context.find_topic_errors(view, topics, read_errors)
    return [_get_topic_status(context, view, retention, topic, Window(0, 0), errors.get(topic)) for topic in topics]


def get_slice_state(state: LedgerState, entry: SliceEntry) -> str:
    if not entry.counts:
        return "loading" if entry.may_be_running else "failed"
    if any(_is_affected_by_loss(entry, loss) for loss in state.losses):
        return "partial"
    return "loaded" if entry.counts.read or entry.counts.record_count else "empty"


def _is_affected_by_loss(entry: SliceEntry, loss: AcceptedLoss) -> bool:
    # Boundaries that are computed after a loss cannot tell which slice the lost offsets belonged to.
    is_planned_after_loss = loss.window.end_ms <= entry.window.start_ms < loss.created_ms <= entry.started_ms
    if loss.offsets.topic not in entry.topics or not (loss.window.overlaps(entry.window) or is_planned_after_loss):
        return False
    start_offsets = pad_offsets(entry.get_range(loss.offsets.topic).start, len(loss.offsets.end))
    lost_until = {partition: offsets.stop for partition, offsets in loss.offsets.ranges.items()}
    if is_planned_after_loss:
        return any(start_offsets[number] == end == loss.log_start_offsets[number] for number, end in lost_until.items())
    # The same applies to a first slice that starts at the oldest retained record.
    margin = int(entry.window.start_ms == loss.window.start_ms)
    return not lost_until or any(start_offsets[number] < end + margin for number, end in lost_until.items())


def _get_gap_status(context: TableContext, state: LedgerState, gap: Gap) -> IntervalStatus:
    if gap.is_lost:
        gap_state = "expired"
    elif gap.entry:
        gap_state = get_slice_state(state, gap.entry)
    else:
        gap_state = "waiting" if is_not_due(state, gap) else "missing"
    offset_count = gap.offset_range.offset_count
    needs_remediation = gap_state in ("expired", "failed") or (gap_state == "missing" and offset_count)
    remediation = gap.format_remediation(context, state) if needs_remediation else None
    return IntervalStatus(gap.window, gap_state, gap.topics, offset_count, gap.entry, remediation)


def _find_adopted_intervals(state: LedgerState, window: Window) -> Iterator[IntervalStatus]:
    for topic in sorted(state.topics.keys() - {stored.successor for stored in state.topics.values()}):
        if (adoption_ms := state.get_adoption_time([topic])) > window.start_ms:
            yield IntervalStatus(Window(window.start_ms, min(adoption_ms, window.end_ms)), "adopted", (topic,))


def _get_topic_status(
    context: TableContext,
    view: LedgerView,
    retention: RetentionChecker,
    topic: str,
    window: Window,
    error: LoadError | None,
) -> TopicStatus:
    state = view.state
    is_deleted = topic in retention.watermarks and retention.watermarks[topic].is_deleted
    until_ms, is_retired = get_loaded_until(state, topic), state.topics[topic].is_retired or is_deleted
    gaps_end_ms = min(window.start_ms, until_ms or 0) if is_retired else window.start_ms
    unloaded = find_unloaded_windows(state, topic)
    routed = context.list_route_counts(view, topic, enclose_windows(unloaded)) if unloaded else []
    idle_entries = [entry for entry, row_count, _ in routed if not row_count]
    idle, idle_offset_count = [entry.window for entry in idle_entries], 0
    for entry in idle_entries:  # a sync does not load a table in a window without its records
        if entry.window.start_ms == until_ms:
            until_ms, idle_offset_count = entry.window.end_ms, idle_offset_count + entry.get_range(topic).offset_count
    gaps = subtract_windows(unloaded, [*idle, Window(gaps_end_ms, get_time_ms() + DAY)])
    status = TopicStatus(topic, until_ms, gaps, is_retired, error)
    if error or is_retired:
        return status
    watermarks = retention.watermarks[topic]
    return replace(
        status,
        lag_offsets=count_lag_offsets(view, watermarks) - idle_offset_count,
        deadline=find_deadline(context.kafka, watermarks, state, idle),
    )
