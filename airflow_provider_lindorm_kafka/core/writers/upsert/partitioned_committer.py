"""Commits upserts to a partitioned Parquet table. Only the partitions that gain or lose a row are rewritten.

A version has the rows that it changes, and all delete markers. One compare-and-set registers it together with a
`PartitionSwap` of the rewritten partitions, which any run can finish. The next version is computed only after that, so
it reads each key once, although a row that moves is briefly in both partitions or in neither.

If the swap is abandoned, because a user has changed the files of a killed run, the same version gets another one.
"""

import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from string.templatelib import Template

from ...errors import (
    LimitExceededError,
    LoadError,
    NonRetryableError,
    RowsMissingError,
    StatementError,
    UntrackedRowsError,
)
from ...ledger import PartitionSwap, RecordCounts, StagedBatch
from ...ledger.upsert_state import TableVersion
from ...ledger.upsert_transitions import get_upsert_state, publish_version, register_version_swap
from ...planning.partition_values import require_storable_partitions
from ...planning.slices import MAX_PARTITIONS
from ...sql.session import Statement, build_write_statement, fetch_value
from ...sql.template import Identifier
from ...sql.types import RESERVED_PREFIX, build_definitions
from ...tables import PartitionManager, PartitionValues
from ...tables.files import build_glob, try_drop_table
from ..orphans import list_working_tables
from ..staging import create_staging_table, get_staging_table, record_files
from ..swap import PartitionSwapper
from .parquet_committer import ParquetCommitter, define_version
from .partition_input import PartitionReader
from .protocols import ChangeSet
from .row_layout import DELETE_MARKER, NEW_CHANGES, POSITION, RowLayout
from .version_files import (
    CONTENT,
    DELETES,
    MARKERS,
    ROOT_NAME,
    ROWS,
    TableFiles,
    find_other_versions,
    get_version_table,
    inspect_table_files,
    list_version_files,
)
from .version_input import VersionInput, create_parquet_view, describe_missing_files, select_no_rows

_VERSION_VIEW = Identifier(f"{RESERVED_PREFIX}version")

type VersionWriter = Callable[[TableVersion | None, TableVersion, PartitionReader], set[PartitionValues] | None]
"""Writes the files of the second version. Returns the partitions that have the changed keys, if those are known."""


