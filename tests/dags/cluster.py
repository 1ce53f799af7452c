"""A real scheduler, triggerer and execution API, in the home directory of an AirflowSubprocess."""

import json
import os
import secrets
import signal
import sqlite3
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress

import psutil

from airflow_provider_lindorm_kafka.local.process import LOOPBACK, find_free_ports, run_server

TIMEOUT_SECONDS = 900  # only to end a hang
FAILING_TASK_ID = "failing"

# Airflow takes seconds to start, so one process runs several commands. Tasks are forked, and inherit its imports.
RUN_COMMANDS = """
import json, sys
import airflow_provider_lindorm_kafka.clients.kafka
import airflow_provider_lindorm_kafka.clients.thrift
import airflow_provider_lindorm_kafka.core.load
import airflow_provider_lindorm_kafka.hooks
import airflow_provider_lindorm_kafka.operators
import airflow_provider_lindorm_kafka.sensors
import airflow.sdk.execution_time.task_runner
from airflow.__main__ import main
for sys.argv[1:] in json.loads(sys.argv[1]):
    main()
"""


class Cluster(ExitStack):
    def __init__(self, airflow, parallelism):
        super().__init__()
        self.home = airflow.home
        [self._port] = find_free_ports(1)
        self._env = airflow.env | {
            "AIRFLOW__API_AUTH__JWT_SECRET": secrets.token_hex(32),
            "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"http://{LOOPBACK}:{self._port}/execution/",
            "AIRFLOW__CORE__PARALLELISM": str(parallelism),
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{self.home}/airflow.db?timeout=60",
            "no_proxy": LOOPBACK,
        }
        self.servers = []

    def start(self):
        """Create the database, serialise the DAGs and start the execution API."""
        api = ["api-server", "--apps=execution", f"--host={LOOPBACK}", f"--port={self._port}", "--workers=1"]
        self.enter_context(self._run_commands(["db", "migrate"], ["dags", "reserialize"], api)).wait_for_port(
            self._port
        )

    def run_scheduler(self, *command, **env):
        """Run a command that creates DAG runs, then a scheduler. On SQLite, the two cannot run concurrently."""
        return self._run_commands(command, ["scheduler", "--skip-serve-logs"], **env)

    def run_triggerer(self):
        return self._run_commands(["triggerer", "--skip-serve-logs"])

    @contextmanager
    def _run_commands(self, *commands, **env):
        log = self.home / f"{commands[-1][0]}.log"
        with run_server([sys.executable, "-c", RUN_COMMANDS, json.dumps(commands)], log, self._env | env) as server:
            self.servers.append(server)
            try:
                yield server
            finally:
                self.servers.remove(server)
                with suppress(ProcessLookupError):
                    os.killpg(server.process.pid, signal.SIGKILL)

    def fetch_rows(self, sql, *parameters):
        with closing(self._open_database()) as database:
            return database.execute(sql, parameters).fetchall()

    def unpause_only(self, *dag_ids):
        with closing(self._open_database()) as database, database:
            database.execute(f"UPDATE dag SET is_paused = dag_id NOT IN ({', '.join('?' * len(dag_ids))})", dag_ids)

    def fetch_return_values(self, dag_id, task_id):
        """Return the XCom value of the last try in each run of the task."""
        query = (
            "SELECT value FROM xcom_v2 JOIN task_instance ON task_instance.id = task_instance_id "
            "WHERE working_set AND dag_id = ? AND task_id = ? AND key = 'return_value'"
        )
        return [json.loads(value) for (value,) in self.fetch_rows(query, dag_id, task_id)]

    def fetch_rendered_fields(self, dag_id, task_id):
        [(fields,)] = self.fetch_rows(
            "SELECT rendered_fields FROM rtif_v2 JOIN task_instance ON task_instance.id = task_instance_id "
            "WHERE dag_id = ? AND task_id = ?",
            dag_id,
            task_id,
        )
        return json.loads(fields)

    def wait_until(self, sql, *parameters):
        """Wait until the query returns true. Fail early if a task fails or a server exits."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not self.fetch_rows(sql, *parameters)[0][0]:
            failed = self.fetch_rows(
                "SELECT dag_id, run_id, task_id FROM task_instance WHERE working_set AND state = 'failed'"
            )
            assert all(task_id == FAILING_TASK_ID for *_, task_id in failed), f"see {self.home}/logs"
            assert not [server.log for server in self.servers if server.process.poll() is not None]
            assert time.monotonic() < deadline, sql
            time.sleep(0.2)

    def wait_for_tasks_to_exit(self):
        """Wait for the task processes, which run their listeners after their state is stored."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while any(psutil.pid_exists(pid) for (pid,) in self.fetch_rows("SELECT pid FROM task_instance WHERE pid")):
            assert time.monotonic() < deadline
            time.sleep(0.2)

    def read_stored_text(self):
        """Return the text of every log, and a dump of the database with its rendered fields, XComs and triggers."""
        with closing(self._open_database()) as database:
            return {"database": "\n".join(database.iterdump())} | {
                str(path.relative_to(self.home)): path.read_text() for path in self.home.rglob("*.log")
            }

    def _open_database(self):
        return sqlite3.connect(self.home / "airflow.db", timeout=60)
