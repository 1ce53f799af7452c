"""Invalid arguments and unsafe targets fail without a retry, give a remediation and leave the table unchanged."""

import json
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from airflow_provider_lindorm_kafka.core.errors import (
    AuthenticationError,
    BadRecordError,
    InvalidArgumentError,
    InvalidMappingError,
    InvalidSelectError,
    InvalidStatementError,
    InvalidWindowError,
    LimitExceededError,
    NoRecordsError,
    PartitionConflictError,
    PartitioningChangedError,
    TableNotFoundError,
    TooFewRowsError,
    TopicChangedError,
    TopicNotFoundError,
    UnsupportedTableError,
)
from airflow_provider_lindorm_kafka.operators import KafkaToHiveOperator
from tests.support.harness import END_OF_HOUR, HOURLY, TABLES, assert_task_fails, parametrize_tables
from tests.support.topics import build_sasl_config, make_context, make_time


def test_load_without_time_or_with_equal_bounds_fails(stack):
    for arguments, context, expected_cause in [
        ({"start": make_time(1), "end": make_time(1)}, make_context(1, 1), "zero width"),
        ({}, {}, "no data interval"),
        ({}, {"data_interval_start": None, "data_interval_end": None}, "no data interval"),
    ]:
        operator = KafkaToHiveOperator(task_id="load", topic="orders", table="orders", **arguments)
        cause, remediation = assert_task_fails(partial(operator.execute, context), InvalidWindowError)
        assert expected_cause in cause
        assert "two different times" in remediation


def test_load_with_invalid_arguments_fails_and_blocks_no_later_run(create_harness):
    harness = create_harness()
    sent = harness.send_hours([0, 1])
    harness.load(0)
    harness.session.execute(f"CREATE VIEW {harness.table}_view AS SELECT * FROM {harness.table}")
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    cases = [
        ({"topic": f"{harness.topic}x"}, TopicNotFoundError, f"{harness.topic}x", f"Did you mean {harness.topic!r}"),
        ({"table": f"{harness.table}x"}, TableNotFoundError, "does not exist", "Did you mean 'target0'"),
        ({"table": "nowhere.orders"}, TableNotFoundError, "nowhere.orders does not exist", "Create it"),
        ({"table": f"{harness.table}_view"}, UnsupportedTableError, "is a view", ""),
        ({"columns": {"nmae": "$.name"}}, InvalidMappingError, "'nmae', which is not a column", "Did you mean 'name'"),
        ({"event_time": "ts"}, InvalidMappingError, "not a column", ""),
        ({"partition": {"dt": "%F", "hour": "%H"}}, InvalidArgumentError, "no partition column 'hour'", "dt, hr"),
        ({"partition": None}, InvalidArgumentError, "partitioned by dt, hr", "strftime pattern"),
        ({"partition": {"dt": "yyyy-MM-dd", "hr": "HH"}}, InvalidArgumentError, "Java's notation", "%Y-%m-%d"),
        ({"kafka_options": {"minPartition": 4}}, InvalidArgumentError, "minPartition", "Did you mean 'minPartitions'"),
        ({"kafka_options": {"startingOffsets": "earliest"}}, InvalidArgumentError, "reserved", "pass start and end"),
        (
            {"session_conf": {"spark.sql.sources.partitionOverwriteMode": "static"}},
            InvalidArgumentError,
            "requires the value dynamic",
            "Remove it",
        ),
        ({"mode": "overwite"}, InvalidArgumentError, "mode cannot be", "Did you mean 'overwrite'"),
        ({"end": tomorrow}, LimitExceededError, "more than 10,000 partitions", "shorter windows"),
        (
            {"start": tomorrow - timedelta(hours=1), "end": tomorrow},
            InvalidWindowError,
            "has not ended",
            "KafkaPartitionSensor",
        ),
        ({"select": "SELECT 1 AS id FROM kafka_tbl"}, InvalidSelectError, "missing: name", "named with AS"),
        (
            {"select": "SELECT nope AS id, '' AS name FROM kafka_tbl"},
            InvalidStatementError,
            "nope",
            "Correct the statement",
        ),
        ({"select": "DROP TABLE kafka_tbl"}, InvalidSelectError, "not one query", "Pass only the SELECT"),
    ]
    for arguments, error, expected_cause, expected_remediation in cases:
        operator = harness.build_operator(**{"start": make_time(1), "end": make_time(2)} | arguments)
        cause, remediation = assert_task_fails(partial(operator.execute, {}), error)
        assert expected_cause in cause
        assert expected_remediation in remediation
    assert harness.fetch_ids() == sent[0]

    harness.load(1)
    assert harness.fetch_ids_by_hour() == sent


