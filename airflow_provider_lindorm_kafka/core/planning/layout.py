"""Maps times to the target table's partitions, as the `partition` argument specifies."""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import tzinfo

from ..errors import InvalidArgumentError, UnsupportedTableError, format_list, format_suggestion
from ..partitioning import is_field_path
from ..sql.template import TableName
from ..sql.types import INTEGER_BITS, STRINGS, Column
from ..tables import PartitionValues
from ..tables.partitions import INVALID_VALUE_REASON, is_valid_partition_value
from ..window import DAY, HOUR, MINUTE, Window, parse_timestamp, to_datetime

_DIRECTIVE = re.compile(r"%-?(.?)", re.DOTALL)
# Each value of a strftime directive lasts at least its step, so a scan with that step misses no value.
_STEPS_MS = (
    dict.fromkeys("YyGmbBdejaAuwUWVFD", 6 * HOUR) | dict.fromkeys("HIpzZ", 15 * MINUTE) | dict.fromkeys("MR", MINUTE)
)
# The periods after which a value recurs, if a pattern lacks a larger unit or daylight saving time ends.
# In days: a week, each month length, two months (the 31st), and a year by ISO weeks or by date.
_PERIODS_MS = (30 * MINUTE, HOUR, 12 * HOUR, *(days * DAY for days in (1, 7, 28, 29, 30, 31, 61, 364, 365, 366, 371)))
_EXAMPLE = '{"dt": "%Y-%m-%d", "hr": "%H"}'


class PartitionLayout:
    """The validated `partition` argument. Its partitions omit `fields`, the columns that record fields fill."""

    def __init__(
        self, table: TableName, columns: Sequence[Column], patterns: Mapping[str, object] | None, zone: tzinfo
    ) -> None:
        self.columns, self._zone = columns, zone
        by_column = _match_columns(table, columns, {} if patterns is None else patterns)
        self.fields = {column: pattern for column, pattern in by_column.items() if is_field_path(pattern)}
        self.patterns = {column: pattern for column, pattern in by_column.items() if column not in self.fields}
        for column in by_column:
            _require_supported_type(column)
        self._steps_ms = [_parse_step(column, pattern) for column, pattern in self.patterns.items()]
        self._step_ms = min(filter(None, self._steps_ms), default=None)

    @property
    def granularity_ms(self) -> int:
        """The partition is constant between multiples of this. UTC offsets are multiples of 15 minutes."""
        return min(self._step_ms, 15 * MINUTE) if self._step_ms else 10_000 * DAY

    @property
    def has_time_pattern(self) -> bool:
        return self._step_ms is not None

    def get_partition(self, time_ms: int) -> PartitionValues:
        return tuple(map(normalize_partition_value, self.patterns, self._format_values(time_ms), strict=True))

    def split_window(self, window: Window) -> Iterator[Window]:
        """Split `window` at each time at which the partition changes."""
        start_ms = window.start_ms
        while start_ms < window.end_ms:
            end_ms = self._find_next_change(start_ms, window.end_ms)
            yield Window(start_ms, end_ms)
            start_ms = end_ms

    def covers_partition(self, window: Window) -> bool:
        """Return whether no time outside `window`, a result of `split_window`, maps to its partition."""
        start_ms, end_ms = window.start_ms, window.end_ms
        shifted = (start_ms + sign * period_ms for period_ms in _PERIODS_MS for sign in (1, -1))
        outside = (time_ms for time_ms in (start_ms - 1, end_ms, *shifted) if not start_ms <= time_ms < end_ms)
        return self._format_values(start_ms) not in map(self._format_values, outside)

    def matches_time_values(self, time_ms: int, partition: PartitionValues) -> bool:
        """Return whether `partition` equals that of `time_ms` in all columns except the constant ones."""
        columns = zip(self._steps_ms, self.get_partition(time_ms), partition, strict=True)
        return all(expected == actual for step_ms, expected, actual in columns if step_ms)

    def _format_values(self, time_ms: int) -> list[str]:
        local_time = to_datetime(time_ms, self._zone)
        return [local_time.strftime(pattern) for pattern in self.patterns.values()]

    def _find_next_change(self, start_ms: int, limit_ms: int) -> int:
        if self._step_ms is None:
            return limit_ms
        values = self._format_values(start_ms)
        for step_start_ms in range(start_ms - start_ms % MINUTE, limit_ms, self._step_ms):
            if self._format_values(step_start_ms + self._step_ms) != values:
                minutes = range(step_start_ms + MINUTE, step_start_ms + self._step_ms + 1, MINUTE)
                index = bisect_left(minutes, True, key=lambda time_ms: self._format_values(time_ms) != values)
                return min(limit_ms, minutes[index])
        return limit_ms


