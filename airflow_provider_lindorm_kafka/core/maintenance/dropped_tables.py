"""Finds the ledgers of dropped tables.

A missing name proves nothing: a renamed table keeps its ledger, and a failing metastore reports tables as missing. So a
ledger is unused only if complete listings of all catalogs have no table whose property refers to it.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from ..errors import InvalidStatementError, NonRetryableError, StatementError
from ..ledger.reference import LEDGER_PROPERTY
from ..ledger.store import LedgerStore, list_tables
from ..sql.session import SqlSession
from ..sql.template import Identifier, TableName
from ..tables.files import build_sibling_name, drop_table
from ..tables.metadata import QUARANTINE_SUFFIX
from ..writers.quarantine import release_quarantine
from .cleanup import Orphan, check_age
from .ledger_listing import ListedLedger, list_catalogs, list_ledgers

_LEDGER_NAME = re.compile(r"ledger_[\da-f]{12}_\d+")
_REFERENCE = re.compile(rf"{re.escape(LEDGER_PROPERTY)}=((?:[\da-f]{{2}})+)")
_WIDE_CATALOG = re.compile(r"^lindorm_table |\.JDBCTableCatalog$")  # a name and a class. Its tables have no properties
_SCAN_COUNT = 2  # a concurrent rename can move a table past one scan


def list_unused_ledgers(
    session: SqlSession, database: TableName, min_age_ms: int, table: TableName | None = None
) -> list[Orphan]:
    """List the ledgers in `database` whose table no longer has the recorded name. `table` selects one such name."""
    ledgers = [
        ledger
        for ledger in list_ledgers(session, database)
        if (not table or _has_name(ledger, table)) and not _is_in_use(session, ledger)
    ]
    reasons = dict.fromkeys((ledger.name.parts[-1] for ledger in ledgers), "")
    for ledger in ledgers:
        if not ledger.table:
            reasons[ledger.name.parts[-1]] = "the name of its table is unreadable"
        elif ledger.table.parts[:-2] not in ((), ledger.name.parts[:-2]):
            reasons[ledger.name.parts[-1]] = f"{ledger.table} is in another catalog"
        elif database.parts[:-1] and not (table or ledger.table.parts[:-2]):
            reasons[ledger.name.parts[-1]] = f"{ledger.table} may be in another catalog. If not, pass it as --table"
    try:
        for _ in range(_SCAN_COUNT):
            if not all(reasons.values()):
                reasons |= {name: f"{user} refers to it" for name, user in _iterate_references(session)}
    except InvalidStatementError as error:
        reasons = {
            name: text or f"not all tables can be read. {error.cause.rstrip('.')}" for name, text in reasons.items()
        }
    return [
        Orphan(ledger.name, reason)
        if (reason := reasons[ledger.name.parts[-1]])
        else _check_ledger_age(session, ledger, min_age_ms)
        for ledger in ledgers
    ]


def _has_name(ledger: ListedLedger, table: TableName) -> bool:
    parts = (*ledger.name.parts[:-2], *ledger.table.parts) if ledger.table else ()
    return [part.lower() for part in parts[-len(table.parts) :]] == [part.lower() for part in table.parts]


def _is_in_use(session: SqlSession, ledger: ListedLedger) -> bool:
    """Test the usual case with one statement."""
    with suppress(InvalidStatementError):
        if ledger.table:
            table = TableName((*ledger.name.parts[:-2], *ledger.table.parts)[-3:])
            return ledger.name.parts[-1] in _parse_references(_fetch_properties(session, table))
    return False


def _iterate_references(session: SqlSession) -> Iterator[tuple[str, TableName]]:
    """Yield each ledger that a table refers to, with that table. Raise if a listed table is unreadable."""
    settings = {key: value for key, value, *_ in session.execute(t"SET")}
    for catalog in list_catalogs(session):
        if _WIDE_CATALOG.search(f"{catalog} {settings.get(f'spark.sql.catalog.{catalog}')}"):
            continue
        for (name,) in session.execute(t"SHOW DATABASES IN {Identifier(catalog)}"):
            pattern, details = TableName((catalog, name.strip("`"), "*")), {}
            names = [name for name in list_tables(session, pattern) if not _LEDGER_NAME.match(name)]
            if names and catalog == "spark_catalog":
                with suppress(StatementError):  # only Hive's catalog can describe a database's tables at once
                    rows = session.execute(
                        t"SHOW TABLE EXTENDED IN {TableName(pattern.parts[:-1])} LIKE {'|'.join(names)}"
                    )
                    details = {row[1]: row[3] for row in rows}
            for table in map(partial(build_sibling_name, pattern), names):
                try:
                    text = details.get(table.parts[-1]) or _fetch_properties(session, table)
                except InvalidStatementError:
                    if table.parts[-1] in list_tables(session, pattern):
                        raise
                    continue  # it was dropped or renamed since the listing
                yield from ((ledger, table) for ledger in _parse_references(text))


def _fetch_properties(session: SqlSession, table: TableName) -> str:
    return ", ".join(f"{key}={value}" for key, value in session.execute(t"SHOW TBLPROPERTIES {table}"))


def _parse_references(properties: str) -> list[str]:
    texts = (bytes.fromhex(encoded).decode(errors="replace") for encoded in _REFERENCE.findall(properties))
    return [name for text in texts for name in _LEDGER_NAME.findall(text)]


def _check_ledger_age(session: SqlSession, ledger: ListedLedger, min_age_ms: int) -> Orphan:
    def drop_ledger() -> None:
        """The versions are last, so that a failure leaves a ledger that is found again."""
        if ledger.table:
            quarantine = TableName(state.quarantine) if state.quarantine else ledger.table.add_suffix(QUARANTINE_SUFFIX)
            release_quarantine(session, TableName((*ledger.name.parts[:-2], *quarantine.parts)[-3:]), ledger.name)
        names = list_tables(session, ledger.name.add_suffix("_"))
        for name in sorted(names, key=lambda name: int(match[1]) if (match := re.search(r"_v(\d+)$", name)) else 0):
            drop_table(session, build_sibling_name(ledger.name, name))

    try:
        state = LedgerStore(session, ledger.name, "").read_state()
    except NonRetryableError as error:
        return Orphan(ledger.name, error.cause.rstrip("."))
    active_ms = max((entry.last_active_ms for entry in state.entries), default=0)
    return check_age(ledger.name, active_ms, min_age_ms, drop_ledger, f"{ledger.table} was dropped, and its ledger")
