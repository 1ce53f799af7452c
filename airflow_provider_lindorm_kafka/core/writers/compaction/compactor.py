"""Finds the partitions that are due for compaction, and compacts them."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, batched, chain
from math import ceil

from ...errors import LoadError, format_count, format_list
from ...ledger import Ledger, PartitionSwap, SliceEntry
from ...ledger.compaction_transitions import reset_growth
from ...planning.completeness import find_completed_partitions, get_max_lateness_ms
from ...planning.layout import PartitionLayout
from ...sql.session import SqlSession
from ...tables import PartitionValues, TableMetadata
from ...window import DAY, HOUR, Window, enclose_windows, get_time_ms
from ..append.file_rewriter import FileRewriter
from ..append.inventory import DataFile, FileInventory, collect_partitions
from ..append.row_ranges import RowRange
from .iceberg import expire_own_snapshots, rewrite_data_files
from .selection import MAX_FILES, FileSize, group_small_files

logger = logging.getLogger(__name__)

BATCHES_PER_CHECK = 16  # of a table or partition that keeps growing
MAX_COPY_RATIO = 8  # a swap copies the whole partition, so new files must be at least this fraction of it
PARTITIONS_PER_SWAP = 100
MAX_COPY_MS = HOUR  # a run cannot renew its lease while Spark copies a partition

_BUCKET_ID = re.compile(r"(?<=_)\d+(?=\.c\d+)")


@dataclass
class CompactionResult:
    partitions: set[PartitionValues] = field(default_factory=set)
    replaced_file_count: int = 0
    new_file_count: int = 0


class Compactor:
    """`result` sums up the work so far.

    :param skips_shared: leave the partitions to which an external writer adds files. A swap can lose its next INSERT
    """

    def __init__(
        self, table: TableMetadata, ledger: Ledger, session: SqlSession, *, skips_shared: bool = False
    ) -> None:
        self._skips_shared = skips_shared
        self._table, self._ledger, self._session = table, ledger, session
        self._rewriter = FileRewriter(table, ledger, session)
        self.result = CompactionResult()

    @property
    def keeps_row_order(self) -> bool:
        """Spark sorts the files of a table with SORTED BY, so a position there cannot identify a slice's rows."""
        return self._table.description.details.get("Sort Columns", "[]") == "[]"

    def compact_partitions(self, partitions: Iterable[PartitionValues], *, is_growing: bool = False) -> None:
        """Compact those in which that at least halves the number of files."""
        for group in batched(sorted(partitions), PARTITIONS_PER_SWAP, strict=False):
            if self._table.is_iceberg:
                # A rewrite would make the staged snapshot of a reload unpublishable.
                if not any(entry.superseded_files for entry in self._ledger.read_state().state.entries):
                    self._record_rewrite(*rewrite_data_files(self._session, self._table, group, is_growing=is_growing))
                continue
            try:
                while self._merge_files(group, is_growing):
                    pass
            except LoadError:
                with suppress(LoadError):  # otherwise the next run finishes it
                    self.finish_compactions()
                raise

    def finish_compactions(self) -> None:
        """Finish or abort the compactions of this run, and those whose run has died."""
        for swap in self._ledger.cached_state.swaps:
            if swap.is_compaction and not is_running_elsewhere(self._ledger, swap):
                self._rewriter.swapper.finish_swaps(swap.partitions)

    def _merge_files(self, partitions: Collection[PartitionValues], is_growing: bool) -> bool:
        """Return whether more files remain than one swap can replace."""
        self._rewriter.swapper.finish_swaps(partitions)
        inventory = FileInventory(self._session, self._table, self._ledger, partitions)
        by_partition: dict[PartitionValues, list[DataFile]] = defaultdict(list)
        for file in inventory.files:
            by_partition[file.partition].append(file)
        if self._skips_shared and (shared := [key for key in by_partition if _is_shared(inventory, by_partition[key])]):
            logger.warning(
                "Another job has added files to %s, so this load does not compact them. "
                "Run `lindorm-kafka compact` while that job is not running.",
                format_list(map(self._table.format_partition, shared)),
            )
            by_partition = {key: files for key, files in by_partition.items() if key not in shared}
        groups = [group for files in by_partition.values() for group in _group_files(inventory, files, is_growing)]
        preceding_counts = accumulate(map(len, groups), initial=0)
        selected = [
            group[:MAX_FILES] for group, count in zip(groups, preceding_counts, strict=False) if count < MAX_FILES
        ]
        if selected:
            self._rewriter.rewrite_files(inventory, [list(map(RowRange, group)) for group in selected])
            self._record_rewrite({group[0].partition for group in selected}, sum(map(len, selected)), len(selected))
        return selected != groups

    def _record_rewrite(self, partitions: Collection[PartitionValues], replaced_count: int, new_count: int) -> None:
        if partitions:
            names = format_list(map(self._table.format_partition, sorted(partitions)))
            logger.info("Compacted %s of %s into %s.", format_count(replaced_count, "file"), names, f"{new_count:,}")
        self.result.partitions.update(partitions)
        self.result.replaced_file_count += replaced_count
        self.result.new_file_count += new_count


