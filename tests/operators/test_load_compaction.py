"""Compaction of the small files of appended slices, by a load and by `lindorm-kafka compact`."""

import re
from collections import Counter

import pytest

from airflow_provider_lindorm_kafka.core.errors import UnsupportedTableError
from airflow_provider_lindorm_kafka.core.tables.files import FileMover, build_glob, list_files
from airflow_provider_lindorm_kafka.core.writers.compaction import compactor, selection
from tests.cli.command import (
    assert_audit_passes,
    assert_cli_fails,
    build_load_options,
    build_window_options,
    get_audit_findings,
    invoke_cli,
    invoke_cli_json,
)
from tests.support.faults import (
    capture_statements,
    crash_after,
    observe_after_statements,
    rewrite_statements,
    run_after_statement,
)
from tests.support.harness import DAILY, HOURLY, LoadHarness, build_row, flatten_ids
from tests.support.topics import make_time

COLUMNS = "id BIGINT, name STRING"
WRITE_COMPACTED_FILES = r"INSERT INTO TABLE .*REPARTITION"
CHANGE_FILES = r"LOAD DATA|ALTER TABLE \S+target\d\S* .*SET LOCATION"


def list_data_files(harness):
    """List the files in the table's directory, including those of any snapshot."""
    location = harness.describe_table().location
    return [file for glob in ("[!_]*", "_lindorm*/*") for file in list_files(harness.session, f"{location}/{glob}")]


def count_files(harness):
    """Count the files that have rows, by the last partition value."""
    columns = harness.describe_table().partition_columns
    files = set(harness.fetch_rows(f"{columns[-1].name if columns else "''"}, input_file_name()"))
    return dict(Counter(partition for partition, _ in files))


def delete_file(harness, file):
    FileMover(harness.session, harness.open_ledger().name).delete_files(build_glob(file.path))


def load_uncompacted(harness, hours):
    sent = harness.send_hours(hours)
    for hour in hours:
        harness.load(hour, compact=False)
    return flatten_ids(sent)


def compact_table(harness, *options):
    [report] = invoke_cli_json("compact", "--table", harness.table, *options)["tables"]
    return report


def test_load_that_completes_partition_compacts_it_and_reload_keeps_expired_slice(create_harness):
    definition = (
        f"({COLUMNS}, time TIMESTAMP, tags MAP<STRING, DOUBLE>) USING parquet "
        "OPTIONS (compression 'gzip') PARTITIONED BY (dt STRING)"
    )
    harness = create_harness(definition, DAILY, kafka_partitions=1)
    fields = {"time": "0001-01-01T00:00:00Z", "tags": {"b": -0.0, "a": 1e-300}, "extra": 7}
    for hour in (1, 9, 17):
        harness.send_values(hour, *(build_row(id_, **fields) for id_ in range(hour, hour + 3)))
    harness.load(0, 8)
    with capture_statements() as statements:
        harness.load(16, 24)
    assert not [sql for sql in statements if "input_file_name" in sql or "allowHashOnMapType" in sql]
    values = set(harness.fetch_rows("string(time), to_json(tags)"))

    with observe_after_statements(CHANGE_FILES, harness.fetch_ids) as observed:
        harness.load(8, 16)

    ids = [1, 2, 3, 9, 10, 11, 17, 18, 19]
    assert observed == [ids] * 5
    [file] = list_data_files(harness)
    assert file.name.endswith(".gz.parquet")
    assert set(harness.fetch_rows("string(time), to_json(tags)")) == values
    harness.topics.delete_records(harness.topic, 0, 3)
    assert harness.load(0, 24)["rows_added"] == 0
    assert list_data_files(harness) == [file]

    harness.session.execute(f"ALTER TABLE {harness.table} ADD COLUMNS (extra INT)")
    invoke_cli("backfill", *build_load_options(harness, 8, 24), "--reload", "--same-mapping", "--compact=false")

    assert sorted(harness.fetch_rows("id, extra")) == [(id_, 7 if id_ > 3 else None) for id_ in ids]
    assert len(list_data_files(harness)) == 3
    assert_audit_passes(harness, 0, 24)
    assert harness.list_ledger_tables("_b") == []


@pytest.mark.iceberg
def test_load_that_completes_iceberg_partition_rewrites_its_files(create_harness):
    harness = create_harness(f"({COLUMNS}, dt DATE) USING iceberg PARTITIONED BY (dt)", DAILY, kafka_partitions=1)
    ids = flatten_ids(harness.send_hours([0, 12]))
    harness.load(0, 12)
    harness.load(12, 24)

    assert list(count_files(harness).values()) == [1]
    assert harness.load(0, 24)["rows_added"] == 0
    assert harness.fetch_ids() == ids


