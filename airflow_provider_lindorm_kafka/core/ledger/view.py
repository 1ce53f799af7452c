"""Queries on one state of the ledger, and the transitions that need its pages."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from ..errors import LedgerResetError
from ..kafka.reader import PartitionOffsets
from ..tables import PartitionValues
from ..window import Window, merge_windows
from .state import LedgerState, PageIndex, SliceEntry, TopicState


@dataclass(frozen=True)
class LedgerView:
    """A ledger state with access to its pages. A query reads only the pages whose index can match."""

    state: LedgerState
    read_page: Callable[[str], Sequence[SliceEntry]]

    def list_entries(self) -> list[SliceEntry]:
        return _sort_by_window(self._iterate_entries(lambda _: True))

    def find_overlapping(self, topics: Iterable[str], window: Window) -> list[SliceEntry]:
        """Return the entries of any of `topics` that overlap `window`, oldest first."""
        names = set(topics)
        entries = self._iterate_entries(
            lambda page: any(page.extents[topic].overlaps(window) for topic in names & page.extents.keys())
        )
        return _sort_by_window(
            entry for entry in entries if entry.window.overlaps(window) and names.intersection(entry.topics)
        )

    def get_entry(self, entry: SliceEntry) -> SliceEntry:
        """Return the stored version of `entry`."""
        recent = (stored for stored in self.state.entries if stored.key == entry.key)
        stored = next(recent, None) or next(iter(self.find_overlapping(entry.topics, entry.window)), None)
        if stored is None or stored.immutable_fields != entry.immutable_fields:
            raise LedgerResetError(f"The ledger was reset during the load of {entry.window}.", "Run the task again.")
        return stored

    def find_newest_slice(self, topic: str) -> SliceEntry | None:
        if not (extent := self.state.get_extent(topic)):
            return None
        return next(iter(self.find_overlapping([topic], Window(extent.end_ms - 1, extent.end_ms))), None)

    def get_boundaries(self, topic: str, window: Window, pattern: str | None = None) -> dict[int, PartitionOffsets]:
        """Return stored boundary offsets by time: at least those in `window`, and the nearest on each side of it.

        A slice that lacks `topic` but has others of its pattern has read none of it. So its boundaries are the topic's
        previous ones or, like those of a Kafka partition that did not exist yet, 0.

        :param pattern: the load's `topic_pattern`; by default the stored one
        """
        peers = self.state.list_matching_topics(pattern or self.state.find_pattern(topic))
        lacking = [entry.window for entry in self._find_surrounding(peers, window) if topic not in entry.topics]
        idle_times = _list_bounds(lacking)
        times = [window.start_ms, window.end_ms, *idle_times]
        boundaries: dict[int, PartitionOffsets] = {}
        for entry in self._find_surrounding([topic], Window(min(times), max(times))):
            offset_range = entry.get_range(topic)
            boundaries |= {entry.window.start_ms: offset_range.start, entry.window.end_ms: offset_range.end}
        if first_load := self.state.find_first_load([topic]):
            boundaries |= dict.fromkeys((0, first_load.start_ms), first_load.offsets[topic])
        if (stored := self.state.topics.get(topic)) and (cutover := stored.cutover_point):
            earlier_times = [time_ms for time_ms in (0, cutover.time_ms, *boundaries) if time_ms <= cutover.time_ms]
            boundaries |= dict.fromkeys(earlier_times, cutover.boundary_offsets)
        previous: PartitionOffsets = ()
        for time_ms in sorted({*boundaries, *idle_times}):
            previous = boundaries.setdefault(time_ms, previous)
        return boundaries

    def find_in_partition(self, partition: PartitionValues) -> Iterator[SliceEntry]:
        """Yield the one entry that overwrites `partition`, or those that append to it."""
        entries = self._iterate_entries(lambda page: _may_contain(page, partition))
        return (entry for entry in entries if partition in entry.partitions)

    def find_in_partitions(self, partitions: Collection[PartitionValues]) -> list[SliceEntry]:
        """Return the entries that write to any of `partitions`, oldest first."""
        values = set(partitions)
        entries = self._iterate_entries(lambda page: any(_may_contain(page, partition) for partition in values))
        return _sort_by_window(entry for entry in entries if values.intersection(entry.partitions))

    def find_by_batch(self, batch_id: str) -> list[SliceEntry]:
        """Return the entries that share the snapshot of an Iceberg reload."""
        return [entry for entry in self.list_entries() if entry.batch and entry.batch.id == batch_id]

    def with_new_entries(self, entries: Sequence[SliceEntry], identities: Mapping[str, dict[str, Any]]) -> LedgerState:
        """Return the state in which `entries` are registered, with each topic's current identity."""
        state = self.state
        topics = dict(state.topics)
        for offset_range in (offset_range for entry in entries for offset_range in entry.offset_ranges):
            stored = topics.get(offset_range.topic, TopicState({}, ()))
            max_offsets = tuple(map(max, zip_longest(stored.max_offsets, offset_range.end, fillvalue=0)))
            identity = identities[offset_range.topic]
            # SparkKafkaReader gets no topic id, but a later run that connects to the brokers can compare it.
            if stored.identity.get("id") and not identity.get("id"):
                identity = identity | {"id": stored.identity["id"]}
            topics[offset_range.topic] = replace(stored, identity=identity, max_offsets=max_offsets)
        count = next((len(entry.partition) for entry in entries if entry.is_overwrite), state.overwrite_column_count)
        return replace(state, topics=topics, entries=(*state.entries, *entries), overwrite_column_count=count)

    def with_updated_entries(self, entries: Iterable[SliceEntry]) -> LedgerState:
        """Return the state in which `entries` replace their stored versions."""
        changed = {entry.key: entry for entry in entries if entry != self.get_entry(entry)}
        unchanged = (entry for entry in self.state.entries if entry.key not in changed)
        stored = self.state.completeness
        rewritten = [entry for entry in changed.values() if _has_new_rows(self.get_entry(entry), entry)]
        dynamic = [entry for entry in changed.values() if entry.is_dynamic]
        partitions = {partition for entry in rewritten if entry.is_dynamic for partition in entry.partitions}
        partitions.update(partition for entry in dynamic for partition, _ in entry.superseded_files)
        completeness = replace(
            stored,
            changed=tuple(merge_windows([*stored.changed, *(entry.window for entry in rewritten)])),
            changed_partitions=tuple(sorted(partitions.union(stored.changed_partitions))),
        )
        return replace(self.state, entries=(*unchanged, *changed.values()), completeness=completeness)

    def _find_surrounding(self, topics: Sequence[str], window: Window) -> list[SliceEntry]:
        """Return the entries that overlap `window`, and at least the nearest on each side of it."""
        times = _list_bounds(self.state.list_extents(*topics))
        before_ms = max((time_ms for time_ms in times if time_ms <= window.start_ms), default=window.start_ms)
        after_ms = min((time_ms for time_ms in times if time_ms >= window.end_ms), default=window.end_ms)
        return self.find_overlapping(topics, Window(before_ms - 1, after_ms + 1)) if times else []

    def _iterate_entries(self, may_match: Callable[[PageIndex], bool]) -> Iterator[SliceEntry]:
        """Yield the latest version of each entry in the state and in the pages that `may_match`."""
        yield from self.state.entries
        keys = {entry.key for entry in self.state.entries}
        for page in filter(may_match, reversed(self.state.pages)):
            entries = [entry for entry in self.read_page(page.id) if entry.key not in keys]
            keys.update(entry.key for entry in entries)
            yield from entries


def _has_new_rows(old: SliceEntry, new: SliceEntry) -> bool:
    previous = old.batch.previous if old.batch else None
    if not new.counts or (previous and new.batch and new.batch.id == previous.batch.id):
        return False  # it is not committed, or a reload was rolled back
    # Every re-run writes an overwritten slice again if it has bad records.
    has_new_files = new.content_hash != old.content_hash and not new.counts.rejected
    return has_new_files or any(
        getattr(old, name) != getattr(new, name) for name in ("counts", "mapping_hash", "columns_hash")
    )


def _list_bounds(windows: Iterable[Window]) -> list[int]:
    return [time_ms for window in windows for time_ms in (window.start_ms, window.end_ms)]


def _sort_by_window(entries: Iterable[SliceEntry]) -> list[SliceEntry]:
    return sorted(entries, key=lambda entry: entry.window)


def _may_contain(page: PageIndex, partition: PartitionValues) -> bool:
    bounds = zip(page.min_partition, partition, page.max_partition, strict=False)
    return all(lower <= value <= upper for lower, value, upper in bounds)
