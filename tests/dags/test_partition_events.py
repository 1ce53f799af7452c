"""Partition events under a real scheduler: a parallel, newest-first backfill of two days."""

import json
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import pytest

from airflow_provider_lindorm_kafka.assets import partition_asset, table_asset
from airflow_provider_lindorm_kafka.cli.demo.airflow_subprocess import AirflowSubprocess
from airflow_provider_lindorm_kafka.testing.environment import open_session
from tests.dags.cluster import Cluster
from tests.support.topics import make_time

pytestmark = pytest.mark.slow

START_HOURS = range(0, 48, 12)
DAYS = [f"{make_time(hour):%Y-%m-%d}" for hour in (0, 24)]


@pytest.fixture(scope="module")
def table(stack, database):
    with closing(open_session(stack)) as spark:
        spark.execute(f"CREATE TABLE {database}.orders (id INT, dt STRING) USING parquet PARTITIONED BY (dt)")
    return f"{database}.orders"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, stack, topics, table):
    """A cluster that has finished the backfill."""
    topics.send(topic := topics.create(), [(0, make_time(hour, 30), {"id": hour}) for hour in START_HOURS])
    env = stack.build_connection_env() | {"TEST_TOPIC": topic, "TEST_TABLE": table}
    airflow = AirflowSubprocess(tmp_path_factory.mktemp("airflow"), env, Path(__file__).with_name("partitioned"))
    with Cluster(airflow, len(START_HOURS)) as cluster:
        cluster.start()
        cluster.unpause_only("producer", "consumer")
        run_backfill(cluster, 1)
        yield cluster


def run_backfill(cluster, number):
    with cluster.run_scheduler(
        *("backfill", "create", "--dag-id=producer", "--run-backwards", "--reprocess-behavior=completed"),
        f"--from-date={make_time(START_HOURS[0]).isoformat()}",
        f"--to-date={make_time(START_HOURS[-1]).isoformat()}",
    ):
        cluster.wait_until("SELECT count(completed_at) = ? FROM backfill", number)
        cluster.wait_until("SELECT count(*) = 0 FROM asset_partition_dag_run WHERE created_dag_run_id IS NULL")


def assert_each_day_was_announced_once(cluster, table, load_count):
    query = "SELECT partition_key, asset_event.extra FROM asset_event JOIN asset ON asset.id = asset_id WHERE uri = ?"
    events = cluster.fetch_rows(query, partition_asset(table).uri)
    assert sorted((key, json.loads(extra)["revisions"]) for key, extra in events) == [
        (f"{day}T00:00:00", []) for day in DAYS
    ]
    assert sorted(cluster.fetch_rows("SELECT partition_key FROM dag_run WHERE dag_id = 'consumer'")) == [
        (day,) for day in DAYS
    ]
    assert [key for key, _ in cluster.fetch_rows(query, table_asset(table).uri)] == [None] * load_count


def test_parallel_backfill_with_failures_after_commit_runs_consumer_once_for_each_day(cluster, table):
    assert_each_day_was_announced_once(cluster, table, len(START_HOURS))
    tries = cluster.fetch_rows("SELECT start_date, end_date, try_number FROM task_instance WHERE task_id = 'load'")
    assert max(number for *_, number in tries) == 2
    assert any(later[0] < earlier[1] for earlier, later in pairwise(sorted(tries))), "no two loads overlapped"


@pytest.mark.thorough
def test_cleared_runs_without_changes_emit_no_partition_event(cluster, table):
    run_backfill(cluster, 2)
    assert_each_day_was_announced_once(cluster, table, 2 * len(START_HOURS))
