"""Answers requests, for the routes and for batch files alike."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self, TypeVar

from ..util.cancellation import to_cancellable_thread
from ..worker.messages import Delta
from ..worker.service import Service
from .api.common import Api, Generating
from .api.encoding import Json
from .api.generation import Generation
from .api.served import Served
from .controls import Controls
from .deadline import Deadline
from .engines import Engines
from .errors import ApiError, checking_request
from .observing.report import RequestReport
from .options import ServerOptions
from .recording import Caller, Recording
from .streaming import EventStream

MAX_PLACES = 64  # the most queue places for one request

NOBODY = Caller()

A = TypeVar("A", bound=Api)


class Handler:
    """Admits requests, and runs them on the engines.

    Closing a request's `cleanup` frees its queue places, and aborts what is left of it.
    """

    def __init__(
        self,
        served: Served,
        engines: Engines,
        max_queued: int | None = None,
        deadline: Deadline | None = None,
    ) -> None:
        self.served, self.engines, self.controls = served, engines, Controls(served, engines)
        self._max_queued, self._queued = max_queued, 0
        self._deadline = deadline or Deadline()

    @classmethod
    def of(cls, service: Service, options: ServerOptions) -> Self:
        """A handler in front of one engine process, with no limit on open requests."""
        return cls(Served.of(service, options), service.engine)

    async def whole(
        self,
        api: Callable[[Served, Any], Api],
        body: Any,
        cleanup: ExitStack,
        caller: Caller = NOBODY,
        report: RequestReport | None = None,
    ) -> Json:
        async with self._deadline.applied():
            builder, deltas = await self._start(api, body, cleanup, caller, report)
            received = [delta async for delta in deltas]
        whole = await asyncio.to_thread(builder.whole, received)
        await _store(builder, caller)
        return whole

    async def stream(
        self,
        api: type[Generating],
        body: Generation,
        cleanup: ExitStack,
        caller: Caller,
        report: RequestReport,
    ) -> EventStream:
        """Start a request, and return its stream.

        A refusal is raised here, before the stream starts.
        """
        async with self._deadline.applied():
            builder, deltas = await self._start(api, body, cleanup, caller, report)

        async def until_stopped() -> AsyncIterator[Delta]:
            while True:
                async with self._deadline.applied():
                    delta = await anext(deltas, None)
                if delta is None:
                    return
                yield delta

        release, store = partial(self.engines.release, builder.id), partial(_store, builder, caller)
        stream = EventStream(builder, until_stopped(), release, store, report)
        cleanup.callback(stream.close)
        return stream

    async def _start(
        self,
        api: Callable[[Served, Any], A],
        body: Any,
        cleanup: ExitStack,
        caller: Caller,
        report: RequestReport | None,
    ) -> tuple[A, AsyncIterator[Delta]]:
        arrived = time.monotonic()
        self.served.check_name(body.model)
        if self._max_queued and self._queued >= self._max_queued:
            raise ApiError(503, f"the server is at its limit of {self._max_queued} open requests")
        self._hold(1, cleanup)
        with checking_request():
            builder = await to_cancellable_thread(self._check, api, body, caller)
        if report:
            report.api = builder
        half = math.ceil((self._max_queued or 1) / 2)
        self._hold(min(len(builder.requests), MAX_PLACES, half) - 1, cleanup)
        cleanup.callback(self.engines.release, builder.id)
        await self.controls.admit()
        batches = await self.engines.submit(builder.id, builder.requests, arrived)
        recording = None
        if self.served.recorder and isinstance(builder, Generating):
            recording = Recording(self.served.recorder, builder, caller, arrived)
            cleanup.callback(recording.close)
        return builder, _one_by_one(batches, builder, recording, report)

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
    batches: AsyncIterator[list[Delta]],
    api: Api,
    recording: Recording | None,
    report: RequestReport | None,
) -> AsyncIterator[Delta]:
    async for batch in batches:
        for delta in batch:
            if delta.fingerprint:  # an update may have come first
                api.answer_under(delta.fingerprint)
            if report:
                report.take(delta)
            if recording:
                await recording.take(delta)
            if delta.error and not api.reports_errors:
                raise delta.error
            yield delta


async def _store(api: Api, caller: Caller) -> None:
    if api.is_stored:
        await asyncio.to_thread(api.store, caller.keys)
