"""The optimistic plan gives the rows of the exact plan, or requests that plan."""

from unittest.mock import patch

import pytest

from airflow_provider_lindorm_kafka.core.errors import StatementError
from airflow_provider_lindorm_kafka.core.formats import json as json_format
from airflow_provider_lindorm_kafka.core.formats.columns import OFFSET
from airflow_provider_lindorm_kafka.core.formats.failure import is_exact_plan_request
from airflow_provider_lindorm_kafka.core.pipeline.stages import decode_records
from airflow_provider_lindorm_kafka.core.sql.session import create_views
from airflow_provider_lindorm_kafka.core.sql.template import render_sql
from tests.core.formats.conftest import MANY_RECORDS, RECORDS, build_target, cast_to_string, create_decoder
from tests.support.harness import mark_slow

TABLE = build_target("id:int,name:string,note:string,price:decimal(6,2),`a/b`:int")
SAMPLE = ['{"id":1,"name":"a","note":null,"price":1.25,"a/b":2}', '{"price":3.5,"note":"b","id":2,"a/b":2,"name":"c"}']
REGULAR = {
    SAMPLE[0]: ("1", "a", None, "1.25", "2"),
    r'{ "name" : "\"\u4e2d\ud83d\ude00\/", "other": 1.10, "id": 3 }': ("3", '"中😀/', None, None, None),
    '{"name":"\ufffd","note":"1.10","price":"2.50"}': (None, "\ufffd", "1.10", "2.50", None),
}
IRREGULAR = [
    *('{"id":1} x', '{"id":1', '[{"id":1}]', '{"id":"1"}', '{"id":2147483648}', '{"iD":1}'),
    *('{"name":1.10}', '{"name" : 1e999}', '{"name":[1.10]}', '{"name":{"a":1e5}}', r'{"n\u0061me":1.10}'),
    *(b'{"name":"\xff"}', r'{"name":"\uD83D"}', '{"price":1.255}', '{"price":1.0000000000000000001}'),
    *(SAMPLE[0].replace("}", ',"nOte" :"x"}'), SAMPLE[0].replace('"note":null', r'"N\u006Fte":"x"'), r'{"A\/b":1}'),
]


def fetch_optimistic_rows(decoder_harness, sample, record_count):
    decoder = decoder_harness.prepare_decoder(TABLE, sample, record_count=record_count)
    rows = decode_records(RECORDS, decoder.to_optimistic())
    create_views(decoder_harness.session, rows.views)
    query = t"SELECT {list(map(cast_to_string, TABLE.columns))} FROM {rows.source} ORDER BY {OFFSET}"
    return decoder_harness.session.execute(query)


@pytest.mark.parametrize("record_count", [100, mark_slow(MANY_RECORDS)])
def test_optimistic_plan_irregular_records_get_no_row(decoder_harness, record_count):
    decoder_harness.create_records([*REGULAR, *IRREGULAR])

    with patch.object(json_format, "request_exact_plan", return_value=t"NULL"):
        rows = fetch_optimistic_rows(decoder_harness, SAMPLE, record_count)

    assert rows == [*REGULAR.values(), *[(None,) * 5] * len(IRREGULAR)]


@pytest.mark.parametrize(
    ("sample", "record_count"),
    [(SAMPLE, 100), mark_slow(SAMPLE, MANY_RECORDS), mark_slow(SAMPLE[:1], MANY_RECORDS)],
    ids=["short", "schema", "template"],
)
def test_optimistic_plan_irregular_record_requests_exact_plan(decoder_harness, sample, record_count):
    decoder_harness.create_records([SAMPLE[0], IRREGULAR[0]])

    with pytest.raises(StatementError) as failure:
        fetch_optimistic_rows(decoder_harness, sample, record_count)

    assert is_exact_plan_request(failure.value)


def test_optimistic_plan_small_load_has_short_sql():
    decoder = create_decoder(TABLE, SAMPLE, 100)

    optimistic, exact = (decode_records(RECORDS, item) for item in (decoder.to_optimistic(), decoder))

    assert optimistic.views == ()
    assert len(render_sql(optimistic.query)) < len(render_sql(exact.query)) / 2


@pytest.mark.parametrize("sample", [[], [*SAMPLE, '{"id":']])
def test_optimistic_plan_empty_or_malformed_sample_has_none(sample):
    assert create_decoder(TABLE, sample, 100).plan.optimistic is None


@pytest.mark.parametrize(("long_array_count", "has_schema_parser"), [(1, True), (50, False)])
def test_optimistic_plan_rare_array_length_adds_schema_parser(long_array_count, has_schema_parser):
    sample = ['{"tags":["a"]}'] * 100 + ['{"tags":["a","b"]}'] * long_array_count

    plan = create_decoder(build_target("tags:array<string>,absent:string"), sample).plan.optimistic

    layers = "".join(render_sql(value) for layer in plan.layers for value in layer.values())
    assert "split(" in layers
    assert ("from_json(" in layers) == has_schema_parser
    assert (" -> " in render_sql(plan.row)) == has_schema_parser  # a lambda would interrupt code generation
