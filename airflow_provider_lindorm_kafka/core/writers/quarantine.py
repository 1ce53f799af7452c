"""The dead-letter table. It has a partition for each slice and topic, which a run replaces."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from string.templatelib import Template

from ..errors import InvalidStatementError, NonRetryableError, StatementError, TableConflictError
from ..formats.columns import OFFSET, PARTITION, RAW_KEY, RAW_VALUE, REASON, TIMESTAMP, TOPIC
from ..ledger import Ledger, LedgerView, SliceEntry
from ..ledger.reference import LedgerReference, hash_table_name
from ..ledger.store import list_tables
from ..ledger.tables import is_in_hive_catalog
from ..pipeline import ScanExecution
from ..pipeline.slice_expressions import build_slice_index
from ..sql.relation import Relation
from ..sql.session import SqlSession, build_write_statement
from ..sql.template import TableName
from ..tables import PartitionManager, PartitionValues, TableMetadata, create_partition_manager
from ..tables.files import build_sibling_name, drop_table
from ..tables.metadata import QUARANTINE_SUFFIX
from ..window import get_time_ms
from ..write_tracker import WriteTracker
from .orphans import generate_batch_id
from .replacement import (
    MAX_CONFLICTS,
    NewRows,
    build_replacement_conflict,
    replace_file_partitions,
    replace_iceberg_partitions,
)
from .swap import PartitionSwapper

OWNER_PROPERTY = "lindorm_kafka.quarantine_of"
logger = logging.getLogger(__name__)

_COLUMNS = t"`partition` INT, `offset` BIGINT, `timestamp` TIMESTAMP, `key` BINARY, `value` BINARY, reason STRING"


class Quarantine:
    def __init__(self, session: SqlSession, table: TableMetadata, ledger: Ledger) -> None:
        self._session, self._table, self._ledger = session, table, ledger
        self._owner = ledger.name.parts[-1]
        self.name = _get_wide_table_quarantine(table, ledger) if table.is_wide else table.quarantine_name

    def replace_records(self, execution: ScanExecution) -> None:
        """Store the bad records of the scanned slices, and remove those of earlier runs."""
        if execution.pipeline.config.run.is_replay:  # the quarantine has their only copy until the replay is committed
            return
        rows = execution.bad_records if execution.rejected_counts else None
        is_masked = bool(execution.pipeline.masked_paths)
        self.replace_rows(execution.entries, execution.rejected_counts, rows, is_masked=is_masked)

    def replace_rows(
        self,
        entries: Sequence[SliceEntry],
        rejected_counts: Mapping[tuple[int, str], int],
        rows: Relation | None,
        *,
        is_masked: bool,
        is_needed: Callable[[LedgerView], bool] = lambda _: True,
    ) -> None:
        """`rejected_counts` counts `rows`, by the index in `entries` and the topic."""
        self.migrate_after_rename()
        windows = [_format_window(entry) for entry in entries]
        counts: dict[PartitionValues, int] = {
            (windows[index], topic): count for (index, topic), count in rejected_counts.items()
        }
        if not (partitions := self._open_table(create=bool(counts))):
            return
        if obsolete := _list_partitions(entries) - counts.keys():
            self._drop_partitions(partitions, obsolete)
        if counts and rows:
            self._ledger.record_quarantine_name(self.name)
            payload = [t"CAST(NULL AS BINARY)"] * 2 if is_masked else [RAW_KEY, RAW_VALUE]
            columns = [PARTITION, OFFSET, TIMESTAMP, *payload, REASON]
            window = t"array({windows})[{build_slice_index(entries)}]"
            query = t"SELECT {columns}, {window}, {TOPIC} FROM {rows.source}"
            self._write_records(partitions, query, counts, entries[0], is_needed)
            logger.warning("%s bad records are in %s.", f"{sum(counts.values()):,}", self.name)

    def select_records(self, entry: SliceEntry) -> Template:
        """Build the query of the slice's rows, after finishing any replacement of their files."""
        self.migrate_after_rename()
        partitions, values = self._open_table(create=True), _list_partitions([entry])
        assert partitions
        self._create_swapper(partitions).finish_swaps(values)
        partitions.refresh_files()
        return t"SELECT * FROM {self.name} WHERE {partitions.build_filter(values)}"

    def clear_slice(self, entry: SliceEntry) -> None:
        self.migrate_after_rename()
        if partitions := self._open_table(create=False):
            self._drop_partitions(partitions, _list_partitions([entry]))

    def has_record_count(self, entry: SliceEntry, expected_count: int) -> bool:
        self.migrate_after_rename()
        with suppress(StatementError):  # a concurrent run is replacing the files
            if partitions := self._open_table(create=False):
                return sum(partitions.count_rows(_list_partitions([entry])).values()) == expected_count
        return False

    def count_records(self, entries: Sequence[SliceEntry]) -> list[int]:
        """Count each slice's records in all quarantine tables that the table has had. This changes nothing."""
        tables = find_earlier_quarantines(self._session, self._table, self._ledger)
        if (current := find_table(self._session, self.name)) and get_owner(current) == self._owner:
            tables.append(current)
        totals: Counter[PartitionValues] = Counter()
        for table in tables:
            totals.update(create_partition_manager(self._session, table).count_rows(_list_partitions(entries)))
        return [sum(totals[partition] for partition in _list_partitions([entry])) for entry in entries]

    def migrate_after_rename(self) -> None:
        """Move the bad records that the table has under earlier names to this quarantine."""
        if not was_renamed(self._table, self._ledger):
            return
        for earlier in find_earlier_quarantines(self._session, self._table, self._ledger):
            try:
                if not self._try_rename(earlier.name):
                    self._merge_and_drop(earlier.name)
            except StatementError:
                if find_table(self._session, earlier.name):  # otherwise a concurrent run has moved it
                    raise
            logger.info("The bad records of %s are now in %s.", earlier.name, self.name)
        self._ledger.record_quarantine_name(self.name)

    def _try_rename(self, earlier: TableName) -> bool:
        """Spark renames only within a database, and some Iceberg catalogs not at all."""
        if self._open_table(create=False):
            return False
        with suppress(StatementError):
            self._rename_table(earlier, self.name)
            return True
        return False

    def _merge_and_drop(self, earlier: TableName) -> None:
        """Where both tables have a slice, this one has its later state."""
        session, partitions = self._session, self._open_table(create=True)
        assert partitions
        session.execute(t"REFRESH TABLE {earlier}")
        rows = session.execute(t"SELECT `window`, topic, count(*) FROM {earlier} GROUP BY 1, 2")
        counts: dict[PartitionValues, int] = {(window, topic): count for window, topic, count in rows}
        # A re-run under the new name may have loaded records that were bad before.
        entries = self._ledger.read_state().list_entries()
        obsolete = _list_partitions(entry for entry in entries if entry.counts and not entry.counts.rejected)
        present = {partition for partition, count in partitions.count_rows(counts).items() if count}
        if counts := {partition: counts[partition] for partition in counts.keys() - obsolete - present}:
            self._write_records(partitions, t"SELECT * FROM {earlier} WHERE {partitions.build_filter(counts)}", counts)
        drop_table(session, earlier)

    def _rename_table(self, old_name: TableName, new_name: TableName) -> None:
        self._session.execute(t"ALTER TABLE {old_name} RENAME TO {TableName(new_name.parts[-2:])}")

    def _drop_partitions(self, partitions: PartitionManager, obsolete: Collection[PartitionValues]) -> None:
        self._create_swapper(partitions).finish_swaps(obsolete)
        partitions.drop_partitions(partitions.find_registered(obsolete))

    def _create_swapper(self, partitions: PartitionManager) -> PartitionSwapper:
        return PartitionSwapper(partitions.target, self._ledger, self._session, WriteTracker(), is_quarantine=True)

    def _write_records(
        self,
        partitions: PartitionManager,
        query: Template,
        counts: Mapping[PartitionValues, int],
        entry: SliceEntry | None = None,
        is_needed: Callable[[LedgerView], bool] = lambda _: True,
    ) -> None:
        def write_rows(destination: PartitionManager) -> None:
            self._session.execute(build_write_statement(t"INSERT OVERWRITE TABLE {destination.target.name} {query}"))

        rows = NewRows(list(counts), write_rows, lambda _: list(counts.values()))
        writes = WriteTracker()  # the run's own tracks only the target
        if partitions.target.is_iceberg:
            replace_iceberg_partitions(partitions, rows, writes)
            return
        for _ in range(MAX_CONFLICTS):
            batch_id = generate_batch_id(entry)
            replacement = replace_file_partitions(
                partitions, self._ledger, rows, batch_id, writes, is_needed, is_quarantine=True
            )
            if replacement:
                self._ledger.remove_swap(replacement.swap_id)
                return
        raise build_replacement_conflict(self.name)

    def _open_table(self, *, create: bool) -> PartitionManager | None:
        """Return None if the quarantine does not exist. That of a dropped table of the same name is renamed."""
        existing = find_table(self._session, self.name) if self._may_exist() else None
        owner = get_owner(existing) if existing else None
        if existing and owner == self._owner:
            return create_partition_manager(self._session, existing)
        if owner:
            archive_name = self.name.add_suffix(f"_{owner.removeprefix('ledger_')}")
            with suppress(InvalidStatementError):  # a concurrent run was first
                self._rename_table(self.name, archive_name)
                logger.info("The bad records of an earlier %s are now in %s.", self._table.name, archive_name)
        return create_partition_manager(self._session, self._create_table()) if create else None

    def _may_exist(self) -> bool:
        """A listing logs no error on the server, but only Hive's does not read the whole database."""
        if is_in_hive_catalog(self.name, self._table):
            return bool(list_tables(self._session, self.name, is_hive=True))
        return self._ledger.tables.find_properties(self.name) is not None

    def _create_table(self) -> TableMetadata:
        try:
            self._session.execute(
                t"CREATE TABLE IF NOT EXISTS {self.name} ({_COLUMNS}) USING parquet "
                t"PARTITIONED BY (`window` STRING, topic STRING) TBLPROPERTIES ({OWNER_PROPERTY} = {self._owner})"
            )
        except StatementError:
            if not find_table(self._session, self.name):
                raise
        table = TableMetadata.describe(self._session, self.name)
        if get_owner(table) != self._owner:
            raise TableConflictError(
                f"The table {self.name} exists, but is not the quarantine of {self._table.name}.", "Rename or drop it."
            )
        return table


