"""Compiles Avro schemas to the interpreter's instructions."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from string.templatelib import Template
from typing import Any

from ...registry import RegisteredSchema
from ...sql.session import SqlSession
from ...sql.types import STRING, Column, DataType
from ...tables.alterations import MAX_PRECISION
from ..binary.cursor import Read, UnsupportedSchemaError
from ..binary.json_values import format_key
from ..binary.program import EntryPoint, RecordProgram, get_member_schema
from ..binary.shapes import Shape
from ..fields import Field
from ..framing import parse_header
from ..json.read_schema import ReadSchema
from .interpreter import COMMA_PLACEHOLDER, CONSTANT, HALT, LENGTH_PREFIXED, Instruction, build_avro_interpreter
from .native import build_native_read, has_from_avro
from .reader import AvroReaderBuilder, parse_datum
from .resolution import AvroNode, ParsedSchema, ResolvedField, reject_invalid_schema, resolve_record
from .values import (
    DURATION_PARTS,
    PRIMITIVES,
    TIMES,
    Projection,
    encode_constant,
    is_duration,
    promote_scalar,
    select_default_branch,
    select_instruction,
    select_keys,
)

_INLINE_SCHEMA = "The schema in format_options"


class AvroProgram(RecordProgram):
    """Reads `projection` of any number of writer schemas. `inline_reader` is the reader schema of the options."""

    format = "avro"
    has_field_numbers = False

    def __init__(
        self, fields: Sequence[Field], inline_reader: Any, projection: ReadSchema, session: SqlSession | None = None
    ) -> None:
        self._projection, self._session = projection, session
        self._nested_keys = {str(key).lower() for field in fields for key in field.path[1:]}
        self._inline_reader = None if inline_reader is None else ParsedSchema.parse(_INLINE_SCHEMA, [inline_reader])
        self.needs_reader_schemas = inline_reader is None
        self._instructions: list[Instruction] = []
        self._compilers: dict[int, _Compiler] = {}

    def add_inline_schema(self, schema: Any, header: bytes) -> list[EntryPoint]:
        return self._add_schema(_INLINE_SCHEMA, ParsedSchema.parse(_INLINE_SCHEMA, [schema]), None, header)

    def add_registered_schema(
        self, schema: RegisteredSchema, header: bytes, readers: Sequence[RegisteredSchema]
    ) -> list[EntryPoint]:
        title = f"The registry's schema {parse_header(header)}"
        writer = _parse_registered_schema(title, schema)
        if self._inline_reader and not self._inline_reader.can_read(writer):
            error = f"its schema {parse_header(header)} has another record name than the schema in format_options"
            return [EntryPoint(header, error=error)]
        candidates = (_parse_registered_schema(f"A later version of {title.lower()}", reader) for reader in readers)
        reader = self._inline_reader or next((other for other in candidates if other.can_read(writer)), None)
        return self._add_schema(title, writer, reader, header)

    def get_schemas(self, start: int) -> tuple[ParsedSchema, ParsedSchema]:
        """Return the writer's schema at `start`, and the reader's, whose root is None if there is none."""
        return self._compilers[start].writer, self._compilers[start].reader

    def build_example(self, start: int) -> Any:
        return self._compilers[start].build_root_example(self._projection)

    def build_reader(self, start: int) -> tuple[Shape, Read]:
        writer, reader = self.get_schemas(start)
        builder = AvroReaderBuilder(writer, reader, self._nested_keys)
        shape, read = builder.build_value(writer.root, reader.root, self._projection)
        with suppress(UnsupportedSchemaError):
            native_read = build_native_read(writer, shape, read)
            return shape, native_read if self._has_from_avro else read
        return shape, read

    def parse_records(self, start: int, payloads: Sequence[bytes]) -> list[Any]:
        writer, _ = self.get_schemas(start)
        return [parse_datum(writer, payload) for payload in payloads]

    def build_interpreter(self, start: Template, position: Template) -> Template:
        return build_avro_interpreter(self._instructions, start, position)

    @cached_property
    def _has_from_avro(self) -> bool:
        return self._session is not None and has_from_avro(self._session)

    def _add_schema(
        self, title: str, writer: ParsedSchema, reader: ParsedSchema | None, header: bytes
    ) -> list[EntryPoint]:
        compiler = _Compiler(self._instructions, writer, reader or ParsedSchema(None, {}), self._nested_keys)
        with reject_invalid_schema(title):
            start = compiler.compile_root(self._projection)
        self._compilers[start] = compiler
        return [EntryPoint(header, start)]


class _Compiler:
    """Appends the instructions that read one writer schema as one reader schema.

    Each `_compile` method returns the index of its first instruction. Its last one continues at `successor`.
    """

    def __init__(
        self, instructions: list[Instruction], writer: ParsedSchema, reader: ParsedSchema, nested_keys: set[str]
    ) -> None:
        self._instructions, self.writer, self.reader, self._nested_keys = instructions, writer, reader, nested_keys
        self._subroutines: dict[tuple[str, str, int], int] = {}

    def compile_root(self, projection: ReadSchema) -> int:
        return self._compile_value(self.writer.root, self.reader.root, projection, HALT)

    def build_root_example(self, projection: ReadSchema) -> Any:
        return self._build_example(self.writer, self.writer.root, self.reader.root, projection)

    def _build_example(self, owner: ParsedSchema, schema: Any, reader_type: Any, projection: Projection) -> Any:
        if projection is None:
            return None
        if isinstance(schema, list):
            examples = (self._build_example(owner, branch, reader_type, projection) for branch in schema)
            branches = list(filter(None, examples))
            are_objects = all(isinstance(branch, dict) for branch in branches)
            return {key: value for branch in branches for key, value in branch.items()} if are_objects else branches[0]
        node = owner.get_node(schema)
        reader = self.reader.find_match(reader_type, node) or {}
        if "fields" in node:
            example = {}
            for field in resolve_record(node, reader):
                source = (owner, field.writer_type) if field.writer_type else (self.reader, field.reader_type)
                for key in select_keys(field, projection, self._nested_keys):
                    example[key] = self._build_example(*source, field.reader_type, get_member_schema(projection, key))
            return example
        if node["type"] == "array":
            return [self._build_example(owner, node["items"], reader.get("items"), projection.item)]
        if node["type"] == "map":
            build_value = partial(self._build_example, owner, node["values"], reader.get("values"))
            return {key: build_value(member) for key, member in projection.members.items()}
        return dict.fromkeys(DURATION_PARTS) if is_duration(node) else None

    def _emit_instruction(self, instruction: Instruction) -> int:
        self._instructions.append(instruction)
        return len(self._instructions) - 1

    def _emit_text(self, text: str, successor: int) -> int:
        return self._emit_instruction(Instruction("skip", successor, text, size=0))

    def _compile_value(
        self, schema: Any, reader_type: Any, projection: Projection, successor: int, before: str = ""
    ) -> int:
        if isinstance(schema, list):
            targets = [self._compile_value(branch, reader_type, projection, successor) for branch in schema]
            return self._emit_instruction(Instruction("union", before=before, targets=targets))
        node = self.writer.get_node(schema)
        reader = self.reader.find_match(reader_type, node) or {}
        if "fields" in node:
            subroutine = self._compile_record(node, reader, projection)
            return self._emit_instruction(Instruction("push", subroutine, before + "{", targets=[successor]))
        if node["type"] not in ("array", "map"):
            return self._compile_scalar(promote_scalar(node, reader), projection, successor, before)
        loop, item = self._emit_instruction(Instruction("loop")), projection.item if projection else None
        if node["type"] == "array":
            body = self._compile_value(node["items"], reader.get("items"), item, loop, COMMA_PLACEHOLDER)
        else:
            value = self._compile_value(node["values"], reader.get("values"), item, loop, ":")
            body = self._emit_instruction(replace(PRIMITIVES["string"], next=value, before=COMMA_PLACEHOLDER))
        opening, closing = _get_brackets(node)
        self._instructions[loop] = Instruction("loop", successor, targets=[body], texts=[closing])
        return self._emit_instruction(Instruction("push", loop, before + opening, targets=[0]))

    def _compile_record(self, node: AvroNode, reader: AvroNode, projection: Projection) -> int:
        """Compile a subroutine, since a record can be recursive."""
        if (signature := (node["name"], reader.get("name", ""), id(projection))) not in self._subroutines:
            self._subroutines[signature] = start = self._emit_instruction(Instruction("return"))  # a placeholder
            first = self._emit_instruction(Instruction("return", before="}"))
            for field in reversed(resolve_record(node, reader)):
                for index, key in enumerate(select_keys(field, projection, self._nested_keys)):
                    first = self._compile_field(field, key, projection, first, rewinds=index > 0)
            self._instructions[start] = self._instructions[first]
        return self._subroutines[signature]

    def _compile_field(self, field: ResolvedField, key: str, parent: Projection, successor: int, rewinds: bool) -> int:
        """Compile one member. With `rewinds`, `successor` reads the same bytes again under another of its names."""
        before, projection = COMMA_PLACEHOLDER + format_key(key), get_member_schema(parent, key)
        if field.writer_type is None:
            if parent and parent.members and not projection:
                return successor
            with suppress(ValueError):  # an invalid default is ignored
                return self._compile_default(field.reader_type, field.default, projection, successor, before)
            return successor
        if rewinds:
            successor = self._emit_instruction(Instruction("rewind", successor))
        start = self._compile_value(field.writer_type, field.reader_type, projection, successor, before)
        return self._emit_instruction(Instruction("mark", start)) if rewinds else start

    def _compile_scalar(self, node: AvroNode, projection: Projection, successor: int, before: str) -> int:
        if is_duration(node):
            successor = self._emit_text("}", successor)
            for name in reversed(DURATION_PARTS):
                label = COMMA_PLACEHOLDER + format_key(name)
                successor = self._emit_instruction(Instruction("integer", successor, label, size=4))
            return self._emit_text(before + "{", successor)
        if (node["type"], node.get("logicalType")) == ("bytes", "big-decimal"):
            # The bytes contain the unscaled value as Avro bytes, then the scale as an int.
            exponent = self._emit_instruction(Instruction("exponent", successor))
            unscaled = self._emit_instruction(Instruction("decimal", exponent, size=LENGTH_PREFIXED))
            return self._emit_instruction(Instruction("skip", unscaled, before))
        return self._emit_instruction(replace(select_instruction(node, projection), next=successor, before=before))

    def _compile_default(self, schema: Any, default: Any, projection: Projection, successor: int, before: str) -> int:
        """Compile a reader's default. Raise ValueError if it is not a value of `schema`."""
        node, item = select_default_branch(self.reader, schema, default), projection.item if projection else None
        if node["type"] == "array":
            parts = [("", node["items"], value, item) for value in default]
        elif node["type"] == "map":
            parts = [(format_key(key), node["values"], value, item) for key, value in default.items()]
        elif node["type"] == "record":
            values = {field["name"]: field["default"] for field in node["fields"] if "default" in field} | default
            parts = [
                (format_key(key), field.reader_type, values[field.names[0]], get_member_schema(projection, key))
                for field in resolve_record(node, node)
                if field.names[0] in values
                for key in select_keys(field, projection, self._nested_keys)
            ]
        else:
            instruction = replace(select_instruction(node, projection), next=successor, before=before, size=CONSTANT)
            return self._emit_instruction(replace(instruction, **encode_constant(node, default)))
        opening, closing = _get_brackets(node)
        successor = self._emit_text(closing, successor)
        for label, part_schema, value, part_projection in reversed(parts):
            successor = self._compile_default(part_schema, value, part_projection, successor, COMMA_PLACEHOLDER + label)
        return self._emit_text(before + opening, successor)


