from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from airflow_provider_lindorm_kafka.core.errors import StatementError
from airflow_provider_lindorm_kafka.core.formats.columns import EVENT_TIME
from airflow_provider_lindorm_kafka.core.planning.layout import PartitionLayout
from airflow_provider_lindorm_kafka.core.sql.template import TableName
from airflow_provider_lindorm_kafka.core.sql.types import STRING, Column
from airflow_provider_lindorm_kafka.core.window import HOUR, MINUTE, Window
from airflow_provider_lindorm_kafka.core.writers.append.single_pass import NearbyPartitions

START_MS = int(datetime.fromisoformat("2023-11-05T12:10Z").timestamp()) * 1000  # after New York's clock change
WINDOW = Window(START_MS, START_MS + HOUR)


def find_nearby(patterns, zone, window=WINDOW):
    columns = tuple(Column(f"part{index}", STRING) for index in range(len(patterns)))
    by_name = {column.name: pattern for column, pattern in zip(columns, patterns, strict=True)}
    layout = PartitionLayout(TableName(("target",)), columns, by_name, ZoneInfo(zone))
    return layout, NearbyPartitions.find(layout, window, 30)


def select_partitions(spark, layout, nearby, times_ms):
    values = list(nearby.build_columns(layout.columns).values())
    rows = t"SELECT timestamp_millis(col) AS {EVENT_TIME} FROM (SELECT explode(array({times_ms})))"
    return spark.execute(t"SELECT {values} FROM ({rows})")


@pytest.mark.parametrize(
    ("patterns", "zone"),
    [
        (["%Y-%m-%d", "%H"], "America/New_York"),
        (["%Y%m%d", "web"], "America/New_York"),
        (["%G-%V", "%a", "%I%p"], "Asia/Kathmandu"),
        (["%Y", "%m"], "Australia/Lord_Howe"),
        (["%F %R"], "UTC"),
        (["web"], "UTC"),
    ],
)
def test_nearby_partitions_in_sql_equal_strftime_at_each_boundary(spark, patterns, zone):
    layout, nearby = find_nearby(patterns, zone)
    times_ms = [time_ms for interval in nearby.intervals for time_ms in (interval.start_ms, interval.end_ms - 1)]
    assert select_partitions(spark, layout, nearby, times_ms) == list(map(layout.get_partition, times_ms))


def test_nearby_partitions_in_sql_reject_time_outside_intervals(spark):
    layout, nearby = find_nearby(["%F", "%H"], "UTC")
    for time_ms in (min(nearby.intervals).start_ms - 1, max(nearby.intervals).end_ms):
        with pytest.raises(StatementError, match="far from its window"):
            select_partitions(spark, layout, nearby, [time_ms])


@pytest.mark.parametrize(
    ("patterns", "minute", "expected"),
    [(["%F", "%H"], 0, False), (["%F", "%H"], 10, True), (["%F"], 0, True), (["%H"], 0, True)],
)
def test_nearby_partitions_detect_partition_with_late_and_other_rows(patterns, minute, expected):
    start_ms = START_MS + (minute - 10) * MINUTE
    assert find_nearby(patterns, "UTC", Window(start_ms, start_ms + HOUR))[1].has_mixed_partition == expected
