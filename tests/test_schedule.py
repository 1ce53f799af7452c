"""The window of a run that has no data interval, as far as it is known without a ledger."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pendulum
import pytest
from airflow.sdk import (
    DAG,
    Asset,
    AssetOrTimeSchedule,
    CronDataIntervalTimetable,
    CronPartitionTimetable,
    CronTriggerTimetable,
    DayWindow,
    EventsTimetable,
    MultipleCronTriggerTimetable,
    PartitionedAssetTimetable,
    RollupMapper,
    StartOfDayMapper,
    StartOfMonthMapper,
)
from airflow.sdk.exceptions import AirflowRescheduleException

from airflow_provider_lindorm_kafka.core.commands import format_airflow_backfill
from airflow_provider_lindorm_kafka.core.errors import ConflictingArgumentsError, InvalidWindowError
from airflow_provider_lindorm_kafka.core.planning.run_window import WindowSource
from airflow_provider_lindorm_kafka.core.task_settings import TaskSettings
from airflow_provider_lindorm_kafka.core.window import HOUR, Window, parse_window
from airflow_provider_lindorm_kafka.operators import KafkaAuditOperator, KafkaSqlOperator, KafkaToHiveOperator
from airflow_provider_lindorm_kafka.sensors import KafkaPartitionSensor
from airflow_provider_lindorm_kafka.task import get_task_timezone
from tests.support.harness import DAILY, HOURLY
from tests.support.topics import make_run_context

TICK, IDLE_TICK, TRIGGER = WindowSource.TICK, WindowSource.IDLE_TICK, WindowSource.TRIGGER
NEW_YORK = "America/New_York"
ASSET = Asset("upstream")
MONTHLY = {"month": "%Y-%m"}


def parse_time(text):
    """Parse a time of 2023 without its year, in UTC."""
    return pendulum.parse(f"2023-{text}")


def build_window(start, end):
    return parse_window(parse_time(start) if start else "earliest", parse_time(end))


def build_load(schedule, zone="UTC", **arguments):
    with DAG("schedule", schedule=schedule, start_date=pendulum.datetime(2023, 1, 1, tz=zone)):
        return KafkaToHiveOperator(**{"task_id": "load", "topic": "orders", "table": "orders"} | arguments)


def resolve_window(load, context):
    return load._resolve_window(context, get_task_timezone(load, load.timezone))


@pytest.mark.parametrize(
    ("schedule", "arguments", "time", "start", "end", "source"),
    [
        ("@hourly", {"partition": HOURLY}, "04-25T08:00", "04-25T07:00", "04-25T08:00", TICK),
        ("30 * * * *", {"partition": HOURLY}, "04-25T08:30", "04-25T07:00", "04-25T08:00", TICK),
        ("@daily", {"partition": HOURLY}, "04-25T00:00", "04-24T00:00", "04-25T00:00", TICK),
        ("@hourly", {"partition": DAILY}, "04-25T00:00", "04-24T00:00", "04-25T00:00", TICK),
        ("@hourly", {"partition": DAILY}, "04-25T05:00", "04-24T00:00", "04-25T00:00", IDLE_TICK),
        ("@hourly", {"partition": DAILY, "timezone": "+05:30"}, "04-25T19:00", "04-24T18:30", "04-25T18:30", TICK),
        ("@hourly", {"partition": HOURLY}, "04-25T08:20", "04-25T07:00", "04-25T08:00", TRIGGER),
        ("@hourly", {}, "04-25T08:20", "04-25T08:00", "04-25T08:20", TRIGGER),
        ("@hourly", {"partition": DAILY, "event_time": "$.ts"}, "04-25T05:00", "04-25T04:00", "04-25T05:00", TICK),
        ("@hourly", {"partition": {"site": "eu"}}, "04-25T05:00", "04-25T04:00", "04-25T05:00", TICK),
        ("0 9 * * 1-5", {}, "04-24T09:00", "04-21T09:00", "04-24T09:00", TICK),
        ("@daily", {"partition": MONTHLY}, "04-25T00:00", "04-24T00:00", "04-25T00:00", TICK),
        ("@monthly", {"partition": MONTHLY}, "04-01T00:00", "03-01T00:00", "04-01T00:00", TICK),
        ("@daily", {"partition": MONTHLY, "mode": "overwrite"}, "04-25T00:00", "03-01T00:00", "04-01T00:00", IDLE_TICK),
        (timedelta(minutes=90), {}, "04-25T08:07", "04-25T06:37", "04-25T08:07", TICK),
        (timedelta(minutes=90), {"partition": HOURLY}, "04-25T08:07", "04-25T06:00", "04-25T08:00", TICK),
        (None, {"partition": HOURLY}, "04-25T08:20", "04-25T07:00", "04-25T08:00", TRIGGER),
        ("@once", {"partition": HOURLY}, "04-25T08:20", "04-25T07:00", "04-25T08:00", TRIGGER),
        ([ASSET], {"partition": DAILY, "event_time": "$.ts"}, "04-25T08:20", "04-24T00:00", "04-25T08:20", TRIGGER),
        ([ASSET], {}, "04-25T08:20", None, "04-25T08:20", TRIGGER),
        (
            AssetOrTimeSchedule(assets=[ASSET], timetable=CronTriggerTimetable("@daily", timezone="UTC")),
            *({}, "04-25T08:20", "04-25T00:00", "04-25T08:20", TRIGGER),
        ),
        (
            CronDataIntervalTimetable("@daily", timezone="UTC"),
            *({"partition": HOURLY}, "04-25T08:20", "04-25T00:00", "04-25T08:00", TRIGGER),
        ),
        (
            MultipleCronTriggerTimetable("0 6 * * *", "30 18 * * *", timezone="UTC"),
            *({}, "04-25T06:00", "04-24T18:30", "04-25T06:00", TICK),
        ),
        (
            EventsTimetable([parse_time("02-01T00:00"), parse_time("04-25T06:00")]),
            *({}, "04-25T06:00", "02-01T00:00", "04-25T06:00", TICK),
        ),
        ("@hourly", {"start": "earliest"}, "04-25T08:00", "04-25T07:00", "04-25T08:00", TICK),
        ("@hourly", {"end": "2023-04-25T07:50"}, "04-25T08:00", "04-25T06:50", "04-25T07:50", TICK),
        (
            *("@hourly", {"partition": HOURLY, "start": "2023-04-25"}),
            *("04-25T08:20", "04-25T00:00", "04-25T08:00", WindowSource.ARGUMENTS),
        ),
        (
            "@hourly",
            {"route_by": "$.type", "table": {"a": "a", "b": {"table": "b", "partition": HOURLY}}, "partition": DAILY},
            *("04-25T08:00", "04-25T07:00", "04-25T08:00", TICK),
        ),
        (
            "@hourly",
            {"route_by": "$.type", "table": {"a": "a", "b": {"table": "b", "partition": DAILY, "mode": "overwrite"}}},
            *("04-25T00:00", "04-24T00:00", "04-25T00:00", TICK),
        ),
    ],
)
def test_window_without_interval_follows_ticks_and_partitions(schedule, arguments, time, start, end, source):
    run = resolve_window(build_load(schedule, **arguments), make_run_context(parse_time(time)))
    assert (run.window, run.source) == (build_window(start, end), source)


@pytest.mark.parametrize("partition", [HOURLY, DAILY, None])
@pytest.mark.parametrize("day", ["03-12", "11-05"])
def test_hourly_ticks_across_clock_change_divide_the_day(day, partition):
    load, start = build_load("@hourly", NEW_YORK, partition=partition), pendulum.parse(f"2023-{day}", tz=NEW_YORK)
    ticks = list(pendulum.interval(start.in_tz("UTC"), start.add(days=1).in_tz("UTC")).range("hours"))[1:]
    runs = [resolve_window(load, make_run_context(tick)) for tick in ticks]
    windows = [run.window for run in runs if run.source is TICK]
    assert [window.start_ms for window in windows[1:]] == [window.end_ms for window in windows[:-1]]
    assert Window(windows[0].start_ms, windows[-1].end_ms) == parse_window(start, start.add(days=1))
    # The repeated hour is one partition.
    assert len(windows) == (1 if partition is DAILY else min(len(ticks), 24) if partition else len(ticks))


@pytest.mark.parametrize(
    ("schedule", "key", "start", "end"),
    [
        (CronPartitionTimetable("@hourly", timezone="UTC"), "2023-04-25T07:00:00", "04-25T07:00", "04-25T08:00"),
        (
            CronPartitionTimetable("@daily", timezone=NEW_YORK, key_format="%Y%m%d", run_offset=-1),
            *("20231105", "11-05T04:00", "11-06T05:00"),
        ),
        (
            PartitionedAssetTimetable(
                assets=ASSET,
                default_partition_mapper=RollupMapper(
                    upstream_mapper=StartOfDayMapper(timezone=NEW_YORK), window=DayWindow()
                ),
            ),
            *("2023-03-12", "03-12T05:00", "03-13T04:00"),
        ),
        (
            PartitionedAssetTimetable(
                assets=ASSET, partition_mapper_config={ASSET: StartOfMonthMapper(output_format="%Y-%m-%d")}
            ),
            *("2023-04-01", "04-01T00:00", "05-01T00:00"),
        ),
        (PartitionedAssetTimetable(assets=ASSET), "2023-04-25T07", "04-25T07:00", "04-25T08:00"),
        (PartitionedAssetTimetable(assets=ASSET), "2023-04", "04-01T00:00", "05-01T00:00"),
        (PartitionedAssetTimetable(assets=ASSET), "eu", "12-01T07:00", "12-01T08:00"),
    ],
)
def test_window_of_partitioned_run_is_its_key(schedule, key, start, end):
    context = make_run_context(parse_time("12-01T08:20"), "asset_triggered", partition_key=key)
    assert resolve_window(build_load(schedule, partition=HOURLY), context).window == build_window(start, end)


def test_partition_key_of_unknown_length_is_rejected():
    time = parse_time("04-25T07:00")
    context = make_run_context(time, "asset_triggered", partition_key="2023-04-25T07:00:00", partition_date=time)
    with pytest.raises(InvalidWindowError, match="StartOfHourMapper"):
        resolve_window(build_load(PartitionedAssetTimetable(assets=ASSET)), context)


def test_load_of_unfinished_partition_is_rescheduled_to_its_end():
    key = f"{datetime.now(UTC).year + 1}"
    load = build_load(CronPartitionTimetable("@yearly", timezone="UTC", key_format="%Y"))
    with pytest.raises(AirflowRescheduleException) as raised:
        resolve_window(load, {"dag_run": SimpleNamespace(partition_key=key)})
    assert raised.value.reschedule_date == datetime(int(key) + 1, 1, 1, tzinfo=UTC)


def test_sql_of_unfinished_partition_is_rescheduled():
    with DAG("sql", schedule=CronPartitionTimetable("@yearly", timezone="UTC", key_format="%Y")):
        task = KafkaSqlOperator(task_id="sql", sql="SELECT 1", topics={"kafka_tbl": "events"})
    with pytest.raises(AirflowRescheduleException):
        task._get_window({"dag_run": SimpleNamespace(partition_key=f"{datetime.now(UTC).year + 1}")})


@pytest.mark.parametrize(
    "arguments",
    [
        {"partition": {"dt": "{{ ds }}", "hr": "%H"}},
        {"select": "SELECT * FROM kafka_rows WHERE ts < '{{ data_interval_end }}'"},
        {"table": "orders_{{ ds_nodash }}"},
        {"partition": {"dt": "{{ dag_run.logical_date | ds }}"}},
    ],
)
def test_date_template_without_interval_is_rejected(arguments):
    context = make_run_context(parse_time("04-25T00:00"))
    with pytest.raises(ConflictingArgumentsError, match="would get the wrong date"):
        resolve_window(build_load("@hourly", **arguments), context)
    explicit = build_load("@hourly", start="2023-04-25", end="2023-04-26", **arguments)
    assert resolve_window(explicit, context).window == build_window("04-25T00:00", "04-26T00:00")


def test_sensor_and_audit_without_interval_use_the_window_of_the_adjacent_load():
    load = build_load("@hourly", partition=DAILY)
    sensor, separate = (KafkaPartitionSensor(task_id=name, topic="orders", dag=load.dag) for name in "ab")
    audit = KafkaAuditOperator(task_id="audit", table="orders", dag=load.dag)
    query = KafkaSqlOperator(task_id="query", sql="SELECT 1", dag=load.dag)
    sensor >> load >> audit
    context = make_run_context(parse_time("04-25T05:00"))

    assert Window(*sensor._create_trigger(context).window) == build_window("04-24T00:00", "04-25T00:00")
    assert audit._find_run_end(context, UTC) == parse_time("04-25T00:00")
    last_tick = build_window("04-25T04:00", "04-25T05:00")
    assert Window(*separate._create_trigger(context).window) == query._get_window(context) == last_tick


def test_airflow_backfill_for_cron_string_names_the_ticks_after_the_gap():
    settings = TaskSettings(dag_id="sales", interval_ms=HOUR, ends_at_tick=True)
    command = format_airflow_backfill(settings, build_window("04-25T03:00", "04-25T05:00"))
    assert "--from-date 2023-04-25T03:00:01+00:00 --to-date 2023-04-25T05:59:59+00:00" in command
