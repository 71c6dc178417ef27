"""Answers requests, for the routes and for batch files alike."""

import asyncio
import contextlib
import math
import time
from collections import abc
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol, Self, TypeVar

from ..intake.checked import Checked, ModelInfo
from ..util.cancellation import to_cancellable_thread
from ..util.errors import Aborted
from ..worker.messages import Command, Delta
from ..worker.service import Service
from .api.common import Api, Generating, Served
from .api.encoding import Json
from .api.generation import Generation
from .errors import ApiError, checking_request
from .options import ServerOptions
from .recording import Caller, Recording
from .streaming import EventStream

MAX_PLACES = 64  # the most queue places for one request

NOBODY = Caller()

A = TypeVar("A", bound=Api)


class Engines(Protocol):
    """The engines behind the routes: one engine process, or a cluster."""

    @property
    def outage(self) -> str | None:
        """Why no engine is up, if none is."""

    async def submit(
        self, job: str, requests: abc.Sequence[Checked], arrived: float
    ) -> AsyncIterator[list[Delta]]:
        """Submit a job, and return its deltas once every request is accepted.

        The caller must `release` the job.
        """

    def release(self, job: str) -> None:
        """Abort whatever is left of a job."""

    async def command(self, command: Command) -> ModelInfo:
        """Send a command to every engine, and return the model's info after it."""

    async def render_metrics(self) -> bytes: ...


class Handler:
    """Admits requests, and runs them on the engines.

    Closing a request's `cleanup` frees its queue places, and aborts what is left of it.
    """

    def __init__(self, served: Served, engines: Engines, max_queued: int | None = None) -> None:
        self.served, self.engines = served, engines
        self._max_queued, self._queued = max_queued, 0
        self._stops_at: float | None = None
        self.admitting = asyncio.Event()  # requests wait here during a pause or an update
        self.admitting.set()
        self._deadlines: set[asyncio.Timeout] = set()  # one for each open request

    @classmethod
    def of(cls, service: Service, options: ServerOptions, max_queued: int | None = None) -> Self:
        """A handler in front of one engine process."""
        info = service.engine.info
        served = Served(options, info, service.processor, service.config, service.recorder)
        return cls(served, service.engine, max_queued)

    async def whole(
        self,
        api: Callable[[Served, Any], Api],
        body: Any,
        cleanup: ExitStack,
        caller: Caller = NOBODY,
    ) -> Json:
        async with self._until_stopped():
            builder, deltas = await self._start(api, body, cleanup, caller)
            received = [delta async for delta in deltas]
        whole = await asyncio.to_thread(builder.whole, received)
        await _store(builder, caller)
        return whole

    async def stream(
        self, api: type[Generating], body: Generation, cleanup: ExitStack, caller: Caller = NOBODY
    ) -> EventStream:
        """Start a request, and return its stream.

        A refusal is raised here, before the stream starts.
        """
        async with self._until_stopped():
            builder, deltas = await self._start(api, body, cleanup, caller)

        async def until_stopped() -> AsyncIterator[Delta]:
            while True:
                async with self._until_stopped():
                    delta = await anext(deltas, None)
                if delta is None:
                    return
                yield delta

        release = partial(self.engines.release, builder.id)
        stream = EventStream(builder, until_stopped(), release, partial(_store, builder, caller))
        cleanup.callback(stream.close)
        return stream

    def require_engine(self) -> None:
        if outage := self.engines.outage:
            raise ApiError(503, outage)

    def stop_at(self, when: float) -> None:
        """End all requests that are still open at that time of the event loop, with a 503."""
        self._stops_at = when
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(when)

    @contextlib.asynccontextmanager
    async def _until_stopped(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout_at(self._stops_at) as deadline:
                self._deadlines.add(deadline)
                try:
                    yield
                finally:
                    self._deadlines.remove(deadline)
        except TimeoutError:
            raise Aborted("the server is stopping, and its --shutdown-timeout has passed") from None

    async def _start(
        self, api: Callable[[Served, Any], A], body: Any, cleanup: ExitStack, caller: Caller
    ) -> tuple[A, AsyncIterator[Delta]]:
        arrived = time.monotonic()
        self.served.check_name(body.model)
        if self._max_queued and self._queued >= self._max_queued:
            raise ApiError(503, f"the server is at its limit of {self._max_queued} open requests")
        self._hold(1, cleanup)
        with checking_request():
            builder = await to_cancellable_thread(self._check, api, body, caller)
        half = math.ceil((self._max_queued or 1) / 2)
        self._hold(min(len(builder.requests), MAX_PLACES, half) - 1, cleanup)
        cleanup.callback(self.engines.release, builder.id)
        while not self.admitting.is_set():
            await self.admitting.wait()
        batches = await self.engines.submit(builder.id, builder.requests, arrived)
        recording = None
        if self.served.recorder and isinstance(builder, Generating):
            recording = Recording(self.served.recorder, builder, caller, arrived)
            cleanup.callback(recording.close)
        return builder, _one_by_one(batches, builder, recording)

    def _check(self, api: Callable[[Served, Any], A], body: Any, caller: Caller) -> A:
        builder = api(self.served, body)
        if (recorder := self.served.recorder) and isinstance(builder, Generating):
            builder.requests = [
                recorder.with_fork_noise(x, caller.session) for x in builder.requests
            ]
        return builder

    def _hold(self, places: int, cleanup: ExitStack) -> None:
        def give_back() -> None:
            self._queued -= places

        self._queued += places
        cleanup.callback(give_back)


async def _one_by_one(
    batches: AsyncIterator[list[Delta]], api: Api, recording: Recording | None
) -> AsyncIterator[Delta]:
    async for batch in batches:
        for delta in batch:
            if delta.fingerprint:  # an update may have come first
                api.answer_under(delta.fingerprint)
            if recording:
                await recording.take(delta)
            if delta.error and not api.reports_errors:
                raise delta.error
            yield delta


async def _store(api: Api, caller: Caller) -> None:
    if api.is_stored:
        await asyncio.to_thread(api.store, caller.keys)
