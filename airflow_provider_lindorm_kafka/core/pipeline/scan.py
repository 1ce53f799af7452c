"""The read stage: the offset ranges of adjacent slices as a temporary Kafka view."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from string.templatelib import Template

from ..formats.columns import INDEX, IS_SPLIT
from ..kafka.reader import KafkaReader
from ..kafka.records import RouteSource
from ..kafka.source import KAFKA_VIEW, create_kafka_view, trim_to_last_record
from ..ledger import SliceEntry
from ..planning.slices import merge_offset_ranges
from ..sql.relation import Relation
from ..sql.session import Row, SqlSession
from ..sql.template import Identifier
from ..sql.types import RESERVED_PREFIX
from .slice_expressions import KAFKA_COORDINATES, Coordinates, build_slice_index

BYTES_PER_TASK = 64 * 2**20  # of raw records, which gives an output file of a useful size
MIN_PARALLEL_RECORDS = 10_000
# A statement's text grows with the number of boundary offsets, and a failure loses all of its work.
MAX_SLICES = 100
MAX_OFFSETS = 20_000
MAX_RECORDS = 50_000_000
# Spark keeps each reader's last poll in memory for minutes, so the polls of one scan share a limit.
_POLL_BYTES = 16 * 2**20
_RECORD_OVERHEAD_BYTES = 300  # the consumer's objects for one record
_DEFAULT_POLL_RECORDS, _MAX_POLL_RECORDS = 500, 5000


@dataclass(frozen=True)
class ScanCounts:
    """The record counts of one slice."""

    row_count: int = 0
    """The decoder's inputs: records, or their elements if they are split. It includes tombstones."""
    tombstone_count: int = 0
    record_count: int = 0


@dataclass(frozen=True)
class KafkaScan:
    """A session has one Kafka view, so only the latest scan is valid.

    :param offset_count: the offsets that the view reads
    :param hint: the query hint that limits the number of output files
    :param route: set if the view has only one route's records, which the offsets therefore do not count
    """

    session: SqlSession
    entries: Sequence[SliceEntry]
    records: Relation
    offset_count: int
    hint: Template
    route: RouteSource | None = None

    def aggregate_by_slice(
        self, aggregates: Sequence[Template], source: Template, record: Coordinates = KAFKA_COORDINATES
    ) -> dict[int, Row]:
        """Return the aggregates of each slice that has rows in `source`, by its index in `entries`."""
        if len(self.entries) == 1:
            return {0: self.session.execute(t"SELECT {aggregates} FROM {source}")[0]}
        indexed = t"(SELECT *, {build_slice_index(self.entries, record)} AS {_SLICE_INDEX} FROM {source})"
        rows = self.session.execute(t"SELECT {_SLICE_INDEX}, {aggregates} FROM {indexed} GROUP BY {_SLICE_INDEX}")
        return {row[0]: row[1:] for row in rows}

    def count_records(self, records: Relation | None = None) -> list[ScanCounts]:
        """Count each slice's records without parsing them. Control records and compaction make offsets unreliable.

        :param records: a relation that is derived from the Kafka view and has its columns
        """
        records = records or self.records
        if self.route and records is self.records:
            known = [self.route.get_counts(entry.offset_ranges) for entry in self.entries]
            if all(known):
                return [ScanCounts(*counts) for counts in known if counts]
        record_count = t"count_if({INDEX} = 0)" if IS_SPLIT in records.columns else t"count(*)"
        aggregates = [t"count(*)", t"count(*) - count(`value`)", record_count]
        counts = self.aggregate_by_slice(aggregates, records.source) if self.offset_count else {}
        return [ScanCounts(*counts.get(index, ())) for index in range(len(self.entries))]

    def find_compacted(self, count_records: Callable[[], list[ScanCounts]] | None = None) -> list[SliceEntry]:
        """Return the slices of which Kafka now has fewer records than were loaded.

        :param count_records: replaces the method of that name, for a caller that caches the counts
        """
        loaded = [entry.counts or (entry.batch.counts if entry.batch else None) for entry in self.entries]
        if not any(loaded):
            return []
        # Rows are not compared, because another mapping may split the same records differently.
        slices = zip(self.entries, loaded, (count_records or self.count_records)(), strict=True)
        return [entry for entry, counts, current in slices if counts and current.record_count < counts.record_count]


