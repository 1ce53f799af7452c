"""The template parser gives the same rows as the general parser, and needs no fallback for regular records."""

import json
import random
from functools import partial
from unittest.mock import patch

import pytest

from airflow_provider_lindorm_kafka.core.formats import json as json_format
from airflow_provider_lindorm_kafka.core.formats.fields import format_path
from airflow_provider_lindorm_kafka.core.pipeline.stages import drop_bad_records
from tests.core.formats.conftest import MANY_RECORDS, build_target, select_column

TABLE = build_target(
    "id:bigint,small:tinyint,quoted:int,price:decimal(6,2),ratio:double,paid:boolean,name:varchar(8),note:string,"
    "zoned:timestamp,local:timestamp,epoch:timestamp,day:date,digits:string,never:int,absent:string,city:string,"
    "buyer:struct<Age:int,zip:string,other:int>,items:array<struct<sku:string,n:int>>,tags:array<string>,first:string",
)
COLUMNS = {"city": "$.buyer.city", "first": "$.items[0].sku"}
NOISE = [*'"\\,:{}[] 0-.e\n', "null", "true", '\\"', "\\\\", "\\ud83d", "\\u00", "\\x", "9" * 20, '"id":1,']


def generate_record(generator, letters):
    def generate_text():
        return "".join(generator.choices(letters, k=generator.randrange(4)))

    def make_nullable(value):
        return generator.choice([value, value, None])

    time_of_day = (
        f"{generator.randrange(24):02}:30:{generator.randrange(60):02}{generator.choice(['', '.5', '.123456000'])}"
    )
    days, utc_offsets = ["1969-12-31", "2023-03-12"], ["Z", "+05:45", "-03:30"]
    members = {
        "ID": generator.randrange(-(2**63), 2**63) >> generator.randrange(64),
        "small": make_nullable(generator.randrange(-128, 128)),
        "quoted": str(generator.randrange(1000)),
        "price": generator.randrange(-9999, 9999) / 100,
        "ratio": generator.uniform(-1, 1) * 10.0 ** generator.randint(-20, 20),
        "paid": generator.random() < 0.5,
        "name": make_nullable(generate_text()),
        "unused": generator.choice([1.5, True, None]),
        "zoned": f"{generator.choice(days)}T{time_of_day}{generator.choice(utc_offsets)}",
        "local": f"2023-11-05 {time_of_day}",
        "epoch": generator.choice([1682406000, 1682406000123]),
        "day": "2023-04-25",
        "digits": generator.choice([1, 1.5]),
        "never": None,
        "buyer": make_nullable(
            {"age": generator.randrange(99), "city": generate_text(), "zip": make_nullable("10001")}
        ),
        "items": [{"sku": generate_text(), "n": generator.randrange(9)} for _ in range(generator.randrange(3))],
        "tags": make_nullable([generate_text() for _ in range(generator.randrange(3))]),
        "note": generate_text(),
    }
    optional = ("ID", "paid", "buyer", "note")
    return {key: value for key, value in members.items() if key not in optional or generator.random() < 0.8}


def corrupt_value(generator, value):
    index = generator.randrange(len(value))
    noise = generator.choice([*(text.encode() for text in NOISE), b"\xff", b""])
    return value[:index] + noise + value[index + generator.randrange(3) :]


def decode_without_fallback(decoder_harness, table, values, **arguments):
    """Return the source of the rows, which fails if the template parser leaves any record to another parser."""
    decoder_harness.create_records(values)
    build_row = json_format.GeneralParser.build_row

    def build_failing_row(parser):
        return t"IF(raise_error('fallback') IS NULL, NULL, {build_row(parser)})"

    with (
        patch.object(json_format.GeneralParser, "build_row", build_failing_row),
        patch.object(json_format, "SchemaParser", side_effect=AssertionError("the template parser was not used")),
    ):
        return drop_bad_records(decoder_harness.decode_rows(table, values, **arguments)).source


COMPACT = ("a中😀,:{}[] ", {"separators": (",", ":"), "ensure_ascii": False}, "")
ESCAPED = ('a中😀"\\\n/,', {}, "\n")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("letters", "style", "terminator", "count"),
    [
        pytest.param(*COMPACT, 60, marks=pytest.mark.slow),
        *(pytest.param(*layout, 300, marks=pytest.mark.thorough) for layout in (COMPACT, ESCAPED)),
    ],
    ids=["few", "compact", "spaced and escaped"],
)
def test_json_parsers_generated_records_give_equal_results(decoder_harness, letters, style, terminator, count):
    decoder_harness.time_zone = "America/New_York"
    generator = random.Random(5)
    regular = [(json.dumps(generate_record(generator, letters), **style) + terminator).encode() for _ in range(count)]
    values = regular + [corrupt_value(generator, generator.choice(regular)) for _ in range(10 * count)]
    decoder_harness.create_records(values)

    def decode_values(record_count):
        return decoder_harness.fetch_results(TABLE, regular, columns=COLUMNS, record_count=record_count)

    expected = decode_values(record_count=1)
    assert decode_values(record_count=MANY_RECORDS) == expected
    with patch.object(json_format, "infer_template", return_value=None):  # selects the schema parser
        assert decode_values(record_count=MANY_RECORDS) == expected
        with patch.object(json_format, "SchemaParser", partial(json_format.SchemaParser, is_short=True)):
            assert decode_values(record_count=MANY_RECORDS) == expected
    assert 1.5 * count < sum(isinstance(result, str) for result in expected.values()) < 9.7 * count

    source = decode_without_fallback(decoder_harness, TABLE, regular, columns=COLUMNS)
    assert decoder_harness.session.execute(t"SELECT count(*) FROM {source}") == [(len(regular),)]


def test_template_parser_reads_padding_escapes_and_special_keys(decoder_harness):
    texts, key = ['中😀"\\\n/,', '\\"', "plain"], "k'`${x}%;{*}, "
    values = [json.dumps({key: text, "n": number}) + "\n" for number, text in enumerate(texts)]
    source = decode_without_fallback(
        decoder_harness, build_target("n:int,s:string"), values, columns={"s": format_path((key,))}
    )
    assert decoder_harness.session.execute(t"SELECT n, s FROM {source}") == list(enumerate(texts))


@pytest.mark.parametrize(
    ("columns", "value", "expected"),
    [
        ("m:map<string,int>", '{"m":{"a":1}}', '{"a":1}'),
        ("s:string", '{"s":{"a":1}}', '{"a":1}'),
        ("a:array<int>", '{"a":[1,2]}', "[1,2]"),
        ("a:int", '{\n "a": 1\n}', 1),
    ],
)
def test_template_parser_unsupported_value_falls_back(decoder_harness, columns, value, expected):
    decoder_harness.create_records([value])
    assert decoder_harness.fetch_results(build_target(columns), [value], select_column) == {0: (expected,)}