def compact_after_load(
    table: TableMetadata, layout: PartitionLayout, entries: Sequence[SliceEntry], ledger: Ledger, session: SqlSession
) -> None:
    """Do what the commit of `entries` has made due. That is decided from the ledger, and no failure is raised."""
    compactor = Compactor(table, ledger, session, skips_shared=True)
    with _log_failure(f"The small files of {table.name} were not compacted"):
        compactor.finish_compactions()
        if (appended := [entry for entry in entries if entry.batch]) and compactor.keeps_row_order:
            if layout.granularity_ms < DAY:
                completed = _find_completed(layout, appended, ledger)
                compactor.compact_partitions(completed)
                compactor.compact_partitions(_find_late(layout, appended, ledger) - completed, is_growing=True)
            elif _has_grown(ledger) and reset_growth(ledger):
                compactor.compact_partitions(collect_partitions(appended), is_growing=True)
    if table.is_iceberg and any(entry.window.start_ms // DAY < entry.window.end_ms // DAY for entry in entries):
        with _log_failure(f"The snapshots of the working tables of {table.name} were not expired"):
            expire_own_snapshots(session, table, ledger)


def is_running_elsewhere(ledger: Ledger, swap: PartitionSwap) -> bool:
    lease = ledger.cached_state.leases.get(swap.id)
    return bool(lease and lease.run_id != ledger.run_id and get_time_ms() - lease.acquired_ms < MAX_COPY_MS)


@contextmanager
def _log_failure(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the rows are committed
        logger.warning("%s. To retry, run `lindorm-kafka compact`. %s", message, error)


def _has_grown(ledger: Ledger) -> bool:
    growth = ledger.cached_state.growth
    return growth.batch_count >= BATCHES_PER_CHECK and growth.size_bytes * MAX_COPY_RATIO >= growth.total_bytes


def _find_completed(layout: PartitionLayout, entries: Sequence[SliceEntry], ledger: Ledger) -> set[PartitionValues]:
    """Return the partitions that `entries` complete, if the ledger's file counts and sizes promise a gain."""
    view, completed = ledger.get_cached_state(), set()
    topics, starts_ms = view.state.topics, {entry.window.start_ms for entry in entries}
    # A sync does not load a table while it has no records, so the next load makes up for the start of that time.
    idle = [
        replace(entries[0], window=Window(window.start_ms - 1, window.start_ms))
        for window in set(chain(*view.state.completeness.exempt.values()))
        if window.start_ms and window.end_ms in starts_ms
    ]
    for window in find_completed_partitions(view.state, layout, [*idle, *entries]):
        arrival = Window(window.start_ms, window.end_ms + get_max_lateness_ms(view.state, *topics))
        # Other tasks can load the same time with other constants.
        completed |= {
            partition
            for partition in collect_partitions(view.find_overlapping(topics, arrival))
            if len(partition) == len(layout.columns)
            if layout.matches_time_values(window.start_ms, _get_time_values(layout, partition))
        }
    return {
        partition
        for partition in completed
        # Like an overwrite, one slice writes a file for each task. Merging only those would triple its cost.
        if len(list(view.find_in_partition(partition))) > 1
        if group_small_files(_estimate_files(view.find_in_partition(partition), partition), is_growing=False)
    }


def _find_late(layout: PartitionLayout, entries: Sequence[SliceEntry], ledger: Ledger) -> set[PartitionValues]:
    """Return the earlier partitions to which `entries` add late records, after every BATCHES_PER_CHECK batches."""
    state, window = ledger.cached_state, enclose_windows(entry.window for entry in entries)
    batch_counts = Counter(partition for entry in state.entries for partition in entry.partitions)
    due = {partition for partition in collect_partitions(entries) if batch_counts[partition] % BATCHES_PER_CHECK == 0}
    recent = Window(max(window.start_ms - get_max_lateness_ms(state, *state.topics), 0), window.end_ms)
    on_time = {layout.get_partition(part.start_ms) for part in layout.split_window(recent)} if due else ()
    return {partition for partition in due if _get_time_values(layout, partition) not in on_time}


def _get_time_values(layout: PartitionLayout, partition: PartitionValues) -> PartitionValues:
    return tuple(value for column, value in zip(layout.columns, partition, strict=False) if column not in layout.fields)


def _estimate_files(entries: Iterable[SliceEntry], partition: PartitionValues) -> list[FileSize]:
    """The ledger has only a batch's totals over its partitions and, on Iceberg, not even those."""
    compacted: dict[str, FileSize] = {}
    files = []
    for entry in entries:
        if (batch := entry.batch) and not batch.is_empty:
            segments = {item.name: FileSize(item.size_bytes) for item in batch.segments if item.partition == partition}
            compacted |= segments
            sizes = {item.name: item.size_bytes for item in batch.segments}
            file_count = batch.file_count - len(sizes) if batch.file_count else 1
            partition_count = len(set(entry.partitions) - {item.partition for item in batch.segments})
            if file_count > 0 and not segments:
                size = FileSize((batch.size_bytes - sum(sizes.values())) // file_count)
                files += [size] * ceil(file_count / partition_count)
    return [*compacted.values(), *files]


def _is_shared(inventory: FileInventory, files: Sequence[DataFile]) -> bool:
    """Whether an untracked file is newer than a slice's. Older ones are a previous writer's."""
    tracked_ms = [file.modified_ms for file in files if inventory.get_owners(file)]
    return bool(tracked_ms) and any(
        file.modified_ms > min(tracked_ms) for file in files if not inventory.get_owners(file)
    )


def _group_files(inventory: FileInventory, files: Sequence[DataFile], is_growing: bool) -> list[list[DataFile]]:
    """Group the `files` of one partition. Those of external writers and of unfinished slices stay as they are."""

    def is_intact(file: DataFile) -> bool:
        owners = inventory.get_owners(file)
        return bool(owners) and all(
            owner.is_committed and not owner.replay and (owner.partitions[1:] or inventory.is_complete(owner))
            for owner in owners
        )

    candidates = sorted(filter(is_intact, files), key=lambda file: (inventory.get_owners(file)[0].window, file.name))
    sizes = [FileSize(file.size, tuple(_BUCKET_ID.findall(file.name))) for file in candidates]
    groups = [[candidates[index] for index in group] for group in group_small_files(sizes, is_growing=is_growing)]
    merged_bytes = sum(file.size for group in groups for file in group)
    return groups if not is_growing or merged_bytes * MAX_COPY_RATIO >= sum(file.size for file in files) else []
