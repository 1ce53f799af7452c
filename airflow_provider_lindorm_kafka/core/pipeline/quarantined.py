"""One slice's rows in the quarantine table, as a source of records.

The other rows of a bad row's record may be loaded already. So a reason starts with the row's position in its record,
and a replay decodes the whole record and skips every row at another position.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string.templatelib import Template

from ..combinations import CHANGE_LOG_FORMATS
from ..config import LoadConfig
from ..formats.columns import (
    ELEMENT_INDEX,
    INDEX,
    IS_EXCLUDED,
    IS_SKIPPED,
    IS_SPLIT,
    OFFSET,
    PARTITION,
    RAW_KEY,
    RAW_VALUE,
    REASON,
    TIMESTAMP,
    TOPIC,
)
from ..formats.explode import parse_array_path
from ..formats.fields import format_path
from ..kafka.reader import OffsetRange, PartitionOffsets
from ..kafka.source import HEADERS_COLUMN, KAFKA_COLUMNS, create_kafka_view, includes_headers
from ..sql.expressions import build_if
from ..sql.relation import Relation
from ..sql.session import SqlSession, build_view_statement, create_views
from ..sql.template import Identifier, join_sql
from ..sql.types import RESERVED_PREFIX, Column, DataType
from ..window import Window
from .stages import split_records

QUARANTINED_VIEW = Identifier("lindorm_kafka_quarantined")
STORED_COLUMNS = (TOPIC, PARTITION, OFFSET, TIMESTAMP, RAW_KEY, RAW_VALUE, REASON)
IS_REPLAYED = Column(f"{RESERVED_PREFIX}is_replayed", DataType("boolean"))  # NULL for a tombstone, which is replayed

_COORDINATES = [TOPIC, PARTITION, OFFSET]
_SPLIT_PREFIX, _CHANGE_PREFIX = r"^element (\d+): ", r"^change (\d+): "
_ELEMENT_PREFIX = r"^(?:element \d+: )?element (\d+) of "


def label_changes(bad_rows: Relation, rows: Relation, config: LoadConfig) -> Relation:
    """Start the REASON of each of `bad_rows` with its position, if its message has several changes in `rows`."""
    index = _build_change_index(config)
    batched = t"SELECT DISTINCT {_COORDINATES}, true AS _is_batched_ FROM {rows.source} WHERE {index} > 0"
    joined = bad_rows.with_query(t"SELECT * FROM ({bad_rows.query}) LEFT JOIN ({batched}) USING ({_COORDINATES})")
    labelled = t"concat('change ', {index} + 1, ': ', {REASON})"
    return joined.with_columns({REASON: build_if(t"_is_batched_", labelled, REASON)})


@dataclass(frozen=True)
class QuarantinedRecords:
    """A `RouteSource` that reads QUARANTINED_VIEW, and no offset of Kafka.

    :param split_expression: the pipeline's, for the records that were bad as a whole
    """

    config: LoadConfig
    session: SqlSession
    split_expression: Template | None = None

    def parse_positions(self, stored_rows: Template) -> Template:
        """Build the definition of QUARANTINED_VIEW from a query of the quarantine table."""

        def parse_index(pattern: str) -> Template:
            return t"try_cast(regexp_extract(reason, {pattern}, 1) AS INT) - 1"

        path = format_path(parse_array_path(self.config.explode)) if self.config.explode else ""
        is_same_array = t"startswith(regexp_replace(reason, {_ELEMENT_PREFIX}, ''), {f'{path}: '})"
        element = parse_index(_ELEMENT_PREFIX)
        fields = (t"topic", t"`partition`", t"`offset`", t"`timestamp`", t"key", t"value", t"reason")
        items = [
            *(t"{field} AS {column}" for field, column in zip(fields, STORED_COLUMNS, strict=True)),
            t"{parse_index(_SPLIT_PREFIX)} AS _split_",
            t"{parse_index(_CHANGE_PREFIX)} AS _change_",
            t"IF({element} IS NULL OR {is_same_array}, {element}, -1) AS _element_",  # -1 matches no row
        ]
        # A masked record has neither a key nor a value. Of an array's elements, only the first has the value.
        has_payload = t"count(coalesce({RAW_KEY}, {RAW_VALUE})) OVER (PARTITION BY {_COORDINATES}, _split_) > 0"
        return t"SELECT *, {has_payload} AS _has_payload_ FROM (SELECT {items} FROM ({stored_rows}))"

    def get_boundaries(self, topic: str, window: Window) -> dict[int, PartitionOffsets]:
        return {}

    def get_counts(self, offset_ranges: Sequence[OffsetRange]) -> None:
        return None

    def sample_values(self, offset_ranges: Sequence[OffsetRange], count: int) -> list[bytes]:
        query = t"SELECT hex({RAW_VALUE}) FROM {QUARANTINED_VIEW} WHERE {RAW_VALUE} IS NOT NULL LIMIT {count}"
        return [bytes.fromhex(text) for (text,) in self.session.execute(query)] if offset_ranges else []

    def create_view(
        self, session: SqlSession, name: Identifier, offset_ranges: Sequence[OffsetRange], options: Mapping[str, str]
    ) -> Relation:
        if not offset_ranges:
            return create_kafka_view(session, name, [], options)
        headers = {HEADERS_COLUMN: t"CAST(array() AS {HEADERS_COLUMN.type})"} if includes_headers(options) else {}
        values = (t"max({RAW_KEY})", t"max({RAW_VALUE})", *_COORDINATES, t"max({TIMESTAMP})", t"CAST(NULL AS INT)")
        fields = dict(zip(KAFKA_COLUMNS, values, strict=True)) | headers
        query = (
            t"(SELECT {[t'{value} AS {column}' for column, value in fields.items()]}, _split_ "
            t"FROM {QUARANTINED_VIEW} WHERE _has_payload_ GROUP BY {_COORDINATES}, _split_)"
        )
        records = Relation(query, tuple(fields))
        if self.config.format in CHANGE_LOG_FORMATS:
            records = records.select_columns(records.columns)
        else:
            records = self._restore_elements(records)
        session.execute(build_view_statement(name, records.query))
        return Relation.from_view(name, records.columns)

    def mark_loaded_rows(self, rows: Relation) -> Relation:
        """The stage that adds IS_REPLAYED, and skips the rows that the quarantine does not have."""
        # A record that is now bad as a whole has one row, which stands for no position.
        is_change = t"count(*) OVER (PARTITION BY {_COORDINATES}) > 1"
        is_element = t"{REASON} IS NULL OR {REASON} RLIKE {_ELEMENT_PREFIX}"
        is_part = is_change if self.config.format in CHANGE_LOG_FORMATS else is_element
        positions = t"SELECT DISTINCT {_COORDINATES}, _split_, _change_, _element_ FROM {QUARANTINED_VIEW}"
        marked = rows.with_query(
            t"SELECT decoded.*, quarantined.{OFFSET} IS NOT NULL AS {IS_REPLAYED} "
            t"FROM (SELECT *, {is_part} AS _is_part_ FROM ({rows.query})) decoded LEFT JOIN ({positions}) quarantined "
            t"ON {self._match_position(rows)} AND (_is_part_ OR coalesce(_change_, _element_) IS NULL)",
            [*rows.columns, IS_REPLAYED],
        )
        is_skipped = t"NOT {IS_REPLAYED}" + (t" OR {IS_SKIPPED}" if IS_SKIPPED in rows.columns else t"")
        exclusion = {IS_EXCLUDED: t"{IS_REPLAYED} AND {IS_EXCLUDED}"} if IS_EXCLUDED in rows.columns else {}
        return marked.with_columns({REASON: build_if(IS_REPLAYED, REASON), IS_SKIPPED: is_skipped, **exclusion})

    def select_unread_rows(self, rows: Relation) -> Template:
        """Select the STORED_COLUMNS of the quarantined rows that are masked, or whose position `rows` lack."""
        return (
            t"SELECT {list(STORED_COLUMNS)} FROM (SELECT * FROM {QUARANTINED_VIEW} "
            t"WHERE NOT _has_payload_ OR coalesce(_change_, _element_) IS NOT NULL) quarantined "
            t"LEFT ANTI JOIN ({rows.query}) decoded ON {self._match_position(rows)} AND {IS_REPLAYED}"
        )

    def _match_position(self, rows: Relation) -> Template:
        is_change_log = self.config.format in CHANGE_LOG_FORMATS
        indexes = {
            "_split_": INDEX,
            "_change_": _build_change_index(self.config) if is_change_log else None,
            "_element_": ELEMENT_INDEX if ELEMENT_INDEX in rows.columns else None,
        }
        conditions = [t"quarantined.{column} = decoded.{column}" for column in _COORDINATES]
        conditions += [t"({Identifier(name)} IS NULL OR {Identifier(name)} = {indexes[name]})" for name in indexes]
        return join_sql(conditions, t" AND ")

    def _restore_elements(self, records: Relation) -> Relation:
        """An element of a split record was stored alone. It keeps its index, which orders the changes of a key."""
        elements = records.with_columns({INDEX: t"coalesce(_split_, 0)", IS_SPLIT: t"_split_ IS NOT NULL"})
        if not self.split_expression:
            return elements
        whole_records = elements.filter_rows(t"NOT {IS_SPLIT}").select_columns(records.columns)
        split = split_records(whole_records, self.split_expression)
        create_views(self.session, split.views)
        columns = list(elements.columns)
        return elements.with_query(
            t"SELECT {columns} FROM {elements.source} WHERE {IS_SPLIT} "
            t"UNION ALL SELECT {columns} FROM {split.source} WHERE value IS NOT NULL OR NOT {IS_SPLIT}"
        )


def _build_change_index(config: LoadConfig) -> Template:
    """An upsert reserves two indexes for each change, because an update of a key is also a retraction."""
    return t"{INDEX}" if config.appends_changes else t"{INDEX} DIV 2"
