"""How `status` tells a running load from a killed one."""

import pytest

from airflow_provider_lindorm_kafka.core import error_context
from airflow_provider_lindorm_kafka.core.ledger import state
from airflow_provider_lindorm_kafka.core.window import MINUTE, get_time_ms
from tests.cli.command import build_window_options, invoke_cli_json
from tests.support.faults import SimulatedCrash, run_before_statement, simulate_crash


def test_load_in_long_statement_is_loading_and_after_kill_is_failed(create_harness, monkeypatch):
    harness = create_harness(kafka_partitions=1)
    harness.send_hours([0])
    monkeypatch.setattr(error_context, "HEARTBEAT_INTERVAL_MS", 1000)
    statement_start_ms = []

    def run_long_statement_and_crash(session):
        statement_start_ms.append(get_time_ms())
        session.execute("SELECT java_method('java.lang.Thread', 'sleep', 12000L)")
        simulate_crash(session)

    def get_slice_state(time_ms, code):
        monkeypatch.setattr(state, "get_time_ms", lambda: time_ms)
        report = invoke_cli_json("status", *build_window_options(harness, 0, 1), code=code)
        return [item["state"] for item in report["slices"]]

    with run_before_statement("INSERT", run_long_statement_and_crash), pytest.raises(SimulatedCrash):
        harness.load(0)

    # Only a heartbeat from the fifth second of that statement or later is recent enough at this time.
    assert get_slice_state(statement_start_ms[0] + 5 * MINUTE + 4000, code=0) == ["loading"]
    assert get_slice_state(get_time_ms() + 5 * MINUTE, code=1) == ["failed"]
