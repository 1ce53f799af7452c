"""The ledger transitions of a compaction. Its swap is tentative until one of them commits or aborts it."""

from collections.abc import Sequence
from dataclasses import replace

from .ledger import Ledger
from .state import LedgerState, PartitionSwap, SliceEntry, StagedBatch
from .view import LedgerView

type BatchUpdates = Sequence[tuple[SliceEntry, StagedBatch]]
"""Each entry as the compaction has read it, and its batch afterwards."""


def decide_compaction(ledger: Ledger, swap_id: str, updates: BatchUpdates) -> PartitionSwap | None:
    """Commit `updates`. If there are none or a batch has changed, abort by invalidating the swap's own batch."""

    def decide_swap(view: LedgerView) -> LedgerState:
        if not ((swap := view.state.get_swap(swap_id)) and swap.is_tentative):
            return view.state
        state, decided = view.state, replace(swap, is_tentative=False)
        if updates and all(
            (current := view.get_entry(entry)).batch == entry.batch and not current.replay for entry, _ in updates
        ):
            changed = {entry.key: replace(view.get_entry(entry), batch=batch) for entry, batch in updates}
            # The order of the entries shows which mapping was used last.
            recent = [changed.pop(entry.key, entry) for entry in state.entries]
            state = replace(state, entries=(*changed.values(), *recent))
        else:
            decided = replace(decided, batches=tuple(replace(batch, is_invalidated=True) for batch in swap.batches))
        return replace(state, swaps=tuple(decided if other is swap else other for other in state.swaps))

    return ledger.update_state(decide_swap).state.get_swap(swap_id)


def reset_growth(ledger: Ledger) -> bool:
    """Start to count the growth again. Return False if a concurrent run has done so, and therefore compacts."""
    batch_count, is_first = ledger.cached_state.growth.batch_count, False

    def reset_counts(view: LedgerView) -> LedgerState:
        nonlocal is_first
        if view.state.growth.batch_count < batch_count:
            return view.state
        is_first = True
        return replace(view.state, growth=replace(view.state.growth, batch_count=0, size_bytes=0))

    ledger.update_state(reset_counts)
    return is_first
