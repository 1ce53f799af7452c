"""SQL expressions that decode and edit a record's text, and the markers that they insert into it."""

import secrets
from functools import reduce
from string.templatelib import Template

from ..sql.expressions import build_case

REPLACEMENT_CHARACTER = "\ufffd"
# Replaces invalid Unicode, so that only a column that loads it fails. It is random, so that no record contains it.
INVALID_TEXT = f"broken{secrets.token_hex(8)}"
# Replaces the value of a key that an object has in several cases. It contains INVALID_TEXT, so no column accepts it.
KEY_CONFLICT = f"conflict{INVALID_TEXT}"
BYTE_ORDER_MARK = "\ufeff"

# Prefixes of JSON strings, which preserve the types of Avro and Protobuf values while a record is JSON text.
_TAG = f"tag{secrets.token_hex(8)}"  # random, so that no record contains it
BYTES_TAG = f"{_TAG}B"  # followed by base64
UUID_TAG = f"{_TAG}U"  # followed by the canonical form of 16 bytes
NOT_BYTES_TAG = f"{_TAG}N"  # followed by a description of a value that is invalid for its BINARY column
# Followed by the encoded number, a slash and the formatted time. A STRING column gets the time after TIME_TAG, and the
# number after CONNECT_TIME_TAG.
TIME_TAG, CONNECT_TIME_TAG = f"{_TAG}T", f"{_TAG}C"


def replace_regex(text: Template, pattern: str, replacement: str) -> Template:
    return t"regexp_replace({text}, {pattern}, {replacement})"


def slice_bytes(text: Template, start: int, length: int | Template) -> Template:
    """Take a substring by byte positions, which is several times faster than by character positions."""
    return t"string(substr(binary({text}), {start}, {length}))"


def decode_utf8(binary: Template) -> Template:
    """Decode `binary`, with INVALID_TEXT for each invalid sequence. A U+FFFD that the bytes encode is kept."""
    placeholder = f"sent{INVALID_TEXT[::-1]}"
    # replace() works on bytes, whereas a regular expression sees decoded text.
    masked = t"replace(CAST({binary} AS STRING), {REPLACEMENT_CHARACTER}, {placeholder})"
    marked = replace_regex(masked, REPLACEMENT_CHARACTER, INVALID_TEXT)
    return t"replace({marked}, {placeholder}, {REPLACEMENT_CHARACTER})"


def encode_utf8(text: Template) -> Template:
    """Encode a result of `decode_utf8`, with an invalid byte for INVALID_TEXT."""
    return t"binary(replace({text}, {INVALID_TEXT}, string(X'FF')))"


def strip_byte_order_mark(text: Template) -> Template:
    return t"TRIM(LEADING {BYTE_ORDER_MARK} FROM {text})"


def remove_characters(text: Template, characters: str) -> Template:
    return reduce(lambda remainder, character: t"replace({remainder}, {character})", characters, text)


def remove_type_tags(text: Template) -> Template:
    """Build the value for a STRING column. `text` can be a JSON object or array."""
    return replace_regex(text, rf'"?{CONNECT_TIME_TAG}(-?\d+)/[^"]*"?|{_TAG}(?:T-?\d+/|[BUN])', "$1")


def select_time_form(text: Template, *, as_number: bool) -> Template:
    """Extract the number or the formatted time of a tagged time. Any other text is unchanged."""
    return replace_regex(text, rf"^{_TAG}[TC](-?\d+)/(.*)", "$1" if as_number else "$2")


def decode_tagged_binary(text: Template) -> Template:
    """Decode tagged bytes, or encode a string as UTF-8. The result is NULL for other types and for invalid Unicode."""
    content = t"substr({text}, {len(BYTES_TAG) + 1})"
    branches = [
        (t"startswith({text}, {BYTES_TAG})", t"unbase64({content})"),
        (t"startswith({text}, {UUID_TAG})", t"unhex(replace({content}, '-'))"),
        (t"NOT contains({text}, {_TAG}) AND NOT contains({text}, {INVALID_TEXT})", t"binary({text})"),
    ]
    return build_case(branches)
