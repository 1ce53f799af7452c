"""Announces the partitions of a routed task's tables that time without records has completed."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from ..config import LoadConfig
from ..errors import TableNotFoundError
from ..ledger import Ledger
from ..planning.announcements import Announcer
from ..planning.completeness import find_complete_partitions, get_max_lateness_ms
from ..routing.config import RoutedConfig
from ..routing.idle import find_idle_windows
from ..routing.result import RoutedResult
from ..sql.session import SqlSession
from ..sync.config import SyncConfig
from ..tables import TableMetadata
from .backfill import create_time_layout


def finish_routed_tables(routed: RoutedConfig, total: RoutedResult, session: SqlSession) -> None:
    """Announce with the routing table's final state, which the last of any concurrent runs sees in full."""
    find_idle = partial(find_idle_windows, total.ledger.get_cached_state())

    def finish_table(config: LoadConfig, table: TableMetadata, ledger: Ledger) -> None:
        names, layout = (config.table, table.name), create_time_layout(config)
        Announcer(names, layout, config.timezone, total.window, config.run.event_sink, {}, find_idle).finish_load(
            ledger
        )

    for result in total.results.values():
        finish_table(result.pipeline.config, result.table, result.ledger)
    for config in _list_idle_tables(routed, total):
        with suppress(TableNotFoundError):
            table = TableMetadata.describe(session, config.table)
            ledger = Ledger(session, table, config.connection.ledger_database)
            ledger.read_state()
            finish_table(config, table, ledger)


def _list_idle_tables(routed: RoutedConfig, total: RoutedResult) -> Iterator[LoadConfig]:
    """Yield the tables that a sync has not loaded, if its window may complete a partition of theirs."""
    if not (isinstance(routed, SyncConfig) and routed.base.run.event_sink):
        return
    state = total.ledger.cached_state
    has_lateness = get_max_lateness_ms(state, *state.topics)  # then a window completes earlier partitions
    for name, route in {route.table: route for route in map(routed.rules.find_route, state.source_tables)}.items():
        is_idle = name in state.loaded_tables and name not in total.results
        if not (is_idle and route.get_argument("partition", routed.arguments)):
            continue
        # As in `build_declared_configs`: only the partitioning is used, so any key will do.
        keyed = route.with_overrides(primary_key="id") if routed.needs_source_key(route) else route
        config = routed.build_table_config(keyed, routed.select_route(keyed, total.table.name), routed.base)
        completed = find_complete_partitions(state, create_time_layout(config), [total.window])
        if has_lateness or config.max_lateness_ms or any(completed):
            yield config
