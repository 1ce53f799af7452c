"""The Protobuf format, with one message for each record."""

from functools import partial

from ..binary.plan import build_binary_plan
from ..binary.resolver import SchemaOptions
from ..format_plan import FormatContext, FormatPlan
from ..row import RowBuilder

OPTIONS = ("schema", "message", "registry_conn_id", "framed", "schema_ids")


def build_plan(builder: RowBuilder, context: FormatContext, **format_options: object) -> FormatPlan:
    from .program import ProtobufProgram  # imports protobuf, which DAG parsing does not need

    options = SchemaOptions.parse("protobuf", format_options)
    return build_binary_plan(builder, context, options, partial(ProtobufProgram, options.message))
