"""Partitions the topic `clicks` by the hour of each record's `ts`, and by its `region`.

A late record is appended to the partition of its event time. One over three days late goes to `clicks_quarantine`.
"""

import pendulum
from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
from airflow.sdk import DAG

from airflow_provider_lindorm_kafka.operators import KafkaToHiveOperator

with DAG(
    "clicks_by_event_time",
    schedule="@hourly",
    start_date=pendulum.datetime(2023, 4, 25),
    catchup=False,
    doc_md=__doc__,
) as dag:
    create = SQLExecuteQueryOperator(
        task_id="create",
        conn_id="lindorm_default",
        sql="""
            CREATE TABLE IF NOT EXISTS clicks (user_id BIGINT, page STRING)
            USING parquet PARTITIONED BY (dt STRING, hr STRING, region STRING)
        """,
    )
    load = KafkaToHiveOperator(
        task_id="load",
        topic="clicks",
        table="clicks",
        partition={"dt": "%Y-%m-%d", "hr": "%H", "region": "$.region"},
        timezone="Europe/Berlin",
        event_time="$.ts",
        max_lateness="3d",
        on_bad_record="quarantine",
    )

    create >> load
