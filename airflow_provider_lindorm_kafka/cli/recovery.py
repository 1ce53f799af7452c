"""The commands that change a table's ledger or working tables: `accept-loss`, `adopt`, `cutover`, `reset`, `clean`."""

import sys
from functools import partial
from typing import Annotated

import typer

from ..core.errors import NotConfirmedError, TableNotFoundError
from ..core.sql.template import TableName
from ..core.window import parse_duration, parse_timestamp, parse_timezone, to_datetime
from . import options
from .invocation import Invocation, add_optional_table_options, add_table_options, get_user_name
from .options import MissingOptionError, define_option
from .output import (
    escape_unprintable,
    format_window,
    print_json,
    print_line,
    print_losses,
    print_offsets,
    report_usage_errors,
    stderr_console,
)
from .routing import names_task

MAX_REASON_LENGTH = 500  # every load reads it from the ledger


@add_table_options
def run_accept_loss(
    invocation: Invocation,
    reason: Annotated[
        str, define_option("--reason TEXT", f"Why the records were lost, in up to {MAX_REASON_LENGTH} characters.")
    ],
    start: options.Start = None,
    end: options.End = None,
    topics: options.Topics = None,
    topic_pattern: options.TopicPattern = None,
    within: Annotated[
        str | None,
        define_option(
            "--deduplicate-within DURATION", "Also accept deletions this long before the window. Default: the task's."
        ),
    ] = None,
) -> None:
    """Record expired offsets as lost, so that their window can be loaded.

    It covers only offsets that have expired by now, and never a committed slice. --start and --end are required, and
    so is --topic before the table's first load. status and audit show the reason.
    """
    from ..core.maintenance.gaps import accept_loss, describe_loss

    if not 0 < len(reason := reason.strip()) <= MAX_REASON_LENGTH:
        raise typer.BadParameter(f"It must have 1 to {MAX_REASON_LENGTH} characters.", param_hint="--reason")
    invocation.add_options(start=start, end=end, topic=topics, topic_pattern=topic_pattern)
    invocation.require_options("start", "end")
    with invocation.open_table() as context:
        invocation.apply_table_timezone(context.ledger.read_state().state)
        window = invocation.parse_window()
        result = accept_loss(
            context, invocation.topics, window, reason=reason, author=get_user_name(), deduplicate_within=within
        )
    losses = list(map(describe_loss, result.losses))
    committed_windows = [entry.window.to_dict() for entry in result.committed_entries]
    if invocation.as_json:
        report = {"table": str(context.table.name), "window": window.to_dict(), "ok": True, "changed": result.is_new}
        print_json(report | {"accepted_losses": losses, "kept_slices": committed_windows})
        return
    print_losses(losses, invocation.timezone)
    for bounds in committed_windows:
        slice_window = format_window(bounds, invocation.timezone)
        print_line(f"Committed slice {slice_window} with the rows that its run wrote before it failed.")
    print_line("Now clear the task, or run a backfill." if result.is_new else "It was already recorded.", "bold")


