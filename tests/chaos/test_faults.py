"""A sample of `make chaos`, without restarts, since all tests share one stack."""

import pytest

from tests.chaos.campaign import Campaign
from tests.chaos.rewrite import REWRITE_TASKS, RewriteScenario
from tests.chaos.scenario import GuaranteeViolationError, TableScenario
from tests.chaos.servers import Servers
from tests.chaos.worker import Fault, StatementKey, run_how_to
from tests.support.harness import mark_thorough


@pytest.mark.parametrize(
    ("load_type", "fault"),
    [
        mark_thorough("overwrite", Fault("freeze", StatementKey("INSERT"), while_running=True)),
        mark_thorough("append", Fault("kill", StatementKey("LOAD DATA"), while_running=True)),
        mark_thorough("dynamic", Fault("disconnect spark", StatementKey("LOAD DATA"), while_running=False)),
        mark_thorough("compact", Fault("freeze", StatementKey("LOAD DATA", occurrence=1), while_running=False)),
        mark_thorough(
            "upsert", Fault("terminate", StatementKey("ALTER TABLE chaos.target SET LOCATION"), while_running=False)
        ),
    ],
    ids=str,
)
def test_load_with_fault_writes_each_record_once(stack, load_type, fault):
    campaign = Campaign(Servers(stack), load_type, seed=1)
    campaign.inject_fault(None, fault)
    assert campaign.fault_counts == {fault.name: 1}


@pytest.mark.cluster
@pytest.mark.parametrize("load_type", ["replace", mark_thorough("reload")])
def test_rewrite_killed_on_one_engine_is_atomic_and_finishes_on_other(cluster, second_engine, load_type):
    campaign = Campaign(Servers(cluster.stack, second_engine, cluster=cluster), load_type, seed=1)
    campaign.inject_fault(None, Fault("kill", StatementKey("LOAD DATA"), while_running=False))
    assert campaign.fault_counts == {"kill": 1}


@pytest.mark.thorough
def test_rewrite_that_empties_partition_violates_guarantee(stack, monkeypatch):
    monkeypatch.setitem(REWRITE_TASKS, "replace", run_truncate)
    scenario = RewriteScenario(Servers(stack), "replace", seed=1)
    with pytest.raises(GuaranteeViolationError, match=r"versions \(0, 1\), but has \[\]"):
        scenario.load_hour_with_faults([Fault("kill", StatementKey("TRUNCATE"), while_running=False)])


def run_truncate(stack, arguments, hours):
    Servers(stack).execute_sql(f"TRUNCATE TABLE {arguments['table']}")


@pytest.mark.parametrize(
    ("statement", "event", "finding"),
    [
        ("INSERT INTO chaos.target SELECT", None, "duplicated"),
        ("CREATE TEMPORARY VIEW kafka_tbl", "late record", "lost"),
    ],
)
def test_how_to_with_fault_violates_guarantee(stack, statement, event, finding):
    scenario = TableScenario(Servers(stack), "unpartitioned", seed=1, task=run_how_to)
    scenario.load_hour()
    with pytest.raises(GuaranteeViolationError, match=finding):
        scenario.load_hour_with_faults([Fault("kill", StatementKey(statement), while_running=False)], event=event)
