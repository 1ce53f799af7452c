"""Applies the decimal and thousands separators to the cells of numeric columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from string.templatelib import Template
from typing import Self

from ...errors import InvalidArgumentError
from ...sql.expressions import (
    NULL_STRING,
    build_array,
    build_case,
    build_full_match,
    build_if,
    build_search,
    build_transform,
    escape_regex,
)
from ..conversion import build_value_error
from ..text import remove_characters

# Spreadsheets write these typographic variants instead of the ASCII character.
_THOUSANDS_VARIANTS = {".": ".", ",": ",", " ": " \u00a0\u202f", "'": "'\u2019"}
_AMBIGUOUS_NUMBER = r"[+-]?[1-9]\d{0,2}\.\d{3}"
_NUMBER_WITH_COMMA = r"[+-]?\d[\d.]*,[\d.,]+"


@dataclass(frozen=True)
class NumberFormat:
    decimal: str | None  # None if neither `decimal` nor `thousands` is set
    thousands: str | None
    delimiter: str

    @classmethod
    def parse(cls, decimal: str | None, thousands: str | None, delimiter: str) -> Self:
        are_supported = decimal in (None, ".", ",") and thousands in (None, *_THOUSANDS_VARIANTS)
        if not are_supported or (decimal and decimal == thousands):
            raise InvalidArgumentError(
                f"format_options has decimal={decimal!r} and thousands={thousands!r}.",
                """Set decimal to "." or ",", and thousands to a different one of ".", ",", " " and "'".""",
            )
        implied_decimal = None if thousands is None else "," if thousands == "." else "."
        return cls(decimal or implied_decimal, thousands, delimiter)

    def normalize_number(self, cell: Template) -> Template:
        """Rewrite a cell that `build_reason` accepts in Spark's syntax."""
        ungrouped = remove_characters(cell, self._group_separators)
        return t"replace({ungrouped}, ',', '.')" if self.decimal == "," else ungrouped

    def normalize_sample(self, cell: str) -> str:
        return cell.translate(str.maketrans(self.decimal or ".", ".", self._group_separators))

    @property
    def accepts_plain_numbers(self) -> bool:
        """Whether `build_error` is NULL for every number in Spark's syntax."""
        return self.decimal is None and self.delimiter != ";"

    def build_reason(self, cells_by_label: Mapping[str, Template]) -> Template:
        """Reject a record if the separators in any of its numeric cells are invalid or ambiguous."""
        if not cells_by_label:
            return NULL_STRING
        labels, cells = build_array(cells_by_label), build_array(cells_by_label.values())
        reasons = build_transform(cells, lambda cell, index: t"concat({labels}[{index}], {self.build_error(cell)})")
        return t"array_min({reasons})"

    @property
    def _group_separators(self) -> str:
        return _THOUSANDS_VARIANTS.get(self.thousands or "", "")

    def build_error(self, cell: Template) -> Template:
        if self.decimal is None:
            return self._build_default_error(cell)
        separators = escape_regex(self._group_separators)
        # The Indian numbering system has groups of two digits.
        grouped = rf"[1-9]\d{{0,2}}(?:[{separators}]\d{{2,3}})*[{separators}]\d{{3}}|" if self.thousands else ""
        number = rf"[+-]?(?:{grouped}\d*)(?:{escape_regex(self.decimal)}\d*)?(?:[eE][+-]?\d+)?"
        has_separator = build_search(t"trim({cell})", f"[.,{separators}]")
        error = build_value_error(f"a number with decimal={self.decimal!r} and thousands={self.thousands!r}", cell)
        return build_if(t"{has_separator} AND NOT {build_full_match(cell, number)}", error)

    def _build_default_error(self, cell: Template) -> Template:
        error = build_value_error("a plain number (for others, set decimal and thousands in format_options)", cell)
        branches = [(t"contains({cell}, ',') AND {build_full_match(cell, _NUMBER_WITH_COMMA)}", error)]
        # A semicolon is the delimiter of locales with a decimal comma. The rule must not depend on other records.
        if self.delimiter == ";":
            explanation = (
                "\", which is ambiguous with delimiter=';': the dot may be the decimal or the thousands separator. "
                "Set decimal='.', or decimal=',' and thousands='.', in format_options"
            )
            ambiguity = t"""concat(' has "', trim({cell}), {explanation})"""
            branches.append((build_full_match(cell, _AMBIGUOUS_NUMBER), ambiguity))
        return build_case(branches)
