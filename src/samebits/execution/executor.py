"""Runs spans and reads their tokens, logprobs and pooled rows out of the rows that land."""

import time
from collections import abc
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from ..backends.base import HostJob
from ..backends.draws import Draw, Score
from ..backends.ops import MAX_HISTORY, Array, Tensor
from ..scheduling.cache.scores import ScoreIndex
from ..scheduling.draft_lengths import Offer
from ..scheduling.sequence import Sequence, Span, Tile
from .drafting.base import Drafter, Proposal
from .encoder import ImageEncoder, locate
from .flight import NEVER, Flight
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


class Executor:
    def __init__(
        self,
        runner: Runner,
        scores: ScoreIndex,
        drafter: Drafter | None = None,
        encoder: ImageEncoder | None = None,
    ) -> None:
        self.runner, self.drafter, self.encoder = runner, drafter, encoder
        self.kept_scores = KeptScores(scores, runner)
        self._side_seconds = 0.0  # time that the latest run spent on drafts and images
        self._samplers: dict[Sequence, Sampler] = {}
        self._backend, self._vocab = runner.backend, runner.vocab
        self._pending: dict[Flight, SpanResult] = {}
        config = runner.config
        self._scores_processed = config.logprobs_mode == "processed_logprobs"
        self._returns_masks = config.return_sampling_mask

    def add(self, seq: Sequence, sampler: Sampler) -> None:
        """Register a sequence that generates. Any other sequence is pooled."""
        self._samplers[seq] = sampler

    def release(self, seq: Sequence) -> None:
        self._samplers.pop(seq, None)

    def offer(self, seq: Sequence, most: int) -> Offer:
        """What the drafter could add to a sequence, up to `most` tokens."""
        assert self.drafter
        return self.drafter.offer(seq, self._samplers[seq], most)

    def run(
        self, spans: list[Span], tiles: Collection[Tile], meanwhile: HostJob
    ) -> list[SpanResult]:
        """Start these spans, and return the spans that land next, which may be earlier ones.

        `meanwhile` is host work that should overlap with the kernels. It is called at least once.
        """
        started = {_flight(span): SpanResult(span, self._samplers.get(span.seq)) for span in spans}
        if tiles or not (started or self._pending):  # encoding would delay it for long
            meanwhile()
        began = time.perf_counter()
        self._add_images(started, tiles)
        self._add_drafts(started)
        self._side_seconds = time.perf_counter() - began
        self._pending |= started
        if not self._pending:
            return []

        def host_work() -> None:
            meanwhile()
            for result in started.values():
                _add_draws(result)

        flights, hidden = self.runner.run(list(started), host_work)
        landed = {flight: self._pending.pop(flight) for flight in flights}
        self._read_out(landed, hidden)
        return list(landed.values())

    def full_depth_seconds(self, elapsed: float) -> float | None:
        """The latest run's time in the model, scaled to all loops. None if it made no pass."""
        if not self.runner.passes:
            return None
        return (elapsed - self._side_seconds) * max(self.runner.loops / self.runner.passes, 1)

    def clear(self) -> None:
        """Drop every span that is in flight."""
        self._pending.clear()
        self.runner.clear()

    def evict_tiles(self, needed_by: Callable[[], Iterable[Sequence]]) -> None:
        if self.encoder:
            self.encoder.evict(needed_by())

    def forget_tiles(self) -> None:
        if self.encoder:
            self.encoder.forget_all()

    def discard_caches(self) -> None:
        self.runner.caches.discard()
        if self.drafter:
            self.drafter.discard_caches()

    def check_device(self) -> None:
        """Raise if the device has been lost."""
        self._backend.download(self._backend.upload(np.zeros((1, 1))), 1)

    def close(self) -> None:
        self._backend.close()

    def _add_images(self, started: dict[Flight, SpanResult], tiles: Iterable[Tile]) -> None:
        if self.encoder:
            for tile in tiles:
                self.encoder.encode(tile)
            for flight, result in started.items():
                flight.overlay = self.encoder.overlay_for(result.span)

    def _add_drafts(self, started: dict[Flight, SpanResult]) -> None:
        proposals = [
            Proposal(result.span, result.sampler, flight)
            for flight, result in started.items()
            if result.span.drafts and result.sampler
        ]
        if self.drafter and proposals:
            self.drafter.draft(proposals)
            for proposal in proposals:
                started[proposal.flight].drafts = proposal.drafts

    def _read_out(self, landed: dict[Flight, SpanResult], hidden: Tensor) -> None:
        scoring: list[_Scoring] = []
        sampling: list[_Sampling] = []
        pooling: list[tuple[range, SpanResult]] = []
        scored: list[tuple[range, SpanResult]] = []
        kept_rows: list[Array] = []
        rows = range(0)
        for flight, result in landed.items():
            seq, sampler = result.span.seq, result.sampler
            rows = range(rows.stop, rows.stop + len(flight.wanted))
            if not sampler:
                pooling.append((rows, result))
                continue
            if seq.scored_top is not None:
                scored.append((rows, result))
                if skipped := self.kept_scores.skipped(result.span):
                    row, token = len(hidden) + len(kept_rows), seq.tokens[flight.start]
                    scoring.append(_Scoring(row, result, token, seq.scored_top))
                    result.prompt_scores = skipped[0]
                    kept_rows.append(skipped[1])
            for row, flight_row in zip(rows, flight.wanted, strict=True):
                following = flight.start + flight_row + 1
                if following < len(seq.tokens):
                    scoring.append(_Scoring(row, result, seq.tokens[following], seq.scored_top))
                    continue
                if following - len(seq.tokens) == len(result.draws):
                    break
                draw, top = result.draws[following - len(seq.tokens)], sampler.top_logprobs
                sampling.append(_Sampling(row, result, draw, flight.depths[flight_row], top))
        self._pool(pooling, hidden)
        if kept_rows:
            hidden = self._backend.concat([hidden, self._backend.upload(np.stack(kept_rows))])
        for prompts, logits in self._with_logits(scoring, hidden):
            self._score_prompts(prompts, logits)
        for rows, result in scored:
            self.kept_scores.keep(result.span, result.prompt_scores, hidden, rows.stop)
        for draws, logits in self._with_logits(sampling, hidden):
            self._sample(draws, logits)

    def _pool(self, tasks: list[tuple[range, SpanResult]], hidden: Tensor) -> None:
        if wanted := [row for rows, _ in tasks for row in rows]:
            adapters = [result.span.seq.adapter for rows, result in tasks for _ in rows]
            pooled = hidden if len(wanted) == len(hidden) else hidden[wanted]
            values = self.runner.read_rows(pooled, adapters)
            for rows, result in tasks:
                result.rows, values = values[: len(rows)], values[len(rows) :]

    def _with_logits(
        self, tasks: list[Task], hidden: Tensor
    ) -> Iterator[tuple[list[Task], Tensor]]:
        for start in range(0, len(tasks), HEAD_ROWS):
            some = tasks[start : start + HEAD_ROWS]
            adapters = [task.result.span.seq.adapter for task in some]
            yield some, self.runner.logits(hidden[index_of([task.row for task in some])], adapters)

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


