"""Builds the SQL that splits a record into lines, and a line into cells."""

import codecs
import csv
import io
from dataclasses import dataclass
from string.templatelib import Template
from typing import Any, Self

from ...errors import InvalidArgumentError, format_list, format_suggestion
from ...sql.expressions import build_case, build_if, build_search, build_transform, escape_regex
from ...sql.template import join_sql
from ..fields import require_string
from ..text import INVALID_TEXT, REPLACEMENT_CHARACTER, decode_utf8, replace_regex, slice_bytes, strip_byte_order_mark

_CR_LF = "\r\n"
_LINE_BREAK = r"(?:\r\n?+|\n)"
_COMMON_CHARSETS = ("UTF-8", "GBK", "GB18030", "Big5", "UTF-16", "ISO-8859-1", "windows-1252")
# Without these, Spark 4 supports only six charsets, and one invalid byte fails the statement.
_CHARSET_SETTINGS = {"spark.sql.legacy.javaCharsets": "true", "spark.sql.legacy.codingErrorAction": "true"}


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str  # the quote character. It is empty if cells are not quoted
    charset: str  # a name that both Python and Java accept
    null: str  # the text of an unquoted cell that means NULL, besides the empty string

    @classmethod
    def parse(cls, delimiter: Any = ",", quote: Any = '"', charset: Any = "UTF-8", null: Any = None) -> Self:
        delimiter, quote = "\t" if delimiter == r"\t" else delimiter, "" if quote is None else quote
        are_strings = isinstance(delimiter, str) and isinstance(quote, str)
        if not (are_strings and delimiter and len(quote) <= 1) or (quote and quote in delimiter):
            raise InvalidArgumentError(
                f"format_options has delimiter={delimiter!r} and quote={quote!r}.",
                "Use a delimiter that is not empty, and one other character or None as the quote.",
            )
        null = "" if null is None else require_string("null in format_options", null)
        return cls(delimiter, quote, _parse_charset(charset), null)

    @property
    def settings(self) -> dict[str, str]:
        """The session settings that the expressions require."""
        return {} if self.charset == "utf-8" else _CHARSET_SETTINGS

    def decode_value(self) -> Template:
        """Decode the column `value`, without a byte-order mark or trailing line breaks."""
        decoded = t"replace(decode(value, {self.charset}), {REPLACEMENT_CHARACTER}, {INVALID_TEXT})"
        text = strip_byte_order_mark(decode_utf8(t"value") if self.charset == "utf-8" else decoded)
        return t"TRIM(TRAILING {_CR_LF} FROM {text})"

    def split_lines(self, text: Template) -> Template:
        """Split at the line breaks outside quotes. The result is NULL if a quote is unbalanced."""
        lines = rt"regexp_extract_all(concat('\n', {text}), {f'{_LINE_BREAK}({self._line_pattern})'})"
        is_well_formed = build_search(text, rf"^{self._line_pattern}(?:{_LINE_BREAK}{self._line_pattern})*+\z")
        return build_case([(_contains_none(text, _CR_LF), t"array({text})"), (is_well_formed, lines)])

    def decode_line(self) -> Template:
        """Decode the column `value` without one trailing line break. Invalid bytes remain, or become U+FFFD."""
        text = t"CAST(value AS STRING)" if self.charset == "utf-8" else t"decode(value, {self.charset})"
        break_length = t"IF(endswith({text}, {_CR_LF}), 2, 1)"
        trimmed = slice_bytes(text, 1, t"octet_length({text}) - {break_length}")
        return build_if(t"endswith({text}, {_CR_LF[1]})", trimmed, text)

    def split_cells(self, line: Template) -> Template:
        """Split at the delimiters outside quotes. The result is NULL if `line` is malformed."""
        return build_transform(self.split_raw_cells(line), lambda cell: self.read_cell(cell))

    def split_raw_cells(self, line: Template, *, has_quotes: bool = True) -> Template:
        """Like `split_cells`, but the cells need `read_cell`. Without `has_quotes`, a quote gives NULL."""
        delimiter = escape_regex(self.delimiter)
        # Java compiles the pattern for each line, unless it is one escaped character.
        is_simple = len(self.delimiter) == 1 and self.delimiter.isascii() and not self.delimiter.isalnum()
        separator = f"\\{self.delimiter}" if is_simple else delimiter
        branches = [(_contains_none(line, self.quote + _CR_LF), t"split({line}, {separator})")]
        if self.quote and has_quotes:
            cells = t"regexp_extract_all(concat({self.delimiter}, {line}), {f'{delimiter}({self._cell_pattern})'})"
            branches.append((build_search(line, rf"^{self._line_pattern}\z"), cells))
        return build_case(branches)

    def read_cell(self, cell: Template, *, has_quotes: bool = True) -> Template:
        """Remove the quotes of a raw cell, or convert the markers of NULL."""
        unquoted = build_if(t"{cell} NOT IN ({sorted({'', self.null})})", cell)
        if not (self.quote and has_quotes):
            return unquoted
        content = replace_regex(cell, rf"(?s)^ *{escape_regex(self.quote)}(.*){escape_regex(self.quote)} *\z", "$1")
        unescaped = t"replace({content}, {self.quote * 2}, {self.quote})"
        return build_if(t"startswith(ltrim({cell}), {self.quote})", unescaped, unquoted)

    def is_empty(self, line: Template) -> Template:
        """Test whether `line` has only delimiters and whitespace."""
        return build_search(line, rf"^(?:{escape_regex(self.delimiter)}|\s)*+\z")

    def parse_sample_value(self, value: bytes) -> list[list[str]]:
        """Return the cells of each line. The result is approximate, and affects only speed."""
        text = value.decode(self.charset, "replace").removeprefix("\ufeff").rstrip(_CR_LF)
        try:
            lines = io.StringIO(text, newline="")
            return list(csv.reader(lines, delimiter=self.delimiter, quotechar=self.quote or None))
        except csv.Error, TypeError, ValueError:
            return [line.split(self.delimiter) for line in text.splitlines()]

    @property
    def _cell_pattern(self) -> str:
        delimiter, quote = escape_regex(self.delimiter), escape_regex(self.quote)
        unquoted = rf"(?:(?!{delimiter})[^\r\n])*+"
        spaces = rf"(?:(?!{delimiter}) )*+"
        quoted = rf"{spaces}{quote}(?:[^{quote}]++|{quote}{quote})*+{quote}{spaces}"
        return f"(?:{quoted}|(?!{spaces}{quote}){unquoted})" if quote else unquoted

    @property
    def _line_pattern(self) -> str:
        return f"{self._cell_pattern}(?:{escape_regex(self.delimiter)}{self._cell_pattern})*+"


def _parse_charset(charset: str) -> str:
    try:
        name = codecs.lookup(require_string("charset in format_options", charset)).name.removesuffix("-sig")
    except LookupError:
        raise InvalidArgumentError(
            f"format_options has the unknown charset {charset!r}.",
            f"{format_suggestion(charset, _COMMON_CHARSETS)}Use a name such as {format_list(_COMMON_CHARSETS)}.",
        ) from None
    return name.replace("16-", "16").replace("32-", "32")


def _contains_none(text: Template, characters: str) -> Template:
    return t"NOT ({join_sql((t'contains({text}, {character})' for character in characters), t' OR ')})"
