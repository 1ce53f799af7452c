"""The read-only reports on a table: `status` and `audit`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime, time, timedelta, tzinfo
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from rich.text import Text

from ..core.errors import InvalidWindowError, format_count, format_list
from ..core.window import (
    DAY,
    MINUTE,
    SECOND,
    Window,
    format_duration,
    get_time_ms,
    is_earliest,
    parse_duration,
    parse_timestamp,
    to_datetime,
)
from . import options
from .invocation import Invocation, add_optional_table_options, add_table_options
from .options import MissingOptionError, define_option
from .output import (
    Cell,
    format_window,
    print_findings,
    print_json,
    print_line,
    print_losses,
    print_table,
    report_usage_errors,
    stderr_console,
    stdout_console,
)

if TYPE_CHECKING:
    from ..core.ledger import LedgerState, LedgerView
    from ..core.maintenance.status import IntervalStatus, TableStatus, TableSummary, TopicStatus

_DEFAULT_DAYS = 7
_MAX_LISTED_SLICES = 12
_GRID_STEP_MS = 15 * MINUTE  # UTC offsets are multiples of this
# Each state has its own symbol, so that the grid is readable without colour.
_SYMBOLS_AND_STYLES = {
    "loaded": ("#", "green"),
    "empty": (".", "green"),
    "partial": ("%", "yellow"),
    "adopted": ("o", "dim"),
    "waiting": ("_", "dim"),
    "loading": ("~", "cyan"),
    "missing": ("?", "bold yellow"),
    "failed": ("X", "bold red"),
    "expired": ("!", "bold red"),
}


@add_optional_table_options
def run_status(
    invocation: Invocation,
    start: options.Start = None,
    end: options.End = None,
    topics: options.TopicFilter = None,
    topic_pattern: options.TopicPattern = None,
    list_all: Annotated[bool, define_option("--all", "List all slices instead of 12.")] = False,
) -> None:
    """Show the state of each hour, the watermark, the lag, and the remaining retention time.

    The window defaults to the table's last seven days. It reads the ledger and Kafka's offsets, and no rows. It
    exits with 1 for a failed or expired slice, a gap with records, a missing or re-created topic, or unloaded records
    that expire soon. For a sync or a task with route_by, it adds a line for each table. Without --table, it lists
    every table with its watermark, lag and remaining retention time.
    """
    from ..core.maintenance.task_status import get_task_status

    if "table" not in invocation.arguments:
        if start or end or topics or topic_pattern:
            raise MissingOptionError("--table", "--start, --end, --topic and --topic-pattern apply to one table.")
        _report_all_tables(invocation)
    invocation.add_options(start=start, end=end, topic=topics, topic_pattern=topic_pattern)
    with stderr_console.status("Reading the ledger"), invocation.open_table(invocation.topics) as context:
        view = context.ledger.read_state()
        context.get_topics(view.state)  # raises for a table that has no ledger
        invocation.apply_table_timezone(view.state)
        window = _resolve_window(invocation, view.state)
        # The window of a table that stalled long ago ends there, but the gap since then must still be reported.
        until_ms = window.end_ms if invocation.arguments.get("end") else get_time_ms()
        status = get_task_status(context, view, window, until_ms=until_ms)
    if invocation.as_json:
        print_json(status.to_dict())
    else:
        _print_status(status, invocation.timezone, None if list_all else _MAX_LISTED_SLICES)
    raise typer.Exit(0 if status.is_ok else 1)


def _report_all_tables(invocation: Invocation) -> NoReturn:
    from ..core.commands import CommandBuilder
    from ..core.maintenance.context import TableContext
    from ..core.maintenance.ledger_listing import list_ledgers
    from ..core.maintenance.overview import list_overviews

    timezone = invocation.timezone
    with stderr_console.status("Reading the ledgers"), invocation.open_connections() as (session, kafka):
        connection, commands = invocation.hook.get_connection_settings(), CommandBuilder.from_arguments
        routing_views: dict[str, LedgerView] = {}  # read once for all tables of a task

        def open_table(name: str) -> TableContext:
            context = TableContext.open(session, kafka, connection, commands(invocation.arguments | {"table": name}))
            return replace(context, _routing_views=routing_views)

        overviews, unmatched = list_overviews(list_ledgers(session, connection.ledger_database), open_table)
    tables = [overview.to_dict() for overview in overviews]
    is_ok = all(table["ok"] for table in tables)

    def build_row(table: Mapping[str, Any]) -> list[Cell]:
        lag, retention = (
            "" if table[key] is None else format_duration(table[key] * SECOND)
            for key in ("lag_seconds", "retention_left_seconds")
        )
        return [
            format_list(table.get("routed_tables", [table["table"]]), 2) + " (task)" * ("routed_tables" in table),
            _format_time(table["watermark"] and parse_timestamp("watermark", table["watermark"]), timezone),
            lag,
            table["lag_offsets"],
            Text(retention, "bold red" * table["near_retention"]),
        ]

    if invocation.as_json:
        print_json({"ok": is_ok, "tables": tables, "ledgers_without_table": unmatched})
    else:
        print_table(["Table", f"Watermark ({timezone})", "Lag", "Offsets", "Retention left"], map(build_row, tables))
        for table in (table for table in tables if table["trouble"]):
            print_line(f"{table['table']}: {table['trouble']['cause']}", "bold red")
            print_line(f"  {table['trouble']['remedy']}", "cyan")
        if unmatched:
            print_line(f"Not listed: {format_count(len(unmatched), 'ledger')} of dropped or renamed tables.", "dim")
    raise typer.Exit(0 if is_ok else 1)


def _format_time(time_ms: int | None, timezone: tzinfo) -> str:
    return "none" if time_ms is None else f"{to_datetime(time_ms, timezone):%Y-%m-%d %H:%M}"


def _resolve_window(invocation: Invocation, state: LedgerState) -> Window:
    arguments, timezone, now_ms = invocation.arguments, invocation.timezone, get_time_ms()
    extents = [extent for topic in state.topics if (extent := state.get_extent(topic))]
    oldest_ms, newest_ms = min(extent.start_ms for extent in extents), max(extent.end_ms for extent in extents)
    if is_earliest(arguments.get("start")):
        arguments = arguments | {"start": to_datetime(oldest_ms)}
    with report_usage_errors():
        start_ms, end_ms = (
            parse_timestamp(name, arguments[name], timezone) if arguments.get(name) else None
            for name in ("start", "end")
        )
        if start_ms is not None and end_ms is not None and start_ms >= end_ms:
            raise InvalidWindowError("--start is not before --end.", "Pass an earlier --start.")
    if end_ms is None:
        is_stalled = now_ms - newest_ms > _DEFAULT_DAYS * DAY and max(oldest_ms, start_ms or 0) < newest_ms
        end_ms = newest_ms if is_stalled else now_ms
    end_ms = min(end_ms, now_ms)
    if start_ms is None:
        first_day = to_datetime(end_ms - 1, timezone).date() - timedelta(days=_DEFAULT_DAYS - 1)
        midnight_ms = parse_timestamp("start", datetime.combine(first_day, time(), timezone))
        start_ms = max(midnight_ms, oldest_ms if oldest_ms < end_ms else 0)
    if start_ms >= end_ms:
        raise InvalidWindowError(
            f"The window starts in the future, at {to_datetime(start_ms, timezone)}.", "Pass an earlier --start."
        )
    return Window(start_ms, end_ms)


def _print_status(status: TableStatus, timezone: tzinfo, limit: int | None) -> None:
    report = status.to_dict()
    print_line(f"{report['table']}, {format_window(report['window'], timezone)} {timezone}", "bold")
    print_line(f"Watermark: {_format_time(status.watermark_ms, timezone)}")
    for topic in status.topics:
        _print_topic(topic, timezone)
    print_line()
    _print_grid([interval for interval in status.intervals if interval.window.overlaps(status.window)], timezone)
    print_line()
    _print_slices(report["slices"], timezone, limit)
    if status.tables:
        print_line()
        _print_tables(status.tables, timezone)
    print_losses(report["accepted_losses"], timezone)
    if remediations := status.list_remediations():
        print_line()
        print_line("Remediation:", "bold")
        for remediation in remediations[:limit]:
            print_line(f"  {remediation}", "cyan")


def _print_tables(tables: Sequence[TableSummary], timezone: tzinfo) -> None:
    def build_row(table: TableSummary) -> list[Cell]:
        changed = table.changed_ms and f"{to_datetime(table.changed_ms, timezone):%Y-%m-%d %H:%M}"
        state = Text(table.state, _SYMBOLS_AND_STYLES[table.state][1])
        return [table.name, state, table.written_count, changed or "", table.error]

    print_table(["Table", "State", "Rows", "Changed until", "Error"], map(build_row, tables))


def _print_topic(status: TopicStatus, timezone: tzinfo) -> None:
    progress, lags = "nothing loaded yet", []
    if (until_ms := status.loaded_until_ms) is not None:
        progress = f"loaded until {to_datetime(until_ms, timezone):%Y-%m-%d %H:%M}"
        if not status.is_retired:
            lags.append(format_duration(get_time_ms() - until_ms))
    if status.lag_offsets is not None:
        lags.append(format_count(status.lag_offsets, "offset"))
    print_line(f"{status.topic}: {progress}" + (f", lag {' and '.join(lags)}" if lags else ""))
    if error := status.error:
        print_line(f"{type(error).__name__} [{error.code}]: {error.cause}", "bold red")
        print_line(f"  {error.remediation}", "cyan")
    elif status.is_retired:
        print_line("The topic is retired.")
    elif status.deadline:
        print_line(str(status.deadline), "bold red" if status.deadline.is_near else None)
    else:
        print_line("No unloaded record is known to be subject to time-based retention.")
    if gaps := [format_window(gap.to_dict(), timezone) for gap in status.earlier_gaps]:
        print_line(f"Gaps before the days below: {format_list(gaps, 3)}.", "yellow")


def _print_grid(intervals: Sequence[IntervalStatus], timezone: tzinfo) -> None:
    """Print the most severe state of each hour. A slice's rows count towards the day on which it starts."""
    from ..core.maintenance.status import STATES

    states: dict[date, dict[int, str]] = defaultdict(dict)
    row_counts: dict[date, int] = defaultdict(int)
    for interval in sorted(intervals, key=lambda interval: STATES.index(interval.state)):
        start_ms, end_ms = interval.window.start_ms, interval.window.end_ms
        for time_ms in range(start_ms - start_ms % _GRID_STEP_MS, end_ms, _GRID_STEP_MS):
            local_time = to_datetime(time_ms, timezone)
            states[local_time.date()][local_time.hour] = interval.state
        if interval.entry and interval.entry.counts:
            row_counts[to_datetime(start_ms, timezone).date()] += interval.entry.counts.written

    def build_row(day: date) -> list[Cell]:
        cells = (Text(*_SYMBOLS_AND_STYLES.get(states[day].get(hour, ""), (" ", ""))) for hour in range(24))
        return [f"{day:%a %Y-%m-%d}", Text(" ").join(cells), row_counts[day]]

    hour_heading = "".join(f"{hour:<6}" for hour in range(0, 24, 3)).rstrip()
    print_table(["Day", hour_heading, "Rows"], map(build_row, sorted(states)))
    used_states = {interval.state for interval in intervals}
    legend = (Text.assemble(cell, f" {state}") for state, cell in _SYMBOLS_AND_STYLES.items() if state in used_states)
    stdout_console.print(Text("  ").join(legend))


