"""Appends to a table of plain files. A batch is staged in a table of its own, and each file can be moved only once."""

import logging
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain, groupby
from string.templatelib import Template

from ...errors import LeaseExpiredError, StatementError, TableNotFoundError
from ...ledger import Ledger, PartitionSwap, SliceEntry, StagedBatch
from ...retry import retry_call
from ...sql.session import SqlSession, fetch_value
from ...tables import PartitionManager, PartitionValues, TableMetadata, create_partition_manager
from ...tables.description import TableDescription
from ...tables.files import (
    FileMover,
    FileStatus,
    build_glob,
    escape_glob,
    has_atomic_rename,
    list_files,
    try_drop_table,
)
from ...tables.partitions import FilesByPartition
from ...tables.statistics import update_statistics
from ...tables.storage import get_storage_format, require_table_format
from ...write_tracker import WriteTracker
from ..orphans import generate_batch_id
from ..staging import (
    build_create_like,
    create_batch_mover,
    create_staging_table,
    describe_batch,
    get_staging_table,
    record_partition_files,
)
from ..swap import PartitionSwapper
from .committer import MAX_ATTEMPTS, BatchState, StagingArea, WriteRows
from .file_rewriter import FileRewriter
from .inventory import FileInventory

logger = logging.getLogger(__name__)

MIN_LISTED_PARTITIONS = 3  # with fewer, describing each costs no more than finding the new ones
MIN_SAVED_MOVES = 20  # the statements of a swap

_MOVE_ERRORS = (StatementError, LeaseExpiredError)


