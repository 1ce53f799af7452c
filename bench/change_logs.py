"""Times a database sync beside one hand-written job for each table, and an upsert beside the size of its table."""

import random
import uuid
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from airflow_provider_lindorm_kafka.core.ledger import DEFAULT_DATABASE, Ledger
from airflow_provider_lindorm_kafka.core.sql.session import SqlSession
from airflow_provider_lindorm_kafka.core.sql.template import Identifier, TableName
from airflow_provider_lindorm_kafka.core.sql.types import build_definitions, parse_type
from airflow_provider_lindorm_kafka.core.tables import TableMetadata
from airflow_provider_lindorm_kafka.core.window import HOUR, Window, to_datetime
from airflow_provider_lindorm_kafka.local import LocalStack
from airflow_provider_lindorm_kafka.local.topics import Broker
from airflow_provider_lindorm_kafka.operators import KafkaDatabaseSyncOperator, KafkaToHiveOperator

from .change_datasets import MYSQL_TYPES, build_canal_changes, build_canal_parser
from .datasets import START_MS, WORDS
from .implementations import open_session
from .jobs import TUNED_OPTIONS, merge_changes, open_kafka_view
from .timing import time_call

TABLE_COUNT = 50
SYNC_CHANGES = 200_000
KAFKA_PARTITIONS = 4
ROWS_PER_PARTITION = 100_000
UPSERT_CHANGES = 10_000
CHANGED_PARTITIONS = 3

_COLUMNS = parse_type(
    "struct<id:bigint,shop:int,customer:bigint,status:string,amount:decimal(12,2),quantity:int,city:string,"
    "note:string,updated_at:timestamp>"
).fields

type Change = tuple[str, str, int]
"""The source table, Canal's event type and the row's id."""


def measure_sync(stack: LocalStack) -> Iterator[tuple[str, str]]:
    """One window fills new tables: half of its changes are inserts, and the rest mostly updates."""
    names, generator = [f"orders{index}" for index in range(TABLE_COUNT)], random.Random(0)
    row_count = SYNC_CHANGES // TABLE_COUNT // 2
    changes = [(name, "INSERT", row_id) for row_id in range(row_count) for name in names]
    changes += [
        (generator.choice(names), "UPDATE" if index % 20 else "DELETE", generator.randrange(row_count))
        for index in range(len(changes))
    ]
    topic = _fill_topic(stack, [changes])
    synced, hand_written = (TableName((f"bench_{uuid.uuid4().hex[:12]}",)) for _ in range(2))
    arguments = {"topic": topic, "format": "canal-json", "table": f"{synced}.{{table}}", **_get_bounds(0)}
    with open_session(stack) as spark:
        for database in (synced, hand_written):
            spark.execute(t"CREATE DATABASE {database}")
        tables = [_qualify(hand_written, name) for name in names]
        for table in tables:
            spark.execute(t"CREATE TABLE {table} ({build_definitions(_COLUMNS)}) USING parquet")
        seconds = time_call(partial(KafkaDatabaseSyncOperator(task_id="sync", **arguments).execute, {}))
        baseline = sum(time_call(partial(_run_hand_written, stack, topic, table)) for table in tables)
        title = f"{len(changes):,} changes in {TABLE_COUNT} tables"
        assert _hash_tables(spark, synced, names) == _hash_tables(spark, hand_written, names), "the rows differ"
        yield title, f"{seconds:.1f} s; hand-written jobs {baseline:.1f} s; {baseline / seconds:.2f}x"


def measure_upsert_growth(stack: LocalStack) -> Iterator[tuple[str, str]]:
    """The partitions have one size in both tables. Iceberg needs a stack that has the catalog `iceberg`."""
    generator = random.Random(0)
    row_ids = partial(generator.sample, range(CHANGED_PARTITIONS * ROWS_PER_PARTITION), UPSERT_CHANGES)
    topic = _fill_topic(stack, [[("orders", "UPDATE", row_id) for row_id in row_ids()] for _ in range(3)])
    with open_session(stack) as spark:
        has_iceberg = "SparkCatalog" in spark.execute(t"SET spark.sql.catalog.iceberg")[0][1]
        for title, catalog in [("Parquet", "spark_catalog"), *[("Iceberg", "iceberg")] * has_iceberg]:
            tables = [_create_filled_table(spark, catalog, row_count) for row_count in (10**6, 10**7)]
            for table in tables:
                _time_upsert(topic, table, 0)  # it also creates the ledger
                if catalog == "iceberg":
                    _fill_state_table(spark, table)
            loads = [[_time_upsert(topic, table, hour) for table in tables] for hour in (1, 2)]
            small, large = map(min, zip(*loads, strict=True))
            assert len({_hash_rows(spark, table) for table in tables}) == 1, "the rows differ"
            yield (
                f"{UPSERT_CHANGES:,} changes in {CHANGED_PARTITIONS} partitions, {title}",
                f"{small:.1f} s in 1M rows; {large:.1f} s in 10M rows; {large / small:.2f}x",
            )
            for table in tables:
                spark.execute(t"DROP TABLE {table} PURGE")


