"""Widens the columns of a Parquet upsert table, which Spark cannot alter, by replacing it with a copy.

The copy has all stored columns, and a version with the delete markers. One compare-and-set registers that version and
the copy's name. From then on no run writes a version until some run has given the copy the table's name, or has
found that the copy was dropped and restored the previous version.
"""

import hashlib
import logging
import re
from contextlib import suppress
from dataclasses import replace
from string.templatelib import Template

from ...combinations import CHANGE_LOG_FORMATS
from ...config import LoadConfig
from ...errors import (
    ColumnsChangedError,
    ColumnTypeError,
    InvalidStatementError,
    LoadError,
    RowCountMismatchError,
    TableNotFoundError,
    format_list,
)
from ...ledger import LeasedSession, Ledger, LedgerState, LedgerView
from ...ledger.reference import LEDGER_PROPERTY, LedgerReference, get_creation_time
from ...ledger.store import list_tables
from ...ledger.upsert_state import TableVersion
from ...ledger.upsert_transitions import get_upsert_state, read_upsert_state
from ...pipeline import Pipeline
from ...sql.session import SqlSession, build_write_statement, fetch_value
from ...sql.template import TableName, build_properties
from ...sql.types import STRING, Column, build_definitions
from ...tables import PartitionManager, TableMetadata
from ...tables.files import (
    FileMover,
    build_glob,
    build_sibling_name,
    get_parent,
    has_atomic_rename,
    has_directory,
    list_files,
    try_drop_table,
)
from ...tables.partitions import parse_partition_path
from ...tables.storage import build_format_properties
from .parquet_committer import LEASE_RESOURCE, ParquetCommitter, define_version
from .partitioned_committer import PartitionedParquetCommitter
from .protocols import pin_pipeline_keys
from .row_layout import RowLayout
from .snapshot_rows import SNAPSHOT_START
from .version_files import CONTENT, get_version_table, list_data_files, list_version_files
from .version_input import VersionInput

logger = logging.getLogger(__name__)

_COPY_INFIX, _BACKUP_SUFFIX = "_lindorm_kafka_v", "_lindorm_kafka_replaced"
_MAX_PREFIX_LENGTH = 85  # a metastore stores 128 characters, and the name of a copy adds up to 43
_COPY_PROPERTY = "lindorm_kafka.copy_id"  # identifies a copy after its rename
_OPTION_PREFIX = "option."
_GENERATED_PROPERTY = re.compile(
    rf"transient_lastDdlTime|last_modified_\w+|numFiles|numRows|\w+Size|COLUMN_STATS_ACCURATE|EXTERNAL|comment|owner"
    rf"|spark\.sql\..*|option\..*|{re.escape(LEDGER_PROPERTY)}"
)
_MAX_PLAIN_SCALE = 6  # beyond it, Spark 3 casts a small decimal to text with an exponent


def widen_table(pipeline: Pipeline, table: TableMetadata, ledger: Ledger, session: SqlSession) -> None:
    """If `table` has wider types than its description, or a killed run has left a copy, replace it and restart."""
    stored = replace(table, columns=tuple(map(table.get_stored_column, table.columns)))
    if stored.columns == table.columns and not ledger.cached_state.column_history.replacement:
        return
    if not ledger.read_state().state.column_history.replacement and stored != table:
        pin_pipeline_keys(get_upsert_state(ledger.cached_state), pipeline)
        committer_class = PartitionedParquetCommitter if table.partition_columns else ParquetCommitter
        committer = committer_class(session, stored, ledger, pipeline.config.run.writes)
        layout = RowLayout.from_pipeline(pipeline)
        if pipeline.config.mode == "snapshot":
            layout = replace(layout, table_columns=[*layout.table_columns, *table.partition_columns, SNAPSHOT_START])
        _register_copy(committer, table, layout)
    finish_replacement(session, ledger, table.name)
    raise ColumnsChangedError(f"The column types of {table.name} may have changed.", "Run the task again.")


