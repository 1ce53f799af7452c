"""The rules of a database sync: selection, names, overrides, collisions and keys."""

import random
from dataclasses import replace

import pytest
from airflow.sdk import DAG

from airflow_provider_lindorm_kafka.assets import table_asset
from airflow_provider_lindorm_kafka.core.config import ConnectionSettings
from airflow_provider_lindorm_kafka.core.errors import (
    ConflictingArgumentsError,
    InvalidArgumentError,
    LimitExceededError,
    SourceKeyError,
    SourceNameError,
)
from airflow_provider_lindorm_kafka.core.kafka.reader import OffsetRange
from airflow_provider_lindorm_kafka.core.ledger import LedgerState, LedgerView, RecordCounts, SliceEntry
from airflow_provider_lindorm_kafka.core.ledger.codec import encode_state
from airflow_provider_lindorm_kafka.core.routes import Route, normalize_name
from airflow_provider_lindorm_kafka.core.sql.template import TableName
from airflow_provider_lindorm_kafka.core.sync.assignment import TableAssigner
from airflow_provider_lindorm_kafka.core.sync.config import SyncConfig
from airflow_provider_lindorm_kafka.core.sync.deferral import complete_deferrals, defer_slices, skip_sources
from airflow_provider_lindorm_kafka.core.sync.keys import apply_key, require_same_key
from airflow_provider_lindorm_kafka.core.sync.tables import SyncTables
from airflow_provider_lindorm_kafka.core.sync_rules import MAX_SOURCE_TABLES, SyncRules, join_name
from airflow_provider_lindorm_kafka.core.window import Window
from airflow_provider_lindorm_kafka.operators import KafkaDatabaseSyncOperator, KafkaToHiveOperator

TEMPLATE = "ods.{database}_{table}"
ARGUMENTS = {"topic": "binlog", "format": "canal-json", "table": TEMPLATE}
ROUTE = Route("ods.shop_orders", ("shop.orders",))


def parse_rules(**arguments):
    return SyncRules.parse(ARGUMENTS | arguments)


def build_config(**arguments):
    return SyncConfig.from_arguments(ARGUMENTS | arguments, ConnectionSettings(TableName(("ledgers",)), {}, {}))


def assign_tables(owners=(), changed=(), others=(), **arguments):
    assignment = TableAssigner(parse_rules(**arguments), normalize_name).assign_tables(owners, changed, others)
    return {route.table: route.values for route in assignment.routes}, sorted(assignment.errors)


def test_include_and_exclude_match_whole_names_in_any_case():
    rules = parse_rules(include=" Shop.* , crm_*.users", exclude=["shop.tmp_*"])
    selected = ["shop.orders", "SHOP.订单", "shop.public.orders", "crm_1.users"]
    skipped = ["shop.TMP_1", "shop.public.tmp_1", "myshop.orders", "crm_1.users2", "crm.users"]
    assert list(filter(rules.is_selected, selected + skipped)) == selected


@pytest.mark.parametrize(
    ("template", "source", "expected"),
    [
        (TEMPLATE, "My-Shop.Order Lines", "ods.my_shop_order_lines"),
        ("lake.ods_{Database}.{schema}_{table}", "shop.public.orders", "lake.ods_shop.public_orders"),
        ("ods.{table}", "商店.orders", "ods.orders"),
    ],
)
def test_find_route_normalises_the_parts_that_the_template_uses(template, source, expected):
    assert parse_rules(table=template).find_route(source).table == expected


@pytest.mark.parametrize(
    "name", ["订单", "a.b", "a`.`b", "../x", "\u212a", "_hidden", "x_quarantine", "ledger_0123456789ab_v1", "x" * 101]
)
def test_find_route_with_unusable_name_names_the_override(name):
    source = join_name(("shop", "", name))
    with pytest.raises(SourceNameError) as raised:
        parse_rules(table="{database}.{table}").find_route(source)
    assert f'tables={{"{source}": ' in raised.value.remediation


def test_overrides_merge_from_patterns_to_exact_names():
    tables = {
        "shop.orders": {"where": "id > 0", "columns": {"b": "$.y"}},
        "shop.*": {"where": "true", "Primary-Key": "id", "columns": {"a": "$.x"}},
    }
    expected = {"where": "id > 0", "primary_key": "id", "columns": {"a": "$.x", "b": "$.y"}}
    assert parse_rules(tables=tables).find_route("shop.orders").overrides == expected


