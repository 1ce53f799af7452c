"""Selects the record format, and builds its decoder and session settings for a table."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..arguments import FRAMING_OPTIONS, parse_choice
from ..errors import InvalidArgumentError, InvalidMappingError, StatementError, format_list
from ..sql.session import STABLE_VIEW_PLANS, SqlSession
from ..sql.types import Column, DataType
from . import avro, csv, json, protobuf, raw
from .explode import ExplodePlan, parse_array_path, plan_explode, plan_typed_elements, require_exploded_wildcards
from .fields import DecodeOptions, DecodeTarget, Field, parse_options, resolve_fields
from .format_plan import FormatContext, FormatPlan
from .row import RowBuilder

_FORMATS: Mapping[str, tuple[Callable[..., FormatPlan], Sequence[str]]] = {
    "avro": (avro.build_plan, avro.OPTIONS),
    "csv": (csv.build_plan, csv.OPTIONS),
    "json": (json.build_plan, FRAMING_OPTIONS),
    "protobuf": (protobuf.build_plan, protobuf.OPTIONS),
    "raw": (raw.build_plan, ()),
}
"""For each value of `format`: the function that builds its plan, and the keys of its `format_options`."""

REQUIRED_SETTINGS = {
    "spark.sql.mapKeyDedupPolicy": "LAST_WIN",  # JSON objects and Kafka headers can repeat a key
    "spark.sql.json.enablePartialResults": "false",  # otherwise a nested value of the wrong type becomes NULL
}
# Spark 3.3 has no try_to_timestamp, and to_timestamp returns NULL for a mismatch only with these settings.
_PATTERN_SETTINGS = {"spark.sql.ansi.enabled": "false", "spark.sql.legacy.timeParserPolicy": "CORRECTED"}
# Spark 3 otherwise fails to write 0001-01-01, which many producers send for a missing time.
DATE_SETTINGS = {
    "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
    "spark.sql.parquet.int96RebaseModeInWrite": "CORRECTED",
}
DEFAULT_SETTINGS = {
    "spark.sql.json.filterPushdown.enabled": "false",
    "spark.sql.codegen.hugeMethodLimit": "8000",  # the JVM does not optimise a longer method
    "spark.sql.inMemoryColumnarStorage.compressed": "false",  # rows are cached on disk and read once or twice
    "spark.sql.codegen.maxFields": "250",
    **STABLE_VIEW_PLANS,  # otherwise each use of a view analyses its query again
    "spark.sql.subexpressionElimination.enabled": "false",  # there are none, and each task would search for them
    "spark.sql.ui.explainMode": "simple",  # Spark formats each plan for its UI, and a decoder's plan is long
    "spark.sql.analyzer.maxIterations": "1000",  # each level of nested lambdas takes several iterations
    "spark.sql.constraintPropagation.enabled": "false",  # its memory grows exponentially with a row's aliases
    # With either, Spark 3.3 pushes struct fields down through the layers, and can lose one of a wide record.
    "spark.sql.optimizer.nestedSchemaPruning.enabled": "false",
    "spark.sql.optimizer.expression.nestedPruning.enabled": "false",
    **DATE_SETTINGS,
}

# The thresholds for disabling Parquet dictionaries. Each such setting costs a statement.
_MIN_SAMPLE_SIZE = 100
_MIN_CARDINALITY = 20_000
_MIN_RECORD_COUNT = 100_000
_MAX_DICTIONARY_SETTINGS = 40


@dataclass(frozen=True)
class Decoder:
    """The expressions and session settings that decode one topic's records for one table."""

    fields: Sequence[Field]  # the source of each column
    plan: FormatPlan
    required_settings: Mapping[str, str]  # the settings without which the expressions give wrong results
    default_settings: Mapping[str, str]  # the settings that a user can override
    needs_headers: bool  # whether the Kafka view must include the records' headers
    unmatched_columns: list[str]  # the columns that match no key of the sample or schema
    unused_keys: list[str]  # the keys of the sample or schema that no column reads
    defers_column_errors: bool = False
    explode: ExplodePlan | None = None  # with it, `plan` decodes only the record, and `explode_rows` must follow

    @property
    def row_fields(self) -> Sequence[Field]:
        """The fields of `plan.row`, in order."""
        return self.explode.record_fields if self.explode else self.fields

    def to_optimistic(self) -> Decoder:
        """Return the decoder that runs `plan.optimistic`."""
        plan = self.plan.optimistic or self.plan
        return replace(self, plan=replace(self.plan, row=plan.row, build_parser=plan.build_parser, layers=plan.layers))


