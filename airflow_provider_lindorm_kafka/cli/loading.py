"""The commands that take a load's arguments: `plan` and `backfill`."""

from collections.abc import Callable, Mapping, Sequence
from datetime import tzinfo
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.commands import BACKFILL_RUN_NAME
from ..core.errors import format_count, format_list
from ..core.task_settings import MAPPING_ARGUMENTS
from ..core.window import Window, is_earliest
from .invocation import Invocation, add_load_options, get_user_name
from .options import define_option
from .output import format_window, print_findings, print_json, print_line, print_table, stderr_console, stdout_console
from .routing import names_task

if TYPE_CHECKING:
    from ..core.config import LoadConfig
    from ..core.kafka.reader import KafkaReader
    from ..core.maintenance.context import TableContext
    from ..core.sql.session import SqlSession

_MAX_LISTED_SLICES = 24
_MIN_WIDTH_FOR_RANGES = 110  # terminal columns
_WARNINGS = {
    "skipped_partitions": "Skipped partitions that have untracked rows",
    "unmatched_columns": "Columns that match no key of a sampled record",
    "unused_keys": "Keys that match no column",
}
# The values of the JSON key `kind`, and the write modes that they stand for.
_WRITE_MODES = {"owned": "overwrite", "shared": "append", "scattered": "dynamic append", "keyed": "upsert"}


@add_load_options
def run_plan(invocation: Invocation) -> None:
    """Print the slices, offsets and SQL of a load without running it.

    --start, --end, and --topic or --topic-pattern are required. Other options default to the values that the table's
    task last used.
    """
    from ..core.maintenance.explain import explain_load
    from ..core.maintenance.routed import explain_tables
    from ..core.sync.task import open_task

    invocation.validate_load_options()
    with stderr_console.status("Planning"), invocation.open_connections() as (session, kafka):
        if context := invocation.find_table(session, kafka):
            invocation.apply_stored_arguments(context.ledger.cached_state)
            invocation.require_unstored_arguments(context.ledger.cached_state)
        redact = invocation.hook.secrets.redact
        if names_task(invocation.arguments):
            task = open_task(
                invocation.build_routed_config(), invocation.parse_window(), kafka, session, is_dry_run=True
            )
            report = explain_tables(task, *_resolve_window(invocation, task.config, kafka, context), kafka, redact)
        else:
            config, window = _resolve_table_load(invocation, context, kafka, session)
            report = explain_load(config, window, kafka, session, redact, context)
    if invocation.as_json:
        print_json(report)
        return
    if unrouted := report.get("unrouted"):
        skipped, rejected = unrouted["rows_skipped"], unrouted["rows_rejected"]
        print_line(
            f"{report['table']}: of the records that no table gets, {skipped:,} are skipped and {rejected:,} are bad.",
            "bold",
        )
    for table_report in report["tables"].values() if unrouted else [report]:
        _print_plan(table_report, invocation.timezone)


def _resolve_table_load(
    invocation: Invocation, context: TableContext | None, kafka: KafkaReader, session: SqlSession, run_name: str = ""
) -> tuple[LoadConfig, Window]:
    from ..core.routing.task import attach_route

    config, selection = invocation.build_config(context, session, run_name)
    config, window = _resolve_window(invocation, config, kafka, context)
    return attach_route(config, selection, window, kafka, session) if selection else config, window


def _print_plan(report: Mapping[str, Any], timezone: tzinfo) -> None:
    slices = report["slices"]
    offsets = format_count(sum(item["size"] for item in slices), "offset")
    topics = format_list(report["topics"])
    print_line(f"{topics} into {report['table']}: {offsets} in {format_count(len(slices), 'slice')}.", "bold")
    _print_slices(slices, timezone)
    for key, warning in _WARNINGS.items():
        if report[key]:
            print_line(f"{warning}: {format_list(report[key])}.", "yellow")
    print_line()
    print_line("-- The statements up to the first write of rows, excluding the ledger's. Nothing was written.", "dim")
    for statement in report["statements"]:
        for line in f"{statement};".split("\n"):
            print_line(line)


def _resolve_window(
    invocation: Invocation, config: LoadConfig, kafka: KafkaReader, context: TableContext | None
) -> tuple[LoadConfig, Window]:
    from ..core.maintenance.first_load import resolve_first_load

    if not is_earliest(invocation.arguments["start"]):
        return config, invocation.parse_window()
    view = context.ledger.get_cached_state() if context else None
    return resolve_first_load(config, invocation.parse_window(), kafka, view)


def _print_slices(slices: Sequence[Mapping[str, Any]], timezone: tzinfo) -> None:
    headings = [f"Slice ({timezone})", "Partition", "Mode", "State", "Offsets", "Ranges"]
    if stdout_console.width < _MIN_WIDTH_FOR_RANGES:
        headings.pop()
    rows = []
    for item in slices[:_MAX_LISTED_SLICES]:
        window, mode, ranges = format_window(item, timezone), _WRITE_MODES[item["kind"]], _format_ranges([item], 3)
        rows.append([window, item["partition"], mode, item["state"], item["size"], ranges][: len(headings)])
    print_table(headings, rows)
    if unlisted := slices[_MAX_LISTED_SLICES:]:
        print_line(f"And {len(unlisted):,} more, which --json lists.")
    if slices:
        print_line(f"Offsets by Kafka partition: {_format_ranges(slices, 24)}")


