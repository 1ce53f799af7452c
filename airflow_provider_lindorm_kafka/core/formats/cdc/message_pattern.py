"""Infers the layout of a sample's messages, as one regular expression that validates a message and captures its parts.

The messages of one source table have the same types and the same members in the same order, until its next DDL.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any, Self

from .dialects import Dialect, MemberPath
from .encodings import SCALAR, STRING, Encoding

ROWS, OLD_ROWS, END = "rows", "old_rows", "end"
"""Groups of the pattern. END is not empty if the message matches."""
KEY, OLD_KEY, MISMATCH = "key", "old_key", "mismatch"
"""Prefixes of groups: the members of the primary key, and the parts of a message that have another table's layout."""

_NAME = re.compile(r'\w[^"\\\x00-\x1f\ud800-\udfff\ufffd]*')  # no JSON syntax can be mistaken for its start
_INVALID_TEXT = re.compile(r"[\ud800-\udfff\ufffd]")
_CAPTURED_VALUE = r'"[^"\\\ufffd]*+"|0|-?[1-9]\d{0,29}'
_MAX_MEMBERS = 1000  # Java's matcher recurses once for each


@dataclass(frozen=True)
class SampledMessage:
    """A message that changes rows."""

    text: str
    root: dict[str, Any]
    payload: dict[str, Any]
    rows: list[dict[str, Any]]  # empty for a delete by Debezium

    @classmethod
    def parse(cls, value: bytes, dialect: Dialect) -> Self | None:
        with suppress(ValueError, RecursionError, AttributeError):
            root = json.loads(text := value.decode("utf-8", "replace").removeprefix("\ufeff"), strict=False)
            payload = (dialect.is_connect and root.get("payload")) or root
            rows, old_rows = payload.get(dialect.members.rows), payload.get(dialect.members.old_rows)
            if rows or old_rows:
                rows = rows if isinstance(rows, list) else [rows]
                return cls(text, root, payload, [row for row in rows if isinstance(row, dict)])
        return None

    @property
    def source_table(self) -> str:
        source = self.payload.get("source")
        names = (source if isinstance(source, dict) else self.payload).get
        return ".".join(str(name) for key in ("db", "database", "schema", "table") if (name := names(key)))


