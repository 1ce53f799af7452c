"""Converts Debezium's value encodings to the text that the JSON decoder reads.

A source type is the last part of the Kafka Connect schema's name, or else its literal type, in lower case.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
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
from ...sql.template import join_sql
from ..binary.json_values import DAYS_OF_YEARS_1_TO_9999, encode_base64, floor_divide, format_time_of_day
from ..scalars import BASE64
from ..text import replace_regex
from ..times import DEBEZIUM_TIMESTAMP_SCALES
from .connect_decimal import MAX_BASE64_LENGTH, build_short_encoding, decode_decimal
from .dialects import get_member
from .encodings import NUMBER, Conversion, Encoding
from .rules import UNIT_SCALES, Category, Rule, SourceValue, format_hint, reject_value

# The fractional digits of a second in each source type.
_TIMESTAMP_SCALES = {name.lower(): scale for name, scale in DEBEZIUM_TIMESTAMP_SCALES.items()}
_TIME_SCALES = {"time": 3, "microtime": 6, "nanotime": 9, "microduration": 6, "nanoduration": 9}
_DECLARABLE_TYPES = (
    *("Date", *DEBEZIUM_TIMESTAMP_SCALES, "ZonedTimestamp", "Time", "MicroTime", "NanoTime"),
    *("IsoDate", "IsoTime", "IsoTimestamp", "MicroDuration", "NanoDuration", "Bits", "EnumSet", "VariableScaleDecimal"),
    *("int32", "int64", "uint64", "string", "text", "bytes", "base64", "hex"),
)
_TIME_CATEGORIES = (Category.TIMESTAMP, Category.DATE, *UNIT_SCALES)
_NUMBER_CATEGORIES = (Category.INTEGER, Category.FRACTION)

_FIELD_SCHEMA = "type: STRING, name: STRING, parameters: MAP<STRING, STRING>"
_ENVELOPE_SCHEMA = (
    "fields ARRAY<STRUCT<field: STRING, "
    f"fields: ARRAY<STRUCT<field: STRING, optional: BOOLEAN, {_FIELD_SCHEMA}, items: STRUCT<{_FIELD_SCHEMA}>>>>>"
)
_INTEGER = r"^-?\d+\z"
# Connect always writes the padding, which distinguishes base64 from most numbers.
_PADDED_BASE64 = rf"^(?=(?:.{{4}})++\z){BASE64}\z"
_HEX = r"^(?:[0-9a-f]{2})++\z"
_VARIABLE_SCALE = r'^\{"scale":(-?\d{1,4}),"value":"([^"]*)"\}\z'
# PostgreSQL's infinite timestamps: one value for every unit, and another for nanoseconds.
_INFINITIES = ("9223372036825200000", str(2**63 - 1), "-9223372036832400000", str(-(2**63)))
_INFINITE_DAYS = ("2146033979", "-2147472691")
_MICROS_PER_MONTH = 2_629_800_000_000  # the connector's average, of 30.4375 days
# Prefixes the source type of a MySQL column that is NOT NULL, in which the connector sends a zero date as the epoch.
_NOT_NULL_MARK = "!"
_EPOCH = r"^(?:0|1970-01-01(?:T00:00:00(?:\.0+)?)?Z)\z"
_LAST_DAY_SECONDS = 253_402_214_400  # 9999-12-31, a common sentinel for an open-ended interval

# No rule applies to these source types in a STRING column, or to a number of these types in a numeric column.
_PLAIN_TYPES = re.compile(r"string|int\d+|float\d*|double|json|uuid|enum|enumset|year|zonedtimestamp")
_ISO_TIME = r'"\d{4}-\d\d-\d\d(?:[T ][\d:.+Z-]*)?"'
_LAST_DAY = "(?:253402214400|253402300799)"  # its first and last second
# For each type, its values within the years 1 to 9999, and those from which `_infer_source_type` infers it.
_EPOCH_PATTERNS = {
    "timestamp": (rf"-?[1-9]\d{{0,12}}|{_LAST_DAY}\d{{3}}", rf"[1-9]\d{{11,12}}|{_LAST_DAY}\d{{3}}"),
    "microtimestamp": (rf"-?[1-9]\d{{0,15}}|{_LAST_DAY}\d{{6}}", rf"[1-9]\d{{15}}|{_LAST_DAY}\d{{6}}"),
    "date": (r"-?[1-9]\d{0,4}|2932896",) * 2,
}

_OUT_OF_RANGE = reject_value("is infinite or outside the years 1 to 9999: load it into a STRING or BIGINT column")
_INEXACT = reject_value(
    "has digits past the microsecond, or is a local time that `timezone` skips: "
    'replace its `unit` in columns with "exact": False and an entry in format_options["source_types"]'
)


class DebeziumProducer:
    """The `Producer` of debezium-json, whose messages have types only with the schema envelope."""

    source_type_names = ", ".join([*_DECLARABLE_TYPES, "Decimal(SCALE)"])

    def __init__(self, options: Mapping[str, object]) -> None:
        zero_dates = options.get("zero_dates", "reject")
        self._zero_dates = parse_choice("format_options['zero_dates']", zero_dates, ("reject", "null", "epoch"))

    def parse_source_type(self, name: str) -> str | None:
        source_type = name.rpartition(".")[2].lower()
        if source_type == "microduration":  # the declaration accepts it as exact, like a time
            return "microtime"
        is_decimal = re.fullmatch(r"decimal\(-?\d{1,4}\)", source_type)
        return source_type if is_decimal or source_type in map(str.lower, _DECLARABLE_TYPES) else None

    def read_source_types(self, root: Template) -> Template:
        def build_entry(field: Template) -> Template:
            item_type = _get_source_type(t"{field}.items")
            is_required_time = t"NOT {field}.optional AND {field}.name RLIKE '(?:Date|Timestamp)$'"
            is_mysql = build_search(schema, r"io\.debezium\.connector\.(?:mysql|mariadb)\.Source")
            mark = build_if(t"{is_required_time} AND {is_mysql}", _NOT_NULL_MARK, "")
            return t"struct(coalesce({field}.field, ''), {mark} || coalesce({item_type}, {_get_source_type(field)}))"

        schema = get_member(root, "schema")
        envelope = t"from_json({schema}, {_ENVELOPE_SCHEMA}).fields"
        is_row = build_lambda(lambda field: t"{field}.field IN ('before', 'after') AND {field}.fields IS NOT NULL")
        row_fields = t"try_element_at(filter({envelope}, {is_row}), -1).fields"
        return t"map_from_entries({build_transform(row_fields, build_entry)})"

    def may_convert(self, row: Template, root: Template, table_categories: Collection[str]) -> Template | bool:
        if any(category in table_categories for category in (*_TIME_CATEGORIES, Category.BINARY, Category.FRACTION)):
            return True
        return t"""{get_member(root, "schema")} IS NOT NULL OR contains({row}, '="')"""

    def convert_value(self, value: SourceValue) -> Template:
        def apply_rules(source_type: Template) -> Template:
            typed = replace(value, source_type=source_type)
            rules = [*_build_binary_rules(typed), *_build_time_rules(typed), *_build_number_rules(typed)]
            is_set = t"{source_type} = 'enumset' AND {value.is_target_array}"
            labels = t"to_json(array_remove(split({value.text}, ','), ''))"
            return build_case([*self._build_zero_date_rules(value), *rules, (is_set, labels)], value.text)

        stated_type = t"replace({value.source_type}, {_NOT_NULL_MARK})"
        return bind_value(t"coalesce({stated_type}, {_infer_source_type(value)})", apply_rules)

    def list_encodings(self, source_type: str | None, category: str) -> list[Encoding]:
        if source_type is None:
            return _list_untyped_encodings(category)
        name = source_type.removeprefix(_NOT_NULL_MARK)
        guard = r'(?!0[,}]|"1970-01-01)' if name != source_type and self._zero_dates != "epoch" else ""
        return [replace(item, pattern=f"{guard}(?:{item.pattern})") for item in _list_typed_encodings(name, category)]

    def _build_zero_date_rules(self, value: SourceValue) -> list[Rule]:
        if self._zero_dates == "epoch":
            return []
        rejection = reject_value(
            "is 1970-01-01, which the connector also sends for a zero date: add its ZeroDateFallbackConverter to "
            'converters, or set format_options={"zero_dates": "epoch"} or "null"'
        )
        is_zero = t"startswith({value.source_type}, {_NOT_NULL_MARK}) AND {value.text} RLIKE {_EPOCH}"
        result = NULL_STRING if self._zero_dates == "null" else rejection
        return value.restrict_rules([*_TIME_CATEGORIES, Category.STRING], (is_zero, result))


def _list_untyped_encodings(category: str) -> list[Encoding]:
    if category in _TIME_CATEGORIES:
        names = ["timestamp", "microtimestamp"] * (category == Category.TIMESTAMP) + ["date"] * (
            category == Category.DATE
        )
        return [*(_build_epoch_encoding(name, _EPOCH_PATTERNS[name][1]) for name in names), Encoding(_ISO_TIME)]
    if category in _NUMBER_CATEGORIES:
        return [Encoding(rf'{NUMBER}|"-?\d+\.\d+"')]
    return [] if category == Category.BINARY else [Encoding()]


def _list_typed_encodings(name: str, category: str) -> list[Encoding]:
    if category in (Category.BOOLEAN, Category.FORMATTED):
        return [Encoding()]
    if name in _EPOCH_PATTERNS and category in (Category.TIMESTAMP, Category.DATE, Category.STRING):
        return [_build_epoch_encoding(name, _EPOCH_PATTERNS[name][0])]
    if category in _TIME_CATEGORIES:
        return [Encoding(f"{_ISO_TIME}|{NUMBER}")] if name in ("string", "zonedtimestamp", "int32", "int64") else []
    if category == Category.BINARY:
        return []
    if decimal := re.fullmatch(r"decimal\((\d|1[0-8])\)", name):
        return [build_short_encoding(int(decimal[1])), Encoding(NUMBER)]
    return [Encoding()] if _PLAIN_TYPES.fullmatch(name) or name in _EPOCH_PATTERNS else []


def _build_epoch_encoding(source_type: str, pattern: str) -> Encoding:
    def format_number(number: Template) -> Template:
        if source_type == "date":
            return t"string(date_from_unix_date(int({number})))"
        unit = 10 ** _TIMESTAMP_SCALES[source_type]
        time_of_day = _format_time(t"pmod({number}, {unit * 86400})", t"{unit}L")
        return t"concat(date_from_unix_date(int({floor_divide(number, unit * 86400)})), ' ', {time_of_day})"

    example = "2000-01-01" if source_type == "date" else "2000-01-01 00:00:00"
    return Encoding(f"0|{pattern}", Conversion(lambda token: t"bigint({token})", format_number, example))


def _get_source_type(schema: Template) -> Template:
    logical_name = rt"lower(regexp_extract({schema}.name, '^(?:io\\.debezium|org\\.apache\\.kafka)\\..*?(\\w+)$'))"
    # The connector adds this parameter under column.propagate.source.type.
    column_type = get_member(t"{schema}.parameters", "__debezium.source.column.type")
    scale = get_member(t"{schema}.parameters", "scale")
    types = [
        (t"{logical_name} = 'decimal'", t"concat('decimal(', {scale}, ')')"),
        (t"{logical_name} != ''", logical_name),
        (t"{schema}.type = 'int64' AND {column_type} RLIKE '(?i)^(?:BIGINT UNSIGNED|SERIAL)'", "uint64"),
    ]
    return build_case(types, t"{schema}.type")


def _infer_source_type(value: SourceValue) -> Template:
    """Infer the type in a message without the schema envelope. NULL leaves the value unchanged."""
    text = value.text
    is_integer = t"NOT {value.is_quoted} AND {text} RLIKE {_INTEGER}"
    is_iso_date = build_search(text, r"^\d{4}-\d\d-\d\dZ\z")
    is_day_number = build_search(text, r"^(?:-?\d{1,6}|2\d{6})\z")  # 9999-12-31 is day 2932896
    rules = [
        (t"{is_iso_date} AND {value.category} != {Category.STRING}", t"'isodate'"),
        *value.restrict_rules(_NUMBER_CATEGORIES, (build_search(text, _VARIABLE_SCALE), t"'variablescaledecimal'")),
        *value.restrict_rules(
            [Category.DATE],
            (t"{is_integer} AND {is_day_number}", t"'date'"),
            (t"{is_integer} AND length({text}) = 8", t"'int32'"),  # yyyyMMdd in an integer column
        ),
        *value.restrict_rules([Category.TIMESTAMP, Category.DATE], (is_integer, _infer_timestamp_type(text))),
    ]
    for unit, source_type in zip(UNIT_SCALES, _TIMESTAMP_SCALES, strict=True):
        rules += value.restrict_rules([unit], (is_integer, t"{source_type}"))
    return build_case(rules)


def _infer_timestamp_type(text: Template) -> Template:
    """Infer a unit only if every other unit gives a time in early 1970 or after the year 9999."""
    number, year_10000 = t"try_cast({text} AS DECIMAL(20,0))", _LAST_DAY_SECONDS + 86_400
    milliseconds = [t"{number} = 0", t"abs({number}) BETWEEN {10**11} AND {10**13 - 1}"]
    microseconds = [t"abs({number}) BETWEEN {year_10000 * 10**3} AND {10**16 - 1}"]
    for ranges, unit in ((milliseconds, 10**3), (microseconds, 10**6)):
        ranges.append(t"{number} BETWEEN {_LAST_DAY_SECONDS * unit} AND {year_10000 * unit - 1}")
    microseconds.append(t"{number} BETWEEN {-year_10000 * 10**3} AND {-(10**14)}")  # in milliseconds, before year 1
    types = [
        (join_sql(milliseconds, t" OR "), "timestamp"),
        (join_sql(microseconds, t" OR "), "microtimestamp"),
        (t"abs({number}) >= {year_10000 * 10**6}", "nanotimestamp"),
    ]
    return build_case(types, "ambiguous")


def _build_time_rules(value: SourceValue) -> list[Rule]:
    text, source_type = value.text, value.source_type
    is_integer = build_search(text, _INTEGER)
    is_timestamp = t"{source_type} IN ({list(_TIMESTAMP_SCALES)}) AND {is_integer}"
    is_infinite = t"{is_timestamp} AND {text} IN ({_INFINITIES})"
    has_months = t"{source_type} = 'microduration' AND abs(try_cast({text} AS DOUBLE)) >= {_MICROS_PER_MONTH}"
    approximate = reject_value(
        "is an interval that may have months, which the connector approximates: set its interval.handling.mode=string, "
        f"or accept the value with {format_hint('MicroDuration')}"
    )
    ambiguous = reject_value(
        "is a number whose unit the message does not specify: enable the schema envelope, or set "
        f'{format_hint("Timestamp")} (milliseconds), "MicroTimestamp", or "int64" for an epoch in an integer column'
    )
    not_a_timestamp = reject_value(
        "is a time of day, a year, a duration, or a struct from time.precision.mode=structured: "
        "load it into a STRING column, or choose another mode in the connector"
    )
    other_types = [*_TIME_SCALES, "year", "isotime", "zonedtime", "interval"]
    return [
        *value.restrict_rules(
            _TIME_CATEGORIES,
            (t"{source_type} = 'ambiguous'", ambiguous),
            (t"{is_infinite} OR {text} IN ('infinity', '-infinity')", _OUT_OF_RANGE),
            (t"{source_type} IN ({other_types}) OR startswith({source_type}, 'structured')", not_a_timestamp),
        ),
        *value.restrict_rules(
            [Category.STRING],
            (
                t"{is_infinite} OR {source_type} = 'date' AND {text} IN ({_INFINITE_DAYS})",
                t"IF(startswith({text}, '-'), '-infinity', 'infinity')",
            ),
            (has_months, approximate),
            (t"{source_type} IN ({list(_TIME_SCALES)}) AND {is_integer}", _format_duration(value)),
        ),
        *value.restrict_rules(
            [*_TIME_CATEGORIES, Category.STRING],
            (t"{is_timestamp} OR {source_type} = 'date' AND {is_integer}", _format_local_timestamp(value)),
            # These types have no zone, although they are written with Z.
            (t"{source_type} IN ('isotimestamp', 'isodate', 'isotime')", replace_regex(text, r"Z\z", "")),
        ),
    ]


def _format_local_timestamp(value: SourceValue) -> Template:
    """Format without a UTC offset, since the number counts from 1970-01-01 00:00 in the source's local time."""
    number, is_date = t"try_cast({value.text} AS BIGINT)", t"{value.source_type} = 'date'"

    def format_parts(unit: Template) -> Template:
        days = build_if(is_date, number, floor_divide(number, t"({unit} * 86400)"))
        time_of_day = _format_time(t"pmod({number}, {unit} * 86400)", unit)
        local = t"concat(date_from_unix_date(int({days})), IF({is_date}, '', concat(' ', {time_of_day})))"
        out_of_range = build_if(t"{value.category} = {Category.STRING}", value.text, _OUT_OF_RANGE)
        range_rule = (t"NOT coalesce({days} {DAYS_OF_YEARS_1_TO_9999}, false)", out_of_range)
        # A column with a `unit` reads a number since the epoch, so the time is converted from the session's zone.
        per_microsecond = build_case(
            (t"{value.category} = {name}", Template(f"1E{scale - 6}BD")) for name, scale in UNIT_SCALES.items()
        )
        epoch = t"string(unix_micros(try_cast({local} AS TIMESTAMP)) * {per_microsecond})"
        is_exact = t"startswith(string(try_cast({local} AS TIMESTAMP)), {local})"
        unit_rules = value.restrict_rules(UNIT_SCALES, (t"true", build_if(is_exact, epoch, _INEXACT)))
        return build_case([range_rule, *unit_rules], local)

    return bind_value(_get_units_per_second(value, _TIMESTAMP_SCALES), format_parts)


