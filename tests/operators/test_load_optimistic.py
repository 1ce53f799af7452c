"""A load sends the exact JSON parser only after a record has needed it."""

import pytest

from tests.support.faults import capture_statements
from tests.support.harness import QUARANTINE, build_row, get_row_counts, mark_slow, mark_thorough

EXACT_PARSER = "transform_keys"


@pytest.mark.parametrize("arguments", [{}, mark_slow({"where": "id > 0"})], ids=["plain", "cached"])
def test_load_irregular_record_is_retried_with_exact_parser(create_harness, arguments):
    harness = create_harness(kafka_partitions=1)
    harness.send_values(7, build_row(1), build_row(2))
    harness.send_values(8, build_row(3), '{"id":4,"name":1.10}')

    with capture_statements() as statements:
        harness.load(7, **arguments)
    result = harness.load(8, **arguments)

    assert not [sql for sql in statements if EXACT_PARSER in sql]
    assert harness.fetch_rows("id, name") == [(1, "name1"), (2, "name2"), (3, "name3"), (4, "1.10")]
    assert get_row_counts(result) == (2, 2, 0, 0)


def test_load_explode_of_regular_elements_omits_exact_parser(create_harness):
    harness = create_harness(kafka_partitions=1)
    harness.send_values(7, {"id": 1, "items": [{"name": "a"}, None, {"id": 2, "name": "b"}]}, {"id": 3, "items": []})

    with capture_statements() as statements:
        result = harness.load(7, explode="$.items")

    assert not [sql for sql in statements if EXACT_PARSER in sql]
    assert harness.fetch_rows("id, name") == [(1, "a"), (1, None), (2, "b")]
    assert get_row_counts(result) == (4, 3, 0, 1)


@pytest.mark.parametrize(
    ("element", "arguments", "expected_rows"),
    [
        mark_slow({"ID": None, "name": "b"}, {}, [(1, "a"), (None, "b")]),
        mark_thorough({"id": 2}, {"required": ["name"], **QUARANTINE}, [(1, "a")]),
        mark_thorough('{"name":"b"}', {}, [(1, "a"), (1, "b")]),
    ],
    ids=["null overrides record", "required", "embedded"],
)
def test_load_explode_irregular_element_gets_exact_rows(create_harness, element, arguments, expected_rows):
    harness = create_harness(kafka_partitions=1)
    harness.send_values(7, {"id": 1, "items": [{"name": "a"}, element]})

    harness.load(7, explode="$.items", **arguments)

    assert harness.fetch_rows("id, name") == expected_rows
