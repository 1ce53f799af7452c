"""The interface of a binary format's compiler."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string.templatelib import Template
from typing import Any, ClassVar

from ...registry import RegisteredSchema
from ..framing import HEADER_SIZE
from ..json.read_schema import ReadSchema
from ..layers import Layers
from .cursor import Read
from .shapes import Shape


@dataclass(frozen=True)
class EntryPoint:
    """Where the interpreter starts for the records that begin with `prefix`."""

    prefix: bytes
    start: int | None = None  # an index in the program
    error: str | None = None  # why these records are bad, if there is no `start`

    def has_prefix(self, data: Template) -> Template:
        return t"substr({data}, 1, {len(self.prefix)}) = {self.prefix}"


class Program(ABC):
    """The instructions that a format's interpreter runs. Any number of schemas can be compiled into one program."""

    format: ClassVar[str]
    has_field_numbers: ClassVar[bool]  # with which one version of a schema can read the records of the others
    needs_reader_schemas = False

    @abstractmethod
    def add_registered_schema(
        self, schema: RegisteredSchema, header: bytes, readers: Sequence[RegisteredSchema]
    ) -> list[EntryPoint]:
        """Compile a writer's schema. The first of `readers` that matches it is the reader's schema."""

    @abstractmethod
    def build_interpreter(self, start: Template, position: Template) -> Template:
        """Convert the bytes of `value` from `position` onwards to JSON text. NULL if they are malformed."""

    def add_typed_parsers(self, counts: Mapping[EntryPoint, int], layers: Layers) -> None:  # noqa: B027
        """Optionally add columns from which `build_interpreter` takes the text of the values that `counts` counts."""


class RecordProgram(Program):
    """The program of a record format, whose schema can also be in `format_options`."""

    @abstractmethod
    def add_inline_schema(self, schema: Any, header: bytes) -> list[EntryPoint]:
        """Compile the schema in `format_options` for the records that begin with `header`, which can be empty."""

    @abstractmethod
    def build_example(self, start: int) -> Any:
        """Build a record with every key of the schema at `start`, to the depth that the columns read."""

    @abstractmethod
    def build_reader(self, start: int) -> tuple[Shape, Read]:
        """Build the straight-line reader of the schema at `start`, or raise `UnsupportedSchemaError`."""

    @abstractmethod
    def parse_records(self, start: int, payloads: Sequence[bytes]) -> list[Any]:
        """Decode sampled records in Python. The results are approximate, and must affect only speed."""


def get_member_schema(schema: ReadSchema | None, name: str) -> ReadSchema | None:
    """Return what the columns read of the field `name`, if anything."""
    members = schema.members if schema else {}
    return members.get(name) or next((member for key, member in members.items() if key.lower() == name.lower()), None)


def get_schema_id(value: bytes) -> int | None:
    """Return the id in the registry header, if `value` begins with one."""
    return int.from_bytes(value[:HEADER_SIZE]) if len(value) >= HEADER_SIZE and value[0] == 0 else None
