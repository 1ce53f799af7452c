"""Joins a day of the topic `flights` with the Hive table `airlines`. `flights_tables` creates the tables.

`KafkaSqlOperator` runs its SQL again on a retry, so the statement overwrites the day's partition.
"""

import pendulum
from airflow.sdk import DAG
from airflow.timetables.interval import CronDataIntervalTimetable

from airflow_provider_lindorm_kafka.operators import KafkaSqlOperator

with DAG(
    "flights_by_airline",
    schedule=CronDataIntervalTimetable("@daily", timezone="America/New_York"),  # select uses the interval
    start_date=pendulum.datetime(2013, 1, 1, tz="America/New_York"),
    catchup=False,
    doc_md=__doc__,
) as dag:
    KafkaSqlOperator(
        task_id="join",
        topics={"kafka_tbl": "flights"},
        # The day is in the SELECT: with PARTITION (dt = '...'), Spark would truncate the partition before the job.
        sql="""
            INSERT OVERWRITE flights_by_airline
            SELECT airlines.name, count(*), '{{ data_interval_start.astimezone(dag.timezone) | ds }}' AS dt
            FROM kafka_tbl
            JOIN airlines ON airlines.carrier = get_json_object(CAST(kafka_tbl.value AS STRING), '$.carrier')
            GROUP BY airlines.name
        """,
    )