class PartitionedParquetCommitter(ParquetCommitter):
    """A version's ROWS and DELETES are its changes, and its MARKERS are the deletes of earlier versions."""

    @property
    def _partition(self) -> PartitionValues:
        """The value of `TableVersion.partition`."""
        return ()

    def explain_changes(self, changes: ChangeSet) -> list[Template | Statement]:
        """The view of the stored rows is empty, because only a load finds the partitions that it reads."""
        layout, reader = changes.layout, PartitionReader(self.session, self.table, changes.layout)
        version = define_version(self._read_version(), VersionInput(self.table.location or "<table location>"))
        insert = self._build_version_insert(version, changes, reader.read_rows(()), select_no_rows(layout.columns))
        return [reader.select_key_partitions(NEW_CHANGES), *self.build_version_ddl(version, layout), insert]

    def read_all_rows(self, layout: RowLayout) -> tuple[TableVersion | None, Template, Template]:
        version = self._publish_version(layout)
        reader = PartitionReader(self.session, self.table.require_same_columns(self.session), layout)
        markers = self._read_markers(version, reader, layout)
        return version, reader.read_rows(reader.find_key_partitions(None)), markers

    def _try_update(self, layout: RowLayout, changes: ChangeSet | None) -> TableFiles | None:
        return self._try_commit(layout, partial(self._write_changes, changes) if changes else None)

    def _try_commit(self, layout: RowLayout, write: VersionWriter | None) -> TableFiles | None:
        version = self._publish_version(layout)
        if write and not self._register_version(version, layout, write):
            return None
        files = inspect_table_files(self.session, self.table, self._publish_version(layout) if write else version)
        self._drop_unused_tables(files)
        return files

    def _publish_version(self, layout: RowLayout) -> TableVersion | None:
        """Finish the swap of the registered version, whichever run registered it, and return that version."""
        swapper = PartitionSwapper(self.table, self.ledger, self.session, self.writes)
        for _ in range(self.MAX_CONFLICTS):
            if not (version := self._read_version()) or version.row_count is not None:
                return version
            if not (swap := self.ledger.cached_state.get_swap(version.swap_id)):
                self._register_version(version, layout, None)
                continue
            lease = self.ledger.cached_state.leases.get(swap.id)
            if swapper.apply_swap(swap, is_resumed=not lease or lease.run_id != self.ledger.run_id) is None:
                self.ledger.remove_swap(swap.id)
                continue
            self.session.execute(t"REFRESH TABLE {self.table.name}")
            row_count = t"SELECT count(*) FROM {self.table.name}"
            if version.partition:
                row_count += t" WHERE {PartitionManager(self.session, self.table).build_filter([version.partition])}"
            publish_version(self.ledger, version, fetch_value(self.session, row_count))
        raise self.build_conflict_error()

    def _register_version(self, previous: TableVersion | None, layout: RowLayout, write: VersionWriter | None) -> bool:
        """Register the next version or, without `write`, a new swap for `previous`. Return False after a conflict."""
        # This must follow the ledger's read, or the rewrite could drop a column that a concurrent run added and filled.
        reader = PartitionReader(self.session, self.table.require_same_columns(self.session), layout)
        new = replace(define_version(previous, VersionInput(reader.table.location)), partition=self._partition)
        base = previous if previous and not write else new
        version = replace(base, swap_id=base.id + uuid.uuid4().hex[:8])

        def discard_files() -> None:
            try_drop_table(self.session, get_staging_table(self.ledger, version.swap_id))
            if write:
                self._discard_version(version)

        try:
            sources = write(previous, version, reader) if write else None
            rows, marker_file_count = self._read_version_rows(reader, layout, version)
            swap = self._stage_partitions(version, reader, layout, rows, sources)
        except BaseException as error:
            discard_files()
            # A concurrent run that registers a version removes the files that this one was reading.
            if isinstance(error, StatementError | NonRetryableError) and self._read_version() != previous:
                return False
            raise
        self.writes.record_write()  # from here on, any run may swap the version in
        row_count = None if swap else (previous and previous.row_count) or 0
        version = replace(version, marker_file_count=marker_file_count, row_count=row_count)
        if (stored := register_version_swap(self.ledger, previous, version, swap)) and stored.id == version.id:
            return True
        discard_files()  # if a later version is registered, this one may have been too. Applying it again is harmless
        return False

    def _write_changes(
        self, changes: ChangeSet, previous: TableVersion | None, version: TableVersion, reader: PartitionReader
    ) -> set[PartitionValues] | None:
        layout = changes.layout
        reads_all_rows = changes.affects_other_keys(get_upsert_state(self.ledger.cached_state))
        markers = self._read_markers(previous, reader, layout)
        partitions = reader.find_key_partitions(None if reads_all_rows else NEW_CHANGES)
        for statement in self.build_version_ddl(version, layout):
            self.session.execute(statement)
        self.session.execute(self._build_version_insert(version, changes, reader.read_rows(partitions), markers))
        return None if reads_all_rows else partitions

    def _build_version_insert(
        self, version: TableVersion, changes: ChangeSet, rows: Template, markers: Template
    ) -> Statement:
        columns = changes.layout.columns
        stored_rows = t"SELECT {columns}, false AS {DELETE_MARKER} FROM ({rows})"
        stored_rows += t" UNION ALL SELECT {columns}, true FROM ({markers})"
        queries = changes.build_queries(get_upsert_state(self.ledger.cached_state), stored_rows)
        return build_write_statement(
            t"INSERT INTO TABLE {get_version_table(self.ledger.name, version.name)} "
            t"SELECT {columns}, IF({DELETE_MARKER}, {DELETES}, {ROWS}) FROM ({queries.changed_rows}) UNION ALL "
            t"SELECT {columns}, {MARKERS} FROM ({queries.unchanged_rows}) WHERE {DELETE_MARKER}"
        )

    def _read_markers(self, version: TableVersion | None, reader: PartitionReader, layout: RowLayout) -> Template:
        if not (version := version or self._find_unregistered_version()):
            return select_no_rows([*layout.columns, CONTENT])
        rows, file_count = self._read_version_rows(reader, layout, version)
        if file_count < version.marker_file_count:
            # INSERT OVERWRITE deletes the versions, but also the position of each row.
            table_rows = reader.read_rows(reader.find_key_partitions(None))
            if self.session.execute(t"{table_rows} WHERE {POSITION} IS NOT NULL LIMIT 1"):
                raise RowsMissingError(*describe_missing_files(self.table, f"{version.root}/{version.name}"))
        return t"{rows} WHERE {CONTENT} != {ROWS}"

    def _find_unregistered_version(self) -> TableVersion | None:
        """Return the newest version that a lost ledger has left."""
        files = inspect_table_files(self.session, self.table, None)
        versions = [item for item in find_other_versions(self.session, self.ledger.name, files) if not item.table]
        newest = max(versions, key=lambda item: item.number, default=None)
        return TableVersion(newest.number, newest.id, files.root, files.base_location) if newest else None

    def _read_version_rows(
        self, reader: PartitionReader, layout: RowLayout, version: TableVersion
    ) -> tuple[Template, int]:
        """Return a query for `layout.columns` and CONTENT, and the number of files that have delete markers."""
        columns = [*layout.columns, CONTENT]
        # RENAME TO moves the versions with the table's directory, and SET LOCATION does not.
        for root in dict.fromkeys([f"{reader.table.location}/{ROOT_NAME}", version.root]):
            if listing := list_version_files(self.session, root, version.name):
                options = {"path": build_glob(f"{root}/{version.name}")}
                create_parquet_view(self.session, _VERSION_VIEW, columns, options)
                marker_file_count = len(listing[version.name, MARKERS]) + len(listing[version.name, DELETES])
                return t"SELECT {columns} FROM {_VERSION_VIEW}", marker_file_count
        return t"SELECT * FROM ({select_no_rows(columns)})", 0

    def _stage_partitions(
        self,
        version: TableVersion,
        reader: PartitionReader,
        layout: RowLayout,
        version_rows: Template,
        sources: set[PartitionValues] | None,
    ) -> PartitionSwap | None:
        """Write all rows of the partitions that change, if there are any.

        :param sources: the partitions that have a changed key. None to search for them
        """
        session, table, swap_id = self.session, reader.table, version.swap_id
        keys, new_rows = t"({version_rows} WHERE {CONTENT} != {MARKERS})", t"{version_rows} WHERE {CONTENT} = {ROWS}"
        if version.partition:
            destinations, partitions = {version.partition}, [version.partition]
            reader.list_partitions(partitions)
            kept_rows = select_no_rows(layout.columns)
        else:
            destinations = self._find_destinations(reader, new_rows)
            sources = reader.find_key_partitions(keys) if sources is None else sources
            if not (partitions := sorted(sources | destinations)):
                return None
            kept_rows = reader.join_keys(reader.read_rows(partitions), t"ANTI", keys)
        self._require_new_partitions(reader, destinations - reader.descriptions.keys())

        staging = create_staging_table(session, self.ledger, swap_id, table)
        hidden_columns = [column for column in layout.columns if column not in layout.table_columns]
        session.execute(t"ALTER TABLE {staging.name} ADD COLUMNS ({build_definitions(hidden_columns)})")
        columns = [*table.columns, *hidden_columns, *table.partition_columns]
        session.execute(
            build_write_statement(
                t"INSERT INTO TABLE {staging.name} SELECT /*+ REBALANCE({table.partition_columns}) */ * "
                t"FROM (SELECT {columns} FROM ({kept_rows}) UNION ALL SELECT {columns} FROM ({new_rows}))"
            )
        )
        counts = RecordCounts(written=fetch_value(session, t"SELECT count(*) FROM {staging.name}"))
        batch = record_files(session, StagedBatch(swap_id, counts, directory=staging.location))
        superseded_files = tuple(reader.list_own_files(partitions))
        return PartitionSwap(swap_id, tuple(partitions), (batch,), superseded_files, is_upsert=True)

    def _find_destinations(self, reader: PartitionReader, rows: Template) -> set[PartitionValues]:
        destinations = set(self.session.execute(t"{reader.select_partitions(rows)} LIMIT {MAX_PARTITIONS + 1}"))
        if len(destinations) > MAX_PARTITIONS:
            raise LimitExceededError(
                f"The changed rows belong to more than {MAX_PARTITIONS:,} partitions of {self.table.name}.",
                "Load into a table that is partitioned by a field with fewer values, or by a larger time unit.",
            )
        return destinations

    def _require_new_partitions(self, reader: PartitionReader, partitions: Collection[PartitionValues]) -> None:
        require_storable_partitions(self.session, reader.table, self.ledger, partitions)
        if occupied := PartitionManager(self.session, reader.table).find_occupied(partitions):
            raise UntrackedRowsError(
                f"{self.table.format_partition_label(min(occupied))} is not in the metastore, but its directory has "
                "files, whose rows would reappear.",
                "Delete that directory or, to keep its rows, run ALTER TABLE ADD PARTITION.",
            )

    def _drop_unused_tables(self, files: TableFiles) -> None:
        """Drop the working tables that killed runs have left for the published version and for older ones."""
        with suppress(LoadError):  # the rows are loaded, and the next load tries again
            if files.version and (tables := list_working_tables(self.session, self.ledger)):
                others = find_other_versions(self.session, self.ledger.name, files)
                version_ids = (files.version.id, *(version.id for version in others if version.is_outdated))
                for table, batch_id in tables.items():
                    if batch_id.startswith(version_ids):
                        try_drop_table(self.session, table)
