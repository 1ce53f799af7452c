"""Builds the queries that apply a change log's entries, key changes and truncations to the stored rows."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, replace
from string.templatelib import Template

from ...errors import InvalidMappingError, LimitExceededError, StatementError
from ...formats.cdc import CHANGES, ChangeLog
from ...formats.cdc.change_log import CREATES_TABLE, TRUNCATES_TABLE
from ...formats.cdc.dialects import Dialect
from ...formats.cdc.options import ChangeOptions
from ...formats.columns import SOURCE_POSITION, SOURCE_TABLE
from ...formats.failure import build_failure
from ...ledger import SliceEntry
from ...ledger.upsert_state import Truncation, UpsertState
from ...pipeline.mapping import ColumnMapping
from ...pipeline.slice_expressions import KAFKA_COORDINATES, build_arrival_time, build_slice_index
from ...session.diagnosis import BAD_VALUE_TAGS
from ...sql.expressions import (
    NULL_STRING,
    bind_value,
    build_array,
    build_case,
    build_if,
    build_lambda,
    build_or,
    build_struct,
)
from ...sql.session import SqlSession
from ...sql.template import Identifier, join_sql
from ...sql.types import RESERVED_PREFIX
from .change_history import (
    IS_LAST_OF_TABLE,
    NEWEST_TABLE,
    SORT_POSITION,
    STORED_SOURCE_POSITION,
    SUPPLIED_COLUMNS,
    add_sort_position,
    build_history,
    expand_rows,
    merge_entries,
    union_new_entries,
)
from .column_rules import ColumnRules
from .newest_entries import WholeRowChanges
from .protocols import UpsertQueries
from .row_layout import (
    DELETE_MARKER,
    ENTRY,
    EXCLUDED,
    HISTORY,
    IS_DELETE_ENTRY,
    IS_NEW,
    NEW_CHANGES,
    PARTIAL,
    ROW_NUMBER,
    TRUNCATED,
    RowLayout,
    build_entry,
    build_name_array,
    contains_column,
)
from .row_versions import TRUNCATIONS, VersionQuery

_COLLISION_PREFIX, _TRUNCATION_PREFIX = "The source tables", "The source truncated"
_START_TAG, _END_TAG = BAD_VALUE_TAGS
# An error may also echo the statement, where the start tag and the message are separate literals.
_CHECK_FAILURE = re.compile(rf"(?s){_START_TAG}((?:{_COLLISION_PREFIX}|{_TRUNCATION_PREFIX}).*?){_END_TAG}")

MAX_CHAIN_LENGTH = 32
_NEXT_DELETE = Identifier(f"{RESERVED_PREFIX}next_delete")
_IS_REDELIVERED = Identifier(f"{RESERVED_PREFIX}is_redelivered")

_TRUNCATION_TYPE = (
    t"STRUCT<source_table: STRING, topic: STRING, part: INT, pos: BIGINT, slice_start_ms: BIGINT, "
    t"slice_end_ms: BIGINT, kafka_time_ms: BIGINT, source_time_ms: BIGINT, log_position: STRING, "
    t"is_create: BOOLEAN, is_applied: BOOLEAN>"
)


def build_upsert_queries(
    session: SqlSession,
    layout: RowLayout,
    change_log: ChangeLog,
    state: UpsertState,
    new_truncations: Sequence[Truncation],
    rules: ColumnRules,
    stored_rows: Template,
    whole_rows: WholeRowChanges | None = None,
) -> UpsertQueries:
    """Apply the entries in NEW_CHANGES to `stored_rows`, a query for `layout.columns` and DELETE_MARKER."""
    options = change_log.options
    truncations = state.truncations if options.applies_truncations else ()
    default_table = _get_default_table(options, state)

    def is_emptied(entry: Template) -> Template:
        return is_truncated(entry, truncations, default_table) if truncations else t"false"

    def truncate_entries(entries: Template) -> Template:
        if not truncations:
            return entries
        truncated = build_entry(layout.entry_type, ENTRY, rank=None, operation=TRUNCATED, columns=None, new_key=None)
        entry = build_if(is_emptied(t"{ENTRY}"), truncated, ENTRY)
        return t"SELECT {layout.value_columns}, {entry} AS {ENTRY}, {IS_NEW} FROM ({entries})"

    if whole_rows and not (state.has_key_changes or rules.rewrites_rows or new_truncations):
        entries = t"{expand_rows(layout, layout.join_keys(stored_rows, t'SEMI'))} UNION ALL {whole_rows.entries}"
        changed_rows = whole_rows.merge_entries(layout, rules.apply_rules(entries), is_emptied)
        return UpsertQueries(changed_rows, layout.join_keys(stored_rows, t"ANTI"))

    keys, copies = t"{NEW_CHANGES}", []
    if state.has_key_changes:
        old_keys = t"SELECT * FROM ({stored_rows}) WHERE exists({HISTORY}, entry -> entry.new_key IS NOT NULL)"
        deletes = t"SELECT * FROM ({truncate_entries(union_new_entries(layout, old_keys))}) WHERE {IS_DELETE_ENTRY}"
        entries = truncate_entries(rules.apply_rules(union_new_entries(layout, layout.join_keys(stored_rows, t"SEMI"))))
        if copies := find_copied_entries(session, layout, change_log.dialect, entries, deletes):
            keys = t"({_union_all([t'SELECT * FROM {NEW_CHANGES}', *copies])})"

    candidates, truncated_entries = stored_rows, []
    # Every run applies the ledger's truncations to its own changes, so only a new one can affect other rows.
    if rules.rewrites_rows:
        candidates, truncated_entries = t"SELECT * FROM ({stored_rows}) WHERE false", [expand_rows(layout, stored_rows)]
    elif new_truncations:
        table = NULL_STRING if is_sharded(options, state) else default_table  # the checks must see unknown tables
        is_deleted = build_lambda(lambda entry: is_truncated(entry, truncations, table))
        is_affected = t"exists({build_history(layout)}, {is_deleted})"
        candidates = t"SELECT * FROM ({stored_rows}) WHERE NOT {is_affected}"
        truncated_entries = [expand_rows(layout, t"SELECT * FROM ({stored_rows}) WHERE {is_affected}")]
    entries = _union_all([union_new_entries(layout, layout.join_keys(candidates, t"SEMI", keys)), *truncated_entries])
    is_live = t"NOT {IS_DELETE_ENTRY}"
    is_visible = t"{is_live} AND ({ROW_NUMBER} = 1 OR size({SUPPLIED_COLUMNS}) > 0)"
    checks = _build_checks(layout, options, state, new_truncations, is_live, is_visible)
    return UpsertQueries(
        changed_rows=merge_entries(layout, _union_all([truncate_entries(rules.apply_rules(entries)), *copies]), checks),
        unchanged_rows=layout.join_keys(candidates, t"ANTI", keys),
    )


def build_version_queries(
    session: SqlSession,
    layout: RowLayout,
    change_log: ChangeLog,
    state: UpsertState,
    new_truncations: Sequence[Truncation],
    rules: ColumnRules,
    stored_rows: Template,
) -> UpsertQueries:
    """Like `build_upsert_queries`, for mode="history"."""
    options, new_entries, copies = change_log.options, t"SELECT * FROM {NEW_CHANGES}", []
    if state.has_key_changes:
        markers = t"SELECT * FROM ({stored_rows}) WHERE {DELETE_MARKER}"
        deletes = t"SELECT * FROM ({union_new_entries(layout, markers)}) WHERE {IS_DELETE_ENTRY}"
        entries = rules.apply_rules(union_new_entries(layout, layout.join_keys(stored_rows, t"SEMI")))
        copies = find_copied_entries(session, layout, change_log.dialect, entries, deletes, markers)
    changed = [new_entries, *copies, *([select_source_rows(stored_rows, new_truncations)] if new_truncations else [])]
    changed += [stored_rows] * rules.rewrites_rows
    keys = t"({_union_all(t'SELECT {layout.key_columns} FROM ({rows})' for rows in changed)})"

    query = VersionQuery(layout, is_change_log=True, apply_rules=rules.apply_rules)
    if options.applies_truncations and state.truncations:
        query = replace(
            query, truncations=_summarize_truncations(state.truncations, _get_default_table(options, state))
        )
    if is_sharded(options, state):
        table, by_key = t"{ENTRY}.source_table", t"PARTITION BY {layout.key_columns}"
        is_live = t"NOT {IS_DELETE_ENTRY}" + (t" AND {TRUNCATIONS}.total = 0" if query.truncations else t"")
        is_open = t"{IS_LAST_OF_TABLE} AND {NEWEST_TABLE} IS NULL AND {ENTRY}.end_us IS NULL"
        inputs = {
            NEWEST_TABLE: t"first({table}) OVER ({by_key} ORDER BY {ROW_NUMBER} DESC)",
            IS_LAST_OF_TABLE: t"{ROW_NUMBER} = max({ROW_NUMBER}) OVER ({by_key}, {table})",
        }
        checks = _build_checks(layout, options, state, new_truncations, is_live, is_open)
        query = replace(query, checks=checks, check_inputs=inputs)
    return UpsertQueries(
        changed_rows=query.select_rows(
            layout.join_keys(stored_rows, t"SEMI", keys), rules.apply_rules(new_entries), copies
        ),
        unchanged_rows=layout.join_keys(stored_rows, t"ANTI", keys),
    )


def select_source_rows(stored_rows: Template, truncations: Sequence[Truncation]) -> Template:
    """Select the stored versions that may be from the source table of one of `truncations`."""
    tables = sorted({truncation.table for truncation in truncations})
    condition = "" in tables or t"coalesce({HISTORY}[0].source_table IN ({tables}), true)"
    return t"SELECT * FROM ({stored_rows}) WHERE {condition}"


def _summarize_truncations(truncations: Sequence[Truncation], default_table: Template) -> Template:
    """Compute TRUNCATIONS. A row that no load wrote precedes all of them, however often it is computed again."""
    log_position, seen = t"{ENTRY}.source_position.log_position", set()
    originals: list[Truncation] = []
    redelivered: list[Truncation] = []
    for item in truncations:
        identity = (item.table, item.topic, item.partition, item.source_time_ms, item.log_position)
        (redelivered if item.log_position and identity in seen else originals).append(replace(item, is_applied=False))
        seen.add(identity)
    following = t"filter({_build_truncation_array(originals)}, {_build_deletes_entry(t'{ENTRY}', default_table)})"
    if redelivered:  # they spare the changes that followed the original
        repeated = t"filter({_build_truncation_array(redelivered)}, {_build_deletes_entry(t'{ENTRY}', default_table)})"
        is_effective = build_lambda(lambda item: t"coalesce({log_position} <= {item}.log_position, true)")
        following = t"concat({following}, filter({repeated}, {is_effective}))"
    get_time = build_lambda(lambda item: t"coalesce({item}.source_time_ms, {item}.kafka_time_ms)")
    is_tie = build_lambda(lambda item: t"{item}.log_position <= {log_position}")
    return bind_value(
        following,
        lambda items: build_struct(
            [
                ("total", t"size({items})"),
                ("time_us", t"array_min(transform({items}, {get_time})) * 1000"),
                ("ties", t"size(filter({items}, {is_tie}))"),
            ]
        ),
    )


def is_sharded(options: ChangeOptions, state: UpsertState) -> bool:
    return options.selects_shards or len(state.known_tables) > 1


@contextmanager
def translate_check_failures(mapping: ColumnMapping) -> Iterator[None]:
    """Convert the failure of a check in `build_upsert_queries` to a non-retryable error."""
    try:
        yield
    except StatementError as error:
        if not (match := _CHECK_FAILURE.search(error.trace)):
            raise
        if match[1].startswith(_TRUNCATION_PREFIX):
            raise InvalidMappingError(
                f"{match[1]}.",
                "Run the earlier windows again, which records the source table of each row, and then this one. "
                'Or keep that table\'s rows with format_options={"truncate": "skip"}. To remove them then, '
                "use DELETE on Iceberg, or load a new snapshot of the source into a new table.",
            ) from None
        key = json.dumps(["source_database", "source_table", *(column.name for column in mapping.primary_key)])
        raise InvalidMappingError(
            f"{match[1]}, so one would replace the other in {mapping.target.table}.",
            "Add the shard to the key: load into a new table that has the STRING columns source_database and "
            'source_table, with columns={"source_database": "change.database", "source_table": "change.table"} '
            f"and primary_key={key}. If the row moved, first load the window that has its delete. "
            'If both are the same row, as after a rename, set format_options={"shared_keys": "merge"}.',
        ) from None


def _build_checks(
    layout: RowLayout,
    options: ChangeOptions,
    state: UpsertState,
    new_truncations: Sequence[Truncation],
    is_live: Template,
    is_visible: Template,
) -> list[tuple[Template, Template]]:
    """`is_live` holds for an entry that leaves a row in the source, and `is_visible` if the table shows it."""
    table, checks = t"{ENTRY}.source_table", []
    if not options.allows_shared_keys:
        key_values = (t"{column.name + '='}, string({column})" for column in layout.mapping.primary_key)
        key = join_sql(key_values, t", ', ', ")
        failure = build_failure(
            f"{_COLLISION_PREFIX} ", table, " and ", t"{NEWEST_TABLE}", " both have a row with ", key
        )
        checks.append((t"{IS_LAST_OF_TABLE} AND {is_live} AND {table} != {NEWEST_TABLE}", failure))
    # A new shard has no earlier rows. Without a selection, a topic may also have the DDL of unrelated tables.
    truncations = [truncation for truncation in new_truncations if not truncation.is_create]
    if not options.tables:
        truncations = [truncation for truncation in truncations if truncation.table in state.known_tables]
    if truncations and is_sharded(options, state):
        failure = build_failure(
            f"{_TRUNCATION_PREFIX} or dropped {truncations[0].table}, which is one of several selected tables, "
            f"and {layout.mapping.target.table} has rows whose source table is not recorded"
        )
        may_be_deleted = is_truncated(t"{ENTRY}", truncations, NULL_STRING)
        checks.append((t"{table} IS NULL AND {is_visible} AND {may_be_deleted}", failure))
    return checks


def _get_default_table(options: ChangeOptions, state: UpsertState) -> Template:
    """Return the source table of rows that have none recorded: NULL matches any table, and '' matches none."""
    if is_sharded(options, state):
        return t"''"
    if state.known_tables:
        return t"{min(state.known_tables)}"
    return NULL_STRING if options.selects_one_table else t"''"


def _union_all(queries: Iterable[Template]) -> Template:
    return join_sql(queries, t" UNION ALL ")


def find_copied_entries(
    session: SqlSession,
    layout: RowLayout,
    dialect: Dialect,
    entries: Template,
    deletes: Template,
    stored_copies: Template | None = None,
) -> list[Template]:
    """Return one query for each step along the chains of key changes that start at `entries`.

    :param deletes: selects at least the delete entries of each changed key
    :param stored_copies: with mode="history", the stored rows at which a chain ends, unless its entry is new
    """
    steps: list[Template] = []
    for _ in range(MAX_CHAIN_LENGTH + 1):
        entries = _copy_entries(layout, dialect, t"{entries} UNION ALL {deletes}")
        if stored_copies:
            copy, stored = t"new.{ENTRY}", t"old.{HISTORY}[0]"
            entries = (
                t"SELECT * FROM ({entries}) new LEFT ANTI JOIN ({stored_copies}) old ON {layout.join_condition} "
                t"AND {copy}.position = {stored}.position AND {copy}.origins = {stored}.origins AND NOT new.{IS_NEW}"
            )
        if not session.execute(t"SELECT 1 FROM ({entries}) LIMIT 1"):
            return steps
        steps.append(entries)
    raise LimitExceededError(
        f"The key of one row of {layout.mapping.target.table} changes more than {MAX_CHAIN_LENGTH} times in updates "
        "that omit columns.",
        "Load shorter windows, oldest first, or configure the source to send full row images.",
    )


def _copy_entries(layout: RowLayout, dialect: Dialect, entries: Template) -> Template:
    is_plain = t"{ENTRY}.new_key IS NULL"
    # Debezium also sends its own delete of the old key, at the same source position as the one with `new_key`.
    debezium_keys = [build_if(t"{SORT_POSITION}.log_position IS NOT NULL", is_plain)] if dialect.is_connect else []
    sort_keys = [t"{ENTRY}.rank", SORT_POSITION, *debezium_keys, t"{ENTRY}.position", is_plain]
    newest_first = t"PARTITION BY {layout.key_columns} ORDER BY {[t'({sort_key}) DESC' for sort_key in sort_keys]}"
    next_delete = t"last({build_if(IS_DELETE_ENTRY, ENTRY)}, true) OVER ({newest_first})"
    update, entries = t"{_NEXT_DELETE}.new_key", add_sort_position(layout, entries)
    if layout.validity_columns:  # a history keeps redelivered messages, whose deletes must not end a later row
        source, is_original = t"{ENTRY}.source_position", t"{ENTRY}.origin IS NULL"
        by_message = t"PARTITION BY {[*layout.key_columns, source, IS_DELETE_ENTRY, is_plain, is_original]}"
        is_repeat = t"{ENTRY}.position > min({ENTRY}.position) OVER ({by_message})"
        is_outdated = t"{source}.log_position < {SORT_POSITION}.log_position"
        marked = t"SELECT *, {is_original} AND {is_repeat} AND {is_outdated} AS {_IS_REDELIVERED} FROM ({entries})"
        entries = t"SELECT * FROM ({marked}) WHERE NOT coalesce({_IS_REDELIVERED}, false)"
    columns = t"array_except(coalesce({ENTRY}.columns, {build_name_array(layout.payload_columns)}), {update}.columns)"
    origin = build_struct([("source_position", STORED_SOURCE_POSITION), ("position", t"{ENTRY}.position")])
    entry = build_entry(
        layout.entry_type,
        ENTRY,
        rank=t"{_NEXT_DELETE}.rank",
        position=t"{update}.position",
        source_position=t"{update}.source_position",
        columns=columns,
        source_table=t"{_NEXT_DELETE}.source_table",
        origin=t"coalesce({ENTRY}.origin, {origin})",
        origins=t"concat(array({origin}), coalesce({ENTRY}.origins, array()))",
    )
    new_keys = {
        column: t"CAST({update}.key.f{index} AS {column.type.unbounded}) AS {column}"
        for index, column in enumerate(layout.key_columns)
    }
    # A column that the source lacks makes every key change partial. Its NULL need not be copied along a whole chain.
    has_value = [
        t"({contains_column(t'{ENTRY}.columns', column)} AND NOT {contains_column(t'{update}.columns', column)} "
        t"AND {column} IS NOT NULL)"
        for column in layout.payload_columns
    ]
    is_partial = t"{ENTRY}.operation IN ({PARTIAL}, {EXCLUDED})"
    is_needed = build_or([t"{ENTRY}.origin IS NULL", is_partial, *has_value])
    return (
        t"SELECT {[new_keys.get(column, column) for column in layout.value_columns]}, {entry} AS {ENTRY}, {IS_NEW} "
        t"FROM (SELECT *, {next_delete} AS {_NEXT_DELETE} FROM ({entries})) "
        t"WHERE NOT {IS_DELETE_ENTRY} AND {update} IS NOT NULL AND size({columns}) > 0 AND {is_needed}"
    )


def find_truncations(session: SqlSession, entries: Sequence[SliceEntry]) -> tuple[Truncation, ...]:
    """Return the truncations in the view CHANGES, which reads the slices `entries`."""
    rows = session.execute(
        t"SELECT {build_slice_index(entries, KAFKA_COORDINATES)}, coalesce({SOURCE_TABLE}, ''), "
        t"topic, `partition`, `offset`, {build_arrival_time(entries, KAFKA_COORDINATES)}, {SOURCE_POSITION}.*, "
        t"{CREATES_TABLE} FROM {CHANGES} WHERE {TRUNCATES_TABLE}"
    )
    windows = [entry.window for entry in entries]
    return tuple(
        Truncation(table, topic, partition, offset, windows[index].start_ms, windows[index].end_ms, *other_fields)
        for index, table, topic, partition, offset, *other_fields in rows
    )


def is_truncated(entry: Template, truncations: Sequence[Truncation], default_table: Template) -> Template:
    """Test whether one of `truncations` deletes `entry`.

    :param default_table: the source table of an entry that has none: NULL matches any table, and '' matches none
    """
    is_deleted = t"exists({_build_truncation_array(truncations)}, {_build_deletes_entry(entry, default_table)})"
    return t"({entry}.operation != {TRUNCATED} AND {is_deleted})"


def _build_truncation_array(truncations: Iterable[Truncation]) -> Template:
    structs = build_array(t"struct({astuple(truncation)})" for truncation in truncations)
    return t"CAST({structs} AS ARRAY<{_TRUNCATION_TYPE}>)"


def _build_deletes_entry(entry: Template, default_table: Template) -> Template:
    """Build a lambda that tests whether a truncation deletes `entry`."""

    def is_deleted_by(truncation: Template) -> Template:
        table = t"coalesce({entry}.source_table, {default_table}, {truncation}.source_table)"
        return t"{truncation}.source_table IN ({table}, '') AND {_is_earlier(entry, truncation)}"

    return build_lambda(is_deleted_by)


def _is_earlier(entry: Template, truncation: Template) -> Template:
    position, source = t"{entry}.position", t"{entry}.source_position"
    has_lower_offset = (
        t"{position}.time < {truncation}.slice_start_ms "
        t"OR ({position}.time < {truncation}.slice_end_ms AND {position}.pos < {truncation}.pos)"
    )
    comparisons = [
        (t"{position} IS NULL", t"NOT {truncation}.is_applied"),
        (t"{position}.topic = {truncation}.topic AND {position}.part = {truncation}.part", has_lower_offset),
        (t"{source}.time_ms != {truncation}.source_time_ms", t"{source}.time_ms < {truncation}.source_time_ms"),
        (t"{source}.log_position != {truncation}.log_position", t"{source}.log_position < {truncation}.log_position"),
    ]
    return build_case(comparisons, t"{position}.time < {truncation}.kafka_time_ms")
