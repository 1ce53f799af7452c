"""The two interfaces that `UpsertWriter` connects."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from string.templatelib import Template
from typing import ClassVar

from ...errors import ConcurrentModificationError
from ...ledger import Ledger, RecordCounts, SliceEntry
from ...ledger.upsert_state import Truncation, UpsertState
from ...ledger.upsert_transitions import pin_keys
from ...pipeline import Pipeline, ScanExecution
from ...sql.relation import Relation
from ...sql.session import SqlSession, Statement
from ...sql.types import Column
from ...tables import TableMetadata
from ...write_tracker import WriteTracker
from .column_rules import ColumnRules
from .row_layout import RowLayout


@dataclass(frozen=True)
class UpsertQueries:
    """The rows after a change set is applied. Both queries select `RowLayout.columns` and DELETE_MARKER."""

    changed_rows: Template
    unchanged_rows: Template


class ChangeSet(ABC):
    """The changes in one scan of adjacent slices, and the rules by which they merge with stored rows."""

    is_delete: ClassVar[Template]
    """The condition for a delete in NEW_CHANGES."""
    is_partial: ClassVar[bool]
    """Whether a change can depend on the stored values, which `build_queries` must then get for every row."""
    truncations: Sequence[Truncation] = ()
    """The truncations that have not been applied to the stored rows."""
    rewrites_rows = False
    """Whether the source's column changes have yet to be applied to the stored rows."""

    def __init__(self, execution: ScanExecution, session: SqlSession) -> None:
        self.execution, self.layout, self._session = execution, RowLayout.from_pipeline(execution.pipeline), session

    def register_changes(self, state: UpsertState) -> UpsertState:
        """Return the state that must be stored before the changes are applied."""
        return pin_pipeline_keys(state, self.execution.pipeline)

    def affects_other_keys(self, state: UpsertState) -> bool:
        """Whether `build_queries` needs the stored rows of keys that are not in NEW_CHANGES."""
        return bool(self.truncations) or self.rewrites_rows or state.has_key_changes

    def commit_changes(self, rows: Relation, apply_changes: Callable[[ChangeSet], None]) -> None:
        """Call `apply_changes` while NEW_CHANGES has the decoded `rows`."""
        with self.stage_changes(rows):
            apply_changes(self)

    def limit_column_rules(self, rules: ColumnRules) -> None:  # noqa: B027
        """Apply the source's column changes as `rules` does for a snapshot's partition."""

    @abstractmethod
    def build_columns(self) -> dict[Column, Template]:
        """Compute the columns that the changes need in addition to the table's."""

    @abstractmethod
    def reconcile_counts(self, row_counts: Sequence[int]) -> list[RecordCounts]:
        """Return each slice's expected counts, given the number of its decoded changes."""

    @abstractmethod
    def stage_changes(self, rows: Relation) -> AbstractContextManager[None]:
        """Materialise NEW_CHANGES from the decoded `rows`, while a committer applies it."""

    @abstractmethod
    def explain_staging(self, rows: Relation) -> list[Template | Statement]:
        """Return the statements of `stage_changes`, up to the first that writes rows."""

    @abstractmethod
    def build_queries(self, state: UpsertState, stored_rows: Template) -> UpsertQueries:
        """Apply NEW_CHANGES to `stored_rows`, a query for `RowLayout.columns` and DELETE_MARKER."""


@dataclass(frozen=True)
class Committer(ABC):
    """Stores the rows in one table format. Concurrent runs may call each method at the same time."""

    session: SqlSession
    table: TableMetadata
    ledger: Ledger
    writes: WriteTracker

    @staticmethod
    @abstractmethod
    def require_support(table: TableMetadata) -> None:
        """Reject a table in which the rows cannot be replaced atomically."""

    @abstractmethod
    def apply_changes(self, changes: ChangeSet) -> None: ...

    @abstractmethod
    def explain_changes(self, changes: ChangeSet) -> list[Template | Statement]:
        """Return the statements of `apply_changes`, up to the first that writes rows."""

    @abstractmethod
    def recover_table(self, layout: RowLayout) -> None:
        """Finish a commit that a killed run left incomplete."""

    def restore_slices(self, layout: RowLayout, entries: Sequence[SliceEntry]) -> None:  # noqa: B027
        """Write the rows of committed slices that Kafka no longer has, if the committer has a copy of them."""

    def build_conflict_error(self) -> ConcurrentModificationError:
        return ConcurrentModificationError(f"Concurrent runs kept changing {self.table.name}.", "Run fewer at a time.")


def pin_pipeline_keys(state: UpsertState, pipeline: Pipeline) -> UpsertState:
    config = pipeline.config
    return pin_keys(state, pipeline.table, config.primary_key, config.order_by, config.mode)
