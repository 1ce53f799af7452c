import random

import pytest

from airflow_provider_lindorm_kafka.core.errors import InvalidArgumentError, InvalidMappingError
from airflow_provider_lindorm_kafka.core.formats.failure import translate_fatal_errors
from tests.core.formats.conftest import BadRecord, build_target, create_decoder

TABLE = build_target("id:int,name:string,price:decimal(5,2)")
NUMBERS = build_target("n:int,price:decimal(9,2),note:string")
PEOPLE = build_target("first_name:string,city:string,note:string")


def test_csv_default_dialect_splits_strictly(decoder_harness):
    cases = {
        "1,ann,1.5": ("1", "ann", "1.50"),
        "\ufeff1, ann , 1.5\r\n": ("1", " ann ", "1.50"),
        '"1", "a,""b""\nc",""': ("1", 'a,"b"\nc', None),
        ',"",': (None, "", None),
        ",,": BadRecord("is empty"),
        '1,5" disk,': ("1", '5" disk', None),
        "1,a\\,2": ("1", "a\\", "2.00"),
        None: None,
        "1,ann": BadRecord("has 2 fields with delimiter=',', not 3"),
        "1;ann;1,5": BadRecord("has 2 fields with delimiter=',', not 3. If ';' separates the fields, set delimiter"),
        '"1";"ann";"2"': BadRecord("If ';' separates the fields, set delimiter"),
        "1,ann,1,5": BadRecord("has 4 fields"),
        '1,ann,"1,5"': BadRecord("column price needs a plain number (for others, set decimal and thousands"),
        '1,"ann,2': BadRecord("misplaced quote"),
        '1,"a"b,2': BadRecord("misplaced quote"),
        "1,a,2\n2,b,3": BadRecord("several lines"),
        "ID,Name,Price": BadRecord("header line"),
        b"1,\xff,2": BadRecord("valid text"),
    }
    decoder_harness.assert_results(TABLE, cases, format="csv")


def test_csv_options_set_dialect_and_field_order(decoder_harness):
    options = {"delimiter": "||", "quote": "'", "charset": "GBK", "null": r"\N", "fields": ["名", "x", "ID"]}
    cases = {
        "'中||文'||a|b||1".encode("gbk"): ("1", "中||文", None),
        '"||||\\N': (None, '"', None),
        b"\x81||||1": BadRecord(),
    }
    decoder_harness.assert_results(TABLE, cases, format="CSV", format_options=options, columns={"name": "$.名"})
    decoder = create_decoder(TABLE, format="csv", format_options=options)
    assert (decoder.unmatched_columns, decoder.unused_keys) == (["name", "price"], ["名", "x"])


def test_csv_header_detection_separates_headers_from_data(decoder_harness):
    cases = {
        "First Name,CITY,note": BadRecord("is a header line"),
        "first_name,city,remark": BadRecord("header line that differs from the fields (first_name, city, note)"),
        "first_name,city,note,zip": BadRecord("header line that differs"),
        "Ann,Paris,city": ("Ann", "Paris", "city"),
        "city,city,": ("city", "city", None),
        "city,note,2023-04-25": ("city", "note", "2023-04-25"),
    }
    decoder_harness.assert_results(PEOPLE, cases, format="csv")


def test_csv_partial_header_in_another_order_is_fatal_unless_detection_is_disabled(decoder_harness):
    cases = {"city,firstName,remark": ("city", "firstName", "remark")}
    with (
        pytest.raises(InvalidMappingError, match=r"offset 0: the CSV header \(city, firstName, remark\)"),
        translate_fatal_errors(),
    ):
        decoder_harness.assert_results(PEOPLE, cases, format="csv")
    decoder_harness.assert_results(PEOPLE, cases, format="csv", format_options={"detect_header": False})


def test_csv_semicolon_without_separators_rejects_ambiguous_numbers(decoder_harness):
    cases = {
        "12.000;1,5;": BadRecord('column n has "12.000", which is ambiguous'),
        "1;-1.250;": BadRecord('column price has "-1.250", which is ambiguous'),
        "1;1,5;": BadRecord("set decimal and thousands"),
        "12.0;0.250;12.000": ("12", "0.25", "12.000"),
        "1234.000;1.5;1,5": ("1234", "1.50", "1,5"),
    }
    decoder_harness.assert_results(NUMBERS, cases, format="csv", format_options={"delimiter": ";"})


