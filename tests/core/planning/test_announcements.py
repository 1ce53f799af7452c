import random
from dataclasses import replace
from zoneinfo import ZoneInfo

import pytest
from airflow.partition_mappers.base import RollupMapper
from airflow.partition_mappers.temporal import StartOfDayMapper
from airflow.partition_mappers.window import DayWindow

from airflow_provider_lindorm_kafka.core.ledger import RecordCounts, StagedBatch
from airflow_provider_lindorm_kafka.core.ledger.state import Cutover, PreviousBatch, SnapshotState
from airflow_provider_lindorm_kafka.core.ledger.upsert_state import UpsertState
from airflow_provider_lindorm_kafka.core.planning.announcements import MAX_EVENTS
from airflow_provider_lindorm_kafka.core.task_settings import TaskSettings
from airflow_provider_lindorm_kafka.core.window import HOUR, parse_timestamp
from tests.support.harness import DAILY, HOURLY
from tests.support.memory_ledger import MemoryRun, MemoryTable, make_window, to_ms
from tests.support.topics import make_time


def make_event(hour, *, is_revision=False):
    return f"{make_time(hour):%Y-%m-%dT%H:%M:%S}", is_revision


@pytest.fixture
def table():
    return MemoryTable(DAILY)


@pytest.mark.parametrize("seed", range(12))
def test_announcer_with_random_order_crashes_and_reruns_emits_each_day_once_when_complete(table, seed):
    generator, starts = random.Random(seed), range(0, 72, 8)
    committed = set()

    def run_task(start):
        for outcome in [*generator.choices(["kill", "fail"], k=generator.randrange(3)), "succeed", "succeed"]:
            (run := MemoryRun(table, start, start + 8)).register()
            yield
            run.commit()
            committed.add(start)
            yield
            if outcome == "fail":
                run.fail()
            for key, _ in run.succeed() if outcome == "succeed" else ():
                day_start = (parse_timestamp("key", key) - to_ms(0)) // HOUR
                assert committed >= set(range(day_start, day_start + 24, 8))
            yield

    tasks = [run_task(start) for start in starts]
    while tasks:
        if next(task := generator.choice(tasks), "finished"):
            tasks.remove(task)
    assert sorted(table.events) == [make_event(0), make_event(24), make_event(48)]


def test_announcer_with_newest_first_runs_waits_for_first_hour_and_adds_no_update(table):
    assert [table.load(hour) for hour in reversed(range(24))] == [[]] * 23 + [[make_event(0)]]
    assert table.load(0) == []
    assert table.load(24) == []
    assert table.update_count == 2 * 25
    assert table.state.completeness.announcements == ()


def test_announcer_with_two_tasks_waits_for_both(table):
    table.load(40, 48)
    table.load(40, 48, topics=("b",))
    assert table.load(0, 40) == []
    assert table.load(0, 40, topics=("b",)) == [make_event(0), make_event(24)]


def test_announcer_after_failed_task_lets_next_run_emit_but_not_while_it_runs(table):
    (run := MemoryRun(table, 0, 24)).register()
    run.commit()
    assert table.load(24) == []
    run.fail()
    assert table.load(25) == [make_event(0)]
    assert table.load(0, 24) == []


def test_announcer_after_command_lets_next_task_emit_completion_and_revision(table):
    assert table.load(0, 24, is_command=True) == []
    assert table.load(48) == [make_event(0)]
    table.load(0, 24, is_command=True, row_count=2)
    assert table.load(48) == [make_event(0, is_revision=True)]
    assert table.load(49) == []


def test_announcer_with_update_after_its_events_leaves_new_partition_to_next_run(table):
    (run := MemoryRun(table, 48)).register()
    run.commit()
    assert run.succeed() == []
    table.load(0, 24, is_command=True)
    run.update_state(lambda view: replace(view.state, quarantine=("any", "change")))
    assert table.load(49) == [make_event(0)]


