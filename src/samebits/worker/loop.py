"""The loop of the engine's process: it takes jobs, obeys commands, steps, and reports."""

import logging
import queue
import threading
from collections import deque
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeAlias

from ..engine.core import Engine
from ..engine.open_requests import AnyOutput, AnyRequest
from ..engine.records import StepRecord
from ..util.errors import EngineError, RequestError
from .job import Job, job_and_prompt
from .messages import Abort, Acceptance, Command, Delta, Interrupt, Outcome, Report
from .watchdog import Pulse

log = logging.getLogger(__name__)


class Built(NamedTuple):
    job: str
    requests: list[AnyRequest]
    cancelled: threading.Event
    error: RequestError | EngineError | None = None


Message: TypeAlias = Built | Abort | Interrupt | Command
Inbox: TypeAlias = queue.SimpleQueue[Message]


class Worker:
    def __init__(self, engine: Engine, pipe: Connection, inbox: Inbox, is_measured: bool) -> None:
        """Unless the client `is_measured`, it gets only the reports that hold some output."""
        self._is_measured = is_measured
        self._engine, self._pipe, self._inbox = engine, pipe, inbox
        self._jobs: dict[str, Job] = {}  # kept until the client releases them
        self._commands = deque[Command]()
        self._deferred: dict[str, Built] = {}  # jobs that came after a command that still waits
        self._interrupted: set[str] = set()  # some may not be built yet
        self._is_paused = False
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
            self._obey_commands()
            self._step()
            self._obey_commands()

    @property
    def _may_step(self) -> bool:
        return not (self._is_paused or self._engine.updates.asleep)

    def _is_busy(self) -> bool:
        return self._engine.has_unfinished_requests() and self._may_step

    def _handle(self, message: Message) -> None:
        self._report_step()
        if isinstance(message, Command):
            self._commands.append(message)
            # At once, since an earlier command may be waiting for the requests.
            if message.name == "abort" or (message.name, message.running) == ("pause", "abort"):
                self._interrupt(*self._jobs)
        elif isinstance(message, Abort):
            self._interrupted.discard(message.job)
            if job := self._jobs.pop(message.job, None):
                self._engine.abort_request(job.request_ids)
        elif isinstance(message, Interrupt):
            self._interrupted.add(message.job)
            if built := self._deferred.pop(message.job, None):
                self._accept(built)
            elif message.job in self._jobs:
                self._interrupt(message.job)
        elif self._commands and message.job not in self._interrupted:
            self._deferred[message.job] = message
        else:
            self._accept(message)

    def _accept(self, built: Built) -> None:
        if built.cancelled.is_set():
            return
        job = Job(built.job, built.requests, self._engine.parts.scheduler.max_seqs)
        self._jobs[built.job] = job
        self._engine.submit(job.take_next())
        choices = sum(not x.done for request in built.requests for x in request.choices)
        self._pipe.send(Acceptance(built.job, built.error, choices))
        if built.job in self._interrupted:
            self._interrupt(built.job)

    def _interrupt(self, *names: str) -> None:
        for job in map(self._jobs.__getitem__, names):
            self._engine.submit(job.take_next(takes_all=True))
            self._engine.interrupt(job.request_ids)
        self._report_ended()

    def _obey_commands(self) -> None:
        while self._commands and not (self._commands[0].drains and self._is_busy()):
            try:
                value = self._obey(command := self._commands.popleft())
                outcome = Outcome(self._engine.info, value=value)
            except (ValueError, OSError) as error:
                outcome = Outcome(self._engine.info, RequestError(str(error)))
            except Exception as error:
                outcome = Outcome(self._engine.info, logged(f"run {command.name}", error))
            self._report_ended()
            self._pipe.send(outcome)
        while self._deferred and not self._commands:
            self._accept(self._deferred.pop(next(iter(self._deferred))))

    def _obey(self, command: Command) -> Any:
        engine = self._engine
        match command.name:
            case "abort" | "drain":
                return None
            case "pause" | "resume":
                self._is_paused = command.name == "pause"
                return None
            case "reset_prefix_cache":
                return engine.reset_prefix_cache()
            case "update_weights" | "sleep":
                # Any waiting is over. What is still open is paused or asleep, and goes on later.
                running = "abort" if command.running == "abort" else "continue"
                return getattr(engine.updates, command.name)(*command.arguments, running=running)
        return getattr(engine.updates, command.name)(*command.arguments)

    def _step(self) -> None:
        """Run a step. If another follows at once, the report is made while that one runs."""
        engine = self._engine
        try:
            if self._may_step:
                engine.advance(meanwhile=self._report_step)
        except Exception as error:
            self._report_step()
            told = error if isinstance(error, RequestError) else logged("finish a step", error)
            self._pipe.send(self._report(engine.fail_step(told), StepRecord()))
            return
        self._unreported = engine.last_step if self._may_step else StepRecord()
        # A report also lets a job's next prompts enter.
        is_backlogged = any(job.held_back for job in self._jobs.values())
        goes_on = engine.parts.scheduler.running and self._may_step
        if self._commands or is_backlogged or not goes_on:
            self._report_step()

    def _report_step(self) -> None:
        if step := self._unreported:
            self._unreported = None
            report = self._report(self._engine.requests.collect(), step)
            if self._is_measured or report.deltas or report.prompt_scores:
                self._pipe.send(report)

    def _report_ended(self) -> None:
        """Report the requests that have ended outside a step."""
        if outputs := self._engine.requests.collect():
            self._pipe.send(self._report(outputs, StepRecord()))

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


def logged(task: str, error: Exception) -> EngineError:
    """Log an error, and return one for the client that names only its type.

    The message may quote another client's request.
    """
    log.error("The engine failed to %s", task, exc_info=error)
    return EngineError(f"the engine failed to {task} ({type(error).__name__}); see its log")
