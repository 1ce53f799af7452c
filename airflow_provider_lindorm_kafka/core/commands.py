"""Builds the command lines that error messages and reports offer as remediations."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from .arguments import parse_topic_pattern
from .partitioning import Partitioning
from .sql.template import quote_identifier
from .task_settings import MAPPING_ARGUMENTS, TaskSettings
from .window import SECOND, Window, to_datetime

DEFAULT_CONNECTIONS = {"kafka_conn_id": "kafka_default", "lindorm_conn_id": "lindorm_default"}
BACKFILL_RUN_NAME = "lindorm-kafka backfill"  # the prefix of a backfill's run name in the ledger
# A printed command omits the task's mapping, which --reload alone would treat as a request to change it.
REWRITE_OPTIONS = ("--reload", "--same-mapping")


@dataclass(frozen=True)
class CommandBuilder:
    """Formats `lindorm-kafka` commands for `table`, each with the `options` that it needs to connect."""

    table: str
    options: tuple[str, ...] = ()
    topic_pattern: str | None = None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Create a builder from the operator's `arguments`, in which `config` may name their file."""
        options: list[str] = []
        for name, default in {"config": None, **DEFAULT_CONNECTIONS}.items():
            if arguments.get(name) not in (None, default):
                options += (f"--{name.replace('_', '-')}", str(arguments[name]))
        return cls(str(arguments["table"]).strip(), tuple(options), parse_topic_pattern(arguments.get("topic_pattern")))

    @property
    def has_config_file(self) -> bool:
        return "--config" in self.options

    def format_command(self, name: str, *options: str, window: Window | None = None) -> str:
        bounds = window.to_dict().items() if window else ()
        window_options = (token for key, time in bounds for token in (f"--{key}", time.replace("+00:00", "Z")))
        return shlex.join(["lindorm-kafka", name, "--table", self.table, *window_options, *self.options, *options])

    def format_accept_loss(self, topics: Sequence[str], window: Window) -> str:
        selection = _format_topics(topics, self.topic_pattern)
        return self.format_command("accept-loss", *selection, "--reason", "expired in Kafka", window=window)

    def format_cutover(self, old_topic: str, new_topic: str | None = None) -> str:
        return self.format_command("cutover", "--from", old_topic, *(("--to", new_topic) if new_topic else ()))

    def format_backfill(
        self,
        topics: Sequence[str],
        window: Window,
        partitioning: Partitioning | None,
        settings: TaskSettings | None,
        *extra_options: str,
    ) -> str:
        """Format a backfill, which reads further arguments from the ledger. FILE stands for those that it omits."""
        options = _format_topics(topics, settings.topic_pattern if settings else None)
        if partitioning and not self.has_config_file:
            for column, pattern in partitioning.partition.items():
                options += [
                    "--partition",
                    f"{quote_identifier(column) if '=' in column + pattern else column}={pattern}",
                ]
            if partitioning.timezone != "UTC":
                options += ["--timezone", partitioning.timezone]
            if partitioning.is_append:
                options += ["--mode", "append"]
        options += extra_options
        if settings and set(settings.omitted) & set(MAPPING_ARGUMENTS) and not self.has_config_file:
            options += ["--config", "FILE"]
        return self.format_command("backfill", *options, window=window)


def _format_topics(topics: Sequence[str], pattern: str | None) -> list[str]:
    return ["--topic-pattern", pattern] if pattern else ["--topic", ",".join(topics)]


def format_airflow_backfill(settings: TaskSettings, window: Window) -> str:
    """Format the Airflow command that runs the task for each data interval that overlaps `window`."""
    shift_ms = settings.interval_ms if settings.ends_at_tick else 0
    from_date = to_datetime(window.start_ms + shift_ms - settings.interval_ms + SECOND)
    to_date = to_datetime(window.end_ms + shift_ms - 1).replace(microsecond=0)
    dates = ["--from-date", from_date.isoformat(), "--to-date", to_date.isoformat()]
    return shlex.join(
        ["airflow", "backfill", "create", "--dag-id", settings.dag_id, *dates, "--reprocess-behavior", "completed"]
    )
