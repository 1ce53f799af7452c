"""Opens the scans of a load: one for each group of adjacent slices."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from ..kafka.reader import KafkaReader
from ..kafka.source import KAFKA_VIEW
from ..ledger import Ledger, SliceEntry
from ..planning.retention import RetentionChecker
from ..sql.session import SqlSession
from ..sql.template import Identifier
from .deduplicator import Deduplicator
from .execution import ScanExecution
from .masking import mask_errors
from .pipeline import Pipeline
from .scan import MAX_SLICES, KafkaScan, group_adjacent_slices, scan_slices


class PipelineExecutor:
    """Opens the scans of one load, and remembers whether its records need splitting or the exact parser."""

    def __init__(
        self, pipeline: Pipeline, retention: RetentionChecker, ledger: Ledger, kafka: KafkaReader, session: SqlSession
    ) -> None:
        self.pipeline = pipeline
        self.splits_records = bool(pipeline.decoder and pipeline.decoder.plan.sample_needs_splitting)
        self._is_optimistic = True
        self._retention, self._ledger, self.kafka, self._session = retention, ledger, kafka, session
        self._deduplicator = (
            Deduplicator(pipeline, retention, ledger, kafka, session, self._scan)
            if pipeline.config.deduplicate_by
            else None
        )

    def can_read(self, entry: SliceEntry) -> bool:
        """Whether Kafka has all offsets of the slice and its look-back, except those whose loss a user has accepted."""
        if self._retention.is_expired(entry):
            return False
        return not self._deduplicator or self._deduplicator.has_lookback(entry)

    def group_slices(self, entries: Iterable[SliceEntry]) -> Iterator[list[SliceEntry]]:
        """The rows of a select have no Kafka coordinates, so each of its slices needs a separate statement.

        So does each slice that overwrites by filter, because a PARTITION clause names one partition. And the checks of
        `event_time` depend on a row's slice, so in a group they could judge a look-back's rows differently.
        """
        is_single = self.pipeline.select or self.pipeline.table.overwrites_by_filter
        is_single = is_single or bool(self._deduplicator and self.pipeline.config.event_time)
        return group_adjacent_slices(entries, 1 if is_single else MAX_SLICES)

    @contextmanager
    def open_scan(self, entries: Sequence[SliceEntry]) -> Iterator[ScanExecution]:
        """Create the Kafka view of adjacent `entries`. Scans cannot overlap, because a session has one such view."""
        pipeline, scan = self.pipeline, self._scan(entries)
        history = [entry.counts for entry in self._ledger.cached_state.entries if entry.counts and entry.counts.read]
        expects_bad_records = bool(history and history[-1].rejected)
        execution = ScanExecution(pipeline, scan, self.splits_records, expects_bad_records, self._deduplicator)
        execution.is_optimistic &= self._is_optimistic
        try:
            with mask_errors(pipeline.masked_paths):
                yield execution
        finally:
            self.splits_records, self._is_optimistic = execution.splits_records, execution.is_optimistic
            execution.release_cache()
            if self._deduplicator:
                self._deduplicator.release_caches()

    def _scan(self, entries: Sequence[SliceEntry], view: Identifier = KAFKA_VIEW) -> KafkaScan:
        pipeline, trimmed = self.pipeline, list(map(self._retention.trim_entry, entries))
        options, route = pipeline.source_options, pipeline.config.route
        return scan_slices(self._session, self.kafka, trimmed, options, pipeline.record_bytes, view, route)
