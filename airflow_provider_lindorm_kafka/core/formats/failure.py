"""Fails a statement from within SQL, and translates the resulting `StatementError` back to a specific error."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from string.templatelib import Template

from ..errors import BadRecordError, InvalidMappingError, StatementError
from ..session.diagnosis import BAD_VALUE_TAGS
from ..sql.expressions import bind_value, build_if
from ..sql.types import Column, DataType
from .conversion import Conversion, ConvertedValue, convert_values, rename_fields_by_index
from .fields import DecodeTarget
from .row import format_label

BAD_RECORD_PREFIX = "Record at "

_SELECT_PREFIX = "The select gives a value that does not fit "
_FATAL_PREFIX = "Cannot load topic "
_EXACT_PLAN_REQUEST = "A record needs the exact parser, so the load sends another statement"
_REMEDIATION_TAG = "<remediation>"
_START_TAG, _END_TAG = BAD_VALUE_TAGS
# An error can also quote the statement. There the start tag and the prefix are separate literals, so they do not match.
_BAD_VALUE = re.compile(
    rf"{_START_TAG}((?:{BAD_RECORD_PREFIX}\S+ partition \d|{_SELECT_PREFIX}).*?){_END_TAG}", re.DOTALL
)
_FATAL_ERROR = re.compile(rf"{_START_TAG}({_FATAL_PREFIX}.*?){_REMEDIATION_TAG}(.*?){_END_TAG}", re.DOTALL)


def build_failure(*message_parts: object) -> Template:
    """Fail the statement. A `str` part is literal text, and a `Template` is a string expression."""
    return t"raise_error(concat({_START_TAG}, {message_parts}, {_END_TAG}))"


def request_exact_plan() -> Template:
    """Fail a statement that has `FormatPlan.optimistic`, for a record that is irregular or bad."""
    return build_failure(_EXACT_PLAN_REQUEST)


def is_exact_plan_request(error: StatementError) -> bool:
    return _START_TAG + _EXACT_PLAN_REQUEST in error.trace


def build_select_failure(*message_parts: object) -> Template:
    """Fail the statement for a value that no check of the decoded record could reject."""
    return build_failure(_SELECT_PREFIX, *message_parts)


def build_checked_cast(expression: Template, source: DataType, column: Column, target: DecodeTarget) -> Template:
    """Convert a result of `select` to `column` exactly, or fail with a message that `translate_failure` recognises."""
    conversion = Conversion(source.unbounded, column.type, target.limits, is_typed=True)
    if conversion.is_safe_cast:
        return conversion.build_cast(t"({expression})")

    def require_valid(values: Sequence[Template], error: Template) -> Template:
        prefix = f"{_SELECT_PREFIX}{target.table}: "
        return bind_value(error, lambda text: build_if(t"{text} IS NULL", values[0], build_failure(prefix, text)))

    value = t"CAST(({expression}) AS {rename_fields_by_index(source.unbounded)})"
    return convert_values([ConvertedValue(format_label(column.name), value, conversion)], require_valid)


def translate_failure(error: StatementError) -> BadRecordError | None:
    """Return None unless a bad record or `build_checked_cast` failed the statement."""
    return build_bad_record_error(match[1]) if (match := _BAD_VALUE.search(error.trace)) else None


def build_bad_record_error(message: str) -> BadRecordError:
    if message.startswith(BAD_RECORD_PREFIX):
        remediation = """Correct the column's type or its entry in `columns`, or set on_bad_record="quarantine"."""
    else:
        remediation = "Convert or filter the value in the select, or change the column's type."
    return BadRecordError(f"{message}.", remediation)


def build_fatal_error(cause: Template, remediation: str) -> Template:
    """Fail a query of the Kafka view even with a quarantine, for a record that shows that others are misread."""
    coordinates = (t"topic", " partition ", t"`partition`", " offset ", t"`offset`")
    return build_failure(_FATAL_PREFIX, *coordinates, ": ", cause, _REMEDIATION_TAG + remediation)


@contextmanager
def translate_fatal_errors() -> Iterator[None]:
    """Raise the failures of `build_fatal_error` as `InvalidMappingError`."""
    try:
        yield
    except StatementError as error:
        if match := _FATAL_ERROR.search(error.trace):
            raise InvalidMappingError(f"{match[1]}.", match[2]) from None
        raise
