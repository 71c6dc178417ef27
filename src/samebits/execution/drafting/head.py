"""Drafts with a trained head: MTP or EAGLE-3."""

import numpy as np

from ...backends.specs import Tensor
from ...layers.draft_head import DraftHead
from ...scheduling.draft_lengths import Offer
from ...scheduling.sequence import Sequence
from ..runner import Runner, index_of
from ..sampler import Sampler
from .base import Drafter, Proposal, sample_drafts
from .head_cache import HeadCache

OVERHEAD = 0.03
CONFIDENCE = 0.7


class HeadDrafter(Drafter):
    def __init__(self, head: DraftHead, cache: HeadCache, target: Runner) -> None:
        self._tokens, self._cache, self._runner = head.tokens, cache, cache.runner
        self._cost = cache.runner.trace.token_cost / target.trace.token_cost + OVERHEAD
        self._backend, self._vocab = target.backend, target.vocab

    def offer(self, seq: Sequence, sampler: Sampler, most: int) -> Offer:
        return Offer(most, CONFIDENCE, cost=self._cost)

    def draft(self, proposals: list[Proposal]) -> None:
        states = self._cache.last_states([x.span.seq for x in proposals])
        while True:
            sample_drafts(self._backend, proposals, self._logits(states), self._vocab)
            if not (rows := [row for row, x in enumerate(proposals) if x.wants_more]):
                return
            proposals, states = [proposals[row] for row in rows], states[index_of(rows)]
            flights = [
                self._cache.flight(
                    x.span.seq, x.span.start + len(x.drafts), x.drafts[-1:], states[row : row + 1]
                )
                for row, x in enumerate(proposals)
            ]
            _, states = self._runner.run(flights)

    def discard_caches(self) -> None:
        self._cache.discard()

    def _logits(self, states: Tensor) -> Tensor:
        """The logits by the target's token ids, since those key the noise."""
        logits = self._runner.logits(states)
        if self._tokens is None:
            return logits
        spread = np.full((len(states), self._vocab), -np.inf, np.float32)
        spread[:, self._tokens] = self._backend.download(logits, len(self._tokens))
        return self._backend.upload(spread)
