"""Unnests the messages of a change log into a view like Kafka's, with one record for each changed row.

A message that changes no row of a selected table becomes one record with a NULL value, like a tombstone.
"""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial, reduce
from string.templatelib import Template
from typing import Any, Self

from ...arguments import WIRE_OPTIONS
from ...sql.expressions import (
    NULL_STRING,
    bind_value,
    build_array,
    build_case,
    build_if,
    build_lambda,
    build_struct,
    build_transform,
)
from ...sql.relation import Relation, add_generated_columns
from ...sql.session import SqlSession
from ...sql.template import Identifier
from ...sql.types import RESERVED_PREFIX, Column, is_reserved
from ..columns import (
    ABSENT_COLUMNS,
    CHANGE_FIELDS,
    CHANGE_MEMBERS,
    COLUMN_ERRORS,
    INDEX,
    IS_DELETE,
    IS_REMOVAL,
    IS_RETRACTION,
    REASON,
    SOURCE_POSITION,
    SOURCE_TABLE,
)
from ..fields import DecodeOptions, DecodeTarget, parse_options, resolve_fields
from ..json_text import list_json_keys, parse_json_object
from ..text import decode_utf8, encode_utf8, strip_byte_order_mark
from .change_fields import append_change_fields, build_moved_row, build_operation
from .converter import CONVERSION_OPTIONS, RowConverter, find_rejection_reasons
from .dialects import NULL_STRING_ARRAY, Action, Dialect, Message
from .message_pattern import MessageLayout
from .options import CHANGE_OPTIONS, ChangeOptions, replace_placeholders
from .regular_messages import IS_REGULAR, RegularMessages
from .renamed_members import add_alias_names, copy_renamed_members
from .wire import WireFormat, normalize_messages

CHANGES = Identifier("lindorm_kafka_changes")
# Columns of CHANGES that describe DDL messages. The pipeline does not read them.
CREATES_TABLE = Identifier(f"{RESERVED_PREFIX}creates")
TRUNCATES_TABLE = Identifier(f"{RESERVED_PREFIX}truncates")

_REGULAR_CHANGES = Identifier("lindorm_kafka_regular_changes")
_OPTIONS = (*CHANGE_OPTIONS, *CONVERSION_OPTIONS, *WIRE_OPTIONS)
_OLD_KEY_HEADER = "__debezium.oldkey"
# Debezium reports a changed key as a delete and an insert, and that insert may have placeholders.
_IS_PARTIAL_INSERT = t"_action_ != {Action.DELETE} AND NOT _partial_ AND _rows_ != _sent_"


class ChangeLog:
    """The validated configuration of a CDC format. `primary_key` and `order_by` are decoded columns of `target`.

    :param is_appended: each change becomes a row, including a truncation
    """

    def __init__(
        self,
        options: DecodeOptions,
        target: DecodeTarget,
        primary_key: Sequence[Column],
        order_by: Sequence[Column],
        session: SqlSession,
        *,
        is_appended: bool = False,
    ) -> None:
        fields = resolve_fields(options, target)
        format_options = parse_options("format_options", options.format_options or {}, _OPTIONS)
        wire = WireFormat.parse(options.format, format_options, options.open_registry)
        self.dialect, self.is_appended, self.session = wire.dialect, is_appended, session
        self.defers_column_errors = options.defers_column_errors
        self.options = ChangeOptions.from_options(format_options)
        source_fields = [field for field in fields if field.path[0] not in CHANGE_MEMBERS]
        self.converter = RowConverter(wire.dialect, source_fields, format_options)
        self.unrelated_tables: frozenset[str] = frozenset()
        """Without a selection, the source tables whose partition DDL is skipped."""
        self.ranking_fields = [field for field in fields if field.column in (*primary_key, *order_by)]
        """The fields of `primary_key` and `order_by`."""
        members = {field.column: str(field.path[0]).lower() for field in fields if not field.from_kafka}
        self.key_members = [members[column] for column in primary_key if column in members]
        self.aliases = target.aliases
        self.key_members += [name for names in self.aliases if set(names) & set(self.key_members) for name in names]
        self.row_members = {
            column.name.lower(): member for column, member in members.items() if member not in CHANGE_MEMBERS
        }
        """For each column that a row fills, its top-level member. Both are in lower case."""
        self.change_members = CHANGE_MEMBERS.keys() & members.values()
        """The members of the `change.*` sources that the load reads."""
        needs = {"table": bool(self.options.tables), "op": CHANGE_FIELDS["operation"] in self.change_members}
        self.wire = replace(wire, required_fields=tuple(name for name in needs if needs[name]))
        self.regular: RegularMessages | None = None

    @property
    def needs_headers(self) -> bool:
        return self.dialect.is_connect

    def with_layout(self, layout: MessageLayout) -> Self:
        change_log = copy(self)
        change_log.regular = RegularMessages(layout, self.converter, self.options, self.key_members, self.session)
        return change_log

    def with_unrelated_tables(self, tables: Iterable[str]) -> Self:
        change_log = copy(self)
        change_log.unrelated_tables = self.unrelated_tables.union(tables)
        return change_log


