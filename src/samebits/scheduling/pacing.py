"""Chooses each step's budget and threshold from what earlier steps cost.

A step takes `floor + rate * work` seconds. Work is counted in rows through the layers; the
model's shape says what attention and the head add to that. Floor and rate are measured.
"""

import bisect
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .scheduler import Limits, Scheduler
from .sequence import Sequence, Span

IDLE_STEP = 0.5  # seconds, while nothing decodes: arrivals and aborts are still seen promptly
STREAMING_STEP = 0.1
FIRST_WORK = 32  # before anything has been measured
FIRST_FLOOR = 6  # in rows, until a step without prefill has been measured
MOST_TOKENS = 2048
LOOK_AHEAD = 64  # waiting sequences that are considered
MEMORY = 0.7  # the weight of the past in each estimate


class RelativeCosts(NamedTuple):
    """Costs as shares of one row's way through the layers."""

    attention: float  # for each position that the row attends to
    head: float  # for a row that needs logits

    def work(self, start: int, rows: int, scored: int = 0) -> float:
        # Fetching a context costs about what three rows spend on it, however many share it.
        return rows + self.attention * (rows * (start + rows / 2) + 3 * start) + self.head * scored


class StepCosts:
    def __init__(self, relative: RelativeCosts) -> None:
        self.relative = relative
        self._floor = 0.0
        self._work = self._seconds = 0.0  # decaying sums, so small steps hardly move the rate
        self._warm = False

    @property
    def rate(self) -> float:
        return self._seconds / self._work if self._work else 0.0

    @property
    def floor(self) -> float:
        return self._floor or FIRST_FLOOR * self.rate

    def seconds(self, work: float) -> float:
        return self.floor + self.rate * work

    def work_within(self, seconds: float) -> float:
        """Never far beyond what has been measured."""
        known = max(FIRST_WORK, 4 * self._work)
        return min((seconds - self.floor) / self.rate, known) if self.rate else known

    def work_of(self, span: Span) -> float:
        scored = _scored_rows(span.seq, span.start, span.stop) + span.drafts
        return self.relative.work(span.start, span.rows, scored)

    def record(self, work: float, seconds: float, prefilled: bool) -> None:
        if not self._warm:  # the first step also loads kernels
            self._warm = True
            return
        if self.rate and (prefilled or self._floor):  # one stall must not throw the estimates
            seconds = min(seconds, 3 * self.seconds(work))
        if prefilled:
            floor = self._floor or seconds * FIRST_FLOOR / (FIRST_FLOOR + work)
            self._work = MEMORY * self._work + work
            self._seconds = MEMORY * self._seconds + max(seconds - floor, seconds / 4)
        else:
            floor = max(seconds - self.rate * work, seconds / 10)
            self._floor = MEMORY * (self._floor or floor) + (1 - MEMORY) * floor


class _Prefill(NamedTuple):
    seq: Sequence
    start: int

    @property
    def left(self) -> int:
        return len(self.seq.tokens) - self.start


class Pacer:
    def __init__(self, scheduler: Scheduler, costs: StepCosts) -> None:
        self._scheduler, self._costs = scheduler, costs
        self._target = (scheduler.config.target_step_ms or 0) / 1000
        self._cap = scheduler.config.long_prefill_token_threshold or MOST_TOKENS

    def limits(self, drafts: Mapping[Sequence, int]) -> Limits:
        running = self._scheduler.running
        decodes = sum(seq.decoding and not seq.span for seq in running) + sum(drafts.values())
        prefills = [_Prefill(x, x.computed) for x in running if not x.decoding and not x.span]
        waiting = [_Prefill(*entry) for entry in self._scheduler.next_waiting(LOOK_AHEAD)]
        if not prefills and not waiting:
            return Limits(decodes + 1, self._cap, decodes)

        allowance = self._allowance(drafts)
        count = self._count_sharers(prefills, waiting)
        sharers = prefills + waiting[:count]
        threshold = self._level(sharers, allowance, self._cap)
        tokens = sum(min(x.left, threshold) for x in sharers)
        allowance -= self._work(sharers, threshold)
        for other in waiting[count:]:  # what the sharers leave goes to the rest, in order
            if allowance <= 0 or threshold < self._cap:
                break
            grant = min(other.left, self._level([other], allowance, threshold))
            tokens += grant
            if grant < min(other.left, threshold):
                break
            allowance -= self._work([other], grant)
        return Limits(decodes + max(min(tokens, MOST_TOKENS), 1), threshold, decodes)

    def _allowance(self, drafts: Mapping[Sequence, int]) -> float:
        """The work that this step can spend on prefill."""
        costs, running = self._costs, self._scheduler.running
        rows = ((seq.computed, 1 + drafts.get(seq, 0)) for seq in running if seq.decoding)
        decoding = sum(costs.relative.work(start, count, count) for start, count in rows)
        in_flight = sum(costs.work_of(x.span) for x in running if x.span and not x.decoding)
        seconds = max(STREAMING_STEP if decoding else IDLE_STEP, 3 * costs.seconds(decoding))
        if decoding and self._target:
            seconds = self._target
        return costs.work_within(seconds - costs.rate * (decoding + in_flight))

    def _count_sharers(self, prefills: list[_Prefill], waiting: list[_Prefill]) -> int:
        """How many of the waiting share the budget: all up to the last that is much shorter than
        one ahead of it. Prompts of like length finish soonest one after another, and then reuse
        each other's prefixes.
        """
        count, longest, size = 0, 0, self._scheduler.tables.block_size
        next_blocks = set()
        for place, x in enumerate(prefills + waiting, 1 - len(prefills)):
            index = x.start // size
            full = (index + 1) * size <= min(x.seq.cacheable, len(x.seq.depths))
            block = x.seq.key(index, size) if full else x.seq
            if place > 0 and 2 * x.left <= longest and block not in next_blocks:
                count = place
            longest = max(longest, x.left)
            next_blocks.add(block)
        return count

    def _level(self, prefills: list[_Prefill], allowance: float, cap: int) -> int:
        """The largest threshold at which these fit the allowance, and at least one."""
        fitting = bisect.bisect(range(1, cap + 1), allowance, key=lambda x: self._work(prefills, x))
        return max(fitting, 1) if prefills else cap

    def _work(self, prefills: Iterable[_Prefill], threshold: int) -> float:
        total = 0.0
        for x in prefills:
            rows = min(x.left, threshold)
            scored = _scored_rows(x.seq, x.start, x.start + rows)
            total += self._costs.relative.work(x.start, rows, scored)
        return total


def _scored_rows(seq: Sequence, start: int, stop: int) -> int:
    """How many of these positions need logits."""
    if seq.unscored is not None:
        return stop - start
    return 1 if stop == len(seq.tokens) else 0
