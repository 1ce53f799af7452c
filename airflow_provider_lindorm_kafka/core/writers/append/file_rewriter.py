"""Regroups the rows of committed batches into other files, and records each batch's segments of those files."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from ...errors import ConcurrentModificationError, RowCountMismatchError, RowsMissingError
from ...ledger import Ledger, PartitionSwap, RecordCounts, SliceEntry, SliceKey, StagedBatch
from ...ledger.compaction_transitions import BatchUpdates
from ...ledger.state import FileSegment
from ...sql.session import SqlSession
from ...tables import PartitionManager, TableMetadata
from ...tables.files import try_drop_table
from ...tables.storage import require_table_formats
from ...write_tracker import WriteTracker
from ..orphans import generate_batch_id, list_working_tables
from ..staging import create_staging_table, get_staging_table, record_files
from ..swap import PartitionSwapper
from .committer import MAX_ATTEMPTS
from .inventory import DataFile, FileInventory, collect_partitions
from .row_ranges import RangeCopy, RowRange, copy_ranges


class FileRewriter:
    def __init__(self, table: TableMetadata, ledger: Ledger, session: SqlSession) -> None:
        self._table, self._ledger, self._session = table, ledger, session
        self.swapper = PartitionSwapper(table, ledger, session, WriteTracker())  # the rows do not change

    def isolate_batches(self, entries: Sequence[SliceEntry]) -> list[SliceEntry]:
        """Split each compacted file that `entries` share with other slices, so that their files can be deleted.

        Return the entries with their current files. The other slices' rows are copied, so they may have expired.
        """
        for _ in range(MAX_ATTEMPTS):
            self._ledger.read_state()
            self.swapper.finish_swaps(collect_partitions(entries))
            entries = self._refresh_entries(entries)
            if not (
                partitions := collect_partitions(entry for entry in entries if entry.batch and entry.batch.segments)
            ):
                return entries
            # The files of an external table's dropped partition reappear when it is added.
            PartitionManager(self._session, self._table).add_partitions(partitions)
            inventory = FileInventory(self._session, self._table, self._ledger, partitions)
            if self._refresh_entries(entries) != entries:  # the listing may lack a concurrent compaction's files
                continue
            if not (outputs := self._plan_splits(inventory, {entry.key for entry in entries})):
                return entries
            with suppress(ConcurrentModificationError):
                self.rewrite_files(inventory, outputs)
        raise self._build_conflict_error()

    def _plan_splits(self, inventory: FileInventory, keys: Container[SliceKey]) -> list[list[RowRange]]:
        """A shared file becomes two: one with the rows of the slices in `keys`, and one with the others."""
        outputs = []
        for file in inventory.files:
            segments = sorted(
                (segment.first_row, owner.key in keys, segment.size_bytes)
                for owner in inventory.get_owners(file)
                for segment in _find_segments(owner, file)
            )
            if not (bounds := [second[0] for first, second in pairwise(segments) if first[1] != second[1]]):
                continue
            if (size_bytes := segments[0][2]) != file.size:
                raise RowsMissingError(
                    f"The compacted file {file.name} of {self._table.format_partition(file.partition)} has changed "
                    f"from {size_bytes:,} to {file.size:,} bytes, so its slices' rows cannot be distinguished.",
                    "Restore it from a backup or, if Kafka has its records, delete it and run a backfill.",
                )
            ranges = [RowRange(file, *pair) for pair in pairwise([0, *bounds, RowRange(file).end_row])]
            outputs += [ranges[0::2], ranges[1::2]]
        return outputs

    def rewrite_files(self, inventory: FileInventory, outputs: Sequence[Sequence[RowRange]]) -> None:
        """Replace the files of `outputs`, which must cover all their rows, by one file for each."""
        session, ledger = self._session, self._ledger
        files = {row_range.file for output in outputs for row_range in output}
        partitions = tuple(sorted({file.partition for file in files}))
        table = self._table.refresh(session)  # after `inventory`, so that it has every column of these files
        source = PartitionManager(session, table)
        require_table_formats(source, partitions)
        tag = hashlib.sha256(repr(partitions).encode()).hexdigest()[:12]
        swap_id = tag + generate_batch_id(None)
        try:
            staging = create_staging_table(session, ledger, swap_id, table)
            copies = copy_ranges(source, PartitionManager(session, staging), outputs)
            updates = _build_updates(inventory, copies)
            counts = RecordCounts(written=sum(copy.row_count for copy in copies.values()))
            batch = record_files(session, StagedBatch(swap_id, counts, directory=staging.location))
        except BaseException:
            try_drop_table(session, get_staging_table(ledger, swap_id))
            raise
        superseded = tuple(sorted((file.partition, file.name) for file in files))
        swap = PartitionSwap(swap_id, partitions, (batch,), superseded, is_compaction=True, is_tentative=True)
        if ledger.register_swap(swap, lambda view: all(view.get_entry(old).batch == old.batch for old, _ in updates)):
            self.swapper.apply_swap(swap, updates=updates)
            ledger.remove_swap(swap_id)
        self._drop_staging_tables(tag)
        view = ledger.get_cached_state()
        if any(view.get_entry(old).batch != new for old, new in updates):
            raise self._build_conflict_error()

    def _build_conflict_error(self) -> ConcurrentModificationError:
        return ConcurrentModificationError(
            f"A concurrent run changed the files of {self._table.name} while they were being rewritten.",
            "Run this again.",
        )

    def _drop_staging_tables(self, tag: str) -> None:
        """Those of killed runs too. A concurrent rewrite of the same partitions has lost its files anyway."""
        tables = list_working_tables(self._session, self._ledger)
        registered = tuple(swap.id for swap in self._ledger.read_state().state.swaps)
        for name, batch_id in tables.items():
            if batch_id.startswith(tag) and not batch_id.startswith(registered):
                try_drop_table(self._session, name)

    def _refresh_entries(self, entries: Sequence[SliceEntry]) -> list[SliceEntry]:
        """An entry whose batch was replaced stays as it is, so that its next transition detects the conflict."""
        pairs = zip(entries, map(self._ledger.get_cached_state().get_entry, entries), strict=True)
        return [new if old.batch and new.batch and old.batch.id == new.batch.id else old for old, new in pairs]


def _find_segments(entry: SliceEntry, file: DataFile) -> list[FileSegment]:
    return [segment for segment in entry.batch.segments if segment.name == file.name] if entry.batch else []


def _build_updates(inventory: FileInventory, copies: Mapping[RowRange, RangeCopy]) -> BatchUpdates:
    """Move each batch's segments, and require that they and the ledger's counts account for every copied row."""
    by_file: dict[DataFile, dict[RowRange, RangeCopy]] = defaultdict(dict)
    for row_range, copy in copies.items():
        by_file[row_range.file][row_range] = copy
    owners = {owner.key: owner for file in by_file for owner in inventory.get_owners(file)}
    updates, row_counts = [], Counter[str]()
    for entry in owners.values():
        assert entry.batch
        batch, replaced = entry.batch, [file for file in inventory.get_batch_files(entry) if file in by_file]
        moved = [segment for file in replaced for segment in _move_segments(entry, file, by_file[file])]
        names, added = {file.name for file in replaced}, {segment.name: segment.size_bytes for segment in moved}
        for segment in moved:
            row_counts[segment.name] += segment.row_count
        row_count = sum(segment.row_count for segment in moved)
        if len(replaced) == batch.file_count and row_count != batch.counts.written:
            raise RowCountMismatchError(
                f"The files of {entry.window} have {row_count:,} rows, not {batch.counts.written:,}.",
                "Run `lindorm-kafka audit` for the table.",
            )
        batch = replace(
            batch,
            segments=(*(segment for segment in batch.segments if segment.name not in names), *moved),
            file_count=batch.file_count - len(replaced) + len(added),
            size_bytes=batch.size_bytes - sum(file.size for file in replaced) + sum(added.values()),
        )
        updates.append((entry, batch))
    for copy in copies.values():
        row_counts[copy.file.name] -= copy.row_count
    if any(row_counts.values()):
        raise RowCountMismatchError(
            "A compacted file has rows that belong to no slice.", "Run `lindorm-kafka audit` for the table."
        )
    return updates


def _move_segments(entry: SliceEntry, file: DataFile, copies: Mapping[RowRange, RangeCopy]) -> Iterator[FileSegment]:
    """A file that was never compacted is one segment."""
    segments = _find_segments(entry, file)
    for row_range, copy in copies.items():
        for first_row, row_count in [(item.first_row, item.row_count) for item in segments] or [(0, copy.row_count)]:
            if row_count and row_range.first_row <= first_row < row_range.end_row:
                position = copy.first_row + first_row - row_range.first_row
                yield FileSegment(file.partition, copy.file.name, copy.file.size, position, row_count)