_SLICE_INDEX = Identifier(f"{RESERVED_PREFIX}slice_index")


def scan_slices(
    session: SqlSession,
    kafka: KafkaReader,
    entries: Sequence[SliceEntry],
    source_options: Mapping[str, str],
    record_bytes: int = 0,
    view: Identifier = KAFKA_VIEW,
    route: RouteSource | None = None,
) -> KafkaScan:
    """Create the Kafka view of `entries`, divided into tasks by the average record size `record_bytes`."""
    if route:
        offset_ranges = merge_offset_ranges(entries)
        offset_count = sum(offset_range.offset_count for offset_range in offset_ranges)
        row_count, *_ = route.get_counts(offset_ranges) or [offset_count]
        hint = t"/*+ COALESCE({_count_files(_count_tasks(row_count, record_bytes))}) */"
        records = route.create_view(session, view, offset_ranges if row_count else [], source_options)
        return KafkaScan(session, entries, records, offset_count if row_count else 0, hint, route)
    offset_ranges = [trim_to_last_record(kafka, offset_range) for offset_range in merge_offset_ranges(entries)]
    sizes = [len(offsets) for offset_range in offset_ranges for offsets in offset_range.ranges.values()]
    offset_count = sum(sizes)
    task_count = _count_tasks(offset_count, record_bytes)
    file_count, hint = _count_files(task_count), t""
    if offset_count > MIN_PARALLEL_RECORDS and max(sizes) > 1.5 * offset_count / task_count:  # skewed partitions
        source_options = {"minPartitions": str(task_count + len(sizes) - 1), **source_options}
    elif len(sizes) > file_count and "minPartitions" not in source_options:
        hint = t"/*+ COALESCE({file_count}) */"
    poll_records = _count_poll_records(offset_count, record_bytes, max(len(sizes), task_count))
    source_options = {"kafka.max.poll.records": str(poll_records), **source_options}
    records = create_kafka_view(session, view, offset_ranges, source_options)
    return KafkaScan(session, entries, records, offset_count, hint)


def _count_tasks(record_count: int, record_bytes: int) -> int:
    return max(ceil(record_count * record_bytes / BYTES_PER_TASK), 2 if record_count > MIN_PARALLEL_RECORDS else 1)


def _count_poll_records(record_count: int, record_bytes: int, reader_count: int) -> int:
    """Larger polls are faster. They are used only if the records' size is known."""
    if record_count <= MIN_PARALLEL_RECORDS or not record_bytes:
        return _DEFAULT_POLL_RECORDS
    affordable_count = _POLL_BYTES // (reader_count * (record_bytes + _RECORD_OVERHEAD_BYTES))
    return min(max(affordable_count, _DEFAULT_POLL_RECORDS), _MAX_POLL_RECORDS)


def _count_files(task_count: int) -> int:
    return 1 << (task_count - 1).bit_length()  # a power of two divides the usual partition and core counts


def group_adjacent_slices(entries: Iterable[SliceEntry], max_slices: int = MAX_SLICES) -> Iterator[list[SliceEntry]]:
    """Divide `entries` into groups that one statement can read."""
    group: list[SliceEntry] = []
    record_count = 0
    for entry in entries:
        boundary_count = len(group) * sum(len(offset_range.end) for offset_range in entry.offset_ranges)
        is_full = len(group) >= max_slices or boundary_count > MAX_OFFSETS
        is_full = is_full or record_count + entry.offset_count > MAX_RECORDS
        if group and (is_full or (group[-1].window.end_ms, group[-1].topics) != (entry.window.start_ms, entry.topics)):
            yield group
            group, record_count = [], 0
        group.append(entry)
        record_count += entry.offset_count
    if group:
        yield group
