"""Chooses each step's budget and threshold from what earlier steps cost."""

import bisect
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..config import MAX_PACED_TOKENS
from .costs import StepCosts, scored_rows
from .plan import Limits
from .scheduler import Scheduler
from .sequence import Sequence, Tile

# The step time in seconds while nothing decodes, so arrivals and aborts are seen soon.
IDLE_STEP = 0.5
IDLE_READS = 8  # a large model's step is longer: this many times the reading of one row's weights
STREAMING_STEP = 0.1
LOOK_AHEAD = 64  # waiting sequences that are considered


class _Prefill(NamedTuple):
    seq: Sequence
    start: int
    tiles: list[Tile]  # the tiles that are not encoded yet

    @property
    def left(self) -> int:
        return len(self.seq.tokens) - self.start


class Pacer:
    def __init__(self, scheduler: Scheduler, costs: StepCosts) -> None:
        self._scheduler, self._costs = scheduler, costs
        self._target = (scheduler.config.target_step_ms or 0) / 1000
        self._cap = scheduler.config.long_prefill_token_threshold or MAX_PACED_TOKENS

    def limits(self, drafts: Mapping[Sequence, int]) -> Limits:
        running = self._scheduler.running
        decodes = sum(seq.decoding and not seq.span for seq in running) + sum(drafts.values())
        prefills = [self._prefill(x, x.computed) for x in running if not x.decoding and not x.span]
        waiting = [self._prefill(*entry) for entry in self._scheduler.next_waiting(LOOK_AHEAD)]
        if not prefills and not waiting:
            return Limits(decodes + 1, self._cap, decodes)

        allowance = self._allowance(drafts)
        encoder_budget = int(allowance / (self._costs.relative.tile_work(1) or 1))
        count = self._count_sharers(prefills, waiting)
        sharers = prefills + waiting[:count]
        threshold = self._level(sharers, allowance, self._cap)
        tokens = sum(min(x.left, threshold) for x in sharers)
        allowance -= self._work(sharers, threshold)
        for other in waiting[count:]:  # leftover budget goes to the rest, in order
            if allowance <= 0 or threshold < self._cap:
                break
            grant = min(other.left, self._level([other], allowance, threshold))
            tokens += grant
            if grant < min(other.left, threshold):
                break
            allowance -= self._work([other], grant)
        budget = decodes + max(min(tokens, MAX_PACED_TOKENS), 1)
        return Limits(budget, threshold, decodes, encoder_budget)

    def _prefill(self, seq: Sequence, start: int) -> _Prefill:
        return _Prefill(seq, start, self._scheduler.images.unencoded(seq, start))

    def _allowance(self, drafts: Mapping[Sequence, int]) -> float:
        """The work that this step can spend on prefill."""
        costs, running = self._costs, self._scheduler.running
        decodes = [(seq.computed, 1 + drafts.get(seq, 0)) for seq in running if seq.decoding]
        decoding = sum(costs.relative.work(start, count, count) for start, count in decodes)
        rows = sum(count for _, count in decodes)
        in_flight = sum(costs.work_of(x.span) for x in running if x.span and not x.decoding)
        if self._scheduler.config.pipeline_parallel_size > 1:  # those are on other ranks by now
            in_flight = 0
        if decodes:
            seconds = self._target or max(STREAMING_STEP, 3 * costs.seconds(decoding, rows))
        else:  # long enough to repay reading the weights, and every expert
            seconds = max(IDLE_STEP, IDLE_READS * costs.floor, 3 * costs.seconds(0, math.inf))
        return costs.work_within(seconds - costs.rate * (decoding + in_flight), rows)

    def _count_sharers(self, prefills: list[_Prefill], waiting: list[_Prefill]) -> int:
        """How many waiting prompts share the budget: all up to the last that is much shorter than
        an earlier one. Prompts of similar length finish soonest in sequence, and then reuse each
        other's prefixes.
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
        """The largest per-sequence token threshold at which these prefills fit the allowance, and
        at least 1.
        """
        fitting = bisect.bisect(range(1, cap + 1), allowance, key=lambda x: self._work(prefills, x))
        return max(fitting, 1) if prefills else cap

    def _work(self, prefills: Iterable[_Prefill], threshold: int) -> float:
        total = 0.0
        for x in prefills:
            rows = min(x.left, threshold)
            scored = scored_rows(x.seq, x.start, x.start + rows)
            total += self._costs.relative.work(x.start, rows, scored)
            for tile in x.tiles:
                if tile.start < x.start + rows:
                    total += self._costs.relative.tile_work(tile.length)
        return total
