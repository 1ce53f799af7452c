"""Compacts the partitions of a range on request."""

from contextlib import suppress
from typing import Any

from ..errors import TableNotFoundError, TopicNotLoadedError, UnsupportedTableError
from ..formats.decoder import DATE_SETTINGS
from ..sql.session import apply_settings
from ..window import Window
from ..writers.append.inventory import collect_partitions
from ..writers.compaction import Compactor
from ..writers.compaction.iceberg import expire_own_snapshots
from .context import TableContext


def compact_tables(context: TableContext, window: Window) -> list[dict[str, Any]]:
    """Return the report of the table or, for a routing table, of each table of its task that still exists."""
    if not (state := context.ledger.read_state().state).routed_tables:
        return [_compact_table(context, window)]
    reports = []
    for name in state.loaded_tables:
        with suppress(TableNotFoundError, TopicNotLoadedError):
            reports.append(_compact_table(context.open_other(name), window))
    return reports


def _compact_table(context: TableContext, window: Window) -> dict[str, Any]:
    """Compact the partitions to which the slices of `window` have appended rows."""
    session, ledger, view = context.session, context.ledger, context.ledger.read_state()
    table = context.with_loaded_partition_columns(view.state).table
    entries = [entry for entry in view.find_overlapping(context.get_topics(view.state), window) if entry.batch]
    compactor = Compactor(table, ledger, session)
    if not compactor.keeps_row_order:
        raise UnsupportedTableError(
            f"{table.name} has SORTED BY, so the rows of a slice could not be found again in a compacted file.",
            "Load whole partitions, which are overwritten instead of appended to, or use a table without SORTED BY.",
        )
    user_settings = context.connection.user_settings
    apply_settings(session, {key: value for key, value in DATE_SETTINGS.items() if key not in user_settings})
    compactor.finish_compactions()
    # Slices from before a change of Iceberg's partition spec have other partition columns.
    compactor.compact_partitions(key for key in collect_partitions(entries) if len(key) == len(table.partition_columns))
    if table.is_iceberg:
        expire_own_snapshots(session, table, ledger)
    return {
        "table": str(table.name),
        "partitions": list(map(table.format_partition, sorted(compactor.result.partitions))),
        "files_replaced": compactor.result.replaced_file_count,
        "files_written": compactor.result.new_file_count,
    }
