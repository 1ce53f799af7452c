"""A ledger in memory, with a model of Airflow's task states and asset events. Windows are hours since MIDNIGHT."""

import itertools
from dataclasses import replace
from datetime import UTC

from airflow_provider_lindorm_kafka.core.kafka.reader import OffsetRange
from airflow_provider_lindorm_kafka.core.ledger import LedgerState, LedgerView, RecordCounts, SliceEntry, StagedBatch
from airflow_provider_lindorm_kafka.core.ledger.codec import decode_state, encode_state
from airflow_provider_lindorm_kafka.core.ledger.completeness_state import TaskInstanceKey
from airflow_provider_lindorm_kafka.core.ledger.paging import page_out_entries
from airflow_provider_lindorm_kafka.core.planning.announcements import Announcer, Delivery
from airflow_provider_lindorm_kafka.core.planning.layout import PartitionLayout
from airflow_provider_lindorm_kafka.core.sql.template import TableName
from airflow_provider_lindorm_kafka.core.sql.types import STRING, Column
from airflow_provider_lindorm_kafka.core.window import HOUR, Window, parse_timestamp
from tests.support.topics import make_time

TABLE = TableName.parse("ods.orders")
MIDNIGHT_MS = parse_timestamp("", make_time(0))


def to_ms(hour):
    return MIDNIGHT_MS + int(hour * HOUR)


def make_window(start, end=None):
    return Window(to_ms(start), to_ms(start + 1 if end is None else end))


class MemoryTable:
    """`events` are the keys and revision flags that successful tries have emitted."""

    def __init__(self, partition, timezone=UTC):
        self.timezone = timezone
        self.layout = PartitionLayout(TABLE, [Column(name, STRING) for name in partition], partition, timezone)
        self.state, self.pages, self.update_count = LedgerState(), {}, 0
        self.events, self.deliveries, self.try_ids = [], {}, itertools.count()

    @property
    def view(self):
        return LedgerView(self.state, self.pages.__getitem__)

    def write_page(self, entries):
        self.pages[page_id := str(len(self.pages))] = entries
        return page_id

    def update_topic(self, topic, **changes):
        topics = self.state.topics | {topic: replace(self.state.topics[topic], **changes)}
        self.state = replace(self.state, topics=topics)

    def load(self, start, end=None, *, partitions=(), row_count=1, **options):
        """Run one try to its success, and return its events."""
        run = MemoryRun(self, start, end, **options)
        run.register()
        run.commit(partitions, row_count)
        return run.succeed()


class MemoryRun:
    """One try. It is both the `Ledger` and the `EventSink` of its `Announcer`."""

    def __init__(self, table, start, end=None, *, topics=("a",), is_command=False, skipped=(), **options):
        self.table, self.id, self.events = table, str(next(table.try_ids)), []
        self.task_instance = TaskInstanceKey("dag", "+".join(topics), str(start), -1)
        window = make_window(start, end)
        self.entry = SliceEntry(window, tuple(OffsetRange(topic, (0,), (1,)) for topic in topics), (), False, "")
        sink, skipped = None if is_command else self, dict.fromkeys(topics, skipped)
        options = {"find_idle_windows": None} | options
        self.announcer = Announcer((TABLE,), table.layout, table.timezone, window, sink, skipped, **options)
        self.cached_state, self.amend_update = table.state, self.announcer.amend_update

    def register(self):
        identities = {topic: {} for topic in self.entry.topics}
        if not self.table.view.find_overlapping(self.entry.topics, self.entry.window):
            self.update_state(lambda view: view.with_new_entries([self.entry], identities))

    def commit(self, partitions=(), row_count=1, **changes):
        """`partitions` make it a dynamic slice."""
        counts = RecordCounts(row_count, row_count)
        if partitions:
            self.entry = replace(self.entry, is_dynamic=True)
            entries = (self.entry if entry.key == self.entry.key else entry for entry in self.table.state.entries)
            self.table.state = replace(self.table.state, entries=tuple(entries))
            changes["batch"] = StagedBatch(self.id, counts, tuple(partitions))
        self.update_state(lambda view: view.with_updated_entries([replace(self.entry, **{"counts": counts} | changes)]))

    def succeed(self):
        self.announcer.finish_load(self)
        self.table.deliveries[self.id] = Delivery.RECORDED
        self.table.events += self.events
        return self.events

    def fail(self):
        self.table.deliveries[self.id] = Delivery.FAILED

    def get_cached_state(self):
        return replace(self.table.view, state=self.cached_state)

    def update_state(self, transition):
        table = self.table
        if (state := transition(table.view)) != table.state:
            if self.amend_update:
                state = self.amend_update(table.state, replace(table.view, state=state))
            properties = encode_state(LedgerState, page_out_entries(state, table.write_page))
            table.state, table.update_count = decode_state(LedgerState, properties, TABLE), table.update_count + 1
        self.cached_state = table.state

    def get_delivery(self, names, announcement):
        is_earlier_try = announcement.task_instance == self.task_instance
        return self.table.deliveries.get(announcement.id, Delivery.FAILED if is_earlier_try else Delivery.PENDING)

    def set_events(self, names, events):
        self.events = events
