"""A load of half days into daily partitions, and a DAG that runs for each complete day."""

import os
from datetime import UTC, datetime

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, CronDataIntervalTimetable, PartitionedAssetTimetable, StartOfDayMapper

from airflow_provider_lindorm_kafka.assets import partition_asset
from airflow_provider_lindorm_kafka.operators import KafkaToHiveOperator

TABLE = os.environ["TEST_TABLE"]


class FailingOnceOperator(KafkaToHiveOperator):
    """The first try that completes a day fails after its commit."""

    def execute(self, context):
        result = super().execute(context)
        if context["ti"].try_number == 1 and partition_asset(TABLE) in self.outlets:
            raise RuntimeError("Failed between the commit and the task's success.")
        return result


with DAG(
    "producer", schedule=CronDataIntervalTimetable("0 */12 * * *", "UTC"), end_date=datetime(2024, 1, 1, tzinfo=UTC)
):
    FailingOnceOperator(
        task_id="load",
        topic=os.environ["TEST_TOPIC"],
        table=TABLE,
        partition={"dt": "%Y-%m-%d"},
        retries=1,
        retry_delay=1,
    )

daily = PartitionedAssetTimetable(assets=partition_asset(TABLE), default_partition_mapper=StartOfDayMapper())
with DAG("consumer", schedule=daily):
    EmptyOperator(task_id="start")