def _format_duration(value: SourceValue) -> Template:
    """Format a duration or a time of day. MySQL's TIME can also be negative, or longer than a day."""
    magnitude = t"try_cast(replace({value.text}, '-') AS BIGINT)"
    unsigned = bind_value(_get_units_per_second(value, _TIME_SCALES), partial(_format_time, magnitude))
    signed = t"concat(IF(startswith({value.text}, '-'), '-', ''), {unsigned})"
    return build_if(t"{magnitude} IS NOT NULL", signed, reject_value("is out of range: load it into a BIGINT column"))


def _format_time(number: Template, units_per_second: Template) -> Template:
    fraction = t"substr(string({number} % {units_per_second} + {units_per_second}), 2)"
    with_trailing_zeros = format_time_of_day(t"({number} div {units_per_second})", fraction)
    return replace_regex(with_trailing_zeros, r"\.0+\z|(\.\d*[1-9])0+\z", "$1")


def _get_units_per_second(value: SourceValue, scales: Mapping[str, int]) -> Template:
    return build_case(((t"{value.source_type} = {name}", t"{10**scale}L") for name, scale in scales.items()), t"1L")


def _build_number_rules(value: SourceValue) -> list[Rule]:
    text, source_type = value.text, value.source_type
    is_variable = t"{source_type} = 'variablescaledecimal' AND {text} RLIKE {_VARIABLE_SCALE}"
    # Under the converter's decimal.format=NUMERIC, a Decimal is a JSON number.
    is_decimal = t"startswith({source_type}, 'decimal(') AND {value.is_quoted}"
    content = build_if(is_variable, t"regexp_extract({text}, {_VARIABLE_SCALE}, 2)", text)
    scale = rt"int(regexp_extract({build_if(is_variable, text, source_type)}, '-?\\d+', 0))"
    is_readable = t"length({content}) <= {MAX_BASE64_LENGTH} AND {content} RLIKE {_PADDED_BASE64}"
    unreadable = reject_value(
        "is not base64 of a decimal of at most 1,000 digits: set decimal.handling.mode=string in the connector"
    )
    is_base64 = build_search(text, _PADDED_BASE64)
    may_be_decimal = t"{source_type} IS NULL AND {value.is_quoted} AND {is_base64} AND {text} != 'Infinity'"
    unknown_scale = reject_value(
        "may be a decimal in base64, whose scale the message does not specify: enable the schema envelope, or set "
        f'{format_hint("Decimal(2)")} with its scale, or "string" under decimal.handling.mode=string'
    )
    big_endian = t"array_join(reverse(regexp_extract_all(hex(unbase64({text})), '..', 0)), '')"
    too_wide = reject_value("has more than 64 bits: load it into a BINARY column")
    bits = build_if(t"length(unbase64({text})) <= 8", t"conv({big_endian}, 16, 10)", too_wide)
    unsigned = t"string(try_cast({text} AS DECIMAL(20,0)) + {2**64}BD)"
    return [
        *value.restrict_rules(
            [*_NUMBER_CATEGORIES, Category.STRING],
            (t"{is_variable} OR {is_decimal}", build_if(is_readable, decode_decimal(content, scale), unreadable)),
            (t"{source_type} = 'bits' AND {text} = ''", t"'0'"),
            (t"{source_type} = 'bits' AND {is_base64}", bits),
            (t"{source_type} = 'uint64' AND try_cast({text} AS BIGINT) < 0", unsigned),
        ),
        # Four digits are also base64. With a scale, the string mode writes a decimal point, which base64 lacks.
        *value.restrict_rules([Category.FRACTION], (may_be_decimal, unknown_scale)),
        *value.restrict_rules([Category.INTEGER], (t"{may_be_decimal} AND NOT {text} RLIKE {_INTEGER}", unknown_scale)),
        *value.restrict_rules(
            _NUMBER_CATEGORIES,
            (t"{source_type} = 'boolean'", t"string(int(try_cast({text} AS BOOLEAN)))"),
            (t"{source_type} IN ('bytes', 'base64', 'hex')", reject_value("is bytes: load it into a BINARY column")),
        ),
    ]


def _build_binary_rules(value: SourceValue) -> list[Rule]:
    text, source_type = value.text, value.source_type
    ambiguous = reject_value(
        "may be base64, hex or text, and the message does not specify which: set "
        f'{format_hint("base64")}, "hex" or "text", to match binary.handling.mode'
    )
    not_bytes = reject_value("is not bytes: load it into a column of its own type")
    from_hex = build_if(build_search(text, f"(?i){_HEX}"), encode_base64(t"unhex({text})"), ambiguous)
    is_bytes = t"coalesce({source_type} IN ('bytes', 'bits', 'base64'), true)"
    return value.restrict_rules(
        [Category.BINARY],
        (t"NOT {value.is_quoted}", not_bytes),
        (t"{text} = ''", text),
        (t"{source_type} = 'hex'", from_hex),
        (t"{source_type} = 'text'", encode_base64(t"binary({text})")),
        (t"{source_type} = 'string' OR {source_type} IS NULL AND {text} RLIKE {_HEX}", ambiguous),
        (is_bytes, t"translate({text}, '-_', '+/')"),  # binary.handling.mode=base64-url-safe
        (t"true", not_bytes),
    )
