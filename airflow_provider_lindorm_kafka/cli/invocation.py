"""The arguments of a command that operates on a table, and the connections that they select."""

import getpass
import os
import re
import socket
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, replace
from datetime import UTC, tzinfo
from functools import cached_property, partial, wraps
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Any

import typer

from ..core.arguments import parse_topic_pattern, parse_topics
from ..core.commands import CommandBuilder
from ..core.errors import (
    ConflictingArgumentsError,
    MappingChangedError,
    TableNotFoundError,
    TopicChangedError,
    format_list,
)
from ..core.task_settings import MAPPING_ARGUMENTS
from ..core.window import Window, parse_timezone, parse_window
from .config import merge_arguments, override_arguments, reject_jinja_templates
from .options import LOAD_OPTIONS, OPTIONAL_TABLE_OPTION, TABLE_OPTIONS, MissingOptionError, parse_pairs
from .output import report_errors, report_usage_errors
from .routing import find_selection, names_task, restore_routes, restore_sync
from .signals import interrupt_on_signals

if TYPE_CHECKING:
    from ..core.config import ConnectionSettings, LoadConfig
    from ..core.kafka.reader import KafkaReader
    from ..core.ledger.state import LedgerState
    from ..core.maintenance.context import TableContext
    from ..core.routing.config import RoutedConfig
    from ..core.sql.session import SqlSession
    from ..core.task_settings import RouteSelection
    from ..hooks import LindormHook

_HOOK_ARGUMENTS = ("kafka_conn_id", "lindorm_conn_id", "kafka_options", "session_conf")


def get_user_name() -> str:
    """Return the user@host that the ledger records as the author of a change."""
    with suppress(OSError, KeyError):  # a container's user may have no name
        return f"{getpass.getuser()}@{socket.gethostname()}"
    return socket.gethostname()


@dataclass
class Invocation:
    """One run of a command. `arguments` are the operator's, from the options and `--config`."""

    arguments: dict[str, Any]
    as_json: bool

    @cached_property
    def hook(self) -> LindormHook:
        return create_hook(**{name: self.arguments.get(name) for name in _HOOK_ARGUMENTS})

    @property
    def timezone(self) -> tzinfo:
        with report_usage_errors():
            return parse_timezone(self.arguments.get("timezone") or UTC)

    @property
    def topics(self) -> tuple[str, ...]:
        with report_usage_errors():
            return parse_topics(topics) if (topics := self.arguments.get("topic")) else ()

    @property
    def topic_pattern(self) -> str | None:
        with report_usage_errors():
            return parse_topic_pattern(self.arguments.get("topic_pattern"))

    def add_options(self, **values: Any) -> None:
        """Override the arguments with those of a command's own option `values` that were passed."""
        self.arguments = override_arguments(self.arguments, values)

    def require_options(self, *names: str) -> None:
        for name in names:
            if not self.arguments.get(name):
                raise MissingOptionError(f"--{name}")

    def parse_window(self) -> Window:
        self.require_options("start", "end")
        start, end = self.arguments["start"], self.arguments["end"]
        if start == end:
            raise typer.BadParameter(f"Both are {start}, and --end is exclusive.", param_hint="--start and --end")
        with report_usage_errors():
            return parse_window(start, end, self.timezone)

    def build_config(
        self, context: TableContext | None, session: SqlSession, run_name: str = ""
    ) -> tuple[LoadConfig, RouteSelection | None]:
        """Return one table's configuration and, if its task has `route_by`, which records it gets."""
        from ..core.config import LoadConfig, RunInfo
        from ..core.routing.config import build_route_config

        connection, state = self._get_load_connection(), context.ledger.cached_state if context else None
        topics = self._list_stored_topics(state) if state else []
        selection = find_selection(self.arguments, state, topics, connection, session)
        with report_usage_errors():
            if selection:
                return build_route_config(self.arguments, selection, connection, RunInfo(run_name)), selection
            return LoadConfig.from_arguments(self.arguments, connection, RunInfo(run_name)), None

    def build_routed_config(self, run_name: str = "") -> RoutedConfig:
        from ..core.config import RunInfo
        from ..core.sync.config import parse_task

        connection = self._get_load_connection()
        with report_usage_errors():
            return parse_task(self.arguments, connection, RunInfo(run_name))

    def validate_load_options(self) -> None:
        """Report invalid values before connecting. `build_config` checks their combination with the stored ones."""
        from ..core.config import LoadConfig
        from ..core.sync.config import parse_task

        self.arguments = restore_sync(self.arguments)
        self.parse_window()
        if not self.arguments.get("topic_pattern"):
            self.require_options("topic")
        reject_jinja_templates(self.arguments)
        connection = self._get_load_connection()
        with report_usage_errors(), suppress(ConflictingArgumentsError):
            (parse_task if names_task(self.arguments) else LoadConfig.from_arguments)(self.arguments, connection)

    @contextmanager
    def open_connections(self) -> Iterator[tuple[SqlSession, KafkaReader]]:
        with self.hook.open_log() as kafka, self.hook.open_load_session() as session:
            yield session.sql_session, kafka

    @contextmanager
    def open_table(self, topic_filter: Sequence[str] = ()) -> Iterator[TableContext]:
        with self.open_connections() as (session, kafka):
            yield self.open_context(session, kafka, topic_filter)

    def find_table(self, session: SqlSession, kafka: KafkaReader) -> TableContext | None:
        """Open the table and read its ledger, or return None for a table that the load must create or report."""
        try:
            context = self.open_context(session, kafka)
        except TableNotFoundError:
            return None
        context.ledger.read_state()
        return context

    def apply_table_timezone(self, state: LedgerState) -> None:
        """Default `--timezone` to the zone of the table's partitions."""
        from ..core.planning.timezone import get_table_timezone

        self.arguments.setdefault("timezone", get_table_timezone(state))

    def apply_stored_arguments(self, state: LedgerState, *, include_mapping: bool = True) -> list[str]:
        """Default each option to the value that the table's task last used. Return the names of those defaulted."""
        from ..core.planning.stored_arguments import get_stored_arguments

        stored = get_stored_arguments(state, self._list_stored_topics(state))
        pattern = stored.pop("topic_pattern", "").strip()
        # A slice without a pattern's other topics would leave their records out for good.
        if self.topics and all(re.fullmatch(pattern, topic) for topic in self.topics):
            self.add_options(topic_pattern=pattern)
        elif self.topic_pattern:
            unmatched = set(state.list_matching_topics(pattern)) - set(state.list_matching_topics(self.topic_pattern))
            if omitted := sorted(topic for topic in unmatched if not state.topics[topic].is_retired):
                raise TopicChangedError(
                    f"topic_pattern={self.topic_pattern!r} omits {format_list(omitted)}, which the table's task loads "
                    "in the same slices. A slice cannot gain a topic later.",
                    f"Pass the task's topic_pattern, {pattern!r}.",
                )
        if names_task(self.arguments):
            self.arguments |= restore_routes(self.arguments, stored)
        defaults = {
            name: value
            for name, value in stored.items()
            if name not in self.arguments and (include_mapping or name not in MAPPING_ARGUMENTS)
        }
        self.arguments |= defaults
        return list(defaults)

    def require_unstored_arguments(self, state: LedgerState, extra_remediation: str = "") -> None:
        """Raise unless each mapping argument that the task has and the ledger omits was passed."""
        task_settings = (state.topics[topic].settings for topic in self._list_stored_topics(state))
        omitted = {name for settings in task_settings if settings for name in settings.omitted}
        for name in sorted(omitted.intersection(MAPPING_ARGUMENTS) - self.arguments.keys()):
            raise MappingChangedError(
                f"`{name}` is missing: the table's task sets it, and the ledger does not store it.",
                f"Pass the task's `{name}` in --config FILE. {extra_remediation}".strip(),
            )

    def _list_stored_topics(self, state: LedgerState) -> list[str]:
        """Return the command's topics that the ledger has and, for a new one, those of the pattern that matches it.

        A retired topic is last, because its arguments are old.
        """
        peers = (peer for topic in self.topics if topic not in state.topics for peer in state.list_peers(topic))
        named = filter(state.topics.__contains__, (*self.topics, *peers))
        topics = (*state.list_matching_topics(self.topic_pattern), *named)
        return sorted(topics, key=lambda topic: state.topics[topic].is_retired)

    def _get_load_connection(self) -> ConnectionSettings:
        connection = self.hook.get_connection_settings()
        from ..hooks.registry import open_registry  # imports Airflow, whose logging `create_hook` must configure first

        return replace(connection, open_registry=open_registry)

    def open_context(self, session: SqlSession, kafka: KafkaReader, topic_filter: Sequence[str] = ()) -> TableContext:
        from ..core.maintenance.context import TableContext
        from ..core.maintenance.routed import resolve_table

        connection = self.hook.get_connection_settings()
        table = resolve_table(session, connection, self.arguments)
        commands = CommandBuilder.from_arguments(self.arguments | {"table": table})
        return TableContext.open(session, kafka, connection, commands, tuple(topic_filter))


