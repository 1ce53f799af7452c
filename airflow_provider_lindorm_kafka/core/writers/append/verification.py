"""Compares the rows of committed slices with their Kafka records, after an external rewrite of their files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from string.templatelib import Template

from ...errors import RowsMissingError, format_count
from ...ledger import Ledger, SliceEntry
from ...pipeline import PipelineExecutor
from ...pipeline.masking import mask_errors
from ...sql.session import SqlSession, build_write_statement
from ...sql.template import Identifier
from ...sql.types import RESERVED_PREFIX, Column, DataType
from ...tables import create_partition_manager
from ...tables.files import try_drop_table
from ...window import enclose_windows
from ..orphans import generate_batch_id
from ..staging import get_staging_table
from .committer import MAX_ATTEMPTS
from .inventory import collect_partitions, format_partitions, group_by_shared_partitions, sum_written_rows

# The origin of a row hash: the slices in question, other committed slices, uncommitted slices, or the table.
_SUBJECT, _COMMITTED, _PENDING, _TABLE = range(4)


@dataclass(frozen=True)
class RowComparison:
    missing_rows: int
    """Rows of the compared slices that the table does not have."""
    untracked_rows: int
    """Rows in the table that match no record of a decoded slice."""


def can_decode(executor: PipelineExecutor, entry: SliceEntry) -> bool:
    """Tell whether this load has the slice's topics and mapping, and Kafka has its offsets."""
    config = executor.pipeline.config
    return config.selects_topics(entry.topics) and config.matches_hash(entry.mapping_hash) and executor.can_read(entry)


