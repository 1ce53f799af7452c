"""Parses the `table` of a task that has `route_by`: which values each table gets, and with which arguments."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from .arguments import parse_choice
from .errors import ConflictingArgumentsError, InvalidArgumentError, LimitExceededError, format_list
from .sql.template import TableName

MAX_ROUTES = 200  # the keys of a dict, and also the tables of a template
MAX_TABLE_NAME_LENGTH = 100  # a metastore stores 128 characters, and a quarantine's name adds a suffix
DEFAULT_KEY = "*"
PLACEHOLDER = "{route}"
NAME_PLACEHOLDER = re.compile(r"(?i)(?<!\{)\{(database|schema|table)\}")  # in the template of a database sync
# Only these characters are kept by a metastore and by every catalog, so two values never name one table.
VALUE_PATTERN = "[a-z0-9_]{1,64}"
OVERRIDES = (
    *("table", "partition", "timezone", "mode", "on_existing", "event_time", "max_lateness", "primary_key", "order_by"),
    *("format", "format_options", "columns", "required", "where", "explode", "deduplicate_by", "deduplicate_within"),
    *("select", "expect_rows", "on_bad_record", "max_bad_ratio", "schema", "schema_depth", "compact"),
)
_RESERVED_NAME = re.compile(r"^(?:ledger|routes)_[0-9a-f]{12}|_quarantine(?:_[0-9a-f]{12}_\d+)?$")
_JINJA = re.compile(r"\{[{%#]")


@dataclass(frozen=True)
class Route:
    """One table of a routed task.

    :param values: the values that it gets or, if `is_default`, those that it does not get
    """

    table: str
    values: tuple[str, ...]
    is_default: bool = False
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def get_argument(self, name: str, task_arguments: Mapping[str, Any]) -> Any:
        return self.overrides.get(name, task_arguments.get(name))

    def with_overrides(self, **overrides: Any) -> Self:
        return replace(self, overrides={**self.overrides, **overrides})

    def merge_arguments(self, task_arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments of an ordinary load of the table. An override of None restores the default."""
        arguments = {**task_arguments, **self.overrides, "table": self.table, "route_by": None, "min_rows": None}
        shared, own = task_arguments.get("columns"), self.overrides.get("columns")
        if isinstance(own, Mapping):
            own_names = {str(name).strip().lower() for name in own}
            items = shared.items() if isinstance(shared, Mapping) else ()
            columns = {name: source for name, source in items if str(name).strip().lower() not in own_names}
            arguments["columns"] = columns | {name: source for name, source in own.items() if source is not None}
        if "select" in self.overrides:
            arguments["unrendered_select"] = self.overrides.get("unrendered_select")
        return arguments


@dataclass(frozen=True)
class Routes:
    """
    :param keys: the values that the dict lists, including those that it skips
    :param tables: the routes whose tables the dict names
    :param template: the route that names a table after each other value
    :param has_default: whether each other value is skipped, or goes to one of `tables`
    :param value_pattern: matches the other values that can have a table of their own
    :param max_value_count: the limit on those values
    """

    keys: tuple[str, ...]
    tables: tuple[Route, ...]
    template: Route | None
    has_default: bool
    value_pattern: str | None
    max_value_count: int = MAX_ROUTES

    @classmethod
    def parse(cls, table: object) -> Self:
        if isinstance(table, str) and PLACEHOLDER in table:
            table = {DEFAULT_KEY: table}
        if not isinstance(table, Mapping):
            raise ConflictingArgumentsError(
                f"route_by requires that table is a dict or a template, and it is {table!r}.",
                'Write it as {"click": "ods.clicks"} or "ods.events_{route}", or remove route_by.',
            )
        if len(table) > MAX_ROUTES:
            raise LimitExceededError(
                f"table has {len(table):,} routes, and one task may have {MAX_ROUTES}.", "Divide them among tasks."
            )
        targets = {_parse_key(key): _parse_target(key, target) for key, target in table.items()}
        if len(targets) < len(table):
            raise InvalidArgumentError("table has a key both as a string and as a number.", "Remove one of them.")
        keys = tuple(sorted(targets.keys() - {DEFAULT_KEY}))
        keys_by_table: dict[str, list[str]] = {}
        for key, target in targets.items():
            if target:
                keys_by_table.setdefault(normalize_name(target["table"]), []).append(key)
        routes = [_build_route(own_keys, keys, targets) for own_keys in keys_by_table.values()]
        if not routes:
            raise InvalidArgumentError("table names no table.", 'Write it as {"click": "ods.clicks"}.')
        template = next((route for route in routes if PLACEHOLDER in route.table), None)
        tables = tuple(route for route in routes if route is not template)
        return cls(keys, tables, template, DEFAULT_KEY in targets and not template, VALUE_PATTERN if template else None)

    @property
    def declared(self) -> list[Route]:
        return [*self.tables, *filter(None, [self.template])]

    def expand_template(self, value: str) -> Route | None:
        """Return None if `value` is listed, or may not name a table."""
        if not self.template or value in self.keys or not re.fullmatch(VALUE_PATTERN, value):
            return None
        table = self.template.table.replace(PLACEHOLDER, value)
        name = TableName.parse(table).parts[-1].lower()
        # Without the database, since the same table can be written with and without it.
        is_listed = any(TableName.parse(route.table).parts[-1].lower() == name for route in self.tables)
        if is_listed or not is_allowed_name(name):
            return None
        return Route(table, (value,), overrides=self.template.overrides)

    def find_route(self, table: str) -> Route | None:
        """Return the route that loads `table`."""
        name = normalize_name(table)
        if listed := next((route for route in self.tables if normalize_name(route.table) == name), None):
            return listed
        prefix, _, suffix = normalize_name(self.template.table if self.template else "").partition(PLACEHOLDER)
        match = re.fullmatch(f"{re.escape(prefix)}(.+){re.escape(suffix)}", name)
        return self.expand_template(match[1]) if match else None


