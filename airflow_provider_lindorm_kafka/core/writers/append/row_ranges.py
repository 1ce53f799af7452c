"""Copies ranges of rows from a table's files into new files, in order, and proves the result with checksums.

A row has no column that names its slice. Its position in a compacted file does, so the order of rows must be exact.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from string.templatelib import Template
from typing import NamedTuple

from ...errors import RowCountMismatchError
from ...sql.session import use_settings
from ...sql.template import Identifier
from ...sql.types import RESERVED_PREFIX
from ...tables import PartitionManager, PartitionValues
from .inventory import DataFile

_SETTINGS = {
    "spark.sql.maxConcurrentOutputFileWriters": 100,  # otherwise Spark sorts the rows again, by partition alone
    "spark.sql.files.maxRecordsPerFile": 0,
    "spark.sql.files.ignoreCorruptFiles": False,
    "spark.sql.files.ignoreMissingFiles": False,
    "spark.sql.legacy.allowHashOnMapType": True,
}
_FILE, _BLOCK, _ROW_ID, _POSITION, _HASH, _FIRST, _END, _INDEX, _TASK = (
    Identifier(RESERVED_PREFIX + name)
    for name in ("file", "block", "row_id", "position", "hash", "first", "end", "index", "task")
)
_SEPARATOR = "\x01"  # no partition value has a control character
_END_OF_FILE = 2**31 - 1


@dataclass(frozen=True)
class RowRange:
    file: DataFile
    first_row: int = 0
    end_row: int = _END_OF_FILE


class RangeCopy(NamedTuple):
    """Where the rows of a `RowRange` are in a new file."""

    file: DataFile
    first_row: int
    row_count: int


class _Checksum(NamedTuple):
    row_count: int = 0
    hash_sum: int = 0
    weighted_sum: int = 0
    """Of each row's hash times its position, so it depends on the order."""

    def concatenate(self, other: _Checksum) -> _Checksum:
        weighted_sum = self.weighted_sum + other.weighted_sum + self.row_count * other.hash_sum
        return _Checksum(self.row_count + other.row_count, self.hash_sum + other.hash_sum, weighted_sum)


def copy_ranges(
    source: PartitionManager, staging: PartitionManager, outputs: Sequence[Sequence[RowRange]]
) -> dict[RowRange, RangeCopy]:
    """Write one file to the empty table `staging` for each of `outputs`, whose ranges are of one partition."""
    ranges = [row_range for output in outputs for row_range in output]
    with use_settings(source.session, _SETTINGS):
        checksums = _fetch_checksums(source, ranges)
        source.session.execute(_build_insert(source, staging, outputs))
        written = [
            RowRange(DataFile(partition, file.name, file.size_bytes, file.modified_ms))
            for partition, files in staging.list_staged_files(staging.target.location).items()
            for file in files
        ]
        files_by_content: dict[tuple[PartitionValues, _Checksum], list[DataFile]] = defaultdict(list)
        for row_range, checksum in _fetch_checksums(staging, written).items() if written else ():
            files_by_content[row_range.file.partition, checksum].append(row_range.file)
    copies = {}
    for output in outputs:
        partition = output[0].file.partition
        *prefixes, total = accumulate(map(checksums.__getitem__, output), _Checksum.concatenate, initial=_Checksum())
        if not (total.row_count and files_by_content[partition, total] and len(written) == len(outputs)):
            raise RowCountMismatchError(
                f"The files that Spark wrote for {source.target.format_partition(partition)} do not have the "
                f"{total.row_count:,} rows that it read there, with the same values and in the same order.",
                "Run this again.",
            )
        file = files_by_content[partition, total].pop()
        for row_range, prefix in zip(output, prefixes, strict=True):
            copies[row_range] = RangeCopy(file, prefix.row_count, checksums[row_range].row_count)
    return copies


def _build_insert(
    source: PartitionManager, staging: PartitionManager, outputs: Sequence[Sequence[RowRange]]
) -> Template:
    task_count, columns = len(outputs), [*source.target.columns, *source.target.partition_columns]
    # A key that Spark hashes to each task, so that a task writes one file.
    keys = source.session.execute(
        t"SELECT min(id) FROM range(0, {50 * task_count}, 1, 1) GROUP BY pmod(hash(id), {task_count})"
    )
    tasks = {row_range: key for output, (key,) in zip(outputs, keys, strict=True) for row_range in output}
    rows = _select_rows(source, list(tasks), t"*", is_numbered=any(row_range.first_row for row_range in tasks))
    return (
        t"INSERT INTO TABLE {staging.target.name} SELECT {columns} FROM (SELECT /*+ REPARTITION({task_count}, {_TASK}) "
        t"*/ * FROM (SELECT *, bigint(array({list(tasks.values())})[{_INDEX}]) AS {_TASK} FROM ({rows}))) "
        t"SORT BY {_INDEX}, {_BLOCK}, {_ROW_ID}"
    )


def _fetch_checksums(table: PartitionManager, ranges: Sequence[RowRange]) -> dict[RowRange, _Checksum]:
    rows = _select_rows(table, ranges, t"bigint(hash({table.target.columns})) AS {_HASH}", is_numbered=True)
    sums = [t"string(sum(CAST({term} AS DECIMAL(28))))" for term in (_HASH, t"{_HASH} * ({_POSITION} - {_FIRST})")]
    table.refresh_files()
    results = table.session.execute(t"SELECT {_INDEX}, count(*), {sums} FROM ({rows}) GROUP BY {_INDEX}")
    checksums = {ranges[index]: _Checksum(*map(int, values)) for index, *values in results}
    return dict.fromkeys(ranges, _Checksum()) | checksums


def _select_rows(
    table: PartitionManager, ranges: Sequence[RowRange], columns: Template, *, is_numbered: bool
) -> Template:
    """Select `columns` and the index in `ranges`. Positions cost a shuffle, and whole files need none."""
    keys = [_SEPARATOR.join((*row_range.file.partition, row_range.file.name)) for row_range in ranges]
    bounds = [t"({keys[index]}, {item.first_row}, {item.end_row}, {index})" for index, item in enumerate(ranges)]
    parts = [t"string({column})" for column in table.target.partition_columns]
    scan = (
        t"SELECT {columns}, concat_ws({_SEPARATOR}, {[*parts, t"substring_index(input_file_name(), '/', -1)"]}) "
        t"AS {_FILE}, input_file_block_start() AS {_BLOCK}, monotonically_increasing_id() AS {_ROW_ID} "
        t"FROM {table.target.name} WHERE {table.build_filter({row_range.file.partition for row_range in ranges})}"
    )
    position = t"row_number() OVER (PARTITION BY {_FILE} ORDER BY {_BLOCK}, {_ROW_ID}) - 1" if is_numbered else t"0"
    return (
        t"SELECT /*+ BROADCAST(ranges) */ * "
        t"FROM (SELECT *, {position} AS {_POSITION} FROM ({scan}) WHERE {_FILE} IN ({sorted(set(keys))})) "
        t"JOIN VALUES {bounds} AS ranges({_FILE}, {_FIRST}, {_END}, {_INDEX}) USING ({_FILE}) "
        t"WHERE {_POSITION} >= {_FIRST} AND {_POSITION} < {_END}"
    )
