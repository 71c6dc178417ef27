"""The order of a row's tokens: by logit, and then by lowest id.

A token's sort key is one integer that compares in that order, so the vocabulary is searched with
integer maxima and counts, which are the same in any order of reduction, and is never sorted.
"""

import triton
import triton.language as tl

from ..runtime.jit import power_of_two

IDS = tl.constexpr(1 << 24)  # more than any vocabulary has tokens
LOWEST = tl.constexpr(-(1 << 56))  # below every sort key
HIGHEST = tl.constexpr(1 << 56)


def row_options(vocab: int, stride: int) -> dict[str, int]:
    """The launch options for a kernel in which one program walks one row of logits."""
    lanes = min(power_of_two(vocab), 4096)
    return {"VOCAB": vocab, "STRIDE": stride, "LANES": lanes, "num_warps": max(lanes // 256, 1)}


@triton.jit
def sort_key_of(value: tl.tensor, token: tl.tensor) -> tl.tensor:
    bits = value.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # both zeros become 0
    return ordered.to(tl.int64) * IDS + (token ^ (IDS - 1))


@triton.jit
def token_of(sort_key: tl.tensor) -> tl.tensor:
    return ((sort_key & (IDS - 1)) ^ (IDS - 1)).to(tl.int32)


@triton.jit
def read(logits: tl.tensor, token: tl.tensor, VOCAB: tl.constexpr) -> tl.tuple:
    """Logits and sort keys. NaN counts as impossible, as do the lanes past the vocabulary."""
    value = tl.load(logits + token, token < VOCAB, float("-inf"))
    value = tl.where(value == value, value, float("-inf"))
    return value, sort_key_of(value, token)


@triton.jit
def best_below(
    logits: tl.tensor, bound: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    best = tl.full((LANES,), LOWEST, tl.int64)
    for start in range(0, VOCAB, LANES):
        sort_key = read(logits, start + tl.arange(0, LANES), VOCAB)[1]
        best = tl.where(sort_key < bound, tl.maximum(best, sort_key), best)
    return tl.max(best, 0)


@triton.jit
def count_from(
    logits: tl.tensor, floor: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    count = tl.full((LANES,), 0, tl.int32)
    for start in range(0, VOCAB, LANES):
        count += (read(logits, start + tl.arange(0, LANES), VOCAB)[1] >= floor).to(tl.int32)
    return tl.sum(count, 0)


@triton.jit
def floor_of_best(
    logits: tl.tensor, count: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """A sort key that exactly `count` tokens reach. No two are equal, so bisection finds one."""
    low, high = tl.full((), LOWEST, tl.int64), tl.full((), HIGHEST, tl.int64)
    while high - low > 1:
        middle = low + (high - low) // 2
        reached = count_from(logits, middle, VOCAB, LANES)
        low = tl.where(reached >= count, middle, low)
        high = tl.where(reached <= count, middle, high)
    return low
