"""Keeps the changes of unrelated source tables from mixing in a table that stores every change."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ...formats.cdc.source_checks import has_match, require_matching_table
from ...formats.columns import CHANGE_FIELDS
from ...ledger import Ledger, LedgerState, LedgerView
from ...ledger.upsert_state import UpsertState
from ...ledger.upsert_transitions import pin_topic_source
from ...pipeline import ScanExecution
from ...pipeline.change_cache import cache_changes


@contextmanager
def open_changes(execution: ScanExecution, ledger: Ledger) -> Iterator[None]:
    """Cache the changes of a change log and check their source tables. Do nothing for another format."""
    if not (change_log := execution.pipeline.change_log) or not execution.scan.offset_count:
        yield
        return
    options, table = change_log.options, execution.pipeline.table.name
    with cache_changes(execution) as sources:

        def register_sources(view: LedgerView) -> LedgerState:
            state = view.state
            if options.tables:
                require_matching_table(options, sources, lambda: view.state.matched_tables == options.tables)
                return replace(state, matched_tables=options.tables) if has_match(sources) else state
            if CHANGE_FIELDS["table"] not in change_log.change_members:  # otherwise a reader can tell them apart
                for source in (source for source in sources if source.table and source.has_rows):
                    pinned = pin_topic_source(UpsertState(sources=state.sources), table, source.topic, source.table)
                    state = replace(state, sources=pinned.sources)
            return state

        if register_sources(view := ledger.get_cached_state()) != view.state:
            ledger.update_state(register_sources)
        yield
