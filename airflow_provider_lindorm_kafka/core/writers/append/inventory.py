"""The slices and data files of appended partitions, and the batch to which each file belongs."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from ...errors import format_list
from ...ledger import Ledger, LedgerView, SliceEntry
from ...sql.session import SqlSession
from ...tables import PartitionValues, TableMetadata, create_partition_manager
from ...tables.files import build_glob, list_files
from ...tables.iceberg import IcebergPartitionManager
from ..staging import list_job_ids


@dataclass(frozen=True)
class DataFile:
    partition: PartitionValues
    name: str
    size: int
    """In bytes or, on Iceberg, in rows."""
    modified_ms: int
    label: str = ""
    """The id of the Spark job that wrote it or, on Iceberg, the WAP id of its snapshot."""


class FileInventory:
    """The files of `partitions`, and `view`: the ledger's state just after they were listed."""

    def __init__(
        self, session: SqlSession, table: TableMetadata, ledger: Ledger, partitions: Collection[PartitionValues]
    ) -> None:
        self._is_iceberg = table.is_iceberg
        list_data_files = _list_iceberg_files if table.is_iceberg else _list_directory_files
        self.files = list_data_files(session, table, partitions) if partitions else []
        # A concurrent run registers its batch before its files are visible, so the ledger is read second.
        self.view = ledger.read_state()
        entries = self.view.find_in_partitions(partitions)
        self._by_label: dict[str, list[SliceEntry]] = defaultdict(list)
        for entry in entries:
            for label in entry.batch.file_labels if entry.batch else ():
                self._by_label[label].append(entry)
        self._superseded = {file for entry in entries for file in entry.superseded_files}
        # A compaction's directory has the old and the new files for a while, and the slices own one of the sets.
        compactions = [swap for swap in self.view.state.swaps if swap.is_compaction]
        new_job_ids = {job_id for swap in compactions for batch in swap.batches for job_id in batch.job_ids}
        for swap in compactions:
            if not (swap.is_tentative or swap.batches[0].is_invalidated):
                self._superseded.update(swap.superseded_files or ())
        self._by_batch: dict[str | None, list[DataFile]] = defaultdict(list)
        for file in self.files:
            for batch_id in {owner.batch.id for owner in self.get_owners(file) if owner.batch} or [None]:
                if (file.partition, file.name) not in self._superseded and (batch_id or file.label not in new_job_ids):
                    self._by_batch[batch_id].append(file)

    def get_owners(self, file: DataFile) -> list[SliceEntry]:
        """Return the slices that have rows in `file`. A compacted file has several."""
        if (file.partition, file.name) in self._superseded:
            return []
        return self._by_label.get(file.name) or self._by_label.get(file.label, [])

    def get_batch_files(self, entry: SliceEntry) -> list[DataFile]:
        if not entry.batch or entry.batch.is_empty:
            return []
        files = self._by_batch[entry.batch.id]
        if entry.batch.shared_row_count is None:
            return files
        return [file for file in files if file.partition in entry.partitions]

    def is_complete(self, entry: SliceEntry) -> bool:
        assert entry.batch
        files, batch = self.get_batch_files(entry), entry.batch
        size = sum(file.size for file in files)
        return (
            size == (batch.shared_row_count or batch.counts.written)
            if self._is_iceberg
            else (len(files), size) == (batch.file_count, batch.size_bytes)
        )

    def find_untracked(self, partitions: Collection[PartitionValues], since_ms: int = 0) -> list[DataFile]:
        """Return the files that belong to no batch, which a compaction or any other external writer produces."""
        selected = set(partitions)
        return [file for file in self._by_batch[None] if file.partition in selected and file.modified_ms >= since_ms]

    def may_be_rewritten(self, entry: SliceEntry) -> bool:
        """Tell whether some of the slice's rows may now be in untracked files."""
        assert entry.batch
        since_ms = 0 if self._is_iceberg else entry.batch.modified_ms  # a file whose snapshot has expired has no time
        return not self.is_complete(entry) and bool(self.find_untracked(entry.partitions, since_ms))


def _list_directory_files(
    session: SqlSession, table: TableMetadata, partitions: Collection[PartitionValues]
) -> list[DataFile]:
    manager = create_partition_manager(session, table)
    return [
        DataFile(partition, file.name, file.size_bytes, file.modified_ms, "".join(list_job_ids([file])))
        for partition in (manager.find_registered(partitions) if table.partition_columns else partitions)
        for file in list_files(session, build_glob(manager.get_location(partition)))
    ]


def _list_iceberg_files(
    session: SqlSession, table: TableMetadata, partitions: Collection[PartitionValues]
) -> list[DataFile]:
    row_counts = IcebergPartitionManager(session, table).count_rows_by_file(partitions)
    snapshots = session.execute(
        t"SELECT data_file.file_path, unix_millis(committed_at), "
        t"coalesce(summary['published-wap-id'], summary['wap.id'], '') "
        t"FROM {table.name}.entries JOIN {table.name}.snapshots USING (snapshot_id) WHERE status < 2"
    )
    by_path = {path: rest for path, *rest in snapshots}
    return [
        DataFile(partition, path, count, *by_path.get(path, (0, ""))) for (partition, path), count in row_counts.items()
    ]


def group_by_shared_partitions(view: LedgerView, entries: Sequence[SliceEntry]) -> list[list[SliceEntry]]:
    """Return the connected components that contain `entries`, where slices that share a partition are connected."""
    neighbors = view.find_in_partitions(collect_partitions(entry for entry in entries if not entry.is_overwrite))
    by_partition: dict[PartitionValues, list[SliceEntry]] = defaultdict(list)
    for entry in view.list_entries() if any(neighbor.is_dynamic for neighbor in neighbors) else neighbors:
        for partition in entry.partitions:
            by_partition[partition].append(entry)
    groups, visited = [], set()
    for first in (entry for entry in entries if entry.key not in visited):
        visited.add(first.key)
        group = [first]
        for entry in group:  # a breadth-first search: the list grows during the loop
            for other in (other for partition in entry.partitions for other in by_partition.pop(partition, ())):
                if other.key not in visited:
                    visited.add(other.key)
                    group.append(other)
        groups.append(sorted(group, key=lambda entry: entry.window))
    return groups


def collect_partitions(entries: Iterable[SliceEntry]) -> set[PartitionValues]:
    return {partition for entry in entries for partition in entry.partitions}


def format_partitions(table: TableMetadata, entries: Iterable[SliceEntry]) -> str:
    return format_list(map(table.format_partition, sorted(collect_partitions(entries)) or [()]))


def sum_written_rows(entries: Iterable[SliceEntry]) -> int:
    return sum(entry.counts.written for entry in entries if entry.counts)
