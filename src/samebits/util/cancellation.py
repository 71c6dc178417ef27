"""Lets work on a thread end early, once the task that awaits it has been cancelled."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_abandoned = ContextVar[threading.Event | None]("abandoned", default=None)


async def to_cancellable_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Like `asyncio.to_thread`, but a cancellation reaches the function's `stop_if_cancelled`."""
    abandoned = threading.Event()

    def run() -> T:
        _abandoned.set(abandoned)  # in the thread's own copy of the context
        return function(*arguments)

    try:
        return await asyncio.to_thread(run)
    finally:
        abandoned.set()


def stop_if_cancelled() -> None:
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise asyncio.CancelledError