class FileCommitter:
    def __init__(self, table: TableMetadata, ledger: Ledger, session: SqlSession, writes: WriteTracker) -> None:
        self._table, self._ledger, self._session, self._writes = table, ledger, session, writes
        self._partitions = create_partition_manager(session, table)
        self._describe_partition = cache(self._fetch_description)
        self._staged_files: FilesByPartition = {}
        self._planned_swap: PartitionSwap | None = None
        self._representatives: dict[PartitionValues, PartitionValues] = {}  # of new partitions, for one DESCRIBE
        self._last_staged_id = ""
        self._swapper = PartitionSwapper(table, ledger, session, writes)

    def stage_batch(self, entry: SliceEntry, write_rows: WriteRows) -> StagedBatch:
        batch_id = self._last_staged_id = generate_batch_id(entry)
        name = get_staging_table(self._ledger, batch_id)
        try:
            staging = create_staging_table(self._session, self._ledger, batch_id, self._table)
            counts, partitions = write_rows(self._build_staging_area(staging))
            batch = StagedBatch(batch_id, counts, partitions, staging.location)
            batch, self._staged_files = record_partition_files(self._partitions, batch)
            return batch
        except BaseException:
            try_drop_table(self._session, name)
            raise

    def plan_swap(self, entry: SliceEntry, batch: StagedBatch) -> PartitionSwap | None:
        """Return the swap that moves the new partitions of the batch that was just staged, as whole directories.

        Concurrent renames to one name would nest directories, so this needs the exclusive access of a swap.
        """
        if len(batch.partitions) < MIN_LISTED_PARTITIONS:
            return None
        new = set(batch.partitions) - self._partitions.find_registered(batch.partitions)
        siblings = [list(group) for _, group in groupby(sorted(batch.partitions), key=lambda partition: partition[:-1])]
        groups = [group for group in siblings if group[1:] and new.issuperset(group)]
        moved = list(chain(*groups))
        if len(moved) - len(groups) < MIN_SAVED_MOVES or not has_atomic_rename(batch.directory):
            moved = []
        for group in (moved, sorted(new.difference(moved))):
            self._representatives |= dict.fromkeys(group, group[0]) if group else {}
        if not moved:
            return None
        files = [file for partition in moved for file in self._staged_files.get(partition, ())]
        part = describe_batch(replace(batch, partitions=()), files)
        self._planned_swap = PartitionSwap(generate_batch_id(entry), tuple(moved), (part,), superseded_files=())
        return self._planned_swap

    def explain_staging(self, entry: SliceEntry) -> tuple[list[Template], StagingArea]:
        name = get_staging_table(self._ledger, generate_batch_id(entry))
        return [build_create_like(self._session, name, self._table)], self._build_staging_area(
            replace(self._table, name=name)
        )

    def discard_batch(self, batch: StagedBatch) -> None:
        self._representatives.clear()
        try_drop_table(self._session, get_staging_table(self._ledger, batch.id))

    def finish_swaps(self, entry: SliceEntry) -> None:
        swap, self._planned_swap = self._planned_swap, None
        if swap and self._ledger.cached_state.get_swap(swap.id):
            self._swapper.apply_swap(swap, staged_files=self._staged_files)
            self._ledger.remove_swap(swap.id)
        self._swapper.finish_swaps({*entry.partitions, *(partition for partition, _ in entry.superseded_files)})

    def isolate_batches(self, entries: Sequence[SliceEntry]) -> list[SliceEntry]:
        return FileRewriter(self._table, self._ledger, self._session).isolate_batches(entries)

    def publish_batch(self, entry: SliceEntry, batch: StagedBatch) -> BatchState:
        self._register_partitions(entry)
        if batch.file_count:
            if not self._has_partition_format(entry, batch):
                return BatchState.MISSING
            self._writes.record_write()
            if batch.id != self._last_staged_id and not has_atomic_rename(batch.directory):
                retry_call(partial(self._delete_copied_files, entry, batch), MAX_ATTEMPTS, _MOVE_ERRORS)
            retry_call(partial(self._move_files, batch, entry.partitions), MAX_ATTEMPTS, _MOVE_ERRORS)
        state = self._check_files(entry, batch)
        if state is BatchState.COMPLETE and batch.file_count:
            self._restore_locations(entry)
        return state

    def inspect_batch(self, entry: SliceEntry, batch: StagedBatch) -> BatchState:
        self._register_partitions(entry)
        return self._check_files(entry, batch)

    def delete_published_files(self, entry: SliceEntry, batch: StagedBatch) -> bool:
        def delete_files() -> None:
            for partition in entry.partitions:
                if self._list_published_files(batch, [partition]):
                    self._writes.record_write()
                    location = self._describe_partition(partition).location
                    self._create_mover(batch).delete_files(_build_batch_glob(batch, location))

        self._register_partitions(entry)
        try:
            retry_call(delete_files, MAX_ATTEMPTS, _MOVE_ERRORS)
        except StatementError as error:  # the writer tries again, and finally fails with a retryable error
            logger.warning("%s", error.cause)
        return not self._list_published_files(batch, entry.partitions)

    def update_statistics(self, batch: StagedBatch, partitions: Collection[PartitionValues]) -> None:
        descriptions = {partition: self._describe_partition(partition) for partition in partitions}
        update_statistics(self._partitions, self._create_mover(batch), descriptions)

    def _build_staging_area(self, staging: TableMetadata) -> StagingArea:
        def count_rows() -> int:
            if not staging.partition_columns:  # a partition's files are listed when it is first read
                self._session.execute(t"REFRESH TABLE {staging.name}")
            return int(fetch_value(self._session, t"SELECT count(*) FROM {staging.name}"))

        # Some output committers leave the files of a failed first attempt, so those are overwritten.
        return StagingArea(PartitionManager(self._session, staging), t"OVERWRITE", count_rows)

    def _fetch_description(self, partition: PartitionValues) -> TableDescription:
        """Partitions that one statement has just added differ only in their locations."""
        if (representative := self._representatives.get(partition, partition)) != partition:
            description = self._describe_partition(representative)
            if description.location == self._partitions.get_default_location(representative):
                return replace(description, location=self._partitions.get_default_location(partition))
        return self._partitions.describe_partition(partition)

    def _restore_locations(self, entry: SliceEntry) -> None:
        """Rows are not visible while their partition reads a snapshot."""
        if partitions := [key for key in entry.partitions if self._describe_partition(key).snapshot_location]:
            self._swapper.restore_locations(partitions, generate_batch_id(entry))

    def _register_partitions(self, entry: SliceEntry) -> None:
        self._partitions.add_partitions(entry.partitions)
        self._describe_partition.cache_clear()

    def _has_partition_format(self, entry: SliceEntry, batch: StagedBatch) -> bool:
        """Return False if the table's format has changed since an earlier run staged the batch."""
        table_description = staging_description = self._table.description
        if batch.id != self._last_staged_id:
            with suppress(TableNotFoundError):  # a concurrent run has committed the batch
                staging_description = TableMetadata.describe(
                    self._session, get_staging_table(self._ledger, batch.id)
                ).description
        for partition in entry.partitions:
            description = self._describe_partition(partition)
            if get_storage_format(table_description, description) != get_storage_format(staging_description):
                require_table_format(self._partitions, partition, description)
                return False
        return True

    def _delete_copied_files(self, entry: SliceEntry, batch: StagedBatch) -> None:
        """An interrupted move has copied these staged files already, and LOAD DATA would copy them again."""
        mover = self._create_mover(batch)
        staged = PartitionManager(mover.session, self._table).list_staged_files(batch.directory)
        for partition, files in staged.items():
            published = {file.name for file in self._list_published_files(batch, [partition])}
            mover.delete_paths(file.path for file in files if file.name in published)

    def _move_files(self, batch: StagedBatch, partitions: Sequence[PartitionValues]) -> None:
        if partitions[1:]:  # a swap, an earlier attempt or another run may have moved some
            staged = self._partitions.list_staged_files(batch.directory)
            partitions = [partition for partition in partitions if partition in staged]
        directories = {
            build_glob(self._partitions.get_default_location(key, batch.directory)): self._describe_partition(
                key
            ).location
            for key in partitions
        }
        try:
            self._create_mover(batch).move_all(directories)
        except StatementError:
            if list_files(self._session, build_glob(batch.directory)):  # otherwise another run has moved them
                raise

    def _check_files(self, entry: SliceEntry, batch: StagedBatch) -> BatchState:
        files = self._list_published_files(batch, entry.partitions)
        if (len(files), sum(file.size_bytes for file in files)) == (batch.file_count, batch.size_bytes):
            return BatchState.COMPLETE
        inventory = FileInventory(self._session, self._table, self._ledger, entry.partitions)
        if inventory.find_untracked(entry.partitions, batch.modified_ms):
            return BatchState.REWRITTEN
        return BatchState.INCOMPLETE if files else BatchState.MISSING

    def _list_published_files(self, batch: StagedBatch, partitions: Iterable[PartitionValues]) -> list[FileStatus]:
        """Use one listing for all partitions that are inside the table's directory."""
        root = self._table.location
        locations = [self._describe_partition(partition).location for partition in partitions if batch.file_count]
        globs = [_build_batch_glob(batch, location) for location in locations if not location.startswith(f"{root}/")]
        if paths := [
            escape_glob(location[len(root) + 1 :]) for location in locations if location.startswith(f"{root}/")
        ]:
            globs.append(build_glob(root, *paths) + _build_batch_glob(batch, ""))
        return [file for pattern in globs for file in list_files(self._session, pattern)]

    def _create_mover(self, batch: StagedBatch) -> FileMover:
        return create_batch_mover(self._session, self._ledger, batch)


def _build_batch_glob(batch: StagedBatch, directory: str) -> str:
    return build_glob(directory, *(f"*{label}*" for label in batch.file_labels))
