"""The provider's two interfaces. Each call connects, loads a case into empty tables and disconnects."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import yaml

from airflow_provider_lindorm_kafka.clients.thrift import ThriftSession
from airflow_provider_lindorm_kafka.core.session.endpoint import Endpoint
from airflow_provider_lindorm_kafka.core.session.secrets import Secrets
from airflow_provider_lindorm_kafka.core.sql.template import TableName
from airflow_provider_lindorm_kafka.core.window import to_datetime
from airflow_provider_lindorm_kafka.local import LocalStack

from .cases import HOURLY, Case

type Implementation = Callable[[LocalStack, Case, Sequence[TableName]], None]
"""It gets one table, or one for each route."""


def open_session(stack: LocalStack) -> closing[ThriftSession]:
    return closing(ThriftSession(Endpoint(stack.host, stack.port), Secrets()))


def run_operator(_stack: LocalStack, case: Case, tables: Sequence[TableName]) -> None:
    from airflow_provider_lindorm_kafka.operators import KafkaToHiveOperator

    KafkaToHiveOperator(task_id="load", **_build_arguments(case, tables)).execute({})


def run_cli(_stack: LocalStack, case: Case, tables: Sequence[TableName]) -> None:
    """Run `backfill` as a new process, whose start is part of the duration."""
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, "task.yaml")
        config_path.write_text(yaml.safe_dump(_build_arguments(case, tables), sort_keys=False))
        command = [Path(sys.executable).with_name("lindorm-kafka"), "backfill", f"--config={config_path}"]
        process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert not process.returncode, process.stderr


def _build_arguments(case: Case, tables: Sequence[TableName]) -> dict[str, Any]:
    return {
        "topic": case.workload.topic,
        "table": dict(zip(case.routes, map(str, tables), strict=True)) if case.routes else str(tables[0]),
        "start": to_datetime(case.window.start_ms).isoformat(),
        "end": to_datetime(case.window.end_ms).isoformat(),
        **({} if case.is_upsert else {"partition": HOURLY}),
        **case.workload.dataset.arguments,
        **case.arguments,
    }
