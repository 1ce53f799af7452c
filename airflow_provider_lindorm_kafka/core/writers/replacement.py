"""Replaces whole partitions with new rows, after verifying their counts. The table and its quarantine both use it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..errors import ConcurrentModificationError, NonRetryableError, RowCountMismatchError
from ..ledger import Ledger, LedgerView, PartitionSwap, RecordCounts, StagedBatch
from ..retry import retry_call
from ..sql.template import TableName
from ..tables import PartitionManager, PartitionValues, TableMetadata
from ..tables.files import try_drop_table
from ..tables.iceberg import retry_on_conflict
from ..tables.partitions import identify_files
from ..tables.storage import require_table_formats
from ..write_tracker import WriteTracker
from .staging import create_staging_table, get_staging_table, record_partition_files
from .swap import PartitionSwapper

MAX_ATTEMPTS = 6
MAX_CONFLICTS = 20  # each means that a concurrent run has replaced the partitions


@dataclass(frozen=True)
class NewRows:
    """
    :param write_rows: executes an INSERT OVERWRITE of the given table, which may be a staging table
    :param get_expected_counts: maps the actual row counts of `partitions` to the expected ones
    """

    partitions: Sequence[PartitionValues]
    write_rows: Callable[[PartitionManager], object]
    get_expected_counts: Callable[[list[int]], list[int]]

    def require_counts(self, table: TableMetadata, row_counts: Mapping[PartitionValues, int]) -> None:
        actual = [row_counts[partition] for partition in self.partitions]
        for partition, count, expected in zip(self.partitions, actual, self.get_expected_counts(actual), strict=True):
            if count != expected:
                raise RowCountMismatchError(
                    f"Spark wrote {count:,} rows for {table.format_partition(partition)}, not {expected:,}.",
                    "Run the task again.",
                )


@dataclass(frozen=True)
class Replacement:
    """
    :param file_ids: as `PartitionManager.identify_files` returns them
    :param swap_id: the swap that the caller must remove from the ledger
    """

    file_ids: Mapping[PartitionValues, list[str]]
    swap_id: str = ""


def replace_file_partitions(
    table: PartitionManager,
    ledger: Ledger,
    rows: NewRows,
    batch_id: str,
    writes: WriteTracker,
    is_needed: Callable[[LedgerView], bool] = lambda _: True,
    *,
    is_quarantine: bool = False,
) -> Replacement | None:
    """Stage the rows and swap them in. Return None after a conflict with a concurrent run.

    The target itself is never overwritten: Spark deletes a partition's directory before it renames the new one.
    """
    session, target, name = table.session, table.target, get_staging_table(ledger, batch_id)
    swapper = PartitionSwapper(target, ledger, session, writes, is_quarantine=is_quarantine)
    swapper.finish_swaps(rows.partitions)
    require_table_formats(table, rows.partitions)
    try:
        staging = PartitionManager(session, create_staging_table(session, ledger, batch_id, target))
        rows.write_rows(staging)
        row_counts = staging.count_rows(rows.partitions, is_unread=True)
        rows.require_counts(target, row_counts)
        counts = RecordCounts(written=sum(row_counts.values()))
        batch, staged = record_partition_files(
            staging, StagedBatch(batch_id, counts, directory=staging.target.location)
        )
    except BaseException as error:
        try_drop_table(session, name)
        if (
            isinstance(error, NonRetryableError)
            and batch_id in error.cause
            and re.search("not (found|exist)", error.cause)
        ):
            return None  # a concurrent run that has committed the slice has dropped the staging table
        raise
    swap = PartitionSwap(batch_id, tuple(rows.partitions), (batch,), is_quarantine=is_quarantine)
    if not ledger.register_swap(swap, is_needed):
        try_drop_table(session, name)
        return None
    if (files := swapper.apply_swap(swap, staged_files=staged)) is None:
        ledger.remove_swap(swap.id)
        return None
    return Replacement({partition: identify_files(files[partition]) for partition in files}, swap.id)


def replace_iceberg_partitions(table: PartitionManager, rows: NewRows, writes: WriteTracker) -> Replacement:
    """An overwrite is one snapshot. It is repeated if a concurrent run's has changed the row counts."""

    def write_and_verify() -> None:
        with writes.track_insert():
            retry_on_conflict(lambda: rows.write_rows(table))
        row_counts = table.count_rows(rows.partitions)
        expected = rows.get_expected_counts([row_counts[partition] for partition in rows.partitions])
        # A dynamic overwrite changes only the partitions for which it has rows.
        emptied = [key for key, count in zip(rows.partitions, expected, strict=True) if row_counts[key] and not count]
        table.drop_partitions(emptied)
        rows.require_counts(table.target, row_counts | table.count_rows(emptied))

    retry_call(write_and_verify, MAX_ATTEMPTS, RowCountMismatchError)
    return Replacement(table.identify_files(rows.partitions))


def build_replacement_conflict(table: TableName) -> ConcurrentModificationError:
    return ConcurrentModificationError(
        f"Concurrent runs kept replacing the same partitions of {table}.", "Run fewer concurrent loads of this window."
    )
