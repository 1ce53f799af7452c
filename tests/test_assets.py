import pytest
from airflow.sdk import DAG, Asset, AssetAlias, TaskGroup
from airflow.sdk.execution_time.context import OutletEventAccessors

from airflow_provider_lindorm_kafka.assets import emit_asset_events, table_asset
from airflow_provider_lindorm_kafka.core.errors import InvalidArgumentError
from airflow_provider_lindorm_kafka.operators import KafkaToHiveOperator

ORDERS = "hive://lindorm_default/ods/orders"
NAMED = Asset(name="orders", uri=ORDERS)
ALIAS = "lindorm-kafka:sales.load"


def list_names(outlets):
    return [outlet.name for outlet in outlets]


@pytest.mark.parametrize(
    ("table", "uri"),
    [
        *((spelling, ORDERS) for spelling in ("ods.orders", " ODS.`Orders` ", "spark_catalog.ods.orders")),
        ("iceberg.ods.orders", "hive://lindorm_default/iceberg.ods/orders"),
        ("orders", "hive://lindorm_default/~/orders"),
        ("ods.`a/b?单`", "hive://lindorm_default/ods/a%2Fb%3F%E5%8D%95"),
    ],
)
def test_table_asset_for_any_spelling_has_normalized_uri(table, uri):
    assert table_asset(table).normalized_uri == uri


def test_table_asset_with_template_fails():
    with pytest.raises(InvalidArgumentError, match="without templates"):
        table_asset("{{params.table}}")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, [ORDERS]),
        ({"lindorm_conn_id": "eu"}, ["hive://eu/ods/orders"]),
        ({"table": "orders"}, ["hive://lindorm_default/~/orders", ALIAS]),
        ({"table": "ods.{{params.table}}"}, [ALIAS]),
        ({"lindorm_conn_id": "{{ params.conn }}"}, [ALIAS]),
        ({"table": "no.such.table.name"}, [ALIAS]),
        ({"outlets": [Asset("custom")]}, ["custom", ORDERS]),
        ({"outlets": [NAMED]}, ["orders"]),
        ({"outlets": []}, []),
        ({"partition": {"dt": "%Y-%m-%d"}}, [ORDERS, "lindorm-kafka://lindorm_default/ods/orders/partitions"]),
        ({"partition": {"source": "web"}}, [ORDERS]),
    ],
)
def test_load_when_parsed_declares_outlets(arguments, expected):
    with DAG("sales"):
        load = KafkaToHiveOperator(task_id="load", topic="orders", **{"table": "ods.orders"} | arguments)
    assert list_names(load.outlets) == expected


@pytest.mark.parametrize("level", ["dag", "group", "task"])
def test_default_args_with_empty_outlets_disable_asset_unless_task_has_outlets(level):
    def build_defaults(owner):
        return {"outlets": []} if owner == level else {}

    with DAG("sales", default_args=build_defaults("dag")), TaskGroup("loads", default_args=build_defaults("group")):
        shared = {"topic": "orders", "default_args": build_defaults("task")}
        plain = KafkaToHiveOperator(task_id="plain", table="ods.orders", **shared)
        mapped = KafkaToHiveOperator.partial(task_id="mapped", **shared).expand(table=["ods.orders"])
        declared = KafkaToHiveOperator(task_id="declared", table="ods.orders", outlets=[Asset("custom")], **shared)
    assert plain.outlets == mapped.outlets == mapped.unmap({"table": "ods.orders"}).outlets == []
    assert list_names(declared.outlets) == ["custom", ORDERS]


@pytest.mark.parametrize(("declared", "expected"), [([Asset("custom")], ["custom", ALIAS]), ([], [])])
def test_mapped_load_when_unmapped_keeps_outlets(declared, expected):
    with DAG("sales"):
        mapped = KafkaToHiveOperator.partial(task_id="load", topic="orders", outlets=declared).expand(
            table=["ods.orders"]
        )
    assert list_names(mapped.outlets) == list_names(mapped.unmap({"table": "ods.orders"}).outlets) == expected
    assert len(declared) <= 1


def test_emit_asset_events_with_user_outlets_keeps_existing_extra():
    custom, alias, events = Asset("custom"), AssetAlias("my-alias"), OutletEventAccessors()
    events[custom].extra = {"table": "user"}
    extra = {"table": "provider", "rows_written": 2}
    emit_asset_events(events, [custom, alias], [(table_asset("ods.orders"), extra)], extra)
    assert events[custom].extra == {"table": "user", "rows_written": 2}
    assert events[alias] == OutletEventAccessors()[alias]
