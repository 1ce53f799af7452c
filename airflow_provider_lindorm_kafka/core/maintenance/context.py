"""Opens a table and its ledger by name, and inspects them while concurrent runs load the table."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, groupby
from typing import Self

from ..commands import CommandBuilder, format_airflow_backfill
from ..config import ConnectionSettings, LoadConfig
from ..errors import (
    ConcurrentModificationError,
    NonRetryableError,
    StatementError,
    TableNotFoundError,
    TopicNotFoundError,
    TopicNotLoadedError,
    TopicRecreatedError,
    format_list,
)
from ..kafka.identity import describe_replacement
from ..kafka.reader import KafkaReader
from ..ledger import Ledger, LedgerState, LedgerView, SliceEntry
from ..partitioning import Partitioning
from ..pipeline.scan import KafkaScan, group_adjacent_slices, scan_slices
from ..planning.backlog import find_loaded_windows
from ..planning.layout import PartitionLayout
from ..planning.retention import RetentionChecker
from ..planning.slices import Slicer
from ..planning.topic_change import build_unrecorded_change_error, find_successor
from ..planning.topics import build_deleted_watermarks
from ..retry import retry_call
from ..routing.idle import read_routing_ledger
from ..routing.routing_table import list_route_counts
from ..sql.session import SqlSession, apply_settings
from ..sql.template import TableName
from ..tables import TableMetadata
from ..tables.files import LISTING_SETTINGS
from ..tables.metadata import switch_to_hive_catalog
from ..window import Window, subtract_windows

MAX_INSPECTIONS = 4

type TopicErrors = dict[str, NonRetryableError]


@dataclass(frozen=True)
class TableContext:
    """An open table. An empty `topic_filter` selects all topics in its ledger, or those of the command's pattern."""

    session: SqlSession
    kafka: KafkaReader
    connection: ConnectionSettings
    commands: CommandBuilder
    table: TableMetadata
    ledger: Ledger
    topic_filter: tuple[str, ...] = ()
    _routing_views: dict[str, LedgerView] = field(default_factory=dict)

    @classmethod
    def open(
        cls,
        session: SqlSession,
        kafka: KafkaReader,
        connection: ConnectionSettings,
        commands: CommandBuilder,
        topic_filter: tuple[str, ...] = (),
    ) -> Self:
        apply_settings(
            session, {key: value for key, value in LISTING_SETTINGS.items() if key not in connection.user_settings}
        )
        table = TableMetadata.describe(session, TableName.parse(commands.table))
        switch_to_hive_catalog(session, table)
        ledger = Ledger(session, table, connection.ledger_database)
        return cls(session, kafka, connection, commands, table, ledger, topic_filter)

    def open_other(self, table: str) -> Self:
        """Open a table of this routing table's task."""
        commands = replace(self.commands, table=table)
        other = self.open(self.session, self.kafka, self.connection, commands, self.topic_filter)
        return replace(other, _routing_views=self._routing_views)

    def list_route_counts(self, view: LedgerView, topic: str, window: Window) -> list[tuple[SliceEntry, int, int]]:
        return list_route_counts(self.read_routing_ledger, view, topic, window)

    def read_routing_ledger(self, name: str) -> LedgerView:
        """It is read once for all topics and tables."""
        if name not in self._routing_views:
            self._routing_views[name] = read_routing_ledger(self.session, self.connection.ledger_database, name)
        return self._routing_views[name]

    def with_loaded_partition_columns(self, state: LedgerState) -> Self:
        """Restrict an Iceberg table's partition columns to those that its loads set."""
        column_counts = [len(partition) for entry in state.entries for partition in entry.partitions]
        names = [name for topic in state.topics.values() if topic.partitioning for name in topic.partitioning.partition]
        columns = sorted(self.table.description.partition_columns, key=lambda name: name.lower() not in names)
        column_count = column_counts[-1] if column_counts else len(names)
        return replace(self, table=self.table.with_partition_columns(columns[:column_count]))

    def get_topics(self, state: LedgerState) -> list[str]:
        """Return the topics to inspect, or raise if the ledger does not have them."""
        self.require_topics(state, self.topic_filter)
        pattern = self.commands.topic_pattern
        if not (topics := self.topic_filter or (state.list_matching_topics(pattern) if pattern else state.topics)):
            raise TopicNotLoadedError(
                f"{self.table.name} has not been loaded from a topic that matches {pattern!r}.",
                f"Its topics are: {format_list(sorted(state.topics))}.",
            )
        return sorted(topics)

    def require_topics(self, state: LedgerState, topics: Iterable[str]) -> None:
        if not state.topics:
            raise TopicNotLoadedError(
                f"{self.table.name} has no ledger, because no load has registered a slice.",
                "Check the table name and the connection. If the table's first task failed, see that task's log.",
            )
        if unknown_topics := [topic for topic in topics if topic not in state.topics]:
            raise TopicNotLoadedError(
                f"{self.table.name} has not been loaded from {format_list(unknown_topics)}.",
                f"Its topics are: {format_list(sorted(state.topics))}.",
            )

    def check_retention(self, state: LedgerState, topics: Collection[str]) -> tuple[RetentionChecker, TopicErrors]:
        """Fetch the watermarks of `topics`. A topic that is unreadable or was re-created has an error instead.

        The deletion of a pattern's topic is no error.
        """
        watermarks, errors = {}, {}
        for topic in topics:
            try:
                current = self.kafka.get_watermarks(topic)
            except NonRetryableError as error:
                has_pattern = self.commands.topic_pattern or state.find_pattern(topic)
                if isinstance(error, TopicNotFoundError) and has_pattern and topic in state.topics:
                    watermarks[topic] = build_deleted_watermarks(state, topic)
                else:
                    errors[topic] = error
                continue
            stored = state.topics.get(topic)
            if stored and (cause := describe_replacement(self.kafka, current, stored.identity, stored.max_offsets)):
                errors[topic] = TopicRecreatedError(cause, self.commands.format_command("reset", "--topic", topic))
            else:
                watermarks[topic] = current
        return RetentionChecker(watermarks, state), errors

    def find_topic_errors(self, view: LedgerView, topics: Sequence[str], read_errors: TopicErrors) -> TopicErrors:
        """Return each topic change that has no cutover, and the `read_errors` of topics that are not fully loaded."""
        state = view.state
        errors: TopicErrors = {}
        for topic in topics:
            extent = state.get_extent(topic)
            is_fully_loaded = (
                state.topics[topic].is_retired
                and extent
                and not subtract_windows([extent], find_loaded_windows(state, topic))
            )
            if entries := find_successor(view, topic):
                errors[topic] = build_unrecorded_change_error(self.commands, topic, *entries)
            elif topic in read_errors and not is_fully_loaded:
                errors[topic] = read_errors[topic]
        return errors

    def iterate_scans(self, retention: RetentionChecker, entries: Iterable[SliceEntry]) -> Iterator[KafkaScan]:
        """Yield a scan for each group of adjacent slices. The scans share a view, so each invalidates the previous."""
        trimmed = sorted(map(retention.trim_entry, entries), key=lambda entry: entry.key)
        for _, topic_entries in groupby(trimmed, key=lambda entry: entry.topics):
            for group in group_adjacent_slices(topic_entries):
                yield scan_slices(self.session, self.kafka, group, self.connection.source_options)

    def find_reloadable(self, retention: RetentionChecker, entries: Iterable[SliceEntry]) -> list[SliceEntry]:
        """Return the slices that have lost no record to retention or compaction."""
        retained = list(filter(retention.is_retained, entries))
        if retention.state.upsert:  # compaction keeps the newest record of each key
            return retained
        compacted = {entry.key for scan in self.iterate_scans(retention, retained) for entry in scan.find_compacted()}
        return [entry for entry in retained if entry.key not in compacted]

    def create_slicer(self, config: LoadConfig) -> Slicer:
        """Create a slicer with an empty window, for checking the partitioning of existing slices."""
        return Slicer(self.table, config, self.create_layout(config), config.topics, Window(0, 0))

    def create_layout(self, config: LoadConfig) -> PartitionLayout:
        return PartitionLayout(self.table.name, self.table.partition_columns, config.partition, config.timezone)

    def format_backfill(self, state: LedgerState, topics: Sequence[str], window: Window, *options: str) -> str:
        """Format the command that loads `window`. It is Airflow's if the ledger omits an argument of the task."""
        stored = state.topics[topics[0]]
        partitioning = stored.partitioning and self._add_partition_constants(stored.partitioning, topics, window)
        settings = stored.settings
        if settings and settings.dag_id and not options and not self.commands.has_config_file:
            has_all_columns = partitioning and len(partitioning.partition) >= len(self.table.partition_columns)
            if set(settings.omitted) - ({"partition", "topic", "table"} if has_all_columns else set()):
                return format_airflow_backfill(settings, window)
        return self.commands.format_backfill(topics, window, partitioning, settings, *options)

    def _add_partition_constants(
        self, partitioning: Partitioning, topics: Sequence[str], window: Window
    ) -> Partitioning:
        """Add the columns that `partitioning` omits, if slices cover `window` and agree on their values."""
        columns = [column.name.lower() for column in self.table.partition_columns]
        if set(columns) <= partitioning.partition.keys():
            return partitioning
        entries = self.ledger.get_cached_state().find_overlapping(topics, window)
        if subtract_windows([window], (entry.window for entry in entries if len(entry.partition) == len(columns))):
            return partitioning
        column_values = zip(*(entry.partition for entry in entries), strict=False)
        constants = {
            column: values[0].replace("%", "%%")
            for column, values in zip(columns, column_values, strict=False)
            if len(set(values)) == 1
        }
        return replace(partitioning, partition=constants | partitioning.partition)


def inspect_consistently[T](
    read_state: Callable[[], LedgerView], inspect: Callable[[LedgerView], T], has_findings: Callable[[T], object]
) -> T:
    """Call the read-only `inspect`, and repeat it if a concurrent run may explain its findings or its error.

    Such a run adds rows that the ledger did not have yet. It also deletes files and tables that were just listed, for
    which each catalog and file system has its own errors. The result of the last attempt is final.
    """
    attempt_numbers = count(1)

    def inspect_once() -> T:
        is_last_attempt = next(attempt_numbers) == MAX_INSPECTIONS
        result = inspect(view := read_state())
        if not is_last_attempt and has_findings(result) and read_state().state != view.state:
            raise ConcurrentModificationError("The ledger changed during the inspection.")
        return result

    return retry_call(inspect_once, MAX_INSPECTIONS, (ConcurrentModificationError, StatementError, TableNotFoundError))
