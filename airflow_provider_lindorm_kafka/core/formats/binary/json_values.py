"""Formats one binary value as JSON text, without loss. Each expression is NULL if the bytes are invalid."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from string.templatelib import Template

from ...sql.expressions import bind_value, build_case, build_if
from ...sql.template import join_sql
from ...sql.types import INTEGERS
from ..json.read_schema import ReadSchema
from ..text import BYTES_TAG, NOT_BYTES_TAG, decode_utf8, replace_regex

DAYS_OF_YEARS_1_TO_9999 = t"BETWEEN -719162 AND 2932896"
NOT_BYTES = f'"{NOT_BYTES_TAG}a number or a boolean"'

_NUMERIC_OPCODES = ("integer", "int32", "unsigned", "zigzag", "boolean", "float", "double", "decimal")


def select_opcode(opcode: str, schema: ReadSchema | None) -> str:
    """Adapt the opcode of a scalar to the column that reads it."""
    if schema and schema.has_binary_column and opcode in _NUMERIC_OPCODES:
        return "not bytes"
    # The shortest text of a float or a double identifies it only within its own type, so other types get more digits.
    target = schema.type_name if schema else ""
    if opcode in ("float", "double") and target in INTEGERS:
        return f"whole {opcode}"
    return "widened float" if (opcode, target) == ("float", "double") else opcode


def format_scalar(
    opcode: Template | str, number: Template, content: Template, extensions: Mapping[str, Template]
) -> Template:
    """Format a value that was read as an integer or as bytes. `extensions` has the opcodes of only one format."""
    string_array = t"to_json(array({decode_utf8(content)}))"
    texts = {
        "string": bind_value(string_array, lambda array: t"substr({array}, 2, length({array}) - 2)"),
        "integer": t"string({number})",
        "boolean": t"CASE {number} WHEN 0 THEN 'false' WHEN 1 THEN 'true' END",
        "bytes": quote_json(BYTES_TAG, encode_base64(content)),
        "not bytes": t"{NOT_BYTES}",
        **extensions,
    }
    if isinstance(opcode, str):
        return texts[opcode]
    branches = join_sql((t"WHEN {name} THEN {text}" for name, text in texts.items()), t" ")
    is_float = t"endswith({opcode}, 'float') OR endswith({opcode}, 'double')"
    value = build_if(t"endswith({opcode}, 'double')", decode_ieee_754(number, 8), decode_ieee_754(number, 4))
    return t"CASE {opcode} {branches} ELSE {build_if(is_float, bind_value(value, partial(format_float, opcode)))} END"


def format_key(name: str) -> str:
    return f"{json.dumps(name)}:"


def quote_json(*parts: Template | str) -> Template:
    """Build a JSON string from parts that need no escaping."""
    return t"""concat('"', {parts}, '"')"""


def encode_base64(binary: Template) -> Template:
    return replace_regex(t"base64({binary})", r"\s", "")  # Spark 3.3 wraps the lines


def format_date(days: Template) -> Template:
    """Format a date. One that is out of range becomes a description, so that only a column that loads it fails."""
    description = t"concat({days}, ' days since 1970')"
    return quote_json(build_if(t"{days} {DAYS_OF_YEARS_1_TO_9999}", _format_day(days), description))


def format_timestamp(seconds: Template, fraction: Template, zone: Template) -> Template:
    """Format a time like `format_date`. `fraction` is the digits after the decimal point."""
    days = floor_divide(seconds, 86400)
    text = t"concat({_format_day(days)}, 'T', {format_time_of_day(t'pmod({seconds}, 86400)', fraction)}, {zone})"
    return quote_json(build_if(t"{days} {DAYS_OF_YEARS_1_TO_9999}", text, t"concat({seconds}, ' seconds since 1970')"))


def format_time_of_day(seconds: Template, fraction: Template) -> Template:
    parts = (t"{seconds} div 3600", t"{seconds} div 60 % 60", t"{seconds} % 60")
    return t"format_string('%02d:%02d:%02d.%s', {parts}, {fraction})"


def split_seconds(number: Template, scale: Template, body: Callable[[Template, Template], Template]) -> Template:
    """Apply `body` to the whole seconds of `number`, and to its last `scale` digits, which are the fraction."""

    def divide_number(unit: Template) -> Template:
        fraction = t"lpad(string(pmod({number}, {unit})), {scale}, '0')"
        return bind_value(floor_divide(number, unit), lambda seconds: body(seconds, fraction))

    return bind_value(t"bigint(pow(10, {scale}))", divide_number)


def floor_divide(number: Template, divisor: Template | int) -> Template:
    return t"({number} div {divisor} - IF({number} % {divisor} < 0, 1, 0))"


def decode_unscaled_decimal(content: Template, *, is_compiled: bool = False) -> Template:
    """Format a big-endian two's complement integer of up to 38 digits. With `is_compiled`, without a lambda."""

    def format_digits(padded: Template) -> Template:
        high = t"CAST(conv(substr({padded}, -32, 16), 16, -10) AS DECIMAL(19,0))"
        low = t"CAST(conv(substr({padded}, -16), 16, 10) AS DECIMAL(20,0))"
        max_positive, min_negative = f"{10**38 - 1:X}", f"{2**128 - (10**38 - 1):X}"
        is_in_range = (
            t"({padded} RLIKE '^0+.{{32}}$' AND right({padded}, 32) <= {max_positive}) OR "
            t"({padded} RLIKE '^F+.{{32}}$' AND right({padded}, 32) >= {min_negative})"
        )
        borrow = t"IF({high} < 0, 1, 0)"  # so that the product is no larger than the sum
        return build_if(is_in_range, t"string(({high} + {borrow}) * {2**64}BD + ({low} - {borrow} * {2**64}BD))")

    sign = t"IF(hex({content}) >= '8', 'F', '0')"
    padded = t"concat(repeat({sign}, 33), hex({content}))"
    if not is_compiled:
        return bind_value(padded, format_digits)
    return build_if(t"length({content}) <= 8", t"conv(right({padded}, 16), 16, -10)", format_digits(padded))


