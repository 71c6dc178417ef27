"""Finds where an output ends, and whether this engine may continue it.

Results are written in the input's order, and each has an id made from its request. So the
results themselves say where a run stopped, and whether they belong to this input.
"""

import json
import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from ..engine.checked import ModelInfo
from ..engine.fingerprint import numerics_of
from .answers import answers_in, difference, to_repeat
from .lines import Entry, Result

log = logging.getLogger(__name__)

MOST_SAMPLES = 64  # finished answers that are computed again after an upgrade


@dataclass
class Progress:
    results: int = 0
    errors: int = 0
    fingerprint: str | None = None  # of the latest answer
    unfinished: list[Entry] = field(default_factory=list)  # whose result was cut short
    samples: list[tuple[Entry, Any]] = field(default_factory=list)  # with their answers
    _sample_every: int = 1

    def add(self, entry: Entry, record: Any) -> None:
        if record["error"]:
            self.errors += 1
        else:
            body = record["response"]["body"]
            self.fingerprint = body["system_fingerprint"]
            self._sample(entry, answers_in(body))
        self.results += 1

    def _sample(self, entry: Entry, answers: Any) -> None:
        """Spreads the samples evenly over an output of unknown length."""
        if (self.results - self.errors) % self._sample_every == 0:
            self.samples.append((entry, answers))
        if len(self.samples) > MOST_SAMPLES:
            self.samples, self._sample_every = self.samples[::2], 2 * self._sample_every


def skip_finished(results: BinaryIO, entries: Iterator[Entry]) -> Progress:
    """Take the entries that have a result. A result that was cut short is removed."""
    progress, whole_bytes = Progress(), 0
    while start := results.read(1):
        entry = next(entries, None)
        head = entry.result_head() if entry else b""
        start += results.readline(max(len(head) - 1, 0))  # no further: the file may be anything
        if not entry or not head.startswith(start):
            raise ValueError(
                f"{results.name} exists, and its line {progress.results + 1} is not a result for "
                "this input; choose another output file, or remove that one"
            )
        if not (line := start + results.readline()).endswith(b"\n"):
            results.truncate(whole_bytes)
            progress.unfinished.append(entry)
            break
        try:
            progress.add(entry, json.loads(line))
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{results.name} is damaged at line {progress.results + 1}") from None
        whole_bytes += len(line)
    return progress


async def check_resumable(
    name: str,
    progress: Progress,
    info: ModelInfo,
    answer: Callable[[Entry], Awaitable[Result]],
) -> None:
    """Fingerprints of different numerics versions cannot be compared, so answers are."""
    adapted = (info.fingerprint_with(named.digest) for named in info.named_adapters.values())
    if progress.fingerprint in (None, info.fingerprint, *adapted):
        return
    advice = "repeat the first command, or choose another output file"
    if numerics_of(str(progress.fingerprint)) == numerics_of(info.fingerprint):
        raise ValueError(
            f"{name} was begun with another model or options that change answers; {advice}"
        )
    log.info("%s was begun by another release; checking %d answers", name, len(progress.samples))
    for entry, answers in progress.samples:
        again = await answer(to_repeat(entry, answers, info))
        pairs = zip(answers, () if again.failed else answers_in(again.body), strict=False)
        seed = answers[0].get("seed")  # an unseeded request drew one for each prompt
        same = all(difference(old, new) is None for old, new in pairs if old.get("seed") == seed)
        if again.failed or not same:
            raise ValueError(
                f"{name} was begun with another model, release or options that change answers: "
                f"line {entry.line} of the input now gets another; {advice}"
            )
