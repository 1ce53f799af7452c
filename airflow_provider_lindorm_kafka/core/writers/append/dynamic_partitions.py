"""The partition stage of a slice whose records determine their own partitions, by event time or by field."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby

from ...errors import LimitExceededError, PartitionConflictError, UntrackedRowsError
from ...formats.columns import EVENT_TIME
from ...ledger import Ledger, LedgerView, SliceEntry
from ...pipeline import ScanExecution
from ...pipeline.not_null import assert_not_null
from ...pipeline.slice_expressions import build_arrival_time, build_long_array
from ...pipeline.stages import select_output
from ...planning.layout import PartitionLayout, normalize_partition_value
from ...planning.partition_values import require_storable_partitions
from ...planning.slices import MAX_DYNAMIC_PARTITIONS, build_reset_error, may_precede_reset
from ...sql.relation import Relation
from ...sql.session import Statement, build_write_statement
from ...sql.types import RESERVED_PREFIX, Column, DataType
from ...tables import PartitionManager, PartitionValues, TableMetadata, create_partition_manager
from ...tables.partitions import build_partition_literal

MAX_GROUPS = 200_000  # combinations of a time bucket and a value of each field
_BUCKET = Column(f"{RESERVED_PREFIX}bucket", DataType("bigint"))
_IS_LATE = Column(f"{RESERVED_PREFIX}is_late", DataType("boolean"))


@dataclass(frozen=True)
class RoutedRows:
    """
    :param insert: writes the rows. None if there are none
    :param late_count: the rows whose event time is before their slice
    :param row_count: the staged rows, if they have been written and counted
    """

    insert: Statement | None = None
    partitions: tuple[PartitionValues, ...] = ()
    late_count: int = 0
    row_count: int | None = None


@contextmanager
def route_rows(
    execution: ScanExecution, destination: PartitionManager, ledger: Ledger, *, is_dry_run: bool = False
) -> Iterator[RoutedRows]:
    """Cache the slice's rows, and find and check their partitions.

    Spark only numbers each row's time bucket. The layout maps that to a partition, so that strftime is applied once.
    """
    if not execution.scan.offset_count:
        yield RoutedRows()
        return
    pipeline, session, [entry] = execution.pipeline, execution.scan.session, execution.entries
    table, layout = pipeline.table, pipeline.layout
    time = t"unix_millis({EVENT_TIME})" if pipeline.config.event_time else build_arrival_time([entry])
    computed = {column: t"{column}" for column in layout.fields}
    computed |= {_BUCKET: t"floor({time} / {layout.granularity_ms})", _IS_LATE: t"{time} < {entry.window.start_ms}"}
    with execution.materialize_rows(computed) as rows:
        keys = [_BUCKET, *(t"string({column})" for column in layout.fields)]
        groups = session.execute(
            t"SELECT count_if({_IS_LATE}), {keys} FROM {rows.source} GROUP BY {keys} LIMIT {MAX_GROUPS}"
        )
        buckets = {
            bucket: layout.get_partition(bucket * layout.granularity_ms)
            for bucket in sorted({group[1] for group in groups})
        }
        partitions = sorted({_merge_values(table, layout, buckets[bucket], values) for _, bucket, *values in groups})
        if len(partitions) > MAX_DYNAMIC_PARTITIONS or len(groups) == MAX_GROUPS:
            raise build_partition_limit_error(table, entry, len(partitions))
        insert = None
        if groups:
            require_appendable(execution, ledger, partitions, is_dry_run=is_dry_run)
            # One file for each partition, unless it is large.
            hint = (
                t"/*+ REBALANCE({table.partition_columns}) */"
                if table.partition_columns and not table.is_iceberg
                else t""
            )
            routed = select_output(
                _add_time_partitions(rows, table, layout, buckets), [*table.columns, *table.partition_columns], {}, hint
            )
            routed = assert_not_null(routed, pipeline.not_null_columns)
            insert = build_write_statement(t"INSERT INTO TABLE {destination.build_insert_target(())[0]} {routed.query}")
        yield RoutedRows(insert, tuple(partitions), sum(group[0] for group in groups))


def build_partition_limit_error(table: TableMetadata, entry: SliceEntry, partition_count: int) -> LimitExceededError:
    return LimitExceededError(
        f"The records of {entry.window} belong to {partition_count:,} or more partitions of {table.name}, "
        f"and one slice may append to {MAX_DYNAMIC_PARTITIONS:,}.",
        "Partition by a field with fewer values or by a larger time unit, or quarantine outliers with max_lateness.",
    )


def require_no_overwritten_partition(
    table: TableMetadata, entry: SliceEntry, partitions: Iterable[PartitionValues], view: LedgerView
) -> None:
    for partition in partitions:
        if (other := next(view.find_in_partition(partition), None)) and other.is_overwrite:
            raise PartitionConflictError(
                f"{table.format_partition_label(partition)} is overwritten by the slice {other.window}, "
                f"whose next run would delete the rows that {entry.window} has for it.",
                'Use event_time or mode="append" in every task of this table. For partitions from before that change, '
                'quarantine the late records with max_lateness and on_bad_record="quarantine".',
            )


def require_appendable(
    execution: ScanExecution, ledger: Ledger, partitions: Collection[PartitionValues], *, is_dry_run: bool = False
) -> None:
    """Require that the metastore can store `partitions`, and that they have no overwritten or untracked rows."""
    config, table = execution.pipeline.config, execution.pipeline.table
    session, [entry] = execution.scan.session, execution.entries
    if not is_dry_run:  # the check can create a table
        require_storable_partitions(session, table, ledger, partitions)
    view = ledger.read_state()
    require_no_overwritten_partition(table, entry, partitions, view)
    may_duplicate = may_precede_reset(view.state, entry.window)
    if (config.on_existing == "keep" or view.state.get_adoption_time(entry.topics)) and not may_duplicate:
        return
    unregistered = [partition for partition in partitions if not any(view.find_in_partition(partition))]
    if occupied := create_partition_manager(session, table).find_occupied(unregistered):
        view = ledger.read_state()  # a concurrent run registers its batch before its rows are visible
    untracked = {partition for partition in occupied if not any(view.find_in_partition(partition))}
    if may_duplicate:  # later slices were not checked, and may share partitions with rows from before the reset
        for other in view.find_in_partitions(partitions):
            if other.has_untracked_rows and not may_precede_reset(view.state, other.window):
                untracked |= set(other.partitions).intersection(partitions)
    if untracked and may_duplicate:
        raise build_reset_error(table, min(untracked), entry.window)
    if untracked:
        raise UntrackedRowsError(
            f"{table.format_partition_label(min(untracked))} already has rows or files that its ledger did not write.",
            'If their writer did not load these records, set on_existing="keep" to append to them. '
            "To continue where a previous writer stopped, use `lindorm-kafka adopt`.",
        )


def _merge_values(
    table: TableMetadata, layout: PartitionLayout, time_values: PartitionValues, field_values: Sequence[str]
) -> PartitionValues:
    remaining, fields = iter(time_values), dict(zip(layout.fields, field_values, strict=True))
    return tuple(
        normalize_partition_value(column, fields[column]) if column in fields else next(remaining)
        for column in table.partition_columns
    )


def _add_time_partitions(
    rows: Relation, table: TableMetadata, layout: PartitionLayout, buckets: Mapping[int, PartitionValues]
) -> Relation:
    """Join the partition columns that patterns fill to each row's time bucket."""
    if not (columns := [column for column in table.partition_columns if column not in layout.fields]):
        return rows
    values = [
        t"({build_long_array(group)}, {list(map(build_partition_literal, columns, partition, strict=True))})"
        for partition, group in groupby(buckets, key=buckets.__getitem__)
    ]
    lookup = t"SELECT explode({_BUCKET}) AS {_BUCKET}, {columns} FROM VALUES {values} AS runs({_BUCKET}, {columns})"
    query = t"SELECT /*+ BROADCAST(buckets) */ * FROM {rows.source} JOIN ({lookup}) buckets USING ({_BUCKET})"
    return rows.with_query(query, dict.fromkeys([_BUCKET, *rows.columns, *columns]))
