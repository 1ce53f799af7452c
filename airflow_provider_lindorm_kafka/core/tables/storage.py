"""Checks that a table and its partitions can read the files that a load writes."""

import re
from collections.abc import Collection
from string.templatelib import Template

from ..errors import UnsupportedTableError, format_list
from ..sql.session import SqlSession
from ..sql.template import build_properties, join_sql, render_sql
from .description import TableDescription
from .metadata import PartitionValues, TableMetadata
from .partitions import PartitionManager

# The table properties that determine how files are written. CREATE TABLE LIKE does not copy them.
FORMAT_PROPERTY_PATTERN = re.compile(
    r"(?:parquet|orc|avro|(?:hive\.)?serialization|\w+\.delim|timestamp\.formats|compression"
    r"|(?:separator|quote|escape)Char)\b",
    re.IGNORECASE,
)
_SELF_DESCRIBING_FORMAT = re.compile(r"\b(?:parquet|orc)\b")
_SKIP_LINE_PROPERTIES = ("skip.header.line.count", "skip.footer.line.count")
# Spark's native Parquet and ORC readers ignore the storage format of a partition.
_USE_HIVE_READERS = [t"SET spark.sql.hive.convertMetastore{name} = false" for name in (t"Parquet", t"Orc")]


def is_self_describing(description: TableDescription) -> bool:
    """Return whether the format is Parquet or ORC, whose readers do not depend on storage properties."""
    return bool(_SELF_DESCRIBING_FORMAT.search(f"{description.provider} {description.details.get('Serde Library')}"))


def get_storage_format(table: TableDescription, partition: TableDescription | None = None) -> dict[str, str]:
    """Return the settings with which the files of `table`, or of its `partition`, are parsed.

    Only a Hive table's partitions have settings of their own. TBLPROPERTIES take precedence over those.
    """
    is_hive = table.provider == "hive"
    stored = partition if partition and is_hive else table
    settings = {name: stored.details.get(name, "") for name in ("Serde Library", "InputFormat") if is_hive}
    if not is_self_describing(table):
        settings |= table.storage_properties | stored.storage_properties
        settings |= {name: value for name, value in table.properties.items() if FORMAT_PROPERTY_PATTERN.match(name)}
    return {name: value for name, value in settings.items() if name != "path"}


def require_table_formats(table: PartitionManager, partitions: Collection[PartitionValues]) -> None:
    if table.target.description.provider == "hive" and table.target.partition_columns:
        for partition, description in table.describe_registered(partitions).items():
            require_table_format(table, partition, description)


def require_table_format(table: PartitionManager, partition: PartitionValues, stored: TableDescription) -> None:
    """Require that `partition`, which `stored` describes, has the table's storage format."""
    target = table.target
    expected, actual = get_storage_format(target.description), get_storage_format(target.description, stored)
    if not (names := sorted(name for name in actual if actual[name] != expected.get(name))):
        return
    differences = format_list(f"{name} is {actual[name]!r}, not {expected.get(name)!r}" for name in names)
    settings = _USE_HIVE_READERS if is_self_describing(target.description) else []
    rewrite = (
        t"INSERT OVERWRITE TABLE {target.name} {table.build_spec(partition)} "
        t"SELECT {target.columns} FROM {target.name} WHERE {table.build_filter([partition])}"
    )
    raise UnsupportedTableError(
        f"The partition {target.format_partition(partition)} has a different storage format from {target.name}, "
        f"so it would misread new files: {differences}.",
        "Restore the table's previous format, or convert the partition with this SQL, and run the task again: "
        + render_sql(join_sql([*settings, rewrite], t"; ")),
    )


def build_format_properties(session: SqlSession, table: TableMetadata) -> Template:
    """Build the clause that makes a new table write files as `table` does."""
    # The description has their names only in lower case.
    has_any = any(map(FORMAT_PROPERTY_PATTERN.match, table.description.properties))
    rows = session.execute(t"SHOW TBLPROPERTIES {table.name}") if has_any else []
    properties = {key: value for key, value in rows if FORMAT_PROPERTY_PATTERN.match(key)}
    return t"TBLPROPERTIES {build_properties(properties)}" if properties else t""


def require_no_skipped_lines(target: TableMetadata) -> None:
    description = target.description
    if description.provider != "hive" or is_self_describing(description):
        return
    for name in _SKIP_LINE_PROPERTIES:
        if (value := description.get_property(name) or "0").strip() != "0":
            raise UnsupportedTableError(
                f"{target.name} has {name}={value}. Spark writes no such lines, so Hive would skip rows of each file.",
                f"Load into a table without {name}.",
            )