def test_load_with_wrong_kafka_password_fails(create_harness, stack, monkeypatch):
    extra = build_sasl_config(stack) | {"sasl.password": "not-the-password"}
    monkeypatch.setenv("AIRFLOW_CONN_WRONG", json.dumps({"conn_type": "kafka", "extra": extra}))

    cause, remediation = create_harness().assert_load_fails(1, kafka_conn_id="wrong", error=AuthenticationError)

    assert f"Authentication to Kafka at {stack.sasl_bootstrap_servers} failed" in cause
    assert "sasl.password" in remediation


def test_load_with_error_strategy_names_idle_kafka_partition(create_harness):
    harness = create_harness()
    harness.send((0, make_time(0)), (2, make_time(0)))

    cause, remediation = harness.assert_load_fails(0, offset_strategy="error", error=NoRecordsError)

    assert f"Partition 1 of {harness.topic} has no record" in cause
    assert 'offset_strategy="latest"' in remediation


@pytest.mark.slow
def test_load_with_static_overwrite_table_option_keeps_other_partitions(create_harness):
    definition = TABLES["hourly"][0].replace("parquet", "parquet OPTIONS (partitionOverwriteMode 'STATIC')")
    harness = create_harness(definition, HOURLY)
    sent = harness.send_hours([1])
    harness.session.execute(f"INSERT INTO {harness.table} VALUES (0, 'name0', '2023-04-24', '00')")

    harness.load(1, 3)
    assert harness.fetch_ids() == [0, *sent[1]]


def test_rerun_with_conflicting_arguments_fails_and_keeps_rows(create_harness):
    harness = create_harness()
    sent = harness.send_hours([0, 1])
    harness.load(0)
    other_topic = harness.topics.create()
    cases = [
        (0, {"timezone": "Asia/Shanghai"}, PartitioningChangedError, "dt=2023-04-25/hr=08"),
        (0, {"partition": HOURLY | {"dt": "%Y%m%d"}}, PartitioningChangedError, "dt=20230425/hr=00"),
        (0, {"topic": [harness.topic, other_topic]}, TopicChangedError, other_topic),
        (0, {"topic": other_topic}, PartitionConflictError, "dt=2023-04-25/hr=00"),
        (1, {"timezone": "-01:00"}, PartitionConflictError, "dt=2023-04-25/hr=00"),
        (0, {"columns": {"id": "$.name"}}, BadRecordError, "column id needs a whole number"),
    ]
    for hour, arguments, error, expected_cause in cases:
        assert expected_cause in assert_task_fails(partial(harness.load, hour, **arguments), error).cause
    assert harness.fetch_ids() == sent[0]
    assert harness.list_partitions() == ["dt=2023-04-25/hr=00"]


@pytest.mark.slow
def test_overwrite_mode_cannot_erase_other_window_or_whole_table(create_harness):
    daily, unpartitioned = create_harness("daily"), create_harness("unpartitioned")
    daily.send_hours([0, 1])
    daily.load(0, mode="overwrite")

    assert "would delete" in daily.assert_load_fails(1, mode="overwrite", error=PartitionConflictError).cause
    assert (
        "requires partitions" in unpartitioned.assert_load_fails(0, mode="overwrite", error=UnsupportedTableError).cause
    )


@parametrize_tables("daily")
def test_load_malformed_record_names_it_and_writes_nothing(create_harness, table):
    harness = create_harness(table)
    harness.send_hours([0, 1])
    harness.load(0)
    harness.topics.send(harness.topic, [(2, make_time(1, END_OF_HOUR), '{"id": 7, "name": "trunc')])

    cause, remediation = harness.assert_load_fails(1, error=BadRecordError)

    assert cause.endswith(
        f": Record at {harness.topic} partition 2 offset 6 is bad: the value is not one complete JSON object."
    )
    assert remediation.startswith(f"{harness.table} is unchanged.\n")


def test_load_below_min_rows_registers_nothing_so_retry_includes_late_records(create_harness):
    harness = create_harness("daily")
    ids = harness.send((0, make_time(0)))
    with pytest.raises(TooFewRowsError, match=r"has 1 rows?, fewer than min_rows=2"):
        harness.load(0, min_rows=2)
    assert harness.fetch_ids() == []

    ids += harness.send((1, make_time(0, 30)))
    harness.load(0, min_rows=2)
    assert harness.fetch_ids() == ids
