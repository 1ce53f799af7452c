"""Times implementations in alternating order, each with new tables, and verifies the rows of every run."""

import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from airflow_provider_lindorm_kafka.core.sql.session import SqlSession
from airflow_provider_lindorm_kafka.core.sql.template import Identifier, TableName
from airflow_provider_lindorm_kafka.core.sql.types import Column, build_definitions
from airflow_provider_lindorm_kafka.local import LocalStack

from .cases import Case
from .implementations import Implementation, open_session
from .jobs import get_input

type Durations = Mapping[str, float]
"""The seconds of each implementation's best run, since noise on a shared machine only adds time."""


def time_call(function: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def create_table(spark: SqlSession, columns: Sequence[Column], *, is_partitioned: bool = True) -> TableName:
    table = TableName((f"bench_{uuid.uuid4().hex[:12]}",))
    partitioning = t"PARTITIONED BY (dt STRING, hr STRING)" if is_partitioned else t""
    spark.execute(t"CREATE TABLE {table} ({build_definitions(columns)}) USING parquet {partitioning}")
    return table


def time_implementations(
    stack: LocalStack, case: Case, implementations: Mapping[str, Implementation], rounds: int
) -> Durations:
    get_input(stack, case.workload).prepare_topic(stack)
    produced = case.workload.prepare_topic(stack)
    durations, summaries = defaultdict[str, list[float]](list), set()
    for round_index in range(rounds):
        for name, implementation in list(implementations.items())[:: -1 if round_index % 2 else 1]:
            with open_session(stack) as spark:
                table_count = len(case.routes) or 1
                tables = [
                    create_table(spark, case.columns, is_partitioned=not case.is_upsert) for _ in range(table_count)
                ]
                durations[name].append(time_call(implementation, stack, case, tables))
                summary = tuple(_summarize_and_drop(spark, case, table) for table in tables)
            print(f"{case.title}, {case.workload.record_count:,}: {name} {durations[name][-1]:.2f} s", file=sys.stderr)
            summaries.add(summary)
            row_count, total = sum(part[0] for part in summary), sum(part[1] for part in summary)
            assert len(summaries) == 1, f"{name} loaded other rows than the previous runs: {summaries}"
            assert case.query or case.is_upsert or (row_count, total) == produced, f"{name} lost or changed rows"
    return {name: min(seconds) for name, seconds in durations.items()}


def _summarize_and_drop(spark: SqlSession, case: Case, table: TableName) -> tuple[int, int, int]:
    """Return the row count, the sum of the dataset's `sum_column`, and a checksum of all values."""
    partition_columns = [] if case.is_upsert else [Identifier("dt"), Identifier("hr")]
    spark.execute(t"REFRESH TABLE {table}")
    [(row_count, total, checksum)] = spark.execute(
        t"SELECT count(*), sum({Identifier(case.workload.dataset.sum_column)}), "
        t"bit_xor(xxhash64({[*case.columns, *partition_columns]})) FROM {table}"
    )
    spark.execute(t"DROP TABLE {table}")
    assert row_count, f"{table} is empty"
    return row_count, total, checksum
