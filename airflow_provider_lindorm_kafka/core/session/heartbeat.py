"""Periodic callbacks, which the Thrift client calls while it polls a statement.

They run in the polling thread and may use its session. A timer thread would need a second connection, for which a
gateway can start a second engine.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from ..window import get_time_ms


@dataclass
class _Heartbeat:
    send: Callable[[], object]
    interval_ms: int
    due_ms: int


_heartbeats: ContextVar[tuple[_Heartbeat, ...]] = ContextVar("heartbeats", default=())


@contextmanager
def schedule_heartbeat(send: Callable[[], object], interval_ms: int, previous_ms: int) -> Iterator[None]:
    """Call `send` every `interval_ms` after `previous_ms`. If that is overdue, the first call is immediate."""
    with _heartbeats.set((*_heartbeats.get(), _Heartbeat(send, interval_ms, previous_ms + interval_ms))):
        send_due_heartbeats()
        yield


def send_due_heartbeats() -> None:
    for heartbeat in _heartbeats.get():
        if get_time_ms() >= heartbeat.due_ms:
            with _heartbeats.set(()):  # its own statements are polled too
                heartbeat.send()
            heartbeat.due_ms = get_time_ms() + heartbeat.interval_ms
