"""`backfill --replay`. The first mapping requires `name`, and the corrected one does not."""

from dataclasses import replace

import pytest

from airflow_provider_lindorm_kafka.core.errors import ConflictingArgumentsError, ReplayError
from tests.cli.command import (
    assert_audit_passes,
    assert_cli_fails,
    build_load_options,
    build_window_options,
    get_audit_findings,
    invoke_cli,
    invoke_cli_json,
)
from tests.support.change_messages import build_canal
from tests.support.faults import crash_after, run_before_statement
from tests.support.harness import DAILY, HOURLY, QUARANTINE, build_row, mark_thorough
from tests.support.topics import make_time

STRICT = {"required": ["id", "name"], **QUARANTINE}
INVALID = {"id": "x"}
PUBLISH = r"LOAD DATA|CALL .*cherrypick"
REPLACE_QUARANTINE = r"(?s)INSERT OVERWRITE TABLE \S+ SELECT `lindorm_kafka_partition`"
STORAGES = ["parquet", pytest.param("iceberg", marks=pytest.mark.iceberg)]


def build_replay_command(harness, *options):
    return ["backfill", *build_load_options(harness, 0, 1), "--replay", "--required=id", *options]


def define_table(storage, partition):
    columns = "".join(f", {name} STRING" for name in partition or ())
    partitioning = f" PARTITIONED BY ({', '.join(partition)})" if partition else ""
    return f"(id BIGINT, name STRING{columns}) USING {storage}{partitioning}"


def expire_records(harness, count):
    harness.topics.delete_records(harness.topic, 0, before_offset=count)


def get_audit_counts(harness):
    report = assert_audit_passes(harness, 0, 1)
    return tuple(report[f"rows_{name}"] for name in ("read", "written", "rejected", "skipped"))


def test_replay_after_expiry_and_crash_loads_each_quarantined_element_once(create_harness):
    harness = create_harness(kafka_partitions=1)
    harness.send_values(
        0,
        {"items": [build_row(1), {"id": 2}, INVALID, {"id": 3}]},
        [{"items": [build_row(4)]}, {"items": [build_row(5), {"id": 6}]}],
        b"not JSON",
    )
    harness.load(0, explode="$.items", **STRICT)
    expire_records(harness, 3)
    command = build_replay_command(harness)

    with crash_after(PUBLISH):
        invoke_cli(*command)
    assert [finding["kind"] for finding in get_audit_findings(harness, 0, 1)] == ["unfinished"]
    assert invoke_cli_json(*command)["rows_rejected"] == 2

    assert harness.fetch_rows("id, name") == [(id_, None if id_ in (2, 3, 6) else f"name{id_}") for id_ in range(1, 7)]
    [(_, element_reason, element_value), (_, _, text)] = rows = harness.fetch_quarantine("`offset`, reason, value")
    assert [offset for offset, *_ in rows] == [0, 2]
    assert element_reason.startswith("element 3 of $.items: column id ")
    assert (b'"name1"' in element_value, text) == (True, b"not JSON")
    assert get_audit_counts(harness) == (8, 6, 2, 0)
    assert harness.list_ledger_tables("_b") == []


@pytest.mark.parametrize(
    ("storage", "partition"),
    [
        mark_thorough("parquet", DAILY),
        *(
            pytest.param("iceberg", partition, marks=[pytest.mark.iceberg, pytest.mark.thorough])
            for partition in (DAILY, HOURLY)
        ),
    ],
)
def test_replay_with_concurrent_replay_keeps_reruns_and_reloads_exact(create_harness, storage, partition):
    harness = create_harness(define_table(storage, partition), partition, kafka_partitions=1)
    harness.send_values(0, build_row(1), {"id": 2}, INVALID, [{"id": 3}, build_row(4)])
    harness.load(0, **STRICT)
    command, expected = build_replay_command(harness), [(1, "name1"), (2, None), (3, None), (4, "name4")]

    # The other replay is killed after its commit, so this one has staged the same rows and finds the old quarantine.
    def crash_other_replay(_):
        with crash_after(REPLACE_QUARANTINE):
            invoke_cli(*command)

    with run_before_statement(r"SELECT `lindorm_kafka_topic`, count", crash_other_replay):
        assert invoke_cli_json(*command)["rows_added"] == 0
    assert harness.fetch_rows("id, name") == expected
    assert harness.fetch_quarantine() == [(0, 2)]
    invoke_cli("compact", *build_window_options(harness, 0, 24))
    assert get_audit_counts(harness) == (5, 4, 1, 0)

    harness.load(0, **STRICT)  # it keeps appended rows, and overwrites the others with the first mapping
    assert harness.fetch_rows("id, name") == (expected if partition is DAILY else expected[::3])
    assert_audit_passes(harness, 0, 1)
    invoke_cli("backfill", *build_load_options(harness, 0, 1), "--reload", "--required=id")
    assert harness.fetch_rows("id, name") == expected
    assert get_audit_counts(harness) == (5, 4, 1, 0)


@pytest.mark.thorough
def test_reload_finishes_killed_replay_of_other_slice_in_compacted_partition(create_harness):
    harness = create_harness("daily", kafka_partitions=1)
    harness.send_values(0, build_row(1), {"id": 2})
    harness.send_values(1, build_row(3))
    for hour in (0, 1):
        harness.load(hour, **STRICT)
    invoke_cli("compact", "--table", harness.table)
    with crash_after(PUBLISH):
        invoke_cli(*build_replay_command(harness))

    invoke_cli("backfill", *build_load_options(harness, 1, 2), "--reload", "--required=id")

    assert harness.fetch_rows("id, name") == [(1, "name1"), (2, None), (3, "name3")]
    assert harness.fetch_quarantine() == []
    assert_audit_passes(harness, 0, 2)