def _register_copy(committer: ParquetCommitter, table: TableMetadata, layout: RowLayout) -> None:
    session, ledger, stored = committer.session, committer.ledger, committer.table
    keys = (tuple(map(table.get_stored_column, key)) for key in (layout.mapping.primary_key, layout.mapping.order_by))
    stored_layout = replace(
        layout,
        table_columns=list(map(table.get_stored_column, layout.table_columns)),
        mapping=replace(layout.mapping, primary_key=next(keys), order_by=next(keys)),
    )
    changes = format_list(f"{item.name} {item.type.sql}" for item in table.columns if item not in stored.columns)
    logger.info("Copying %s to widen its columns: %s.", table.name, changes)
    previous, rows, markers = committer.read_all_rows(stored_layout)
    stored = stored.require_same_columns(session)
    values = [_convert_value(*pair) for pair in zip(stored_layout.columns, layout.columns, strict=True)]
    rows, markers = t"SELECT {values} FROM ({rows})", t"SELECT {values}, {CONTENT} FROM ({markers})"
    version = define_version(previous, VersionInput(""))
    name = _build_working_name(table.name, f"{_COPY_INFIX}{version.name}")
    try:
        copy = _create_copy(session, stored, name, table, version)
        version = replace(version, root=VersionInput(copy.location).root, home=copy.location)
        version = _fill_copy(committer, copy, version, layout, rows, markers)
    except LoadError as error:
        with suppress(LoadError):
            drop_copy(session, ledger, name)
        if read_upsert_state(ledger).version != previous:  # a concurrent run has removed the files
            raise ColumnsChangedError(f"A concurrent run changed {table.name}.", "Run the task again.") from error
        if isinstance(error, InvalidStatementError):
            raise ColumnTypeError(
                f"{table.name} needs the wider columns {changes}, and cannot be copied. {error.cause}",
                f"Allow the task to create, rename and drop tables in {TableName(name.parts[:-1])}.",
            ) from error
        raise

    def register_copy(view: LedgerView) -> LedgerState:
        if (upsert := get_upsert_state(view.state)).version != previous:
            return view.state
        history = replace(view.state.column_history, replacement=name.parts[-1], replaced_version=previous)
        return replace(view.state, upsert=replace(upsert, version=version), column_history=history)

    committer.writes.record_write()
    if ledger.update_state(register_copy).state.column_history.replacement != name.parts[-1]:
        drop_copy(session, ledger, name)


def restore_missing_table(session: SqlSession, config: LoadConfig) -> TableMetadata | None:
    """Return the table if it was missing only because a run had not finished the two renames."""
    if config.format not in CHANGE_LOG_FORMATS or not config.primary_key:
        return None
    if not (backup := _find_table(session, _build_working_name(config.table, _BACKUP_SUFFIX))):
        return None
    name = build_sibling_name(backup.name, config.table.parts[-1].lower())
    finish_replacement(session, Ledger(session, backup, config.connection.ledger_database), name)
    return _find_table(session, name)


