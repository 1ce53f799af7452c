"""The columns that are stored with each row to order the changes of its key. Names and types are the stored format.

A change's position depends only on the changes of its slice, so slices can be applied in any order, and repeatedly.

HISTORY is an array of entries, one for each change of a change log that still affects the row:

| Field | Content |
|---|---|
| rank | The values of order_by |
| position | The position in Kafka. NULL for a row that no load wrote |
| source_position | The source's time and log position. NULL in a row that ledger format 1 stored |
| source_table | In lower case. NULL in a row that ledger format 1 stored |
| operation | One of the constants below |
| columns | The lower-case names of the columns that the change supplies, or NULL for all |
| new_key | In the delete that a partial update of the key implies: that update |
| origin | In an entry that was copied from the old key: the positions of the original change |

With mode="history", a stored row has exactly one entry, which also has these fields:

| Field | Content |
|---|---|
| element | The index in the array of `explode` |
| start_us | The record's event time or Kafka timestamp. In a row that no load wrote, its original valid_from |
| end_us | In a row that no load wrote, its original valid_to |
| origins | In a copied entry: the value of `origin` for each key that it has passed, newest first |
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from string.templatelib import Template
from typing import Self

from ...combinations import CHANGE_LOG_FORMATS
from ...formats.columns import (
    ELEMENT_INDEX,
    EVENT_TIME,
    INDEX,
    IS_DELETE,
    IS_EXCLUDED,
    OFFSET,
    PARTITION,
    SOURCE_POSITION,
    TIMESTAMP,
    TOPIC,
)
from ...ledger import SliceEntry
from ...pipeline import Pipeline
from ...pipeline.checks import RANK_TYPE, build_rank
from ...pipeline.mapping import ColumnMapping
from ...pipeline.slice_expressions import build_arrival_time
from ...sql.expressions import build_array, build_if, build_struct, build_tuple
from ...sql.relation import Relation
from ...sql.template import Identifier, join_sql
from ...sql.types import FLOATS, INTEGERS, RESERVED_PREFIX, STRING, Column, DataType, parse_type
from ...tables.validity import get_validity_columns

NEW_CHANGES = Identifier("lindorm_kafka_new_changes")  # the view of the changes that are being applied

POSITION = Column("lindorm_kafka_position", parse_type("struct<time:bigint,topic:string,part:int,pos:bigint,idx:int>"))
TOMBSTONE = Column("lindorm_kafka_tombstone", POSITION.type)  # the position of the key's newest tombstone
HISTORY = Identifier("lindorm_kafka_history")  # the entries of a change log that still affect the row
DELETE_MARKER = Column("lindorm_kafka_deleted", DataType("boolean"))

# Intermediate columns
IS_NEW = Column(f"{RESERVED_PREFIX}is_new", DataType("boolean"))
RECORD_TIME = Column(f"{RESERVED_PREFIX}record_time_us", DataType("bigint"))  # only with mode="history"
ROW_NUMBER = Identifier(f"{RESERVED_PREFIX}number")  # 1 for the newest change of a key

ENTRY = Identifier(f"{RESERVED_PREFIX}entry")
FULL, PARTIAL, DELETE, TRUNCATED = "full", "partial", "delete", "truncated"
EXCLUDED = "excluded"  # a change that `where` or `select` drops. It removes the row, but supplies its columns
IS_DELETE_ENTRY = t"{ENTRY}.operation IN ({DELETE}, {TRUNCATED})"

_NAME_ARRAY = parse_type("array<string>")
_ORIGIN_TYPE = f"struct<source_position:{SOURCE_POSITION.type.sql},position:{POSITION.type.sql}>"
_VERSION_FIELDS = parse_type(f"struct<element:int,start_us:bigint,end_us:bigint,origins:array<{_ORIGIN_TYPE}>>").fields


@dataclass(frozen=True)
class RowLayout:
    """The columns of a stored row."""

    table_columns: Sequence[Column]
    mapping: ColumnMapping
    not_null_columns: Collection[Column] = ()
    extra_columns: Sequence[Column] = ()
    """Those of IS_EXCLUDED and ELEMENT_INDEX that the pipeline's rows have. They are not stored."""
    partition_columns: Sequence[Column] = ()
    """The last of `table_columns`."""
    validity_columns: Sequence[Column] = ()
    """valid_from and valid_to, if the table keeps every version of a row. They are not in `value_columns`."""

    @classmethod
    def from_pipeline(cls, pipeline: Pipeline) -> Self:
        assert pipeline.mapping
        config = pipeline.config
        extra_columns = [IS_EXCLUDED] * bool(config.where or config.select) + [ELEMENT_INDEX] * bool(config.explode)
        # A snapshot's partition values are constants, which its committer adds.
        table = replace(pipeline.table, partition_columns=()) if config.is_snapshot else pipeline.table
        validity = get_validity_columns(config.mode, table)
        columns = [*table.columns, *validity, *table.partition_columns]
        return cls(
            columns, pipeline.mapping, pipeline.not_null_columns, extra_columns, table.partition_columns, validity
        )

    @cached_property
    def value_columns(self) -> list[Column]:
        filled = (column for column in self.table_columns if column not in self.validity_columns)
        return [*filled, *(Column(column.name, RANK_TYPE) for column in self.mapping.order_paths)]

    @cached_property
    def columns(self) -> list[Column]:
        """The stored columns, except DELETE_MARKER."""
        history = Column(HISTORY.name, DataType("array", arguments=(self.entry_type,)))
        return [*self.value_columns, *self.validity_columns, POSITION, TOMBSTONE, history]

    @cached_property
    def key_columns(self) -> list[Column]:
        """Sorted, because the order of `primary_key` is not pinned."""
        return sorted(set(self.mapping.primary_key), key=lambda column: column.name.lower())

    @cached_property
    def order_columns(self) -> list[Column]:
        by_name = {column.name: column for column in self.value_columns}
        return [by_name[column.name] for column in self.mapping.order_by]

    @cached_property
    def payload_columns(self) -> list[Column]:
        """The columns outside `primary_key` and `order_by`, which are NULL in a deleted row."""
        return [column for column in self.value_columns if column not in (*self.key_columns, *self.order_columns)]

    @cached_property
    def entry_type(self) -> DataType:
        entry_type = build_entry_type(self.key_columns, self.order_columns, POSITION.type)
        return replace(entry_type, fields=entry_type.fields + (_VERSION_FIELDS if self.validity_columns else ()))

    @property
    def join_condition(self) -> Template:
        """Equality of the keys in the relations `old` and `new`."""
        return join_sql((t"old.{column} = new.{column}" for column in self.key_columns), t" AND ")

    def compare_stored_order(self) -> Template | None:
        """Test that the row `new` is not older than the table's row `old`. None if that has no value of order_by."""
        if not (columns := list(takewhile(self.table_columns.__contains__, self.order_columns))):
            return None
        new, old = (build_tuple(t"{row}.{column}" for column in columns) for row in (t"new", t"old"))
        return t"{new} >= {old}"

    def join_keys(self, rows: Template, join_type: Template, keys: Identifier | Template = NEW_CHANGES) -> Template:
        """Select the rows of the query `rows` whose key is (SEMI) or is not (ANTI) in `keys`."""
        return t"SELECT * FROM ({rows}) old LEFT {join_type} JOIN {keys} new ON {self.join_condition}"

    def erase_payload(self, columns: Iterable[Column], is_deleted: Template | Column) -> list[Template | Column]:
        """Build a select list of `columns`, with NULL in the payload of a deleted row."""
        payload = set(self.payload_columns)
        return [
            t"{build_if(t'NOT ({is_deleted})', column)} AS {column}" if column in payload else column
            for column in columns
        ]

    def build_ordering_columns(self, entries: Sequence[SliceEntry]) -> dict[Column, Template]:
        """Compute the columns that `select_changes` needs from the decoded rows of `entries`."""
        position = t"struct({build_arrival_time(entries)}, {TOPIC}, {PARTITION}, {OFFSET}, {INDEX})"
        return {
            **{Column(column.name, RANK_TYPE): build_rank(column) for column in self.mapping.order_paths},
            POSITION: t"CAST({position} AS {POSITION.type})",
            DELETE_MARKER: t"{IS_DELETE}",
            **{column: t"{column}" for column in (*self.partition_columns, *self.extra_columns)},
            **({RECORD_TIME: self._build_record_time(entries)} if self.validity_columns else {}),
        }

    def _build_record_time(self, entries: Sequence[SliceEntry]) -> Template:
        """A Kafka timestamp is limited to its slice's end, because a future one would delay all later versions."""
        kafka_time = t"least(unix_millis({TIMESTAMP}), {build_arrival_time(entries)}) * 1000"
        has_event_time = (
            EVENT_TIME.name in self.mapping.columns and self.mapping.options.format not in CHANGE_LOG_FORMATS
        )
        return t"coalesce(unix_micros({EVENT_TIME}), {kafka_time})" if has_event_time else kafka_time

    def select_changes(
        self, rows: Relation, extra_columns: Sequence[Column] = (), *, adjusts_times: bool = True
    ) -> Template:
        """Select `rows` with positions that sort by offset within a Kafka partition.

        Timestamps may decrease within a slice, so each position gets the key's greatest timestamp up to its offset.
        Without `adjusts_times`, the caller must do that.
        """
        time_ms = (
            t"max({POSITION}.time) OVER (PARTITION BY {self.key_columns}, {POSITION}.topic, {POSITION}.part "
            t"ORDER BY {POSITION}.pos, {POSITION}.idx)"
        )
        position = t"struct({time_ms}, {POSITION}.topic, {POSITION}.part, {POSITION}.pos, {POSITION}.idx)"
        position = t"CAST({position} AS {POSITION.type})"
        padded, others = list(map(_pad_char, self.value_columns)), [DELETE_MARKER, *self.extra_columns, *extra_columns]
        others += [RECORD_TIME] * bool(self.validity_columns)
        return (
            t"SELECT {self.value_columns}, {position if adjusts_times else POSITION} AS {POSITION}, {others} "
            t"FROM (SELECT {padded}, {POSITION}, {others} FROM {rows.source})"
        )


