"""Converts the values of a changed row from the producer's encoding to the text that the JSON decoder reads."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from string.templatelib import Template
from typing import Self

from ...errors import (
    ConflictingArgumentsError,
    InvalidArgumentError,
    InvalidMappingError,
    format_list,
    format_suggestion,
)
from ...sql.expressions import (
    NULL_STRING,
    bind_value,
    build_if,
    build_lambda,
    build_struct,
    build_transform,
    coalesce_strings,
)
from ...sql.types import FLOATS, INTEGERS, STRINGS, is_reserved
from ..fields import Field
from ..json_text import parse_json_array, parse_json_object
from ..text import replace_regex
from .debezium import DebeziumProducer
from .dialects import Dialect
from .encodings import Encoding
from .mysql import CanalProducer, MaxwellProducer
from .rules import REJECTION_TAG, UNIT_SCALES, Category, Producer, SourceValue, reject_value

CONVERSION_OPTIONS = ("source_types", "zero_dates", "timestamp_zone")
"""The keys of `format_options` that control the conversion."""

_CATEGORIES = (*UNIT_SCALES, *Category)
_COMPATIBLE_CATEGORIES = (
    {Category.TIMESTAMP, Category.DATE, Category.STRING},
    {Category.FRACTION, Category.INTEGER, Category.BOOLEAN, Category.STRING},
)
_CONFLICT = reject_value("is read by columns that need different conversions: keep one of the columns")


@dataclass(frozen=True)
class _MemberTarget:
    """The combined requirements of the columns that read one member."""

    category: str
    is_array: bool
    has_conflict: bool  # whether the columns need different conversions


class RowConverter:
    """Builds the SQL that converts a row's JSON text for `fields`. `options` is `format_options`."""

    def __init__(self, dialect: Dialect, fields: Sequence[Field], options: Mapping[str, object]) -> None:
        self._producer = _create_producer(dialect, options)
        fields_by_member: dict[str, list[Field]] = defaultdict(list)
        for field in fields:
            if len(field.path) == 1 and not field.from_kafka and _get_category(field):
                fields_by_member[str(field.path[0]).lower()].append(field)
        self._declared_types = _parse_source_types(options.get("source_types", {}), fields_by_member, self._producer)
        self._padding = ""  # after each colon of a row
        self._targets = {member: _describe_target(readers) for member, readers in fields_by_member.items()}

    @property
    def _table_categories(self) -> set[str]:
        return {target.category for target in self._targets.values()}

    def get_member_category(self, member: str) -> str | None:
        return target.category if (target := self._targets.get(member.lower())) else None

    def select_members(
        self, members: Collection[str], source_types: Mapping[str, str] | None = None, padding: str = ""
    ) -> Self:
        """Return a converter that converts only `members`, for messages that all have `source_types` and `padding`."""
        converter, types = copy(self), source_types or {}
        converter._padding = padding
        converter._targets = {member.lower(): self._targets[member.lower()] for member in members}
        converter._declared_types = {name.lower(): types[name] for name in members if name in types}
        converter._declared_types |= self._declared_types
        return converter

    def read_source_types(self, root: Template) -> Template:
        return self._producer.read_source_types(root)

    def list_encodings(self, member: str, source_types: Mapping[str, str]) -> list[Encoding]:
        if not (target := self._targets.get(member.lower())):
            return [Encoding()]
        source_type = self._declared_types.get(member.lower(), source_types.get(member))
        is_scalar = not (target.is_array or target.has_conflict)
        return self._producer.list_encodings(source_type, target.category) if is_scalar else []

    def convert_row(self, row: Template, root: Template) -> Template:
        """Convert `row`, replacing each bad value with a reason that `find_rejection_reasons` extracts."""
        may_convert = bool(self._declared_types) or self._producer.may_convert(row, root, self._table_categories)
        if not (self._targets and may_convert):
            return row

        def convert_members(source_types: Template) -> Template:
            convert = build_lambda(partial(self._convert_member, row, source_types))
            return t"coalesce(to_json(transform_values({parse_json_object(row)}, {convert})), {row})"

        return build_if(may_convert, bind_value(self._producer.read_source_types(root), convert_members), row)

    def _convert_member(self, row: Template, source_types: Template, name: Template, text: Template) -> Template:
        def get_by_name(values: Mapping[str, str]) -> Template:
            return t"try_element_at(map({list(values.items())}), lower({name}))" if values else NULL_STRING

        def is_among(members: list[str]) -> Template:
            return t"lower({name}) IN ({members})" if members else t"false"

        arrays = [member for member, target in self._targets.items() if target.is_array]
        conflicts = [member for member, target in self._targets.items() if target.has_conflict]
        category = get_by_name({member: target.category for member, target in self._targets.items()})
        source_type = coalesce_strings([get_by_name(self._declared_types), t"try_element_at({source_types}, {name})"])
        is_array = t"{is_among(arrays)} AND startswith({text}, '[')"
        # The map of members does not record whether a value was a JSON string.
        key = replace_regex(t"to_json(map({name}, ''))", r'^\{|""\}$', "")
        is_quoted = t"""contains({row}, {key} || {self._padding + '"'})"""
        if arrays:
            is_quoted = build_if(is_array, t"""contains({text}, '"')""", is_quoted)

        def convert_item(item: Template) -> Template:
            def apply_rules(types: Template) -> Template:
                value = SourceValue(
                    item, is_quoted, t"{types}.source", t"{types}.target", is_among(arrays), self._table_categories
                )
                return build_if(t"{types}.target IS NULL OR {item} IS NULL", item, self._producer.convert_value(value))

            return bind_value(build_struct([("target", category), ("source", source_type)]), apply_rules)

        def join_items(items: Template) -> Template:
            rejection = t"array_min(filter({items}, {build_lambda(is_rejected)}))"
            joined = build_if(is_array, t"coalesce(to_json({items}), {text})", t"{items}[0]")
            return t"coalesce({rejection}, {joined})"

        if arrays:
            items = build_if(is_array, parse_json_array(text), t"array({text})")
            converted = bind_value(build_transform(items, convert_item), join_items)
        else:
            converted = convert_item(text)
        if not conflicts:
            return converted
        return bind_value(converted, lambda new: build_if(t"{is_among(conflicts)} AND {new} != {text}", _CONFLICT, new))


