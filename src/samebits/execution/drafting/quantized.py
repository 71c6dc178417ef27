"""Drafts with a quantised copy of the target. It reads the target's cache, so it has no prefill."""

from ...scheduling.draft_lengths import Offer
from ...scheduling.sequence import Sequence
from ..runner import Runner
from ..sampler import Sampler
from .base import Drafter, Proposal, sample_drafts

OVERHEAD = 0.05
CONFIDENCE = 0.85


class QuantizedDrafter(Drafter):
    def __init__(self, runner: Runner, size: float) -> None:
        """`size` is the copy's size as a share of the target's, which is about its share of a
        decode's time.
        """
        self._runner, self._cost = runner, size + OVERHEAD

    def offer(self, seq: Sequence, sampler: Sampler, most: int) -> Offer:
        return Offer(most, CONFIDENCE, cost=self._cost)

    def draft(self, proposals: list[Proposal]) -> None:
        runner = self._runner
        runner.clear()  # an interrupted step may have left rows behind
        while proposals:
            # All rows run at one depth, so that they land together.
            depth = max(x.span.seq.rule.max_loops for x in proposals)
            _, hidden = runner.run([x.last_row(depth) for x in proposals])
            logits = runner.logits(hidden, [x.flight.adapter for x in proposals])
            sample_drafts(runner.backend, proposals, logits, runner.vocab)
            proposals = [proposal for proposal in proposals if proposal.wants_more]
