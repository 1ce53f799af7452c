"""The ledger's stored state. `codec.STORED_NAMES` maps these fields to the stored format."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from ..kafka.reader import OffsetRange, PartitionOffsets
from ..partitioning import Partitioning
from ..tables import PartitionValues
from ..task_settings import TaskSettings
from ..window import HOUR, MINUTE, FirstLoad, Window, get_time_ms
from .column_history import ColumnHistory
from .completeness_state import CompletenessState
from .upsert_state import Truncation, UpsertState

HEARTBEAT_INTERVAL_MS = MINUTE
HEARTBEAT_TIMEOUT_MS = 5 * MINUTE  # without a heartbeat for this long, a run is reported as failed
RUN_TIMEOUT_MS = HOUR  # until then it may only be paused, so a step that it could corrupt still waits

type SliceKey = tuple[tuple[str, ...], Window]


class SliceStatus(Enum):
    """The states of a slice. The methods of `Ledger` are the transitions.

    overwrite, upsert:  REGISTERED --commit_slices--> COMMITTED
    append:             REGISTERED --register_batch--> STAGED --commit_batch--> COMMITTED
    repair:             STAGED or COMMITTED --invalidate_batch--> INVALIDATED --remove_batch--> REGISTERED
    reload:             COMMITTED --replace_batches--> STAGED, and on Iceberg back by restore_batches
    """

    REGISTERED = auto()
    """The offsets and the partition are fixed."""
    STAGED = auto()
    """One staged batch is the slice's rows. Any run can publish it."""
    INVALIDATED = auto()
    """Files of the batch were lost or duplicated, so the rest must be deleted."""
    COMMITTED = auto()
    """The rows are in the table, and their counts are reconciled."""


@dataclass(frozen=True)
class RecordCounts:
    """The field names are also the `rows_*` keys of the operator's result."""

    read: int = 0
    written: int = 0
    rejected: int = 0
    skipped: int = 0
    late: int = 0
    """The written rows whose event time is before their slice."""
    messages: int | None = None
    """The Kafka record count of a change log, or of records that hold several rows. The other counts are of rows."""
    duplicate: int = 0

    @property
    def record_count(self) -> int:
        """The number of Kafka records that were read, in any format."""
        return self.read if self.messages is None else self.messages


@dataclass(frozen=True)
class FileSegment:
    """The adjacent rows that one batch has in a compacted file. `size_bytes` is that of the whole file."""

    partition: PartitionValues
    name: str
    size_bytes: int
    first_row: int
    row_count: int


@dataclass(frozen=True)
class StagedBatch:
    """The staged files, or the staged Iceberg snapshot, of an appended slice."""

    id: str
    counts: RecordCounts
    partitions: tuple[PartitionValues, ...] = ()
    """The partitions in which a dynamically partitioned slice has rows."""
    directory: str = ""
    job_ids: tuple[str, ...] = ()
    """The ids of the Spark jobs that wrote the files. Each file's name contains one.

    On Iceberg, the WAP ids of the replays that have added rows.
    """
    file_count: int = 0
    size_bytes: int = 0
    modified_ms: int = 0
    snapshot_id: int | None = None
    parent_snapshot_id: int | None = None
    is_invalidated: bool = False
    shared_row_count: int | None = None
    """The slices of an Iceberg reload share one snapshot. This counts its rows in this slice's partitions."""
    previous: PreviousBatch | None = None
    """What the slice returns to if that snapshot cannot be published."""
    is_published: bool = False
    """That snapshot was published. The slice may be committed only after the snapshot has expired."""
    restore_count: int = 0
    """How often the slice has returned to this batch, so that a run that inspected it meanwhile sees a change."""
    segments: tuple[FileSegment, ...] = ()
    """Its rows in compacted files. `file_count` and `size_bytes` count those files instead of the replaced ones."""

    @property
    def is_empty(self) -> bool:
        return not self.file_count and (self.snapshot_id is None or not self.counts.written)

    @property
    def file_labels(self) -> tuple[str, ...]:
        """What identifies its files: a part of their names or, on Iceberg, their snapshot's WAP id."""
        if self.snapshot_id is not None:
            return (self.id, *self.job_ids)
        return (*self.job_ids, *dict.fromkeys(segment.name for segment in self.segments))


@dataclass(frozen=True)
class PreviousBatch:
    batch: StagedBatch
    mapping_hash: str
    columns_hash: str


