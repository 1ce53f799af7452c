"""The mapping from keys to columns, and what a changed mapping does to loaded slices."""

import logging
from functools import partial

import pytest

from airflow_provider_lindorm_kafka.core.errors import MappingChangedError, PartitionConflictError
from tests.support.harness import assert_task_fails, flatten_ids


def test_load_matches_keys_case_insensitively_and_by_columns_argument(create_harness):
    harness = create_harness(
        "(userid BIGINT, city STRING, at BIGINT, note STRING) STORED AS parquet", kafka_partitions=1
    )
    harness.send_values(0, {"userId": 2**53 + 1, "address": {"city": "杭州"}, "extra": 1})

    result = harness.load(0, columns={"City": "$.address.city", "at": "kafka.offset"})

    assert harness.fetch_rows("*") == [(2**53 + 1, "杭州", 0, None)]
    assert (result["unmatched_columns"], result["unused_keys"]) == (["note"], ["extra"])


def test_overwrite_with_new_mapping_replaces_partition_even_with_no_rows(create_harness):
    harness = create_harness()
    sent = harness.send_hours([0, 1])
    harness.load(0, 2)

    harness.load(0, columns={"name": "$.id"})
    assert harness.fetch_rows("id, name") == sorted(
        [(id_, str(id_)) for id_ in sent[0]] + [(id_, f"name{id_}") for id_ in sent[1]], key=repr
    )

    select = "SELECT `offset` AS id, topic AS name FROM kafka_tbl WHERE false"
    assert harness.load(0, select=select)["rows_written"] == 0
    assert harness.fetch_ids() == sent[1]
    assert len(harness.list_partitions()) == 2


@pytest.mark.slow
def test_load_logs_each_slice_and_appended_slice_rejects_new_mapping(create_harness, caplog):
    harness = create_harness()
    harness.send_hours([0, 1])
    harness.load(0, 0.5)

    with caplog.at_level(logging.INFO, "airflow_provider_lindorm_kafka"):
        caplog.clear()
        harness.load(0, 2)

    assert [record.getMessage() for record in caplog.records if record.name.startswith("airflow_provider")] == [
        f"Plan for 2023-04-25 00:00-02:00 UTC: {harness.topic} into {harness.table}, 18 offsets in 3 slices.",
        "  2023-04-25 00:00-00:30 UTC -> dt=2023-04-25/hr=00 (append, committed): 3 offsets",
        "  2023-04-25 00:30-01:00 UTC -> dt=2023-04-25/hr=00 (append, registered): 6 offsets",
        "  2023-04-25 01:00-02:00 UTC -> dt=2023-04-25/hr=01 (overwrite, registered): 9 offsets",
        "Added nothing to dt=2023-04-25/hr=00 for 2023-04-25 00:00-00:30 UTC: it was loaded already (3 rows).",
        "Staging 2023-04-25 00:30-01:00 UTC: 6 offsets.",
        "Loaded 2023-04-25 00:30-01:00 UTC into dt=2023-04-25/hr=00: 6 read, 6 written, 0 rejected, 0 skipped.",
        "Writing 2023-04-25 01:00-02:00 UTC: 9 offsets.",
        "Loaded 2023-04-25 01:00-02:00 UTC into dt=2023-04-25/hr=01: 9 read, 9 written, 0 rejected, 0 skipped.",
        "Compacted 2 files of dt=2023-04-25/hr=00 into 1.",
    ]
    harness.assert_load_fails(0, 0.5, columns={"name": "$.id"}, error=MappingChangedError)


@pytest.mark.thorough
def test_second_task_cannot_overwrite_rows_of_first_task(create_harness):
    harness = create_harness()
    other_topic = harness.topics.create(3)
    sent, other_sent = harness.send_hours([0, 1]), harness.send_hours([0, 1], topic=other_topic)
    load_as_other_task = partial(harness.load, task_id="another")
    select = "SELECT id, name FROM kafka_rows WHERE id = 1"

    harness.load(0)
    assert_task_fails(lambda: load_as_other_task(0, topic=other_topic), PartitionConflictError)
    failure = assert_task_fails(lambda: load_as_other_task(0, select=select), PartitionConflictError)
    assert "belongs to the task load" in failure.cause
    load_as_other_task(1, topic=other_topic, mode="append")
    harness.load(1)
    assert harness.fetch_ids() == sorted(flatten_ids(sent) + other_sent[1])

    load_as_other_task(0, select=select, on_existing="replace")
    assert harness.fetch_ids_by_hour()[0] == [1]