def _print_slices(slices: Sequence[Mapping[str, Any]], timezone: tzinfo, limit: int | None) -> None:
    """Print up to `limit` slices in order of time, preferring the incomplete ones and then the newest."""
    incomplete = [index for index, item in enumerate(slices) if item["state"] not in ("loaded", "empty", "adopted")]
    by_priority = list(dict.fromkeys([*incomplete, *reversed(range(len(slices)))]))
    rows: list[list[Cell]] = []
    for item in (slices[index] for index in sorted(by_priority[:limit])):
        state = Text(item["state"], _SYMBOLS_AND_STYLES[item["state"]][1])
        rows.append([format_window(item, timezone), state, item["rows_written"], _format_run(item)])
    print_table(["Slice", "State", "Rows", "Run"], rows)
    if unlisted_count := len(slices) - len(rows):
        print_line(f"And {unlisted_count:,} more, which --all lists.", "dim")


def _format_run(item: Mapping[str, Any]) -> str:
    if item["state"] == "loading":  # a killed run records no failure, so only its age shows it
        age_ms = get_time_ms() - parse_timestamp("taken_up", item["taken_up"])
        return f"{item['run']}, started {format_duration(age_ms)} ago"
    return str(item["run"] or (f"none; {item['offsets']:,} offsets" if item["offsets"] else ""))


