import pytest

from airflow_provider_lindorm_kafka.core.errors import StatementError
from airflow_provider_lindorm_kafka.core.session.known_settings import KnownSettings
from airflow_provider_lindorm_kafka.core.session.settings import select_presets
from airflow_provider_lindorm_kafka.core.sql.session import apply_settings, render_statement
from airflow_provider_lindorm_kafka.core.sql.template import Identifier


class RecordingSession:
    def __init__(self):
        self.known_settings, self.sent = KnownSettings({"a.b": "1"}), []

    def execute(self, statement, max_rows=None):
        def send():
            self.sent.append(sql := render_statement(statement).replace("`", ""))
            if "invalid" in sql:
                raise StatementError("invalid")
            return []

        return self.known_settings.execute(render_statement(statement), send)


def test_known_settings_omit_reads_and_writes_of_known_values():
    session = RecordingSession()
    for value in (1, 2, 2, 1):
        apply_settings(session, {"a.b": value})
    session.execute(t"SET other.key")
    assert session.execute(t"SET a.b") == [("a.b", "1")]
    assert session.sent == ["SET a.b = 2", "SET a.b = 1", "SET other.key"]


@pytest.mark.parametrize("statement", [t"RESET {Identifier('a.b')}", "RESET", "SET a.b=2", t"SET TIME ZONE {'UTC'}"])
def test_known_settings_after_other_change_send_setting_again(statement):
    session = RecordingSession()
    session.execute(statement)
    apply_settings(session, {"a.b": 1})
    assert session.sent[1:] == ["SET a.b = 1"]


def test_known_settings_after_failed_set_send_setting_again():
    session = RecordingSession()
    with pytest.raises(StatementError):
        apply_settings(session, {"a.b": "invalid"})
    apply_settings(session, {"a.b": 1})
    assert session.sent[1:] == ["SET a.b = 1"]


@pytest.mark.parametrize(
    ("server_settings", "open_seconds", "expected"),
    [
        ({"a": "0", "spark.kyuubi.engine.pool.size": "-1"}, 0.1, {"b": "2"}),
        ({"spark.kyuubi.engine.pool.size": "3"}, 0.1, {}),
        ({"kyuubi.engine.share.level": "connection"}, 0.1, {}),
        ({}, 60, {}),
    ],
)
def test_select_presets_omits_configured_keys_and_starts_no_engine(server_settings, open_seconds, expected):
    assert select_presets({"a": "1", "b": "2"}, server_settings, open_seconds) == expected
