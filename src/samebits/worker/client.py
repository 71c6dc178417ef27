"""A handle on an engine process."""

import asyncio
import contextlib
import logging
import subprocess
import tempfile
import threading
from collections import abc, deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Pipe
from typing import Any

from prometheus_client import Metric

from ..checkpoints.checkpoint import Checkpoint
from ..config import EngineConfig
from ..engine.request import ResumeState
from ..intake.checked import Checked, ModelInfo
from ..outputs import Logprobs
from ..util.errors import EngineError
from ..util.process import HANG_VARIABLE, start_python
from . import watchdog
from .messages import Abort, Acceptance, Command, Delta, Interrupt, Outcome, Ready, Report, Submit
from .metrics import Metrics

log = logging.getLogger(__name__)

DEAD = "the engine process has died"
FLUSH_SECONDS = 30  # how long a closing engine may go on writing to kv_cache_dir
# The process ignores signals that reach its whole group: its client drains, and closes the pipe.
START = """
import signal
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
from samebits.worker.process import main
main(*{files})
"""


class EngineDied(OSError):
    pass


@dataclass
class _OpenJob:
    inbox: asyncio.Queue[Any] = field(default_factory=asyncio.Queue)
    prompt_logprobs: dict[int, list[Logprobs | None]] = field(default_factory=dict)


class EngineClient:
    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, name: str | None) -> None:
        """Starts the process, and waits until it has loaded the model.

        `name` labels the metrics. Without one there are none, and steps with no output are silent.
        """
        self._is_measured = name is not None
        self._pipe, theirs = Pipe()
        with theirs, tempfile.TemporaryFile() as shared:
            self._pulse, files = watchdog.Pulse(shared.fileno()), (theirs.fileno(), shared.fileno())
            code = START.format(files=files)
            self._process = start_python(code, pass_fds=files, stdin=subprocess.DEVNULL)
        self.alive, self._closed, self._flushes = True, False, False
        self._jobs: dict[str, _OpenJob] = {}
        self._commands, self._command_lock = deque[Future[Outcome]](), threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._sender = ThreadPoolExecutor(1)  # a full pipe must not block the event loop
        self._sender.submit(self._send, (checkpoint, config, name))
        try:
            if not self._pulse.wait_for_load(self._pipe.poll):
                raise EngineDied(
                    f"the engine has made no progress in loading for {self._pulse.patience:g} s "
                    f"({HANG_VARIABLE}), so it has been ended"
                )
            ready = self._pipe.recv()
        except BaseException as error:
            self.close()
            if isinstance(error, EOFError | ConnectionError):
                raise EngineDied(f"{DEAD} while loading") from None
            raise
        if not isinstance(ready, Ready):
            self.close()
            raise ready
        self.info, self.config = ready
        self._flushes = bool(self.config.kv_cache_dir)
        self.metrics, self.pid = Metrics(name or "", self.config), self._process.pid
        log.info("The engine is process %d", self.pid, extra={"fields": {"model": name}})

    def listen(self, on_death: Callable[[], None] = lambda: None) -> None:
        """Deliver the engine's messages on the running event loop.

        Call it again to move to another loop, once the earlier one has stopped.
        """
        earlier, loop = self._loop, asyncio.get_running_loop()
        if earlier is loop:
            return
        if earlier and earlier.is_running():
            raise ValueError("this engine is in use by the event loop of another thread")
        self._loop, self._on_death = loop, on_death

        def give_up() -> None:
            self._process.kill()
            self._mourn()  # a process stuck in a driver may not die

        self._end_watch = watchdog.watch(self._pulse, lambda: bool(self._jobs), give_up)
        if not earlier:
            threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        """Outcomes are settled on this thread, so that none is lost with a loop that closes."""
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    if isinstance(message := self._pipe.recv(), Outcome):
                        self.info = message.info
                        self._commands.popleft().set_result(message)
                    else:
                        self._post(self._receive, message)
        finally:
            self._mourn()

    def _post(self, call: Callable[..., None], *arguments: Any) -> None:
        assert self._loop
        with contextlib.suppress(RuntimeError):  # the loop has closed, and its jobs have ended
            self._loop.call_soon_threadsafe(call, *arguments)

    def _mourn(self) -> None:
        def end_jobs() -> None:
            self._end_watch()
            for job in self._jobs.values():
                job.inbox.put_nowait(None)
            if not self._closed:
                self._on_death()

        with self._command_lock:
            self.alive = False
            while self._commands:
                self._commands.popleft().set_result(Outcome(self.info, EngineError(DEAD)))
        self._post(end_jobs)

    def _receive(self, message: Report | Acceptance) -> None:
        if isinstance(message, Report):
            self._deliver(message)
            if self._is_measured:
                self.metrics.record(message)
        elif message.job in self._jobs:
            self._jobs[message.job].inbox.put_nowait(message)

    def _deliver(self, report: Report) -> None:
        for name, prompt, start, logprobs in report.prompt_scores:
            if job := self._jobs.get(name):
                job.prompt_logprobs.setdefault(prompt, [])[start:] = logprobs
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

    async def collect_metrics(self) -> list[Metric]:
        return list(self.metrics.registry.collect())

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
                batch = [await take()]
                unfinished -= bool(prefill_only or batch[-1].finish_reason)
                while unfinished and (clock() < due or not inbox.empty()):
                    try:
                        async with asyncio.timeout_at(due if inbox.empty() else None):
                            batch.append(await take())
                    except TimeoutError:
                        break
                    unfinished -= bool(prefill_only or batch[-1].finish_reason)
                due = clock() + pause()
                yield batch

        if (acceptance := await take()).error:
            raise acceptance.error
        return batches(acceptance.choices, resume.prefill_only)

    async def command(self, command: Command) -> ModelInfo:
        """Run a command, and return the model's info after it."""
        return (await self.call(command)).info

    async def call(self, command: Command) -> Outcome:
        with self._command_lock:
            if not self.alive:
                raise EngineDied(DEAD)
            self._commands.append(pending := Future[Outcome]())
        self._sender.submit(self._send, command)
        if (outcome := await asyncio.shield(asyncio.wrap_future(pending))).error:
            raise outcome.error
        return outcome

    def interrupt(self, job: str) -> None:
        """End a job early. Its last deltas have the finish reason "abort"."""
        if job in self._jobs:
            self._sender.submit(self._send, Interrupt(job))

    def release(self, job: str) -> None:
        """Abort whatever is left of a job."""
        if self._jobs.pop(job, None):
            self.metrics.forget(job)
            self._sender.submit(self._send, Abort(job))

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # every open job hears that the engine has died
            self._pipe.send(message)

    def close(self) -> None:
        self._closed = True
        if self._flushes:
            self._sender.submit(self._send, None)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(FLUSH_SECONDS)
        self._process.kill()
        self._process.wait()
