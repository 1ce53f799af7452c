"""The rows of the benchmark: a workload, the operator's arguments, and the equivalent hand-written query."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from string.templatelib import Template
from typing import Any

from airflow_provider_lindorm_kafka.core.sql.types import Column, parse_type
from airflow_provider_lindorm_kafka.core.window import HOUR, Window

from .change_datasets import CANAL, DEBEZIUM
from .datasets import CITIES, CLICKS, FLIGHTS, LATE, NESTED, PAYMENTS, START_MS, TEXT, WIDE
from .encodings import AVRO, CSV, IRREGULAR, PROTOBUF
from .workloads import Workload

HOURLY = {"dt": "%Y-%m-%d", "hr": "%H"}


@dataclass(frozen=True)
class Case:
    """
    :param arguments: those of the operator, besides the dataset's
    :param query: the table's rows, from the view `parsed`. By default, that view's rows
    :param fields: the table's columns, if they are not the dataset's
    :param lookback_hours: the first hours of the workload, which precede the window
    :param needs_shuffle: without one, each task of a hand-written job would write to hundreds of partitions
    :param needs_warm_up: False if other rows run the same code
    """

    title: str
    workload: Workload
    arguments: Mapping[str, Any] = field(default_factory=dict)
    query: Template | None = None
    fields: str = ""
    lookback_hours: int = 0
    has_how_to: bool = False
    needs_shuffle: bool = False
    needs_warm_up: bool = True

    @property
    def columns(self) -> tuple[Column, ...]:
        return parse_type(f"struct<{self.fields or self.workload.dataset.fields}>").fields

    @property
    def window(self) -> Window:
        return Window(START_MS + self.lookback_hours * HOUR, self.workload.end_ms)

    @property
    def is_upsert(self) -> bool:
        return "primary_key" in self.workload.dataset.arguments

    @property
    def routes(self) -> list[str]:
        return CITIES if "route_by" in self.arguments else []


def list_cases(record_count: int) -> list[Case]:
    """A dataset with longer records gets fewer of them."""
    flat, nested = Workload(TEXT, record_count, 8), Workload(NESTED, record_count, 8)
    half = replace(flat, record_count=record_count // 2)
    computed = {"url": "lower(url)", "price": "price * quantity"}
    first_copies = t"SELECT *, row_number() OVER (PARTITION BY id ORDER BY sent) AS number FROM parsed"
    return [
        Case("Flat JSON", flat, has_how_to=True),
        Case("One Kafka partition", replace(flat, partition_count=1), needs_warm_up=False),
        Case("Flights, 90% in one Kafka partition", replace(flat, dataset=FLIGHTS, is_skewed=True)),
        Case("Payments", replace(flat, dataset=PAYMENTS)),
        Case("Wide JSON, 200 columns", Workload(WIDE, record_count // 10, 8)),
        Case("Nested JSON", nested),
        Case("Irregular JSON", replace(half, dataset=IRREGULAR)),
        Case("CSV", replace(flat, dataset=CSV)),
        Case("Avro", replace(flat, dataset=AVRO)),
        Case("Protobuf", replace(flat, dataset=PROTOBUF)),
        Case("Debezium upserts", replace(half, dataset=DEBEZIUM)),
        Case("Canal upserts", replace(half, dataset=CANAL)),
        Case("Event time, 10% late", flat, {"event_time": "time"}),
        Case(
            "Quarantine, 0.1% bad",
            replace(flat, bad_record_interval=999),
            {"on_bad_record": "quarantine"},
            t"SELECT {TEXT.columns} FROM parsed WHERE id IS NOT NULL",
        ),
        Case("`where`", flat, {"where": "status != 404"}, t"SELECT {TEXT.columns} FROM parsed WHERE status != 404"),
        Case(
            "Computed columns",
            flat,
            {"columns": {name: {"sql": expression} for name, expression in computed.items()}},
            t"SELECT {[Template(computed.get(column.name, column.name)) for column in TEXT.columns]} FROM parsed",
        ),
        Case(
            "`explode`",
            nested,
            {"explode": "$.items"},
            t"SELECT id, status, item.* FROM parsed LATERAL VIEW explode(items) AS item",
            "id:bigint,status:string,sku:string,quantity:int,price:double",
        ),
        Case(
            "`deduplicate_by`",
            replace(flat, dataset=CLICKS, hours=2),
            {"deduplicate_by": "id"},
            t"SELECT {TEXT.columns} FROM ({first_copies}) "
            t"WHERE number = 1 AND sent >= timestamp_millis({START_MS + HOUR})",
            lookback_hours=1,
        ),
        Case("Eight routes", flat, {"route_by": "$.city"}),
        Case("20k records, 48 Kafka partitions", Workload(TEXT, 20_000, 48), needs_warm_up=False),
        Case("240k records, 24 hours", Workload(FLIGHTS, 240_000, 8, hours=24), needs_warm_up=False),
        Case(
            "20k records, 900 event-time partitions",
            Workload(LATE, 20_000, 8),
            {"event_time": "time", "max_lateness": "40d"},
            needs_shuffle=True,
            needs_warm_up=False,
        ),
        Case("100 records", Workload(TEXT, 100, 3), has_how_to=True),
    ]