@pytest.mark.thorough
@pytest.mark.parametrize("storage", STORAGES)
def test_replay_with_event_time_adds_rows_to_their_partitions(create_harness, storage):
    harness = create_harness(define_table(storage, DAILY), DAILY, kafka_partitions=1)
    harness.send_values(0, *(build_row(id_, time=make_time(-24 * id_).isoformat()) for id_ in (0, 2, 9)))
    harness.load(0, event_time="$.time", max_lateness="1d", **STRICT)
    expire_records(harness, 3)

    with crash_after(PUBLISH):
        invoke_cli(*build_replay_command(harness, "--max-lateness=3d"))
    invoke_cli("clean", "--table", harness.table)
    assert harness.fetch_rows("id, dt") == [(0, "2023-04-25"), (2, "2023-04-23")]
    assert harness.fetch_quarantine() == [(0, 2)]
    assert invoke_cli_json(*build_replay_command(harness, "--max-lateness=10d"))["rows_added"] == 1
    assert harness.fetch_ids() == [0, 2, 9]
    assert harness.fetch_quarantine() == []
    assert get_audit_counts(harness) == (3, 3, 0, 0)


@pytest.mark.parametrize("case", ["upsert", mark_thorough("append"), mark_thorough("format 1")])
def test_replay_of_change_log_applies_only_quarantined_changes(create_harness, case):
    harness = create_harness("unpartitioned", kafka_partitions=1)
    batch = [{"id": "1", "name": "old"}, {"id": "2", "name": None}, INVALID, {"id": "3", "name": None}]
    harness.send_values(
        0, build_canal("INSERT", {}) | {"data": batch, "isDdl": False}, build_canal("UPDATE", build_row(3), second=1)
    )
    harness.load(0, format="canal-json", **STRICT, **{"mode": "append"} if case == "append" else {"primary_key": "id"})
    expire_records(harness, 2)
    if case == "format 1":  # it has no hash of the columns, and no position in a reason
        harness.open_ledger().update_state(
            lambda view: view.with_updated_entries(replace(entry, columns_hash="") for entry in view.state.entries)
        )
        quarantine = f"{harness.table}_quarantine"
        harness.session.execute(f"CREATE TABLE {quarantine}_copy USING parquet AS SELECT * FROM {quarantine}")
        harness.session.execute(
            f"INSERT OVERWRITE TABLE {quarantine} SELECT `partition`, `offset`, `timestamp`, key, value, "
            f"substr(reason, 11), `window`, topic FROM {quarantine}_copy"
        )

    invoke_cli(*build_replay_command(harness))
    superseded = [(3, None)] * (case == "append")
    assert harness.fetch_rows("id, name") == [(1, "old"), (2, None), (3, "name3"), *superseded]
    [reason] = harness.fetch_rejection_reasons()
    assert reason.startswith("change 3: column id ")
    assert get_audit_counts(harness) == (5, 4, 1, 0)


@pytest.mark.thorough
@pytest.mark.parametrize("storage", STORAGES)
def test_replay_of_upsert_keeps_newer_rows_and_deletes(create_harness, storage):
    harness = create_harness(define_table(storage, None), kafka_partitions=1)
    harness.send_values(0, {"id": 1}, {"id": 2}, build_row(1), [{"id": 3}, build_row(3), build_row(4), {"id": 4}])
    harness.load(0, primary_key="id", **STRICT)
    expire_records(harness, 4)

    assert invoke_cli_json(*build_replay_command(harness))["rows_added"] == 4
    assert harness.fetch_rows("id, name") == [(1, "name1"), (2, None), (3, "name3"), (4, None)]
    assert get_audit_counts(harness) == (7, 7, 0, 0)


@pytest.mark.thorough
def test_replay_of_routed_table_with_select_adds_its_rows(create_harness):
    harness = create_harness("daily", kafka_partitions=1)
    harness.send_values(0, build_row(1, kind="order"), [{"id": 2, "kind": "order"}])
    harness.load(0, table={"order": harness.table}, route_by="$.kind", **STRICT)
    expire_records(harness, 2)

    select = "SELECT id, coalesce(name, concat('name', id)) AS name FROM kafka_rows"
    invoke_cli(*build_replay_command(harness, "--select", select, "--expect-rows=same"))
    assert harness.fetch_ids() == [1, 2]
    assert get_audit_counts(harness) == (2, 2, 0, 0)


@pytest.mark.thorough
def test_replay_that_cannot_be_exact_keeps_the_quarantine(create_harness):
    harness = create_harness(kafka_partitions=1)
    harness.send_values(0, {"items": [build_row(1), {"id": 2}], "others": [build_row(3), build_row(4)]})
    harness.load(0, explode="$.items", **STRICT)
    quarantined, command = harness.fetch_quarantine("*"), build_replay_command(harness)

    assert "deduplicate_by" in assert_cli_fails(ConflictingArgumentsError, *command, "--deduplicate-by=id")
    assert "--reload and --replay" in invoke_cli(*command, "--reload", code=2).stderr
    assert invoke_cli_json(*command, "--explode=$.others")["rows_added"] == 0
    assert get_audit_counts(harness) == (2, 1, 1, 0)
    harness.session.execute(f"INSERT INTO {harness.table} VALUES (2, 'external', '2023-04-25', '00')")
    assert "has 2 rows" in assert_cli_fails(ReplayError, *command)
    assert harness.fetch_quarantine("*") == quarantined
