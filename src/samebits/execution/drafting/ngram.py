"""Drafts by finding the sequence's last tokens earlier in it, and copying what came next."""

from weakref import WeakKeyDictionary

from ...scheduling.draft_lengths import Offer
from ...scheduling.sequence import Sequence
from .base import Drafter, Proposal

CANDIDATES = 8  # the latest places that are compared


class _Index:
    """Where each run of `shortest` tokens ends. It grows with its sequence."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._ends: dict[bytes, list[int]] = {}
        self._indexed = shortest
        self._length = 0
        self.source = 0  # where the best match ends

    def match(self, seq: Sequence) -> int:
        """The length of the best match, or 0."""
        tokens, size, known = seq.tokens, self._shortest, len(seq.tokens)
        for end in range(self._indexed, known):
            self._ends.setdefault(tokens[end - size : end].tobytes(), []).append(end)
        self._indexed = max(known, size)
        ends = self._ends.get(tokens[-size:].tobytes(), [])[: -CANDIDATES - 1 : -1]
        if self.source:  # a passage that is being copied wins ties
            ends.insert(0, self.source + known - self._length)

        def agreeing(end: int) -> int:
            most = min(self._longest, end)
            return next((i for i in range(most) if tokens[end - 1 - i] != tokens[-1 - i]), most)

        best = max(ends, key=agreeing, default=0)
        length = agreeing(best)
        self.source, self._length = best if length >= size else 0, known
        return length if self.source else 0


class NgramDrafter(Drafter):
    cost = 0.0

    def __init__(self, shortest: int, longest: int) -> None:
        self._sizes = shortest, longest
        self._indexes = WeakKeyDictionary[Sequence, _Index]()

    def offer(self, seq: Sequence, most: int) -> Offer:
        if seq not in self._indexes:
            self._indexes[seq] = _Index(*self._sizes)
        if not (length := self._indexes[seq].match(seq)):
            return Offer(0)
        rounded = 1 << (length.bit_length() - 1)
        return Offer(most, rounded / (rounded + 3))

    def draft(self, proposals: list[Proposal]) -> None:
        for proposal in proposals:
            seq = proposal.span.seq
            source = self._indexes[seq].source
            passage = seq.tokens[source : source + proposal.span.drafts]
            for i in range(proposal.span.drafts):  # a match that runs into the end is a repetition
                proposal.add(passage[i % len(passage)])