def _format_ranges(slices: Sequence[Mapping[str, Any]], limit: int) -> str:
    """Format the offsets from the first slice's start to the last one's end, as partition:first-last."""
    # With topic_pattern, the slices can have different topics.
    first = {topic: bounds for item in reversed(slices) for topic, bounds in item["offsets"].items()}
    last = {topic: bounds for item in slices for topic, bounds in item["offsets"].items()}
    ranges = [
        f"{f'{topic}:' * (len(last) > 1)}{partition}:{start}-{end - 1}"
        for topic, bounds in last.items()
        for partition, (_, end) in bounds.items()
        if (start := first[topic].get(partition, [0])[0]) < end
    ]
    return format_list(ranges, limit) or "none"


@add_load_options
def run_backfill(
    invocation: Invocation,
    reload: Annotated[
        bool, define_option("--reload", "Rewrite the loaded slices, and all that share their partitions.")
    ] = False,
    replay: Annotated[
        bool,
        define_option("--replay", "Load only the quarantined records, from the quarantine table instead of Kafka."),
    ] = False,
    new_mapping: Annotated[
        bool | None, define_option("--new-mapping/--same-mapping", "Whether the mapping may differ from the task's.")
    ] = None,
) -> None:
    """Load the missing, unfinished or altered slices of a window.

    It skips loaded slices, resumes after a failure, and can run concurrently with the DAG. --start, --end, and --topic
    or --topic-pattern are required. Other options default to the values that the table's task last used. --config
    accepts every argument of the operator. The mapping must be the task's, except with --new-mapping, --reload or
    --replay.
    """
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn, TimeRemainingColumn

    from ..core.maintenance.backfill import Backfill
    from ..core.maintenance.routed import backfill_tables
    from ..core.sync.task import open_task

    if reload and replay:
        raise typer.BadParameter("Pass only one of them.", param_hint="--reload and --replay")
    is_new_mapping_implied = (reload or replay) and new_mapping is None
    allows_new_mapping = bool(new_mapping) or is_new_mapping_implied
    # A file for --reload has the whole corrected mapping, from which an argument may have been removed.
    is_mapping_complete = new_mapping or (is_new_mapping_implied and "config" in invocation.arguments)
    invocation.validate_load_options()
    columns = ("{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=stderr_console) as progress, invocation.open_connections() as (session, kafka):

        def start_stage(name: str, total: int) -> Callable[[int], None]:
            return partial(progress.advance, progress.add_task(name, total=total, visible=bool(total)))

        defaulted: list[str] = []
        if context := invocation.find_table(session, kafka):
            state = context.ledger.cached_state
            defaulted = invocation.apply_stored_arguments(state, include_mapping=not is_mapping_complete)
            if not is_mapping_complete:
                invocation.require_unstored_arguments(state, "To load without it, add --new-mapping.")
        run_name = f"{BACKFILL_RUN_NAME} by {get_user_name()}"
        is_ambiguous = reload and is_new_mapping_implied
        options: dict[str, Any] = {
            "reload": reload,
            "allows_new_mapping": allows_new_mapping,
            "inherited_arguments": [name for name in MAPPING_ARGUMENTS if is_ambiguous and name in defaulted],
        }
        if names_task(invocation.arguments):
            if replay:
                tables = format_list(context.ledger.cached_state.loaded_tables if context else ())
                raise typer.BadParameter(f"Pass one of the task's tables as --table: {tables}.", param_hint="--replay")
            task = open_task(invocation.build_routed_config(run_name), invocation.parse_window(), kafka, session)
            config, window = _resolve_window(invocation, task.config, kafka, context)
            report = backfill_tables(task, config, window, kafka, start_stage, **options)
        else:
            config, window = _resolve_table_load(invocation, context, kafka, session, run_name)
            if replay and not context:
                raise typer.BadParameter(f"{config.table} does not exist.", param_hint="--replay")
            report = Backfill(config, window, kafka, session, start_stage).run(context, replay=replay, **options)
    if invocation.as_json:
        print_json(report)
    else:
        for table_report in report["tables"].values() if "tables" in report else [report]:
            _print_summary(table_report, invocation.timezone)
        if rejected_count := report.get("unrouted_rejected"):
            print_line(f"{report['table']}_quarantine has {format_count(rejected_count, 'record')} that no table gets.")
        if (reload or replay) and allows_new_mapping:
            print_line("Make sure that the table's task has this mapping too.")
        print_findings(report["findings"])
    raise typer.Exit(0 if report["ok"] else 1)


def _print_summary(report: Mapping[str, Any], timezone: tzinfo) -> None:
    rows, slices = format_count(report["rows_added"], "row"), format_count(report["slices_loaded"], "slice")
    quarantined = f", and quarantined {report['rows_rejected']:,}" if report["rows_rejected"] else ""
    print_line(f"{report['table']}, {format_window(report['window'], timezone)} {timezone}", "bold")
    print_line(f"Wrote {rows} in {slices}{quarantined}.")
    if skipped_count := report["slices_left"]:
        print_line(f"Skipped {format_count(skipped_count, 'previously loaded slice')}.")
    if outdated_count := report["slices_with_other_mapping"]:
        print_line(f"{outdated_count:,} of those had another mapping. --reload applies this one.", "yellow")
    if partitions := report["skipped_partitions"]:
        print_line(f"Skipped partitions that have untracked rows: {format_list(partitions)}.")
