"""The protocol of a Spark SQL session, and the statements that it executes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from enum import Enum, auto
from string.templatelib import Template
from typing import Any, Protocol

from ..errors import ConnectionUnavailableError, InvalidArgumentError, LoadError
from .template import Identifier, TableName, render_sql

type Row = tuple[Any, ...]

DYNAMIC_OVERWRITE = {"spark.sql.sources.partitionOverwriteMode": "dynamic"}  # a static overwrite truncates the table
# Spark finds a view's cache by its plan: to read it, to uncache it, and to release it when a killed client's session
# closes. A view that is analysed again may give another plan, as with uuid(), or none, if a joined table was dropped.
STABLE_VIEW_PLANS = {"spark.sql.legacy.storeAnalyzedPlanForView": "true"}
# Only Spark 3.3 has the second setting. Without it, a key that a map lacks would be an error there.
_ANSI_SETTINGS = {"spark.sql.ansi.enabled": "true", "spark.sql.ansi.strictIndexOperator": "false"}


class StatementKind(Enum):
    """The statements that the task's rendered SQL and `lindorm-kafka plan` show."""

    SETUP = auto()
    """A setting or a placeholder view, which only `plan` shows."""
    KAFKA_VIEW = auto()
    VIEW = auto()
    WRITE = auto()
    """INSERT, MERGE or LOAD DATA."""


@dataclass(frozen=True)
class Statement:
    template: Template
    kind: StatementKind | None = None
    deadline_ms: int | None = None
    """The statement must not be sent after this time, at which a lease expires."""
    verifies_absence: bool = True
    """Whether a listing must confirm a "not found" error, which a metastore outage can also cause."""
    is_ansi: bool = False
    """Whether `create_views` defines this view in ANSI mode, which its plan retains in later statements."""


class SqlSession(Protocol):
    def execute(self, statement: Template | Statement, max_rows: int | None = None) -> list[Row]:
        """Run one statement to completion and return its rows.

        :raises StatementError: Spark failed the statement
        :raises ConnectionUnavailableError: the outcome is unknown
        """


def render_statement(statement: Template | Statement | str) -> str:
    """Return the text to send. A `str` is a user's own SQL."""
    if isinstance(statement, str):
        return statement
    return render_sql(statement.template if isinstance(statement, Statement) else statement)


def build_write_statement(template: Template) -> Statement:
    return Statement(template, StatementKind.WRITE)


def build_view_statement(name: Identifier, query: Template) -> Statement:
    return Statement(t"CREATE OR REPLACE TEMPORARY VIEW {name} AS {query}", StatementKind.VIEW)


def apply_settings(session: SqlSession, settings: Mapping[str, object]) -> None:
    for key, value in settings.items():
        statement = t"SET {Identifier(key)} = {Identifier(format_setting(value))}"
        session.execute(Statement(statement, StatementKind.SETUP), 0)


@contextmanager
def use_settings(session: SqlSession, settings: Mapping[str, object]) -> Iterator[None]:
    """Apply `settings`, each of which must have a default value, within the block."""
    previous = {key: session.execute(t"SET {Template(key)}")[0][1] for key in settings}
    try:
        apply_settings(session, settings)
        yield
    finally:
        with suppress(ConnectionUnavailableError):  # the session executes no further statement
            apply_settings(session, previous)


@contextmanager
def use_ansi_mode(session: SqlSession) -> Iterator[None]:
    """Make an overflow or an invalid cast an error in the queries that are analysed meanwhile."""
    current = {key: str(session.execute(t"SET {Template(key)}")[0][1]).lower() for key in _ANSI_SETTINGS}
    previous = {key: value for key, value in current.items() if {value, _ANSI_SETTINGS[key]} == {"true", "false"}}
    apply_settings(session, {key: _ANSI_SETTINGS[key] for key in previous})
    try:
        yield
    finally:
        apply_settings(session, previous)


@contextmanager
def cache_view(
    session: SqlSession, view: Identifier, query: Template | None = None, *, is_lazy: bool = False
) -> Iterator[None]:
    """Materialise a temporary view on the executors' disks. It must be defined under STABLE_VIEW_PLANS.

    :param query: the view's definition, unless it exists
    :param is_lazy: let the first query of the view fill the cache
    """
    if query:
        session.execute(build_view_statement(view, query))
    try:
        session.execute(t"CACHE {t'LAZY ' if is_lazy else t''}TABLE {view} OPTIONS ('storageLevel' = 'DISK_ONLY')")
        yield
    finally:
        with suppress(LoadError):  # a closed session has released its caches
            session.execute(t"UNCACHE TABLE {view}")


def fetch_value(session: SqlSession, query: Template) -> Any:
    """Return the first column of the first row."""
    return session.execute(query)[0][0]


def explain_query(session: SqlSession, query: Template) -> str:
    return "\n".join(text for (text,) in session.execute(t"EXPLAIN EXTENDED {query}"))


def get_spark_version(session: SqlSession) -> tuple[int, ...]:
    """Return the major and minor version."""
    return tuple(map(int, fetch_value(session, t"SELECT version()").split(".")[:2]))


def get_catalog(session: SqlSession, table: TableName) -> str:
    """Return the catalog that `table` names, or else the session's."""
    return table.parts[0] if table.parts[2:] else str(fetch_value(session, t"SELECT current_catalog()"))


def format_setting(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def require_fixed_settings(fixed_settings: Mapping[str, str], user_settings: Mapping[str, object]) -> None:
    for key in fixed_settings.keys() & user_settings.keys():
        if format_setting(user_settings[key]).lower() != fixed_settings[key].lower():
            raise InvalidArgumentError(
                f"session_conf sets {key}, but the generated SQL requires the value {fixed_settings[key]}.",
                "Remove it from session_conf.",
            )


def create_views(session: SqlSession, views: Iterable[Statement]) -> None:
    for view in views:
        with use_ansi_mode(session) if view.is_ansi else nullcontext():
            session.execute(view, 0)
