"""The example DAGs under a real scheduler, which authenticates to Kafka with a password and to Spark with a token."""

import json
import re
import secrets
import shutil
import socket
import time
from collections import Counter
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import combinations
from pathlib import Path
from runpy import run_path

import pytest

from airflow_provider_lindorm_kafka.assets import table_asset
from airflow_provider_lindorm_kafka.cli.demo import flights
from airflow_provider_lindorm_kafka.cli.demo.airflow_subprocess import EXAMPLE_DAGS_DIRECTORY, AirflowSubprocess
from airflow_provider_lindorm_kafka.local.process import LOOPBACK
from tests.dags.cluster import FAILING_TASK_ID, Cluster
from tests.dags.flights import send_flights
from tests.support.harness import mark_thorough
from tests.support.topics import build_sasl_config, make_time

pytestmark = pytest.mark.slow

MAX_ACTIVE_RUNS = 4
FLIGHTS_TOPIC = f"flights-{secrets.token_hex(6)}"
BACKFILLS = {"evening": range(21, 24), "whole_day": range(24)}  # copies of flights_hourly, and their hours
TOKEN = secrets.token_hex(8)
NOTE = '{"note": "at last"}'
SENSOR = "airflow_provider_lindorm_kafka.sensors.partition.KafkaPartitionSensor"  # each poke would send events


@pytest.fixture
def statsd():
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind((LOOPBACK, 0))
        listener.setblocking(False)
        yield listener


@pytest.fixture(scope="module")
def sent_flights(topics):
    return send_flights(topics, FLIGHTS_TOPIC)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, stack, lindorm_connection):
    home = tmp_path_factory.mktemp("airflow")
    settings = {
        "AIRFLOW_CONN_LINDORM_DEFAULT": json.dumps(lindorm_connection | {"extra": {"token": TOKEN}}),
        "AIRFLOW_CONN_KAFKA_DEFAULT": json.dumps({"conn_type": "kafka", "extra": build_sasl_config(stack)}),
        "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "false",  # or it would also load the current hour
    }
    shutil.copytree(Path(__file__).with_name("extra"), home / "dags")
    example = (
        (EXAMPLE_DAGS_DIRECTORY / "flights_hourly.py")
        .read_text()
        .replace('topic="flights"', f'topic="{FLIGHTS_TOPIC}"')
    )
    for name in BACKFILLS:
        (home / "dags" / f"{name}.py").write_text(re.sub('"flights(_hourly)?"', f'"{name}"', example))
    with Cluster(AirflowSubprocess(home, settings, home / "dags"), MAX_ACTIVE_RUNS) as cluster:
        cluster.start()
        yield cluster


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["evening", "whole_day"])
def test_backfill_and_reprocessing_load_each_flight_once(cluster, sent_flights, spark, database, stack, name):
    hours = BACKFILLS[name]
    expected = Counter(flight.expected_row for flight in sent_flights if flight.scheduled_time.hour in hours)
    [create_sql, *_] = run_path(str(EXAMPLE_DAGS_DIRECTORY / "flights_tables.py"))["dag"].get_task("create").sql
    spark.execute(create_sql.replace(" flights ", f" {database}.{name} "))
    cluster.unpause_only(name)
    for backfill_count, options in enumerate([(), ("--reprocess-behavior=completed", "--run-backwards")], 1):
        with cluster.run_scheduler(
            *("backfill", "create", f"--dag-id={name}", f"--max-active-runs={MAX_ACTIVE_RUNS}", *options),
            f"--from-date={flights.HOUR_ENDS[hours[0]].isoformat()}",
            f"--to-date={flights.HOUR_ENDS[hours[-1]].isoformat()}",
        ):
            cluster.wait_until("SELECT count(completed_at) = ? FROM backfill WHERE dag_id = ?", backfill_count, name)

        assert cluster.fetch_rows("SELECT state FROM dag_run WHERE dag_id = ?", name) == [("success",)] * len(hours)
        spark.execute(f"REFRESH TABLE {database}.{name}")
        assert Counter(spark.execute(f"SELECT * FROM {database}.{name}")) == expected
        partitions = sorted(spark.execute(f"SHOW PARTITIONS {database}.{name}"))
        assert partitions == [(f"dt=2013-01-01/hr={hour:02}",) for hour in hours]

    loads = cluster.fetch_rows(
        "SELECT start_date, end_date FROM task_instance WHERE dag_id = ? AND task_id = 'load' AND try_number = 2", name
    )
    assert len(loads) == len(hours)
    assert any(later[0] < earlier[1] for earlier, later in combinations(sorted(loads), 2)), "no two loads overlapped"
    results = cluster.fetch_return_values(name, "load")
    assert sum(result["rows_written"] for result in results) == expected.total()
    assert {result["strategy"] for result in results} == {"error", "latest"}
    assert_no_secret_is_stored(cluster, stack)


