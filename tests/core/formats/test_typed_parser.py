"""The typed parser of Avro and Protobuf gives the interpreter's row, or leaves the record to the interpreter."""

import math
import random
import struct
from contextlib import nullcontext
from dataclasses import replace
from decimal import Decimal

import pytest

from airflow_provider_lindorm_kafka.core.formats import DEFAULT_SETTINGS, REQUIRED_SETTINGS
from airflow_provider_lindorm_kafka.core.formats.avro.program import AvroProgram
from airflow_provider_lindorm_kafka.core.formats.binary import resolver
from airflow_provider_lindorm_kafka.core.formats.binary.resolver import SchemaResolver
from airflow_provider_lindorm_kafka.core.formats.cdc.wire import WireFormat, normalize_messages
from airflow_provider_lindorm_kafka.core.formats.columns import REASON
from airflow_provider_lindorm_kafka.core.formats.protobuf.descriptors import load_inline_file
from airflow_provider_lindorm_kafka.core.kafka.source import HEADERS_COLUMN
from airflow_provider_lindorm_kafka.core.sql.session import apply_settings, create_views
from tests.core.formats.conftest import RECORDS, build_target
from tests.core.formats.test_typed_formats import InMemoryRegistry, build_field, build_record
from tests.support.registry import build_avro_record, build_header, encode_avro, encode_protobuf

FALLBACK = "left to the interpreter"
PROTOBUF_SCHEMA = """
syntax = "proto3";
import "google/protobuf/timestamp.proto";
import "google/protobuf/wrappers.proto";
enum State { NEW = 0; PAID = 1; CANCELLED = -1; }
message Row {
  message Item { sint64 count = 2; string name = 1; repeated fixed32 codes = 3; }
  int32 id = 1;
  optional uint64 hash = 2;
  string text = 300;
  double ratio = 4;
  float weight = 5;
  bool is_paid = 6;
  bytes content = 7;
  State state = 8;
  oneof payer { string person = 9; sfixed32 firm = 11; }
  google.protobuf.Timestamp time = 10;
  google.protobuf.Int64Value rank = 12;
  Item first = 13;
  repeated Item items = 14;
  map<int32, string> notes = 15;
  repeated int64 sizes = 16;
}
"""


class ValueGenerator(random.Random):
    def generate_integer(self, bits):
        return self.randrange(-(2 ** (bits - 1)), 2 ** (bits - 1)) >> self.randrange(bits)

    def generate_text(self):
        return "".join(self.choices('a中😀\n"\\[] \0\ufffd', k=self.choice([0, 1, 5, 5, 40])))

    def generate_float(self, code):
        [number] = struct.unpack(code, self.randbytes(struct.calcsize(code)))
        return self.choice([number, number, 0.1, -0.0, 2.0**60, math.inf, math.nan])

    def generate_list(self, generate_item):
        return [generate_item() for _ in range(self.choice([0, 1, 2, 5]))]

    def corrupt_value(self, value):
        index, byte = self.randrange(len(value) + 1), bytes([self.choice([0, 1, 2, 128, 255, self.randrange(256)])])
        return value[:index] + self.choice([byte + value[index + 1 :]] * 4 + [byte + value[index:], b""])


@pytest.fixture
def compare_parsers(decoder_harness, monkeypatch):
    def compare(columns, valid_values, other_values=(), /, **arguments):
        """The typed parser must accept `valid_values`, which are also the sample."""
        table, values = build_target(columns), [*valid_values, *other_values]
        decoder_harness.time_zone = "America/New_York"
        decoder_harness.create_records(values)
        expected = decoder_harness.fetch_results(table, **arguments)
        with monkeypatch.context() as patch:
            stub = t"named_struct('json', string(NULL), 'error', {FALLBACK})"
            patch.setattr(SchemaResolver, "build_parser", lambda *_: stub)
            actual = decoder_harness.fetch_results(table, valid_values, **arguments)
        for offset, value in enumerate(values):
            if offset < len(valid_values) or actual[offset] != FALLBACK:
                assert actual[offset] == expected[offset], value
        return list(actual.values())

    return compare


