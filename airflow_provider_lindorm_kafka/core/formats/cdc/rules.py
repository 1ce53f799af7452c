"""The building blocks of the rules that convert a producer's values.

Spark analyses the whole statement again for each level of nested lambdas, so the rules use few of them.
"""

import secrets
from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum
from string.templatelib import Template
from typing import Protocol

from .encodings import Encoding

UNIT_SCALES = {"milliseconds": 3, "microseconds": 6, "nanoseconds": 9}
"""Further categories: times that have a `unit` in `columns`, with their fractional digits of a second."""

REJECTION_TAG = f"rejected{secrets.token_hex(8)}"  # random, so that no record contains it

type Rule = tuple[Template, Template]
"""A condition, and the text that then replaces the value. The first rule whose condition is true applies."""


class Category(StrEnum):
    """A class of target columns. A member that several columns read is converted once, for the first that applies."""

    TIMESTAMP, DATE = "timestamp", "date"
    FORMATTED = "formatted"  # a time with a pattern in `columns`
    BINARY = "binary"
    FRACTION = "fraction"  # a number with a scale
    INTEGER, BOOLEAN, STRING = "integer", "boolean", "string"


@dataclass(frozen=True)
class SourceValue:
    """The SQL expressions for one non-NULL value of a row, or one element of an array."""

    text: Template
    is_quoted: Template
    source_type: Template  # from `source_types` or else from the message, or NULL
    category: Template
    is_target_array: Template
    table_categories: Collection[str]

    def restrict_rules(self, categories: Collection[str], *rules: Rule) -> list[Rule]:
        """Limit `rules` to columns of `categories`. A table without any gets no SQL, which keeps planning fast."""
        present = [category for category in categories if category in self.table_categories]
        return [(t"{self.category} IN ({present}) AND ({test})", result) for test, result in rules if present]


class Producer(Protocol):
    """The value encodings of one CDC tool. `root` is the map of a message's top-level members."""

    source_type_names: str
    """The valid entries of `source_types`, for an error message."""

    def parse_source_type(self, name: str) -> str | None:
        """Normalise an entry of `source_types`, or return None if it names no type."""

    def read_source_types(self, root: Template) -> Template:
        """Return a map from each member's name to its source type, or NULL."""

    def may_convert(self, row: Template, root: Template, table_categories: Collection[str]) -> Template | bool:
        """Return a cheap condition that is false only if no rule applies to a member without a declared type."""

    def convert_value(self, value: SourceValue) -> Template:
        """Return the text that the JSON decoder reads."""

    def list_encodings(self, source_type: str | None, category: str) -> list[Encoding]:
        """List the forms of a scalar whose result of `convert_value` is known without it, the most likely first."""


def reject_value(reason: str) -> Template:
    """Build a rule's result for a bad value. `reason` follows the field's name, and includes the remediation."""
    return t"{REJECTION_TAG + reason}"


def format_hint(source_type: str) -> str:
    """Format the option that declares `source_type`. The field's name replaces FIELD in SQL."""
    return f'format_options={{"source_types": {{FIELD: "{source_type}"}}}}'
