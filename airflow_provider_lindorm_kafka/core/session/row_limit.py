"""Detects a server-side limit on result rows, which truncates a result without any error or flag."""

from collections.abc import Callable
from contextlib import suppress
from string.templatelib import Template

from ..errors import InvalidStatementError, UnsupportedServerError
from ..sql.script import is_read_only
from ..sql.session import Row, SqlSession
from ..sql.template import Identifier, render_sql

ROW_LIMIT_SETTING = "kyuubi.operation.result.max.rows"
_MIN_PROBE_ROWS = 1_024  # more than most listings have, so that most sessions need one probe


class RowLimitGuard:
    """Executes a session's statements. A result is complete if the server has returned a longer one to a probe.

    :param fetch_rows: runs a statement and returns at most the given number of rows
    """

    def __init__(self, fetch_rows: Callable[[str, int | None], list[Row]]) -> None:
        self._fetch_rows = fetch_rows
        self.has_removed_limit = False
        self._probed_row_count = 1  # no limit gives an empty result

    def fetch_complete_rows(self, sql: str, max_rows: int | None) -> list[Row]:
        rows = self._fetch_rows(sql, max_rows)
        if len(rows) == max_rows or not self._is_row_limit(len(rows)):
            return rows
        with suppress(InvalidStatementError):  # an administrator can restrict the setting
            self._fetch_rows(render_sql(t"SET {Identifier(ROW_LIMIT_SETTING)} = 0"), 0)
            self.has_removed_limit = True
        if self._is_row_limit(len(rows)) or not is_read_only(sql):
            raise UnsupportedServerError(
                f"The Thrift server returns at most {len(rows):,} rows for a statement, so a result may be incomplete.",
                f"Remove the server's row limit, such as {ROW_LIMIT_SETTING}, for this user.",
            )
        return self.fetch_complete_rows(sql, max_rows)

    def _is_row_limit(self, row_count: int) -> bool:
        if row_count >= self._probed_row_count:
            probe = _build_probe(max(2 * row_count, _MIN_PROBE_ROWS))
            self._probed_row_count = len(self._fetch_rows(render_sql(probe), None))
        return row_count == self._probed_row_count


def require_row_count(session: SqlSession, row_count: int) -> None:
    """Raise UnsupportedServerError if the server has a limit below `row_count` that the session cannot remove."""
    session.execute(_build_probe(row_count), row_count)


def _build_probe(row_count: int) -> Template:
    return t"SELECT true FROM range(0, {row_count}, 1, 1)"
