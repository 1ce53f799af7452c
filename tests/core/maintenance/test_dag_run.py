"""Runs without a data interval, on a real ledger and planner over an in-memory metastore and broker."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_lindorm_kafka.core.config import ConnectionSettings, LoadConfig, RunInfo
from airflow_provider_lindorm_kafka.core.errors import CatchUpError
from airflow_provider_lindorm_kafka.core.ledger import Ledger, RecordCounts, paging
from airflow_provider_lindorm_kafka.core.ledger.completeness_state import TaskInstanceKey
from airflow_provider_lindorm_kafka.core.ledger.ledger import RowVersion
from airflow_provider_lindorm_kafka.core.maintenance.backfill import create_time_layout
from airflow_provider_lindorm_kafka.core.maintenance.dag_run import load_dag_run
from airflow_provider_lindorm_kafka.core.planning.announcements import Announcer, Delivery
from airflow_provider_lindorm_kafka.core.planning.plan import LoadPlan
from airflow_provider_lindorm_kafka.core.planning.planner import Planner
from airflow_provider_lindorm_kafka.core.planning.run_window import PartitionBoundaries, RunWindow, align_window
from airflow_provider_lindorm_kafka.core.planning.slices import Slicer
from airflow_provider_lindorm_kafka.core.sql.template import TableName
from airflow_provider_lindorm_kafka.core.window import HOUR, Window, merge_windows
from tests.core.planning.test_planner import START_MS, TARGET, EmptyPartitions
from tests.support.metastore import MemoryMetastore
from tests.support.readers import MemoryCluster, MemoryKafkaReader

ARGUMENTS = {"topic": "events", "table": "db.t", "partition": {"hr": "%F-%H"}}
CONNECTION = ConnectionSettings(TableName(("db",)), {}, {})


@dataclass(frozen=True)
class Result:
    ledger: Ledger
    plan: LoadPlan
    windows: tuple[Window, ...]
    table = TARGET

    def merge_results(self, others):
        return replace(self, windows=(*self.windows, *(window for other in others for window in other.windows)))


class Task:
    """Times are in hours since START_MS. The DAG's schedule is hourly, except for asset-triggered runs."""

    def __init__(self, *record_hours):
        self.metastore = MemoryMetastore()
        times_ms = [START_MS + hour * HOUR for hour in record_hours]
        self.kafka = MemoryCluster({topic: MemoryKafkaReader(times_ms) for topic in ("events", "added")})

    def open_ledger(self):
        return Ledger(self.metastore, TARGET, CONNECTION.ledger_database)

    def run_task(self, hour, run_type="scheduled", *, run_id=None, catchup=False, commits=True, sink=None, **arguments):
        """Return the loaded hours as (start, end) pairs."""

        def load_window(config, window, kafka, _):
            ledger, layout = self.open_ledger(), create_time_layout(config)
            planner = Planner(config, window, Slicer(TARGET, config, layout, config.topics, window), ledger, kafka)
            plan = planner.plan_slices(layout, EmptyPartitions())
            ledger.amend_update = Announcer.from_plan(config, TARGET, window, plan, reads_other_data=False).amend_update
            plan = planner.register_slices(plan)
            if commits:
                counts, version = [RecordCounts()] * len(plan.entries), RowVersion(config.mapping_hash, "")
                ledger.commit_slices(plan.entries, counts, version, config.run.task)
            return Result(ledger, plan, (window,))

        info = RunInfo(f"dag load {run_type}__{run_id or hour}", "dag load", "dag load", updates_settings=True)
        config = LoadConfig.from_arguments(ARGUMENTS | arguments, CONNECTION, replace(info, event_sink=sink))
        time_ms, has_ticks = START_MS + int(hour * HOUR), run_type != "asset_triggered"
        window, source = align_window(
            [PartitionBoundaries.from_arguments(ARGUMENTS, config.timezone)],
            (time_ms - 1) // HOUR * HOUR if has_ticks else None,
            time_ms,
            is_tick=has_ticks and not time_ms % HOUR,
            is_end_fixed=False,
        )
        run = RunWindow(window, source, run_type, catchup, logical_ms=time_ms * has_ticks)
        result = load_dag_run(config, run, self.kafka, self.metastore, load_window, self.open_ledger)
        return convert_to_hours(result.windows if result else ())

    def list_committed_hours(self):
        entries = self.open_ledger().read_state().list_entries()
        return convert_to_hours(entry.window for entry in entries if entry.is_committed)