@pytest.mark.parametrize("has_collections", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_typed_parser_avro_records_match_interpreter(compare_parsers, has_collections):
    """Without collections, Spark 4 uses from_avro."""
    generator = ValueGenerator(1)
    item = build_avro_record("Item", name="string", count=["long", "null"], codes={"type": "array", "items": "int"})

    def generate_item():
        codes = generator.generate_list(lambda: generator.generate_integer(32))
        return {"name": generator.generate_text(), "count": generator.choice([None, -3]), "codes": codes}

    def build_logical_type(base, name, /, **attributes):
        return {"type": base, "logicalType": name, **attributes}

    fields = {
        "id": ("long", "bigint", lambda: generator.generate_integer(64)),
        "small": (["null", "int"], "smallint", lambda: generator.choice([None, generator.generate_integer(16)])),
        "text": ("string", "string", generator.generate_text),
        "ratio": ("double", "double", lambda: generator.generate_float("d")),
        "weight": ("float", "float", lambda: generator.generate_float("f")),
        "is_paid": ("boolean", "boolean", lambda: generator.random() < 0.5),
        "content": ("bytes", "binary", lambda: generator.randbytes(generator.choice([0, 3, 63, 64]))),
        "state": ({"type": "enum", "name": "State", "symbols": ["NEW", "PAID"]}, "string", lambda: "PAID"),
        "fee": (
            build_logical_type("bytes", "decimal", precision=28, scale=2),
            "decimal(38,3)",
            lambda: Decimal(generator.generate_integer(90)).scaleb(-2),
        ),
        "day": (build_logical_type("int", "date"), "date", lambda: generator.generate_integer(20)),
        "time": (build_logical_type("long", "timestamp-millis"), "timestamp", lambda: generator.generate_integer(46)),
        "epoch": ("long", "timestamp", lambda: 1682406000000 + generator.getrandbits(20)),
        "iso": ("string", "timestamp", lambda: f"2023-04-25T07:00:{generator.randrange(60):02}+08:00"),
        "first": (["null", item], "string", lambda: generator.choice([None, generate_item()])),
        "items": (
            {"type": "array", "items": "Item"},
            "array<struct<count:int,name:string,absent:int,codes:array<bigint>>>",
            lambda: generator.generate_list(generate_item),
        ),
        "notes": (
            {"type": "map", "values": "boolean"},
            "map<string,boolean>",
            lambda: dict.fromkeys(generator.generate_list(generator.generate_text), True),
        ),
    }
    if not has_collections:
        del fields["items"], fields["notes"], item["fields"][-1]
        fields |= {f"c{index}": ("boolean", "boolean", lambda: True) for index in range(12)}  # two groups of fields
    schema = build_avro_record(**{name: avro_type for name, (avro_type, _, _) in fields.items()})
    records = [{name: generate() for name, (_, _, generate) in fields.items()} for _ in range(60)]
    records[0]["text"] = "a" * 9000
    valid = [encode_avro(schema, record) for record in records]
    columns = ",".join(f"{name}:{column}" for name, (_, column, _) in fields.items()) + ",second:string"
    results = compare_parsers(
        columns,
        valid,
        [generator.corrupt_value(value) for value in valid[1:] * 8],
        format="avro",
        format_options={"schema": schema},
        columns={"second": "$.items[1].name"},
    )
    assert 100 < results.count(FALLBACK) < 400


def test_typed_parser_protobuf_records_match_interpreter(compare_parsers):
    generator, message = ValueGenerator(2), load_inline_file(PROTOBUF_SCHEMA).message_types_by_name["Row"]

    def generate_item():
        codes = generator.generate_list(lambda: generator.getrandbits(32))
        return {"count": generator.generate_integer(64), "name": generator.generate_text(), "codes": codes}

    def generate_record():
        record = {
            "id": generator.generate_integer(32),
            "hash": generator.getrandbits(64),
            "text": generator.generate_text(),
            "ratio": str(generator.generate_float("d")).replace("inf", "Infinity").replace("nan", "NaN"),
            "weight": 0.1,
            "is_paid": True,
            "content": "/wA=",
            "state": generator.choice(["PAID", "CANCELLED", 7]),
            **generator.choice([{"person": ""}, {"firm": -5}]),
            "time": "1969-12-31T23:59:59.000001Z",
            "rank": generator.choice([0, -1]),
            "first": generate_item(),
            "items": generator.generate_list(generate_item),
            "notes": {str(key): "a" for key in generator.generate_list(lambda: generator.generate_integer(8))},
            "sizes": generator.generate_list(lambda: generator.generate_integer(64)),
        }
        return {name: value for name, value in record.items() if generator.random() < 0.7}

    valid = [b"", *(encode_protobuf(message, generate_record()) for _ in range(60))]
    irregular = [
        b"\x4a\x00\x5d1234",
        b"\x6a\x00\x6a\x00",
        b"\x08\x80\x80\x80\x80\x10",
        b"\x30\x02",
        b"\x30\x01\x08\x01",
    ]
    columns = (
        "id:int,hash:decimal(20,0),text:string,ratio:double,weight:double,is_paid:boolean,content:binary,state:string,"
        "person:string,firm:int,time:timestamp,rank:bigint,first:string,items:array<struct<count:bigint,name:string>>,"
        "notes:map<int,string>,sizes:array<bigint>"
    )
    others = [*irregular, *(generator.corrupt_value(value) for value in valid * 8)]
    results = compare_parsers(columns, valid, others, format="protobuf", format_options={"schema": PROTOBUF_SCHEMA})
    assert 100 < results.count(FALLBACK) < 400


@pytest.mark.slow
def test_typed_parser_reads_each_writer_schema_with_its_reader(compare_parsers):
    old = build_avro_record(buyer="string")
    tags = build_field("tags", {"type": "array", "items": "int"}, default=[])
    new = build_record(build_field("name", "string", aliases=["buyer"]), build_field("fee", "float", default=0.1), tags)
    newest = build_record(
        build_field("name", "string", aliases=["buyer"]), build_field("fee", "float", default=2), tags
    )
    schemas = {1: old, 2: new, 3: newest}
    values = [
        build_header(number) + encode_avro(schema, {"buyer": "Ann", "name": "Bob", "fee": 1.5, "tags": [1]})
        for number, schema in schemas.items()
    ]
    columns, arguments = "name:string,fee:double,tags:array<int>", InMemoryRegistry(schemas).build_arguments()
    compare_parsers(columns, values[:2], [build_header(1) + b"\x01", b"\x02"], **arguments)


@pytest.mark.thorough
def test_typed_parser_default_inside_absent_record_is_null(compare_parsers):
    def build_schema(*defaults):
        address = {"type": "record", "name": "Address", "fields": [build_field("city", "string"), *defaults]}
        return build_avro_record(home=["null", address], others={"type": "array", "items": "Address"})

    old = build_schema()
    new = build_schema(
        build_field("country", "string", default="CN"),
        build_field("tags", {"type": "array", "items": "int"}, default=[]),
    )
    records = [{"home": None, "others": []}, {"home": {"city": "a"}, "others": [{"city": "b"}]}]
    arguments = InMemoryRegistry({1: old}).build_arguments()
    arguments["format_options"]["schema"] = new
    results = compare_parsers(
        "country:string,tags:array<int>,second:string",
        [build_header(1) + encode_avro(old, record) for record in records],
        columns={"country": "$.home.country", "tags": "$.home.tags", "second": "$.others[0].country"},
        **arguments,
    )
    assert results == [(None, None, None), ("CN", "[]", "CN")]


@pytest.mark.slow
def test_typed_parser_unsampled_newer_schema_supplies_defaults(decoder_harness):
    schemas = {
        number: build_record(build_field("id", "int"), *[build_field("fee", "int", default=number)][: number - 1])
        for number in (1, 2, 3)
    }
    cases = {
        build_header(1) + b"\x02": ("1", "3"),
        build_header(2) + b"\x04\x00": ("2", "0"),
        build_header(3) + b"\x06\x00": ("3", "0"),
    }
    arguments = InMemoryRegistry(schemas).build_arguments()
    decoder_harness.assert_results(build_target("id:int,fee:int"), cases, list(cases)[:2], **arguments)


@pytest.mark.slow
def test_typed_parser_debezium_messages_match_interpreter(decoder_harness, monkeypatch):
    row = build_avro_record("Row", id="long", note=["null", "string"], fee="bytes", ratio="double")
    schema = build_avro_record("Envelope", before=["null", row], after=["null", "Row"], op="string")
    after = {"id": -(2**63), "note": '中😀"\n]', "fee": b"\xff" * 99, "ratio": 1e-7}
    messages = [
        {"before": None, "after": after, "op": "c"},
        {"before": after | {"note": None}, "after": None, "op": "d"},
    ]
    valid = [build_header(1) + encode_avro(schema, message) for message in messages]
    decoder_harness.create_records([*valid, valid[0] + b"\0"])
    apply_settings(decoder_harness.session, REQUIRED_SETTINGS | DEFAULT_SETTINGS)
    wire = WireFormat.parse(
        "debezium-avro", {"registry_conn_id": "id"}, lambda _: nullcontext(InMemoryRegistry({1: schema}))
    )

    def fetch_messages():
        rows = normalize_messages(
            replace(RECORDS, columns=(*RECORDS.columns, HEADERS_COLUMN)), wire, decoder_harness.session, "wire"
        )
        create_views(decoder_harness.session, rows.views)
        return decoder_harness.session.execute(t"SELECT {REASON}, hex(value) FROM {rows.source} ORDER BY `offset`")

    expected = fetch_messages()
    assert [reason is None for reason, _ in expected] == [True, True, False]
    monkeypatch.setattr(resolver, "MIN_TYPED_RECORDS", 1)
    monkeypatch.setattr(AvroProgram, "build_interpreter", lambda *_: t"string(NULL)")
    assert fetch_messages() == expected


@pytest.mark.thorough
def test_typed_parser_wide_record_matches_interpreter(compare_parsers):
    types = {f"c{index}": ("string", "long", "double")[index % 3] for index in range(100)}
    schema = build_avro_record(**{name: ["null", avro_type] for name, avro_type in types.items()})
    record = {name: name if avro_type == "string" else int(name[1:]) for name, avro_type in types.items()}
    valid = [encode_avro(schema, record), encode_avro(schema, record | {"c0": None, "c99": None})]
    columns = ",".join(f"{name}:{avro_type}" for name, avro_type in types.items())
    compare_parsers(columns, valid, [valid[0][:-1]], format="avro", format_options={"schema": schema})
