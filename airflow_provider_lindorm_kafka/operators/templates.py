"""Finds the templated arguments whose values can differ between the runs of a task."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jinja2 import Environment, nodes

_RUN_INDEPENDENT_NAMES = {"var", "conn", "dag", "task"}
_DATE_NAME = re.compile(r"(?:ds|ts)(?:_nodash\w*)?|logical_date|data_interval_(?:start|end)")


def find_run_dependent_arguments(
    unrendered: Mapping[str, Any], environment: Environment, *, has_run_conf: bool = False, only_dates: bool = False
) -> Iterator[str]:
    """Yield the arguments' names. An entry of a dict is named as in `partition.dt` or `table.click.partition.dt`.

    :param only_dates: yield only those that use the logical date or the data interval
    """
    constant_names = _RUN_INDEPENDENT_NAMES | (set() if has_run_conf else {"params"})

    def is_run_dependent(value: object) -> bool:
        if isinstance(value, str):
            template = environment.parse(value)
            names = {name.name for name in template.find_all(nodes.Name)}
            assigned = {name.name for name in template.find_all(nodes.Name) if name.ctx != "load"}
            if only_dates:
                attributes = template.find_all(nodes.Getattr)
                run_fields = {item.attr for item in attributes if getattr(item.node, "name", "") == "dag_run"}
                return any(map(_DATE_NAME.fullmatch, (names - assigned) | run_fields))
            return bool(names - assigned - constant_names or template.find(nodes.Include))
        if isinstance(value, Collection):
            return any(map(is_run_dependent, value.values() if isinstance(value, Mapping) else value))
        return hasattr(value, "resolve") and not only_dates  # another task's output

    def iterate_names(values: Mapping[Any, Any], prefix: str) -> Iterator[str]:
        for key, value in values.items():
            name = prefix + str(key).strip().lower()
            if isinstance(value, Mapping):
                yield from iterate_names(value, f"{name}.")
            elif is_run_dependent(value):
                yield name

    return iterate_names(unrendered, "")


def add_unrendered_selects(table: Any, unrendered: Any) -> Any:
    """Give each route in a dict of tables its `select` as written, which is what the mapping hash covers."""
    if not (isinstance(table, Mapping) and isinstance(unrendered, Mapping)):
        return table
    selects = {key: route.get("select") for key, route in unrendered.items() if isinstance(route, Mapping)}
    return {
        key: {**route, "unrendered_select": selects[key]} if isinstance(selects.get(key), str) else route
        for key, route in table.items()
    }
