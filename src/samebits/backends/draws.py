"""What a back end is told to sample, and what it reports of a token. Both follow these rules:

- Tokens are ordered by logit, and then by lowest id.
- A row that holds a NaN, or whose best logit is +inf, gives `NOT_FINITE` in place of a token.
- A row in which no token is possible gives `NO_CHOICE`.
- A NaN anywhere in a row makes its logprobs NaN.
"""

from collections import abc
from typing import NamedTuple

import numpy as np

from .specs import Array

NOT_FINITE, NO_CHOICE = -1, -2
MASS = 2.0**30  # the integer mass of the likeliest token, for top-p

# A positive logit is divided by `penalty` and a negative one multiplied; then `shift` is added.
EDIT = np.dtype([("token", np.int32), ("penalty", np.float32), ("shift", np.float32)])

# The columns of `pack_draws`' two arrays, and how many each has.
KEY, TOP_K, INTEGERS = range(3)
TEMPERATURE, TOP_P, MIN_P, REALS = range(4)

_FLOAT32 = np.finfo(np.float32)
_TINY, _HUGE = float(_FLOAT32.tiny), float(_FLOAT32.max)


class Draw(NamedTuple):
    """How to choose a token from one row of logits."""

    key: int  # 64 bits that, with the token id, decide the noise
    temperature: float  # 0 is greedy
    top_k: int  # 0 is off
    top_p: float
    min_p: float
    edits: Array | None = None  # of dtype EDIT, applied in order
    allowed: Array | None = None  # int32 words, one bit a token

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)


class Score(NamedTuple):
    """A token's place in the unfiltered distribution, and that distribution's best tokens."""

    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]


def pack_draws(draws: abc.Sequence[Draw], vocab: int) -> tuple[Array, Array]:
    """Draws as two arrays: a row of int64 and a row of float32 for each draw."""
    integers, reals = [], []
    for draw in draws:
        temperature = draw.temperature
        if temperature > 0:  # it must become neither 0 nor infinite in float32
            temperature = min(max(temperature, _TINY), _HUGE)
        integers.append((draw.key, draw.top_k if draw.top_k < vocab else 0))
        reals.append((temperature, draw.top_p, draw.min_p))
    return np.array(integers, np.uint64).view(np.int64), np.array(reals, np.float32)
