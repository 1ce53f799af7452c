"""Applies each group of adjacent slices to the table, and then commits the slices in the ledger."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from string.templatelib import Template

from ...config import LoadConfig
from ...errors import (
    ConflictingArgumentsError,
    InvalidArgumentError,
    KeyMismatchError,
    RowCountMismatchError,
    UnsupportedTableError,
)
from ...formats.columns import IS_EXCLUDED
from ...ledger import Ledger, RecordCounts, RowVersion, SliceEntry
from ...ledger.upsert_transitions import get_upsert_state, update_upsert_state
from ...partitioning import is_time_pattern
from ...pipeline import PipelineExecutor
from ...pipeline.stages import drop_excluded_rows, drop_retractions
from ...planning.plan import WritePlan
from ...sql.relation import Relation
from ...sql.session import SqlSession, Statement, StatementKind
from ...tables import TableMetadata
from ...tables.statistics import clear_hive_row_count
from ..protocol import LOADED_AND_EXPIRED, SliceResult
from ..quarantine import Quarantine
from .iceberg_committer import IcebergCommitter
from .insert_committer import InsertCommitter
from .log_changes import open_log_changes
from .parquet_committer import ParquetCommitter
from .partitioned_committer import PartitionedParquetCommitter
from .protocols import ChangeSet, Committer, pin_pipeline_keys
from .record_changes import open_record_changes
from .row_layout import POSITION, RowLayout

logger = logging.getLogger(__name__)


class UpsertWriter:
    """The `Writer` for a table with `primary_key`."""

    def __init__(self, config: LoadConfig, table: TableMetadata, ledger: Ledger, session: SqlSession) -> None:
        self._config, self._table, self._ledger, self._session = config, table, ledger, session
        self._has_applied_changes = False
        # Iceberg partitions the rows itself, so its partition columns are written like any others.
        self._committer = _get_committer_class(table)(
            session, table.with_partition_columns(()), ledger, config.run.writes
        )

    def write_slices(self, executor: PipelineExecutor, write: WritePlan) -> Iterator[SliceResult]:
        clear_hive_row_count(self._session, self._table)
        expired, groups = self._group_slices(executor, write)
        layout = RowLayout.from_pipeline(executor.pipeline)
        if expired:
            self._committer.restore_slices(layout, expired)
        yield from (SliceResult(entry, LOADED_AND_EXPIRED) for entry in expired)
        version = RowVersion(self._config.mapping_hash, self._table.columns_hash)
        for group in groups:
            counts = self._write_group(executor, group)
            yield from map(SliceResult, self._ledger.commit_slices(group, counts, version, self._config.run.task))
        if not self._has_applied_changes:  # otherwise the committer has just recovered the table
            self._committer.recover_table(layout)

    def merge_slice(self, executor: PipelineExecutor, entry: SliceEntry) -> RecordCounts:
        """Apply the changes that `executor` reads for `entry`, and commit nothing in the ledger."""
        clear_hive_row_count(self._session, self._table)
        [counts] = self._write_group(executor, [entry])
        self._committer.recover_table(RowLayout.from_pipeline(executor.pipeline))
        return counts

    def explain_slices(self, executor: PipelineExecutor, write: WritePlan) -> list[Template | Statement]:
        for group in self._group_slices(executor, write)[1]:
            with self._open_changes(executor, group) as changes:
                if not changes:
                    continue
                with changes.execution.materialize_rows(changes.build_columns()) as rows:
                    if _has_effect(changes, rows, _verify_counts(changes, rows)):
                        statements = changes.explain_staging(rows)
                        has_write = any(map(_is_write, statements))
                        return statements if has_write else statements + self._committer.explain_changes(changes)
        return []

    def _group_slices(
        self, executor: PipelineExecutor, write: WritePlan
    ) -> tuple[list[SliceEntry], list[list[SliceEntry]]]:
        """Check the keys. Return the committed slices that Kafka no longer has, and the groups of the others."""
        # Even a load without changes may rewrite the table, so the keys are checked first.
        pin_pipeline_keys(get_upsert_state(self._ledger.cached_state), executor.pipeline)
        expired = [entry for entry in write.entries if entry.is_committed and not executor.can_read(entry)]
        return expired, list(executor.group_slices(entry for entry in write.entries if entry not in expired))

    def _open_changes(
        self, executor: PipelineExecutor, entries: Sequence[SliceEntry]
    ) -> AbstractContextManager[ChangeSet | None]:
        """The value is None if the slices have no offsets."""
        open_changes = open_log_changes if executor.pipeline.change_log else open_record_changes
        return open_changes(executor, entries, self._ledger, self._session)

    def _write_group(self, executor: PipelineExecutor, entries: Sequence[SliceEntry]) -> list[RecordCounts]:
        with self._open_changes(executor, entries) as changes:
            if not changes:
                return [RecordCounts(messages=0 if executor.pipeline.change_log else None)] * len(entries)
            logger.info("Merging %s offsets.", f"{changes.execution.scan.offset_count:,}")
            with changes.execution.materialize_rows(changes.build_columns()) as rows:
                counts = _verify_counts(changes, rows)
                if _has_effect(changes, rows, counts):
                    if changes.register_changes(state := get_upsert_state(self._ledger.cached_state)) != state:
                        update_upsert_state(self._ledger, changes.register_changes)
                    changes.commit_changes(rows, self._apply_changes)
            Quarantine(self._session, self._table, self._ledger).replace_records(changes.execution)
        return counts

    def _apply_changes(self, changes: ChangeSet) -> None:
        self._committer.apply_changes(changes)
        self._has_applied_changes = True


def resolve_primary_key(config: LoadConfig, table: TableMetadata) -> LoadConfig:
    """Return `config` with the key of a table on which an INSERT replaces rows, which only an upsert can load."""
    if not table.replaces_by_key:
        return config
    arguments = {
        "mode": config.mode != "auto",
        "A time pattern without event_time": not config.event_time
        and any(map(is_time_pattern, config.partition_patterns.values())),
    }
    if conflicts := [name for name, is_set in arguments.items() if is_set]:
        raise ConflictingArgumentsError(
            f"{conflicts[0]} cannot be used with {table.name}, which keeps one row for each primary key.",
            "Remove that from the task. The rows' values determine any partitions.",
        )
    if table.is_wide and config.schema_mode != "keep":
        raise UnsupportedTableError(
            f'schema="{config.schema_mode}" needs DDL, which Spark cannot run on the wide table {table.name}.',
            'Set schema="keep", and create or alter the table through its own database.',
        )
    if not (declared_key := table.declared_key):
        if config.primary_key:
            return config
        raise InvalidArgumentError(
            f"An INSERT into {table.name} replaces the row of its key, which Spark does not report.",
            "Set primary_key to the columns of the table's PRIMARY KEY.",
        )
    if config.primary_key and set(map(str.lower, config.primary_key)) != set(map(str.lower, declared_key)):
        raise KeyMismatchError(
            f"primary_key={list(config.primary_key)} differs from the key of {table.name}, {list(declared_key)}.",
            "Set primary_key to the table's key, or omit it.",
        )
    return config.model_copy(update={"primary_key": declared_key})


def require_upsert_support(table: TableMetadata) -> None:
    _get_committer_class(table).require_support(table)


def _get_committer_class(table: TableMetadata) -> type[Committer]:
    if table.replaces_by_key:
        return InsertCommitter
    if table.is_iceberg:
        return IcebergCommitter
    return PartitionedParquetCommitter if table.partition_columns else ParquetCommitter


def _verify_counts(changes: ChangeSet, rows: Relation) -> list[RecordCounts]:
    """Reconcile the decoded `rows` with Kafka's records, and return each slice's counts."""
    scan, written = changes.execution.scan, drop_excluded_rows(drop_retractions(rows))
    coordinates = t"{POSITION}.topic AS topic, {POSITION}.part AS `partition`, {POSITION}.pos AS `offset`"
    totals = scan.aggregate_by_slice([t"count(*)"], t"(SELECT {coordinates} FROM {written.source})")
    row_counts = [totals.get(index, (0,))[0] for index in range(len(scan.entries))]
    counts = changes.reconcile_counts(row_counts)
    for entry, row_count, expected in zip(scan.entries, row_counts, counts, strict=True):
        if row_count != expected.written:
            raise RowCountMismatchError(
                f"Spark decoded {row_count:,} rows for {entry.window}, but {expected.written:,} were expected.",
                "Run the task again.",
            )
    return counts


def _has_effect(changes: ChangeSet, rows: Relation, counts: Sequence[RecordCounts]) -> bool:
    if changes.truncations or changes.rewrites_rows or any(slice_counts.written for slice_counts in counts):
        return True
    first_row = t"SELECT 1 FROM {rows.source} LIMIT 1"
    return IS_EXCLUDED in rows.columns and bool(changes.execution.scan.session.execute(first_row))


def _is_write(statement: Template | Statement) -> bool:
    return isinstance(statement, Statement) and statement.kind is StatementKind.WRITE
