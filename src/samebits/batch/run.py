"""Answers a batch's requests with the server's own handler, without a socket."""

import asyncio
import contextlib
import itertools
import logging
import os
from collections import deque
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO

from tqdm import tqdm

from ..config import EngineConfig
from ..server.errors import EXPECTED, checking_request, explain
from ..server.handler import APIS, Handler
from ..server.limits import MAX_BODY_BYTES
from ..server.options import ServerOptions
from ..server.service import Service
from ..util.files import open_exclusively
from ..worker.client import EngineDied
from .lines import Entry, Result, read_entries
from .records import read_records
from .resume import Progress, check_resumable, skip_finished

log = logging.getLogger(__name__)

WINDOW = 512  # requests between the oldest that is unwritten and the newest that has been read
WINDOW_SIZE = 64 << 20  # and their characters


def run_batch(
    model: str, config: EngineConfig, options: ServerOptions, source: Path, target: Path
) -> None:
    total = None if source.is_fifo() else sum(1 for _ in read_records(source, MAX_BODY_BYTES))
    if total == 0:
        raise ValueError(f"{source} holds no requests")
    entries = read_entries(source)
    with open_exclusively(target) as results:
        progress = skip_finished(results, entries)
        if progress.results != total:
            with Service(model, config, options) as service:
                if config.seed is not None:
                    _count_prompts(service, source, progress.results)
                left = itertools.chain(progress.unfinished, entries)
                asyncio.run(_answer_all(service, left, results, progress, total))
            os.fsync(results.fileno())
    log.info(
        "%s holds %d results, of which %d are errors", target, progress.results, progress.errors
    )


def _count_prompts(service: Service, source: Path, finished: int) -> None:
    """The engine's seed gives a repeated prompt new seeds, so it must see the finished ones."""
    if finished and source.is_fifo():
        raise ValueError(f"with --seed, resuming reads the input twice, but {source} is a pipe")
    for entry in itertools.islice(read_entries(source), finished):
        if not entry.problem:
            with contextlib.suppress(*EXPECTED), checking_request():
                body = APIS[entry.url].body_type.model_validate(entry.body)
                service.served.check_name(body.model)
                APIS[entry.url](service.served, body)


async def _answer_all(
    service: Service,
    entries: Iterable[Entry],
    results: BinaryIO,
    progress: Progress,
    total: int | None,
) -> None:
    # With one thread, requests are checked in the file's order, and draw their seeds in it.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    service.engine.listen(on_death=lambda: None)  # open requests fail, which ends the run
    handler = Handler(service.served, service.engine)
    await check_resumable(results.name, progress, service.engine.info, partial(_answer, handler))
    with tqdm(desc="Requests", total=total, initial=progress.results) as bar:
        async for result in _in_order(handler, entries):
            results.write(result.line())
            results.flush()
            progress.results += 1
            if result.failed:
                progress.errors += 1
            bar.update()


async def _in_order(handler: Handler, entries: Iterable[Entry]) -> AsyncIterator[Result]:
    """Each entry's result, with a window of later ones already started."""
    window: deque[asyncio.Task[Result]] = deque()
    held = 0

    async def oldest() -> Result:
        result = await window.popleft()
        if result.status != 500:
            return result
        # A step fails all that are in it. Only what fails alone is to blame.
        await asyncio.gather(*window, return_exceptions=True)
        return await _answer(handler, result.entry)

    for entry in entries:
        window.append(asyncio.create_task(_answer(handler, entry)))
        window[-1].add_done_callback(lambda x: x.cancelled() or x.exception())  # one is reported
        held += entry.size
        while len(window) >= WINDOW or held > WINDOW_SIZE:
            yield (result := await oldest())
            held -= result.entry.size
    while window:
        yield await oldest()


async def _answer(handler: Handler, entry: Entry) -> Result:
    if entry.problem:
        return Result(entry)
    api = APIS[entry.url]
    try:
        with checking_request():
            body = api.body_type.model_validate(entry.body)
        with contextlib.ExitStack() as cleanup:
            return Result(entry, 200, await handler.whole(api, body, cleanup))
    except EngineDied as cause:
        raise OSError(f"{cause}; the same command resumes at line {entry.line}") from None
    except EXPECTED as cause:
        error = explain(cause)
        return Result(entry, error.status, error.body(entry.url))