def create_schedule_table(cluster, spark, database, name):
    spark.execute(f"CREATE TABLE {database}.{name} (id INT) USING parquet PARTITIONED BY (dt STRING, hr STRING)")
    cluster.unpause_only(name)


@pytest.mark.parametrize(
    ("name", "run_hours", "expected", "event_count"),
    [
        ("plain_hourly", (7, 8), [(6, "06"), (7, "07")], 2),
        ("keyed_hourly", (7, 7), [(7, "07")], 1),
        mark_thorough("plain_daily", (24, 25), [(hour, "all") for hour in range(5, 10)], 1),
    ],
)
def test_backfill_without_data_intervals_loads_each_tick_or_partition_key(
    cluster, topics, spark, database, name, run_hours, expected, event_count
):
    topics.send(topic := topics.create(), [(0, make_time(hour, 30), {"id": hour}) for hour in (*range(5, 10), 24)])
    create_schedule_table(cluster, spark, database, name)
    dates = (
        f"--{side}-date={make_time(hour).isoformat()}" for side, hour in zip(("from", "to"), run_hours, strict=True)
    )
    command = ("backfill", "create", f"--dag-id={name}", "--run-backwards", *dates)
    with cluster.run_scheduler(*command, AIRFLOW_VAR_TOPIC=topic):
        cluster.wait_until("SELECT count(completed_at) FROM backfill WHERE dag_id = ?", name)

    states = cluster.fetch_rows("SELECT state FROM dag_run WHERE dag_id = ?", name)
    assert states == [("success",)] * len(set(run_hours))
    spark.execute(f"REFRESH TABLE {database}.{name}")
    assert sorted(spark.execute(f"SELECT id, hr FROM {database}.{name}")) == expected
    query = "SELECT count(*) FROM asset_event JOIN asset ON asset.id = asset_id WHERE uri = ?"
    assert cluster.fetch_rows(query, table_asset(name).uri) == [(event_count,)]