@dataclass(frozen=True)
class Replay:
    """An unfinished load of a committed slice's quarantined records. Any run can finish it."""

    id: str
    """Names the staging table of the records that remain bad."""
    counts: RecordCounts
    """The slice's counts afterwards."""
    rejected_counts: dict[str, int] = field(hash=False)
    """The rows of that table, by topic."""
    batch: StagedBatch | None = None
    """The rows to add. None if there are none, or if an upsert has merged them."""
    is_committed: bool = False
    """Those rows are in the table, and only the quarantine remains to be replaced."""


@dataclass(frozen=True)
class SliceEntry:
    """The ledger's record of a slice."""

    window: Window
    offset_ranges: tuple[OffsetRange, ...]
    partition: PartitionValues
    is_overwrite: bool
    run: str
    mapping_hash: str = ""
    batch: StagedBatch | None = None
    counts: RecordCounts | None = None
    """Storing these is the commit."""
    task: str = ""
    """The DAG and task that overwrite the partition."""
    is_dynamic: bool = False
    """Each record determines its partition, so `partition` is empty and the batch lists the partitions."""
    started_ms: int = 0
    """When a run last started to load it. 0 after that run has failed."""
    heartbeat_ms: int = 0
    """When a run that takes longer than HEARTBEAT_INTERVAL_MS last reported that it is alive."""
    has_untracked_rows: bool = False
    """Its partitions may also have rows from an external writer."""
    superseded_files: tuple[tuple[PartitionValues, str], ...] = ()
    """The files that a reload must delete before it publishes `batch`."""
    columns_hash: str = ""
    """The hash of the table's columns when the slice was last written."""
    missing_rows: int = 0
    """The rows that the last comparison with Kafka did not find, after an external writer rewrote the files."""
    content_hash: str = ""
    """Identifies the files of an overwritten slice, and the inputs that `mapping_hash` omits."""
    replay: Replay | None = None
    replay_count: int = 0
    """How many replays were registered, so that a concurrent re-run sees that one has added rows."""
    routes: dict[str, tuple[int, int]] = field(default_factory=dict, hash=False)
    """In a routing table's ledger, the row count and the record count of each value of `route_by`."""
    failed_tables: dict[str, str] = field(default_factory=dict, hash=False)
    """In a routing table's ledger, the class and code of each error of the slice's last run."""

    @property
    def status(self) -> SliceStatus:
        if self.counts:
            return SliceStatus.COMMITTED
        if self.batch:
            return SliceStatus.INVALIDATED if self.batch.is_invalidated else SliceStatus.STAGED
        return SliceStatus.REGISTERED

    @property
    def is_committed(self) -> bool:
        return self.status is SliceStatus.COMMITTED

    @property
    def last_active_ms(self) -> int:
        return max(self.started_ms, self.heartbeat_ms)

    @property
    def may_be_running(self) -> bool:
        return not self.is_committed and get_time_ms() - self.last_active_ms < HEARTBEAT_TIMEOUT_MS

    @property
    def may_be_paused(self) -> bool:
        """Like `may_be_running`, but also true for a run that has stalled and could still write."""
        return not self.is_committed and get_time_ms() - self.last_active_ms < RUN_TIMEOUT_MS

    @property
    def partitions(self) -> tuple[PartitionValues, ...]:
        if not self.is_dynamic:
            return (self.partition,)
        if self.batch and self.replay and self.replay.batch:
            return tuple(sorted({*self.batch.partitions, *self.replay.batch.partitions}))
        return self.batch.partitions if self.batch else ()

    @property
    def topics(self) -> tuple[str, ...]:
        return tuple(offset_range.topic for offset_range in self.offset_ranges)

    @property
    def key(self) -> SliceKey:
        return self.topics, self.window

    @property
    def immutable_fields(self) -> tuple[object, ...]:
        """After a reset, an entry can have the same key and other values of these."""
        return self.window, self.offset_ranges, self.partition, self.is_overwrite, self.is_dynamic

    @property
    def offset_count(self) -> int:
        return sum(offset_range.offset_count for offset_range in self.offset_ranges)

    def get_range(self, topic: str) -> OffsetRange:
        return self.offset_ranges[self.topics.index(topic)]


@dataclass(frozen=True)
class PartitionSwap:
    """A replacement of the files in `partitions` by those of `batches`. Any run can finish it."""

    id: str
    partitions: tuple[PartitionValues, ...]
    batches: tuple[StagedBatch, ...] = ()
    superseded_files: tuple[tuple[PartitionValues, str], ...] | None = None
    """The files to delete. None stands for all other files."""
    is_quarantine: bool = False
    snapshot_job_ids: tuple[str, ...] = ()
    """The Spark jobs that have copied the old rows, which tells their files from an external writer's."""
    is_upsert: bool = False
    is_compaction: bool = False
    is_tentative: bool = False
    """The compaction is neither committed nor aborted, so no file may be deleted."""

    @property
    def is_exclusive(self) -> bool:
        """True for an overwrite, and False for an upsert or a reload of appended slices."""
        return self.superseded_files is None

    @property
    def is_reload(self) -> bool:
        """If so, the append writer drops the staging tables and updates the statistics."""
        return not (self.is_exclusive or self.is_upsert)


