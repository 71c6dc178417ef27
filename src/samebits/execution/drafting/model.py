"""Drafts with a smaller model. Its cache is its own, but is addressed by the same block tables."""

from ...scheduling.draft_lengths import Offer
from ...scheduling.sequence import Sequence
from ..flight import Flight
from ..runner import Runner
from .base import Job
from .guessing import guess

CATCH_UP = 128  # positions in one pass


class ModelDrafter:
    def __init__(self, runner: Runner, vocab: int, cost: float, patient: bool) -> None:
        """A patient drafter catches up one pass a step, and drafts nothing until it has."""
        self.cost, self._runner, self._patient = cost, runner, patient
        self._vocab = min(vocab, runner.model.sizes.vocab)
        self._block_size = runner.config.block_size
        self._holds: dict[int, bytes] = {}  # the prefix key of each block that is full here

    def offer(self, seq: Sequence, most: int) -> Offer:
        most = max(min(most, self._runner.model.rope.max_len - len(seq.tokens)), 0)
        self._skip_held_blocks(seq)
        return Offer(most, backlog=seq.computed - seq.draft_computed)

    def draft(self, jobs: list[Job]) -> None:
        self._runner.clear()  # an interrupted step may have left rows behind
        jobs = self._catch_up(jobs)
        while jobs:
            flights = [self._flight(job.span.seq, job.drafts) for job in jobs]
            _, hidden = self._runner.run(flights)
            for job, flight in zip(jobs, flights, strict=True):
                self._note(job.span.seq, flight)
            guess(self._runner, jobs, hidden, self._vocab)
            jobs = [job for job in jobs if job.wants_more]

    def _catch_up(self, jobs: list[Job]) -> list[Job]:
        """Compute all but the last two known positions. Returns the jobs that got there."""
        ready, room = [], CATCH_UP
        for job in jobs:
            seq = job.span.seq
            while (behind := len(seq.tokens) - 2 - seq.draft_computed) > 0 and room:
                flight = self._flight(seq, [], min(behind, room))
                self._runner.run([flight])
                self._note(seq, flight)
                room -= len(flight.tokens) * self._patient
            if behind <= 0:
                ready.append(job)
        return ready

    def _skip_held_blocks(self, seq: Sequence) -> None:
        """The target's hits say nothing about this cache, so it keeps its own record."""
        size = self._block_size
        for index in range(seq.draft_computed // size, seq.computed // size):
            if self._holds.get(seq.blocks[index]) != seq.key(index, size):
                break
            seq.draft_computed = (index + 1) * size

    def _flight(self, seq: Sequence, drafts: list[int], silent: int = 0) -> Flight:
        """All that is uncomputed, with the last row wanted; or `silent` rows with none wanted."""
        start, size = seq.draft_computed, self._block_size
        tokens = seq.tokens[start : start + silent if silent else None].tolist()
        tokens = [min(x, self._vocab - 1) for x in tokens + drafts[-1:]]
        for block in seq.blocks[start // size : (start + len(tokens) - 1) // size + 1]:
            self._holds.pop(block, None)
        depths = [self._runner.loops] * len(tokens)
        return Flight(tokens, start, seq.blocks, depths, silent or len(tokens) - 1)

    def _note(self, seq: Sequence, flight: Flight) -> None:
        size, seq.draft_computed = self._block_size, flight.start + len(flight.tokens)
        # A block with drafts in it gets its key once they have been judged, in a later step.
        decided = min(seq.draft_computed, len(seq.depths))
        for index in range(max(flight.start // size - 1, 0), decided // size):
            self._holds[seq.blocks[index]] = seq.key(index, size)