@pytest.mark.thorough
def test_scheduled_partition_run_is_rescheduled_until_its_partition_ends(cluster, topics, spark, database):
    create_schedule_table(cluster, spark, database, name := "keyed_minutely")
    settings = {"AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "true", "AIRFLOW_VAR_TOPIC": topics.create()}
    query = "FROM dag_run WHERE dag_id = ? AND state = 'success'"
    with cluster.run_scheduler("version", **settings):
        cluster.wait_until("SELECT count(*) FROM task_instance WHERE dag_id = ? AND state = 'up_for_reschedule'", name)
        cluster.wait_until(f"SELECT count(*) {query}", name)

    [(key,), *_] = cluster.fetch_rows(f"SELECT partition_key {query}", name)
    start = datetime.fromisoformat(f"{key}Z")
    window = {"start": start.isoformat(), "end": (start + timedelta(minutes=1)).isoformat()}
    assert window in [result["window"] for result in cluster.fetch_return_values(name, "load")]


def test_loads_after_sensors_report_assets_sql_lineage_and_metrics(cluster, topics, stack, spark, database, statsd):
    topic = topics.create(partitions=2)
    for table in ("notes", "copies", "numbers"):
        spark.execute(
            f"CREATE TABLE {database}.{table} (note {'INT' if table == 'numbers' else 'STRING'}) USING parquet"
        )
    events = cluster.home / "lineage.log"
    cluster.unpause_only("waiting", "after_notes", "after_copies", "after_numbers")
    settings = {
        "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "true",  # asset-triggered runs require it
        "AIRFLOW__METRICS__STATSD_ON": "true",
        "AIRFLOW__METRICS__STATSD_HOST": LOOPBACK,
        "AIRFLOW__METRICS__STATSD_PORT": str(statsd.getsockname()[1]),
        "AIRFLOW__METRICS__METRICS_ALLOW_LIST": "lindorm_kafka",
        "AIRFLOW__OPENLINEAGE__TRANSPORT": json.dumps({"type": "file", "log_file_path": str(events), "append": True}),
        "AIRFLOW__OPENLINEAGE__INCLUDE_FULL_TASK_INFO": "true",
        "AIRFLOW__OPENLINEAGE__EXECUTION_TIMEOUT": "120",
        "AIRFLOW__OPENLINEAGE__DISABLED_FOR_OPERATORS": SENSOR,
    }
    trigger = ("dags", "trigger", "waiting", f"--conf={json.dumps({'topic': topic})}")
    with cluster.run_scheduler(*trigger, **settings), cluster.run_triggerer():
        cluster.wait_until(
            "SELECT count(*) FROM task_reschedule JOIN task_instance t ON t.id = ti_id WHERE dag_id = 'waiting'"
        )
        cluster.wait_until("SELECT count(*) = 2 FROM trigger WHERE triggerer_id IS NOT NULL")
        deferred = cluster.fetch_rows("SELECT task_id FROM task_instance WHERE state = 'deferred' ORDER BY 1")
        assert deferred == [("deferring",), ("watermark",)]
        assert_no_secret_is_stored(cluster, stack)

        topics.send(topic, [(0, make_time(7, 30), NOTE)])
        cluster.wait_until("SELECT state = 'failed' FROM dag_run WHERE dag_id = 'waiting'")
        cluster.wait_until("SELECT count(*) = 2 FROM dag_run WHERE dag_id LIKE 'after%' AND state = 'success'")
        cluster.wait_for_tasks_to_exit()
    for sensor in ("deferring", "rescheduling"):
        assert cluster.fetch_return_values("waiting", sensor) == [{"strategy": "latest", "empty_partitions": [1]}]
    assert cluster.fetch_return_values("waiting", "watermark") == [{"watermark": make_time(8).isoformat()}]
    assert "at last" in json.dumps(cluster.fetch_return_values("waiting", "read"))
    assert_assets_started_their_dags(cluster, topic, database)
    assert_sql_was_rendered(cluster, topic)
    assert_lineage_was_sent(events, topic, database, stack)
    assert_metrics_were_sent(statsd, database)
    assert_no_secret_is_stored(cluster, stack)


def assert_assets_started_their_dags(cluster, topic, database):
    events = cluster.fetch_rows(
        "SELECT uri, asset_event.extra FROM asset_event JOIN asset ON asset.id = asset_id "
        "WHERE source_dag_id = 'waiting'"
    )
    assert sorted(uri for uri, _ in events) == sorted(
        f"hive://lindorm_default/{schema}/{table}" for schema in (database, "~") for table in ("notes", "copies")
    )
    [event_extra] = cluster.fetch_return_values("after_notes", "report")
    assert event_extra == {
        "table": f"{database}.notes",
        "topics": [topic],
        "start": make_time(7).isoformat(),
        "end": make_time(8).isoformat(),
        "partitions": [],
        "skipped_partitions": [],
        "rows_read": 1,
        "rows_written": 1,
        "rows_added": 1,
        "rows_rejected": 0,
        "rows_skipped": 0,
        "rows_duplicate": 0,
        "rows_late": 0,
    }
    assert [json.loads(extra)["rows_written"] for _, extra in events] == [1] * 4
    assert sorted(cluster.fetch_rows("SELECT dag_id FROM dag_run WHERE dag_id LIKE 'after%'")) == [
        ("after_copies",),
        ("after_notes",),
    ]


def assert_sql_was_rendered(cluster, topic):
    for task_id in ("read", "load", "mapped", FAILING_TASK_ID):
        assert f"""'assign' = '{{"{topic}":[0]}}'""" in cluster.fetch_rendered_fields("waiting", task_id)["kafka_sql"]
    assert re.search(r"(?s)INSERT .*;\n-- ran for ", cluster.fetch_rendered_fields("waiting", "load")["load_sql"])
    assert re.search(
        r"(?s)INSERT .*;\n-- FAILED after ", cluster.fetch_rendered_fields("waiting", FAILING_TASK_ID)["load_sql"]
    )


def assert_lineage_was_sent(file, topic, database, stack):
    events = {
        (event["job"]["name"], event["eventType"]): event for event in map(json.loads, file.read_text().splitlines())
    }
    kafka, hive = f"kafka://{stack.sasl_bootstrap_servers}", f"hive://{stack.host}:{stack.port}"

    def get_datasets(task_id, state):
        event = events[f"waiting.{task_id}", state]
        return [[(dataset["namespace"], dataset["name"]) for dataset in event[side]] for side in ("inputs", "outputs")]

    assert (
        get_datasets("load", "START")
        == get_datasets("load", "COMPLETE")
        == [[(kafka, topic)], [(hive, f"{database}.notes")]]
    )
    assert get_datasets("mapped", "COMPLETE") == [[(kafka, topic)], [(hive, f"{database}.copies")]]
    assert get_datasets(FAILING_TASK_ID, "FAIL") == [[(kafka, topic)], [(hive, f"{database}.numbers")]]
    assert get_datasets("read", "COMPLETE") == [[(kafka, topic)], []]
    loaded = events["waiting.load", "COMPLETE"]
    assert loaded["run"]["facets"]["airflow"]["task"]["on_existing"] == "fail"  # the attributes are published
    [output] = loaded["outputs"]
    assert [(field["name"], field["type"]) for field in output["facets"]["schema"]["fields"]] == [("note", "STRING")]
    [origin] = output["facets"]["columnLineage"]["fields"]["note"]["inputFields"]
    assert (origin["namespace"], origin["name"], origin["field"]) == (kafka, topic, "note")
    assert output["outputFacets"]["outputStatistics"]["rowCount"] == 1


def assert_metrics_were_sent(statsd, database):
    lines = []
    with suppress(BlockingIOError):
        while True:
            lines += statsd.recv(2**16).decode().splitlines()
    prefix = f"airflow.lindorm_kafka.{database}__notes."
    sent = dict(line.removeprefix(prefix).split(":") for line in lines if line.startswith(prefix))
    assert float(sent.pop("duration").removesuffix("|ms")) > 100
    assert int(sent.pop("lag_seconds").removesuffix("|g")) == pytest.approx(
        time.time() - make_time(8).timestamp(), abs=900
    )
    assert int(sent.pop("watermark_lag_seconds").removesuffix("|g")) == pytest.approx(
        time.time() - make_time(8).timestamp(), abs=900
    )
    assert sent == {
        "watermark": f"{make_time(8).timestamp():.0f}|g",
        "rows_read": "1|c",
        "rows_written": "1|c",
        "rows_rejected": "0|c",
        "rows_skipped": "0|c",
        "rows_duplicate": "0|c",
        "rows_late": "0|c",
        "estimated_bytes": f"{len(NOTE)}|c",
        "lag_offsets": "0|g",
    }
    assert lines.count("airflow.lindorm_kafka.rows_written:1|c") == 2  # not the load that failed


def assert_no_secret_is_stored(cluster, stack):
    stored = cluster.read_stored_text()
    assert "lindorm_default" in stored["database"]  # a rendered field: the connections are in the environment
    assert any("task_id=" in name and text for name, text in stored.items())
    password = stack.sasl_password.split()[0]  # the part that no escaping changes
    assert [name for name, text in stored.items() if password in text or TOKEN in text] == []
    assert [name for name, text in stored.items() if "in-the-dag-file" in text and name != "database"] == []
