"""Moves older entries into immutable pages, so that the cost of an update does not grow with the ledger."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import batched

from ..window import Window, subtract_windows
from .state import LedgerState, PageIndex, SliceEntry

# Sizes are measured in stored offsets.
PAGE_SIZE_OFFSETS = 6_000  # about 50 kB
ENTRY_OVERHEAD_OFFSETS = 30  # an entry's other fields


def page_out_entries(state: LedgerState, write_page: Callable[[tuple[SliceEntry, ...]], str]) -> LedgerState:
    """Return `state` with its older entries in pages, if they exceed the size of one. `write_page` returns an id."""
    if (size := sum(map(_estimate_size, state.entries))) <= PAGE_SIZE_OFFSETS:
        return state
    entries_per_page = max(len(state.entries) * PAGE_SIZE_OFFSETS // size, 8)
    recent_count = entries_per_page // 4
    older, recent = state.entries[:-recent_count], state.entries[-recent_count:]
    # A concurrent run must find an unfinished reload without reading pages.
    reloading = tuple(entry for entry in older if entry.superseded_files)
    pageable = sorted((entry for entry in older if not entry.superseded_files), key=lambda entry: entry.window)
    if len(pageable) < entries_per_page // 2:
        return state
    pages = tuple(_build_index(write_page(page), page) for page in batched(pageable, entries_per_page, strict=False))
    return replace(state, pages=state.pages + pages, entries=reloading + recent)


def _estimate_size(entry: SliceEntry) -> int:
    offset_count = sum(len(offset_range.end) for offset_range in entry.offset_ranges)
    item_count = len(entry.routes) + (len(entry.batch.segments) if entry.batch else 0)
    return ENTRY_OVERHEAD_OFFSETS + offset_count + len(entry.partitions[1:]) + 4 * item_count


def _build_index(page_id: str, entries: Sequence[SliceEntry]) -> PageIndex:
    """Index `entries`, which are sorted by window. Those of one topic do not overlap."""
    extents: dict[str, Window] = {}
    for entry in entries:
        for topic in entry.topics:
            extents[topic] = Window(extents.get(topic, entry.window).start_ms, entry.window.end_ms)
    gaps = {}
    for topic, extent in extents.items():
        committed = (entry.window for entry in entries if entry.is_committed and topic in entry.topics)
        if windows := subtract_windows([extent], committed):
            gaps[topic] = tuple(windows)
    columns = list(zip(*(partition for entry in entries for partition in entry.partitions), strict=False))
    return PageIndex(page_id, extents, tuple(map(min, columns)), tuple(map(max, columns)), gaps)
