"""Writes a batch's results, from where an earlier run stopped."""

import asyncio
import contextlib
import itertools
import logging
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import BinaryIO

from tqdm import tqdm

from ..config import EngineConfig
from ..server.errors import EXPECTED, checking_request
from ..server.handler import APIS
from ..server.limits import MAX_BODY_BYTES
from ..server.options import ServerOptions
from ..server.service import Service
from ..util.files import open_exclusively
from .answering import answer, in_order, start_handler
from .lines import Entry, read_entries
from .records import read_records
from .resume import Progress, check_resumable, skip_finished

log = logging.getLogger(__name__)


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
    handler = start_handler(service)
    await check_resumable(results.name, progress, service.engine.info, partial(answer, handler))
    with tqdm(desc="Requests", total=total, initial=progress.results) as bar:
        async for result in in_order(handler, entries):
            results.write(result.line())
            results.flush()
            progress.results += 1
            if result.failed:
                progress.errors += 1
            bar.update()
