"""Answers a batch's requests with the server's own handler, without a socket."""

import asyncio
import itertools
import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import BinaryIO

from tqdm import tqdm

from ..config import EngineConfig
from ..server.errors import EXPECTED, explain
from ..server.handler import APIS, Handler
from ..server.options import ServerOptions
from ..server.service import Service
from ..util.files import open_exclusively, read_lines
from .lines import Entry, Result, read_entries
from .resume import Progress, check_resumable, skip_finished

log = logging.getLogger(__name__)

WINDOW = 512  # requests between the oldest that is unwritten and the newest that has been read
WINDOW_SIZE = 64 << 20  # and their characters


def run_batch(
    model: str, config: EngineConfig, options: ServerOptions, source: Path, target: Path
) -> None:
    total = None if source.is_fifo() else sum(1 for _ in read_lines(source))
    if total == 0:
        raise ValueError(f"{source} holds no requests")
    entries = read_entries(source)
    with open_exclusively(target) as results:
        progress = skip_finished(results, entries)
        if progress.results != total:
            with Service(model, config, options) as service:
                left = itertools.chain(progress.unfinished, entries)
                asyncio.run(_answer_all(service, left, results, progress, total))
            os.fsync(results.fileno())
    log.info(
        "%s holds %d results, of which %d are errors", target, progress.results, progress.errors
    )


async def _answer_all(
    service: Service,
    entries: Iterable[Entry],
    results: BinaryIO,
    progress: Progress,
    total: int | None,
) -> None:
    service.engine.listen(on_death=lambda: None)  # open requests fail, which ends the run
    handler = Handler(service.served, service.engine)
    fingerprint = service.engine.info.fingerprint
    await check_resumable(results.name, progress, fingerprint, partial(_answer, handler))
    with tqdm(desc="Requests", total=total, initial=progress.results) as bar:
        for task in _ahead(handler, entries):
            result = await task
            results.write(result.line())
            results.flush()
            progress.results += 1
            if result.failed:
                progress.errors += 1
            bar.update()


def _ahead(handler: Handler, entries: Iterable[Entry]) -> Iterator[asyncio.Task[Result]]:
    """Each entry's task, with a window of later ones already started."""
    window: deque[tuple[asyncio.Task[Result], int]] = deque()
    held = 0
    for entry in entries:
        task = asyncio.create_task(_answer(handler, entry))
        task.add_done_callback(lambda x: x.cancelled() or x.exception())  # the first is reported
        window.append((task, entry.size))
        held += entry.size
        while len(window) >= WINDOW or held > WINDOW_SIZE:
            oldest, size = window.popleft()
            held -= size
            yield oldest
    yield from (task for task, _ in window)


async def _answer(handler: Handler, entry: Entry) -> Result:
    if entry.problem:
        return Result(entry)
    api = APIS[entry.url]
    try:
        with ExitStack() as cleanup:
            body = api.body_type.model_validate(entry.body)
            return Result(entry, 200, await handler.whole(api, body, cleanup))
    except EXPECTED as cause:
        error = explain(cause)
    if error.status >= 500:  # not the request's fault, so the next run must try it again
        raise OSError(f"{error}; the same command resumes at line {entry.line}")
    return Result(entry, error.status, error.body())
