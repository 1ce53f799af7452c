"""What a routed task returns, and the error that names its failed tables."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from textwrap import indent
from typing import Any, Self

from ..errors import LoadError, NonRetryableError, RoutesFailedError, RoutesIncompleteError, format_count, format_list
from ..kafka.readiness import Readiness
from ..ledger import Ledger, SliceEntry
from ..planning.plan import LoadPlan
from ..result import LoadResult, format_offsets, format_watermark, sum_counts
from ..tables import TableMetadata
from ..window import Window, enclose_windows

_MAX_LISTED_ERRORS = 10


@dataclass(frozen=True)
class RoutedRun[T]:
    """`table`, `ledger`, `plan` and `entries` are the routing table's. `results` and `errors` are by table."""

    table: TableMetadata
    ledger: Ledger
    window: Window
    plan: LoadPlan
    entries: Sequence[SliceEntry]
    readiness: Readiness
    metrics: Mapping[str, int]  # of the records that no table got, in the slices that this run has completed
    results: Mapping[str, T]
    errors: Mapping[str, LoadError]


@dataclass(frozen=True)
class RoutedResult(RoutedRun[LoadResult]):
    results: Mapping[str, LoadResult]

    def merge_results(self, others: Sequence[Self]) -> Self:
        """Add the other windows that the same run loaded."""
        loads, results = [*others, self], {}
        for name in dict.fromkeys(name for load in reversed(loads) for name in load.results):
            *earlier, last = (load.results[name] for load in loads if name in load.results)
            results[name] = last.merge_results(earlier)
        return replace(
            self,
            window=enclose_windows(load.window for load in loads),
            entries=sorted((entry for load in loads for entry in load.entries), key=lambda entry: entry.window),
            metrics={name: sum(load.metrics[name] for load in loads) for name in self.metrics},
            results=results,
            errors={name: error for load in loads for name, error in load.errors.items()},
        )

    def to_dict(self) -> dict[str, Any]:
        """Build the operator's return value. The totals count each record once."""
        tables = {name: result.to_dict() for name, result in self.results.items()}
        unrouted = sum_counts(self.entries)
        totals = Counter(unrouted | {"rows_added": 0})
        for table in tables.values():
            totals.update({name: count for name, count in table.items() if name.startswith("rows_")})
        return {
            "window": self.window.to_dict(),
            "watermark": format_watermark(self.ledger),
            "offsets": format_offsets(self.entries),
            **totals,
            "messages_read": sum(entry.counts.record_count for entry in self.entries if entry.counts),
            **self.readiness.to_dict(),
            "routing_table": str(self.table.name),
            "unrouted": {name: unrouted[name] for name in ("rows_read", "rows_rejected", "rows_skipped")},
            "tables": tables,
        }

    def to_asset_extra(self) -> dict[str, Any]:
        totals = {key: value for key, value in self.to_dict().items() if key.startswith("rows_")}
        return {"tables": list(self.results), **self.window.to_dict(), **totals}


def require_no_errors(errors: Mapping[str, LoadError], loaded_tables: Iterable[str] | None) -> None:
    """`loaded_tables` is None after a dry run."""
    if not errors:
        return
    is_permanent = all(isinstance(error, NonRetryableError) for error in errors.values())
    listed = list(errors.items())[:_MAX_LISTED_ERRORS]
    error = (RoutesFailedError if is_permanent else RoutesIncompleteError)(
        f"{format_count(len(errors), 'table')} failed: {format_list(errors, len(errors))}.",
        "\n".join(f"{name}:\n{indent(str(cause), '  ')}" for name, cause in listed),
    )
    if loaded_tables is not None:
        loaded = format_list(name for name in loaded_tables if name not in errors) or "none"
        error.outcome = f"Loaded: {loaded}. Another run loads the rest and duplicates no rows."
    raise error
