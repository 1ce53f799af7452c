"""Stores a load's arguments in the ledger, and reads them back as a command's defaults."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..config import LoadConfig
from ..ledger.state import LedgerState
from ..ledger.transitions import set_topic_arguments
from ..partitioning import Partitioning
from ..window import DAY, Window, to_datetime
from .timezone import get_table_timezone


def store_arguments(state: LedgerState, config: LoadConfig, window: Window) -> LedgerState:
    """Return `state` with the arguments of `config` stored for each of its registered topics."""
    partitioning = _drop_run_dependent_values(config, window)
    settings = config.task_settings
    if partitioning != config.partitioning:
        settings = replace(settings, omitted=tuple(sorted({*settings.omitted, "partition"})))
    for topic in config.topics:
        if not (stored := state.topics.get(topic)):
            continue
        if stored.settings and not settings.dag_id:  # a command, or a run with its own start and end
            settings = settings.with_schedule(stored.settings)
        if stored.settings and (origin_ms := stored.settings.origin_ms):
            settings = replace(settings, origin_ms=min(origin_ms, settings.origin_ms or origin_ms))
        if config.run.updates_settings or not stored.partitioning:
            # An earlier window may be run with the table's previous `partition` and `timezone`.
            is_newest = window.end_ms >= (state.get_extent(topic) or window).end_ms
            latest = partitioning if is_newest else stored.partitioning or partitioning
            state = set_topic_arguments(state, topic, latest, settings)
    return state


def get_stored_arguments(state: LedgerState, topics: Sequence[str]) -> dict[str, Any]:
    """Return the operator's arguments by name. A topic that is new to the table gets only the time zone."""
    arguments: dict[str, Any] = {"timezone": get_table_timezone(state, topics)}
    stored = next((state.topics[name] for name in topics if name in state.topics), None)
    if stored and (partitioning := stored.partitioning):
        arguments |= {"partition": partitioning.partition, "event_time": partitioning.event_time}
        arguments |= {"mode": "append"} if partitioning.is_append else {}
    arguments = {name: value for name, value in arguments.items() if value}
    return arguments | (stored.settings.arguments if stored and stored.settings else {})


def _drop_run_dependent_values(config: LoadConfig, window: Window) -> Partitioning:
    # A constant that contains the window's month is also specific to the run, although it is not a template.
    days = (
        to_datetime(time_ms, config.timezone) for time_ms in (window.start_ms - DAY, window.start_ms, window.end_ms)
    )
    month = re.compile("|".join(rf"{day.year}\D?0?{day.month}" for day in days))
    patterns = {
        column: value
        for column, value in config.partitioning.partition.items()
        if not ({"partition", f"partition.{column}"} & set(config.run.run_dependent) or month.search(value))
    }
    return replace(config.partitioning, partition=patterns)