def find_rejection_reasons(converted_row: Template) -> Template:
    """Return a map from each member of `converted_row` to the reason why it was rejected, or NULL if none was."""

    def format_reason(name: Template, text: Template) -> Template:
        reason = t"""replace(replace({text}, {REJECTION_TAG}), 'FIELD', concat('"', {name}, '"'))"""
        return build_if(is_rejected(text), t"concat('field ', {name}, ' ', {reason})")

    reasons = t"transform_values(from_json({converted_row}, 'MAP<STRING, STRING>'), {build_lambda(format_reason)})"
    return build_if(t"contains({converted_row}, {REJECTION_TAG})", reasons)


def is_rejected(text: Template) -> Template:
    return t"startswith({text}, {REJECTION_TAG})"


def parse_declared_types(dialect: Dialect, options: Mapping[str, object]) -> dict[str, str]:
    """Validate the conversion options before the columns are known. Return `source_types` by lower-case member."""
    return _parse_source_types(options.get("source_types", {}), None, _create_producer(dialect, options))


def _create_producer(dialect: Dialect, options: Mapping[str, object]) -> Producer:
    producer: Producer
    if dialect.is_connect:
        producer, unsupported = DebeziumProducer(options), ["timestamp_zone"]
    elif dialect.name == "canal-json":
        producer, unsupported = CanalProducer(options), []
    else:
        producer, unsupported = MaxwellProducer(options), ["timestamp_zone"]
    if unused := [option for option in unsupported if option in options]:
        raise ConflictingArgumentsError(
            f"format_options has {format_list(unused)}, which {dialect.name} does not use.", "Remove it."
        )
    return producer


def _describe_target(readers: Sequence[Field]) -> _MemberTarget:
    table_fields = [field for field in readers if not is_reserved(field.column.name)] or readers
    categories = {_get_category(field) for field in table_fields}
    return _MemberTarget(
        category=next(category for category in _CATEGORIES if category in categories),
        is_array=any(field.column.type.name == "array" for field in table_fields),
        has_conflict=len(categories) > 1 and not any(categories <= group for group in _COMPATIBLE_CATEGORIES),
    )


def _get_category(field: Field) -> str | None:
    """Return None for a struct, a map or a nested array, which the decoder reads unconverted."""
    data_type = field.column.type
    if data_type.name == "array":
        data_type = data_type.arguments[0]
    if data_type.children:
        return None
    if field.time_format:
        return field.time_format.unit if field.time_format.unit in UNIT_SCALES else Category.FORMATTED
    if is_reserved(field.column.name) or data_type.name in INTEGERS:  # a path in order_by keeps its stored scale
        return Category.INTEGER
    if data_type.name == "decimal":
        return Category.FRACTION if data_type.sizes[1] else Category.INTEGER
    if data_type.name in FLOATS:
        return Category.FRACTION
    name = Category.STRING if data_type.name in STRINGS else data_type.name.removesuffix("_ntz")
    return name if name in _CATEGORIES else None


def _parse_source_types(option: object, members: Collection[str] | None, producer: Producer) -> dict[str, str]:
    argument = "format_options['source_types']"
    if not isinstance(option, Mapping):
        raise InvalidArgumentError(f"{argument} is {option!r}, not a dict.", 'Write it as {"created_at": "timestamp"}.')
    source_types = {}
    for name, type_name in option.items():
        member = str(name).lower()
        if members is not None and member not in members:
            raise InvalidMappingError(
                f"{argument} names {name!r}, which no column reads as a single value or an array.",
                f"{format_suggestion(member, members)}Use the source's names: {format_list(members, 30)}.",
            )
        if not isinstance(type_name, str) or not (source_type := producer.parse_source_type(type_name.strip())):
            raise InvalidArgumentError(
                f"{argument}[{name!r}] cannot be {type_name!r}.", f"Use one of: {producer.source_type_names}."
            )
        source_types[member] = source_type
    return source_types
