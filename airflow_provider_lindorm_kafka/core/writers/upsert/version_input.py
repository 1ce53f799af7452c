"""Finds and reads the files from which the next version of a Parquet upsert table is computed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from string.templatelib import Template
from urllib.parse import unquote

from ...errors import InvalidStatementError, RowsMissingError
from ...ledger.upsert_state import TableVersion
from ...sql.session import SqlSession, Statement, StatementKind, build_view_statement
from ...sql.template import Identifier, TableName, build_properties
from ...sql.types import RESERVED_PREFIX, Column, build_definitions
from ...tables import TableMetadata
from ...tables.files import PATH_NOT_FOUND_PATTERN, build_glob, list_files
from .row_layout import DELETE_MARKER, HISTORY, RowLayout
from .version_files import (
    MARKERS,
    ROOT_NAME,
    ROWS,
    TableFiles,
    get_content_directory,
    get_legacy_directory,
    is_legacy_location,
    is_legacy_version,
    list_data_files,
    list_version_files,
)


@dataclass(frozen=True)
class VersionInput:
    """The directories that the next version is read from and written to."""

    base_location: str
    replaced_files: frozenset[str] = frozenset()  # the names of the files in `base_location` that the version replaces
    rows_directory: str = ""  # empty for a table that does not exist yet, or is partitioned
    markers_directory: str | None = None

    @property
    def root(self) -> str:
        return f"{self.base_location}/{ROOT_NAME}"

    @property
    def is_in_base_location(self) -> bool:
        return self.rows_directory == self.base_location and (self.markers_directory or self.root).startswith(self.root)


def find_version_input(session: SqlSession, table: TableMetadata, files: TableFiles) -> VersionInput:
    """Use the table's current rows, unless its location was set to a directory without files."""
    base_location, base_files = files.base_location, files.base_files
    if not (version := files.version):
        return VersionInput(base_location, base_files, files.location, _find_unregistered_markers(files))
    if is_legacy_version(version):
        return _find_legacy_input(session, table, files, version)

    root, listing = files.root, files.listing
    if root != version.root and not any(name == version.name for name, _ in listing):
        root = version.root  # SET LOCATION does not move the version
        listing = list_version_files(session, root, version.name)
    copy_directory, copied_files = get_content_directory(root, version.name, ROWS), listing[version.name, ROWS]

    rows_directory, present_files = files.location, files.row_files & base_files
    if files.location != base_location:
        present_files = files.row_files & list_data_files(session, files.location)
    elif not base_files and root != files.root and copied_files:
        rows_directory, present_files = copy_directory, files.row_files & copied_files
    # No DDL removes only some files: TRUNCATE and INSERT OVERWRITE remove all files of the version.
    if present_files and present_files != files.row_files:
        raise RowsMissingError(
            f"{len(files.row_files - present_files):,} of the {len(files.row_files):,} files of {table.name} "
            f"in {rows_directory} are missing.",
            f"Restore them from {copy_directory} or from a backup.",
        )

    markers_directory = get_content_directory(root, version.name, MARKERS)
    marker_files = listing[version.name, MARKERS]
    if present_files and len(marker_files) < version.marker_file_count:
        raise RowsMissingError(*describe_missing_files(table, markers_directory))
    return VersionInput(base_location, base_files, rows_directory, markers_directory if marker_files else None)


