"""The conditions under which from_json succeeds with a wrong result. A false positive costs only time.

Searching the record's text is expensive, so each search is guarded by a cheap test of the parsed values.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import groupby
from string.templatelib import Template

from ...sql.expressions import build_if, build_lambda, build_or, build_search, escape_regex
from ..json_text import LONE_SURROGATE
from ..layers import Layers
from ..precision import may_round_integer
from .read_schema import ReadSchema

type _Condition = Template | None  # None is never true
type _NodeTest = Callable[[Template, ReadSchema], _Condition]

VALUE_TEXT = t"CAST(value AS STRING)"

_JAVA_DOUBLE = r'^(?:-?\d++\.\d++(?:E-?\d++)?|"-?Infinity"|"NaN")\z'
# A double preserves up to 15 digits. Between 0.001 and 10,000,000, without trailing zeros, it also keeps their text.
_VALUE_MAY_CHANGE = r"-?(?:[\d.]++[eE]|(?=\d++\.)[\d.]{17}|NaN|Inf)"
_TEXT_MAY_CHANGE = rf"(?:{_VALUE_MAY_CHANGE}|-?(?:\d{{8,}}+\.|0\.000|\d++\.\d++(?<=\d0)))"
_VALUE_PREFIX = r"[:,\[]\s*+"
# Java finds a pattern that starts with a literal by Boyer-Moore, about 15 times as fast as one of several keys.
_MAX_LITERAL_SEARCHES = 12
_LITERAL_KEY = re.compile(r"[\w .-]+", re.ASCII)


def build_fallback_condition(record: Template, schema: ReadSchema, layers: Layers, *, is_short: bool) -> _Condition:
    """Test whether the parsed `record`, which is NULL if it is malformed, needs the general parser.

    :param is_short: omit the guards, which have SQL for each column, wherever a search is precise without them
    """
    has_case_variant = _has_case_variant(schema)
    conditions = [
        t"{record} IS NULL",
        t"encode({VALUE_TEXT}, 'UTF-8') != value",  # from_json replaces invalid UTF-8, as encode does
        _search_nodes(record, schema, _has_suspect_value),
        _has_unsafe_escape(schema),
        has_case_variant if is_short else _build_and(_may_miss_key(record, schema, layers), has_case_variant),
    ]
    for preserves_text, pattern in ((False, _VALUE_MAY_CHANGE), (True, _TEXT_MAY_CHANGE)):
        keys = [node.key for node in schema.iterate_nodes() if node.is_text and node.preserves_text == preserves_text]
        search_values = partial(_search_values, keys)
        search_leaves = partial(_search_text_leaves, record, schema, preserves_text=preserves_text)
        is_unguarded = is_short and all(keys)
        # from_json converts a float to a double even if it is read as text, and even inside an object or array.
        if keys:
            has_float = search_values(pattern, may_split=not is_short)
            conditions.append(has_float if is_unguarded else _build_and(search_leaves(_is_float), has_float))
        if keys and preserves_text:
            has_container = search_values(r"[\[{]", may_split=False) if is_unguarded else search_leaves(_is_container)
            conditions.append(_build_and(has_container, build_search(VALUE_TEXT, _VALUE_PREFIX + pattern)))
    return build_or(conditions)


def _has_suspect_value(value: Template, schema: ReadSchema) -> _Condition:
    """Test for a number that is too large for its type, or a key that competes with the parsed one."""
    if schema.type_name == "double":
        return may_round_integer(value)
    indexes = range(len(schema.members), len(schema.members) + len(schema.competing_keys))
    return t"coalesce({[t'{value}.f{index}' for index in indexes]}) IS NOT NULL" if indexes else None


def _has_null_member(value: Template, schema: ReadSchema) -> _Condition:
    conditions = (t"{value}.f{index} IS NULL" for index in range(len(schema.members)))
    return _build_and(t"{value} IS NOT NULL", build_or(conditions))


def _may_miss_key(record: Template, schema: ReadSchema, layers: Layers) -> _Condition:
    """Test whether a member is NULL, which it can be because its key has another case.

    The regular expression that decides this costs as much as from_json. The keys that are often NULL therefore get
    a search for a literal in the lower-case text first.
    """
    conditions = dict(_iterate_null_conditions(record, schema))
    keys = {is_null: member.key for is_null, member in conditions.items() if member and member.is_often_null}
    if not _has_literal_searches(keys.values()):
        return build_or(conditions)
    lower_case = layers.bind_column(build_if(t"{record} IS NOT NULL AND {build_or(keys)}", t"lower({VALUE_TEXT})"))
    searches = [
        _build_and(is_null, build_search(lower_case, rf'"{escape_regex(key.lower())}"\s*+:\s*+(?!null)'))
        for is_null, key in keys.items()
    ]
    return build_or([*searches, *(is_null for is_null in conditions if is_null not in keys)])


def _iterate_null_conditions(
    value: Template, schema: ReadSchema, guard: Template = t""
) -> Iterator[tuple[Template, ReadSchema | None]]:
    """Yield each condition that a member is NULL, with the member unless it is inside an array or a map."""
    if schema.item and (in_items := _search_nodes(value, schema, _has_null_member)):
        yield in_items, None
    for index, member in enumerate(schema.members.values()):
        child = t"{value}.f{index}"
        yield t"{guard}{child} IS NULL", member
        yield from _iterate_null_conditions(child, member, t"{child} IS NOT NULL AND ")


def _has_case_variant(schema: ReadSchema) -> Template:
    variants = defaultdict(set)
    for key in _list_keys(schema):
        variants[key.lower()].add(key)
    # If two objects have a key in different cases, each case is unexpected in the other object.
    expected = _build_key_pattern([key for keys in variants.values() if len(keys) == 1 for key in keys])
    return build_search(VALUE_TEXT, rf'"(?=(?iu:{_build_key_pattern(variants)})"\s*+:)(?!{expected}")')


def _has_unsafe_escape(schema: ReadSchema) -> _Condition:
    """Test for a lone surrogate, or for a key with an escape that the other searches do not recognise."""
    characters = {character for key in _list_keys(schema) for character in key + key.lower() + key.upper()}
    has_non_ascii_case = any(not letter.isascii() and letter.lower() != letter.upper() for letter in characters)
    # Most producers escape all non-ASCII characters, and the other searches recognise keys in that form.
    codes = r"\w{4}" if has_non_ascii_case else r"00[0-7]\w"
    escaped_key = r'(?:[^"\\]++|\\.){0,200}+"\s*+:'
    has_escaped_key = build_search(VALUE_TEXT, rf"\\u{codes}{escaped_key}")
    has_surrogate = rt"contains({VALUE_TEXT}, '\\ud') OR contains({VALUE_TEXT}, '\\uD')"
    has_lone_surrogate = _build_and(has_surrogate, build_search(VALUE_TEXT, LONE_SURROGATE.replace(r"\G", "^")))
    return build_or(
        [
            _build_and(rt"contains({VALUE_TEXT}, '\\u')", build_or([has_lone_surrogate, has_escaped_key])),
            build_search(VALUE_TEXT, rf"\\/{escaped_key}") if "/" in characters else None,
        ]
    )


def _search_values(keys: Collection[str], pattern: str, *, may_split: bool) -> _Condition:
    """Test whether the value of one of `keys` starts with `pattern`. An empty key stands for any value."""
    if not all(keys):
        return build_search(VALUE_TEXT, _VALUE_PREFIX + pattern)
    if may_split and _has_literal_searches(keys):
        return build_or(build_search(VALUE_TEXT, rf'"{escape_regex(key)}"\s*+:\s*+{pattern}') for key in keys)
    return build_search(VALUE_TEXT, rf'"(?i:{_build_key_pattern(keys)})"\s*+:\s*+{pattern}')


def _has_literal_searches(keys: Collection[str]) -> bool:
    return 0 < len(keys) <= _MAX_LITERAL_SEARCHES and all(map(_LITERAL_KEY.fullmatch, keys))


def _is_float(text: Template) -> Template:
    may_match = t"{text} < '#' OR {text} < ':' AND contains({text}, '.')"
    return t"({may_match}) AND {build_search(text, _JAVA_DOUBLE)}"


def _is_container(text: Template) -> Template:
    return t"startswith({text}, '{{') OR startswith({text}, '[')"


def _search_text_leaves(
    record: Template, schema: ReadSchema, test: Callable[[Template], Template], *, preserves_text: bool
) -> _Condition:
    def test_leaf(value: Template, node: ReadSchema) -> _Condition:
        return test(value) if node.is_text and node.preserves_text == preserves_text else None

    return _search_nodes(record, schema, test_leaf)


def _search_nodes(value: Template, schema: ReadSchema, test: _NodeTest) -> _Condition:
    """Test whether `test` is true for `value` or for any value inside it."""
    nested = [_search_nodes(t"{value}.f{index}", member, test) for index, member in enumerate(schema.members.values())]
    if (item_schema := schema.item) and _search_nodes(t"item", item_schema, test):
        items = t"map_values({value})" if schema.type_name == "map" else value
        predicate = build_lambda(lambda item: _search_nodes(item, item_schema, test) or t"false")
        nested.append(t"exists({items}, {predicate})")
    return build_or([test(value, schema), *nested])


def _build_and(first: _Condition, second: _Condition) -> _Condition:
    # AND would evaluate `second` when `first` is NULL.
    return first and second and build_if(first, second, False)


def _list_keys(schema: ReadSchema) -> list[str]:
    return [member.key for node in schema.iterate_nodes() for member in node.members.values()]


def _build_key_pattern(keys: Iterable[str]) -> str:
    """Match any of `keys` as JSON writes it, with or without escapes for non-ASCII characters."""
    encoded_keys = {json.dumps(key, ensure_ascii=is_ascii)[1:-1] for key in keys for is_ascii in (False, True)}
    # Java tries every alternative in turn, so they are grouped by their first character.
    groups = groupby(sorted(encoded_keys), key=lambda key: key[:1])
    branches = (
        f"{escape_regex(first)}(?:{'|'.join(escape_regex(key[1:]) for key in group)})" for first, group in groups
    )
    initials = escape_regex("".join(sorted({key[:1] or '"' for key in encoded_keys})))
    return f"(?=[{initials}])(?:{'|'.join(branches)})" if encoded_keys else "(?!)"
