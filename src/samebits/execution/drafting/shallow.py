"""Drafts with a looped model's own first loops. Verification carries on from where they stop."""

from ...backends.base import Tensor
from ...scheduling.draft_lengths import Offer
from ...scheduling.sequence import Sequence
from ..flight import Flight
from ..runner import Runner
from .base import Job
from .guessing import guess


class SelfDrafter:
    def __init__(self, target: Runner, loops: int) -> None:
        self._runner = target.shallow(loops)
        self.cost = loops / target.loops

    def offer(self, seq: Sequence, most: int) -> Offer:
        """Nothing for a token that might exit within the drafting loops."""
        rule = seq.rule
        return Offer(0 if rule.gated or rule.max_loops <= self._runner.loops else most)

    def draft(self, jobs: list[Job]) -> None:
        runner, vocab = self._runner, self._runner.model.sizes.vocab
        runner.clear()  # an interrupted step may have left rows behind
        states: dict[Flight, list[list[Tensor]]] = {job.flight: [] for job in jobs}
        while jobs:  # the last draft makes no other, but goes as deep as the rows before it
            _, hidden = runner.run([self._last_row(job) for job in jobs])
            for row, job in enumerate(jobs):
                states[job.flight].append([part[[row]] for part in runner.landed_state])
            if jobs := [job for job in jobs if job.wants_more]:
                guess(runner, jobs, hidden, vocab)
        for flight, rows in states.items():
            flight.loop = runner.loops
            flight.state = [runner.backend.concat(part) for part in zip(*rows, strict=True)]

    def _last_row(self, job: Job) -> Flight:
        tokens, start, table = job.flight.tokens, job.flight.start, job.flight.table
        wanted = 0 if job.wants_more else 1
        return Flight(tokens[-1:], start + len(tokens) - 1, table, [self._runner.loops], wanted)
