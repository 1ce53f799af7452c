"""Converts Canal's and Maxwell's encodings of MySQL types to the text that the JSON decoder reads."""

import re
from collections.abc import Collection, Mapping
from string.templatelib import Template

from ...arguments import parse_choice
from ...sql.expressions import (
    NULL_STRING,
    bind_value,
    build_case,
    build_if,
    build_lambda,
    build_search,
    build_transform,
)
from ...window import parse_timezone
from ..binary.json_values import encode_base64
from ..text import INVALID_TEXT, decode_utf8, replace_regex
from .dialects import get_member
from .encodings import SCALAR, Encoding
from .rules import Category, Rule, SourceValue, format_hint, reject_value

_TIME_CATEGORIES = (Category.TIMESTAMP, Category.DATE, Category.FORMATTED)
BINARY_TYPES = r"(?:var)?binary|\w*blob|geometry|geom(?:etry)?collection|(?:multi)?(?:point|linestring|polygon)"
_TEXT_TYPES = r"(?:var)?char|\w*text|json"
_OTHER_TYPES = r"timestamp|datetime|date|time|year|enum|set|bit|\w*int|decimal|float|double"
_DATE_TIME = r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)?\z"
_ZERO_DATE = r"^(?:0000-\d\d-\d\d|\d{4}-00-\d\d|\d{4}-\d\d-00)(?: |\z)"
_NONZERO_DATE = Encoding(rf'(?!"(?:0000|\d{{4}}-(?:\d\d-)?00))(?:{SCALAR})')
_QUOTED_LABEL = "'((?:[^']|'')*+)'"
_LABEL_ESCAPE = r"'(')|\\(\\)"
_NOT_BYTES = reject_value("is neither bytes nor text: load it into a column of its own type")


class _MySqlProducer:
    source_type_names = "MySQL's types, such as timestamp, datetime, text, blob or enum('new','paid')"

    def __init__(self, options: Mapping[str, object]) -> None:
        zero_dates = options.get("zero_dates", "reject")
        self._zero_dates = parse_choice("format_options['zero_dates']", zero_dates, ("reject", "null"))

    def parse_source_type(self, name: str) -> str | None:
        pattern = rf"(?is)(?:{BINARY_TYPES}|{_TEXT_TYPES}|{_OTHER_TYPES})(?:\(.*\))?(?: unsigned)?"
        return name if re.fullmatch(pattern, name) else None

    def _build_zero_date_rules(self, value: SourceValue) -> list[Rule]:
        rejection = reject_value(
            'is a zero date, which DATE and TIMESTAMP cannot store: set format_options={"zero_dates": "null"}, '
            "or load it into a STRING column"
        )
        result = NULL_STRING if self._zero_dates == "null" else rejection
        return value.restrict_rules(_TIME_CATEGORIES, (build_search(value.text, _ZERO_DATE), result))


class CanalProducer(_MySqlProducer):
    """The `Producer` of canal-json, in which every value is a string and each message has the column types."""

    def __init__(self, options: Mapping[str, object]) -> None:
        super().__init__(options)
        zone = options.get("timestamp_zone")
        self._timestamp_zone = None if zone is None else str(parse_timezone(str(zone)))

    def read_source_types(self, root: Template) -> Template:
        return t"from_json({get_member(root, 'mysqlType')}, 'MAP<STRING, STRING>')"

    def may_convert(self, row: Template, root: Template, table_categories: Collection[str]) -> Template | bool:
        if Category.BINARY in table_categories or self._timestamp_zone:
            return True
        has_encoded_type = build_search(get_member(root, "mysqlType"), rf'(?i):"(?:enum|set|{BINARY_TYPES})\b')
        return t"""{has_encoded_type} OR contains({row}, '-00') OR contains({row}, '"0000-')"""

    def convert_value(self, value: SourceValue) -> Template:
        text = value.text
        rules = [
            (t"contains({text}, {INVALID_TEXT})", text),  # the decoder rejects it
            *self._build_zero_date_rules(value),
            *_build_latin1_rules(value),
            *value.restrict_rules(
                (Category.STRING, Category.BOOLEAN, Category.INTEGER, Category.FRACTION, *_TIME_CATEGORIES),
                (t"{_has_type(value, 'enum|set')} AND {text} RLIKE '^[0-9]+$'", _resolve_labels(value)),
            ),
        ]
        if self._timestamp_zone:
            is_timestamp = t"{_has_type(value, 'timestamp')} AND {text} RLIKE {_DATE_TIME}"
            instant = t"try_cast(concat({text}, {' ' + self._timestamp_zone}) AS TIMESTAMP)"
            with_offset = t"""coalesce(date_format({instant}, "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX"), {text})"""
            rules += value.restrict_rules(_TIME_CATEGORIES, (is_timestamp, with_offset))
        return build_case(rules, text)

    def list_encodings(self, source_type: str | None, category: str) -> list[Encoding]:
        converted_types = f"enum|set|{BINARY_TYPES}" + "|timestamp" * bool(self._timestamp_zone)
        if category == Category.BINARY or re.match(_build_type_pattern(converted_types), source_type or ""):
            return []
        return [_NONZERO_DATE if category in _TIME_CATEGORIES else Encoding()]


