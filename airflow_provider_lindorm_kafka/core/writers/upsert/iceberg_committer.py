"""Commits upserts to an Iceberg table. A state table stores the newest change of each key, and is merged into it."""

import logging
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from string.templatelib import Template

from ...errors import (
    InvalidStatementError,
    LoadError,
    ServiceUnavailableError,
    StatementError,
    TableNotFoundError,
    UnsupportedTableError,
    format_list,
)
from ...ledger.upsert_state import UpsertState
from ...ledger.upsert_transitions import get_upsert_state, read_upsert_state
from ...pipeline.not_null import build_not_null
from ...retry import retry_call
from ...sql.session import Statement, build_write_statement
from ...sql.template import Identifier, TableName, build_properties, join_sql
from ...sql.types import INTEGERS, Column, build_definitions, is_reserved
from ...tables import TableMetadata
from ...tables.alterations import Alteration, build_alter_statements, find_alterations
from ...tables.iceberg import COMMIT_CONFLICT_PATTERN, MAX_ATTEMPTS, execute_commit, retry_on_conflict
from ...tables.iceberg_capabilities import require_merge_support
from ...tables.iceberg_snapshots import build_expire_statement
from .history_query import select_source_rows
from .protocols import ChangeSet, Committer
from .row_layout import DELETE_MARKER, HISTORY, NEW_CHANGES, POSITION, TOMBSTONE, TRUNCATED, RowLayout

logger = logging.getLogger(__name__)

_FORMAT_PROPERTY = "lindorm_kafka.state_format"
_STATE_PROPERTIES = {
    _FORMAT_PROPERTY: "2",
    "write.metadata.metrics.default": "counts",  # the bounds in a manifest would keep a deleted row's values
}
_MAX_DDL_ATTEMPTS = 8
# A concurrent run expired the snapshot that a statement was reading.
_EXPIRED_SNAPSHOT = re.compile(r"NotFoundException|Cannot determine history|Cannot find snapshot|not an ancestor")
_MAY_INSERT = Identifier("lindorm_kafka_may_insert")
_DELETES_KEY, _FLAGS = Identifier("lindorm_kafka_deletes_key"), Identifier("lindorm_kafka_flags")

type KeyBounds = Sequence[tuple[Column, int, int]]
type MergeBuilder = Callable[[UpsertState], Statement]


