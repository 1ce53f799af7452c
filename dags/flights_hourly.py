"""Loads each hour of the topic `flights` into its own partition, in New York time.

Runs may be retried, cleared and backfilled in any order, several at once. `flights_tables` creates the table.
To catch up in one run, trigger it with a window: `{"start": "2013-01-01T00:00", "end": "2013-01-02T00:00"}`.
"""

import pendulum
from airflow.sdk import DAG

from airflow_provider_lindorm_kafka.operators import KafkaToHiveOperator
from airflow_provider_lindorm_kafka.sensors import KafkaPartitionSensor

with DAG(
    "flights_hourly",
    schedule="@hourly",
    start_date=pendulum.datetime(2013, 1, 1, tz="America/New_York"),  # the partitions follow this zone
    catchup=False,  # a run also loads any earlier hours that are missing
    params={"start": "", "end": ""},  # if empty, the window is the hour before the run's time
    default_args={"start": "{{ params.start }}", "end": "{{ params.end }}"},
    doc_md=__doc__,
) as dag:
    wait = KafkaPartitionSensor(task_id="wait", topic="flights", deferrable=True)
    load = KafkaToHiveOperator(
        task_id="load",
        topic="flights",
        table="flights",
        partition={"dt": "%Y-%m-%d", "hr": "%H"},
        offset_strategy=wait.output["strategy"],  # "latest" if some Kafka partition is idle
    )

    wait >> load
