"""Plans the reset of a ledger, or the restart of a re-created topic. Nothing changes until the plan is applied."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ..errors import (
    ConcurrentModificationError,
    CorruptLedgerError,
    ServiceUnavailableError,
    UnsafeResetError,
    format_list,
)
from ..kafka.boundaries import clamp_offsets
from ..kafka.identity import describe_replacement, get_topic_identity, has_old_records
from ..kafka.reader import (
    EDGE_RECORD_COUNT,
    KafkaReader,
    OffsetRange,
    PartitionOffsets,
    TopicWatermarks,
    read_first_records,
)
from ..ledger import LedgerState
from ..ledger.state import AcceptedLoss, Cutover, TopicState
from ..ledger.store import list_tables
from ..ledger.topic_transitions import TopicStart, clear_state, replace_corrupt_state, restart_topics
from ..tables.files import drop_table, try_drop_table
from ..window import Window, get_time_ms, to_datetime
from ..writers.orphans import list_working_tables
from ..writers.upsert.key_state import drop_state_table, list_state_tables
from .adopt import TopicOffsets, format_start_offsets, resolve_offsets
from .context import TableContext

_OFFSETS_REMEDIATION = (
    "Pass the first offset to load in each partition with --offsets. `lindorm-kafka peek` shows them."
)


@dataclass(frozen=True)
class ResetPlan:
    """`effects` are shown before the prompt. `apply` raises if a concurrent run has invalidated the plan."""

    action: Literal["forget", "restart"]
    effects: list[str]
    apply: Callable[[], None]


def plan_ledger_reset(context: TableContext) -> ResetPlan:
    name = context.table.name
    try:
        state = context.ledger.read_state().state
    except CorruptLedgerError:
        return _plan_corrupt_ledger_reset(context)
    if not (state.reset or state.losses):
        context.require_topics(state, [])
    if state.swaps:
        raise UnsafeResetError(
            f"A run has not finished replacing files of {name}, and only the ledger records what remains to do.",
            "Wait for it or, if it was killed, run `lindorm-kafka clean` for the table.",
        )
    running_windows = [entry.window for entry in state.entries if entry.may_be_paused]
    _require_no_publishing_run(context, state)
    has_rows = _has_rows(context)  # after reading the ledger, so that the rows of all its committed slices are visible
    extents = {topic: extent for topic in state.topics if (extent := state.get_extent(topic))}
    effects = [
        f"Remove the slices of {topic} from the ledger of {name}: {extent}." for topic, extent in extents.items()
    ]
    effects = effects or [f"Clear the remaining state in the ledger of {name}."]
    if state.losses or state.list_adoptions(state.topics):
        effects.append("Remove its accepted losses and its adopted offsets.")
    if running_windows:
        effects.append(f"Fail any run that is still loading {format_list(running_windows, 3)}.")
    # The ledger of a wide table outlives the table, which may have been re-created with another key.
    key_state = state.upsert and state.upsert.key_state
    if clears_keys := bool(key_state and not (has_rows and key_state.is_verified)):
        effects.append("Remove primary_key, order_by and the stored newest change of each key.")
    effects.append(_describe_row_handling(has_rows, is_upsert=bool(state.upsert)))

    def clear_ledger() -> None:
        state_tables = list_state_tables(context.session, context.ledger) if clears_keys else {}
        clear_state(context.ledger, state, may_have_rows=has_rows or bool(running_windows), clears_keys=clears_keys)
        for table_id in state_tables:
            drop_state_table(context.session, context.ledger, table_id)
        if clears_keys:  # the next load would import this outdated state of IcebergCommitter
            try_drop_table(context.session, context.ledger.iceberg_state_table)
        for page in state.pages:
            try_drop_table(context.session, context.ledger.name.add_suffix(f"_p{page.id}"))

    return _build_reset_plan(context, effects, has_rows, clear_ledger)


def plan_topic_restart(context: TableContext, offsets: TopicOffsets, *, author: str) -> ResetPlan:
    """Keep each topic's old slices, and start the next at its `offsets`, or at offset 0 if those are empty."""
    kafka, state = context.kafka, context.ledger.read_state().state
    context.require_topics(state, offsets)
    starts, losses, effects = {}, [], []
    for topic, explicit_offsets in sorted(offsets.items()):
        stored, watermarks, extent = state.topics[topic], kafka.get_watermarks(topic), state.get_extent(topic)
        if not (cause := describe_replacement(kafka, watermarks, stored.identity, stored.max_offsets)):
            raise UnsafeResetError(
                f"Topic {topic} was not re-created, so loading it from its beginning would duplicate rows.",
                "Run the task, which needs no reset. To clear the ledger, omit --topic.",
            )
        assert extent
        restart_ms = extent.end_ms
        if explicit_offsets:
            boundary = resolve_offsets(watermarks, explicit_offsets)
        else:
            _require_no_loaded_records(kafka, watermarks, stored, restart_ms, cause)
            boundary = (0,) * len(watermarks.end_offsets)
        cutover = Cutover(restart_ms, boundary, author, get_time_ms())
        starts[topic] = TopicStart(get_topic_identity(kafka, watermarks), cutover)
        lost_window = Window(restart_ms, max(_find_first_timestamp(kafka, watermarks, boundary), restart_ms + 1))
        reason = "the topic was re-created or truncated"
        losses.append(
            AcceptedLoss(lost_window, OffsetRange(topic, (), ()), boundary, author, cutover.created_ms, reason)
        )
        offset_count = OffsetRange(topic, boundary, watermarks.end_offsets).offset_count
        effects += [
            cause,
            f"Keep the slices of {context.table.name} up to {_format_time(restart_ms)}, and never reload them.",
            f"Record as a loss any records that the old topic {topic} received in {lost_window}.",
            f"Load the new topic from {'--offsets' if explicit_offsets else 'its beginning'} "
            f"({offset_count:,} offsets so far), starting with the window at {_format_time(restart_ms)}.",
        ]
    return ResetPlan("restart", effects, lambda: restart_topics(context.ledger, state, starts, losses))


