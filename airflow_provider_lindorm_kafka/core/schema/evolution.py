"""Adds the columns and nested fields that a window's records need, and widens types, where the table allows it."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from ..combinations import CHANGE_LOG_FORMATS
from ..config import LoadConfig
from ..errors import (
    ColumnsChangedError,
    ConcurrentModificationError,
    InvalidStatementError,
    SchemaInferenceError,
    ServiceUnavailableError,
    StatementError,
    format_list,
)
from ..formats import DEFAULT_SETTINGS, REQUIRED_SETTINGS
from ..formats.column_limits import check_column_limits
from ..formats.declared_columns import parse_declarations
from ..formats.fields import parse_source
from ..formats.precision import INFERRED_PROPERTY
from ..kafka.reader import KafkaReader, OffsetRange
from ..kafka.records import create_records_view
from ..kafka.source import trim_to_last_record
from ..ledger import DryRunLedger, Ledger, LedgerState
from ..ledger.column_history import ColumnHistory
from ..ledger.transitions import register_columns, register_input_columns, unregister_columns
from ..pipeline.decode_target import describe_decode_target
from ..pipeline.pipeline import apply_load_settings
from ..planning.plan import LoadPlan
from ..planning.slices import merge_offset_ranges
from ..retry import retry_call
from ..sql.session import SqlSession
from ..sql.template import render_sql
from ..sql.types import Column, build_definitions, parse_columns
from ..tables import TableMetadata
from ..tables.alterations import Alteration, build_alter_statements, find_alterations, widen_columns
from ..tables.validity import exclude_validity_columns, require_no_validity_names
from .column_changes.tracking import add_implied_columns, register_column_changes
from .column_changes.widening import require_widening_support, widen_to_source
from .columns import InferredColumns, infer_result_columns, infer_row_columns
from .creation import SchemaChange, infer_first_columns, require_storable_names
from .source import fetch_source_schemas

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 8

# A Hive metastore compares the text of nested types, also of an Iceberg table, unless this setting is false.
_METASTORE_SETTING = "hive.metastore.disallow.incompatible.col.type.changes"
_METASTORE_REJECTION = "have types incompatible with the existing columns"


def apply_schema_evolution(
    config: LoadConfig, table: TableMetadata, plan: LoadPlan, ledger: Ledger, kafka: KafkaReader, session: SqlSession
) -> TableMetadata:
    """Apply `schema` to an existing table, for the records of `plan`. Return the current metadata.

    Its `columns` have wider types than its description if the upsert writer must copy the table.
    """
    config, history = _track_source_columns(config, table, plan, ledger, kafka, session)
    required = _infer_required_columns(config, table, plan, ledger, kafka, session)
    required = _add_source_changes(config, table, history, required)
    input_columns = ledger.cached_state.input_columns
    if any(_is_supported(table, item) for item in find_alterations(table.columns, required)):
        new_columns = widen_columns(table.columns, required)[len(table.columns) :]
        if not table.is_iceberg and not render_sql(build_definitions(new_columns)).isascii():
            ledger.create_database()
            is_hive_format = table.description.provider == "hive"
            require_storable_names(session, table.name, ledger.name, new_columns, is_hive_format=is_hive_format)
        ledger.update_state(lambda view: register_columns(view.state, new_columns))  # concurrent runs use one type
        try:
            table = _alter_table(session, table, ledger, required)
        except StatementError as error:
            if _METASTORE_REJECTION not in error.cause:
                raise
            table = _alter_table(session, table, ledger, [column for column in required if not column.type.children])
    if ledger.cached_state.input_columns != input_columns:
        raise ColumnsChangedError("A concurrent run changed the columns of kafka_rows.", "Run the task again.")
    widened = widen_to_source(config, table, table.columns, history)  # a concurrent run may have added narrower ones
    require_widening_support(config, table, widened, ledger)
    _warn_of_unsupported_changes(config, table, find_alterations(widened, required))
    return replace(table, columns=tuple(widened))


def plan_table_evolution(
    config: LoadConfig,
    table: TableMetadata,
    plan: LoadPlan,
    ledger: DryRunLedger,
    kafka: KafkaReader,
    session: SqlSession,
) -> SchemaChange:
    """Return what `apply_schema_evolution` would do without concurrent runs."""
    config, history = _track_source_columns(config, table, plan, ledger, kafka, session)
    required = _infer_required_columns(config, table, plan, ledger, kafka, session)
    required = _add_source_changes(config, table, history, required)
    if not any(_is_supported(table, item) for item in find_alterations(table.columns, required)):
        columns = list(table.columns)
    else:
        new_columns = widen_columns(table.columns, required)[len(table.columns) :]
        state = ledger.update_state(lambda view: register_columns(view.state, new_columns)).state
        columns = _list_altered_columns(table, state, required)
    widened = widen_to_source(config, table, columns, history)
    if copied := format_list(f"{column.name} {column.type.sql}" for column in widened if column not in columns):
        logger.warning("The load would copy %s to widen these columns: %s.", table.name, copied)
    _warn_of_unsupported_changes(config, table, find_alterations(widened, required))
    statements = build_alter_statements(table.name, find_alterations(table.columns, columns))
    return SchemaChange(statements, table.with_columns(widened) if statements or copied else table)


def _track_source_columns(
    config: LoadConfig, table: TableMetadata, plan: LoadPlan, ledger: Ledger, kafka: KafkaReader, session: SqlSession
) -> tuple[LoadConfig, ColumnHistory]:
    """Return `config` with the `source_schemas` of a change log, and the history that the table's columns follow."""
    if config.schema_mode != "evolve" or config.format not in CHANGE_LOG_FORMATS:
        return config, ColumnHistory()
    if config.source_schemas is None:
        apply_load_settings(session, config, REQUIRED_SETTINGS, DEFAULT_SETTINGS)
        options = {**config.connection.source_options, "includeHeaders": "true"}
        records = create_records_view(session, config.route, _list_offset_ranges(config, plan, kafka), options)
        config = config.model_copy(update={"source_schemas": tuple(fetch_source_schemas(session, config, records))})
    history = register_column_changes(config, ledger, session)
    if config.select is not None:  # its results determine the columns
        return config, ColumnHistory()
    require_widening_support(config, table, widen_to_source(config, table, table.columns, history), ledger)
    return config, history


