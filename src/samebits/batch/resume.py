"""Checks that this engine would have given the results that an output already holds."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime
from typing import NoReturn

from ..server.api.common import Generating
from ..server.errors import EXPECTED, checking_request
from ..server.handler import Handler
from .answering import check, in_order, read_body
from .claims import Claim, adapter_of, under_any_name
from .lines import Entry
from .stored import StoredResult

log = logging.getLogger(__name__)

# How many answers of each other fingerprint are computed again. If one answer in a hundred differs,
# a sample of this size misses them all less than once in a hundred times.
MAX_SAMPLES = 512

Finished = Callable[[], Iterator[tuple[Entry, StoredResult]]]


class EarlierRuns:
    """A summary of the results that an output already holds.

    `finished` rereads the output at each call.
    """

    def __init__(self, name: str, finished: Finished) -> None:
        self._name, self._finished = name, finished
        self.results = self.errors = 0
        self.time: datetime | None = None  # the time that the batch's chat template saw
        self.model_name: str | None = None  # the name given to requests that named no model
        self._answers = Counter[tuple[str, str]]()  # counted by `_group`
        for entry, stored in finished():
            self.results += 1
            if stored.failed:
                self.errors += 1
                continue
            self._answers[_group(entry, stored)] += 1
            self.time = self.time or stored.time
            if not entry.body.get("model"):
                self.model_name = self.model_name or stored.body.get("model")

    def failed_entries(self) -> Iterator[Entry]:
        """The requests that got an error. Other flags, or another try, may give them an answer."""
        finished = self._finished() if self.errors else ()
        return (entry for entry, stored in finished if stored.failed and not entry.problem)

    async def check_answers(self, handler: Handler) -> None:
        """Recompute a sample of the answers made under another fingerprint, and refuse to go on if
        any differs.
        """
        info, seen = handler.served.intake.info, Counter[tuple[str, str]]()
        claims: dict[int, Claim] = {}

        def samples() -> Iterator[Entry]:
            for entry, stored in self._answered():
                if stored.fingerprint == info.fingerprint_with(adapter_of(entry, info)):
                    continue
                count = self._answers[group := _group(entry, stored)]
                if not seen[group]:
                    message = "%s has results of the fingerprint %r; checking %d answers"
                    log.info(message, self._name, stored.fingerprint, min(count, MAX_SAMPLES))
                if seen[group] * MAX_SAMPLES % count < MAX_SAMPLES:  # evenly spread
                    claims[entry.index] = Claim(entry, stored, info)
                    yield claims[entry.index].entry
                seen[group] += 1

        async for result in in_order(handler, samples()):
            if claims.pop(result.entry.index).judge(result):
                self._refuse(
                    "another model, adapter, release or options that change answers: line "
                    f"{result.entry.line} of the input now gets another"
                )

    def check_seeds(self, handler: Handler) -> None:
        """Refuse another engine seed, and keep the stored noise keys from being drawn again."""
        served, engine_seed = handler.served, handler.served.config.seed
        served.intake.seeds.restart(engine_seed)  # `check_answers` has drawn some
        for entry, stored in self._answered():
            given = (entry.body.get("seed"), entry.body.get("noise_key"))
            if given[0] not in (None, -1, "-1") or given[1] is not None or not stored.choices():
                continue
            if (begun := stored.run.get("engine_seed", engine_seed)) != engine_seed:
                self._refuse("no --seed" if begun is None else f"--seed {begun!r:.30}")
            if engine_seed is not None and not self._reserve(handler, entry, stored):
                self._refuse(f"another --seed, or none (line {entry.line} of the input)")

    def _reserve(self, handler: Handler, entry: Entry, stored: StoredResult) -> bool:
        served = handler.served
        # With a key of its own, checking the request draws nothing.
        keyed = replace(entry, body=entry.body | {"noise_key": 0}, time=stored.time)
        keyed = under_any_name(keyed, served.intake.info)
        with contextlib.suppress(*EXPECTED, IndexError), checking_request():
            api = check(keyed, served, read_body(keyed))
            assert isinstance(api, Generating)
            return all(
                served.intake.seeds.reserve(request, stored.noise_key(prompt * request.choices))
                for prompt, request in enumerate(api.requests)
            )
        return False

    def _answered(self) -> Iterator[tuple[Entry, StoredResult]]:
        return (pair for pair in self._finished() if not pair[1].failed)

    def _refuse(self, cause: str) -> NoReturn:
        raise ValueError(
            f"{self._name} was begun with {cause}; repeat the first command, or choose another "
            "output file"
        )


def _group(entry: Entry, stored: StoredResult) -> tuple[str, str]:
    return stored.fingerprint, str(entry.body.get("model"))