def _fill_topic(stack: LocalStack, hours: Sequence[Sequence[Change]]) -> str:
    broker, topic, generator = Broker(stack.bootstrap_servers), f"binlog-{uuid.uuid4().hex[:12]}", random.Random(1)
    types = {column.name: MYSQL_TYPES[column.type.name] for column in _COLUMNS}

    def build_record(time_ms: int, table: str, event_type: str, row_id: int) -> tuple[Any, ...]:
        status, city, *note = generator.choices(WORDS, k=8)
        customer, cents, timestamp = generator.randrange(10**9), generator.randrange(10**6), to_datetime(time_ms)
        values = (row_id, row_id // ROWS_PER_PARTITION, customer, status, f"{cents / 100:.2f}", cents % 9, city)
        row = dict(zip(types, map(str, (*values, " ".join(note), f"{timestamp:%F %T}")), strict=True))
        old_rows = [{"status": "new"}] if event_type == "UPDATE" else None
        message = {"data": [row], "database": "shop", "es": time_ms, "id": time_ms, "isDdl": False, "mysqlType": types}
        message |= {"old": old_rows, "pkNames": ["id"], "sql": "", "table": table, "ts": time_ms, "type": event_type}
        return row_id % KAFKA_PARTITIONS, timestamp, message

    broker.create_topic(topic, KAFKA_PARTITIONS)
    for hour, changes in enumerate(hours):
        times = (START_MS + hour * HOUR + index * HOUR // len(changes) for index in range(len(changes)))
        broker.send(topic, (build_record(time_ms, *change) for time_ms, change in zip(times, changes, strict=True)))
    return topic


def _run_hand_written(stack: LocalStack, topic: str, table: TableName) -> None:
    messages = t"kafka_tbl LATERAL VIEW inline(array({build_canal_parser(_COLUMNS)})) message"
    changes = t"{build_canal_changes(_COLUMNS, messages)} WHERE `table` = {table.parts[-1]}"
    with open_kafka_view(stack, topic, Window(START_MS, START_MS + HOUR), TUNED_OPTIONS) as spark:
        merge_changes(spark, table, _COLUMNS, changes)


def _create_filled_table(spark: SqlSession, catalog: str, row_count: int) -> TableName:
    table = TableName((catalog, "default", f"bench_{uuid.uuid4().hex[:12]}"))
    rows = (
        t"SELECT id, xxhash64(id) AS customer, 'new' AS status, CAST(id % 9999 AS DECIMAL(12, 2)) AS amount, "
        t"int(id % 9) AS quantity, string(id % 999) AS city, '' AS note, timestamp_seconds(id) AS updated_at, "
        t"int(id DIV {ROWS_PER_PARTITION}) AS shop FROM range(0, {row_count}, 1, {row_count // ROWS_PER_PARTITION})"
    )
    spark.execute(t"CREATE TABLE {table} USING parquet PARTITIONED BY (shop) AS {rows}")
    return table


def _fill_state_table(spark: SqlSession, table: TableName) -> None:
    """Give it every key, as if loads had written all rows."""
    target = TableMetadata.describe(spark, table).refresh(spark)
    state = Ledger(spark, target, TableName.parse(DEFAULT_DATABASE)).iceberg_state_table
    names = TableMetadata.describe(spark, state).description.columns
    values = [Identifier(name) if name in target.description.columns else None for name in names][:-1]
    spark.execute(t"INSERT INTO {state} SELECT {values}, false FROM {table} ANTI JOIN {state} USING (id)")


def _time_upsert(topic: str, table: TableName, hour: int) -> float:
    arguments = {"topic": topic, "table": str(table), "format": "canal-json", "primary_key": "id", **_get_bounds(hour)}
    operator = KafkaToHiveOperator(task_id="load", partition={"shop": "$.shop"}, on_existing="keep", **arguments)
    return time_call(partial(operator.execute, {}))


def _hash_tables(spark: SqlSession, database: TableName, names: Iterable[str]) -> list[object]:
    return [_hash_rows(spark, _qualify(database, name)) for name in names]


def _hash_rows(spark: SqlSession, table: TableName) -> object:
    """Summarise the rows that changes have written."""
    spark.execute(t"REFRESH TABLE {table}")
    [summary] = spark.execute(t"SELECT count(*), bit_xor(xxhash64({_COLUMNS})) FROM {table} WHERE note != ''")
    assert summary[0], f"{table} has no changed rows"
    return summary


def _qualify(database: TableName, name: str) -> TableName:
    return TableName((*database.parts, name))


def _get_bounds(hour: int) -> dict[str, Any]:
    return {"start": to_datetime(START_MS + hour * HOUR), "end": to_datetime(START_MS + (hour + 1) * HOUR)}