@dataclass(frozen=True)
class TableGrowth:
    """The non-empty batches since the last check for small files, and the bytes of all batches."""

    batch_count: int = 0
    size_bytes: int = 0
    total_bytes: int = 0

    def add_batch(self, batch: StagedBatch) -> TableGrowth:
        size = batch.size_bytes
        return TableGrowth(self.batch_count + (not batch.is_empty), self.size_bytes + size, self.total_bytes + size)


@dataclass(frozen=True)
class Lease:
    """See `LeasedSession`."""

    run_id: str
    acquired_ms: int


@dataclass(frozen=True)
class Cutover:
    """Boundary offsets that a user has set. They apply to `time_ms` and to every earlier time.

    An adoption (`lindorm-kafka adopt` or `cutover`) continues where a previous writer or topic stopped. A restart
    (`reset --topic`) follows a re-created topic. `reset` without a topic discards the state: see `ResetRecord`.
    """

    time_ms: int
    boundary_offsets: PartitionOffsets
    author: str
    created_ms: int
    until_ms: int = 0
    """The previous writer's rows are expected in the partitions of earlier times."""


@dataclass(frozen=True)
class TopicState:
    identity: dict[str, Any]
    max_offsets: PartitionOffsets
    partitioning: Partitioning | None = None
    """That of the latest slice."""
    adoption: Cutover | None = None
    """A previous writer loaded the records before it."""
    restart: Cutover | None = None
    """The slices before it belong to an earlier topic of this name."""
    settings: TaskSettings | None = None
    is_retired: bool = False
    """The topic no longer feeds the table, so the time after its newest slice is not a gap."""
    successor: str = ""
    """The topic that replaced it at a cutover."""

    @property
    def cutover_point(self) -> Cutover | None:
        return max(filter(None, (self.adoption, self.restart)), key=lambda cutover: cutover.created_ms, default=None)


@dataclass(frozen=True)
class AcceptedLoss:
    """A user's permission to load the slices in `window` without the offsets before `log_start_offsets`."""

    window: Window
    offsets: OffsetRange
    log_start_offsets: PartitionOffsets
    author: str
    created_ms: int
    reason: str


@dataclass(frozen=True)
class ResetRecord:
    """The table had rows when its ledger was reset. They belong to the time before `until_ms`."""

    until_ms: int
    partitionings: tuple[Partitioning, ...] = ()


@dataclass(frozen=True)
class SnapshotState:
    """The state of a table that is loaded with mode="snapshot". Its first partition starts at `start_ms`."""

    start_ms: int
    is_seeded: bool = False
    """That partition is a copy of one that the user has filled, instead of an empty table."""
    truncations: tuple[Truncation, ...] = ()
    """Those of earlier partitions, which a later one can replace in `UpsertState`."""
    copies: tuple[PartitionValues, ...] = ()
    """The partitions that were written without a slice, because the table's route had no records."""


@dataclass(frozen=True)
class PageIndex:
    """The index of a page: older entries, which are stored separately and never change."""

    id: str
    extents: dict[str, Window]
    """For each topic, from the first entry's start to the last one's end."""
    min_partition: PartitionValues
    max_partition: PartitionValues
    """The bounds are per column."""
    gaps: dict[str, tuple[Window, ...]] = field(default_factory=dict)
    """The parts of `extents` that no committed entry of this page covers."""