def _require_no_publishing_run(context: TableContext, state: LedgerState) -> None:
    for entry in (entry for entry in state.entries if entry.batch and not entry.is_committed):
        # A reset drops staged files. A staged Iceberg snapshot remains publishable, however long its run has stalled.
        if entry.may_be_paused or (entry.started_ms and context.table.is_iceberg):
            backfill = context.format_backfill(state, entry.topics, entry.window)
            raise UnsafeResetError(
                f"A run may be about to add the rows of {entry.window} to {context.table.name}, "
                "and a new ledger would load them again.",
                f"Wait for it to finish or, if it was killed, run: {backfill}",
            )


def _plan_corrupt_ledger_reset(context: TableContext) -> ResetPlan:
    name = context.table.name
    if list_tables(context.session, context.ledger.name.add_suffix("_k")):
        raise UnsafeResetError(
            f"The ledger of {name} is corrupt, and nothing else records which version of the upsert table is newest.",
            "Restore the ledger from a metastore backup, or load into a new table.",
        )
    has_rows = _has_rows(context)
    effects = [f"Replace the corrupt ledger of {name} with an empty one.", _describe_row_handling(has_rows)]
    return _build_reset_plan(
        context, effects, has_rows, lambda: replace_corrupt_state(context.ledger, has_rows=has_rows)
    )


def _build_reset_plan(
    context: TableContext, effects: list[str], has_rows: bool, clear_ledger: Callable[[], None]
) -> ResetPlan:
    if working_tables := list_working_tables(context.session, context.ledger):
        effects = [*effects, "Drop the rows that unfinished runs have staged."]

    def apply_reset() -> None:
        if not has_rows and _has_rows(context):  # a re-run can fill a partition without changing the ledger
            raise ConcurrentModificationError(
                f"A concurrent run added rows to {context.table.name} during this command, so nothing was reset.",
                "Pause the table's DAGs, and run the command again.",
            )
        clear_ledger()
        for table in working_tables:  # otherwise a stalled run could publish its batch next to the new ledger's
            drop_table(context.session, table)
        # DROP TABLE IF EXISTS does nothing if the metastore's query for the database fails.
        if working_tables and (
            remaining := working_tables.keys() & list_working_tables(context.session, context.ledger)
        ):
            raise ServiceUnavailableError(
                f"The ledger of {context.table.name} was reset, but {format_list(sorted(map(str, remaining)), 3)} "
                "still exists, so a stalled run could publish its rows.",
                "Drop it before the next load.",
            )

    return ResetPlan("forget", effects, apply_reset)


def _has_rows(context: TableContext) -> bool:
    context.session.execute(t"REFRESH TABLE {context.table.name}")
    return bool(context.session.execute(t"SELECT 1 FROM {context.table.name} LIMIT 1"))


def _describe_row_handling(has_rows: bool, *, is_upsert: bool = False) -> str:
    if not has_rows:
        return "The table is empty, so every window can then be loaded again."
    if is_upsert:
        return 'Keep the rows. The next load needs on_existing="keep".'
    return (
        "Keep the table's rows as untracked rows. A load of a partition that has any fails unless on_existing is set, "
        'and "keep" is rejected for the time that was loaded, because it would duplicate them.'
    )


def _require_no_loaded_records(
    kafka: KafkaReader, watermarks: TopicWatermarks, stored: TopicState, restart_ms: int, cause: str
) -> None:
    """Raise if the beginning of the new topic may have records that were loaded from the old one."""
    if has_old_records(kafka, watermarks, stored.identity):
        raise UnsafeResetError(
            f"{cause} It was truncated and still has loaded records, which would be duplicated.", _OFFSETS_REMEDIATION
        )
    first_records = read_first_records(kafka, watermarks.topic, watermarks.offset_range.ranges, EDGE_RECORD_COUNT)
    if any(record.timestamp < restart_ms for records in first_records.values() for record in records):
        option = format_start_offsets(watermarks, range(len(watermarks.start_offsets)))
        raise UnsafeResetError(
            f"{cause} It has records from before {_format_time(restart_ms)}. If they are copies of loaded records, "
            "as after a migration, they would be duplicated.",
            f"{_OFFSETS_REMEDIATION} If none is a copy, add: {option}",
        )


def _find_first_timestamp(kafka: KafkaReader, watermarks: TopicWatermarks, boundary: PartitionOffsets) -> int:
    """Return the timestamp of the first record from `boundary` on, or now. The old topic has no later record."""
    start_offsets = clamp_offsets(boundary, watermarks.start_offsets, None)
    unloaded = OffsetRange(watermarks.topic, start_offsets, watermarks.end_offsets)
    first_records = read_first_records(kafka, watermarks.topic, unloaded.ranges, 1)
    return min([get_time_ms(), *(record.timestamp for records in first_records.values() for record in records)])


def _format_time(time_ms: int) -> str:
    return f"{to_datetime(time_ms):%Y-%m-%d %H:%M} UTC"