class IcebergCommitter(Committer):
    """Runs one MERGE into the state table, and then one into the user's table."""

    @property
    def _state_table(self) -> TableName:
        return self.ledger.iceberg_state_table

    @staticmethod
    def require_support(table: TableMetadata) -> None:
        if (table.description.get_property("write.merge.isolation-level") or "").lower() == "snapshot":
            raise UnsupportedTableError(
                f"{table.name} has write.merge.isolation-level=snapshot, so two runs could insert the same key.",
                "Set that property to serializable.",
            )

    def apply_changes(self, changes: ChangeSet) -> None:
        bounds = self._fetch_key_bounds(changes.layout)
        self._merge_changes(
            changes.layout,
            partial(self._build_state_merge, changes, bounds),
            partial(self._build_table_merge, changes, bounds),
        )
        if not changes.layout.validity_columns:  # a history keeps the values of deleted rows
            self._erase_deleted_values(changes)

    def _fetch_key_bounds(self, layout: RowLayout) -> KeyBounds:
        """Find the minimum and maximum of each integer key column in NEW_CHANGES. Text could be sensitive in a log."""
        if not (columns := [column for column in layout.key_columns if column.type.name in INTEGERS]):
            return ()
        aggregates = [t"min({column}), max({column})" for column in columns]
        [row] = self.session.execute(t"SELECT {aggregates} FROM {NEW_CHANGES}")
        return list(zip(columns, row[::2], row[1::2], strict=True))

    def _merge_changes(
        self, layout: RowLayout, build_state_merge: MergeBuilder, build_table_merge: MergeBuilder
    ) -> None:
        self._prepare_state_table(layout)
        state = get_upsert_state(self.ledger.cached_state)
        while True:
            history = self.ledger.cached_state.column_history
            self._execute_merge(partial(build_state_merge, state))
            # A concurrent run may have applied a truncation or a key change before these changes were stored.
            applied_state, state = state, read_upsert_state(self.ledger)
            if history != self.ledger.cached_state.column_history:
                continue
            if (state.truncations, state.has_key_changes) == (applied_state.truncations, applied_state.has_key_changes):
                break
        self.writes.record_write()
        for _ in range(MAX_ATTEMPTS):
            snapshot_id = self._fetch_state_snapshot_id()
            self._execute_merge(partial(build_table_merge, state))
            # Otherwise this MERGE may have undone a concurrent run's newer change.
            if self._fetch_state_snapshot_id() == snapshot_id:
                self.table.require_same_columns(self.session)  # it has not set a column that was added meanwhile
                return
        raise self.build_conflict_error()

    def explain_changes(self, changes: ChangeSet) -> list[Template | Statement]:
        return [
            *self._plan_state_ddl(changes.layout),
            self._build_state_merge(changes, (), read_upsert_state(self.ledger)),
        ]

    def recover_table(self, layout: RowLayout) -> None:
        """Do nothing. A slice is committed after both MERGE statements, so its retry repeats them."""

    def _execute_merge(self, build_merge: Callable[[], Statement]) -> None:
        def refresh_and_merge() -> None:
            for table in (self.table.name, self._state_table):
                self.session.execute(t"REFRESH TABLE {table}")  # a session keeps the snapshot that it last read
            with require_merge_support():
                self.session.execute(build_merge())

        def is_conflict(error: StatementError) -> bool:
            return bool(COMMIT_CONFLICT_PATTERN.search(error.trace) or _EXPIRED_SNAPSHOT.search(error.trace))

        retry_call(refresh_and_merge, MAX_ATTEMPTS, StatementError, is_conflict)

    def _build_state_merge(self, changes: ChangeSet, bounds: KeyBounds, state: UpsertState) -> Statement:
        """The statement reads and writes one snapshot, so Iceberg rejects it if a concurrent run commits in between."""
        layout = changes.layout
        columns = [*layout.columns, DELETE_MARKER]
        in_range = self._build_key_range(changes, bounds, state)
        stored_rows = own_rows = t"SELECT {columns} FROM {self._state_table} old WHERE {in_range}"
        if changes.is_partial:  # it also applies to rows that the table had before its first load
            values = [column if column in self.table.columns else None for column in layout.columns]
            stored_rows += (
                t" UNION ALL SELECT {values}, false FROM {self.table.name} old "
                t"LEFT ANTI JOIN ({own_rows}) new ON {layout.join_condition} WHERE {in_range}"
            )
        rows = changes.build_queries(state, stored_rows).changed_rows
        update, insert = build_merge_actions(columns)
        if layout.validity_columns:
            return _build_key_replacement(self._state_table, layout, in_range, rows, t"true", insert)
        return build_write_statement(
            t"MERGE INTO {self._state_table} old USING ({rows}) new "
            t"ON {layout.join_condition} AND {in_range} WHEN MATCHED THEN {update} WHEN NOT MATCHED THEN {insert}"
        )

    def _build_table_merge(self, changes: ChangeSet, bounds: KeyBounds, state: UpsertState) -> Statement:
        layout = changes.layout
        # A row that no load wrote has no position, but may be newer by order_by, unless the state MERGE compared it.
        is_newer = (not changes.is_partial and layout.compare_stored_order()) or t"true"
        update, insert = build_merge_actions(self.table.columns, changes.execution.pipeline.not_null_columns)
        in_range = self._build_key_range(changes, bounds, state)
        rows = self._select_changed_state(changes, state, in_range)
        if layout.validity_columns:
            return _build_key_replacement(self.table.name, layout, in_range, rows, t"NOT new.{DELETE_MARKER}", insert)
        return build_write_statement(
            t"MERGE INTO {self.table.name} old USING ({rows}) new "
            t"ON {layout.join_condition} AND {in_range} "
            t"WHEN MATCHED AND new.{DELETE_MARKER} AND ({is_newer} OR new.{TOMBSTONE} IS NOT NULL) THEN DELETE "
            t"WHEN MATCHED AND {is_newer} AND NOT new.{DELETE_MARKER} THEN {update} "
            t"WHEN NOT MATCHED AND NOT new.{DELETE_MARKER} AND new.{_MAY_INSERT} THEN {insert}"
        )

    def _select_changed_state(self, changes: ChangeSet, state: UpsertState, in_range: Template) -> Template:
        """Select at least the rows of the state table that `changes` affect."""
        layout, table = changes.layout, self._state_table
        keys = t"SELECT {layout.key_columns} FROM {NEW_CHANGES}"
        if state.has_key_changes:
            has_copies = t"exists({HISTORY}, entry -> entry.origin IS NOT NULL)"
            keys += t" UNION ALL SELECT {layout.key_columns} FROM {table} WHERE {has_copies}"
        if changes.truncations and layout.validity_columns:
            truncated = select_source_rows(t"SELECT * FROM {table}", changes.truncations)
            present = layout.join_keys(truncated, t"SEMI", t"{self.table.name}")
            keys += t" UNION ALL SELECT {layout.key_columns} FROM ({present})"
        if changes.rewrites_rows:
            keys += t" UNION ALL SELECT {layout.key_columns} FROM {self.table.name}"
        join = t"JOIN ({keys}) new ON {layout.join_condition}"
        rows = t"SELECT *, true AS {_MAY_INSERT} FROM {table} old LEFT SEMI {join} WHERE {in_range}"
        # A row that the user has deleted from the table must not be inserted again.
        if changes.truncations and not layout.validity_columns:
            is_truncated = t"exists({HISTORY}, entry -> entry.operation = {TRUNCATED})"
            rows += t" UNION ALL SELECT *, false FROM {table} old LEFT ANTI {join} WHERE {is_truncated}"
        return rows

    @staticmethod
    def _build_key_range(changes: ChangeSet, bounds: KeyBounds, state: UpsertState) -> Template:
        """Test whether `changes` may affect the row `old`. Iceberg skips files by such a filter, but not by a join."""
        bounds = () if changes.affects_other_keys(state) else bounds
        conditions = (t"old.{column} BETWEEN {low} AND {high}" for column, low, high in bounds)
        return join_sql([t"true", *conditions], t" AND ")

    def _fetch_state_snapshot_id(self) -> str | None:
        self.session.execute(t"REFRESH TABLE {self._state_table}")
        return TableMetadata.describe(self.session, self._state_table).description.get_property("current-snapshot-id")

    def _erase_deleted_values(self, changes: ChangeSet) -> None:
        """Expire the state table's old snapshots, whose files have the values of rows that were just deleted."""
        session, table = self.session, self._state_table
        is_format_1 = TableMetadata.describe(session, table).description.get_property(_FORMAT_PROPERTY) is None
        first_delete = t"SELECT 1 FROM {NEW_CHANGES} WHERE {changes.is_delete} LIMIT 1"
        if not (is_format_1 or changes.truncations or session.execute(first_delete)):
            return

        def erase_values() -> None:
            assignments = [t"{column} = NULL" for column in changes.layout.payload_columns]
            session.execute(t"REFRESH TABLE {table}")
            session.execute(t"UPDATE {table} SET {assignments} WHERE {DELETE_MARKER}")

        if is_format_1 and changes.layout.payload_columns:  # it stored whole rows as delete markers
            retry_on_conflict(erase_values)
        self._expire_state_snapshots()
        if is_format_1:
            execute_commit(session, t"ALTER TABLE {table} SET TBLPROPERTIES {build_properties(_STATE_PROPERTIES)}")

    def _expire_state_snapshots(self) -> None:
        table = self._state_table
        try:
            execute_commit(self.session, build_expire_statement(self.session, table))
        except StatementError as error:  # the rows are loaded, and the next delete tries again
            logger.warning("The old snapshots of %s, which contain deleted rows, remain. %s", table, error.cause)

    def _prepare_state_table(self, layout: RowLayout) -> None:
        def execute_ddl() -> None:
            for statement in self._plan_state_ddl(layout):
                try:
                    self.session.execute(statement)
                except StatementError as error:  # a concurrent run may have made the same change
                    with suppress(InvalidStatementError):
                        self.session.execute(t"REFRESH TABLE {self._state_table}")
                    if isinstance(error, ServiceUnavailableError):
                        raise
                    raise UnsupportedTableError(
                        f"{self._state_table} cannot be given the columns of {self.table.name}. {error.cause}",
                        f"Apply the same ALTER TABLE statements to it as to {self.table.name}.",
                    ) from error

        retry_call(
            execute_ddl,
            _MAX_DDL_ATTEMPTS,
            LoadError,
            lambda error: isinstance(error.__cause__ or error, StatementError),
        )

    def _build_state_partitioning(self) -> Template:
        """As the user's table, so that a MERGE rewrites only the partitions that have a changed key."""
        description = self.table.description
        fields = [*map(Identifier, description.partition_columns), *map(Template, description.transforms)]
        return t" PARTITIONED BY ({fields})" if fields else t""

    def _plan_state_ddl(self, layout: RowLayout) -> list[Template]:
        """Return the statements that give the state table the columns that the user's table now has."""
        table, columns = self._state_table, {column.name.lower(): column for column in (*layout.columns, DELETE_MARKER)}
        try:
            stored = TableMetadata.describe(self.session, table).with_partition_columns(())
        except TableNotFoundError:
            definitions, properties = build_definitions(columns.values()), build_properties(_STATE_PROPERTIES)
            storage = t"USING iceberg{self._build_state_partitioning()} TBLPROPERTIES {properties}"
            return [t"CREATE TABLE {table} ({definitions}) {storage}"]
        types = {column.name.lower(): column.type for column in stored.columns}
        added = [column for name, column in columns.items() if name not in types]
        if (removed := sorted(types.keys() - columns)) and not all(is_reserved(column.name) for column in added):
            raise UnsupportedTableError(
                f"{self.table.name} has lost {format_list(removed)} and gained "
                f"{format_list(column.name for column in added)}, so a column may have been renamed.",
                f"Rename or drop the same columns in {table}, which stores the newest change of each key.",
            )
        changed = [column for name, column in columns.items() if types.get(name, column.type) != column.type]
        alterations = [Alteration((column.name,), column.type, is_addition=True) for column in added]
        for column in changed:  # Spark explains why it rejects a change that is no widening
            widenings = find_alterations([Column(column.name, types[column.name.lower()])], [column])
            if not widenings:
                self.table.require_same_columns(self.session)  # a concurrent run may have widened both tables
            alterations += widenings or [Alteration((column.name,), column.type, is_addition=False)]
        return build_alter_statements(table, alterations)