@pytest.mark.thorough
@pytest.mark.iceberg
def test_compact_of_iceberg_table_expires_only_quarantine_snapshots_and_allows_reload(spark, topics, database):
    spark.execute(f"CREATE DATABASE IF NOT EXISTS iceberg.{database}")
    harness = LoadHarness(spark, topics, f"iceberg.{database}.target", f"({COLUMNS}) USING iceberg", None, 1)
    ids = []
    for hour in (0, 1):
        ids += harness.send_hours([hour])[hour]
        harness.send_values(hour, "{", minute=59.99999)
        harness.load(hour, columns={"name": "$.id"}, on_bad_record="quarantine", max_bad_ratio=1)
    tables = harness.table, f"{harness.table}_quarantine"
    for table in tables:
        harness.session.execute(f"ALTER TABLE {table} SET TBLPROPERTIES ('history.expire.max-snapshot-age-ms' = '1')")

    def count_snapshots():
        return [spark.execute(f"SELECT count(*) FROM {table}.snapshots")[0][0] for table in tables]

    target_count, quarantine_count = count_snapshots()
    assert compact_table(harness)["files_written"] == 1

    assert len(harness.fetch_quarantine()) == 2
    assert count_files(harness) == {"": 1}
    assert quarantine_count > 1
    assert count_snapshots() == [target_count + 1, 1]
    invoke_cli("backfill", *build_load_options(harness, 0, 2), "--reload", "--new-mapping")
    assert harness.fetch_ids() == ids
    assert_audit_passes(harness, 0, 2)


@pytest.mark.thorough
def test_event_time_slices_in_several_compacted_partitions_are_repaired_exactly(create_harness):
    harness = create_harness("hourly", HOURLY, kafka_partitions=1)
    event_hours = {0: [0], 1: [0, 0, 1], 2: [1, 2], 3: [0, 3]}
    expected = {}
    for hour, targets in event_hours.items():
        for index, target in enumerate(targets):
            harness.send_values(hour, build_row(id_ := hour * 10 + index, ts=make_time(target).isoformat()))
            expected.setdefault(target, []).append(id_)
    for hour in (0, 1, 2):
        harness.load(hour, event_time="$.ts", compact=False)
    report = compact_table(harness, *build_window_options(harness, 0, 3))
    assert (report["files_replaced"], report["files_written"], len(report["partitions"])) == (4, 2, 2)
    harness.load(3, event_time="$.ts")
    assert count_files(harness) == {"00": 2, "01": 1, "02": 1, "03": 1}

    # Slice 1 loses its rows of hour 1. Those of hour 0 share a file with slice 0, which has expired.
    harness.topics.delete_records(harness.topic, 0, 1)
    delete_file(harness, next(file for file in list_data_files(harness) if "hr=01" in file.path))
    assert {finding["kind"] for finding in get_audit_findings(harness, 0, 4)} == {"dropped"}
    assert harness.load(1, 3, event_time="$.ts", compact=False)["rows_added"] == 5

    assert harness.fetch_ids_by_hour() == expected
    assert_audit_passes(harness, 0, 4)


@pytest.mark.thorough
def test_growing_table_is_compacted_and_keeps_external_file(create_harness, monkeypatch):
    monkeypatch.setattr(compactor, "BATCHES_PER_CHECK", 2)
    monkeypatch.setattr(selection, "TARGET_FILE_BYTES", 2**20)
    harness = create_harness("unpartitioned", kafka_partitions=1)
    harness.session.execute(f"INSERT INTO {harness.table} VALUES (0, 'name0')")
    [external] = list_data_files(harness)
    file_counts, ids = [], [0]
    for hour in range(4):
        # Files of one size, which the selection merges however few they are.
        harness.send_values(hour, build_row(hour + 1))
        ids.append(hour + 1)
        harness.load(hour, on_existing="keep")
        file_counts.append(len(list_data_files(harness)))

    assert file_counts == [2, 2, 3, 2]
    assert external in list_data_files(harness)
    assert harness.load(0, 4, on_existing="keep")["rows_added"] == 0
    assert harness.fetch_ids() == ids


