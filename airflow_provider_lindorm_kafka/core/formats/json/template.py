"""Infers the layout in which a producer writes its records: the order of the keys, and which can be null or absent."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

# Equivalent escapes, after which every quote starts or ends a string.
UNICODE_ESCAPES = {r"\\": r"\u005c", r"\"": r"\u0022"}

_MAX_ITEMS = 8  # each item of an array has its own SQL
_MAX_DEPTH = 6
_MIN_MAX_LENGTH_RATIO = 0.02
_JSON_TYPES: dict[type, str] = {dict: "object", list: "array", str: "string"}


class UnquotedValue(str):
    """The original text of a number."""


@dataclass
class TemplateNode:
    """The values that the sample has at one path."""

    json_type: str = ""  # "object", "array", "string" or "unquoted". It is empty if all values are null
    members: dict[str, TemplateNode] = field(default_factory=dict)
    item: TemplateNode | None = None
    max_length: int = 0  # the length of the longest array
    max_length_count: int = 0  # the number of arrays with that length
    examples: list[str] = field(default_factory=list)  # the text of each scalar
    value_count: int = 0  # the number of values, including nulls
    null_count: int = 0

    def can_merge(self, value: Any, depth: int = 0, in_array: bool = False) -> bool:
        if value is None:
            return True
        if self.json_type not in ("", json_type := _get_json_type(value)) or depth > _MAX_DEPTH:
            return False
        if json_type == "array":
            # Items are located by their quotes, so each must have some, and must not contain an array.
            item_types = {_get_json_type(item) if item or item == "" else "" for item in value}
            if in_array or len(value) > _MAX_ITEMS or item_types not in (set(), {"string"}, {"object"}):
                return False
            return all((self.item or TemplateNode()).can_merge(item, depth + 1, in_array=True) for item in value)
        if json_type == "object":
            is_in_order = [key for key in self.members if key in value] == [key for key in value if key in self.members]
            keys = self.members.keys() | value.keys()
            if not is_in_order or len({key.lower() for key in keys}) < len(keys) or "\\" in "".join(value):
                return False
            children = ((self.members.get(key, TemplateNode()), member) for key, member in value.items())
            return all(node.can_merge(member, depth + 1, in_array) for node, member in children)
        return True

    def merge_value(self, value: Any) -> None:
        self.value_count += 1
        if value is None:
            self.null_count += 1
            return
        self.json_type = self.json_type or _get_json_type(value)
        if self.json_type != _get_json_type(value):  # the items of one array differ, so that record will fall back
            return
        if self.json_type == "object":
            self._merge_members(value)
        elif self.json_type == "array":
            if len(value) > self.max_length:
                self.max_length, self.max_length_count = len(value), 0
            self.max_length_count += len(value) == self.max_length
            self.item = self.item or TemplateNode()
            for item in value:
                self.item.merge_value(item)
        else:
            self.examples.append(value if isinstance(value, str) else json.dumps(value))

    def is_optional(self, member: TemplateNode) -> bool:
        return member.value_count < self.value_count - self.null_count

    @cached_property
    def has_escapes(self) -> bool:
        children = [self.item] if self.item else self.members.values()
        return any("\\" in example for example in self.examples) or any(child.has_escapes for child in children)

    @property
    def has_unbounded_array(self) -> bool:
        """Whether few arrays have the maximum length, so that records outside the sample probably have longer ones."""
        is_rare = 0 < self.max_length_count < _MIN_MAX_LENGTH_RATIO * self.value_count
        return is_rare or any(member.has_unbounded_array for member in self.members.values())

    @property
    def node_count(self) -> int:
        item_nodes = self.max_length * self.item.node_count if self.item else 0
        return 1 + item_nodes + sum(member.node_count for member in self.members.values())

    def _merge_members(self, value: dict[str, Any]) -> None:
        if value.keys() - self.members.keys():
            keys, index = list(self.members), 0
            for key in value:
                if key not in self.members:
                    keys.insert(index, key)
                index = keys.index(key) + 1
            self.members = {key: self.members.get(key) or TemplateNode() for key in keys}
        for key, member in value.items():
            self.members[key].merge_value(member)


@dataclass(frozen=True)
class RecordTemplate:
    """The most common layout of a sample."""

    root: TemplateNode
    padding: str  # the whitespace after each colon and comma
    terminator: str  # the whitespace after the record
    match_ratio: float  # the estimated fraction of the records that have this layout


def infer_template(sample: Sequence[bytes]) -> RecordTemplate | None:
    if not (parsed := list(filter(None, map(_parse_single_line, sample)))):
        return None
    [(common_style, _)] = Counter(style for style, _ in parsed).most_common(1)
    records = [record for style, record in parsed if style == common_style]
    key_orders = Counter(map(tuple, records))
    root = TemplateNode()
    for record in sorted(records, key=lambda record: -key_orders[tuple(record)]):  # an outlier must not set the order
        if root.can_merge(record):
            root.merge_value(record)
    return RecordTemplate(root, *common_style, (root.value_count - root.has_unbounded_array) / len(sample))


def _parse_single_line(value: bytes) -> tuple[tuple[str, str], dict[str, Any]] | None:
    """Return the padding and terminator of a regularly spaced object, and its members with their original text."""
    with suppress(ValueError, RecursionError):
        text = value.decode()
        for escape, replacement in UNICODE_ESCAPES.items():
            text = text.replace(escape, replacement)
        record = json.loads(text.replace("\\", r"\\"), parse_int=UnquotedValue, parse_float=UnquotedValue, strict=False)
        body = text.rstrip()
        structure = '"'.join(body.split('"')[::2])
        for padding in ("", " "):
            if isinstance(record, dict) and structure == re.sub("[:,]", rf"\g<0>{padding}", "".join(structure.split())):
                return (padding, text[len(body) :]), record
    return None


def _get_json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "unquoted")
