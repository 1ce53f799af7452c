"""What the ledger stores to announce each complete partition exactly once."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..tables import PartitionValues
from ..window import Window


class TaskInstanceKey(NamedTuple):
    dag_id: str
    task_id: str
    run_id: str
    map_index: int


@dataclass(frozen=True)
class Announcement:
    """The partition events that one try of a task emits if it succeeds. It is stored until Airflow has them.

    :param id: identifies that try
    :param windows: the time of the partitions
    :param revised: the part of `windows` that was announced before
    """

    id: str
    task_instance: TaskInstanceKey
    windows: tuple[Window, ...]
    revised: tuple[Window, ...] = ()


@dataclass(frozen=True)
class CompletenessState:
    """Each tuple of windows is merged, so a table without gaps stores one."""

    exempt: dict[str, tuple[Window, ...]] = field(default_factory=dict)
    """For each topic, the time that needs no slice, such as that of skipped partitions."""
    changed: tuple[Window, ...] = ()
    """The time whose rows have changed since its last announcement."""
    changed_partitions: tuple[PartitionValues, ...] = ()
    """Such partitions of dynamic slices. Only a load has the layout that converts them to `changed`."""
    announced: tuple[Window, ...] = ()
    announcements: tuple[Announcement, ...] = ()
