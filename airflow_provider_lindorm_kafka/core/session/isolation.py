"""Rejects a server whose connections share one Spark session.

Unique view names would not make a load safe there. Any client could change its time zone, overwrite mode, current
database or `spark.wap.id` between two statements, and could read Kafka with its credentials.
"""

import re
import uuid
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress

from ..errors import LoadError, UnsupportedServerError
from ..sql.session import SqlSession, apply_settings
from ..sql.template import Identifier
from .secrets import VARIABLE_PREFIX

_MARKER_PREFIX = "lindorm_kafka.session."
_SHARING_SETTING = re.compile(r"(?i)(?:singleSession|single\.spark\.session)=true|isolated\.spark\.session=false")


def require_isolated_session(
    session: SqlSession, open_session: Callable[[], AbstractContextManager[SqlSession]], variables: Iterable[str]
) -> dict[str, str]:
    """Call this once, before the session changes any setting. Return the settings with which it was opened.

    Each session leaves a marker, which only a shared session can see. The first one since the server started has none
    to see, so it opens a second connection, but only if a setting suggests sharing: that can start another engine.

    :param variables: the names of the session's variables, which a shared session would keep after the connection ends
    """
    marker = _set_marker(session)
    settings: dict[str, str] = dict(session.execute(t"SET"))
    is_shared = any(key.startswith(_MARKER_PREFIX) and key != marker for key in settings)
    if not is_shared and any(_SHARING_SETTING.search(f"{key}={value}") for key, value in settings.items()):
        with open_session() as other_session:
            is_shared = shares_session(session, other_session)
    if not is_shared:
        return settings
    with suppress(LoadError):
        for name in variables:
            if name.startswith(VARIABLE_PREFIX):
                session.execute(t"RESET {Identifier(name)}", 0)
    raise UnsupportedServerError(
        "The Thrift server runs all connections in one Spark session, so another client could replace this task's "
        "temporary views or change its settings.",
        "Restart it without spark.sql.hive.thriftServer.singleSession. On Kyuubi, request a separate engine: "
        'session_conf={"kyuubi.engine.share.level.subdomain": "loads", "kyuubi.engine.single.spark.session": False, '
        '"kyuubi.engine.user.isolated.spark.session": True}.',
    )


def shares_session(session: SqlSession, other_session: SqlSession) -> bool:
    """Return whether a setting of one connection is visible in the other."""
    marker = _set_marker(session)
    return bool(other_session.execute(t"SET {Identifier(marker)}")[0][1] == "true")


def _set_marker(session: SqlSession) -> str:
    # Not in the open-session request, from which a gateway configures a new engine and so all of its sessions.
    apply_settings(session, {(marker := _MARKER_PREFIX + uuid.uuid4().hex): True})
    return marker