@add_table_options
def run_adopt(
    invocation: Invocation,
    topics: options.Topics = None,
    group: Annotated[str | None, define_option("--group NAME", "The previous writer's consumer group.")] = None,
    offset_texts: options.Offsets = None,
    start: Annotated[
        str | None, define_option("--start TIME", "The cutover time. Default: the first unread record's minute.")
    ] = None,
) -> None:
    """Take over a table at the offsets where its previous writer stopped.

    Stop that writer first. --topic is required, and so is --group or --offsets. With both, --offsets overrides the
    group's committed offsets for the partitions that it names.
    """
    from ..core.maintenance.adopt import adopt_table, parse_offsets
    from ..core.planning.timezone import require_utc_session

    if not group and not offset_texts:
        raise MissingOptionError("--group or --offsets", "One must state where the previous writer stopped.")
    invocation.add_options(topic=topics)
    invocation.require_options("topic")
    with report_usage_errors():
        offsets = parse_offsets(offset_texts or (), invocation.topics)
        is_start_naive = start and _is_naive(start)
    if group and invocation.hook.engine_only:
        raise typer.BadParameter(
            "A consumer group cannot be read with engine_only. Pass its offsets with --offsets.", param_hint="--group"
        )
    with invocation.open_table() as context:
        invocation.apply_table_timezone(context.ledger.read_state().state)
        if is_start_naive and not invocation.arguments["timezone"]:
            require_utc_session(context.session)
        start_ms = parse_timestamp("--start", start, invocation.timezone) if start else None
        if group:
            committed_offsets = invocation.hook.kafka.get_committed_offsets(group, invocation.topics)
            offsets = {topic: committed_offsets[topic] | offsets[topic] for topic in offsets}
        cutovers = adopt_table(context, offsets, start_ms=start_ms, author=get_user_name())
    cutover_time = to_datetime(min(cutover.time_ms for cutover in cutovers.values()), invocation.timezone).isoformat()
    offsets = {topic: dict(enumerate(cutover.boundary_offsets)) for topic, cutover in cutovers.items()}
    if invocation.as_json:
        print_json({"table": str(context.table.name), "ok": True, "start": cutover_time, "offsets": offsets})
        return
    print_line(f"{context.table.name} continues from these offsets at {cutover_time}.", "bold")
    print_offsets(offsets)
    print_line("Earlier windows load nothing. Load every later window with the DAG or a backfill.")
    print_line(f"To list the unloaded windows, run: {context.commands.format_command('status')}")


def _is_naive(start: str) -> bool:
    """Return whether `start` has no UTC offset, so that its value depends on the time zone."""
    return parse_timestamp("--start", start) != parse_timestamp("--start", start, parse_timezone("+1"))


@add_table_options
def run_cutover(
    invocation: Invocation,
    old_topic: Annotated[str, define_option("--from TOPIC", "The topic that the table no longer loads.")],
    new_topic: Annotated[str | None, define_option("--to TOPIC", "The mirror that replaces it, if any.")] = None,
    offset_texts: options.Offsets = None,
) -> None:
    """Switch a table from its topic to a mirror, with no gap and no duplicate.

    It searches the mirror for the last loaded records, except in the partitions that --offsets names. Without --to, it
    only records that the topic is retired.
    """
    from ..core.maintenance.adopt import parse_offsets
    from ..core.maintenance.cutover import stop_loading_topic, switch_to_mirror

    if offset_texts and not new_topic:
        raise MissingOptionError("--to", "--offsets requires it.")
    with report_usage_errors():
        offsets = parse_offsets(offset_texts or (), [new_topic])[new_topic] if new_topic else {}
    with invocation.open_table() as context:
        invocation.apply_table_timezone(context.ledger.read_state().state)
        if new_topic:
            result = switch_to_mirror(context, old_topic, new_topic, offsets, author=get_user_name())
        else:
            result = stop_loading_topic(context, old_topic)
    start = to_datetime(result.time_ms, invocation.timezone).isoformat()
    first_offsets = {new_topic: dict(enumerate(result.offsets))} if new_topic else {}
    if invocation.as_json:
        report = {"table": str(context.table.name), "ok": True, "start": start}
        print_json(report | {"offsets": first_offsets, "remediations": result.remediations})
        return
    print_line(f"{context.table.name} no longer loads {old_topic} from {start}.", "bold")
    if new_topic:
        print_offsets(first_offsets)
        print_line(f"Set topic={new_topic!r} in the task, and run every window from that time on.")
    for remediation in result.remediations:
        print_line(remediation, "cyan")


