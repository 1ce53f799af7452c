"""Runs a `Pipeline` on one scan, handles bad records, and computes the expected record counts."""

import logging
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from itertools import takewhile
from string.templatelib import Template

from ..errors import LoadError, StatementError, TooManyBadRecordsError
from ..formats import translate_failure
from ..formats.columns import ELEMENT_INDEX, INDEX, OFFSET, PARTITION, REASON, TOPIC
from ..formats.failure import build_bad_record_error, is_exact_plan_request, translate_fatal_errors
from ..ledger import RecordCounts, SliceEntry
from ..sql.relation import Relation
from ..sql.session import Statement, build_write_statement, cache_view, create_views, fetch_value
from ..sql.template import Identifier
from ..sql.types import Column
from .deduplicator import Deduplicator
from .explode import make_optimistic
from .masking import mask_errors, mask_reasons
from .not_null import assert_not_null
from .pipeline import Pipeline
from .quarantined import label_changes
from .reconciliation import compute_counts, require_expected_rows
from .scan import KafkaScan, ScanCounts
from .slice_expressions import build_slice_index
from .stages import (
    Stage,
    apply_stages,
    build_rejection_message,
    drop_bad_records,
    drop_excluded_rows,
    drop_retractions,
    drop_skipped_rows,
    fail_on_bad_records,
    restore_messages,
    select_bad_records,
    select_output,
)
from .validated import VALIDATED_VIEW, RowCounts, ValidatedRows, cache_validated_rows

logger = logging.getLogger(__name__)

MATERIALIZED_VIEW = Identifier("lindorm_kafka_materialized")

type ComputedColumns = Mapping[Column, Template]


