"""The child process of `AirflowSubprocess`. It answers one JSON request per line until standard input closes."""

import json
import os
import sys
from datetime import UTC, datetime
from runpy import run_path
from typing import Any


def run_dag(dag_id: str, interval_end: str | None, params: dict[str, str]) -> dict[str, Any]:
    # Each example's file has the name of its DAG. It is parsed for each run, since a run renders params into the tasks.
    dag = run_path(f"{os.environ['AIRFLOW__CORE__DAGS_FOLDER']}/{dag_id}.py")["dag"]
    # A manual run loads the time before its logical date.
    logical_date = datetime.fromisoformat(interval_end) if interval_end else datetime.now(UTC)
    run = dag.test(logical_date=logical_date, run_conf=params)
    results = {task.task_id: task.xcom_pull(task.task_id) for task in run.get_task_instances()}
    return {"state": run.state, "results": results}


def execute_sql(statement: str) -> list[Any]:
    from ...hooks import LindormHook

    with LindormHook().session() as session:
        return session.run(statement)


def main() -> None:
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # before Airflow is imported and logs to standard output
    from airflow.utils.db import initdb

    initdb()
    handlers: dict[str, Any] = {"run_dag": run_dag, "execute_sql": execute_sql}
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        # The results of a mapped task are a lazy sequence.
        print(json.dumps(handlers[name](*arguments), default=list), file=responses, flush=True)


if __name__ == "__main__":
    main()
