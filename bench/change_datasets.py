"""Change logs of a table with the rows of TEXT. Half of the changes are inserts, and the rest mostly updates."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from string.templatelib import Template

from airflow_provider_lindorm_kafka.core.sql.types import Column

from .datasets import START_MS, TEXT, Record, encode_json

MYSQL_TYPES = {
    "bigint": "bigint(20)",
    "int": "int(11)",
    "string": "varchar(255)",
    "decimal": "decimal(12,2)",
    "double": "double",
    "boolean": "tinyint(1)",
    "timestamp": "datetime",
}
_CANAL_TYPES = {column.name: MYSQL_TYPES[column.type.name] for column in TEXT.columns}


def build_canal_parser(columns: Sequence[Column]) -> Template:
    row = ",".join(f"{column.name}:string" for column in columns)
    return t"from_json(CAST(value AS STRING), {f'struct<table:string,type:string,data:array<struct<{row}>>>'})"


def build_canal_changes(columns: Sequence[Column], source: Template) -> Template:
    values = [t"CAST(item.{column} AS {column.type}) AS {column}" for column in columns]
    return t"SELECT {values}, `type` = 'DELETE', `offset` FROM {source} LATERAL VIEW explode(data) AS item"


def _generate_changes() -> Iterator[Record]:
    rng, rows = random.Random(3), list[Record]()
    for number, row in enumerate(TEXT.generate_records()):
        before: Record | None = None
        after: Record | None = row
        if number % 2:
            index = rng.randrange(len(rows))
            rows[index], rows[-1] = rows[-1], rows[index]
            before = rows.pop()
            changed = {name: row[name] for name in ("status", "millis", "time")}
            after = before | changed if number % 20 != 1 else None
        rows += [after] if after else []
        row = before or row
        yield {"id": row["id"], "millis": row["millis"], "number": number, "before": before, "after": after}


def _encode_debezium(change: Record) -> str:
    before, after, time_ms = change["before"], change["after"], START_MS + change["number"]
    source = {"version": "3.7.1.Final", "connector": "mysql", "name": "shop", "ts_ms": time_ms, "snapshot": "false"}
    source |= {"db": "shop", "table": "events", "server_id": 1, "file": "binlog.000001", "pos": change["number"]}
    operation = "u" if before and after else "c" if after else "d"
    message = {"before": before, "after": after, "source": source | {"row": 0}, "op": operation, "ts_ms": time_ms}
    return encode_json(message)


def _encode_canal(change: Record) -> str:
    before, after = (row and _format_canal_row(row) for row in (change["before"], change["after"]))
    old_rows = [{name: before[name] for name in before if before[name] != after[name]}] if before and after else None
    time_ms, event_type = START_MS + change["number"], "UPDATE" if old_rows else "INSERT" if after else "DELETE"
    message = {"data": [after or before], "database": "shop", "es": time_ms, "id": change["number"], "isDdl": False}
    message |= {"mysqlType": _CANAL_TYPES, "old": old_rows, "pkNames": ["id"], "sql": "", "table": "events"}
    return encode_json(message | {"ts": time_ms, "type": event_type})


def _format_canal_row(row: Record) -> Record:
    converted = row | {"member": int(row["member"]), "time": row["time"][:19].replace("T", " ")}
    return {name: None if value is None else str(value) for name, value in converted.items()}


_DEBEZIUM_TYPE = f"struct<before:struct<id:bigint>,after:struct<{TEXT.fields}>,op:string>"
_DEBEZIUM_VALUES = [t"coalesce(after.id, before.id)", *(t"after.{column}" for column in TEXT.columns[1:])]

DEBEZIUM = replace(
    TEXT,
    name="debezium",
    generate_records=_generate_changes,
    encode=_encode_debezium,
    arguments={"format": "debezium-json", "primary_key": "id"},
    parser=t"from_json(CAST(value AS STRING), {_DEBEZIUM_TYPE})",
    build_changes=lambda source: t"SELECT {_DEBEZIUM_VALUES}, op = 'd', `offset` FROM {source}",
)
CANAL = replace(
    DEBEZIUM,
    name="canal",
    encode=_encode_canal,
    arguments={"format": "canal-json", "primary_key": "id"},
    parser=build_canal_parser(TEXT.columns),
    build_changes=lambda source: build_canal_changes(TEXT.columns, source),
)
