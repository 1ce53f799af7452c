"""The Avro format, with one datum in the binary encoding for each record."""

from functools import partial

from ..binary.plan import build_binary_plan
from ..binary.resolver import SchemaOptions
from ..format_plan import FormatContext, FormatPlan
from ..row import RowBuilder

OPTIONS = ("schema", "registry_conn_id", "framed", "schema_ids")


def build_plan(builder: RowBuilder, context: FormatContext, **format_options: object) -> FormatPlan:
    from .program import AvroProgram  # imports fastavro, which DAG parsing does not need

    options = SchemaOptions.parse("avro", format_options)
    reader_schema = options.schema if options.registry_conn_id else None
    return build_binary_plan(
        builder,
        context,
        options,
        partial(AvroProgram, builder.projected_fields, reader_schema, session=context.session),
    )
