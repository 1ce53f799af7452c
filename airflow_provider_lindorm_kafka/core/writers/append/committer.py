"""The steps of an append that depend on the table format."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from string.templatelib import Template
from typing import Protocol

from ...ledger import RecordCounts, SliceEntry, StagedBatch
from ...tables import PartitionManager, PartitionValues

MAX_ATTEMPTS = 6


class BatchState(Enum):
    """What the table has of a registered batch."""

    COMPLETE = auto()
    MISSING = auto()
    """None of its rows, and it cannot be published."""
    INCOMPLETE = auto()
    """Some of its files, or duplicates of them."""
    REWRITTEN = auto()
    """An external writer has replaced its files, so only a comparison of rows can tell."""
    UNKNOWN = auto()
    """The snapshots that would show its publication have expired."""


@dataclass(frozen=True)
class StagingArea:
    """Where rows are written so that no reader sees them yet.

    :param insert_mode: INTO or OVERWRITE
    :param count_rows: counts the staged rows, once, after the INSERT
    """

    partitions: PartitionManager
    insert_mode: Template
    count_rows: Callable[[], int]


type WriteRows = Callable[[StagingArea], tuple[RecordCounts, tuple[PartitionValues, ...]]]
"""Writes a slice's rows, and returns their counts and the partitions of a dynamically partitioned slice."""


class AppendCommitter(Protocol):
    def stage_batch(self, entry: SliceEntry, write_rows: WriteRows) -> StagedBatch: ...

    def explain_staging(self, entry: SliceEntry) -> tuple[list[Template], StagingArea]:
        """Return the statements that would prepare the staging area, and that area."""

    def discard_batch(self, batch: StagedBatch) -> None:
        """Remove what remains in the staging area."""

    def finish_swaps(self, entry: SliceEntry) -> None:
        """Finish any reload that is replacing the files of the slice's partitions."""

    def isolate_batches(self, entries: Sequence[SliceEntry]) -> list[SliceEntry]:
        """Give `entries` files that have no other slice's rows, and return them with those files."""

    def publish_batch(self, entry: SliceEntry, batch: StagedBatch) -> BatchState:
        """Make the rows visible. However many runs call this, they appear once."""

    def inspect_batch(self, entry: SliceEntry, batch: StagedBatch) -> BatchState:
        """Check a committed batch."""

    def delete_published_files(self, entry: SliceEntry, batch: StagedBatch) -> bool:
        """Delete an invalidated batch's files from the table, and return whether none remain."""

    def update_statistics(self, batch: StagedBatch, partitions: Collection[PartitionValues]) -> None:
        """Called before the ledger records the change, so that a retry repeats it after a crash."""
