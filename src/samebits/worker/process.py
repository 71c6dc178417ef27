"""The engine's process. It has its own GIL, so its client's work never slows a step."""

import contextlib
import logging
import os
import queue
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from ..checkpoints.base import Checkpoint
from ..config import EngineConfig
from ..engine.core import Engine
from ..engine.request import Request
from ..engine.startup import load
from ..outputs import RequestOutput
from ..params import SamplingParams
from .messages import Abort, Acceptance, Delta, Ready, Report, Submit
from .watchdog import Pulse


class _Built(NamedTuple):
    job: str
    requests: list[Request]
    refusal: str | None = None


def main(pipe: Connection, checkpoint: Checkpoint, config: EngineConfig, pulse: Pulse) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the server drains, and then closes the pipe
        signal.signal(number, signal.SIG_IGN)
    logging.getLogger("samebits").addHandler(logging.StreamHandler())
    logging.getLogger("samebits").setLevel(logging.INFO)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, inbox), daemon=True).start()
    try:
        loaded = load(checkpoint, config)
    except ValueError as error:
        pipe.send(error)
        return
    engine = Engine(loaded)
    _warm_up(engine)
    pulse.follow(loaded.runner.backend)
    with contextlib.suppress(BrokenPipeError):
        pipe.send(Ready(engine.info, engine.config))
        Worker(engine, pipe, inbox).run(pulse)


def _listen(pipe: Connection, inbox: queue.SimpleQueue[Any]) -> None:
    try:
        while True:
            inbox.put(pipe.recv())
    finally:
        os._exit(0)  # the server has gone, however it went


def _warm_up(engine: Engine) -> None:
    """Load the kernels and give pacing its first measurements before anybody is waiting."""
    params = SamplingParams(max_tokens=3, logprobs=1, ignore_eos=True)
    for length in (1, min(32, engine.info.max_model_len - 1)):
        engine.add_request("warm-up", {"prompt_token_ids": [0] * length}, params)
        while engine.has_unfinished_requests():
            engine.step()
    engine.reset_prefix_cache()
    with contextlib.suppress(ValueError):  # requests that need a grammar will hear why
        engine.grammars.prepare()


class Worker:
    def __init__(self, engine: Engine, pipe: Connection, inbox: queue.SimpleQueue[Any]) -> None:
        self._engine, self._pipe, self._inbox = engine, pipe, inbox
        self._compilers = ThreadPoolExecutor(2)
        self._jobs: dict[str, list[str]] = {}  # request ids, until the server lets go
        self._sent: dict[str, tuple[Request, list[int]]] = {}  # tokens sent for each choice
        self._unstarted: set[str] = set()

    def run(self, pulse: Pulse) -> None:
        while True:
            pulse.beat()
            if not self._engine.has_unfinished_requests():
                with pulse.resting():
                    message = self._inbox.get()
                self._handle(message)
            for _ in range(self._inbox.qsize()):
                self._handle(self._inbox.get())
            self._pipe.send(self._step())

    def _handle(self, message: Submit | Abort | _Built) -> None:
        if isinstance(message, Abort):
            for request_id in self._jobs.pop(message.job, ()):
                self._engine.abort_request(request_id)
                self._sent.pop(request_id, None)
                self._unstarted.discard(request_id)
        elif isinstance(message, Submit):
            self._jobs[message.job] = []
            if any(request.constraint for request in message.requests):  # slow, so it waits aside
                self._compilers.submit(lambda: self._inbox.put(self._build(message)))
            else:
                self._handle(self._build(message))
        elif message.job in self._jobs:
            self._submit(message)

    def _build(self, message: Submit) -> _Built:
        try:
            requests = [
                self._engine.build(f"{message.job}/{prompt}", checked, message.resume)
                for prompt, checked in enumerate(message.requests)
            ]
        except ValueError as error:
            return _Built(message.job, [], str(error))
        return _Built(message.job, requests)

    def _submit(self, built: _Built) -> None:
        self._engine.submit(built.requests)
        for request in built.requests:
            self._jobs[built.job].append(request.id)
            self._sent[request.id] = request, [len(x.token_ids) for x in request.output().outputs]
            self._unstarted.add(request.id)
        choices = sum(not x.done for request in built.requests for x in request.choices)
        self._pipe.send(Acceptance(built.job, built.refusal, choices))

    def _step(self) -> Report:
        deltas = [delta for output in self._engine.step() for delta in self._deltas(output)]
        step = self._engine.last_step
        started = self._unstarted.intersection(step.grants)
        self._unstarted -= started
        return Report(
            deltas=deltas,
            started=[_split(request_id) for request_id in started],
            stats=self._engine.stats(),
            seconds=step.seconds,
            computed=sum(step.grants.values()),
            preemptions=len(step.preempted),
            drafting_sequences=step.drafting_sequences,
            drafted=step.drafted,
            accepted=step.accepted,
        )

    def _deltas(self, output: RequestOutput) -> Iterator[Delta]:
        request, sent = self._sent[output.request_id]
        job, prompt = _split(output.request_id)
        for choice in output.outputs:
            old, sent[choice.index] = sent[choice.index], len(choice.token_ids)
            if old == len(choice.token_ids):
                continue
            scored = None if old else output.prompt_logprobs
            snapshot, request.snapshot = request.snapshot, None
            yield Delta(
                job=job,
                prompt=prompt,
                choice=choice.index,
                first=old == 0,
                token_ids=list(choice.token_ids[old:]),
                text=request.choices[choice.index].text_after(old),
                exit_loops=list(choice.exit_loops[old:]),
                logprobs=None if choice.logprobs is None else list(choice.logprobs[old:]),
                finish_reason=choice.finish_reason,
                stop_reason=choice.stop_reason,
                cached_tokens=output.num_cached_tokens,
                prompt_logprobs=None if scored is None else list(scored),
                snapshot=snapshot,
            )


def _split(request_id: str) -> tuple[str, int]:
    job, _, prompt = request_id.rpartition("/")
    return job, int(prompt)