def read_stored_rows(session: SqlSession, table: TableMetadata, layout: RowLayout, source: VersionInput) -> Template:
    """Create views of the files in `source`, and return a query for `layout.columns` and DELETE_MARKER."""
    columns = layout.columns

    def create_view(content: str, directory: str, *, must_exist: bool) -> Identifier:
        view = Identifier(f"{RESERVED_PREFIX}{content}")
        try:
            if directory:
                create_parquet_view(session, view, columns, {"path": build_glob(directory)})
                return view
        except InvalidStatementError as error:
            if not PATH_NOT_FOUND_PATTERN.search(error.cause):
                raise
            if must_exist:
                raise InvalidStatementError(*describe_missing_files(table, directory)) from None
        session.execute(build_view_statement(view, select_no_rows(columns)))
        return view

    # Spark removes the joins with a relation that is known to be empty.
    is_empty = source.is_in_base_location and not (source.replaced_files or source.markers_directory)
    rows = create_view(ROWS, "" if is_empty else source.rows_directory, must_exist=source.markers_directory is not None)
    query = t"SELECT {columns}, false AS {DELETE_MARKER} FROM {rows}"
    if not source.markers_directory:
        return query
    markers = create_view(MARKERS, source.markers_directory, must_exist=True)
    erased = layout.erase_payload(layout.columns, t"{HISTORY} IS NULL")  # ledger format 1 stored whole rows as markers
    return t"{query} UNION ALL SELECT {erased}, true AS {DELETE_MARKER} FROM {markers}"


def create_parquet_view(
    session: SqlSession, view: Identifier, columns: Iterable[Column], options: Mapping[str, str]
) -> None:
    definitions = build_definitions(Column(column.name, column.type.unbounded) for column in columns)
    definition = t"({definitions}) USING parquet OPTIONS {build_properties(options)}"
    session.execute(Statement(t"CREATE OR REPLACE TEMPORARY VIEW {view} {definition}", StatementKind.VIEW))


def select_no_rows(columns: Iterable[Column]) -> Template:
    return t"SELECT {[t'CAST(NULL AS {column.type.unbounded}) AS {column}' for column in columns]} WHERE false"


def _find_unregistered_markers(files: TableFiles) -> str | None:
    """Identify the table's version by its file names, since the ledger may have been lost."""
    names = (name for name, content in sorted(files.listing) if content == MARKERS and files.has_rows_of(name))
    return next((get_content_directory(files.root, name, MARKERS) for name in names), None)


def _find_legacy_input(
    session: SqlSession, table: TableMetadata, files: TableFiles, version: TableVersion
) -> VersionInput:
    rows_directory, markers_directory = get_legacy_directory(version), get_legacy_directory(version, markers=True)
    base_location, reads_version = files.base_location, is_legacy_location(files.location)
    if files.base_files and not reads_version and files.location != version.home:  # the user has moved the files
        has_markers = list_files(session, build_glob(markers_directory))
        return VersionInput(base_location, files.base_files, base_location, markers_directory if has_markers else None)
    file_count = len(list_files(session, build_glob(rows_directory)))
    is_truncated = files.location == rows_directory and not file_count
    if file_count < version.file_count and not is_truncated:
        raise RowsMissingError(*describe_missing_files(table, rows_directory))
    if reads_version:
        base_location = _choose_base_location(session, table, version)
    return VersionInput(base_location, list_data_files(session, base_location), rows_directory, markers_directory)


def _choose_base_location(session: SqlSession, table: TableMetadata, version: TableVersion) -> str:
    """Choose the directory for a table that reads a legacy version. The migration replaces all files in it."""
    location, default_location = version.home, None
    if table.description.details.get("Type") == "MANAGED":
        database: dict[str, str] = dict(session.execute(t"DESCRIBE DATABASE {TableName(table.name.parts[:-1])}"))
        parent = location.rpartition("/")[0]
        if unquote(parent) == unquote(database["Location"].rstrip("/")):
            # RENAME TO moves a managed table's files only from the directory that has the table's current name.
            location = default_location = f"{parent}/{table.name.parts[-1].lower()}"
    # The table has not used its original directory since the first load, so another table may have files there.
    if default_location == version.home or not list_files(session, build_glob(location)):
        return location
    return f"{version.root}/table"


def describe_missing_files(table: TableMetadata, directory: str) -> tuple[str, str]:
    return (
        f"The files in {directory}, which belong to the newest version of {table.name}, are missing.",
        "Restore them from a backup, or load into a new table.",
    )
