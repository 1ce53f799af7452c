"""Drives an appended slice through the states of `SliceStatus`. A committer handles the table format."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from string.templatelib import Template

from ...config import LoadConfig
from ...errors import (
    ConnectionUnavailableError,
    ExternalRewriteError,
    LoadError,
    MappingChangedError,
    PartitionConflictError,
    RowCountMismatchError,
    SliceNotReloadableError,
)
from ...ledger import Ledger, RecordCounts, RowVersion, SliceEntry, SliceKey, SliceStatus, StagedBatch
from ...pipeline import PipelineExecutor
from ...pipeline.execution import ComputedColumns
from ...planning.plan import WritePlan
from ...sql.session import SqlSession, Statement
from ...tables import PartitionValues, TableMetadata
from ..protocol import ALREADY_LOADED, SliceResult
from ..quarantine import Quarantine
from .committer import MAX_ATTEMPTS, AppendCommitter, BatchState, StagingArea
from .dynamic_partitions import RoutedRows, require_no_overwritten_partition, route_rows
from .file_committer import FileCommitter
from .iceberg_committer import IcebergCommitter
from .iceberg_reload import IcebergReloader
from .inventory import format_partitions
from .single_pass import write_in_single_pass
from .source_tables import open_changes
from .superseded_files import build_rewrite_error, delete_superseded_files, format_rewrite_steps
from .verification import RowVerifier, can_decode

logger = logging.getLogger(__name__)

type Step = SliceResult | SliceEntry
"""The result of a finished slice, or the entry from which to continue."""


class AppendWriter:
    def __init__(self, config: LoadConfig, table: TableMetadata, ledger: Ledger, session: SqlSession) -> None:
        self._config, self._table, self._ledger, self._session = config, table, ledger, session
        self._quarantine = Quarantine(session, table, ledger)
        committer_class = IcebergCommitter if table.is_iceberg else FileCommitter
        self.committer: AppendCommitter = committer_class(table, ledger, session, config.run.writes)
        self._reloader = (
            IcebergReloader(config, table, ledger, session, self.committer)
            if isinstance(self.committer, IcebergCommitter)
            else None
        )

    def write_slices(self, executor: PipelineExecutor, write: WritePlan) -> Iterator[SliceResult]:
        # Slices that have a batch go first, so that a changed mapping is rejected before any rows are added.
        for entry in sorted(write.entries, key=lambda entry: entry.batch is None):
            yield self.write_slice(executor, entry)

    def explain_slices(self, executor: PipelineExecutor, write: WritePlan) -> list[Template | Statement]:
        for entry in write.entries:
            if entry.is_committed and entry.batch and not entry.batch.is_empty:
                self._require_same_mapping(entry)
        for entry in (entry for entry in write.entries if not entry.batch):
            statements, area = self.committer.explain_staging(entry)
            with executor.open_scan([entry]) as execution:
                if not entry.is_dynamic:
                    with execution.verify_select():
                        return [*statements, execution.build_insert(*self._build_destination(entry, area))]
                with route_rows(execution, area.partitions, self._ledger, is_dry_run=True) as routed:
                    return [*statements, *filter(None, [routed.insert])]
        return []

    def write_slice(self, executor: PipelineExecutor, entry: SliceEntry) -> SliceResult:
        """Bring the slice to COMMITTED.

        A first run takes one iteration: `_stage_and_register`, then `_publish_and_commit`. Further iterations follow
        a concurrent run's change of the batch, or repair a batch whose files are missing.
        """
        for _ in range(MAX_ATTEMPTS):
            was_committed = entry.is_committed
            if entry.status is SliceStatus.REGISTERED:
                entry = self._stage_and_register(executor, entry)
            entry = self.finish_reloads(entry)
            if not (batch := entry.batch):
                continue
            self.committer.finish_swaps(entry)
            if not was_committed and not batch.is_invalidated:
                self._reconcile_quarantine(executor, entry, batch)
            entry = delete_superseded_files(
                self._config, self._table, self._ledger, self._session, self.committer, entry
            )
            if entry.batch != batch:
                continue
            match entry.status:
                case SliceStatus.STAGED:
                    step = self._publish_and_commit(executor, entry, batch)
                case SliceStatus.COMMITTED:
                    step = self._verify_committed(executor, entry, batch)
                case _:
                    step = self._remove_invalidated(entry, batch)
            if isinstance(step, SliceResult):
                return step
            entry = step
        raise RowCountMismatchError(
            f"The files of {entry.window} are still missing from {format_partitions(self._table, [entry])} "
            f"after {MAX_ATTEMPTS} attempts.",
            "Make sure that no external writer deletes files there, and run the task again.",
        )

    def stage_batch(self, executor: PipelineExecutor, entry: SliceEntry) -> StagedBatch:
        """Write the slice's rows where no reader sees them, and reconcile their count."""
        return self.committer.stage_batch(entry, partial(self._write_rows, executor, entry))

    def stage_batches(
        self, executor: PipelineExecutor, group: Sequence[SliceEntry]
    ) -> Iterator[tuple[SliceKey, StagedBatch]]:
        """Stage the batches that are to replace those of `group`."""
        if self._reloader:
            yield from self._reloader.stage_batches(group, partial(self._write_rows, executor)).items()
        else:
            yield from ((entry.key, self.stage_batch(executor, entry)) for entry in group)

    def finish_reloads(self, entry: SliceEntry) -> SliceEntry:
        return self._reloader.finish_reloads(entry) if self._reloader else entry

    def _stage_and_register(self, executor: PipelineExecutor, entry: SliceEntry) -> SliceEntry:
        logger.info("Staging %s: %s offsets.", entry.window, f"{entry.offset_count:,}")
        try:
            batch = self.stage_batch(executor, entry)
        except ConnectionUnavailableError:
            raise
        except LoadError:  # a concurrent run that has committed the slice drops this run's staging table
            if not (current := self._ledger.read_state().get_entry(entry)).is_committed:
                raise
            return current
        version = RowVersion(self._config.mapping_hash, self._table.columns_hash)
        validate = partial(require_no_overwritten_partition, self._table, entry, batch.partitions)
        swap = self.committer.plan_swap(entry, batch) if isinstance(self.committer, FileCommitter) else None
        try:
            entry = self._ledger.register_batch(entry, batch, version, validate, swap)
        except PartitionConflictError:  # after any other failure, the batch may be registered
            self.committer.discard_batch(batch)
            raise
        if entry.batch is None or entry.batch.id != batch.id:
            self.committer.discard_batch(batch)
        return entry

    def _write_rows(
        self, executor: PipelineExecutor, entry: SliceEntry, area: StagingArea
    ) -> tuple[RecordCounts, tuple[PartitionValues, ...]]:
        with executor.open_scan([entry]) as execution, open_changes(execution, self._ledger):
            if not entry.is_dynamic:
                routed = RoutedRows()
                with execution.verify_select():
                    execution.insert_rows(*self._build_destination(entry, area))
            elif written := write_in_single_pass(execution, area.partitions, self._ledger):
                routed = written
            else:
                with route_rows(execution, area.partitions, self._ledger) as routed:
                    if routed.insert:
                        self._session.execute(routed.insert)
            row_count = area.count_rows() if routed.row_count is None else routed.row_count
            [counts] = execution.reconcile_counts([row_count], was_empty=True)
            if row_count != counts.written:
                raise RowCountMismatchError(
                    f"Spark staged {row_count:,} rows for {entry.window}, not {counts.written:,}.",
                    "Run the task again.",
                )
            # Bad records are stored before the batch is registered, because Kafka may delete them before a retry.
            # If another batch is registered already, the quarantine must keep that batch's records.
            if counts.rejected and not self._ledger.read_state().get_entry(entry).batch:
                self._quarantine.replace_records(execution)
        return replace(counts, late=routed.late_count), routed.partitions

    def _build_destination(self, entry: SliceEntry, area: StagingArea) -> tuple[Template, ComputedColumns]:
        target, constants = area.partitions.build_insert_target(entry.partition)
        return t"INSERT {area.insert_mode} TABLE {target}", dict(
            zip(self._table.partition_columns, constants, strict=False)
        )

    def _reconcile_quarantine(self, executor: PipelineExecutor, entry: SliceEntry, batch: StagedBatch) -> None:
        """Rewrite the quarantine only if it is stale: a concurrent run or a reload may have used another mapping."""
        if not batch.counts.rejected:
            self._quarantine.clear_slice(entry)
        elif can_decode(executor, entry) and (
            entry.superseded_files
            or batch.previous
            or not self._quarantine.has_record_count(entry, batch.counts.rejected)
        ):
            with executor.open_scan([entry]) as execution:
                execution.reproduce_bad_records(batch.counts)
                self._quarantine.replace_records(execution)

    def _publish_and_commit(self, executor: PipelineExecutor, entry: SliceEntry, batch: StagedBatch) -> Step:
        state = self.committer.publish_batch(entry, batch)
        if changed_entry := self._repair_slice(executor, entry, batch, state):
            return changed_entry
        self.committer.update_statistics(batch, entry.partitions)
        if (entry := self._ledger.commit_batch(entry)).batch != batch:
            return entry
        self.committer.discard_batch(batch)
        self.committer.finish_swaps(entry)  # a reload's snapshot may lack these rows
        return self._finish_slice(entry, skip_reason="")

    def _verify_committed(self, executor: PipelineExecutor, entry: SliceEntry, batch: StagedBatch) -> Step:
        state = self.committer.inspect_batch(entry, batch)
        detail = ", and its files have been rewritten since" if state is BatchState.REWRITTEN else ""
        return self._repair_slice(executor, entry, batch, state) or self._finish_slice(entry, ALREADY_LOADED + detail)

    def _remove_invalidated(self, entry: SliceEntry, batch: StagedBatch) -> Step:
        if batch.segments:
            [entry] = self.committer.isolate_batches([entry])
        if entry.batch != batch or not self.committer.delete_published_files(entry, batch):
            return entry
        self.committer.discard_batch(batch)
        return self._ledger.remove_batch(entry)

    def _finish_slice(self, entry: SliceEntry, skip_reason: str) -> SliceResult:
        self._require_same_mapping(entry)
        return SliceResult(self._ledger.record_missing_rows(entry, 0) if entry.missing_rows else entry, skip_reason)

    def _repair_slice(
        self, executor: PipelineExecutor, entry: SliceEntry, batch: StagedBatch, state: BatchState
    ) -> SliceEntry | None:
        """Return None if the table has the slice's rows, and otherwise the entry from which to start again."""
        is_outdated = batch.is_empty and not self._config.matches_hash(entry.mapping_hash)  # no row can be duplicated
        if state is BatchState.COMPLETE and not is_outdated:
            return None
        current = self._ledger.read_state().get_entry(entry)
        if (current.batch, current.status) != (batch, entry.status):
            return current
        if self._has_rewritten_rows(executor, current, state):
            return None
        if not (current := self._invalidate_batch(executor, current, state)).batch:
            self.committer.discard_batch(batch)
        return current

    def _has_rewritten_rows(self, executor: PipelineExecutor, entry: SliceEntry, state: BatchState) -> bool:
        """Return True if the rows are in other files, as after compaction, and False if they can be appended again."""
        if state is BatchState.UNKNOWN:
            raise ExternalRewriteError(
                f"Snapshots of {self._table.name} expired while {entry.window} was being appended, "
                "so it is unknown whether its rows are there.",
                "Retain snapshots for longer than a failed task waits for its retry. "
                f"To repair the slice, {format_rewrite_steps(self._config, self._table, entry)}",
            )
        if state is not BatchState.REWRITTEN:
            return False
        if not entry.is_committed:
            raise build_rewrite_error(self._config, self._table, entry)
        self._require_same_mapping(entry)
        return RowVerifier(executor, self._ledger, self._session).verify_slice(entry)

    def _invalidate_batch(self, executor: PipelineExecutor, entry: SliceEntry, state: BatchState) -> SliceEntry:
        partitions, is_reloadable = format_partitions(self._table, [entry]), executor.can_read(entry)
        if is_reloadable and state is BatchState.INCOMPLETE:  # the remaining files may have records' only copy
            with executor.open_scan([entry]) as execution:
                is_reloadable = not execution.find_compacted()
        reason = (
            "the mapping has changed" if state is BatchState.COMPLETE else f"its rows are missing from {partitions}"
        )
        if not is_reloadable:
            command = self._config.commands.format_accept_loss(entry.topics, entry.window)
            raise SliceNotReloadableError(
                f"Kafka no longer has all records of {entry.window}, so it cannot be loaded again, although {reason}.",
                "Exclude that slice from the run. Only a backup can restore its rows."
                if entry.is_committed
                else f"To load the remaining records: {command}",
            )
        logger.warning("Loading %s again, because %s.", entry.window, reason)
        return self._ledger.invalidate_batch(entry)

    def _require_same_mapping(self, entry: SliceEntry) -> None:
        if not self._config.matches_hash(entry.mapping_hash):
            command = self._config.format_backfill(entry.window, "--reload")
            raise MappingChangedError(
                f"Slice {entry.window} was loaded with another mapping or select. Its rows cannot be overwritten, "
                f"because it shares {format_partitions(self._table, [entry])} with other slices.",
                f"Restore the previous mapping. To apply the new one: {command}",
            )
