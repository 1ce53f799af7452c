"""Divides the mixed events of the topics `airport_*` between two tables, in one read. `flights_tables` creates them.

Cancelled flights and the producer's retries are dropped, and an aircraft's tail number is stored only as a hash.
"""

import pendulum
from airflow.sdk import DAG

from airflow_provider_lindorm_kafka.operators import KafkaToHiveOperator

with DAG(
    "airport_events",
    schedule="@daily",
    start_date=pendulum.datetime(2013, 1, 1, tz="America/New_York"),
    catchup=False,
    doc_md=__doc__,
) as dag:
    KafkaToHiveOperator(
        task_id="load",
        topic_pattern="airport_[A-Z]{3}",
        start="earliest",  # the first run loads all that Kafka holds
        route_by="$.type",
        table={
            "departure": {
                "table": "departures",
                "columns": {"tailnum": "$.aircraft.tailnum", "aircraft_hash": {"sql": "sha2(tailnum, 256)"}},
                "where": "dep_delay IS NOT NULL",
            },
            "schedule": {"table": "scheduled_flights", "explode": "$.flights"},
            "weather": None,
        },
        deduplicate_by="$.event_id",
        event_time="$.time",
        partition={"dt": "%Y-%m-%d"},
    )
