"""Leaves the values of a record to from_avro, which Spark 4 has, after the straight-line reader has located them all.

from_avro alone accepts trailing bytes and malformed numbers. It also allocates whatever length a record declares, so
five corrupt bytes can end an executor with an OutOfMemoryError.
"""

import json
from itertools import batched, count
from string.templatelib import Template
from typing import Any

from ...errors import StatementError
from ...sql.expressions import build_if
from ...sql.session import SqlSession
from ..binary.cursor import Cursor, Read, Reading, UnsupportedSchemaError
from ..binary.shapes import GROUP_SIZE, Record, Shape
from .resolution import ParsedSchema


def has_from_avro(session: SqlSession) -> bool:
    try:  # Spark 4 lists the function even without its jar
        return session.execute(t"""VALUES (from_avro(X'02', '"long"', map()))""") == [(1,)]
    except StatementError:
        return False


def build_native_read(writer: ParsedSchema, shape: Shape, read: Read) -> Read:
    """Raise `UnsupportedSchemaError` for a schema with arrays or maps, where locating is as slow as reading."""
    if not isinstance(shape, Record):
        raise UnsupportedSchemaError
    schema = json.dumps(_simplify_schema(writer), separators=(",", ":"))

    def read_natively(cursor: Cursor, position: Template) -> Reading:
        def build_value(end: Template) -> Template:
            payload = build_if(t"{end} = length({cursor.data}) + 1", t"substr({cursor.data}, {position})")
            return t"CAST(from_avro({payload}, {schema}, map('mode', 'PERMISSIVE')).f0 AS {shape.type})"

        return Reading(cursor.skip_value(read, position), build_value)

    return read_natively


def _simplify_schema(writer: ParsedSchema) -> Any:
    """Build a record whose field f0 has the writer's encoding, and the structure of its shape."""
    numbers = count()

    def build_record(types: Any) -> Any:
        fields = [{"name": f"f{index}", "type": item} for index, item in enumerate(types)]
        return {"type": "record", "name": f"T{next(numbers)}", "fields": fields}

    def convert_type(schema: Any, open_records: tuple[str, ...]) -> Any:
        nodes = writer.get_branches(schema)
        if isinstance(schema, list):
            if sorted(node["type"] == "null" for node in nodes) != [False, True]:
                raise UnsupportedSchemaError
            return ["null" if node["type"] == "null" else convert_type(node, open_records) for node in nodes]
        [node] = nodes
        if node.get("fields") and node["name"] not in open_records:
            types = [convert_type(field["type"], (*open_records, node["name"])) for field in node["fields"]]
            is_wide = len(types) > GROUP_SIZE
            return build_record(map(build_record, batched(types, GROUP_SIZE, strict=False)) if is_wide else types)
        if node.get("logicalType") in ("duration", "big-decimal"):
            raise UnsupportedSchemaError
        if node["type"] == "fixed":
            return {"type": "fixed", "name": f"T{next(numbers)}", "size": node["size"]}
        if node["type"] in ("int", "long", "enum"):
            return "long"
        if node["type"] in ("boolean", "float", "double", "bytes", "string"):
            return node["type"]
        raise UnsupportedSchemaError

    return build_record([convert_type(writer.root, ())])
