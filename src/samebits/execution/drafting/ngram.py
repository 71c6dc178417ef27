"""Drafts by finding the sequence's last tokens in a text, and copying what comes next there.

The text is the sequence itself, or a prediction of its output.
"""

import bisect
from array import array
from weakref import WeakKeyDictionary

from ...scheduling.draft_lengths import Offer
from ...scheduling.sequence import Sequence
from ..sampler import Sampler
from .base import NO_OFFER, Drafter, Proposal

CANDIDATES = 8  # how many earlier matches are compared
LONGEST_MATCH = 16


class _Index:
    """An index of where each run of `shortest` tokens ends in a growing text."""

    def __init__(self, text: "array[int]", shortest: int, longest: int) -> None:
        self.text, self._shortest, self._longest = text, shortest, longest
        self._ends: dict[bytes, list[int]] = {}
        self._indexed = shortest
        self._length = 0
        self.source = 0  # where the best match ends

    def match(self, tokens: "array[int]") -> int:
        """The length of the best match, or 0."""
        text, size = self.text, self._shortest
        for end in range(self._indexed, len(text)):
            self._ends.setdefault(text[end - size : end].tobytes(), []).append(end)
        self._indexed = max(len(text), size)
        ends = self._likeliest(self._ends.get(tokens[-size:].tobytes(), []))
        if self.source and (onward := self.source + len(tokens) - self._length) < len(text):
            ends.insert(0, onward)  # a passage that is being copied wins ties

        def agreeing(end: int) -> int:
            most = min(self._longest, end, len(tokens))
            return next((i for i in range(most) if text[end - 1 - i] != tokens[-1 - i]), most)

        best = max(ends, key=agreeing, default=0)
        length = agreeing(best)
        self.source, self._length = best if length >= size else 0, len(tokens)
        return length if self.source else 0

    def _likeliest(self, ends: list[int]) -> list[int]:
        return ends[: -CANDIDATES - 1 : -1]


class _PredictionIndex(_Index):
    """An index of a prediction.

    An output follows its prediction in order, so searches start near the last match.
    """

    place = 0

    def _likeliest(self, ends: list[int]) -> list[int]:
        first = bisect.bisect_left(ends, self.place)
        return ends[first : first + CANDIDATES] or super()._likeliest(ends)


class NgramDrafter(Drafter):
    def __init__(self, shortest: int, longest: int) -> None:
        self._sizes = shortest, longest
        self._indexes = WeakKeyDictionary[Sequence, _Index]()

    def offer(self, seq: Sequence, sampler: Sampler, most: int) -> Offer:
        if not (index := self._indexes.get(seq)):
            index = self._indexes[seq] = _Index(seq.tokens, *self._sizes)
        if not (length := index.match(seq.tokens)):
            return NO_OFFER
        rounded = 1 << (length.bit_length() - 1)
        return Offer(most, rounded / (rounded + 3))

    def draft(self, proposals: list[Proposal]) -> None:
        for proposal in proposals:
            seq = proposal.span.seq
            source = self._indexes[seq].source
            passage = seq.tokens[source : source + proposal.span.drafts]
            for i in range(proposal.span.drafts):  # a match that runs into the end is a repetition
                proposal.add(passage[i % len(passage)])


class PredictionDrafter(Drafter):
    """Drafts from a request's predicted output.

    After a mismatch, it drafts only as far as the two have agreed since.
    """

    def __init__(self) -> None:
        self._indexes = WeakKeyDictionary[Sequence, _PredictionIndex]()

    def offer(self, seq: Sequence, sampler: Sampler, most: int) -> Offer:
        if not (prediction := sampler.prediction):
            return NO_OFFER
        if not (index := self._indexes.get(seq)):
            index = self._indexes[seq] = _PredictionIndex(prediction, 2, LONGEST_MATCH)
        recent = seq.tokens[max(seq.prompt_len, len(seq.tokens) - LONGEST_MATCH) :]
        if len(recent) < LONGEST_MATCH and recent == prediction[: len(recent)]:
            index.place, length = len(recent), LONGEST_MATCH
        elif length := index.match(seq.tokens):
            index.place = index.source
        if length < LONGEST_MATCH:
            return Offer(min(most, length, len(prediction) - index.place), 0.65)
        return Offer(min(most, len(prediction) - index.place), 0.97)

    def draft(self, proposals: list[Proposal]) -> None:
        for proposal in proposals:
            index = self._indexes[proposal.span.seq]
            for token in index.text[index.place : index.place + proposal.span.drafts]:
                proposal.add(token)