class RowVerifier:
    def __init__(self, executor: PipelineExecutor, ledger: Ledger, session: SqlSession) -> None:
        self._executor, self._ledger, self._session = executor, ledger, session
        self._config, self._table = executor.pipeline.config, executor.pipeline.table
        self._partitions = create_partition_manager(session, self._table)

    def verify_slice(self, entry: SliceEntry) -> bool:
        """Return True if the table has the slice's rows, and False if the slice can safely be appended again."""
        assert entry.batch
        view = self._ledger.get_cached_state()
        for _ in range(MAX_ATTEMPTS):
            [group] = group_by_shared_partitions(view, [entry])
            deficit = self.count_row_deficit(group)
            comparison = self.compare_rows([entry]) if deficit <= 0 else None
            if deficit > 0 or (comparison and comparison.missing_rows):
                # Other slices can have equal rows, and their rows explain what else the partitions contain.
                comparison = self.compare_rows([entry], [other for other in group if other.key != entry.key])
            if not (comparison.missing_rows if comparison else deficit > 0):
                return True
            if comparison == RowComparison(missing_rows=entry.batch.counts.written, untracked_rows=0):
                return False
            view = self._ledger.read_state()
            if view.get_entry(entry).batch != entry.batch:  # a concurrent run is restoring it
                return False
            if group_by_shared_partitions(view, [entry]) == [group]:
                break
        if not comparison:
            raise RowsMissingError(
                f"An external writer rewrote {format_partitions(self._table, group)} and left "
                f"{format_count(deficit, 'row')} fewer than the ledger wrote. Kafka's records no longer reproduce the "
                f"rows of {entry.window}, so those may be among the missing.",
                "Restore the rows from a backup, or exclude that slice from the run.",
            )
        self._ledger.record_missing_rows(entry, comparison.missing_rows)
        raise self._build_missing_rows_error(entry, group, comparison)

    def compare_rows(self, entries: Sequence[SliceEntry], others: Sequence[SliceEntry] = ()) -> RowComparison | None:
        """Compare `entries` with the table as multisets. `others` are the remaining slices in their partitions.

        Return None if the records no longer reproduce the rows of `entries`, as after log compaction.
        """
        if not all(can_decode(self._executor, entry) for entry in entries) or not (
            columns := self._find_stable_columns(entries)
        ):
            return None
        decodable = [other for other in others if other.batch and can_decode(self._executor, other)]
        origins = {
            _SUBJECT: entries,
            _COMMITTED: [other for other in decodable if other.is_committed],
            _PENDING: [other for other in decodable if not other.is_committed],
        }
        row_hash, stored_rows = t"md5({_serialize_columns(columns)})", self._read_table([*entries, *others])
        with (
            mask_errors(self._executor.pipeline.masked_paths),
            self._hash_decoded_rows(origins, row_hash) as decoded_hashes,
        ):
            [(row_count, missing_rows, untracked_rows)] = self._session.execute(
                t"SELECT sum(subject), sum(least(subject, greatest(required - actual, 0))), "
                t"sum(greatest(actual - allowed, 0)) "
                t"FROM (SELECT count_if(origin = {_SUBJECT}) AS subject, count_if(origin < {_PENDING}) AS required, "
                t"count_if(origin < {_TABLE}) AS allowed, count_if(origin = {_TABLE}) AS actual "
                t"FROM ({decoded_hashes} UNION ALL SELECT {row_hash}, {_TABLE} FROM {stored_rows}) GROUP BY row_hash)"
            )
        # On Iceberg a load's own compaction leads here, and a joined table may have changed since the slices' loads.
        has_new_values = self._table.is_iceberg and self._executor.pipeline.reads_other_data and untracked_rows
        is_reproduced = (row_count or 0) == sum_written_rows(entries) and not (has_new_values and missing_rows)
        return RowComparison(missing_rows or 0, untracked_rows or 0) if is_reproduced else None

    def count_row_deficit(self, entries: Sequence[SliceEntry]) -> int:
        """Return the rows that `entries` wrote, minus the rows in their partitions."""
        return sum_written_rows(entries) - sum(self._partitions.count_rows(collect_partitions(entries)).values())

    def _build_missing_rows_error(
        self, entry: SliceEntry, group: Sequence[SliceEntry], comparison: RowComparison
    ) -> RowsMissingError:
        config, partitions = self._config, format_partitions(self._table, group)
        can_reload = not comparison.untracked_rows and all(
            can_decode(self._executor, other) for other in group if other.batch
        )
        command = config.format_backfill(
            enclose_windows(other.window for other in group if config.selects_topics(other.topics))
        )
        preparation = (
            f"back up the rows of {partitions} that are not from this topic or that Kafka no longer has, "
            f"empty {partitions} and "
        )
        error = RowsMissingError(
            f"An external writer rewrote {format_partitions(self._table, [entry])}, and "
            f"{format_count(comparison.missing_rows, 'row')} of {entry.window} cannot be found there with the loaded "
            "values. Appending the slice again could duplicate other rows.",
            "If that change was intended, exclude the slice from the run. "
            f"To restore the rows, {'' if can_reload else preparation}run: {command}",
        )
        error.can_reload = can_reload
        return error

    @contextmanager
    def _hash_decoded_rows(self, origins: Mapping[int, Sequence[SliceEntry]], row_hash: Template) -> Iterator[Template]:
        """Yield a query. A session has one Kafka view, so all offset ranges but the last go through a scratch table."""
        *earlier, last = [
            (origin, group) for origin in origins for group in self._executor.group_slices(origins[origin])
        ]

        def build_query(origin: int, group: Sequence[SliceEntry]) -> Template:
            return t"SELECT {row_hash} AS row_hash, {origin} AS origin FROM {self._read_kafka(group)}"

        if not earlier:
            yield build_query(*last)
            return
        scratch = get_staging_table(self._ledger, generate_batch_id(origins[_SUBJECT][0]))
        try:
            location = self._ledger.tables.build_location_clause()
            self._session.execute(t"CREATE TABLE {scratch} (row_hash STRING, origin INT) USING parquet{location}")
            for origin, group in earlier:
                self._session.execute(
                    build_write_statement(t"INSERT INTO TABLE {scratch} {build_query(origin, group)}")
                )
            yield t"{build_query(*last)} UNION ALL SELECT * FROM {scratch}"
        finally:
            try_drop_table(self._session, scratch)

    def _find_stable_columns(self, entries: Sequence[SliceEntry]) -> list[Column]:
        """Return the columns that the pipeline fills now as it did when the slices were loaded."""
        mapping = self._executor.pipeline.mapping
        columns = [column for column in self._table.columns if not (mapping and mapping.find_impure([column.name]))]
        if any(entry.columns_hash != self._table.columns_hash for entry in entries):
            # A column that was added later is NULL in every row of a slice, although its records may have a value.
            aggregates = [t"count(*) - count({column})" for column in columns]
            [null_counts] = self._session.execute(t"SELECT {aggregates} FROM {self._read_table(entries)}")
            row_count = min(filter(None, (sum_written_rows([entry]) for entry in entries)), default=0)
            columns = [
                column for column, count in zip(columns, null_counts, strict=True) if count < row_count
            ] or columns
        if self._config.select is not None and columns:
            # Two evaluations differ in the columns that use current_timestamp(), uuid() or the like.
            checksums = [t"sum(crc32({_serialize_columns([column])}))" for column in columns]
            query = t"SELECT {checksums} FROM {self._read_kafka([max(entries, key=lambda entry: entry.offset_count)])}"
            [first], [second] = self._session.execute(query), self._session.execute(query)
            columns = [column for index, column in enumerate(columns) if first[index] == second[index]]
        return columns

    def _read_kafka(self, entries: Sequence[SliceEntry]) -> Template:
        with self._executor.open_scan(entries) as execution:
            return execution.build_valid_rows().source

    def _read_table(self, entries: Sequence[SliceEntry]) -> Template:
        self._session.execute(t"REFRESH TABLE {self._table.name}")
        return t"(SELECT * FROM {self._table.name} WHERE {self._partitions.build_filter(collect_partitions(entries))})"


def _serialize_columns(columns: Sequence[Column]) -> Template:
    values = [_serialize_value(t"CAST({column} AS {column.type.unbounded})", column.type) for column in columns]
    return t"to_json(array({values}))"


def _serialize_value(value: Template, data_type: DataType) -> Template:
    """Convert to text that a rewrite preserves, although it may reorder map entries and pad CHAR values."""
    item = Identifier(f"{RESERVED_PREFIX}item{data_type.depth}")
    if data_type.fields:
        return t"to_json(array({[_serialize_value(t'{value}.{field}', field.type) for field in data_type.fields]}))"
    if data_type.name == "array":
        return t"to_json(transform({value}, {item} -> {_serialize_value(t'{item}', data_type.arguments[0])}))"
    if data_type.name == "map":
        pair = list(map(_serialize_value, (t"{item}.key", t"{item}.value"), data_type.arguments, strict=True))
        return t"to_json(array_sort(transform(map_entries({value}), {item} -> to_json(array({pair})))))"
    function = {"binary": t"hex", "char": t"rtrim"}.get(data_type.name, t"string")
    return t"{function}({value})"
