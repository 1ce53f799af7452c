"""One load for each entry of `many_topics.yaml`, which lists arguments of `KafkaToHiveOperator`.

Create the pool first, with one slot for each concurrent load: `airflow pools set lindorm 4 "Kafka loads"`.
"""

from pathlib import Path

import pendulum
import yaml
from airflow.sdk import DAG

from airflow_provider_lindorm_kafka.operators import KafkaToHiveOperator

LOADS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())

with DAG(
    "many_topics",
    schedule="@hourly",
    start_date=pendulum.datetime(2023, 4, 25),
    catchup=False,
    doc_md=__doc__,
) as dag:
    KafkaToHiveOperator.partial(
        task_id="load",
        pool="lindorm",
        map_index_template="{{ task.table }}",  # labels each load in Airflow's UI
        schema="create",
    ).expand_kwargs(LOADS)
