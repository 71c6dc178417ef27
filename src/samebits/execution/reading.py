"""Reads tokens, logprobs and pooled rows out of the rows that land."""

from collections import abc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from ..backends.draws import Draw, Score
from ..backends.specs import Array, Tensor
from ..scheduling.sequence import Span
from .flight import Flight
from .kept_scores import KeptScores
from .runner import Runner, index_of
from .sampler import Sampler

HEAD_ROWS = 64  # rows of logits that exist at once, however long a scored prompt is


class Sampled(NamedTuple):
    token: int
    depth: int
    score: Score | None
    candidates: list[int] | None = None  # the tokens that sampling chose among
    listed: abc.Sequence[Score] = ()  # the scores of the request's `logprob_token_ids`


@dataclass(slots=True)
class SpanResult:
    span: Span
    sampler: Sampler | None  # None for a pooled span
    drafts: list[int] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)  # one for each row that may be sampled
    sampled: list[Sampled] = field(default_factory=list)  # ends at the first rejected draft
    prompt_scores: list[Score] = field(default_factory=list)
    rows: Array | None = None  # the rows to pool

    @property
    def accepted(self) -> int:
        return sum(x.token == draft for x, draft in zip(self.sampled, self.drafts, strict=False))


class _Scoring(NamedTuple):
    row: int
    result: SpanResult
    token: int
    top: int | None


class _Sampling(NamedTuple):
    row: int
    result: SpanResult
    draw: Draw
    depth: int
    top: int | None


Task = TypeVar("Task", _Scoring, _Sampling)
Logits: TypeAlias = tuple[list[_Sampling], Tensor]  # some rows to sample, and their logits