def _build_key_replacement(
    table: TableName, layout: RowLayout, in_range: Template, rows: Template, is_inserted: Template, insert: Template
) -> Statement:
    """Replace all rows of each key in `rows`. One more source row for each key matches, and deletes, the old ones."""
    keys = layout.key_columns
    flags = t"IF(row_number() OVER (PARTITION BY {keys} ORDER BY {POSITION}) = 1, array(true, false), array(false))"
    source = t"SELECT *, explode({_FLAGS}) AS {_DELETES_KEY} FROM (SELECT *, {flags} AS {_FLAGS} FROM ({rows}))"
    # As an equality, the flag is a join key. Otherwise Spark would compare all pairs of a key's versions.
    return build_write_statement(
        t"MERGE INTO {table} old USING ({source}) new ON {layout.join_condition} AND {in_range} "
        t"AND (old.{keys[0]} IS NOT NULL) = new.{_DELETES_KEY} WHEN MATCHED THEN DELETE "
        t"WHEN NOT MATCHED AND NOT new.{_DELETES_KEY} AND {is_inserted} THEN {insert}"
    )


def build_merge_actions(
    columns: Sequence[Column], not_null_columns: Collection[Column] = ()
) -> tuple[Template, Template]:
    values = [
        build_not_null(column, t"new.{column}") if column in not_null_columns else t"new.{column}" for column in columns
    ]
    assignments = [t"old.{column} = {value}" for column, value in zip(columns, values, strict=True)]
    return t"UPDATE SET {assignments}", t"INSERT ({list(columns)}) VALUES ({values})"