def _get_wide_table_quarantine(table: TableMetadata, ledger: Ledger) -> TableName:
    """It is next to the ledger, where tables of several databases may have the same name."""
    name = re.sub(r"[^a-z\d]", "_", table.name.parts[-1].lower())[:64]
    return build_sibling_name(ledger.name, f"{name}_{hash_table_name(table)}{QUARANTINE_SUFFIX}")


def _list_partitions(entries: Iterable[SliceEntry]) -> set[PartitionValues]:
    return {(_format_window(entry), topic) for entry in entries for topic in entry.topics}


def _format_window(entry: SliceEntry) -> str:
    """Return an ISO 8601 interval, which sorts by time."""
    return "/".join(entry.window.to_dict().values()).replace("+00:00", "Z")


def get_owner(quarantine: TableMetadata) -> str | None:
    """Return the name of the ledger that `quarantine` belongs to."""
    return quarantine.description.get_property(OWNER_PROPERTY)


def release_quarantine(session: SqlSession, name: TableName, ledger: TableName) -> None:
    """Call this before `ledger` is deleted. A new table can get a ledger of the same name, and must not adopt it."""
    if (table := find_table(session, name)) and get_owner(table) == ledger.parts[-1]:
        former_owner = f"{ledger.parts[-1]}_{get_time_ms()}"
        session.execute(t"ALTER TABLE {name} SET TBLPROPERTIES ({OWNER_PROPERTY} = {former_owner})")


