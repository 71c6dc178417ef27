"""The engine's process. It has its own GIL, so its client's work never slows a step."""

import contextlib
import logging
import os
import queue
import threading
from functools import partial
from multiprocessing.connection import Connection

from tqdm import tqdm

from ..engine.core import Engine
from ..engine.start import start_engine
from ..grammars.sandbox import Cancelled
from ..params import PoolingParams, SamplingParams
from ..util.errors import RequestError
from ..util.logs import log_to_stderr
from ..util.process import shorten_pauses
from .job import request_id
from .loop import Built, Inbox, Worker, logged
from .messages import Abort, Command, Interrupt, Ready, Submit
from .watchdog import Pulse, loading_progress, tasks_of

log = logging.getLogger(__name__)


def main(pipe_file: int, pulse_file: int) -> None:
    pipe, pulse = Connection(pipe_file), Pulse(pulse_file)
    checkpoint, config, name = pipe.recv()
    log_to_stderr(model=name)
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
        Worker(engine, pipe, listener.inbox, is_measured=name is not None).run(pulse)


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
        self.inbox: Inbox = queue.SimpleQueue()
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

    def _handle(self, message: Submit | Abort | Interrupt | Command) -> None:
        if isinstance(message, Abort) and message.job in self._cancellations:
            self._cancellations.pop(message.job).set()
        if not isinstance(message, Submit):
            self.inbox.put(message)
            return
        cancelled = self._cancellations[message.job] = threading.Event()
        if any(request.constraint for request in message.requests):  # compiling may take a while
            threading.Thread(target=self._build, args=(message, cancelled), daemon=True).start()
        else:
            self._build(message, cancelled)

    def _build(self, message: Submit, cancelled: threading.Event) -> None:
        built = Built(message.job, [], cancelled)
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
            self.inbox.put(built._replace(error=logged("take this request", error)))
