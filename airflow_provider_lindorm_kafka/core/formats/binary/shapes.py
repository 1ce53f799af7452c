"""Describes the typed value that a straight-line reader gives for a schema."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from string.templatelib import Template

from ...sql.expressions import NULL_STRING, build_if, build_lambda, build_transform
from ...sql.template import Identifier, join_sql
from ...sql.types import STRING, Column, DataType
from .json_values import format_float, format_key, format_scalar, quote_json

BIGINT, BINARY, BOOLEAN, DOUBLE = map(DataType, ("bigint", "binary", "boolean", "double"))
GROUP_SIZE = 25  # a wider record is a struct of such groups, so that few columns are live in each layer

type Shape = Scalar | Record | Collection
type Transform = Callable[[Template], Template]


@dataclass(frozen=True)
class Scalar:
    opcode: str  # as in the interpreters
    type: DataType
    format_json: Transform  # of a value that is not NULL
    scale: int = 0
    build_check: Transform | None = None  # false if the interpreter rejects the whole record for the value


@dataclass(frozen=True)
class Member:
    key: str
    shape: Shape
    select_value: Transform  # from the record's value
    omits_null: bool = False  # in JSON


@dataclass(frozen=True)
class Record:
    members: Sequence[Member]
    type: DataType


@dataclass(frozen=True)
class Collection:
    item: Shape
    key: Scalar | None = None  # makes it a map, whose value is an array of structs of a key and an item

    @property
    def type(self) -> DataType:
        return DataType(
            "array", arguments=(pack_types([self.key.type, self.item.type]) if self.key else self.item.type,)
        )


NULL_SHAPE = Scalar("null", STRING, lambda _: NULL_STRING)
STRING_SHAPE = Scalar("string", STRING, lambda text: t"trim(BOTH '[]' FROM to_json(array({text})))")


def create_scalar(opcode: str, data_type: DataType) -> Scalar:
    """Describe a value whose opcode both formats have."""
    if opcode == "string":
        return STRING_SHAPE
    if opcode == "boolean":
        return Scalar(opcode, data_type, lambda value: t"string({value})")
    if opcode.endswith(("float", "double")):
        return Scalar(opcode, data_type, partial(format_float, opcode))
    return Scalar(opcode, data_type, lambda value: format_scalar(opcode, value, value, {}))


def pack_types(types: Sequence[DataType]) -> DataType:
    def build_type(items: Sequence[DataType]) -> DataType:
        return DataType("struct", fields=tuple(Column(f"f{index}", item) for index, item in enumerate(items)))

    groups = list(map(build_type, batched(types, GROUP_SIZE, strict=False)))
    return build_type(groups if len(groups) > 1 else types)


def select_field(index: int, field_count: int, record: Template) -> Template:
    """Select from a value of the type `pack_types`."""
    steps = divmod(index, GROUP_SIZE) if field_count > GROUP_SIZE else (index,)
    return t"{record}.{join_sql((Identifier(f'f{step}') for step in steps), t'.')}"


def format_json(value: Template, shape: Shape) -> Template:
    """Build the same text as the interpreter, for a value that passes `iterate_checks`."""
    if isinstance(shape, Scalar):
        text = shape.format_json(value)
    elif isinstance(shape, Record):
        members = []
        for member in shape.members:
            child = member.select_value(value)
            pair = t"concat({format_key(member.key)}, {format_json(child, member.shape)})"
            members.append(build_if(t"{child} IS NOT NULL", pair) if member.omits_null else pair)
        text = t"concat('{{', concat_ws({[',', *members]}), '}}')"
    else:

        def format_item(item: Template) -> Template:
            if not shape.key:
                return format_json(item, shape.item)
            key = shape.key.format_json(t"{item}.f0")
            quoted_key = key if shape.key is STRING_SHAPE else quote_json(key)
            return t"concat({quoted_key}, ':', {format_json(t'{item}.f1', shape.item)})"

        opening, closing = "{}" if shape.key else "[]"
        text = t"concat({opening}, array_join({build_transform(value, format_item)}, ','), {closing})"
    return build_if(t"{value} IS NULL", "null", text)


def iterate_checks(value: Template, shape: Shape) -> Iterator[Template]:
    """Yield the conditions under which the interpreter would accept `value`, and find only valid text in it."""
    texts = []
    for child, child_shape in _iterate_leaves(value, shape):
        if child_shape is STRING_SHAPE or child_shape == Collection(STRING_SHAPE):
            texts.append(child)
        elif isinstance(child_shape, Collection):
            yield from _iterate_item_checks(child, child_shape)
        elif child_shape.build_check:
            yield t"({child} IS NULL OR {child_shape.build_check(child)})"
    for group in batched(texts, GROUP_SIZE, strict=False):
        text = t"concat_ws(' ', {group})"
        yield t"split({text}, ' ', 1)[0] = {text}"  # split decodes its input, and replaces invalid UTF-8


def _iterate_item_checks(items: Template, shape: Collection) -> Iterator[Template]:
    if shape.key:
        yield from iterate_checks(t"{items}.f0", Collection(shape.key))
        items = t"{items}.f1"
    if any(iterate_checks(t"", shape.item)):
        is_valid = build_lambda(lambda item: join_sql(iterate_checks(item, shape.item), t" AND "))
        yield t"({items} IS NULL OR forall({items}, {is_valid}))"


def _iterate_leaves(value: Template, shape: Shape) -> Iterator[tuple[Template, Scalar | Collection]]:
    if isinstance(shape, Record):
        for member in shape.members:
            yield from _iterate_leaves(member.select_value(value), member.shape)
    else:
        yield value, shape


def build_decimal_check(content: Template) -> Template:
    """Test whether the bytes of an unscaled value certainly have at most 38 digits."""
    return t"(length({content}) < 16 OR length({content}) = 16 AND NOT substr({content}, 1, 1) BETWEEN X'4B' AND X'B4')"
