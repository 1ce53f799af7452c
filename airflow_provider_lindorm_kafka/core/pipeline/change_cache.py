"""Caches the changes of a scan, and summarises and counts them in the same job."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from ..formats.cdc.change_log import (
    CHANGES,
    SourceSummary,
    add_irregular_changes,
    summarize_sources,
    unnest_changes,
    unnest_regular_changes,
)
from ..sql.relation import Relation
from ..sql.session import cache_view, create_views
from ..sql.template import Identifier
from .execution import ScanExecution
from .scan import ScanCounts
from .slice_expressions import KAFKA_COORDINATES, build_slice_index


@contextmanager
def cache_changes(execution: ScanExecution) -> Iterator[list[SourceSummary]]:
    """Make `execution` read the cache. The general SQL is planned only if a message of the scan needs it."""
    scan, change_log = execution.scan, execution.pipeline.change_log
    assert change_log
    slice_index = build_slice_index(scan.entries, KAFKA_COORDINATES)

    def cache_and_summarize(changes: Relation) -> tuple[Relation, list[SourceSummary]]:
        create_views(scan.session, changes.views)
        [view] = changes.source.values
        assert isinstance(view, Identifier)
        caches.enter_context(cache_view(scan.session, view, is_lazy=True))
        return replace(changes, views=()), summarize_sources(changes, change_log, slice_index, scan.hint)

    with ExitStack() as caches:
        unnest = unnest_regular_changes if change_log.regular else unnest_changes
        changes, sources = cache_and_summarize(unnest(scan.records, change_log))
        if any(source.has_unread_messages for source in sources):
            changes, sources = cache_and_summarize(add_irregular_changes(changes, change_log))
        # The general SQL also returns bad records, and may quote the values that the sample has as numbers.
        execution.is_optimistic &= CHANGES not in changes.source.values
        by_slice = (
            [item.counts for item in sources if item.slice_index == index] for index in range(len(scan.entries))
        )
        execution.use_records(changes, [ScanCounts(*map(sum, zip(*counts, strict=True))) for counts in by_slice])
        yield sources
