"""Emits the asset events of complete partitions, and looks up whether Airflow has recorded those of other tries."""

import logging
import uuid
from collections.abc import Sequence
from typing import Any

from airflow.sdk import Asset
from airflow.sdk.execution_time.context import InletEventsAccessor

from ..assets import is_partition_asset, partition_asset
from ..core.errors import format_list
from ..core.ledger.completeness_state import Announcement, TaskInstanceKey
from ..core.planning.announcements import Delivery, PartitionEvent
from ..core.sql.template import TableName

logger = logging.getLogger(__name__)

_ID_KEY = "announcement_id"
_FAILED_STATES = ("failed", "upstream_failed", "skipped", "removed")


class AirflowEventSink:
    """The `EventSink` of one try of the task instance `ti`."""

    def __init__(self, ti: Any, lindorm_conn_id: str) -> None:
        self._ti, self._conn_id = ti, lindorm_conn_id
        self.id = uuid.uuid4().hex
        map_index = -1 if ti.map_index is None else ti.map_index
        self.task_instance = TaskInstanceKey(ti.dag_id, ti.task_id, ti.run_id, map_index)
        self._deliveries: dict[tuple[TableName, str], Delivery] = {}
        self._events: dict[tuple[TableName, ...], Sequence[PartitionEvent]] = {}

    @property
    def is_retry(self) -> bool:
        return bool(self._ti.try_number > 1)

    def get_delivery(self, names: tuple[TableName, ...], announcement: Announcement) -> Delivery:
        if (key := (names[-1], announcement.id)) not in self._deliveries:
            self._deliveries[key] = self._fetch_delivery(names, announcement)
        return self._deliveries[key]

    def set_events(self, names: tuple[TableName, ...], events: Sequence[PartitionEvent]) -> None:
        self._events[names] = events

    def emit_events(self, outlet_events: Any, outlets: Sequence[Any]) -> list[Any]:
        """Return the task's new outlets. Airflow would send an event for an outlet that has no partitions too."""
        assets: list[Asset] = []
        for names, events in self._events.items():
            if not events:
                continue
            keys = [event.key for event in events]
            logger.info("Announcing the complete partitions of %s that start at %s.", names[-1], format_list(keys))
            # All events of one asset share their extra.
            revisions = [event.key for event in events if event.is_revision]
            for asset in self._list_assets(names):
                outlet_events[asset].add_partitions(keys)
                outlet_events[asset].extra = {"table": str(names[-1]), "revisions": revisions, _ID_KEY: self.id}
                assets.append(asset)
        return [*(outlet for outlet in outlets if not is_partition_asset(outlet)), *assets]

    def _fetch_delivery(self, names: tuple[TableName, ...], announcement: Announcement) -> Delivery:
        is_earlier_try = announcement.task_instance == self.task_instance
        try:
            # The state is read first: if the task succeeds between the two requests, the second finds its events.
            state = "failed" if is_earlier_try else self._fetch_state(announcement.task_instance)
            if state == "success" or any(self._has_event(asset, announcement) for asset in self._list_assets(names)):
                return Delivery.RECORDED
        except Exception:
            logger.warning("Could not look up the asset events of %s.", announcement.task_instance, exc_info=True)
            state = "failed" if is_earlier_try else None  # no later run would emit those of a task that succeeds
        return Delivery.FAILED if state in _FAILED_STATES else Delivery.PENDING

    def _fetch_state(self, key: TaskInstanceKey) -> str | None:
        states = self._ti.get_task_states(key.dag_id, key.map_index, [key.task_id], run_ids=[key.run_id])
        return next(iter(states.get(key.run_id, {}).values()), "removed")

    def _has_event(self, asset: Asset, announcement: Announcement) -> bool:
        # context["inlet_events"] has only the task's inlets.
        return bool(InletEventsAccessor(asset.name, asset.uri).extra(_ID_KEY, announcement.id).limit(1))

    def _list_assets(self, names: Sequence[TableName]) -> list[Asset]:
        return list({(asset := partition_asset(name.sql, self._conn_id)).uri: asset for name in names}.values())