def is_routed_table(table: object) -> bool:
    return isinstance(table, Mapping) or (isinstance(table, str) and PLACEHOLDER in table)


def is_sync_template(table: object) -> bool:
    return isinstance(table, str) and bool(NAME_PLACEHOLDER.search(table))


def has_placeholder(table: str) -> bool:
    return PLACEHOLDER in table or is_sync_template(table)


def has_jinja(text: str) -> bool:
    return bool(_JINJA.search(text))


def is_allowed_name(name: str) -> bool:
    """Return whether a value from a record may give a table the lower-case `name`."""
    return len(name) <= MAX_TABLE_NAME_LENGTH and not _RESERVED_NAME.search(name)


def list_target_names(table: object) -> list[Any]:
    """Return the tables that the argument `table` names, without validating it."""
    targets = [target for target in table.values() if target is not None] if isinstance(table, Mapping) else [table]
    return [target.get("table") if isinstance(target, Mapping) else target for target in targets]


def is_routing_table(name: str) -> bool:
    return bool(re.fullmatch("routes_[0-9a-f]{12}_[0-9a-f]{12}", TableName.parse(name).parts[-1].lower()))


def normalize_name(table: str) -> str:
    """Return a key that is equal for the spellings of one name. A Jinja template is unchanged."""
    if _JINJA.search(table):
        return table
    return str(TableName.parse(table)).lower().removeprefix("spark_catalog.")


def parse_overrides(argument: str, target: object) -> dict[str, Any]:
    """Parse a dict of one table's arguments, or its name."""
    items = target.items() if isinstance(target, Mapping) else [("table", target)]
    names = {name: str(name).replace("-", "_") for name, _ in items}
    overrides = {
        name if name == "unrendered_select" else parse_choice(f"A key of {argument}", names[name], OVERRIDES): value
        for name, value in items
    }
    if str(overrides.get("select")).endswith(".sql"):  # the mapping hash would cover only the file's name
        raise InvalidArgumentError(f"The select of {argument} cannot be a file.", "Pass the text of the query.")
    return overrides


def _parse_key(key: object) -> str:
    if not isinstance(key, str | int):
        raise InvalidArgumentError(f"table has the key {key!r}.", "Use a string, an integer or a boolean.")
    return str(key).lower() if isinstance(key, bool) else str(key)


def _parse_target(key: object, target: object) -> dict[str, Any] | None:
    argument = f"table[{key!r}]"
    if target is None:
        return None
    overrides = parse_overrides(argument, target)
    if not isinstance(table := overrides.get("table"), str):
        raise InvalidArgumentError(
            f"{argument} names no table.", 'Write it as "ods.clicks", as {"table": "ods.clicks", ...}, or as None.'
        )
    if PLACEHOLDER in table and not _JINJA.search(table):
        *database, name = TableName.parse(table).parts
        if key != DEFAULT_KEY or PLACEHOLDER in ".".join(database) or name.count(PLACEHOLDER) != 1:
            raise InvalidArgumentError(
                f"{argument} cannot be {table!r}.",
                f'Write {PLACEHOLDER} once, after the database, and in a dict only under the key "{DEFAULT_KEY}".',
            )
    return overrides


def _build_route(own_keys: Sequence[str], keys: Sequence[str], targets: Mapping[str, Any]) -> Route:
    overrides, *others = ({**targets[key], "table": None} for key in own_keys)
    table = targets[own_keys[0]]["table"].strip()
    if any(other != overrides for other in others):
        raise ConflictingArgumentsError(
            f"The routes {format_list(map(repr, own_keys))} share the table {table}, but have different overrides.",
            "Give them the same overrides, or separate tables.",
        )
    del overrides["table"]
    if DEFAULT_KEY in own_keys:
        return Route(table, tuple(key for key in keys if key not in own_keys), True, overrides)
    return Route(table, tuple(sorted(own_keys)), False, overrides)
