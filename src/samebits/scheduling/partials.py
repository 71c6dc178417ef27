"""Limits on how many prompts are part-way at once, and on the steps in which prompts advance."""

import bisect

from ..config import EngineConfig
from .plan import UNLIMITED
from .sequence import Sequence

LONG_SHARE = 0.04  # a prompt over this share of max_model_len is long


class PartialPrefills:
    def __init__(self, config: EngineConfig) -> None:
        most, most_long = config.max_num_partial_prefills, config.max_long_partial_prefills
        self.limited = bool(most or most_long)
        self.most = most or UNLIMITED
        self.most_long = most_long or self.most
        self.sharers = most or self.most_long + 1  # how many prompts share a step's budget
        self._longest_short = config.long_prefill_token_threshold or int(
            LONG_SHARE * (config.max_model_len or UNLIMITED)
        )

    def is_long(self, uncached: int) -> bool:
        return uncached > self._longest_short


def fair_share(lengths: list[int], budget: int) -> int:
    """The largest per-prompt grant at which all prompts fit the budget.

    Short prompts leave more for the rest.
    """
    if len(lengths) < 2 or sum(lengths) <= budget:
        return UNLIMITED
    shares = range(1, budget + 1)
    return max(bisect.bisect(shares, budget, key=lambda x: sum(min(x, n) for n in lengths)), 1)


class Throttle:
    """Lets prefill run only every few steps, as long as anything decodes and prefill keeps up."""

    def __init__(self, interval: int) -> None:
        self._interval, self._step = interval, 0
        self._backlog = False  # the last open step left sequences waiting

    def is_open(self, running: list[Sequence]) -> bool:
        if self._step % self._interval == 0 or self._backlog:
            return True
        return not any(seq.decoding for seq in running)

    def advance(self, was_open: bool, left_waiting: bool) -> None:
        self._step += 1
        if was_open:
            self._backlog = left_waiting