def _pad_char(column: Column) -> Template | Column:
    """Pad a CHAR as the table does, so that a new key equals its stored copy."""
    return t"rpad({column}, {column.type.sizes[0]}, ' ') AS {column}" if column.type.name == "char" else column


def build_entry_type(key: Sequence[Column], order_by: Sequence[Column], position: DataType) -> DataType:
    source_position = SOURCE_POSITION.type
    return _build_struct_type(
        rank=_build_tuple_type(order_by) if order_by else DataType("int"),
        position=position,
        source_position=source_position,
        source_table=STRING,
        operation=STRING,
        columns=_NAME_ARRAY,
        new_key=_build_struct_type(
            key=_build_tuple_type(key), position=position, source_position=source_position, columns=_NAME_ARRAY
        ),
        origin=_build_struct_type(source_position=source_position, position=position),
    )


def build_entry(entry_type: DataType, base: Identifier | None = None, **values: object) -> Template:
    """Build an entry with `values`. Its other fields are those of the entry `base`, or NULL.

    A value for which `entry_type` has no field is ignored.
    """

    def get_value(field: Column) -> Template:
        if base and field.name not in values:
            return t"{base}.{field}"
        return t"CAST({values.get(field.name)} AS {field.type})"

    return build_struct((field.name, get_value(field)) for field in entry_type.fields)


def contains_column(names: Template | Identifier, column: Column) -> Template:
    """Test whether the array `names`, in which NULL means all columns, includes `column`."""
    return t"coalesce(array_contains({names}, {column.name.lower()}), true)"


def build_name_array(columns: Iterable[Column]) -> Template:
    return t"CAST({build_array(column.name.lower() for column in columns)} AS {_NAME_ARRAY})"


def _build_struct_type(**fields: DataType) -> DataType:
    return DataType("struct", fields=tuple(Column(name, data_type) for name, data_type in fields.items()))


def _build_tuple_type(columns: Sequence[Column]) -> DataType:
    return _build_struct_type(**{f"f{index}": _widen_type(column.type) for index, column in enumerate(columns)})


def _widen_type(data_type: DataType) -> DataType:
    """Return a type that stays the same when a user promotes the column, as Iceberg allows."""
    if data_type.name == "decimal":
        return DataType("decimal", (38, data_type.sizes[1]))
    if data_type.name in INTEGERS:
        return DataType("bigint")
    return DataType("double") if data_type.name in FLOATS else data_type.unbounded
