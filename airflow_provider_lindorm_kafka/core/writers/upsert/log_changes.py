"""The changes of a change log, and the checks of the source tables that its messages name."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from string.templatelib import Template

from ...errors import StatementError
from ...formats.cdc import CHANGES, ChangeLog
from ...formats.cdc.change_log import SourceSummary
from ...formats.cdc.legacy_keys import require_same_key_values
from ...formats.cdc.options import ChangeOptions
from ...formats.cdc.source_checks import has_match, require_matching_table
from ...kafka.reader import PartitionOffsets
from ...ledger import Ledger, LedgerView, RecordCounts, SliceEntry
from ...ledger.upsert_state import Truncation, UpsertState
from ...ledger.upsert_transitions import (
    get_upsert_state,
    mark_truncations_applied,
    pin_topic_source,
    register_key_changes,
    register_source_tables,
    register_table_match,
    register_truncations,
    select_truncations,
    update_upsert_state,
)
from ...pipeline import PipelineExecutor, ScanExecution
from ...pipeline.change_cache import cache_changes
from ...pipeline.changes import validate_retractions
from ...sql.relation import Relation
from ...sql.session import SqlSession, Statement, build_view_statement, build_write_statement
from ...sql.template import TableName
from ...sql.types import Column, build_definitions
from ...tables.files import try_drop_table
from ...window import Window
from .change_history import CHANGE_COLUMNS, get_entry_columns, select_new_entries
from .column_rules import ColumnRules
from .history_query import (
    build_upsert_queries,
    build_version_queries,
    find_truncations,
    is_sharded,
    translate_check_failures,
)
from .newest_entries import WholeRowChanges, needs_column_merge
from .protocols import ChangeSet, UpsertQueries
from .row_layout import IS_DELETE_ENTRY, NEW_CHANGES


@contextmanager
def open_log_changes(
    executor: PipelineExecutor, entries: Sequence[SliceEntry], ledger: Ledger, session: SqlSession
) -> Iterator[ChangeSet | None]:
    while change_log := executor.pipeline.change_log:
        with executor.open_scan(entries) as execution:
            if not execution.scan.offset_count:
                yield None
                return
            with cache_changes(execution) as sources:
                changes = LogChanges(execution, change_log, sources, ledger, session)
                if not (unrelated_tables := changes.find_unrelated_tables()):
                    changes.prepare_batch()
                    yield changes
                    return
        # Their partition DDL would be a bad record, so the scan is opened again with a view that skips it.
        executor.pipeline = replace(executor.pipeline, change_log=change_log.with_unrelated_tables(unrelated_tables))


class LogChanges(ChangeSet):
    """NEW_CHANGES has the entries that `change_history` merges. `sources` is the result of `cache_changes`."""

    is_delete = IS_DELETE_ENTRY
    is_partial = True

    def __init__(
        self,
        execution: ScanExecution,
        change_log: ChangeLog,
        sources: Sequence[SourceSummary],
        ledger: Ledger,
        session: SqlSession,
    ) -> None:
        super().__init__(execution, session)
        self._change_log, self._options, self._ledger = change_log, change_log.options, ledger
        self._applied_rules: ColumnRules | None = None
        self._end_offsets: Mapping[str, PartitionOffsets] = {}
        self._table = execution.pipeline.table.name
        if self.layout.mapping.marks_changes:
            execution.stages.append(validate_retractions)
        self._sources = sources
        self._has_key_changes = any(source.has_key_changes for source in self._sources)
        view = ledger.read_state()
        require_matching_table(self._options, self._sources, lambda: _has_matched(view, self._options))
        # This rejects a second source table before its rows are reported as bad records.
        self._state = self.register_changes(get_upsert_state(view.state))
        self._whole_rows: WholeRowChanges | None = None
        is_merged = self.layout.validity_columns or self._options.allows_shared_keys
        self._has_whole_rows = not (is_merged or any(source.has_incomplete_changes for source in sources))

    def find_unrelated_tables(self) -> set[str]:
        """Without a selection, return the tables that drop partitions and are known not to be the source."""
        if self._options.tables or not (known_tables := self._state.known_tables):
            return set()
        dropping_tables = (source.table for source in self._sources if source.has_partition_drops)
        return {table for table in dropping_tables if table.lower() not in known_tables}

    def prepare_batch(self) -> None:
        """Record a match of the selection, check the keys of a format 1 table, and set `truncations`."""
        if self._state.matched_tables != self._options.tables and has_match(self._sources):
            update_upsert_state(self._ledger, lambda state: register_table_match(state, self._options.tables))
        if not self._state.has_converted_keys:
            require_same_key_values(self._session, self.execution.scan.records, self._change_log, self._table)
        self.rewrites_rows = self._get_column_rules().is_unapplied
        if self._options.applies_truncations:
            self.truncations = self._find_unapplied_truncations()

    def limit_column_rules(self, rules: ColumnRules) -> None:
        self._end_offsets = rules.end_offsets
        self.rewrites_rows = rules.rewrites_rows or self._get_column_rules().is_unapplied

    def _get_column_rules(self) -> ColumnRules:
        """A concurrent run may add to them, so a committer's latest read of the ledger decides."""
        return ColumnRules(self.layout, self._ledger.cached_state.column_history, self.rewrites_rows, self._end_offsets)

    def register_changes(self, state: UpsertState) -> UpsertState:
        state = super().register_changes(state)
        sources = [source for source in self._sources if source.table and source.has_rows]
        for source in () if self._options.tables else sources:
            state = pin_topic_source(state, self._table, source.topic, source.table)
        state = register_source_tables(state, (source.table for source in sources))
        return register_truncations(register_key_changes(state) if self._has_key_changes else state, self.truncations)

    def build_columns(self) -> dict[Column, Template]:
        return self.layout.build_ordering_columns(self.execution.entries) | {
            column: t"{column}" for column in CHANGE_COLUMNS
        }

    def reconcile_counts(self, row_counts: Sequence[int]) -> list[RecordCounts]:
        pairs = zip(
            self.execution.reconcile_counts(row_counts, was_empty=False), self.execution.count_records(), strict=True
        )
        return [replace(counts, messages=scanned.record_count) for counts, scanned in pairs]

    def commit_changes(self, rows: Relation, apply_changes: Callable[[ChangeSet], None]) -> None:
        try:
            super().commit_changes(rows, apply_changes)
        except StatementError as error:
            if not needs_column_merge(error):
                raise
            self._has_whole_rows = False
            super().commit_changes(rows, apply_changes)

    @contextmanager
    def stage_changes(self, rows: Relation) -> Iterator[None]:
        table, statements = self._plan_staging(rows)
        try:
            for statement in statements:
                self._session.execute(statement)
            with translate_check_failures(self.layout.mapping):
                yield
        finally:
            if table:
                try_drop_table(self._session, table)
        if self.truncations:
            update_upsert_state(self._ledger, self._mark_truncations_applied)
        if self._applied_rules and self.rewrites_rows:
            self._applied_rules.mark_applied(self._ledger)

    def explain_staging(self, rows: Relation) -> list[Template | Statement]:
        return self._plan_staging(rows)[1][:2]

    def build_queries(self, state: UpsertState, stored_rows: Template) -> UpsertQueries:
        rules = self._applied_rules = self._get_column_rules()
        arguments = (self._session, self.layout, self._change_log, state, self.truncations, rules, stored_rows)
        if self.layout.validity_columns:
            return build_version_queries(*arguments)
        return build_upsert_queries(*arguments, self._whole_rows)

    def _plan_staging(self, rows: Relation) -> tuple[TableName | None, list[Template | Statement]]:
        """Set `_whole_rows`. Return the staging table, if one is needed, and the statements that define NEW_CHANGES."""
        select_entries = partial(select_new_entries, self.layout, rows, has_key_changes=self._has_key_changes)
        # Rows of ledger format 1 have no source position.
        has_whole_rows = self._has_whole_rows and self._state.has_converted_keys
        has_whole_rows = has_whole_rows and not self.affects_other_keys(self._state)
        # Spark analyses a cached view's plan again at each use, so a long one is replaced with a table.
        is_staged = (
            not has_whole_rows or self.execution.pipeline.select or CHANGES in self.execution.records.source.values
        )
        entries, slices = select_entries(adjusts_times=not has_whole_rows), self.execution.entries
        self._whole_rows = None
        if has_whole_rows:
            window = Window(slices[0].window.start_ms, slices[-1].window.end_ms)
            change_count = sum(counts.row_count - counts.tombstone_count for counts in self.execution.count_records())
            self._whole_rows = WholeRowChanges(
                t"SELECT * FROM {NEW_CHANGES}" if is_staged else entries, window, change_count
            )
        if not is_staged:
            return None, [build_view_statement(NEW_CHANGES, select_entries())]
        table = self._ledger.name.add_suffix(f"_b{uuid.uuid4().hex}")  # `lindorm-kafka clean` recognises this suffix
        location = self._ledger.tables.build_location_clause()
        return table, [
            t"CREATE TABLE {table} ({build_definitions(get_entry_columns(self.layout))}) USING parquet{location}",
            build_write_statement(t"INSERT INTO TABLE {table} {select_entries()}"),
            build_view_statement(NEW_CHANGES, t"SELECT * FROM {table}"),
        ]

    def _find_unapplied_truncations(self) -> list[Truncation]:
        has_truncations = any(source.has_truncations for source in self._sources)
        in_batch = find_truncations(self._session, self.execution.entries) if has_truncations else ()
        # A shard's truncation fails on rows whose shard is unknown, which must not stop other windows.
        includes_stored = not is_sharded(self._options, self._state)
        return [
            truncation
            for truncation in select_truncations([*self._state.truncations, *in_batch], self._state.mode)
            if not truncation.is_applied and (includes_stored or truncation in in_batch)
        ]

    def _mark_truncations_applied(self, state: UpsertState) -> UpsertState:
        # Until the source table is known, they have not been applied to rows without a recorded one.
        is_table_known = state.known_tables or self._options.selects_one_table or self._options.selects_shards
        return mark_truncations_applied(state, self.truncations) if is_table_known else state


def _has_matched(view: LedgerView, options: ChangeOptions) -> bool:
    if matched_tables := get_upsert_state(view.state).matched_tables:
        return matched_tables == options.tables
    # Ledger format 1 did not record the selection.
    return any(entry.counts and entry.counts.written for entry in view.list_entries())
