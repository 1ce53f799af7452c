"""Merges the changes of a change log into stored rows, column by column.

An entry is a row of `RowLayout.value_columns` with the struct ENTRY. A stored row expands to one entry for each element
of its HISTORY. Each column gets its value from the newest entry that supplies it, and entries that no longer affect the
row are discarded.
"""

from collections.abc import Sequence
from string.templatelib import Template

from ...formats.columns import ABSENT_COLUMNS, IS_EXCLUDED, IS_RETRACTION, SOURCE_POSITION, SOURCE_TABLE
from ...sql.expressions import build_array, build_case, build_if, build_tuple
from ...sql.relation import Relation
from ...sql.template import Identifier
from ...sql.types import RESERVED_PREFIX, Column
from .row_layout import (
    DELETE,
    DELETE_MARKER,
    ENTRY,
    EXCLUDED,
    FULL,
    HISTORY,
    IS_DELETE_ENTRY,
    IS_NEW,
    NEW_CHANGES,
    PARTIAL,
    POSITION,
    RECORD_TIME,
    ROW_NUMBER,
    TOMBSTONE,
    TRUNCATED,
    RowLayout,
    build_entry,
    build_name_array,
    contains_column,
)

CHANGE_COLUMNS = (IS_RETRACTION, ABSENT_COLUMNS, SOURCE_TABLE, SOURCE_POSITION)
"""The columns of the pipeline that `select_new_entries` reads."""

SORT_POSITION = Identifier(f"{RESERVED_PREFIX}sort_position")
SUPPLIED_COLUMNS = Identifier(f"{RESERVED_PREFIX}supplied")  # those for which the entry has the newest value
IS_LAST_OF_TABLE = Identifier(f"{RESERVED_PREFIX}is_last_of_table")  # the key's newest entry from its source table
NEWEST_TABLE = Identifier(f"{RESERVED_PREFIX}newest_table")  # the source table of the key's newest entry
# SORT_POSITION is stored, because the entry that raised it may be discarded. An estimate is not.
STORED_SOURCE_POSITION = build_if(t"{ENTRY}.source_position IS NOT NULL", SORT_POSITION)

_ESTIMATED_POSITION = Identifier(f"{RESERVED_PREFIX}estimate")
_IS_DUPLICATE = Identifier(f"{RESERVED_PREFIX}is_duplicate")


def get_entry_columns(layout: RowLayout) -> list[Column]:
    values = (Column(column.name, column.type.unbounded) for column in layout.value_columns)
    return [*values, Column(ENTRY.name, layout.entry_type), IS_NEW]


def select_new_entries(
    layout: RowLayout, rows: Relation, *, has_key_changes: bool, adjusts_times: bool = True
) -> Template:
    """Build the query for NEW_CHANGES."""
    is_partial = t"size({ABSENT_COLUMNS}) > 0"
    columns = build_if(is_partial, t"array_except({build_name_array(layout.payload_columns)}, {ABSENT_COLUMNS})")
    new_key = None
    if has_key_changes:
        update = build_tuple([build_tuple(layout.key_columns), POSITION, SOURCE_POSITION, columns])
        in_message = t"PARTITION BY {POSITION}.topic, {POSITION}.part, {POSITION}.pos ORDER BY {POSITION}.idx"
        is_pair = t"lead({POSITION}.idx) OVER ({in_message}) = {POSITION}.idx + 1"
        new_key = build_if(t"{IS_RETRACTION} AND {is_partial} AND {is_pair}", t"lead({update}) OVER ({in_message})")
    exclusions = [(IS_EXCLUDED, EXCLUDED)] * (IS_EXCLUDED in layout.extra_columns)
    entry = build_entry(
        layout.entry_type,
        rank=build_entry_rank(layout),
        position=POSITION,
        source_position=SOURCE_POSITION,
        source_table=SOURCE_TABLE,
        operation=build_case([(DELETE_MARKER, DELETE), *exclusions, (is_partial, PARTIAL)], FULL),
        columns=build_if(t"NOT {DELETE_MARKER}", columns),
        new_key=new_key,
        start_us=RECORD_TIME,
    )
    values = layout.erase_payload(layout.value_columns, DELETE_MARKER)  # a killed run leaves them in a staging table
    changes = layout.select_changes(rows, CHANGE_COLUMNS, adjusts_times=adjusts_times)
    return t"SELECT {values}, {entry} AS {ENTRY}, true AS {IS_NEW} FROM ({changes})"


def build_history(layout: RowLayout) -> Template:
    """Build a stored row's entries. Ledger format 1, another record format and the user write no HISTORY."""
    operation = build_if(DELETE_MARKER, DELETE, FULL)
    times = zip(("start_us", "end_us"), (t"unix_micros({column})" for column in layout.validity_columns), strict=False)
    values = {"rank": build_entry_rank(layout), "position": POSITION, "operation": operation, **dict(times)}
    entry = build_entry(layout.entry_type, None, **values)
    return t"coalesce({HISTORY}, array({entry}))"


def expand_rows(layout: RowLayout, stored_rows: Template) -> Template:
    return (
        t"SELECT {layout.value_columns}, {ENTRY}, false AS {IS_NEW} "
        t"FROM ({stored_rows}) LATERAL VIEW explode({build_history(layout)}) AS {ENTRY}"
    )


def union_new_entries(layout: RowLayout, stored_rows: Template) -> Template:
    return t"{expand_rows(layout, stored_rows)} UNION ALL SELECT * FROM {NEW_CHANGES}"


