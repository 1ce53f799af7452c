"""The message layouts of Debezium, Canal and Maxwell, as SQL over the map of a message's members."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import partial
from string.templatelib import Template

from ...arguments import normalize_format
from ...sql.expressions import NULL_STRING, build_case, build_if, build_search
from ..json_text import parse_json_array, parse_json_object

NULL_STRING_ARRAY = t"CAST(NULL AS ARRAY<STRING>)"

_COMMENTS = r"(?:\s|/\*.*?\*/|(?:--|#)[^\n]*\n)*+"
_DROP_TEMPORARY = rf"(?is)^{_COMMENTS}drop\s+(?:/\*!\d*\s*)?temporary\b"
_TRUNCATE_OR_DROP = rf"(?is)^{_COMMENTS}(?:truncate|drop{_COMMENTS}table)\b"
# MySQL also logs a CREATE TABLE IF NOT EXISTS that did nothing.
_CREATE = rf"(?is)^{_COMMENTS}create\s+(?:or\s+replace\s+)?table\b(?!{_COMMENTS}if\s+not\s+exists\b)"
_DROP_PARTITION = rf"(?is)^{_COMMENTS}alter\s+table\s+\S+\s+(?:truncate|drop|exchange)\s+partition\b"

_MIN_EPOCH_MS = 10**11  # 1973 in milliseconds, and the year 5138 in seconds
_BINLOG_NUMBER = r"(\d+)(?::\d+)?$"
_BINLOG_OFFSET = r":(\d+)$"


type MemberPath = tuple[str, ...]
type MemberReader = Callable[[*MemberPath], Template]
"""Returns the text at a path in a message. The empty path gives the map of its members."""


class Action(StrEnum):
    UPSERT = auto()
    DELETE = auto()
    IGNORE = auto()
    TRUNCATE = auto()
    """Also DROP TABLE and CREATE TABLE."""
    DROP_PARTITION = auto()


@dataclass(frozen=True)
class Message:
    """The SQL expressions for the parts of a message."""

    event_type: Template
    action: Template  # an Action, or NULL if the message is not in the dialect
    name_parts: Mapping[str, Template]  # the database, schema and table, each of which may be NULL
    rows: Template
    old_rows: Template  # for each row of an update, the previous values of at least the changed members
    may_be_partial: Template  # whether a member that a row omits is unchanged, instead of NULL
    source_time_ms: Template
    log_position: Template  # text that sorts changes with equal `source_time_ms` in the source's order, or NULL
    creates_table: Template

    @property
    def source_table(self) -> Template:
        """database.table or database.schema.table, or an empty string if the message names no table."""
        return t"concat_ws('.', {list(self.name_parts.values())})"


@dataclass(frozen=True)
class RowMembers:
    """The names of the members in a message that changes rows."""

    event_type: str
    event_types: tuple[str, ...]  # its usual values. The first one is a delete
    rows: str
    old_rows: str
    types: str = ""  # outside any envelope
    has_arrays: bool = False  # whether `rows` and `old_rows` are arrays


@dataclass(frozen=True)
class Dialect:
    name: str
    build_message: Callable[[MemberReader], Message]
    members: RowMembers
    is_connect: bool = False  # Kafka Connect writes it, with an optional schema envelope and its own value encodings
    is_avro: bool = False  # `normalize_messages` converts it to JSON

    def parse_message(self, members: Template) -> Message:
        def read_member(*path: str) -> Template:
            text = get_member(members, path[0]) if path else members
            return t"get_json_object({text}, {'$.' + path[1]})" if path[1:] else text

        return self.build_message(read_member)

    def unwrap_envelope(self, root: Template) -> Template:
        payload = get_member(root, "payload")
        return build_if(t"{payload} IS NOT NULL", parse_json_object(payload), root) if self.is_connect else root


def get_member(members: Template, key: str) -> Template:
    return t"try_element_at({members}, {key})"


def has_only_members(members: Template, *keys: str) -> Template:
    return t"sort_array(map_keys({members})) = array({sorted(keys)})"


def _parse_debezium(read: MemberReader) -> Message:
    op, before, ddl, source = map(read, ("op", "before", "ddl", "source"))
    message, get_source = read(), partial(read, "source")
    keys = t"map_keys({message})"
    # These match the whole structure, since a flattened row that was mistaken for one of them would be lost.
    control_messages = [
        has_only_members(message, "ts_ms"),  # a heartbeat
        t"{has_only_members(message, 'schema', 'payload')} AND {read('payload')} IS NULL",  # a tombstone
        t"{_is_one_of(read('status'), 'begin', 'end')} AND array_contains({keys}, 'event_count')",
        t"{source} IS NOT NULL AND arrays_overlap({keys}, array('ddl', 'tableChanges'))",
    ]
    # A snapshot emits DROP and CREATE for tables that exist. Other connectors emit CREATE when they discover a table.
    is_executed = t"{get_source('table')} != '' AND coalesce({get_source('snapshot')}, 'false') = 'false'"
    is_created = t"{ddl} RLIKE {_CREATE} AND {_is_one_of(get_source('connector'), 'mysql', 'mariadb')}"
    is_emptied = t"({ddl} RLIKE {_TRUNCATE_OR_DROP} AND NOT {ddl} RLIKE {_DROP_TEMPORARY}) OR ({is_created})"
    actions = [
        (_is_one_of(op, "c", "r", "u"), Action.UPSERT),
        (_is_one_of(op, "d"), Action.DELETE),
        (_is_one_of(op, "t"), Action.TRUNCATE),
        (_is_one_of(op, "m"), Action.IGNORE),
        (t"{is_executed} AND ({is_emptied})", Action.TRUNCATE),
        (t"{is_executed} AND {ddl} RLIKE {_DROP_PARTITION}", Action.DROP_PARTITION),
        *((condition, Action.IGNORE) for condition in control_messages),
    ]
    binlog_number = t"regexp_extract({get_source('file')}, {_BINLOG_NUMBER}, 1)"
    log_positions = [
        _join_padded(binlog_number, get_source("pos"), get_source("row")),  # MySQL
        _join_padded(get_source("lsn")),  # PostgreSQL
        _join_padded(get_source("scn")),  # Oracle
        t"concat({get_source('commit_lsn')}, {get_source('change_lsn')})",  # SQL Server and Db2, of fixed width
    ]
    return Message(
        event_type=op,
        action=build_case(actions),
        name_parts={"database": get_source("db"), "schema": get_source("schema"), "table": get_source("table")},
        rows=t"array({build_if(_is_one_of(op, 'd'), before, read('after'))})",
        old_rows=build_if(_is_one_of(op, "u"), t"array({before})", NULL_STRING_ARRAY),
        may_be_partial=_is_one_of(op, "r", "u"),
        source_time_ms=_parse_epoch_ms(get_source("ts_ms")),
        log_position=t"coalesce({log_positions})",
        creates_table=is_created,
    )


def _parse_canal(read: MemberReader) -> Message:
    event_type, data, old, ddl, is_ddl = map(read, ("type", "data", "old", "sql", "isDdl"))
    has_type = partial(_is_one_of, event_type)
    # Alibaba's DTS gives every statement the type DDL. One that names no table is bad, since it could empty any.
    is_named = t"{read('table')} != ''"
    is_emptied = t"{has_type('ddl')} AND {ddl} RLIKE {_TRUNCATE_OR_DROP} AND NOT {ddl} RLIKE {_DROP_TEMPORARY}"
    actions = [
        (t"{has_type('truncate', 'erase')} AND NOT coalesce({ddl} RLIKE {_DROP_TEMPORARY}, false)", Action.TRUNCATE),
        (t"{has_type('create')} AND {ddl} RLIKE {_CREATE}", Action.TRUNCATE),
        (is_emptied, build_if(is_named, Action.TRUNCATE)),
        (t"{has_type('alter', 'ddl')} AND {ddl} RLIKE {_DROP_PARTITION}", Action.DROP_PARTITION),
        (t"{_is_one_of(is_ddl, 'true')} OR {has_type('ddl', 'query', 'mheartbeat')}", Action.IGNORE),
        (has_type("insert", "update", "init"), Action.UPSERT),
        (has_type("delete"), Action.DELETE),
    ]
    return Message(
        event_type=event_type,
        action=build_case(actions),
        name_parts=_get_mysql_name_parts(read),
        rows=parse_json_array(t"coalesce(nullif({data}, '[]'), {build_if(has_type('delete'), old)}, {data})"),
        old_rows=build_if(t"{has_type('update')} AND {old} IS NOT NULL", parse_json_array(old), NULL_STRING_ARRAY),
        may_be_partial=has_type("update"),
        source_time_ms=_parse_epoch_ms(read("es")),
        log_position=_join_padded(read("id")),  # the batch number; a flat message has no binlog position
        creates_table=has_type("create"),
    )


def _parse_maxwell(read: MemberReader) -> Message:
    event_type, position, ddl = map(read, ("type", "position", "sql"))
    has_type = partial(_is_one_of, event_type)
    control_types = "^(?:(?:table|database)-(?:create|alter|drop)|bootstrap-(?:start|complete))$"
    actions = [
        (has_type("insert", "update", "bootstrap-insert"), Action.UPSERT),
        (has_type("delete"), Action.DELETE),
        (has_type("table-create", "table-drop"), Action.TRUNCATE),
        (t"{has_type('table-alter')} AND {ddl} RLIKE {_DROP_PARTITION}", Action.DROP_PARTITION),
        (build_search(event_type, control_types), Action.IGNORE),
    ]
    binlog_position = [t"regexp_extract({position}, {pattern}, 1)" for pattern in (_BINLOG_NUMBER, _BINLOG_OFFSET)]
    # The last row of a transaction may have no xoffset.
    row_index = t"coalesce({read('xoffset')}, {str(2**63 - 1)})"
    return Message(
        event_type=event_type,
        action=build_case(actions),
        name_parts=_get_mysql_name_parts(read),
        rows=t"array({read('data')})",
        old_rows=build_if(has_type("update"), t"array({read('old')})", NULL_STRING_ARRAY),
        may_be_partial=has_type("update"),
        # ts is in seconds for rows, and in milliseconds for DDL.
        source_time_ms=t"{_parse_epoch_ms(read('ts'))} DIV 1000 * 1000",
        log_position=_join_padded(*binlog_position, row_index),
        creates_table=has_type("table-create"),
    )


def _is_one_of(text: Template, *lower_case_values: str) -> Template:
    return t"lower({text}) IN ({lower_case_values})"


def _get_mysql_name_parts(read: MemberReader) -> dict[str, Template]:
    return {"database": read("database"), "schema": NULL_STRING, "table": read("table")}


def _parse_epoch_ms(text: Template) -> Template:
    """Parse seconds or milliseconds. Some snapshots send 0 for an unknown time."""
    number = t"try_cast({text} AS BIGINT)"
    return build_case([(t"{number} >= {_MIN_EPOCH_MS}", number), (t"{number} > 0", t"{number} * 1000")])


def _join_padded(*numbers: Template) -> Template:
    padded = [t"lpad({number}, 20, '0')" for number in numbers]
    return t"concat({padded})"


_DEBEZIUM = RowMembers("op", ("d", "c", "r", "u"), "after", "before", "schema")
_CANAL = RowMembers("type", ("DELETE", "INSERT", "UPDATE", "INIT"), "data", "old", "mysqlType", has_arrays=True)
_MAXWELL = RowMembers("type", ("delete", "insert", "update", "bootstrap-insert"), "data", "old")

DIALECTS = {
    dialect.name: dialect
    for dialect in (
        Dialect("debezium-json", _parse_debezium, _DEBEZIUM, is_connect=True),
        Dialect("debezium-avro", _parse_debezium, _DEBEZIUM, is_connect=True, is_avro=True),
        Dialect("canal-json", _parse_canal, _CANAL),
        Dialect("maxwell-json", _parse_maxwell, _MAXWELL),
    )
}


def find_dialect(format_name: object) -> Dialect | None:
    return DIALECTS.get(normalize_format(format_name))
