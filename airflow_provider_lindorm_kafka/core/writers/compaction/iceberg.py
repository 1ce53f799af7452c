"""Compaction and snapshot expiry with Iceberg's own procedures."""

from collections import defaultdict
from collections.abc import Collection
from string.templatelib import Template

from ...ledger import Ledger
from ...sql.session import SqlSession, get_catalog
from ...sql.template import Identifier, TableName, render_sql
from ...tables import PartitionValues, TableMetadata, create_partition_manager
from ...tables.iceberg import execute_commit, retry_on_conflict
from ..quarantine import find_table, get_owner
from . import selection


def rewrite_data_files(
    session: SqlSession, table: TableMetadata, partitions: Collection[PartitionValues], *, is_growing: bool
) -> tuple[list[PartitionValues], int, int]:
    """Return the rewritten partitions, and the numbers of replaced and of new files."""
    manager, columns = create_partition_manager(session, table), table.partition_columns
    is_partitioned = table.description.partition_columns or table.description.transforms
    bucket = t"to_json(`partition`)" if is_partitioned else t"''"
    values = [t"`partition`.{column} AS {column}" for column in columns]
    fields = [t"struct(file_size_in_bytes, {bucket}) AS lindorm_kafka_file", *values]
    manager.refresh_files()
    files = defaultdict(list)
    for size_bytes, bucket_key, *partition in session.execute(
        t"SELECT {[t'lindorm_kafka_file.*', *columns]} FROM (SELECT {fields} FROM {table.name}.files "
        t"WHERE content = 0) WHERE {manager.build_filter(partitions)}"
    ):
        files[tuple(map(str, partition))].append(selection.FileSize(size_bytes, bucket_key))
    largest_bytes = {
        partition: max(sizes[index].size_bytes for group in groups for index in group)
        for partition, sizes in files.items()
        if (groups := selection.group_small_files(sizes, is_growing=is_growing))
    }
    if not largest_bytes:
        return [], 0, 0
    options = {
        "target-file-size-bytes": selection.TARGET_FILE_BYTES,
        "min-file-size-bytes": max(largest_bytes.values()) + 1,
        "max-file-size-bytes": 2**40,  # large files are not split
        "min-input-files": 2,
    }
    arguments = t"options => map({[str(item) for pair in options.items() for item in pair]})"
    if columns:
        arguments += t", where => {render_sql(manager.build_filter(largest_bytes))}"
    call = _build_call(session, table.name, t"rewrite_data_files", arguments)
    [(replaced_count, added_count, *_)] = retry_on_conflict(lambda: session.execute(call))
    return sorted(largest_bytes) if replaced_count else [], replaced_count, added_count


def expire_own_snapshots(session: SqlSession, table: TableMetadata, ledger: Ledger) -> None:
    """Apply the retention of the upsert state table and of the quarantine, which is five days by default.

    The target's snapshots are the user's history, and a staged one may have the only copy of a slice.
    """
    state = ledger.cached_state
    names = [ledger.iceberg_state_table] if state.upsert and find_table(session, ledger.iceberg_state_table) else []
    quarantine = find_table(session, table.quarantine_name) if state.quarantine else None
    if quarantine and quarantine.is_iceberg and get_owner(quarantine) == ledger.name.parts[-1]:
        names.append(quarantine.name)
    for name in names:
        execute_commit(session, _build_call(session, name, t"expire_snapshots", t"retain_last => 1"))


def _build_call(session: SqlSession, table: TableName, procedure: Template, arguments: Template) -> Template:
    return t"CALL {Identifier(get_catalog(session, table))}.system.{procedure}(table => {table.sql}, {arguments})"
