"""Builds the plan of a binary format: a typed parser for each frequent schema, and then the interpreter."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from string.templatelib import Template

from ...sql.expressions import bind_value, build_case, build_if, coalesce_strings
from ..conversion import RECORD_TEXT
from ..failure import request_exact_plan
from ..format_plan import FormatContext, FormatPlan
from ..framing import prepend_schema_id
from ..json.paths import JsonNode, follow_paths
from ..json.read_schema import ReadSchema, find_unused_keys, get_path_values
from ..layers import Layers
from ..precision import PrecisionLoss
from ..row import RowBuilder
from .cursor import UnsupportedSchemaError
from .program import RecordProgram
from .resolver import MAX_TYPED_SCHEMAS, MIN_TYPED_RECORDS, SchemaOptions, SchemaResolver
from .typed_parser import add_to_layers, build_typed_row

_MAX_OPTIMISTIC_RECORDS = 500_000  # with more, a failed statement can waste more time than the shorter SQL saves


def build_binary_plan(
    builder: RowBuilder,
    context: FormatContext,
    options: SchemaOptions,
    create_program: Callable[[ReadSchema], RecordProgram],
) -> FormatPlan:
    # Each column is read with its own type, since `Field.parsed_type` concerns only from_json.
    projected_fields = [replace(field, allowed_loss=PrecisionLoss.ALL) for field in builder.projected_fields]
    schema = ReadSchema.from_fields(projected_fields)
    program = create_program(schema)
    resolver = SchemaResolver(program, context, builder.target, options)
    builder = replace(builder, is_typed=True)
    if not (fields := builder.value_fields):
        return FormatPlan(builder.build_row({}))
    payloads = resolver.group_sample()
    entries_by_start = defaultdict(list)
    for entry in payloads:
        assert entry.start is not None
        entries_by_start[entry.start].append(entry)
    examples = [program.build_example(start) for start in sorted(entries_by_start)]
    matches = {field.column.name: get_path_values(examples, field.path) for field in fields} if examples else {}

    layers, typed_rows, sample = Layers(), [], []
    data = layers.bind_column(prepend_schema_id("value", t"value")) if options.registry_conn_id else t"value"
    sizes = {start: sum(len(payloads[entry]) for entry in entries) for start, entries in entries_by_start.items()}
    for start in sorted(sizes, key=sizes.__getitem__, reverse=True)[:MAX_TYPED_SCHEMAS]:
        record_count = context.record_count * sizes[start] / max(len(context.sample), 1)
        if record_count >= MIN_TYPED_RECORDS:
            entries = entries_by_start[start]
            position = build_case((entry.has_prefix(data), len(entry.prefix) + 1) for entry in entries)
            records = program.parse_records(start, [payload for entry in entries for payload in payloads[entry]])
            sample += records
            with suppress(UnsupportedSchemaError):
                build = partial(build_typed_row, builder, *program.build_reader(start), data, position, records)
                typed_rows.append((entries, add_to_layers(build, layers, record_count)))

    def convert_json(parsed: Template) -> Template:
        nodes = {field: JsonNode(t"{parsed}.json", RECORD_TEXT, field.path) for field in fields}
        return follow_paths(nodes, builder.build_row, build_if(t"{parsed}.json IS NULL", t"{parsed}.error"))

    def build_row(source: Template, *, is_optimistic: bool = False) -> Template:
        all_entries, rows = resolver.resolve_entries(source), []
        for entries, row in typed_rows:
            outdated = [entry for entry in entries if not resolver.is_current(entry, all_entries)]
            rows.append(build_case(((entry.has_prefix(data), None) for entry in outdated), row) if outdated else row)
        last_row = (
            request_exact_plan() if is_optimistic else bind_value(resolver.build_parser(all_entries), convert_json)
        )
        return coalesce_strings([*rows, last_row])

    sampled_values = {name: list(filter(None, values)) for name, values in matches.items()}
    for field in fields if sample and not builder.element_fields else ():  # `explode` needs the example of each key
        sampled_values[field.column.name] = [
            value for value in get_path_values(sample, field.path) if value is not None
        ]
    plan = FormatPlan(t"NULL", build_parser=build_row, layers=layers.group_columns() if typed_rows else ())
    typed_count = sum(len(payloads[entry]) for entries, _ in typed_rows for entry in entries)
    has_optimistic_plan = 0 < typed_count == len(context.sample) and context.record_count <= _MAX_OPTIMISTIC_RECORDS
    return replace(
        plan,
        optimistic=replace(plan, build_parser=partial(build_row, is_optimistic=True)) if has_optimistic_plan else None,
        sampled_values=sampled_values,
        unmatched_columns=[name for name, values in matches.items() if not values],
        unused_keys=find_unused_keys(examples, schema),
        is_typed=True,
        needs_headers=options.registry_conn_id is not None,
    )
