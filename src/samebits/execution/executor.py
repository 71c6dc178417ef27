"""Runs spans and reads their tokens and logprobs out of the rows that land."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from ..backends.base import Draw, Score, Tensor
from ..scheduling.sequence import Span
from .drafting.base import Drafter, Job
from .flight import NEVER, Flight
from .runner import Runner
from .sampling.sampler import Sampler

HEAD_ROWS = 64  # rows of logits that exist at once, however long a scored prompt is


class Sampled(NamedTuple):
    token: int
    depth: int
    score: Score | None


@dataclass(slots=True)
class SpanResult:
    span: Span
    sampler: Sampler
    drafts: list[int] = field(default_factory=list)
    sampled: list[Sampled] = field(default_factory=list)  # up to the first that was not drafted
    prompt_scores: list[Score] = field(default_factory=list)

    @property
    def accepted(self) -> int:
        return sum(x.token == draft for x, draft in zip(self.sampled, self.drafts, strict=False))


class _Scoring(NamedTuple):
    row: int
    result: SpanResult
    token: int


class _Sampling(NamedTuple):
    row: int
    result: SpanResult
    draw: Draw
    depth: int


Task = TypeVar("Task", _Scoring, _Sampling)


class Executor:
    def __init__(self, runner: Runner, drafter: Drafter | None = None) -> None:
        self.runner, self._drafter = runner, drafter
        self.drafting_seconds = 0.0  # of the latest run
        self._backend, self._vocab = runner.backend, runner.model.sizes.vocab
        self._pending: dict[Flight, SpanResult] = {}

    def run(self, work: list[tuple[Span, Sampler]]) -> list[SpanResult]:
        """Start these spans, and return those that land next. They may be earlier ones."""
        jobs, began = (
            [Job(span, sampler, _flight(span)) for span, sampler in work],
            time.perf_counter(),
        )
        if self._drafter and (drafting := [job for job in jobs if job.span.drafts]):
            self._drafter.draft(drafting)
        self.drafting_seconds = time.perf_counter() - began
        started = {job.flight: SpanResult(job.span, job.sampler, job.drafts) for job in jobs}
        self._pending |= started
        if not self._pending:
            return []
        landed, hidden = self.runner.run(list(started))
        results = [self._pending.pop(flight) for flight in landed]

        scoring: list[_Scoring] = []
        sampling: list[_Sampling] = []
        for flight, result in zip(landed, results, strict=True):
            seq = result.span.seq
            for own in flight.rows[flight.wanted :]:
                row, following = len(scoring) + len(sampling), flight.start + own + 1
                if following < len(seq.tokens):
                    scoring.append(_Scoring(row, result, seq.tokens[following]))
                else:
                    draw = result.sampler.draw(seq, result.drafts[: following - len(seq.tokens)])
                    sampling.append(_Sampling(row, result, draw, flight.depths[own]))
        for prompts, logits in self._with_logits(scoring, hidden):
            self._score_prompts(prompts, logits)
        for draws, logits in self._with_logits(sampling, hidden):
            self._sample(draws, logits)
        return results

    def clear(self) -> None:
        self._pending.clear()
        self.runner.clear()

    def _with_logits(self, jobs: list[Task], hidden: Tensor) -> Iterator[tuple[list[Task], Tensor]]:
        for start in range(0, len(jobs), HEAD_ROWS):
            some = jobs[start : start + HEAD_ROWS]
            yield some, self.runner.logits(hidden[[job.row for job in some]])

    def _score_prompts(self, jobs: list[_Scoring], logits: Tensor) -> None:
        tops = [job.result.sampler.params.prompt_logprobs for job in jobs]
        for job, score in zip(
            jobs, self._score(logits, [job.token for job in jobs], tops), strict=True
        ):
            assert score
            job.result.prompt_scores.append(score)

    def _sample(self, jobs: list[_Sampling], logits: Tensor) -> None:
        tokens = self._backend.sample(logits, self._vocab, [job.draw for job in jobs])
        scores = self._score(logits, tokens, [job.result.sampler.params.logprobs for job in jobs])
        for job, token, score in zip(jobs, tokens, scores, strict=True):
            result = job.result
            if len(result.sampled) == result.accepted:
                result.sampled.append(Sampled(token, job.depth, score))

    def _score(
        self, logits: Tensor, tokens: list[int], tops: list[int | None]
    ) -> list[Score | None]:
        """Score each row's token with as many of the best as that row asks for, if it asks."""
        scores: list[Score | None] = [None] * len(tokens)
        for top in {top for top in tops if top is not None}:
            rows = [row for row, own in enumerate(tops) if own == top]
            chosen = logits if len(rows) == len(tokens) else logits[rows]
            found = self._backend.score(chosen, self._vocab, [tokens[row] for row in rows], top)
            for row, score in zip(rows, found, strict=True):
                scores[row] = score
        return scores


def _flight(span: Span) -> Flight:
    seq, start, stop = span.seq, span.start, span.stop
    tokens, depths = seq.tokens[start:stop].tolist(), seq.depths[start:stop].tolist()
    undecided = len(depths) if seq.rule.gated else NEVER
    depths += [seq.rule.max_loops] * (len(tokens) - len(depths))
    wanted = len(seq.tokens) - 1 if seq.unscored is None else seq.unscored
    first = min(max(wanted, start), stop) - start
    return Flight(tokens, start, seq.blocks, depths, first, seq.rule, undecided)
