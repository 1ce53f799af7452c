"""Staging tables, in which rows are written and counted before their files move into a table."""

import logging
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from string.templatelib import Template

from ..errors import StatementError, UnsupportedTableError
from ..ledger import LeasedSession, Ledger, StagedBatch
from ..sql.session import SqlSession
from ..sql.template import TableName
from ..tables import PartitionManager, PartitionValues, TableMetadata
from ..tables.files import (
    FileMover,
    FileStatus,
    build_glob,
    has_atomic_rename,
    list_files,
    split_location,
    try_drop_table,
)
from ..tables.partitions import FilesByPartition
from ..tables.storage import build_format_properties

logger = logging.getLogger(__name__)

# Spark puts the id of the job that wrote a file into its name.
_JOB_ID = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}")


def get_staging_table(ledger: Ledger, batch_id: str) -> TableName:
    return ledger.name.add_suffix(f"_b{batch_id}")


def build_create_like(session: SqlSession, name: TableName, table: TableMetadata, location: str = "") -> Template:
    """Build the statement that creates an empty table with the columns and the file format of `table`."""
    new_table, source_table = (TableName(parts[-2:]) for parts in (name.parts, table.name.parts))  # LIKE has no catalog
    clause = t"LOCATION {location} " if location else t""
    return t"CREATE TABLE {new_table} LIKE {source_table} {clause}{build_format_properties(session, table)}"


def create_staging_table(session: SqlSession, ledger: Ledger, batch_id: str, table: TableMetadata) -> TableMetadata:
    name = get_staging_table(ledger, batch_id)
    session.execute(build_create_like(session, name, table))
    staging = TableMetadata.describe(session, name)
    if split_location(staging.location)[0] == split_location(table.location)[0]:
        return staging
    # A move is a rename only within one file system. The table's readers ignore a hidden directory, and Hive's
    # reader cannot open one, so the staging table is inside it.
    FileMover(session, ledger.name, batch_id).delete_directories([staging.location])
    session.execute(t"ALTER TABLE {name} SET LOCATION {f'{table.location}/.lindorm_kafka/{name.parts[-1]}'}")
    return TableMetadata.describe(session, name)


def open_leased_session(
    session: SqlSession, ledger: Ledger, resource: str, batches: Iterable[StagedBatch]
) -> LeasedSession:
    """Return a session in which the files of `batches` may be moved."""
    copied_bytes = sum(batch.size_bytes for batch in batches if not has_atomic_rename(batch.directory))
    return LeasedSession(session, ledger, resource, copied_bytes)


def create_batch_mover(session: SqlSession, ledger: Ledger, batch: StagedBatch) -> FileMover:
    return FileMover(open_leased_session(session, ledger, batch.id, [batch]), ledger.name, batch.id)


def record_files(session: SqlSession, batch: StagedBatch) -> StagedBatch:
    """Return `batch` with what identifies the files in its directory."""
    return describe_batch(batch, list_files(session, build_glob(batch.directory)) if batch.counts.written else [])


def record_partition_files(staging: PartitionManager, batch: StagedBatch) -> tuple[StagedBatch, FilesByPartition]:
    """Like `record_files`, and also return the files."""
    files = staging.list_staged_files(batch.directory) if batch.counts.written else {}
    return describe_batch(batch, list(chain(*files.values()))), files


def describe_batch(batch: StagedBatch, files: Sequence[FileStatus]) -> StagedBatch:
    if not all(_JOB_ID.search(file.name) for file in files) or (batch.counts.written and not files):
        raise UnsupportedTableError(
            f"The names of the files that Spark staged in {batch.directory} contain no job id, so they cannot be "
            "distinguished from other files.",
            "Use Spark's default output committer, or load into an Iceberg table.",
        )
    return replace(
        batch,
        job_ids=list_job_ids(files),
        file_count=len(files),
        size_bytes=sum(file.size_bytes for file in files),
        modified_ms=max((file.modified_ms for file in files), default=0),
    )


def list_job_ids(files: Sequence[FileStatus]) -> tuple[str, ...]:
    return tuple(sorted({job_id[0] for file in files if (job_id := _JOB_ID.search(file.name))}))


def copy_partitions(
    source: PartitionManager, partitions: Collection[PartitionValues], name: TableName, location: str
) -> bool:
    """Copy the rows of `partitions` to `location`, through the table `name`. Return False if they are unreadable."""
    session, table = source.session, source.target
    rows = t"SELECT * FROM {table.name} WHERE {source.build_filter(partitions)}"
    session.execute(build_create_like(session, name, table, location))  # external, so that its files outlive it
    try:
        PartitionManager(session, replace(table, name=name)).add_partitions(partitions)  # some may have no rows
        source.refresh_files()
        session.execute(t"INSERT INTO TABLE {name} {rows}")
    except StatementError as error:
        if _can_read(session, rows):
            raise
        logger.warning("Queries of the old files fail, so they are replaced in place. %s", error.cause)
        return False
    finally:
        try_drop_table(session, name)
    return True


def _can_read(session: SqlSession, rows: Template) -> bool:
    try:
        session.execute(t"SELECT max(length(to_json(struct(*)))) FROM ({rows})")
    except StatementError:
        return False
    return True
