"""Reconciles Kafka, the ledger and the table."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from operator import attrgetter
from typing import Any, Self

from ..commands import REWRITE_OPTIONS
from ..errors import InvalidArgumentError, InvalidWindowError, format_count
from ..ledger import LedgerState, LedgerView, SliceEntry
from ..ledger.state import HEARTBEAT_TIMEOUT_MS
from ..planning.retention import RetentionChecker
from ..window import (
    SECOND,
    DurationInput,
    TimestampInput,
    Window,
    enclose_windows,
    format_duration,
    get_time_ms,
    is_earliest,
    merge_windows,
    parse_duration,
    parse_timestamp,
    parse_window,
    to_datetime,
)
from ..writers.append.inventory import format_partitions
from ..writers.compaction import is_running_elsewhere
from .context import TableContext, inspect_consistently
from .gaps import Gap, describe_loss, find_gaps, is_not_due
from .reconciliation import Discrepancy, reconcile_counts


@dataclass(frozen=True)
class Finding:
    """An item of a report. `may_be_running` is set if a run in progress may explain it."""

    kind: str
    window: Window
    message: str
    remediation: str
    may_be_running: bool = False

    def to_dict(self) -> dict[str, Any]:
        details = {"message": self.message, "mend": self.remediation, "may_be_running": self.may_be_running}
        return {"kind": self.kind, **self.window.to_dict(), **details}


@dataclass(frozen=True)
class AuditScope:
    """Without an explicit bound, the time before the first slice or after the last due run is not a gap."""

    window: Window
    is_start_explicit: bool = True
    is_end_explicit: bool = True

    @classmethod
    def from_arguments(
        cls,
        start: TimestampInput | None,
        end: TimestampInput | None,
        lookback: DurationInput,
        timezone: tzinfo,
        default_end: TimestampInput | None = None,
    ) -> Self:
        end_ms = parse_timestamp("end", end or default_end or get_time_ms() // SECOND * SECOND, timezone)
        if not (lookback_ms := parse_duration("lookback", lookback)):
            raise InvalidArgumentError("lookback is zero.", 'Pass a duration such as "1d".')
        window = parse_window(start or to_datetime(max(end_ms - lookback_ms, 0)), to_datetime(end_ms), timezone)
        return cls(window, bool(start) and not is_earliest(start), bool(end))


def audit_table(context: TableContext, scope: AuditScope, wait_ms: int) -> dict[str, Any]:
    """Return the audit report. A slice that started less than `wait_ms` ago has that long to commit."""
    if scope.window.start_ms >= get_time_ms():
        raise InvalidWindowError(f"The window {scope.window} starts in the future.", "Pass an earlier start.")
    return inspect_consistently(
        lambda: _wait_for_commits(context, scope.window, wait_ms),
        lambda view: _build_report(context.with_loaded_partition_columns(view.state), view, scope),
        lambda report: report["findings"],
    )


def format_audit_summary(report: dict[str, Any]) -> str:
    findings, slices = report["findings"], format_count(report["slices"], "slice")
    result = format_count(len(findings), "finding") if findings else "Kafka, the ledger and the table agree"
    duplicates = f", {report['rows_duplicate']:,} duplicate" if report["rows_duplicate"] else ""
    return (
        f"{report['table']}, {parse_window(**report['window'])}: {result}. {slices} read {report['rows_read']:,} "
        f"records: {report['rows_written']:,} written, {report['rows_rejected']:,} rejected, "
        f"{report['rows_skipped']:,} skipped{duplicates}."
    )


def build_finding(
    context: TableContext, retention: RetentionChecker, discrepancy: Discrepancy, audited_window: Window
) -> Finding:
    """Add a remediation to `discrepancy`: a backfill, if Kafka still has the records."""
    entries, manual_step = discrepancy.entries, discrepancy.manual_step
    if not entries:
        return Finding(discrepancy.kind, audited_window, discrepancy.message, manual_step)
    window = enclose_windows(entry.window for entry in entries)
    if len(context.find_reloadable(retention, entries)) < len(entries):
        remediation = "Kafka no longer has all of these records. Correct the rows with SQL, or restore a backup."
    else:
        topic_lists = dict.fromkeys(entry.topics for entry in entries)
        commands = " && ".join(context.format_backfill(retention.state, topics, window) for topics in topic_lists)
        remediation = f"{manual_step} Then run: {commands}" if manual_step else commands
    return Finding(discrepancy.kind, window, discrepancy.message, remediation)


def _wait_for_commits(context: TableContext, window: Window, wait_ms: int) -> LedgerView:
    deadline_ms = get_time_ms() + wait_ms
    while True:
        view = context.ledger.read_state()
        entries = view.find_overlapping(context.get_topics(view.state), window)
        last_due_ms = max((entry.started_ms + wait_ms for entry in entries if not entry.is_committed), default=0)
        if get_time_ms() >= min(deadline_ms, last_due_ms):
            return view
        time.sleep(min(wait_ms / SECOND, 1))


def _build_report(context: TableContext, view: LedgerView, scope: AuditScope) -> dict[str, Any]:
    state, window = view.state, Window(scope.window.start_ms, min(scope.window.end_ms, get_time_ms()))
    topics = context.get_topics(state)
    entries = view.find_overlapping(topics, window)
    related_topics = sorted({*topics, *(topic for entry in entries for topic in entry.topics)})
    retention, read_errors = context.check_retention(state, related_topics)
    committed = [entry for entry in entries if entry.is_committed]
    retained = list(filter(retention.is_retained, committed))

    topic_errors = context.find_topic_errors(view, topics, read_errors).values()
    findings = [Finding("topic", window, error.cause, error.remediation) for error in topic_errors]
    for gap in find_gaps(context, view, retention, window):
        if gap.topic in topics and _is_in_scope(state, gap, scope):
            findings += _report_gap(context, state, gap)
    for discrepancy in reconcile_counts(context, view, entries):
        findings.append(build_finding(context, retention, discrepancy, window))
    findings += _report_swaps(context, state, committed)
    routed_topics = [topic for topic in topics if (settings := state.topics[topic].settings) and settings.route]
    findings += _find_mismatches(
        context, retention, [entry for entry in retained if set(routed_topics).isdisjoint(entry.topics)]
    )
    for topic in routed_topics:
        findings += _find_route_mismatches(context, view, topic, window)
    return {
        "table": str(context.table.name),
        "window": window.to_dict(),
        "ok": not findings,
        "topics": topics,
        "slices": len(committed),
        "slices_expired": len(committed) - len(retained),
        "offsets": sum(entry.offset_count for entry in committed),
        **{
            f"rows_{name}": sum(getattr(entry.counts, name) for entry in committed)
            for name in ("read", "written", "rejected", "skipped", "duplicate")
        },
        "accepted_losses": [describe_loss(loss) for loss in state.losses if loss.window.overlaps(window)],
        "findings": [finding.to_dict() for finding in sorted(dict.fromkeys(findings), key=attrgetter("window"))],
    }


def _is_in_scope(state: LedgerState, gap: Gap, scope: AuditScope) -> bool:
    extent = state.get_extent(*state.list_peers(gap.topic))
    if not scope.is_start_explicit and extent and gap.window.end_ms <= extent.start_ms:
        return False
    return scope.is_end_explicit or not is_not_due(state, gap)


def _report_gap(context: TableContext, state: LedgerState, gap: Gap) -> Iterator[Finding]:
    window, remediation = gap.window, gap.format_remediation(context, state)
    if gap.is_lost:
        yield Finding("lost", window, f"{gap.expired} They are not loaded.", remediation)
    elif gap.entry:
        yield Finding("unfinished", window, _describe_unfinished(gap.entry), remediation, gap.entry.may_be_running)
    elif offset_count := gap.offset_range.offset_count:
        message = f"No run has loaded {window}: {format_count(offset_count, 'offset')} of {gap.topic}."
        yield Finding("gap", window, message, remediation)


def _report_swaps(context: TableContext, state: LedgerState, committed: Iterable[SliceEntry]) -> Iterator[Finding]:
    """Queries see the committed rows, but a partition's own directory can be incomplete."""
    for entry in committed:
        swap = state.find_swap(entry.partitions)
        if entry.replay:
            message = f"A replay of the quarantined records of {entry.window} has not finished."
            yield Finding("unfinished", entry.window, message, context.commands.format_command("clean"))
        elif swap and swap.is_compaction and not is_running_elsewhere(context.ledger, swap):
            message = f"A compaction of {format_partitions(context.table, [entry])} has not finished."
            yield Finding("unfinished", entry.window, message, context.commands.format_command("clean"))
        elif swap and entry.is_overwrite:
            lease = state.leases.get(swap.id)
            active_ms = max(lease.acquired_ms, entry.heartbeat_ms) if lease else 0
            may_be_running = get_time_ms() - active_ms < HEARTBEAT_TIMEOUT_MS
            message = f"A re-run of {entry.window} has not finished replacing its files."
            yield Finding("unfinished", entry.window, message, context.commands.format_command("clean"), may_be_running)


