import annotationlib
import inspect
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import typer

from airflow_provider_lindorm_kafka.cli import app
from airflow_provider_lindorm_kafka.core.config import ConnectionSettings, LoadConfig
from airflow_provider_lindorm_kafka.core.kafka.readiness import Readiness
from airflow_provider_lindorm_kafka.core.ledger import LedgerState
from airflow_provider_lindorm_kafka.core.pipeline import Pipeline
from airflow_provider_lindorm_kafka.core.planning.plan import LoadPlan
from airflow_provider_lindorm_kafka.core.result import LoadResult
from airflow_provider_lindorm_kafka.core.sql.template import TableName
from airflow_provider_lindorm_kafka.core.window import Window
from airflow_provider_lindorm_kafka.provider_info import get_provider_info
from tests.compatibility import public_names


def resolve_public_name(name):
    return resolve_name(f"airflow_provider_lindorm_kafka.{name}")


def build_config(**arguments):
    return LoadConfig.from_arguments(
        {"topic": "orders", "table": "ods.orders"} | arguments, ConnectionSettings(TableName(("db",)), {}, {})
    )


@pytest.mark.parametrize(
    ("name", "expected"), public_names.KEYWORD_ARGUMENTS.items(), ids=public_names.KEYWORD_ARGUMENTS
)
def test_class_keeps_arguments_and_defaults(name, expected):
    defaults = {
        parameter.name: parameter.default
        for base in reversed(resolve_public_name(name).__mro__)
        if base.__module__.startswith("airflow_provider_lindorm_kafka") and "__init__" in vars(base)
        for parameter in get_parameters(base.__init__)[1:]
    }
    optional = {argument: default for argument, default in expected.items() if default is not public_names.REQUIRED}
    assert expected.keys() <= defaults.keys()  # a required argument may become optional
    assert {argument: defaults[argument] for argument in optional} == optional
    assert [argument for argument in defaults.keys() - expected if defaults[argument] is public_names.REQUIRED] == []


@pytest.mark.parametrize(("name", "expected"), public_names.SIGNATURES.items(), ids=public_names.SIGNATURES)
def test_function_keeps_parameters(name, expected):
    parameters = get_parameters(resolve_public_name(name))
    count = len(expected.split(", "))
    assert ", ".join(str(parameter.replace(annotation=parameter.empty)) for parameter in parameters[:count]) == expected
    assert [parameter.name for parameter in parameters[count:] if parameter.default is parameter.empty] == []


@pytest.mark.parametrize(("name", "fields"), public_names.TEMPLATE_FIELDS.items(), ids=public_names.TEMPLATE_FIELDS)
def test_task_keeps_template_fields(name, fields):
    expected = {*fields.split(), *public_names.COMMON_TEMPLATE_FIELDS.split()}
    assert set(resolve_public_name(name).template_fields) >= expected


@pytest.mark.parametrize(("argument", "values"), public_names.ARGUMENT_VALUES.items(), ids=public_names.ARGUMENT_VALUES)
def test_load_config_accepts_documented_values(argument, values):
    for value in values.split():
        extra = {"primary_key": "id"} if value.endswith("-json") else {}
        config = build_config(**{argument: value}, **extra)
        assert getattr(config, "schema_mode" if argument == "schema" else argument) == value


@pytest.mark.parametrize(("name", "options"), public_names.COMMAND_OPTIONS.items(), ids=public_names.COMMAND_OPTIONS)
def test_command_keeps_options(name, options):
    command = typer.main.get_command(app).commands[name]
    actual = {option for parameter in command.params for option in (*parameter.opts, *parameter.secondary_opts)}
    assert actual >= set(options.split())


def test_connection_type_keeps_name_and_extras():
    [connection_type] = get_provider_info()["connection-types"]
    assert connection_type["connection-type"] == "lindorm"
    assert resolve_name(connection_type["hook-class-name"]) is resolve_public_name("hooks.LindormHook")
    assert connection_type["conn-fields"].keys() >= public_names.CONNECTION_EXTRAS


def test_load_result_keeps_keys():
    config = build_config()
    table = SimpleNamespace(name=config.table, format_partition=str)
    pipeline = SimpleNamespace(config=config, table=table, select=None, decoder=None)
    pipeline.unmatched_names = Pipeline.unmatched_names.fget(pipeline)
    pipeline.record_bytes = 0
    readiness = Readiness(ready=True, reason="")
    plan = LoadPlan(entries=(), layout=None, retention=None, is_upsert=False)
    ledger = SimpleNamespace(cached_state=LedgerState())
    result = LoadResult(pipeline, ledger, Window(0, 1), plan, slices=(), readiness=readiness, lag={})

    assert result.to_dict().keys() >= public_names.RESULT_KEYS
    assert result.to_asset_extra().keys() >= public_names.ASSET_EVENT_KEYS
    assert result.metrics.keys() >= public_names.METRIC_NAMES
    assert readiness.to_dict().keys() >= public_names.SENSOR_RESULT_KEYS


def test_pytest_plugin_keeps_fixtures_and_option(pytestconfig):
    plugin = resolve_public_name("testing.plugin")
    assert all(hasattr(plugin, name) for name in public_names.FIXTURES)
    assert pytestconfig.getoption("--lindorm-stack") == pytestconfig.option.lindorm_stack


def get_parameters(function):
    """Return the parameters other than *args and **kwargs."""
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    return [parameter for parameter in signature.parameters.values() if not parameter.kind.name.startswith("VAR_")]
