"""Reads the operator's arguments from `--config FILE`, and merges them with the options."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer

from ..core.errors import format_list, format_suggestion
from ..core.sync_rules import SYNC_ARGUMENTS, is_sync
from .options import MissingOptionError
from .routing import has_table, select_table

ARGUMENTS = (
    *("topic", "table", "partition", "timezone", "start", "end", "mode", "on_existing", "grace", "offset_strategy"),
    *("min_rows", "select", "expect_rows", "event_time", "max_lateness", "primary_key", "order_by", "columns"),
    *("required", "format", "format_options", "on_bad_record", "max_bad_ratio", "schema", "schema_depth", "compact"),
    *("where", "explode", "deduplicate_by", "deduplicate_within", "route_by", "topic_pattern", *SYNC_ARGUMENTS),
    *("kafka_conn_id", "lindorm_conn_id", "kafka_options", "session_conf", "lookback", "wait"),
)
_IGNORED_AIRFLOW_ARGUMENTS = ("task_id", "pool", "retries")
_TOPIC_ARGUMENTS = {"topic", "topic_pattern"}
_TEMPLATED_ARGUMENTS = (
    *_TOPIC_ARGUMENTS,
    "table",
    "partition",
    "timezone",
    "start",
    "end",
    "select",
    "offset_strategy",
    *SYNC_ARGUMENTS,
)


class _ConfigFileError(typer.BadParameter):
    def __init__(self, message: str) -> None:
        super().__init__(message, param_hint="--config")


def merge_arguments(
    config_path: Path | None, options: Mapping[str, Any], *, requires_table: bool = True
) -> dict[str, Any]:
    """Return the operator's arguments by name. An option replaces the file's whole value."""
    arguments = _read_config(config_path, options.get("table")) if config_path else {}
    if options.get("table") is not None:
        arguments = select_table(arguments, options["table"])
    arguments = override_arguments(arguments, {**options, "table": None})
    if requires_table and "table" not in arguments:
        raise MissingOptionError("--table")
    if isinstance(select := arguments.get("select"), str) and select.endswith(".sql"):
        select_path = Path(select) if options.get("select") or not config_path else config_path.parent / select
        arguments["select"] = _read_file(select_path, "--select")
    return arguments | ({"config": str(config_path)} if config_path else {})


def override_arguments(arguments: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Apply the options that were passed. Either of --topic and --topic-pattern replaces both arguments."""
    passed = {name: value for name, value in options.items() if value not in (None, [], ())}
    if passed.keys() >= _TOPIC_ARGUMENTS:
        raise typer.BadParameter("Pass only one of them.", param_hint="--topic and --topic-pattern")
    replaced = _TOPIC_ARGUMENTS if passed.keys() & _TOPIC_ARGUMENTS else ()
    return {name: value for name, value in arguments.items() if name not in replaced} | passed


def reject_jinja_templates(arguments: Mapping[str, Any]) -> None:
    """Raise on an unrendered template, which would otherwise be used as a constant."""
    for name in _TEMPLATED_ARGUMENTS:
        argument = arguments.get(name)
        values = argument.values() if isinstance(argument, Mapping) else [argument]
        if any("{{" in str(value) or "{% " in str(value) for value in values):
            raise typer.BadParameter(
                "It contains a Jinja template, which only Airflow can render. Pass the rendered value.",
                param_hint=f"--{name.replace('_', '-')}",
            )


def _read_config(path: Path, table: str | None) -> dict[str, Any]:
    content = _parse_config(_read_file(path, "--config"), path)
    if isinstance(content, list) and all(isinstance(load, dict) for load in content):  # the input of `expand_kwargs`
        matches = [load for load in content if not table or has_table(load, table)]
        if len(matches) != 1:
            tables = format_list(load.get("table") for load in content)
            raise _ConfigFileError(f"{path} lists loads of {tables}. Choose exactly one with --table.")
        [content] = matches
    if not isinstance(content, dict):
        raise _ConfigFileError(f"{path} must be a mapping of the operator's arguments, as in `table: ods.orders`.")
    arguments = {str(key).strip().lower().replace("-", "_"): value for key, value in content.items()}
    for key in sorted(arguments.keys() - {*ARGUMENTS, *_IGNORED_AIRFLOW_ARGUMENTS}):
        suggestion = format_suggestion(key, ARGUMENTS)
        raise _ConfigFileError(f"The key {key!r} in {path} is not an argument of the operator. {suggestion}".strip())
    arguments = {key: value for key, value in arguments.items() if key in ARGUMENTS and value is not None}
    # The file has all rules of a sync, so none of them defaults to a stored one.
    return dict.fromkeys((*SYNC_ARGUMENTS, "route_by")) | arguments if is_sync(arguments) else arguments


def _parse_config(text: str, path: Path) -> Any:
    import yaml

    try:
        return json.loads(text)  # YAML rejects the tabs that JSON allows
    except ValueError:
        pass
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:  # its message quotes the line, which may contain a password
        location = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise _ConfigFileError(
            f"{path} is not YAML or JSON{location}. A value that starts with % or {{{{ needs quotes."
        ) from None


def _read_file(path: Path, option: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise typer.BadParameter(f"{path} cannot be read: {error}.", param_hint=option) from None
