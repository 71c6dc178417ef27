"""The server's handle on its engine process."""

import asyncio
import contextlib
import logging
import multiprocessing
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..checkpoint import Checkpoint
from ..config import EngineConfig
from ..intake import Order
from . import worker
from .errors import ApiError
from .messages import Abort, Delta, Ready, Report, Submit, Verdict

log = logging.getLogger(__name__)

DEAD = "the engine process has died"


class EngineClient:
    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, template: str | None) -> None:
        """Starts the process, and waits until it has loaded the model."""
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self._process = spawn.Process(
            target=worker.main, args=(theirs, checkpoint, config, template)
        )
        self._process.start()
        theirs.close()
        self.alive = True
        self._jobs: dict[str, asyncio.Queue[Any]] = {}
        self._sender = ThreadPoolExecutor(1)  # a full pipe must not block the event loop
        try:
            ready = self._pipe.recv()
        except BaseException as error:
            self.close()
            raise (
                OSError(f"{DEAD} while loading") if isinstance(error, EOFError) else error
            ) from None
        if not isinstance(ready, Ready):
            self.close()
            raise ready
        self.info, self.config = ready
        log.info("The engine is process %d", self._process.pid)

    def listen(self, on_report: Callable[[Report], None], on_death: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()

        def receive(message: Report | Verdict | None) -> None:
            if message is None:
                self.alive = False
                for inbox in self._jobs.values():
                    inbox.put_nowait(None)
                on_death()
            elif isinstance(message, Report):
                on_report(message)
            for item in message.deltas if isinstance(message, Report) else [message]:
                if item and item.job in self._jobs:
                    self._jobs[item.job].put_nowait(item)

        def read() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                with contextlib.suppress(EOFError, OSError):
                    while True:
                        loop.call_soon_threadsafe(receive, self._pipe.recv())
                loop.call_soon_threadsafe(receive, None)

        threading.Thread(target=read, daemon=True).start()

    async def submit(self, job: str, orders: list[Order]) -> AsyncIterator[Delta]:
        """Returns once the engine has accepted the job. The caller must `release` it."""
        if not self.alive:
            raise ApiError(500, DEAD)
        inbox = self._jobs[job] = asyncio.Queue[Any]()
        self._sender.submit(self._pipe.send, Submit(job, orders))

        async def take() -> Any:
            if (message := await inbox.get()) is None:
                raise ApiError(500, DEAD)
            return message

        async def deltas() -> AsyncIterator[Delta]:
            unfinished = sum(order.params.n for order in orders)
            while unfinished:
                delta = await take()
                if delta.finish_reason == "error":
                    raise ApiError(400, delta.stop_reason)
                unfinished -= delta.finish_reason is not None
                yield delta

        if refusal := (await take()).refusal:
            raise ValueError(refusal)
        return deltas()

    def release(self, job: str) -> None:
        """Abort whatever is left of a job."""
        if self._jobs.pop(job, None):
            self._sender.submit(self._pipe.send, Abort(job))

    def close(self) -> None:
        self._process.kill()
        self._process.join()
