"""Runs spans: it adds their images and drafts, and returns their results as they land."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ..backends.base import HostJob
from ..backends.specs import MAX_HISTORY, Tensor
from ..layers.taps import Taps
from ..scheduling.cache.scores import ScoreIndex
from ..scheduling.draft_lengths import Offer
from ..scheduling.sequence import Sequence, Span, Tile
from .drafting.base import Drafter, Proposal
from .encoder import ImageEncoder, locate
from .flight import NEVER, Flight
from .kept_scores import KeptScores
from .reading import Logits, Reader, SpanResult
from .runner import Runner
from .sampler import Sampler


class Computed(NamedTuple):
    """The positions that a step has computed for good: a span's known ones, and its kept drafts."""

    span: Span
    tokens: list[int]
    tapped: list[Tensor]  # each tap's rows, which the next step overwrites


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
        self._backend, self._reader = runner.backend, Reader(runner, self.kept_scores)
        self._pending: dict[Flight, SpanResult] = {}
        self._observer: Callable[[list[Computed]], None] | None = None

    def watch(self, taps: Taps, observer: Callable[[list[Computed]], None]) -> None:
        """Show the observer these taps of every position, before its span is committed."""
        self.runner.tap(taps)
        self._observer = observer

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
        if not (launched := self._launch(spans, tiles, meanwhile)):
            return []
        return self._land(*launched, self.runner.tapped, self._reader.sampled_logits(*launched))

    def timing(self, flying: list[Span], elapsed: float) -> tuple[list[Span], float] | None:
        """The spans that the latest run has timed, and their time in the model at full depth."""
        if not (flying and (passes := self.runner.passes)):
            return None
        return flying, (elapsed - self._side_seconds) * max(self.runner.loops / passes, 1)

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

    def _launch(
        self, spans: list[Span], tiles: Collection[Tile], meanwhile: HostJob
    ) -> tuple[dict[Flight, SpanResult], Tensor] | None:
        """Start these spans. Returns those that land next and their wanted rows, if any do."""
        started = {_flight(span): SpanResult(span, self._samplers.get(span.seq)) for span in spans}
        if tiles or not (started or self._pending):  # encoding would delay it for long
            meanwhile()
        began = time.perf_counter()
        self._add_images(started, tiles)
        self._add_drafts(started)
        self._side_seconds = time.perf_counter() - began
        self._pending |= started
        if not self._pending:
            return None

        def host_work() -> None:
            meanwhile()
            for result in started.values():
                _add_draws(result)

        flights, hidden = self.runner.run(list(started), host_work)
        return {flight: self._pending.pop(flight) for flight in flights}, hidden

    def _land(
        self,
        landed: dict[Flight, SpanResult],
        hidden: Tensor,
        tapped: list[Tensor],
        logits: Iterable[Logits],
    ) -> list[SpanResult]:
        self._reader.read(landed, hidden, logits)
        if self._observer:
            began = time.perf_counter()
            self._observer(list(_computed(landed, tapped)))
            self._side_seconds += time.perf_counter() - began
        return list(landed.values())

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


def _computed(landed: dict[Flight, SpanResult], tapped: list[Tensor]) -> Iterator[Computed]:
    row = 0
    for flight, result in landed.items():
        count = result.span.stop - result.span.start + result.accepted
        yield Computed(result.span, flight.tokens[:count], [x[row : row + count] for x in tapped])
        row += len(flight.tokens)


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
