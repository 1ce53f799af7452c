"""Compares the counts of committed slices with the contents of the table and its quarantine."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..errors import format_count, format_list
from ..ledger import LedgerView, SliceEntry, SliceKey
from ..ledger.upsert_state import TableVersion, UpsertState
from ..ledger.upsert_transitions import get_upsert_state
from ..planning.backlog import find_loaded_windows
from ..sql.session import fetch_value
from ..tables import PartitionValues, TableMetadata, create_partition_manager
from ..window import Window
from ..writers.append.inventory import FileInventory, collect_partitions, group_by_shared_partitions, sum_written_rows
from ..writers.quarantine import Quarantine
from ..writers.upsert.key_state import IS_REMOVED, KeyState
from ..writers.upsert.row_layout import DELETE_MARKER, POSITION
from ..writers.upsert.snapshot_writer import count_state_rows
from ..writers.upsert.version_files import (
    ROWS,
    get_legacy_directory,
    inspect_table_files,
    is_legacy_location,
    is_legacy_version,
    list_data_files,
)
from .context import TableContext

type RowCounts = dict[PartitionValues, int]


@dataclass(frozen=True)
class Discrepancy:
    """A difference between the ledger and the table. Loading `entries` again repairs it, after any `manual_step`."""

    kind: str
    message: str
    entries: Sequence[SliceEntry]
    manual_step: str = ""


def reconcile_counts(context: TableContext, view: LedgerView, entries: Sequence[SliceEntry]) -> list[Discrepancy]:
    """Count the table and the quarantine with one Spark job each. List files only where counts are inconclusive."""
    committed = [entry for entry in entries if entry.is_committed and not entry.replay]
    if view.state.snapshots:
        return [*_check_newest_snapshot(context, view, committed), *_check_quarantine(context, committed)]
    if view.state.upsert:
        return [*_check_upsert_table(context, view.state.upsert, committed), *_check_quarantine(context, committed)]
    # Slices from before a change of Iceberg's partition spec have other partition columns.
    column_count = len(context.table.partition_columns)
    countable = [entry for entry in committed if all(len(values) == column_count for values in entry.partitions)]
    groups = group_by_shared_partitions(view, countable)
    row_counts = count_rows(context, {partition for group in groups for partition in collect_partitions(group)})
    audited_keys = {entry.key for entry in countable}
    return [
        *(item for group in groups for item in _check_group(context, group, row_counts, audited_keys)),
        *_check_empty_partitions(context, groups, row_counts),
        *_check_quarantine(context, committed),
    ]


def count_rows(context: TableContext, partitions: Iterable[PartitionValues]) -> RowCounts:
    return create_partition_manager(context.session, context.table).count_rows(set(partitions))


def _check_group(
    context: TableContext, group: Sequence[SliceEntry], row_counts: RowCounts, audited_keys: Container[SliceKey]
) -> Iterator[Discrepancy]:
    """Check the slices that share a set of partitions. Some may be outside the audited window."""
    if any(entry.replay or entry.superseded_files or (entry.batch and entry.batch.is_invalidated) for entry in group):
        return  # it is reported as unfinished, and may have any number of rows
    table, partitions = context.table, sorted(collect_partitions(group))
    audited = [entry for entry in group if entry.key in audited_keys]
    actual_rows, expected_rows = sum(row_counts[partition] for partition in partitions), sum_written_rows(group)
    staged_rows = sum(entry.batch.counts.written for entry in group if entry.batch and not entry.is_committed)
    missing_rows = sum(entry.missing_rows for entry in audited if entry.is_committed)
    has_untracked_rows = any(entry.has_untracked_rows for entry in group)
    is_count_valid = (
        not missing_rows
        and expected_rows <= actual_rows
        and (has_untracked_rows or actual_rows <= expected_rows + staged_rows)
    )
    if is_count_valid and not has_untracked_rows:
        return
    label = _format_partitions(table, partitions)
    message = f"{label} has {format_count(actual_rows, 'row')}, and the ledger records {expected_rows:,}."
    if missing_rows:
        message += f" The last comparison with Kafka did not find {format_count(missing_rows, 'row')}."
    if group[0].is_overwrite or not actual_rows:
        if not is_count_valid and actual_rows:
            yield Discrepancy("altered", message, audited)
        elif not is_count_valid and (non_empty := [entry for entry in audited if sum_written_rows([entry])]):
            yield Discrepancy("dropped", message, non_empty)
        return

    inventory = FileInventory(context.session, table, context.ledger, collect_partitions(audited))
    if incomplete := [
        entry
        for entry in audited
        if entry.batch and not inventory.is_complete(entry) and not inventory.may_be_rewritten(entry)
    ]:
        affected = sorted(collect_partitions(incomplete))
        emptied = [partition for partition in affected if not row_counts[partition]]
        windows = format_list((entry.window for entry in incomplete), 3)
        message = f"{_format_partitions(table, emptied or affected)} is missing files of {windows}."
        yield Discrepancy("dropped" if emptied else "altered", message, incomplete)
    elif not is_count_valid and (affected := sorted({file.partition for file in inventory.find_untracked(partitions)})):
        yield Discrepancy(
            "altered",
            f"{message} An external writer has added files.",
            [entry for entry in group if set(entry.partitions) & set(affected)],
            f"Back up any rows that it added, and empty {format_list(map(table.format_partition, affected))}.",
        )
    elif not is_count_valid and len(audited) == len(group):
        yield Discrepancy("altered", message, audited)


def _check_empty_partitions(
    context: TableContext, groups: Sequence[Sequence[SliceEntry]], row_counts: RowCounts
) -> Iterator[Discrepancy]:
    """Check that the partition of an empty slice exists, because a downstream sensor may wait for it."""
    table = context.table
    if table.is_iceberg or not table.partition_columns:
        return
    empty_groups = {
        group[0].partition: group
        for group in groups
        if not (group[0].is_dynamic or sum_written_rows(group) or row_counts[group[0].partition])
    }
    if not empty_groups:
        return
    registered = create_partition_manager(context.session, table).find_registered(empty_groups)
    for partition in sorted(empty_groups.keys() - registered):
        message = f"{table.format_partition_label(partition)}, which was empty, no longer exists."
        yield Discrepancy("dropped", message, empty_groups[partition])


def _check_upsert_table(
    context: TableContext, upsert: UpsertState, entries: Sequence[SliceEntry]
) -> Iterator[Discrepancy]:
    """Check the table's files or keys. Upserts replace and delete rows, so the slices' counts do not apply."""
    if upsert.version and context.table.partition_columns:
        if upsert.version.row_count is None:
            yield Discrepancy("unfinished", f"{context.table.name} is not at its newest version.", entries[-1:])
        else:
            yield from _check_key_count(context, upsert.version.row_count, entries)
    elif upsert.version:
        yield from _check_version_files(context, upsert.version, entries)
    elif upsert.key_state and context.table.replaces_by_key and entries:
        yield from _check_key_state(context, upsert, entries)
    elif context.table.is_iceberg and sum_written_rows(entries):
        session, keys_table = context.session, context.ledger.iceberg_state_table
        session.execute(t"REFRESH TABLE {keys_table}")
        key_count = fetch_value(session, t"SELECT count(*) FROM {keys_table} WHERE NOT {DELETE_MARKER}")
        yield from _check_key_count(context, key_count, entries)


def _check_newest_snapshot(
    context: TableContext, view: LedgerView, entries: Sequence[SliceEntry]
) -> Iterator[Discrepancy]:
    """Check the partition that the next one copies. Users drop older ones."""
    state, table, version = view.state, context.table, get_upsert_state(view.state).version
    if version and version.row_count is None:
        yield Discrepancy("unfinished", f"{table.name} is not at its newest version.", entries[-1:])
        return
    end_ms = max((window.end_ms for window in find_loaded_windows(state, *state.topics)), default=0)
    newest = {entry.partition for entry in view.find_overlapping(state.topics, Window(end_ms - 1, end_ms))}
    if not (entries := [entry for entry in entries if entry.partition in newest]):
        return
    [partition] = newest
    label = table.format_partition_label(partition)
    if table.is_iceberg:
        expected_rows = count_state_rows(context.session, context.ledger, end_ms - 1)
    elif create_partition_manager(context.session, table).find_registered(newest):
        expected_rows = (version.row_count or 0) if version and version.partition == partition else 0
    else:
        yield Discrepancy("dropped", f"{label}, which is the newest snapshot, no longer exists.", entries)
        return
    if (row_count := count_rows(context, newest)[partition]) < expected_rows:
        message = f"{label} has {format_count(row_count, 'row')}, and the ledger records {expected_rows:,} keys."
        yield Discrepancy("altered" if row_count else "dropped", message, entries)


def _check_key_count(context: TableContext, key_count: int, entries: Sequence[SliceEntry]) -> Iterator[Discrepancy]:
    session, name = context.session, context.table.name
    session.execute(t"REFRESH TABLE {name}")
    if (row_count := fetch_value(session, t"SELECT count(*) FROM {name}")) < key_count:
        message = f"{name} has {format_count(row_count, 'row')}, and the ledger records {key_count:,} keys."
        yield Discrepancy("altered", message, entries)


def _check_key_state(
    context: TableContext, upsert: UpsertState, entries: Sequence[SliceEntry]
) -> Iterator[Discrepancy]:
    """Compare the table with the newest change of each key, where one of `entries` has that change."""
    session, table = context.session, context.table
    key_columns = [column for column in table.columns if column.name.lower() in upsert.primary_key]
    if len(key_columns) < len(upsert.primary_key):
        message = f"{table.name} lacks a column of primary_key={list(upsert.primary_key)}."
        yield Discrepancy("altered", message, [], context.commands.format_command("reset"))
        return
    state = KeyState(session, table, context.ledger, key_columns, upsert.key_state)
    columns = [*table.columns, POSITION, DELETE_MARKER, IS_REMOVED]
    bounds = sorted({time_ms for entry in entries for time_ms in (entry.window.start_ms, entry.window.end_ms)})
    is_audited = t"{POSITION}.time >= {bounds[0]} AND {POSITION}.time < {bounds[-1]}"
    start_ms = t"array_max(filter(array({bounds}), bound -> bound <= {POSITION}.time))"
    session.execute(t"REFRESH TABLE {table.name}")
    mismatches = state.select_mismatches(columns, is_audited, checks_others=False)
    rows = session.execute(t"SELECT {POSITION}.topic, {start_ms}, count(*) FROM ({mismatches}) GROUP BY 1, 2")
    for entry in entries:
        times = range(entry.window.start_ms, entry.window.end_ms)
        if row_count := sum(count for topic, time_ms, count in rows if topic in entry.topics and time_ms in times):
            message = f"{table.name} lacks or has changed {format_count(row_count, 'row')} of {entry.window}."
            yield Discrepancy("altered", message, [entry])


def _check_version_files(
    context: TableContext, version: TableVersion, entries: Sequence[SliceEntry]
) -> Iterator[Discrepancy]:
    """Compare the files of a Parquet upsert table with its registered version."""
    name, files = context.table.name, inspect_table_files(context.session, context.table, version)
    if is_legacy_version(version):
        directory = get_legacy_directory(version)
        is_outdated = is_legacy_location(files.location) and files.location != directory
        file_count = len(list_data_files(context.session, directory))
    else:
        directory = files.get_directory(ROWS)
        is_outdated = files.needs_swap or files.location != files.base_location
        file_count = len(files.row_files & files.base_files)
    message = f"{name} has {file_count:,} of its {version.file_count:,} files."
    if is_outdated:
        yield Discrepancy("unfinished", f"{name} is not at its newest version.", entries[-1:])
    elif file_count != version.file_count and file_count:
        yield Discrepancy("altered", message, [], f"Restore the files from {directory} or from a backup.")
    elif file_count != version.file_count:
        yield Discrepancy("altered", message, entries)


def _check_quarantine(context: TableContext, entries: Sequence[SliceEntry]) -> Iterator[Discrepancy]:
    if not (entries := [entry for entry in entries if entry.counts and entry.counts.rejected]):
        return
    quarantine = Quarantine(context.session, context.table, context.ledger)
    for entry, record_count in zip(entries, quarantine.count_records(entries), strict=True):
        if entry.counts and record_count != entry.counts.rejected:
            records = f"{format_count(record_count, 'bad record')} of {entry.window}"
            yield Discrepancy("quarantine", f"{quarantine.name} has {records}, not {entry.counts.rejected:,}.", [entry])


def _format_partitions(table: TableMetadata, partitions: Sequence[PartitionValues]) -> str:
    if len(partitions) == 1:
        return table.format_partition_label(partitions[0])
    return f"The set of partitions {format_list(map(table.format_partition, partitions), 3)} of {table.name}"
