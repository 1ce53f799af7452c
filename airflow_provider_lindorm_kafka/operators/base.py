"""The base class of the operators."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator, conf

from ..core.window import TimestampInput
from ..task import OpaqueAttribute

if TYPE_CHECKING:
    from ..hooks import LindormHook, LindormSession


class KafkaWindowOperator(BaseOperator):
    """Defines the connection and window arguments, and records the SQL of a run.

    :param kafka_conn_id: the id of a `kafka` connection
    :param lindorm_conn_id: the id of a `lindorm` or `hiveserver2` connection to the Thrift server
    :param start: the window's inclusive start: a datetime, year-first text, epoch milliseconds, or "earliest" for the
        oldest records that Kafka holds; by default the start of the run's data interval, partition or tick
    :param end: the window's exclusive end, as a time in the same forms; by default the run's
    :param kafka_options: options for Spark's Kafka source, such as `minPartitions`, or consumer properties with the
        prefix `kafka.`; not templated
    :param session_conf: Spark settings for each session; not templated
    """

    # Rendered fields are stored and shown, so those that may contain a secret are not templated.
    template_fields: Sequence[str] = ("kafka_conn_id", "lindorm_conn_id", "start", "end")
    template_ext: Sequence[str] = (".sql",)
    sql_field: str | None = None  # the only field that can name a .sql file
    overwrite_rtif_after_execution = True

    kafka_options = OpaqueAttribute()
    session_conf = OpaqueAttribute()
    # Rendered fields that a run fills with the statements it sent.
    kafka_sql: str | None = None
    load_sql: str | None = None

    def __init__(
        self,
        *,
        kafka_conn_id: str = "kafka_default",
        lindorm_conn_id: str = "lindorm_default",
        start: TimestampInput | None = None,
        end: TimestampInput | None = None,
        kafka_options: Mapping[str, object] | None = None,
        session_conf: Mapping[str, object] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.kafka_conn_id = kafka_conn_id
        self.lindorm_conn_id = lindorm_conn_id
        self.start = start
        self.end = end
        self.kafka_options = kafka_options
        self.session_conf = session_conf
        self._hook: LindormHook | None = None

    # Airflow would treat any field that ends in .sql as a file name, including a topic or a table.
    def resolve_template_files(self) -> None:
        fields, self.template_fields = self.template_fields, [self.sql_field] if self.sql_field else []
        try:
            super().resolve_template_files()
        finally:
            self.template_fields = fields

    def render_template(self, content: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(content, str) and content.endswith(".sql"):
            sql = self.sql_field and getattr(self, self.sql_field)
            if content not in (sql if isinstance(sql, list | tuple) else [sql]):
                content += "{# no file #}"
        return super().render_template(content, *args, **kwargs)

    def create_hook(self) -> LindormHook:
        """Create the hook that `on_kill` cancels."""
        from ..hooks import LindormHook  # imported late to keep DAG parsing fast

        self._hook = LindormHook(
            self.lindorm_conn_id,
            kafka_conn_id=self.kafka_conn_id,
            kafka_options=self.kafka_options,
            session_conf=self.session_conf,
        )
        return self._hook

    @contextmanager
    def open_recorded_session(self, hook: LindormHook, *, is_load: bool = False) -> Iterator[LindormSession]:
        """Open a session, and copy its statements to `kafka_sql` and `load_sql` on success and on failure."""
        from ..core.session.transcript import Transcript

        max_length, has_failed = conf.getint("core", "max_templated_field_length"), True
        with hook.open_load_session() if is_load else hook.session() as session:
            session.sql_session = transcript = Transcript(session.sql_session, hook.secrets.redact)
            try:
                yield session
                has_failed = False
            finally:
                with self.suppress_reporting_errors("show its SQL"):
                    self.kafka_sql = transcript.format_kafka_sql(max_length)
                    if "load_sql" in self.template_fields:
                        self.load_sql = transcript.format_load_sql(max_length, has_task_failed=has_failed)

    @contextmanager
    def suppress_reporting_errors(self, action: str) -> Iterator[None]:
        """Log an error instead of raising it, so that it cannot fail a finished load or hide another error."""
        try:
            yield
        except Exception:
            self.log.warning("The task could not %s.", action, exc_info=True)

    def on_kill(self) -> None:
        if self._hook:
            self._hook.cancel()