def _add_source_changes(
    config: LoadConfig, table: TableMetadata, history: ColumnHistory, required: Sequence[Column]
) -> Sequence[Column]:
    if history == ColumnHistory():
        return required
    return widen_to_source(config, table, add_implied_columns(config, required, history), history)


def _list_offset_ranges(config: LoadConfig, plan: LoadPlan, kafka: KafkaReader) -> list[OffsetRange]:
    ranges = merge_offset_ranges(plan.readable_entries)
    return [whole if config.route else trim_to_last_record(kafka, whole) for whole in ranges]


def _infer_required_columns(
    config: LoadConfig, table: TableMetadata, plan: LoadPlan, ledger: Ledger, kafka: KafkaReader, session: SqlSession
) -> Sequence[Column]:
    """Return the table's columns as the records need them. With `select`, also register those of `kafka_rows`."""
    table, is_evolving = exclude_validity_columns(config.mode, table), config.schema_mode == "evolve"
    has_inputs = config.select is not None and config.uses_decoder
    # A table that was created from a select's results does not show the columns that the select reads.
    is_inferred = (table.description.get_property(INFERRED_PROPERTY) or "").lower() == "true"
    lacks_inputs = has_inputs and is_inferred and not ledger.cached_state.input_columns
    if not (is_evolving or (lacks_inputs and config.schema_mode == "create")):
        return table.columns
    if is_evolving:
        table.require_named_columns()
    rows = None
    if config.uses_decoder:
        ranges = _list_offset_ranges(config, plan, kafka)
        target = describe_decode_target(config, table, ledger.cached_state)
        if lacks_inputs:
            rows = infer_first_columns(session, kafka, config, replace(target, columns=[]), plan.layout, ranges)
        else:
            rows = infer_row_columns(session, kafka, config, target, plan.layout, ranges)
        if names := format_list(map(repr, rows.omitted_keys)):
            logger.warning("%s cannot have columns named after these keys: %s.", table.name, names)
        rows = _register_inputs(config, ledger, rows) if has_inputs else rows
    if not is_evolving:
        return table.columns
    columns = infer_result_columns(session, config, rows)
    require_no_validity_names(config.mode, table.name, (column.name for column in columns))
    if {column.name.lower() for column in table.columns}.difference(column.name.lower() for column in columns):
        return table.columns  # the results of `select` match by position, or it is invalid
    check_column_limits(
        str(table.name), _list_altered_columns(table, register_columns(LedgerState(), columns), columns)
    )
    return columns


