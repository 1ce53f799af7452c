"""The regular expression for the messages of a sample's layout, compared with the general SQL."""

import json
import random
import re
from base64 import b64encode

import pytest

from airflow_provider_lindorm_kafka.core.formats import DecodeOptions
from airflow_provider_lindorm_kafka.core.formats.cdc import ChangeLog, sample_change_log, unnest_changes
from airflow_provider_lindorm_kafka.core.formats.cdc.change_log import unnest_regular_changes
from airflow_provider_lindorm_kafka.core.formats.cdc.encodings import STRING
from airflow_provider_lindorm_kafka.core.formats.cdc.regular_messages import IS_REGULAR
from airflow_provider_lindorm_kafka.core.formats.columns import INDEX
from airflow_provider_lindorm_kafka.core.formats.decoder import DEFAULT_SETTINGS, REQUIRED_SETTINGS
from airflow_provider_lindorm_kafka.core.sql.session import apply_settings, create_views
from tests.core.formats.conftest import RECORDS, build_target
from tests.support.change_messages import build_canal, build_debezium, build_maxwell
from tests.support.harness import mark_thorough

TABLE = build_target("id:bigint,note:string,ts:timestamp,day:date,amount:decimal(20,2),kind:string,photo:binary")
NOTES = ["", None, 'a "b" \\ é 😀', '},{"id":1', '"ts":5,', "null", "<\t>"]
EPOCHS_MS = [1682434800000, 1682434800120, 253402214400000, 253402300799999, 100000000001, None]
UNSCALED_VALUES = [0, 5, -5, 127, 128, -128, -129, 123456, 2**55 - 1, -(2**55)]
ODD_TOKENS = [
    *("0", "-1", "1e3", "1.10", "01", "253402300800000", "99999999999", "-719163", "true", "null", "[1]", '{"a":1}'),
    *('"1234"', '"AQ=="', '"AQIDBAUGBwg="', '"infinity"', '"2023-04-25Z"', '"0000-00-00"', '"2023-04-00 00:00:00"'),
    *('"__debezium_unavailable_value"', r'"\u005f_debezium_unavailable_value"', r'"\ud800"', '"a\nb"', r'"\x"', '"9"'),
]
CONNECT_FIELDS = [
    {"field": "ts", "name": "io.debezium.time.MicroTimestamp", "optional": False},
    {"field": "day", "name": "io.debezium.time.Date"},
    {"field": "amount", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}},
    {"field": "photo", "type": "bytes"},
    {"field": "kind", "name": "io.debezium.time.MicroTime"},
]
CONNECT_SCHEMA = {
    "fields": [{"field": "after", "fields": CONNECT_FIELDS}, {"name": "io.debezium.connector.mysql.Source"}]
}
MYSQL_TYPES = {"id": "bigint(20)", "note": "text", "ts": "datetime", "day": "date", "kind": "enum('new','paid')"}


def generate_row(generator, **values):
    row = {"id": generator.randrange(9), "Note": generator.choice(NOTES), "ts": "2023-04-25 15:00:00"}
    return row | {"day": "2023-04-25", "amount": "1.50", "kind": "2"} | values


