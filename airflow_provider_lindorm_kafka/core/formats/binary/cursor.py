"""Builds straight-line SQL that locates the values of one schema in a record's bytes. Positions start at 1.

A position is NULL after a value that is not accepted, and inside an absent one. No expression fails on any bytes.
Operators, CASE and typed literals are preferred, since each nested function or implicit cast costs an analyser pass.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched, count
from string.templatelib import Template

from ...sql.expressions import bind_value, build_array, build_case, build_if, build_tuple
from ...sql.template import join_sql
from ...sql.types import DataType
from ..layers import Layers
from .interpreter import build_loop, build_typed_struct
from .shapes import GROUP_SIZE

LENGTH_BITS = 21  # of the longest length or item count that is accepted

# SQL has no function for the value of a byte. The low byte of its CRC-32 is unique, and is a fast index.
_BYTE_VALUES = build_array(t"{byte}L" for byte in sorted(range(256), key=lambda byte: zlib.crc32(bytes([byte])) & 255))
# Spark analyses and compiles nested plans and lambdas recursively.
_MAX_COLUMNS, _MAX_LAMBDA_DEPTH = 300, 40
_variable_numbers = count()


class UnsupportedSchemaError(Exception):
    """Only the interpreter can read the schema."""


@dataclass(frozen=True)
class Reading:
    """One encoded value."""

    end: Template  # the position after it
    build_value: Callable[[Template], Template]  # from a variable that has `end`


type Read = Callable[[Cursor, Template], Reading]
"""Reads a value at a position, which must be cheap to evaluate."""


class Cursor:
    """Reads `data`. Intermediate values are columns of `layers`, or else variables of the loop body that it builds."""

    def __init__(
        self, data: Template, layers: Layers | None, byte_values: Template | None = None, depth: int = 0
    ) -> None:
        self.data, self._layers, self._depth = data, layers, depth
        self._variables: dict[Template, Template] = {}
        self._is_skipping = False
        self._byte_values = byte_values or self.bind_variable(_BYTE_VALUES)
        self.checks: list[Template] = []
        """Further conditions, without which the values are not accepted."""

    def bind_variable(self, value: Template) -> Template:
        if value in self._variables:
            return value
        if self._depth + len(self._variables) > (_MAX_COLUMNS if self._layers else _MAX_LAMBDA_DEPTH):
            raise UnsupportedSchemaError
        variable = self._layers.bind_column(value) if self._layers else Template(f"_item{next(_variable_numbers)}")
        self._variables[variable] = value
        return variable

    def bind_reading(self, reading: Reading) -> tuple[Template, Template]:
        """Return the value and a variable for its end."""
        end = self.bind_variable(reading.end)
        return t"NULL" if self._is_skipping else self._bind_column(reading.build_value(end)), end

    def skip_value(self, read: Read, position: Template) -> Template:
        """Return the end of a value, without computing its parts."""
        self._is_skipping = True
        end = read(self, position).end
        self._is_skipping = False
        return end

    def map_value(self, reading: Reading, convert: Callable[[Template], Template]) -> Reading:
        def build_value(end: Template) -> Template:
            value = reading.build_value(end)
            return convert(self.bind_variable(value)) if self._layers else bind_value(value, convert)

        return Reading(reading.end, build_value)

    def pack_values(self, values: Sequence[Template]) -> Template:
        """Build a value of the type `pack_types`."""
        groups = [build_tuple(group) for group in batched(values, GROUP_SIZE, strict=False)]
        return build_tuple(map(self._bind_column, groups) if len(groups) > 1 else values)

    def has_bytes(self, position: Template, expected: bytes) -> Template:
        return t"substr({self.data}, {position}, {len(expected)}) = {expected}"

    def read_boolean(self, position: Template) -> Reading:
        end = build_if(t"substr({self.data}, {position}, 1) <= X'01'", t"{position} + 1")
        return Reading(end, lambda _: self.has_bytes(position, b"\1"))

    def read_bytes(self, position: Template, size: int) -> Reading:
        return Reading(t"{position} + {size}", lambda _: t"substr({self.data}, {position}, {size})")

    def read_little_endian(self, position: Template, size: int) -> Reading:
        parts = (t"shiftleft({self._get_byte(position, index)}, {8 * index})" for index in range(size))
        number = t"({join_sql(parts, t' | ')})"
        return Reading(t"{position} + {size}", lambda _: number)

    def read_varint(self, position: Template, bit_count: int = 64) -> Reading:
        """Read a varint of at most `bit_count` bits."""
        last_index, last_bits = divmod(bit_count - 1, 7)

        def build_number(end: Template) -> Template:
            number = None
            for index in reversed(range(last_index + 1)):
                bits = t"({self._get_byte(position, index)} & 127L)"
                bits = t"shiftleft({bits}, 63)" if index == 9 else t"{bits} * {128**index}L"
                has_more = t"{end} > {position} + {index + 1}"
                number = t"{bits} | {build_if(has_more, number, t'0L')}" if number else bits
            return t"({number})"

        ends = [(self._is_last_byte(position, index), t"{position} + {index + 1}") for index in range(last_index)]
        is_in_range = t"{self._slice_byte(position, last_index)} < {bytes([2 << last_bits])}"
        return Reading(build_case([*ends, (is_in_range, t"{position} + {last_index + 1}")]), build_number)

    def read_delimited(self, position: Template, *, is_zigzag: bool) -> Reading:
        """Read a length and that many bytes."""
        indexes, first_byte, size = range(LENGTH_BITS // 7), self._get_byte(position, 0), None
        for index in reversed(indexes[1:]):
            # Subtracting 1 cancels the continuation bit of the previous byte.
            added = t"({self._get_byte(position, index)} - 1L) * {128**index >> is_zigzag}L"
            size = t"1L + {added} + {build_if(self._is_last_byte(position, index), t'0L', size)}"
        low_bits = build_if(t"({first_byte} & 1L) = 0L", t"{first_byte} DIV 2L") if is_zigzag else first_byte
        total = t"{low_bits} + {build_if(self._is_last_byte(position, 0), t'0L', size)}"
        start = build_case(
            ((self._is_last_byte(position, index), index + 2) for index in indexes[:-1]), len(indexes) + 1
        )
        return Reading(
            t"{position} + 1 + CAST({total} AS INT)",
            lambda end: t"substr(substr({self.data}, {position}, {end} - ({position})), {start})",
        )

    def read_items(
        self,
        position: Template,
        max_count: Template,
        has_item: Callable[[Cursor, Template, Template], Template],
        read_item: Read,
        item_type: DataType,
    ) -> Template:
        """Return a variable with the `items` and their `stop`. `has_item` takes a position and the count before it."""
        state_type = t"STRUCT<stop: INT, items: ARRAY<{item_type}>>"
        depth = self._depth + 4 + (0 if self._layers else len(self._variables))

        def run_loop(data: Template) -> Template:
            cursor = Cursor(data, None, self._byte_values, depth)

            def append_item(state: Template) -> Template:
                item, end = cursor.bind_reading(read_item(cursor, t"{state}.stop"))
                is_accepted = join_sql(
                    [t"{end} > {state}.stop AND {end} <= length({data}) + 1", *cursor.checks], t" AND "
                )
                result = build_typed_struct(state_type, end, t"concat({state}.items, array({item}))")
                body = build_if(is_accepted, result)
                for variable, value in reversed(cursor._variables.items()):
                    # The CASE caches the type, whose computation would otherwise double with each level.
                    bound = t"transform(array({value}), {variable} -> {body})[0]"
                    body = build_if(t"{state} IS NULL", state, bound)
                return body

            step_count = build_if(t"{max_count} > 0", t"CAST(sqrt(CAST({max_count} AS DOUBLE)) AS INT) + 1", 1)
            initial_state = build_typed_struct(state_type, position, t"array()")
            return build_loop(
                initial_state,
                lambda state: has_item(cursor, t"{state}.stop", t"size({state}.items)"),
                append_item,
                (step_count, step_count),
            )

        # Outside of compiled code, each reference to a BINARY column copies it.
        return self.bind_variable(bind_value(self.data, run_loop))

    def _bind_column(self, value: Template) -> Template:
        return self.bind_variable(value) if self._layers else value

    def _get_byte(self, position: Template, index: int) -> Template:
        return t"{self._byte_values}[CAST(crc32({self._slice_byte(position, index)}) & 255L AS INT)]"

    def _is_last_byte(self, position: Template, index: int) -> Template:
        return t"{self._slice_byte(position, index)} < X'80'"

    def _slice_byte(self, position: Template, index: int) -> Template:
        return t"substr({self.data}, {t'{position} + {index}' if index else position}, 1)"
