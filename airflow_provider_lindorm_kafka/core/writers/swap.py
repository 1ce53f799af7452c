"""Replaces the files of partitions, so that a query sees all old rows or all new rows, also after a kill.

SQL cannot move several files atomically. So a partition's location is switched to a snapshot of its old rows, its own
directory is changed, and the location is switched back. A new partition is registered after its files have moved.
"""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..errors import (
    ExternalRewriteError,
    InvalidStatementError,
    LeaseExpiredError,
    LoadError,
    NonRetryableError,
    RowCountMismatchError,
    StatementError,
)
from ..ledger import LeasedSession, Ledger, PartitionSwap
from ..ledger.compaction_transitions import BatchUpdates, decide_compaction
from ..retry import retry_call
from ..sql.session import SqlSession
from ..tables import PartitionManager, PartitionValues, TableMetadata
from ..tables.description import TableDescription
from ..tables.files import (
    PATH_NOT_FOUND_PATTERN,
    FileMover,
    FileStatus,
    build_glob,
    build_globs,
    drop_table,
    escape_glob,
    get_parent,
    has_atomic_rename,
    is_same_path,
    list_files,
    try_drop_table,
)
from ..tables.partitions import FilesByPartition
from ..tables.snapshots import generate_snapshot_directory, get_snapshot_root
from ..tables.statistics import reset_empty_partition, update_statistics
from ..write_tracker import WriteTracker
from .staging import copy_partitions, get_staging_table, list_job_ids, open_leased_session

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 6
READER_GRACE_SECONDS = 1.0  # a query lists a directory a moment after it has looked up its location

_DUPLICATE_SUFFIX = re.compile(r"_copy_\d+")  # LOAD DATA adds it if an interrupted copy has left the file there


@dataclass(frozen=True)
class _PartitionFiles:
    """The state of one partition of a swap.

    :param description: None if the partition is not registered
    :param published: the new files that are in `location`
    :param pending: the other new files
    :param obsolete: the files to delete
    :param duplicates: those of `obsolete` that are copies of new files
    """

    partition: PartitionValues
    description: TableDescription | None
    location: str
    published: list[FileStatus]
    pending: list[FileStatus]
    obsolete: list[FileStatus]
    duplicates: list[FileStatus]

    @property
    def snapshot_location(self) -> str:
        return self.description.snapshot_location if self.description else ""

    @property
    def needs_snapshot(self) -> bool:
        """Moving or deleting one file is atomic."""
        return bool(self.description) and not self.snapshot_location and len(self.pending + self.obsolete) > 1


