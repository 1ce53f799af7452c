"""The stages of a load. Each is a pure function from a `Relation` to a `Relation`.

Before `decode_records`, a relation has Kafka's columns. After it, a row has the decoded columns and those of
formats/columns.py: its Kafka coordinates, and a REASON if it is bad. Other reserved columns pass through.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from string.templatelib import Template

from ..formats import Decoder
from ..formats.columns import (
    COLUMN_ERRORS,
    ELEMENT_INDEX,
    EXPLODED_ARRAY,
    INDEX,
    IS_DUPLICATE,
    IS_EXCLUDED,
    IS_RETRACTION,
    IS_SKIPPED,
    IS_SPLIT,
    OFFSET,
    PARTITION,
    RAW_KEY,
    RAW_VALUE,
    REASON,
    TIMESTAMP,
    TOPIC,
)
from ..formats.failure import BAD_RECORD_PREFIX, build_failure
from ..sql.expressions import build_case, build_if, coalesce_strings
from ..sql.relation import Relation, add_generated_columns
from ..sql.template import Identifier, join_sql
from ..sql.types import RESERVED_PREFIX, Column, DataType, is_reserved
from .slice_expressions import KAFKA_COORDINATES

ELEMENTS_VIEW = Identifier("lindorm_kafka_elements")
_MAX_INLINE_LAYERS = 2  # a view costs a statement, and saves little analysis for so few
_COORDINATE_COLUMNS = dict(zip((TOPIC, PARTITION, OFFSET, TIMESTAMP), KAFKA_COORDINATES, strict=True))


type Stage = Callable[[Relation], Relation]


def apply_stages(rows: Relation, stages: Iterable[Stage]) -> Relation:
    return reduce(lambda previous, stage: stage(previous), stages, rows)


def split_records(records: Relation, split_expression: Template) -> Relation:
    """Produce one record for each element of a record that holds several rows or none.

    :param split_expression: an ARRAY<BINARY> over `value`, or NULL for a record that holds one row. An empty array
        and a NULL element each give one record with a NULL value, which is counted as skipped
    """
    if IS_SPLIT in records.columns:  # the route stage has split them
        return records
    unchanged = [column for column in records.columns if column.name != "value"]
    # The first generator evaluates the expression once. The second would copy a split record's value for each element.
    query = (
        t"SELECT {unchanged}, CASE WHEN _is_split_ THEN _element_ ELSE _unsplit_ END AS value, "
        t"coalesce(_index_, 0) AS {INDEX}, _is_split_ AS {IS_SPLIT} FROM ("
        t"SELECT *, _elements_ IS NOT NULL AS _is_split_, CASE WHEN _elements_ IS NULL THEN value END AS _unsplit_ "
        t"FROM {records.source} LATERAL VIEW OUTER explode(array({split_expression})) split AS _elements_"
        t") LATERAL VIEW OUTER posexplode(_elements_) elements AS _index_, _element_"
    )
    columns = [*unchanged, Column("value", DataType("binary")), INDEX, IS_SPLIT]
    return records.with_query(query, columns).as_view(ELEMENTS_VIEW)


def decode_records(
    records: Relation, decoder: Decoder, parser: Template | None = None, view_prefix: str = "lindorm_kafka_parsed"
) -> Relation:
    """Parse each record's value into typed columns. A record that cannot be decoded exactly gets a REASON.

    :param parser: the result of the format's `build_parser`, if it has one
    :param view_prefix: starts the names of the intermediate views. Two decoders in one query need different ones
    """
    if not decoder.plan.keeps_tombstones:
        records = records.filter_rows(t"value IS NOT NULL")
    if payload := decoder.plan.payload:
        original = {} if RAW_VALUE in records.columns else {RAW_VALUE: t"value"}
        records = records.with_columns({Column("value", DataType("binary")): payload, **original})
    layers = decoder.plan.layers
    if len(layers) > _MAX_INLINE_LAYERS:
        records, layers = records.add_layers(layers, view_prefix), ()
    source = reduce(add_generated_columns, layers, records.source)
    fields = {field.column: Identifier(f"f{index}") for index, field in enumerate(decoder.row_fields)}
    expressions = {
        **{column: t"{name}" for column, name in _COORDINATE_COLUMNS.items()},
        **{column: t"decoded.{name}" for column, name in fields.items()},
        INDEX: t"0",
        IS_SPLIT: t"false",
        RAW_KEY: t"key",
        RAW_VALUE: t"value",
        **{column: t"{column}" for column in records.columns if is_reserved(column.name)},
        REASON: t"coalesce({REASON}, decoded.reason)" if REASON in records.columns else t"decoded.reason",
    }
    outputs = [*fields.values(), Identifier("reason")]
    if decoder.defers_column_errors:
        outputs.append(Identifier("errors"))
        expressions[COLUMN_ERRORS] = t"decoded.errors"
        if COLUMN_ERRORS in records.columns:  # the values that a change log could not convert
            merged = t"map_concat(coalesce(decoded.errors, map()), {COLUMN_ERRORS})"
            expressions[COLUMN_ERRORS] = t"coalesce({merged}, decoded.errors)"
    # A projection is compiled, whereas a generator that contains a lambda is interpreted.
    query = (
        t"SELECT {[t'{expression} AS {column}' for column, expression in expressions.items()]} "
        t"FROM (SELECT *, {parser or decoder.plan.row} AS whole_row FROM {source}) whole_rows "
        t"LATERAL VIEW OUTER inline(array(whole_row)) decoded AS {outputs}"
    )
    return records.with_query(query, expressions)


def validate_rows(
    rows: Relation, checks: Sequence[tuple[Template, Template | str]], array_name: str | None = None
) -> Relation:
    """Give a REASON to each row that is not skipped, and has a column error or meets a condition of `checks`.

    :param checks: (condition, reason) pairs
    :param array_name: the path of `explode`, whose element the reason then names
    """
    reasons = [t"array_min(map_values({COLUMN_ERRORS}))"] if COLUMN_ERRORS in rows.columns else []
    if not (reasons := reasons + ([build_case(checks)] if checks else [])):
        return rows
    reason = coalesce_strings(reasons)
    if array_name:
        prefix = t"concat('element ', {ELEMENT_INDEX} + 1, ' of ', {array_name}, ': ')"
        array_error = t"try_element_at({COLUMN_ERRORS}, {EXPLODED_ARRAY.name})"
        reason = coalesce_strings([array_error, build_if(t"{reason} IS NOT NULL", t"concat({prefix}, {reason})")])
    reason = build_if(t"NOT {IS_SKIPPED}", reason) if IS_SKIPPED in rows.columns else reason
    name = f"{RESERVED_PREFIX}checked_reason"
    source = add_generated_columns(rows.source, {name: t"coalesce({REASON}, {reason})"})
    columns = tuple(column for column in rows.columns if column != COLUMN_ERRORS)
    return replace(rows, source=source, columns=columns).with_columns({REASON: t"{Identifier(name)}"})


def fail_on_bad_records(rows: Relation) -> Relation:
    """Fail the statement at the first bad record. As a filter, the check survives column pruning."""
    return rows.filter_rows(build_if(t"{REASON} IS NULL", True, build_failure(*build_rejection_message(_FULL_REASON))))


def drop_bad_records(rows: Relation) -> Relation:
    return rows.filter_rows(t"{REASON} IS NULL")


def drop_skipped_rows(rows: Relation) -> Relation:
    """Drop the duplicates too. An excluded row is skipped, but remains to delete its key's row."""
    is_kept = t"NOT {IS_SKIPPED}" + (t" OR {IS_EXCLUDED}" if IS_EXCLUDED in rows.columns else t"")
    conditions = {IS_SKIPPED: t"({is_kept})", IS_DUPLICATE: t"NOT {IS_DUPLICATE}"}
    marks = [condition for column, condition in conditions.items() if column in rows.columns]
    return rows.filter_rows(join_sql(marks, t" AND ")) if marks else rows


