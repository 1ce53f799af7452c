"""Lists, moves and deletes files with SQL statements only."""

import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import batched, groupby
from os.path import commonprefix
from string.templatelib import Template

from ..errors import InvalidStatementError, LoadError, StatementError
from ..sql.session import SqlSession, build_write_statement
from ..sql.template import Identifier, TableName, join_sql
from .description import TableDescription

PATH_NOT_FOUND_PATTERN = re.compile("Path does not exist", re.IGNORECASE)
# By default, Spark starts one task for each partition directory that it lists.
LISTING_SETTINGS = {"spark.sql.sources.parallelPartitionDiscovery.parallelism": "16"}

_PATHS_PER_GLOB = 500
_MOVES_PER_ALIAS = 100  # dropping the alias blocks the engine's other metastore calls
_FILES_VIEW = Identifier("lindorm_kafka_files")


@dataclass(frozen=True)
class FileStatus:
    path: str
    size_bytes: int
    modified_ms: int

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def directory(self) -> str:
        return get_parent(self.path)


def get_parent(path: str) -> str:
    return path.rpartition("/")[0]


def split_location(location: str) -> tuple[str, str]:
    """Return the file system and the path. Unlike in a URI, ? and # are ordinary characters."""
    match = re.fullmatch(r"(?s)(\w[\w+.-]*:(?://[^/]*)?)?(.*)", location)
    assert match
    return match[1] or "", match[2]


def has_atomic_rename(location: str) -> bool:
    """On an object store, a rename is a copy and a delete."""
    return location.startswith(("hdfs:", "viewfs:", "file:"))


def is_same_path(location: str, other: str) -> bool:
    """The metastore and a listing can spell one file system differently."""
    return split_location(location)[1] == split_location(other)[1]


def build_glob(directory: str, *patterns: str) -> str:
    """Build a Hadoop glob for `directory` itself, or for its entries that match one of `patterns`."""
    return escape_glob(directory) + (f"/{{{','.join(patterns)}}}" if patterns else "")


def build_globs(paths: Iterable[str]) -> Iterator[str]:
    """Build few globs that together match `paths`."""

    def get_group(path: str) -> str:
        # Hadoop drops the escapes of a glob that has a slash inside braces.
        return split_location(path)[0] if escape_glob(path) == path else get_parent(path)

    for _, group in groupby(sorted(paths, key=lambda path: (get_group(path), path)), get_group):
        for batch in batched(group, _PATHS_PER_GLOB, strict=False):
            parent = get_parent(commonprefix(batch))  # noqa: RUF071 (commonpath would collapse the // of a URI)
            names = (escape_glob(path[len(parent) + 1 :]) for path in batch)
            yield build_glob(parent, *names) if batch[1:] else build_glob(batch[0])


def escape_glob(path: str) -> str:
    return re.sub(r"[\\*?\[\]{},]", r"\\\g<0>", path)


def list_files(session: SqlSession, pattern: str) -> Sequence[FileStatus]:
    """List the files that are neither hidden nor empty, without reading their content."""
    if not _create_files_view(session, pattern):
        return []
    rows = session.execute(t"SELECT path, length, unix_millis(modificationTime) FROM {_FILES_VIEW} WHERE length > 0")
    return [FileStatus(*row) for row in rows]


def has_directory(session: SqlSession, directory: str) -> bool:
    return _create_files_view(session, escape_glob(directory))


def _create_files_view(session: SqlSession, pattern: str) -> bool:
    """Return False if no path matches `pattern`."""
    try:
        session.execute(
            t"CREATE OR REPLACE TEMPORARY VIEW {_FILES_VIEW} USING binaryFile "
            t"OPTIONS (path {pattern}, recursiveFileLookup 'true')"
        )
    except InvalidStatementError as error:
        if PATH_NOT_FOUND_PATTERN.search(error.cause):
            return False
        raise
    return True


