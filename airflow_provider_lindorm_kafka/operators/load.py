"""The operator that loads a topic into a table."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta, tzinfo
from typing import TYPE_CHECKING, Any

from ..assets import add_default_outlets, are_assets_enabled, emit_asset_events, table_asset
from ..core.arguments import require_topic_or_pattern
from ..core.combinations import require_valid_combination
from ..core.errors import ConflictingArgumentsError, InvalidWindowError, format_list
from ..core.partitioning import is_time_pattern
from ..core.sync_rules import SYNC_ARGUMENTS
from ..core.window import DurationInput, Window, is_earliest
from ..task import OpaqueAttribute, fail_without_retry, get_task_timezone, reschedule_unfinished_partition
from .base import KafkaWindowOperator

if TYPE_CHECKING:
    from ..core.config import ConnectionSettings, LoadConfig, RunInfo
    from ..core.kafka.reader import KafkaReader
    from ..core.ledger import Ledger
    from ..core.planning.run_window import PartitionBoundaries, RunWindow
    from ..core.result import LoadResult, LoadWindow, WindowResult
    from ..core.sql.session import SqlSession
    from ..core.sql.template import TableName
    from ..hooks import LindormHook


class KafkaToHiveOperator(KafkaWindowOperator):
    """Loads the run's window of a topic into a table, every record exactly once.

    A run without a data interval loads from the ledger's watermark to the last partition that is complete at its time.
    In a DAG with `catchup=False`, a run with one also loads the unloaded intervals since the table's newest slice.
    It updates the asset `table_asset(table)`, and `partition_asset(table)` for each partition that becomes complete, in
    addition to `outlets`, unless `outlets` is [].

    :param topic: a topic name, a list of names, or a comma-separated string; required unless `topic_pattern` is set
    :param topic_pattern: instead of `topic`, a regular expression for whole topic names; none by default. A topic
        that appears later is loaded from its beginning
    :param table: the target: `table`, `database.table` or `catalog.database.table`. With `route_by`, a template such
        as `ods.events_{route}`, or a dict from each value to a table, to a dict of `table` and other arguments, or to
        None, which skips it. Its key "*" stands for all other values
    :param route_by: the value that selects each record's table: a `$.json.path`, a field such as `kafka.topic` or
        `change.table`, or a column; by default there is one table
    :param partition: for each partition column, a strftime pattern, a constant, a field such as `$.region`, or a
        column such as `columns.region`; none by default
    :param timezone: the time zone of `partition` patterns and of times without an offset; by default the DAG's, or
        else UTC
    :param columns: the source of each listed column: a `$.json.path`, a field such as `kafka.offset`, or
        `{"sql": expression}`. A name that the table lacks is an intermediate value. Other columns are matched by name
    :param where: a Spark SQL predicate over the columns; other rows are skipped. By default every row is loaded
    :param explode: the `$.json.path` of an array, each element of which is a row; by default a record is one row
    :param deduplicate_by: the columns or paths of a key, of which only the first record is kept; none by default
    :param deduplicate_within: how long after a record another with its key is a duplicate: a timedelta, seconds, or
        text such as "2h"; one hour by default
    :param select: a query or `.sql` file that returns the table's columns from `kafka_tbl` (raw) or `kafka_rows`
        (decoded); by default the decoded rows are loaded
    :param mode: "auto" (default) overwrites a partition that a slice fully covers and appends to others;
        "overwrite" always overwrites; "append" always appends, and stores each change of a change log as a row.
        With `primary_key`, "history" keeps every version of each row, with `valid_from` and `valid_to`,
        and "snapshot" stores the whole table in each time partition
    :param on_existing: if a partition has untracked rows: "fail" (default), "skip" the slice, "replace" the rows
        (in overwrite mode), or "keep" them and append
    :param offset_strategy: if a Kafka partition has no record at or after `start`: "latest" (default) reads the
        other partitions, "error" fails
    :param grace: how long after the window's end to wait for Kafka partitions that have no later record: a
        timedelta, seconds, or text such as "90s"
    :param min_rows: fail before registering any slice if the window has fewer rows, so that a retry includes late
        records; no minimum by default
    :param format: the encoding of record values: "json" (default), "csv", "raw", "avro", "protobuf", or a change
        log: "debezium-json", "debezium-avro", "canal-json", "maxwell-json"
    :param format_options: a dict of options for `format`; by default that format's defaults
    :param required: the columns for which a record must have a value, or else it is bad; none by default
    :param on_bad_record: "fail" (default) fails the load; "quarantine" writes the record to `<table>_quarantine`
    :param max_bad_ratio: the fraction of a slice's records that may be quarantined, from 0 to 1; 0.01 by default
    :param schema: "keep" (default) never changes the table; "create" creates a missing table; "evolve" also adds
        columns for new keys and, on Iceberg, nested fields and wider types. It follows a change log's renamed,
        dropped and widened columns
    :param schema_depth: how many levels of nested objects `schema` infers as structs, from 0 to 6; 2 by default.
        Deeper objects are JSON strings
    :param expect_rows: how many rows `select` may return, compared with the records: "at_most" (default), "same"
        or "any"
    :param event_time: the time that selects each record's partition: a `$.json.path`, a column,
        `kafka.timestamp` or `change.timestamp`; by default the slice's time
    :param max_lateness: a record whose `event_time` precedes its Kafka timestamp by more is bad: a timedelta,
        seconds, or text such as "3d". By default, only times before 2000 are bad
    :param primary_key: the column or columns to upsert by, keeping the newest row of each key; by default the
        key that a columnar table declares, or else every row is kept
    :param order_by: the columns or paths that decide a key's newest row, before the position in Kafka; none by
        default. Requires `primary_key`
    :param compact: whether to merge appended files into files of about 128 MB, when a partition becomes complete or
        an unpartitioned table has grown; True by default
    """

    template_fields: Sequence[str] = (
        *KafkaWindowOperator.template_fields,
        *("topic", "topic_pattern", "table", "partition", "timezone", "select", "offset_strategy"),
        *("kafka_sql", "load_sql"),
    )
    template_fields_renderers = dict.fromkeys(("select", "kafka_sql", "load_sql"), "sql")
    sql_field = "select"

    _results = OpaqueAttribute()
    _unrendered = OpaqueAttribute()

    def __init__(
        self,
        *,
        topic: str | Sequence[str] | None = None,
        table: str | Mapping[Any, Any],
        partition: Mapping[str, object] | None = None,
        timezone: str | tzinfo | None = None,
        columns: Mapping[str, Any] | None = None,
        select: str | None = None,
        mode: str = "auto",
        on_existing: str = "fail",
        offset_strategy: str = "latest",
        grace: DurationInput = "1m",
        min_rows: int | None = None,
        format: str = "json",
        format_options: Mapping[str, Any] | None = None,
        required: Sequence[str] = (),
        on_bad_record: str = "fail",
        max_bad_ratio: float = 0.01,
        schema: str = "keep",
        schema_depth: int = 2,
        expect_rows: str = "at_most",
        event_time: str | Mapping[str, Any] | None = None,
        max_lateness: DurationInput | None = None,
        primary_key: str | Sequence[str] | None = None,
        order_by: str | Sequence[str] | None = None,
        where: str | None = None,
        explode: str | None = None,
        deduplicate_by: str | Sequence[str] | None = None,
        deduplicate_within: DurationInput | None = None,
        route_by: str | Mapping[str, Any] | None = None,
        topic_pattern: str | None = None,
        compact: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.topic = topic
        self.table = table
        self.partition = partition
        self.timezone = timezone
        self.columns = columns
        self.select = select
        self.mode = mode
        self.on_existing = on_existing
        self.offset_strategy = offset_strategy
        self.grace = grace
        self.min_rows = min_rows
        self.format = format
        self.format_options = format_options
        self.required = required
        self.on_bad_record = on_bad_record
        self.max_bad_ratio = max_bad_ratio
        self.schema = schema
        self.schema_depth = schema_depth
        self.expect_rows = expect_rows
        self.event_time = event_time
        self.max_lateness = max_lateness
        self.primary_key = primary_key
        self.order_by = order_by
        self.where = where
        self.explode = explode
        self.deduplicate_by = deduplicate_by
        self.deduplicate_within = deduplicate_within
        self.route_by = route_by
        self.topic_pattern = topic_pattern
        self.compact = compact
        require_topic_or_pattern(topic, topic_pattern)
        require_valid_combination(vars(self), is_rendered=False)
        self._results = []
        self.prepare_template()
        dag = self.dag if self.has_dag() else None
        if are_assets_enabled(kwargs, dag, self.task_group):
            has_partitions = isinstance(partition, Mapping) and any(map(is_time_pattern, partition.values()))
            self.outlets = add_default_outlets(
                self.outlets, dag, self.task_id, self._targets, self.lindorm_conn_id, has_partitions=has_partitions
            )

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:
        """Add the outlets here, because a mapped task is constructed only when it runs."""
        partial = super().partial(**kwargs)
        arguments = partial.kwargs
        if are_assets_enabled(kwargs, arguments["dag"], arguments["task_group"]):
            arguments["outlets"] = add_default_outlets(arguments.get("outlets"), arguments["dag"], arguments["task_id"])
        return partial

    def prepare_template(self) -> None:
        # Airflow calls this after it reads a .sql file. A rendered select can differ between runs, so it is not hashed.
        names = ("topic", "topic_pattern", "table", "partition", "timezone", "select")
        self._unrendered = {name: value for name, value in vars(self).items() if name in (*names, *SYNC_ARGUMENTS)}

    @property
    def _targets(self) -> object:
        """The tables and templates that the arguments name, in the form of `table`."""
        return self.table

    def list_partition_boundaries(self) -> list[PartitionBoundaries]:
        """Return the partition boundaries of each table. Adjacent sensors and audits also stop at them."""
        from ..core.planning.run_window import PartitionBoundaries

        tables = vars(self).get("tables") or self.table
        entries = [entry for entry in tables.values() if entry] if isinstance(tables, Mapping) else []
        overrides = [entry if isinstance(entry, Mapping) else {} for entry in entries]
        overrides += [] if isinstance(self.table, Mapping) else [{}]
        zone = get_task_timezone(self, self.timezone)
        return [PartitionBoundaries.from_arguments({**vars(self), **entry}, zone) for entry in overrides]

    def execute(self, context: Any) -> dict[str, Any]:
        # Imported late to keep DAG parsing fast.
        from ..core.config import LoadConfig
        from ..core.load import TableLoader
        from ..core.maintenance.idle_tables import finish_routed_tables
        from ..core.result import measure_watermark
        from ..core.routing.result import require_no_errors
        from ..core.sync.config import parse_task
        from ..core.sync.task import open_task

        start_time, self._results = time.monotonic(), []
        hook = self.create_hook()
        with fail_without_retry():
            arguments = self._collect_arguments(context, hook)
            routed = parse_task(*arguments) if self.route_by or "include" in vars(self) else None
            config = routed.base if routed else LoadConfig.from_arguments(*arguments)
            run = self._resolve_window(context, config.timezone)
            with hook.open_log() as kafka, self.open_recorded_session(hook, is_load=True) as session:
                if not routed:
                    loader = TableLoader(config, run.window, kafka, session.sql_session)
                    result = self._load(config, run, kafka, session.sql_session, loader.load_window, loader.open_ledger)
                    if not result:
                        empty = self._report_empty_run(context, run, loader.open_ledger())
                        return empty | {"partitions": [], "skipped_partitions": []}
                    self._report_results(context, config, [result], result.to_asset_extra(), start_time)
                    return result.to_dict()
                task = open_task(routed, run.window, kafka, session.sql_session)
                total = self._load(task.config, run, kafka, task.session, task.load_window, lambda: task.ledger)
                if not total:
                    empty = self._report_empty_run(context, run, task.ledger)
                    return empty | {"messages_read": 0, "routing_table": str(task.table.name), "tables": {}}
                if not total.errors:
                    finish_routed_tables(routed, total, task.session)
                self._report_results(context, config, list(total.results.values()), total.to_asset_extra(), start_time)
                self._send_metrics(total.table.name, total.metrics, measure_watermark(total.ledger), start_time)
                require_no_errors(total.errors, total.results)
                return total.to_dict()

    def _resolve_window(self, context: Any, timezone: tzinfo) -> RunWindow:
        from ..core.planning.run_window import WindowSource
        from ..schedule import resolve_run_window
        from .templates import find_run_dependent_arguments

        def resolve_bounds(start: Any, end: Any) -> RunWindow:
            return resolve_run_window(context, self.get_dag(), start, end, timezone, self.list_partition_boundaries)

        run = resolve_bounds(None if is_earliest(self.start) and not self.end else self.start, self.end)
        if is_earliest(self.start) and self.end:
            with suppress(InvalidWindowError):
                own = resolve_bounds(None, None)
                if own.source is WindowSource.INTERVAL and own.window.end_ms == run.window.end_ms:
                    run = replace(run, window=own.window)
        reschedule_unfinished_partition(run)
        dated = find_run_dependent_arguments(self._unrendered, self.get_template_env(), only_dates=True)
        if run.starts_at_watermark and (names := list(dated)):
            raise ConflictingArgumentsError(
                f"The template in {format_list(names)} uses the logical date or the data interval. This run has no "
                "data interval and loads the records before its logical date, so they would get the wrong date.",
                'Use strftime patterns, as in partition={"dt": "%Y-%m-%d"}, or set start and end, '
                "or schedule the DAG with CronDataIntervalTimetable.",
            )
        return run

    def _load[R: WindowResult](
        self,
        config: LoadConfig,
        run: RunWindow,
        kafka: KafkaReader,
        session: SqlSession,
        load: LoadWindow[R],
        open_ledger: Callable[[], Ledger | None],
    ) -> R | None:
        from ..core.maintenance.dag_run import load_dag_run

        if run.interval_ms:  # lets errors suggest `airflow backfill create`
            settings = replace(config.task_settings, dag_id=self.dag_id, interval_ms=run.interval_ms)
            settings = replace(settings, ends_at_tick=run.starts_at_watermark)
            config = config.model_copy(update={"task_settings": settings})
        return load_dag_run(config, run, kafka, session, load, open_ledger, from_earliest=is_earliest(self.start))

    def _report_empty_run(self, context: Any, run: RunWindow, ledger: Ledger | None) -> dict[str, Any]:
        from ..core.kafka.readiness import Readiness
        from ..core.result import format_watermark, sum_counts

        self.log.info("This run has nothing to load: %s belongs to other runs.", run.window)
        if getattr(context.get("ti"), "task", None) is self:
            self.outlets = []  # Airflow emits an event for each outlet of the running copy of the task
        window = Window(run.window.end_ms, run.window.end_ms).to_dict()
        counts = sum_counts([]) | {"rows_added": 0}
        watermark = ledger and format_watermark(ledger)
        return {"window": window, "watermark": watermark, "offsets": {}, **counts, **Readiness(True, "").to_dict()}

    def _report_results(
        self,
        context: Any,
        config: LoadConfig,
        results: Sequence[LoadResult],
        extra: Mapping[str, Any],
        start_time: float,
    ) -> None:
        """Provide each table's lineage, asset event and metrics. `extra` is for the events of other outlets."""
        from ..core.result import measure_watermark

        self._results = results
        if "outlet_events" in context:
            tables = [
                (table_asset(name.sql, self.lindorm_conn_id), result.to_asset_extra())
                for result in results
                for name in (result.pipeline.config.table, result.table.name)
            ]
            emit_asset_events(context["outlet_events"], self.outlets, tables, extra)
        if sink := config.run.event_sink:
            self.outlets = sink.emit_events(context["outlet_events"], self.outlets)  # Airflow reads them after execute
        for result in results:
            gauges = {**result.lag, **measure_watermark(result.ledger)}
            self._send_metrics(result.table.name, result.metrics, gauges, start_time)

    def _send_metrics(
        self, table: TableName, counts: Mapping[str, int], gauges: Mapping[str, int], start_time: float
    ) -> None:
        from .metrics import send_metrics

        with self.suppress_reporting_errors("send its metrics"):
            send_metrics(table, counts, gauges, timedelta(seconds=time.monotonic() - start_time))

    def _collect_arguments(
        self, context: Any, hook: LindormHook
    ) -> tuple[dict[str, Any], ConnectionSettings, RunInfo, tzinfo]:
        """Return the parameters of `LoadConfig.from_arguments`."""
        from ..core.config import RunInfo
        from ..hooks.registry import open_registry
        from .partition_events import AirflowEventSink
        from .templates import add_unrendered_selects, find_run_dependent_arguments

        task = " ".join(filter(None, (self.has_dag() and self.dag_id, self.task_id)))
        map_index = getattr(context.get("ti"), "map_index", None)
        task_instance = task if map_index in (None, -1) else f"{task}[{map_index}]"
        has_run_conf = bool(getattr(context.get("dag_run"), "conf", None))
        select = self._unrendered["select"]
        run_dependent = find_run_dependent_arguments(
            self._unrendered, self.get_template_env(), has_run_conf=has_run_conf
        )
        name = " ".join(filter(None, (task_instance, context.get("run_id"))))
        names = self._unrendered.keys() & {"table", "tables"}
        tables = {name: add_unrendered_selects(getattr(self, name), self._unrendered[name]) for name in names}
        emits_events = self.outlets and "outlet_events" in context and "ti" in context
        sink = AirflowEventSink(context["ti"], self.lindorm_conn_id) if emits_events else None
        return (
            vars(self) | tables | {"unrendered_select": select if isinstance(select, str) else None},
            replace(hook.get_connection_settings(), open_registry=open_registry),
            RunInfo(name, task, task_instance, tuple(run_dependent), updates_settings=True, event_sink=sink),
            get_task_timezone(self),
        )

    def get_openlineage_facets_on_start(self) -> Any:
        from .lineage import build_start_lineage

        return build_start_lineage(self._hook or self.create_hook(), self.topic, self._targets)

    def get_openlineage_facets_on_complete(self, task_instance: object) -> Any:
        """Return the load's lineage. OpenLineage also calls this after a failure."""
        from .lineage import build_load_lineage

        if self._hook and self._results:
            return build_load_lineage(self._hook, self._results)
        return self.get_openlineage_facets_on_start()
