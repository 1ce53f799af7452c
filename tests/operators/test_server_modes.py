"""Servers that share one session or limit results, and settings that apply only when an engine starts."""

import json
import uuid
from contextlib import closing

import pytest

from airflow_provider_lindorm_kafka.core.errors import InvalidArgumentError, UnsupportedServerError
from airflow_provider_lindorm_kafka.core.pipeline.pipeline import LOAD_SETTINGS
from airflow_provider_lindorm_kafka.core.session.row_limit import require_row_count
from airflow_provider_lindorm_kafka.core.sql.session import DYNAMIC_OVERWRITE
from airflow_provider_lindorm_kafka.hooks import LindormHook
from airflow_provider_lindorm_kafka.local import run_stack
from airflow_provider_lindorm_kafka.testing.environment import open_session
from tests.support.harness import TABLES, LoadHarness, flatten_ids
from tests.support.server_modes import limit_rows, share_session
from tests.support.topics import TopicAdmin

SINGLE_SESSION = "spark.sql.hive.thriftServer.singleSession"
KYUUBI_SINGLE_SESSION = "spark.kyuubi.engine.single.spark.session"
PRIVATE_SETTING = {"spark.hadoop.fs.s3a.secret.key": "a-secret"}


@pytest.fixture
def shared_session(stack, gateway):
    with closing(open_session(stack)) as session:
        share_session(gateway, session)
        yield session


def assert_load_is_rejected(harness, shared_session, session_conf=None):
    """Assert that nothing is written, and that the other clients keep their settings and see no secret."""
    harness.send_hours([0])
    settings_before = dict(shared_session.execute("SET"))
    failure = harness.assert_load_fails(
        0, error=UnsupportedServerError, timezone="Asia/Shanghai", session_conf=session_conf
    )
    assert "one Spark session" in failure.cause
    assert harness.describe_table().description.get_property("lindorm_kafka.ledger") is None
    changed = dict(shared_session.execute("SET")).items() - settings_before.items()
    assert {key.split(".")[1] for key, _ in changed} <= {"session", "dollar"}


def test_first_load_with_single_session_setting_writes_nothing(create_harness, shared_session):
    shared_session.execute(f"SET {KYUUBI_SINGLE_SESSION} = true")
    assert_load_is_rejected(create_harness(), shared_session)


def test_session_shared_without_setting_rejects_second_connection(shared_session):
    with LindormHook().session() as first_session:
        with pytest.raises(UnsupportedServerError, match="one Spark session"), LindormHook().session():
            pass
        assert first_session.run("SELECT '${x}'") == [("${x}",)]
    assert LindormHook().get_first("SELECT 1") == (1,)  # a single statement needs no isolation


def test_session_with_ineffective_single_session_setting_opens(stack, override_connection):
    override_connection(extra={"jdbc_url": f"{stack.jdbc_url};?{KYUUBI_SINGLE_SESSION}=true"})
    with LindormHook().session() as session:
        assert session.run("SELECT 1") == [(1,)]


@pytest.mark.thorough
def test_load_on_single_session_server_writes_nothing(monkeypatch):
    with run_stack(spark_conf={SINGLE_SESSION: "true"}) as stack, closing(open_session(stack)) as session:
        for name, value in stack.build_connection_env().items():
            monkeypatch.setenv(name, value)
        topics = TopicAdmin(stack.bootstrap_servers)
        for table in ("hourly", "daily"):  # the first is detected by a second connection, the second by the marker
            assert_load_is_rejected(
                LoadHarness(session, topics, f"default.{table}", *TABLES[table]), session, PRIVATE_SETTING
            )


def test_load_with_removable_row_limit_writes_each_row_once(create_harness, gateway):
    harness = create_harness(kafka_partitions=1)
    ids_by_hour = harness.send_hours(range(2))
    limit_rows(gateway, 1, is_removable=True)
    harness.load(0, 2)
    assert harness.fetch_ids() == flatten_ids(ids_by_hour)


def test_load_with_fixed_row_limit_writes_nothing(create_harness, gateway):
    harness = create_harness()
    harness.send_hours([0])
    limit_rows(gateway, 10, is_removable=False)
    assert "at most 10 rows" in harness.assert_load_fails(0, error=UnsupportedServerError).cause