@dataclass(frozen=True)
class MessageLayout:
    """The most common layout of a sample."""

    dialect: Dialect
    names: tuple[str, ...]  # the members of a row, in order
    types: Any  # the value of the member that has the source types
    padding: str  # the whitespace after each colon and comma
    messages: Sequence[SampledMessage]  # those that have this layout

    @classmethod
    def infer(cls, sample: Iterable[SampledMessage], dialect: Dialect) -> Self | None:
        def get_signature(message: SampledMessage) -> tuple[object, ...]:
            types = json.dumps(message.root.get(dialect.members.types))
            return tuple(message.rows[0]), types, message.payload is message.root

        signed = [(get_signature(message), message) for message in sample if message.rows]
        for common, _ in Counter(signature for signature, _ in signed).most_common(1):
            first, *_ = messages = [message for signature, message in signed if signature == common]
            names, padding = tuple(first.rows[0]), " " * bool(re.match(r"[^:]*: ", first.text))
            types, name_count = first.root.get(dialect.members.types), len({name.lower() for name in names})
            has_valid_text = all(map(_NAME.fullmatch, names)) and not _INVALID_TEXT.search(
                json.dumps(types, ensure_ascii=False)
            )
            if has_valid_text and 0 < name_count == len(names) <= _MAX_MEMBERS:
                return cls(dialect, names, types, padding, messages)
        return None

    def select_encoding(self, name: str, candidates: Sequence[Encoding]) -> Encoding | None:
        """Return the first candidate that matches most of the sampled values of the member `name`."""
        values = [value for message in self.messages if (value := message.rows[0][name]) is not None]
        for encoding in candidates:
            is_match = re.compile(encoding.pattern, re.ASCII).fullmatch
            if encoding == Encoding() or 2 * sum(bool(is_match(json.dumps(item))) for item in values) >= len(values):
                return encoding
        return None

    def build_pattern(
        self,
        values: Mapping[str, str],
        guard: str,
        keys: Sequence[str],
        groups: Mapping[MemberPath, str],
        *,
        has_other_tables: bool,
    ) -> str:
        """Build a pattern with named groups, which only valid JSON matches.

        :param values: for each of `names`, the pattern of its non-null values
        :param guard: a lookahead that each of those values must pass
        :param keys: those of `names` that are in the primary key
        :param groups: the group for each scalar of the message that is captured, if the message has it
        :param has_other_tables: also match other rows and types, and set a group that starts with MISMATCH
        """
        members, nested = self.dialect.members, self._build_nested_value()

        def allow_mismatch(name: str, pattern: str) -> str:
            return rf"{pattern}|(?=(?P<{MISMATCH}_{name}>.)){nested}" if has_other_tables else pattern

        def build_rows(group: str, key_prefix: str) -> str:
            def build_value(name: str) -> str:
                value = f"{values[name]}|null"
                return f"(?P<{key_prefix}_{keys.index(name)}>{value})" if name in keys else value

            required = self.names if group == ROWS or self.dialect.is_connect else ()  # others list only what changed
            row = self._build_object({name: build_value(name) for name in self.names}, required, guard)
            rows = rf"\[(?P<{group}>(?:{row}(?:,{self.padding}(?=\{{)|(?=\])))++)\]"
            return allow_mismatch(group, (rows if members.has_arrays else f"(?P<{group}>{row})") + "|null")

        known = {
            **{path: f"(?P<{group}>{_CAPTURED_VALUE})|null" for path, group in groups.items()},
            (members.event_type,): f'(?P<{groups[members.event_type,]}>"(?:{"|".join(members.event_types)})")',
            (members.rows,): build_rows(ROWS, KEY),
            (members.old_rows,): build_rows(OLD_ROWS, OLD_KEY),
            ("isDdl",): "false",
        }

        def build_members(objects: Sequence[dict[str, Any]], path: MemberPath) -> dict[str, str]:
            patterns = {}
            for name in _merge_names(objects):
                children = [item[name] for item in objects if name in item]
                if (*path, name) in known:
                    patterns[name] = known[*path, name]
                elif any(other[:-1] == (*path, name) for other in known):
                    children = [child for child in children if isinstance(child, dict)]
                    inner = build_members(children, (*path, name))
                    patterns[name] = self._build_object(inner, set(inner).intersection(*children))
                else:
                    is_scalar = all(isinstance(child, str | int | float) for child in children)
                    patterns[name] = f"{SCALAR}|null" if is_scalar or path else nested
            return patterns

        # Maxwell omits `old` from inserts, which may be all that the sample has.
        root = build_members([message.payload for message in self.messages], ())
        root.setdefault(members.old_rows, known[members.old_rows,])
        first, required = self.messages[0], [members.event_type]
        if first.payload is not first.root:
            payload, required = self._build_object(root, required), ["payload"]
            root = {name: payload if name == "payload" else nested for name in _merge_names([first.root])}
        elif self.dialect.is_connect:
            root.pop("payload", None)
        if members.types in root:
            root[members.types] = allow_mismatch("types", self._build_types_pattern())
            required += [members.types] * (self.types is not None)
        return rf"{self._build_object(root, required)[:-2]}(?P<{END}>\}})\z"

    def _build_types_pattern(self) -> str:
        """Match the exact text of `types`."""
        text = self.messages[0].text
        for match in re.finditer(rf'"{self.dialect.members.types}":{self.padding}', text):
            with suppress(ValueError):
                types, end = json.JSONDecoder().raw_decode(text, match.end())
                if types == self.types:
                    return re.escape(text[match.end() : end])
        return "(?!)"

    def _build_object(self, values: Mapping[str, str], required: Collection[str], guard: str = "") -> str:
        """Match the members in this order. Atomic groups keep the time linear, and the stack small."""
        members, separator = [], ""
        for name, value in reversed(list(values.items())):
            member = f'"{re.escape(name)}":{self.padding}{guard}(?:{value}){separator}'
            members.append(f"(?>{member})" if name in required else f"(?:{member})?+")
            if name in required:
                separator = f",{self.padding}"
            separator = separator or rf'(?:,{self.padding}(?=")|(?=\}}))'
        # A required member that the sample lacks makes the pattern fail.
        return rf"\{{{''.join(reversed(members))}{'(?!)' * any(name not in values for name in required)}\}}"

    def _build_nested_value(self) -> str:
        """Match a scalar, an object of scalars, or an array of either."""
        scalar, comma = f"(?:{SCALAR}|null)", f",{self.padding}"
        item = rf'(?:{scalar}|\{{(?:{STRING}:{self.padding}{scalar}(?:{comma}(?=")|(?=\}})))*+\}})'
        return rf"(?:{item}|\[(?:{item}(?:{comma}(?!\])|(?=\])))*+\])"


def _merge_names(objects: Iterable[dict[str, Any]]) -> Iterator[str]:
    """Yield the members' names in an order that each object has or, if there is none, in that of the most common."""
    orders = Counter(map(tuple, objects))
    sorter: TopologicalSorter[str] = TopologicalSorter({name: () for order in orders for name in order})
    for previous, name in (pair for order in orders for pair in pairwise(order)):
        sorter.add(name, previous)
    try:
        names = tuple(sorter.static_order())
    except CycleError:
        [(names, _)] = orders.most_common(1)
    return filter(_NAME.fullmatch, names)
