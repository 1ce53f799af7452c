"""A re-run after a column was added."""

from dataclasses import replace

import pytest

from airflow_provider_lindorm_kafka.core.errors import ColumnsAddedError
from tests.cli.command import run_suggested_commands
from tests.support.change_messages import build_canal
from tests.support.harness import DAILY, assert_task_fails, build_row
from tests.support.topics import make_time


def add_column(harness, definition="size INT"):
    harness.session.execute(f"ALTER TABLE {harness.table} ADD COLUMNS ({definition})")


def test_append_rerun_after_added_column_fails_only_if_records_have_values(create_harness):
    harness = create_harness("daily", kafka_partitions=1)
    harness.send_values(0, build_row(1, size=5), build_row(2))
    harness.load(0)
    add_column(harness, "color STRING")
    assert harness.load(0)["rows_written"] == 2
    add_column(harness)

    failure = harness.assert_load_fails(0, error=ColumnsAddedError)
    assert "have values for size, which" in failure.cause
    run_suggested_commands(failure.remediation)
    assert harness.fetch_rows("id, size") == [(1, 5), (2, None)]


@pytest.mark.thorough
@pytest.mark.parametrize("is_format_1", [False, True])
def test_overlapping_window_after_evolution_succeeds(create_harness, is_format_1):
    harness = create_harness("daily", kafka_partitions=1)
    harness.send_values(0, build_row(1), {"id": 2})
    harness.send_values(1, build_row(3, size=7))
    harness.load(0, schema="evolve")
    if is_format_1:
        harness.open_ledger().update_state(
            lambda view: view.with_updated_entries(replace(entry, columns_hash="") for entry in view.state.entries)
        )
    harness.load(0, 2, schema="evolve")
    assert harness.fetch_rows("id, size") == [(1, None), (2, None), (3, 7)]


@pytest.mark.thorough
@pytest.mark.iceberg
def test_event_time_rerun_after_widening_and_added_column_fails_with_reload_command(create_harness):
    definition = "(id INT, dt STRING) USING iceberg PARTITIONED BY (dt)"
    harness, arguments = create_harness(definition, DAILY, kafka_partitions=1), {"event_time": "$.time"}
    time = make_time(0).isoformat()
    for hour in (0, 1):
        harness.send_values(hour, {"id": hour, "time": time, "items": [{"size": 5}]})
    harness.load(0, **arguments)
    harness.session.execute(f"ALTER TABLE {harness.table} ALTER COLUMN id TYPE BIGINT")
    add_column(harness, "items ARRAY<STRUCT<color: STRING, size: INT>>")
    harness.load(1, **arguments)

    failure = harness.assert_load_fails(0, error=ColumnsAddedError, **arguments)
    assert "have values for items.size, which" in failure.cause
    run_suggested_commands(failure.remediation)
    assert harness.fetch_rows("id, items[0].size") == [(0, 5), (1, 5)]


@pytest.mark.thorough
def test_routed_rerun_after_added_column_fails_with_reload_command(create_harness):
    harness = create_harness("daily", kafka_partitions=1)
    harness.send_values(0, build_row(1, kind="order", size=5))
    arguments = {"table": {"order": harness.table}, "route_by": "$.kind"}
    harness.load(0, **arguments)
    add_column(harness)

    message = "\n".join(assert_task_fails(lambda: harness.load(0, **arguments)))
    run_suggested_commands(next(line for line in message.splitlines() if "--reload" in line))
    assert harness.fetch_rows("id, size") == [(1, 5)]


@pytest.mark.thorough
@pytest.mark.parametrize("format_name", ["json", "canal-json"])
def test_upsert_rerun_after_added_column_fills_it(create_harness, storage, format_name):
    harness = create_harness(f"(id BIGINT, name STRING) USING {storage}", kafka_partitions=1)
    row = build_row(1, size=5)
    harness.send_values(0, row if format_name == "json" else build_canal("INSERT", row))
    harness.load(0, format=format_name, primary_key="id")
    add_column(harness)
    harness.load(0, format=format_name, primary_key="id")
    assert harness.fetch_rows("id, size") == [(1, 5)]
