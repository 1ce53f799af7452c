"""Merges entries by keeping the newest one of each key, with one shuffle.

That equals `merge_entries` if the newest entry supplies every column, and no other must be retained. Only the stored
rows can show an exception, so the statement checks each entry, and fails if `merge_entries` is needed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from string.templatelib import Template

from ...errors import StatementError
from ...formats.failure import build_failure
from ...pipeline.scan import MIN_PARALLEL_RECORDS
from ...session.diagnosis import BAD_VALUE_TAGS
from ...sql.expressions import build_if, build_struct, build_tuple
from ...sql.template import Identifier
from ...window import Window
from .change_history import NEWEST_TABLE, SORT_POSITION
from .row_layout import (
    DELETE,
    DELETE_MARKER,
    ENTRY,
    EXCLUDED,
    HISTORY,
    IS_NEW,
    POSITION,
    ROW_NUMBER,
    TOMBSTONE,
    TRUNCATED,
    RowLayout,
    build_entry,
)

_FAILURE = "A stored row needs a merge by column, which the load runs next"
_CHANGES_PER_TASK = 200_000
_POSITION_FIELDS = (t"_time_", t"_topic_", t"_part_", t"_pos_", t"_idx_")


@dataclass(frozen=True)
class WholeRowChanges:
    """New entries that supply every column.

    :param entries: like NEW_CHANGES, but a position may still have its record's own timestamp
    :param window: that of their slices
    """

    entries: Template
    window: Window
    change_count: int

    def merge_entries(
        self, layout: RowLayout, entries: Template, is_truncated: Callable[[Template], Template]
    ) -> Template:
        """Select `layout.columns` and DELETE_MARKER for each key. `is_truncated` tests an entry."""
        keys, rank = _list_keys(layout), t"_rank_"
        position = build_if(t"_time_ IS NOT NULL", t"CAST(struct({_POSITION_FIELDS}) AS {POSITION.type})")
        fields = {"position": position, "source_table": t"_table_", "operation": t"_operation_"}
        is_emptied = is_truncated(build_struct([*fields.items(), ("source_position", t"_source_")]))
        changes = {"_operation_": TRUNCATED, "_is_partial_": False, "_rank_": None}
        truncated = [
            t"{build_if(is_emptied, value, Identifier(name))} AS {Identifier(name)}" for name, value in changes.items()
        ]
        sort_keys = [*[rank] * bool(layout.order_columns), SORT_POSITION, *_POSITION_FIELDS, IS_NEW]
        newest_first = t"PARTITION BY {keys} ORDER BY {[t'{key} DESC' for key in sort_keys]}"
        ranked = (
            t"SELECT *, row_number() OVER ({newest_first}) AS {ROW_NUMBER}, "
            t"first(_table_) OVER ({newest_first}) AS {NEWEST_TABLE} "
            t"FROM (SELECT {keys}, _values_, {[SORT_POSITION, *_POSITION_FIELDS, IS_NEW]}, _table_, {truncated} "
            t"FROM ({self._order_partitions(layout, entries)}))"
        )
        needs_history = (
            t"({ROW_NUMBER} = 1 AND _is_partial_) OR NOT coalesce(_table_, {NEWEST_TABLE}) <=> {NEWEST_TABLE}"
        )
        is_newest = build_if(needs_history, build_failure(_FAILURE), t"{ROW_NUMBER} = 1")
        conditions = {
            **dict.fromkeys(layout.payload_columns, t"_operation_ NOT IN ({DELETE}, {TRUNCATED})"),
            **dict.fromkeys(layout.order_columns, t"_operation_ != {TRUNCATED}"),
        }
        outputs = {column: t"_values_.f{index}" for index, column in enumerate(layout.value_columns)}
        outputs |= {column: build_if(condition, outputs[column]) for column, condition in conditions.items()}
        outputs |= {column: t"{key}" for column, key in zip(layout.key_columns, keys, strict=True)}
        values = [t"{output} AS {column}" for column, output in outputs.items()]
        entry = build_entry(layout.entry_type, None, rank=rank, source_position=SORT_POSITION, **fields)
        return (
            t"SELECT {values}, {position} AS {POSITION}, CAST(NULL AS {TOMBSTONE.type}) AS {TOMBSTONE}, "
            t"array({entry}) AS {HISTORY}, _operation_ IN ({DELETE}, {TRUNCATED}, {EXCLUDED}) AS {DELETE_MARKER} "
            t"FROM ({ranked}) WHERE {is_newest}"
        )

    def _order_partitions(self, layout: RowLayout, entries: Template) -> Template:
        """Do the work of `RowLayout.select_changes` and `add_sort_position` with one sort.

        The values become one struct, which a sort copies as bytes. The entry becomes columns, since Spark 3.3 sorts
        once for each window function whose keys are expressions.
        """
        keys, time_ms, start_ms = _list_keys(layout), t"{ENTRY}.position.time", self.window.start_ms
        columns = {
            **{key.name: t"{column}" for key, column in zip(keys, layout.key_columns, strict=True)},
            "_values_": build_tuple(layout.value_columns),
            "_rank_": t"{ENTRY}.rank",
            "_own_time_": time_ms,
            "_era_": build_if(t"{time_ms} >= {start_ms} AND {time_ms} < {self.window.end_ms}", start_ms, time_ms),
            **{f"_{name}_": t"{ENTRY}.position.{Identifier(name)}" for name in ("topic", "part", "pos", "idx")},
            "_source_": t"{ENTRY}.source_position",
            "_table_": t"{ENTRY}.source_table",
            "_operation_": t"{ENTRY}.operation",
            "_is_partial_": t"{ENTRY}.columns IS NOT NULL",
        }
        needs_history = (
            t"{ENTRY}.new_key IS NOT NULL OR {ENTRY}.origin IS NOT NULL "
            t"OR ({ENTRY}.source_position IS NULL AND {ENTRY}.position IS NOT NULL)"
        )
        task_count = max(ceil(self.change_count / _CHANGES_PER_TASK), 1 + (self.change_count > MIN_PARALLEL_RECORDS))
        by_offset = t"PARTITION BY {keys}, _topic_, _part_ ORDER BY _era_, _pos_, _idx_"
        latest_ms = t"max({build_if(IS_NEW, t'_own_time_')}) OVER ({by_offset})"
        return (
            t"SELECT *, {build_if(IS_NEW, latest_ms, t'_own_time_')} AS _time_, "
            t"max(_source_) OVER ({by_offset}) AS {SORT_POSITION} "
            t"FROM (SELECT /*+ REPARTITION({task_count}, {keys}) */ {IS_NEW}, "
            t"{[t'{value} AS {Identifier(name)}' for name, value in columns.items()]} "
            t"FROM ({entries}) WHERE {build_if(needs_history, build_failure(_FAILURE), True)})"
        )


def _list_keys(layout: RowLayout) -> list[Identifier]:
    """The key columns are renamed, so that no name of the table can conflict with an intermediate one."""
    return [Identifier(f"_key{index}_") for index in range(len(layout.key_columns))]


def needs_column_merge(error: StatementError) -> bool:
    return BAD_VALUE_TAGS[0] + _FAILURE in error.trace
