"""Sends a batch's requests through the server's routes, without a socket."""

import asyncio
import itertools
import json
import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from starlette.types import ASGIApp, Message
from tqdm import tqdm

from ..config import EngineConfig
from ..server.options import ServerOptions
from ..server.service import Service
from ..util.files import open_exclusively, read_lines
from .lines import Entry, read_entries, skip_finished

log = logging.getLogger(__name__)

WINDOW = 512  # requests between the oldest that is unwritten and the newest that has been read
WINDOW_BYTES = 64 << 20
KEY = "batch"
HEADERS = [(b"content-type", b"application/json"), (b"authorization", f"Bearer {KEY}".encode())]


def run_batch(
    model: str, config: EngineConfig, options: ServerOptions, source: Path, target: Path
) -> None:
    total = None if source.is_fifo() else sum(1 for _ in read_lines(source))
    if total == 0:
        raise ValueError(f"{source} holds no requests")
    entries = read_entries(source)
    # The window bounds the queue. The key only displaces any that the environment sets.
    options = replace(options, max_num_queued_reqs=2**62, api_key=[KEY])
    with open_exclusively(target) as results:
        before, again = skip_finished(results, entries)
        done, errors = before.results, before.errors
        if done != total:
            with Service(model, config, options) as service:
                if before.fingerprint not in (None, service.engine.info.fingerprint):
                    raise ValueError(
                        f"{target} was begun with another model, release or options that change "
                        "answers; repeat the first command, or choose another output file"
                    )
                with tqdm(desc="Requests", total=total, initial=done) as bar:
                    left = itertools.chain(again, entries)
                    errors += asyncio.run(_answer_all(service, left, results, bar))
                    done = bar.n
            os.fsync(results.fileno())
    log.info("%s holds %d results, of which %d are errors", target, done, errors)


async def _answer_all(
    service: Service, entries: Iterable[Entry], results: BinaryIO, bar: tqdm
) -> int:
    """Returns how many were errors."""
    service.engine.listen(on_death=lambda: None)  # open requests fail, which ends the run
    errors = 0
    for task in _ahead(service.app, entries):
        line, failed = await task
        results.write(line)
        results.flush()
        errors += failed
        bar.update()
    return errors


def _ahead(app: ASGIApp, entries: Iterable[Entry]) -> Iterator[asyncio.Task[tuple[bytes, bool]]]:
    """Each entry's task, with a window of later ones already started."""
    window: deque[tuple[asyncio.Task[tuple[bytes, bool]], int]] = deque()
    held = 0
    for entry in entries:
        window.append((task := asyncio.create_task(_answer(app, entry)), len(entry.body)))
        task.add_done_callback(lambda x: x.cancelled() or x.exception())  # the first is reported
        held += len(entry.body)
        while len(window) >= WINDOW or held > WINDOW_BYTES:
            oldest, size = window.popleft()
            held -= size
            yield oldest
    yield from (task for task, _ in window)


async def _answer(app: ASGIApp, entry: Entry) -> tuple[bytes, bool]:
    if entry.problem:
        return entry.result(), True
    request, reply = asyncio.Queue[Message](), asyncio.Queue[Message]()
    request.put_nowait({"type": "http.request", "body": entry.body})
    scope = {"type": "http", "method": "POST", "path": entry.url, "query_string": b""}
    await app(scope | {"headers": HEADERS}, request.get, reply.put)
    if reply.empty():
        raise asyncio.CancelledError
    status, body = reply.get_nowait()["status"], json.loads(reply.get_nowait()["body"])
    if status >= 500:  # not the request's fault, so the next run must try it again
        raise OSError(f"{body['error']['message']}; the same command resumes at line {entry.line}")
    return entry.result(status, body), status != 200
