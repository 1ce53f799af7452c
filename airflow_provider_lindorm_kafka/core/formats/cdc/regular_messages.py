"""Reads the messages that have the sample's layout with one regular expression, in SQL that Spark compiles.

A regular message inserts, updates or deletes rows, keeps their keys, and has only values of the expected encodings.
Any other needs the general SQL of `change_log`, which gives the same result for a regular one, far more slowly.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from string.templatelib import Template

from ...sql.expressions import NULL_STRING, build_if
from ...sql.session import SqlSession, fetch_value
from ...sql.template import Identifier, render_sql
from ..text import REPLACEMENT_CHARACTER, replace_regex
from .converter import RowConverter
from .dialects import Action, MemberPath
from .encodings import Encoding
from .message_pattern import END, KEY, MISMATCH, OLD_KEY, OLD_ROWS, ROWS, MessageLayout
from .options import ChangeOptions, build_placeholder_prefix

IS_REGULAR = Identifier("_is_regular_")

_NO_MEMBERS = t"CAST(NULL AS MAP<STRING, STRING>)"


class RegularMessages:
    """Builds the SQL for one layout. `key_members` are in lower case."""

    def __init__(
        self,
        layout: MessageLayout,
        converter: RowConverter,
        options: ChangeOptions,
        key_members: Collection[str],
        session: SqlSession,
    ) -> None:
        self.layout, self._options, self._members = layout, options, layout.dialect.members
        types = _fetch_source_types(layout, converter, session)
        encodings = {name: layout.select_encoding(name, converter.list_encodings(name, types)) for name in layout.names}
        self._conversions = {name: item.conversion for name, item in encodings.items() if item and item.conversion}
        unknown = [name for name, encoding in encodings.items() if not encoding]
        self.converter = converter.select_members(unknown, types, layout.padding) if unknown else None
        """It applies the producer's rules to the members that have no known encoding."""

        names: dict[MemberPath, str] = defaultdict(lambda: f"_member{len(names)}_")
        self.message = message = layout.dialect.build_message(lambda *path: Template(names[path]))
        parts = [message.event_type, message.source_table, message.source_time_ms, message.log_position]
        used_sql = render_sql(t"{parts}")
        self._groups = {path: name for path, name in names.items() if name in used_sql}

        values = {name: (encoding or Encoding()).pattern for name, encoding in encodings.items()}
        guard = f'(?!"(?:{build_placeholder_prefix(options.placeholder)}))' if layout.dialect.is_connect else ""
        keys = [name for name in layout.names if name.lower() in key_members]
        pattern = layout.build_pattern(values, guard, keys, self._groups, has_other_tables=bool(options.tables))
        self._regex = re.compile(pattern, re.ASCII)

    def extract_rows(self, text: str) -> list[bytes] | None:
        """Return the rows of a sampled message, with examples as converted values, or None if it has another layout."""
        groups = match.groupdict("") if (match := self._regex.match(text)) else {}
        if not groups or any(groups[name] for name in groups if name.startswith(MISMATCH)):
            return None
        rows = (groups[ROWS] or groups[OLD_ROWS]).replace(*self._row_separators)
        for name, conversion in self._conversions.items():
            rows = re.sub(self._build_token_pattern(name), f'{self._get_prefix(name)}"{conversion.example}"', rows)
        return rows.encode().split(b"\n")

    def build_layers(self, is_readable: Template) -> list[dict[str, Template]]:
        """Add IS_REGULAR, `_rows_`, and the values of `parse_messages` that describe a message."""
        is_connect, message = self.layout.dialect.is_connect, self.message
        contents = [END, ROWS, *[OLD_ROWS] * is_connect, KEY, OLD_KEY, MISMATCH, *self._groups.values()]
        parts = {name: t"_parts_[{index}]" for index, name in enumerate(contents)}

        def list_references(content: str) -> str:
            groups = self._regex.groupindex.items()
            return ",".join(f"${index}" for name, index in groups if re.fullmatch(rf"{content}(?:_\w+)?", name))

        references = {content: list_references(content) for content in contents}

        def is_unset(content: str) -> Template:
            return t"{parts[content]} = {re.sub(r'[^,]', '', references[content])}"

        # The second alternative gives empty parts. A line break in a string adds a part.
        pattern = rf"(?s)\A(?:{re.sub(r'\(\?P<\w+>', '(', self._regex.pattern)}|.*)"
        replaced = replace_regex(t"string(value)", pattern, "\n".join(references.values()))
        is_delete = t"{message.event_type} = {self._members.event_types[0]}"
        rows = build_if(is_delete, parts[OLD_ROWS], parts[ROWS]) if is_connect else parts[ROWS]
        is_same_key = t"{not self._members.has_arrays} AND {parts[OLD_KEY]} = {parts[KEY]}"
        is_ignored = t"value IS NULL OR (_source_ != '' AND NOT {self._options.build_selection(t'_source_')})"
        # Java has replaced any invalid UTF-8.
        has_rows = t"{is_unset(MISMATCH)} AND {rows} != '' AND NOT contains({rows}, {REPLACEMENT_CHARACTER})"
        is_valid = t"({is_ignored}) OR ({has_rows} AND ({is_delete} OR {is_unset(OLD_KEY)} OR ({is_same_key})))"
        is_match = t"value IS NULL OR (size(_parts_) = {len(contents)} AND {parts[END]} != '' AND ({is_valid}))"
        split_rows = t"split(replace({rows}, {self._row_separators}), '\\n')"
        return [
            {"_parts_": t"split({replaced}, '\\n')"},
            {
                name: build_if(t"{parts[name]} != ''", t"replace({parts[name]}, '\"')")
                if references[name]
                else NULL_STRING
                for name in self._groups.values()
            },
            {"_source_": message.source_table, "_time_": message.source_time_ms, "_partial_": message.may_be_partial},
            {
                IS_REGULAR.name: t"{is_readable} AND ({is_match})",
                "_action_": build_if(is_delete, Action.DELETE, Action.UPSERT),
                "_position_": build_if(t"NOT ({is_ignored})", message.log_position),
                "_rows_": build_if(t"NOT ({is_ignored})", split_rows if self._members.has_arrays else t"array({rows})"),
            },
        ]

    def convert_row(self, row: Template) -> tuple[list[dict[str, Template]], Template]:
        """Return the layers that the conversion of `row` needs, and its result."""
        tokens, numbers, converted = {}, {}, row
        for index, (name, conversion) in enumerate(self._conversions.items()):
            token, number, prefix = (
                Identifier(f"_token{index}_"),
                Identifier(f"_number{index}_"),
                self._get_prefix(name),
            )
            tokens[token.name] = t"regexp_extract({row}, {self._build_token_pattern(name)}, 1)"
            numbers[number.name] = build_if(t"{token} != ''", conversion.parse_token(t"{token}"))
            texts = t"{prefix} || {token}", t"""concat({prefix}, '"', {conversion.format_number(t"{number}")}, '"')"""
            converted = t"replace({converted}, {[build_if(t'{number} IS NOT NULL', text, '') for text in texts]})"
        layers = [tokens, numbers] if tokens else []
        return layers, self.converter.convert_row(converted, _NO_MEMBERS) if self.converter else converted

    @property
    def _row_separators(self) -> tuple[str, str]:
        """The text between two rows, which no string can contain, and its replacement."""
        start = f'{{"{self.layout.names[0]}":'
        return f"}},{self.layout.padding}{start}", f"}}\n{start}"

    def _get_prefix(self, name: str) -> str:
        return f'"{name}":{self.layout.padding}'

    def _build_token_pattern(self, name: str) -> str:
        return re.escape(self._get_prefix(name)) + "(?!null)([^,}]+)"


def _fetch_source_types(layout: MessageLayout, converter: RowConverter, session: SqlSession) -> Mapping[str, str]:
    types = layout.types
    if types and (layout.dialect.is_connect or not _is_string_map(types)):
        root = t"map({layout.dialect.members.types}, {types if isinstance(types, str) else json.dumps(types)})"
        types = json.loads(fetch_value(session, t"SELECT to_json({converter.read_source_types(root)})") or "{}")
    return {name: source_type for name, source_type in (types or {}).items() if source_type is not None}


def _is_string_map(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(item, str) for item in value.values())
