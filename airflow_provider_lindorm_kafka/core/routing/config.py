"""The configurations of a routed task: one for its routing table, and one for each of its tables."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, tzinfo
from typing import Any, Self

from ..arguments import normalize_format, select_wire_options
from ..combinations import CHANGE_LOG_FORMATS, require_valid_combination
from ..config import ConnectionSettings, LoadConfig, RunInfo
from ..errors import ConflictingArgumentsError, InvalidArgumentError
from ..formats.declared_columns import find_reachable_names, parse_declarations
from ..formats.fields import parse_source, validate_columns
from ..mapping_hash import hash_mapping
from ..partitioning import is_field_path
from ..pipeline.mapping import TOMBSTONES_OPTION
from ..routes import DEFAULT_KEY, OVERRIDES, PLACEHOLDER, Route, Routes
from ..sql.template import TableName
from ..task_settings import RouteSelection, TaskSettings
from ..write_tracker import WriteTracker

CHANGE_PREFIX = "change."
SOURCE_ROUTE = "change.source"  # the `route_by` in the definition of a database sync. `define_route` never returns it
_NAME_FIELDS = ("change.database", "change.schema", "change.table")
_SQL_KEYWORDS = frozenset(
    {"and", "or", "not", "is", "in", "null", "true", "false", "like", "rlike", "ilike", "regexp", "between", "case"}
    | {"when", "then", "else", "end", "as", "distinct", "from", "div", "escape", "any", "all", "interval"}
)


@dataclass(frozen=True)
class RoutedConfig:
    """
    :param arguments: the operator's
    :param definition: see `define_route`
    :param base: the routing table's configuration, except for that table's name
    """

    arguments: Mapping[str, Any]
    routes: Routes
    definition: dict[str, Any]
    base: LoadConfig

    @classmethod
    def from_arguments(
        cls,
        arguments: Mapping[str, Any],
        connection: ConnectionSettings,
        run: RunInfo | None = None,
        default_timezone: tzinfo = UTC,
    ) -> Self:
        """Validate the arguments of the task and of each of its tables."""
        require_valid_combination(arguments)
        if not arguments.get("route_by"):
            raise ConflictingArgumentsError(f"{arguments['table']} is a routing table.", "Pass the task's arguments.")
        routes, definition = Routes.parse(arguments["table"]), define_route(arguments)
        base = build_base_config(arguments, connection, run, default_timezone)
        stored, parts = {"table": _format_routes(routes)}, [route.overrides for route in routes.declared]
        values = [(route.table, route.values, route.is_default) for route in routes.declared]
        inputs = {name: arguments.get(name) for name in ("columns", "where", "explode")}
        updates = {
            "mapping_hash": hash_mapping(
                inputs | {"route_selection": [definition, routes.keys, routes.has_default, values]}, None
            ),
            "task_settings": build_task_settings(arguments, stored, [definition, *parts], base.run),
        }
        config = cls(arguments, routes, definition, base.model_copy(update=updates))
        for table_config in config.build_declared_configs():
            if definition.get("format") != "raw" and table_config.format != get_format(arguments):
                raise ConflictingArgumentsError(
                    f"The table {table_config.table} overrides format, but route_by reads the record's value.",
                    "Route by a Kafka field or a header, or give all tables the task's format.",
                )
        return config

    def select_route(self, route: Route, routing_table: TableName) -> RouteSelection:
        has_only_template = self.routes.template and not self.routes.tables
        shared = parse_declarations((self.definition if has_only_template else self.arguments).get("columns")).keys()
        own = {str(name).strip().lower() for name in validate_columns(route.overrides.get("columns"))}
        return RouteSelection(
            routing_table.sql, self.definition, route.values, route.is_default, tuple(sorted(shared - own))
        )

    def build_declared_configs(self) -> list[LoadConfig]:
        """For a template, the configuration is that of an example value."""
        named = (
            replace(route, table=route.table.replace(PLACEHOLDER, "value")) if route is self.routes.template else route
            for route in self.routes.declared
        )
        return [self.build_table_config(route, self.select_route(route, self.base.table), self.base) for route in named]

    def build_table_config(self, route: Route, selection: RouteSelection, task: LoadConfig) -> LoadConfig:
        """`task` is the routing table's configuration, with what the run has resolved or changed."""
        run_dependent = task.run.run_dependent
        if "partition" in route.overrides and any(name.startswith(("table.", "tables.")) for name in run_dependent):
            run_dependent = (*run_dependent, "partition")
        run = replace(task.run, run_dependent=run_dependent, writes=WriteTracker())
        arguments = route.merge_arguments(self.arguments) | {"offset_strategy": task.offset_strategy}
        config = build_route_config(arguments, selection, task.connection, run, task.timezone)
        updates = {"task_settings": config.task_settings.with_schedule(task.task_settings), "topics": task.topics}
        return config.model_copy(update=updates)


