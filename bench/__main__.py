"""`make bench`. Run it on an otherwise idle machine."""

import os
import re
import sys
import tempfile
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from airflow_provider_lindorm_kafka.local import LocalStack, run_stack

from .cases import list_cases
from .comparison import HEADINGS, format_rows, run_comparisons
from .executors import EXECUTOR_HEADINGS, compare_executors
from .report import print_table


def main(
    only: Annotated[str, typer.Option(help="Run only the rows whose title matches this regex.")] = "",
    records: Annotated[int, typer.Option(help="The size of a load. 20000 is a small one.")] = 1_000_000,
    rounds: Annotated[int, typer.Option(help="Report the best of this many runs.")] = 2,
    scale: Annotated[bool, typer.Option(help="Measure how costs grow instead of comparing.")] = False,
    executors: Annotated[bool, typer.Option(help="Compare one executor process with two instead.")] = False,
    stack: Annotated[Path | None, typer.Option(help="The directory of a running `lindorm-kafka local`.")] = None,
) -> None:
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(AIRFLOW_HOME=home, AIRFLOW__LOGGING__LOGGING_LEVEL="ERROR")
        with redirect_stdout(sys.stderr):  # Airflow binds its log handler to sys.stdout on import
            from .scale import run_measurements
        if executors:
            print_table(EXECUTOR_HEADINGS, compare_executors(records, rounds))
            return
        with nullcontext(LocalStack.from_directory(stack)) if stack else run_stack() as local_stack:
            os.environ.update(local_stack.build_connection_env())
            print(f"Spark {local_stack.spark_version}, {os.cpu_count()} cores\n")
            if scale:
                print_table(("Measurement", "Result"), run_measurements(local_stack, only))
            else:
                cases = [case for case in list_cases(records) if re.search(only, case.title)]
                print_table(HEADINGS, format_rows(run_comparisons(local_stack, cases, rounds)))


typer.run(main)