@dataclass(frozen=True)
class LedgerState:
    """One version of a ledger: a snapshot of every slice's offsets and status.

    An entry here overrides that in a page, and a later page overrides an earlier one.
    """

    topics: dict[str, TopicState] = field(default_factory=dict)
    pages: tuple[PageIndex, ...] = ()
    entries: tuple[SliceEntry, ...] = ()
    """In order of their last change."""
    added_columns: tuple[tuple[str, str], ...] = ()
    """The names and types of the columns that schema evolution has added, in order."""
    input_columns: tuple[tuple[str, str], ...] = ()
    """The names and types of the columns that were inferred for `kafka_rows`, which `select` need not return."""
    upsert: UpsertState | None = None
    column_history: ColumnHistory = field(default_factory=ColumnHistory)
    snapshots: SnapshotState | None = None
    completeness: CompletenessState = field(default_factory=CompletenessState)
    overwrite_column_count: int = 0
    """The number of partition columns of the latest overwritten slice."""
    losses: tuple[AcceptedLoss, ...] = ()
    reset: ResetRecord | None = None
    schema_ids: dict[str, int] = field(default_factory=dict)
    """The pinned registry id for each hash of a `schema` with which framed records are read."""
    quarantine: tuple[str, ...] = ()
    """The name parts of the quarantine table, by which it is found after the table is renamed."""
    swaps: tuple[PartitionSwap, ...] = ()
    growth: TableGrowth = TableGrowth()
    leases: dict[str, Lease] = field(default_factory=dict)
    """By the id of the batch, swap or upsert table that each protects."""
    first_loads: tuple[FirstLoad, ...] = ()
    """One for each list or pattern of topics that was loaded with start="earliest"."""
    routed_tables: tuple[str, ...] = ()
    """In a routing table's ledger, the tables and the template that the task's `table` names."""
    loaded_tables: tuple[str, ...] = ()
    """The tables that the task has loaded, including those that a template has named."""
    included_tables: tuple[str, ...] = ()
    """In the ledger of a sync's routing table, its `include`."""
    source_tables: tuple[str, ...] = ()
    """The source tables that have had rows in that sync."""
    deferred_slices: tuple[SliceEntry, ...] = ()
    """Its slices that the source tables in their `routes` must load once they have a table."""
    sources: dict[str, str] = field(default_factory=dict)
    matched_tables: tuple[str, ...] = ()
    """Like the fields of `UpsertState`, for a change log that is appended."""

    def find_swap(
        self, partitions: Collection[PartitionValues], *, is_quarantine: bool = False
    ) -> PartitionSwap | None:
        """Return an unfinished swap of any of `partitions`. Each partition has at most one."""
        swaps = (swap for swap in self.swaps if swap.is_quarantine == is_quarantine)
        return next((swap for swap in swaps if not set(swap.partitions).isdisjoint(partitions)), None)

    def get_swap(self, swap_id: str) -> PartitionSwap | None:
        return next((swap for swap in self.swaps if swap.id == swap_id), None)

    def find_first_load(self, topics: Collection[str]) -> FirstLoad | None:
        return next((load for load in self.first_loads if not load.offsets.keys().isdisjoint(topics)), None)

    def find_pattern(self, topic: str) -> str | None:
        """Return the `topic_pattern` that last loaded `topic` or, if it has no settings yet, one that matches it."""
        if (stored := self.topics.get(topic)) and stored.settings:
            return stored.settings.topic_pattern
        patterns = (other.settings.topic_pattern for other in self.topics.values() if other.settings)
        return next((pattern for pattern in patterns if pattern and re.fullmatch(pattern, topic)), None)

    def list_matching_topics(self, pattern: str | None) -> list[str]:
        return sorted(topic for topic in self.topics if re.fullmatch(pattern, topic)) if pattern else []

    def list_peers(self, topic: str) -> list[str]:
        """Return the topics of the pattern that loads `topic`, or else only `topic`."""
        return self.list_matching_topics(self.find_pattern(topic)) or [topic]

    def list_extents(self, *topics: str) -> list[Window]:
        """Return the window of each page and each recent entry."""
        names = set(topics)
        paged = [page.extents[topic] for page in self.pages for topic in names & page.extents.keys()]
        return paged + [entry.window for entry in self.entries if not names.isdisjoint(entry.topics)]

    def get_extent(self, *topics: str) -> Window | None:
        """Return the time from the adoption or the first slice to the end of the last slice."""
        adoptions = [Window(adoption.time_ms, adoption.time_ms) for adoption in self.list_adoptions(topics)]
        if not (extents := self.list_extents(*topics) + adoptions):
            return None
        return Window(min(extent.start_ms for extent in extents), max(extent.end_ms for extent in extents))

    def list_adoptions(self, topics: Iterable[str]) -> list[Cutover]:
        return [adoption for topic in topics if topic in self.topics and (adoption := self.topics[topic].adoption)]

    def get_adoption_time(self, topics: Sequence[str]) -> int:
        """Return the time before which a previous writer loaded all of `topics`, or 0.

        A topic that has joined a pattern since had no previous writer.
        """
        if not all(self.list_adoptions([topic]) or self.find_pattern(topic) for topic in topics):
            return 0
        return min((adoption.time_ms for adoption in self.list_adoptions(topics)), default=0)
