"""Compares the operator and the CLI with hand-written jobs."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from airflow_provider_lindorm_kafka.local import LocalStack

from .cases import Case
from .implementations import run_cli, run_operator
from .jobs import run_default_job, run_how_to, run_tuned_job
from .timing import Durations, time_implementations

HOW_TO, DEFAULT, TUNED, OPERATOR, CLI = COLUMNS = ("How-to", "Default", "Tuned", "Operator", "CLI")
HEADINGS = ("Load", *COLUMNS, "Speedup over default", "Speedup over tuned")
WARM_UP_RECORD_COUNT = 50_000


def run_comparisons(stack: LocalStack, cases: Sequence[Case], rounds: int) -> Iterator[tuple[Case, Durations]]:
    for case in cases:
        # The JIT compiles what the case needs. The default job shares its code with the tuned one.
        record_count = min(case.workload.record_count, WARM_UP_RECORD_COUNT)
        warm_up = replace(case, workload=replace(case.workload, record_count=record_count))
        implementations = {TUNED: run_tuned_job, OPERATOR: run_operator}
        if case.needs_warm_up:
            time_implementations(stack, warm_up, implementations, rounds=1)
        implementations |= {DEFAULT: run_default_job, CLI: run_cli}
        if case.has_how_to:
            implementations[HOW_TO] = run_how_to
        yield case, time_implementations(stack, case, implementations, rounds)


def format_rows(results: Iterable[tuple[Case, Durations]]) -> Iterator[Sequence[str]]:
    """The speedups are the operator's."""
    speedups = []
    for case, durations in results:
        speedups.append([durations[name] / durations[OPERATOR] for name in (DEFAULT, TUNED)])
        seconds = (f"{durations[name]:.1f}" if name in durations else "" for name in COLUMNS)
        yield case.title, *seconds, *(f"{speedup:.2f}x" for speedup in speedups[-1])
    means = map(statistics.geometric_mean, zip(*speedups, strict=True))
    yield "Geometric mean", *[""] * len(COLUMNS), *(f"**{mean:.2f}x**" for mean in means)