@add_table_options
def run_audit(
    invocation: Invocation,
    start: options.Start = None,
    end: options.End = None,
    topics: options.TopicFilter = None,
    topic_pattern: options.TopicPattern = None,
    lookback: Annotated[
        str | None, define_option("--lookback DURATION", "The window without --start. Default: 1d.")
    ] = None,
    wait: Annotated[
        str | None, define_option("--wait DURATION", "The timeout of a running slice. Default: 30s.")
    ] = None,
) -> None:
    """Reconcile the counts of Kafka, the ledger and the table.

    It prints a remediation for each finding, and exits with 1 if there is any. --end defaults to now.
    """
    from ..core.maintenance.audit import AuditScope, format_audit_summary
    from ..core.maintenance.routed import audit_tables, list_table_summaries

    invocation.add_options(
        start=start, end=end, topic=topics, topic_pattern=topic_pattern, lookback=lookback, wait=wait
    )
    arguments = invocation.arguments
    with stderr_console.status("Counting"), invocation.open_table(invocation.topics) as context:
        invocation.apply_table_timezone(context.ledger.read_state().state)
        with report_usage_errors():
            scope = AuditScope.from_arguments(
                arguments.get("start"), arguments.get("end"), arguments.get("lookback", "1d"), invocation.timezone
            )
            wait_ms = parse_duration("wait", arguments.get("wait", "30s"))
        report = audit_tables(context, scope, wait_ms)
    if invocation.as_json:
        print_json(report)
    else:
        print_line(format_audit_summary(report), "green" if report["ok"] else "bold")
        for line in list_table_summaries(report):
            print_line(f"  {line}")
        if expired_count := report["slices_expired"]:
            print_line(f"Only the table was checked for {format_count(expired_count, 'slice')} with expired offsets.")
        print_losses(report["accepted_losses"], invocation.timezone)
        print_findings(report["findings"])
    raise typer.Exit(0 if report["ok"] else 1)
