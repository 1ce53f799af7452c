"""The base class of the triggers."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from ..core.errors import LoadError, NonRetryableError
from ..core.session.secrets import is_public_setting

if TYPE_CHECKING:
    from ..hooks import LindormHook


@dataclass(kw_only=True, eq=False, repr=False)  # a repr would show secrets
class PollingTrigger(BaseTrigger):
    """Repeats a blocking check. Airflow stores the arguments of a deferred task, so their names must not change."""

    poke_interval: float
    silent_fail: bool = False
    lindorm_conn_id: str = "lindorm_default"
    session_conf: Mapping[str, object] | None = None

    def __post_init__(self) -> None:
        super().__init__()
        self._hook: LindormHook | None = None

    @abstractmethod
    def check_once(self) -> dict[str, Any] | None:
        """Return the event that ends the wait, or None. This blocks."""

    @abstractmethod
    def find_secret_argument(self) -> str | None:
        """Return an argument with a secret that the check needs, and that Airflow must not store."""

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {field.name: getattr(self, field.name) for field in fields(self)}
        if self.session_conf:  # Airflow stores these and logs them at DEBUG
            arguments["session_conf"] = {
                key: value for key, value in self.session_conf.items() if is_public_setting(key)
            }
        return f"{type(self).__module__}.{type(self).__qualname__}", arguments

    def cancel_check(self) -> None:
        """Cancel a check that is waiting for Spark. This blocks."""
        if self._hook:
            self._hook.cancel()

    async def cleanup(self) -> None:
        await asyncio.to_thread(self.cancel_check)

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while not (event := await asyncio.to_thread(self.poll_event)):
            await asyncio.sleep(self.poke_interval)
        yield TriggerEvent(event)

    def poll_event(self) -> dict[str, Any] | None:
        """Like `check_once`, but an error that ends the wait is returned as an event."""
        try:
            return self.check_once()
        except LoadError as error:
            if isinstance(error, NonRetryableError) or not self.silent_fail:
                return {"error": str(error), "final": isinstance(error, NonRetryableError)}
            self.log.info("%s", error)
            return None
