"""Adapts a change log to a sample of its messages, and extracts the decoder's sample of rows."""

import re
from collections.abc import Callable, Sequence
from functools import cache

from ...sql.relation import Relation
from ...sql.session import SqlSession, create_views
from ..columns import IS_REMOVAL, IS_RETRACTION, REASON
from .change_log import TRUNCATES_TABLE, ChangeLog, normalize_records, unnest_changes
from .message_pattern import MessageLayout, SampledMessage


def sample_change_log(
    change_log: ChangeLog,
    values: Sequence[bytes],
    open_records: Callable[[], Relation],
    count: int,
    *,
    needs_rows: bool,
) -> tuple[ChangeLog, list[bytes]]:
    """Return `change_log` with the layout of the Kafka values `values`, and the JSON text of up to `count` rows.

    :param open_records: creates a view of a few records, if only SQL can read them
    :param needs_rows: False to return no rows if they would cost a statement
    """
    session, options, open_records = change_log.session, change_log.options, cache(open_records)
    if change_log.is_appended:
        values = []
    elif values and not change_log.wire.is_plain:
        messages = normalize_records(open_records(), change_log)
        create_views(session, messages.views)
        values = _fetch_values(session, messages.filter_rows(t"value IS NOT NULL AND {REASON} IS NULL"), count)
    sample = [
        message
        for value in values
        if (message := SampledMessage.parse(value, change_log.dialect))
        and (not (options.tables and message.source_table) or re.match(options.table_pattern, message.source_table))
    ]
    if layout := MessageLayout.infer(sample, change_log.dialect):
        change_log = change_log.with_layout(layout)
    if (regular := change_log.regular) and not (regular.converter or change_log.aliases or change_log.change_members):
        rows_by_message = [regular.extract_rows(message.text) for message in sample]
        if all(rows_by_message):
            return change_log, [row for rows in rows_by_message for row in rows or ()][:count]
    if not needs_rows:
        return change_log, []
    changes = unnest_changes(open_records(), change_log)
    create_views(session, changes.views)
    return change_log, sample_changes(session, changes, count)


def sample_changes(session: SqlSession, changes: Relation, count: int) -> list[bytes]:
    """Return the JSON text of up to `count` changed rows. The views of `changes` must exist."""
    is_valid_row = t"NOT {IS_RETRACTION} AND value IS NOT NULL AND {REASON} IS NULL"
    if IS_REMOVAL in changes.columns:  # a truncation has no column
        is_valid_row += t" AND NOT {TRUNCATES_TABLE}"
    return _fetch_values(session, changes.filter_rows(is_valid_row), count)


def _fetch_values(session: SqlSession, records: Relation, count: int) -> list[bytes]:
    return [
        bytes.fromhex(text) for (text,) in session.execute(t"SELECT hex(value) FROM {records.source} LIMIT {count}")
    ]
