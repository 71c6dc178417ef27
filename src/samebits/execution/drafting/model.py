"""Drafts with a smaller model, whose cache is addressed by the target's full-attention block table.

A recurrent draft model keeps its state after the known tokens, and recomputes kept drafts from
there.
"""

from ...backends.specs import MAX_HISTORY
from ...config import SpeculativeConfig
from ...scheduling.cache.states import SLOTS_PER_SEQUENCE, StateGroup
from ...scheduling.draft_lengths import Offer
from ...scheduling.sequence import Sequence
from ..flight import Flight
from ..runner import Runner
from ..sampler import Sampler
from .base import Drafter, Proposal, sample_drafts

CATCH_UP = 128  # the most positions in one catch-up pass


class ModelDrafter(Drafter):
    def __init__(
        self, runner: Runner, target: Runner, states: StateGroup | None, options: SpeculativeConfig
    ) -> None:
        self._runner, self._states = runner, states
        # If adaptive, catch up by at most `CATCH_UP` positions a step, and draft only once level.
        self._gradually = options.adaptive
        # The most lag from one step.
        self._near = options.num_speculative_tokens + 1 if states else 2
        self._cost = runner.trace.token_cost / target.trace.token_cost
        self._vocab = min(target.vocab, runner.vocab)
        self._block_size = runner.config.block_size
        self._holds: dict[int, bytes] = {}  # the prefix key of each full block in the draft cache

    def offer(self, seq: Sequence, sampler: Sampler, most: int) -> Offer:
        most = max(min(most, self._runner.model.max_len - len(seq.tokens)), 0)
        self._skip_held_blocks(seq)
        if self._states:
            self._go_back_to_a_state(seq, self._states)
        return Offer(most, backlog=seq.computed - seq.draft_computed, cost=self._cost)

    def draft(self, proposals: list[Proposal]) -> None:
        self._runner.clear()  # an interrupted step may have left rows behind
        proposals = self._catch_up(proposals)
        while proposals:
            flights = [
                self._drafting_flight(proposal.span.seq, proposal.drafts) for proposal in proposals
            ]
            _, hidden = self._runner.run(flights)
            for proposal, flight in zip(proposals, flights, strict=True):
                self._note(proposal.span.seq, flight)
            sample_drafts(self._runner.backend, proposals, self._runner.logits(hidden), self._vocab)
            for proposal in proposals:
                if self._states and not proposal.wants_more:
                    self._states.retract(proposal.span.seq.draft_slots)
            proposals = [proposal for proposal in proposals if proposal.wants_more]

    def discard_caches(self) -> None:
        self._runner.caches.discard()
        self._holds.clear()

    def _catch_up(self, proposals: list[Proposal]) -> list[Proposal]:
        """Compute all but the last few known positions. Returns the proposals that got there."""
        ready, room = [], CATCH_UP
        for proposal in proposals:
            seq = proposal.span.seq
            while (behind := len(seq.tokens) - self._near - seq.draft_computed) > 0 and room:
                start, count = seq.draft_computed, min(behind, room)
                flight = self._flight(
                    seq, seq.tokens[start : start + count].tolist(), first_wanted=count
                )
                self._runner.run([flight])
                self._note(seq, flight)
                if self._gradually:
                    room -= count
            if behind <= 0:
                ready.append(proposal)
        return ready

    def _skip_held_blocks(self, seq: Sequence) -> None:
        """Skip the prompt blocks that the draft cache already holds.

        The target's hits say nothing about those.
        """
        size = self._block_size
        for index in range(seq.draft_computed // size, seq.computed // size):
            if self._holds.get(seq.tables[None][index]) != seq.key(index, size):
                break
            seq.draft_computed = (index + 1) * size

    def _go_back_to_a_state(self, seq: Sequence, states: StateGroup) -> None:
        slots = seq.draft_slots
        if slots.position > seq.draft_computed:  # a step failed
            states.release(seq, slots)
        seq.draft_computed = states.last_saved(seq, seq.draft_computed, least=slots.position)
        if seq.draft_computed > slots.position:
            states.release(seq, slots)
            states.adopt(seq, slots, seq.draft_computed)

    def _drafting_flight(self, seq: Sequence, drafts: list[int]) -> Flight:
        """A flight of every position that the draft model lacks, with only the last row wanted."""
        tokens = seq.tokens[seq.draft_computed :].tolist() + drafts[-1:]
        flight = self._flight(seq, tokens, first_wanted=len(tokens) - 1)
        flight.earlier = [*flight.earlier, *drafts[:-1]]
        return flight

    def _flight(self, seq: Sequence, tokens: list[int], first_wanted: int) -> Flight:
        start, size, slots = seq.draft_computed, self._block_size, seq.draft_slots
        stop = start + len(tokens)
        for block in seq.tables[None][start // size : (stop - 1) // size + 1]:
            self._holds.pop(block, None)
        if self._states:
            self._states.retract(slots, before=start)
            self._states.reserve(slots, stop)
            if stop <= len(seq.tokens):
                self._states.reserve_saves(seq, slots, stop, most=SLOTS_PER_SEQUENCE - 2)
        return Flight(
            tokens=[min(token, self._vocab - 1) for token in tokens],
            start=start,
            tables=dict.fromkeys(self._runner.trace.windows, seq.tables[None]),
            depths=[self._runner.loops] * len(tokens),
            first_wanted=first_wanted,
            earlier=seq.tokens[max(start - MAX_HISTORY, 0) : start],
            two_way_runs=seq.two_way_runs,
            state_in=slots.fresh.get(start, slots.current),
            states_out=slots.fresh,
        )

    def _note(self, seq: Sequence, flight: Flight) -> None:
        size, seq.draft_computed = self._block_size, flight.start + len(flight.tokens)
        # A block that holds drafts gets its key in a later step, once the drafts are verified.
        decided = min(seq.draft_computed, len(seq.depths))
        for index in range(max(flight.start // size - 1, 0), decided // size):
            self._holds[seq.tables[None][index]] = seq.key(index, size)
        if self._states and seq.draft_computed <= len(seq.tokens):
            self._states.commit(seq, seq.draft_slots, seq.draft_computed)
