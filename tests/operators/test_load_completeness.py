"""The watermark and partition events on real tables. tests/dags/test_partition_events.py uses a real scheduler."""

import asyncio
from types import SimpleNamespace

import pytest
from airflow.sdk.exceptions import TaskDeferred
from airflow.sdk.execution_time.context import OutletEventAccessors

from airflow_provider_lindorm_kafka.assets import partition_asset, table_asset
from airflow_provider_lindorm_kafka.operators import partition_events
from airflow_provider_lindorm_kafka.sensors import TableWatermarkSensor
from tests.cli.command import build_load_options, invoke_cli, invoke_cli_json
from tests.operators.test_sync import SyncHarness, build_change
from tests.support.faults import capture_statements
from tests.support.harness import DAILY, QUARANTINE, build_row
from tests.support.topics import make_context, make_time


@pytest.fixture
def run_task(monkeypatch):
    """Run a load as a task that succeeds. Return its result, and the partition keys and revision flags of `table`."""
    monkeypatch.setattr(partition_events.AirflowEventSink, "_fetch_state", lambda *_: "success")

    def run_operator(operator, table, start, end):
        ti = SimpleNamespace(dag_id="dag", task_id="load", run_id=f"run{start}", map_index=-1)
        events, asset = OutletEventAccessors(), partition_asset(table)
        result = operator.execute(make_context(start, end) | {"ti": ti, "outlet_events": events})
        assert (asset in operator.outlets) == bool(events[asset].partition_keys)
        assert not events[table_asset(table)].partition_keys
        return result, {key: key in events[asset].extra["revisions"] for key in events[asset].partition_keys}

    return run_operator


def make_key(hour):
    return f"{make_time(hour):%Y-%m-%dT%H:%M:%S}"


def poke_sensor(table, start, end):
    return TableWatermarkSensor(task_id="wait", table=table).poke(make_context(start, end)).xcom_value


def test_load_with_event_time_announces_after_max_lateness_and_sensor_follows(create_harness, run_task):
    definition = "(id BIGINT, name STRING, dt STRING) USING parquet PARTITIONED BY (dt)"
    harness = create_harness(definition, DAILY, kafka_partitions=1)
    for hour, event_hour in [(1, 1), (24, 23), (26, 26)]:
        harness.send_values(hour, build_row(hour, time=make_time(event_hour).isoformat()))
    arguments = {"event_time": "$.time", "max_lateness": "2h"}
    assert poke_sensor(f"{harness.table}_missing", 0, 24) is None

    result, events = run_task(harness.build_operator(**arguments), harness.table, 0, 25)
    assert (result["watermark"], events) == (make_time(23).isoformat(), {})
    sensor = TableWatermarkSensor(task_id="wait", table=harness.table, deferrable=True, poke_interval=0.1)
    with pytest.raises(TaskDeferred) as deferred:
        sensor.execute(make_context(0, 24))

    result, events = run_task(harness.build_operator(**arguments), harness.table, 25, 27)
    assert (result["watermark"], events) == (make_time(25).isoformat(), {make_key(0): False})
    trigger = type(deferred.value.trigger)(**deferred.value.trigger.serialize()[1])

    async def wait_for_event():
        return (await anext(trigger.run())).payload

    assert sensor.execute_complete({}, asyncio.run(wait_for_event())) == {"watermark": result["watermark"]}
    assert poke_sensor(harness.table, -24, 0) is None
    assert invoke_cli_json("status", "--table", harness.table)["watermark"] == result["watermark"]


@pytest.mark.thorough
def test_load_after_late_records_or_command_announces_revision(create_harness, run_task, storage):
    definition = f"(id BIGINT, name STRING, dt DATE, region STRING) USING {storage} PARTITIONED BY (region, dt)"
    harness = create_harness(definition, DAILY | {"region": "$.region"}, kafka_partitions=1)
    for hour, event_hour in [(1, 1), (25, 25), (48, 2)]:
        harness.send_values(hour, build_row(hour, region="eu", other="x", time=make_time(event_hour).isoformat()))

    def list_events(start, end):
        return run_task(harness.build_operator(event_time="$.time"), harness.table, start, end)[1]

    assert list_events(0, 24) == {make_key(0): False}
    invoke_cli("backfill", *build_load_options(harness, 24, 48))
    assert list_events(48, 49) == {make_key(0): True, make_key(24): False}
    invoke_cli("backfill", *build_load_options(harness, 24, 48), "--columns=name=$.other", "--reload")
    assert list_events(49, 50) == {make_key(24): True}


@pytest.mark.thorough
def test_load_announces_revision_after_replay_but_not_after_compaction(create_harness, run_task):
    harness = create_harness("daily", kafka_partitions=1)
    harness.send_values(1, build_row(1), {"id": 2})
    harness.send_values(13, build_row(3))
    arguments = {"required": ["id", "name"], **QUARANTINE}

    def list_events(start, end):
        return run_task(harness.build_operator(**arguments), harness.table, start, end)[1]

    assert (list_events(0, 12), list_events(12, 24)) == ({}, {make_key(0): False})
    assert len(set(harness.fetch_rows("input_file_name()"))) == 1
    assert list_events(0, 12) == {}
    invoke_cli("backfill", *build_load_options(harness, 0, 12), "--replay", "--required=id")
    assert list_events(24, 25) == {make_key(0): True}
    assert harness.fetch_rows("id") == [(1,), (2,), (3,)]


@pytest.mark.thorough
def test_sync_without_records_of_table_advances_it_and_announces_its_day(spark, topics, database, run_task):
    harness, table = SyncHarness(spark, topics, database), f"{database}.shop_log"
    harness.send(10, build_change("shop.log", 1, "a"))

    def sync_hours(start, end):
        return run_task(harness.build_operator(mode="append", partition=DAILY), table, start, end)

    assert sync_hours(0, 8)[1] == sync_hours(8, 16)[1] == {}
    assert poke_sensor(table, 0, 24) is None
    result, events = sync_hours(16, 24)
    assert (result["tables"], result["watermark"], events) == ({}, make_time(24).isoformat(), {make_key(0): False})
    with capture_statements() as statements:
        assert sync_hours(24, 25)[1] == {}
    assert not [statement for statement in statements if statement.startswith("DESCRIBE") and "shop_log" in statement]
    assert poke_sensor(table, 0, 25) == poke_sensor(harness.template, 0, 25) == {"watermark": make_time(25).isoformat()}
