"""Each statement is several round trips and often a metastore call, so their number decides a small load's time."""

from collections import Counter

import pytest

from tests.support.faults import crash_after, run_before_statement
from tests.support.harness import HOURLY, build_row, flatten_ids
from tests.support.topics import make_time, to_epoch_ms

BY_EVENT_TIME = {"event_time": "$.ts"}


def record_statements(gateway, run_load):
    """Return what the server receives, which includes the statements of the driver and of the session's setup."""
    gateway.requests.clear()
    run_load()
    return gateway.get_statements()


def send_events(harness, arrival_hour, event_hours, first_id=0):
    """Return the expected (id, date, hour) of each record."""
    times = dict(enumerate(map(make_time, event_hours), first_id))
    harness.send_values(arrival_hour, *(build_row(id_, ts=to_epoch_ms(time)) for id_, time in times.items()))
    return [(id_, f"{time:%Y-%m-%d}", f"{time:%H}") for id_, time in times.items()]


@pytest.mark.parametrize(("table", "end_hour"), [("hourly", 24), ("daily", 2)])
def test_load_after_first_one_sends_at_most_40_statements(create_harness, gateway, table, end_hour):
    harness = create_harness(table, kafka_partitions=1)
    sent = harness.send_hours(range(end_hour))
    harness.load(0)

    statements = record_statements(gateway, lambda: harness.load(1, end_hour))

    assert harness.fetch_ids() == flatten_ids(sent)
    assert len(statements) <= 40, statements


def test_event_time_load_sends_no_statement_for_new_partition_and_two_for_existing_one(create_harness, gateway):
    harness = create_harness()
    expected = send_events(harness, 50, range(48)) + send_events(harness, 51, range(18, 48), 100)

    into_new, into_existing = (
        record_statements(gateway, lambda hour=hour: harness.load(hour, **BY_EVENT_TIME)) for hour in (50, 51)
    )

    assert sorted(harness.fetch_rows("id, dt, hr")) == expected
    assert Counter(sql.split()[0] for sql in into_new)["LOAD"] == 2  # one for each day
    assert len(into_new) <= 90, into_new
    assert len(into_existing) <= 50 + 2 * 30, into_existing
    assert harness.list_ledger_tables("_b") == harness.list_ledger_tables("_m") == []


@pytest.mark.parametrize(
    ("partition_columns", "event_time", "is_cached"),
    [
        ("dt STRING, hr INT", "$.ts", False),
        ("dt DATE", "ts", False),
        pytest.param("dt DATE", "$.ts", True, marks=pytest.mark.thorough),
    ],
)
def test_event_time_load_near_window_counts_late_rows_without_cache(
    create_harness, gateway, partition_columns, event_time, is_cached
):
    partition = {name: pattern for name, pattern in HOURLY.items() if name in partition_columns}
    definition = f"(id BIGINT, name STRING, ts TIMESTAMP) USING parquet PARTITIONED BY ({partition_columns})"
    harness = create_harness(definition, partition)
    expected = send_events(harness, 26.5, [23.5, 25, 25.99999, 26, 26.99999, 27])

    result = harness.load(26, event_time=event_time)

    hour = "lpad(hr, 2, '0')" if "hr" in partition else "date_format(ts, 'HH')"
    assert sorted(harness.fetch_rows(f"id, string(dt), {hour}")) == expected
    assert (result["rows_written"], result["rows_late"]) == (6, 3)
    assert bool(gateway.get_statements("CACHE TABLE")) == is_cached


@pytest.mark.thorough
@pytest.mark.parametrize("statement", ["CREATE EXTERNAL TABLE", "LOAD DATA", r"ALTER TABLE \S+ ADD IF NOT EXISTS"])
def test_event_time_load_after_crash_in_directory_move_writes_each_record_once(create_harness, statement):
    harness = create_harness()
    expected = send_events(harness, 50, [*range(12, 36), 48]) + send_events(harness, 51, [12, 30], 100)

    with crash_after(statement):
        harness.load(50, **BY_EVENT_TIME)
    assert len(harness.open_ledger().read_state().state.swaps) == 1
    harness.load(51, **BY_EVENT_TIME)
    harness.load(50, **BY_EVENT_TIME)

    assert sorted(harness.fetch_rows("id, dt, hr")) == expected


@pytest.mark.thorough
@pytest.mark.parametrize("statement", [r"CREATE TABLE \S+_v2`", "LOAD DATA"])
def test_event_time_loads_of_same_new_partitions_write_each_record_once(create_harness, statement):
    harness = create_harness()
    expected = send_events(harness, 50, range(24)) + send_events(harness, 51, range(24), 100)

    with run_before_statement(statement, lambda _: harness.load(51, **BY_EVENT_TIME)):
        harness.load(50, **BY_EVENT_TIME)

    assert sorted(harness.fetch_rows("id, dt, hr")) == expected


@pytest.mark.thorough
def test_event_time_load_with_two_tasks_does_not_compact_its_own_files(create_harness, gateway):
    harness = create_harness()
    expected = send_events(harness, 5, [5, 5.1, 5.2, 5.3])

    harness.load(5, kafka_options={"minPartitions": 2}, **BY_EVENT_TIME)

    assert sorted(harness.fetch_rows("id, dt, hr")) == expected
    assert len(set(harness.fetch_rows("input_file_name()"))) == 2
    assert len(gateway.get_statements("INSERT")) == 1
