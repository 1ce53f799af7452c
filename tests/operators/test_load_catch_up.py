"""A DAG with catchup=False loads the time that its scheduler skipped."""

import shlex
from types import SimpleNamespace

import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException
from jinja2 import Environment

from airflow_provider_lindorm_kafka.core import load
from airflow_provider_lindorm_kafka.core.maintenance import catch_up
from airflow_provider_lindorm_kafka.operators.templates import find_run_dependent_arguments
from tests.cli.command import (
    assert_audit_passes,
    build_load_options,
    build_window_options,
    get_audit_findings,
    invoke_cli,
    invoke_cli_json,
    run_suggested_commands,
)
from tests.support.faults import SimulatedCrash, run_before_statement, simulate_crash
from tests.support.harness import flatten_ids
from tests.support.topics import make_context, make_time, to_epoch_ms


def run_task(harness, hour, run_type="scheduled", catchup=False, **arguments):
    with DAG("hourly", schedule=None, start_date=make_time(0), catchup=catchup):
        task = harness.build_operator(**arguments)
    dag_run = SimpleNamespace(run_type=run_type, conf={})
    context = make_context(hour, hour + 1) | {"run_id": f"{run_type}__{hour}", "dag_run": dag_run}
    task.render_template_fields(context | {"ds": f"{make_time(hour):%F}"})
    return task.execute(context)


def test_catch_up_after_pause_loads_each_skipped_hour_into_its_partition(create_harness):
    harness = create_harness(kafka_partitions=1)
    sent = harness.send_hours(range(6, 12))
    run_task(harness, 7)
    run_task(harness, 9, "backfill")
    assert harness.fetch_ids_by_hour().keys() == {7, 9}

    result = run_task(harness, 11, min_rows=3)

    assert harness.fetch_ids_by_hour() == {hour: sent[hour] for hour in range(7, 12)}
    assert result["partitions"] == [f"dt=2023-04-25/hr={hour:02}" for hour in (8, 10, 11)]
    assert (result["rows_added"], result["window"]["start"]) == (9, make_time(8).isoformat())


@pytest.mark.thorough
def test_catch_up_with_explicit_window_catchup_or_past_manual_run_keeps_the_window(create_harness):
    harness = create_harness(kafka_partitions=1)
    sent = harness.send_hours(range(8))
    run_task(harness, 0)
    run_task(harness, 4, catchup=True)
    run_task(harness, 6, start=make_time(6), end=make_time(7))
    run_task(harness, 2, "manual")
    assert harness.fetch_ids_by_hour() == {hour: sent[hour] for hour in (0, 2, 4, 6)}


@pytest.mark.slow
def test_catch_up_after_crash_is_finished_by_the_retry(create_harness):
    harness = create_harness("daily", kafka_partitions=1)
    sent = harness.send_hours(range(3))
    run_task(harness, 0)
    with pytest.MonkeyPatch.context() as patch:
        load_window = load.load_window

        def load_and_crash_in_gap(config, window, *arguments):
            if window.start_ms == to_epoch_ms(make_time(2)):
                return load_window(config, window, *arguments)
            with run_before_statement("INSERT", simulate_crash):
                return load_window(config, window, *arguments)

        patch.setattr(load, "load_window", load_and_crash_in_gap)
        with pytest.raises(SimulatedCrash):
            run_task(harness, 2)
    assert harness.fetch_ids() == sent[0] + sent[2]

    run_task(harness, 2)
    assert harness.fetch_ids() == flatten_ids(sent)


@pytest.mark.parametrize(("expired_before", "loaded_hours"), [(4, {0, 2, 3}), (9, {0, 3})])
@pytest.mark.slow
def test_catch_up_of_expired_time_loads_the_window_and_reports_the_loss(create_harness, expired_before, loaded_hours):
    harness = create_harness(kafka_partitions=1)
    sent = harness.send_hours(range(5))
    run_task(harness, 0)
    harness.topics.delete_records(harness.topic, 0, expired_before)

    with pytest.raises(AirflowFailException, match=r"(?s)before its records expired.*own window .* is loaded") as error:
        run_task(harness, 3)
    assert harness.fetch_ids_by_hour() == {hour: sent[hour] for hour in loaded_hours}

    states = {
        entry["start"]: entry["state"]
        for entry in invoke_cli_json("status", *build_window_options(harness, 3, 4))["slices"]
    }
    assert states[make_time(3).isoformat()] == ("loaded" if expired_before == 4 else "partial")
    if expired_before == 4:
        assert run_task(harness, 4)["rows_added"] == 3
        run_suggested_commands(str(error.value))
        assert harness.fetch_ids() == [*sent[0], *flatten_ids(sent)[expired_before:]]
        assert_audit_passes(harness, 0, 5)


