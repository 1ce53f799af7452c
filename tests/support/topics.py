"""Timestamps and topics for tests."""

import time
import uuid
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import NewPartitions, NewTopic, OffsetSpec

from airflow_provider_lindorm_kafka.local.topics import Broker, produce_records

MIDNIGHT = datetime(2023, 4, 25, tzinfo=UTC)


def make_time(hour, minute=0):
    """Return the time `hour` hours and `minute` minutes after MIDNIGHT."""
    return MIDNIGHT + timedelta(hours=hour, minutes=minute)


def to_epoch_ms(timestamp):
    return round(timestamp.timestamp() * 1000)


def make_context(start_hour, end_hour):
    """Build a minimal Airflow context: only the data interval."""
    return {"data_interval_start": make_time(start_hour), "data_interval_end": make_time(end_hour)}


def make_run_context(time, run_type="scheduled", **fields):
    """Build the context of a run that has no data interval. `fields` are further attributes of its `dag_run`."""
    dag_run = SimpleNamespace(run_type=run_type, run_after=time, conf={}, **fields)
    has_logical_date = run_type != "asset_triggered" and "partition_key" not in fields
    dates = dict.fromkeys(("logical_date", "data_interval_start", "data_interval_end"), time)
    return {"dag_run": dag_run, "run_id": f"{run_type}__{time.isoformat()}"} | (dates if has_logical_date else {})


class TopicAdmin(Broker):
    """Create, resize, trim and delete topics, and produce records, optionally in a transaction."""

    def create(self, partitions=1, name=None, **config):
        name = name or f"topic-{uuid.uuid4().hex[:12]}"
        self.create_topic(name, partitions, {key.replace("_", "."): value for key, value in config.items()})
        return name

    def drop(self, topic):
        """Delete `topic` and wait until its name is free. A broker with ZooKeeper frees it asynchronously."""
        self.delete_topic(topic)
        deadline, new_topic = time.monotonic() + 60, NewTopic(topic, 1, replication_factor=1)
        while error := self.admin.create_topics([new_topic], validate_only=True)[topic].exception():
            assert time.monotonic() < deadline, error
            time.sleep(0.05)

    def add_partitions(self, topic, partitions):
        self.admin.create_partitions([NewPartitions(topic, partitions)])[topic].result()
        self.wait_for_leaders(topic, partitions)

    def recreate(self, topic, partitions=1):
        self.drop(topic)
        self.create(partitions, topic)

    def delete_records(self, topic, partition, before_offset):
        self.wait_for_leaders(topic, partition + 1)  # the broker may have just restarted
        for future in self.admin.delete_records([TopicPartition(topic, partition, before_offset)]).values():
            future.result()

    def send(self, topic, records, transaction=None):
        """Produce `records`. `transaction` is None, "commit" or "abort"."""
        if not transaction:
            return super().send(topic, records)
        producer = Producer(self.config | {"transactional.id": uuid.uuid4().hex})
        producer.init_transactions()
        producer.begin_transaction()
        records = list(records)
        produce_records(producer, topic, records)
        end_offsets = {partition: self._get_end_offset(topic, partition) for partition in {row[0] for row in records}}
        getattr(producer, f"{transaction}_transaction")()
        # The broker writes the control records after it has acknowledged the end of the transaction.
        for partition, end_offset in end_offsets.items():
            while self._get_end_offset(topic, partition) <= end_offset:
                time.sleep(0.01)
        return None

    def _get_end_offset(self, topic, partition):
        [future] = self.admin.list_offsets({TopicPartition(topic, partition): OffsetSpec.latest()}).values()
        return future.result().offset


def build_sasl_config(stack):
    """Build the librdkafka configuration for the stack's SASL listener."""
    return {
        "bootstrap.servers": stack.sasl_bootstrap_servers,
        "security.protocol": "SASL_PLAINTEXT",
        "sasl.mechanism": "PLAIN",
        "sasl.username": stack.sasl_username,
        "sasl.password": stack.sasl_password,
    }
