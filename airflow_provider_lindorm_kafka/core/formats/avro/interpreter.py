"""The SQL interpreter that runs a table of instructions over Avro's binary encoding, and writes JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from string.templatelib import Template

from ...sql.expressions import bind_value, build_case, build_if, build_struct
from ..binary import json_values
from ..binary.interpreter import (
    VALUE_LENGTH,
    build_constant_table,
    build_loop,
    build_typed_struct,
    decode_little_endian,
    decode_zigzag,
    read_varint,
)
from ..text import UUID_TAG, replace_regex

HALT = -1
LENGTH_PREFIXED, CONSTANT = -1, -2
# Precedes every member and item. JSON escapes this character, so those after an opening bracket can be removed.
COMMA_PLACEHOLDER = "\x01"

_TIME_OPCODES = ("timestamp", "local-timestamp", "time")
_PROGRAM_TYPE = (
    t"ARRAY<STRUCT<opcode: STRING, next: INT, before: STRING, size: INT, scale: INT, "
    t"targets: ARRAY<INT>, texts: ARRAY<STRING>, number: BIGINT, content: STRING>>"
)
# The stack has return addresses, positions to rewind to, and the number of items that remain in each open block.
_STATE_TYPE = t"STRUCT<step: INT, position: INT, json: STRING, stack: ARRAY<INT>>"


@dataclass(frozen=True)
class Instruction:
    """One step of the interpreter."""

    opcode: str  # a control operation, or the type of the value to read
    next: int = 0  # the index of the following instruction
    before: str = ""  # the text to write first
    # The number of bytes to read. None for a varint, LENGTH_PREFIXED, or CONSTANT to read nothing.
    size: int | None = None
    scale: int = 0  # the number of fractional digits of a decimal or a time
    targets: Sequence[int] = ()  # the branches of a union, the body of a loop, or the numbers to push
    texts: Sequence[str] = ()  # the symbols of an enum, the closing bracket of a loop, or the type tag of a time
    number: int = 0  # the value of a CONSTANT, as if it had been read
    content: str = ""  # the bytes of a CONSTANT, in hexadecimal


def build_avro_interpreter(program: Sequence[Instruction], start: Template, position: Template) -> Template:
    def run_program(instructions: Template) -> Template:
        return build_loop(
            build_typed_struct(_STATE_TYPE, start, position, "", t"array()"),
            lambda state: t"{state}.step != {HALT}",
            lambda state: bind_value(t"{instructions}[{state}.step]", partial(_execute_instruction, state)),
        )

    def extract_json(state: Template) -> Template:
        text = t"{state}.json"
        for prefix, replacement in (("[", "["), ("{", "{"), ("", ",")):
            text = t"replace({text}, {prefix + COMMA_PLACEHOLDER}, {replacement})"
        return build_if(t"{state}.step = {HALT} AND {state}.position = {VALUE_LENGTH} + 1", text)

    table = build_constant_table(list(map(vars, program)), _PROGRAM_TYPE)
    return bind_value(bind_value(table, run_program), extract_json)


def _execute_instruction(state: Template, instruction: Template) -> Template:
    """Build the next state."""
    position, stack, opcode = t"{state}.position", t"{state}.stack", t"{instruction}.opcode"
    next_step, targets = t"{instruction}.next", t"{instruction}.targets"
    top, popped = t"{stack}[0]", t"slice({stack}, 2, size({stack}))"

    def build_jump(
        step: Template, position: Template = position, text: Template = t"''", stack: Template = stack
    ) -> Template:
        output = t"concat({state}.json, {instruction}.before, {text})"
        return build_typed_struct(_STATE_TYPE, step, position, output, stack)

    def apply_operand(operand: Template) -> Template:
        number, end = t"{operand}.number", t"{operand}.next"
        # A negative item count is followed by the block's size in bytes.
        first_item = build_if(t"{number} > 0", end, t"{read_varint(end)}.next")
        enter_block = build_jump(t"{targets}[0]", first_item, stack=t"concat(array(int(abs({number})) - 1), {popped})")
        block_branches = [
            (t"{number} = 0", build_jump(next_step, end, t"{instruction}.texts[0]", popped)),
            (t"{number} BETWEEN {-(2**30)} AND {2**30}", enter_block),
        ]
        branches = [
            (t"{number} IS NULL AND {end} IS NULL", t"NULL"),
            (t"{opcode} = 'union'", build_jump(_select_item(targets, number), end)),
            (t"{opcode} = 'loop'", build_case(block_branches)),
        ]
        text = format_value(opcode, t"{instruction}.scale", t"{instruction}.texts", number, t"{operand}.content")
        return build_case(branches, build_jump(next_step, end, text))

    control_branches = [
        (t"{state}.json IS NULL OR {position} IS NULL", t"NULL"),
        (t"{opcode} = 'push'", build_jump(next_step, stack=t"concat({targets}, {stack})")),
        (t"{opcode} = 'return'", build_jump(top, stack=popped)),
        (t"{opcode} = 'mark'", build_jump(next_step, stack=t"concat(array({position}), {stack})")),
        (t"{opcode} = 'rewind'", build_jump(next_step, top, stack=popped)),
        (t"{opcode} = 'loop' AND {top} > 0", build_jump(t"{targets}[0]", stack=t"concat(array({top} - 1), {popped})")),
    ]
    return build_case(control_branches, bind_value(_read_operand(instruction, position), apply_operand))


def _read_operand(instruction: Template, position: Template) -> Template:
    """Build a struct of the value as a `number` and as `content` bytes, and of the `next` position."""

    def build_operand(number: Template, end: Template, content: Template = t"X''") -> Template:
        return build_struct([("number", number), ("next", end), ("content", content)])

    def read_bytes(start: Template, size: Template) -> Template:
        content = t"substring(value, {start}, int({size}))"
        number = build_if(t"{instruction}.size > 0", decode_little_endian(t"hex({content})"))
        operand = build_operand(number, t"{start} + int({size})", content)
        return build_if(t"{size} BETWEEN 0 AND {VALUE_LENGTH} + 1 - {start}", operand)

    def read_after_varint(varint: Template) -> Template:
        number, end = decode_zigzag(t"{varint}.number"), t"{varint}.next"
        return build_if(t"{instruction}.size IS NULL", build_operand(number, end), read_bytes(end, number))

    constant = build_operand(t"{instruction}.number", position, t"unhex({instruction}.content)")
    branches = [
        (t"{instruction}.size >= 0", read_bytes(position, t"{instruction}.size")),
        (t"{instruction}.size = {CONSTANT}", constant),
    ]
    return build_case(branches, bind_value(read_varint(position), read_after_varint))


def _select_item(items: Template, index: Template) -> Template:
    return build_if(t"{index} BETWEEN 0 AND size({items}) - 1", t"{items}[int({index})]")


def format_value(
    opcode: Template | str, scale: Template, texts: Template, number: Template, content: Template
) -> Template:
    """Format a scalar as JSON. The first arguments are those of its `Instruction`."""

    def format_time(seconds: Template, fraction: Template) -> Template:
        timestamp = json_values.format_timestamp(seconds, fraction, t"IF({opcode} = 'timestamp', 'Z', '')")
        time_of_day = json_values.quote_json(json_values.format_time_of_day(seconds, fraction))
        return build_if(t"{opcode} = 'time'", time_of_day, timestamp)

    def add_time_tag(quoted_time: Template) -> Template:
        return t"""concat('"', {texts}[0], {number}, '/', substr({quoted_time}, 2))"""

    uuid_text = replace_regex(t"lower(hex({content}))", "^(.{8})(.{4})(.{4})(.{4})", "$1-$2-$3-$4-")
    unscaled = json_values.decode_unscaled_decimal(content)
    extensions = {
        "null": t"'null'",
        "skip": t"''",
        "exponent": t"concat('E', -{number})",
        "uuid": json_values.quote_json(UUID_TAG, uuid_text),
        "enum": _select_item(texts, number),
        "date": add_time_tag(json_values.format_date(number)),
        "decimal": bind_value(unscaled, lambda digits: json_values.format_decimal(digits, scale)),
    }
    time = add_time_tag(json_values.split_seconds(number, scale, format_time))
    if opcode in _TIME_OPCODES:
        return time
    scalar = json_values.format_scalar(opcode, number, content, extensions)
    return scalar if isinstance(opcode, str) else build_if(t"{opcode} IN ({_TIME_OPCODES})", time, scalar)
