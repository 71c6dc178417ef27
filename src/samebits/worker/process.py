"""The engine's process. It has its own GIL, so its client's work never slows a step."""

import contextlib
import logging
import os
import queue
import threading
from collections import deque
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

from tqdm import tqdm

from ..engine.core import Engine
from ..engine.open_requests import AnyOutput, AnyRequest
from ..engine.records import StepRecord
from ..engine.start import start_engine
from ..grammars.sandbox import Cancelled
from ..params import PoolingParams, SamplingParams
from ..util.errors import Aborted, EngineError, RequestError
from ..util.process import log_to_stderr, shorten_pauses
from .job import Job, job_and_prompt, request_id
from .messages import Abort, Acceptance, Command, Delta, Outcome, Ready, Report, Submit
from .watchdog import Pulse, loading_progress, tasks_of

log = logging.getLogger(__name__)


class _Built(NamedTuple):
    job: str
    requests: list[AnyRequest]
    cancelled: threading.Event
    error: RequestError | EngineError | None = None


def main(pipe_file: int, pulse_file: int) -> None:
    pipe, pulse = Connection(pipe_file), Pulse(pulse_file)
    checkpoint, config = pipe.recv()
    log_to_stderr()
    tqdm.set_lock(threading.RLock())  # tqdm's own lock would be reported as a leaked semaphore
    listener = Listener(pipe)
    pulse.follow(partial(loading_progress, checkpoint.origin))
    try:
        listener.engine = engine = start_engine(checkpoint, config)
    except ValueError as error:
        pipe.send(error)
        return
    _warm_up(engine)
    shorten_pauses()
    pulse.follow(tasks_of(engine.parts.weights.backend))
    with contextlib.suppress(BrokenPipeError):
        pipe.send(Ready(engine.info, engine.config))
        Worker(engine, pipe, listener.inbox).run(pulse)


def _warm_up(engine: Engine) -> None:
    """Load the kernels and give pacing its first measurements before anybody is waiting."""
    sampling = SamplingParams(max_tokens=3, logprobs=0, ignore_eos=True, seed=0)
    params = sampling if engine.info.generates else PoolingParams()
    with engine.parts.offload.without_disk():  # a hit would measure nothing
        for length in (1, min(32, engine.info.capacity - 1)):
            engine.add_request("warm-up", {"prompt_token_ids": [0] * length}, params)
            while engine.has_unfinished_requests():
                engine.step()
    engine.reset_prefix_cache()
    if engine.info.generates:
        with contextlib.suppress(RequestError):  # requests that need a grammar will get the error
            engine.parts.grammars.compiler.sandbox().prepare()


class Listener:
    """Receives jobs and builds their requests, away from the thread that steps."""

    engine: Engine  # set before the client may send anything

    def __init__(self, pipe: Connection) -> None:
        self.inbox: queue.SimpleQueue[_Built | Abort | Command] = queue.SimpleQueue()
        self._cancellations: dict[str, threading.Event] = {}
        threading.Thread(target=self._listen, args=(pipe,), daemon=True).start()

    def _listen(self, pipe: Connection) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):  # the server has gone, however it went
                while (message := pipe.recv()) is not None:
                    self._handle(message)
            if hasattr(self, "engine"):
                self.engine.parts.offload.flush()
            os._exit(0)
        except BaseException:
            log.exception("The engine can no longer receive requests")
            os._exit(1)

    def _handle(self, message: Submit | Abort | Command) -> None:
        if isinstance(message, Command):
            self.inbox.put(message)
            return
        if isinstance(message, Abort):
            if cancelled := self._cancellations.pop(message.job, None):
                cancelled.set()
            self.inbox.put(message)
            return
        cancelled = self._cancellations[message.job] = threading.Event()
        if any(request.constraint for request in message.requests):  # compiling may take a while
            threading.Thread(target=self._build, args=(message, cancelled), daemon=True).start()
        else:
            self._build(message, cancelled)

    def _build(self, message: Submit, cancelled: threading.Event) -> None:
        built = _Built(message.job, [], cancelled)
        try:
            requests = [
                self.engine.build(request_id(message.job, i), checked, message.resume, cancelled)
                for i, checked in enumerate(message.requests)
            ]
            self.inbox.put(built._replace(requests=requests))
        except Cancelled:
            pass
        except RequestError as error:
            self.inbox.put(built._replace(error=error))
        except Exception as error:
            self.inbox.put(built._replace(error=_logged("take this request", error)))


