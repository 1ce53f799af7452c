"""Detects key and order fields that ledger format 1 converted differently, so that stored rows would not match."""

from string.templatelib import Template

from ...errors import MappingChangedError
from ...sql.expressions import build_case, build_search
from ...sql.relation import Relation
from ...sql.session import SqlSession, create_views, fetch_value
from ...sql.template import TableName
from ...sql.types import is_reserved
from ..json_text import extract_json_members
from .change_log import ChangeLog, normalize_records, parse_messages
from .converter import is_rejected
from .rules import UNIT_SCALES, Category

_UNCHANGED_CATEGORIES = (None, Category.INTEGER, Category.FRACTION, Category.BOOLEAN)
_NUMBER = r"^-?[\d.]+\z"


def require_same_key_values(session: SqlSession, records: Relation, change_log: ChangeLog, table: TableName) -> None:
    """Check the messages in `records` for a table that format 1 wrote."""
    fields = [field for field in change_log.ranking_fields if len(field.path) == 1 and not field.from_kafka]
    categories = {str(field.path[0]): change_log.converter.get_member_category(str(field.path[0])) for field in fields}
    if not (members := [member for member in categories if categories[member] not in _UNCHANGED_CATEGORIES]):
        return
    order_paths = {str(field.path[0]) for field in fields if is_reserved(field.column.name)}

    def build_difference(index: int, member: str) -> Template:
        sent, converted = t"sent[{index}]", t"converted[{index}]"
        is_same = _build_equivalence(str(categories[member]), sent, converted, is_order_path=member in order_paths)
        return t"{sent} != {converted} AND NOT {is_rejected(converted)} AND NOT coalesce({is_same}, false)"

    converted_row = change_log.converter.select_members(members).convert_row(t"_row_", t"_root_")
    values = [extract_json_members(row, members) for row in (t"_row_", t"_result_")]
    prefix = "lindorm_kafka_legacy"  # replacing a view of the changes would release their cache
    messages = parse_messages(normalize_records(records, change_log, f"{prefix}_wire"), change_log, prefix)
    create_views(session, messages.views)
    rows = (
        t"{messages.source} LATERAL VIEW explode(_rows_) changed AS _row_ "
        t"LATERAL VIEW explode(array({converted_row})) results AS _result_ "
        t"LATERAL VIEW inline(array(struct({values}))) texts AS sent, converted"
    )
    different_member = build_case((build_difference(index, member), member) for index, member in enumerate(members))
    if member := fetch_value(session, t"SELECT min({different_member}) FROM {rows}"):
        raise MappingChangedError(
            f"An earlier release loaded {table}, and converted the field {member} incorrectly. The field is in "
            "primary_key or order_by, so corrected values would duplicate stored rows or sort incorrectly among them.",
            "Load a new snapshot of the source into a new table.",
        )


def _build_equivalence(category: str, sent: Template, converted: Template, *, is_order_path: bool) -> Template:
    """Test whether format 1 stored the same value, although `converted` differs from `sent`."""
    has_schema = t"try_element_at(_root_, 'schema') IS NOT NULL"
    if category == Category.BINARY:
        return t"false"
    if category == Category.STRING:  # format 1 decoded Debezium's decimals too
        return t"{has_schema} AND {converted} RLIKE {_NUMBER}"
    if category in UNIT_SCALES:
        return t"try_cast({sent} AS DECIMAL(38,9)) = try_cast({converted} AS DECIMAL(38,9))"
    # Format 1 read a number as a time in UTC. Without the schema, a path in order_by sorted by the number itself.
    is_number = build_search(sent, _NUMBER)
    stored = t"try_cast(IF({is_number}, concat({converted}, 'Z'), {sent}) AS TIMESTAMP)"
    is_same_rank = t"({has_schema} OR NOT {is_number})" if is_order_path else t"true"
    is_date = t"length({converted}) = length('yyyy-MM-dd')"
    return t"{is_date} OR {is_same_rank} AND try_cast({converted} AS TIMESTAMP) = {stored}"
