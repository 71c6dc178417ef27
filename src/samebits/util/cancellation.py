"""Work on a thread that is left behind, or ends early, once its task has been cancelled."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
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


async def to_daemon_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Like `asyncio.to_thread`, for work that may take minutes.

    The work takes none of the shared threads, and the process may exit before it ends.
    """
    result = Future[T]()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(function(*arguments))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


def stop_if_cancelled() -> None:
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise asyncio.CancelledError
