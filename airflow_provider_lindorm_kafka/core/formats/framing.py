"""Confluent's framing: the schema id that precedes a record's key or value, or that a Kafka header contains."""

import re
from collections.abc import Mapping
from string.templatelib import Template
from uuid import UUID

from ..errors import InvalidArgumentError
from ..registry import SchemaId
from ..sql.expressions import build_if
from .fields import require_string

HEADER_SIZE = 5  # a zero byte, then the schema id
GUID_HEADER_SIZE = 17  # a one byte, then the schema's GUID

_HEADER = re.compile(rb"\x00.{4}|\x01.{16}", re.DOTALL)


def parse_framing(options: Mapping[str, object]) -> tuple[str | None, bool]:
    """Return the values of FRAMING_OPTIONS in `options`."""
    if not isinstance(framed := options.get("framed", False), bool):
        raise InvalidArgumentError(f"framed in format_options cannot be {framed!r}.", "Use True or False.")
    if (conn_id := options.get("registry_conn_id")) is None:
        return None, framed
    require_string("registry_conn_id in format_options", conn_id)
    return str(conn_id), framed


def is_framed(options: Mapping[str, object]) -> bool:
    return any(parse_framing(options))


def find_header(value: bytes) -> bytes | None:
    """Return the magic byte and the id or GUID, if `value` begins with them."""
    return match[0] if (match := _HEADER.match(value)) else None


def parse_header(header: bytes) -> SchemaId:
    return UUID(bytes=header[1:]) if len(header) == GUID_HEADER_SIZE else int.from_bytes(header)


def prepend_schema_id(field: str, content: Template, headers: Template = t"headers") -> Template:
    """Frame `content`, a record's "key" or "value", if its id is in a Kafka header. That header takes precedence."""
    distance = t"int(array_position(reverse({headers}.key), {f'__{field}_schema_id'}))"  # a lambda is not compiled
    schema_id = build_if(t"{distance} > 0", t"element_at({headers}, -{distance}).value")
    return t"concat(coalesce({schema_id}, X''), {content})"


def strip_header(content: Template) -> Template:
    """Remove the header, if any, from the bytes of JSON text. Such text cannot begin with a zero byte."""
    has_header = t"substr({content}, 1, 1) = X'00' AND length({content}) > {HEADER_SIZE}"
    return build_if(has_header, t"substr({content}, {HEADER_SIZE + 1})", content)


def strip_sample_header(value: bytes) -> bytes:
    return value.removeprefix(find_header(value) or b"")
