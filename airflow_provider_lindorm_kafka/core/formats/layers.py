"""Binds intermediate values to generated columns. Spark compiles these, whereas it interprets a lambda's variables."""

from collections.abc import Iterator
from dataclasses import dataclass
from string.templatelib import Template

from ..sql.template import render_sql

# In characters of SQL. A layer becomes one method, and the JVM does not optimise a long method.
_MAX_LAYER_SIZE = 3000


@dataclass(frozen=True)
class _Binding:
    name: str
    value: Template
    depth: int  # the length of the longest chain of bindings that it depends on


class Layers:
    """A set of named values, each of which can refer to those that were bound before it."""

    def __init__(self) -> None:
        self._bindings: dict[Template, _Binding] = {}
        self._references: dict[str, Template] = {}  # by the SQL of the value

    def bind_column(self, value: Template) -> Template:
        """Return a reference to a column that has `value`. Two fields with one path, like `event_time`, share it."""
        if (sql := render_sql(value)) in self._references:
            return self._references[sql]
        depths = (self._bindings[part].depth + 1 for part in _iterate_templates(value) if part in self._bindings)
        name = f"_bound{len(self._bindings)}"
        reference = self._references[sql] = Template(name)
        self._bindings[reference] = _Binding(name, value, max(depths, default=0))
        return reference

    def group_columns(self) -> list[dict[str, Template]]:
        """Group the columns into layers, each of which refers only to earlier layers."""
        layers: list[dict[str, Template]] = []
        depth, layer_size = -1, 0
        for binding in sorted(self._bindings.values(), key=lambda binding: binding.depth):
            size = len(render_sql(binding.value))
            if binding.depth != depth or layer_size + size > _MAX_LAYER_SIZE:
                layers.append({})
                depth, layer_size = binding.depth, 0
            layers[-1][binding.name] = binding.value
            layer_size += size
        return layers


def is_compiled(value: Template) -> bool:
    """Return False for a lambda or from_json, which make Spark interpret their whole layer."""
    texts = (text for part in _iterate_templates(value) for text in part.strings)
    return not any(" -> " in text or "from_json(" in text for text in texts)


def _iterate_templates(template: Template) -> Iterator[Template]:
    pending: list[object] = [template]
    while pending:
        match item := pending.pop():
            case Template():
                yield item
                pending += item.values
            case list() | tuple():
                pending += item
