"""DAGs whose runs have no data interval. Each has a table of its own name."""

from datetime import UTC, datetime

from airflow.sdk import DAG, CronPartitionTimetable

from airflow_provider_lindorm_kafka.operators import KafkaToHiveOperator
from airflow_provider_lindorm_kafka.sensors import KafkaPartitionSensor

TOPIC = "{{ var.value.topic }}"
HOURLY = {"dt": "%Y-%m-%d", "hr": "%H"}
START_DATE = datetime(2023, 4, 25, tzinfo=UTC)

with DAG("plain_hourly", schedule="@hourly", start_date=START_DATE):
    wait = KafkaPartitionSensor(task_id="wait", topic=TOPIC)
    wait >> KafkaToHiveOperator(task_id="load", topic=TOPIC, table="plain_hourly", partition=HOURLY)

with DAG("plain_daily", schedule="@hourly", start_date=START_DATE):
    KafkaToHiveOperator(task_id="load", topic=TOPIC, table="plain_daily", partition={"dt": "%Y-%m-%d", "hr": "all"})

with DAG("keyed_hourly", schedule=CronPartitionTimetable("@hourly", timezone="UTC"), start_date=START_DATE):
    KafkaToHiveOperator(task_id="load", topic=TOPIC, table="keyed_hourly", partition=HOURLY)

next_minute = CronPartitionTimetable("* * * * *", timezone="UTC", run_offset=1)  # it ends after its task starts

with DAG("keyed_minutely", schedule=next_minute, max_active_runs=1):
    KafkaToHiveOperator(task_id="load", topic=TOPIC, table="keyed_minutely", partition=HOURLY, grace=0)