def format_decimal(unscaled: Template, scale: Template) -> Template:
    def insert_point(digits: Template) -> Template:
        padded = t"lpad({digits}, greatest(length({digits}), {scale} + 1), '0')"
        integer_part = t"left({padded}, length({padded}) - {scale})"
        return t"concat(IF(startswith({unscaled}, '-'), '-', ''), {integer_part}, '.', right({padded}, {scale}))"

    with_point = bind_value(t"replace({unscaled}, '-')", insert_point)
    branches = [(t"{scale} = 0", unscaled), (t"{scale} BETWEEN 1 AND 999", with_point)]
    return build_case(branches, t"concat({unscaled}, 'E', -{scale})")


def _format_day(days: Template) -> Template:
    return t"string(date_from_unix_date(int({days})))"


def format_float(opcode: Template | str, value: Template) -> Template:
    """Format a DOUBLE."""

    def format_number(number: Template) -> Template:
        return replace_regex(t"string({number})", "^-?[NI].*", '"$0"')  # JSON has NaN and Infinity only as strings

    is_integer = t"startswith({opcode}, 'whole') AND abs({value}) < {2**63}D AND {value} % 1 = 0"
    branches = [(is_integer, t"string(bigint({value}))"), (t"{opcode} = 'float'", format_number(t"float({value})"))]
    return build_case(branches, format_number(value))


def decode_ieee_754(bits: Template, size: int) -> Template:
    """Compute the DOUBLE of `size` bytes. It is exact, since the only product is of an integer and a power of two."""
    exponent_bits, fraction_bits = (11, 52) if size == 8 else (8, 23)
    max_exponent = 2**exponent_bits - 1
    exponent = t"(shiftright({bits}, {fraction_bits}) & {max_exponent})"
    fraction = t"({bits} & {2**fraction_bits - 1}L)"
    significand = t"double({fraction} + IF({exponent} = 0, 0L, {2**fraction_bits}L))"
    finite = t"{significand} * pow(2D, greatest({exponent}, 1) - {max_exponent // 2 + fraction_bits})"
    magnitude = build_if(t"{exponent} = {max_exponent}", t"double(IF({fraction} = 0, 'Infinity', 'NaN'))", finite)
    return t"IF((shiftright({bits}, {exponent_bits + fraction_bits}) & 1) = 1, -1D, 1D) * {magnitude}"