class Reader:
    def __init__(self, runner: Runner, kept_scores: KeptScores) -> None:
        self._runner, self._kept_scores = runner, kept_scores
        self._backend, self._vocab = runner.backend, runner.vocab
        self._scores_processed = runner.config.logprobs_mode == "processed_logprobs"
        self._returns_masks = runner.config.return_sampling_mask

    def sampled_logits(self, landed: dict[Flight, SpanResult], hidden: Tensor) -> Iterator[Logits]:
        """The logits of the rows that may be sampled. Each run of them is made on demand."""
        tasks = []
        for flight, result, rows in _with_rows(landed):
            if sampler := result.sampler:
                first = len(result.span.seq.tokens) - 1 - flight.start  # within the flight
                for row, draw in enumerate(result.draws, first):
                    place, depth = rows[row - flight.first_wanted], flight.depths[row]
                    tasks.append(_Sampling(place, result, draw, depth, sampler.top_logprobs))
        return self._with_logits(tasks, hidden)

    def read(
        self, landed: dict[Flight, SpanResult], hidden: Tensor, sampled: Iterable[Logits]
    ) -> None:
        """Fill in the results. `sampled` comes from `sampled_logits`."""
        scoring: list[_Scoring] = []
        pooling: list[tuple[range, SpanResult]] = []
        scored: list[tuple[range, SpanResult]] = []
        kept_rows: list[Array] = []
        for flight, result, rows in _with_rows(landed):
            seq = result.span.seq
            if not result.sampler:
                pooling.append((rows, result))
                continue
            if seq.scored_top is not None:
                scored.append((rows, result))
                if skipped := self._kept_scores.skipped(result.span):
                    row, token = len(hidden) + len(kept_rows), seq.tokens[flight.start]
                    scoring.append(_Scoring(row, result, token, seq.scored_top))
                    result.prompt_scores = skipped[0]
                    kept_rows.append(skipped[1])
            following = flight.start + flight.first_wanted + 1
            for row, token in zip(
                rows, seq.tokens[following : following + len(rows)], strict=False
            ):
                scoring.append(_Scoring(row, result, token, seq.scored_top))
        self._pool(pooling, hidden)
        if kept_rows:
            hidden = self._backend.concat([hidden, self._backend.upload(np.stack(kept_rows))])
        for prompts, logits in self._with_logits(scoring, hidden):
            self._score_prompts(prompts, logits)
        for rows, result in scored:
            self._kept_scores.keep(result.span, result.prompt_scores, hidden, rows.stop)
        for draws, logits in sampled:
            self._sample(draws, logits)

    def _pool(self, tasks: list[tuple[range, SpanResult]], hidden: Tensor) -> None:
        if wanted := [row for rows, _ in tasks for row in rows]:
            adapters = [result.span.seq.adapter for rows, result in tasks for _ in rows]
            pooled = hidden if len(wanted) == len(hidden) else hidden[wanted]
            values = self._runner.read_rows(pooled, adapters)
            for rows, result in tasks:
                result.rows, values = values[: len(rows)], values[len(rows) :]

    def _with_logits(
        self, tasks: list[Task], hidden: Tensor
    ) -> Iterator[tuple[list[Task], Tensor]]:
        for start in range(0, len(tasks), HEAD_ROWS):
            some = tasks[start : start + HEAD_ROWS]
            adapters = [task.result.span.seq.adapter for task in some]
            yield some, self._runner.logits(hidden[index_of([task.row for task in some])], adapters)

    def _score_prompts(self, tasks: list[_Scoring], logits: Tensor) -> None:
        tops = [task.top for task in tasks]
        scores = self._score(logits, [task.token for task in tasks], tops)
        for task, score in zip(tasks, scores, strict=True):
            assert score
            task.result.prompt_scores.append(score)

    def _sample(self, tasks: list[_Sampling], logits: Tensor) -> None:
        draws = [task.draw for task in tasks]
        tokens = self._backend.sample(logits, self._vocab, draws)
        tops = [task.top if token >= 0 else None for task, token in zip(tasks, tokens, strict=True)]
        candidates: list[list[int] | None] = [None] * len(tasks)
        if self._scores_processed or self._returns_masks:
            processed = self._backend.process(logits, self._vocab, draws)
            logits = processed if self._scores_processed else logits
            if self._returns_masks:
                candidates = self._candidates(processed, draws)
        scores = self._score(logits, tokens, tops)
        for row, (task, token, score) in enumerate(zip(tasks, tokens, scores, strict=True)):
            result, listed = task.result, []
            if len(result.sampled) == result.accepted:
                assert result.sampler
                if score and (ids := result.sampler.params.logprob_token_ids):
                    listed = self._backend.score(logits[[row] * len(ids)], self._vocab, ids, 0)
                result.sampled.append(Sampled(token, task.depth, score, candidates[row], listed))

    def _candidates(self, processed: Tensor, draws: list[Draw]) -> list[list[int] | None]:
        rows = self._backend.download(processed, self._vocab)
        return [
            np.flatnonzero(row > -np.inf).tolist() if draw.truncates else None
            for row, draw in zip(rows, draws, strict=True)
        ]

    def _score(
        self, logits: Tensor, tokens: list[int], tops: list[int | None]
    ) -> list[Score | None]:
        """Score each row's token, with that row's count of top logprobs.

        A count of None skips the row.
        """
        scores: list[Score | None] = [None] * len(tokens)
        for top in {top for top in tops if top is not None}:
            rows = [row for row, row_top in enumerate(tops) if row_top == top]
            chosen = logits if len(rows) == len(tokens) else logits[rows]
            found = self._backend.score(chosen, self._vocab, [tokens[row] for row in rows], top)
            for row, score in zip(rows, found, strict=True):
                scores[row] = score
        return scores


def _with_rows(landed: dict[Flight, SpanResult]) -> Iterator[tuple[Flight, SpanResult, range]]:
    """Each flight and its result, with its wanted rows among those of all."""
    rows = range(0)
    for flight, result in landed.items():
        yield flight, result, (rows := range(rows.stop, rows.stop + len(flight.wanted)))
