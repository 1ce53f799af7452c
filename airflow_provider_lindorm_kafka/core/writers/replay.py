"""Finishes a registered `Replay`: publishes its rows, commits its counts, and then replaces the quarantine's rows."""

import logging
from dataclasses import replace

from ..errors import ConnectionUnavailableError, ExternalRewriteError, LoadError
from ..ledger import Ledger, LedgerView, SliceEntry
from ..ledger.replay_transitions import commit_replay, remove_replay
from ..ledger.state import Replay
from ..pipeline.quarantined import STORED_COLUMNS
from ..sql.relation import Relation
from ..sql.session import DYNAMIC_OVERWRITE, SqlSession, apply_settings
from ..tables import TableMetadata
from ..tables.files import try_drop_table
from ..write_tracker import WriteTracker
from .append.committer import BatchState
from .append.file_committer import FileCommitter
from .append.iceberg_committer import IcebergCommitter
from .append.inventory import format_partitions
from .quarantine import Quarantine
from .staging import get_staging_table

logger = logging.getLogger(__name__)


def finish_replay(
    session: SqlSession, table: TableMetadata, ledger: Ledger, writes: WriteTracker, entry: SliceEntry
) -> SliceEntry:
    """Return the entry without a replay. Any run can call this, and must before it writes the slice."""
    while replay := entry.replay:
        try:
            if replay.is_committed:
                _replace_quarantine(session, table, ledger, entry, replay)
            elif _publish_rows(session, table, ledger, writes, entry, replay):
                entry = commit_replay(ledger, entry)
                continue
        except ConnectionUnavailableError:
            raise
        except LoadError:  # a concurrent run that has finished the step drops its staging table
            if (entry := ledger.read_state().get_entry(entry)).replay == replay:
                raise
            continue
        entry = remove_replay(ledger, entry)
        if not (entry.replay and entry.replay.id == replay.id):
            drop_replay_tables(session, table, ledger, replay)
    return entry


def drop_replay_tables(session: SqlSession, table: TableMetadata, ledger: Ledger, replay: Replay) -> None:
    try_drop_table(session, get_staging_table(ledger, replay.id))
    if replay.batch and not table.is_iceberg:
        try_drop_table(session, get_staging_table(ledger, replay.batch.id))


def _publish_rows(
    session: SqlSession, table: TableMetadata, ledger: Ledger, writes: WriteTracker, entry: SliceEntry, replay: Replay
) -> bool:
    """Return False if the replay must be abandoned, which leaves its records in the quarantine."""
    if not (batch := replay.batch):
        return True
    committer = (IcebergCommitter if table.is_iceberg else FileCommitter)(table, ledger, session, writes)
    committer.finish_swaps(staged := replace(entry, batch=batch))
    if (state := committer.publish_batch(staged, batch)) is BatchState.COMPLETE:
        committer.update_statistics(batch, staged.partitions)
        return True
    # A re-run replaces an overwritten partition, and a replay counts its rows first.
    if state is BatchState.MISSING or entry.is_overwrite:
        logger.warning("The replay of %s is abandoned, because its staged rows are missing.", entry.window)
        return False
    partitions = format_partitions(table, [staged])
    raise ExternalRewriteError(
        f"An external writer changed {partitions} during the replay of {entry.window}, "
        "so it is unknown whether the replayed rows are there.",
        f"Back up the rows of {partitions}, empty it, and run `lindorm-kafka backfill` for its windows.",
    )


def _replace_quarantine(
    session: SqlSession, table: TableMetadata, ledger: Ledger, entry: SliceEntry, replay: Replay
) -> None:
    def is_needed(view: LedgerView) -> bool:
        return view.get_entry(entry).replay == replay

    apply_settings(session, DYNAMIC_OVERWRITE)
    rows = Relation(t"{get_staging_table(ledger, replay.id)}", STORED_COLUMNS)
    counts = {(0, topic): count for topic, count in replay.rejected_counts.items()}
    Quarantine(session, table, ledger).replace_rows([entry], counts, rows, is_masked=False, is_needed=is_needed)