@pytest.mark.thorough
def test_load_leaves_partition_of_active_external_writer_to_the_command(create_harness, caplog):
    harness = create_harness("daily", kafka_partitions=1)
    ids = load_uncompacted(harness, [0, 1, 2])
    harness.session.execute(f"INSERT INTO {harness.table} PARTITION (dt = '2023-04-25') VALUES (999999, 'name999999')")

    harness.load(3, 24, on_existing="keep")

    assert "Another job has added files" in caplog.text
    assert len(list_data_files(harness)) == 4
    assert compact_table(harness)["files_replaced"] == 3
    assert harness.fetch_ids() == [*ids, 999999]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("clause", "file_count"),
    [("STORED AS textfile", 1), ("STORED AS orc", 1), ("USING parquet CLUSTERED BY (id) INTO 2 BUCKETS", 2)],
)
def test_compact_of_other_storage_keeps_rows(create_harness, clause, file_count):
    harness = create_harness(f"({COLUMNS}) {clause} PARTITIONED BY (dt STRING)", DAILY, kafka_partitions=2)
    ids = load_uncompacted(harness, [0, 1])

    assert compact_table(harness)["files_written"] == file_count

    assert len(list_data_files(harness)) == file_count
    assert harness.fetch_ids() == ids
    assert compact_table(harness)["partitions"] == []


@pytest.mark.thorough
def test_compact_of_sorted_buckets_is_rejected(create_harness):
    harness = create_harness(f"({COLUMNS}) USING parquet CLUSTERED BY (id) SORTED BY (name) INTO 2 BUCKETS")
    load_uncompacted(harness, [0])
    assert "SORTED BY" in assert_cli_fails(UnsupportedTableError, "compact", "--table", harness.table)


@pytest.mark.thorough
def test_killed_compaction_is_discarded_before_its_commit_and_finished_after(create_harness):
    harness = create_harness("daily", kafka_partitions=1)
    ids = load_uncompacted(harness, [0, 1])
    files = list_data_files(harness)

    for statement in (WRITE_COMPACTED_FILES, "LOAD DATA"):
        with crash_after(statement):
            compact_table(harness)
        assert harness.fetch_ids() == ids
    assert harness.load(0, 2)["rows_added"] == 0
    assert list_data_files(harness) == files

    with crash_after(rf"LOAD DATA .*{re.escape(files[0].name[:30])}"):
        compact_table(harness)
    assert harness.fetch_ids() == ids
    invoke_cli("clean", "--table", harness.table, "--older-than=0s")

    assert len(list_data_files(harness)) == 1
    assert harness.fetch_ids() == ids
    assert_audit_passes(harness, 0, 2)
    assert harness.list_ledger_tables("_b") == []


@pytest.mark.thorough
def test_append_during_compaction_keeps_all_rows(create_harness):
    harness = create_harness("daily", kafka_partitions=1)
    ids = load_uncompacted(harness, [0, 1]) + harness.send_hours([2])[2]

    with run_after_statement(WRITE_COMPACTED_FILES, lambda _: harness.load(2)):
        invoke_cli("compact", "--table", harness.table)  # the load's log would be mixed into a JSON report

    assert count_files(harness) == {"2023-04-25": 2}
    assert harness.fetch_ids() == ids
    assert_audit_passes(harness, 0, 3)


@pytest.mark.thorough
def test_external_insert_during_compaction_keeps_its_row(create_harness):
    harness = create_harness("daily", kafka_partitions=1)
    ids = load_uncompacted(harness, [0, 1])
    delete_old_files = rf"LOAD DATA .*{re.escape(list_data_files(harness)[0].name[11:30])}"
    insert = f"INSERT INTO {harness.table} PARTITION (dt = '2023-04-25') VALUES (999999, 'name999999')"

    with run_after_statement(delete_old_files, lambda _: harness.session.execute(insert)):
        assert compact_table(harness)["files_replaced"] == 2

    assert harness.fetch_ids() == [*ids, 999999]
    assert len(list_data_files(harness)) == 2


@pytest.mark.thorough
def test_compaction_that_reorders_rows_is_discarded_and_load_succeeds(create_harness, caplog):
    harness = create_harness("daily", kafka_partitions=1)
    ids = flatten_ids(harness.send_hours([0, 12]))
    harness.load(0, 12)

    with rewrite_statements(r"(SORT BY .*`lindorm_kafka_row_id`)", r"\1 DESC"):
        assert harness.load(12, 24)["rows_added"] == 3

    assert "in the same order" in caplog.text
    assert len(list_data_files(harness)) == 2
    assert harness.fetch_ids() == ids
    assert harness.list_ledger_tables("_b") == []