class PartitionSwapper:
    """Carries out the `PartitionSwap`s of a table, or of its quarantine. Any run can resume any swap."""

    def __init__(
        self,
        table: TableMetadata,
        ledger: Ledger,
        session: SqlSession,
        writes: WriteTracker,
        *,
        is_quarantine: bool = False,
    ) -> None:
        self._is_quarantine = is_quarantine
        self._table, self._ledger, self._session, self._writes = table, ledger, session, writes
        self._partitions = PartitionManager(session, table)
        self._snapshots: dict[PartitionValues, str] = {}  # kept across attempts, since a copy can outlast a lease

    def finish_swaps(self, partitions: Collection[PartitionValues]) -> None:
        """Finish the swaps of `partitions` that the ledger had when it was last read."""
        while swap := self._ledger.cached_state.find_swap(partitions, is_quarantine=self._is_quarantine):
            self.apply_swap(swap, is_resumed=True)
            self._ledger.remove_swap(swap.id)

    def restore_locations(self, partitions: Collection[PartitionValues], swap_id: str) -> None:
        """Switch `partitions` back to their own directories, also from the snapshots of an abandoned swap."""
        while not self._ledger.register_swap(PartitionSwap(swap_id, tuple(partitions), superseded_files=())):
            self.finish_swaps(partitions)
        self.finish_swaps(partitions)

    def apply_swap(
        self,
        swap: PartitionSwap,
        *,
        is_resumed: bool = False,
        updates: BatchUpdates = (),
        staged_files: FilesByPartition | None = None,
    ) -> FilesByPartition | None:
        """Return the new files once they are in place. The caller then removes `swap` from the ledger.

        Return None if another run has finished the swap, or if it is abandoned because its files were changed.

        :param updates: what a compaction commits. Without them, one that is still tentative is aborted
        :param staged_files: the files of the swap's batches, if the caller has just listed them and registered it
        """

        def try_swap() -> FilesByPartition | None:
            nonlocal staged_files
            known_files, staged_files = staged_files, None  # a failed attempt may have moved some
            session = open_leased_session(self._session, self._ledger, swap.id, swap.batches)
            decided = self._decide_compaction(swap, session, updates) if swap.is_compaction else swap
            return self._try_swap(decided, session, is_resumed, known_files)

        self._snapshots = {}
        errors = (StatementError, LeaseExpiredError, RowCountMismatchError)
        return retry_call(try_swap, MAX_ATTEMPTS, errors, _is_transient)

    def _decide_compaction(self, swap: PartitionSwap, session: LeasedSession, updates: BatchUpdates) -> PartitionSwap:
        """Return the swap that deletes the old files or, after an abort, the new ones.

        Kafka may no longer have the rows, so both sets are complete when the ledger decides between them.
        """
        session.acquire_lease()
        partitions, additions = PartitionManager(session, self._table), replace(swap, superseded_files=())
        stored = self._ledger.read_state().state.get_swap(swap.id)
        if stored and stored.is_tentative:
            states = _inspect_partitions(partitions, swap) if updates else []
            is_ready = _can_finish(swap, states) and len(self._switch_to_snapshots(swap, partitions, states)) == len(
                swap.partitions
            )
            if is_ready:
                mover = FileMover(session, self._ledger.name, swap.id)
                mover.delete_paths(file.path for state in states for file in state.duplicates)
                _move_pending_files(mover, swap, states)
                self._list_published_files(additions, partitions, states)
            stored = decide_compaction(self._ledger, swap.id, updates if is_ready else ())
        if not (stored and stored.batches[0].is_invalidated):
            return swap
        drop_table(session, get_staging_table(self._ledger, swap.id))  # so that no further file can arrive
        states = _inspect_partitions(partitions, additions)
        added = ((state.partition, file.name) for state in states for file in state.published + state.duplicates)
        return replace(swap, batches=(), superseded_files=tuple(added))

    def _try_swap(
        self, swap: PartitionSwap, session: LeasedSession, is_resumed: bool, staged_files: FilesByPartition | None
    ) -> FilesByPartition | None:
        partitions, mover = PartitionManager(session, self._table), FileMover(session, self._ledger.name, swap.id)
        states = _inspect_partitions(partitions, swap, staged_files)
        # Read after the listing: while the swap is registered, no file of a later one can be among `obsolete`. A swap
        # that has just been registered needs no read if it deletes nothing, and no other run has moved its files.
        if staged_files is None or any(state.description or state.obsolete or state.published for state in states):
            self._ledger.read_state()
        if not (stored := self._ledger.cached_state.get_swap(swap.id)):
            # A move of this run may have overlapped with that of the run that took over.
            FileMover(self._session, self._ledger.name).delete_paths(
                file.path for state in states for file in state.duplicates
            )
            self._delete_unused_snapshots(swap, states)
            return None
        external_files = _list_external_files(partitions, stored, states)
        files = None
        if _can_finish(swap, states):
            self._writes.record_write()
            pinned = self._switch_to_snapshots(swap, partitions, states)
            mover.delete_paths(file.path for state in states for file in state.obsolete)
            _move_pending_files(mover, swap, states)
            files = self._list_published_files(swap, partitions, states)
            partitions.add_located_partitions(
                {state.partition: state.location for state in states if not state.description}
            )
        else:
            logger.warning("The files of an unfinished replacement in %s have changed.", self._table.name)
            if swap.is_exclusive:  # the snapshots may have the only copy of the old rows, and stay until the next swap
                self._delete_unused_snapshots(swap, states)
                self._drop_staging_tables(swap, session)
                return None
            pinned = [state for state in states if state.snapshot_location]
        _move_external_files(mover, external_files)
        for state in pinned:
            partitions.set_location(state.partition, state.location)

        if not swap.is_reload:
            _update_statistics(partitions, mover, states)
        self._drop_staging_tables(swap, session)
        if pinned:
            wait_for_readers()
            if swap.is_compaction:  # it runs unattended, so a writer may have added files since the first listing
                _move_external_files(mover, _list_external_files(partitions, stored, states))
        if pinned or self._snapshots or is_resumed:
            directories = self._list_snapshot_roots(swap, states)
            if swap.is_exclusive:  # it also replaces the rows in the snapshots of an abandoned swap
                directories += [path for state in pinned if (path := state.snapshot_location) and swap.id not in path]
            mover.delete_directories(directories)
        return files

    def _switch_to_snapshots(
        self, swap: PartitionSwap, partitions: PartitionManager, states: Sequence[_PartitionFiles]
    ) -> list[_PartitionFiles]:
        """Return the partitions that now read a snapshot. Until one does, its own directory is unchanged."""
        unpinned = [state for state in states if state.needs_snapshot]
        self._write_snapshots(swap, [state for state in unpinned if state.partition not in self._snapshots])
        switched = [state for state in unpinned if state.partition in self._snapshots]
        for state in switched:
            partitions.set_location(state.partition, self._snapshots[state.partition])
        if switched and not self._ledger.read_state().state.get_swap(swap.id):
            for state in switched:  # only a statement that has outlived its lease gets here
                self._partitions.set_location(state.partition, state.location)
            raise LeaseExpiredError(f"Another run has replaced the files of {self._table.name}.", "Run the task again.")
        if pinned := switched + [state for state in states if state.snapshot_location]:
            wait_for_readers()
        return pinned

    def _write_snapshots(self, swap: PartitionSwap, states: Sequence[_PartitionFiles]) -> None:
        for (directory, is_custom), group in self._group_by_snapshot_parent(states).items():
            location = generate_snapshot_directory(directory, swap.id, is_custom_location=is_custom)
            name = FileMover(self._session, self._ledger.name, swap.id).generate_table_name()
            if not copy_partitions(self._partitions, group, name, location):
                continue
            if not swap.is_exclusive:
                self._ledger.record_snapshot(swap.id, list_job_ids(list_files(self._session, build_glob(location))))
            for partition in group:
                self._snapshots[partition] = self._partitions.get_default_location(partition, location)

    def _group_by_snapshot_parent(
        self, states: Iterable[_PartitionFiles]
    ) -> dict[tuple[str, bool], list[PartitionValues]]:
        """The key is a directory, and whether it is the custom location of a partition."""
        groups = defaultdict(list)
        for state in states:
            is_custom = state.location != self._partitions.get_default_location(state.partition)
            groups[state.location if is_custom else self._table.location, is_custom].append(state.partition)
        return groups

    def _list_snapshot_roots(self, swap: PartitionSwap, states: Iterable[_PartitionFiles]) -> list[str]:
        return [get_snapshot_root(directory, swap.id) for directory, _ in self._group_by_snapshot_parent(states)]

    def _delete_unused_snapshots(self, swap: PartitionSwap, states: Sequence[_PartitionFiles]) -> None:
        if self._snapshots and not any(swap.id in state.snapshot_location for state in states):
            FileMover(self._session, self._ledger.name).delete_directories(self._list_snapshot_roots(swap, states))

    def _list_published_files(
        self, swap: PartitionSwap, partitions: PartitionManager, states: Sequence[_PartitionFiles]
    ) -> FilesByPartition:
        """Require that exactly the new files have arrived. The next attempt corrects a difference."""
        locations = {state.partition: state.location for state in states}
        moved = [
            _classify_files(swap, state.partition, state.description, state.location, files, [])
            for state, files in zip(states, partitions.list_partition_files(locations).values(), strict=True)
        ]
        if any(state.pending or state.obsolete for state in moved) or not _has_all_files(swap, moved):
            raise RowCountMismatchError(
                f"The directories of {self._table.name} do not have the files that were just moved there.",
                "Make sure that no other job writes to them, and run the task again.",
            )
        return {state.partition: state.published for state in moved}

    def _drop_staging_tables(self, swap: PartitionSwap, session: SqlSession) -> None:
        for batch in () if swap.is_reload and not swap.is_compaction else swap.batches:
            try_drop_table(session, get_staging_table(self._ledger, batch.id))


