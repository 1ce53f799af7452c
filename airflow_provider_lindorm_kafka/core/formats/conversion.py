"""Converts a value of any type to a column's type.

A conversion's result is a struct of `value` and `error`. The error is NULL, or text that follows the column's name,
such as `.zip needs a whole number that fits INT, not "abc"`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from string.templatelib import Template

from ..errors import InvalidMappingError
from ..sql.expressions import (
    NULL_STRING,
    bind_value,
    build_array,
    build_case,
    build_if,
    build_struct,
    build_transform,
    build_tuple,
    coalesce_strings,
)
from ..sql.types import INTEGERS, STRING, STRINGS, Column, DataType
from ..tables.format_limits import FormatLimits
from .json_text import extract_json_members, parse_json_array, parse_json_object
from .precision import NUMERIC_TYPES, PrecisionLoss, build_precision_checks
from .scalars import build_string_checks, convert_scalar
from .text import (
    INVALID_TEXT,
    KEY_CONFLICT,
    REPLACEMENT_CHARACTER,
    decode_tagged_binary,
    decode_utf8,
    remove_type_tags,
    replace_regex,
    select_time_form,
)
from .times import TIME_TYPES, TimeFormat, has_ambiguous_digits

RECORD_TEXT = DataType("record text")  # a string that can contain INVALID_TEXT
NULL_TYPE = DataType("void")  # the type of the constant NULL

_EXCERPT_LENGTH = 40
_CONTAINER_TYPES = ("struct", "array", "map")
_AMBIGUOUS_EPOCH = "a pattern or a unit in columns for digits that can be either an epoch or a date and time"
_FULL_PRECISION = "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX"


@dataclass(frozen=True)
class Conversion:
    """Builds the SQL that converts values from one type to another."""

    source: DataType  # the values' type. Their struct fields are named as by `rename_fields_by_index`
    target: DataType
    limits: FormatLimits
    time_format: TimeFormat | None = None
    allowed_loss: PrecisionLoss = PrecisionLoss.DECLARED_TYPE
    # Whether the source distinguishes bytes from strings, so that a string is never read as base64.
    is_typed: bool = False
    splits: bool = True  # False for a map's value, which can contain the separator, since an entry is split only once
    is_verbatim: bool = False  # whether a STRING keeps its type tags and invalid text, for a later conversion

    def __hash__(self) -> int:
        return hash((self.source, self.target, self.time_format))

    @property
    def is_safe_cast(self) -> bool:
        """Whether a cast preserves every value."""
        source, target = self.source, self.target
        if source == NULL_TYPE or (self.is_verbatim and target == STRING):
            return True
        if target.name in STRINGS:
            return source == STRING and not build_string_checks(t"", target, self.limits, may_be_invalid=False)
        if source.name == target.name == "struct":
            fields = self._match_fields()
            is_in_order = [index for index, _ in fields] == list(range(len(source.fields)))
            return is_in_order and all(conversion.is_safe_cast for _, conversion in fields)
        if source.name == target.name == "array":
            return self._create_nested(source.arguments[0], target.arguments[0]).is_safe_cast
        if self._truncates_time:
            return False
        is_wider = source.name in INTEGERS and target.name in INTEGERS[INTEGERS.index(source.name) :]
        is_same = source == target and source.name != "map"  # a parsed map can repeat a key
        return is_same or is_wider or (source.name in TIME_TYPES and target.name in TIME_TYPES)

    def build_result(self, value: Template) -> Template:
        """Convert `value`, which should be a variable, since the SQL refers to it many times."""
        source, target = self.source, self.target
        if self.is_safe_cast:
            return _pack_result(self.build_cast(value), NULL_STRING)
        if source.name == target.name == "struct":
            fields = [(t"{value}.f{index}", conversion) for index, conversion in self._match_fields()]
            return self._convert_struct(value, fields, NULL_STRING)
        if source.name == target.name and target.name in _CONTAINER_TYPES:
            return self._convert_collection(value, NULL_STRING)
        if source.name in TIME_TYPES and self._truncates_time:
            return _pack_result(self.build_cast(value), self._build_truncation_error(value))
        if source not in (STRING, RECORD_TEXT):
            text, text_type = _convert_to_text(value, source)
            return bind_value(text, replace(self, source=text_type).build_result)
        return self._convert_json(value) if target.name in _CONTAINER_TYPES else self._convert_text(value)

    def build_cast(self, value: Template) -> Template:
        return value if self.source == self.target and not _has_fields(self.target) else _cast_value(value, self.target)

    def _convert_text(self, text: Template) -> Template:
        target, has_tags = self.target, self.is_typed and self.source == RECORD_TEXT
        if target.name in STRINGS and has_tags:
            return bind_value(remove_type_tags(text), replace(self, is_typed=False).build_result)
        if target.name in STRINGS:
            checks = build_string_checks(text, target, self.limits, may_be_invalid=self.source == RECORD_TEXT)
            return _pack_result(text, build_value_error(build_case(checks), text))
        if has_tags and target.name in (*NUMERIC_TYPES, *TIME_TYPES):
            as_number = target.name in NUMERIC_TYPES or bool(self.time_format and self.time_format.unit)
            return bind_value(select_time_form(text, as_number=as_number), self._convert_scalar)
        return self._convert_scalar(text)

    def _convert_scalar(self, text: Template) -> Template:
        if self.is_typed and self.target.name == "binary":
            converted, requirement = decode_tagged_binary(text), "bytes or a valid string"
        else:
            converted, requirement = convert_scalar(text, self.target, self.time_format)

        def validate_value(value: Template) -> Template:
            checks = [(t"{value} IS NULL", requirement)]
            if self.target.name in TIME_TYPES and not self.time_format:
                checks.insert(0, (t"{value} IS NULL AND {has_ambiguous_digits(text)}", _AMBIGUOUS_EPOCH))
            checks += build_precision_checks(text, value, self.target, self.time_format, self.allowed_loss)
            violation = build_if(t"{text} IS NOT NULL", build_case(checks))
            error = bind_value(violation, lambda violated: build_value_error(violated, text))
            return _pack_result(value, coalesce_strings([error, self._build_truncation_error(value)]))

        return bind_value(converted, validate_value)

    def _create_nested(self, source: DataType, target: DataType) -> Conversion:
        return replace(self, source=source, target=target, limits=self.limits.descend(splits=self.splits), splits=True)

    @property
    def _truncates_time(self) -> bool:
        return self.target.name.startswith("timestamp") and self.limits.fraction_digits < 6

    def _build_truncation_error(self, time: Template) -> Template:
        if not self._truncates_time:
            return NULL_STRING
        digits = self.limits.fraction_digits
        requirement = f"a time with at most {digits} fractional digits, the precision of this table's format"
        is_truncated = t"unix_micros(timestamp({time})) % {10 ** (6 - digits)} != 0"
        return build_if(is_truncated, build_value_error(requirement, t"string({time})"))

    def _match_fields(self) -> list[tuple[int, Conversion]]:
        """Return the source index of each target field: by name, or otherwise by order, as INSERT does."""
        sources, targets = self.source.fields, self.target.fields
        by_name = {field.name.lower(): index for index, field in enumerate(sources)}
        by_name |= {field.name: index for index, field in enumerate(sources)}
        indexes = [by_name.get(field.name, by_name.get(field.name.lower(), -1)) for field in targets]
        if -1 in indexes:
            if len(sources) != len(targets):
                raise InvalidMappingError(
                    f"A {self.source.sql} cannot be converted to a {self.target.sql}.", "Give both the same fields."
                )
            indexes = list(range(len(targets)))
        pairs = zip(indexes, targets, strict=True)
        return [(index, self._create_nested(sources[index].type, field.type)) for index, field in pairs]

    def _convert_json(self, text: Template) -> Template:
        target = self.target

        def convert_parts(parts: Template) -> Template:
            error = build_parse_error(parts, text, "array" if target.name == "array" else "object")
            if target.name != "struct":
                text_type = replace(target, arguments=(RECORD_TEXT,) * len(target.arguments))
                return replace(self, source=text_type)._convert_collection(parts, error)
            fields = [
                (t"{parts}[{index}]", self._create_nested(RECORD_TEXT, field.type))
                for index, field in enumerate(target.fields)
            ]
            return self._convert_struct(parts, fields, error)

        if target.name == "struct":
            return bind_value(extract_json_members(text, [field.name for field in target.fields]), convert_parts)
        return bind_value(parse_json_object(text) if target.name == "map" else parse_json_array(text), convert_parts)

    def _convert_struct(
        self, struct: Template, fields: Sequence[tuple[Template, Conversion]], prior_error: Template
    ) -> Template:
        names = [field.name for field in self.target.fields]

        def assemble_struct(values: Sequence[Template], error: Template) -> Template:
            value = build_if(t"{struct} IS NOT NULL", build_struct(zip(names, values, strict=True)))
            return _pack_result(value, coalesce_strings([prior_error, error]))

        inputs = [ConvertedValue(f".{name}", *field) for name, field in zip(names, fields, strict=True)]
        return convert_values(inputs, assemble_struct)

    def _convert_collection(self, value: Template, prior_error: Template) -> Template:
        if self.target.name == "map":
            return self._convert_map(value, prior_error)

        def assemble_array(results: Template) -> Template:
            error = coalesce_strings([prior_error, t"concat('[]', array_min({results}.error))"])
            return _pack_result(t"{results}.value", error)

        element = self._create_nested(self.source.arguments[0], self.target.arguments[0])
        return bind_value(build_transform(value, element.build_result), assemble_array)

    def _convert_map(self, value: Template, prior_error: Template) -> Template:
        def assemble_map(parts: Sequence[Template], error: Template) -> Template:
            keys, values = parts
            are_distinct = t"size(array_distinct({keys})) = size(array_distinct(map_keys({value})))"
            collision = build_if(t"{value} IS NOT NULL AND NOT {are_distinct}", " has two keys that convert to one")
            return bind_value(
                coalesce_strings([prior_error, error, collision]),
                lambda first: _pack_result(build_if(t"{first} IS NULL", t"map_from_arrays({keys}, {values})"), first),
            )

        key_conversion, value_conversion = (
            self._create_nested(DataType("array", arguments=(source,)), DataType("array", arguments=(target,)))
            for source, target in zip(self.source.arguments, self.target.arguments, strict=True)
        )
        inputs = [
            ConvertedValue(".keys", t"map_keys({value})", key_conversion),
            ConvertedValue(".values", t"map_values({value})", replace(value_conversion, splits=False)),
        ]
        return convert_values(inputs, assemble_map)


@dataclass(frozen=True)
class ConvertedValue:
    """An expression and its conversion."""

    label: str  # the start of the error message, such as `column id`
    value: Template
    conversion: Conversion


def convert_values(
    inputs: Sequence[ConvertedValue], body: Callable[[Sequence[Template], Template], Template]
) -> Template:
    """Apply `body` to the converted values and to one of their errors."""
    return convert_each_value(inputs, lambda values, error, _: body(values, error))


def convert_each_value(
    inputs: Sequence[ConvertedValue], body: Callable[[Sequence[Template], Template, Sequence[Template]], Template]
) -> Template:
    """Apply `body` to the converted values, to one of their errors, and to the error of each.

    Inputs with equal conversions share one copy of the SQL, since planning time grows with the statement's size.
    """
    groups: dict[Conversion, list[int]] = defaultdict(list)
    for index, item in enumerate(inputs):
        if not item.conversion.is_safe_cast:
            groups[item.conversion].append(index)
    values = [item.conversion.build_cast(item.value) for item in inputs]
    value_errors = [NULL_STRING] * len(inputs)
    if not groups:
        return body(values, NULL_STRING, value_errors)

    def unpack_results(all_results: Template) -> Template:
        errors = []
        for group_index, indexes in enumerate(groups.values()):
            results = t"{all_results}.f{group_index}"
            for result_index, index in enumerate(indexes):
                values[index] = t"{results}[{result_index}].value"
                value_errors[index] = t"concat({inputs[index].label}, {results}[{result_index}].error)"
            errors.append(_select_labelled_error(results, [inputs[index].label for index in indexes]))
        return body(values, coalesce_strings(errors), value_errors)

    group_results = (
        build_transform(build_array(inputs[index].value for index in indexes), conversion.build_result)
        for conversion, indexes in groups.items()
    )
    return bind_value(build_tuple(group_results), unpack_results)


def rename_fields_by_index(data_type: DataType) -> DataType:
    """Name all struct fields f0, f1 and so on, so that case and quoting are irrelevant. A cast to it is free."""
    fields = (Column(f"f{index}", rename_fields_by_index(field.type)) for index, field in enumerate(data_type.fields))
    return replace(data_type, arguments=tuple(map(rename_fields_by_index, data_type.arguments)), fields=tuple(fields))


def build_parse_error(parsed: Template, text: Template, json_type: str) -> Template:
    return build_if(t"{parsed} IS NULL", build_value_error(f"a JSON {json_type}", text))


def build_value_error(requirement: Template | str, text: Template) -> Template:
    """Build an error that quotes the start of `text` on one line. It is NULL if `requirement` or `text` is."""
    printable = rt"replace(replace({remove_type_tags(text)}, {INVALID_TEXT}, {REPLACEMENT_CHARACTER}), '\n', '\\n')"
    excerpt = replace_regex(replace_regex(printable, rf"(?s)^(.{{{_EXCERPT_LENGTH}}}).+", "$1..."), r"[\p{Cc}\v]", "?")
    error = build_if(
        t"{text} = {KEY_CONFLICT}",
        " matches several keys that differ in case and in value (give the path of one in columns)",
        t"""concat(' needs ', {requirement}, ', not "', {excerpt}, '"')""",
    )
    return build_if(t"{requirement} IS NOT NULL AND {text} IS NOT NULL", error)


def _select_labelled_error(results: Template, labels: Sequence[str]) -> Template:
    errors = build_transform(results, lambda result, index: t"concat({build_array(labels)}[{index}], {result}.error)")
    return build_if(t"array_min({results}.error) IS NOT NULL", t"array_min({errors})")


def _pack_result(value: Template, error: Template) -> Template:
    return build_struct([("value", value), ("error", error)])


def _cast_value(value: Template, target: DataType) -> Template:
    return t"CAST({value} AS {target.unbounded})"


def _has_fields(data_type: DataType) -> bool:
    return data_type.name == "struct" or any(map(_has_fields, data_type.arguments))


def _convert_to_text(value: Template, source: DataType) -> tuple[Template, DataType]:
    if source.name == "binary":
        return decode_utf8(value), RECORD_TEXT
    if source.name in _CONTAINER_TYPES:
        return t"to_json({_cast_value(value, source)}, map('timestampFormat', {_FULL_PRECISION}))", STRING
    return _cast_value(value, STRING), STRING
