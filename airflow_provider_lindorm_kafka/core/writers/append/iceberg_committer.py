"""Appends to an Iceberg table by write-audit-publish (WAP). Iceberg cherry-picks a staged snapshot only once."""

import uuid
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import takewhile
from string.templatelib import Template

from ...errors import StatementError
from ...ledger import Ledger, SliceEntry, StagedBatch
from ...planning.slices import MAX_DYNAMIC_PARTITIONS
from ...retry import retry_call
from ...sql.session import SqlSession
from ...tables import PartitionValues, TableMetadata, create_partition_manager
from ...tables.iceberg import MAX_ATTEMPTS, retry_on_conflict
from ...tables.iceberg_capabilities import require_wap_support
from ...tables.iceberg_snapshots import (
    Snapshot,
    build_cherry_pick,
    build_wap_statements,
    list_ancestors,
    list_snapshots,
    list_staged_snapshots,
    use_wap_id,
)
from ...write_tracker import WriteTracker
from .committer import BatchState, StagingArea, WriteRows
from .dynamic_partitions import build_partition_limit_error
from .inventory import FileInventory

_ROW_PRESERVING_OPERATIONS = ("append", "replace")  # the latter is a compaction


class IcebergCommitter:
    def __init__(self, table: TableMetadata, ledger: Ledger, session: SqlSession, writes: WriteTracker) -> None:
        self._table, self._ledger, self._session, self._writes = table, ledger, session, writes
        self._partitions = create_partition_manager(session, table)

    def stage_batch(self, entry: SliceEntry, write_rows: WriteRows) -> StagedBatch:
        require_wap_support(self._session, self._table)
        return retry_on_conflict(lambda: self._stage_snapshot(entry, write_rows))

    def explain_staging(self, entry: SliceEntry) -> tuple[list[Template], StagingArea]:
        return build_wap_statements(self._table.refresh(self._session)), StagingArea(self._partitions, t"INTO", int)

    def discard_batch(self, batch: StagedBatch) -> None:
        """SQL cannot drop one snapshot cheaply. It is removed when the table's snapshots next expire."""

    def finish_swaps(self, entry: SliceEntry) -> None:
        """Only the files of a file-based table are swapped."""

    def isolate_batches(self, entries: Sequence[SliceEntry]) -> list[SliceEntry]:
        """No file is deleted by its name."""
        return list(entries)

    def publish_batch(self, entry: SliceEntry, batch: StagedBatch) -> BatchState:
        return BatchState.COMPLETE if batch.is_empty else self.publish_snapshot(batch)

    def publish_snapshot(self, batch: StagedBatch) -> BatchState:
        session, name = self._session, self._table.name
        if batch.snapshot_id is None or batch.is_published:
            return BatchState.COMPLETE
        cherry_pick = build_cherry_pick(session, name, batch.snapshot_id)
        self._writes.record_write()
        try:
            retry_call(lambda: session.execute(cherry_pick), MAX_ATTEMPTS, StatementError, _is_commit_failure)
        except StatementError:
            # A concurrent run can publish the snapshot for as long as it exists, so that is checked first.
            is_staged = list_snapshots(session, name, t"snapshot_id = {batch.snapshot_id}")
            ancestors = list_ancestors(session, name)
            if not any(snapshot.has_wap_id(batch.id) for snapshot in ancestors):
                if is_staged:
                    raise
                return BatchState.MISSING if _proves_absence(ancestors, batch) else BatchState.UNKNOWN
        return BatchState.COMPLETE

    def inspect_batch(self, entry: SliceEntry, batch: StagedBatch) -> BatchState:
        if batch.is_empty:
            return BatchState.COMPLETE
        ancestors = list_ancestors(self._session, self._table.name)
        later = list(takewhile(lambda snapshot: not snapshot.has_wap_id(batch.id), ancestors))
        if later != ancestors and all(snapshot.operation in _ROW_PRESERVING_OPERATIONS for snapshot in later):
            return BatchState.COMPLETE
        inventory = FileInventory(self._session, self._table, self._ledger, entry.partitions)
        if inventory.is_complete(entry):
            return BatchState.COMPLETE
        # A file whose snapshot has expired has no time.
        untracked = [
            file for file in inventory.find_untracked(entry.partitions) if not 0 < file.modified_ms < batch.modified_ms
        ]
        return BatchState.REWRITTEN if untracked or inventory.get_batch_files(entry) else BatchState.MISSING

    def delete_published_files(self, entry: SliceEntry, batch: StagedBatch) -> bool:
        """A snapshot is published atomically, so it never leaves files to delete."""
        return True

    def update_statistics(self, batch: StagedBatch, partitions: Collection[PartitionValues]) -> None:
        """Each snapshot has its own statistics."""

    def _stage_snapshot(self, entry: SliceEntry, write_rows: WriteRows) -> StagedBatch:
        batch_id = uuid.uuid4().hex[:16]
        staged: list[Snapshot] = []

        def count_rows() -> int:
            staging.close()  # the quarantine's write must not be staged
            staged.extend(list_staged_snapshots(self._session, self._table.name, batch_id))
            partition_count = sum(int(snapshot.summary.get("changed-partition-count", 0)) for snapshot in staged)
            if partition_count > MAX_DYNAMIC_PARTITIONS * self._table.bucket_count:
                raise build_partition_limit_error(self._table, entry, partition_count // self._table.bucket_count)
            return sum(int(snapshot.summary.get("added-records", 0)) for snapshot in staged)

        with ExitStack() as staging:
            staging.enter_context(use_wap_id(self._session, batch_id))
            counts, partitions = write_rows(StagingArea(self._partitions, t"INTO", count_rows))
        if not counts.written:
            return StagedBatch(batch_id, counts)
        [snapshot] = staged
        return attach_snapshot(StagedBatch(batch_id, counts, partitions), snapshot)


def attach_snapshot(batch: StagedBatch, snapshot: Snapshot) -> StagedBatch:
    return replace(
        batch, modified_ms=snapshot.committed_ms, snapshot_id=snapshot.id, parent_snapshot_id=snapshot.parent_id
    )


def _is_commit_failure(error: StatementError) -> bool:
    """Unlike a failed validation, a commit that lost to a concurrent one can succeed when it is repeated."""
    return "CommitFailedException" in error.trace


def _proves_absence(ancestors: Sequence[Snapshot], batch: StagedBatch) -> bool:
    """Tell whether the table was emptied, or `ancestors` go back far enough to show a publication of `batch`."""
    return not ancestors or any(
        snapshot.summary.get("total-records") == "0"
        or snapshot.parent_id in (batch.parent_snapshot_id, None)
        or snapshot.id == batch.parent_snapshot_id
        for snapshot in ancestors
    )
