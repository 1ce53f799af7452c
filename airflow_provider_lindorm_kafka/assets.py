"""The Airflow assets of a table, which let a load trigger other DAGs."""

import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from airflow.sdk import Asset, AssetAlias

from .core.errors import InvalidArgumentError
from .core.routes import has_placeholder, list_target_names
from .core.sql.template import TableName

__all__ = ["partition_asset", "table_asset"]

_DEFAULT_DATABASE = "~"  # in a URI, the connection's database
_ALIAS_PREFIX = "lindorm-kafka:"
_PARTITION_SCHEME = "lindorm-kafka://"


def table_asset(table: str, lindorm_conn_id: str = "lindorm_default") -> Asset:
    """Return the asset that `KafkaToHiveOperator` updates, as in `DAG(..., schedule=[table_asset("ods.orders")])`.

    :param table: `table`, `database.table` or `catalog.database.table`; not a template
    :param lindorm_conn_id: the URI's host, because the actual host is unknown while a DAG is parsed
    """
    if not (_is_literal(table) and _is_literal(lindorm_conn_id)):
        raise InvalidArgumentError(
            f"An asset is named when its DAG is parsed, so it cannot be {table!r} on {lindorm_conn_id!r}.",
            'Pass strings without templates, as in table_asset("ods.orders").',
        )
    *database, name = (quote(part, safe="") for part in normalize_table_name(TableName.parse(table)).parts)
    return Asset(f"hive://{quote(lindorm_conn_id, safe='')}/{'.'.join(database) or _DEFAULT_DATABASE}/{name}")


def partition_asset(table: str, lindorm_conn_id: str = "lindorm_default") -> Asset:
    """Return the asset that gets one partitioned event for each complete partition of `table`.

    Use it in a `PartitionedAssetTimetable`. The key is the partition's local start, as in `2023-04-25T00:00:00`.

    :param table: as for `table_asset`
    :param lindorm_conn_id: as for `table_asset`
    """
    return Asset(f"{_PARTITION_SCHEME}{table_asset(table, lindorm_conn_id).name.removeprefix('hive://')}/partitions")


def is_partition_asset(outlet: object) -> bool:
    return isinstance(outlet, Asset) and outlet.uri.startswith(_PARTITION_SCHEME)


def normalize_table_name(table: TableName) -> TableName:
    """Convert to lower case, as the metastore does, and omit the default catalog."""
    parts = tuple(part.lower() for part in table.parts)
    return TableName(parts[1:] if parts[:-2] == ("spark_catalog",) else parts)


def are_assets_enabled(arguments: Mapping[str, Any], dag: Any, group: Any) -> bool:
    """Return False for `outlets=[]` in `arguments` or `default_args`. `task.outlets` is also [] by default."""
    inherited = (owner.default_args for owner in (group, dag) if owner)
    return bool(ChainMap(dict(arguments), arguments.get("default_args") or {}, *inherited).get("outlets") != [])


def add_default_outlets(
    declared: Any, dag: Any, task_id: str, table: object = None, conn_id: Any = None, *, has_partitions: bool = False
) -> list[Any]:
    """Add each table's assets to `declared`, and an alias if a table's qualified name is known only at run time."""
    outlets = list(declared) if isinstance(declared, list | tuple | set) else [declared] if declared else []
    if any(map(_is_default_alias, outlets)):  # `partial` has added it to a mapped task
        return outlets
    needs_alias = False
    for name in list_target_names(table):
        is_qualified = False
        if isinstance(name, str) and not has_placeholder(name):
            with suppress(InvalidArgumentError):  # a template, or an invalid name that the run reports
                assets = [table_asset(name, conn_id), *[partition_asset(name, conn_id)] * has_partitions]
                outlets += _find_undeclared(assets, outlets)
                is_qualified = bool(TableName.parse(name).parts[1:])
        needs_alias = needs_alias or not is_qualified
    if not needs_alias:
        return outlets
    task = ".".join(filter(None, (dag and dag.dag_id, task_id)))
    return [*outlets, AssetAlias(_ALIAS_PREFIX + quote(task))]


def emit_asset_events(
    events: Any, outlets: Sequence[Any], tables: Sequence[tuple[Asset, Mapping[str, Any]]], extra: Mapping[str, Any]
) -> None:
    """Set the extras of the events that Airflow sends if the task succeeds. `extra` is for other than `tables`."""
    extras = {asset.uri: table_extra for asset, table_extra in tables}
    for outlet in outlets:
        if isinstance(outlet, Asset):
            events[outlet].extra = {**extras.get(outlet.uri, extra), **events[outlet].extra}
        elif _is_default_alias(outlet):
            for asset in _find_undeclared([asset for asset, _ in tables], outlets):
                events[outlet].add(asset, extra=dict(extras[asset.uri]))


def _find_undeclared(assets: Sequence[Asset], outlets: Sequence[Any]) -> list[Asset]:
    """Compare by URI, because Airflow deactivates an asset whose URI also has another name."""
    declared_uris = {outlet.uri for outlet in outlets if isinstance(outlet, Asset)}
    return list({asset.uri: asset for asset in assets if asset.uri not in declared_uris}.values())


def _is_default_alias(outlet: object) -> bool:
    return isinstance(outlet, AssetAlias) and outlet.name.startswith(_ALIAS_PREFIX)


def _is_literal(value: object) -> bool:
    return isinstance(value, str) and bool(value) and not re.search(r"\{[{%#]", value)