def add_sort_position(layout: RowLayout, entries: Template) -> Template:
    """Add SORT_POSITION, which orders Kafka partitions by source position, and each partition by offset.

    MySQL timestamps a change with its statement's start, so a later change of a row may have an earlier time.
    An entry therefore gets the greatest source position of its key up to its offset.
    """
    key, position, source_position = layout.key_columns, t"{ENTRY}.position", t"{ENTRY}.source_position"
    # An entry without a source position precedes exactly the entries that follow it in Kafka.
    estimate = build_if(
        t"{position} IS NOT NULL",
        t"coalesce({source_position}, min({source_position}) OVER (PARTITION BY {key} ORDER BY {position} DESC), "
        t"max({source_position}) OVER (PARTITION BY {key}))",
    )
    in_partition = t"PARTITION BY {key}, {position}.topic, {position}.part ORDER BY {position}"
    return (
        t"SELECT *, max({_ESTIMATED_POSITION}) OVER ({in_partition}) AS {SORT_POSITION} "
        t"FROM (SELECT *, {estimate} AS {_ESTIMATED_POSITION} FROM ({entries}))"
    )


def merge_entries(layout: RowLayout, entries: Template, checks: Sequence[tuple[Template, Template]]) -> Template:
    """Select `layout.columns` and DELETE_MARKER for each key.

    :param checks: conditions on a ranked entry, each with the expression that fails the statement
    """
    is_retained = (
        t"{ROW_NUMBER} = 1 OR size({SUPPLIED_COLUMNS}) > 0 OR {ENTRY}.new_key IS NOT NULL OR {IS_LAST_OF_TABLE}"
    )
    entry = build_entry(
        layout.entry_type,
        ENTRY,
        source_position=STORED_SOURCE_POSITION,
        columns=build_if(t"{ROW_NUMBER} = 1", t"{ENTRY}.columns", SUPPLIED_COLUMNS),
    )

    def select_value(column: Column) -> Template:
        if column in layout.key_columns:
            return t"{column}"
        if column in layout.order_columns:
            return t"min_by({build_if(t'{ENTRY}.operation != {TRUNCATED}', column)}, {ROW_NUMBER}) AS {column}"
        row_number = build_if(contains_column(SUPPLIED_COLUMNS, column), ROW_NUMBER)
        return t"min_by({build_if(t'NOT {IS_DELETE_ENTRY}', column)}, {row_number}) AS {column}"

    condition = build_case(checks, is_retained) if checks else is_retained
    return (
        t"SELECT {list(map(select_value, layout.value_columns))}, "
        t"min_by({ENTRY}.position, {ROW_NUMBER}) AS {POSITION}, "
        t"CAST(NULL AS {TOMBSTONE.type}) AS {TOMBSTONE}, collect_list({entry}) AS {HISTORY}, "
        t"min_by({IS_DELETE_ENTRY} OR {ENTRY}.operation = {EXCLUDED}, {ROW_NUMBER}) AS {DELETE_MARKER} "
        t"FROM (SELECT * FROM ({_rank_entries(layout, entries)}) WHERE {condition}) GROUP BY {layout.key_columns}"
    )


def _rank_entries(layout: RowLayout, entries: Template) -> Template:
    """Add ROW_NUMBER, SUPPLIED_COLUMNS, IS_LAST_OF_TABLE and NEWEST_TABLE."""
    key, origin, table = layout.key_columns, t"{ENTRY}.origin", t"{ENTRY}.source_table"
    sort_keys = (t"{ENTRY}.rank", SORT_POSITION, t"{ENTRY}.position", t"{origin} IS NULL", origin, IS_NEW)
    newest_first = t"PARTITION BY {key} ORDER BY {[t'({sort_key}) DESC' for sort_key in sort_keys]}"
    # A change replaces its stored copy, so that a corrected mapping applies.
    identity = build_tuple([t"{ENTRY}.position", origin])
    numbered_entries = (
        t"SELECT *, row_number() OVER ({newest_first}) AS {ROW_NUMBER}, "
        t"lag({identity}) OVER ({newest_first}) <=> {identity} AS {_IS_DUPLICATE} "
        t"FROM ({add_sort_position(layout, entries)})"
    )
    by_row_number = t"PARTITION BY {key} ORDER BY {ROW_NUMBER}"

    def get_name_if_supplied(column: Column) -> Template:
        row_number = build_if(contains_column(t"{ENTRY}.columns", column), ROW_NUMBER)
        return build_if(t"min({row_number}) OVER ({by_row_number}) = {ROW_NUMBER}", column.name.lower())

    names = t"CAST({build_array(map(get_name_if_supplied, layout.payload_columns))} AS ARRAY<STRING>)"
    return (
        t"SELECT *, array_except({names}, array(string(NULL))) AS {SUPPLIED_COLUMNS}, "
        t"first({table}) OVER ({by_row_number}) AS {NEWEST_TABLE}, "
        t"{table} IS NOT NULL AND row_number() OVER (PARTITION BY {key}, {table} ORDER BY {ROW_NUMBER}) = 1 "
        t"AS {IS_LAST_OF_TABLE} FROM ({numbered_entries}) WHERE NOT {_IS_DUPLICATE}"
    )


def build_entry_rank(layout: RowLayout) -> Template | None:
    return build_tuple(layout.order_columns) if layout.order_columns else None
