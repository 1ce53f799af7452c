"""Finds the time in which a routed table has no slice because its route had no records."""

from collections.abc import Callable

from ..ledger import Ledger, LedgerState, LedgerView
from ..planning.backlog import get_loaded_until
from ..planning.completeness import ALL_TIME, add_exempt_windows, find_covered_windows
from ..sql.session import SqlSession
from ..sql.template import TableName
from ..window import Window, subtract_windows
from .routing_table import list_route_counts, open_routing_table


def read_routing_ledger(session: SqlSession, database: TableName, name: str) -> LedgerView:
    return Ledger(session, open_routing_table(session, TableName.parse(name)), database).read_state()


def add_idle_time(
    view: LedgerView, read_ledger: Callable[[str], LedgerView], since_ms: int = ALL_TIME.end_ms
) -> LedgerState:
    """Return the table's state with its idle time since `since_ms` or its first slice, whichever is earlier."""
    state, extent = view.state, view.state.get_extent(*view.state.topics) or ALL_TIME
    settings = (topic.settings for topic in state.topics.values())
    for name in {item.route.routing_table for item in settings if item and item.route}:
        state = add_exempt_windows(state, find_idle_windows(read_ledger(name), view, min(since_ms, extent.start_ms)))
    return state


def find_idle_windows(routing_view: LedgerView, view: LedgerView, since_ms: int) -> dict[str, list[Window]]:
    """Return the idle time by topic. Only the gaps of the table's `view` are looked up, so few pages are read."""
    state, idle = view.state, {}
    for topic, stored in state.topics.items():
        if not (selection := stored.settings and stored.settings.route):
            continue
        scope = Window(since_ms, ALL_TIME.end_ms)
        if state.snapshots:  # a partition without records must still be copied, which a later slice proves
            scope = Window(max(since_ms, state.snapshots.start_ms), get_loaded_until(state, topic) or 0)
        deferred = (item.window for item in routing_view.state.deferred_slices if item.routes.keys() & selection.values)
        gaps = subtract_windows([scope], [*find_covered_windows(state, *state.list_peers(topic)), *deferred])
        counts = (item for gap in gaps for item in list_route_counts(lambda _: routing_view, view, topic, gap))
        idle[topic] = [entry.window for entry, row_count, record_count in counts if not (row_count or record_count)]
    return idle
