"""The rules for single Avro values, which the interpreter's compiler and the straight-line reader share."""

import json
import struct
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ..binary.json_values import select_opcode
from ..binary.program import get_member_schema
from ..json.read_schema import ReadSchema
from ..text import CONNECT_TIME_TAG, TIME_TAG
from ..times import DEBEZIUM_TIMESTAMP_SCALES
from .interpreter import LENGTH_PREFIXED, Instruction
from .resolution import AvroNode, ParsedSchema, ResolvedField

type Projection = ReadSchema | None  # what the columns read of a value

PRIMITIVES = {
    "null": Instruction("null", size=0),
    "boolean": Instruction("boolean", size=1),
    "int": Instruction("integer"),
    "long": Instruction("integer"),
    "float": Instruction("float", size=4),
    "double": Instruction("double", size=8),
    "bytes": Instruction("bytes", size=LENGTH_PREFIXED),
    "string": Instruction("string", size=LENGTH_PREFIXED),
}
TIMES = {"date": Instruction("date")} | {
    f"{opcode}-{unit}": Instruction(opcode, scale=scale)
    for opcode in ("timestamp", "local-timestamp", "time")
    for unit, scale in (("millis", 3), ("micros", 6), ("nanos", 9))
}
# Kafka Connect's converter gives these no logical type, only a `connect.name`.
_CONNECT_TIMES = {"io.debezium.time.Date": TIMES["date"]} | {
    f"io.debezium.time.{name}": Instruction("local-timestamp", scale=scale)
    for name, scale in DEBEZIUM_TIMESTAMP_SCALES.items()
}
DURATION_PARTS = ("months", "days", "milliseconds")
_DEFAULT_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    **dict.fromkeys(("int", "long"), (int,)),
    **dict.fromkeys(("float", "double"), (int, float, str)),  # Java writes NaN and Infinity as strings
    **dict.fromkeys(("string", "bytes", "fixed", "enum"), (str,)),
    "array": (list,),
    **dict.fromkeys(("map", "record"), (dict,)),
}


def select_keys(field: ResolvedField, projection: Projection, nested_keys: Collection[str]) -> list[str]:
    """Return the names of `field` that columns read, or else the reader's name."""
    if projection and projection.members:
        return [name for name in field.names if get_member_schema(projection, name)] or [field.names[0]]
    # If an object is also read as a whole, its projection does not list the keys that paths read.
    return [name for name in field.names if name.lower() in nested_keys] or [field.names[0]]


def select_default_branch(reader: ParsedSchema, schema: Any, default: Any) -> AvroNode:
    """Raise ValueError if `default` is not a value of `schema`."""
    for branch in reader.get_branches(schema):
        if type(default) in _DEFAULT_TYPES.get(branch["type"], ()):
            return branch
    raise ValueError(default)


def promote_scalar(writer: AvroNode, reader: AvroNode) -> AvroNode:
    """Return the type as which the value is read. Only a promotion from bytes to string changes its text."""
    is_promoted = (writer["type"], reader.get("type")) == ("bytes", "string") and "logicalType" not in writer
    return reader if is_promoted else writer


def is_duration(node: AvroNode) -> bool:
    return (node["type"], node.get("logicalType"), node.get("size")) == ("fixed", "duration", 12)


def select_instruction(node: AvroNode, projection: Projection) -> Instruction:
    """Return the instruction that reads a scalar."""
    avro_type, logical_type = node["type"], node.get("logicalType")
    if avro_type == "enum":
        return Instruction("enum", texts=list(map(json.dumps, node["symbols"])))
    instruction = Instruction("bytes", size=node["size"]) if avro_type == "fixed" else PRIMITIVES[avro_type]
    if (avro_type, logical_type, instruction.size) == ("fixed", "uuid", 16):
        return replace(instruction, opcode="uuid")
    if instruction.opcode == "integer" and logical_type in TIMES:
        return replace(TIMES[logical_type], texts=[TIME_TAG])
    if instruction.opcode == "integer" and node.get("connect.name") in _CONNECT_TIMES:
        return replace(_CONNECT_TIMES[node["connect.name"]], texts=[CONNECT_TIME_TAG])
    if instruction.opcode == "bytes" and logical_type == "decimal":
        instruction = replace(instruction, opcode="decimal", scale=node.get("scale", 0))
    return replace(instruction, opcode=select_opcode(instruction.opcode, projection))


def encode_constant(node: AvroNode, default: Any) -> Mapping[str, Any]:
    """Return the `number` or the `content` that the interpreter would read from the binary encoding of `default`."""
    avro_type = node["type"]
    if avro_type in ("string", "bytes", "fixed"):
        return {"content": default.encode("utf-8" if avro_type == "string" else "iso-8859-1").hex()}
    if avro_type in ("float", "double"):
        bits = struct.pack(">f" if avro_type == "float" else ">d", float(default))
        return {"number": int.from_bytes(bits, signed=True)}
    number = node["symbols"].index(default) if avro_type == "enum" else int(default or 0)
    if not -(2**63) <= number < 2**63:
        raise ValueError(default)
    return {"number": number}
