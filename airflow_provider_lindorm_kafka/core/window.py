"""Time windows, and the parsers of timestamps, durations and time zones. A parsed time is in epoch milliseconds."""

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo, available_timezones

import pytimeparse2

from .errors import InvalidArgumentError, InvalidWindowError, format_suggestion

type TimestampInput = datetime | date | str | int
type DurationInput = timedelta | str | float

SECOND = 1000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_YEAR_LIMIT = 9000  # a time plus a year or two must still fit a datetime
_MILLISECOND = timedelta(milliseconds=1)
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[T ]+(\d\d?))?")
# `fromisoformat` alone reads 2023-04-25+08:00 as eight o'clock, 15.30 as 15:00:00.3, and a long number as a time.
_ISO_TIME = re.compile(r"[\d-]{8}(?:(?<=-)\d\d)?(?:[T ]\d\d(?::?\d\d(?::?\d\d(?:[.,]\d+)?)?)?(?:Z|[+-][\d:]+)?)?")
_EPOCH_MILLIS = re.compile(r"\d{13}|(?!19|20)\d{12}|0")  # not 202304251500
_WINDOW_REMEDIATION = (
    "Omit start and end to use the run's own window, or pass two different times. "
    "On Airflow 3, the data interval of a cron string or a timedelta has zero width."
)


@dataclass(frozen=True, order=True)
class Window:
    """The half-open range [start_ms, end_ms)."""

    start_ms: int
    end_ms: int

    def overlaps(self, other: Window) -> bool:
        return self.start_ms < other.end_ms and other.start_ms < self.end_ms

    def to_dict(self) -> dict[str, str]:
        return {"start": to_datetime(self.start_ms).isoformat(), "end": to_datetime(self.end_ms).isoformat()}

    def __str__(self) -> str:
        start, end = _format_utc(self.start_ms), _format_utc(self.end_ms)
        return f"{start}-{end[11:]} UTC" if start[:10] == end[:10] else f"{start} to {end} UTC"


@dataclass(frozen=True)
class FirstLoad:
    """What start="earliest" resolved to.

    :param offsets: each topic's log start offsets. They are the boundary offsets of `start_ms` and every earlier time
    :param end_ms: the end of the task's run that loads from `start_ms`, or 0 if only a command has done so
    """

    start_ms: int
    offsets: dict[str, tuple[int, ...]]
    end_ms: int = 0


def merge_windows(windows: Iterable[Window]) -> list[Window]:
    """Return the union of `windows`, as sorted windows that neither overlap nor adjoin."""
    merged: list[Window] = []
    for window in sorted(window for window in windows if window.start_ms < window.end_ms):
        if merged and window.start_ms <= merged[-1].end_ms:
            merged[-1] = Window(merged[-1].start_ms, max(merged[-1].end_ms, window.end_ms))
        else:
            merged.append(window)
    return merged


def subtract_windows(windows: Iterable[Window], others: Iterable[Window]) -> list[Window]:
    """Return the parts of `windows` that `others` do not cover."""
    excluded = merge_windows(others)
    remaining: list[Window] = []
    for window in merge_windows(windows):
        bounds = [time_ms for other in excluded if other.overlaps(window) for time_ms in (other.start_ms, other.end_ms)]
        remaining += map(Window, [window.start_ms, *bounds[1::2]], [*bounds[::2], window.end_ms], strict=True)
    return merge_windows(remaining)


def enclose_windows(windows: Iterable[Window]) -> Window:
    """Return the smallest window that contains all of `windows`."""
    merged = merge_windows(windows)
    return Window(merged[0].start_ms, merged[-1].end_ms)


def format_duration(duration_ms: int) -> str:
    """Format a duration in its two largest units."""
    for unit, name, smaller, smaller_name in ((DAY, "d", HOUR, "h"), (HOUR, "h", MINUTE, "min")):
        if duration_ms >= unit:
            remainder = duration_ms % unit // smaller
            return f"{duration_ms // unit:,} {name}" + f" {remainder} {smaller_name}" * bool(remainder)
    return f"{duration_ms // MINUTE} min" if duration_ms >= MINUTE else f"{max(duration_ms, 0) // SECOND} s"


def get_time_ms() -> int:
    return time.time_ns() // 1_000_000


def to_datetime(time_ms: int, zone: tzinfo = UTC) -> datetime:
    return (_EPOCH + time_ms * _MILLISECOND).astimezone(zone)


def is_earliest(start: object) -> bool:
    return isinstance(start, str) and start.strip().lower() == "earliest"


