"""Answers the items on one side of a comparison."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ..batch.answering import check, read_body
from ..batch.claims import under_any_name
from ..batch.lines import Entry
from ..config import EngineConfig
from ..engine.open_requests import AnyRequest
from ..engine.pooling_request import PoolingRequest
from ..engine.request import Request
from ..engine.start import start_engine
from ..intake.checked import Checked, CheckedRequest
from ..intake.processor import Processor
from ..intake.seeds import derived_seed
from ..intake.source import describe_params
from ..journal.describing import describe_request, describe_setup
from ..journal.steps import Step, encode
from ..loading.model import find_checkpoint
from ..server.api.served import Served
from ..server.errors import EXPECTED, checking_request, explain
from ..server.options import ServerOptions
from . import divergence
from .progress import Progress, key_of

TOP_LOGPROBS = 20  # for the margins at a differing token
OPEN_SEQUENCES = 256


class Settings(NamedTuple):
    samples: int | None
    seed: int
    time: datetime  # what both sides' templates see
    use_tqdm: bool


class Outcome(NamedTuple):
    """Where one side's work on an item is kept, or why the item has no answer."""

    step: bytes = b""
    reading: bytes = b""  # A's likeliest tokens, or B's divergences from those
    error: str | None = None


class Work(NamedTuple):
    request: Checked
    finish: Callable[[Any], None]  # takes the finished request


class Side:
    """A loaded model."""

    def __init__(
        self, model: str, config: EngineConfig, settings: Settings, progress: Progress
    ) -> None:
        checkpoint = find_checkpoint(model, config)
        self.engine = engine = start_engine(checkpoint, config)
        self._settings, self._progress = settings, progress
        self._served = Served(
            ServerOptions().named(model), engine.info, Processor(checkpoint, config), config
        )
        self._served.intake.keeps_sources = True
        self.vocabulary = key_of(sorted(self._vocabulary().items()))

    def answer(self, entries: list[Entry], title: str) -> list[Outcome]:
        outcomes = [Outcome()] * len(entries)

        def work(index: int) -> Work | None:
            request = self._check(entries[index])
            setup = describe_setup(self.engine.info, request)
            assert request.source
            asked = {name: x for name, x in request.source.given.items() if name != "time"}
            key = key_of(setup.fingerprint, asked, request.tokens, describe_params(request.params))
            outcomes[index] = Outcome(key)

            def finish(done: Request) -> None:
                if error := next((choice.error for choice in done.choices if choice.error), None):
                    raise error
                self._progress[key] = encode(
                    describe_request(self._served.intake, done, setup).as_json()
                )

            return None if key in self._progress else Work(request, finish)

        for index, error in self._run(work, range(len(entries)), f"{title}: answers").items():
            outcomes[index] = Outcome(error=error)
        return outcomes

    def read(
        self, entries: list[Entry], own: list[Outcome], first: list[Outcome] | None, title: str
    ) -> None:
        """Read the first side's first sample of each item, and note the result in `own`.

        On the first side itself, `first` is None.
        """

        def work(index: int) -> Work | None:
            leader, request = (first or own)[index], self._check(entries[index])
            if not (answer := load_step(self._progress, leader).answers[0].token_ids):
                return None
            if max(answer) >= self.engine.info.vocab:
                return None
            key = key_of(own[index].step, leader.reading)
            own[index] = own[index]._replace(reading=key)

            def finish(done: PoolingRequest) -> None:
                rows = divergence.logprobs_of(self.engine, request, done.output().outputs.data)
                if not first:
                    self._progress[key] = b"".join(
                        divergence.likeliest(row).tobytes() for row in rows
                    )
                    return
                tops = np.frombuffer(self._progress[leader.reading], divergence.LIKELIEST)
                self._progress[key] = encode(
                    list(map(divergence.divergence, tops.reshape(-1, divergence.TOP), rows))
                )

            reading = divergence.reading_of(self.engine, request, answer)
            return None if key in self._progress else Work(reading, finish)

        wanted = [i for i, x in enumerate(own) if not x.error and (not first or first[i].reading)]
        for index in self._run(work, wanted, f"{title}: distributions"):
            own[index] = own[index]._replace(reading=b"")

    def _check(self, entry: Entry) -> CheckedRequest:
        """An entry's request, with noise that follows from its custom_id, not its prompt."""
        settings = self._settings
        entry = replace(under_any_name(entry, self.engine.info), time=settings.time)
        with checking_request():
            requests = check(entry, self._served, read_body(entry)).requests
            if len(requests) > 1:
                raise ValueError("an item must have one prompt")
        [request] = requests
        assert isinstance(request, CheckedRequest)
        key = derived_seed(settings.seed, str(entry.custom_id))
        params = replace(
            request.params,
            n=(settings.samples or request.params.n) if request.params.temperature else 1,
            seed=None,
            noise_key=key,
            noise_offset=0,
            logprobs=min(TOP_LOGPROBS, self.engine.info.vocab),
            logprob_token_ids=None,
            prompt_logprobs=None,
        )
        return replace(request, params=params, seed=None, noise_key=key)

    def _run(
        self, work_for: Callable[[int], Work | None], indices: Iterable[int], title: str
    ) -> dict[int, str]:
        """Run each index's work, if it has any, a window at a time. Returns the errors by index."""
        engine, waiting = self.engine, list(indices)[::-1]
        running: dict[str, tuple[AnyRequest, Work]] = {}
        errors: dict[int, str] = {}
        with tqdm(desc=title, total=len(waiting), disable=not self._settings.use_tqdm) as bar:
            while waiting or running:
                while waiting and len(engine.requests.choices) < OPEN_SEQUENCES:
                    name = str(index := waiting.pop())
                    try:
                        if work := work_for(index):
                            running[name] = engine.build(name, work.request), work
                            engine.submit([running[name][0]])
                    except EXPECTED as error:
                        errors[index] = explain(error).message
                    bar.update(name not in running)
                for output in engine.step_for(running) if running else ():
                    request, work = running.pop(output.request_id)
                    try:
                        work.finish(request)
                    except EXPECTED as error:
                        errors[int(output.request_id)] = explain(error).message
                    bar.update()
        return errors

    def _vocabulary(self) -> dict[str, int]:
        tokenizer = self.engine.intake.tokenizer
        return tokenizer.vocabulary() if tokenizer.present else {"": self.engine.info.vocab}


def load_step(progress: Progress, outcome: Outcome) -> Step:
    return Step.from_json(json.loads(progress[outcome.step]))
