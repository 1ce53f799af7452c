"""The operator that runs users' SQL over a window of Kafka."""

import math
from collections.abc import Mapping, Sequence
from datetime import date
from decimal import Decimal
from itertools import chain
from string.templatelib import Template
from typing import Any

from ..core.arguments import parse_count
from ..core.errors import InvalidArgumentError, InvalidWindowError, LimitExceededError
from ..core.kafka.retention import AcceptedDeletions
from ..core.sql.script import is_query, split_statements
from ..core.sql.session import Row
from ..core.sql.template import render_sql
from ..core.window import Window, is_earliest, to_datetime
from ..task import OpaqueAttribute, fail_without_retry, get_run_window, get_task_timezone
from .base import KafkaWindowOperator

DEFAULT_ROW_LIMIT = 1000


class KafkaSqlOperator(KafkaWindowOperator):
    """Creates temporary Kafka tables for the run's window, then runs SQL in the same session.

    There is no ledger, so a retry runs every statement again. Returns the last statement's rows.

    :param sql: statements separated by semicolons, a list of such strings, or the name of a `.sql` file
    :param topics: the topic or topics of each temporary table, as in `{"kafka_tbl": "orders"}`; none by default
    :param offset_strategy: if a Kafka partition has no record at or after `start`: "latest" (default) reads the
        other partitions, "error" fails
    :param accept_deleted: if records may have been deleted: False (default) fails, True continues, and
        `{"orders": {3: 880}}` accepts deletions in partition 3 before offset 880
    :param max_rows: the maximum number of rows to return; by default, more than 1,000 rows are an error
    """

    template_fields: Sequence[str] = (
        *KafkaWindowOperator.template_fields,
        *("topics", "sql", "offset_strategy", "kafka_sql"),
    )
    template_fields_renderers = dict.fromkeys(("sql", "kafka_sql"), "sql")
    sql_field = "sql"

    sql = OpaqueAttribute()

    def __init__(
        self,
        *,
        sql: str | Sequence[str],
        topics: Mapping[str, str | Sequence[str]] | None = None,
        offset_strategy: str = "latest",
        accept_deleted: AcceptedDeletions = False,
        max_rows: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.sql = sql
        self.topics = topics
        self.offset_strategy = offset_strategy
        self.accept_deleted = accept_deleted
        self.max_rows = max_rows

    def execute(self, context: Any) -> list[Row]:
        hook = self.create_hook()
        hook.sends_kafka_secrets = bool(self.topics)
        with fail_without_retry():
            *earlier_statements, last_statement = self._list_statements()
            max_rows = DEFAULT_ROW_LIMIT if self.max_rows is None else parse_count("max_rows", self.max_rows)
            if not isinstance(self.topics, Mapping | None):
                raise InvalidArgumentError(
                    f"topics is {self.topics!r}, not a dict.", 'Write it as in {"kafka_tbl": "orders"}.'
                )
            window = self._get_window(context) if self.topics else None
            with self.open_recorded_session(hook) as session:
                for name, topic in (self.topics or {}).items():
                    assert window
                    session.create_kafka_table(
                        name,
                        topic,
                        "earliest" if is_earliest(self.start) else to_datetime(window.start_ms),
                        to_datetime(window.end_ms),
                        offset_strategy=self.offset_strategy,
                        accept_deleted=self.accept_deleted,
                    )
                for statement in earlier_statements:
                    session.run(statement, 0)
                rows = session.run(_add_limit(last_statement, max_rows + 1), max_rows + 1)
            if len(rows) > max_rows and self.max_rows is None:
                raise LimitExceededError(
                    f"All statements ran, but the last one returned more than {max_rows:,} rows.",
                    "Set max_rows to the number of rows to return; the rest are then omitted.",
                )
        if len(rows) > max_rows:
            self.log.warning("The last statement has more rows than max_rows=%d. The rest are omitted.", max_rows)
        return [tuple(map(_to_xcom_value, row)) for row in rows[:max_rows]]

    def get_openlineage_facets_on_start(self) -> Any:
        from .lineage import build_sql_lineage

        return build_sql_lineage(self._hook or self.create_hook(), self.topics or {}, self._list_statements())

    def _get_window(self, context: Any) -> Window:
        window = get_run_window(context, self.start, self.end, get_task_timezone(self), self, reschedules=True)
        if not window.start_ms and self.start in (None, ""):
            raise InvalidWindowError(
                "This run has no data interval, and its DAG has no previous tick to start from.",
                'Pass a time or "earliest" as start, or give the DAG a schedule such as "@hourly".',
            )
        return window

    def _list_statements(self) -> list[str]:
        scripts: Sequence[Any] = self.sql if isinstance(self.sql, list | tuple) else [self.sql]
        is_text = all(isinstance(script, str) for script in scripts)
        if not is_text or not (statements := list(chain(*map(split_statements, scripts)))):
            raise InvalidArgumentError(
                "sql has no statement, or is not a string.", "Pass SQL text, a list of statements, or a .sql file."
            )
        return statements


def _add_limit(statement: str, limit: int) -> str:
    """Limit a query, because Spark's driver collects the whole result in memory before it sends the first row."""
    return render_sql(t"SELECT * FROM ({Template(statement)}\n) LIMIT {limit}") if is_query(statement) else statement


def _to_xcom_value(value: object) -> object:
    """Convert to a value that any XCom backend can store. JSON has no NaN, and PostgreSQL's has no NUL."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return value.replace("\0", r"\x00")
    is_unsupported = isinstance(value, date | Decimal) or (isinstance(value, float) and not math.isfinite(value))
    return str(value) if is_unsupported else value
