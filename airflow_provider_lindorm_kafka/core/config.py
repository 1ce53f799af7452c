"""The validated configuration of a load. The operator, the CLI and YAML files all produce it."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    SkipValidation,
    ValidationError,
    ValidationInfo,
)

from .arguments import (
    find_computed_names,
    normalize_format,
    parse_choice,
    parse_count,
    parse_flag,
    parse_names,
    parse_ratio,
    parse_topic_pattern,
    parse_topics,
    require_topic_or_pattern,
)
from .change_columns import add_default_columns
from .combinations import CHANGE_LOG_FORMATS, reads_decoded_rows, require_valid_combination
from .commands import CommandBuilder
from .errors import InvalidArgumentError, LimitExceededError
from .mapping_hash import hash_mapping
from .partitioning import Partitioning, get_referenced_column, is_field_path
from .registry import OpenRegistry
from .sql.template import TableName
from .sql.types import Column
from .task_settings import TaskSettings
from .window import DAY, HOUR, MINUTE, FirstLoad, Window, get_time_ms, parse_duration, parse_timezone
from .write_tracker import WriteTracker

RECORD_FORMATS = ("avro", "csv", "json", "protobuf", "raw")
MAX_SCHEMA_DEPTH = 6
MAX_TOPICS = 200
MAX_DEDUPLICATION_DAYS = 7

type ColumnSource = str | Mapping[str, Any]
"""The location of a value in a record, as in an entry of `columns`."""


@dataclass(frozen=True)
class ConnectionSettings:
    """The settings that come from the Airflow connections, `kafka_options` and `session_conf`."""

    ledger_database: TableName
    source_options: Mapping[str, str] = field(repr=False)
    user_settings: Mapping[str, object] = field(repr=False)
    open_registry: OpenRegistry | None = None


@dataclass(frozen=True)
class RunInfo:
    """The task run or command that loads.

    :param name: shown in `status`. It starts with `task_instance`, if there is one
    :param task: the DAG id and the task id. Empty for a command
    :param task_instance: `task` with its map index
    :param run_dependent: the arguments whose templates can differ between runs, such as `partition.dt`
    :param updates_settings: whether the arguments replace those that the ledger stores as a backfill's defaults
    :param is_replay: whether the records come from the quarantine table
    """

    name: str = ""
    task: str = ""
    task_instance: str = ""
    run_dependent: tuple[str, ...] = ()
    updates_settings: bool = False
    is_replay: bool = False
    event_sink: Any = field(default=None, compare=False, repr=False)
    """The `EventSink` of a task that emits asset events."""
    writes: WriteTracker = field(default_factory=WriteTracker, compare=False, repr=False)
    started_ms: int = field(default_factory=get_time_ms, compare=False, repr=False)


def _parse_with(parse: Callable[[str, Any], object]) -> BeforeValidator:
    """Adapt a parser that takes the argument's name and value. Durations have a unit suffix only internally."""
    return BeforeValidator(lambda value, info: parse(info.field_name.removesuffix("_ms"), value))


def _parse_format(argument: str, value: object) -> str:
    name = normalize_format(value)
    return name if name in _FORMATS else parse_choice(argument, value, _FORMATS)


def _check_topic_limit(topics: tuple[str, ...]) -> tuple[str, ...]:
    if len(topics) > MAX_TOPICS:
        raise LimitExceededError(
            f"topic names {len(topics):,} topics, and one task may load {MAX_TOPICS:,}.",
            'Divide them among several tasks. Those can load one table with mode="append".',
        )
    return topics


def _parse_within(argument: str, value: Any) -> int:
    if (duration_ms := parse_duration(argument, value)) > MAX_DEDUPLICATION_DAYS * DAY:
        raise LimitExceededError(
            f"{argument} is {value!r}, and the limit is {MAX_DEDUPLICATION_DAYS} days.",
            "Shorten it, since each load reads that much again. To keep one row for each key, use primary_key.",
        )
    return duration_ms


def _parse_literal(value: object, info: ValidationInfo) -> str:
    definition = LoadConfig.model_fields[str(info.field_name)]
    return parse_choice(definition.alias or str(info.field_name), value, get_args(definition.annotation))


_FORMATS = (*RECORD_FORMATS, *CHANGE_LOG_FORMATS)
_CHOICE = BeforeValidator(_parse_literal)