@pytest.mark.parametrize(
    ("sources", "arguments", "table"),
    [
        (("shop_1.items", "shop_2.items"), {"table": "ods.{table}"}, "ods.items"),
        (("db.a.items", "db.b.items"), {"table": "ods.{table}"}, "ods.items"),
        (("a.b_c", "a_b.c"), {"tables": {"a.b_c": "ods.x", "a_b.c": "ODS.X"}}, "ods.x"),
        (("a.B", "a.b"), {"tables": {"a.B": "ods.x", "a.b": "ods.x"}}, "ods.x"),
    ],
)
def test_assign_tables_merges_shards(sources, arguments, table):
    assert assign_tables(changed=sources, **arguments) == ({table: sources}, [])


@pytest.mark.parametrize(
    ("sources", "arguments"),
    [
        (["a.b_c", "a_b.c"], {}),
        (["a.B", "a.b"], {}),
        (["a.b-c", "a.b_c"], {}),
        (["a.audit.b", "a.public.b"], {}),
        (["a.B", "a.b"], {"tables": {"a.*": "ods.x"}}),
        (["a.b", "c.d"], {"tables": {"c.d": "ods.a_b"}}),
        (["a.x", "b.x"], {"table": "ods.{table}", "tables": {"b.x": {"where": "false"}}}),
    ],
)
def test_assign_tables_with_collision_rejects_the_new_sources(sources, arguments):
    assert assign_tables(changed=sources, **arguments) == ({}, sources)
    routes, errors = assign_tables(sources[:1], sources, **arguments)
    assert (list(routes.values()), errors) == ([(sources[0],)], sources[1:])


def test_assign_tables_separates_case_variants_that_are_both_listed():
    tables = {"a.B": "ods.upper", "a.b": {}}
    assert assign_tables(changed=tables, tables=tables) == ({"ods.upper": ("a.B",), "ods.a_b": ("a.b",)}, [])


def test_assign_tables_gives_ddl_only_to_the_table_that_it_fits():
    assert assign_tables(["a.b_c"], others=["a.B_C", "a_b.c", "a.订单"]) == ({"ods.a_b_c": ("a.B_C", "a.b_c")}, [])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"format": "json"}, ConflictingArgumentsError, "requires a change log"),
        ({"route_by": "$.type"}, ConflictingArgumentsError, "Remove route_by"),
        ({"table": "ods.all"}, ConflictingArgumentsError, "would merge all"),
        ({"table": "ods.{db}_{table}"}, InvalidArgumentError, "placeholders"),
        ({"table": "{database}.ods.{table}"}, InvalidArgumentError, "placeholders"),
        ({"include": r"shop\..*"}, InvalidArgumentError, "only wildcard"),
        ({"exclude": [f"t{index}" for index in range(MAX_SOURCE_TABLES + 1)]}, LimitExceededError, "2,001"),
        ({"tables": ["shop.orders"]}, InvalidArgumentError, "not a dict"),
        ({"tables": {"shop.orders": None}}, InvalidArgumentError, "exclude"),
        ({"tables": {"shop.orders": {"primary_kye": "id"}}}, InvalidArgumentError, "primary_key"),
        ({"tables": {"shop.orders": {"format": "csv"}}}, ConflictingArgumentsError, "format"),
        *(
            (
                {"format": "debezium-json", "tables": {"shop.orders": {"format_options": {name: value}}}},
                ConflictingArgumentsError,
                f"cannot set {name} in format_options",
            )
            for name, value in (("flattened", "rewrite"), ("framed", True), ("registry_conn_id", "registry"))
        ),
        ({"tables": {"shop.orders": {"mode": "overwrite"}}}, ConflictingArgumentsError, r"tables\['shop.orders'\]"),
        ({"format_options": {"table": "shop.orders"}}, ConflictingArgumentsError, "Set include"),
    ],
)
def test_sync_operator_with_invalid_arguments_fails_when_created(arguments, error, message):
    with pytest.raises(error, match=message):
        KafkaDatabaseSyncOperator(task_id="sync", **ARGUMENTS | arguments)


def test_load_operator_with_sync_template_names_the_sync_operator():
    with pytest.raises(ConflictingArgumentsError, match="KafkaDatabaseSyncOperator"):
        KafkaToHiveOperator(task_id="load", primary_key="id", **ARGUMENTS)


def test_sync_operator_renders_rules_and_declares_named_tables():
    arguments = {"table": "{{database}}.{table}", "include": "{{ database }}.*", "tables": {"a.b": "ods.named"}}
    with DAG("sync"):
        task = KafkaDatabaseSyncOperator(task_id="sync", **ARGUMENTS | arguments)
        mapped = KafkaDatabaseSyncOperator.partial(task_id="mapped", **ARGUMENTS).expand(include=["a.*", "b.*"])
    task.render_template_fields({"database": "shop"})

    assert (task.table, task.include, task.schema) == ("shop.{table}", "shop.*", "evolve")
    assert [outlet.name for outlet in (*task.outlets, *mapped.outlets)] == [
        table_asset("ods.named").name,
        "lindorm-kafka:sync.sync",
        "lindorm-kafka:sync.mapped",
    ]


