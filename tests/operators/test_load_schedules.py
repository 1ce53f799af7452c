"""Runs without a data interval load from the ledger's watermark."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from airflow.sdk import DAG, Asset
from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_lindorm_kafka.operators import KafkaDatabaseSyncOperator
from tests.cli.command import assert_audit_passes, run_suggested_commands
from tests.operators.test_load_topic_pattern import add_topic
from tests.support.faults import SimulatedCrash, capture_statements, run_before_statement, simulate_crash
from tests.support.harness import HOURLY, flatten_ids
from tests.support.topics import make_run_context, make_time

ASSETS = [Asset("upstream")]


def run_task(harness, hour, run_type="scheduled", schedule="@hourly", **arguments):
    with DAG("plain", schedule=schedule, start_date=make_time(0)):
        task = harness.build_operator(**arguments)
    return task.execute(make_run_context(make_time(hour), run_type))


def build_window(start_hour, end_hour):
    return {"start": make_time(start_hour).isoformat(), "end": make_time(end_hour).isoformat()}


def test_hourly_runs_continue_from_the_watermark_and_repeat_their_offsets(create_harness):
    harness = create_harness(kafka_partitions=1)
    sent = harness.send_hours(range(5, 11))

    first, manual = run_task(harness, 7), run_task(harness, 7.5, "manual")
    resumed, cleared = run_task(harness, 10), run_task(harness, 10)

    assert (first["window"], manual["window"]) == (build_window(6, 7), build_window(7, 7))
    assert resumed["window"] == cleared["window"] == build_window(7, 10)
    assert resumed["offsets"] == cleared["offsets"] == {harness.topic: {"0": [6, 15]}}
    assert [result["rows_added"] for result in (first, manual, resumed, cleared)] == [3, 0, 9, 0]
    assert harness.fetch_ids_by_hour() == {hour: sent[hour] for hour in range(6, 10)}


@pytest.mark.thorough
def test_backfill_before_inside_and_after_the_loaded_time_loads_only_its_ticks(create_harness):
    harness = create_harness(kafka_partitions=1)
    sent = harness.send_hours(range(1, 11))
    run_task(harness, 7)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda hour: run_task(harness, hour, "backfill"), (9, 7, 3)))
    assert [result["window"] for result in results] == [build_window(hour, hour + 1) for hour in (8, 6, 2)]

    assert run_task(harness, 10)["partitions"] == [f"dt=2023-04-25/hr={hour:02}" for hour in (7, 9)]
    assert harness.fetch_ids_by_hour() == {hour: sent[hour] for hour in (2, 6, 7, 8, 9)}


@pytest.mark.thorough
def test_hourly_runs_on_daily_table_load_each_complete_day_once(create_harness):
    harness = create_harness("daily", kafka_partitions=1)
    sent = harness.send_hours([3, 23, 24, 30, 48])
    results = [run_task(harness, 24), run_task(harness, 25), run_task(harness, 31, "backfill"), run_task(harness, 50)]
    assert [result["partitions"] for result in results] == [["dt=2023-04-25"], [], [], ["dt=2023-04-26"]]
    assert results[1].keys() == results[0].keys() - {"unmatched_columns", "unused_keys"}
    assert harness.fetch_ids() == flatten_ids(sent)[:-3]


@pytest.mark.thorough
def test_asset_runs_on_unpartitioned_table_start_at_earliest_and_survive_crash_and_new_topic(create_harness):
    harness = create_harness("unpartitioned", kafka_partitions=1)
    expected = flatten_ids(harness.send_hours(range(1, 5)))
    arguments = {"run_type": "asset_triggered", "schedule": ASSETS}
    first = run_task(harness, 2.25, **arguments)
    with pytest.raises(SimulatedCrash), run_before_statement("INSERT", simulate_crash):
        run_task(harness, 3.25, **arguments)
    assert run_task(harness, 4.25, **arguments)["window"] == build_window(2.25, 4.25)
    assert run_task(harness, 2.25, **arguments)["offsets"] == first["offsets"] == {harness.topic: {"0": [0, 4]}}

    topic, ids = add_topic(harness, "b", 5)
    result = run_task(harness, 6.25, topic=[harness.topic, topic], **arguments)
    assert result["window"] == build_window(4.25, 6.25)
    assert harness.fetch_ids() == expected + ids


@pytest.mark.thorough
def test_run_that_adds_a_topic_after_a_pause_loads_the_gap(create_harness):
    harness = create_harness(kafka_partitions=1)
    expected = harness.send_hours(range(4))
    run_task(harness, 1)
    topic, [first_id, second_id] = add_topic(harness, "b", 2, 3)

    assert run_task(harness, 4, topic=[harness.topic, topic])["window"] == build_window(1, 4)
    assert harness.fetch_ids_by_hour() == expected | {2: [*expected[2], first_id], 3: [*expected[3], second_id]}


@pytest.mark.thorough
def test_run_after_expired_gap_loads_its_tick_and_fails_until_the_loss_is_accepted(create_harness):
    harness = create_harness(kafka_partitions=1)
    sent = harness.send_hours(range(5))
    run_task(harness, 1)
    harness.topics.delete_records(harness.topic, 0, 4)
    with pytest.raises(AirflowFailException, match=r"(?s)before its records expired.*own window .* is loaded") as error:
        run_task(harness, 4)
    assert harness.fetch_ids_by_hour() == {hour: sent[hour] for hour in (0, 2, 3)}

    run_suggested_commands(str(error.value))
    assert run_task(harness, 5)["window"] == build_window(4, 5)
    assert harness.fetch_ids() == [*sent[0], *flatten_ids(sent)[4:]]
    assert_audit_passes(harness, 0, 5)


@pytest.mark.thorough
def test_routed_task_from_earliest_continues_from_the_watermark(create_harness):
    harness = create_harness("", HOURLY, kafka_partitions=1)
    sent = harness.send_hours(range(1, 6))
    arguments = {"route_by": "$.name", "table": {"*": harness.table}, "schema": "create", "start": "earliest"}
    results = [run_task(harness, hour, schedule="30 * * * *", **arguments) for hour in (3.5, 5.5)]
    assert [result["rows_added"] for result in results] == [6, 6]
    assert run_task(harness, 5.75, "manual", "30 * * * *", **arguments)["tables"] == {}
    assert harness.fetch_ids_by_hour() == {hour: sent[hour] for hour in range(1, 5)}


@pytest.mark.thorough
def test_sync_with_drifting_timedelta_loads_adjacent_windows(create_harness):
    harness = create_harness("", kafka_partitions=1)
    for hour, change_type, name in ((0.5, "INSERT", "old"), (1.1, "UPDATE", "name1")):
        message = {"database": "shop", "table": "t", "type": change_type, "isDdl": False, "pkNames": ["id"]}
        types = {"mysqlType": {"id": "bigint", "name": "text"}}
        harness.send_values(hour, message | types | {"data": [{"id": "1", "name": name}]})
    with DAG("plain", schedule=timedelta(hours=1), start_date=make_time(0)):
        task = KafkaDatabaseSyncOperator(
            task_id="sync", topic=harness.topic, table=f"{harness.table}_{{table}}", format="canal-json"
        )
    results = [task.execute(make_run_context(make_time(hour))) for hour in (1, 2.25)]
    assert [result["window"] for result in results] == [build_window(0, 1), build_window(1, 2.25)]
    assert harness.session.execute(f"SELECT id, name FROM {harness.table}_t") == [(1, "name1")]


@pytest.mark.thorough
def test_run_without_interval_costs_one_more_statement_than_one_with_it(create_harness):
    harness = create_harness(kafka_partitions=1)
    harness.send_hours(range(4))
    run_task(harness, 1)
    with capture_statements() as with_interval:
        harness.load(1)
    with capture_statements() as without_interval:
        run_task(harness, 3)
    with capture_statements() as idle:
        run_task(harness, 3.5, "manual")
    assert len(without_interval) <= len(with_interval) + 1
    assert all(text.startswith(("SET", "SHOW", "DESCRIBE", "SELECT current")) for text in idle), idle
