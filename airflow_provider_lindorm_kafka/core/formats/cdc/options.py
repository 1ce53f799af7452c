"""The keys of `format_options` that select which changes are applied, and Debezium's placeholder for large values."""

import hashlib
import json
import re
import uuid
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from string.templatelib import Template
from typing import Self

from ...arguments import parse_choice
from ...errors import InvalidArgumentError
from ...sql.expressions import build_search, escape_regex
from ...sync_rules import build_name_pattern
from ..text import replace_regex
from .renamed_members import parse_renamed_columns

CHANGE_OPTIONS = (
    "table",
    "table_may_be_idle",
    "truncate",
    "shared_keys",
    "renamed_columns",
    "unavailable_value_placeholder",
)

DEFAULT_PLACEHOLDER = "__debezium_unavailable_value"
_MAX_SCALE = 38


@dataclass(frozen=True)
class ChangeOptions:
    tables: tuple[str, ...]  # the selected source tables, or empty if there is no selection
    table_may_be_idle: bool
    applies_truncations: bool
    allows_shared_keys: bool
    placeholder: bytes  # the value that Debezium sends for an unchanged large value
    renamed_columns: Mapping[str, str | None]

    @classmethod
    def from_options(cls, options: Mapping[str, object]) -> Self:
        def get_choice(key: str, default: str, alternative: str) -> str:
            return parse_choice(f"format_options[{key!r}]", options.get(key, default), (default, alternative))

        return cls(
            _parse_tables(options.get("table")),
            get_choice("table_may_be_idle", "false", "true") == "true",
            get_choice("truncate", "apply", "skip") == "apply",
            get_choice("shared_keys", "fail", "merge") == "merge",
            parse_placeholder(options.get("unavailable_value_placeholder", DEFAULT_PLACEHOLDER)),
            parse_renamed_columns(options.get("renamed_columns", {})),
        )

    @property
    def selects_shards(self) -> bool:
        return len(self.tables) > 1 or any("*" in name for name in self.tables)

    @property
    def selects_one_table(self) -> bool:
        """False for a name without a database, which also matches the tables of other databases."""
        return not self.selects_shards and any("." in name for name in self.tables)

    @property
    def table_pattern(self) -> str:
        """The regex for `tables`."""
        return rf"\A{build_name_pattern(self.tables)}\z"

    def build_selection(self, source_table: Template) -> Template:
        return build_search(source_table, self.table_pattern) if self.tables else t"true"


def _parse_tables(option: object) -> tuple[str, ...]:
    if option is None:
        return ()
    names = [option] if isinstance(option, str) else option
    if not isinstance(names, Sequence) or not names or not all(isinstance(name, str) and name for name in names):
        raise InvalidArgumentError(
            f"format_options['table'] cannot be {option!r}.", 'Use a name such as "shop.orders", or a list of names.'
        )
    return tuple(name.strip() for name in names)


def parse_placeholder(setting: object) -> bytes:
    """Parse the value of the connector's `unavailable.value.placeholder`."""
    if isinstance(setting, str):
        with suppress(ValueError):
            is_hex = setting.startswith("hex:")
            if placeholder := bytes.fromhex(setting.removeprefix("hex:")) if is_hex else setting.encode():
                return placeholder
    raise InvalidArgumentError(
        f"format_options['unavailable_value_placeholder'] cannot be {setting!r}.",
        "Use the value of the connector's unavailable.value.placeholder.",
    )


def replace_placeholders(row: Template, placeholder: bytes) -> Template:
    """Replace each placeholder in the compact JSON object `row` with null."""
    return replace_regex(row, rf'(?<=[^\\]"):(?:{_build_pattern(placeholder)})(?=[,}}])', ":null")


def build_placeholder_prefix(placeholder: bytes) -> str:
    """Match at least the start of each JSON string that is a placeholder, after its quote."""
    prefixes = [re.split(r"(?a)\W", text[:8])[0] for text in _list_scalars(placeholder)]
    return "|".join(dict.fromkeys([*prefixes, rf'\{{\\"{prefixes[0]}']))


def _list_scalars(placeholder: bytes) -> list[str]:
    """Return the text, and its form in each binary.handling.mode."""
    text = placeholder.decode(errors="replace")
    return [text, b64encode(placeholder).decode(), urlsafe_b64encode(placeholder).decode(), placeholder.hex()]


def _build_pattern(placeholder: bytes) -> str:
    text, *_ = scalars = _list_scalars(placeholder)
    name_uuid = uuid.UUID(bytes=hashlib.md5(placeholder, usedforsecurity=False).digest(), version=3)
    hstore = {text: text}
    values = [*scalars, *([scalar] for scalar in scalars), [str(name_uuid)], hstore, _encode_json(hstore)]
    # An array of numbers has one element for each byte.
    numbers = list(memoryview(placeholder).cast("b"))
    variable_scale = [{"scale": 0, "value": _encode_decimal(number)} for number in numbers]
    patterns = [escape_regex(_encode_json(value)) for value in (*values, variable_scale)]
    patterns += [_join_array(rf"{number}(?:\.0+)?" for number in numbers), _build_decimal_array_pattern(numbers)]
    return "|".join(dict.fromkeys(patterns))


def _build_decimal_array_pattern(numbers: list[int]) -> str:
    """Match the first element at any scale, since the scale is unknown, and the others by their repetitions."""
    first = "|".join(escape_regex(_encode_decimal(numbers[0] * 10**scale)) for scale in range(_MAX_SCALE + 1))
    groups: dict[int, str] = {}
    elements = []
    for number in numbers:
        if number in groups:
            elements.append(rf'"\k<{groups[number]}>"')
        else:
            differs = "".join(rf'(?!\k<{group}>")' for group in list(groups.values())[-1:])
            content = '[^"]*' if groups else first
            groups[number] = f"byte{len(groups)}"
            elements.append(f'"{differs}(?<{groups[number]}>{content})"')
    return _join_array(elements)


def _encode_decimal(unscaled: int) -> str:
    return b64encode(unscaled.to_bytes((unscaled + (unscaled < 0)).bit_length() // 8 + 1, signed=True)).decode()


def _join_array(elements: Iterable[str]) -> str:
    return rf"\[{','.join(elements)}\]"


def _encode_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
