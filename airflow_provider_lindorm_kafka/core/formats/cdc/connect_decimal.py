"""Decodes Kafka Connect's decimals: base64 of the unscaled value, big-endian in two's complement."""

from string.templatelib import Template

from ...sql.expressions import bind_value, build_if, build_lambda, build_struct, build_transform
from .encodings import Conversion, Encoding

MAX_BASE64_LENGTH = 560  # 420 bytes encode 1,000 digits, the highest precision that PostgreSQL can declare

_CHUNK_LENGTH = 7  # hexadecimal digits. A limb times 16 ** 7 fits a BIGINT, and the carry fits one limb
_LIMB_DIGITS = 9
_NO_LIMBS = t"CAST(array() AS ARRAY<BIGINT>)"


def decode_decimal(base64_text: Template, scale: Template) -> Template:
    """Return the plain decimal text. It may exceed DECIMAL's precision, for a STRING or as trailing zeros."""
    parts = build_struct([("hex", t"hex(unbase64({base64_text}))"), ("scale", scale)])
    return bind_value(parts, lambda decimal: _format_decimal(t"{decimal}.hex", t"{decimal}.scale"))


def build_short_encoding(scale: int) -> Encoding:
    """Return the encoding of the decimals that have at most 7 bytes. `scale` is at most 18."""

    def parse_token(token: Template) -> Template:
        content = t"""unbase64(replace({token}, '"'))"""
        return t"shiftright(bigint(conv(rpad(hex({content}), 16, '0'), 16, -10)), 64 - 8 * length({content}))"

    def format_number(number: Template) -> Template:
        fraction = [".", t"lpad(string(abs({number}) % {10**scale}), {scale}, '0')"] * bool(scale)
        return t"concat(IF({number} < 0, '-', ''), {[t'string(abs({number}) div {10**scale})', *fraction]})"

    pattern = '"(?:(?:B{4}){0,2}B{2}==|(?:B{4})?B{3}(?:B|=))"'.replace("B", "[A-Za-z0-9+/]")
    return Encoding(pattern, Conversion(parse_token, format_number, f"{1:.{scale}f}"))


def _format_decimal(hex_digits: Template, scale: Template) -> Template:
    # The magnitude of a negative number is its inverted bits plus one.
    is_negative = t"{hex_digits} >= '8'"
    inverted = build_if(is_negative, t"translate({hex_digits}, '0123456789ABCDEF', 'FEDCBA9876543210')", hex_digits)
    padding = t"repeat('0', pmod(-length({hex_digits}), {_CHUNK_LENGTH}))"
    chunk_pattern = f".{{{_CHUNK_LENGTH}}}"
    chunks = t"regexp_extract_all(concat({padding}, {inverted}), {chunk_pattern}, 0)"

    def parse_chunk(chunk: Template, index: Template) -> Template:
        is_last = t"({index} + 1) * {_CHUNK_LENGTH} >= length({hex_digits})"
        return t"bigint(conv({chunk}, 16, 10)) + IF({is_negative} AND {is_last}, 1, 0)"

    limbs = t"aggregate({build_transform(chunks, parse_chunk)}, {_NO_LIMBS}, {build_lambda(_append_chunk)})"
    limb_texts = build_transform(t"reverse({limbs})", lambda limb: t"lpad(string({limb}), {_LIMB_DIGITS}, '0')")
    digits = t"concat(repeat('0', abs({scale}) + 1), array_join({limb_texts}, ''), repeat('0', -{scale}))"
    pattern = rt"concat('^0*(\\d+)(\\d{{', greatest({scale}, 0), '}})$')"
    return t"concat(IF({is_negative}, '-', ''), regexp_replace({digits}, {pattern}, IF({scale} > 0, '$1.$2', '$1')))"


def _append_chunk(limbs: Template, chunk: Template) -> Template:
    """Shift `limbs`, a little-endian number in base 10 ** 9, by one chunk, and add `chunk`."""

    def add_limb(state: Template, limb: Template) -> Template:
        total = t"({limb} * {16**_CHUNK_LENGTH} + {state}.carry)"
        done = t"concat({state}.done, array({total} % {10**_LIMB_DIGITS}))"
        return build_struct([("carry", t"{total} div {10**_LIMB_DIGITS}"), ("done", done)])

    def append_carry(state: Template) -> Template:
        return build_if(t"{state}.carry > 0", t"concat({state}.done, array({state}.carry))", t"{state}.done")

    start = build_struct([("carry", chunk), ("done", _NO_LIMBS)])
    return t"aggregate({limbs}, {start}, {build_lambda(add_limb)}, {build_lambda(append_carry)})"