@pytest.mark.parametrize(
    ("options", "cases"),
    [
        (
            {"decimal": ",", "thousands": "."},
            {
                "12.000;1,5;1.000,5": ("12000", "1.50", "1.000,5"),
                '1,2e1;"-1.234.567,89";': ("12", "-1234567.89", None),
                **dict.fromkeys(["1;1.5;", "1;0.250;", "1;1,234.5;"], BadRecord("decimal=',' and thousands='.'")),
            },
        ),
        ({"decimal": "."}, {"12.000;1.5;": ("12", "1.50", None), "1;1,5;": BadRecord("decimal='.'")}),
        pytest.param({"decimal": ","}, {"12.000;1,5;": BadRecord("thousands=None")}, marks=pytest.mark.thorough),
        pytest.param(
            {"thousands": ","}, {"12,000;1,23,456.5;": ("12000", "123456.50", None)}, marks=pytest.mark.thorough
        ),
        pytest.param(
            {"decimal": ",", "thousands": " "},
            {" 12 000 ;1\u202f234,5;": ("12000", "1234.50", None), "1 2;1;": BadRecord("thousands=' '")},
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_csv_separator_options_apply_to_numeric_columns(decoder_harness, options, cases):
    decoder_harness.assert_results(NUMBERS, cases, format="csv", format_options={"delimiter": ";", **options})


@pytest.mark.parametrize("options", [{"decimal": ";"}, {"thousands": ["."]}, {"decimal": ",", "thousands": ","}])
def test_csv_invalid_separators_are_rejected(options):
    with pytest.raises(InvalidArgumentError, match="format_options has decimal="):
        create_decoder(NUMBERS, format="csv", format_options=options)


SALES = "n:int,price:decimal(9,2),ratio:double,day:date,paid:boolean,note:string"
SALE_CELLS = ["7", "1.50", "0.25", "2023-04-25", "true", "tea"]
UNUSUAL_CELLS = [
    *("", " ", '""', "NULL", '"NULL"', "007", "-0", "+7", " 7", "7.0", "1.250", "1,5", '"1,5"', "1.000,5", "1e2"),
    *("2147483648", "0.12345678901234567890", "NaN", "2023-02-30", "2023/04/25", "TRUE", "1", '"7"', '"a""b"', 'a"b'),
    *('"a', '"a\nb"', "a\nb", "\ufeff7", "\ufffd", "\udcff", "\udce4", "中文", "n", "note", "a;b", "a,b"),
]


@pytest.mark.parametrize(
    ("columns", "cells", "options"),
    [
        (SALES, SALE_CELLS, {"null": "NULL"}),
        (SALES, ["1.000", "1,50", "0,25", "2023-04-25", "true", '"tea"'], {"delimiter": ";", "thousands": "."}),
        ("n:string,note:varchar(3)", ["a", "b"], {"delimiter": "\t"}),
        pytest.param(SALES, SALE_CELLS, {"delimiter": ";", "charset": "GB18030"}, marks=pytest.mark.thorough),
        pytest.param(SALES, SALE_CELLS, {"delimiter": "|", "detect_header": False}, marks=pytest.mark.thorough),
    ],
)
def test_csv_compiled_parser_equals_general_parser(decoder_harness, columns, cells, options):
    table, arguments = build_target(columns), {"format": "csv", "format_options": options}
    delimiter, charset = options.get("delimiter", ","), options.get("charset", "utf-8")
    rng = random.Random(0)
    rows = [[*cells[:index], cell, *cells[index + 1 :]] for index in range(len(cells)) for cell in UNUSUAL_CELLS]
    rows += [cells, cells[:-1], [*cells, ""], [""] * len(cells), [column.name for column in table.columns]]
    endings = ["", "", "", "\n", "\r\n", "\r", "\n\n"]
    values = [(delimiter.join(row) + rng.choice(endings)).encode(charset, "surrogateescape") for row in rows]
    sample = [delimiter.join(cells).encode(charset)]
    decoder_harness.create_records(values)

    expected = decoder_harness.fetch_results(table, **arguments)

    assert create_decoder(table, sample, **arguments).plan.layers
    assert not create_decoder(table, **arguments).plan.layers
    assert decoder_harness.fetch_results(table, sample, **arguments) == expected
