"""Measures how the costs around a load grow, by comparing a small case with a large one."""

import json
import os
import re
import statistics
import subprocess
import sys
import tracemalloc
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import batched, pairwise
from operator import sub
from pathlib import Path
from typing import Any

from airflow_provider_lindorm_kafka.core.kafka.boundaries import find_boundaries
from airflow_provider_lindorm_kafka.core.kafka.reader import OffsetRange
from airflow_provider_lindorm_kafka.core.kafka.readiness import check_readiness
from airflow_provider_lindorm_kafka.core.ledger import DEFAULT_DATABASE, Ledger, LedgerView, RecordCounts, SliceEntry
from airflow_provider_lindorm_kafka.core.ledger.codec import encode_state
from airflow_provider_lindorm_kafka.core.ledger.state import LedgerState
from airflow_provider_lindorm_kafka.core.sql.template import Identifier, TableName, build_properties, join_sql
from airflow_provider_lindorm_kafka.core.tables import TableMetadata
from airflow_provider_lindorm_kafka.core.window import HOUR, Window
from airflow_provider_lindorm_kafka.hooks import KafkaOffsetsHook
from airflow_provider_lindorm_kafka.local import LocalStack
from airflow_provider_lindorm_kafka.operators import KafkaToHiveOperator
from airflow_provider_lindorm_kafka.sensors import KafkaPartitionSensor
from tests.cluster.cluster import Cluster

from .cases import HOURLY, Case
from .change_logs import measure_sync, measure_upsert_growth
from .datasets import FLIGHTS, START_MS, TEXT
from .implementations import open_session, run_operator
from .jobs import build_partition_spec, get_partition_values
from .metastore import ExecuteScript, copy_partition, copy_table, fetch_counters
from .timing import create_table, time_call, time_implementations
from .workloads import Workload

type Measurements = Iterator[tuple[str, str]]
"""Pairs of a title and a formatted result."""

ROUNDS = 2
HOURS_PER_YEAR = 8760
LARGE = Workload(TEXT, 2_000_000, 8)
SMALL_HOURS = Workload(FLIGHTS, 2400, 3, hours=24)


def run_measurements(stack: LocalStack, pattern: str) -> Measurements:
    for measure in (
        measure_start_up,
        measure_small_loads,
        measure_large_loads,
        measure_long_ledger,
        measure_month,
        measure_many_table_partitions,
        measure_many_kafka_partitions,
        measure_large_metastore,
        measure_upsert_growth,
        measure_sync,
    ):
        if re.search(pattern, measure.__name__.removeprefix("measure_")):
            yield from measure(stack)


def measure_start_up(_stack: LocalStack) -> Measurements:
    package = "airflow_provider_lindorm_kafka"
    script = (
        "from airflow.sdk import DAG, BaseOperator, BaseSensorOperator; import airflow.triggers.base, time; "
        f"started = time.perf_counter(); import {package}.operators, {package}.sensors; "
        "print(time.perf_counter() - started)"
    )
    durations = [float(subprocess.check_output([sys.executable, "-c", script]).split()[-1]) for _ in range(5)]
    yield "Importing the operators and the sensor, after Airflow", f"{statistics.median(durations):.2f} s"
    command = [Path(sys.executable).with_name("lindorm-kafka"), "--help"]
    yield "`lindorm-kafka --help`", f"{_measure_median(lambda _: subprocess.check_output(command), 5):.2f} s"


def measure_small_loads(stack: LocalStack) -> Measurements:
    _measure_median(_create_hourly_loader(stack), 24)  # the JIT needs this many loads for the planner and the metastore
    for label, mode in (("overwrite", "auto"), ("append", "append")):
        yield f"100 records in {label} mode", f"{_measure_median(_create_hourly_loader(stack, mode=mode), 9):.2f} s"
    with ThreadPoolExecutor(10) as pool:
        durations = sorted(pool.map(partial(time_call, _create_hourly_loader(stack)), range(10)))
    yield (
        "Ten such overwrites of one table at once: the first, the last",
        f"{durations[0]:.1f} s, {durations[-1]:.1f} s",
    )


