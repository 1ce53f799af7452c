"""The base class of the sensors."""

from abc import abstractmethod
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from airflow.sdk import BaseSensorOperator
from airflow.sdk.exceptions import AirflowException, AirflowFailException

from ..task import OpaqueAttribute, fail_without_retry
from ..triggers.base import PollingTrigger


class DeferrableSensor(BaseSensorOperator):
    """Runs the check of a `PollingTrigger`, on the worker or in the triggerer."""

    deferrable: bool
    _active_trigger = OpaqueAttribute()

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._active_trigger = None

    @abstractmethod
    def _create_trigger(self, context: Mapping[str, Any]) -> PollingTrigger:
        """Create the trigger, and assign it to `_active_trigger`."""

    def _report_event(self, event: Mapping[str, Any]) -> dict[str, Any]:
        """Return the task's result."""
        return dict(event)

    def execute(self, context: Any) -> Any:
        if not self.deferrable:
            return super().execute(context)
        with fail_without_retry():
            trigger = self._create_trigger(context)
        # A backfill's windows are already ready, so check once before deferring.
        if not (event := trigger.poll_event()):
            if argument := trigger.find_secret_argument():
                self.log.warning("Waiting on the worker, because Airflow would store the secrets in %s.", argument)
                return super().execute(context)
            self.defer(trigger=trigger, method_name="execute_complete", timeout=timedelta(seconds=self.timeout))
        return self.resume_execution("execute_complete", {"event": event}, context)  # this applies soft_fail

    def execute_complete(self, context: Mapping[str, Any], event: Mapping[str, Any]) -> dict[str, Any]:
        if "error" in event:
            raise (AirflowFailException if event["final"] else AirflowException)(event["error"])
        return self._report_event(event)

    def on_kill(self) -> None:
        if self._active_trigger:
            self._active_trigger.cancel_check()
