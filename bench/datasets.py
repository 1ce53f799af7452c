"""The JSON datasets. Each has an integer column whose sum verifies a load."""

import csv
import itertools
import json
import random
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from string.templatelib import Template
from typing import Any

from airflow_provider_lindorm_kafka.cli.demo.flights import DATA_DIRECTORY
from airflow_provider_lindorm_kafka.core.sql.template import render_sql
from airflow_provider_lindorm_kafka.core.sql.types import Column, build_definitions, parse_type

type Record = dict[str, Any]

START = datetime(2023, 4, 25, tzinfo=UTC)
START_MS = int(START.timestamp()) * 1000
WORDS = """order account payment refund parcel courier warehouse invoice customer discount basket review catalogue
    search delivery address coupon balance return exchange stock price member points gift message
    ticket""".split()  # noqa: SIM905
CITIES = ["Hangzhou", "Shanghai", "Beijing", "Shenzhen", "Chengdu", "Wuhan", "Nanjing", "Xiamen"]


def encode_json(record: Record) -> str:
    return json.dumps(record, separators=(",", ":"))


@dataclass(frozen=True)
class Dataset:
    """
    :param arguments: what the operator needs for the format
    :param parser: the hand-written job's expression for a record. By default, from_json
    :param build_changes: for a change log, builds the input of `merge_changes` from the parsed messages
    """

    name: str
    fields: str
    sum_column: str
    generate_records: Callable[[], Iterator[Record]]
    encode: Callable[[Record], str | bytes] = encode_json
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)
    parser: Template | None = None
    build_changes: Callable[[Template], Template] | None = None
    requires_spark_4: bool = False

    def build_parser(self) -> Template:
        return self.parser or t"from_json(CAST(value AS STRING), {render_sql(self.definitions)})"

    @property
    def columns(self) -> tuple[Column, ...]:
        return parse_type(f"struct<{self.fields}>").fields

    @property
    def definitions(self) -> Template:
        return build_definitions(self.columns)


def _generate_flights() -> Iterator[Record]:
    """Cycle through the 336,776 flights of nycflights13."""
    with (
        zipfile.ZipFile(DATA_DIRECTORY / "flights.csv.zip") as archive,
        zipfile.Path(archive, "flights.csv").open() as file,
    ):
        yield from itertools.cycle(
            {
                key: None if text == "NA" else int(text) if text.lstrip("-").isdigit() else text
                for key, text in line.items()
            }
            for line in csv.DictReader(file)
        )


def _generate_events(late_ratio: float = 0.1, late_hours: int = 24) -> Iterator[Record]:
    rng = random.Random(1)
    for number in itertools.count():
        delay = timedelta(hours=rng.randrange(late_hours) if rng.random() < late_ratio else 0)
        yield {
            "id": number,
            "uid": rng.randrange(10**7),
            "session": f"{rng.getrandbits(64):016x}",
            "trace": f"{rng.getrandbits(96):024x}",
            "event": rng.choice(WORDS),
            "time": (START + timedelta(milliseconds=number) - delay).isoformat(timespec="seconds"),
            "url": f"/{rng.choice(WORDS)}/{rng.randrange(10**6)}?from={rng.choice(WORDS)}",
            "title": " ".join(rng.choices(WORDS, k=3)),
            "text": " ".join(rng.choices(WORDS, k=7)),
            "city": rng.choice(CITIES),
            "country": "CN",
            "device": rng.choice(["android", "ios", "web"]),
            "version": f"8.{rng.randrange(12)}.{rng.randrange(4)}",
            "ip": f"10.{rng.randrange(256)}.{rng.randrange(256)}.{rng.randrange(256)}",
            "status": rng.choice([200, 200, 200, 302, 404]),
            "millis": rng.randrange(3000),
            "price": rng.randrange(100_000) / 100,
            "quantity": rng.randrange(1, 9),
            "member": rng.random() < 0.3,
            "coupon": rng.choice([None, None, f"C{rng.randrange(500)}"]),
        }