def parse_window(start: TimestampInput | None, end: TimestampInput | None, zone: tzinfo = UTC) -> Window:
    """Parse `start` and `end`. A time without a UTC offset is in `zone`, and the start "earliest" is 0."""
    if start is None or end is None or "None" in (start, end):  # Jinja renders None as text
        raise InvalidWindowError("This run has no data interval and no time to end at.", _WINDOW_REMEDIATION)
    window = Window(
        0 if is_earliest(start) else parse_timestamp("start", start, zone), parse_timestamp("end", end, zone)
    )
    if window.start_ms == window.end_ms:
        raise InvalidWindowError(
            f"The window has zero width: it starts and ends at {_format_utc(window.end_ms)} UTC.", _WINDOW_REMEDIATION
        )
    if window.start_ms > window.end_ms:
        raise InvalidWindowError(f"The window ends before it starts: {window}.", "Swap start and end.")
    return window


def parse_timestamp(argument: str, value: TimestampInput, zone: tzinfo = UTC) -> int:
    text, subject = str(value).strip().upper(), f"{argument} is {value!r}"
    if _EPOCH_MILLIS.fullmatch(text):
        return int(text)
    if match := _YEAR_FIRST.match(text):
        year, month, day, hour = match.groups()
        text = f"{year}-{month:0>2}-{day:0>2}{f'T{hour:0>2}' if hour else ''}{text[match.end() :]}"
    text = re.sub(r"\s+(?=[+-])", "", re.sub(r"\s*(?:UTC|GMT)$", "Z", text))
    try:
        if not _ISO_TIME.fullmatch(text):
            raise ValueError
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidArgumentError(
            f"{subject}, which is not a timestamp or is ambiguous.",
            "Write the year first, as in 2023-04-25T15:00:00+08:00, or pass epoch milliseconds.",
        ) from None
    if parsed.tzinfo is None:
        parsed = parsed.replace(tzinfo=zone)
        if parsed.utcoffset() != parsed.replace(fold=1).utcoffset():
            raise InvalidArgumentError(
                f"{subject}, which the clock change in {zone} skips or repeats.", "Add the UTC offset."
            )
    if parsed < _EPOCH:
        raise InvalidArgumentError(f"{subject}, but Kafka's timestamps start in 1970.", "Pass a later time.")
    if parsed.year >= _YEAR_LIMIT:
        raise InvalidArgumentError(f"{subject}, which is not before the year {_YEAR_LIMIT}.", "Pass an earlier time.")
    return (parsed - _EPOCH) // _MILLISECOND


def parse_duration(argument: str, value: DurationInput) -> int:
    """Return milliseconds. A number without a unit is in seconds, as everywhere in Airflow."""
    subject = f"{argument} is {value!r}"
    if re.fullmatch(r"[\s+]*\d*:[\d.]+\s*", str(value)):
        raise InvalidArgumentError(f"{subject}, which may begin with hours or with minutes.", 'Write it as "1h30m".')
    seconds = value.total_seconds() if isinstance(value, timedelta) else pytimeparse2.parse(value)
    if seconds is None or isinstance(value, bool) or not 0 <= seconds < timedelta.max.total_seconds():
        raise InvalidArgumentError(f"{subject}, which is not a duration.", 'Pass a timedelta, or text such as "5m".')
    return round(float(seconds) * SECOND)


def parse_timezone(value: str | tzinfo) -> tzinfo:
    """Return a zone whose `str` is also a valid zone id in Spark."""
    name = str(getattr(value, "name", value)).strip()
    if offset := re.fullmatch(r"(?:UTC|GMT)?([+-])(0?\d|1[0-4])(?::?([0-5]\d))?", name, re.IGNORECASE):
        sign, hours, minutes = offset.groups("00")
        return datetime.fromisoformat(f"2000-01-01T00:00{sign}{hours:0>2}:{minutes}").tzinfo or UTC
    try:
        return UTC if name.upper() in ("UTC", "Z") else ZoneInfo(name)
    except KeyError, ValueError, OSError:
        zones = {zone.lower(): zone for zone in available_timezones()}
    if name.lower() not in zones:
        raise InvalidArgumentError(
            f"{name!r} is not a time zone.",
            f"{format_suggestion(name, zones.values())}Use a name such as Asia/Shanghai.",
        )
    return ZoneInfo(zones[name.lower()])


def has_same_offsets(zone: tzinfo, other: tzinfo) -> bool:
    """Compare two zones over the past year, so that Asia/Shanghai equals +08:00 and Europe/London is not UTC."""
    times = range(get_time_ms() - 365 * DAY, get_time_ms(), 5 * DAY)
    return all(to_datetime(time_ms, zone).utcoffset() == to_datetime(time_ms, other).utcoffset() for time_ms in times)


def _format_utc(time_ms: int) -> str:
    precision = "milliseconds" if time_ms % SECOND else "seconds" if time_ms % MINUTE else "minutes"
    return to_datetime(time_ms).replace(tzinfo=None).isoformat(" ", precision)
