"""One table's ledger, and the transitions of its slices. `SliceStatus` has the state diagram."""

import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

from ..sql.session import SqlSession
from ..sql.template import TableName
from ..tables import PartitionValues, TableMetadata
from ..tables.iceberg import execute_commit
from ..window import get_time_ms
from .paging import page_out_entries
from .reference import LedgerReference, find_reference
from .state import Lease, LedgerState, PartitionSwap, RecordCounts, SliceEntry, StagedBatch
from .store import LedgerStore, create_database
from .tables import LedgerTables, is_in_hive_catalog
from .transitions import set_lease
from .upsert_state import UpsertState
from .view import LedgerView

DEFAULT_DATABASE = "lindorm_kafka"

type SupersededFiles = Collection[tuple[PartitionValues, str]]


class RowVersion(NamedTuple):
    """What determines a slice's rows, apart from its records."""

    mapping_hash: str
    columns_hash: str


class Ledger:
    """Each transition is a compare-and-set on the latest state, and returns the entries as they are then stored.

    A transition that a concurrent run has made obsolete changes nothing. Nothing is written, not even the table's
    reference to its ledger, until the first change.

    :param database: where a new ledger is created
    """

    def __init__(self, session: SqlSession, table: TableMetadata, database: TableName) -> None:
        self._session, self._table = session, table
        self._reference, self._is_referenced = find_reference(session, table, database)
        self.name = table.qualify_name(self._reference.ledger)
        comment = f"The ledger of {table.name}. Do not drop or alter it."
        self.run_id = uuid.uuid4().hex[:12]
        self.amend_update: Callable[[LedgerState, LedgerView], LedgerState] | None = None
        """Adds to each update, at no further statement. It gets the previous state and the new one."""
        is_hive = is_in_hive_catalog(self.name, table)
        self._open_store = partial(
            LedgerStore, session, self.name, comment, must_exist=self._reference.is_initialized, is_hive=is_hive
        )
        self._store = self._open_store()

    def clone(self) -> Self:
        """Return a ledger with its own cached state, for an update that interrupts one of this ledger's callers."""
        clone = copy(self)
        clone._store, clone.amend_update = self._open_store(), None
        return clone

    @property
    def tables(self) -> LedgerTables:
        return self._store.tables

    @property
    def iceberg_state_table(self) -> TableName:
        """The table through which the changes of an Iceberg upsert table are merged."""
        return self.name.add_suffix("_keys")

    @property
    def cached_state(self) -> LedgerState:
        """The state that was last read or written."""
        return self._store.cached_state

    def get_cached_state(self) -> LedgerView:
        """Return a view of `cached_state`. Only a lookup of older entries executes a statement."""
        return LedgerView(self.cached_state, self._store.read_page)

    def read_state(self) -> LedgerView:
        return LedgerView(self._store.read_state(), self._store.read_page)

    def update_state(self, transition: Callable[[LedgerView], LedgerState]) -> LedgerView:
        """Apply `transition` to the latest state, repeatedly, until it returns that state unchanged."""

        def apply_transition(state: LedgerState) -> LedgerState:
            if (new_state := transition(LedgerView(state, self._store.read_page))) == state:
                return state
            if not self._is_referenced:
                self.create_database()
                self._store_reference(self._reference)
            if self.amend_update:
                new_state = self.amend_update(state, LedgerView(new_state, self._store.read_page))
            return page_out_entries(new_state, self._store.write_page)

        state = self._store.update_state(apply_transition)
        if state != LedgerState() and not self._reference.is_initialized:
            self._store_reference(replace(self._reference, is_initialized=True))
        return LedgerView(state, self._store.read_page)

    def overwrite_state(self, state: LedgerState) -> None:
        """Replace a state that is too corrupt to read."""
        self.create_database()
        self._store.overwrite_state(state)

    def list_orphan_versions(self) -> list[TableName]:
        return self._store.list_orphan_versions()

    def register_slices(
        self,
        propose_slices: Callable[[LedgerView], Sequence[SliceEntry]],
        identities: Mapping[str, dict[str, Any]],
        update_topics: Callable[[LedgerState, Sequence[SliceEntry]], LedgerState],
        *,
        is_upsert: bool,
    ) -> LedgerView:
        """Add REGISTERED slices. `propose_slices` is called for each state, so that they fit a concurrent run's."""

        def add_slices(view: LedgerView) -> LedgerState:
            entries = propose_slices(view)
            state = update_topics(view.with_new_entries(entries, identities), entries) if entries else view.state
            return replace(state, upsert=state.upsert or UpsertState()) if is_upsert else state

        return self.update_state(add_slices)

    def record_heartbeat(self, entries: Sequence[SliceEntry], started_ms: int) -> None:
        """Record that the run that began at `started_ms` is alive, in those of `entries` that it has yet to finish."""
        now_ms = get_time_ms()

        def update_entry(entry: SliceEntry) -> SliceEntry:
            if entry.is_committed and not self.cached_state.find_swap(entry.partitions):
                return entry
            start_ms = entry.started_ms if entry.is_committed or entry.may_be_running else started_ms
            return replace(entry, started_ms=start_ms, heartbeat_ms=max(entry.heartbeat_ms, now_ms))

        self._update_entries(entries, update_entry)

    def mark_failed(self, entries: Sequence[SliceEntry], started_ms: int) -> None:
        """Record that the run that began at `started_ms` has failed, unless a later one has resumed the slices."""
        self._update_entries(
            entries,
            lambda entry: (
                entry
                if entry.is_committed or entry.started_ms > started_ms
                else replace(entry, started_ms=0, heartbeat_ms=0)
            ),
        )

    def commit_slices(
        self,
        entries: Sequence[SliceEntry],
        counts: Sequence[RecordCounts],
        version: RowVersion,
        task: str,
        content_hashes: Mapping[PartitionValues, str] | None = None,
        swap_id: str = "",
    ) -> list[SliceEntry]:
        """Commit overwritten or upserted slices, which any run may write again. A backfill has no `task`.

        :param swap_id: the swap that has written them, which is removed in the same update. If another run has
            finished it, a later one may have replaced their files, so nothing is committed
        """
        counts_by_key = dict(zip((entry.key for entry in entries), counts, strict=True))

        replay_counts = {entry.key: entry.replay_count for entry in entries}

        def commit_entry(entry: SliceEntry) -> SliceEntry:
            if entry.is_overwrite:
                if entry.replay or entry.replay_count != replay_counts[entry.key]:
                    return entry  # its rows may have been added after the overwrite, which must be repeated
                content_hash = (content_hashes or {}).get(entry.partition, "")
                entry = replace(entry, task=task or entry.task, has_untracked_rows=False, content_hash=content_hash)
            return replace(_with_version(entry, version), counts=counts_by_key[entry.key], replay=None)

        def commit_entries(view: LedgerView) -> LedgerState:
            if swap_id and not view.state.get_swap(swap_id):
                return view.state
            return _remove_operation(
                view.with_updated_entries(map(commit_entry, map(view.get_entry, entries))), swap_id
            )

        return list(map(self.update_state(commit_entries).get_entry, entries))

    def register_batch(
        self,
        entry: SliceEntry,
        batch: StagedBatch,
        version: RowVersion,
        validate: Callable[[LedgerView], None],
        swap: PartitionSwap | None = None,
    ) -> SliceEntry:
        """REGISTERED to STAGED. Of concurrent runs, the first batch wins. `validate` may reject it by raising.

        :param swap: registered with the batch, unless another slice or swap has one of its partitions
        """
        lease = self.create_lease() if batch.file_count else None

        def add_batch(view: LedgerView) -> LedgerState:
            if (current := view.get_entry(entry)).batch:
                return view.state
            validate(view)
            state = view.with_updated_entries([replace(_with_version(current, version), batch=batch)])
            if swap and lease and not (state.find_swap(swap.partitions) or view.find_in_partitions(swap.partitions)):
                state = _add_swap(state, swap, lease)
            return set_lease(state, batch.id, lease)

        return self.update_state(add_batch).get_entry(entry)

    def commit_batch(self, entry: SliceEntry) -> SliceEntry:
        """STAGED to COMMITTED."""
        batch = entry.batch
        assert batch

        def commit_entry(view: LedgerView) -> LedgerState:
            state = view.state
            if (current := view.get_entry(entry)).batch == batch and not current.is_committed:
                state = view.with_updated_entries([replace(current, counts=batch.counts)])
                state = replace(state, growth=state.growth.add_batch(batch))
            return _remove_operation(state, batch.id)

        return self.update_state(commit_entry).get_entry(entry)

    def invalidate_batch(self, entry: SliceEntry) -> SliceEntry:
        """STAGED or COMMITTED to INVALIDATED. It precedes the deletion of files, so that no run commits the batch.

        A batch that has no files to delete, such as an Iceberg snapshot, goes directly to REGISTERED.
        """

        def invalidate_entry(current: SliceEntry, batch: StagedBatch) -> SliceEntry:
            invalidated = replace(batch, is_invalidated=True) if batch.file_count else None
            changed = replace(current, batch=invalidated, counts=None, started_ms=get_time_ms())
            return current if current.replay else changed

        return self._update_if_same_batch(entry, invalidate_entry)

    def remove_batch(self, entry: SliceEntry) -> SliceEntry:
        """INVALIDATED to REGISTERED, after the batch's files are deleted."""
        return self._update_if_same_batch(entry, lambda current, _: replace(current, batch=None))

    def replace_batches(
        self,
        replacements: Sequence[tuple[SliceEntry, StagedBatch, SupersededFiles]],
        version: RowVersion,
        started_ms: int,
        validate: Callable[[LedgerView], None],
        swap: PartitionSwap | None = None,
    ) -> list[SliceEntry]:
        """COMMITTED to STAGED with new batches, for all of the slices or none. `swap` is registered with them."""
        entries, lease = [entry for entry, *_ in replacements], self.create_lease()

        def swap_batches(view: LedgerView) -> LedgerState:
            if any(
                (current := view.get_entry(entry)).batch != entry.batch or current.replay or not current.is_committed
                for entry in entries
            ):
                return view.state
            validate(view)
            state = view.with_updated_entries(
                replace(
                    _with_version(entry, version),
                    batch=batch,
                    counts=None,
                    started_ms=started_ms,
                    superseded_files=tuple(files),
                )
                for entry, batch, files in replacements
            )
            return _add_swap(state, swap, lease) if swap else state

        return list(map(self.update_state(swap_batches).get_entry, entries))

    def register_swap(self, swap: PartitionSwap, is_needed: Callable[[LedgerView], bool] = lambda _: True) -> bool:
        """Return False if it is not needed, or if another swap of one of its partitions is unfinished."""
        lease = self.create_lease()

        def add_swap(view: LedgerView) -> LedgerState:
            if view.state.find_swap(swap.partitions, is_quarantine=swap.is_quarantine) or not is_needed(view):
                return view.state
            return _add_swap(view.state, swap, lease)

        return bool(self.update_state(add_swap).state.get_swap(swap.id))

    def record_snapshot(self, swap_id: str, job_ids: Collection[str]) -> None:
        def add_job_ids(swap: PartitionSwap) -> PartitionSwap:
            added = job_ids if swap.id == swap_id else ()
            return replace(swap, snapshot_job_ids=tuple(sorted({*swap.snapshot_job_ids, *added})))

        self.update_state(lambda view: replace(view.state, swaps=tuple(map(add_job_ids, view.state.swaps))))

    def create_lease(self) -> Lease:
        """Return a lease that starts now, for a transition to store."""
        return Lease(self.run_id, get_time_ms())

    def replace_lease(self, resource: str, expected: Lease | None) -> Lease | None:
        """Compare and set. Return this run's new lease, or None if `expected` is no longer the stored one."""
        lease = self.create_lease()

        def grant_lease(view: LedgerView) -> LedgerState:
            return set_lease(view.state, resource, lease) if view.state.leases.get(resource) == expected else view.state

        return lease if self.update_state(grant_lease).state.leases.get(resource) == lease else None

    def release_leases(self) -> None:
        """Release this run's leases. If it has none, no statement is executed."""

        def remove_leases(state: LedgerState) -> LedgerState:
            others = {resource: lease for resource, lease in state.leases.items() if lease.run_id != self.run_id}
            return replace(state, leases=others)

        if remove_leases(self.cached_state) != self.cached_state:
            self.update_state(lambda view: remove_leases(view.state))

    def remove_swap(self, swap_id: str) -> None:
        self.update_state(lambda view: _remove_operation(view.state, swap_id))

    def record_publication(self, batch_id: str) -> None:
        """Record that the snapshot of an Iceberg reload has replaced the superseded files."""
        self.update_state(
            lambda view: view.with_updated_entries(
                replace(entry, batch=replace(entry.batch, is_published=True), superseded_files=())
                for entry in view.find_by_batch(batch_id)
                if entry.batch
            )
        )

    def restore_batches(self, batch_id: str) -> None:
        """STAGED to COMMITTED with the previous batches, for an Iceberg reload that can never be published."""

        def restore_entries(view: LedgerView) -> LedgerState:
            return view.with_updated_entries(
                replace(
                    _with_version(entry, RowVersion(previous.mapping_hash, previous.columns_hash)),
                    batch=replace(previous.batch, restore_count=previous.batch.restore_count + 1),
                    counts=previous.batch.counts,
                    superseded_files=(),
                )
                for entry in view.find_by_batch(batch_id)
                if entry.batch and not entry.batch.is_published
                if (previous := entry.batch.previous)
            )

        self.update_state(restore_entries)

    def record_deleted_files(self, entries: Sequence[SliceEntry], files: SupersededFiles) -> None:
        """Record that these superseded files no longer exist."""
        self._update_entries(
            entries,
            lambda entry: replace(
                entry, superseded_files=tuple(file for file in entry.superseded_files if file not in files)
            ),
        )

    def record_missing_rows(self, entry: SliceEntry, row_count: int) -> SliceEntry:
        return self._update_if_same_batch(entry, lambda current, _: replace(current, missing_rows=row_count))

    def record_quarantine_name(self, name: TableName) -> None:
        if self.cached_state.quarantine != name.parts[-2:]:
            self.update_state(lambda view: replace(view.state, quarantine=name.parts[-2:]))

    def pin_schema_id(self, schema_hash: str, schema_id: int) -> int:
        """Return the pinned id, which is a concurrent run's if that was first."""
        pin = {schema_hash: schema_id}
        view = self.update_state(lambda view: replace(view.state, schema_ids=pin | view.state.schema_ids))
        return view.state.schema_ids[schema_hash]

    def _update_entries(
        self, entries: Sequence[SliceEntry], change: Callable[[SliceEntry], SliceEntry], finished_id: str = ""
    ) -> list[SliceEntry]:
        """:param finished_id: the swap or batch whose files need no further move"""

        def change_entries(view: LedgerView) -> LedgerState:
            return _remove_operation(view.with_updated_entries(map(change, map(view.get_entry, entries))), finished_id)

        return list(map(self.update_state(change_entries).get_entry, entries))

    def _update_if_same_batch(
        self, entry: SliceEntry, change: Callable[[SliceEntry, StagedBatch], SliceEntry]
    ) -> SliceEntry:
        batch = entry.batch
        assert batch
        return self._update_entries(
            [entry], lambda current: change(current, batch) if current.batch == batch else current, batch.id
        )[0]

    def _store_reference(self, reference: LedgerReference) -> None:
        if not self._table.is_wide:
            execute_commit(self._session, reference.build_statement(self._table))
        self._reference, self._is_referenced = reference, True

    def create_database(self) -> None:
        create_database(self._session, TableName(self.name.parts[:-1]))


