"""The operator that compares Kafka, the ledger and the table."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, tzinfo
from typing import Any

from ..core.errors import AuditFailedError, AuditInconclusiveError, InvalidWindowError
from ..core.window import DurationInput, parse_duration, to_datetime
from ..task import fail_without_retry, get_run_window, get_task_timezone
from .base import KafkaWindowOperator
from .load import KafkaToHiveOperator

_MAX_FINDINGS_IN_ERROR = 10


class KafkaAuditOperator(KafkaWindowOperator):
    """Returns the report of `lindorm-kafka audit`, and fails on a gap or a mismatch.

    The audited period ends at `end`, or else where the run's window ends, or else now. Without a data interval, that
    is where the upstream load of `table` stops.

    :param table: a table that `KafkaToHiveOperator` loads: `table`, `database.table` or `catalog.database.table`.
        The `table` of a sync or of a task that has `route_by` audits all of its tables
    :param topic: the topics to audit; by default all those in the table's ledger
    :param start: the audited period's start: a datetime, year-first text or epoch milliseconds; by default
        `lookback` before its end
    :param lookback: the audited period's length if `start` is omitted: a timedelta, seconds, or text such as "1d"
    :param wait: how long to wait for a slice that a run has just registered: a timedelta, seconds, or text such
        as "30s"
    """

    template_fields: Sequence[str] = (*KafkaWindowOperator.template_fields, "table", "topic", "lookback")

    def __init__(
        self,
        *,
        table: str | Mapping[Any, Any],
        topic: str | Sequence[str] | None = None,
        lookback: DurationInput = "1d",
        wait: DurationInput = "30s",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.table = table
        self.topic = topic
        self.lookback = lookback
        self.wait = wait

    def _find_run_end(self, context: Any, timezone: tzinfo) -> datetime | None:
        upstream = self.get_flat_relatives(upstream=True) if self.has_dag() else ()
        loads = [task for task in upstream if isinstance(task, KafkaToHiveOperator) and task.table == self.table]
        with suppress(InvalidWindowError):
            return to_datetime(get_run_window(context, None, None, timezone, self, loads).end_ms)
        return None

    def execute(self, context: Any) -> dict[str, Any]:
        # Imported late to keep DAG parsing fast.
        from ..core.arguments import parse_topics
        from ..core.commands import CommandBuilder
        from ..core.maintenance.audit import AuditScope, format_audit_summary
        from ..core.maintenance.context import TableContext
        from ..core.maintenance.routed import audit_tables, list_table_summaries, resolve_table

        hook = self.create_hook()
        with fail_without_retry():
            timezone = get_task_timezone(self)
            run_end = self._find_run_end(context, timezone)
            scope = AuditScope.from_arguments(self.start, self.end, self.lookback, timezone, run_end)
            wait_ms = parse_duration("wait", self.wait)
            topics = parse_topics(self.topic) if self.topic else ()
            with hook.open_log() as kafka, hook.session() as session:
                connection = hook.get_connection_settings()
                name = resolve_table(session.sql_session, connection, vars(self))
                commands = CommandBuilder.from_arguments(vars(self) | {"table": name})
                table = TableContext.open(session.sql_session, kafka, connection, commands, topics)
                report = audit_tables(table, scope, wait_ms)
            summary = format_audit_summary(report)
            for line in (summary, *list_table_summaries(report)):
                self.log.info("%s", line)
            if not (findings := report["findings"]):
                return report
            lines = [f"{finding['message']}\n  Remediation: {finding['mend']}" for finding in findings]
            for line in lines:
                self.log.error("%s", line)
            # A retry can succeed only if every finding may be a load in progress.
            is_retryable = all(finding["may_be_running"] for finding in findings)
            error_class = AuditInconclusiveError if is_retryable else AuditFailedError
            raise error_class(summary, "\n".join(lines[:_MAX_FINDINGS_IN_ERROR]))