def finish_replacement(session: SqlSession, ledger: Ledger, name: TableName) -> None:
    """Rename the table and the registered copy. Each step depends only on which tables exist, so any run can resume."""
    if not ledger.read_state().state.column_history.replacement:
        return
    leased, backup = LeasedSession(session, ledger, LEASE_RESOURCE), _build_working_name(name, _BACKUP_SUFFIX)
    leased.acquire_lease()
    if pending := ledger.read_state().state.column_history.replacement:
        source = _find_table(session, build_sibling_name(name, pending))
        if not _find_table(session, name):
            source = source or _find_table(session, backup)  # the copy was dropped between the renames
        elif source:
            leased.execute(t"ALTER TABLE {name} RENAME TO {TableName(backup.parts[-2:])}")
        if source:
            # The write of a concurrent run can create the directory again, which would prevent the rename.
            directory = f"{get_parent(source.location)}/{name.parts[-1]}"
            if (
                _is_managed(source)
                and has_directory(session, directory)
                and not list_files(session, build_glob(directory))
            ):
                FileMover(leased, ledger.name).delete_directories([directory])
            leased.execute(t"ALTER TABLE {source.name} RENAME TO {TableName(name.parts[-2:])}")
        copy_id = TableMetadata.describe(session, name).description.get_property(_COPY_PROPERTY)
        is_replaced = copy_id == pending.rpartition("_")[2]
        if not is_replaced:
            logger.warning("%s, the copy of %s with wider types, was dropped. The table is kept.", pending, name)
        elif old := _find_table(session, backup):
            leased.execute(t"DROP TABLE IF EXISTS {backup}")
            if not _is_managed(old):
                logger.warning("%s has a new location. Its previous files remain in %s.", name, old.location)

        def clear_replacement(view: LedgerView) -> LedgerState:
            state, history = view.state, view.state.column_history
            if history.replacement != pending:
                return state
            if not is_replaced:  # the registered version's delete markers were in the copy
                state = replace(state, upsert=replace(get_upsert_state(state), version=history.replaced_version))
            return replace(state, column_history=replace(history, replacement="", replaced_version=None))

        with suppress(LoadError):  # those of killed runs. No later copy can exist before the ledger is updated
            for other in list_copies(session, name):
                leased.acquire_lease()
                drop_copy(session, ledger, other)
        ledger.update_state(clear_replacement)
    ledger.release_leases()


def _create_copy(
    session: SqlSession, stored: TableMetadata, name: TableName, table: TableMetadata, version: TableVersion
) -> TableMetadata:
    """CREATE TABLE LIKE cannot change a type, and SHOW CREATE TABLE turns a Hive table into a data source table."""
    description = stored.description
    comments = {row[0]: row[2] for row in reversed(session.execute(t"DESCRIBE TABLE {stored.name}"))}
    pairs: dict[str, str] = dict(session.execute(t"SHOW TBLPROPERTIES {stored.name}"))
    options = {key.removeprefix(_OPTION_PREFIX): text for key, text in pairs.items() if key.startswith(_OPTION_PREFIX)}
    options = {key: text for key, text in options.items() if key.lower() != "path"}
    properties = {key: text for key, text in pairs.items() if not _GENERATED_PROPERTY.fullmatch(key)}
    properties[_COPY_PROPERTY] = version.id
    definitions = [
        t"{column} {column.type} COMMENT {text}" if (text := comments[column.name]) else t"{column} {column.type}"
        for column in (*table.columns, *stored.partition_columns)
    ]
    is_hive = description.provider == "hive"
    options |= {"fileFormat": "parquet"} if is_hive else {}
    location = re.sub(rf"(?:{_COPY_INFIX}\d+_[\da-f]+)?\Z", f"{_COPY_INFIX}{version.name}", stored.location, count=1)
    clauses = [
        (t" OPTIONS {build_properties(options)}", options),
        (t" PARTITIONED BY ({stored.partition_columns})", stored.partition_columns),
        (t" COMMENT {description.details.get('Comment')}", description.details.get("Comment")),
        (t" LOCATION {location}", not _is_managed(stored)),
        (t" TBLPROPERTIES {build_properties(properties)}", properties),
    ]
    statement = t"CREATE TABLE {name} ({definitions}) USING {t'hive' if is_hive else t'parquet'}"
    session.execute(sum((clause for clause, is_set in clauses if is_set), statement))
    copy = TableMetadata.describe(session, name)
    default_location = f"{get_parent(copy.location)}/{stored.name.parts[-1]}"
    if _is_managed(stored) and not (stored.location == default_location and has_atomic_rename(stored.location)):
        raise ColumnTypeError(
            f"{stored.name} needs wider column types, but RENAME TO cannot move {stored.location} atomically.",
            "Load into an external table, or into one with these columns: "
            + format_list((f"{column.name} {column.type.sql}" for column in table.columns), len(table.columns)),
        )
    reference = LedgerReference.from_table(stored)
    assert reference
    session.execute(replace(reference, creation_time=get_creation_time(copy.description)).build_statement(copy))
    if stored.partition_columns:
        paths = session.execute(t"SHOW PARTITIONS {stored.name}")
        PartitionManager(session, copy).add_partitions(parse_partition_path(path.split("/")) for (path,) in paths)
    return copy


