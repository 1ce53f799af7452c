from dataclasses import dataclass

import pytest

from airflow_provider_lindorm_kafka.core.formats import DecodeOptions, DecodeTarget, build_decoder
from airflow_provider_lindorm_kafka.core.formats.columns import OFFSET, REASON
from airflow_provider_lindorm_kafka.core.kafka.source import HEADERS_COLUMN, KAFKA_COLUMNS
from airflow_provider_lindorm_kafka.core.pipeline.stages import decode_records
from airflow_provider_lindorm_kafka.core.sql.relation import Relation
from airflow_provider_lindorm_kafka.core.sql.session import apply_settings, build_view_statement, create_views
from airflow_provider_lindorm_kafka.core.sql.template import Identifier, build_properties
from airflow_provider_lindorm_kafka.core.sql.types import parse_type
from airflow_provider_lindorm_kafka.core.tables.format_limits import FormatLimits

RECORDS_VIEW = Identifier("records")
RECORDS = Relation.from_view(RECORDS_VIEW, KAFKA_COLUMNS)
MANY_RECORDS = 10**6  # enough for the JSON format to use its faster parsers


def build_target(columns, **limits):
    return DecodeTarget("ods.t", parse_type(f"struct<{columns}>").fields, FormatLimits(**limits))


def to_bytes(value):
    return value.encode() if isinstance(value, str) else value


def create_decoder(table, sample=(), record_count=MANY_RECORDS, session=None, **arguments):
    """Build a decoder. Only time patterns and schema ids need a `session`."""
    return build_decoder(DecodeOptions(**arguments), table, list(map(to_bytes, sample)), record_count, session)


def select_column(column):
    return t"{column}"


def cast_to_string(column):
    return t"CAST({column} AS STRING)"


def parametrize_samples(first_sample, *other_samples):
    """Repeat a test with each sample, since a sample must not affect the rows. All but the first are slow."""
    slow_cases = [pytest.param(sample, marks=pytest.mark.slow) for sample in other_samples]
    return pytest.mark.parametrize("sample", [first_sample, *slow_cases])


@dataclass
class BadRecord:
    """Equals any rejection reason that contains `substring`."""

    substring: str = ""

    def __eq__(self, reason):
        return isinstance(reason, str) and self.substring in reason


class DecoderHarness:
    """Runs decoders in Spark, over a view that has Kafka's columns."""

    def __init__(self, session, samples_records=False):
        self.session = session
        self._samples_records, self._record_sample = samples_records, []
        self.time_zone = "UTC"
        self._settings = {}

    def create_records(self, values):
        """Define the view. Each value's offset is its index."""
        self._record_sample = [value for value in values if value is not None and self._samples_records]
        rows = [t"({offset}L, CAST({to_bytes(value)} AS BINARY))" for offset, value in enumerate(values)]
        query = (
            t"SELECT X'6b' AS key, col2 AS value, 'orders' AS topic, 3 AS `partition`, col1 AS `offset`, "
            t"TIMESTAMP '2023-04-25 07:00:00Z' AS `timestamp`, 0 AS timestampType, "
            t"CAST(NULL AS {HEADERS_COLUMN.type}) AS headers FROM VALUES {rows}"
        )
        self.session.execute(build_view_statement(RECORDS_VIEW, query))

    def create_kafka_view(self, bootstrap_servers, topic):
        options = {"kafka.bootstrap.servers": bootstrap_servers, "subscribe": topic, "includeHeaders": "true"}
        self.session.execute(t"CREATE TEMPORARY VIEW {RECORDS_VIEW} USING kafka OPTIONS {build_properties(options)}")

    def prepare_decoder(self, table, sample=(), **arguments):
        """Build a decoder, and apply the settings that the session does not have yet."""
        decoder = create_decoder(table, sample or self._record_sample, session=self.session, **arguments)
        settings = decoder.required_settings | decoder.default_settings | {"spark.sql.session.timeZone": self.time_zone}
        apply_settings(self.session, dict(settings.items() - self._settings.items()))
        self._settings |= settings
        return decoder

    def decode_rows(self, table, sample=(), **arguments):
        """Return the relation of the decoded rows, and create its views."""
        decoder = self.prepare_decoder(table, sample, **arguments)
        build_parser = decoder.plan.build_parser
        rows = decode_records(RECORDS, decoder, build_parser and build_parser(RECORDS.source))
        create_views(self.session, rows.views)
        return rows

    def fetch_results(self, table, sample=(), projection=cast_to_string, **arguments):
        """Return for each offset the row, or the reason why the record is bad."""
        source = self.decode_rows(table, sample, **arguments).source
        rows = self.session.execute(t"SELECT {OFFSET}, {REASON}, {list(map(projection, table.columns))} FROM {source}")
        results = {offset: reason or tuple(row) for offset, reason, *row in rows}
        assert len(results) == len(rows)
        return results

    def assert_results(self, table, cases, sample=(), **arguments):
        """Decode each key of `cases`.

        Its value is the expected row, the text of the only non-NULL column, a `BadRecord`, or None for no row.
        """
        self.create_records(cases)
        results = self.fetch_results(table, sample, **arguments)
        for offset, (value, expected) in enumerate(cases.items()):
            actual = results.get(offset)
            if isinstance(actual, tuple) and isinstance(expected, str):
                assert [text for text in actual if text is not None] == [expected], value
            else:
                assert actual == expected, value


def pytest_generate_tests(metafunc):
    """Repeat the tests of the binary formats with a sample, which enables the typed parser."""
    is_binary = metafunc.module.__name__.endswith(("test_avro", "test_protobuf", "test_typed_formats"))
    if is_binary and "decoder_harness" in metafunc.fixturenames:
        parsers = [pytest.param(False, id="interpreter"), pytest.param(True, id="typed", marks=pytest.mark.thorough)]
        metafunc.parametrize("decoder_harness", parsers, indirect=True)


@pytest.fixture
def decoder_harness(request, spark):
    return DecoderHarness(spark, samples_records=getattr(request, "param", False))
