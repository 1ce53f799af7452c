"""Waits in the triggerer until a table's watermark has passed a window."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..core.errors import TableNotFoundError
from ..core.session.secrets import is_public_setting
from ..core.window import Window, to_datetime
from .base import PollingTrigger


@dataclass(kw_only=True, eq=False, repr=False)
class TableWatermarkTrigger(PollingTrigger):
    """The check of `TableWatermarkSensor`, in all its modes.

    :param table: the table, or the template of a task's tables
    :param window: the window's start and end, in epoch milliseconds. A start of 0 stands for the first slice
    :param poke_interval: the seconds between two checks
    :param silent_fail: whether to continue after a retryable error; False by default
    :param lindorm_conn_id: the id of a `lindorm` connection; "lindorm_default" by default
    :param session_conf: Spark settings; none by default
    """

    table: str
    window: Sequence[int]

    def find_secret_argument(self) -> str | None:
        return None if all(map(is_public_setting, self.session_conf or ())) else "session_conf"  # a catalog's keys

    def check_once(self) -> dict[str, Any] | None:
        from ..core.config import ConnectionSettings  # imported late to keep DAG parsing fast
        from ..core.ledger import Ledger
        from ..core.maintenance.routed import resolve_table
        from ..core.planning.completeness import describe_incompleteness, get_table_watermark
        from ..core.routing.idle import add_idle_time, read_routing_ledger
        from ..core.sql.template import TableName
        from ..core.tables import TableMetadata
        from ..hooks import LindormHook

        hook = self._hook = LindormHook(self.lindorm_conn_id, session_conf=self.session_conf)
        start_ms, end_ms = self.window
        window, database = Window(start_ms or end_ms - 1, end_ms), hook.get_ledger_database()
        with closing(hook.get_conn()) as session:
            try:
                name = resolve_table(session, ConnectionSettings(database, {}, {}), {"table": self.table})
                table = TableMetadata.describe(session, TableName.parse(name))
            except TableNotFoundError as error:  # its first load may create it
                self.log.info("%s", error)
                return None
            view = Ledger(session, table, database).read_state()
            state = add_idle_time(view, partial(read_routing_ledger, session, database), window.start_ms)
        if reason := describe_incompleteness(state, window):
            self.log.info("Waiting for %s: %s", self.table, reason)
            return None
        return {"watermark": to_datetime(get_table_watermark(state) or 0).isoformat()}
