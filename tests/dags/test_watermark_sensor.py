"""`TableWatermarkSensor` under `dag.test`, which runs its trigger inline. test_scheduler.py uses a triggerer."""

import json
from pathlib import Path

import pytest

from airflow_provider_lindorm_kafka.cli.demo.airflow_subprocess import AirflowSubprocess
from tests.support.topics import make_time


@pytest.mark.thorough
def test_deferred_sensor_in_dag_test_returns_watermark(tmp_path, stack, topics, spark, database, lindorm_connection):
    topics.send(topic := topics.create(), [(0, make_time(7, 30), {"id": 1})])
    spark.execute(f"CREATE TABLE {database}.notes (id INT) USING parquet")
    env = stack.build_connection_env() | {"AIRFLOW_CONN_LINDORM_DEFAULT": json.dumps(lindorm_connection)}
    with AirflowSubprocess(tmp_path, env, Path(__file__).with_name("deferring")) as airflow:
        assert airflow.run_dag("watermark", make_time(8), topic=topic) == {
            "wait": {"watermark": make_time(8).isoformat()}
        }
