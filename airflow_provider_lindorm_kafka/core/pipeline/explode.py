"""The explode stage: one row for each element of an array of the record."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from string.templatelib import Template

from ..formats import Decoder
from ..formats.columns import COLUMN_ERRORS, ELEMENT_INDEX, EXPLODED_ARRAY, IS_SKIPPED, RAW_VALUE, REASON
from ..formats.explode import ExplodePlan
from ..formats.failure import request_exact_plan
from ..formats.fields import Field
from ..formats.json_text import list_json_keys
from ..formats.row import build_error_map, build_required_check
from ..formats.text import encode_utf8
from ..sql.expressions import (
    NULL_STRING,
    bind_value,
    build_case,
    build_if,
    build_or,
    build_search,
    build_transform,
    coalesce_strings,
    escape_regex,
)
from ..sql.relation import Relation, add_generated_columns
from ..sql.template import Identifier
from ..sql.types import RESERVED_PREFIX, Column, DataType
from .stages import Stage, decode_records

_RECORD_ERRORS = Column(f"{RESERVED_PREFIX}record_errors", COLUMN_ERRORS.type)
# In lower case, and only of an element that can have a null. The decoder gives NULL for a null and for an absent key.
_ELEMENT_KEYS = Column(f"{RESERVED_PREFIX}element_keys", EXPLODED_ARRAY.type)


def explode_rows(records: Relation, decoder: Decoder, *, is_optimistic: bool = False) -> Relation:
    """Replace each row of `decode_records` with one for each element, and add ELEMENT_INDEX and IS_SKIPPED.

    A record without elements keeps one row, which is skipped. A record that is bad as a whole also keeps one, and only
    that row has a RAW_VALUE. An invalid array is an error in COLUMN_ERRORS, so that `where` can still skip its row.
    """
    plan = decoder.explode
    assert plan
    record_columns = [field.column for field in plan.record_fields]
    carried = [column for column in records.columns if column not in (*record_columns, COLUMN_ERRORS)]
    if is_optimistic and plan.has_typed_elements:
        return _unnest_structs(records, plan, carried)
    # `decode_records` passes reserved columns through.
    candidates = {
        column: Column(f"{RESERVED_PREFIX}record_{index}", column.type)
        for index, column in enumerate(record_columns[:-1])
    }
    element_decoder = replace(decoder, fields=plan.element_fields, plan=plan.element_plan, explode=None)
    element_decoder = element_decoder.to_optimistic() if is_optimistic else element_decoder
    elements = _unnest_array(records, carried, candidates)
    rows = decode_records(elements, element_decoder, view_prefix=f"{RESERVED_PREFIX}exploded")
    return _merge_candidates(rows, plan, [*carried, ELEMENT_INDEX, IS_SKIPPED], candidates)


def make_optimistic(stage: Stage) -> Stage:
    """Return `stage`, with the optimistic plan of its elements if it is `explode_rows`."""
    return partial(stage, is_optimistic=True) if isinstance(stage, partial) and stage.func is explode_rows else stage


def _unnest_structs(records: Relation, plan: ExplodePlan, carried: list[Column]) -> Relation:
    """Explode the array of `has_typed_elements`. Only the exact plan tells a null member from an absent one."""
    record_columns = [field.column for field in plan.record_fields[:-1]]
    values = {column: t"{column}" for column in record_columns}
    text, overrides = t"string({RAW_VALUE})", []
    for field in plan.element_fields:
        column, key = field.column, str(field.path[0])
        values[column] = t"_element_.{Identifier(key)}"
        if column in record_columns:
            values[column] = t"coalesce({values[column]}, {column})"
            # A key with an escape can be this key too.
            has_null = build_search(text, rf'(?iu)"(?:{escape_regex(key)}|[^"\\]*+(?:\\.[^"\\]*+)++)"\s*+:\s*+null')
            overrides.append(build_if(t"{column} IS NOT NULL", has_null, False))
    may_override = build_if(t"contains({text}, 'null')", build_or(overrides) or False, False)
    array = build_case([(t"{REASON} IS NOT NULL", None), (may_override, request_exact_plan())], EXPLODED_ARRAY)
    is_missing = build_or(t"{values[field.column]} IS NULL" for field in plan.fields if field.required) or False
    failure = build_if(t"_index_ IS NOT NULL AND {is_missing}", request_exact_plan())
    inputs = {column: t"{column}" for column in (*record_columns, *carried)}
    inputs[RAW_VALUE] = build_if(t"{REASON} IS NOT NULL", RAW_VALUE)
    outputs = {
        **{field.column: values[field.column] for field in plan.fields},
        **{column: t"{column}" for column in carried},
        ELEMENT_INDEX: t"coalesce(_index_, 0)",
        IS_SKIPPED: t"_index_ IS NULL AND {REASON} IS NULL",
        COLUMN_ERRORS: t"CAST({failure} AS {COLUMN_ERRORS.type})",
    }
    return _select_elements(records, inputs, array, outputs)


def _select_elements(
    records: Relation, inputs: Mapping[Column, Template], array: Template, outputs: Mapping[Column, Template]
) -> Relation:
    """Select `outputs`, which can read `inputs`, and the `_index_` and the `_element_` of `array`."""
    query = (
        t"SELECT {_build_aliases(outputs)} "
        t"FROM (SELECT {_build_aliases(inputs)}, {array} AS _elements_ FROM {records.source}) "
        t"LATERAL VIEW OUTER posexplode(_elements_) elements AS _index_, _element_"
    )
    return records.with_query(query, outputs)


def _unnest_array(records: Relation, carried: list[Column], candidates: Mapping[Column, Column]) -> Relation:
    """Give each element as `value`. The generator copies each column for each element, so large ones are cleared."""
    reason = t"coalesce({REASON}, {_get_error(COLUMN_ERRORS, EXPLODED_ARRAY)})"
    inputs = {
        **{column: t"{column}" for column in carried},
        **{candidate: t"{column}" for column, candidate in candidates.items()},
        _RECORD_ERRORS: t"{COLUMN_ERRORS}",
        RAW_VALUE: build_if(t"{reason} IS NOT NULL", RAW_VALUE),
    }
    keys = build_transform(list_json_keys(t"_element_"), lambda key: t"lower({key})")
    outputs = {
        ELEMENT_INDEX: t"coalesce(_index_, 0)",
        IS_SKIPPED: t"_index_ IS NULL AND {REASON} IS NULL AND {_get_error(_RECORD_ERRORS, EXPLODED_ARRAY)} IS NULL",
        _ELEMENT_KEYS: build_if(t"contains(_element_, 'null')", keys),
        Column("value", DataType("binary")): encode_utf8(t"_element_"),
    }
    array = build_if(t"{reason} IS NULL", EXPLODED_ARRAY)
    return _select_elements(records, inputs, array, {**{column: t"{column}" for column in inputs}, **outputs})


def _merge_candidates(
    rows: Relation, plan: ExplodePlan, carried: list[Column], candidates: Mapping[Column, Column]
) -> Relation:
    """Take each column's value and error from the element or from the record, and then apply `required`."""
    element_fields = {field.column: field for field in plan.element_fields}
    conditions = {column: _is_in_element(field) for column, field in element_fields.items() if column in candidates}
    flags = {column: Identifier(f"{RESERVED_PREFIX}in_element_{index}") for index, column in enumerate(conditions)}

    def select_source(column: Column, from_element: object, from_record: object) -> Template:
        if column in flags:
            return build_if(flags[column], from_element, from_record)
        return t"{from_element if column in element_fields else from_record}"

    values, errors, failures = {}, {}, [t"{COLUMN_ERRORS} IS NOT NULL", t"{_RECORD_ERRORS} IS NOT NULL"]
    errors[EXPLODED_ARRAY] = array_error = _get_error(_RECORD_ERRORS, EXPLODED_ARRAY)
    for field in plan.fields:
        column, required_error = field.column, NULL_STRING
        values[column] = select_source(column, column, candidates.get(column))
        if field.required:
            is_missing, message = build_required_check(column, values[column])
            failures.append(is_missing)
            required_error = build_if(is_missing, message)
        error = select_source(column, _get_error(COLUMN_ERRORS, column), _get_error(_RECORD_ERRORS, column))
        inherited = build_if(t"{values[column]} IS NULL", array_error) if column in element_fields else NULL_STRING
        errors[column] = coalesce_strings([error, inherited, required_error])
    error_map = bind_value(build_error_map(errors), lambda entries: build_if(t"size({entries}) > 0", entries))
    outputs = {**values, **{column: t"{column}" for column in carried}}
    outputs[COLUMN_ERRORS] = build_if(build_or(failures), error_map)
    generated = {flags[column].name: condition for column, condition in conditions.items()}
    source = add_generated_columns(rows.source, generated) if generated else rows.source
    return rows.with_query(t"SELECT {_build_aliases(outputs)} FROM {source}", outputs)


def _is_in_element(field: Field) -> Template:
    """Test whether the element has the key of `field`, with a valid, an invalid or a null value."""
    has_key = t"array_contains({_ELEMENT_KEYS}, lower({field.path[0]}))"
    return t"{field.column} IS NOT NULL OR {_get_error(COLUMN_ERRORS, field.column)} IS NOT NULL OR {has_key}"


def _get_error(errors: Column, column: Column) -> Template:
    return t"try_element_at({errors}, {column.name.lower()})"


def _build_aliases(expressions: Mapping[Column, Template]) -> list[Template]:
    return [t"{expression} AS {column}" for column, expression in expressions.items()]
