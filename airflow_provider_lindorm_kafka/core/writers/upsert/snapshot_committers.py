"""Commits one partition of mode="snapshot", with the protocols of the committers that these extend."""

from dataclasses import dataclass
from functools import partial
from string.templatelib import Template

from ...errors import ConcurrentModificationError
from ...ledger.upsert_state import TableVersion, UpsertState
from ...ledger.upsert_transitions import get_upsert_state
from ...sql.session import Statement, build_write_statement
from ...tables import PartitionValues, TableMetadata, create_partition_manager
from ...tables.iceberg import execute_commit
from ...tables.partitions import build_partition_literal
from .iceberg_committer import IcebergCommitter, build_merge_actions
from .parquet_committer import define_version
from .partition_input import PartitionReader
from .partitioned_committer import PartitionedParquetCommitter
from .protocols import ChangeSet
from .row_layout import DELETE_MARKER, ROW_NUMBER, RowLayout
from .snapshot_rows import SNAPSHOT_START, SnapshotWrite
from .version_files import CONTENT, DELETES, MARKERS, ROWS, TableFiles, get_version_table
from .version_input import VersionInput, select_no_rows


@dataclass(frozen=True)
class ParquetSnapshotCommitter(PartitionedParquetCommitter):
    """A version's ROWS are the whole partition. A delete marker is not copied: it also applies to later partitions."""

    write: SnapshotWrite

    @property
    def _partition(self) -> PartitionValues:
        return self.write.snapshot.partition

    @property
    def _layout(self) -> RowLayout:
        return self.write.extend_layout(self.table.partition_columns)

    def apply_changes(self, changes: ChangeSet | None) -> None:
        self._update_table(self._layout, changes)

    def explain_changes(self, changes: ChangeSet | None) -> list[Template | Statement]:
        version = define_version(self._read_version(), VersionInput(self.table.location or "<table location>"))
        rows = select_no_rows([*self._layout.columns, CONTENT])
        return [
            *self.build_version_ddl(version, self._layout),
            self._build_snapshot_insert(version, changes, rows, rows),
        ]

    def _try_update(self, layout: RowLayout, changes: ChangeSet | None) -> TableFiles | None:
        return self._try_commit(layout, partial(self._write_snapshot, changes))

    def _write_snapshot(
        self, changes: ChangeSet | None, previous: TableVersion | None, version: TableVersion, reader: PartitionReader
    ) -> None:
        copied = [self.write.source.partition] if self.write.source else []
        markers, rows = self._read_markers(previous, reader, self._layout), reader.read_rows([self._partition, *copied])
        for partition in copied - reader.descriptions.keys():
            label = self.table.format_partition_label(partition)
            raise ConcurrentModificationError(f"{label} was dropped during the load.", "Run the task again.")
        for statement in self.build_version_ddl(version, self._layout):
            self.session.execute(statement)
        self.session.execute(self._build_snapshot_insert(version, changes, rows, markers))

    def _build_snapshot_insert(
        self, version: TableVersion, changes: ChangeSet | None, rows: Template, markers: Template
    ) -> Statement:
        write, columns, start_ms = self.write, self.write.layout.columns, self.write.start_ms
        is_own = create_partition_manager(self.session, self.table).build_filter([self._partition])
        source_ms = write.source.window.start_ms if write.source else 0
        group = t"PARTITION BY {write.layout.key_columns}, greatest({SNAPSHOT_START}, {write.prune_ms})"
        markers = (
            t"SELECT * FROM (SELECT *, row_number() OVER ({group} ORDER BY {SNAPSHOT_START} DESC, "
            t"{CONTENT} = {DELETES} DESC) AS {ROW_NUMBER} FROM ({markers})) "
            t"WHERE {ROW_NUMBER} = 1 AND ({SNAPSHOT_START} != {start_ms} OR {write.keeps_row})"
        )
        sources = [
            t"SELECT {columns}, false AS {DELETE_MARKER}, IF({is_own}, {start_ms}, {source_ms}) AS {SNAPSHOT_START} "
            t"FROM ({rows})",
            t"SELECT {columns}, true, {SNAPSHOT_START} FROM ({markers}) WHERE {SNAPSHOT_START} <= {start_ms}",
        ]
        queries = write.build_queries(changes, get_upsert_state(self.ledger.cached_state), sources)
        constants = _build_constants(self.table, write)
        return build_write_statement(
            t"INSERT INTO TABLE {get_version_table(self.ledger.name, version.name)} "
            t"SELECT {self._layout.columns}, IF({DELETE_MARKER}, {DELETES}, {ROWS}) FROM (SELECT *, {constants} FROM ("
            t"SELECT {columns}, {DELETE_MARKER} FROM ({queries.changed_rows}) UNION ALL "
            t"SELECT {columns}, false FROM ({queries.unchanged_rows}) WHERE NOT {DELETE_MARKER})) "
            t"UNION ALL SELECT {self._layout.columns}, {MARKERS} FROM ({markers})"
        )


