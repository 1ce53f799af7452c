"""The task arguments that the ledger stores for a topic. They are a backfill's defaults."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Self

from .arguments import find_computed_names, parse_flag

MAPPING_ARGUMENTS = (
    *("format", "format_options", "columns", "required", "select"),
    *("where", "explode", "deduplicate_by", "deduplicate_within", "route_by"),
)
_OTHER_ARGUMENTS = (
    *("mode", "event_time", "max_lateness", "primary_key", "order_by", "expect_rows"),
    *("on_bad_record", "max_bad_ratio", "schema", "schema_depth", "topic_pattern"),
)
_MAX_JSON_LENGTH = 4_000  # of one argument, because every ledger version contains it
_FUNCTION_CALL = re.compile(r"(?i)(?<!\w)(?!(?:and|or|not|in)\b)\w+`?\s*\(")


@dataclass(frozen=True)
class TaskSettings:
    arguments: dict[str, Any] = field(default_factory=dict)
    omitted: tuple[str, ...] = ()  # the arguments that the task sets and the ledger does not store
    dag_id: str = ""  # set if the task loads its run's own interval, so that an Airflow backfill can run it
    interval_ms: int = 0  # the length of that interval
    ends_at_tick: bool = False  # the interval precedes the logical date, as with a cron string
    origin_ms: int = 0  # where runs without a data interval begin to search for gaps
    route: RouteSelection | None = None  # set for one table of a task that has `route_by`

    @property
    def topic_pattern(self) -> str | None:
        return self.arguments.get("topic_pattern", "").strip() or None

    def with_schedule(self, other: TaskSettings) -> Self:
        return replace(self, dag_id=other.dag_id, interval_ms=other.interval_ms, ends_at_tick=other.ends_at_tick)

    @classmethod
    def from_arguments(cls, values: Mapping[str, Any], run_dependent: Collection[str]) -> Self:
        arguments, omitted = {}, {name.partition(".")[0] for name in run_dependent}
        for name in (*MAPPING_ARGUMENTS, *_OTHER_ARGUMENTS):
            if (value := values.get(name)) in (None, "", (), [], {}) or (name, value) == ("format", "json"):
                continue
            if _may_contain_secret(name, value) or (text := _encode_json(value)) is None:
                omitted.add(name)
            else:
                arguments[name] = json.loads(text)
        # "replace" is never a default: a command overwrites untracked rows only if its own option says so.
        if (on_existing := str(values.get("on_existing")).strip().lower()) in ("keep", "skip"):
            arguments["on_existing"] = on_existing
        if values.get("compact") is not None and not parse_flag("compact", values["compact"]):
            arguments["compact"] = False
        return cls(arguments, tuple(sorted(omitted)))


@dataclass(frozen=True)
class RouteSelection:
    """Which records a table gets. `values` and `is_default` are those of its `Route`."""

    routing_table: str
    definition: dict[str, Any]  # the arguments that determine a record's route. Empty if they may not be stored
    values: tuple[str, ...]
    is_default: bool = False
    shared_columns: tuple[str, ...] = ()
    masked_paths: dict[str, tuple[str | int, ...]] = field(default_factory=dict)  # those of all tables of the task
    mapping_hash: str = ""  # of the slices that were loaded with this selection


def _may_contain_secret(name: str, value: Any) -> bool:
    """SQL can contain a key or a salt, and all users of the ledger's database could read it."""
    if name == "columns":
        return bool(find_computed_names(value))
    return name == "select" or (name == "where" and bool(_FUNCTION_CALL.search(str(value))))


def _encode_json(value: object) -> str | None:
    with suppress(TypeError, ValueError):
        text = json.dumps(value.total_seconds() if isinstance(value, timedelta) else value, allow_nan=False)
        if len(text) <= _MAX_JSON_LENGTH:
            return text
    return None
