"""Derives a run's window from its data interval, its partition key, or its DAG's timetable."""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta, tzinfo
from functools import partial
from typing import Any

import pendulum
from airflow.serialization.encoders import coerce_to_core_timetable
from airflow.timetables.base import TimeRestriction

from .core.errors import InvalidWindowError
from .core.planning.run_window import PartitionBoundaries, RunWindow, WindowSource, align_window
from .core.window import TimestampInput, parse_timestamp, parse_window, to_datetime

_TICK_SEARCH_SPANS = tuple(timedelta(minutes=4**exponent) for exponent in range(12))  # up to 8 years
_PERIODS = {
    "Hour": {"hours": 1},
    "Day": {"days": 1},
    "Week": {"weeks": 1},
    "Month": {"months": 1},
    "Quarter": {"months": 3},
    "Year": {"years": 1},
}
_KEY_PERIODS = {r"\d{4}-\d\d": "Month", r"\d{4}-\d\d-\d\d": "Day", r"\d{4}-\d\d-\d\d[T ]\d\d": "Hour"}


def resolve_run_window(
    context: Mapping[str, Any],
    dag: Any,
    start: TimestampInput | None,
    end: TimestampInput | None,
    timezone: tzinfo,
    list_boundaries: Callable[[], Sequence[PartitionBoundaries]],
) -> RunWindow:
    """A bound that is None, or that a template leaves empty, defaults to the run's. `dag` may be None."""
    start, end = (None if bound == "" else bound for bound in (start, end))
    dag_run = context.get("dag_run")
    create_run = partial(RunWindow, run_type=getattr(dag_run, "run_type", None), catchup=not dag or dag.catchup)
    if start is not None and end is not None:
        return create_run(parse_window(start, end, timezone), WindowSource.ARGUMENTS)

    bounds, source = (context.get("data_interval_start"), context.get("data_interval_end")), WindowSource.INTERVAL
    logical_time = bounds[1] or _get_run_field(context, "logical_date")
    has_interval = all(bounds) and bounds[0] != bounds[1]
    timetable = None if has_interval else _get_timetable(dag)
    if not has_interval and (key_bounds := _find_partition_bounds(context, timetable, timezone)):
        bounds, source = key_bounds, WindowSource.PARTITION_KEY
    elif not has_interval and (run_time := logical_time or getattr(dag_run, "run_after", None) or end):
        time_ms = parse_timestamp("The run's time", run_time, timezone)
        previous_ms, is_tick = _find_previous_tick(timetable, time_ms)
        if end is not None:  # such as a template that delays each run's window
            shift_ms = parse_timestamp("end", end, timezone) - time_ms
            time_ms += shift_ms
            previous_ms = previous_ms + shift_ms if previous_ms and is_tick else None
        tables = list_boundaries()
        window, source = align_window(tables, previous_ms, time_ms, is_tick=is_tick, is_end_fixed=end is not None)
        if start is None:
            can_backfill = previous_ms and is_tick and end is None
            interval_ms = max(time_ms - (previous_ms or 0), window.end_ms - window.start_ms) if can_backfill else 0
            return create_run(window, source, interval_ms=interval_ms, logical_ms=time_ms if logical_time or end else 0)
        start_ms = parse_window(start, to_datetime(time_ms), timezone).start_ms
        bounds = None, to_datetime(window.end_ms if start_ms < window.end_ms else time_ms)

    window = parse_window(bounds[0] if start is None else start, bounds[1] if end is None else end, timezone)
    if start is not None or end is not None:
        return create_run(window, WindowSource.ARGUMENTS)
    if source is WindowSource.PARTITION_KEY and not getattr(timetable, "periodic", False):
        return create_run(window, source, catchup=True)  # the upstream DAG decides which partitions run
    # Airflow reads the dates of a partitioned backfill as local times, whatever their UTC offsets.
    local_start = to_datetime(window.start_ms, getattr(timetable, "_timezone", timezone))
    can_backfill = dag and (has_interval or not local_start.utcoffset())
    return create_run(window, source, interval_ms=window.end_ms - window.start_ms if can_backfill else 0)


def _get_run_field(context: Mapping[str, Any], name: str) -> Any:
    return context.get(name) or getattr(context.get("dag_run"), name, None)


def _get_timetable(dag: Any) -> Any:
    """Return the scheduler's form of the timetable, because the SDK's cannot compute ticks."""
    return dag and coerce_to_core_timetable(getattr(dag.timetable, "timetable", dag.timetable))


def _find_previous_tick(timetable: Any, time_ms: int) -> tuple[int | None, bool]:
    """Return the last tick before `time_ms`, and whether `time_ms` is the tick that follows it."""
    if not getattr(timetable, "periodic", False):
        return None, False
    time = pendulum.instance(to_datetime(time_ms))
    if delta := getattr(timetable, "_delta", None):  # its ticks are relative to the previous run
        return parse_timestamp("The previous tick", time - delta), True
    for span in _TICK_SEARCH_SPANS:
        restriction, interval = TimeRestriction(time - span, None, catchup=True), None
        ticks: list[datetime] = []
        while not ticks or ticks[-1] < time:
            info = timetable.next_dagrun_info(last_automated_data_interval=interval, restriction=restriction)
            if not (info and info.data_interval) or (interval and info.data_interval.end <= interval.end):
                break
            ticks.append((interval := info.data_interval).end)
        if earlier := [tick for tick in ticks if tick < time]:
            return parse_timestamp("The previous tick", earlier[-1]), time in ticks
    return None, False


def _find_partition_bounds(
    context: Mapping[str, Any], timetable: Any, timezone: tzinfo
) -> tuple[datetime, datetime] | None:
    """Return the period that starts at the run's partition date, or None if the run has no key that is a time."""
    if not (key := _get_run_field(context, "partition_key")):
        return None
    start = _get_run_field(context, "partition_date")
    if getattr(timetable, "partitioned", False):
        start = start or timetable.resolve_partition_date(key)
        if start and hasattr(timetable, "_get_next"):
            return start, timetable._get_next(pendulum.instance(start))
    period = next((name for pattern, name in _KEY_PERIODS.items() if re.fullmatch(pattern, key)), None)
    if mapper := _find_temporal_mapper(timetable):
        period, timezone = mapper
    elif period and not start:
        start = to_datetime(parse_timestamp("partition_key", f"{key}-01" if period == "Month" else key, timezone))
    if not start:
        return None
    if not period:
        raise InvalidWindowError(
            f"The partition key {key!r} has a start, but the DAG's timetable does not determine its length.",
            "Map the key with StartOfHourMapper or StartOfDayMapper, or pass start and end.",
        )
    return start, pendulum.instance(start.astimezone(timezone)).add(**_PERIODS[period])


def _find_temporal_mapper(timetable: Any) -> tuple[str, tzinfo] | None:
    """Return the period and the time zone of the mapper that has produced the run's key."""
    mappers = [*getattr(timetable, "partition_mapper_config", {}).values()]
    mappers.append(getattr(timetable, "default_partition_mapper", None))
    for mapper in mappers:
        while inner := (
            getattr(mapper, "downstream_mapper", None)
            or getattr(mapper, "upstream_mapper", None)
            or getattr(mapper, "mappers", [None])[-1]
        ):
            mapper = inner
        names = {base.__name__ for base in type(mapper).__mro__}
        if period := next((period for period in _PERIODS if f"StartOf{period}Mapper" in names), None):
            return period, mapper._timezone
    return None