class MaxwellProducer(_MySqlProducer):
    """The `Producer` of maxwell-json, whose messages have no types."""

    def read_source_types(self, root: Template) -> Template:
        return t"CAST(NULL AS MAP<STRING, STRING>)"

    def may_convert(self, row: Template, root: Template, table_categories: Collection[str]) -> Template | bool:
        return any(category in table_categories for category in (Category.BINARY, *_TIME_CATEGORIES))

    def convert_value(self, value: SourceValue) -> Template:
        text, is_date_time = value.text, build_search(value.text, _DATE_TIME)
        local, utc = t"try_cast({text} AS TIMESTAMP)", t"try_cast(concat({text}, 'Z') AS TIMESTAMP)"
        depends_on_zone = build_if(
            t"{value.category} = {Category.DATE}", t"date({local}) != date({utc})", t"{local} != {utc}"
        )
        ambiguous = reject_value(
            "is in UTC if it is a TIMESTAMP and in `timezone` if it is a DATETIME, and Maxwell does not specify which: "
            f'set {format_hint("timestamp")} or "datetime"'
        )
        rules = [
            *self._build_zero_date_rules(value),
            *value.restrict_rules(
                _TIME_CATEGORIES,
                (t"{is_date_time} AND {_has_type(value, 'timestamp')}", t"concat({text}, 'Z')"),
                (t"{is_date_time} AND {value.source_type} IS NULL AND {depends_on_zone}", ambiguous),
            ),
            *value.restrict_rules(
                [Category.BINARY],
                (_has_type(value, _TEXT_TYPES), encode_base64(t"binary({text})")),
                (t"NOT {value.is_quoted} OR NOT {_has_type(value, BINARY_TYPES)}", _NOT_BYTES),
            ),
        ]
        return build_case(rules, text) if rules else text

    def list_encodings(self, source_type: str | None, category: str) -> list[Encoding]:
        if category in _TIME_CATEGORIES:
            return [] if re.match(_build_type_pattern("timestamp"), source_type or "timestamp") else [_NONZERO_DATE]
        return [] if category == Category.BINARY else [Encoding()]


def _build_type_pattern(pattern: str) -> str:
    return rf"(?i)^(?:{pattern})\b"


def _has_type(value: SourceValue, pattern: str) -> Template:
    return build_search(value.source_type, _build_type_pattern(pattern))


def _build_latin1_rules(value: SourceValue) -> list[Rule]:
    """Restore the bytes that Canal decoded as ISO-8859-1, one character for each byte."""
    text, is_bytes = value.text, _has_type(value, BINARY_TYPES)
    content = t"encode({text}, 'ISO-8859-1')"
    # The binary log omits the zero bytes that pad a BINARY(n).
    width = rt"try_cast(regexp_extract({value.source_type}, '(?i)^binary\\((\\d+)') AS INT)"
    padded = t"concat({content}, unhex(repeat('00', coalesce({width} - length({text}), 0))))"
    not_utf8 = reject_value("has bytes that are not UTF-8 text: load it into a BINARY column")
    as_text = build_if(t"contains({decode_utf8(content)}, {INVALID_TEXT})", not_utf8, t"string({content})")
    not_latin1 = reject_value(f"has characters that are not bytes: if it is text, set {format_hint('text')}")
    is_latin1 = build_search(text, r"^[\x00-\xff]*+\z")
    return [
        *value.restrict_rules(
            [Category.BINARY],
            (_has_type(value, _TEXT_TYPES), encode_base64(t"binary({text})")),
            (t"NOT {is_bytes}", _NOT_BYTES),
            (t"true", build_if(is_latin1, encode_base64(padded), not_latin1)),
        ),
        *value.restrict_rules([Category.STRING], (is_bytes, build_if(is_latin1, as_text, not_latin1))),
    ]


def _resolve_labels(value: SourceValue) -> Template:
    """Return the labels of an ENUM, which Canal sends as a 1-based index, or of a SET, which it sends as a bit mask."""
    text = value.text
    unknown = reject_value(
        "is an ENUM index or a SET mask that has no label in mysqlType: load it into an integer column, or set "
        + format_hint("enum('first','second')")
    )

    def select_labels(labels: Template) -> Template:
        enum_label = build_if(t"{text} = '0'", "", t"try_element_at({labels}, nullif(try_cast({text} AS INT), 0))")
        bits = t"reverse(conv({text}, 10, 2))"
        is_bit_set = build_lambda(lambda _, index: t"substr({bits}, {index} + 1, 1) = '1'")
        selected = t"filter({labels}, {is_bit_set})"
        set_labels = build_if(
            t"{text} = '0' OR length({bits}) <= size({labels})",
            build_if(value.is_target_array, t"to_json({selected})", t"array_join({selected}, ',')"),
        )
        # As in MySQL, a numeric column gets the index or the mask, unless the labels are numbers themselves.
        is_numeric = build_lambda(lambda label: t"{label} RLIKE '^-?[0-9.]+$'")
        needs_labels = t"{value.is_target_array} OR exists({labels}, {is_numeric})"
        resolved = t"coalesce({build_if(_has_type(value, 'enum'), enum_label, set_labels)}, {unknown})"
        return build_if(
            t"{value.category} IN ({Category.INTEGER}, {Category.FRACTION}) AND NOT ({needs_labels})", text, resolved
        )

    escaped_labels = t"regexp_extract_all({value.source_type}, {_QUOTED_LABEL}, 1)"
    unescaped_labels = build_transform(escaped_labels, lambda label: replace_regex(label, _LABEL_ESCAPE, "$1$2"))
    return bind_value(unescaped_labels, select_labels)