class DryRunLedger(Ledger):
    """Keeps its changes in memory.

    :param ledger: the stored ledger
    :param view: its state, from which the changes start
    """

    def __init__(self, ledger: Ledger, view: LedgerView) -> None:
        self.name, self.run_id, self._store, self._view = ledger.name, ledger.run_id, ledger._store, view

    def clone(self) -> Self:
        return copy(self)

    @property
    def cached_state(self) -> LedgerState:
        return self._view.state

    def read_state(self) -> LedgerView:
        return self._view

    def update_state(self, transition: Callable[[LedgerView], LedgerState]) -> LedgerView:
        self._view = LedgerView(transition(self.read_state()), self._store.read_page)
        return self._view


def _add_swap(state: LedgerState, swap: PartitionSwap, lease: Lease) -> LedgerState:
    return set_lease(replace(state, swaps=(*state.swaps, swap)), swap.id, lease)


def _remove_operation(state: LedgerState, operation_id: str) -> LedgerState:
    """Remove the swap of this id, if there is one, and the lease on it."""
    swaps = tuple(swap for swap in state.swaps if swap.id != operation_id)
    return set_lease(replace(state, swaps=swaps), operation_id, None)


def _with_version(entry: SliceEntry, version: RowVersion) -> SliceEntry:
    return replace(entry, mapping_hash=version.mapping_hash, columns_hash=version.columns_hash)
