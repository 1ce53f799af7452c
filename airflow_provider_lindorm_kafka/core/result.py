"""What a load logs and returns."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol, Self

from .config import LoadConfig
from .errors import LoadError, format_count, format_list
from .kafka.reader import KafkaReader
from .kafka.readiness import Readiness
from .ledger import Ledger, RecordCounts, SliceEntry
from .pipeline import Pipeline
from .planning.backlog import count_lag_offsets, get_loaded_until
from .planning.completeness import get_table_watermark
from .planning.plan import LoadPlan
from .planning.slices import merge_offset_ranges
from .sql.session import SqlSession
from .tables import TableMetadata
from .window import SECOND, Window, enclose_windows, get_time_ms, to_datetime
from .writers import SliceResult
from .writers.append.inventory import format_partitions

logger = logging.getLogger(__name__)

MAX_LOGGED_SLICES = 48
_MAIN_COUNTS = ("read", "written", "rejected", "skipped")


class WindowResult(Protocol):
    """What a catch-up or a first load needs of the result of one table, or of a routed task."""

    @property
    def table(self) -> TableMetadata: ...

    @property
    def ledger(self) -> Ledger: ...

    @property
    def plan(self) -> LoadPlan: ...

    def merge_results(self, others: Sequence[Any]) -> Self: ...


type LoadWindow[R] = Callable[[LoadConfig, Window, KafkaReader, SqlSession], R]


@dataclass(frozen=True)
class LoadResult:
    """
    :param slices: every slice that the window overlaps, whichever run wrote it
    :param lag: how far the table is behind Kafka
    """

    pipeline: Pipeline
    ledger: Ledger
    window: Window
    plan: LoadPlan
    slices: Sequence[SliceResult]
    readiness: Readiness
    lag: Mapping[str, int]
    finished_ns: int = field(default_factory=time.monotonic_ns, kw_only=True)

    @property
    def table(self) -> TableMetadata:
        return self.pipeline.table

    @property
    def metrics(self) -> dict[str, int]:
        """The counts of the slices that this run wrote."""
        entries = [result.entry for result in self.slices if not result.skip_reason]
        record_count = sum(entry.counts.record_count for entry in entries if entry.counts)
        return sum_counts(entries) | {"estimated_bytes": record_count * self.pipeline.record_bytes}

    def merge_results(self, others: Sequence[LoadResult]) -> LoadResult:
        """Add the slices of other windows that the same run loaded."""
        loads = [*others, self]
        return replace(
            self,
            ledger=max(loads, key=lambda load: load.finished_ns).ledger,  # it has the newest state
            window=enclose_windows(load.window for load in loads),
            plan=replace(self.plan, skipped=[skipped for load in loads for skipped in load.plan.skipped]),
            slices=[result for load in loads for result in load.slices],
        )

    def to_dict(self) -> dict[str, Any]:
        """Build the operator's return value."""
        entries = sorted((result.entry for result in self.slices), key=lambda entry: entry.window)
        partitions = dict.fromkeys(partition for entry in entries for partition in entry.partitions if partition)
        counts = [entry.counts for entry in entries if entry.counts]
        has_messages = any(slice_counts.messages is not None for slice_counts in counts)
        return {
            "window": self.window.to_dict(),
            "watermark": format_watermark(self.ledger),
            "offsets": format_offsets(entries),
            "partitions": list(map(self.table.format_partition, partitions)),
            "skipped_partitions": format_skipped_partitions(self.table, self.plan),
            **sum_counts(entries),
            **({"messages_read": sum(slice_counts.record_count for slice_counts in counts)} if has_messages else {}),
            "rows_added": self.metrics["rows_written"],
            **self.readiness.to_dict(),
            **self.pipeline.unmatched_names,
        }

    def to_asset_extra(self) -> dict[str, Any]:
        """Build the asset event's `extra`. Slices are loaded whole, so they may cover more than the window."""
        window = enclose_windows([self.window, *(result.entry.window for result in self.slices)])
        prefixes = ("rows_", "partitions", "skipped_partitions")
        return {
            "table": str(self.table.name),
            "topics": list(self.pipeline.config.topics),
            **window.to_dict(),
            **{key: value for key, value in self.to_dict().items() if key.startswith(prefixes)},
        }


