"""The values of the `change.*` sources. They reach the decoder as further members of each changed row."""

from collections.abc import Collection
from string.templatelib import Template

from ...sql.expressions import bind_value, build_case, build_if, build_lambda, build_search, build_struct
from ..columns import CHANGE_FIELDS, CHANGE_TIMESTAMP_TEXT
from ..json_text import parse_json_array, parse_json_object
from .dialects import Action, Message, get_member

# A column in Maxwell's record key, whose kafka_key_format is hash or array.
_MAXWELL_KEY_COLUMN = r'(?:"pk\.|[\[,]\{")([^"]+)":'


def build_operation(message: Message) -> Template:
    """Build `change.operation` for a message of `parse_messages` that changes rows."""
    event_type = t"lower({message.event_type})"
    branches = [
        (t"_action_ != {Action.UPSERT}", t"_action_"),
        (t"{event_type} IN ('u', 'update')", "update"),
        (t"{event_type} IN ('r', 'init', 'bootstrap-insert')", "snapshot"),
    ]
    return build_case(branches, "insert")


def append_change_fields(
    row: Template, members: Collection[str], message: Message, operation: Template, absent_columns: Template
) -> Template:
    """Add `members` to the JSON object `row`. They come last, so they override any member of the same name."""
    time_ms = t"coalesce(_time_, unix_millis(`timestamp`))"
    values = {"operation": operation, "timestamp": time_ms, "position": t"_position_", **message.name_parts}
    values["omitted"] = t"coalesce({absent_columns}, array())"
    by_member = {CHANGE_FIELDS[name]: value for name, value in values.items()}
    by_member[CHANGE_TIMESTAMP_TEXT] = t"string(timestamp_millis({time_ms}))"
    fields = build_struct((member, value) for member, value in by_member.items() if member in members)

    def append_members(text: Template) -> Template:
        start = build_if(t"{text} = '{{}}'", "{", t"concat(left({text}, length({text}) - 1), ',')")
        extended = t"concat({start}, substr(to_json({fields}, map('ignoreNullFields', 'false')), 2))"
        return build_if(build_search(text, r"(?s)^\{.*\}\z"), extended, text)

    return bind_value(row, append_members) if members else row


def build_moved_row(row: Template, old_row: Template) -> Template:
    """Return the before image of an update by Canal or Maxwell if it changes the source's key, and otherwise NULL."""
    listed_keys = t"coalesce({[get_member(t'_message_', name) for name in ('pkNames', 'primary_key_columns')]})"
    keys = t"coalesce({parse_json_array(listed_keys)}, regexp_extract_all(string(key), {_MAXWELL_KEY_COLUMN}, 1))"

    def compare_keys(images: Template) -> Template:
        old, new = t"{images}.old", t"{images}.new"
        differs = build_lambda(lambda key: t"try_element_at({old}, {key}) != try_element_at({new}, {key})")
        return build_if(t"exists({keys}, {differs})", t"to_json(map_concat({new}, {old}))")

    images = build_struct([("old", parse_json_object(old_row)), ("new", parse_json_object(row))])
    return build_if(t"{old_row} IS NOT NULL", bind_value(images, compare_keys))
