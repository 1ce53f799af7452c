import json
import re
import socket
import time

import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_lindorm_kafka.core.errors import ConnectionUnavailableError, StatementError
from airflow_provider_lindorm_kafka.operators import KafkaSqlOperator
from tests.support.topics import make_context, make_time

ID = "CAST(get_json_object(CAST(value AS STRING), '$.id') AS LONG)"
NAME = "get_json_object(CAST(value AS STRING), '$.name')"


@pytest.fixture(scope="module")
def topic(topics):
    """Two records in 07:00-08:00, one on either side, and a partition that was never written."""
    name = topics.create(2)
    times = {0: make_time(6, 59), 1: make_time(7), 2: make_time(7, 59), 3: make_time(8)}
    topics.send(name, [(0, timestamp, {"id": id_, "name": f"name{id_}"}) for id_, timestamp in times.items()])
    return name


@pytest.fixture
def run_sql(topic):
    def execute_operator(sql, context=None, **arguments):
        operator = KafkaSqlOperator(task_id="sql", sql=sql, **{"topics": {"kafka_tbl": topic}} | arguments)
        return operator.execute(make_context(7, 8) if context is None else context)

    return execute_operator


def test_describe_with_or_without_records_returns_kafka_columns(run_sql):
    columns = ["key", "value", "topic", "partition", "offset", "timestamp", "timestampType"]
    described = run_sql("DESCRIBE kafka_tbl")
    assert [row[0] for row in described] == columns
    assert run_sql("DESCRIBE kafka_tbl", make_context(2, 3)) == described


def test_select_with_epoch_window_returns_its_records(run_sql, topic):
    window = {"start": 1682406000000, "end": "1682409600000", "session_conf": {"spark.sql.session.timeZone": "UTC"}}
    assert run_sql("SELECT * FROM kafka_tbl LIMIT 10;", {}, **window) == [
        (None, '{"id": 1, "name": "name1"}', topic, 0, 1, "2023-04-25 07:00:00", 0),
        (None, '{"id": 2, "name": "name2"}', topic, 0, 2, "2023-04-25 07:59:00", 0),
    ]


def test_insert_from_templated_file_writes_rows(spark, database, topic, tmp_path):
    (tmp_path / "load.sql").write_text(
        f"""-- It's the worked example; nothing more.
        USE {{{{ params.db }}}};
        CREATE TABLE kafka_target_tbl(id LONG, name STRING) USING parquet;
        INSERT INTO kafka_target_tbl SELECT {ID}, {NAME} FROM kafka_tbl;
        SELECT * FROM kafka_target_tbl ORDER BY id; -- done"""
    )
    with DAG("how_to", template_searchpath=str(tmp_path)):
        operator = KafkaSqlOperator(task_id="sql", sql="load.sql", topics={"kafka_tbl": "{{ params.topic }}"})
    operator.render_template_fields({"params": {"db": database, "topic": topic}})
    assert operator.execute(make_context(7, 8)) == [(1, "name1"), (2, "name2")]


def test_select_with_hive_join_returns_matches(run_sql, database):
    statements = [
        f"CREATE TABLE {database}.towns STORED AS parquet AS VALUES (2, 'Xian'), (3, 'Wuhan') AS towns(id, town)",
        f"WITH k AS (SELECT {ID} AS id FROM kafka_tbl) SELECT * FROM k JOIN {database}.towns t ON k.id = t.id",
    ]
    assert run_sql(statements) == [(2, 2, "Xian")]


def test_topics_with_several_tables_and_topics_creates_all(run_sql, topics, topic):
    other = topics.create()
    topics.send(other, [(0, make_time(7, 5), {"content": "kafka record"})])
    sql = "SELECT get_json_object(cast(value as string), '$.content'), (SELECT count(*) FROM all_of) FROM one"
    assert run_sql(sql, topics={"one": other, "all_of": [topic, other]}) == [("kafka record", 3)]


def test_insert_overwrite_keeps_other_partitions(run_sql, database):
    sql = f"""USE {database};
        CREATE TABLE t USING parquet PARTITIONED BY (hr) AS VALUES (8L, 6), (9L, 7) AS t(id, hr);
        INSERT OVERWRITE t SELECT {ID}, 7 FROM kafka_tbl;
        SELECT * FROM t ORDER BY id"""
    assert run_sql(sql) == [(1, 7), (2, 7), (8, 6)]


