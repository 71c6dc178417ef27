"""What the engine asks of a drafter."""

from typing import NamedTuple, Protocol

from ...scheduling.draft_lengths import Offer
from ...scheduling.sequence import Sequence, Span
from ..flight import Flight
from ..sampling.sampler import Sampler


class Job(NamedTuple):
    span: Span
    sampler: Sampler
    flight: Flight  # the sequence's last token, and then its drafts

    @property
    def drafts(self) -> list[int]:
        return self.flight.tokens[self.span.stop - self.span.start :]

    @property
    def wants_more(self) -> bool:
        return len(self.drafts) < self.span.drafts

    def add(self, token: int) -> None:
        self.flight.tokens.append(token)
        self.flight.depths.append(self.span.seq.rule.max_loops)


class Drafter(Protocol):
    cost: float  # of one draft, as a share of a decode step

    def offer(self, seq: Sequence, most: int) -> Offer:
        """What it could draft for a decoding sequence. Asked before slots are granted."""

    def draft(self, jobs: list[Job]) -> None:
        """Add to each job at most the drafts that its span has slots for."""