def _fill_copy(
    committer: ParquetCommitter,
    copy: TableMetadata,
    version: TableVersion,
    layout: RowLayout,
    rows: Template,
    markers: Template,
) -> TableVersion:
    """Return `version` with its files. The rows are written through an alias that also has the hidden columns."""
    session, ledger_name, partitions = committer.session, committer.ledger.name, copy.partition_columns
    columns = [*(column for column in layout.columns if column not in partitions), *partitions]
    alias = FileMover(session, ledger_name).generate_table_name()
    partitioning, hint = (
        (t"PARTITIONED BY ({partitions})", t"/*+ REBALANCE({partitions}) */") if partitions else (t"", t"")
    )
    session.execute(
        t"CREATE TABLE {alias} ({build_definitions(columns)}) USING parquet {partitioning} "
        t"LOCATION {copy.location} {build_format_properties(session, copy)}"
    )
    try:
        query = t"SELECT {hint} {columns} FROM ({rows})"
        session.execute(build_write_statement(t"INSERT INTO TABLE {alias} {query}"))
    finally:
        try_drop_table(session, alias)
    for statement in committer.build_version_ddl(version, layout):
        session.execute(statement)
    session.execute(
        build_write_statement(t"INSERT INTO TABLE {get_version_table(ledger_name, version.name)} {markers}")
    )

    row_counts = []
    for name in (committer.table.name, copy.name):
        session.execute(t"REFRESH TABLE {name}")
        row_counts.append(fetch_value(session, t"SELECT count(*) FROM {name}"))
    if row_counts[0] != row_counts[1]:
        raise RowCountMismatchError(
            f"{committer.table.name} has {row_counts[0]:,} rows, but its copy with wider types has {row_counts[1]:,}.",
            "Make sure that no other job writes to it, and run the task again.",
        )
    marker_files = list_version_files(session, version.root, version.name).values()
    version = replace(version, marker_file_count=sum(map(len, marker_files)))
    if partitions:
        return replace(version, row_count=row_counts[1])
    row_files = tuple(sorted(list_data_files(session, copy.location)))
    return replace(version, row_files=row_files, file_count=len(row_files))


def _convert_value(old: Column, new: Column) -> Template:
    if new.type == STRING and old.type.name == "decimal" and old.type.sizes[1] > _MAX_PLAIN_SCALE:
        return t"format_number({old}, {'0.' + '0' * old.type.sizes[1]}) AS {new}"
    return t"{old}" if old == new else t"CAST({old} AS {new.type.unbounded}) AS {new}"


def _build_working_name(table: TableName, suffix: str) -> TableName:
    """Append `suffix` to the name of `table`. A hash replaces the end of a name that would become too long."""
    prefix = table.parts[-1].lower()
    if len(prefix) > _MAX_PREFIX_LENGTH:
        digest = hashlib.sha256(prefix.encode()).hexdigest()[:12]
        prefix = prefix[: _MAX_PREFIX_LENGTH - len(digest)] + digest
    return TableName((*table.parts[:-1], prefix + suffix))


def list_copies(session: SqlSession, table: TableName) -> list[TableName]:
    names = list_tables(session, _build_working_name(table, _COPY_INFIX), is_hive=True)
    return [build_sibling_name(table, name) for name in names if re.search(rf"{_COPY_INFIX}\d+_[\da-f]{{16}}\Z", name)]


def drop_copy(session: SqlSession, ledger: Ledger, name: TableName) -> None:
    if copy := _find_table(session, name):
        FileMover(session, ledger.name).delete_directories([copy.location])
        try_drop_table(session, name)


def _find_table(session: SqlSession, name: TableName) -> TableMetadata | None:
    with suppress(TableNotFoundError):
        return TableMetadata.describe(session, name)
    return None


def _is_managed(table: TableMetadata) -> bool:
    return table.description.details.get("Type") == "MANAGED"
