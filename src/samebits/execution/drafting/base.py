"""The drafter interface, and the code that model-based drafters share."""

from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from ...backends.base import Backend
from ...backends.draws import Draw
from ...backends.specs import Tensor
from ...scheduling.draft_lengths import Offer
from ...scheduling.sequence import Sequence, Span
from ..flight import Flight
from ..sampler import Sampler

NO_OFFER = Offer(0)


class Proposal(NamedTuple):
    """A span and the drafts that it has so far."""

    span: Span
    sampler: Sampler
    flight: Flight  # the sequence's last token, and then its drafts

    @property
    def drafts(self) -> list[int]:
        return self.flight.tokens[self.span.stop - self.span.start :]

    @property
    def wants_more(self) -> bool:
        return len(self.drafts) < self.span.drafts

    def last_row(self, depth: int, first_wanted: int = 0) -> Flight:
        """A flight of only the newest token, in the target's own cache and states.

        Its writes are scratch, which verification overwrites.
        """
        flight = self.flight
        start = flight.start + len(flight.tokens) - 1
        return Flight(
            tokens=flight.tokens[-1:],
            start=start,
            tables=flight.tables,
            adapter=flight.adapter,
            earlier=[*flight.earlier, *flight.tokens[:-1]],
            locate=flight.locate,
            depths=[depth],
            first_wanted=first_wanted,
            state_in=flight.states_out.get(start, flight.state_in),
            states_out=flight.states_out,
        )

    def add(self, token: int) -> None:
        self.flight.tokens.append(token)
        self.flight.depths.append(self.span.seq.rule.max_loops)


class Drafter(Protocol):
    def offer(self, seq: Sequence, sampler: Sampler, most: int) -> Offer:
        """What this drafter could propose for a decoding sequence.

        It is asked before slots are granted.
        """

    def draft(self, proposals: list[Proposal]) -> None:
        """Add drafts to each proposal, up to the slots that its span has."""

    def discard_caches(self) -> None:
        """Free the drafter's own cache, if it has one."""
        return None


class FirstOf(Drafter):
    """A drafter that gives each sequence to the first of its drafters that makes an offer."""

    def __init__(self, drafters: list[Drafter]) -> None:
        self.drafters = drafters
        self._chosen = WeakKeyDictionary[Sequence, Drafter]()

    def offer(self, seq: Sequence, sampler: Sampler, most: int) -> Offer:
        for drafter in self.drafters:
            if (offer := drafter.offer(seq, sampler, most)).tokens:
                self._chosen[seq] = drafter
                return offer
        return NO_OFFER

    def draft(self, proposals: list[Proposal]) -> None:
        for drafter in self.drafters:
            if chosen := [x for x in proposals if self._chosen[x.span.seq] is drafter]:
                drafter.draft(chosen)

    def discard_caches(self) -> None:
        for drafter in self.drafters:
            drafter.discard_caches()


def sample_drafts(backend: Backend, proposals: list[Proposal], logits: Tensor, vocab: int) -> None:
    """Add one draft to each proposal. Sampling uses the target's noise, so similar models agree."""
    draws = [_within(x.sampler.draw(x.span.seq, x.drafts), vocab) for x in proposals]
    tokens = backend.sample(logits, vocab, draws)
    for proposal, token in zip(proposals, tokens, strict=True):
        proposal.add(max(token, 0))  # where the drafter fails, any guess will do


def _within(draw: Draw, vocab: int) -> Draw:
    """A draw fitted to the drafter's vocabulary.

    Models that share a tokenizer may pad it differently.
    """
    if draw.edits is None:
        return draw
    return draw._replace(edits=draw.edits[draw.edits["token"] < vocab])