def _add_draws(result: SpanResult) -> None:
    """Describe the draw after the known tokens, and one after each draft that a grammar allows."""
    if (sampler := result.sampler) and result.span.samples:
        for count in range(len(result.drafts) + 1):
            if not sampler.can_judge(drafts := result.drafts[:count]):
                break
            result.draws.append(sampler.draw(result.span.seq, drafts))


def _flight(span: Span) -> Flight:
    seq, start, stop = span.seq, span.start, span.stop
    tokens, depths = seq.tokens[start:stop].tolist(), seq.depths[start:stop].tolist()
    first_undecided = len(depths) if seq.rule.exits_early else NEVER
    depths += [seq.rule.max_loops] * (len(tokens) - len(depths))
    wanted_from = len(seq.tokens) - 1 if seq.first_wanted is None else seq.first_wanted
    first_wanted = min(max(wanted_from, start), stop) - start
    return Flight(
        tokens=tokens,
        start=start,
        tables=seq.tables,
        depths=depths,
        first_wanted=first_wanted,
        wanted_stop=max(seq.pooled.stop - start, first_wanted) if seq.pooled else NEVER,
        adapter=seq.adapter,
        token_types=seq.token_types[start:stop],
        earlier=seq.tokens[max(start - MAX_HISTORY, 0) : start],
        two_way_runs=seq.two_way_runs,
        locate=partial(locate, seq.tiles) if seq.tiles else None,
        rule=seq.rule,
        first_undecided=first_undecided,
        state_in=seq.slots.current,
        states_out=seq.slots.fresh,
    )