def build_base_config(
    arguments: Mapping[str, Any], connection: ConnectionSettings, run: RunInfo | None, default_timezone: tzinfo
) -> LoadConfig:
    omitted = {*OVERRIDES, "route_by"} - {"timezone", "on_bad_record", "max_bad_ratio"}
    own = {name: value for name, value in arguments.items() if name not in omitted}
    return LoadConfig.from_arguments(
        own | {"table": "routes", "unrendered_select": None}, connection, run, default_timezone
    )


def build_route_config(
    arguments: Mapping[str, Any],
    selection: RouteSelection,
    connection: ConnectionSettings,
    run: RunInfo,
    default_timezone: tzinfo = UTC,
) -> LoadConfig:
    """Build the configuration of one table from its own `arguments`. It still lacks `route`."""
    is_synced = is_source_route(selection.definition)  # then a new shard is no change of mapping
    hashed = [selection.definition, () if is_synced else selection.values, selection.is_default]
    config = LoadConfig.from_arguments({**arguments, "route_selection": hashed}, connection, run, default_timezone)
    settings, selection = config.task_settings, replace(selection, mapping_hash=config.mapping_hash)
    if TaskSettings.from_arguments(selection.definition, ()).omitted:
        settings = replace(settings, omitted=tuple(sorted({*settings.omitted, "route_by"})))
        selection = replace(selection, definition={})
    updates = {
        "task_settings": replace(settings, route=selection),
        "shared_columns": frozenset(selection.shared_columns),
        "masked_paths": selection.masked_paths,
    }
    if is_synced and isinstance(options := config.format_options or {}, Mapping):
        # The route of a message without a database starts with a dot, and the name that this option matches does not.
        name, *others = {value.lower().removeprefix(".") for value in selection.values}
        is_exact = not others and re.fullmatch(r"[\w.$ -]+", name)
        updates["format_options"] = {**options, "table": name if is_exact else "*", "table_may_be_idle": True}
    return config.model_copy(update=updates)


def is_source_route(definition: Mapping[str, Any]) -> bool:
    return str(definition["route_by"]) == SOURCE_ROUTE