@pytest.mark.slow
def test_catch_up_with_expired_own_window_loads_nothing(create_harness):
    harness = create_harness(kafka_partitions=1)
    sent = harness.send_hours(range(5))
    run_task(harness, 0)
    harness.topics.delete_records(harness.topic, 0, 12)
    with pytest.raises(AirflowFailException, match=r"(?s)no longer holds.*is unchanged"):
        run_task(harness, 3)
    assert harness.list_partitions() == ["dt=2023-04-25/hr=00"]
    assert harness.fetch_ids() == sent[0]


@pytest.mark.slow
def test_catch_up_with_on_existing_skip_ignores_external_writers_partition(create_harness):
    harness = create_harness(kafka_partitions=1)
    sent = harness.send_hours(range(3))
    harness.session.execute(f"INSERT INTO {harness.table} VALUES (0, 'name0', '2023-04-25', '01')")
    for hour in (0, 2):
        run_task(harness, hour, partition={"dt": "{{ ds }}", "hr": "%H"}, on_existing="skip")
    assert harness.fetch_ids_by_hour() == {0: sent[0], 1: [0], 2: sent[2]}


@pytest.mark.thorough
def test_catch_up_with_on_existing_skip_advances_watermark_past_external_writers_partition(create_harness):
    harness = create_harness(kafka_partitions=1)
    harness.session.execute(f"INSERT INTO {harness.table} VALUES (0, 'name0', '2023-04-25', '01')")
    results = [run_task(harness, hour, on_existing="skip") for hour in (0, 2)]
    assert [result["watermark"] for result in results] == [make_time(hour).isoformat() for hour in (1, 3)]


@pytest.mark.thorough
def test_catch_up_with_templated_partition_fails_with_an_airflow_backfill(create_harness):
    harness = create_harness(kafka_partitions=1)
    sent = harness.send_hours([0, 3, 24])
    partition = {"dt": "{{ ds }}", "hr": "%H"}
    run_task(harness, 0, partition=partition)
    # The skipped hour has no record.
    assert run_task(harness, 2, partition=partition)["watermark"] == make_time(3).isoformat()

    with pytest.raises(AirflowFailException, match=r"templates in partition\.dt") as error:
        run_task(harness, 24, partition=partition)

    assert harness.fetch_rows("dt, id") == sorted(
        [*(("2023-04-25", id_) for id_ in sent[0]), *(("2023-04-26", id_) for id_ in sent[24])], key=repr
    )
    command = str(error.value).partition("run: ")[2]
    assert shlex.split(command)[:9] == [
        *("airflow", "backfill", "create", "--dag-id", "hourly"),
        *("--from-date", "2023-04-25T02:00:01+00:00", "--to-date", "2023-04-25T23:59:59+00:00"),
    ]
    assert [finding["mend"] for finding in get_audit_findings(harness, 0, 25)] == [command]
    assert "has no value" in invoke_cli("backfill", *build_load_options(harness, 3, 4)[:-2], code=1).stderr


@pytest.mark.thorough
def test_catch_up_past_the_slice_limit_fails_with_a_backfill(create_harness, monkeypatch):
    monkeypatch.setattr(catch_up, "MAX_CATCH_UP_SLICES", 1)
    harness = create_harness(kafka_partitions=1)
    sent = harness.send_hours(range(4))
    run_task(harness, 0)
    with pytest.raises(AirflowFailException, match="more than 1 slices") as error:
        run_task(harness, 3)
    run_suggested_commands(str(error.value))
    assert harness.fetch_ids_by_hour() == sent


@pytest.mark.parametrize(
    ("value", "has_run_conf", "expected"),
    [
        ("%Y-%m-%d", False, []),
        ("{{ var.value.region }}-{{ params.site }}", False, []),
        ("{{ params.site }}", True, ["partition.dt"]),
        ("{{ data_interval_start | ds }}", False, ["partition.dt"]),
        ("{% for site in params.sites %}{{ site }}{% endfor %}", False, []),
        (7, False, []),
    ],
)
def test_find_run_dependent_arguments_names_templates_of_the_run(value, has_run_conf, expected):
    names = find_run_dependent_arguments({"partition": {"DT": value}}, Environment(), has_run_conf=has_run_conf)
    assert list(names) == expected
