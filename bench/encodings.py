"""The datasets in other encodings."""

import io
import json
import random
from dataclasses import replace
from datetime import datetime

import fastavro
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, timestamp_pb2

from airflow_provider_lindorm_kafka.core.sql.template import render_sql

from .datasets import FLIGHTS, TEXT, Record

_AVRO_TYPES = {"bigint": "long", "timestamp": {"type": "long", "logicalType": "timestamp-millis"}}
_AVRO_SCHEMA = {
    "type": "record",
    "name": "Event",
    "fields": [
        {"name": column.name, "type": ["null", _AVRO_TYPES.get(column.type.name, column.type.name)]}
        for column in TEXT.columns
    ],
}
_PARSED_AVRO_SCHEMA = fastavro.parse_schema(_AVRO_SCHEMA)
_PROTOBUF_TYPES = {"bigint": "INT64", "int": "INT32", "boolean": "BOOL", "timestamp": "MESSAGE"}


def _build_descriptor_set() -> descriptor_pb2.FileDescriptorSet:
    timestamp_file = descriptor_pb2.FileDescriptorProto.FromString(timestamp_pb2.DESCRIPTOR.serialized_pb)
    file = descriptor_pb2.FileDescriptorProto(name="event.proto", dependency=[timestamp_file.name])
    message = file.message_type.add(name="Event")
    for number, column in enumerate(TEXT.columns, 1):
        field_type = f"TYPE_{_PROTOBUF_TYPES.get(column.type.name, column.type.name.upper())}"
        type_name = ".google.protobuf.Timestamp" if column.type.name == "timestamp" else None
        message.field.add(name=column.name, number=number, label="LABEL_OPTIONAL", type=field_type, type_name=type_name)
    return descriptor_pb2.FileDescriptorSet(file=[timestamp_file, file])


_DESCRIPTOR_SET = _build_descriptor_set()
_DESCRIPTOR_BYTES = _DESCRIPTOR_SET.SerializeToString()
_EVENT = message_factory.GetMessages(_DESCRIPTOR_SET.file, descriptor_pool.DescriptorPool())["Event"]


def _encode_irregular(record: Record) -> str:
    """The keys are in random order, and two are missing. The text has spaces, escapes and Chinese characters."""
    rng = random.Random(record["id"])
    items = list((record | {"title": f'订单 "{record["title"]}"'}).items())
    omitted = rng.sample(["uid", "session", "trace", "city", "version", "ip", "price", "member"], 2)
    rng.shuffle(items)
    return json.dumps({key: value for key, value in items if key not in omitted}, ensure_ascii=rng.random() < 0.5)


def _encode_csv(record: Record) -> str:
    return ",".join("" if value is None else str(value) for value in record.values())


def _encode_avro(record: Record) -> bytes:
    typed = record | {"time": datetime.fromisoformat(record["time"])}
    fastavro.schemaless_writer(buffer := io.BytesIO(), _PARSED_AVRO_SCHEMA, typed)
    return buffer.getvalue()


def _encode_protobuf(record: Record) -> bytes:
    time = {"seconds": int(datetime.fromisoformat(record["time"]).timestamp())}
    return bytes(_EVENT(**record | {"time": time}).SerializeToString())


IRREGULAR = replace(TEXT, name="irregular", encode=_encode_irregular)
CSV = replace(
    FLIGHTS,
    name="csv",
    encode=_encode_csv,
    arguments={"format": "csv"},
    parser=t"from_csv(CAST(value AS STRING), {render_sql(FLIGHTS.definitions)})",
)
AVRO = replace(
    TEXT,
    name="avro",
    encode=_encode_avro,
    arguments={"format": "avro", "format_options": {"schema": _AVRO_SCHEMA}},
    parser=t"from_avro(value, {json.dumps(_AVRO_SCHEMA)}, map())",
    requires_spark_4=True,
)
PROTOBUF = replace(
    TEXT,
    name="protobuf",
    encode=_encode_protobuf,
    arguments={"format": "protobuf", "format_options": {"schema": _DESCRIPTOR_BYTES, "message": "Event"}},
    parser=t"from_protobuf(value, 'Event', unhex({_DESCRIPTOR_BYTES.hex()}), map())",
    requires_spark_4=True,
)
