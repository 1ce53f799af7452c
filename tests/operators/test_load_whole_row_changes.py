"""The merge that keeps the newest change of each key, and its fallback to the merge by column."""

import random
from unittest.mock import patch

import pytest

from airflow_provider_lindorm_kafka.core.writers.upsert.log_changes import LogChanges
from tests.support.change_messages import build_canal
from tests.support.faults import capture_statements
from tests.support.topics import make_time

CANAL = {"format": "canal-json", "primary_key": ["id"]}


def list_merges(statements):
    """Return the kind of each statement that merges changes with stored rows."""
    merges = (text for text in statements if "lindorm_kafka_new_changes" in text and "row_number()" in text)
    return ["by column" if "collect_list(" in text else "newest" for text in merges]


@pytest.mark.slow
def test_load_whole_rows_before_stored_partial_update_merges_by_column(create_harness, storage):
    harness = create_harness(f"(id INT, status STRING, carrier STRING) USING {storage}", kafka_partitions=1)
    changes = [
        (0, "INSERT", {"id": "1", "status": "new", "carrier": "UA"}),
        (0, "INSERT", {"id": "2", "status": "new", "carrier": "DL"}),
        (1, "UPDATE", {"id": "1", "status": "paid"}),
        (1, "UPDATE", {"id": "2", "status": "paid"}),
        (2, "UPDATE", {"id": "2", "status": "sent", "carrier": None}),
    ]
    records = [(0, make_time(hour), build_canal(name, row, second=hour)) for hour, name, row in changes]
    harness.topics.send(harness.topic, records)

    with capture_statements() as statements:
        for hour in (1, 0, 2):
            harness.load(hour, **CANAL)

    assert harness.fetch_rows("*") == [(1, "paid", "UA"), (2, "sent", None)]
    assert list_merges(statements) == ["by column", "newest", "by column", "newest"]


@pytest.mark.thorough
@pytest.mark.parametrize("order_by", [[], ["version"]], ids=str)
def test_load_random_whole_rows_stores_same_entries_as_merge_by_column(create_harness, order_by):
    generator, records = random.Random(5), []
    for number in range(300):
        row = {"id": str(generator.randrange(40)), "version": str(generator.randrange(3)), "note": str(number)}
        event_type, second = generator.choice(["INSERT", "UPDATE", "DELETE"]), number + generator.randrange(30)
        message = (
            build_canal("TRUNCATE", second=second) if number == 150 else build_canal(event_type, row, second=second)
        )
        records.append((generator.randrange(3), make_time(number // 100, generator.randrange(60)), message))

    def load_stored_rows(harness):
        harness.session.execute(f"INSERT INTO {harness.table} VALUES (1, 9, 'copied'), (2, 0, 'copied')")
        harness.topics.send(harness.topic, records)
        for hour in (1, 2, 0):
            harness.load(hour, order_by=order_by, on_existing="keep", **CANAL)
        files = f"parquet.`{harness.describe_table().location}/_lindorm_kafka/*/*={{rows,markers}}/*.parquet`"
        rows = harness.session.execute(f"SELECT to_json(struct(*)) FROM {files}")
        return sorted(text.replace(harness.topic, "topic") for (text,) in rows)

    definition = "(id INT, version INT, note STRING) USING parquet"
    with capture_statements() as statements:
        actual = load_stored_rows(create_harness(definition))
    with patch.object(LogChanges, "affects_other_keys", return_value=True):
        expected = load_stored_rows(create_harness(definition))

    assert list_merges(statements) == ["by column", "newest", "newest"]
    assert len(actual) == 40
    assert actual == expected