@dataclass(frozen=True, order=True)
class SourceSummary:
    """What the messages of one source table in one topic and slice contain."""

    topic: str
    table: str  # empty for messages that name no table
    slice_index: int
    is_selected: bool
    has_rows: bool
    has_truncations: bool
    has_partition_drops: bool
    has_key_changes: bool  # whether an update changes a key and omits columns
    has_incomplete_changes: bool  # whether a change omits columns or its source position
    has_unread_messages: bool  # in the result of `unnest_regular_changes`. The other fields are then invalid
    counts: tuple[int, ...] = ()  # the changes except retractions, those of them without a value, and the messages


def unnest_changes(records: Relation, change_log: ChangeLog) -> Relation:
    """Return the view CHANGES for the Kafka records in `records`. Each `value` is the JSON text of one row."""
    if change_log.regular:
        return add_irregular_changes(unnest_regular_changes(records, change_log), change_log)
    return _unnest_messages(normalize_records(records, change_log), change_log).as_view(CHANGES)


def unnest_regular_changes(records: Relation, change_log: ChangeLog) -> Relation:
    """Like `unnest_changes`, but an irregular message becomes one record for `add_irregular_changes`."""
    regular, aliases = change_log.regular, change_log.aliases
    assert regular
    reason = NULL_STRING if change_log.wire.is_plain else t"{REASON}"
    messages = normalize_records(records, change_log)
    messages = messages.add_layers(regular.build_layers(t"{reason} IS NULL"), "lindorm_kafka_regular")
    rows = (
        t"{messages.source} LATERAL VIEW OUTER posexplode({build_if(IS_REGULAR, t'_rows_')}) texts AS _number_, _text_"
    )
    layers, row = regular.convert_row(t"_text_")
    source = reduce(add_generated_columns, layers, rows)

    present = {name.lower() for name in regular.layout.names}
    present = present.union(*(names for names in aliases if present.intersection(names)))
    names = [name for name, member in change_log.row_members.items() if member not in present]
    absent = build_if(t"_partial_ AND _text_ IS NOT NULL", build_array(names)) if names else NULL_STRING_ARRAY
    row, operation = copy_renamed_members(row, aliases), build_operation(regular.message)
    values = {
        "_row_": append_change_fields(row, change_log.change_members, regular.message, operation, absent),
        "_index_": t"2 * _number_ + 1",
        "_absent_": absent,
        "_unread_value_": build_if(t"NOT {IS_REGULAR}", t"value"),
        "_unread_reason_": reason,
    }
    constants = t"false AS _retracts_, {NULL_STRING} AS _error_, true AS _ignored_"  # only DDL reads `_ignored_`
    source = t"(SELECT *, {constants} FROM {add_generated_columns(source, values)})"
    others = [t"false AS {CREATES_TABLE}", IS_REGULAR, t"_unread_value_", t"_unread_reason_"]
    is_parsed = bool(regular.converter or aliases)
    return _select_changes(replace(messages, source=source), change_log, others, is_parsed).as_view(_REGULAR_CHANGES)


def add_irregular_changes(regular_changes: Relation, change_log: ChangeLog) -> Relation:
    """Return the view CHANGES for the result of `unnest_regular_changes`."""
    columns = [column for column in regular_changes.columns if not is_reserved(column.name)]
    values = [t"_unread_value_ AS value" if column.name == "value" else column for column in columns]
    query = t"SELECT {values}, _unread_reason_ AS {REASON} FROM {regular_changes.source} WHERE NOT {IS_REGULAR}"
    others = _unnest_messages(regular_changes.with_query(query, columns), change_log)
    select_list = t"{others.columns}, _source_, {TRUNCATES_TABLE}, _drops_partition_, {CREATES_TABLE}, {IS_REGULAR}"
    return others.with_query(
        t"SELECT {select_list} FROM {regular_changes.source} WHERE {IS_REGULAR} UNION ALL {others.query}"
    ).as_view(CHANGES)


