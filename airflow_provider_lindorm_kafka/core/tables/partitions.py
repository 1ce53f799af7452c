"""The target table's partitions, in the metastore and in the file system."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, groupby
from string.templatelib import Template
from urllib.parse import unquote

from ..errors import UnsupportedTableError
from ..sql.session import SqlSession, fetch_value
from ..sql.template import join_sql
from ..sql.types import INTEGER_BITS, Column
from .description import TableDescription
from .encoding import ENCODING_REMEDIATION, fold_values
from .files import FileMover, FileStatus, build_glob, build_globs, escape_glob, get_parent, list_files, split_location
from .metadata import PartitionValues, TableMetadata

# These two patterns have the same meaning in Java and in Python.
PATH_ESCAPE_PATTERN = r"""[\x01-\x1f"#%'*/:=?\\\x7f{\[\]^]"""
# A metastore's database compares "a " equal to "a", and Spark cannot build a filter for a value with both quotes.
INVALID_VALUE_PATTERN = r"""(?s)^\s*$| $|[\x00-\x1f\x7f-\x9f]|'.*"|".*'|^__HIVE_DEFAULT_PARTITION__$"""
INVALID_VALUE_REASON = (
    "it is empty, too long or reserved, ends in a space, or contains a control character or both types of quote"
)
MAX_VALUE_BYTES = 200  # of the 255 that file systems allow in a directory name
PARTITIONS_PER_JOB = 1_000
NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"  # only an upsert writes it

type FilesByPartition = dict[PartitionValues, list[FileStatus]]

_FILTERABLE_NAME = re.compile(r"(?!(?:and|or|not|in|like|between|const|struct)$)[a-z]\w*", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class PartitionManager:
    """Queries and changes the partitions of a file-based table. A registered partition is one in the metastore."""

    session: SqlSession
    target: TableMetadata

    def refresh_files(self) -> None:
        """Discard the session's cached file listing."""
        self.session.execute(t"REFRESH TABLE {self.target.name}")

    def find_occupied(self, partitions: Collection[PartitionValues]) -> set[PartitionValues]:
        """Return the `partitions` that have rows, or that are unregistered and have files."""
        if not partitions or not self.target.exists:
            return set()
        if () in partitions:  # the whole table
            self.refresh_files()
            return {()} if self.session.execute(t"SELECT 1 FROM {self.target.name} LIMIT 1") else set()
        registered = self.find_registered(partitions)
        with_rows = {partition for partition, row_count in self.count_rows(registered).items() if row_count}
        return with_rows | self._find_with_files([partition for partition in partitions if partition not in registered])

    def find_registered(self, partitions: Collection[PartitionValues]) -> set[PartitionValues]:
        columns = self.target.partition_columns
        shared_values = [
            t"{column} = {values[0]}"
            for column, values in zip(columns, zip(*partitions, strict=True), strict=True)
            if column.type.name not in INTEGER_BITS and len(set(values)) == 1 and values[0] != NULL_PARTITION_VALUE
        ]
        spec = t" PARTITION ({shared_values})" if shared_values else t""
        registered, others = set(), {}
        for (path,) in self.session.execute(t"SHOW PARTITIONS {self.target.name}{spec}"):
            stored_values = parse_partition_path(path.split("/"))
            partition = tuple(map(_strip_leading_zeros, columns, stored_values, strict=False))
            if partition not in partitions:
                others[fold_values(partition)] = partition, path
                continue
            if stored_values != partition:
                raise UnsupportedTableError(
                    f"{self.target.name} has a partition {path}, which Spark would write as "
                    f"{self.target.format_partition(partition)}, and queries would read both.",
                    "Rename that partition to the second form with ALTER TABLE, or drop it.",
                )
            registered.add(partition)
        for partition in set(partitions) - registered:
            if similar := others.get(fold_values(partition)):
                self._require_distinct(partition, *similar)
        return registered

    def _require_distinct(self, partition: PartitionValues, other: PartitionValues, other_path: str) -> None:
        """A case-insensitive metastore lists the registered `other` under the values of `partition`."""
        if (other_path,) in self.session.execute(t"SHOW PARTITIONS {self.target.name} {self.build_spec(partition)}"):
            raise build_collision_error(self.target, partition, other)

    def count_rows(
        self, partitions: Collection[PartitionValues], *, is_unread: bool = False
    ) -> dict[PartitionValues, int]:
        """:param is_unread: the session has not queried the table, so it has cached no listing of a partition"""
        row_counts = dict.fromkeys(partitions, 0)
        columns = self.target.partition_columns
        for batch in batched(sorted(partitions), PARTITIONS_PER_JOB, strict=False):
            if not (is_unread and columns):
                self.refresh_files()
            source = t"FROM {self.target.name} WHERE {self.build_filter(batch)}"
            if len(batch) == 1:
                row_counts[batch[0]] = int(fetch_value(self.session, t"SELECT count(*) {source}"))
            else:
                rows = self.session.execute(t"SELECT count(*), {columns} {source} GROUP BY {columns}")
                row_counts |= {tuple(map(str, values)): row_count for row_count, *values in rows}
        return row_counts

    def add_partitions(self, partitions: Iterable[PartitionValues]) -> None:
        if specs := [self.build_spec(partition) for partition in partitions if partition]:
            self.session.execute(t"ALTER TABLE {self.target.name} ADD IF NOT EXISTS {join_sql(specs, t' ')}")

    def drop_partitions(self, partitions: Iterable[PartitionValues]) -> None:
        if specs := [self.build_spec(partition) for partition in partitions if partition]:
            self.session.execute(t"ALTER TABLE {self.target.name} DROP IF EXISTS {specs}")

    def add_located_partitions(self, locations: Mapping[PartitionValues, str]) -> None:
        if specs := [t"{self.build_spec(partition)} LOCATION {location}" for partition, location in locations.items()]:
            self.session.execute(t"ALTER TABLE {self.target.name} ADD IF NOT EXISTS {join_sql(specs, t' ')}")

    def set_location(self, partition: PartitionValues, location: str) -> None:
        subject = t"{self.target.name} {self.build_spec(partition)}" if partition else t"{self.target.name}"
        self.session.execute(t"ALTER TABLE {subject} SET LOCATION {location}")

    def list_partition_files(self, locations: Mapping[PartitionValues, str]) -> FilesByPartition:
        """List the files under each of `locations`, at any depth."""
        files = [file for pattern in build_globs(locations.values()) for file in list_files(self.session, pattern)]
        by_path: dict[str, list[FileStatus]] = {split_location(location)[1]: [] for location in locations.values()}
        for file in files:
            directory = split_location(file.directory)[1]
            while directory and directory not in by_path:
                directory = get_parent(directory)
            by_path[directory].append(file)
        return {partition: by_path[split_location(location)[1]] for partition, location in locations.items()}

    def list_staged_files(self, directory: str) -> FilesByPartition:
        """List the files of a table like this one whose location is `directory`."""
        files, depth = defaultdict(list), len(self.target.partition_columns)
        for file in list_files(self.session, build_glob(directory)):
            files[parse_partition_path(file.path.split("/")[-1 - depth : -1])].append(file)
        return files

    def identify_files(self, partitions: Collection[PartitionValues]) -> dict[PartitionValues, list[str]]:
        """Return values that differ after any change to the files that queries read. A missing partition is omitted."""
        descriptions = self.describe_registered(partitions).items()
        locations = {key: description.snapshot_location or description.location for key, description in descriptions}
        return {partition: identify_files(files) for partition, files in self.list_partition_files(locations).items()}

    def remove_files(self, files: Collection[tuple[PartitionValues, str]], mover: FileMover) -> None:
        for partition, group in groupby(sorted(files), key=lambda file: file[0]):
            mover.delete_files(build_glob(self.get_location(partition), *(escape_glob(name) for _, name in group)))

    def require_replaceable(self, partitions: Collection[PartitionValues]) -> None:
        """Require that an overwrite would replace all rows of `partitions`, and no others. A swap always does."""

    def describe_partition(self, partition: PartitionValues) -> TableDescription:
        """Describe a registered partition, or an unpartitioned table."""
        if not partition:
            return self.target.description
        return TableDescription.fetch(self.session, self.target.name, self.build_spec(partition))

    def describe_registered(self, partitions: Collection[PartitionValues]) -> dict[PartitionValues, TableDescription]:
        return {partition: self.describe_partition(partition) for partition in sorted(self.find_registered(partitions))}

    def describe_current(self, partitions: Collection[PartitionValues]) -> dict[PartitionValues, TableDescription]:
        """Describe the registered `partitions`, or an unpartitioned table, as the metastore has them now."""
        if self.target.partition_columns:
            return self.describe_registered(partitions)
        return {(): self.target.refresh(self.session).description}

    def get_location(self, partition: PartitionValues) -> str:
        """Return the directory of a registered partition."""
        return self.describe_partition(partition).location

    def get_default_location(self, partition: PartitionValues, table_location: str = "") -> str:
        return f"{table_location or self.target.location}/{self.get_relative_path(partition)}".rstrip("/")

    def get_relative_path(self, partition: PartitionValues) -> str:
        """Return the partition's default directory, relative to the table's location."""
        pairs = zip(self.target.partition_columns, partition, strict=True)
        return "/".join(f"{_escape_path(column.name)}={_escape_path(value)}" for column, value in pairs)

    def build_insert_target(self, values: Sequence[str]) -> tuple[Template, list[Template]]:
        """Build what follows INSERT INTO for these leading partition values, and the constants to add to its query."""
        return t"{self.target.name} {self.build_spec(values)}", []

    def build_spec(self, values: Sequence[str]) -> Template:
        """Build a PARTITION clause, in which the columns after `values` are dynamic."""
        columns = self.target.partition_columns
        static = [
            t"{column} = {None if value == NULL_PARTITION_VALUE else value}"
            for column, value in zip(columns, values, strict=False)
        ]
        return t"PARTITION ({[*static, *columns[len(static) :]]})" if columns else t""

    def build_filter(self, partitions: Collection[PartitionValues]) -> Template:
        """Build the condition that selects the rows of `partitions`. It can have a top-level OR."""
        if not self.target.partition_columns:
            return t"true"
        *leading, last = self.target.partition_columns
        alternatives = []
        for prefix, group in groupby(sorted(partitions), key=lambda partition: partition[:-1]):
            conditions = [self._build_in(column, [value]) for column, value in zip(leading, prefix, strict=True)]
            conditions.append(self._build_in(last, [partition[-1] for partition in group]))
            alternatives.append(join_sql(conditions, t" AND "))
        return join_sql(alternatives, t" OR ")

    def _build_in(self, column: Column, values: Sequence[str]) -> Template:
        if NULL_PARTITION_VALUE in values:
            others = [value for value in values if value != NULL_PARTITION_VALUE]
            return t"({column} IS NULL OR {self._build_in(column, others) if others else False})"
        constants = [build_partition_literal(column, value) for value in values]
        if self.target.is_iceberg or (_FILTERABLE_NAME.fullmatch(column.name) and "\\" not in "".join(values)):
            return t"{column} IN ({constants})"
        # Spark pushes an IN down to the metastore without escaping the name or the values, but never a function.
        return t"array_contains(array({constants}), {column})"

    def _find_with_files(self, partitions: Sequence[PartitionValues]) -> set[PartitionValues]:
        """Search by bisection, since usually none has files."""
        paths = [escape_glob(self.get_relative_path(partition)) for partition in partitions]
        if not paths or not list_files(self.session, build_glob(self.target.location, *paths)):
            return set()
        if not (middle := len(partitions) // 2):
            return set(partitions)
        return self._find_with_files(partitions[:middle]) | self._find_with_files(partitions[middle:])


def build_collision_error(
    table: TableMetadata, partition: PartitionValues, other: PartitionValues
) -> UnsupportedTableError:
    return UnsupportedTableError(
        f"The metastore treats the partitions {table.format_partition(partition)} and {table.format_partition(other)} "
        f"of {table.name} as the same.",
        f"Use one spelling of each value, or an Iceberg table. {ENCODING_REMEDIATION}",
    )


def is_valid_partition_value(text: str) -> bool:
    return not re.search(INVALID_VALUE_PATTERN, text) and len(_escape_path(text).encode()) <= MAX_VALUE_BYTES


def build_partition_literal(column: Column, value: str) -> Template:
    """Build a constant of the column's type."""
    if value == NULL_PARTITION_VALUE:
        return t"CAST(NULL AS {column.type.unbounded})"
    return t"CAST({value} AS {column.type})" if column.type.name in (*INTEGER_BITS, "date") else t"{value}"


def identify_files(files: Iterable[FileStatus]) -> list[str]:
    return sorted(f"{file.name} {file.size_bytes}" for file in files)


def parse_partition_path(segments: Iterable[str]) -> PartitionValues:
    return tuple(unquote(segment.partition("=")[2]) for segment in segments)


def _escape_path(text: str) -> str:
    return re.sub(PATH_ESCAPE_PATTERN, lambda match: f"%{ord(match[0]):02X}", text)


def _strip_leading_zeros(column: Column, value: str) -> str:
    return str(int(value)) if column.type.name in INTEGER_BITS and value.isdecimal() else value
