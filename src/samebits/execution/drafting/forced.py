"""Drafts the tokens that a grammar forces, or nearly forces."""

from weakref import WeakKeyDictionary

import numpy as np

from ...grammars.masks import Mask
from ...scheduling.draft_lengths import Offer
from ...scheduling.sequence import Sequence
from ..sampler import Sampler
from .base import NO_OFFER, Drafter, Proposal

FEW_WORDS = 256  # a mask with more non-zero words than this counts as free text
RECENT = 256  # how many output tokens are searched for earlier choices
GUESSES_IN_A_ROW = 2
ALL_FORCED, SOME_FORCED, NONE_FORCED = 0.99, 0.93, 0.4  # confidences


class ForcedDrafter(Drafter):
    """Drafts the fixed text between a schema's values.

    There only white space and token boundaries are open, and the drafter repeats the output's
    earlier choices for those.
    """

    def __init__(self) -> None:
        self._drafts = WeakKeyDictionary[Sequence, list[int]]()

    def offer(self, seq: Sequence, sampler: Sampler, most: int) -> Offer:
        if not sampler.grammar:
            return NO_OFFER
        drafts = self._drafts[seq] = []
        recent = seq.tokens[max(seq.prompt_len, len(seq.tokens) - RECENT) :].tolist()
        forced, guesses_left = 0, GUESSES_IN_A_ROW
        while len(drafts) < most and (state := sampler.grammar.state(drafts)):
            mask = state.mask
            words = np.flatnonzero(mask)
            if state.failure or len(words) > FEW_WORDS or (mask & state.grammar.compiler.eos).any():
                break
            if len(words) == 1 and (bits := int(mask[words[0]]) % 2**32).bit_count() == 1:
                drafts.append(32 * int(words[0]) + bits.bit_length() - 1)
                forced, guesses_left = forced + 1, GUESSES_IN_A_ROW
            elif guesses_left and (token := _by_habit(recent + drafts, mask)) is not None:
                drafts.append(token)
                guesses_left -= 1
            else:
                break
        if forced == len(drafts):
            return Offer(forced, ALL_FORCED)
        return Offer(len(drafts), SOME_FORCED if forced else NONE_FORCED)

    def draft(self, proposals: list[Proposal]) -> None:
        for proposal in proposals:
            for token in self._drafts[proposal.span.seq][: proposal.span.drafts]:
                proposal.add(token)


def _by_habit(recent: list[int], mask: Mask) -> int | None:
    """The allowed token that most recently followed the newest token, or else the most recent
    allowed token.
    """
    tokens = np.array(recent, np.int64)
    places = np.flatnonzero((mask[tokens >> 5] >> (tokens & 31) & 1) * (tokens != tokens[-1:]))
    if not len(places):
        return None
    alike = places[tokens[places - 1] == tokens[-1]]
    return recent[(alike if len(alike) else places)[-1]]
