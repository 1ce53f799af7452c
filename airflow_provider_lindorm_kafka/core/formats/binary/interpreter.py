"""SQL primitives for a loop over the bytes of the column `value`. Positions start at 1, as in SQL."""

import json
from collections.abc import Callable
from string.templatelib import Template

from ...sql.expressions import bind_value, build_if, build_lambda, build_struct
from ...sql.template import render_sql
from ..text import replace_regex

VALUE_LENGTH = t"length(value)"
VARINT_PATTERN = "(?:(?:[89A-F].){0,8}[0-7].|(?:[89A-F].){9}0[01])"  # over hexadecimal digits

_STEPS_PER_BYTE = 32
_EXTRA_BYTES = 64  # a null and the start and end of a record take steps but no bytes


def build_constant_table(rows: object, schema: Template) -> Template:
    """Embed `rows` as one JSON literal, which takes almost no time to plan."""
    return t"from_json({json.dumps(rows, separators=(',', ':'))}, {render_sql(schema)})"


def build_typed_struct(schema: Template, *values: object) -> Template:
    return t"CAST(struct({values}) AS {schema})"


def build_loop(
    initial_state: Template,
    is_running: Callable[[Template], Template],
    step: Callable[[Template], Template],
    counts: tuple[object, object] = (t"{VALUE_LENGTH} + {_EXTRA_BYTES}", _STEPS_PER_BYTE),
) -> Template:
    """Apply `step` while `is_running`, and return the final state. A step returns NULL for malformed bytes.

    SQL has no while loop. Two loops of `counts` are nested, so that the steps after the end are skipped in bulk.
    """

    def repeat_action(count: object, first_state: Template, action: Callable[[Template], Template]) -> Template:
        merge = build_lambda(lambda state, _: build_if(is_running(state), action(state), state))
        return t"aggregate(sequence(1, {count}), {first_state}, {merge})"

    return repeat_action(counts[0], initial_state, lambda state: repeat_action(counts[1], state, step))


def read_varint(position: Template) -> Template:
    """Build a struct of the `number` at `position` and the `next` position. NULL unless it is a 64-bit varint."""

    def build_result(digits: Template) -> Template:
        fields = [("number", decode_varint(digits)), ("next", t"{position} + shiftright(length({digits}), 1)")]
        return build_if(t"{digits} != ''", build_struct(fields))

    return bind_value(t"regexp_extract(hex(substring(value, {position}, 10)), {'^' + VARINT_PATTERN}, 0)", build_result)


def decode_varint(digits: Template) -> Template:
    """Decode hexadecimal digits that have seven bits of the number in each byte."""

    def add_byte(total: Template, index: Template) -> Template:
        return t"{total} | shiftleft({_parse_hex(t'substr({digits}, 2 * {index} + 1, 2)')} & 127, 7 * {index})"

    return t"aggregate(sequence(0, shiftright(length({digits}), 1) - 1), 0L, {build_lambda(add_byte)})"


def encode_varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + encode_varint(number >> 7)


def decode_zigzag(number: Template) -> Template:
    return t"(shiftrightunsigned({number}, 1) ^ -({number} & 1))"


def decode_little_endian(digits: Template) -> Template:
    return _parse_hex(replace_regex(t"rpad({digits}, 16, '0')", "(..)" * 8, "$8$7$6$5$4$3$2$1"))


def _parse_hex(digits: Template) -> Template:
    return t"bigint(conv({digits}, 16, -10))"
