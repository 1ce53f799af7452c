"""Detects an appended slice that has NULL where its records have a value, because the column was added later."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from string.templatelib import Template

from ...commands import REWRITE_OPTIONS
from ...errors import ColumnsAddedError, format_list
from ...ledger import SliceEntry
from ...pipeline import PipelineExecutor
from ...sql.session import SqlSession
from ...sql.template import Identifier
from ...sql.types import RESERVED_PREFIX, Column, DataType
from ...tables import create_partition_manager
from ...window import enclose_windows
from .verification import can_decode

type Leaves = dict[tuple[str, ...], Template]
"""By the path of a column or a nested field, the condition that a row has a value there."""


def require_filled_columns(executor: PipelineExecutor, session: SqlSession, entries: Iterable[SliceEntry]) -> None:
    """Check the committed `entries` that were written with other columns."""
    config, table = executor.pipeline.config, executor.pipeline.table
    outdated = [
        entry
        for entry in entries
        if entry.batch and not entry.batch.is_empty and entry.columns_hash != table.columns_hash
        if can_decode(executor, entry)
    ]
    unfilled = {entry.key: _find_unfilled(executor, session, entry) for entry in outdated}
    if windows := [entry.window for entry in outdated if unfilled[entry.key]]:
        names = dict.fromkeys(".".join(path) for paths in unfilled.values() for path in paths)
        raise ColumnsAddedError(
            f"The records of {format_list(windows, 3)} have values for {format_list(names)}, which {table.name} "
            "lacked when they were appended. Their rows have NULL there.",
            f"To fill them, run: {config.format_backfill(enclose_windows(windows), *REWRITE_OPTIONS)}",
        )


def _find_unfilled(executor: PipelineExecutor, session: SqlSession, entry: SliceEntry) -> list[tuple[str, ...]]:
    pipeline, table = executor.pipeline, executor.pipeline.table
    hashes = [replace(table, columns=table.columns[:count]).columns_hash for count in range(len(table.columns))]
    # Otherwise a column has changed in place, or release 0.1.0 stored no hash, or a replay had further columns.
    is_extended = entry.columns_hash in hashes and not entry.replay_count
    leaves = _list_leaves(table.columns[hashes.index(entry.columns_hash) :] if is_extended else table.columns)
    partitions = create_partition_manager(session, table)
    stored_rows = t"(SELECT * FROM {table.name} WHERE {partitions.build_filter(entry.partitions)})"
    if not is_extended:  # a field that was added later is NULL in every row of the slice
        partitions.refresh_files()
        [counts] = session.execute(
            t"SELECT {[t'count_if(NOT ({test}))' for test in leaves.values()]} FROM {stored_rows}"
        )
        row_count = entry.counts.written if entry.counts and not entry.replay_count else 1
        leaves = {path: leaves[path] for path, count in zip(leaves, counts, strict=True) if count >= row_count}
    if not leaves:
        return []
    tests = [t"int({test})" for test in leaves.values()]
    with executor.open_scan([entry]) as execution:
        rows = execution.build_valid_rows().source
        query = t"SELECT {[t'max({test})' for test in tests]} FROM {rows}"
        if not is_extended:
            # Among the rows that are equal in the other columns, the table must have as many values as the records.
            names = {path[0] for path in leaves}
            others = [column for column in table.columns if column.name not in names and not column.type.children]
            values = [t"CAST({column} AS {column.type.unbounded})" for column in others]
            key = t"xxhash64({values})" if values and not pipeline.reads_other_data else t"0L"
            query = (
                t"SELECT {[t'max(missing[{index}])' for index in range(len(tests))]} FROM ("
                t"SELECT array({[t'sum(sign * present[{index}])' for index in range(len(tests))]}) AS missing FROM ("
                t"SELECT {key} AS row_hash, 1 AS sign, array({tests}) AS present FROM {rows} "
                t"UNION ALL SELECT {key}, -1, array({tests}) FROM {stored_rows}"
                t") GROUP BY row_hash HAVING sum(sign) <= 0)"
            )
        [counts] = session.execute(query)
    return [path for path, count in zip(leaves, counts, strict=True) if count and count > 0]


def _list_leaves(columns: Iterable[Column]) -> Leaves:
    return {
        (column.name, *path): t"coalesce({test}, false)"
        for column in columns
        for path, test in _iterate_leaves(t"{column}", column.type)
    }


def _iterate_leaves(value: Template, data_type: DataType) -> Iterator[tuple[tuple[str, ...], Template]]:
    for field in data_type.fields:
        yield from (((field.name, *path), test) for path, test in _iterate_leaves(t"{value}.{field}", field.type))
    if data_type.arguments and data_type.arguments[-1].children:
        item = Identifier(f"{RESERVED_PREFIX}item{data_type.depth}")
        items = t"map_values({value})" if data_type.name == "map" else value
        for path, test in _iterate_leaves(t"{item}", data_type.arguments[-1]):
            yield path, t"exists({items}, {item} -> {test})"
    elif not data_type.fields:
        yield (), t"{value} IS NOT NULL"
