"""The fixtures of all tests. A run shares one local stack, and each test gets its own database and topics."""

import json
import os
import tempfile
import uuid
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings

from airflow_provider_lindorm_kafka.core.ledger import lease
from airflow_provider_lindorm_kafka.core.writers import swap
from airflow_provider_lindorm_kafka.local import run_stack
from airflow_provider_lindorm_kafka.local.spark import ICEBERG_SPARK_VERSIONS
from airflow_provider_lindorm_kafka.testing.environment import open_session
from tests.support.gateway import run_gateway
from tests.support.topics import TopicAdmin

# The entry point has the same name, so pytest loads the plugin once, whether or not the package is installed.
pytest_plugins = ["airflow_provider_lindorm_kafka.testing.plugin", "tests.cluster.fixtures"]

# Airflow reads AIRFLOW_HOME on its first import, and must not write to the developer's own directory.
AIRFLOW_HOME = tempfile.TemporaryDirectory(prefix="airflow-")
os.environ.update(AIRFLOW_HOME=AIRFLOW_HOME.name, AIRFLOW__CORE__LOAD_EXAMPLES="false")
JVM_OPTIONS = "-Dderby.system.durability=test"  # the embedded metastore needs no fsync here
# The C2 compiler costs more than it saves, except in the long-lived stack that a parallel run shares.
os.environ.setdefault("JAVA_TOOL_OPTIONS", f"-XX:TieredStopAtLevel=1 {JVM_OPTIONS}")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--stack", dest="lindorm_stack", type=Path, help="short for --lindorm-stack")


def pytest_configure(config):
    """In an xdist worker, use the stack that the controller started."""
    if directory := getattr(config, "workerinput", {}).get("stack"):
        config.option.lindorm_stack = Path(directory)


def pytest_configure_node(node):
    """In the xdist controller, start one stack for all workers."""
    config = node.config
    if not config.option.lindorm_stack and "not stack" not in config.option.markexpr:
        cleanup = ExitStack()
        config.add_cleanup(cleanup.close)
        with patch.dict(os.environ, JAVA_TOOL_OPTIONS=JVM_OPTIONS):
            config.option.lindorm_stack = cleanup.enter_context(run_stack()).folder
    node.workerinput["stack"] = str(config.option.lindorm_stack or "")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "lindorm_stack" in item.fixturenames:
            item.add_marker("stack")


@pytest.fixture(scope="session")
def stack(lindorm_stack, optional_cluster, pytestconfig):
    """The local stack, which Airflow's default connections point to."""
    with pytest.MonkeyPatch.context() as monkeypatch, ExitStack() as cleanup:
        if pytestconfig.option.round_robin:
            ports = [engine.port for engine in optional_cluster.engines] if optional_cluster else []
            assert len(ports) == 2, "--round-robin requires a cluster with two engines"
            lindorm_stack = replace(lindorm_stack, port=cleanup.enter_context(run_gateway(*ports)).port)
        for name, value in lindorm_stack.build_connection_env().items():
            monkeypatch.setenv(name, value)
        yield lindorm_stack


@pytest.fixture(autouse=True)
def _require_iceberg(request):
    if request.node.get_closest_marker("iceberg") and not request.getfixturevalue("optional_cluster"):
        version = request.getfixturevalue("stack").spark_version
        if not version.startswith(ICEBERG_SPARK_VERSIONS):
            pytest.skip(f"the local stack has no Iceberg on Spark {version}: pass --cluster")


@pytest.fixture(autouse=True)
def _shorten_waits(monkeypatch):
    monkeypatch.setattr(swap, "READER_GRACE_SECONDS", 0)
    monkeypatch.setattr(lease, "TAKEOVER_SECONDS", lease.TAKEOVER_SECONDS)  # `faults` sets it to 0


@pytest.fixture(scope="session")
def topics(stack):
    return TopicAdmin(stack.bootstrap_servers)


@pytest.fixture
def spark(stack):
    """A new Spark session in UTC."""
    with closing(open_session(stack)) as session:
        yield session


@pytest.fixture
def database(spark, file_system, optional_cluster, request):
    """The name of an empty database on `file_system`."""
    name = f"test_{uuid.uuid4().hex[:12]}"
    if file_system == (optional_cluster.storage if optional_cluster else "file"):
        spark.execute(f"CREATE DATABASE {name}")
    else:
        location = request.getfixturevalue("cluster").create_location(file_system, name)
        spark.execute(f"CREATE DATABASE {name} LOCATION '{location}'")
        request.getfixturevalue("override_connection")(**json.loads(os.environ["AIRFLOW_CONN_LINDORM_DEFAULT"]))
    return name


@pytest.fixture
def build_connection(stack, file_system, optional_cluster):
    """A function that builds the JSON of a Lindorm connection from the fields that differ from the default."""
    default_extra = {}
    if optional_cluster and file_system != optional_cluster.storage:
        # Batches are staged in the ledger's database, which a deployment has on the same file system as its tables.
        name = default_extra["ledger_database"] = f"lindorm_kafka_{file_system}"
        location = optional_cluster.create_location(file_system, name)
        with closing(open_session(stack)) as session:
            session.execute(f"CREATE DATABASE IF NOT EXISTS {name} LOCATION '{location}'")

    def build_json(extra=None, **fields):
        defaults = {"conn_type": "lindorm", "host": stack.host, "port": stack.port}
        return json.dumps(defaults | fields | {"extra": default_extra | (extra or {})})

    return build_json


@pytest.fixture
def override_connection(build_connection, monkeypatch):
    """A function that replaces `lindorm_default` with a connection that has the given fields."""
    return lambda **fields: monkeypatch.setenv("AIRFLOW_CONN_LINDORM_DEFAULT", build_connection(**fields))


@pytest.fixture
def gateway(stack, override_connection, monkeypatch):
    """A proxy in front of the Thrift server, which `lindorm_default` points to."""
    # A busy server would otherwise look like a starting engine, and get other requests.
    monkeypatch.setattr("airflow_provider_lindorm_kafka.core.session.settings.MIN_ENGINE_START_SECONDS", 600)
    with run_gateway(stack.port) as proxy:
        override_connection(port=proxy.port)
        yield proxy
