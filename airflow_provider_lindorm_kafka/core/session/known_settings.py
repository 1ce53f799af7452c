"""Omits the SET statements whose outcome is known, since each one costs several round trips."""

import re
from collections.abc import Callable, Mapping

from ..sql.session import Row

_COMMAND = re.compile(r"(?s)(?P<verb>SET|RESET) `?(?P<key>[\w.#]+)`?(?: = (?:`(?P<value>[^`]*)`|(?P<other>.*)))?")


class KnownSettings:
    """The values of a session's settings. The session must be isolated, and run only generated statements."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = dict(values)

    def execute(self, sql: str, send: Callable[[], list[Row]]) -> list[Row]:
        """Call `send`, unless `sql` reads a known value or sets it again."""
        if not (command := _COMMAND.fullmatch(sql)):
            if sql.startswith(("SET ", "RESET")):
                self._values.clear()
            return send()
        verb, key, value, other = command.groups()
        if (verb, value, other) == ("SET", None, None):
            return [(key, self._values[key])] if key in self._values else send()
        is_unchanged = self._values.pop(key, None) == value and value is not None  # unknown if the statement fails
        rows = [(key, value)] if is_unchanged else send()
        if value is not None:
            self._values[key] = value
        return rows