def _parse_registered_schema(title: str, schema: RegisteredSchema) -> ParsedSchema:
    return ParsedSchema.parse(title, [*schema.references.values(), schema.text])


def _get_brackets(node: AvroNode) -> tuple[str, str]:
    return ("[", "]") if node["type"] == "array" else ("{", "}")


def get_scalar_type(node: AvroNode) -> DataType:
    """Return the type that holds every value of `node`, which is neither null nor a record, array or map."""
    if is_duration(node):
        return DataType("struct", fields=tuple(Column(name, DataType("bigint")) for name in DURATION_PARTS))
    instruction = select_instruction(node, None)
    opcode, scale = instruction.opcode, instruction.scale
    if opcode == "integer":
        return DataType("int" if node["type"] == "int" else "bigint")
    if opcode == "decimal" and scale <= MAX_PRECISION:  # Kafka Connect's default precision is 64
        return DataType("decimal", (min(node.get("precision") or MAX_PRECISION, MAX_PRECISION), scale))
    if opcode.endswith("timestamp") and scale <= TIMES["timestamp-micros"].scale:
        return DataType("timestamp")
    if opcode == "bytes" and node.get("logicalType") != "big-decimal":
        return DataType("binary")
    return DataType(opcode) if opcode in ("boolean", "float", "double", "date") else STRING