def convert_to_hours(windows):
    return [((part.start_ms - START_MS) // HOUR, (part.end_ms - START_MS) // HOUR) for part in merge_windows(windows)]


def test_cleared_run_whose_slices_are_in_pages_repeats_its_window(monkeypatch):
    monkeypatch.setattr(paging, "PAGE_SIZE_OFFSETS", 250)
    task = Task(1, 5)
    task.run_task(1)
    task.run_task(5, "backfill")
    assert task.run_task(6) == [(1, 4), (5, 6)]
    for hour in range(7, 30):
        task.run_task(hour)
    assert min(entry.window for entry in task.open_ledger().read_state().state.entries).start_ms > START_MS + 6 * HOUR
    assert task.run_task(6) == task.run_task(6, "manual") == [(1, 4), (5, 6)]


def test_cleared_asset_run_with_later_trigger_time_repeats_its_window():
    task = Task(1)
    task.run_task(1.5, "asset_triggered")
    assert task.run_task(4.5, "asset_triggered", run_id="cleared") == [(1, 4)]
    assert task.run_task(4.75, "asset_triggered") == []
    assert task.run_task(9.5, "asset_triggered", run_id="cleared") == [(1, 4)]


def test_run_at_or_before_the_watermark_loads_only_its_tick():
    task = Task(1)
    task.run_task(11)
    task.run_task(15)
    assert task.run_task(13) == [(12, 13)]
    assert task.run_task(3, "manual") == [(2, 3)]
    assert task.run_task(16) == [(15, 16)]


@pytest.mark.parametrize(("catchup", "expected"), [(True, [(2, 3)]), (False, [(1, 3)])])
def test_running_predecessor_is_left_to_its_run_only_with_catchup(catchup, expected):
    task = Task(1)
    task.run_task(1)
    task.run_task(2, commits=False)
    assert task.run_task(3, catchup=catchup) == expected


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_distant_backfill_is_not_continued_by_the_schedule(order):
    task, runs = Task(0, 5), [(1, "backfill"), (9000, "scheduled")]
    for index in order:
        task.run_task(*runs[index])
    task.run_task(9001)
    assert task.list_committed_hours() == [(0, 1), (8999, 9001)]


def test_recent_backfill_is_continued_by_the_first_scheduled_run():
    task = Task(0, 5)
    task.run_task(1, "backfill")
    assert task.run_task(10) == [(1, 10)]


def test_gap_past_the_slice_limit_fails_after_the_shorter_gaps_are_loaded():
    task = Task(0, 5)
    task.run_task(1)
    task.run_task(2000, "backfill")
    with pytest.raises(CatchUpError, match="more than 1,000 slices"):
        task.run_task(2003)
    assert task.list_committed_hours() == [(0, 1), (1999, 2003)]


def test_run_with_added_topic_after_pause_loads_the_skipped_time():
    task = Task(0, 2)
    task.run_task(1)
    assert task.run_task(5, topic=["events", "added"]) == [(1, 5)]
    assert task.run_task(6, topic=["events", "added"]) == [(5, 6)]


def test_retry_of_run_that_committed_another_runs_slice_takes_over_its_events():
    task = Task(0)
    task.run_task(1, commits=False)
    for try_id in ("failed", "retry"):
        key = TaskInstanceKey("dag", "load", "manual", -1)
        sink = SimpleNamespace(id=try_id, task_instance=key, get_delivery=lambda *_: Delivery.FAILED)
        assert task.run_task(1.5, "manual", sink=sink) == [(0, 1)]
    assert task.run_task(1.75, "manual") == []


@pytest.mark.parametrize(("is_retry", "expected"), [(False, []), (True, [(0, 1)])])
def test_routed_run_with_nothing_due_repeats_its_window_only_in_a_retry(is_retry, expected):
    task = Task(0)
    task.run_task(1)
    task.open_ledger().update_state(lambda view: replace(view.state, routed_tables=("db.{route}",)))
    key = TaskInstanceKey("dag", "load", "manual", -1)
    sink = SimpleNamespace(id="try", task_instance=key, is_retry=is_retry, get_delivery=lambda *_: Delivery.FAILED)
    assert task.run_task(1.5, "manual", sink=sink) == expected


@settings(max_examples=15, deadline=None)
@given(
    st.permutations([(hour, "scheduled") for hour in (2, 5, 6)] + [(4, "backfill"), (3.5, "manual"), (7.5, "manual")])
)
def test_loaded_time_does_not_depend_on_the_order_of_runs(runs):
    task = Task(*range(9))
    for run in (*runs, (9,)):
        task.run_task(*run)
    assert task.list_committed_hours() == [(1, 9)]