class ScanExecution:
    """The pipeline on one Kafka scan.

    The rows are computed in one of three ways, each tried only after the one before met a bad record:

    1. Fail fast: one pass, which a bad record aborts before anything is committed.
    2. Split (`splits_records`): likewise, after records that hold several rows are divided.
    3. Validated (`_validated`), with a quarantine: all rows are cached and counted, and then the good ones are read.

    A pipeline that skips rows always starts at 3, because the written rows alone would not show that none is missing.

    While `is_optimistic`, each way omits the exact parser, whose SQL is long, until a record needs it.

    :param expects_bad_records: start at 3, because the previous slice had bad records
    """

    def __init__(
        self,
        pipeline: Pipeline,
        scan: KafkaScan,
        splits_records: bool,
        expects_bad_records: bool,
        deduplicator: Deduplicator | None = None,
    ) -> None:
        self._deduplicator = deduplicator if scan.offset_count else None
        self.pipeline, self.scan, self.entries = pipeline, scan, scan.entries
        self.splits_records = splits_records and pipeline.split_expression is not None
        has_optimistic_plan = bool(pipeline.decoder and pipeline.decoder.plan.optimistic)
        self.is_optimistic = has_optimistic_plan and not expects_bad_records
        self.stages: list[Stage] = []
        """Further stages, which run after decoding and before bad records are removed."""
        self.delete_counts: Mapping[int, int] = {}
        """The tombstones that those stages turn into rows, by the slice's index in `entries`."""
        self._session, self._config = scan.session, pipeline.config
        self._quarantines = self._config.on_bad_record == "quarantine"
        reads_twice = bool(pipeline.select and self._config.primary_key)
        skips_rows = pipeline.skips_rows or self._config.run.is_replay
        self._validates_first = skips_rows or reads_twice or (expects_bad_records and self._quarantines)
        self._created_views: tuple[Statement, ...] = ()
        self._validated: ValidatedRows | None = None
        self._selected: Relation | None = None  # the cached result of a select, inside `verify_select`
        self._selected_row_count = 0
        self._get_records = cache(lambda split: pipeline.expand_records(scan.records, split=split))
        self._get_decoded_rows = cache(self._decode_rows)
        self._count_records = cache(lambda split: scan.count_records(self.create_views(self._get_counted(split))))
        self._scan_counts: list[ScanCounts] | None = None

    @property
    def records(self) -> Relation:
        """The input of the decoder: one record for each row."""
        return self._get_records(self.splits_records)

    @property
    def validated_rows(self) -> Relation | None:
        return self._validated.rows if self._validated else None

    @property
    def rejected_counts(self) -> Mapping[tuple[int, str], int]:
        """The number of bad records, by the slice's index in `entries` and the topic."""
        return self._validated.rejected_counts if self._validated else {}

    @property
    def bad_records(self) -> Relation:
        """The bad records, if `rejected_counts` has any."""
        assert self._validated
        bad_records = select_bad_records(drop_retractions(self._validated.rows))
        if self.pipeline.change_log:
            return restore_messages(label_changes(bad_records, self._validated.rows, self._config), self.scan.records)
        return restore_messages(bad_records, self.records) if self._config.explode else bad_records

    def create_views(self, relation: Relation) -> Relation:
        """Create the missing or outdated views of `relation`. A view keeps the plan that it was created with."""
        current_count = len(list(takewhile(bool, map(operator.is_, relation.views, self._created_views, strict=False))))
        if current_count < len(relation.views):
            self._created_views = ()
            create_views(self._session, relation.views[current_count:])
            self._created_views = relation.views
        return relation

    def build_insert(self, destination: Template, computed: ComputedColumns) -> Statement:
        """Return the statement that `insert_rows` first tries."""
        if self._deduplicator and not self._validated:  # only `plan` calls this first
            self._separate_bad_records()
        rows = assert_not_null(self._build_output(computed), self.pipeline.not_null_columns)
        return build_write_statement(t"{destination} {rows.query}")

    def insert_rows(self, destination: Template, computed: ComputedColumns) -> None:
        """Write the table's columns and `computed`. `destination` is an INSERT statement up to its query."""
        if self.scan.offset_count or self.pipeline.select:
            self._run_with_fallback(lambda: self._session.execute(self.build_insert(destination, computed)))

    @contextmanager
    def materialize_rows(self, computed: ComputedColumns | None = None) -> Iterator[Relation]:
        """Compute the rows once, so that they can be inspected before they are written. A select's are counted."""

        def cache_output() -> Relation:
            output = self.create_views(self._build_output(computed or {}).as_view(MATERIALIZED_VIEW))
            if self.pipeline.select or not self._validated:  # otherwise the validated rows are the cache
                caches.enter_context(cache_view(self._session, MATERIALIZED_VIEW))
            return output

        with ExitStack() as caches:
            rows = self._run_with_fallback(cache_output)
            if self.pipeline.select:
                self._count_selected_rows(drop_excluded_rows(drop_retractions(rows)))
            yield rows

    @contextmanager
    def verify_select(self) -> Iterator[None]:
        """Enclose `insert_rows`. A select's rows are cached and counted first, so that the write can be verified."""
        if not self.pipeline.select:
            yield
            return
        with self.materialize_rows() as self._selected:
            yield
        self._selected = None

    def decode_good_rows(self) -> Relation:
        """Return the decoded rows that are neither bad nor without effect, before deduplication and `select`."""
        return self.create_views(drop_skipped_rows(self._decode_without_bad_records()))

    def build_valid_rows(self) -> Relation:
        """Return the rows without the bad records, for a caller that only counts or compares them."""
        rows = self._decode_without_bad_records() if self.pipeline.decoder else self.scan.records
        if self._deduplicator:
            rows, _ = self._deduplicator.mark_duplicates(self.scan, self.create_views(rows), split=self.splits_records)
        return self.create_views(drop_excluded_rows(self.pipeline.apply_select(drop_skipped_rows(rows), self.entries)))

    def count_valid_rows(self, limit: int) -> int:
        rows = self.build_valid_rows()
        query = t"SELECT count(*) FROM (SELECT 1 FROM {rows.source} LIMIT {limit})"
        try:
            with translate_fatal_errors(), mask_errors(self.pipeline.masked_paths):
                return int(fetch_value(self._session, query))
        except StatementError as error:  # a check of a select's results
            raise translate_failure(error) or error from None

    def use_records(self, records: Relation, counts: list[ScanCounts]) -> None:
        """Decode `records`, which the caller has expanded and counted."""
        self._get_records, self._scan_counts = cache(lambda _split: records), counts

    def count_records(self) -> list[ScanCounts]:
        return self._scan_counts or self._count_records(self.splits_records)

    def find_compacted(self) -> list[SliceEntry]:
        return self.scan.find_compacted(None if self.pipeline.change_log else self.count_records)

    def reconcile_counts(self, row_counts: Sequence[int], *, was_empty: bool) -> list[RecordCounts]:
        """Return each slice's expected counts. The write is correct if their `written` equal `row_counts`.

        :param row_counts: the rows that are now where each slice was written
        :param was_empty: whether no rows were there before
        """
        decoded, decoder = self._get_row_counts(), self.pipeline.decoder
        selected_count = self._selected_row_count if self.pipeline.select else None
        keeps_tombstones = bool(decoder and decoder.plan.keeps_tombstones)

        def compute_all(scanned: Iterable[ScanCounts]) -> list[RecordCounts]:
            pairs = zip(scanned, decoded, strict=True)
            return [compute_counts(*pair, selected_count, keeps_tombstones=keeps_tombstones) for pair in pairs]

        # If the rows account for every offset, each offset is a record, and Kafka need not be scanned again.
        if was_empty and not (self.splits_records or self.scan.route or self._scan_counts) and selected_count is None:
            counts = compute_all(ScanCounts(entry.offset_count, 0, entry.offset_count) for entry in self.entries)
            if [slice_counts.written for slice_counts in counts] == list(row_counts):
                return counts
        return compute_all(self._count_scanned())

    def reproduce_bad_records(self, counts: RecordCounts) -> None:
        """Find the bad records of a slice whose rows were staged earlier, with `counts`."""
        self.is_optimistic = False
        # Release 0.1.0 did not split records. One that it rejected as a whole must stay in the quarantine.
        self._set_splitting(counts.messages is not None)
        self._cache_validated_rows()
        if sum(self.rejected_counts.values()) != counts.rejected and self._set_splitting(True):
            self._cache_validated_rows()

    def release_cache(self) -> None:
        if self._validated or self._validates_first:
            with suppress(LoadError):  # a closed session has released its caches
                self._session.execute(t"DROP VIEW IF EXISTS {VALIDATED_VIEW}")

    def _count_scanned(self) -> list[ScanCounts]:
        """Count a tombstone that deletes a row like any other record."""
        return [
            replace(counts, tombstone_count=counts.tombstone_count - self.delete_counts.get(index, 0))
            for index, counts in enumerate(self.count_records())
        ]

    def _count_selected_rows(self, rows: Relation) -> None:
        self._selected_row_count = fetch_value(self._session, t"SELECT count(*) FROM {rows.source}")
        if self._config.expect_rows != "any":
            [entry], [scanned], [decoded] = self.entries, self._count_scanned(), self._get_row_counts()
            require_expected_rows(self._config, entry.window, scanned, decoded, self._selected_row_count)

    def _decode_without_bad_records(self) -> Relation:
        # Without splitting, a record that holds several rows would be dropped as bad.
        return drop_bad_records(self._get_decoded_rows(self.pipeline.split_expression is not None, False))

    def _get_counted(self, split: bool) -> Relation:
        return drop_retractions(self._get_records(split))

    def _decode_rows(self, split: bool, is_optimistic: bool) -> Relation:
        pipeline, decoder = self.pipeline, self.pipeline.decoder
        assert decoder
        if is_optimistic:
            decoder, stages = decoder.to_optimistic(), list(map(make_optimistic, pipeline.row_stages))
            pipeline = replace(pipeline, decoder=decoder, row_stages=stages)
        records, build_parser = self._get_records(split), decoder.plan.build_parser
        parser = build_parser(self.create_views(records).source) if build_parser else None
        return pipeline.decode_rows(records, self.entries, parser)

    def _build_rows(self) -> Relation:
        rows = apply_stages(self._get_decoded_rows(self.splits_records, self.is_optimistic), self.stages)
        return mask_reasons(rows) if self.pipeline.masked_paths else rows

    def _build_output(self, computed: ComputedColumns) -> Relation:
        columns = self.pipeline.table.columns
        if self._selected:
            return select_output(self._selected, columns, computed)
        rows = self.scan.records
        if self._validated:
            rows = drop_bad_records(self._validated.rows)
        elif self.pipeline.decoder:
            rows = fail_on_bad_records(self._build_rows())
        rows = self.pipeline.apply_select(drop_skipped_rows(rows), self.entries)
        return self.create_views(select_output(rows, columns, computed, self.scan.hint))

    def _run_with_fallback[T](self, run: Callable[[], T]) -> T:
        """Call `run`, and after a bad record call it again with the next of the three ways."""
        if self._validates_first and not self._validated:
            self._separate_bad_records()
        try:
            with translate_fatal_errors(), mask_errors(self.pipeline.masked_paths):
                return run()
        except StatementError as error:
            if self._switch_to_exact_plan(error):
                self._validates_first |= self._quarantines  # the record is probably bad
                return self._run_with_fallback(run)
            failure = translate_failure(error)
            if not failure or self._validated:
                raise failure or error from None
            if self._quarantines:
                logger.info("%s Searching for all bad records.", failure.cause)
                self._separate_bad_records()
            elif self._set_splitting(True):
                logger.info("%s Retrying, in case it holds several rows or none.", failure.cause)
            else:
                raise failure from None
            return self._run_with_fallback(run)

    def _switch_to_exact_plan(self, error: StatementError) -> bool:
        """Return whether `error` is the optimistic plan's request for that."""
        if is_requested := self.is_optimistic and is_exact_plan_request(error):
            logger.info("A record is irregular or bad. Retrying with the exact parser.")
            self.is_optimistic = False
        return is_requested

    def _set_splitting(self, split: bool) -> bool:
        """Return whether the setting changed."""
        was_split, self.splits_records = self.splits_records, split and self.pipeline.split_expression is not None
        return self.splits_records != was_split

    def _separate_bad_records(self) -> None:
        if self._cache_validated_rows().needs_splitting and self._set_splitting(True):
            self._cache_validated_rows()
        for index, counts in enumerate(self._get_row_counts()):
            if counts.rejected and not self._quarantines:
                raise build_bad_record_error(self._fetch_first_rejection(index))
            # Tombstones count as records too, but only a further scan finds them.
            if counts.rejected > self._config.max_bad_ratio * counts.total:
                self._require_max_bad_ratio(index, counts)
        if self._deduplicator and self._validated:
            marked = self._deduplicator.mark_duplicates(self.scan, self._validated.rows, split=self.splits_records)
            self._validated = self._validated.with_duplicates(*marked)

    def _cache_validated_rows(self) -> ValidatedRows:
        # The optimistic plan fails for a record that needs splitting.
        split_expression = None if self.splits_records or self.is_optimistic else self.pipeline.split_expression
        try:
            self._validated = cache_validated_rows(self.scan, self._build_rows(), split_expression, self.create_views)
        except StatementError as error:
            if not self._switch_to_exact_plan(error):
                raise
            return self._cache_validated_rows()
        return self._validated

    def _require_max_bad_ratio(self, index: int, counts: RowCounts) -> None:
        record_count, max_ratio = self.count_records()[index].row_count + counts.added, self._config.max_bad_ratio
        if counts.rejected > max_ratio * record_count:
            raise TooManyBadRecordsError(
                f"{counts.rejected:,} of the {record_count:,} records of {self.entries[index].window} are bad, "
                f"more than max_bad_ratio={max_ratio:g} allows. {self._fetch_first_rejection(index)}.",
                "Correct the table, columns or the producer. To quarantine them all, raise max_bad_ratio.",
            )

    def _fetch_first_rejection(self, index: int) -> str:
        assert self._validated
        rows = select_bad_records(drop_retractions(self._validated.rows))
        order = [column for column in (TOPIC, PARTITION, OFFSET, INDEX, ELEMENT_INDEX) if column in rows.columns]
        query = (
            t"SELECT concat({build_rejection_message(t'{REASON}')}) FROM {rows.source} "
            t"WHERE {build_slice_index(self.entries)} = {index} ORDER BY {order} LIMIT 1"
        )
        return str(fetch_value(self._session, query))

    def _get_row_counts(self) -> Sequence[RowCounts]:
        """Without validation, no row was added, skipped or rejected."""
        return self._validated.counts if self._validated else [RowCounts()] * len(self.entries)
