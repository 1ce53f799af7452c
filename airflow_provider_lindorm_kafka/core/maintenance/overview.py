"""The watermark, the lag and the remaining retention time of every table that has a ledger."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ..errors import ConnectionUnavailableError, LoadError, ServiceUnavailableError, TableNotFoundError
from ..planning.completeness import get_table_watermark
from ..routing.idle import add_idle_time
from ..window import SECOND, get_time_ms, to_datetime
from .context import TableContext
from .ledger_listing import ListedLedger
from .status import TopicStatus, list_topic_statuses


@dataclass(frozen=True)
class TableOverview:
    """:param routed_tables: for a routing table, the tables or the template of its task"""

    name: str
    watermark_ms: int | None = None
    topics: list[TopicStatus] = field(default_factory=list)
    routed_tables: tuple[str, ...] = ()
    error: LoadError | None = None

    def to_dict(self) -> dict[str, Any]:
        """The lag and the remaining retention time are those of the worst topic."""
        topics = [topic.to_dict() for topic in self.topics]
        error = self.error or next((topic.error for topic in self.topics if topic.error), None)
        is_near_retention = any(topic.is_near_retention for topic in self.topics)

        def list_values(key: str) -> list[int]:
            return [topic[key] for topic in topics if topic[key] is not None]

        return {
            "table": self.name,
            **({"routed_tables": list(self.routed_tables)} if self.routed_tables else {}),
            "ok": not (error or is_near_retention),
            "watermark": self.watermark_ms and to_datetime(self.watermark_ms).isoformat(),
            "watermark_lag_seconds": self.watermark_ms and max(get_time_ms() - self.watermark_ms, 0) // SECOND,
            "lag_seconds": max(list_values("lag_seconds"), default=None),
            "lag_offsets": sum(offsets) if (offsets := list_values("lag_offsets")) else None,
            "retention_left_seconds": min(list_values("retention_left_seconds"), default=None),
            "near_retention": is_near_retention,
            "trouble": {"cause": error.cause, "remedy": error.remediation} if error else None,
        }


def list_overviews(
    ledgers: Iterable[ListedLedger], open_table: Callable[[str], TableContext]
) -> tuple[list[TableOverview], list[str]]:
    """Return the tables by name, and the ledgers whose table was not found. One table's error affects no other."""
    tables: dict[str, TableOverview] = {}
    unmatched = []
    for ledger in ledgers:
        name, overview = str(ledger.table), None
        try:
            # A table that was created again has another ledger.
            if (
                ledger.table
                and (context := open_table(ledger.table.sql)).ledger.name.parts[-1] == ledger.name.parts[-1]
            ):
                overview = _get_overview(name, context)
        except TableNotFoundError:
            pass
        except ConnectionUnavailableError, ServiceUnavailableError:
            raise
        except LoadError as error:
            overview = TableOverview(name, error=error)
        if overview:
            tables[name] = overview
        else:
            unmatched.append(str(ledger.name))
    return [tables[name] for name in sorted(tables)], unmatched


def _get_overview(name: str, context: TableContext) -> TableOverview:
    view = context.ledger.read_state()
    watermark_ms = get_table_watermark(add_idle_time(view, context.read_routing_ledger))
    return TableOverview(name, watermark_ms, list_topic_statuses(context, view), view.state.routed_tables)
