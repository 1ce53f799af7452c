"""Waits until a window of a table is complete."""

from collections.abc import Mapping, Sequence
from datetime import tzinfo
from typing import Any

from airflow.sdk import PokeReturnValue, conf

from ..core.window import TimestampInput
from ..task import OpaqueAttribute, fail_without_retry, get_run_window, get_task_timezone
from ..triggers import TableWatermarkTrigger
from .base import DeferrableSensor


class TableWatermarkSensor(DeferrableSensor):
    """Succeeds once the whole window is loaded and the table's watermark has passed it. It reads only the ledger.

    It returns `watermark`, as ISO text. It also waits for a table that does not exist yet.

    :param table: `table`, `database.table` or `catalog.database.table`; or a task's template, for all of its tables
    :param start: the window's inclusive start: a datetime, year-first text, epoch milliseconds, or "earliest" for the
        table's first slice; by default the start of the run's window
    :param end: the window's exclusive end, as a time in the same forms; by default the end of the run's window
    :param timezone: the time zone of a `start` or `end` without an offset; by default the DAG's, or else UTC
    :param deferrable: whether to wait in the triggerer; by default Airflow's `[operators] default_deferrable`
    :param lindorm_conn_id: the id of a `lindorm` or `hiveserver2` connection to the Thrift server
    :param session_conf: Spark settings for each session; not templated
    """

    template_fields: Sequence[str] = ("table", "start", "end", "timezone", "lindorm_conn_id")

    session_conf = OpaqueAttribute()

    def __init__(
        self,
        *,
        table: str,
        start: TimestampInput | None = None,
        end: TimestampInput | None = None,
        timezone: str | tzinfo | None = None,
        deferrable: bool = conf.getboolean("operators", "default_deferrable", fallback=False),
        lindorm_conn_id: str = "lindorm_default",
        session_conf: Mapping[str, object] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.table = table
        self.start = start
        self.end = end
        self.timezone = timezone
        self.deferrable = deferrable
        self.lindorm_conn_id = lindorm_conn_id
        self.session_conf = session_conf

    def poke(self, context: Mapping[str, Any]) -> PokeReturnValue:
        with fail_without_retry():
            event = self._create_trigger(context).check_once()
        return PokeReturnValue(bool(event), event)

    def _create_trigger(self, context: Mapping[str, Any]) -> TableWatermarkTrigger:
        window = get_run_window(context, self.start, self.end, get_task_timezone(self, self.timezone), self)
        trigger = self._active_trigger = TableWatermarkTrigger(
            table=self.table,
            window=[window.start_ms, window.end_ms],
            poke_interval=self.poke_interval,
            silent_fail=self.silent_fail,
            lindorm_conn_id=self.lindorm_conn_id,
            session_conf=self.session_conf,
        )
        return trigger
