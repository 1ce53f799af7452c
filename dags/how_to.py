"""The example of Lindorm's how-to, on a schedule. A retry duplicates no row."""

import pendulum
from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
from airflow.sdk import DAG

from airflow_provider_lindorm_kafka.operators import KafkaToHiveOperator

with DAG(
    "how_to",
    schedule="@hourly",
    start_date=pendulum.datetime(2023, 4, 25),
    catchup=False,
    doc_md=__doc__,
) as dag:
    create = SQLExecuteQueryOperator(
        task_id="create",
        conn_id="lindorm_default",
        sql="CREATE TABLE IF NOT EXISTS kafka_target_tbl (id LONG, name STRING) USING parquet",
    )
    # The keys of {"id": 1, "name": "name1"} are matched to the table's columns by name.
    load = KafkaToHiveOperator(task_id="load", topic="topic1", table="kafka_target_tbl")

    create >> load