def generate_debezium(generator, *, has_schema=False):
    values = {"ts": generator.choice(EPOCHS_MS), "day": generator.choice([-25567, 0, 19472, 2932896, None])}
    if has_schema:
        unscaled = generator.choice(UNSCALED_VALUES)
        content = unscaled.to_bytes((unscaled + (unscaled < 0)).bit_length() // 8 + 1, signed=True)
        values |= {"photo": generator.choice(["AQ==", "", None])}
        values |= {"ts": generator.choice([-1, 1682434800000001, None]), "amount": b64encode(content).decode()}
    row, op = generate_row(generator, **values), generator.choice("cruud")
    message = {"op": op, "before": generator.choice([None, row]) if op == "u" else None, "after": None}
    message |= build_debezium(op, row, second=generator.randrange(9), lsn=generator.randrange(99))
    return {"schema": CONNECT_SCHEMA, "payload": message} if has_schema else message


def generate_debezium_with_schema(generator):
    return generate_debezium(generator, has_schema=True)


def generate_canal(generator):
    rows = [generate_row(generator) for _ in range(generator.randint(1, 3))]
    event_type = generator.choice(["INSERT", "UPDATE", "DELETE"])
    old_rows = [{"Note": "old", "kind": None} for _ in rows] if event_type == "UPDATE" else None
    message = build_canal(event_type, rows[0], id=generator.randrange(99), mysqlType=MYSQL_TYPES, pkNames=["id"])
    if generator.random() < 0.2:
        return message | {"table": "users", "data": [{"uid": "1"}], "mysqlType": {"uid": "int"}}
    return message | {"data": rows, "old": old_rows}


def generate_maxwell(generator):
    event_type = generator.choice(["insert", "update", "delete"])
    members = generator.choice([{"xoffset": 3}, {"commit": True}]) | {"position": "binlog.000007:154"}
    return build_maxwell(
        event_type, generate_row(generator), {"Note": None} if event_type == "update" else None, **members
    )


def mutate_message(generator, message):
    """Replace a value, add a member, or change a byte."""
    text = message.decode()
    start = generator.choice([match.end() for match in re.finditer(": ?", text)])
    end = min(index for index in (text.find(",", start), text.find("}", start)) if index >= 0)
    token, index = generator.choice(ODD_TOKENS), generator.randrange(len(message))
    member = generator.choice(['"id":77', '"ID":7', '"op":"t"', '"type":"DELETE"', '"payload":{}', '"table":"x"'])
    return generator.choice(
        [
            *[(text[:start] + token + text[end:]).encode()] * 4,
            f"{text[:end]},{member}{text[end:]}".encode(),
            message[:index] + generator.choice([b"", b"\xff", b'"', b"}", b"7"]) + message[index + 1 :],
        ]
    )


def parse_values(value):
    """The decoder reads a value as text, whether or not it is quoted."""
    members = json.loads(value.decode(errors="replace"), parse_int=str, parse_float=str, strict=False)
    texts = {name: json.dumps(item) if isinstance(item, bool) else item for name, item in members.items()}
    return {name: text for name, text in texts.items() if text is not None}


def fetch_changes(session, changes, condition=t"true"):
    create_views(session, changes.views)
    others = [column for column in changes.columns if column.name not in ("value", "lindorm_kafka_absent_columns")]
    rows = session.execute(
        t"SELECT `offset`, {INDEX}, hex(value), to_json(struct({others}, _source_)), "
        t"concat_ws(',', lindorm_kafka_absent_columns) FROM {changes.source} WHERE {condition}"
    )
    return {(offset, index): (value and bytes.fromhex(value), *rest) for offset, index, value, *rest in rows}


@pytest.mark.parametrize(
    ("format_name", "generate_message", "options"),
    [
        ("debezium-json", generate_debezium_with_schema, {}),
        ("canal-json", generate_canal, {"table": "shop.orders"}),
        mark_thorough("debezium-json", generate_debezium, {}),
        mark_thorough("maxwell-json", generate_maxwell, {}),
    ],
)
def test_regular_changes_of_random_messages_equal_general_sql(decoder_harness, format_name, generate_message, options):
    session, generator = decoder_harness.session, random.Random(3)
    apply_settings(session, REQUIRED_SETTINGS | DEFAULT_SETTINGS)
    separators = (", ", ": ") if generate_message is generate_debezium_with_schema else (",", ":")
    messages = [json.dumps(generate_message(generator), separators=separators).encode() for _ in range(60)]
    mutated = [mutate_message(generator, generator.choice(messages)) for _ in range(500)]
    decoder_harness.create_records([*messages, None, *mutated])
    general = ChangeLog(DecodeOptions(format_name, options), TABLE, TABLE.columns[:1], [], session)
    change_log, _ = sample_change_log(general, messages, lambda: RECORDS, 100, needs_rows=False)

    actual = fetch_changes(session, unnest_regular_changes(RECORDS, change_log), IS_REGULAR)
    expected = fetch_changes(session, unnest_changes(RECORDS, general))

    offsets = {offset for offset, _ in actual}
    assert offsets > set(range(len(messages) + 1))
    assert len(offsets) < len(messages) + len(mutated) / 2
    assert {key: (value and parse_values(value), *rest) for key, (value, *rest) in actual.items()} == {
        key: (value and parse_values(value), *rest) for key, (value, *rest) in expected.items() if key[0] in offsets
    }


def test_sample_change_log_with_regular_messages_extracts_rows_without_sql():
    rows = [{"id": "1", "note": '},{"id":'}, {"id": "2", "note": None}]
    messages = [build_canal("ALTER"), build_canal("INSERT", rows[0]) | {"data": rows}]
    messages += [build_canal("INSERT", {"uid": "1"}, table="shop.users")] * 2
    change_log = ChangeLog(DecodeOptions("canal-json", {"table": "orders"}), TABLE, TABLE.columns[:1], [], None)

    _, sample = sample_change_log(
        change_log, [json.dumps(item).encode() for item in messages], list, 9, needs_rows=True
    )

    assert sample == [json.dumps(row).encode() for row in rows]


@pytest.mark.parametrize("name", ['a"b', "a\\", "\ud800"])
def test_sample_change_log_with_escaped_envelope_member_omits_it_from_pattern(name):
    message = {"payload": build_debezium("c", {"id": 1})}
    text = json.dumps(message | {name: 1}, separators=(",", ":"))
    general = ChangeLog(DecodeOptions("debezium-json", {}), TABLE, TABLE.columns[:1], [], None)

    change_log, _ = sample_change_log(general, [text.encode()], list, 9, needs_rows=False)

    assert change_log.regular.extract_rows(json.dumps(message, separators=(",", ":"))) == [b'{"id":1}']
    assert change_log.regular.extract_rows(text.replace(json.dumps(name), f'"{name}"')) is None


def test_string_pattern_matches_each_unescaped_character_except_quote_and_backslash():
    is_string = re.compile(STRING).fullmatch
    characters = [*map(chr, range(0x100)), "\uffff", "\U00010000", "\U0010ffff"]

    assert [character for character in characters if not is_string(f'"a{character}😀"')] == ['"', "\\"]