def _register_inputs(config: LoadConfig, ledger: Ledger, rows: InferredColumns) -> InferredColumns:
    """Return `rows` as the ledger has them, which may be with the types of a concurrent run."""
    computed_names = {key for key, item in parse_declarations(config.columns).items() if not item.is_decoded}
    decoded = [column for column in rows.columns if column.name.lower() not in computed_names]
    if find_alterations(parse_columns(ledger.cached_state.input_columns), decoded):
        ledger.update_state(lambda view: register_input_columns(view.state, decoded))
    computed = [column for column in rows.columns if column not in decoded]
    return replace(rows, columns=[*parse_columns(ledger.cached_state.input_columns), *computed])


def _can_change_types(table: TableMetadata) -> bool:
    """The key state of a table with a native key is immutable, so it would keep the old types."""
    return table.is_iceberg and not table.replaces_by_key


def _is_supported(table: TableMetadata, alteration: Alteration) -> bool:
    return _can_change_types(table) or (alteration.is_addition and len(alteration.path) == 1)


def _list_altered_columns(table: TableMetadata, state: LedgerState, required: Sequence[Column]) -> list[Column]:
    """Return the table's columns with those that the ledger has registered, widened to `required` if possible."""
    present = {column.name.lower() for column in (*table.columns, *table.partition_columns)}
    missing = [column for column in parse_columns(state.added_columns) if column.name.lower() not in present]
    columns = [*table.columns, *missing]
    return widen_columns(columns, required) if _can_change_types(table) else columns


def _alter_table(
    session: SqlSession, table: TableMetadata, ledger: Ledger, required: Sequence[Column]
) -> TableMetadata:
    """Alter the table until nothing is missing. Unregister the new columns of `required` if Spark rejects them."""
    pending: list[Alteration] = []  # empty unless an ALTER is being executed

    def alter_until_complete() -> TableMetadata:
        # An ALTER of a Hive table writes the whole schema, so it can undo a concurrent one. Each is checked.
        for _ in range(MAX_ATTEMPTS):
            pending.clear()
            current = table.refresh(session)
            columns = _list_altered_columns(current, ledger.read_state().state, required)
            pending.extend(find_alterations(current.columns, columns))
            if not pending:
                return current
            for statement in build_alter_statements(table.name, pending):
                session.execute(statement)
            logger.info("Added to or widened in %s: %s.", table.name, ", ".join(map(str, pending)))
        raise ConcurrentModificationError(
            f"Concurrent runs kept changing the columns of {table.name}.", "Run the task again."
        )

    def may_be_conflict(error: StatementError) -> bool:
        return bool(pending) and _METASTORE_REJECTION not in error.cause

    try:
        return retry_call(alter_until_complete, MAX_ATTEMPTS, StatementError, may_be_conflict)
    except (InvalidStatementError, ServiceUnavailableError) as error:  # a metastore reports some rejections as failures
        if not may_be_conflict(error):
            raise
        missing = {item.path[0].lower() for item in pending if item.is_addition and len(item.path) == 1}
        rejected = missing.intersection(column.name.lower() for column in required)
        ledger.update_state(lambda view: unregister_columns(view.state, rejected))
        if isinstance(error, ServiceUnavailableError):
            raise
        raise SchemaInferenceError(
            f"The columns {format_list(map(str, pending))} cannot be added to {table.name}. {error.cause}",
            'Add columns with other names or types and set their paths in `columns`, or set schema="keep".',
        ) from None


def _warn_of_unsupported_changes(config: LoadConfig, table: TableMetadata, alterations: Sequence[Alteration]) -> None:
    entries = parse_declarations(config.columns).values() if alterations else ()
    paths = (parse_source(item.name, item.source)[0] for item in entries if "$" in item.source.get("path", ""))
    mapped = {".".join(step.lower() if isinstance(step, str) else "element" for step in path) for path in paths}
    remediation = "load into an Iceberg table without a native key"
    if _can_change_types(table):
        remediation = f"have the metastore's administrator set {_METASTORE_SETTING}=false"
    if fields := [item for item in alterations if item.is_addition and ".".join(item.path).lower() not in mapped]:
        logger.warning(
            "These nested fields are not loaded, because Spark cannot add them to %s: %s. Give each a column of its "
            "own in `columns`, or %s.",
            table.name,
            format_list(map(str, fields), 50),
            remediation,
        )
    if types := [item for item in alterations if not item.is_addition]:
        logger.warning(
            "Spark cannot widen these columns of %s: %s. A value that needs the wider type is a bad record. "
            "Create a table with those types, or %s.",
            table.name,
            format_list(map(str, types), 50),
            remediation,
        )