@pytest.mark.parametrize(
    ("rejected_count", "reads_other_data", "is_revised"), [(0, False, True), (1, False, False), (1, True, True)]
)
def test_announcer_after_overwrite_with_equal_counts_revises_only_if_rows_can_differ(
    table, rejected_count, reads_other_data, is_revised
):
    for content_hash in ("first", "second"):
        (run := MemoryRun(table, 0, 24, reads_other_data=reads_other_data)).register()
        run.commit(counts=RecordCounts(2, 1, rejected_count), content_hash=content_hash)
        run.succeed()
    assert table.events == [make_event(0), *[make_event(0, is_revision=True)] * is_revised]


def test_announcer_with_late_records_revises_only_their_announced_days():
    table = MemoryTable({"region": "$.region", "source": "web", **DAILY})
    late = [(region, "web", f"{make_time(hour):%Y-%m-%d}") for region in ("eu", "us") for hour in (-24, 0, 48)]
    assert table.load(0, 48) == [make_event(0), make_event(24)]
    assert table.load(48, partitions=late) == [make_event(0, is_revision=True)]
    assert table.load(49, 72, partitions=late[2:3]) == [make_event(48)]


def test_announcer_with_max_lateness_waits_for_it(table):
    table.load(0)
    table.update_topic("a", settings=TaskSettings({"max_lateness": "2h"}))
    assert [table.load(1, 25), table.load(25), table.load(26)] == [[], [make_event(0)], []]


def test_announcer_with_adoption_or_skipped_partition_emits_every_hour_of_day():
    table = MemoryTable(HOURLY)
    (run := MemoryRun(table, 2)).register()
    table.update_topic("a", adoption=Cutover(to_ms(2), (0,), "user", 0))
    run.commit()
    assert run.succeed() == [make_event(0), make_event(1), make_event(2)]
    assert MemoryRun(table, 3, skipped=[make_window(3)]).succeed() == [make_event(3)]


@pytest.mark.parametrize("snapshots", [None, SnapshotState(0)])
def test_announcer_with_upsert_table_emits_only_snapshots(table, snapshots):
    table.state = replace(table.state, upsert=UpsertState(), snapshots=snapshots)
    assert table.load(0, 24) == ([make_event(0)] if snapshots else [])


def test_announcer_without_time_pattern_emits_nothing():
    assert MemoryTable({"source": "web"}).load(0, 48) == []


def test_announcer_without_partition_columns_stores_no_changed_windows():
    table = MemoryTable({})
    assert table.load(0) == table.load(2) == []
    assert table.state.completeness.changed == ()


@pytest.mark.parametrize(("batch_id", "is_revised"), [("replayed", True), ("restored", False)])
def test_announcer_after_iceberg_reload_revises_for_replay_but_not_for_rollback(table, batch_id, is_revised):
    reloaded = StagedBatch(
        "reloaded", RecordCounts(), previous=PreviousBatch(StagedBatch("restored", RecordCounts()), "", "")
    )
    for row_count, batch in enumerate([reloaded, StagedBatch(batch_id, RecordCounts())]):
        (run := MemoryRun(table, 0, 24)).register()
        run.commit(row_count=row_count, batch=batch)
        run.succeed()
    assert table.events == [make_event(0), *[make_event(0, is_revision=True)] * is_revised]


def test_announcer_with_more_partitions_than_limit_leaves_rest_to_next_run():
    table = MemoryTable(HOURLY)
    assert len(table.load(0, MAX_EVENTS + 2)) == MAX_EVENTS
    table.load(MAX_EVENTS + 2)
    assert table.events == list(map(make_event, range(MAX_EVENTS + 3)))


@pytest.mark.parametrize(
    ("zone", "day", "hour_count"),
    [
        ("Asia/Kolkata", "2023-04-25", 24),
        ("America/New_York", "2023-03-12", 23),
        ("America/New_York", "2023-11-05", 25),
    ],
)
def test_partition_keys_in_any_zone_satisfy_airflow_mappers(zone, day, hour_count):
    start = (parse_timestamp("day", day, ZoneInfo(zone)) - to_ms(0)) / HOUR
    daily, hourly = (
        [key for key, _ in MemoryTable(partition, ZoneInfo(zone)).load(start, start + hour_count)]
        for partition in (DAILY, HOURLY)
    )
    mapper = StartOfDayMapper(timezone=zone)
    assert list(map(mapper.to_downstream, daily)) == [day]
    assert sorted(RollupMapper(upstream_mapper=mapper, window=DayWindow()).to_upstream(day)) == hourly