def wait_for_readers() -> None:
    """Call this between switching a location and changing the directory that it had."""
    time.sleep(READER_GRACE_SECONDS)


def _is_transient(error: LoadError) -> bool:
    """A run that has taken over moves the same files, and drops this run's working tables."""
    if isinstance(error, InvalidStatementError):
        return error.is_table_not_found or bool(PATH_NOT_FOUND_PATTERN.search(error.cause))
    return not isinstance(error, NonRetryableError)


def _inspect_partitions(
    partitions: PartitionManager, swap: PartitionSwap, staged_files: FilesByPartition | None = None
) -> list[_PartitionFiles]:
    """:param staged_files: an earlier listing, which suffices unless there are old rows to lose"""
    descriptions = partitions.describe_current(swap.partitions)
    locations = {
        partition: descriptions[partition].location
        if partition in descriptions
        else partitions.get_default_location(partition)
        for partition in swap.partitions
    }
    # In this order, a file that is moving is in at least one of the two listings.
    staged: FilesByPartition = defaultdict(list)
    if staged_files is not None and not descriptions:
        staged.update(staged_files)
    else:
        for batch in swap.batches:
            for partition, files in partitions.list_staged_files(batch.directory).items() if batch.file_count else ():
                staged[partition] += files
    return [
        _classify_files(swap, partition, descriptions.get(partition), locations[partition], files, staged[partition])
        for partition, files in partitions.list_partition_files(locations).items()
    ]


