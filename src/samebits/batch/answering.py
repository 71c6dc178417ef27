"""Answers a batch's requests with the server's own handler, without a socket."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..server.api.common import Api
from ..server.api.served import Served
from ..server.api.table import BATCH_APIS
from ..server.errors import EXPECTED, checking_request, explain
from ..server.handler import Handler
from ..server.options import ServerOptions
from ..worker.client import EngineDied
from ..worker.service import Service
from .lines import Entry, Result

WINDOW = 512  # the most requests between the oldest unwritten one and the newest one read
WINDOW_SIZE = 64 << 20  # the most characters in those requests


def start_handler(service: Service, options: ServerOptions) -> Handler:
    """A handler for a batch. Call this within the event loop."""
    # With one thread, requests are checked in the file's order, and draw their seeds in it.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    service.engine.listen()  # if the engine dies, open requests fail, which ends the run
    return Handler.of(service, options)


async def in_order(handler: Handler, entries: Iterable[Entry]) -> AsyncIterator[Result]:
    """Each entry's result, in order. A window of later entries runs meanwhile."""
    window: deque[asyncio.Task[Result]] = deque()
    held = 0

    async def oldest() -> Result:
        result = await window.popleft()
        if result.status != 500:
            return result
        # A failed step fails all its requests. Only a request that also fails alone is to blame.
        await asyncio.gather(*window, return_exceptions=True)
        return await answer(handler, result.entry, result.api)

    for entry in entries:
        window.append(asyncio.create_task(answer(handler, entry)))
        # Only one error is reported.
        window[-1].add_done_callback(lambda x: x.cancelled() or x.exception())
        held += entry.size
        while len(window) >= WINDOW or held > WINDOW_SIZE:
            yield (result := await oldest())
            held -= result.entry.size
    while window:
        yield await oldest()


def read_body(entry: Entry) -> Any:
    with checking_request():
        return BATCH_APIS[entry.url].body_type.model_validate(entry.body)


def check(entry: Entry, served: Served, body: Any) -> Api:
    """The entry's request, checked and tokenised."""
    served.intake.template.now = entry.time
    api = BATCH_APIS[entry.url](served, body)
    if entry.adjust:
        entry.adjust(api)
    return api


async def answer(handler: Handler, entry: Entry, api: Api | None = None) -> Result:
    """Answer one entry. `api` is the request from an earlier try, with the seeds that it drew."""
    if entry.problem:
        return Result(entry)

    def build(served: Served, body: Any) -> Api:
        nonlocal api
        api = api or check(entry, served, body)
        api.id = api.new_id()
        return api

    try:
        with contextlib.ExitStack() as cleanup:
            return Result(entry, 200, await handler.whole(build, read_body(entry), cleanup), api)
    except EngineDied as cause:
        raise OSError(f"{cause}; the same command resumes at line {entry.line}") from None
    except EXPECTED as cause:
        error = explain(cause)
        return Result(entry, error.status, error.body(entry.url), api)