def build_decoder(
    options: DecodeOptions,
    target: DecodeTarget,
    sample: Sequence[bytes],
    record_count: int,
    session: SqlSession,
    explode: str | None = None,
) -> Decoder:
    """Build the decoder. `sample` affects only its speed and diagnostics: any sample, or none, gives the same rows."""
    fields, array_path = resolve_fields(options, target), parse_array_path(explode) if explode else None
    require_exploded_wildcards(fields, array_path)
    build_plan, _ = _FORMATS[record_format := parse_choice("format", options.format, list(_FORMATS))]
    format_options = parse_format_options(record_format, options.format_options)
    context = FormatContext(sample, record_count, session, options.open_registry)
    builder = RowBuilder(fields, target, defers_column_errors=options.defers_column_errors or bool(array_path))
    plan_records = partial(build_plan, context=context, **format_options)
    explode_plan = plan_explode(builder, array_path, plan_records, record_count) if array_path else None
    if explode_plan and record_format == "json":
        explode_plan = plan_typed_elements(explode_plan, builder, plan_records)
    plan = explode_plan.record_plan if explode_plan else plan_records(builder)
    if plan.sampled_values and len(plan.unmatched_columns) == len(plan.sampled_values):
        raise InvalidMappingError(
            f"No column of {target.table} matches any key of the records. "
            f"Columns: {format_list(plan.unmatched_columns)}. Unused keys: {format_list(plan.unused_keys) or 'none'}.",
            'Check topic and table, or set the path of each column: columns={"id": "$.payload.id"}.',
        )
    patterns = {pattern for field in fields if field.time_format for pattern in field.time_format.patterns}
    for pattern in sorted(patterns):
        _require_valid_pattern(pattern, session)
    dictionary_settings = _build_dictionary_settings(target.columns, plan.sampled_values, record_count)
    return Decoder(
        explode_plan.fields if explode_plan else fields,
        plan,
        required_settings={**REQUIRED_SETTINGS, **plan.settings, **(_PATTERN_SETTINGS if patterns else {})},
        default_settings=DEFAULT_SETTINGS | dictionary_settings,
        needs_headers=plan.needs_headers or any(field.from_kafka and field.path[0] == "headers" for field in fields),
        unmatched_columns=list(plan.unmatched_columns),
        unused_keys=list(plan.unused_keys),
        defers_column_errors=builder.defers_column_errors,
        explode=explode_plan,
    )


def parse_format_options(record_format: str, options: object) -> dict[str, Any]:
    return parse_options("format_options", options or {}, _FORMATS[record_format][1])


def _require_valid_pattern(pattern: str, session: SqlSession) -> None:
    try:
        session.execute(t"VALUES (date_format(TIMESTAMP '2000-01-01', {pattern}))")  # VALUES starts no Spark job
    except StatementError:
        raise InvalidArgumentError(
            f"Spark cannot use the time pattern {pattern!r}.",
            "Use a pattern such as dd/MM/yyyy HH:mm:ss or %d/%m/%Y %H:%M:%S. The year is yyyy, not YYYY.",
        ) from None


def _build_dictionary_settings(
    columns: Sequence[Column], sampled_values: Mapping[str, Sequence[object]], record_count: int
) -> dict[str, str]:
    """Disable dictionary encoding for high-cardinality columns, where Parquet would build and then discard one."""
    if record_count < _MIN_RECORD_COUNT:
        return {}
    paths = [
        path
        for column in columns
        for path in _find_high_cardinality_leaves(column.name, column.type, sampled_values.get(column.name, ()))
        if re.fullmatch(r"[\w.]+", path)
    ]
    return {f"parquet.enable.dictionary#{path}": "false" for path in paths[:_MAX_DICTIONARY_SETTINGS]}


def _find_high_cardinality_leaves(path: str, data_type: DataType, values: Sequence[object]) -> Iterator[str]:
    """Yield the Parquet path of each leaf with at least _MIN_CARDINALITY estimated distinct values."""
    if data_type.name == "struct":
        objects = [{key.lower(): value[key] for key in value} for value in values if isinstance(value, dict)]
        for field in data_type.fields:
            members = [member for item in objects if (member := item.get(field.name.lower())) is not None]
            yield from _find_high_cardinality_leaves(f"{path}.{field.name}", field.type, members)
    elif data_type.name == "array":
        items = [item for value in values if isinstance(value, list) for item in value]
        yield from _find_high_cardinality_leaves(f"{path}.list.element", data_type.arguments[0], items)
    elif data_type.name != "map" and len(values) >= _MIN_SAMPLE_SIZE:
        duplicate_count = len(values) - len(set(map(str, values)))
        if duplicate_count <= len(values) ** 2 / (2 * _MIN_CARDINALITY):  # the expected number of collisions
            yield path
