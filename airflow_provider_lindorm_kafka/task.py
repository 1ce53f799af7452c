"""Adapts Airflow's time zones, data intervals, secrets masker and exceptions to the core."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, tzinfo
from typing import TYPE_CHECKING, Any

from airflow.sdk.exceptions import AirflowFailException, AirflowRescheduleException
from airflow.sdk.log import mask_secret

from .core.errors import InvalidArgumentError, NonRetryableError
from .core.session.secrets import Secrets
from .core.window import TimestampInput, Window, get_time_ms, parse_timezone, to_datetime

if TYPE_CHECKING:
    from .core.planning.run_window import RunWindow


def get_task_timezone(task: Any, timezone: str | tzinfo | None = None) -> tzinfo:
    """Return `timezone`, or else the DAG's time zone, or else UTC."""
    return parse_timezone(timezone or (task.dag.timezone if task.has_dag() else UTC))


def get_run_window(
    context: Mapping[str, Any],
    start: TimestampInput | None,
    end: TimestampInput | None,
    timezone: tzinfo,
    task: Any = None,
    loads: Sequence[Any] = (),
    *,
    reschedules: bool = False,
) -> Window:
    """Return the window of a task that has no ledger. It starts at 0 if the run has no interval and no previous tick.

    :param task: the context's by default
    :param loads: the load tasks at whose partition boundaries a run without a data interval stops
    :param reschedules: whether to call `reschedule_unfinished_partition`
    """
    from .schedule import resolve_run_window  # imported late to keep DAG parsing fast

    def list_boundaries() -> list[Any]:
        with suppress(InvalidArgumentError):  # such as a template that only the load renders
            if all(hasattr(load, "list_partition_boundaries") for load in loads):
                return [table for load in loads for table in load.list_partition_boundaries()]
        return []

    task = task or context.get("task")
    run = resolve_run_window(context, task and task.get_dag(), start, end, timezone, list_boundaries)
    if reschedules:
        reschedule_unfinished_partition(run)
    return run.window


def reschedule_unfinished_partition(run: RunWindow) -> None:
    """Release the worker until the run's partition ends. By default, Airflow starts a run when that begins."""
    from .core.planning.run_window import WindowSource

    if run.source is WindowSource.PARTITION_KEY and run.window.end_ms > get_time_ms():
        raise AirflowRescheduleException(to_datetime(run.window.end_ms))


def create_masked_secrets() -> Secrets:
    """Create a `Secrets` that also registers each secret with Airflow's masker."""
    return Secrets(mask_secret)


class OpaqueAttribute:
    """A descriptor for a value that may contain a secret. OpenLineage can publish everything in `vars(task)`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._key = f"_{name}"

    def __get__(self, task: object, owner: type | None = None) -> Any:
        return self if task is None else getattr(task, self._key).value

    def __set__(self, task: object, value: object) -> None:
        vars(task)[self._key] = _OpaqueValue(value)


class _OpaqueValue:
    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


@contextmanager
def fail_without_retry() -> Iterator[None]:
    """Convert a `NonRetryableError`. Its class name and code stay in the message."""
    try:
        yield
    except NonRetryableError as error:
        raise AirflowFailException(str(error)) from None