class Worker:
    def __init__(
        self,
        engine: Engine,
        pipe: Connection,
        inbox: queue.SimpleQueue[_Built | Abort | Command],
    ) -> None:
        self._engine, self._pipe, self._inbox = engine, pipe, inbox
        self._jobs: dict[str, Job] = {}  # kept until the client releases them
        self._commands = deque[Command]()
        self._unreported: StepRecord | None = None

    def run(self, pulse: Pulse) -> None:
        while True:
            pulse.beat()
            if not self._is_busy():
                with pulse.resting():
                    message = self._inbox.get()
                self._handle(message)
            for _ in range(self._inbox.qsize()):
                self._handle(self._inbox.get())
            self._step()
            while self._commands and not (self._commands[0].drains and self._is_busy()):
                self._pipe.send(self._obey(self._commands.popleft()))

    def _is_busy(self) -> bool:
        return self._engine.has_unfinished_requests() and not self._engine.updates.asleep

    def _obey(self, command: Command) -> Outcome:
        engine = self._engine
        try:
            value = None
            if command.name == "reset_prefix_cache":
                engine.reset_prefix_cache()
            elif command.name not in ("abort", "drain"):
                value = getattr(engine.updates, command.name)(*command.arguments)
        except (ValueError, OSError) as error:
            return Outcome(engine.info, RequestError(str(error)))
        except Exception as error:
            return Outcome(engine.info, _logged(f"run {command.name}", error))
        return Outcome(engine.info, value=value)

    def _handle(self, message: _Built | Abort | Command) -> None:
        self._report_step()
        if isinstance(message, Command):
            self._commands.append(message)
            # At once, since an earlier command may be waiting for the requests.
            if message.name == "abort":
                ended = self._engine.abort_all(Aborted("the request was aborted by /pause"))
                self._pipe.send(self._report(ended, StepRecord()))
        elif isinstance(message, Abort):
            if job := self._jobs.pop(message.job, None):
                self._engine.abort_request(job.request_ids)
        elif not message.cancelled.is_set():
            job = self._jobs[message.job] = Job(
                message.job, message.requests, self._engine.parts.scheduler.max_seqs
            )
            self._engine.submit(job.take_next())
            choices = sum(not x.done for request in message.requests for x in request.choices)
            self._pipe.send(Acceptance(message.job, message.error, choices))

    def _step(self) -> None:
        """Run a step. If another follows at once, the report is made while that one runs."""
        engine = self._engine
        try:
            if not engine.updates.asleep:
                engine.advance(meanwhile=self._report_step)
        except Exception as error:
            self._report_step()
            told = error if isinstance(error, RequestError) else _logged("finish a step", error)
            self._pipe.send(self._report(engine.fail_step(told), StepRecord()))
            return
        self._unreported = StepRecord() if engine.updates.asleep else engine.last_step
        # A report also lets a job's next prompts enter.
        is_backlogged = any(job.held_back for job in self._jobs.values())
        goes_on = engine.parts.scheduler.running and not engine.updates.asleep
        if self._commands or is_backlogged or not goes_on:
            self._report_step()

    def _report_step(self) -> None:
        if step := self._unreported:
            self._unreported = None
            self._pipe.send(self._report(self._engine.requests.collect(), step))

    def _report(self, outputs: list[AnyOutput], step: StepRecord) -> Report:
        granted = map(job_and_prompt, step.grants)
        started = [(job, prompt) for job, prompt in granted if self._jobs[job].start(prompt)]
        scores = [piece for job in self._jobs.values() for piece in job.prompt_scores()]
        deltas: list[Delta] = []
        for output in outputs:
            job, prompt = job_and_prompt(output.request_id)
            deltas += self._jobs[job].deltas(prompt, output)
        backlogged = [job for job in self._jobs.values() if job.held_back]
        self._engine.submit([request for job in backlogged for request in job.take_next()])
        stats = self._engine.stats()
        stats.waiting += sum(job.held_back for job in backlogged)
        return Report(
            deltas=deltas,
            prompt_scores=scores,
            started=started,
            stats=stats,
            seconds=step.seconds,
            computed=sum(step.grants.values()),
            preemptions=len(step.preempted),
            drafting_sequences=step.drafting_sequences,
            drafted=step.drafted,
            accepted=step.accepted,
            encoded_tiles=step.encoded_tiles,
        )


def _logged(task: str, error: Exception) -> EngineError:
    """Log an error, and return one for the client that names only its type.

    The message may quote another client's request.
    """
    log.error("The engine failed to %s", task, exc_info=error)
    return EngineError(f"the engine failed to {task} ({type(error).__name__}); see its log")