def normalize_records(records: Relation, change_log: ChangeLog, view_prefix: str = "lindorm_kafka_wire") -> Relation:
    return normalize_messages(records, change_log.wire, change_log.session, view_prefix)


def _unnest_messages(messages: Relation, change_log: ChangeLog) -> Relation:
    message, messages = change_log.dialect.parse_message(t"_message_"), parse_messages(messages, change_log)
    build_changes = _build_appended_changes if change_log.is_appended else _build_changes
    changes = build_if(t"_error_ IS NULL", build_changes(change_log, message))
    source = t"{messages.source} LATERAL VIEW OUTER inline({changes}) changes AS _row_, _index_, _retracts_, _absent_"
    others = [t"coalesce({message.creates_table}, false) AS {CREATES_TABLE}", t"true AS {IS_REGULAR}"]
    return _select_changes(replace(messages, source=source), change_log, others, True)


def _select_changes(changes: Relation, change_log: ChangeLog, others: Sequence[object], is_parsed: bool) -> Relation:
    """Select the columns of CHANGES and `others`. A row that `is_parsed` may contain rejections and INVALID_TEXT."""
    row = build_if(t"_error_ IS NULL", t"_row_", "{}")
    position = build_struct([("time_ms", t"_time_"), ("log_position", t"_position_")])
    rejections = find_rejection_reasons(t"_row_")
    change_columns = {
        INDEX: t"coalesce(_index_, 0)",
        IS_RETRACTION: t"_retracts_ <=> true",
        IS_DELETE: t"_retracts_ <=> true OR _action_ <=> {Action.DELETE}",
        ABSENT_COLUMNS: t"_absent_",
        SOURCE_TABLE: t"nullif(lower(_source_), '')",
        SOURCE_POSITION: build_if(t"_time_ IS NOT NULL OR _position_ IS NOT NULL", position),
        REASON: t"coalesce(_error_, array_min(map_values({rejections})))" if is_parsed else t"_error_",
    }
    if change_log.defers_column_errors and change_log.row_members:
        errors = bind_value(rejections, partial(_find_column_errors, change_log)) if is_parsed else None
        change_columns |= {REASON: t"_error_", COLUMN_ERRORS: t"CAST({errors} AS {COLUMN_ERRORS.type})"}
    if change_log.is_appended:
        del change_columns[IS_DELETE]
        change_columns |= {IS_RETRACTION: t"false", IS_REMOVAL: t"_retracts_ <=> true"}
        if checks := _list_ambiguity_checks(change_log):
            change_columns[REASON] = t"coalesce({change_columns[REASON]}, {build_case(checks)})"
    # Invalid UTF-8 is restored, so that the decoder rejects only a column that loads it.
    value = t"{encode_utf8(row) if is_parsed else t'binary(_row_)'} AS value"
    columns = [column for column in changes.columns if column != REASON]
    select_list = [
        *(value if column.name == "value" else column for column in columns),
        *(t"{expression} AS {column}" for column, expression in change_columns.items()),
        t"_source_",
        t"NOT _ignored_ AND _action_ <=> {Action.TRUNCATE} AS {TRUNCATES_TABLE}",
        t"_action_ <=> {Action.DROP_PARTITION} AND NOT _ignored_ AS _drops_partition_",
        *others,
    ]
    return changes.with_query(t"SELECT {select_list} FROM {changes.source}", [*columns, *change_columns])