class LoadConfig(BaseModel):
    """The arguments of `KafkaToHiveOperator`, which documents them, in normalised form.

    `partition`, `event_time`, `format_options`, `columns` and `required` are checked against the table, when the
    pipeline is built.
    """

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)

    topics: Annotated[
        tuple[str, ...], BeforeValidator(parse_topics), AfterValidator(_check_topic_limit), Field(alias="topic")
    ] = ()
    """With `topic_pattern`, empty until `resolve_topics` has listed those that Kafka has."""
    topic_pattern: Annotated[str | None, BeforeValidator(parse_topic_pattern)] = None
    first_load: InstanceOf[FirstLoad] | None = None
    """Set for start="earliest". The ledger stores it with the first new slice."""
    table: Annotated[InstanceOf[TableName], BeforeValidator(TableName.parse)]
    grace_ms: Annotated[int, _parse_with(parse_duration), Field(alias="grace")] = MINUTE
    offset_strategy: Annotated[Literal["latest", "error"], _CHOICE] = "latest"
    min_rows: Annotated[int, _parse_with(lambda argument, value: parse_count(argument, value or 0))] = 0

    format: Annotated[str, _parse_with(_parse_format)] = "json"
    format_options: Any = None
    columns: Any = None
    required: Any = None
    where: Annotated[str | None, Field(strict=True)] = None
    explode: Annotated[str | None, Field(strict=True)] = None
    deduplicate_by: Annotated[tuple[str, ...], _parse_with(parse_names)] = ()
    deduplicate_within_ms: Annotated[int, _parse_with(_parse_within), Field(alias="deduplicate_within")] = HOUR
    route_by: SkipValidation[ColumnSource | None] = None
    select: Annotated[str | None, Field(strict=True)] = None
    expect_rows: Annotated[Literal["same", "at_most", "any"], _CHOICE] = "at_most"
    on_bad_record: Annotated[Literal["fail", "quarantine"], _CHOICE] = "fail"
    max_bad_ratio: Annotated[float, _parse_with(parse_ratio)] = 0.01
    schema_mode: Annotated[Literal["keep", "create", "evolve"], _CHOICE, Field(alias="schema")] = "keep"
    schema_depth: Annotated[int, _parse_with(parse_count), Field(le=MAX_SCHEMA_DEPTH)] = 2

    partition: SkipValidation[Mapping[str, object] | None] = None
    timezone: Annotated[InstanceOf[tzinfo], BeforeValidator(parse_timezone)] = UTC
    is_timezone_implicit: bool = False
    """`timezone` was omitted, so it is the DAG's or UTC."""
    mode: Annotated[Literal["auto", "overwrite", "append", "snapshot", "history"], _CHOICE] = "auto"
    on_existing: Annotated[Literal["fail", "skip", "replace", "keep"], _CHOICE] = "fail"
    compact: Annotated[bool, _parse_with(parse_flag)] = True
    event_time: SkipValidation[ColumnSource | None] = None
    max_lateness_ms: Annotated[int | None, _parse_with(parse_duration), Field(alias="max_lateness")] = None
    primary_key: Annotated[tuple[str, ...], _parse_with(parse_names)] = ()
    order_by: Annotated[tuple[str, ...], _parse_with(parse_names)] = ()

    connection: SkipValidation[ConnectionSettings]
    run: InstanceOf[RunInfo]
    commands: InstanceOf[CommandBuilder]
    task_settings: InstanceOf[TaskSettings]
    mapping_hash: str = ""
    route: SkipValidation[Any] = None
    """For one table of a task that has `route_by`, the `RouteSource` of its records."""
    source_schemas: SkipValidation[tuple[Any, ...] | None] = None
    """The `SourceSchema`s of this table's records in the window. With None, the load fetches them if it needs them."""
    shared_columns: frozenset[str] = frozenset()
    """The lower-case keys of `columns` that the tables of such a task share, and that this one need not use."""
    masked_paths: Mapping[str, tuple[str | int, ...]] = {}
    """What the other tables of such a task mask, as `find_masked_paths` returns it."""

    @classmethod
    def from_arguments(
        cls,
        arguments: Mapping[str, Any],
        connection: ConnectionSettings,
        run: RunInfo | None = None,
        default_timezone: tzinfo = UTC,
    ) -> Self:
        """Validate the operator's `arguments`. One that is absent or None has its default."""
        run = run or RunInfo()
        require_topic_or_pattern(arguments.get("topic"), arguments.get("topic_pattern"))
        values = {name: value for name, value in arguments.items() if value is not None} | {
            "timezone": arguments.get("timezone") or default_timezone,
            "is_timezone_implicit": not arguments.get("timezone"),
            "connection": connection,
            "run": run,
            "commands": CommandBuilder.from_arguments(arguments),
            "task_settings": TaskSettings.from_arguments(arguments, run.run_dependent),
        }
        try:
            config = cls.model_validate(values)
        except ValidationError as error:
            [first, *_] = error.errors()
            name = str(first["loc"][0])
            cause = f"{name} cannot be {values[name]!r}." if name in values else f"{name} is missing."
            raise InvalidArgumentError(cause, f"{first['msg']}.") from None
        require_valid_combination(arguments)
        if config.appends_changes and config.schema_mode != "keep":
            config = config.model_copy(update={"columns": add_default_columns(config.columns, config.format)})
        return config.model_copy(update={"mapping_hash": hash_mapping(arguments, config._get_hashed_partitioning())})

    @property
    def appends_changes(self) -> bool:
        """Whether each change of a change log becomes a row."""
        return self.format in CHANGE_LOG_FORMATS and self.mode == "append"

    @property
    def uses_decoder(self) -> bool:
        """False if `select` reads only the raw records."""
        return self.select is None or reads_decoded_rows(self.select)

    @property
    def partition_patterns(self) -> Mapping[str, object]:
        """The entries of `partition` that have a value."""
        patterns = self.partition if isinstance(self.partition, Mapping) else {}
        return {name: pattern for name, pattern in patterns.items() if pattern is not None}

    @property
    def is_snapshot(self) -> bool:
        return self.mode == "snapshot"

    @property
    def is_dynamic(self) -> bool:
        """Whether each record's values determine its partition."""
        return bool(self.event_time) or any(map(is_field_path, self.partition_patterns.values()))

    @property
    def partitioning(self) -> Partitioning:
        patterns = {str(name).strip().lower(): str(pattern) for name, pattern in self.partition_patterns.items()}
        source = self.event_time or ""
        event_time = str(source.get("path", "") if isinstance(source, Mapping) else source)
        return Partitioning(patterns, str(self.timezone), event_time, self.mode == "append")

    def with_computed_partitions(self, partition_columns: Iterable[Column]) -> Self:
        """Add to `partition` those of a table's `partition_columns` that only a `sql` in `columns` fills."""
        names = set(find_computed_names(self.columns)) - self.partitioning.partition.keys()
        added = {key: f"columns.{key}" for column in partition_columns if (key := column.name.lower()) in names}
        if not added:
            return self
        partition = {**self.partition_patterns, **added}
        others = {name: getattr(self, name) for name in ("mode", "on_existing", "primary_key", "event_time")}
        require_valid_combination({"partition": partition, **others})
        return self.model_copy(update={"partition": partition})

    def selects_topics(self, topics: tuple[str, ...]) -> bool:
        """Return whether a slice of `topics` belongs to this load."""
        pattern = self.topic_pattern
        return all(re.fullmatch(pattern, topic) for topic in topics) if pattern else topics == self.topics

    def matches_hash(self, stored_hash: str) -> bool:
        """Compare the mapping with a slice's. A format 1 ledger has only the part before the dot."""
        return stored_hash in (self.mapping_hash, self.mapping_hash.partition(".")[0])

    def format_backfill(self, window: Window, *options: str) -> str:
        return self.commands.format_backfill(self.topics, window, self.partitioning, self.task_settings, *options)

    def _get_hashed_partitioning(self) -> list[object] | None:
        """A dynamic slice pins no partition. Constants are omitted, because a template may change them in each run."""
        patterns = self.partition_patterns.items()
        variable = {str(name).lower(): value for name, value in patterns if "%" in str(value) or is_field_path(value)}
        # The hash is the same after `with_computed_partitions`. An expression can depend on the time zone.
        for name in (computed := find_computed_names(self.columns)):
            if get_referenced_column(variable.get(name)) == name:
                del variable[name]
        return [variable, str(self.timezone), self.event_time or None] if self.is_dynamic or computed else None
