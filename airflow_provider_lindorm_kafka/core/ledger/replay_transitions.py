"""The ledger transitions of a `Replay`. Each returns the entry as it is then stored."""

from collections.abc import Callable
from dataclasses import replace

from .ledger import Ledger
from .state import LedgerState, Replay, SliceEntry, StagedBatch
from .transitions import set_lease
from .view import LedgerView


def register_replay(
    ledger: Ledger, entry: SliceEntry, replay: Replay, validate: Callable[[LedgerView], None]
) -> SliceEntry:
    """Change nothing unless the slice is still `entry`, whose quarantine was read. `validate` may raise."""

    def add_replay(view: LedgerView) -> LedgerState:
        if view.get_entry(entry) != entry or view.state.find_swap(entry.partitions):
            return view.state
        validate(view)
        return view.with_updated_entries([replace(entry, replay=replay, replay_count=entry.replay_count + 1)])

    return ledger.update_state(add_replay).get_entry(entry)


def commit_replay(ledger: Ledger, entry: SliceEntry) -> SliceEntry:
    """Make the published rows part of the slice. Only the quarantine then remains to be replaced."""

    def add_rows(current: SliceEntry, replay: Replay) -> SliceEntry:
        batch = current.batch and replace(_merge_batches(current.batch, replay.batch), counts=replay.counts)
        return replace(current, counts=replay.counts, batch=batch, replay=replace(replay, is_committed=True))

    return _update_if_same_replay(ledger, entry, add_rows)


def remove_replay(ledger: Ledger, entry: SliceEntry) -> SliceEntry:
    return _update_if_same_replay(ledger, entry, lambda current, _: replace(current, replay=None))


def _update_if_same_replay(
    ledger: Ledger, entry: SliceEntry, change: Callable[[SliceEntry, Replay], SliceEntry]
) -> SliceEntry:
    def update_entry(view: LedgerView) -> LedgerState:
        if not (replay := (current := view.get_entry(entry)).replay) or replay != entry.replay:
            return view.state
        return set_lease(
            view.with_updated_entries([change(current, replay)]), replay.batch.id if replay.batch else "", None
        )

    return ledger.update_state(update_entry).get_entry(entry)


def _merge_batches(batch: StagedBatch, added: StagedBatch | None) -> StagedBatch:
    if not added or batch.is_empty:
        return added or batch
    return replace(
        batch,
        partitions=tuple(sorted({*batch.partitions, *added.partitions})),
        job_ids=(*batch.job_ids, *added.file_labels),
        file_count=batch.file_count + added.file_count,
        size_bytes=batch.size_bytes + added.size_bytes,
        shared_row_count=batch.shared_row_count and batch.shared_row_count + added.counts.written,
    )
