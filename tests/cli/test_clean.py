"""`clean`."""

import os

import pytest

from airflow_provider_lindorm_kafka.core.ledger import Ledger
from airflow_provider_lindorm_kafka.core.sql.template import TableName
from tests.cli.command import invoke_cli, invoke_cli_json
from tests.support.change_messages import build_canal
from tests.support.faults import crash_after, rewrite_statements, run_before_statement
from tests.support.harness import DAILY, TABLES, LoadHarness


def test_clean_deletes_only_orphans_that_no_run_needs(create_harness, tmp_path):
    harness = create_harness(f"{TABLES['daily'][0]} LOCATION '{tmp_path}'", DAILY)
    sent = harness.send_hours([0])
    for statement in ("INSERT", r"CREATE TABLE \S+_v2`"):
        with crash_after(statement):
            harness.load(0)
    for name, times in ((".spark-staging-old", (0, 0)), (".spark-staging-new", None)):
        file = tmp_path / name / "_temporary/0/_temporary/attempt_1/dt=x/part-0.parquet"
        file.parent.mkdir(parents=True)
        file.write_text("rows")
        os.utime(file, times)

    # A concurrent run drops its alias table after `clean` has listed it.
    alias = f"{harness.list_ledger_tables('_b')[0].rpartition('_b')[0]}_m0"
    harness.session.execute(f"CREATE TABLE lindorm_kafka.{alias} (line STRING) USING text")
    with run_before_statement(
        rf"DESCRIBE.*{alias}", lambda _: harness.session.execute(f"DROP TABLE lindorm_kafka.{alias}")
    ):
        invoke_cli("clean", "--table", harness.table)
    assert [directory.name for directory in tmp_path.glob(".spark*")] == [".spark-staging-new"]
    assert len(harness.list_ledger_tables("_b")) == 2
    orphans = invoke_cli_json("clean", "--table", harness.table, "--older-than=0", "--dry-run")["leftovers"]
    assert ["unfinished" in orphan["reason"] for orphan in orphans if not orphan["dead"]] == [True]

    harness.load(0)
    assert harness.list_ledger_tables("_b") == []
    assert harness.fetch_ids() == sent[0]


def test_clean_deletes_only_the_ledger_of_a_dropped_table(create_harness, spark, database, override_connection):
    ledger_database = f"{database}_ledger"
    override_connection(extra={"ledger_database": ledger_database})
    harnesses = [create_harness(kafka_partitions=1) for _ in range(3)]
    dropped, renamed, _ = harnesses
    ledgers = [Ledger(spark, harness.describe_table(), TableName.parse(ledger_database)) for harness in harnesses]
    for ledger in ledgers:
        ledger.record_quarantine_name(TableName.parse("unused.name"))  # any update creates the ledger
    spark.execute(f"DROP TABLE {dropped.table}")
    spark.execute(f"ALTER TABLE {renamed.table} RENAME TO {database}.renamed")
    names = [ledger.name.parts[-1] for ledger in ledgers]

    def list_ledgers():
        return {row[1].rpartition("_")[0] for row in spark.execute(f"SHOW TABLES IN {ledger_database}")}

    # A DROP TABLE that has no effect, and a metastore that reports the third table as missing.
    with (
        rewrite_statements(r"^DROP TABLE.*", "SELECT 1"),
        rewrite_statements(r"(?<=^SHOW TBLPROPERTIES )\S+target2`$", "absent"),
    ):
        report = invoke_cli_json("clean", code=1)
    results = {item["name"].rpartition(".")[2]: (item["dead"], bool(item["error"])) for item in report["leftovers"]}
    assert results == dict(zip(names, [(True, True), (False, False), (False, False)], strict=True))
    assert list_ledgers() == set(names)

    assert "was dropped" in invoke_cli("clean", "--table", dropped.table).stdout
    assert list_ledgers() == set(names[1:])


@pytest.mark.thorough
@pytest.mark.iceberg
def test_table_recreated_after_clean_archives_the_old_quarantine(create_harness, spark, database, override_connection):
    override_connection(extra={"ledger_database": f"{database}_ledger"})
    harness = create_harness("(id BIGINT, name STRING) USING iceberg", kafka_partitions=1)
    harness.send_values(0, {"id": 1, "name": "a"}, "bad")
    harness.load(0, on_bad_record="quarantine", max_bad_ratio=1)
    spark.execute(f"DROP TABLE {harness.table}")

    assert "was dropped" in invoke_cli("clean", "--table", harness.table, "--older-than", "0s").stdout
    spark.execute(f"CREATE TABLE {harness.table} (id BIGINT, name STRING) USING iceberg")
    harness.load(0, on_bad_record="quarantine", max_bad_ratio=1)

    names = [row[1] for row in spark.execute(f"SHOW TABLES IN {database} LIKE '*_quarantine*'")]
    assert [spark.execute(f"SELECT count(*) FROM {database}.{name}") for name in names] == [[(1,)], [(1,)]]


@pytest.mark.thorough
@pytest.mark.iceberg
def test_clean_keeps_the_ledger_of_a_table_in_another_catalog(spark, topics, database, override_connection):
    ledger_database = f"{database}_ledger"
    override_connection(extra={"ledger_database": ledger_database})
    definition = "(id BIGINT, name STRING) USING iceberg"
    kept, dropped = (LoadHarness(spark, topics, f"iceberg.{database}.{name}", definition, None) for name in "ab")
    for harness in (kept, dropped):
        harness.send_hours([0])
        harness.load(0)
    spark.execute(f"DROP TABLE {dropped.table}")

    assert [item["dead"] for item in invoke_cli_json("clean")["leftovers"]] == [False]  # it was loaded today
    [item] = invoke_cli_json("clean", "--older-than=0")["leftovers"]
    assert item["reason"].startswith(f"{dropped.table} was dropped")
    remaining = {row[1].rpartition("_")[0] for row in spark.execute(f"SHOW TABLES IN iceberg.{ledger_database}")}
    assert remaining == {kept.open_ledger().name.parts[-1]}


@pytest.mark.thorough
def test_clean_deletes_the_copy_of_a_killed_widening(create_harness, spark, database):
    harness = create_harness("(id INT) USING parquet", kafka_partitions=1)
    for hour, source_type in enumerate(("int(11)", "bigint(20)")):
        harness.send_values(hour, build_canal("INSERT", {"id": str(hour)}, second=hour, mysqlType={"id": source_type}))
    arguments = {"format": "canal-json", "primary_key": "id", "schema": "evolve"}
    harness.load(0, **arguments)
    with crash_after(r"ALTER TABLE \S+_lindorm_kafka_v\S+ SET TBLPROPERTIES"):
        harness.load(1, **arguments)

    for older_than, table_count in (("1d", 2), ("0", 1)):
        invoke_cli("clean", "--table", harness.table, f"--older-than={older_than}")
        assert len(spark.execute(f"SHOW TABLES IN {database}")) == table_count
    assert harness.fetch_rows("id") == [(0,)]
