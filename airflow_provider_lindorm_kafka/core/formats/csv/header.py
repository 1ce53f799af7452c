"""Detects a header line by the field names in it, since any record of a topic can be one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from string.templatelib import Template

from ...errors import format_list
from ...sql.expressions import bind_value, build_array, build_case, build_lambda, build_search, build_transform
from ..failure import build_fatal_error
from ..text import remove_characters

_IGNORED_CHARACTERS = " _-"  # so that "Order ID" matches order_id
_MAX_EXCERPT_LENGTH = 200
_REMEDIATION = (
    'List the fields in the order of the header, as in format_options={"fields": ["a", "b"]}. '
    'If the line is data, set format_options={"detect_header": False}.'
)


@dataclass(frozen=True)
class Header:
    field_names: Sequence[str]
    min_field_count: int  # an older header has only the first fields

    def matches_cells(self, cells: Template) -> Template:
        """Test whether `cells` are the field names, in order."""
        return self._matches_names(build_transform(cells, _normalize_cell))

    def matches_sample(self, cells: Sequence[str]) -> bool:
        expected = self.field_names[: max(len(cells), self.min_field_count)]
        return list(map(_normalize_name, cells)) == list(map(_normalize_name, expected))

    @property
    def has_numeric_name(self) -> bool:
        """If not, a line is data if any of its cells starts with a digit."""
        return any(_normalize_name(name)[:1].isdigit() for name in self.field_names)

    def has_few_names(self, cells: Iterable[Template]) -> Template:
        """Test whether too few of `cells` are field names for the line to be a header."""
        return self._has_few_names(build_array(map(_normalize_cell, cells)))

    def build_reason(self, cells: Template) -> Template:
        """Reject a header line. One in another order fails the statement, since the data lines are then misread."""
        fields, expected = format_list(self.field_names, 30), self._expected_names
        excerpt = t"left(array_join({cells}, ', ', ''), {_MAX_EXCERPT_LENGTH})"
        cause = t"concat('the CSV header (', {excerpt}, {f') contradicts the field order ({fields})'})"
        mismatch = (
            f"the value is a header line that differs from the fields ({fields}): "
            "correct fields in format_options, or set detect_header=False if it is data"
        )

        def is_misplaced(name: Template, index: Template) -> Template:
            return t"array_contains({expected}, {name}) AND NOT {name} <=> try_element_at({expected}, {index} + 1)"

        def is_number(name: Template) -> Template:
            return t"{build_search(name, '^[0-9]')} AND NOT array_contains({expected}, {name})"

        def classify_line(names: Template) -> Template:
            has_other_order = t"array_contains({build_transform(names, is_misplaced)}, true)"
            # A data line can contain a field name, but not most of the names without any number or date.
            branches: list[tuple[Template, object]] = [
                (self._has_few_names(names), None),
                (self._matches_names(names), "the value is a header line"),
                (t"exists({names}, {build_lambda(is_number)})", None),
                (has_other_order, build_fatal_error(cause, _REMEDIATION)),
            ]
            return build_case(branches, mismatch)

        return bind_value(build_transform(cells, _normalize_cell), classify_line)

    def _has_few_names(self, names: Template) -> Template:
        return t"2 * size(array_intersect({names}, {self._expected_names})) <= {self.min_field_count}"

    def _matches_names(self, names: Template) -> Template:
        if self.min_field_count == len(self.field_names):
            return t"{names} <=> {self._expected_names}"
        return t"{names} <=> slice({self._expected_names}, 1, greatest(size({names}), {self.min_field_count}))"

    @property
    def _expected_names(self) -> Template:
        return build_array(map(_normalize_name, self.field_names))


def _normalize_name(name: str) -> str:
    return reduce(lambda text, character: text.replace(character, ""), _IGNORED_CHARACTERS, name).lower()


def _normalize_cell(cell: Template) -> Template:
    return t"lower({remove_characters(cell, _IGNORED_CHARACTERS)})"
