"""Commits upserts to a Parquet table, which cannot overwrite itself safely: each state is written as a new version.

A version's files have the columns of `RowLayout` after the table's. Readers resolve columns by name and never see them.
`version_files` describes the directories.

During a swap the table reads the version's immutable copy, so that a query sees all old rows or all new rows. Any run
may repeat any step: a file can move only once, and files are deleted by names that no later version uses. A lease keeps
a slow run from setting a location that is outdated by then.
"""

import re
import uuid
from contextlib import suppress
from dataclasses import replace
from string.templatelib import Template
from urllib.parse import urlsplit

from ...errors import (
    ColumnsChangedError,
    ConcurrentModificationError,
    LeaseExpiredError,
    LoadError,
    NonRetryableError,
    StatementError,
    UnsupportedTableError,
)
from ...ledger import LeasedSession, LedgerState, LedgerView
from ...ledger.upsert_state import TableVersion
from ...ledger.upsert_transitions import get_upsert_state, read_upsert_state, register_version
from ...retry import retry_call
from ...sql.session import Statement, build_write_statement
from ...sql.types import build_definitions
from ...tables import TableMetadata
from ...tables.files import FileMover, build_glob, has_atomic_rename
from ...tables.storage import build_format_properties
from ..swap import wait_for_readers
from .protocols import ChangeSet, Committer
from .row_layout import DELETE_MARKER, RowLayout
from .version_files import (
    CONTENT,
    MARKERS,
    PENDING,
    ROWS,
    TableFiles,
    get_version_table,
    inspect_table_files,
    list_version_files,
    remove_outdated_versions,
    remove_version,
)
from .version_input import VersionInput, find_version_input, read_stored_rows

_MAX_FAILURES = 5
LEASE_RESOURCE = "upsert"
_TYPICAL_FILE_BYTES = 2**26


