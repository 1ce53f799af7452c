"""Dynamic partitioning: each record's event time or fields determine its partition."""

from collections import Counter

import pytest

from airflow_provider_lindorm_kafka.core.errors import (
    BadRecordError,
    LimitExceededError,
    MappingChangedError,
    PartitionConflictError,
    PartitioningChangedError,
    RowsMissingError,
    UntrackedRowsError,
)
from tests.support.faults import crash_after, run_after_statement
from tests.support.harness import (
    HOURLY,
    QUARANTINE,
    assert_task_fails,
    build_row,
    get_row_counts,
    parametrize_providers,
)
from tests.support.topics import make_time, to_epoch_ms

BY_EVENT_TIME = {"event_time": "$.ts"}


@pytest.fixture
def harness(create_harness, storage):
    definition = f"(dt STRING, hr STRING, id BIGINT, name STRING) USING {storage} PARTITIONED BY (dt, hr)"
    return create_harness(definition, HOURLY)


def send_events(harness, *events):
    """Send one record for each (id, arrival hour, event hour). Return the ids by event hour."""
    records = [
        (id_ % 3, make_time(arrival_hour), build_row(id_, ts=to_epoch_ms(make_time(event_hour))))
        for id_, arrival_hour, event_hour in events
    ]
    harness.topics.send(harness.topic, records)
    ids_by_hour = {}
    for id_, _, event_hour in sorted(events):
        ids_by_hour.setdefault(int(event_hour), []).append(id_)
    return ids_by_hour


@parametrize_providers("parquet")
def test_event_time_routes_backlog_to_event_hours_in_any_run_order(harness):
    on_time_events = [(id_, 5 + id_ / 10, 5 + id_ / 10) for id_ in range(6)]
    backlog_events = [(10 + id_, 9.1, 5.75 + id_ / 4) for id_ in range(15)]
    sent = send_events(harness, *on_time_events, *backlog_events, (30, 10.5, 10.4), (31, 10.6, 5.1))

    backlog_result = harness.load(9, **BY_EVENT_TIME)
    harness.load_concurrently([(10, 11), (5, 6), (5, 6), (5.5, 9.5)], **BY_EVENT_TIME)
    rerun_result = harness.load(5, 11, **BY_EVENT_TIME)

    assert harness.fetch_ids_by_hour() == sent
    assert backlog_result["partitions"] == [f"dt=2023-04-25/hr={hour:02}" for hour in range(5, 10)]
    assert (backlog_result["rows_written"], backlog_result["rows_late"]) == (15, 13)
    assert (rerun_result["rows_written"], rerun_result["rows_late"], rerun_result["rows_added"]) == (23, 14, 0)
    files = set(harness.fetch_rows("hr, input_file_name()"))
    assert Counter(hour for hour, _ in files if hour > "05") == dict.fromkeys(["06", "07", "08", "09", "10"], 1)


@pytest.mark.thorough
@parametrize_providers("parquet")
def test_event_time_missing_implausible_or_too_late_rejects_record(harness):
    event_times = [
        make_time(9.2).isoformat(),
        None,
        "soon",
        0,
        to_epoch_ms(make_time(24 * 400)),
        to_epoch_ms(make_time(7.4)),
        to_epoch_ms(make_time(7.6)) // 1000,
    ]
    rows = [build_row(id_, ts=event_time) for id_, event_time in enumerate(event_times)]
    harness.send_values(9.5, *rows)
    harness.topics.send(harness.topic, [(1, make_time(10), rows[3])])

    assert "is before the year 2000" in harness.assert_load_fails(10, error=BadRecordError, **BY_EVENT_TIME).cause
    result = harness.load(9, max_lateness="2h", **BY_EVENT_TIME, **QUARANTINE)

    assert harness.fetch_ids_by_hour() == {7: [6], 9: [0]}
    assert (get_row_counts(result), result["rows_late"]) == ((7, 2, 5, 0), 1)
    reasons = dict(harness.fetch_quarantine("`offset`, reason"))
    expected = {
        1: "is required",
        2: "needs an unambiguous time",
        3: "max_lateness",
        4: "a day after",
        5: "max_lateness",
    }
    assert reasons.keys() == expected.keys()
    for offset, expected_reason in expected.items():
        assert expected_reason in reasons[offset]


@pytest.mark.thorough
@parametrize_providers("parquet")
def test_partition_by_field_keeps_text_and_rejects_invalid_values(create_harness, storage):
    columns = "(id BIGINT, region STRING, day DATE, shard INT)"
    partition = {"region": "$.where.region", "day": "%Y-%m-%d", "shard": "kafka.partition"}
    harness = create_harness(f"{columns} USING {storage} PARTITIONED BY (region, day, shard)", partition)
    valid_regions = ["eu", "a'b\\c/d=e ${x} 50%; {上海,*}", "eu", "EU"]
    regions = [*valid_regions, None, " ", "x" * 300, "__HIVE_DEFAULT_PARTITION__", "line\nbreak"]
    records = [(0, make_time(23 + id_ / 2), {"id": id_, "where": {"region": name}}) for id_, name in enumerate(regions)]
    harness.topics.send(harness.topic, records)

    results = [harness.load(23, 30, **QUARANTINE) for _ in range(2)]

    days = ["2023-04-25", "2023-04-25", "2023-04-26", "2023-04-26"]
    expected_rows = [(id_, valid_regions[id_], days[id_], 0) for id_ in range(4)]
    assert harness.fetch_rows("id, region, string(day), shard") == expected_rows
    counts = [(result["rows_added"], result["rows_rejected"], len(result["partitions"])) for result in results]
    assert counts == [(4, 5, 4), (0, 5, 4)]