def find_table(session: SqlSession, name: TableName) -> TableMetadata | None:
    with suppress(NonRetryableError):  # a concurrent run has just renamed it, or it is a view
        return TableMetadata.describe(session, name)
    return None


def was_renamed(table: TableMetadata, ledger: Ledger) -> bool:
    """Tell, without a statement, whether the quarantine may have another name than `table` implies."""
    if table.is_wide:  # under another name it has another ledger
        return False
    if recorded_name := ledger.cached_state.quarantine:
        return not _is_current_name(table, TableName(recorded_name))
    reference = LedgerReference.from_table(table)
    return bool(
        reference and reference.ledger.parts[-1] == ledger.name.parts[-1] and not reference.is_named_after(table)
    )


def find_earlier_quarantines(session: SqlSession, table: TableMetadata, ledger: Ledger) -> list[TableMetadata]:
    """Return the quarantines of this ledger, except the one that is named after `table`."""
    if not was_renamed(table, ledger):
        return []
    candidates = filter(None, (find_table(session, name) for name in _iterate_candidates(session, table, ledger)))
    return [
        candidate
        for candidate in candidates
        if get_owner(candidate) == ledger.name.parts[-1] and not _is_current_name(table, candidate.name)
    ]


def _is_current_name(table: TableMetadata, name: TableName) -> bool:
    """An Iceberg table's name has the case in which the user wrote it, which most catalogs ignore."""
    return [part.lower() for part in name.parts[-2:]] == [part.lower() for part in table.quarantine_name.parts[-2:]]


def _iterate_candidates(session: SqlSession, table: TableMetadata, ledger: Ledger) -> Iterator[TableName]:
    """A new table under the old name gives the old quarantine a suffix, so names are matched by prefix."""
    if recorded_name := ledger.cached_state.quarantine:
        prefixes = [TableName(recorded_name)]
    else:  # a format 1 ledger does not record the name
        prefixes = [
            TableName((database, f"*{QUARANTINE_SUFFIX}")) for database in _list_databases(session, table, ledger)
        ]
    for prefix in map(table.qualify_name, prefixes):
        with suppress(InvalidStatementError):  # the user has no privileges on that database
            yield from (build_sibling_name(prefix, name) for name in list_tables(session, prefix))


def _list_databases(session: SqlSession, table: TableMetadata, ledger: Ledger) -> list[str]:
    """Search all databases only if the ledger has recorded bad records."""
    entries = ledger.get_cached_state().list_entries()
    if not any(
        counts and counts.rejected for entry in entries for counts in (entry.counts, entry.batch and entry.batch.counts)
    ):
        return [table.name.parts[-2]]
    catalog = t" IN {TableName(table.name.parts[:-2])}" if table.name.parts[:-2] else t""
    return [name.strip("`") for (name,) in session.execute(t"SHOW DATABASES{catalog}")]