def _generate_clicks() -> Iterator[Record]:
    """Every hundredth record is a producer's retry."""
    for records in itertools.batched(_generate_events(), 99, strict=True):
        yield from (*records, records[0])


def _generate_payments() -> Iterator[Record]:
    rng = random.Random(4)
    for number in itertools.count():
        time = START + timedelta(milliseconds=number)
        yield {
            "paymentId": f"{rng.getrandbits(128):032x}",
            "merchantId": rng.randrange(5000),
            "amount": rng.randrange(10**7) / 100,
            "feeRate": rng.random() / 100,
            "currency": rng.choice(["CNY", "USD", "HKD"]),
            "paidAt": f"{time:%F %T.%f}"[:-3],
            "settlementDate": f"{time + timedelta(days=rng.randrange(30)):%F}",
            "isRefund": rng.random() < 0.05,
            "remark": rng.choice([None, "", f"订单{number}已支付", f"https://pay.example/{number}?a=1&b=2"]),
            "channel": {"name": rng.choice(WORDS), "version": rng.randrange(4)},
        }


def _generate_wide_rows() -> Iterator[Record]:
    rng = random.Random(5)
    while True:
        yield {
            f"{prefix}{index}": value
            for index in range(50)
            for prefix, value in (
                ("count", rng.randrange(1000)),
                ("total", rng.randrange(10**10)),
                ("ratio", rng.randrange(10**4) / 100),
                ("label", rng.choice(WORDS)),
            )
        }


def _generate_orders() -> Iterator[Record]:
    rng = random.Random(2)
    for number in itertools.count():
        address = {"city": rng.choice(CITIES), "zip": f"{rng.randrange(10**6):06}"}
        yield {
            "id": number,
            "status": rng.choice(["paid", "shipped", "closed"]),
            "total": rng.randrange(100_000),
            "buyer": {"id": rng.randrange(10**7), "name": f"{rng.getrandbits(40):x}", "address": address},
            "items": [
                {
                    "sku": f"S{rng.randrange(50_000)}",
                    "quantity": rng.randrange(1, 5),
                    "price": rng.randrange(9999) / 100,
                }
                for _ in range(rng.randrange(1, 5))
            ],
            "tags": rng.sample(WORDS, rng.randrange(4)),
        }


FLIGHTS = Dataset(
    "flights",
    "year:int,month:int,day:int,dep_time:int,sched_dep_time:int,dep_delay:int,arr_time:int,sched_arr_time:int,"
    "arr_delay:int,carrier:string,flight:int,tailnum:string,origin:string,dest:string,air_time:int,distance:int,"
    "hour:int,minute:int,time_hour:timestamp",
    "distance",
    _generate_flights,
)
TEXT = Dataset(
    "events",
    "id:bigint,uid:bigint,session:string,trace:string,event:string,time:timestamp,url:string,title:string,text:string,"
    "city:string,country:string,device:string,version:string,ip:string,status:int,millis:int,price:double,"
    "quantity:int,member:boolean,coupon:string",
    "millis",
    _generate_events,
)
NESTED = Dataset(
    "nested",
    "id:bigint,status:string,total:bigint,buyer:struct<id:bigint,name:string,address:struct<city:string,zip:string>>,"
    "items:array<struct<sku:string,quantity:int,price:double>>,tags:array<string>",
    "id",
    _generate_orders,
)
LATE = replace(TEXT, name="late", generate_records=lambda: _generate_events(late_ratio=1, late_hours=900))
CLICKS = replace(TEXT, name="clicks", generate_records=_generate_clicks)
PAYMENTS = Dataset(
    "payments",
    "paymentId:string,merchantId:int,amount:decimal(12,2),feeRate:double,currency:string,paidAt:timestamp,"
    "settlementDate:date,isRefund:boolean,remark:string,channel:struct<name:string,version:int>",
    "merchantId",
    _generate_payments,
    lambda record: json.dumps(record, ensure_ascii=False),
)
WIDE = Dataset(
    "wide",
    ",".join(f"count{index}:int,total{index}:bigint,ratio{index}:double,label{index}:string" for index in range(50)),
    "count0",
    _generate_wide_rows,
)
