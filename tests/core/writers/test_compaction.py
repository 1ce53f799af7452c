"""The selection of the partitions and the files to merge, and the `compact` argument."""

import math
import random
from datetime import UTC
from itertools import chain
from types import SimpleNamespace

import pytest

from airflow_provider_lindorm_kafka.core.kafka.reader import OffsetRange
from airflow_provider_lindorm_kafka.core.ledger import LedgerState, LedgerView, RecordCounts, SliceEntry, StagedBatch
from airflow_provider_lindorm_kafka.core.ledger.completeness_state import CompletenessState
from airflow_provider_lindorm_kafka.core.ledger.state import TopicState
from airflow_provider_lindorm_kafka.core.planning.layout import PartitionLayout
from airflow_provider_lindorm_kafka.core.sql.template import TableName
from airflow_provider_lindorm_kafka.core.sql.types import STRING, Column
from airflow_provider_lindorm_kafka.core.task_settings import TaskSettings
from airflow_provider_lindorm_kafka.core.writers.compaction import Compactor, compact_after_load
from airflow_provider_lindorm_kafka.core.writers.compaction.selection import FileSize, group_small_files
from tests.support.readers import build_hour_window

MB = 2**20
FIRST_DAY, SECOND_DAY = ("2023-04-25", "a"), ("2023-04-26", "a")


def build_entry(start, end, *partitions, topic="orders", size_mb=1):
    counts, partitions = RecordCounts(1, 1), partitions or (FIRST_DAY,)
    batch = StagedBatch(f"{topic}{start}", counts, partitions, file_count=len(partitions), size_bytes=size_mb * MB)
    ranges = (OffsetRange(topic, (0,), (1,)),)
    return SliceEntry(build_hour_window(start, end), ranges, (), False, "", batch=batch, counts=counts, is_dynamic=True)


@pytest.fixture
def find_due_partitions(monkeypatch):
    """A function that returns what the load of the last entry would compact."""

    def record_partitions(*entries, **fields):
        due, name = set(), TableName(("db", "target"))
        monkeypatch.setattr(Compactor, "compact_partitions", lambda _, partitions, **__: due.update(partitions))
        state = LedgerState({entry.topics[0]: TopicState({}, ()) for entry in entries}, entries=entries, **fields)
        ledger = SimpleNamespace(cached_state=state, get_cached_state=lambda: LedgerView(state, None))
        table = SimpleNamespace(name=name, is_iceberg=False, description=SimpleNamespace(details={}))
        columns = [Column("dt", STRING), Column("source", STRING)]
        layout = PartitionLayout(name, columns, {"dt": "%Y-%m-%d", "source": "a"}, UTC)
        compact_after_load(table, layout, entries[-1:], ledger, None)
        return due

    return record_partitions


def test_compact_after_load_selects_only_complete_partitions_with_small_files(find_due_partitions):
    assert find_due_partitions(build_entry(0, 12), build_entry(12, 23)) == set()
    assert find_due_partitions(build_entry(12, 24), build_entry(0, 12)) == {FIRST_DAY}
    assert find_due_partitions(build_entry(0, 12, size_mb=100), build_entry(12, 24, size_mb=100)) == set()


def test_compact_after_load_selects_partition_of_other_task_that_it_completes(find_due_partitions):
    other = ("2023-04-25", "b")
    entries = [build_entry(hour, hour + 12, other, topic="returns") for hour in (0, 12)]
    assert find_due_partitions(*entries, build_entry(0, 12), build_entry(12, 24)) == {FIRST_DAY, other}


def test_compact_after_load_selects_partition_that_idle_time_has_completed(find_due_partitions):
    completeness = CompletenessState(exempt={"orders": (build_hour_window(2, 30),)})
    entries = build_entry(0, 1), build_entry(1, 2), build_entry(30, 31, SECOND_DAY)
    assert find_due_partitions(*entries, completeness=completeness) == {FIRST_DAY}


def test_compact_after_load_selects_partition_with_late_records_after_16_batches(find_due_partitions):
    entries = [build_entry(0, 24), *(build_entry(hour, hour + 1, FIRST_DAY, SECOND_DAY) for hour in range(24, 41))]
    due = {count: find_due_partitions(*entries[:count]) for count in range(2, len(entries) + 1)}
    assert {count: partitions for count, partitions in due.items() if partitions} == {16: {FIRST_DAY}}


def merge_sizes(sizes_mb, *, is_growing=False):
    groups = group_small_files([FileSize(size * MB) for size in sizes_mb], is_growing=is_growing)
    return [sum(sizes_mb[index] for index in group) for group in groups]


@pytest.mark.parametrize(
    ("sizes_mb", "expected_mb"),
    [
        ([], []),
        ([1], []),
        ([1, 1], [2]),
        ([16] * 24, [128] * 3),
        ([2] * 288, [144] * 4),
        ([90] * 10, []),
        ([128, 128, 1, 1, 1], []),
        ([128, 1, 1, 1], [3]),
    ],
)
def test_group_small_files_merges_to_target_size_only_if_that_halves_them(sizes_mb, expected_mb):
    assert merge_sizes(sizes_mb) == expected_mb


def test_group_small_files_keeps_buckets_apart():
    files = [FileSize(MB, index % 2) for index in range(6)]
    assert group_small_files(files, is_growing=False) == [[0, 2, 4], [1, 3, 5]]


def test_group_small_files_of_growing_table_rewrites_each_byte_logarithmically_often():
    rng, files, appended_bytes, rewritten_bytes = random.Random(1), [], 0, 0
    for _ in range(256):
        new_files = [FileSize(rng.randrange(10_000, 20_000)) for _ in range(16)]
        files += new_files
        appended_bytes += sum(file.size_bytes for file in new_files)
        groups = group_small_files(files, is_growing=True)
        merged = [FileSize(sum(files[index].size_bytes for index in group)) for group in groups]
        rewritten_bytes += sum(file.size_bytes for file in merged)
        replaced = set(chain(*groups))
        files = [file for index, file in enumerate(files) if index not in replaced] + merged
        assert len(files) < 16

    assert appended_bytes <= rewritten_bytes <= appended_bytes * (1 + math.log2(256))


@pytest.mark.parametrize(
    ("value", "expected"), [(True, {}), ("yes", {}), (False, {"compact": False}), (" Off", {"compact": False})]
)
def test_task_settings_store_compact_only_if_it_is_off(value, expected):
    assert TaskSettings.from_arguments({"compact": value}, ()).arguments == expected