class ParquetCommitter(Committer):
    """Writes a version, registers it in the ledger by compare-and-set, and swaps its files in."""

    MAX_CONFLICTS = 100  # each one means that a concurrent run has registered a version

    @staticmethod
    def require_support(table: TableMetadata) -> None:
        details = table.description.details
        if not re.search("(?i)parquet", f"{details['Provider']} {details.get('InputFormat')}"):
            problem = "not stored as Parquet"
        elif "Num Buckets" in details:
            problem = "bucketed"
        elif table.location and not urlsplit(table.location).path:
            problem = "at the root of its file system"
        else:
            return
        raise UnsupportedTableError(
            f"{table.name} is {problem}, so primary_key cannot replace its rows atomically.",
            "Load into a Parquet table without buckets, or into an Iceberg table.",
        )

    def apply_changes(self, changes: ChangeSet) -> None:
        self._update_table(changes.layout, changes)

    def explain_changes(self, changes: ChangeSet) -> list[Template | Statement]:
        previous = self._read_version()
        if self.table.location:
            files = inspect_table_files(self.session, self.table, previous)
            source = find_version_input(self.session, self.table, files)
        else:  # the load would create the table
            source = VersionInput("<table location>")
        version = define_version(previous, source)
        return [
            *self.build_version_ddl(version, changes.layout),
            self._build_insert(version, source, changes.layout, changes),
        ]

    def recover_table(self, layout: RowLayout) -> None:
        """Also rewrite a table whose files are not all in its base location."""
        self._update_table(layout, None)

    def read_all_rows(self, layout: RowLayout) -> tuple[TableVersion | None, Template, Template]:
        """Finish any swap. Return the registered version, a query for the rows, and one for the markers and CONTENT."""
        files = self._finish_swap()
        rows = read_stored_rows(self.session, self.table, layout, find_version_input(self.session, self.table, files))
        markers = t"SELECT *, {MARKERS} AS {CONTENT} FROM ({rows}) WHERE {DELETE_MARKER}"
        return files.version, t"SELECT * FROM ({rows}) WHERE NOT {DELETE_MARKER}", markers

    def _update_table(self, layout: RowLayout, changes: ChangeSet | None) -> None:
        conflict = self.build_conflict_error()

        def update_files() -> TableFiles:
            if not (files := self._try_update(layout, changes)):
                raise conflict
            return files

        files = retry_call(
            update_files, self.MAX_CONFLICTS, ConcurrentModificationError, lambda error: error is conflict
        )
        remove_outdated_versions(self.session, self.ledger.name, files)

    def _try_update(self, layout: RowLayout, changes: ChangeSet | None) -> TableFiles | None:
        """Return None after a conflict with a concurrent run or with the user's DDL."""
        files = self._finish_swap()
        previous = files.version
        try:
            source = find_version_input(self.session, self.table, files)
            if source.is_in_base_location and not changes:
                return files
            version = self._write_version(define_version(previous, source), source, layout, changes)
        except StatementError, NonRetryableError:
            # A concurrent run that registers a version removes the files that this one was reading.
            if self._read_version() == previous:
                raise
            return None
        self.writes.record_write()  # from here on, any run may swap the version in
        if self._register_with_lease(previous, version) != version:
            # If a later version is registered, this one may have been too. Applying the changes again is harmless.
            self._discard_version(version)
            return None
        files = self._finish_swap(expects_swap=True)
        is_superseded = files.version != version  # by a run that finished this swap first
        return files if is_superseded or (files.is_base_current and files.location == files.base_location) else None

    def _register_with_lease(self, previous: TableVersion | None, version: TableVersion) -> TableVersion | None:
        """Compare and set, and take the lease for the swap if it is free. Return the version that is registered."""
        lease = self.ledger.create_lease()

        def add_version(view: LedgerView) -> LedgerState:
            if (upsert := register_version(get_upsert_state(view.state), previous, version)).version != version:
                return view.state
            return replace(view.state, upsert=upsert, leases={LEASE_RESOURCE: lease, **view.state.leases})

        return get_upsert_state(self.ledger.update_state(add_version).state).version

    def _finish_swap(self, *, expects_swap: bool = False) -> TableFiles:
        """Replace the files in the base location with those of the registered version, whichever run registered it."""
        version: TableVersion | None = None
        failure_count = 0

        def swap_until_current() -> TableFiles:
            nonlocal version
            session = self._open_leased_session()
            has_lease = expects_swap and bool(session.acquire_lease())
            for _ in range(self.MAX_CONFLICTS):
                version = get_upsert_state(self.ledger.cached_state).version  # the next read confirms it
                files = inspect_table_files(self.session, self.table, version)
                if self._read_version() != version:
                    continue
                if not (files.needs_swap or files.can_restore_location):
                    return files
                if not has_lease:  # the files are inspected again, since the previous holder may have changed them
                    has_lease = bool(session.acquire_lease())
                    continue
                if files.needs_swap:
                    self._swap_files(session, files)
                    continue
                session.execute(t"ALTER TABLE {self.table.name} SET LOCATION {files.base_location}")
                if self._read_version() == version:
                    return replace(files, location=files.base_location)
            raise self.build_conflict_error()

        def record_failure(_: LoadError) -> bool:
            """Return whether to retry. A concurrent run may have moved or deleted the same files."""
            nonlocal failure_count
            failure_count += self._read_version() == version
            return failure_count < _MAX_FAILURES

        try:
            files = retry_call(
                swap_until_current, self.MAX_CONFLICTS, (StatementError, LeaseExpiredError), record_failure
            )
        except StatementError as error:
            if failure_count < _MAX_FAILURES:
                raise self.build_conflict_error() from error
            raise
        self.ledger.release_leases()
        return files

    def _open_leased_session(self) -> LeasedSession:
        version = get_upsert_state(self.ledger.cached_state).version
        file_count = version.file_count if version and not has_atomic_rename(version.root) else 0
        return LeasedSession(self.session, self.ledger, LEASE_RESOURCE, file_count * _TYPICAL_FILE_BYTES)

    def _swap_files(self, session: LeasedSession, files: TableFiles) -> None:
        mover = FileMover(session, self.ledger.name)
        self.writes.record_write()
        if files.location != files.get_directory(ROWS):
            session.execute(t"ALTER TABLE {self.table.name} SET LOCATION {files.get_directory(ROWS)}")
            wait_for_readers()
        mover.delete_paths(f"{files.base_location}/{name}" for name in files.obsolete_files)
        if files.get_version_files(PENDING):
            mover.move_files(build_glob(files.get_directory(PENDING)), files.base_location)

    def _read_version(self) -> TableVersion | None:
        version = read_upsert_state(self.ledger).version
        if self.ledger.cached_state.column_history.replacement:  # the version is that of the copy
            raise ColumnsChangedError(f"A concurrent run is widening {self.table.name}.", "Run the task again.")
        return version

    def _write_version(
        self, version: TableVersion, source: VersionInput, layout: RowLayout, changes: ChangeSet | None
    ) -> TableVersion:
        """Return `version` with its files."""
        # This must follow the ledger's read, or the copy could drop a column that a concurrent run added and filled.
        self.table.require_same_columns(self.session)
        try:
            for statement in self.build_version_ddl(version, layout):
                self.session.execute(statement)
            self.session.execute(self._build_insert(version, source, layout, changes))
            listing = list_version_files(self.session, version.root, version.name)
            rows, pending, markers = (listing[version.name, content] for content in (ROWS, PENDING, MARKERS))
            if rows != pending or not rows.isdisjoint(version.replaced_files):
                raise UnsupportedTableError(
                    f"The files that Spark wrote in {version.root} cannot be distinguished from older ones by name.",
                    "Use Spark's default output committer, or load into an Iceberg table.",
                )
        except BaseException:
            self._discard_version(version)
            raise
        return replace(version, file_count=len(rows), row_files=tuple(sorted(rows)), marker_file_count=len(markers))

    def build_version_ddl(self, version: TableVersion, layout: RowLayout) -> list[Template]:
        table, location = get_version_table(self.ledger.name, version.name), f"{version.root}/{version.name}"
        return [
            # With a LOCATION the table is external, so dropping it or its database deletes no file.
            t"CREATE TABLE {table} ({build_definitions([*layout.columns, CONTENT])}) USING parquet "
            t"PARTITIONED BY ({CONTENT}) LOCATION {location} {build_format_properties(self.session, self.table)}",
            t"ALTER TABLE {table} ADD PARTITION ({CONTENT} = {ROWS})",  # a version may have no rows
        ]

    def _build_insert(
        self, version: TableVersion, source: VersionInput, layout: RowLayout, changes: ChangeSet | None
    ) -> Statement:
        rows = read_stored_rows(self.session, self.table, layout, source)
        if changes:
            queries = changes.build_queries(get_upsert_state(self.ledger.cached_state), rows)
            rows = t"{queries.unchanged_rows} UNION ALL {queries.changed_rows}"
        table = get_version_table(self.ledger.name, version.name)
        contents = t"IF({DELETE_MARKER}, array({MARKERS}), array({ROWS}, {PENDING}))"
        query = t"SELECT {layout.columns}, explode({contents}) FROM ({rows})"
        return build_write_statement(t"INSERT INTO TABLE {table} {query}")

    def _discard_version(self, version: TableVersion) -> None:
        table = get_version_table(self.ledger.name, version.name)
        with suppress(LoadError):
            remove_version(self.session, self.ledger.name, table, f"{version.root}/{version.name}")


def define_version(previous: TableVersion | None, source: VersionInput) -> TableVersion:
    return TableVersion(
        number=previous.number + 1 if previous else 1,
        id=uuid.uuid4().hex[:16],
        root=source.root,
        home=source.base_location,
        replaced_files=tuple(sorted(source.replaced_files)),
    )