@pytest.mark.slow
def test_partition_by_field_with_too_many_values_fails(create_harness):
    harness = create_harness("(id BIGINT, name STRING) USING parquet PARTITIONED BY (name)", {"name": "$.name"})
    harness.send(*[(0, make_time(0))] * 1500)

    assert "1,500 or more partitions" in harness.assert_load_fails(0, error=LimitExceededError).cause
    assert harness.list_partitions() == harness.list_ledger_tables("_b") == []


@pytest.mark.thorough
def test_overwrite_slice_cannot_erase_late_record_or_untracked_rows(create_harness):
    harness = create_harness()
    sent = send_events(harness, (1, 5.5, 5.5), (2, 6.5, 5.6), (3, 7.5, 7.5), (4, 8.5, 7.6), (5, 9.5, 3))
    harness.session.execute(f"INSERT INTO {harness.table} VALUES (0, 'name0', '2023-04-25', '03')")

    harness.load(5)
    assert "hr=05" in harness.assert_load_fails(6, error=PartitionConflictError, **BY_EVENT_TIME).cause
    assert "without event_time" in harness.assert_load_fails(5, error=PartitioningChangedError, **BY_EVENT_TIME).cause
    harness.load(8, **BY_EVENT_TIME)
    for _ in range(2):
        harness.load(7)  # appends, because its partition already has a late record
    assert "hr=03" in harness.assert_load_fails(9, error=UntrackedRowsError, **BY_EVENT_TIME).cause
    harness.load(9, on_existing="keep", **BY_EVENT_TIME)
    harness.assert_load_fails(8, event_time="kafka.timestamp", error=MappingChangedError)

    assert harness.fetch_ids_by_hour() == {3: [0, 5], 5: [1], 7: sent[7]}


@pytest.mark.slow
def test_event_time_load_fails_if_overwrite_slice_registers_during_staging(create_harness):
    harness = create_harness()
    send_events(harness, (1, 5.5, 5.5), (2, 6.5, 5.6))

    with run_after_statement("SELECT path, length", lambda _: harness.load(5)):
        assert_task_fails(lambda: harness.load(6, **BY_EVENT_TIME), PartitionConflictError)

    assert harness.fetch_ids() == [1]
    assert harness.list_ledger_tables("_b") == []


@pytest.mark.thorough
def test_event_time_rerun_completes_partly_moved_or_partly_lost_batch(create_harness, tmp_path):
    definition = f"(id BIGINT, name STRING) USING parquet PARTITIONED BY (dt STRING, hr INT) LOCATION '{tmp_path}'"
    harness = create_harness(definition, HOURLY)
    sent = send_events(harness, *((id_, 9.5, 7 + id_ / 2) for id_ in range(6)))

    def delete_hour_8_file():
        next(tmp_path.glob("*/hr=8/part-*")).unlink()

    with crash_after("LOAD DATA"):
        harness.load(9, **BY_EVENT_TIME)
    assert harness.fetch_ids() == sent[7]
    harness.load(9, **BY_EVENT_TIME)
    assert harness.fetch_ids_by_hour() == sent

    delete_hour_8_file()
    assert harness.load(9, **BY_EVENT_TIME)["rows_added"] == 6
    assert harness.fetch_ids_by_hour() == sent

    harness.session.execute(
        f"INSERT OVERWRITE {harness.table} VALUES (0, 'name0', '2023-04-25', 7), (1, 'name1', '2023-04-25', 7)"
    )
    assert harness.load(9, **BY_EVENT_TIME)["rows_added"] == 0
    delete_hour_8_file()
    failure = harness.assert_load_fails(9, error=RowsMissingError, **BY_EVENT_TIME)
    assert "2 rows of 2023-04-25 09:00-10:00 UTC cannot be found" in failure.cause


@pytest.mark.slow
def test_event_time_from_column_uses_its_pattern(create_harness):
    definition = "(id BIGINT, viewed_at TIMESTAMP) PARTITIONED BY (dt STRING, hr STRING) STORED AS orc"
    harness = create_harness(definition, HOURLY)
    harness.send_values(9, {"id": 1, "at": "25/04/2023 13:50"})
    columns = {"viewed_at": {"path": "$.at", "pattern": "%d/%m/%Y %H:%M"}}

    harness.load(9, event_time="viewed_at", columns=columns, timezone="Asia/Kathmandu")

    assert harness.fetch_rows("id, string(viewed_at), hr") == [(1, "2023-04-25 08:05:00", "13")]