@pytest.mark.parametrize("row_limit", [500, 1_024, 3_000])
def test_result_at_row_limit_is_complete_or_fails(gateway, row_limit):
    limit_rows(gateway, row_limit, is_removable=False)
    with LindormHook().session() as session:
        assert len(session.run(f"SELECT * FROM range({row_limit - 1})")) == row_limit - 1
        assert len(session.run("SELECT * FROM range(5000)", row_limit)) == row_limit
        with pytest.raises(UnsupportedServerError, match=f"at most {row_limit:,} rows"):
            require_row_count(session.sql_session, row_limit + 1)
    limit_rows(gateway, row_limit, is_removable=True)
    with LindormHook().session() as session:
        assert session.run("SELECT * FROM range(5000)") == [(id_,) for id_ in range(5_000)]


def test_session_without_row_limit_probes_once(gateway):
    with LindormHook().session() as session:
        for statement in ("SHOW FUNCTIONS LIKE 'a*'", "SET -v", "SELECT 1"):
            assert session.run(statement)
    assert len(gateway.get_statements("SELECT true FROM range")) == len(gateway.get_requests("OpenSession")) == 1


def test_session_conf_sends_engine_settings_at_open_without_secrets(gateway):
    secret = uuid.uuid4().hex
    engine_settings = {
        "spark.executor.memory": "8g",
        "spark.dynamicAllocation.maxExecutors": "20",
        "spark.kubernetes.executor.request.cores": "500m",
        "spark.speculation": "false",
        "spark.sql.metadataCacheTTLSeconds": "60",
        "kyuubi.engine.share.level.subdomain": "loads",
    }
    others = {"spark.sql.shuffle.partitions": 7, "spark.acme.endpoint": secret, "spark.acme.password": 90817263}
    with LindormHook(session_conf=engine_settings | others).session() as session:
        assert session.run("SET spark.sql.shuffle.partitions")[0][1] == "7"
        assert session.sql_session.execute("SET spark.acme.endpoint")[0][1] == secret
    request, _ = gateway.get_requests("OpenSession")  # Spark's own server rejects the first
    sent = {key.removeprefix("set:hiveconf:"): value for key, value in request.configuration.items()}
    assert {key: value for key, value in sent.items() if not key.startswith("lindorm_kafka.")} == engine_settings
    assert secret not in json.dumps([sent, gateway.get_statements()])


def test_session_conf_with_private_core_setting_names_jdbc_url(stack):
    with pytest.raises(InvalidArgumentError, match="jdbc_url") as raised:
        LindormHook(session_conf={"spark.executor.extraJavaOptions": "-Dpin=swordfish"}).get_conn()
    assert "swordfish" not in str(raised.value)


def list_preset_keys(gateway):
    """Return the Spark SQL settings of each open-session request."""
    requests = gateway.get_requests("OpenSession")
    return [{key.split(":")[-1] for key in request.configuration if ":spark.sql." in key} for request in requests]


def test_load_session_sends_presets_only_in_second_request_and_keeps_user_settings(gateway):
    user_settings = {"spark.sql.codegen.maxFields": "7", "spark.sql.debug.maxToStringFields": "9"}
    with LindormHook(session_conf=user_settings).open_load_session() as session:
        settings = dict(session.sql_session.execute("SET"))
    first, second = list_preset_keys(gateway)
    assert not first
    assert "spark.sql.variable.substitute" in second
    assert settings.items() >= (LOAD_SETTINGS | DYNAMIC_OVERWRITE | user_settings).items()
    assert len(gateway.get_statements("SET `spark.")) == len(user_settings) + 1  # the redaction pattern


@pytest.mark.parametrize("mode", ["rejects", "ignores", "starts_engines"])
def test_load_session_on_gateway_without_presets_applies_safety_settings(gateway, mode):
    def intercept(method, request):
        if method != "OpenSession":
            return None
        if mode == "starts_engines":
            request.configuration["set:hiveconf:spark.kyuubi.engine.share.level"] = "CONNECTION"
        elif mode == "ignores":
            request.configuration = {}
        elif request.configuration:
            request.configuration["set:hiveconf:spark.sql.warehouse.dir"] = "static"
        return request

    gateway.intercept = intercept
    with LindormHook().open_load_session() as session:
        assert session.run("SELECT '${x}'") == [("${x}",)]
        assert dict(session.sql_session.execute("SET")).items() >= DYNAMIC_OVERWRITE.items()
    assert len(gateway.get_requests("OpenSession")) == {"rejects": 3, "ignores": 2, "starts_engines": 1}[mode]
