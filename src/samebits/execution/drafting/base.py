"""What the engine asks of a drafter, and what drafters with a model share."""

from typing import NamedTuple, Protocol

from ...backends.draws import Draw
from ...backends.ops import Tensor
from ...scheduling.draft_lengths import Offer
from ...scheduling.sequence import Sequence, Span
from ..flight import Flight
from ..runner import Runner
from ..sampler import Sampler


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

    def add(self, token: int) -> None:
        self.flight.tokens.append(token)
        self.flight.depths.append(self.span.seq.rule.max_loops)


class Drafter(Protocol):
    cost: float  # of one draft, as a share of a decode step

    def offer(self, seq: Sequence, most: int) -> Offer:
        """What it could draft for a decoding sequence. Asked before slots are granted."""

    def draft(self, proposals: list[Proposal]) -> None:
        """Add to each at most the drafts that its span has slots for."""

    def forget_all(self) -> None:
        """The contents of the caches have been lost."""
        return None


def sample_drafts(runner: Runner, proposals: list[Proposal], hidden: Tensor, vocab: int) -> None:
    """Add one draft to each. The noise is the target's own, so like models pick alike."""
    draws = [_within(x.sampler.draw(x.span.seq, x.drafts), vocab) for x in proposals]
    tokens = runner.backend.sample(runner.logits(hidden), vocab, draws)
    for proposal, token in zip(proposals, tokens, strict=True):
        proposal.add(max(token, 0))  # where the drafter fails, any guess will do


def _within(draw: Draw, vocab: int) -> Draw:
    """Models that share a tokenizer may still pad their vocabularies differently."""
    if draw.edits is None:
        return draw
    return draw._replace(edits=draw.edits[draw.edits["token"] < vocab])
