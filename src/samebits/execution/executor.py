"""Runs spans and reads their tokens and logprobs out of the rows that land."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from ..backends.draws import Draw, Score
from ..backends.ops import Tensor
from ..scheduling.sequence import Span
from .drafting.base import Drafter, Proposal
from .flight import NEVER, Flight
from .runner import Runner
from .sampler import Sampler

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
        self._backend, self._vocab = runner.backend, runner.vocab
        self._pending: dict[Flight, SpanResult] = {}

    def run(self, work: list[tuple[Span, Sampler]]) -> list[SpanResult]:
        """Start these spans, and return those that land next. They may be earlier ones."""
        proposals = [Proposal(span, sampler, _flight(span)) for span, sampler in work]
        began = time.perf_counter()
        if self._drafter and (drafting := [x for x in proposals if x.span.drafts]):
            self._drafter.draft(drafting)
        self.drafting_seconds = time.perf_counter() - began
        started = {x.flight: SpanResult(x.span, x.sampler, x.drafts) for x in proposals}
        self._pending |= started
        if not self._pending:
            return []
        landed, hidden = self.runner.run(list(started))
        results = [self._pending.pop(flight) for flight in landed]

        scoring: list[_Scoring] = []
        sampling: list[_Sampling] = []
        first_row = 0
        for flight, result in zip(landed, results, strict=True):
            seq, wanted = result.span.seq, flight.rows[flight.first_wanted :]
            for row, own in enumerate(wanted, first_row):
                following = flight.start + own + 1
                if following < len(seq.tokens):
                    scoring.append(_Scoring(row, result, seq.tokens[following]))
                    continue
                drafts = result.drafts[: following - len(seq.tokens)]
                if not result.sampler.can_judge(drafts):
                    break
                draw = result.sampler.draw(seq, drafts)
                sampling.append(_Sampling(row, result, draw, flight.depths[own]))
            first_row += len(wanted)
        for prompts, logits in self._with_logits(scoring, hidden):
            self._score_prompts(prompts, logits)
        for draws, logits in self._with_logits(sampling, hidden):
            self._sample(draws, logits)
        return results

    def clear(self) -> None:
        self._pending.clear()
        self.runner.clear()

    def _with_logits(
        self, tasks: list[Task], hidden: Tensor
    ) -> Iterator[tuple[list[Task], Tensor]]:
        for start in range(0, len(tasks), HEAD_ROWS):
            some = tasks[start : start + HEAD_ROWS]
            yield some, self.runner.logits(hidden[[task.row for task in some]])

    def _score_prompts(self, tasks: list[_Scoring], logits: Tensor) -> None:
        tops = [task.result.sampler.params.prompt_logprobs for task in tasks]
        scores = self._score(logits, [task.token for task in tasks], tops)
        for task, score in zip(tasks, scores, strict=True):
            assert score
            task.result.prompt_scores.append(score)

    def _sample(self, tasks: list[_Sampling], logits: Tensor) -> None:
        tokens = self._backend.sample(logits, self._vocab, [task.draw for task in tasks])
        tops = [
            task.result.sampler.params.logprobs if token >= 0 else None
            for task, token in zip(tasks, tokens, strict=True)
        ]
        scores = self._score(logits, tokens, tops)
        for task, token, score in zip(tasks, tokens, scores, strict=True):
            result = task.result
            if len(result.sampled) == result.accepted:
                result.sampled.append(Sampled(token, task.depth, score))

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
    first_undecided = len(depths) if seq.rule.exits_early else NEVER
    depths += [seq.rule.max_loops] * (len(tokens) - len(depths))
    wanted_from = len(seq.tokens) - 1 if seq.unscored is None else seq.unscored
    return Flight(
        tokens=tokens,
        start=start,
        tables=seq.tables,
        depths=depths,
        first_wanted=min(max(wanted_from, start), stop) - start,
        rule=seq.rule,
        first_undecided=first_undecided,
        state_in=seq.slots.current,
        states_out=seq.slots.fresh,
    )