def parse_messages(records: Relation, change_log: ChangeLog, view_prefix: str = "lindorm_kafka_messages") -> Relation:
    """Add the parts of each normalised message, such as `_root_`, its top-level members, and `_rows_`, its rows."""
    dialect, options = change_log.dialect, change_log.options
    message = dialect.parse_message(t"_message_")
    skipped_ddl = [] if options.applies_truncations else [Action.TRUNCATE, Action.DROP_PARTITION]
    is_skipped = t"coalesce(_action_ IN ({[Action.IGNORE, *skipped_ddl]}), false)"
    if tables := sorted(change_log.unrelated_tables):
        is_skipped += t" OR (_action_ <=> {Action.DROP_PARTITION} AND _source_ IN ({tables}))"
    has_rows = t"NOT _ignored_ AND NOT _action_ <=> {Action.TRUNCATE}"
    rows, old_rows = t"_sent_", message.old_rows
    if dialect.is_connect:
        rows = build_transform(rows, lambda row: replace_placeholders(row, options.placeholder))
        if records.has_column("headers") and not change_log.is_appended:
            old_rows = build_if(_IS_PARTIAL_INSERT, t"array({_read_old_key_header(dialect)})", old_rows)
    is_selected = options.build_selection(t"_source_")
    layers = [
        {"_root_": build_if(t"value IS NOT NULL", parse_json_object(strip_byte_order_mark(decode_utf8(t"value"))))},
        {"_message_": dialect.unwrap_envelope(t"_root_")},
        {
            "_action_": message.action,
            "_source_": message.source_table,
            "_partial_": message.may_be_partial,
            "_time_": message.source_time_ms,
        },
        {"_ignored_": t"value IS NULL OR {is_skipped} OR (_source_ != '' AND NOT {is_selected})"},
        {"_sent_": build_if(has_rows, message.rows), "_position_": build_if(t"NOT _ignored_", message.log_position)},
        {"_rows_": rows},
        {"_old_": build_if(has_rows, old_rows)},
        {"_error_": build_if(has_rows, _find_message_error(change_log))},
    ]
    return records.add_layers(layers, view_prefix)


def summarize_sources(
    changes: Relation, change_log: ChangeLog, slice_index: Template, hint: Template
) -> list[SourceSummary]:
    """Summarise the view `changes`, which must exist. `hint` limits the number of tasks."""
    is_valid = t"value IS NOT NULL AND {REASON} IS NULL"
    conditions = [
        change_log.options.build_selection(t"_source_"),
        is_valid,
        TRUNCATES_TABLE,
        t"_drops_partition_",
        t"{IS_RETRACTION} AND size({ABSENT_COLUMNS}) > 0",
        t"{is_valid} AND (size({ABSENT_COLUMNS}) > 0 OR {SOURCE_POSITION} IS NULL)",
        t"NOT {IS_REGULAR}",
    ]
    is_first = t"{INDEX} <= {0 if change_log.is_appended else 1}"  # even indexes are reserved for retractions
    counted = [t"NOT {IS_RETRACTION} AND {condition}" for condition in (t"true", t"value IS NULL", is_first)]
    rows = change_log.session.execute(
        t"SELECT topic, _source_, _slice_, {[t'count_if({condition})' for condition in (*conditions, *counted)]} "
        t"FROM (SELECT {hint} *, {slice_index} AS _slice_ FROM {changes.source}) GROUP BY topic, _source_, _slice_"
    )
    summaries = []
    for topic, table, index, *counts in rows:
        flags: list[Any] = [count > 0 for count in counts[: len(conditions)]]
        summaries.append(replace(SourceSummary(topic, table, index, *flags), counts=tuple(counts[len(conditions) :])))
    return sorted(summaries)


def _find_column_errors(change_log: ChangeLog, rejections: Template) -> Template:
    """Convert the result of `find_rejection_reasons` to a value of COLUMN_ERRORS."""
    by_member = t"transform_keys({rejections}, {build_lambda(lambda member, _: t'lower({member})')})"
    get_reason = build_lambda(lambda _, member: t"try_element_at({by_member}, {member})")
    has_reason = build_lambda(lambda _, reason: t"{reason} IS NOT NULL")
    reasons = t"transform_values(map({list(change_log.row_members.items())}), {get_reason})"
    return build_if(t"{rejections} IS NOT NULL", t"map_filter({reasons}, {has_reason})")


def _read_old_key_header(dialect: Dialect) -> Template:
    is_old_key = build_lambda(lambda header: t"{header}.key = {_OLD_KEY_HEADER}")
    header = t"string(try_element_at(filter(headers, {is_old_key}), -1).value)"
    return bind_value(parse_json_object(header), lambda root: t"to_json({dialect.unwrap_envelope(root)})")