def measure_lag(ledger: Ledger, plan: LoadPlan) -> dict[str, int]:
    """Compare Kafka with the table's newest slice instead of the window, so that a backfill triggers no alert."""
    view, watermarks = ledger.get_cached_state(), plan.retention.watermarks
    watermarks = {topic: offsets for topic, offsets in watermarks.items() if not offsets.is_deleted}
    with suppress(LoadError):
        if loaded_until := {topic: end_ms for topic in watermarks if (end_ms := get_loaded_until(view.state, topic))}:
            return {
                "lag_offsets": sum(count_lag_offsets(view, watermarks[topic]) for topic in loaded_until),
                "lag_seconds": max(get_time_ms() - min(loaded_until.values()), 0) // SECOND,
            }
    return {}


def measure_watermark(ledger: Ledger) -> dict[str, int]:
    """Return the gauges of the table's watermark. Unlike `lag_seconds`, they show a gap."""
    if (watermark_ms := get_table_watermark(ledger.cached_state)) is None:
        return {}
    return {
        "watermark": watermark_ms // SECOND,
        "watermark_lag_seconds": max(get_time_ms() - watermark_ms, 0) // SECOND,
    }


def format_watermark(ledger: Ledger) -> str | None:
    watermark_ms = get_table_watermark(ledger.cached_state)
    return None if watermark_ms is None else to_datetime(watermark_ms).isoformat()


def format_offsets(entries: Sequence[SliceEntry]) -> dict[str, dict[str, list[int]]]:
    """Return the start offset and the exclusive end offset of `entries`, by topic and Kafka partition."""
    return {
        merged.topic: {str(partition): [merged.start[partition], end] for partition, end in enumerate(merged.end)}
        for merged in merge_offset_ranges(entries)
    }


def format_skipped_partitions(table: TableMetadata, plan: LoadPlan) -> list[str]:
    return list(dict.fromkeys(table.format_partition(skipped.partition) for skipped in plan.skipped))


def log_plan(table: TableMetadata, window: Window, plan: LoadPlan) -> None:
    topics = format_list(plan.entries[0].topics) if plan.entries else "nothing"
    offsets = format_count(sum(entry.offset_count for entry in plan.entries), "offset")
    logger.info(
        "Plan for %s: %s into %s, %s in %s.",
        window,
        topics,
        table.name,
        offsets,
        format_count(len(plan.entries), "slice"),
    )
    for entry in plan.entries[:MAX_LOGGED_SLICES]:
        partition = "dynamic partitions" if entry.is_dynamic else table.format_partition(entry.partition)
        mode = "upsert" if plan.is_upsert else "overwrite" if entry.is_overwrite else "append"
        offsets = format_count(entry.offset_count, "offset")
        logger.info("  %s -> %s (%s, %s): %s", entry.window, partition, mode, entry.status.name.lower(), offsets)
    for skipped in plan.skipped[:MAX_LOGGED_SLICES]:
        logger.info(
            "  %s is skipped: %s has a previous writer's rows.",
            skipped.window,
            table.format_partition(skipped.partition),
        )


def log_slice_result(table: TableMetadata, result: SliceResult) -> None:
    entry, counts = result.entry, result.entry.counts or RecordCounts()
    partitions = format_partitions(table, [entry])
    if result.skip_reason:
        rows = format_count(counts.written, "row")
        logger.info("Added nothing to %s for %s: %s (%s).", partitions, entry.window, result.skip_reason, rows)
    else:
        summary = ", ".join(
            f"{count:,} {name}" for name, count in asdict(counts).items() if count or name in _MAIN_COUNTS
        )
        logger.info("Loaded %s into %s: %s.", entry.window, partitions, summary)


def sum_counts(entries: Iterable[SliceEntry]) -> dict[str, int]:
    counts = [entry.counts for entry in entries if entry.counts]
    return {
        f"rows_{name}": sum(getattr(slice_counts, name) for slice_counts in counts)
        for name in (*_MAIN_COUNTS, "duplicate", "late")
    }
