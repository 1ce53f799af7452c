"""Writes committed slices again, after their mapping was corrected.

Nothing changes until every slice has been decoded once. An appended slice's new batch is then staged and replaces the
old one in the ledger, which lists the superseded files. From there, any run can finish the reload.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from ..config import LoadConfig
from ..error_context import release_leases_on_failure, report_table_state, send_heartbeats
from ..errors import (
    ConcurrentModificationError,
    LoadError,
    MappingChangedError,
    SliceNotReloadableError,
    UntrackedRowsError,
    format_list,
)
from ..ledger import LedgerView, PartitionSwap, RowVersion, SliceEntry, SliceKey, SliceStatus, StagedBatch
from ..ledger.ledger import SupersededFiles
from ..load import create_slicer
from ..pipeline import PipelineExecutor, build_pipeline
from ..planning.plan import LoadPlan, WriteMode
from ..planning.planner import require_same_topics, require_same_upsert_mode
from ..planning.retention import RetentionChecker
from ..planning.topics import fetch_retention
from ..schema import apply_schema_evolution, resolve_renamed_keys
from ..tables import create_partition_manager
from ..tables.storage import require_table_formats
from ..window import Window, get_time_ms
from ..writers import AppendWriter, SliceResult, create_writer
from ..writers.append.dynamic_partitions import require_no_overwritten_partition
from ..writers.append.inventory import (
    DataFile,
    FileInventory,
    collect_partitions,
    format_partitions,
    group_by_shared_partitions,
)
from ..writers.append.verification import RowVerifier
from ..writers.compaction import compact_after_load
from ..writers.orphans import drop_orphans, generate_batch_id
from ..writers.quarantine import Quarantine
from ..writers.upsert.table_replacement import widen_table
from .context import TableContext


class Reload:
    """The constructor makes every check that needs no decoding.

    :param include_neighbors: also reload the other slices of these topics that share a partition with `entries`
    """

    def __init__(
        self, context: TableContext, config: LoadConfig, entries: Sequence[SliceEntry], *, include_neighbors: bool
    ) -> None:
        self._config, self._table, self._ledger, self._session = config, context.table, context.ledger, context.session
        kafka, ledger, session = context.kafka, context.ledger, context.session
        with report_table_state(config):
            view = ledger.read_state()
            retention = fetch_retention(config, kafka, view.state)
            layout, slicer = create_slicer(config, Window(0, 0), self._table)
            require_same_upsert_mode(config, view.state)
            require_same_topics(config, kafka, retention)
            entries = [entry for entry in map(view.get_entry, entries) if entry.status is not SliceStatus.REGISTERED]
            if include_neighbors and not config.primary_key:
                entries = _merge_entries(entries, self._find_neighbors(view, retention, entries))
            for entry in entries:
                slicer.require_same_partitioning(entry)
            appended = [entry for entry in entries if entry.batch]
            inventory = self._list_files(appended)
            groups = self._find_inseparable(inventory, appended)
            self.entries = _merge_entries(entries, chain(*groups))
            for entry in chain(*groups):
                slicer.require_same_partitioning(entry)
            _require_retained([entry for entry in self.entries if retention.is_expired(entry)])
            self._plan = plan = LoadPlan(self.entries, layout, retention, bool(config.primary_key))
            self._table = apply_schema_evolution(config, self._table, plan, ledger, kafka, session)
            self._config = config = resolve_renamed_keys(config, ledger.cached_state)
            pipeline = build_pipeline(config, self._table, plan, ledger, kafka, session)
            self._executor = PipelineExecutor(pipeline, retention, ledger, kafka, session)
            _require_retained([entry for entry in self.entries if not self._executor.can_read(entry)])  # its look-back
            self._append_writer = AppendWriter(config, self._table, ledger, session)
            for group in groups:
                self._require_no_untracked_rows(inventory, group)
            if overwritten := [entry.partition for entry in self.entries if entry.is_overwrite]:
                create_partition_manager(session, self._table).require_replaceable(overwritten)

    def check_records(self, on_progress: Callable[[int], object]) -> None:
        """Decode every slice, and write nothing."""
        with report_table_state(self._config):
            for group in self._executor.group_slices(self.entries):
                if not self._config.primary_key:  # an upsert validates first, and never removes a key's row
                    with self._executor.open_scan(group) as execution:
                        _require_retained(execution.find_compacted())
                        with execution.verify_select() if self._config.select else execution.materialize_rows():
                            pass
                on_progress(len(group))

    def write_slices(self) -> Iterator[SliceResult]:
        config, table, ledger, session = self._config, self._table, self._ledger, self._session
        Quarantine(session, table, ledger).migrate_after_rename()
        with send_heartbeats(ledger, self.entries), release_leases_on_failure(ledger):
            widen_table(self._executor.pipeline, table, ledger, session)
            for write in self._plan.writes:
                if write.mode is WriteMode.APPEND:
                    for group in self._group_appended(write.entries):
                        yield from self._replace_batches(list(map(self._finish_slice, group)))
                else:
                    writer = create_writer(write.mode, config, table, ledger, session)
                    yield from writer.write_slices(self._executor, replace(write, is_reload=True))
                drop_orphans(session, ledger, write.entries)
        if config.compact:
            entries = list(map(ledger.get_cached_state().get_entry, self.entries))
            compact_after_load(table, self._plan.layout, entries, ledger, session)

    def _group_appended(self, entries: Sequence[SliceEntry]) -> list[list[SliceEntry]]:
        """Group the slices that share a partition, so that its rows change in one step."""
        keys = {entry.key for entry in entries}
        groups = group_by_shared_partitions(self._ledger.read_state(), entries)
        return [[entry for entry in group if entry.key in keys] for group in groups]

    def _find_neighbors(
        self, view: LedgerView, retention: RetentionChecker, entries: Sequence[SliceEntry]
    ) -> list[SliceEntry]:
        """An expired slice can stay as it is if it has this mapping already."""
        return [
            other
            for other in view.find_in_partitions(
                collect_partitions(entry for entry in entries if not entry.is_overwrite)
            )
            if other.batch and self._config.selects_topics(other.topics)
            if not (self._config.matches_hash(other.mapping_hash) and retention.is_expired(other))
        ]

    def _find_inseparable(self, inventory: FileInventory, entries: Sequence[SliceEntry]) -> list[list[SliceEntry]]:
        """Return the slices that can be replaced only together, and only if their partitions contain nothing else.

        Those are the slices whose files were compacted and, on Iceberg, all that share a partition.
        """
        inseparable = [
            entry
            for entry in map(inventory.view.get_entry, entries)
            if entry.batch and (self._table.is_iceberg or (entry.is_committed and inventory.may_be_rewritten(entry)))
        ]
        groups = [
            [entry for entry in group if entry.batch]
            for group in group_by_shared_partitions(inventory.view, inseparable)
        ]
        for group in groups:
            if not all(self._config.selects_topics(entry.topics) for entry in group):
                raise self._build_untracked_rows_error(group)
        return groups

    def _require_no_untracked_rows(self, inventory: FileInventory, group: Sequence[SliceEntry]) -> None:
        """Untracked files are replaced too, so they must contain only rows of `group`."""
        if not inventory.find_untracked(collect_partitions(group)):
            return
        if all(entry.is_committed for entry in group):
            verifier = RowVerifier(self._executor, self._ledger, self._session)
            if comparison := verifier.compare_rows(group):
                if not comparison.untracked_rows:
                    return
            # With another mapping the old rows cannot be computed, so only their count can be compared.
            elif not any(
                entry.has_untracked_rows or entry.missing_rows for entry in group
            ) and not verifier.count_row_deficit(group):
                return
        raise self._build_untracked_rows_error(group)

    def _build_untracked_rows_error(self, group: Sequence[SliceEntry]) -> UntrackedRowsError:
        partitions = format_partitions(self._table, group)
        reason = "Iceberg's SQL cannot delete by file" if self._table.is_iceberg else "its files were compacted"
        return UntrackedRowsError(
            f"{partitions} may have rows that these slices did not write, and {reason}, "
            "so the rows to replace cannot be distinguished from those to keep.",
            f"Back up the rows to keep, empty {partitions}, run this again, and restore them.",
        )

    def _list_files(self, entries: Sequence[SliceEntry]) -> FileInventory:
        partitions = collect_partitions(entries)
        # The files of an external table's dropped partition reappear when it is added.
        create_partition_manager(self._session, self._table).add_partitions(partitions)
        return FileInventory(self._session, self._table, self._ledger, partitions)

    def _finish_slice(self, entry: SliceEntry) -> SliceEntry:
        """Only a committed batch can be replaced, because the files of any other may still be published."""
        self._append_writer.committer.finish_swaps(entry)
        if (entry := self._ledger.read_state().get_entry(entry)).is_committed:
            return entry
        with suppress(MappingChangedError):
            self._append_writer.write_slice(self._executor, entry)
        return self._ledger.read_state().get_entry(entry)

    def _replace_batches(self, group: Sequence[SliceEntry]) -> Iterator[SliceResult]:
        writer, started_ms = self._append_writer, get_time_ms()
        staged: dict[SliceKey, StagedBatch] = {}
        try:
            staged.update(writer.stage_batches(self._executor, group))
            # Kafka may have compacted the topic since the check, which in a long reload was hours ago.
            _require_retained(
                [
                    entry
                    for entry in group
                    if entry.counts and staged[entry.key].counts.record_count < entry.counts.record_count
                ]
            )
            group = writer.committer.isolate_batches(group)
            files = self._find_superseded_files(group)
            new_partitions = collect_partitions(replace(entry, batch=staged[entry.key]) for entry in group)
            require_table_formats(
                create_partition_manager(self._session, self._table), new_partitions | collect_partitions(group)
            )
        except LoadError:
            for batch in staged.values():
                writer.committer.discard_batch(batch)
            raise

        def validate_partitions(view: LedgerView) -> None:
            neighbors = (other for other in view.find_in_partitions(collect_partitions(group)) if other.batch)
            if swap and view.state.find_swap(swap.partitions):
                raise _build_concurrent_write_error(group)
            if self._table.is_iceberg and any(other.key not in staged for other in neighbors):
                raise _build_concurrent_write_error(group)
            for entry in group:
                require_no_overwritten_partition(self._table, entry, staged[entry.key].partitions, view)

        replacements = [
            (entry, staged[entry.key], [(file.partition, file.name) for file in files[entry.key]]) for entry in group
        ]
        version = RowVersion(self._config.mapping_hash, self._table.columns_hash)
        swap = None if self._table.is_iceberg else _define_swap(replacements)
        entries = self._ledger.replace_batches(replacements, version, started_ms, validate_partitions, swap)
        for entry in entries:
            if entry.batch != staged[entry.key]:
                writer.committer.discard_batch(staged[entry.key])
        for old, entry in zip(group, entries, strict=True):
            entry = writer.finish_reloads(entry)
            if entry.batch and old.batch and entry.batch.id == old.batch.id:  # it was rolled back, or compacted
                raise _build_concurrent_write_error(group)
            yield writer.write_slice(self._executor, entry)

    def _find_superseded_files(self, group: Sequence[SliceEntry]) -> dict[SliceKey, list[DataFile]]:
        """List the files after staging, which takes long."""
        inventory = self._list_files(group)
        if not (inseparable := self._find_inseparable(inventory, group)):
            return {entry.key: inventory.get_batch_files(entry) for entry in group}
        if not {entry.key for entry in chain(*inseparable)} <= {entry.key for entry in group}:
            raise _build_concurrent_write_error(group)
        for entries in inseparable:
            self._require_no_untracked_rows(inventory, entries)
        return {
            entry.key: [*inventory.get_batch_files(entry), *inventory.find_untracked(entry.partitions)]
            for entry in group
        }


def _define_swap(replacements: Sequence[tuple[SliceEntry, StagedBatch, SupersededFiles]]) -> PartitionSwap | None:
    """Return None if there are no old or new files."""
    entries, batches, files = zip(*replacements, strict=True)
    superseded = tuple(sorted(set(chain(*files))))
    partitions = collect_partitions(replace(entry, batch=batch) for entry, batch, _ in replacements)
    partitions |= {partition for partition, _ in superseded}
    return (
        PartitionSwap(generate_batch_id(entries[0]), tuple(sorted(partitions)), batches, superseded)
        if partitions
        else None
    )


def _merge_entries(entries: Iterable[SliceEntry], others: Iterable[SliceEntry]) -> list[SliceEntry]:
    return sorted({entry.key: entry for entry in [*entries, *others]}.values(), key=lambda entry: entry.window)


def _build_concurrent_write_error(group: Sequence[SliceEntry]) -> ConcurrentModificationError:
    return ConcurrentModificationError(
        f"A concurrent run or an external writer wrote to the partitions of {group[0].window} during the reload.",
        "They keep their old rows. Pause that writer, and run this again.",
    )


def _require_retained(incomplete: Sequence[SliceEntry]) -> None:
    if incomplete:
        raise SliceNotReloadableError(
            f"Kafka no longer has all records of {format_list((entry.window for entry in incomplete), 3)}, "
            "so the table has the only copy of some rows that the reload would replace.",
            "Reload only partitions that have no such slice, and correct the others with SQL.",
        )
