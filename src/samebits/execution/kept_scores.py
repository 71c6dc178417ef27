"""Prompt logprobs that are cached with a block, so that scoring requests can hit the prefix cache.

A block keeps its tokens' scores and its last hidden row. That row scores whichever token follows
the block.
"""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..backends.draws import Score
from ..backends.specs import Array, Tensor
from ..scheduling.cache.scores import ScoreIndex
from ..scheduling.sequence import ScoredBlock, Sequence, Span
from .runner import Runner


class KeptScores:
    def __init__(self, index: ScoreIndex, runner: Runner) -> None:
        self._index, self._size = index, index.block_size
        self._backend, self._width = runner.backend, runner.trace.hidden
        self._by_token = WeakKeyDictionary[Sequence, list[Score]]()  # each prompt's scores so far

    def dtype(self, top: int) -> np.dtype[Any]:
        """The NumPy record type of one block's scores, with `top` top logprobs for each token."""
        scores = [("logprobs", "f4", (self._size, 1 + top)), ("ranks", "i4", self._size)]
        return np.dtype([*scores, ("tokens", "i4", (self._size, top)), ("row", "f4", self._width)])

    def skipped(self, span: Span) -> tuple[list[Score], Array] | None:
        """The cached scores of the tokens that a prefix hit skipped, or None if it skipped none.

        The last skipped token has no score yet, so the hidden row that scores it is returned too.
        """
        seq, size = span.seq, self._size
        if seq.scored_top is None or seq.first_wanted is None or seq.first_wanted >= span.start:
            return None
        blocks = seq.scored[seq.first_wanted // size : span.start // size]
        scores = [score for block in blocks for score in _scores(block.contents, seq.scored_top)]
        return scores[seq.first_wanted % size + 1 :], blocks[-1].contents["row"]

    def keep(self, span: Span, scores: list[Score], hidden: Tensor, stop_row: int) -> None:
        """Cache the scores of the blocks that a span completes.

        The span's rows of `hidden` end at `stop_row`.
        """
        seq, size, top = span.seq, self._size, span.seq.scored_top or 0
        if seq.first_wanted is None or not (keepable := self._index.keepable(seq)):
            return
        known = self._by_token.setdefault(seq, [Score(0.0, 0, [0] * top, [0.0] * top)])
        known[seq.first_wanted + 1 :] = scores  # overwrites scores left by a failed step
        if stops := range((len(seq.scored) + 1) * size, min(span.stop, keepable * size) + 1, size):
            last_rows = [stop_row - 1 - (span.stop - stop) for stop in stops]
            rows = self._backend.download(hidden[last_rows], self._width)
            for stop, row in zip(stops, rows, strict=True):
                self._index.add(seq, self._block(known[stop - size : stop], row, top))

    def _block(self, scores: list[Score], row: Array, top: int) -> ScoredBlock:
        contents = np.empty((), self.dtype(top))
        contents["logprobs"] = [[score.logprob, *score.top_logprobs] for score in scores]
        contents["ranks"] = [score.rank for score in scores]
        contents["tokens"] = [score.top_tokens for score in scores]
        contents["row"] = row
        return ScoredBlock(top, contents)


def _scores(contents: Array, top: int) -> list[Score]:
    logprobs, tokens = contents["logprobs"][:, : 1 + top], contents["tokens"][:, :top]
    each = zip(logprobs.tolist(), contents["ranks"].tolist(), tokens.tolist(), strict=True)
    return [Score(values[0], rank, best, values[1:]) for values, rank, best in each]
