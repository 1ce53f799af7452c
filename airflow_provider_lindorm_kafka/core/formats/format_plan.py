"""The input and the output of each record format's `build_plan` function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from string.templatelib import Template

from ..registry import OpenRegistry
from ..sql.session import SqlSession


@dataclass(frozen=True)
class FormatContext:
    """The information about the topic that a format can use."""

    sample: Sequence[bytes]  # the values of some records
    record_count: int  # the approximate number of records to decode
    session: SqlSession
    open_registry: OpenRegistry | None


@dataclass(frozen=True)
class FormatPlan:
    """The expressions over the Kafka view that decode a record."""

    row: Template  # the result of `RowBuilder.build_row`
    # Builds the expression that replaces `row`. It can query the FROM source that it is passed.
    build_parser: Callable[[Template], Template] | None = None
    layers: Sequence[Mapping[str, Template]] = ()  # groups of columns to add to the view first, in order
    # For each column, its values in the sample. Empty if no record of the sample is readable.
    sampled_values: Mapping[str, Sequence[object]] = field(default_factory=dict)
    unmatched_columns: Sequence[str] = ()
    unused_keys: Sequence[str] = ()
    settings: Mapping[str, str] = field(default_factory=dict)  # the session settings that the expressions require
    is_typed: bool = False  # as in `RowBuilder`
    keeps_tombstones: bool = False
    needs_headers: bool = False
    payload: Template | None = None  # replaces `value` for `row` and `layers`, if records have a registry's header
    # An ARRAY<BINARY> of a record's elements, which is NULL for a record that is one row. A NULL element is skipped.
    # `row` rejects every record that needs splitting, so a load can omit this step until the sample or a failed
    # statement shows the need. None if the format always has one row per record.
    split_expression: Template | None = None
    sample_needs_splitting: bool = False
    # A `row` and `layers` that are faster to plan, but fail the statement with `request_exact_plan` for some records.
    optimistic: FormatPlan | None = None
