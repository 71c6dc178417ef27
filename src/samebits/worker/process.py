"""The engine's process. It has its own GIL, so HTTP work never slows a step."""

import contextlib
import logging
import os
import queue
import signal
import threading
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
from .messages import Abort, Delta, Ready, Report, Submit, Verdict


class _Built(NamedTuple):
    job: str
    requests: list[Request]
    refusal: str | None = None


def main(
    pipe: Connection, checkpoint: Checkpoint, config: EngineConfig, template: str | None
) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the server drains, and then closes the pipe
        signal.signal(number, signal.SIG_IGN)
    logging.getLogger("samebits").addHandler(logging.StreamHandler())
    logging.getLogger("samebits").setLevel(logging.INFO)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, inbox), daemon=True).start()
    try:
        loaded = load(checkpoint, config, template)
    except ValueError as error:
        pipe.send(error)
        return
    engine = Engine(loaded)
    _warm_up(engine, loaded.info.max_model_len)
    with contextlib.suppress(BrokenPipeError):
        pipe.send(Ready(loaded.info, loaded.config))
        Worker(engine, pipe, inbox).run()


def _listen(pipe: Connection, inbox: queue.SimpleQueue[Any]) -> None:
    try:
        while True:
            inbox.put(pipe.recv())
    finally:
        os._exit(0)  # the server has gone, however it went


def _warm_up(engine: Engine, max_model_len: int) -> None:
    """Load the kernels and give pacing its first measurements before anybody is waiting."""
    params = SamplingParams(max_tokens=3, logprobs=1, ignore_eos=True)
    for length in (1, min(32, max_model_len - 1)):
        engine.add_request("warm-up", {"prompt_token_ids": [0] * length}, params)
        while engine.has_unfinished_requests():
            engine.step()
    engine._reset_prefix_cache()
    with contextlib.suppress(ValueError):  # requests that need a grammar will hear why
        engine._grammars.prepare()


class Worker:
    def __init__(self, engine: Engine, pipe: Connection, inbox: queue.SimpleQueue[Any]) -> None:
        self._engine, self._pipe, self._inbox = engine, pipe, inbox
        self._compilers = ThreadPoolExecutor(2)
        self._jobs: dict[str, list[str]] = {}  # request ids, until the server lets go
        self._sent: dict[str, tuple[Request, list[int]]] = {}  # tokens sent for each choice
        self._unstarted: set[str] = set()

    def run(self) -> None:
        while True:
            if not self._engine.has_unfinished_requests():
                self._handle(self._inbox.get())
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
            if any(order.grammar for order in message.orders):  # slow, so it waits aside
                self._compilers.submit(lambda: self._inbox.put(self._build(message)))
            else:
                self._handle(self._build(message))
        elif message.job in self._jobs:
            for request in message.requests:
                self._engine._submit(request)
                self._jobs[message.job].append(request.id)
                self._sent[request.id] = (
                    request,
                    [len(x.token_ids) for x in request.output().outputs],
                )
                self._unstarted.add(request.id)
            choices = sum(not x.done for request in message.requests for x in request.choices)
            self._pipe.send(Verdict(message.job, message.refusal, choices))

    def _build(self, message: Submit) -> _Built:
        (job, orders, leg), build = message, self._engine._build
        try:
            return _Built(job, [build(f"{job}/{i}", x, leg) for i, x in enumerate(orders)])
        except ValueError as error:
            return _Built(job, [], str(error))

    def _step(self) -> Report:
        deltas = [delta for output in self._engine.step() for delta in self._deltas(output)]
        step, scheduler = self._engine.last_step, self._engine._scheduler
        started = self._unstarted.intersection(step.grants)
        self._unstarted -= started
        running = sum(not seq.finished for seq in scheduler.running)
        return Report(
            deltas,
            [_split(request_id) for request_id in started],
            step.seconds,
            sum(step.grants.values()),
            running,
            len(self._engine._choices) - running,
            1 - step.free_blocks / scheduler.pool.size,
            self._engine._snapshots.bytes,
            len(step.preempted),
            step._drafts,
            step.drafted,
            step.accepted,
        )

    def _deltas(self, output: RequestOutput) -> list[Delta]:
        (request, sent), deltas = self._sent[output.request_id], []
        for choice in output.outputs:
            if (old := sent[choice.index]) < len(choice.token_ids):
                sent[choice.index] = len(choice.token_ids)
                scored = None if old else output.prompt_logprobs
                deltas.append(
                    Delta(
                        *_split(output.request_id),
                        choice.index,
                        list(choice.token_ids[old:]),
                        None if choice.logprobs is None else list(choice.logprobs[old:]),
                        list(choice.exit_loops[old:]),
                        choice.finish_reason,
                        choice.stop_reason,
                        old == 0,
                        output.num_cached_tokens,
                        None if scored is None else list(scored),
                        request.snapshot,
                    )
                )
                request.snapshot = None
        return deltas


def _split(request_id: str) -> tuple[str, int]:
    job, _, prompt = request_id.rpartition("/")
    return job, int(prompt)
