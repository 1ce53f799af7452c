"""Divides the columns between a record and the elements of its array `explode`, and plans the decoding of both.

Every format can give an array as the JSON texts of its elements, so one JSON decoder reads the elements of all.
The optimistic plan of JSON records instead reads the array as structs, which parses each element only once.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from string.templatelib import Template

from ..arguments import normalize_array_path
from ..errors import InvalidArgumentError, InvalidMappingError
from ..sql.expressions import build_if
from ..sql.types import Column, DataType
from ..tables.format_limits import FormatLimits
from .columns import EXPLODED_ARRAY
from .conversion import RECORD_TEXT
from .fields import WILDCARD_INDEX, Field, JsonPath, format_path, parse_path
from .format_plan import FormatPlan
from .json import chain_parsers
from .json.paths import JsonNode, follow_paths
from .json.read_schema import ReadSchema, get_path_values
from .json_text import parse_json_object
from .row import ABSENT, RowBuilder, format_label
from .text import decode_utf8

_MAX_SAMPLE_ELEMENTS = 2000
_OBJECT_TYPES = ("struct", "map", "string", "varchar", "char")  # of the columns that can hold a JSON object


@dataclass(frozen=True)
class ExplodePlan:
    """The two decoders of a load with `explode`. A column without a path has a field in both, and none is required.

    :param fields: the columns of the result, each with the path at which the sample has its value
    :param record_plan: it gives `record_fields`, the last of which is EXPLODED_ARRAY, and the diagnostics of both plans
    :param element_plan: it gives `element_fields` from a `value` that is one element. Their paths start there
    :param is_unmatched: the sample has records, and none of them has the array
    :param has_typed_elements: `record_plan.optimistic` gives the array as structs, with a field for each element field
    """

    array_path: JsonPath
    fields: Sequence[Field]
    record_fields: Sequence[Field]
    record_plan: FormatPlan
    element_fields: Sequence[Field]
    element_plan: FormatPlan
    is_unmatched: bool
    has_typed_elements: bool = False


@dataclass(frozen=True)
class _ElementParser:
    """The last `JsonParser` of an element. It reports a value that is no object as an error of the columns."""

    builder: RowBuilder
    element_path: JsonPath

    def build_row(self) -> Template:
        text, fields = decode_utf8(t"value"), self.builder.fields
        object_text = text
        if not all(field.path for field in fields):  # a column reads the element itself, so it need not be an object
            object_text = build_if(t"contains({text}, '{{') AND {parse_json_object(text)} IS NOT NULL", text)
        nodes = {
            field: JsonNode(object_text if field.has_implicit_path else text, RECORD_TEXT, field.path)
            for field in fields
        }
        return follow_paths(nodes, self.builder.build_row, root_path=self.element_path)


def parse_array_path(explode: str) -> JsonPath:
    """Parse the argument `explode`."""
    text = normalize_array_path(explode)
    if text == "$":
        raise InvalidArgumentError(
            f"explode is {explode!r}, which is the whole record.",
            "Remove explode. A record that is an array of objects gives one row for each without it.",
        )
    path, from_kafka = parse_path("explode", text)
    if from_kafka or WILDCARD_INDEX in path:
        raise InvalidArgumentError(
            f"explode is {explode!r}, which is not a path to one array in the record's value.",
            "Use a path such as $.order.items. To explode an array inside each element too, add a select.",
        )
    return path


def require_exploded_wildcards(fields: Iterable[Field], array_path: JsonPath | None) -> None:
    """Reject a path that has [*] anywhere but once, directly after `array_path`."""
    for field in fields:
        if WILDCARD_INDEX not in field.path:
            continue
        path = field.path[: field.path.index(WILDCARD_INDEX)]
        if field.path.count(WILDCARD_INDEX) > 1 or not path:
            remediation = "[*] can only follow the path of explode. Use an index, or a column of type ARRAY."
        elif array_path is None:
            remediation = f'For one row per element, set explode="{format_path(path)}". Or use an index.'
        elif path != array_path:
            remediation = f"[*] can only follow the path of explode, which is {format_path(array_path)}."
        else:
            continue
        source = f"{format_label(field.column.name)} reads {format_path(field.path)}"
        raise InvalidMappingError(f"{source[0].upper()}{source[1:]}, which is not a path to one value.", remediation)


def plan_explode(
    builder: RowBuilder, array_path: JsonPath, plan_records: Callable[[RowBuilder], FormatPlan], record_count: int
) -> ExplodePlan:
    """`plan_records` is the `build_plan` function of the records' format."""
    element_path = (*array_path, WILDCARD_INDEX)
    fields = [replace(field, required=False) for field in builder.fields]
    element_fields = _select_element_fields(fields, len(element_path))
    nested_fields = {field.column: replace(field, path=(*element_path, *field.path)) for field in element_fields}
    record_fields = [field for field in fields if WILDCARD_INDEX not in field.path]
    record_fields.append(Field(EXPLODED_ARRAY, array_path))
    records = plan_records(replace(builder, fields=record_fields, element_fields=list(nested_fields.values())))

    arrays = records.sampled_values.get(EXPLODED_ARRAY.name, ())
    sample = get_path_values(arrays, (WILDCARD_INDEX,))
    element_builder = replace(builder, fields=element_fields, is_typed=records.is_typed)
    elements = _plan_elements(element_builder, element_path, sample, record_count * len(sample) // max(len(arrays), 1))

    # Without a sampled element, a column that can read one is not known to be unmatched.
    element_matches = {column.name for column in nested_fields}.difference(elements.unmatched_columns)
    record_matches = records.sampled_values.keys() - records.unmatched_columns
    names = [field.column.name for field in builder.value_fields] if records.sampled_values else []
    prefix = format_path(array_path).removeprefix("$").removeprefix(".") + "[]."
    record_plan = replace(
        records,
        sampled_values={
            name: elements.sampled_values.get(name) or records.sampled_values.get(name, ()) for name in names
        },
        unmatched_columns=[name for name in names if name not in element_matches | record_matches],
        unused_keys=list(dict.fromkeys([*records.unused_keys, *(prefix + key for key in elements.unused_keys)])),
    )
    in_elements = element_matches if sample else element_matches - record_matches
    result_fields = [
        replace(field, path=nested_fields[field.column].path) if field.column.name in in_elements else field
        for field in builder.fields
    ]
    is_unmatched = EXPLODED_ARRAY.name in records.unmatched_columns
    return ExplodePlan(array_path, result_fields, record_fields, record_plan, element_fields, elements, is_unmatched)


def plan_typed_elements(
    plan: ExplodePlan, builder: RowBuilder, plan_records: Callable[[RowBuilder], FormatPlan]
) -> ExplodePlan:
    """Set `has_typed_elements` if a struct's members convert exactly as the element fields do."""
    fields = plan.element_fields
    members = [
        Column(field.path[0], field.column.type)
        for field in fields
        if len(field.path) == 1 and isinstance(field.path[0], str) and not field.time_format
    ]
    has_distinct_keys = len({member.name.lower() for member in members if member.name}) == len(fields)
    losses = {field.allowed_loss for field in fields}
    # Without a sampled object among the elements, they may be strings that contain JSON.
    has_objects = bool(plan.element_plan.sampled_values)
    if not (has_objects and has_distinct_keys and len(losses) == 1 and builder.target.limits == FormatLimits()):
        return plan
    column = replace(EXPLODED_ARRAY, type=DataType("array", arguments=(DataType("struct", fields=tuple(members)),)))
    array = Field(column, plan.array_path, allowed_loss=losses.pop())
    builder = replace(builder, fields=[*plan.record_fields[:-1], array])
    parsed_type = ReadSchema.from_fields(builder.value_fields).find_node(t"", plan.array_path).type
    if not any(item.fields for item in parsed_type.arguments):  # another column reads the array as text
        return plan
    if not (optimistic := plan_records(builder).optimistic):
        return plan
    return replace(plan, record_plan=replace(plan.record_plan, optimistic=optimistic), has_typed_elements=True)


def _select_element_fields(fields: Sequence[Field], prefix_length: int) -> list[Field]:
    """Return the fields that can read an element. A column without a path cannot, if the elements have no keys."""
    explicit = [replace(field, path=field.path[prefix_length:]) for field in fields if WILDCARD_INDEX in field.path]
    may_be_objects = all(
        isinstance(field.path[0], str) if field.path else field.column.type.name in _OBJECT_TYPES for field in explicit
    )
    return explicit + [field for field in fields if field.has_implicit_path and may_be_objects]


def _plan_elements(builder: RowBuilder, element_path: JsonPath, sample: Sequence[object], count: int) -> FormatPlan:
    sample = sample[:: len(sample) // _MAX_SAMPLE_ELEMENTS + 1]
    # The faster parsers know no type tags, and would read a string element, which has lost its quotes, as JSON.
    are_objects = all(field.path and isinstance(field.path[0], str) for field in builder.fields)
    count = count if builder.fields and are_objects and not builder.is_typed else 0
    texts = [json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace") for value in sample]
    plan = chain_parsers(builder, texts, sample, count, _ElementParser(builder, element_path))
    if optimistic := plan.optimistic:  # a null element is a row, and so is an empty array
        null_row = builder.build_row(dict.fromkeys(builder.fields, ABSENT))
        optimistic = replace(optimistic, row=build_if(t"value IS NULL", null_row, optimistic.row))
    return replace(plan, keeps_tombstones=True, optimistic=optimistic)
