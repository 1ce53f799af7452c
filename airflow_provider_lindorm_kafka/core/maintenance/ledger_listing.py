"""Lists the ledgers of a connection, in all catalogs."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from ..errors import InvalidArgumentError, InvalidStatementError, StatementError
from ..ledger.store import list_tables
from ..retry import retry_call
from ..sql.session import SqlSession
from ..sql.template import TableName
from ..tables.description import TableDescription

_SESSION_CATALOG = "spark_catalog"
_VERSION_NAME = re.compile(r"(ledger_[0-9a-f]{12}_\d+)_v(\d+)")
_COMMENT = re.compile(r"The ledger of (.+)\. Do not drop or alter it\.", re.DOTALL)
_MAX_ATTEMPTS = 3


@dataclass(frozen=True)
class ListedLedger:
    """
    :param name: the prefix of the ledger's tables, with its catalog
    :param table: the name that its table had at the last update, or None if that is unreadable. The table may have
        been dropped, renamed or created again since
    """

    name: TableName
    table: TableName | None


def list_ledgers(session: SqlSession, database: TableName) -> Iterator[ListedLedger]:
    """List the ledgers in `database`, which each catalog has for its own tables unless the name has a catalog."""
    seen: set[str] = set()
    for catalog in database.parts[:-1] or list_catalogs(session):
        prefix = TableName((catalog, database.parts[-1], "ledger_"))
        try:
            versions = _list_highest_versions(session, prefix)
        except StatementError:
            if catalog == _SESSION_CATALOG or database.parts[:-1]:
                raise
            continue  # a catalog that cannot be opened has no table that could be loaded
        for name in sorted(versions):
            # The session catalog also lists the Iceberg tables in its metastore.
            if not (catalog == _SESSION_CATALOG and name in seen):
                seen.add(name)
                ledger = TableName((*prefix.parts[:-1], name))
                yield ListedLedger(ledger, _fetch_table_name(session, ledger, versions[name]))


def list_catalogs(session: SqlSession) -> list[str]:
    """SHOW CATALOGS omits those that the session has not used yet. The session catalog is last."""
    names = {name for (name,) in session.execute(t"SHOW CATALOGS")}
    with suppress(InvalidStatementError):  # the user may not list the settings
        matches = (re.fullmatch(r"spark\.sql\.catalog\.([^.]+)", key) for key, *_ in session.execute(t"SET"))
        names.update(match[1] for match in matches if match)
    return [*sorted(names - {_SESSION_CATALOG}), _SESSION_CATALOG]


def _list_highest_versions(session: SqlSession, prefix: TableName) -> dict[str, int]:
    matches = filter(None, map(_VERSION_NAME.fullmatch, list_tables(session, prefix)))
    return dict(sorted((match[1], int(match[2])) for match in matches))


def _fetch_table_name(session: SqlSession, ledger: TableName, version: int) -> TableName | None:
    listed_versions = [version]

    def fetch_comment() -> str:
        # A concurrent run drops the version that was listed.
        number = listed_versions.pop() if listed_versions else _list_highest_versions(session, ledger).get(name, 0)
        return TableDescription.fetch(session, ledger.add_suffix(f"_v{number}")).details.get("Comment", "")

    name = ledger.parts[-1]
    with suppress(InvalidStatementError, InvalidArgumentError):
        if match := _COMMENT.fullmatch(retry_call(fetch_comment, _MAX_ATTEMPTS, StatementError)):
            return TableName.parse(match[1])
    return None
