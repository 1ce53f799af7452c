"""Runs Airflow in a child process, because it reads its settings once, on import, and logs to standard output."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from string.templatelib import Template
from typing import Any, Self

from ...core.errors import DemoError
from ...core.sql.session import Row
from ...core.sql.template import render_sql

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
# The wheel contains the repository's dags directory as example_dags.
EXAMPLE_DAGS_DIRECTORY = next(
    filter(Path.is_dir, (_PACKAGE_DIRECTORY / "example_dags", _PACKAGE_DIRECTORY.parent / "dags"))
)
LOG_TAIL_LINE_COUNT = 30


class AirflowSubprocess:
    """A context manager that runs DAGs and SQL in an isolated Airflow.

    :param home: an empty directory for Airflow's database and logs
    :param env: environment variables, such as connections; no Airflow variable is inherited
    :param dags_directory: has one file for each DAG, named after it
    """

    def __init__(self, home: Path, env: Mapping[str, str], dags_directory: Path = EXAMPLE_DAGS_DIRECTORY) -> None:
        self.home = home
        self.log = home / "airflow.log"
        self.env = {name: value for name, value in os.environ.items() if not name.lstrip("_").startswith("AIRFLOW")}
        self.env |= {
            "AIRFLOW_HOME": str(home),
            "AIRFLOW__CORE__DAGS_FOLDER": str(dags_directory),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW__LOGGING__COLORED_CONSOLE_LOG": "false",
            **env,
        }

    def __enter__(self) -> Self:
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", f"{__package__}.worker"],
                cwd=self.home,
                env=self.env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,  # Airflow would treat Ctrl-C as a task failure
            )
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()

    def run_dag(self, dag_id: str, interval_end: datetime | None = None, **params: str) -> dict[str, Any]:
        """Run the window that ends at `interval_end`, and return each task's result. Raise if the run fails."""
        run = self._send_request("run_dag", dag_id, interval_end.isoformat() if interval_end else None, params)
        if run["state"] != "success":
            raise self._build_error(f"DAG {dag_id} finished with state={run['state']}.")
        return dict(run["results"])

    def execute_sql(self, statement: Template | str) -> list[Row]:
        """Run one statement on `lindorm_default`. A `str` is sent unchanged, as by `LindormHook`."""
        text = statement if isinstance(statement, str) else render_sql(statement)
        return [tuple(row) for row in self._send_request("execute_sql", text)]

    def _send_request(self, *request: object) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (response := self._process.stdout.readline()):
            raise self._build_error("The Airflow process exited with an error.")
        return json.loads(response)

    def _build_error(self, cause: str) -> DemoError:
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINE_COUNT:])
        # The caller deletes the home directory.
        with tempfile.NamedTemporaryFile(prefix="lindorm-kafka-airflow-", suffix=".log", delete=False) as log_copy:
            shutil.copyfile(self.log, log_copy.name)
        return DemoError(cause, f"End of Airflow's log:\n{tail}\nFull log: {log_copy.name}")