def normalize_partition_value(column: Column, text: str) -> str:
    """Convert `text` to the form in which Spark stores a partition value of `column`."""
    type_name = column.type.name
    if type_name == "date":
        return to_datetime(parse_timestamp(f"The partition value of {column.name}", text)).date().isoformat()
    if type_name in INTEGER_BITS:
        if re.fullmatch(r"\s*[-+]?\d{1,19}\s*", text) and abs(int(text)) < 2 ** (INTEGER_BITS[type_name] - 1):
            return str(int(text))
    elif len(text) <= (length := column.type.sizes[0] if column.type.sizes else len(text)):
        return text.ljust(length) if type_name == "char" else text
    raise InvalidArgumentError(
        f"The partition column {column.name} ({column.type.sql}) cannot hold the value {text!r}.",
        "Correct its pattern or constant in `partition`.",
    )


def _match_columns(
    table: TableName, partition_columns: Sequence[Column], patterns: Mapping[str, object]
) -> dict[Column, str]:
    if not isinstance(patterns, Mapping):
        raise InvalidArgumentError(
            f"partition is {patterns!r}, not a mapping of columns to patterns.", f"Write {_EXAMPLE}."
        )
    columns = {column.name.lower(): column for column in partition_columns}
    by_name = {str(name).strip().lower(): pattern for name, pattern in patterns.items() if pattern is not None}
    for name in by_name.keys() - columns.keys():
        raise InvalidArgumentError(
            f"{table} has no partition column {name!r}.",
            f"{format_suggestion(name, columns)}Its partition columns are: {format_list(columns)}."
            if columns
            else "The table is not partitioned, so omit `partition`.",
        )
    if missing := [name for name in columns if name not in by_name]:
        raise InvalidArgumentError(
            f"{table} is partitioned by {format_list(missing)}, for which `partition` has no value.",
            f"Set a strftime pattern, a constant or a field for each partition column, as in {_EXAMPLE}.",
        )
    for name, pattern in by_name.items():
        if isinstance(pattern, Collection) and not isinstance(pattern, str):
            raise InvalidArgumentError(
                f"partition[{name!r}] is {pattern!r}, a {type(pattern).__name__}.",
                f"Set one strftime pattern, constant or field, as in {_EXAMPLE}.",
            )
    return {column: str(by_name[name]) for name, column in columns.items()}


def _parse_step(column: Column, pattern: str) -> int | None:
    """Validate `pattern` and return the step of its smallest unit, or None for a constant."""
    letters = set(_DIRECTIVE.findall(pattern)) - {"%"}
    for letter in letters - _STEPS_MS.keys():
        raise InvalidArgumentError(
            f"The pattern {pattern!r} of {column.name} has %{letter}, which is not a unit of a minute or more.",
            "Use directives such as %Y, %m, %d, %H and %M. Write %% for a percent sign.",
        )
    if re.search(r"(?i:yyyy.?mm)|^(?:yyyy|MM|dd|HH|HH24)$", pattern):
        raise InvalidArgumentError(
            f"The pattern {pattern!r} of {column.name} is in Java's notation, and would be read as a constant.",
            f"Use strftime's notation, as in {_EXAMPLE}.",
        )
    if column.type.name in STRINGS and not is_valid_partition_value(pattern.replace("%%", "%")):
        raise InvalidArgumentError(
            f"The value {pattern!r} of {column.name} cannot name a partition: {INVALID_VALUE_REASON}.",
            "Correct its pattern or constant in `partition`.",
        )
    return min((_STEPS_MS[letter] for letter in letters), default=None)


def _require_supported_type(column: Column) -> None:
    if column.type.name not in ("date", *INTEGER_BITS, *STRINGS):
        raise UnsupportedTableError(
            f"The partition column {column.name} is of type {column.type.name}, which is not supported.",
            "Partition the table by string, integer or date columns.",
        )