def _find_message_error(change_log: ChangeLog) -> Template:
    dialect = change_log.dialect
    errors = [
        *change_log.wire.list_errors(),
        (
            t"_action_ = {Action.DROP_PARTITION}",
            "the source truncated, dropped or exchanged a partition, and the message does not identify its rows. "
            'format_options={"truncate": "skip"} keeps them. To remove them, also use DELETE on Iceberg, '
            "or load a new snapshot of the source into a new table",
        ),
        (t"_rows_ IS NULL OR exists(_rows_, one -> one IS NULL)", f"the message of {dialect.name} lacks its rows"),
        (
            t"{not change_log.is_appended} AND {_IS_PARTIAL_INSERT} AND try_element_at(_old_, 1) IS NULL",
            f"an insert has Debezium's placeholder for a large value, and no JSON header {_OLD_KEY_HEADER} "
            "identifies the row that has the value: set REPLICA IDENTITY FULL on the source table",
        ),
    ]
    return build_case(errors)


def _list_ambiguity_checks(change_log: ChangeLog) -> list[tuple[Template, str]]:
    """Reject the appended changes that a reader would misread, because the load reads no field that explains them."""
    checks = []
    if CHANGE_FIELDS["operation"] not in change_log.change_members:
        reason = "a delete or a truncation would look like an insert: add the column _change_operation STRING"
        checks.append((t"_retracts_", f"{reason}, or map change.operation in columns"))
    if change_log.dialect.is_connect and CHANGE_FIELDS["omitted"] not in change_log.change_members:
        unavailable = _find_absent_columns(change_log, t"_rows_[0]", t"_sent_[0]", t"NULL", t"false")
        reason = (
            "a column has Debezium's placeholder for a large value, which would look like a NULL: add the column "
            "_change_omitted ARRAY<STRING>, or set REPLICA IDENTITY FULL on the source table"
        )
        checks.append((t"NOT _retracts_ AND _rows_ != _sent_ AND size({unavailable}) > 0", reason))
    return checks


def _build_change(row: Template, index: Template, is_retraction: object, absent_columns: Template) -> Template:
    return build_struct([("text", row), ("index", index), ("retracts", is_retraction), ("absent", absent_columns)])


def _convert_row(change_log: ChangeLog, message: Message, change: Template, operation: Template) -> Template:
    """Build the JSON text that the decoder reads for `change`."""
    row = copy_renamed_members(change_log.converter.convert_row(t"{change}.text", t"_root_"), change_log.aliases)
    return append_change_fields(row, change_log.change_members, message, operation, t"{change}.absent")


def _build_appended_changes(change_log: ChangeLog, message: Message) -> Template:
    """Like `_build_changes`, but `retracts` marks a removal, and an update of a key is a delete and an insert."""
    is_truncation = t"_action_ = {Action.TRUNCATE} AND NOT _ignored_ AND ({message.creates_table}) IS NOT TRUE"
    operation, is_partial = build_operation(message), t"(_partial_ OR _action_ != {Action.UPSERT})"

    def build_row_changes(row: Template, index: Template) -> Template:
        old_row = t"try_element_at(_old_, {index} + 1)"
        absent = _find_absent_columns(change_log, row, t"_sent_[{index}]", old_row, is_partial)

        def list_changes(*pairs: tuple[Template, object], absent: Template = absent) -> Template:
            return build_array(
                build_struct([("text", text), ("operation", name), ("absent", absent)]) for text, name in pairs
            )

        def split_update(parts: Template) -> Template:
            new_operation = build_if(t"{parts}.moved IS NULL", operation, "insert")
            return list_changes((t"{parts}.moved", "delete"), (row, new_operation), absent=t"{parts}.absent")

        if change_log.dialect.is_connect:  # Debezium splits such an update itself
            return list_changes((row, operation))
        return bind_value(build_struct([("moved", build_moved_row(row, old_row)), ("absent", absent)]), split_update)

    def convert_change(change: Template, index: Template) -> Template:
        row = _convert_row(change_log, message, change, t"{change}.operation")
        return _build_change(row, index, t"{change}.operation IN ('delete', 'truncate')", t"{change}.absent")

    pairs = build_transform(build_if(is_truncation, build_array(["{}"]), t"_rows_"), build_row_changes)
    return build_transform(t"filter(flatten({pairs}), change -> change.text IS NOT NULL)", convert_change)


