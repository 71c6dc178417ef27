"""Drafts with a looped model's own first loops. Verification carries on from where they stop."""

from ...backends.ops import Tensor
from ...scheduling.draft_lengths import Offer
from ...scheduling.sequence import Sequence
from ..flight import Flight
from ..runner import Runner
from .base import Drafter, Proposal, sample_drafts


class SelfDrafter(Drafter):
    def __init__(self, target: Runner, loops: int) -> None:
        self._runner = target.shallow(loops)
        self.cost = loops / target.loops

    def offer(self, seq: Sequence, most: int) -> Offer:
        """Nothing for a token that might exit within the drafting loops."""
        rule = seq.rule
        return Offer(0 if rule.exits_early or rule.max_loops <= self._runner.loops else most)

    def draft(self, proposals: list[Proposal]) -> None:
        runner, vocab = self._runner, self._runner.vocab
        runner.clear()  # an interrupted step may have left rows behind
        states: dict[Flight, list[list[Tensor]]] = {proposal.flight: [] for proposal in proposals}
        while proposals:  # the last draft makes no other, but goes as deep as the rows before it
            _, hidden = runner.run([self._last_row(proposal) for proposal in proposals])
            for row, proposal in enumerate(proposals):
                states[proposal.flight].append([part[[row]] for part in runner.landed_state])
            if proposals := [proposal for proposal in proposals if proposal.wants_more]:
                sample_drafts(runner, proposals, hidden, vocab)
        for flight, rows in states.items():
            flight.loop = runner.loops
            flight.state = [runner.backend.concat(part) for part in zip(*rows, strict=True)]

    def _last_row(self, proposal: Proposal) -> Flight:
        flight = proposal.flight
        return Flight(
            tokens=flight.tokens[-1:],
            start=flight.start + len(flight.tokens) - 1,
            tables=flight.tables,
            adapter=flight.adapter,
            depths=[self._runner.loops],
            first_wanted=0 if proposal.wants_more else 1,
        )
