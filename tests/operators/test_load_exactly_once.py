"""Each record is loaded once, whatever the order, overlap and concurrency of the runs."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.support.harness import (
    END_OF_HOUR,
    TABLES,
    flatten_ids,
    get_row_counts,
    mark_rest_thorough,
    mark_slow,
    mark_thorough,
    parametrize_tables,
)
from tests.support.routes import both_routes, route  # noqa: F401
from tests.support.topics import make_time

pytestmark = pytest.mark.usefixtures("route")


def test_load_how_to_example_and_retry_writes_two_rows(create_harness):
    harness = create_harness("(id LONG, name STRING) USING parquet", kafka_partitions=1)
    harness.send((0, make_time(7, 1)), (0, make_time(7, 2)))
    operator = harness.build_operator(start=1682406000000, end=1682409600000)

    first_result, retry_result = operator.execute({}), operator.execute({})

    assert harness.fetch_rows("*") == [(1, "name1"), (2, "name2")]
    assert first_result == {
        "window": {"start": "2023-04-25T07:00:00+00:00", "end": "2023-04-25T08:00:00+00:00"},
        "watermark": "2023-04-25T08:00:00+00:00",
        "strategy": "error",
        "empty_partitions": [],
        "offsets": {harness.topic: {"0": [0, 2]}},
        "partitions": [],
        "skipped_partitions": [],
        "rows_read": 2,
        "rows_written": 2,
        "rows_rejected": 0,
        "rows_skipped": 0,
        "rows_duplicate": 0,
        "rows_late": 0,
        "rows_added": 2,
        "unmatched_columns": [],
        "unused_keys": [],
    }
    assert retry_result == first_result | {"rows_added": 0}


@parametrize_tables("hourly")
def test_load_out_of_order_and_repeated_writes_each_record_once(create_harness, table):
    harness = create_harness(table)
    sent = harness.send_hours(range(3))

    for hour in (2, 0, 2, 1):
        assert harness.load(hour)["rows_written"] == len(sent[hour])

    assert harness.fetch_ids() == flatten_ids(sent)
    if table == "hourly":
        assert harness.fetch_ids_by_hour() == sent


@parametrize_tables("unpartitioned")
def test_load_eight_windows_concurrently_writes_each_record_once(create_harness, table):
    harness = create_harness(table)
    sent = harness.send_hours(range(8))

    results = harness.load_concurrently([(hour,) for hour in range(8)])

    assert harness.fetch_ids() == flatten_ids(sent)
    assert [result["rows_added"] for result in results] == [9] * 8


@parametrize_tables("hourly", "daily")
def test_load_overlapping_windows_concurrently_writes_each_record_once(create_harness, table):
    harness = create_harness(table)
    sent = harness.send_hours(range(3))

    harness.load_concurrently([(0, 1), (0, 1), (0, 1), (0, 3), (1, 2), (1.5, 2.5)])

    assert harness.fetch_ids() == flatten_ids(sent)


def test_load_one_day_fills_24_hourly_partitions(create_harness):
    harness = create_harness()
    sent = harness.send_hours([hour for hour in range(25) if hour != 3])

    result = harness.load(0, 24)

    assert harness.fetch_ids_by_hour() == {hour: ids for hour, ids in sent.items() if hour < 24}
    assert result["partitions"] == harness.list_partitions() == [f"dt=2023-04-25/hr={hour:02}" for hour in range(24)]


@pytest.mark.thorough
@parametrize_tables("hourly")
def test_load_unaligned_manual_windows_duplicates_and_blocks_nothing(create_harness, table):
    harness = create_harness(table)
    sent = harness.send_hours(range(6, 11))

    for window in ((7, 8), (7.25, 8.25), (8, 9), (6, 10), (10, 11)):
        harness.load(*window)

    assert harness.fetch_ids() == flatten_ids(sent)
    if table == "hourly":
        assert harness.fetch_ids_by_hour() == sent


@pytest.mark.thorough
def test_overwrite_of_unaligned_window_does_not_block_scheduled_windows(create_harness):
    harness = create_harness()
    sent = harness.send_hours([7, 8])

    for window in ((7.25, 8.25), (7, 8), (8, 9)):
        harness.load(*window, mode="overwrite")

    assert harness.fetch_ids_by_hour() == sent


@pytest.mark.parametrize("route", [None, mark_slow("engine")], indirect=True)
def test_load_with_idle_kafka_partitions_succeeds_and_adds_empty_hour(create_harness):
    harness = create_harness()
    early_ids = harness.send((0, make_time(5)), (1, make_time(5)))
    later_ids = harness.send((0, make_time(7)))

    results = [harness.load(hour) for hour in (5, 6, 7)]

    assert harness.fetch_ids_by_hour() == {5: early_ids, 7: later_ids}
    assert harness.list_partitions() == [f"dt=2023-04-25/hr=0{hour}" for hour in (5, 6, 7)]
    assert [(result["strategy"], result["empty_partitions"], result["rows_read"]) for result in results] == [
        ("latest", [2], 2),
        ("latest", [1, 2], 0),
        ("latest", [1, 2], 1),
    ]


@pytest.mark.parametrize(
    ("table", "route"),
    mark_rest_thorough(*((table, None) for table in TABLES), ("hourly", "engine")),
    indirect=["route"],
)
def test_load_late_record_goes_to_next_window(create_harness, table):
    harness = create_harness(table)
    on_time_ids = harness.send((0, make_time(7, 10)))
    harness.load(7)
    late_ids = harness.send((0, make_time(7, 50)), (1, make_time(7, 51)))
    next_ids = harness.send((0, make_time(8, 10)))

    assert harness.load(7)["rows_written"] == 1
    assert harness.load(8)["rows_written"] == 3
    assert harness.fetch_ids() == on_time_ids + late_ids + next_ids


@pytest.mark.parametrize(
    ("outlier_count", "route"), mark_rest_thorough((2000, None), (1, None), (2000, "engine")), indirect=["route"]
)
def test_load_with_future_timestamps_keeps_other_records_in_their_windows(create_harness, outlier_count):
    harness = create_harness(kafka_partitions=1)
    sent = harness.send_hours([0])
    sent[0] += harness.send((0, make_time(0, END_OF_HOUR)))
    outlier_ids = set(harness.send(*[(0, datetime.now(UTC) + timedelta(days=365))] * outlier_count))
    sent |= harness.send_hours([1, 2])

    for hour in range(3):
        harness.load(hour)

    assert harness.fetch_ids() == sorted([*flatten_ids(sent), *outlier_ids])
    assert {hour: sorted(set(ids) - outlier_ids) for hour, ids in harness.fetch_ids_by_hour().items()} == sent


@pytest.mark.parametrize(
    ("table", "route"),
    [("hourly", None), mark_thorough("daily", None), mark_thorough("daily", "engine")],
    indirect=["route"],
)
@pytest.mark.slow
def test_load_excludes_aborted_transactions(create_harness, table):
    harness = create_harness(table)
    committed_ids = harness.send((0, make_time(0, 1)), (1, make_time(0, 2)), transaction="commit")
    harness.send((0, make_time(0, 3)), (2, make_time(0, 4)), transaction="abort")
    harness.send((0, make_time(1, 3)), transaction="abort")
    committed_ids += harness.send((1, make_time(2, 5)), transaction="commit")
    harness.send((1, make_time(2, 6)), transaction="abort")

    # The timeout turns a stall into a failure: Spark fails a poll that returns no record.
    results = [harness.load(hour, kafka_options={"kafkaConsumer.pollTimeoutMs": 20_000}) for hour in range(3)]

    assert harness.fetch_ids() == committed_ids
    assert [(result["rows_read"], result["rows_written"]) for result in results] == [(2, 2), (0, 0), (1, 1)]


@both_routes
def test_load_after_kafka_partitions_added_reads_them(create_harness):
    harness = create_harness(kafka_partitions=1)
    sent = {0: harness.send((0, make_time(0)))}
    harness.load(0)
    harness.topics.add_partitions(harness.topic, 3)
    sent[1] = harness.send((2, make_time(0, 59)), (1, make_time(1, 5)), (0, make_time(1, 6)))
    sent[2] = harness.send((2, make_time(2)))

    harness.load(0, 3)

    assert harness.fetch_ids_by_hour() == sent


def test_load_tombstones_skips_and_counts_them(create_harness):
    harness = create_harness(kafka_partitions=1)
    ids = harness.send((0, make_time(0)))
    harness.topics.send(harness.topic, [(0, make_time(0, 1), None, b"key"), (0, make_time(1), None, b"key")])

    result = harness.load(0, 2)

    assert harness.fetch_ids() == ids
    assert get_row_counts(result) == (3, 1, 0, 2)


@pytest.mark.thorough
@parametrize_tables("daily")
def test_load_into_recreated_table_starts_new_ledger(create_harness, table):
    harness = create_harness(table)
    sent = harness.send_hours([0])
    harness.load(0)
    [(ddl_with_properties,)] = harness.session.execute(f"SHOW CREATE TABLE {harness.table}")

    for ddl in (f"CREATE TABLE {harness.table} {harness.definition}", ddl_with_properties):
        harness.session.execute(f"DROP TABLE {harness.table}")
        harness.session.execute(ddl)
        sent[0] += harness.send((0, make_time(0, END_OF_HOUR)))  # beyond the end offset in the previous ledger
        assert harness.load(0)["rows_added"] == len(sent[0])
        assert harness.fetch_ids() == sent[0]


@pytest.mark.slow
def test_load_into_renamed_table_keeps_ledger(create_harness):
    harness = create_harness("unpartitioned")
    sent = harness.send_hours([0, 1])
    harness.load(0)
    harness.session.execute(f"ALTER TABLE {harness.table} RENAME TO {harness.table}_new")
    harness.table += "_new"

    assert harness.load(0, 2)["rows_added"] == len(sent[1])
    assert harness.fetch_ids() == flatten_ids(sent)


def test_load_two_topics_partitions_both_by_timezone(create_harness):
    harness = create_harness()
    other_topic = harness.topics.create(3)
    sent, other_sent = harness.send_hours([15, 16]), harness.send_hours([15, 16], topic=other_topic)

    harness.load(15, 17, topic=[other_topic, harness.topic], timezone="Asia/Shanghai")

    assert harness.list_partitions() == ["dt=2023-04-25/hr=23", "dt=2023-04-26/hr=00"]
    assert harness.fetch_ids_by_hour() == {23: sent[15] + other_sent[15], 0: sent[16] + other_sent[16]}