def _describe_unfinished(entry: SliceEntry) -> str:
    progress = "being replaced" if entry.superseded_files else "partly published" if entry.batch else "not committed"
    last_run = "Its last run failed or was killed."
    if entry.may_be_running:
        last_run = f"A run started it {format_duration(get_time_ms() - entry.started_ms)} ago, and may be in progress."
    return f"Slice {entry.window}, registered by {entry.run or 'an unnamed run'}, is {progress}. {last_run}"


def _find_mismatches(
    context: TableContext, retention: RetentionChecker, entries: Sequence[SliceEntry]
) -> Iterator[Finding]:
    """Compare the records that each committed slice read with those in Kafka.

    Kafka cannot have more records than offsets, and compaction can leave fewer than were read. So only a slice with
    fewer records than offsets needs counting, and only a surplus in Kafka is a mismatch.
    """
    read_counts = {entry.key: entry.counts.record_count for entry in entries if entry.counts}
    windows = [entry.window for entry in entries if read_counts[entry.key] != retention.trim_entry(entry).offset_count]
    if not windows:
        return
    extent = enclose_windows(windows)  # adjacent slices are counted in one statement, so include those in between
    for scan in context.iterate_scans(retention, (entry for entry in entries if entry.window.overlaps(extent))):
        for entry, counts in zip(scan.entries, scan.count_records(), strict=True):
            if not counts.row_count <= (read_count := read_counts[entry.key]) <= entry.offset_count:
                message = (
                    f"Kafka has {counts.row_count:,} records for {entry.window}, and the load read {read_count:,}."
                )
                remediation = context.format_backfill(retention.state, entry.topics, entry.window, *REWRITE_OPTIONS)
                yield Finding("mismatch", entry.window, message, remediation)


def _find_route_mismatches(context: TableContext, view: LedgerView, topic: str, window: Window) -> Iterator[Finding]:
    """Compare the records that a routed table read with those that its task counted for it."""
    settings = view.state.topics[topic].settings
    assert settings
    assert settings.route
    for counted, _, record_count in context.list_route_counts(view, topic, window):
        entries = view.find_overlapping([topic], counted.window)
        counts = [
            entry.counts for entry in entries if entry.counts and entry.mapping_hash == settings.route.mapping_hash
        ]
        has_same_offsets = merge_windows(entry.window for entry in entries) == [counted.window] and all(
            entry.topics == counted.topics for entry in entries
        )
        read_count = sum(item.record_count for item in counts)
        if has_same_offsets and len(counts) == len(entries) and read_count < record_count:
            message = f"The route has {record_count:,} records for {counted.window}, and the load read {read_count:,}."
            remediation = context.format_backfill(view.state, counted.topics, counted.window, *REWRITE_OPTIONS)
            yield Finding("mismatch", counted.window, message, remediation)
