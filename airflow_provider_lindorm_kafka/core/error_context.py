"""What a load records and reports when it fails."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

from .config import LoadConfig
from .errors import ColumnsChangedError, ConnectionUnavailableError, InvalidStatementError, LoadError, NonRetryableError
from .kafka.reader import KafkaReader
from .ledger import Ledger, SliceEntry
from .ledger.state import HEARTBEAT_INTERVAL_MS
from .planning.backlog import find_deadline
from .planning.plan import LoadPlan
from .session.heartbeat import schedule_heartbeat
from .sql.session import SqlSession
from .tables import TableMetadata
from .window import get_time_ms
from .writers import SliceResult

logger = logging.getLogger(__name__)

# After these, either no statement can be sent or the load restarts itself.
_UNREPORTED_ERRORS = (ConnectionUnavailableError, ColumnsChangedError)


@contextmanager
def report_table_state(config: LoadConfig) -> Iterator[None]:
    """Add to an error whether the table has changed. It encloses steps that write no rows themselves."""
    try:
        yield
    except LoadError as error:
        error.outcome = _describe_table_state(config)
        raise


@contextmanager
def report_progress(
    config: LoadConfig, entries: Sequence[SliceEntry], results: Sequence[SliceResult]
) -> Iterator[None]:
    """Add to an error how many of `entries` are committed. The caller appends to `results`."""
    try:
        yield
    except LoadError as error:
        if isinstance(error, NonRetryableError) and all(result.skip_reason for result in results):
            error.outcome = _describe_table_state(config)
        else:
            error.outcome = (
                f"{len(results)} of {len(entries)} slices are known to be in {config.table}. "
                "Another run loads the rest and duplicates no rows."
            )
        raise


def send_heartbeats(ledger: Ledger, entries: Sequence[SliceEntry]) -> AbstractContextManager[None]:
    """Let `status` tell a running slice from a killed one. A run of under a minute needs no statement for this."""
    started_ms, clone = get_time_ms(), ledger.clone()

    def send_heartbeat() -> None:
        with suppress(LoadError):  # the load's own statements report an outage
            clone.record_heartbeat(entries, started_ms)

    previous_ms = min((entry.last_active_ms for entry in entries if not entry.is_committed), default=started_ms)
    return schedule_heartbeat(send_heartbeat, HEARTBEAT_INTERVAL_MS, previous_ms)


@contextmanager
def mark_in_progress(ledger: Ledger, entries: Sequence[SliceEntry]) -> Iterator[None]:
    """Send heartbeats, and record a failure at once."""
    uncommitted = [entry for entry in entries if not entry.is_committed]
    heartbeats, started_ms = send_heartbeats(ledger, entries), get_time_ms()
    try:
        with heartbeats:
            yield
    except LoadError as error:
        if uncommitted and not isinstance(error, _UNREPORTED_ERRORS):
            with suppress(LoadError):
                ledger.mark_failed(uncommitted, started_ms)
        raise


@contextmanager
def release_leases_on_failure(ledger: Ledger) -> Iterator[None]:
    """Spare the next run the wait for a takeover, unless a statement of this run may still be running."""
    try:
        yield
    except LoadError as error:
        if not isinstance(error, ConnectionUnavailableError):
            with suppress(LoadError):
                ledger.release_leases()
        raise


@contextmanager
def detect_column_changes(session: SqlSession, table: TableMetadata) -> Iterator[None]:
    """A concurrent run can add a column between DESCRIBE TABLE and INSERT."""
    try:
        yield
    except InvalidStatementError:
        table.require_same_columns(session)
        raise


@contextmanager
def warn_of_retention_on_failure(
    config: LoadConfig, plan: LoadPlan, ledger: Ledger, kafka: KafkaReader
) -> Iterator[None]:
    """Records typically expire while their task keeps failing."""
    try:
        yield
    except LoadError as error:
        if not isinstance(error, _UNREPORTED_ERRORS):
            warn_of_retention(config, plan, ledger, kafka)
        raise


def warn_of_retention(config: LoadConfig, plan: LoadPlan, ledger: Ledger, kafka: KafkaReader) -> None:
    if config.route:  # its task warns once, and knows in which gaps the table has no records
        return
    with suppress(LoadError):
        for watermarks in plan.retention.watermarks.values():
            if deadline := find_deadline(kafka, watermarks, ledger.cached_state, only_near=True):
                logger.warning("%s To list the gaps: %s", deadline, config.commands.format_command("status"))


def _describe_table_state(config: LoadConfig) -> str:
    if config.run.writes.may_have_written:
        return f"This run may have changed {config.table} before the failure. Running it again duplicates no rows."
    exception = (
        "" if config.schema_mode == "keep" else f', except for what schema="{config.schema_mode}" may have added'
    )
    return f"{config.table} is unchanged{exception}."
