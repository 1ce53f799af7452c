"""A plain hourly DAG whose sensor must defer, because its window is loaded only after its first check."""

from airflow.sdk import DAG

from airflow_provider_lindorm_kafka.operators import KafkaToHiveOperator
from airflow_provider_lindorm_kafka.sensors import TableWatermarkSensor


class LoadingSensor(TableWatermarkSensor):
    def defer(self, *, trigger, **kwargs):
        start, end = trigger.window
        KafkaToHiveOperator(task_id="load", topic=self.params["topic"], table=self.table, start=start, end=end).execute(
            {}
        )
        super().defer(trigger=trigger, **kwargs)


with DAG("watermark", schedule="@hourly", params={"topic": ""}) as dag:
    LoadingSensor(task_id="wait", table="notes", deferrable=True, timeout=120)