def test_table_config_keeps_its_mapping_hash_with_a_new_shard():
    config = build_config(format_options={"zero_dates": "null"})
    route = ROUTE.with_overrides(primary_key="id", format_options={"truncate": "skip"})
    first, second = (
        config.build_table_config(item, config.select_route(item, config.base.table), config.base)
        for item in (route, replace(route, values=("shop.orders", "shop_2.orders")))
    )
    assert (first.mapping_hash, first.schema_mode) == (second.mapping_hash, "evolve")
    shared = {"zero_dates": "null", "truncate": "skip", "table_may_be_idle": True}
    assert (first.format_options, second.format_options) == (shared | {"table": "shop.orders"}, shared | {"table": "*"})


@pytest.mark.parametrize("name_parts", [("", "", "orders"), ("", "public", "orders"), ("shop", "public", "orders")])
def test_table_config_selects_its_source_with_or_without_a_database(name_parts):
    config, route = build_config(), Route("ods.orders", (join_name(name_parts),), overrides={"primary_key": "id"})
    table_config = config.build_table_config(route, config.select_route(route, config.base.table), config.base)
    assert table_config.format_options["table"] == ".".join(filter(None, name_parts))


def test_task_settings_omit_rules_that_have_an_expression():
    stored = build_config(include="shop.*", tables={"a.b": {"primary_key": "id"}}).base.task_settings
    secret = build_config(
        tables={"a.b": {"columns": {"x": {"sql": "sha2(concat(y, 'salt'), 256)"}}}}
    ).base.task_settings
    assert (stored.arguments["include"], stored.arguments["tables"]) == (["shop.*"], {"a.b": {"primary_key": "id"}})
    assert ("salt" in repr(secret), secret.omitted) == (False, ("route_by",))


def test_apply_key_tells_no_key_from_an_unstated_one():
    assert apply_key(ROUTE, {"messages": ("id",)}).overrides == {"primary_key": ("id",)}
    assert apply_key(ROUTE, {"messages": ()}).overrides["mode"] == "append"
    with pytest.raises(SourceKeyError, match="do not state"):
        apply_key(ROUTE, {})


@pytest.mark.parametrize("key", [(), ("a",), ("a", "c")])
def test_require_same_key_accepts_only_other_order_case_or_renamed_columns(key):
    require_same_key(ROUTE, {"ledger": ("a", "b"), "messages": ("New", "A")}, [("b", "new")])
    with pytest.raises(SourceKeyError, match=r"it is \(a, b\) in ledger"):
        require_same_key(ROUTE, {"ledger": ("a", "b"), "messages": key}, [("b", "new")])


def test_completed_deferral_restores_the_counts_of_its_slice():
    routes, counts = {"*": (1, 1), "a.b": (2, 2), "a.c": (4, 4)}, RecordCounts(read=1, skipped=1, messages=7)
    entry = SliceEntry(Window(0, 1), (OffsetRange("t", (0,), (7,)),), (), False, "", counts=counts, routes=routes)
    state = defer_slices(LedgerState(entries=(skip_sources(entry, ["a.b"]),)), [entry], ["a.b"])
    assert (state.entries[0].counts.skipped, "a.b" in state.entries[0].routes) == (3, False)

    completed = complete_deferrals(LedgerView(state, lambda _: ()), state.deferred_slices[0], ["a.b"])

    assert (completed.entries, completed.deferred_slices) == ((entry,), ())


def test_limit_of_source_tables_fits_a_ledger_version():
    generator, tables = random.Random(1), SyncTables(build_config(), None)
    sources = [f"shop_{index // 100}.{generator.randbytes(8).hex()}" for index in range(MAX_SOURCE_TABLES)]
    entries = (
        SliceEntry(
            Window(0, 1), (), (), False, "", routes={name: (generator.randrange(10**5),) * 2 for name in sources}
        )
        for _ in range(8)  # the entries of one page
    )
    properties = encode_state(LedgerState, LedgerState(entries=tuple(entries), source_tables=tuple(sources)))

    assert sum(map(len, properties.values())) < 2**20
    tables.require_route_limit([*sources, "*"])
    with pytest.raises(LimitExceededError, match="2,000 source tables"):
        tables.require_route_limit([*sources, "shop.other"])