def drop_excluded_rows(rows: Relation) -> Relation:
    return rows.filter_rows(t"NOT {IS_EXCLUDED}") if IS_EXCLUDED in rows.columns else rows


def prepare_quarantine(rows: Relation) -> Relation:
    """Keep the raw bytes of bad records only, so that the rows are cheap to cache."""
    raw_columns = {column: build_if(t"{REASON} IS NOT NULL", column) for column in (RAW_KEY, RAW_VALUE)}
    return rows.with_columns({**raw_columns, REASON: _FULL_REASON})


def select_bad_records(rows: Relation) -> Relation:
    return rows.filter_rows(t"{REASON} IS NOT NULL")


def drop_retractions(rows: Relation) -> Relation:
    """Keep one row for each change. An update of the key also implies a delete, which is not counted."""
    return rows.filter_rows(t"NOT {IS_RETRACTION}") if IS_RETRACTION in rows.columns else rows


def restore_messages(rows: Relation, records: Relation) -> Relation:
    """Replace the RAW_VALUE of each change or exploded element with the value in `records` that contained it.

    Only the first row of an array gets it, since the size of all copies would be quadratic in the array's length.
    """
    indexes = [INDEX] if INDEX in records.columns else []
    keys, others = [TOPIC, PARTITION, OFFSET, *indexes], [column for column in rows.columns if column != RAW_VALUE]
    coordinates = [t"topic AS {TOPIC}, `partition` AS {PARTITION}, `offset` AS {OFFSET}", *indexes]
    is_first = t"{ELEMENT_INDEX} = min({ELEMENT_INDEX}) OVER (PARTITION BY {keys})"
    has_value = is_first if ELEMENT_INDEX in rows.columns else t"true"
    return rows.with_query(
        t"SELECT {others}, {build_if(t'_has_value_', t'_message_')} AS {RAW_VALUE} "
        t"FROM (SELECT {others}, {has_value} AS _has_value_ FROM {rows.source}) parts "
        t"JOIN (SELECT {coordinates}, value AS _message_ FROM {records.source}) messages USING ({keys})",
        [*others, RAW_VALUE],
    )


def select_output(
    rows: Relation, columns: Sequence[Column], computed: Mapping[Column, Template], hint: Template = t""
) -> Relation:
    """Select the table's `columns`, followed by `computed` columns such as the partition values."""
    items = [*columns, *(t"{expression} AS {column}" for column, expression in computed.items())]
    return rows.with_query(t"SELECT {hint} {items} FROM {rows.source}", [*columns, *computed])


def build_rejection_message(reason: Template) -> list[Template | str]:
    """Return the arguments of a concat() that describes a bad row."""
    return [BAD_RECORD_PREFIX, t"{TOPIC}", " partition ", t"{PARTITION}", " offset ", t"{OFFSET}", " is bad: ", reason]


_FULL_REASON = build_if(IS_SPLIT, t"concat('element ', {INDEX} + 1, ': ', {REASON})", REASON)
