"""The hand-written jobs. They use Spark's native function for the format, and check nothing."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from string.templatelib import Template

from airflow_provider_lindorm_kafka.core.sql.session import SqlSession
from airflow_provider_lindorm_kafka.core.sql.template import TableName, build_properties
from airflow_provider_lindorm_kafka.core.sql.types import Column
from airflow_provider_lindorm_kafka.core.window import HOUR, Window, to_datetime
from airflow_provider_lindorm_kafka.local import LocalStack

from .cases import HOURLY, Case
from .datasets import TEXT
from .implementations import open_session
from .workloads import Workload

TUNED_OPTIONS = {
    "kafka.fetch.max.wait.ms": "5",
    "kafka.receive.buffer.bytes": "-1",
    "kafka.max.poll.records": "2000",
    "minPartitions": "2",
}


def run_tuned_job(stack: LocalStack, case: Case, tables: Sequence[TableName]) -> None:
    """One job for the whole window, with the provider's consumer settings."""
    _run_job(stack, case, tables, case.window, TUNED_OPTIONS)


def run_default_job(stack: LocalStack, case: Case, tables: Sequence[TableName]) -> None:
    """One job for each hour, with Spark's default settings."""
    for start_ms in range(case.window.start_ms, case.window.end_ms, HOUR):
        _run_job(stack, case, tables, Window(start_ms, start_ms + HOUR), {})


def run_how_to(stack: LocalStack, case: Case, tables: Sequence[TableName]) -> None:
    """Lindorm's documented statement, for one hour of flat JSON."""
    values = [
        t"CAST(get_json_object(CAST(value AS STRING), {'$.' + column.name}) AS {column.type})"
        for column in case.columns
    ]
    with open_kafka_view(stack, case.workload.topic, case.window, {}) as spark:
        spec = build_partition_spec(case.window.start_ms)
        spark.execute(t"INSERT INTO {tables[0]} {spec} SELECT {values} FROM kafka_tbl")


def get_input(stack: LocalStack, workload: Workload) -> Workload:
    """Spark 3 has no SQL function for Avro or Protobuf, so its jobs load the same rows from JSON."""
    is_supported = not (workload.dataset.requires_spark_4 and stack.spark_version.startswith("3."))
    return workload if is_supported else replace(workload, dataset=TEXT)


@contextmanager
def open_kafka_view(stack: LocalStack, topic: str, window: Window, tuning: Mapping[str, str]) -> Iterator[SqlSession]:
    options = {"kafka.bootstrap.servers": stack.bootstrap_servers, "subscribe": topic, **tuning}
    options |= {"startingTimestamp": str(window.start_ms), "endingTimestamp": str(window.end_ms)}
    with open_session(stack) as spark:
        if tuning:
            spark.execute(t"SET spark.sql.streaming.kafka.useDeprecatedOffsetFetching=false")
        spark.execute(t"CREATE TEMPORARY VIEW kafka_tbl USING kafka OPTIONS {build_properties(options)}")
        yield spark


def merge_changes(spark: SqlSession, table: TableName, columns: Sequence[Column], changes: Template) -> None:
    """`changes` has `columns`, `is_delete` and `offset`. Spark cannot overwrite a table that it reads."""
    versions = t"SELECT *, false AS is_delete, -1 AS `offset` FROM {table} UNION ALL {changes}"
    numbered = t"SELECT *, row_number() OVER (PARTITION BY id ORDER BY `offset` DESC) AS number FROM ({versions})"
    newest, staging = t"SELECT {columns} FROM ({numbered}) WHERE number = 1 AND NOT is_delete", table.add_suffix("_new")
    spark.execute(t"CREATE TABLE {staging} USING parquet AS {newest}")
    spark.execute(t"INSERT OVERWRITE {table} SELECT * FROM {staging}")
    spark.execute(t"DROP TABLE {staging}")


def get_partition_values(time_ms: int) -> tuple[str, ...]:
    return tuple(to_datetime(time_ms).strftime(pattern) for pattern in HOURLY.values())


def build_partition_spec(time_ms: int) -> Template:
    day, hour = get_partition_values(time_ms)
    return t"PARTITION (dt = {day}, hr = {hour})"


def _run_job(
    stack: LocalStack, case: Case, tables: Sequence[TableName], window: Window, tuning: Mapping[str, str]
) -> None:
    workload = get_input(stack, case.workload)
    scanned = Window(window.start_ms - case.lookback_hours * HOUR, window.end_ms)
    # The generator keeps Spark from parsing a record again for a filter.
    source = t"kafka_tbl LATERAL VIEW inline(array({workload.dataset.build_parser()})) record"
    with open_kafka_view(stack, workload.topic, scanned, tuning) as spark:
        if build_changes := workload.dataset.build_changes:
            merge_changes(spark, tables[0], case.columns, build_changes(source))
            return
        spark.execute(t"CREATE TEMPORARY VIEW parsed AS SELECT record.*, `timestamp` AS sent FROM {source}")
        query, spec = case.query or t"SELECT {case.columns} FROM parsed", build_partition_spec(window.start_ms)
        if "event_time" in case.arguments or window.end_ms - window.start_ms > HOUR:
            time = t"`time`" if "event_time" in case.arguments else t"sent"
            partition = t"date_format({time}, 'yyyy-MM-dd') AS dt, date_format({time}, 'HH') AS hr"
            shuffle = t"DISTRIBUTE BY dt, hr" if case.needs_shuffle else t""
            spark.execute(t"INSERT INTO {tables[0]} SELECT {case.columns}, {partition} FROM parsed {shuffle}")
        elif case.routes:
            spark.execute(t"CACHE TABLE parsed")
            for route, table in zip(case.routes, tables, strict=True):
                spark.execute(t"INSERT OVERWRITE {table} {spec} {query} WHERE city = {route}")
            spark.execute(t"UNCACHE TABLE parsed")
        else:
            spark.execute(t"INSERT OVERWRITE {tables[0]} {spec} {query}")