def _classify_files(
    swap: PartitionSwap,
    partition: PartitionValues,
    description: TableDescription | None,
    location: str,
    files: Sequence[FileStatus],
    staged: Sequence[FileStatus],
) -> _PartitionFiles:
    job_ids = {job_id for batch in swap.batches for job_id in batch.job_ids}
    superseded = {name for values, name in swap.superseded_files or () if values == partition}
    published, nested, obsolete, duplicates = [], [], [], []
    for file in files:
        if job_ids.isdisjoint(list_job_ids([file])):
            obsolete += [file] if swap.is_exclusive or file.name in superseded else []
        elif _DUPLICATE_SUFFIX.search(file.name):
            duplicates.append(file)
        elif is_same_path(file.directory, location):
            published.append(file)
        else:  # a directory that is renamed to an existing one moves inside it
            nested.append(file)
    # On an object store, an interrupted move leaves a file in both directories.
    names = {file.name for file in published}
    pending = [file for file in (*staged, *nested) if file.name not in names]
    duplicates += [file for file in (*staged, *nested) if file.name in names]
    return _PartitionFiles(partition, description, location, published, pending, obsolete + duplicates, duplicates)


def _has_all_files(swap: PartitionSwap, states: Sequence[_PartitionFiles]) -> bool:
    sizes = [file.size_bytes for state in states for file in state.published + state.pending]
    return (len(sizes), sum(sizes)) == (
        sum(batch.file_count for batch in swap.batches),
        sum(batch.size_bytes for batch in swap.batches),
    )


def _can_finish(swap: PartitionSwap, states: Sequence[_PartitionFiles]) -> bool:
    """If not, an overwrite keeps the old rows, and the append writer repairs a reload in place."""
    if not _has_all_files(swap, states):
        return False
    # Superseded files that are gone before this swap has started may have been compacted into other files.
    untouched = {state.partition: state for state in states if state.pending and not state.snapshot_location}
    return all(
        any(file.name == name for file in untouched[partition].obsolete)
        for partition, name in swap.superseded_files or ()
        if partition in untouched
    )


def _move_pending_files(mover: FileMover, swap: PartitionSwap, states: Sequence[_PartitionFiles]) -> None:
    """Move sibling directories in one statement if all of them are new partitions."""
    siblings: dict[str, list[tuple[str, _PartitionFiles]]] = defaultdict(list)
    for state in states:
        for directory in sorted({file.directory for file in state.pending}):
            siblings[get_parent(directory)].append((directory, state))
    # After an earlier move, a directory may exist already, and the staging table may have empty ones.
    is_first_move = len(swap.batches) == 1 and not any(state.published for state in states)
    moves, nested_directories = {}, []
    for parent, group in siblings.items():
        if group[1:] and is_first_move and all(_can_move_directory(directory, state) for directory, state in group):
            moves[build_glob(parent)] = get_parent(group[0][1].location)
            continue
        for directory, state in group:
            names = [escape_glob(file.name) for file in state.pending if file.directory == directory]
            moves[build_glob(directory, *(names if state.published else ()))] = state.location
            nested_directories += [directory] * is_same_path(parent, state.location)
    mover.move_all(moves)
    if nested_directories:
        mover.delete_directories(nested_directories)


def _can_move_directory(directory: str, state: _PartitionFiles) -> bool:
    is_new = not (state.description or state.obsolete)
    has_same_name = directory.rpartition("/")[2] == state.location.rpartition("/")[2]
    return is_new and has_same_name and has_atomic_rename(state.location)


def _list_external_files(
    partitions: PartitionManager, swap: PartitionSwap, states: Sequence[_PartitionFiles]
) -> dict[str, list[str]]:
    """Return what external writers have added to the snapshots of a killed reload, by the directory to move it to."""
    pinned = {
        state.partition: state for state in states if swap.id in state.snapshot_location and not swap.is_exclusive
    }
    locations = {partition: state.snapshot_location for partition, state in pinned.items()}
    added = {}
    for partition, files in partitions.list_partition_files(locations).items():
        paths = [file.path for file in files if set(swap.snapshot_job_ids).isdisjoint(list_job_ids([file]))]
        if paths and len(paths) == len(files):
            raise ExternalRewriteError(
                f"{partitions.target.format_partition_label(partition)} was rewritten by an external writer during an "
                "unfinished reload, so its old rows cannot be distinguished from added ones.",
                "Back up any rows that were added, TRUNCATE it, and run this again to restore the loaded rows.",
            )
        added[pinned[partition].location] = paths
    return added


def _move_external_files(mover: FileMover, paths_by_location: Mapping[str, Sequence[str]]) -> None:
    for location, paths in paths_by_location.items():
        for pattern in build_globs(paths):
            mover.move_files(pattern, location)


def _update_statistics(partitions: PartitionManager, mover: FileMover, states: Sequence[_PartitionFiles]) -> None:
    written = {}
    for state in states:
        if state.description and (state.published or state.pending):
            written[state.partition] = state.description
        elif state.description:
            reset_empty_partition(partitions, state.partition, state.description)
    update_statistics(partitions, mover, written)