def _build_changes(change_log: ChangeLog, message: Message) -> Template:
    """Build the array of a message's changes. An update of a key gives a retraction, followed by the new row."""

    def build_row_changes(row: Template, index: Template) -> Template:
        old_row = t"try_element_at(_old_, {index} + 1)"

        def build_pair(absent_columns: Template) -> Template:
            retracted_row = _build_retracted_row(row, old_row, change_log.key_members)
            retraction = _build_change(retracted_row, t"2 * {index}", True, absent_columns)
            return t"array({retraction}, {_build_change(row, t'2 * {index} + 1', False, absent_columns)})"

        return bind_value(_find_absent_columns(change_log, row, t"_sent_[{index}]", old_row), build_pair)

    def convert_change(change: Template) -> Template:
        row = _convert_row(change_log, message, change, build_operation(message))
        return _build_change(row, t"{change}.index", t"{change}.retracts", t"{change}.absent")

    pairs = build_transform(t"_rows_", build_row_changes)
    return build_transform(t"filter(flatten({pairs}), change -> change.text IS NOT NULL)", convert_change)


def _find_absent_columns(
    change_log: ChangeLog, row: Template, sent_row: Template, old_row: Template, is_partial: Template = t"_partial_"
) -> Template:
    """Return the names of the columns that a change omits. `sent_row` is `row` with its placeholders."""
    if not change_log.row_members:
        return NULL_STRING_ARRAY
    columns = build_array(
        build_struct([("name", name), ("member", member)]) for name, member in change_log.row_members.items()
    )

    def select_names(members: Template, *, is_member: bool) -> Template:
        """`members` is an array of names."""

        def filter_columns(keys: Template) -> Template:
            negation = t"" if is_member else t"NOT "
            matches = build_lambda(lambda column: t"{negation}array_contains({keys}, {column}.member)")
            return t"filter({columns}, {matches}).name"

        names = build_transform(members, lambda key: t"lower({key})")
        return bind_value(add_alias_names(names, change_log.aliases), filter_columns)

    def find_placeholders(members: Template) -> Template:
        differs = build_lambda(lambda name, text: t"NOT {text} <=> try_element_at({members}, {name})")
        return t"map_keys(map_filter({parse_json_object(sent_row)}, {differs}))"

    if not change_log.dialect.is_connect:
        # With output_nulls=false, Maxwell sends a column that became NULL only in `old`.
        names = t"concat({list_json_keys(row)}, coalesce({list_json_keys(old_row)}, array()))"
        return build_if(is_partial, select_names(names, is_member=False))
    members, known_members = parse_json_object(row), list_json_keys(row)
    if change_log.is_appended:  # except for MySQL, which has no schemas, a before image has null for an unknown value
        schema = change_log.dialect.parse_message(t"_message_").name_parts["schema"]
        is_known = build_lambda(
            lambda _, text: t"{text} IS NOT NULL OR _action_ != {Action.DELETE} OR {schema} IS NULL"
        )
        known_members = t"map_keys(map_filter({members}, {is_known}))"
    omitted = build_if(is_partial, select_names(known_members, is_member=False), t"array()")
    unavailable = select_names(bind_value(members, find_placeholders), is_member=True)
    return t"array_union({omitted}, {build_if(t'{row} != {sent_row}', unavailable, t'array()')})"


def _build_retracted_row(row: Template, old_row: Template, key_members: Sequence[str]) -> Template:
    """Return `row` with its old key, or NULL if the key is unchanged.

    The other values are the new ones, so that the retraction is valid exactly when the new row is.
    """

    def compare_keys(old_key: Template) -> Template:
        def replace_key(members: Template) -> Template:
            # A row without its key is bad, and must not delete anything.
            differs = build_lambda(lambda name, text: t"{text} != try_element_at({members}, {name})")
            return build_if(t"size(map_filter({old_key}, {differs})) > 0", t"to_json(map_concat({members}, {old_key}))")

        return build_if(t"size({old_key}) > 0", bind_value(parse_json_object(row), replace_key))

    keys = build_array(key_members or [""])
    is_key = build_lambda(lambda name, text: t"array_contains({keys}, lower({name})) AND {text} IS NOT NULL")
    old_key = t"map_filter({parse_json_object(old_row)}, {is_key})"
    return build_if(t"{old_row} IS NOT NULL", bind_value(old_key, compare_keys))
