"""Sensors that cannot succeed until the test sends a record, loads of that record, and DAGs that follow the loads."""

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task

from airflow_provider_lindorm_kafka.assets import table_asset
from airflow_provider_lindorm_kafka.operators import KafkaSqlOperator, KafkaToHiveOperator
from airflow_provider_lindorm_kafka.sensors import KafkaPartitionSensor, TableWatermarkSensor

TOPIC = "{{ dag_run.conf.topic }}"
DEFAULT_ARGS = {
    "start": "2023-04-25T07:00Z",
    "end": "2023-04-25T08:00Z",
    "session_conf": {"fs.oss.accessKeyId": "in-the-dag-file"},  # a name that Airflow's masker does not know
}

with DAG("waiting", schedule=None, default_args=DEFAULT_ARGS):
    sensor_arguments = {"topic": TOPIC, "on_empty_topic": "wait", "poke_interval": 5}
    deferring = KafkaPartitionSensor(task_id="deferring", deferrable=True, **sensor_arguments)
    rescheduling = KafkaPartitionSensor(task_id="rescheduling", mode="reschedule", **sensor_arguments)
    # With a secret in session_conf, it would wait on the worker.
    TableWatermarkSensor(task_id="watermark", table="notes", deferrable=True, poke_interval=5, session_conf={})
    read = KafkaSqlOperator(
        task_id="read",
        topics={"kafka_tbl": TOPIC},
        sql="SELECT CAST(value AS STRING) FROM kafka_tbl",
        offset_strategy=deferring.output["strategy"],
    )

    load = KafkaToHiveOperator(task_id="load", topic=TOPIC, table="notes")
    mapped = KafkaToHiveOperator.partial(task_id="mapped", topic=TOPIC).expand(table=["copies"])
    failing = KafkaToHiveOperator(task_id="failing", topic=TOPIC, table="numbers")

    rescheduling >> [read, load, mapped, failing]

with DAG("after_notes", schedule=[table_asset("Notes")]):

    @task(task_id="report")
    def get_event_extra(triggering_asset_events=None):
        [event] = triggering_asset_events[table_asset("notes")]
        return event.extra

    get_event_extra()

for table in ("copies", "numbers"):
    with DAG(f"after_{table}", schedule=[table_asset(table)]):
        EmptyOperator(task_id="start")
