"""A table's watermark and its complete partitions. These functions of the ledger's state execute no statement.

A watermark of a table is a time. `TopicWatermarks` are Kafka's offsets.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from ..ledger import LedgerState, SliceEntry
from ..window import DAY, Window, format_duration, merge_windows, parse_duration, subtract_windows, to_datetime
from .backlog import find_loaded_windows
from .earliest import find_partition_start
from .layout import PartitionLayout

ALL_TIME = Window(0, 2**62)

_MAX_PARTITION_MS = 372 * DAY  # an ISO year of 53 weeks


def find_covered_windows(state: LedgerState, *topics: str) -> list[Window]:
    """Return the Kafka time that is committed or needs no slice, for `topics` that one task loads together.

    The time before the first slice is not covered, because a backfill may still load it.
    """
    first_load, extent = state.find_first_load(topics), state.get_extent(*topics)
    exempt = [Window(0, max(state.get_adoption_time(topics), first_load.start_ms if first_load else 0))]
    # A topic that was added to a task is exempt before its first slice, but the other topics are not.
    stored, groups = state.completeness.exempt, {tuple(state.list_peers(topic)) for topic in topics}
    required = (subtract_windows([ALL_TIME], chain(*(stored.get(topic, ()) for topic in group))) for group in groups)
    exempt += subtract_windows([ALL_TIME], chain(*required)) if topics else ()
    if extent and all(state.topics[topic].is_retired for topic in state.topics.keys() & topics):
        exempt.append(Window(extent.end_ms, ALL_TIME.end_ms))
    pending = (
        entry.window for entry in state.entries if not (entry.is_committed or set(topics).isdisjoint(entry.topics))
    )
    return merge_windows([*find_loaded_windows(state, *topics), *subtract_windows(exempt, pending)])


def find_first_gap_ms(state: LedgerState, *topics: str) -> int | None:
    """Return the first Kafka time since the first slice of `topics` that is not covered, or None if they have none."""
    if not (extent := state.get_extent(*topics)):
        return None
    gaps = subtract_windows([Window(extent.start_ms, ALL_TIME.end_ms)], find_covered_windows(state, *topics))
    return gaps[0].start_ms if gaps else ALL_TIME.end_ms


def get_table_watermark(state: LedgerState) -> int | None:
    """Return the time up to which all topics are covered with no gap, minus `max_lateness`. None if nothing is."""
    gaps_ms = {topics: find_first_gap_ms(state, *topics) or 0 for topics in _list_topic_groups(state)}
    if not (extent := state.get_extent(*state.topics)):
        return None
    if (first_ms := min(gaps_ms.values())) == ALL_TIME.end_ms:  # all topics are retired
        return extent.end_ms
    if first_ms <= extent.start_ms and not state.list_adoptions(state.topics):
        return None
    return max(min(gap_ms - get_max_lateness_ms(state, *topics) for topics, gap_ms in gaps_ms.items()), 0)


def get_max_lateness_ms(state: LedgerState, *topics: str) -> int:
    """For a routing table, return the longest of its task's tables."""
    stored = [settings.arguments for topic in topics if (settings := state.topics[topic].settings)]
    tables = (arguments.get(name) for arguments in stored for name in ("table", "tables"))
    overrides = [entry for value in tables if isinstance(value, dict) for entry in value.values()]
    values = (item.get("max_lateness") for item in (*stored, *overrides) if isinstance(item, dict))
    return max((parse_duration("max_lateness", value) for value in values if value), default=0)


def find_incomplete_windows(state: LedgerState) -> list[Window]:
    """Return the time for which a slice that is not committed can have rows. With `event_time`, it is event time."""
    incomplete = [
        Window(max(gap.start_ms - lateness_ms, 0), gap.end_ms)
        for topics in _list_topic_groups(state)
        for lateness_ms in [get_max_lateness_ms(state, *topics)]
        for gap in subtract_windows([ALL_TIME], find_covered_windows(state, *topics))
    ]
    return merge_windows(incomplete) if state.topics else [ALL_TIME]


def find_complete_partitions(
    state: LedgerState, layout: PartitionLayout, windows: Iterable[Window]
) -> Iterator[Window]:
    """Yield the time of each complete partition that `windows` overlap, oldest first.

    An earlier gap does not make a partition incomplete. There are none unless `layout` has a time pattern.
    """
    if not layout.has_time_pattern:
        return
    incomplete, end_ms = find_incomplete_windows(state), 0
    for window in subtract_windows(windows, incomplete):
        while (time_ms := max(end_ms, window.start_ms)) < window.end_ms:
            end_ms = (partition := get_partition_window(layout, time_ms)).end_ms
            if not any(map(partition.overlaps, incomplete)):
                yield partition


def find_completed_partitions(
    state: LedgerState, layout: PartitionLayout, entries: Sequence[SliceEntry]
) -> list[Window]:
    """Return the time of each partition that is complete in `state`, and would not be without `entries`."""
    lateness_ms = get_max_lateness_ms(state, *{topic for entry in entries for topic in entry.topics})
    windows = (Window(entry.window.start_ms - lateness_ms, entry.window.end_ms) for entry in entries)
    return list(find_complete_partitions(state, layout, windows))


def get_partition_window(layout: PartitionLayout, time_ms: int) -> Window:
    """Return the time of the partition that contains `time_ms`. `layout` must have a time pattern."""
    return next(layout.split_window(Window(find_partition_start(layout, time_ms), time_ms + _MAX_PARTITION_MS)))


def describe_incompleteness(state: LedgerState, window: Window) -> str | None:
    """Return why `window` is incomplete or the watermark has not passed it, or None if neither is the case."""
    if (watermark_ms := get_table_watermark(state)) is None:
        return "its first slice is not committed."
    if watermark_ms < window.end_ms:
        distance = format_duration(window.end_ms - watermark_ms)
        return f"its watermark is {to_datetime(watermark_ms).isoformat()}, {distance} before the end of {window}."
    if any(map(window.overlaps, find_incomplete_windows(state))):
        return f"{window} starts before the first slice of a topic, so it needs a backfill."
    return None


def add_exempt_windows(state: LedgerState, windows: Mapping[str, Sequence[Window]]) -> LedgerState:
    """Record, by topic, time that needs no slice."""
    exempt = dict(state.completeness.exempt)
    for topic in filter(windows.get, windows):
        exempt[topic] = tuple(merge_windows([*exempt.get(topic, ()), *windows[topic]]))
    return replace(state, completeness=replace(state.completeness, exempt=exempt))


def _list_topic_groups(state: LedgerState) -> set[tuple[str, ...]]:
    """The topics of a pattern are one group, because a slice that lacks one of them has covered it too."""
    return {tuple(state.list_peers(topic)) for topic in state.topics}
