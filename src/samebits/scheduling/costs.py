"""Estimates what a step costs, from the model's shape and from measured steps.

Work is counted in rows through the layers, and reads in the weights that one row needs. The rate is
seconds for each unit of work, and a floor is seconds for each unit of reads. Two formulas apply:

- Pacing adds prefill to a step, which takes `floor * reads + rate * work`.
- Drafting adds a few rows to a decode step, where arithmetic hides behind the reading of weights.
  Such a step takes `hypot(decode_floor * reads, rate * work)`.
"""

import bisect
import math
from typing import NamedTuple

from .sequence import Sequence, Span

FIRST_WORK = 32  # the prefill work allowed before any step is measured
FIRST_FLOOR = 6  # the floor, in rows, until a decode step is measured
MEMORY = 0.7  # the weight of earlier steps in each estimate


class RelativeCosts(NamedTuple):
    """Costs as shares of one row's pass through the layers."""

    attention: float  # for each position that a row attends to in full-attention layers
    head: float  # for a row that needs logits, and writes any recurrent state
    windows: tuple[tuple[int, float], ...] = ()  # each window, and its layers' `attention`
    # For each kind of mixture: the share of a row's weights that is in its experts, and the share
    # of those experts that a row chooses.
    experts: tuple[tuple[float, float], ...] = ()
    tile_token: float = 0.0  # for each token of a tile, in the image encoder
    tile_pair: float = 0.0  # for each pair of a tile's tokens

    def tile_work(self, length: int) -> float:
        return length * (self.tile_token + self.tile_pair * length)

    def work(self, start: int, rows: int, scored: int = 0) -> float:
        # Reading a context costs about as much as three rows' attention, however many rows share
        # it.
        work = rows + self.attention * (rows * (start + rows / 2) + 3 * start) + self.head * scored
        for window, attention in self.windows:
            work += attention * (rows * min(start + rows / 2, window) + 3 * min(start, window))
        return work

    def reads(self, rows: float) -> float:
        """The expected weights that `rows` rows read, relative to one row, if each picks experts at
        random.
        """
        reads = 1.0
        for share, chosen in self.experts:
            touched = 1 - (1 - chosen) ** max(rows, 1)
            reads += share * (touched / chosen - 1)
        return reads


class StepCosts:
    def __init__(self, relative: RelativeCosts) -> None:
        self.relative = relative
        self._floor = self._decode_floor = 0.0
        self._work = self._seconds = 0.0  # decaying sums, so small steps hardly move the rate
        self._warm = False

    @property
    def rate(self) -> float:
        return self._seconds / self._work if self._work else 0.0

    @property
    def floor(self) -> float:
        return self._floor or FIRST_FLOOR * self.rate

    @property
    def decode_rate(self) -> float:
        """The rate, or a guess from the decode floor. It is 0 until a step has been measured."""
        return self.rate or self._decode_floor / FIRST_FLOOR

    @property
    def decode_floor(self) -> float:
        return self._decode_floor or FIRST_FLOOR * self.rate

    def decode_seconds(self, work: float, rows: int) -> float:
        return math.hypot(self.decode_floor * self.relative.reads(rows), self.decode_rate * work)

    def seconds(self, work: float, rows: float) -> float:
        return self.floor * self.relative.reads(rows) + self.rate * work

    def work_within(self, seconds: float, rows: int) -> float:
        """The prefill work that fits in `seconds` beside `rows` decode rows, capped at four times
        the recent work.
        """
        known = max(FIRST_WORK, 4 * self._work)
        if not self.rate:
            return known
        most = min((seconds - self.seconds(0, rows)) / self.rate, known)
        if not self.relative.experts:
            return most
        # More work also reads more experts. Each row is at least one unit of work.
        amounts = range(1, int(most) + 1)
        return bisect.bisect(amounts, seconds, key=lambda work: self.seconds(work, rows + work))

    def work_of(self, span: Span) -> float:
        scored = scored_rows(span.seq, span.start, span.stop) + span.drafts
        return self.relative.work(span.start, span.rows, scored)

    def record(self, work: float, rows: int, seconds: float, prefilled: bool) -> None:
        self._record_for_pacing(work, rows, seconds, prefilled)
        if not prefilled:
            self._record_decode(work, rows, seconds)

    def _record_decode(self, work: float, rows: int, seconds: float) -> None:
        reading = math.sqrt(max(seconds**2 - (self.rate * work) ** 2, (seconds / 4) ** 2))
        floor = reading / self.relative.reads(rows)
        before = self._decode_floor or floor
        self._decode_floor = MEMORY * before + (1 - MEMORY) * min(floor, 2 * before)

    def _record_for_pacing(self, work: float, rows: int, seconds: float, prefilled: bool) -> None:
        if not self._warm:  # the first step also loads kernels
            self._warm = True
            return
        if self.rate and (prefilled or self._floor):  # one stall must not distort the estimates
            seconds = min(seconds, 3 * self.seconds(work, rows))
        reads = self.relative.reads(rows)
        if prefilled:
            reading = self._floor * reads or seconds / (1 + work / (FIRST_FLOOR * reads))
            self._work = MEMORY * self._work + work
            self._seconds = MEMORY * self._seconds + max(seconds - reading, seconds / 4)
        else:
            floor = max(seconds - self.rate * work, seconds / 10) / reads
            self._floor = MEMORY * (self._floor or floor) + (1 - MEMORY) * floor


def scored_rows(seq: Sequence, start: int, stop: int) -> int:
    """How many of these positions need logits."""
    if seq.pooled is not None:
        return 0
    if seq.first_wanted is not None:
        return stop - start
    return 1 if stop == len(seq.tokens) else 0
