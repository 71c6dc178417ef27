"""Decides how many tokens each decoding sequence drafts.

Drafts are added, likeliest first, for as long as they raise the expected tokens a second.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from .costs import StepCosts
from .sequence import Sequence

PRIOR = 1.5  # how many judged drafts a drafter's own confidence is worth
AFTER_DRAFTING = 0.92  # decay of the acceptance record after a step with drafts
AFTER_PAUSE = 0.99  # slower decay after a step without, so that drafting is tried again
MARGIN = 1.1  # a draft must be expected to pay for itself this many times
LEAST_GAIN = 0.2  # the fewest expected tokens that are worth a draft, given the costs' error
HORIZON = 64  # the fewest further tokens that a sequence is expected to generate


class Offer(NamedTuple):
    tokens: int
    confidence: float = 0.6  # the prior that a draft is kept; each value has its own record
    backlog: int = 0  # positions that the drafter must compute before its first draft
    cost: float = 0.0  # one draft's cost, as a share of a decode step


@dataclass(slots=True)
class _Record:
    kept: float = 0.0
    judged: float = 0.0

    def update(self, memory: float, kept: int = 0, judged: int = 0) -> None:
        self.kept, self.judged = memory * self.kept + kept, memory * self.judged + judged


class DraftLengths:
    def __init__(
        self,
        most: int,
        adaptive: bool,
        offer: Callable[[Sequence, int], Offer],
        costs: StepCosts,
    ) -> None:
        self.most, self._adaptive, self._offer = most, adaptive, offer
        self._costs = costs
        self._records = WeakKeyDictionary[Sequence, dict[float, _Record]]()
        self._consulted = WeakKeyDictionary[Sequence, _Record]()

    def choose(self, decoding: list[Sequence], prefilling: bool) -> dict[Sequence, int]:
        """How many tokens each decoding sequence should draft.

        No draft follows a sequence's last allowed token.
        """
        room = {seq: min(self.most, seq.max_len - 1 - len(seq.tokens)) for seq in decoding}
        offers = {seq: self._offer(seq, most) for seq, most in room.items() if most > 0}
        offers = {seq: offer for seq, offer in offers.items() if offer.tokens}
        if not self._adaptive or not offers:
            return {seq: offer.tokens for seq, offer in offers.items()}
        chances = {seq: self._chance(seq, offer) for seq, offer in offers.items()}
        if not self._costs.decode_rate:
            return {seq: min(offer.tokens, 2) for seq, offer in offers.items()}
        gains = [
            (chance**depth, seq)
            for seq, chance in chances.items()
            for depth in range(1, offers[seq].tokens + 1)
            if chance**depth >= LEAST_GAIN
        ]
        gains.sort(key=lambda x: -x[0])
        return self._worthwhile(gains, offers, decoding, prefilling)

    def record_acceptance(self, seq: Sequence, drafted: int, accepted: int) -> None:
        """Record how a sequence's drafts fared.

        Drafts after the first rejected one are not counted.
        """
        if record := self._consulted.get(seq):
            record.update(AFTER_DRAFTING, accepted, min(accepted + 1, drafted))

    def _chance(self, seq: Sequence, offer: Offer) -> float:
        records = self._records.setdefault(seq, {})
        record = self._consulted[seq] = records.setdefault(offer.confidence, _Record())
        record.update(AFTER_PAUSE)
        return (record.kept + PRIOR * offer.confidence) / (record.judged + PRIOR)

    def _worthwhile(
        self,
        gains: list[tuple[float, Sequence]],
        offers: dict[Sequence, Offer],
        decoding: list[Sequence],
        prefilling: bool,
    ) -> dict[Sequence, int]:
        costs, relative = self._costs, self._costs.relative
        rate, floor, decode_seconds = costs.decode_rate, costs.decode_floor, costs.decode_seconds

        work, rows = sum(relative.work(seq.computed, 1, 1) for seq in decoding), len(decoding)
        tokens, seconds = float(rows), decode_seconds(work, rows)
        lengths: dict[Sequence, int] = {}
        passes = 0  # the drafter's passes, each of which serves all sequences
        declined: set[Sequence] = set()  # their later drafts gain even less
        for gain, seq in gains:
            if seq in declined:
                continue
            row = relative.work(seq.computed, 2, 2) - relative.work(seq.computed, 1, 1)
            if prefilling:
                extra = rate * row
            else:
                extra = decode_seconds(work + row, rows + 1) - decode_seconds(work, rows)
            depth = lengths.get(seq, 0) + 1
            offer = offers[seq]
            backlog = offer.backlog / _expected_tokens(seq) if depth == 1 else 0
            drafting = floor if depth > passes else rate * row  # a pass hides its first row
            extra += offer.cost * (drafting + rate * backlog)
            if gain * seconds >= MARGIN * extra * tokens:
                work, rows = work + row, rows + 1
                tokens, seconds = tokens + gain, seconds + extra
                lengths[seq], passes = depth, max(passes, depth if offer.cost else 0)
            else:
                declined.add(seq)
        return lengths


def _expected_tokens(seq: Sequence) -> int:
    """How many more tokens a sequence is expected to generate: as many again as it has so far."""
    return min(seq.max_len - len(seq.tokens), max(HORIZON, len(seq.tokens) - seq.prompt_len))
