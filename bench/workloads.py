"""The topics to load, and the totals that a table must have afterwards."""

import json
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from confluent_kafka import Producer

from airflow_provider_lindorm_kafka.core.window import HOUR, MINUTE
from airflow_provider_lindorm_kafka.local import LocalStack
from airflow_provider_lindorm_kafka.local.topics import Broker

from .datasets import START_MS, Dataset


@dataclass(frozen=True)
class Workload:
    dataset: Dataset
    record_count: int
    partition_count: int
    hours: int = 1
    is_skewed: bool = False
    """90% of the records go to one partition."""
    bad_record_interval: int = 0

    @cached_property
    def topic(self) -> str:
        numbers = (self.record_count, self.partition_count, self.hours, int(self.is_skewed), self.bad_record_interval)
        return "-".join((self.dataset.name, *map(str, numbers)))

    @property
    def end_ms(self) -> int:
        return START_MS + self.hours * HOUR

    def prepare_topic(self, stack: LocalStack) -> tuple[int, int]:
        """Fill the topic unless the stack has it. Return the count of valid records and the sum of `sum_column`."""
        totals_path = Path(stack.folder, f"{self.topic}.json")
        if not totals_path.exists():
            totals_path.write_text(json.dumps(self._fill_topic(Broker(stack.bootstrap_servers))))
        count, total = json.loads(totals_path.read_text())
        return count, total

    def _fill_topic(self, broker: Broker) -> tuple[int, int]:
        broker.create_topic(self.topic, self.partition_count)
        producer = Producer(broker.config | {"enable.idempotence": True, "linger.ms": 20})
        records = self.dataset.generate_records()
        for partition in range(self.partition_count):  # a production topic also has records before the window
            producer.produce(
                self.topic, self.dataset.encode(next(records)), partition=partition, timestamp=START_MS - MINUTE
            )
        count = total = 0
        for index, record in enumerate(islice(records, self.record_count)):
            partition = (0 if index % 10 else index // 10) if self.is_skewed else index
            if self.dataset.build_changes:  # the changes of one key share a partition
                partition = record["id"] // 2
            is_bad = self.bad_record_interval and index % self.bad_record_interval == self.bad_record_interval // 2
            producer.produce(
                self.topic,
                self.dataset.encode(record)[: -1 if is_bad else None],
                partition=partition % self.partition_count,
                timestamp=START_MS + index * self.hours * HOUR // self.record_count,
            )
            if not is_bad:
                count, total = count + 1, total + record[self.dataset.sum_column]
            if index % 50_000 == 0:
                producer.flush()
        producer.flush()
        return count, total