@dataclass(frozen=True)
class IcebergSnapshotCommitter(IcebergCommitter):
    """The state table has the rows and the delete markers of each partition that can still be written."""

    write: SnapshotWrite

    def _build_state_partitioning(self) -> Template:
        return t" PARTITIONED BY ({SNAPSHOT_START})"

    def apply_changes(self, changes: ChangeSet | None) -> None:
        write = self.write
        self._merge_changes(
            write.extend_layout(), partial(self._build_snapshot_merge, changes), lambda _: self._build_partition_merge()
        )
        if write.is_copy and write.prune_ms:
            execute_commit(self.session, t"DELETE FROM {self._state_table} WHERE {SNAPSHOT_START} < {write.prune_ms}")
        self._expire_state_snapshots()

    def explain_changes(self, changes: ChangeSet | None) -> list[Template | Statement]:
        state = get_upsert_state(self.ledger.cached_state)
        return [*self._plan_state_ddl(self.write.extend_layout()), self._build_snapshot_merge(changes, state)]

    def _build_snapshot_merge(self, changes: ChangeSet | None, state: UpsertState) -> Statement:
        write, layout = self.write, self.write.layout
        columns, own_state = [*layout.columns, DELETE_MARKER, SNAPSHOT_START], self._select_state(write.start_ms)
        untracked = [column if column in layout.table_columns else None for column in layout.columns]
        sources = [
            t"SELECT {columns} FROM ({own_state})",
            t"SELECT {untracked}, false, {write.start_ms} FROM ({self._select_rows(write.snapshot.partition)}) old "
            t"LEFT ANTI JOIN ({own_state}) new ON {layout.join_condition}",
        ]
        if source := write.source:  # its values are read from the table, in which the user may have changed them
            source_state = self._select_state(source.window.start_ms)
            values = [t"{t'old' if column in layout.table_columns else t'new'}.{column}" for column in layout.columns]
            sources += [
                t"SELECT {columns} FROM ({source_state}) WHERE {DELETE_MARKER}",
                t"SELECT {values}, false, {source.window.start_ms} FROM ({self._select_rows(source.partition)}) old "
                t"LEFT JOIN ({source_state} AND NOT {DELETE_MARKER}) new ON {layout.join_condition}",
            ]
        queries = write.build_queries(changes, state, sources)
        rows = t"SELECT {columns[:-1]} FROM ({queries.changed_rows})"
        if write.is_copy:
            rows += t" UNION ALL SELECT {columns[:-1]} FROM ({queries.unchanged_rows})"
        update, insert = build_merge_actions(columns)
        return build_write_statement(
            t"MERGE INTO {self._state_table} old USING (SELECT *, bigint({write.start_ms}) AS {SNAPSHOT_START} "
            t"FROM ({rows})) new ON old.{SNAPSHOT_START} = {write.start_ms} AND {layout.join_condition} "
            t"WHEN MATCHED THEN {update} WHEN NOT MATCHED THEN {insert}"
        )

    def _build_partition_merge(self) -> Statement:
        write, table = self.write, self.table
        *constants, _ = _build_constants(table, write)
        is_own = t""
        for column, value in zip(table.partition_columns, write.snapshot.partition, strict=True):
            is_own += t"old.{column} = {build_partition_literal(column, value)} AND "
        columns = [*table.columns, *table.partition_columns]
        update, insert = build_merge_actions(columns, write.layout.not_null_columns)
        return build_write_statement(
            t"MERGE INTO {table.name} old USING (SELECT *, {constants} FROM ({self._select_state(write.start_ms)})) "
            t"new ON {is_own}{write.layout.join_condition} WHEN MATCHED AND new.{DELETE_MARKER} THEN DELETE "
            t"WHEN MATCHED THEN {update} WHEN NOT MATCHED AND NOT new.{DELETE_MARKER} THEN {insert}"
        )

    def _select_state(self, start_ms: int) -> Template:
        return t"SELECT * FROM {self._state_table} WHERE {SNAPSHOT_START} = {start_ms}"

    def _select_rows(self, partition: PartitionValues) -> Template:
        condition = create_partition_manager(self.session, self.table).build_filter([partition])
        return t"SELECT * FROM {self.table.name} WHERE {condition}"


def _build_constants(table: TableMetadata, write: SnapshotWrite) -> list[Template]:
    """Select the partition columns, and then SNAPSHOT_START."""
    pairs = zip(table.partition_columns, write.snapshot.partition, strict=True)
    constants = [t"{build_partition_literal(column, value)} AS {column}" for column, value in pairs]
    return [*constants, t"bigint({write.start_ms}) AS {SNAPSHOT_START}"]
