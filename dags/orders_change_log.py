"""Keeps the table `orders` equal to MySQL's `shop.orders`, from Canal's messages in the topic `binlog`.

Runs may execute in any order. Repeating an old run restores no deleted or outdated row.
"""

import pendulum
from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
from airflow.sdk import DAG

from airflow_provider_lindorm_kafka.operators import KafkaToHiveOperator

with DAG(
    "orders_change_log",
    schedule="@hourly",
    start_date=pendulum.datetime(2023, 4, 25),
    catchup=False,
    max_active_runs=1,  # concurrent runs are safe, but each rewrites the table until its commit succeeds
    doc_md=__doc__,
) as dag:
    create = SQLExecuteQueryOperator(
        task_id="create",
        conn_id="lindorm_default",
        sql="CREATE TABLE IF NOT EXISTS orders (id BIGINT, status STRING, total DECIMAL(12,2)) USING parquet",
    )
    load = KafkaToHiveOperator(
        task_id="load",
        topic="binlog",
        table="orders",
        format="canal-json",
        format_options={"table": "shop.orders"},
        primary_key=["id"],
    )

    create >> load
