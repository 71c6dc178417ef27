"""Drafts with a looped model's own first loops. Verification carries on from where they stop."""

from ...backends.specs import Tensor
from ...scheduling.draft_lengths import Offer
from ...scheduling.sequence import Sequence
from ..flight import Flight
from ..runner import Runner
from ..sampler import Sampler
from .base import Drafter, Proposal, sample_drafts


class SelfDrafter(Drafter):
    def __init__(self, target: Runner, loops: int) -> None:
        self._runner = target.shallow(loops)
        self._cost = loops / target.loops

    def offer(self, seq: Sequence, sampler: Sampler, most: int) -> Offer:
        """Offer drafts, unless the token might exit within the drafting loops."""
        may_exit = seq.rule.exits_early or seq.rule.max_loops <= self._runner.loops
        return Offer(0 if may_exit else most, cost=self._cost)

    def draft(self, proposals: list[Proposal]) -> None:
        runner, vocab = self._runner, self._runner.vocab
        runner.clear()  # an interrupted step may have left rows behind
        states: dict[Flight, list[list[Tensor]]] = {proposal.flight: [] for proposal in proposals}
        while proposals:  # the last draft yields no further one, but must reach the same depth
            flights = [x.last_row(runner.loops, 0 if x.wants_more else 1) for x in proposals]
            _, hidden = runner.run(flights)
            for row, proposal in enumerate(proposals):
                states[proposal.flight].append([part[[row]] for part in runner.landed_state])
            if proposals := [proposal for proposal in proposals if proposal.wants_more]:
                logits = runner.logits(hidden, [x.flight.adapter for x in proposals])
                sample_drafts(runner.backend, proposals, logits, vocab)
        for flight, rows in states.items():
            flight.loop = runner.loops
            flight.state = [runner.backend.concat(part) for part in zip(*rows, strict=True)]
