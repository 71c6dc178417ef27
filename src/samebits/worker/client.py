"""A handle on an engine process."""

import asyncio
import atexit
import contextlib
import logging
import multiprocessing
import threading
from collections import abc, deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ..checkpoints.checkpoint import Checkpoint
from ..config import EngineConfig
from ..engine.request import ResumeState
from ..intake.checked import Checked, ModelInfo
from ..outputs import Logprobs
from ..util.errors import EngineError
from . import process, watchdog
from .messages import Abort, Acceptance, Command, Delta, Outcome, Ready, Report, Submit
from .metrics import Metrics

log = logging.getLogger(__name__)

DEAD = "the engine process has died"
FLUSH_SECONDS = 30  # how long a closing engine may go on writing to kv_cache_dir


class EngineDied(OSError):
    pass


@dataclass
class _OpenJob:
    inbox: asyncio.Queue[Any] = field(default_factory=asyncio.Queue)
    prompt_logprobs: dict[int, list[Logprobs | None]] = field(default_factory=dict)


class EngineClient:
    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, name: str) -> None:
        """Starts the process, and waits until it has loaded the model."""
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self._pulse = watchdog.Pulse()
        arguments = (theirs, checkpoint, config, self._pulse)
        self._process = spawn.Process(target=process.main, args=arguments)
        self._process.start()
        atexit.register(self._process.kill)  # or an error before `close` would hang the exit
        theirs.close()
        self.alive, self._closed, self._flushes = True, False, False
        self._jobs: dict[str, _OpenJob] = {}
        self._commands = deque[asyncio.Future[Outcome]]()
        self._sender = ThreadPoolExecutor(1)  # a full pipe must not block the event loop
        try:
            if not self._pulse.wait_for_load(self._pipe.poll):
                raise EngineDied(
                    f"the engine has made no progress in loading for {self._pulse.patience:g} s "
                    f"({watchdog.VARIABLE}), so it has been ended"
                )
            ready = self._pipe.recv()
        except BaseException as error:
            self.close()
            if isinstance(error, EOFError):
                raise EngineDied(f"{DEAD} while loading") from None
            raise
        if not isinstance(ready, Ready):
            self.close()
            raise ready
        self.info, self.config = ready
        self._flushes = bool(self.config.kv_cache_dir)
        self.metrics, self.pid = Metrics(name, self.config), self._process.pid
        log.info("The engine is process %d", self.pid)

    def listen(self, on_death: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()

        def receive(message: Report | Acceptance | Outcome | None) -> None:
            if message is None:
                self.alive = False
                for job in self._jobs.values():
                    job.inbox.put_nowait(None)
                while self._commands:
                    self._commands.popleft().set_result(Outcome(self.info, EngineError(DEAD)))
                if not self._closed:
                    on_death()
            elif isinstance(message, Report):
                self._deliver(message)
                self.metrics.record(message)
            elif isinstance(message, Outcome):
                self.info = message.info
                self._commands.popleft().set_result(message)
            elif message.job in self._jobs:
                self._jobs[message.job].inbox.put_nowait(message)

        def read() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                try:
                    with contextlib.suppress(EOFError, OSError):
                        while True:
                            loop.call_soon_threadsafe(receive, self._pipe.recv())
                finally:
                    loop.call_soon_threadsafe(receive, None)

        def give_up() -> None:
            self._process.kill()
            receive(None)  # a process stuck in a driver may not die

        threading.Thread(target=read, daemon=True).start()
        watchdog.watch(self._pulse, lambda: self.alive and bool(self._jobs), give_up)

    def _deliver(self, report: Report) -> None:
        for name, prompt, logprobs in report.prompt_scores:
            if job := self._jobs.get(name):
                job.prompt_logprobs.setdefault(prompt, []).extend(logprobs)
        for delta in report.deltas:
            if job := self._jobs.get(delta.job):
                if delta.first:
                    delta.prompt_logprobs = job.prompt_logprobs.get(delta.prompt)
                job.inbox.put_nowait(delta)

    @property
    def open_jobs(self) -> int:
        return len(self._jobs)

    @property
    def outage(self) -> str | None:
        return None if self.alive else DEAD

    async def render_metrics(self) -> bytes:
        return self.metrics.render()

    async def submit(
        self,
        job: str,
        requests: abc.Sequence[Checked],
        arrived: float,
        resume: ResumeState | None = None,
        pause: Callable[[], float] = lambda: 0,
    ) -> AsyncIterator[list[Delta]]:
        """Submit a job, and return its batches of deltas once the engine has accepted it.

        The caller must `release` the job. Batches are at least `pause()` seconds apart, but the
        last is never held back.
        """
        if not self.alive:
            raise EngineDied(DEAD)
        self._jobs[job] = _OpenJob()
        inbox = self._jobs[job].inbox
        resume = resume or ResumeState()
        self.metrics.track(job, arrived, requests, resume)
        await asyncio.wrap_future(self._sender.submit(self._send, Submit(job, requests, resume)))

        async def take() -> Any:
            if (message := await inbox.get()) is None:
                raise EngineDied(DEAD)
            return message

        async def batches(unfinished: int, prefill_only: bool) -> AsyncIterator[list[Delta]]:
            clock, due = asyncio.get_running_loop().time, 0.0
            while unfinished:
                batch: list[Delta] = []
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None) as waiting:
                        while unfinished and (not batch or clock() < due or not inbox.empty()):
                            batch.append(await take())
                            if prefill_only or batch[-1].finish_reason:
                                unfinished -= 1
                            if len(batch) == 1 and clock() < due:
                                waiting.reschedule(due)
                due = clock() + pause()
                yield batch

        if (acceptance := await take()).error:
            raise acceptance.error
        return batches(acceptance.choices, resume.prefill_only)

    async def command(self, command: Command) -> ModelInfo:
        """Run a command, and return the model's info after it."""
        return (await self.call(command)).info

    async def call(self, command: Command) -> Outcome:
        if not self.alive:
            raise EngineDied(DEAD)
        self._commands.append(pending := asyncio.get_running_loop().create_future())
        self._sender.submit(self._send, command)
        if (outcome := await asyncio.shield(pending)).error:
            raise outcome.error
        return outcome

    def release(self, job: str) -> None:
        """Abort whatever is left of a job."""
        if self._jobs.pop(job, None):
            self.metrics.forget(job)
            self._sender.submit(self._send, Abort(job))

    def _send(self, message: Submit | Abort | Command | None) -> None:
        with contextlib.suppress(OSError):  # every open job hears that the engine has died
            self._pipe.send(message)

    def close(self) -> None:
        self._closed = True
        if self._flushes:
            self._sender.submit(self._send, None)
            self._process.join(FLUSH_SECONDS)
        self._process.kill()
        self._process.join()
