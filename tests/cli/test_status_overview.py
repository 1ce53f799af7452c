"""`status` without `--table`. The test has its own ledger database, since the command lists all of it."""

import json
import os
import time

import pytest

from airflow_provider_lindorm_kafka.core.errors import StatementError
from airflow_provider_lindorm_kafka.core.maintenance.ledger_listing import ListedLedger
from airflow_provider_lindorm_kafka.core.maintenance.overview import list_overviews
from airflow_provider_lindorm_kafka.core.sql.template import TableName
from tests.cli.command import invoke_cli, invoke_cli_json
from tests.support.topics import make_time


def test_status_without_table_lists_tables_and_counts_dropped_ones(create_harness, database, storage, monkeypatch):
    connection = json.loads(os.environ["AIRFLOW_CONN_LINDORM_DEFAULT"])
    connection["extra"] = connection.get("extra", {}) | {"ledger_database": database.rpartition(".")[2]}
    monkeypatch.setenv("AIRFLOW_CONN_LINDORM_DEFAULT", json.dumps(connection))
    assert invoke_cli_json("status") == {"ok": True, "tables": [], "ledgers_without_table": []}
    retention_ms = int((time.time() - make_time(1).timestamp() + 7200) * 1000)
    definition = f"(id BIGINT, name STRING) USING {storage}"
    harness = create_harness(definition, kafka_partitions=1, retention_ms=str(retention_ms))
    harness.send_hours([0, 1])
    harness.load(0)

    [table] = invoke_cli_json("status", code=1)["tables"]
    lag = pytest.approx(time.time() - make_time(1).timestamp(), abs=120)
    assert table == {
        "table": harness.table,
        "ok": False,
        "watermark": make_time(1).isoformat(),
        "watermark_lag_seconds": lag,
        "lag_seconds": lag,
        "lag_offsets": 3,
        "retention_left_seconds": pytest.approx(7200, abs=120),
        "near_retention": True,
        "trouble": None,
    }
    assert f"{make_time(1):%Y-%m-%d %H:%M}" in invoke_cli("status", code=1).stdout

    harness.session.execute(f"DROP TABLE {harness.table}")
    report = invoke_cli_json("status")
    assert (report["tables"], len(report["ledgers_without_table"])) == ([], 1)


def test_overview_with_unreadable_table_continues_with_the_next():
    def open_table(name):
        raise StatementError(f"The metadata file of {name} is missing.", "Restore it.")

    ledgers = [ListedLedger(TableName(("db", f"ledger_{name}")), TableName(("db", name))) for name in "ab"]
    overviews, _ = list_overviews(ledgers, open_table)
    assert [(overview.name, overview.to_dict()["ok"]) for overview in overviews] == [("db.a", False), ("db.b", False)]
