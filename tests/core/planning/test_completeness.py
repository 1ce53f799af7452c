from dataclasses import replace

import pytest

from airflow_provider_lindorm_kafka.core.ledger import RecordCounts
from airflow_provider_lindorm_kafka.core.ledger.state import Cutover, SnapshotState
from airflow_provider_lindorm_kafka.core.planning.completeness import (
    describe_incompleteness,
    find_completed_partitions,
    get_table_watermark,
)
from airflow_provider_lindorm_kafka.core.routing.idle import add_idle_time
from airflow_provider_lindorm_kafka.core.task_settings import RouteSelection, TaskSettings
from airflow_provider_lindorm_kafka.core.window import FirstLoad
from tests.support.harness import DAILY
from tests.support.memory_ledger import MemoryRun, MemoryTable, make_window, to_ms


@pytest.fixture
def table():
    return MemoryTable(DAILY)


def is_complete(state, start, end):
    return describe_incompleteness(state, make_window(start, end)) is None


def test_watermark_with_gap_or_uncommitted_slice_stops_there(table):
    assert get_table_watermark(table.state) is None
    first = MemoryRun(table, 5)
    first.register()
    table.load(6)
    table.load(8)
    assert get_table_watermark(table.state) is None
    first.commit()
    assert get_table_watermark(table.state) == to_ms(7)
    assert [hour for hour in range(3, 10) if is_complete(table.state, hour, hour + 1)] == [5, 6]
    assert not is_complete(table.state, 4, 7)
    table.load(7)
    assert get_table_watermark(table.state) == to_ms(9)


def test_watermark_with_paged_entries_reads_no_page(table):
    for hour in range(260):
        if hour != 3:
            table.load(hour, is_command=True)
    assert table.state.pages
    assert get_table_watermark(table.state) == to_ms(3)
    table.load(3)
    assert get_table_watermark(table.state) == to_ms(260)


def test_watermark_with_two_tasks_follows_slowest_topic_until_it_is_retired(table):
    table.load(0, 5)
    table.load(0, 2, topics=("b",))
    assert get_table_watermark(table.state) == to_ms(2)
    table.update_topic("b", is_retired=True)
    assert get_table_watermark(table.state) == to_ms(5)
    table.update_topic("a", is_retired=True)
    assert get_table_watermark(table.state) == to_ms(5)
    assert not is_complete(table.state, 5, 6)


def test_watermark_with_pattern_ignores_topics_that_appear_or_disappear(table):
    table.load(0, topics=("a1", "a2"))
    table.update_topic("a1", settings=TaskSettings({"topic_pattern": r"a\d"}))
    table.load(2, topics=("a1", "a3"))
    assert get_table_watermark(table.state) == to_ms(1)
    table.load(1, topics=("a1",))
    assert is_complete(table.state, 0, 3)


def test_window_before_topic_joined_stays_complete_except_first_day_of_another_task(table):
    table.load(0, 30)
    table.load(30, 40, topics=("a", "b"))
    assert is_complete(table.state, 0, 40)
    table.load(35, 40, topics=("c",))
    assert [is_complete(table.state, *hours) for hours in [(0, 24), (24, 40), (35, 40)]] == [True, False, True]


def test_window_before_adoption_or_earliest_record_is_complete(table):
    table.load(14, 24)
    assert not is_complete(table.state, 0, 24)
    assert is_complete(replace(table.state, first_loads=(FirstLoad(to_ms(14), {"a": (0,)}),)), 0, 24)
    table.update_topic("a", adoption=Cutover(to_ms(14), (0,), "user", 0))
    assert is_complete(table.state, 0, 24)


def test_watermark_with_skipped_partition_passes_it(table):
    table.load(0, 24)
    MemoryRun(table, 24, 48, skipped=[make_window(24, 48)]).succeed()
    assert get_table_watermark(table.state) == to_ms(48)


@pytest.mark.parametrize(
    "arguments",
    [{"max_lateness": "3h"}, {"max_lateness": 10800.0}, {"table": {"a": "ods.a", "b": {"max_lateness": "3h"}}}],
)
def test_watermark_with_max_lateness_trails_by_it(table, arguments):
    table.load(0, 26)
    table.update_topic("a", settings=TaskSettings(arguments))
    assert get_table_watermark(table.state) == to_ms(23)
    assert find_completed_partitions(table.state, table.layout, table.state.entries) == []
    table.load(26)
    assert find_completed_partitions(table.state, table.layout, table.state.entries[-1:]) == [make_window(0, 24)]


def test_watermark_of_routed_table_passes_only_slices_without_its_records(table):
    routing = MemoryTable({})
    for hour, routes in enumerate([{"x": (1, 1)}, {"own": (1, 1)}, {"x": (1, 1)}, {"own": (1, 1)}, {"x": (1, 1)}]):
        (run := MemoryRun(routing, hour)).register()
        ranges = (replace(run.entry.offset_ranges[0], start=(hour,), end=(hour + 1,)),)
        entry = replace(run.entry, offset_ranges=ranges, counts=RecordCounts(), routes={"*": (0, 0)} | routes)
        routing.state = replace(routing.state, entries=(*routing.state.entries[:-1], entry))
    table.state = replace(routing.state, entries=routing.state.entries[1:2])
    table.update_topic("a", settings=TaskSettings(route=RouteSelection("routes", {}, ("own",))))

    state = add_idle_time(table.view, lambda _: routing.view, to_ms(0))
    assert get_table_watermark(state) == to_ms(3)
    assert is_complete(state, 0, 3)
    table.state = replace(table.state, snapshots=SnapshotState(to_ms(1)))
    assert get_table_watermark(add_idle_time(table.view, lambda _: routing.view)) == to_ms(2)