def measure_large_loads(stack: LocalStack) -> Measurements:
    tenth = replace(LARGE, record_count=LARGE.record_count // 10)
    small, large = (_time_operator(stack, workload) for workload in (tenth, LARGE))
    yield "200k and 2M records", f"{small:.1f} s, {large:.1f} s"
    yield "The worker's peak Python memory for them", ", ".join(_measure_memory(stack, size) for size in (tenth, LARGE))
    append = _time_operator(stack, LARGE, mode="append")
    yield "2M records in append mode", f"{append:.1f} s, {append / large:.2f}x overwrite"


def measure_long_ledger(stack: LocalStack) -> Measurements:
    def build_entries(hours: range) -> list[SliceEntry]:
        boundaries = [
            tuple(hour * 36_017 + (hour * partition * 7919) % 30_011 for partition in range(100))
            for hour in (*hours, hours.stop)
        ]
        return [
            SliceEntry(
                _get_window(hour),
                (OffsetRange("t", start_offsets, end_offsets),),
                get_partition_values(_get_window(hour).start_ms),
                is_overwrite=True,
                run="run",
                mapping_hash="hash",
                counts=RecordCounts(1, 1),
            )
            for hour, (start_offsets, end_offsets) in zip(hours, pairwise(boundaries), strict=True)
        ]

    def add_entries(entries: list[SliceEntry], view: LedgerView) -> LedgerState:
        first = entries[0]
        view.get_boundaries("t", first.window)
        is_registered = view.find_overlapping(["t"], first.window) or any(view.find_in_partition(first.partition))
        return view.state if is_registered else view.with_new_entries(entries, {"t": {}})

    with open_session(stack) as spark:
        table = create_table(spark, FLIGHTS.columns)

        def register_slices(first_hour: int, count: int, index: int) -> None:
            entries = build_entries(range(first_hour + index * count, first_hour + (index + 1) * count))
            ledger = Ledger(spark, TableMetadata.describe(spark, table), TableName((DEFAULT_DATABASE,)))
            ledger.update_state(partial(add_entries, entries))

        early = _measure_median(partial(register_slices, 0, 1), 9)
        _measure_median(partial(register_slices, 9, 500), 20)
        late = _measure_median(partial(register_slices, 10_009, 1), 45)  # one page, to cover a whole paging cycle
    yield "Registering a slice of 100 Kafka partitions: early, and after 10,000 others", f"{early:.2f} s, {late:.2f} s"


def measure_month(stack: LocalStack) -> Measurements:
    seconds = _time_operator(stack, Workload(FLIGHTS, 300_000, 8, hours=720), rounds=1)
    yield "30 days in 720 hourly slices, 300k records", f"{seconds:.0f} s"


def measure_many_table_partitions(stack: LocalStack) -> Measurements:
    with open_session(stack) as spark:
        table = create_table(spark, FLIGHTS.columns)
        for hours in batched(range(-10_000, 0), 500, strict=True):
            specs = join_sql((build_partition_spec(_get_window(hour).start_ms) for hour in hours), t" ")
            spark.execute(t"ALTER TABLE {table} ADD {specs}")
    few, many = (_measure_median(_create_hourly_loader(stack, **extra), 7) for extra in ({}, {"table": str(table)}))
    yield "100 records into a new table, and into one of 10,000 partitions", f"{few:.2f} s, {many:.2f} s"


def measure_many_kafka_partitions(stack: LocalStack) -> Measurements:
    workload = Workload(FLIGHTS, 100_000, 1000, hours=2)
    workload.prepare_topic(stack)
    window = _get_window(0)

    def plan_window(_: int) -> None:
        with KafkaOffsetsHook().open_kafka_reader() as kafka:
            check_readiness(kafka, [workload.topic], window, 0)
            find_boundaries(kafka, kafka.get_watermarks(workload.topic), [window.start_ms, window.end_ms], {})

    sensor = KafkaPartitionSensor(task_id="wait", topic=workload.topic, start=window.start_ms, end=window.end_ms)
    yield (
        "1,000 Kafka partitions: a sensor's poke, and finding a window's boundary offsets",
        f"{_measure_median(lambda _: sensor.poke({}), 3):.1f} s, {_measure_median(plan_window, 3):.1f} s",
    )


def measure_large_metastore(stack: LocalStack) -> Measurements:
    """Needs --stack with the directory of a cluster. 25,000 tables are 500 ledgers with a year of pages each."""
    if cluster := Cluster.find_in_directory(stack.folder):
        yield from _measure_catalog(stack, cluster.mariadb.execute, "spark_catalog", "parquet", (500, 25_000))
        yield from _measure_catalog(stack, cluster.mariadb.execute, "iceberg", "iceberg", (500,))


def _measure_catalog(
    stack: LocalStack, execute_script: ExecuteScript, catalog: str, provider: str, table_counts: tuple[int, ...]
) -> Measurements:
    """The target's database is also its ledger database."""
    database = TableName((f"bench_{uuid.uuid4().hex[:12]}",))
    table, hours = TableName((catalog, *database.parts, "target")), iter(range(SMALL_HOURS.hours))
    connection = {"conn_type": "lindorm", "host": stack.host, "port": stack.port}
    os.environ["AIRFLOW_CONN_BENCH"] = json.dumps(connection | {"extra": {"ledger_database": str(database)}})
    load_hour = _create_hourly_loader(stack, table=str(table), lindorm_conn_id="bench")

    def measure_load(condition: str) -> tuple[str, str]:
        before = fetch_counters(execute_script)
        seconds = _measure_median(load_next_hour, ROUNDS)
        query_count, row_count = (
            difference // ROUNDS for difference in map(sub, fetch_counters(execute_script), before, strict=True)
        )
        result = f"{seconds:.2f} s, {query_count:,} metastore queries with {row_count:,} rows"
        return f"100 records into {provider}, {condition}", result

    def load_next_hour(_: int) -> None:
        load_hour(next(hours))

    def add_year(view: LedgerView) -> LedgerState:
        if view.state.pages:
            return view.state
        newest, empty_range = view.state.entries[-1], OffsetRange(SMALL_HOURS.topic, (0, 0, 0), (0, 0, 0))
        template = replace(newest, offset_ranges=(empty_range,), counts=RecordCounts())
        windows = map(_get_window, range(-HOURS_PER_YEAR, 0))
        older = (replace(template, window=item, partition=get_partition_values(item.start_ms)) for item in windows)
        return replace(view.state, entries=(*older, *view.state.entries))

    with open_session(stack) as spark, ExitStack() as cleanup:
        spark.execute(t"CREATE DATABASE {database}")
        cleanup.callback(spark.execute, t"DROP DATABASE {database} CASCADE")
        spark.execute(
            t"CREATE TABLE {table} ({FLIGHTS.definitions}) USING {Identifier(provider)} "
            t"PARTITIONED BY (dt STRING, hr STRING)"
        )
        load_next_hour(0)
        yield measure_load("alone in its database")
        ledger = Ledger(spark, TableMetadata.describe(spark, table).refresh(spark), database)
        original = TableName((catalog, *database.parts, "original"))
        properties = build_properties(encode_state(LedgerState, ledger.read_state().state))
        spark.execute(t"CREATE TABLE {original} (unused INT) USING parquet TBLPROPERTIES {properties}")
        for table_count in table_counts:
            with copy_table(execute_script, original, table_count):
                yield measure_load(f"beside {table_count:,} tables")
        ledger.update_state(add_year)
        if provider == "parquet":
            cleanup.enter_context(copy_partition(execute_script, table, HOURS_PER_YEAR, START_MS))
        yield measure_load("after a year of hourly slices")


def _create_hourly_loader(stack: LocalStack, **arguments: str) -> Callable[[int], None]:
    SMALL_HOURS.prepare_topic(stack)
    with open_session(stack) as spark:
        arguments = {"table": str(create_table(spark, FLIGHTS.columns))} | arguments

    def load_hour(hour: int) -> None:
        bounds = {"start": _get_window(hour).start_ms, "end": _get_window(hour).end_ms}
        operator = KafkaToHiveOperator(task_id="load", topic=SMALL_HOURS.topic, partition=HOURLY, **bounds | arguments)
        assert operator.execute({})["rows_added"] == SMALL_HOURS.record_count // SMALL_HOURS.hours

    return load_hour


def _time_operator(stack: LocalStack, workload: Workload, rounds: int = ROUNDS, **arguments: Any) -> float:
    return time_implementations(stack, Case("Scale", workload, arguments), {"Operator": run_operator}, rounds)[
        "Operator"
    ]


def _measure_memory(stack: LocalStack, workload: Workload) -> str:
    tracemalloc.start()
    _time_operator(stack, workload, rounds=1)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return f"{peak_bytes / 2**20:.1f} MB"


def _get_window(hour: int) -> Window:
    return Window(START_MS + hour * HOUR, START_MS + (hour + 1) * HOUR)


def _measure_median(function: Callable[[int], object], run_count: int) -> float:
    return statistics.median(time_call(function, index) for index in range(run_count))
