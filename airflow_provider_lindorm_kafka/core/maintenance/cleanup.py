"""Finds and deletes the working tables and directories that killed runs have left."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from ..errors import StatementError
from ..ledger import LedgerState, LedgerView, PartitionSwap
from ..ledger.reference import get_creation_time
from ..sql.session import fetch_value
from ..sql.template import TableName
from ..tables import TableMetadata
from ..tables.files import FileMover, build_glob, build_sibling_name, drop_table, list_files
from ..tables.snapshots import get_snapshot_root
from ..window import HOUR, format_duration, get_time_ms, parse_timestamp
from ..write_tracker import WriteTracker
from ..writers.orphans import find_orphans, list_working_tables
from ..writers.quarantine import find_table
from ..writers.replay import finish_replay
from ..writers.swap import PartitionSwapper
from ..writers.upsert.table_replacement import drop_copy, finish_replacement, list_copies
from ..writers.upsert.version_files import find_other_versions, inspect_table_files, remove_version
from .context import TableContext, inspect_consistently

# Spark skips hidden directories unless a glob names them.
_STAGING_GLOBS = [
    f"{directory}/{contents}"
    for directory in (".spark-staging-*", ".hive-staging*")
    for contents in (
        "*",
        "_temporary/*/*",
        "_temporary/*/_temporary/*",
        "*/_temporary/*/*",
        "*/_temporary/*/_temporary/*",
    )
]
_MAX_WESTERN_OFFSET_MS = 12 * HOUR


@dataclass(frozen=True)
class Orphan:
    """A working table, a directory or a ledger. Without `delete`, it is kept."""

    name: TableName | str
    reason: str
    delete: Callable[[], object] | None = None


def list_orphans(context: TableContext, min_age_ms: int) -> list[Orphan]:
    """List the orphans. One that the ledger cannot prove unused is deletable after `min_age_ms`."""

    def list_all(view: LedgerView) -> list[Orphan]:
        return [
            *_list_unfinished(context, view.state),
            *_list_ledger_versions(context),
            *_list_staging_tables(context, min_age_ms),
            *_list_copies(context, view.state, min_age_ms),
            *_list_versions(context, view.state, min_age_ms),
            *_list_staging_directories(context, min_age_ms),
        ]

    return inspect_consistently(context.ledger.read_state, list_all, lambda _: False)


def delete_orphans(orphans: Iterable[Orphan], list_again: Callable[[], list[Orphan]]) -> dict[str, str]:
    """Return the cause of each failure, by name. DROP TABLE IF EXISTS can fail silently, so a listing decides."""
    causes = {}
    for orphan in orphans:
        if orphan.delete:
            causes[str(orphan.name)] = "it still exists after DROP TABLE."
            try:
                orphan.delete()
            except StatementError as error:
                causes[str(orphan.name)] = error.cause
    remaining = (str(orphan.name) for orphan in (list_again() if causes else ()))
    return {name: causes[name] for name in remaining if name in causes}


def finish_swap(context: TableContext, swap: PartitionSwap) -> None:
    if table := find_table(context.session, context.table.quarantine_name) if swap.is_quarantine else context.table:
        PartitionSwapper(table, context.ledger, context.session, WriteTracker()).apply_swap(swap, is_resumed=True)
    context.ledger.remove_swap(swap.id)


def _list_unfinished(context: TableContext, state: LedgerState) -> Iterator[Orphan]:
    """Finishing such an operation removes its tables and directories."""
    session, table, ledger = context.session, context.table, context.ledger
    reason = "it belongs to an unfinished {}, which is finished first"
    for swap in state.swaps:
        name = get_snapshot_root(table.location, swap.id)
        yield Orphan(name, reason.format("replacement of files"), partial(finish_swap, context, swap))
    if copy_name := state.column_history.replacement:
        finish = partial(finish_replacement, session, ledger, table.name)
        yield Orphan(build_sibling_name(table.name, copy_name), reason.format("widening"), finish)


def _list_ledger_versions(context: TableContext) -> Iterator[Orphan]:
    def drop_versions(count: int) -> None:
        for name in versions[:count]:  # none may be dropped before its predecessors
            drop_table(context.session, name)

    versions = context.ledger.list_orphan_versions()
    for count, name in enumerate(versions, 1):
        yield Orphan(name, "the ledger has a newer version", partial(drop_versions, count))


def _list_staging_tables(context: TableContext, min_age_ms: int) -> Iterator[Orphan]:
    session, ledger = context.session, context.ledger
    tables = list_working_tables(session, ledger)
    view = ledger.read_state()
    entries = view.list_entries() if tables else []
    unused_tables = find_orphans(tables, entries, view.state.swaps)
    entries_by_batch = {entry.batch.id: entry for entry in entries if entry.batch}
    replays = {entry.replay.id: entry for entry in entries if entry.replay}
    replay_batch_ids = {entry.replay.batch.id for entry in entries if entry.replay and entry.replay.batch}
    for table, batch_id in tables.items():
        entry, drop = entries_by_batch.get(batch_id), partial(drop_table, session, table)
        if view.state.get_swap(batch_id) or batch_id in replay_batch_ids:
            continue
        if batch_id in replays:
            target = context.with_loaded_partition_columns(view.state).table
            finish = partial(finish_replay, session, target, ledger, WriteTracker(), replays[batch_id])
            yield Orphan(table, "it belongs to an unfinished replay, which is finished first", finish)
        elif table in unused_tables or (entry and entry.is_committed):
            yield Orphan(table, "its slice is committed", drop)
        elif entry:
            yield Orphan(table, f"it has the rows of {entry.window}, which is unfinished")
        else:
            yield check_age(table, _fetch_creation_ms(context, table), min_age_ms, drop)


def _list_copies(context: TableContext, state: LedgerState, min_age_ms: int) -> Iterator[Orphan]:
    """List the copies with wider column types that no run has registered."""
    if state.upsert and not (context.table.is_iceberg or context.table.is_wide or state.column_history.replacement):
        for name in list_copies(context.session, context.table.name):
            delete = partial(drop_copy, context.session, context.ledger, name)
            yield check_age(name, _fetch_creation_ms(context, name), min_age_ms, delete)


def _list_versions(context: TableContext, state: LedgerState, min_age_ms: int) -> Iterator[Orphan]:
    # This cannot test `state.upsert`, which is lost when a corrupt ledger is reset.
    if context.table.is_iceberg or context.table.is_wide:
        return
    files = inspect_table_files(context.session, context.table, state.upsert.version if state.upsert else None)
    for version in find_other_versions(context.session, context.ledger.name, files):
        name = version.table or version.directory
        delete = partial(remove_version, context.session, context.ledger.name, version.table, version.directory)
        if version.is_in_use:
            yield Orphan(name, "the table is still at this version")
        elif not version.table:
            yield Orphan(name, "the ledger does not have this version", delete)
        elif version.is_outdated:
            yield Orphan(name, "a newer version is registered", delete)
        elif files.version and version.number == files.version.number:
            # It can no longer be registered, but its run may still be writing it.
            yield check_age(version.table, _fetch_creation_ms(context, version.table), min_age_ms, delete)
        else:
            yield Orphan(name, "this version may still be registered")


def _list_staging_directories(context: TableContext, min_age_ms: int) -> Iterator[Orphan]:
    """List Spark's staging directories. It deletes them when a statement is cancelled, but not when it crashes."""
    if context.table.is_iceberg or not (location := context.table.location):
        return
    modified_ms: dict[str, int] = {}
    for file in list_files(context.session, build_glob(location, *_STAGING_GLOBS)):
        for directory in re.findall(r"/(\.(?:spark|hive)-staging[\w.-]*)/", file.path)[-1:]:
            modified_ms[directory] = max(modified_ms.get(directory, 0), file.modified_ms)
    for directory in sorted(modified_ms):
        path = f"{location}/{directory}"
        delete = partial(FileMover(context.session, context.ledger.name).delete_directories, [path])
        yield check_age(path, modified_ms[directory], min_age_ms, delete)


def _fetch_creation_ms(context: TableContext, table: TableName) -> int:
    """Return the latest time at which `table` can have been created."""
    if context.table.is_iceberg:  # DESCRIBE prints no creation time
        first_commit_ms = fetch_value(context.session, t"SELECT unix_millis(min(committed_at)) FROM {table}.snapshots")
        return int(first_commit_ms or get_time_ms())
    description = TableMetadata.describe(context.session, table).description
    # Spark shows its time zone as an abbreviation, which can be ambiguous.
    is_utc = re.search(r"\b(?:UTC|GMT) ", description.details["Created Time"])
    return parse_timestamp("Created Time", get_creation_time(description)) + (0 if is_utc else _MAX_WESTERN_OFFSET_MS)


def check_age(
    name: TableName | str, modified_ms: int, min_age_ms: int, delete: Callable[[], object], subject: str = "it"
) -> Orphan:
    if (age_ms := max(get_time_ms() - modified_ms, 0)) >= min_age_ms:
        return Orphan(name, f"{subject} is {format_duration(age_ms)} old", delete)
    return Orphan(name, f"{subject} is under {format_duration(min_age_ms)} old, and may be in use")
