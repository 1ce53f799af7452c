"""Loads everything that Kafka holds, for start="earliest"."""

import logging

from ..config import LoadConfig
from ..error_context import report_table_state
from ..errors import ConcurrentModificationError, TopicListChangedError
from ..kafka.reader import KafkaReader
from ..kafka.readiness import wait_for_window
from ..ledger import Ledger, LedgerState, LedgerView
from ..load import find_target_table
from ..planning.backlog import find_loaded_windows
from ..planning.earliest import find_partition_start, resolve_earliest
from ..planning.topics import detect_deleted_topics, list_load_topics, resolve_topics
from ..result import LoadWindow, WindowResult
from ..retry import retry_call
from ..sql.session import SqlSession
from ..window import Window, merge_windows, subtract_windows
from .backfill import create_time_layout, split_into_batches

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 3

EMPTY_VIEW = LedgerView(LedgerState(), lambda _: ())


def load_from_earliest[R: WindowResult](
    config: LoadConfig, window: Window, kafka: KafkaReader, session: SqlSession, load: LoadWindow[R]
) -> R | None:
    """Load `window` and the unloaded time before it. Return None if an ordinary load of `window` is all that is due.

    :param window: the run's data interval or, if it has none, from 0 to its end
    """

    def load_once() -> R | None:
        with report_table_state(config), detect_deleted_topics(resolved := resolve_topics(config, kafka), kafka):
            planned, windows = _plan_windows(resolved, window, kafka, session)
        if not windows:
            return None
        *earlier, last = (batch for part in windows for batch in split_into_batches(planned, part))
        unchecked = planned.model_copy(update={"min_rows": 0, "offset_strategy": "latest"})
        results = [load(unchecked, batch, kafka, session) for batch in earlier]
        return load(planned, last, kafka, session).merge_results(results)

    return retry_call(load_once, MAX_ATTEMPTS, (ConcurrentModificationError, TopicListChangedError))


def resolve_first_load(
    config: LoadConfig, window: Window, kafka: KafkaReader, view: LedgerView | None
) -> tuple[LoadConfig, Window]:
    """Return `config` with its `first_load`, and the window from that to the end of `window`.

    :param view: None if the table does not exist
    """
    config, layout = resolve_topics(config, kafka), create_time_layout(config)
    latest = _get_latest_window(window)
    first_load = resolve_earliest(config, layout, latest, kafka, view or EMPTY_VIEW)
    is_empty = window.end_ms <= first_load.start_ms
    start_ms = find_partition_start(layout, latest.start_ms) if is_empty else first_load.start_ms
    return config.model_copy(update={"first_load": first_load}), Window(start_ms, window.end_ms)


def _plan_windows(
    config: LoadConfig, window: Window, kafka: KafkaReader, session: SqlSession
) -> tuple[LoadConfig, list[Window]]:
    table = find_target_table(config, window, kafka, session)
    view = Ledger(session, table, config.connection.ledger_database).read_state() if table else EMPTY_VIEW
    topics = list_load_topics(config, view.state)
    stored = view.state.find_first_load(topics)
    is_first_run = not stored or stored.end_ms in (0, window.end_ms)
    if not is_first_run and window.start_ms:
        return config, []

    latest = _get_latest_window(window)
    wait_for_window(kafka, config.topics, latest, grace_ms=config.grace_ms, offset_strategy="latest")
    config, history = resolve_first_load(config, window, kafka, view)
    if is_first_run:  # its re-run includes its own slices, and so has the same result
        entries = (entry for entry in view.find_overlapping(topics, history) if config.selects_topics(entry.topics))
        loaded = [entry.window for entry in entries if entry.is_committed and entry.run != config.run.name]
    else:
        loaded = find_loaded_windows(view.state, *topics)
    logger.info('start="earliest" is the window %s. Slices that other runs have loaded are skipped.', history)
    return config, merge_windows([*subtract_windows([history], loaded), latest])


def _get_latest_window(window: Window) -> Window:
    """Return the part that the run loads even if it is loaded already: its data interval, or its last slice."""
    return window if window.start_ms else Window(window.end_ms - 1, window.end_ms)