@dataclass(frozen=True)
class FileMover:
    """Moves files with LOAD DATA, through temporary tables. Dropping a managed table deletes its files."""

    session: SqlSession
    prefix: TableName  # of those tables' names
    batch_id: str = ""  # the next part of their names, which identifies the batch of an orphan table

    def move_files(self, pattern: str, directory: str) -> None:
        # Spark rejects LOAD DATA into a USING table, but not into an external table with the same location.
        with self._create_table(t"LOCATION {directory}", t"EXTERNAL TABLE") as alias:
            self._load_data(pattern, alias)

    def move_all(self, directories: Mapping[str, str]) -> None:
        """Move the files of each pattern to its directory, with one statement each."""
        # LOAD DATA keeps the location of an existing partition only if that is in the source's file system.
        remaining = dict(directories)
        for pattern, directory in directories.items():
            if split_location(pattern)[0] != split_location(directory)[0]:
                self.move_files(pattern, remaining.pop(pattern))
        for moves in batched(remaining.items(), _MOVES_PER_ALIAS, strict=False):
            if len(moves) == 1:
                self.move_files(*moves[0])
                continue
            specs = [t"PARTITION (number = {number})" for number in range(len(moves))]
            located = [t"{spec} LOCATION {directory}" for spec, (_, directory) in zip(specs, moves, strict=True)]
            with self._create_table(t"PARTITIONED BY (number INT) LOCATION {moves[0][1]}", t"EXTERNAL TABLE") as alias:
                self.session.execute(t"ALTER TABLE {alias} ADD {join_sql(located, t' ')}")
                for spec, (pattern, _) in zip(specs, moves, strict=True):
                    self._load_data(pattern, t"{alias} {spec}")

    def delete_files(self, pattern: str) -> None:
        with self._create_table() as table:
            self._load_data(pattern, table)

    def load_no_files(self, destination: Template) -> None:
        """Load an empty directory into `destination`, a table name with a PARTITION clause."""
        with self._create_table() as table:
            self._load_data(build_glob(TableDescription.fetch(self.session, table).location), destination)

    def delete_paths(self, paths: Iterable[str]) -> None:
        for pattern in build_globs(paths):
            self.delete_files(pattern)

    def delete_directories(self, directories: Iterable[str]) -> None:
        """Dropping a managed table also deletes the directories of its partitions, wherever they are."""
        paths = {t"PARTITION (number = {number})": path for number, path in enumerate(directories)}
        with self._create_table(t"PARTITIONED BY (number INT)") as table:
            # A LOCATION here would re-create a missing directory, and its parents would remain.
            self.session.execute(t"ALTER TABLE {table} ADD {join_sql(list(paths), t' ')}")
            for spec, path in paths.items():
                self.session.execute(t"ALTER TABLE {table} {spec} SET LOCATION {path}")

    def generate_table_name(self) -> TableName:
        return self.prefix.add_suffix(f"_m{self.batch_id}{uuid.uuid4().hex[:12]}")

    def _load_data(self, pattern: str, destination: TableName | Template) -> None:
        self.session.execute(build_write_statement(t"LOAD DATA INPATH {pattern} INTO TABLE {destination}"))

    @contextmanager
    def _create_table(self, clause: Template = t"", table_type: Template = t"TABLE") -> Iterator[TableName]:
        name = self.generate_table_name()
        self.session.execute(t"CREATE {table_type} {name} (line STRING) STORED AS textfile {clause}")
        try:
            yield name
        finally:
            try_drop_table(self.session, name)


def build_sibling_name(table: TableName, name: str) -> TableName:
    """Qualify `name` with the catalog and database of `table`."""
    return TableName((*table.parts[:-1], name))


def drop_table(session: SqlSession, table: TableName) -> None:
    """Drop a working table and delete its files, unless it is an external Hive table."""
    try:  # without PURGE, the files would go to the trash or, in Iceberg's Hive catalog, stay where they are
        session.execute(t"DROP TABLE IF EXISTS {table} PURGE")
    except StatementError:  # a catalog need not support PURGE, and Iceberg rejects it if gc.enabled is false
        session.execute(t"DROP TABLE IF EXISTS {table}")


def try_drop_table(session: SqlSession, table: TableName) -> None:
    """Drop a working table and ignore any failure, since an orphan table only uses storage."""
    with suppress(LoadError):
        drop_table(session, table)
