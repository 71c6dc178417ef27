"""Writes a batch's results, from where an earlier run stopped."""

import asyncio
import contextlib
import itertools
import logging
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from tqdm import tqdm

from ..config import EngineConfig
from ..server.api.common import Api
from ..server.limits import MAX_BODY_BYTES
from ..server.options import ServerOptions
from ..worker.service import Service
from .answering import in_order, start_handler
from .lines import Entry, read_entries
from .output import Output
from .records import read_records
from .resume import EarlierRuns
from .stored import describe_run

log = logging.getLogger(__name__)


def run_batch(
    model: str, config: EngineConfig, options: ServerOptions, source: Path, target: Path
) -> None:
    total = None if source.is_fifo() else sum(1 for _ in read_records(source, MAX_BODY_BYTES))
    if total == 0:
        raise ValueError(f"{source} holds no requests")
    with contextlib.ExitStack() as cleanup:
        output = cleanup.enter_context(contextlib.closing(Output(target)))
        if source.is_fifo() and not output.is_empty:  # resuming reads the input several times
            source = cleanup.enter_context(_copy_of(source))
        earlier = EarlierRuns(output.name, lambda: output.finished(read_entries(source)))
        service = cleanup.enter_context(Service(model, config, model))
        left = itertools.islice(read_entries(source), earlier.results, None)
        answering = _answer_all(service, options.named(model), earlier, left, output, total)
        results, errors = asyncio.run(answering)
    log.info("%s holds %d results, of which %d are errors", target, results, errors)


@contextlib.contextmanager
def _copy_of(pipe: Path) -> Iterator[Path]:
    with tempfile.NamedTemporaryFile() as copy, pipe.open("rb") as original:
        shutil.copyfileobj(original, copy)
        copy.flush()
        yield Path(copy.name)


async def _answer_all(
    service: Service,
    options: ServerOptions,
    earlier: EarlierRuns,
    left: Iterable[Entry],
    output: Output,
    total: int | None,
) -> tuple[int, int]:
    """Answer the remaining entries.

    Returns how many results the output then holds, and how many are errors.
    """
    handler = start_handler(service, options)
    served = handler.served
    await earlier.check_answers(handler)
    earlier.check_seeds(handler)
    time = (earlier.time or datetime.now()) if served.intake.template.reads_clock else None
    run = describe_run(served.config.seed, time)

    def keep_name(api: Api) -> None:
        api.model_name = api.body.model or earlier.model_name or api.model_name

    def as_before(entries: Iterable[Entry]) -> Iterator[Entry]:
        return (replace(entry, time=time, adjust=keep_name) for entry in entries)

    results, errors = earlier.results, earlier.errors
    with tqdm(desc="Requests", total=total, initial=results - errors) as bar:
        with output.revising() as replace_line:
            async for result in in_order(handler, as_before(earlier.failed_entries())):
                replace_line(result.entry.index, result.line(run))
                errors -= not result.failed
                bar.update()
        bar.update(results - bar.n)
        async for result in in_order(handler, as_before(left)):
            output.append(result.line(run))
            results, errors = results + 1, errors + result.failed
            bar.update()
    return results, errors