def define_route(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of a load that decodes only the route, into the column that their `route_by` names.

    Their `format` is "raw" if the route does not depend on the record's value.
    """
    route_by, columns = arguments["route_by"], dict(validate_columns(arguments.get("columns")))
    if not isinstance(route_by, str | Mapping) or not str(route_by).strip():
        raise InvalidArgumentError(
            f"route_by cannot be {route_by!r}.",
            'Use a path such as "$.type", a field such as "kafka.topic", or a column.',
        )
    name = route_by.strip().lower() if isinstance(route_by, str) else ""
    if not name or name == "$" or is_field_path(name) or name.startswith(CHANGE_PREFIX):
        name, columns["route_by"] = "route_by", route_by.strip() if isinstance(route_by, str) else route_by
    columns, undeclared = select_columns(columns, [name])
    if isinstance(source := columns.get(name), Mapping):  # the route is text
        columns[name] = {key: value for key, value in source.items() if key != "type"}
    declarations = parse_declarations(columns)
    sources = [item.source for item in declarations.values() if item.is_decoded]
    change_fields = [source for source in sources if str(source.get("path")).strip().lower().startswith(CHANGE_PREFIX)]
    reads_value = bool(undeclared) or not all(
        parse_source("route_by", source)[1] for source in sources if source not in change_fields
    )
    definition, record_format = {"route_by": name, "columns": columns}, get_format(arguments)
    if change_fields and record_format not in CHANGE_LOG_FORMATS:
        raise ConflictingArgumentsError(
            f"route_by reads {change_fields[0]['path']}, but format={record_format!r} is not a change log.",
            "Use a change format such as debezium-json, or a path such as $.table.",
        )
    reads_change = any(str(source["path"]).strip().lower() not in _NAME_FIELDS for source in change_fields)
    if (reads_value or reads_change) and record_format in CHANGE_LOG_FORMATS:
        raise ConflictingArgumentsError(
            f"route_by={route_by!r} reads a value of one change, but a delete or a truncation may not share it.",
            "Route a change log by change.table, change.schema, change.database or a Kafka field.",
        )
    if change_fields:
        options = select_wire_options(arguments.get("format_options"))
        return definition | {"format": record_format} | ({"format_options": options} if options else {})
    if not reads_value:
        return definition | {"format": "raw"}
    return definition | {"format": record_format, "format_options": get_decoder_options(arguments)}


def select_columns(columns: Mapping[str, Any], names: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the entries of `columns` that `names` need, and the needed names that have none. All are in lower case."""
    sources = {name.strip().lower(): source for name, source in columns.items()}
    graph = {key: item.expression.names for key, item in parse_declarations(columns).items() if item.expression}
    needed = sorted(find_reachable_names(names, graph))
    undeclared = [name for name in needed if name not in sources and name not in _SQL_KEYWORDS]
    return {name: sources[name] for name in needed if name in sources}, undeclared


def get_format(arguments: Mapping[str, Any]) -> str:
    return normalize_format(arguments.get("format"))


def get_decoder_options(arguments: Mapping[str, Any]) -> Any:
    options = arguments.get("format_options") or {}
    return (
        {key: options[key] for key in options if key != TOMBSTONES_OPTION} if isinstance(options, Mapping) else options
    )


def build_task_settings(
    arguments: Mapping[str, Any], routing: Mapping[str, Any], parts: Sequence[Mapping[str, Any]], run: RunInfo
) -> TaskSettings:
    """Also store `partition`, which for another table is not among its settings.

    :param routing: the arguments that name the tables. They are stored only if all of `parts` may be
    :param parts: the groups of a load's arguments that `routing` contains or depends on
    """
    settings = TaskSettings.from_arguments(arguments, run.run_dependent)
    stored, omitted = dict(settings.arguments), set(settings.omitted)
    if isinstance(arguments.get("partition"), Mapping) and "partition" not in omitted:
        stored["partition"] = {
            str(name): str(value) for name, value in arguments["partition"].items() if value is not None
        }
    # "replace" is never a default. Stored as `route_by` is, the routes have the same limit of length.
    has_secrets = any(TaskSettings.from_arguments(part, ()).omitted for part in parts)
    replaces = any(str(part.get("on_existing")).strip().lower() == "replace" for part in parts)
    encoded = TaskSettings.from_arguments({"route_by": routing}, ()).arguments
    if encoded and not (has_secrets or replaces or omitted.intersection(routing)):
        stored |= encoded["route_by"]
    else:
        omitted.add("route_by")
        stored.pop("route_by", None)
    return replace(settings, arguments=stored, omitted=tuple(sorted(omitted)))


def _format_routes(routes: Routes) -> dict[str, Any]:
    table: dict[str, Any] = dict.fromkeys([*routes.keys, *[DEFAULT_KEY] * routes.has_default])
    for route in routes.declared:
        keys = [key for key in (*routes.keys, DEFAULT_KEY) if (key in route.values) != route.is_default]
        table |= {key: {"table": route.table, **route.overrides} for key in keys}
    return table