def test_max_rows_limits_query_in_spark_and_keeps_order(run_sql, capfd):
    assert run_sql("SELECT id FROM range(1000000000000) -- too many", topics=None, max_rows=2) == [(0,), (1,)]
    assert "more rows than max_rows=2" in "".join(capfd.readouterr())
    assert run_sql("SELECT id FROM range(99) ORDER BY id DESC", {}, topics=None, max_rows=2) == [(98,), (97,)]
    assert len(run_sql("SHOW FUNCTIONS", topics=None, max_rows=3)) == 3


def test_result_with_any_type_is_json_serializable(run_sql):
    values = {
        "NULL": None,
        "1.10": "1.10",
        "1.5D": 1.5,
        "double('NaN')": "nan",
        "float('-inf')": "-inf",
        "X'61FF00'": r"a\xff\x00",
        "DATE '2023-04-25'": "2023-04-25",
        "TIMESTAMP '2023-04-25 07:00:00.123'": "2023-04-25 07:00:00.123000",
        "array(1, 2)": "[1,2]",
        "named_struct('a', '中')": '{"a":"中"}',
        "INTERVAL 1 DAY": "1 00:00:00.000000000",
    }
    rows = run_sql(f"SELECT {', '.join(values)}", topics=None)
    assert json.loads(json.dumps(rows, allow_nan=False)) == [list(values.values())]


@pytest.mark.parametrize(
    ("arguments", "cause", "remediation"),
    [
        ({"context": make_context(7, 7)}, "no previous tick", "@hourly"),
        ({"context": {}}, "no data interval", "two different times"),
        ({"start": "None"}, "no data interval", "two different times"),
        ({"end": "2200-01-01"}, "has not ended", "KafkaPartitionSensor"),
        ({"offset_strategy": "error"}, "Partition 1 of", 'offset_strategy="latest"'),
        ({"offset_strategy": "lastest"}, "cannot be 'lastest'", "Did you mean 'latest'"),
        ({"kafka_options": {"minPartition": 2}}, "minPartition", "minPartitions"),
        ({"topics": "orders"}, "not a dict", "kafka_tbl"),
        ({"topics": {"ods.orders": "orders"}}, "not a valid temporary table name", "without a database"),
        ({"topics": {"t": "no-such-topic"}}, "no-such-topic", ""),
        ({"sql": "SELECT id FROM range(1001)"}, "more than 1,000 rows", "max_rows"),
        ({"max_rows": -1}, "max_rows", "non-negative integer"),
        ({"sql": "; -- nothing"}, "no statement", ".sql file"),
        ({"sql": ["SELECT 1", None]}, "not a string", ".sql file"),
        ({"sql": "SELEC 1"}, "SELEC", "Correct the statement"),
        ({"sql": "SELECT colour FROM kafka_tbl"}, "colour", "Correct the statement"),
    ],
)
def test_execute_with_invalid_input_fails_without_retry(run_sql, arguments, cause, remediation):
    with pytest.raises(AirflowFailException) as raised:
        run_sql(**{"sql": "SELECT 1"} | arguments)
    first, second = str(raised.value).splitlines()
    assert re.match(r"\w+Error \[LK[1-9]\d\d\]: ", first)
    assert cause in first
    assert remediation in second


def test_execute_with_brokers_unreachable_from_spark_is_retryable(run_sql, override_connection):
    short_timeouts = {"kafka.default.api.timeout.ms": 300, "kafka.request.timeout.ms": 300, "fetchOffset.numRetries": 1}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        override_connection(extra={"kafka_bootstrap_servers": f"127.0.0.1:{closed.getsockname()[1]}"})
        with pytest.raises(StatementError, match="cannot reach the Kafka brokers"):
            run_sql("SELECT * FROM kafka_tbl", kafka_options=short_timeouts)


def test_on_kill_during_write_cancels_it_and_later_statements(gateway, spark, database):
    spark.execute(f"CREATE TABLE {database}.t (s STRING) USING parquet")
    slow = (
        f"INSERT INTO {database}.t SELECT reflect('java.lang.Thread', 'sleep', 100 + id % 2) FROM range(0, 600, 1, 1)"
    )
    operator = KafkaSqlOperator(task_id="sql", sql=[slow, f"DROP TABLE {database}.t"])

    def kill_before_the_first_poll(method, _):
        if method == "GetOperationStatus" and gateway.get_statements("INSERT"):
            time.sleep(2)  # Spark can miss an early cancel
            operator.on_kill()

    gateway.intercept = kill_before_the_first_poll
    with pytest.raises(ConnectionUnavailableError, match="ended as canceled"):  # the state that Spark reports
        operator.execute({})
    assert spark.execute(f"SELECT * FROM {database}.t") == []
