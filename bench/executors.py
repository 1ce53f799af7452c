"""Shows that a large load runs on the executors: with one and with two processes of one core each."""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from airflow_provider_lindorm_kafka.core.sql.template import TableName
from airflow_provider_lindorm_kafka.local import LocalStack, run_stack
from tests.cluster.executors import build_executor_conf

from .cases import Case
from .datasets import TEXT
from .implementations import run_operator
from .timing import time_implementations
from .workloads import Workload

EXECUTOR_HEADINGS = ("Executors", "Records", "Seconds", "CPU of each executor", "Driver CPU", "Worker CPU")


def compare_executors(record_count: int, rounds: int) -> Iterator[Sequence[str]]:
    """The topics have one partition, so that the provider has to divide the work."""
    cases = [Case("Executors", Workload(TEXT, count, 1)) for count in (record_count, record_count // 10)]
    with tempfile.TemporaryDirectory() as directory:
        for executor_count in (1, 2):
            conf = build_executor_conf() | {"spark.master": f"local-cluster[{executor_count},1,1024]"}
            with run_stack(Path(directory), conf) as stack:
                os.environ.update(stack.build_connection_env())
                for case in cases:
                    seconds, *cpu_seconds = _measure_load(stack, case, rounds)
                    *executors, driver, worker = (f"{value:.1f}" for value in cpu_seconds)
                    size = f"{case.workload.record_count:,}"
                    yield str(executor_count), size, f"{seconds:.1f}", ", ".join(executors), driver, worker


def _measure_load(stack: LocalStack, case: Case, rounds: int) -> Sequence[float]:
    """Return the wall and CPU seconds of the fastest run. One more run warms up the JIT."""
    runs = []

    def run_measured(stack: LocalStack, case: Case, tables: Sequence[TableName]) -> None:
        before = _read_clocks()
        run_operator(stack, case, tables)
        runs.append([end - start for start, end in zip(before, _read_clocks(), strict=False)])

    time_implementations(stack, case, {"Operator": run_measured}, rounds + 1)
    return min(runs[1:])


def _read_clocks() -> list[float]:
    worker = psutil.Process()
    processes = [
        process
        for main_class in ("CoarseGrainedExecutorBackend", "HiveThriftServer2")
        for process in worker.children(recursive=True)
        if process.name() == "java" and any(argument.endswith(main_class) for argument in process.cmdline())
    ]
    return [time.perf_counter(), *(sum(process.cpu_times()[:2]) for process in (*processes, worker))]