@add_table_options
def run_reset(
    invocation: Invocation,
    topics: Annotated[
        list[str] | None,
        define_option("--topic NAME", "Keep the ledger, and restart this re-created topic. Repeatable."),
    ] = None,
    offset_texts: options.Offsets = None,
    is_confirmed: Annotated[bool, define_option("--yes -y", "Skip the confirmation prompt.")] = False,
) -> None:
    """Clear a table's ledger or, with --topic, restart a re-created topic.

    It lists its effects and asks for confirmation. It changes no row of the table. Pause the table's DAGs first.
    """
    from ..core.maintenance.adopt import parse_offsets
    from ..core.maintenance.reset import plan_ledger_reset, plan_topic_restart

    if offset_texts and not topics:
        raise MissingOptionError("--topic", "--offsets requires it.")
    invocation.add_options(topic=topics)
    with report_usage_errors():  # a topic in --config alone does not select a restart
        offsets = parse_offsets(offset_texts or (), invocation.topics) if topics else None
    with invocation.open_table() as context:
        plan = plan_topic_restart(context, offsets, author=get_user_name()) if offsets else plan_ledger_reset(context)
        for effect in plan.effects:
            stderr_console.print(escape_unprintable(effect))
        if not (is_confirmed or _read_confirmation()):
            raise NotConfirmedError("Nothing was reset.", "Answer y at a terminal, or add --yes.")
        plan.apply()
    if invocation.as_json:
        print_json({"table": str(context.table.name), "ok": True, "action": plan.action, "effects": plan.effects})
    else:
        print_line("Done.", "green")


def _read_confirmation() -> bool:
    return bool(sys.stdin) and sys.stdin.isatty() and typer.confirm("Continue?", err=True)


@add_optional_table_options
def run_clean(
    invocation: Invocation,
    older_than: Annotated[
        str, define_option("--older-than DURATION", "The age at which an unregistered orphan is deleted. Default: 1d.")
    ] = "1d",
    dry_run: Annotated[bool, define_option("--dry-run", "List the orphans, and delete nothing.")] = False,
) -> None:
    """Delete the orphaned tables and files of killed runs, or the ledgers of dropped tables.

    With --table, it keeps all that a run may still need, and --older-than must exceed the duration of every job that
    writes to the table. Without --table, or if that table was dropped, it deletes the ledgers that no table refers to.
    """
    from rich.progress import track

    from ..core.maintenance.cleanup import delete_orphans, list_orphans
    from ..core.maintenance.dropped_tables import list_unused_ledgers

    with report_usage_errors():
        min_age_ms = parse_duration("--older-than", older_than)
    with invocation.open_connections() as (session, kafka):
        table, context = invocation.arguments.get("table"), None
        list_all = partial(list_unused_ledgers, session, invocation.hook.get_ledger_database(), min_age_ms)
        try:
            context = invocation.open_context(session, kafka) if table else None
        except TableNotFoundError:
            if names_task(invocation.arguments):
                raise
            list_all = partial(list_all, TableName.parse(str(table)))
            if not (orphans := list_all()):
                raise
        else:
            list_all = partial(list_orphans, context, min_age_ms) if context else list_all
            orphans = list_all()
        deletable = [] if dry_run else [orphan for orphan in orphans if orphan.delete]
        progress = track(deletable, "Deleting", console=stderr_console, transient=True, disable=not deletable)
        failures = delete_orphans(progress, list_all)
    table = str(context.table.name) if context else table
    if invocation.as_json:
        items = [
            {"name": name, "dead": bool(orphan.delete), "reason": orphan.reason, "error": failures.get(name)}
            for orphan in orphans
            for name in [str(orphan.name)]
        ]
        print_json({"table": table, "ok": not failures, "dry_run": dry_run, "leftovers": items})
    else:
        for orphan in orphans:
            if cause := failures.get(str(orphan.name)):
                print_line(f"Failed to delete {orphan.name}: {cause}", "red")
            else:
                action = "Kept" if not orphan.delete else "Would delete" if dry_run else "Deleted"
                print_line(f"{action} {orphan.name}: {orphan.reason}.")
        if not orphans:
            print_line(f"{table} has no orphaned tables or files." if table else "Every ledger has its table.")
    raise typer.Exit(1 if failures else 0)