def create_hook(**arguments: Any) -> LindormHook:
    """Create a hook from its keyword `arguments`. One that is None has its default."""
    os.environ.setdefault("_AIRFLOW_PROCESS_CONTEXT", "server")  # otherwise Airflow does not query its database
    os.environ.setdefault("AIRFLOW__LOGGING__LOGGING_LEVEL", "CRITICAL")
    with redirect_stdout(sys.stderr):  # Airflow binds its log handler to sys.stdout on import
        from ..hooks import LindormHook

    return LindormHook(**{name: value for name, value in arguments.items() if value is not None})


def _add_options(
    shared_options: Mapping[str, Any], command: Callable[..., None], *, requires_table: bool = True
) -> Callable[..., None]:
    """Replace the first parameter of `command` with `shared_options` in the signature that Typer reads."""

    @wraps(command)
    def run_command(**values: Any) -> None:
        shared = {name: values.pop(name) for name in shared_options}
        as_json, config_path = shared.pop("as_json"), shared.pop("config")
        shared |= {name: parse_pairs(f"--{name}", shared.get(name)) for name in ("partition", "columns")}
        invocation = Invocation(merge_arguments(config_path, shared, requires_table=requires_table), as_json)
        with interrupt_on_signals(), report_errors(as_json=as_json):
            command(invocation, **values)

    table, *others = (
        Parameter(name, Parameter.KEYWORD_ONLY, default=False if name == "as_json" else None, annotation=annotation)
        for name, annotation in shared_options.items()
    )
    _, *own = signature(command).parameters.values()
    parameters = [table, *(parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in own), *others]
    run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


add_table_options = partial(_add_options, TABLE_OPTIONS)
add_optional_table_options = partial(_add_options, TABLE_OPTIONS | OPTIONAL_TABLE_OPTION, requires_table=False)
# "table" comes first in --help, and the other table options last.
add_load_options = partial(_add_options, {"table": None} | LOAD_OPTIONS | TABLE_OPTIONS)
