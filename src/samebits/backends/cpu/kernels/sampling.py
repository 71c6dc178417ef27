"""Choosing and scoring tokens, without sorting the vocabulary.

Tokens are ordered by logit, and then by lowest id. Gumbel-max is run as the equivalent race:
each token draws an exponential time from its own keyed hash and divides it by its weight, and the
earliest wins. A cheap bound on the time rules out nearly all of them without a logarithm.
"""

from typing import Any

import numpy as np

from ...draws import (
    INTEGERS,
    KEY,
    MASS,
    MIN_P,
    NO_CHOICE,
    NOT_FINITE,
    REALS,
    TEMPERATURE,
    TOP_K,
    TOP_P,
)
from ..runtime.jit import helper
from ..runtime.simd import (
    Ptr,
    any_above,
    as_float32,
    as_int32,
    exp,
    first,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from ..runtime.threads import share

# The columns of a row's `extras`. The edits and the mask are given by address.
EDITS, NUM_EDITS, ALLOWED, EXTRAS = range(4)
LARGE_PRIME = 2654435761


def scratch_bytes(vocab: int) -> int:
    return 4 * 4 * (vocab + 16)


def sample(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    logits: Ptr,
    stride: int,
    vocab: int,
    integers: Ptr,
    reals: Ptr,
    extras: Ptr,
    tokens: Ptr,
) -> None:
    size = (vocab + 15) // 16 * 16
    z, weights, floors, heap = scratch, scratch + size, scratch + 2 * size, scratch + 3 * size
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        ints, settings = integers + row * INTEGERS, reals + row * REALS
        _copy(logits + row * stride, vocab, z)
        _edit(z, vocab, extras + row * EXTRAS)
        best = tokens[row] = _best(z, size)
        if z[best] == np.inf or _has_nan(logits + row * stride, vocab):
            tokens[row] = NOT_FINITE
        elif z[best] == -np.inf:
            tokens[row] = NO_CHOICE
        if settings[TEMPERATURE] == 0 or tokens[row] < 0:
            continue
        _weigh(z, size, best, ints, settings, weights, as_int32(heap))
        key = ints[KEY]
        for t in range(size):
            floors[t] = np.float32(np.int32(_hash(key, t) >> 8)) * np.float32(2.0**-24)
        nucleus = np.inf
        if settings[TOP_P] < 1:
            nucleus = np.float64(settings[TOP_P]) * _mass_before(z, weights, size, -np.inf, 0)
        while True:
            winner = _race(weights, floors, size, key, best)
            if winner == best or nucleus == np.inf:
                break
            if _mass_before(z, weights, size, z[winner], winner) < nucleus:
                break
            # The winner lies outside the nucleus, and so does everything after it: race the rest.
            _drop_from(z, weights, size, z[winner], winner)
        tokens[row] = winner


def process(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    logits: Ptr,
    stride: int,
    vocab: int,
    integers: Ptr,
    reals: Ptr,
    extras: Ptr,
    out: Ptr,
) -> None:
    """Write the logits that sampling draws from.

    A greedy row is only edited and masked, and a temperature of 1 changes no bit.
    """
    size = (vocab + 15) // 16 * 16
    weights, heap = scratch, scratch + size
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        ints, settings, z = integers + row * INTEGERS, reals + row * REALS, out + row * stride
        _copy(logits + row * stride, vocab, z)
        _edit(z, vocab, extras + row * EXTRAS)
        best, temperature = _best(z, size), settings[TEMPERATURE]
        if temperature == 0 or not np.isfinite(z[best]):
            continue
        if settings[MIN_P] > 0 or ints[TOP_K] > 0 or settings[TOP_P] < 1:
            _weigh(z, size, best, ints, settings, weights, as_int32(heap))
            if settings[TOP_P] < 1:
                _keep_nucleus(z, weights, size, best, settings[TOP_P])
            for t in range(size):
                z[t] = z[t] if weights[t] > 0 else np.float32(-np.inf)
        if temperature != 1:
            top = splat(z[best])
            for i in range(0, size, 16):
                store(z + i, (load(z + i) - top) / splat(temperature))


def score(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    logits: Ptr,
    stride: int,
    vocab: int,
    top: int,
    tokens: Ptr,
    logprobs: Ptr,
    ranks: Ptr,
) -> None:
    """Score one token in each row.

    A row of `tokens` starts with that token, and the `top` best are written after it.
    """
    size, z = (vocab + 15) // 16 * 16, scratch
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        _copy(logits + row * stride, vocab, z)
        peak, total = z[_best(z, size)], splat(0.0)
        for i in range(0, size, 16):
            # Not from the copy, so that a NaN shows.
            given = first(load(logits + (row * stride + i)), vocab - i, -np.inf)
            total = total + exp(given - splat(peak))
        normaliser = _log(np.float64(lane_sum(total)))
        row_tokens = tokens + row * (top + 1)
        if top:
            heap = row_tokens + 1
            _leaders(z, size, top, heap)
            for end in range(top - 1, 0, -1):
                heap[0], heap[end] = heap[end], heap[0]
                _sink(z, heap, end, 0)
        for i in range(top + 1):
            logprobs[row * (top + 1) + i] = (
                np.float64(z[row_tokens[i]]) - np.float64(peak) - normaliser
            )
        token, value, before = row_tokens[0], z[row_tokens[0]], 0
        for t in range(vocab):
            before += _precedes(z[t], t, value, token)
        ranks[row] = before + 1


@helper
def _copy(logits: Ptr, vocab: int, z: Ptr) -> None:
    """Copy logits. NaN and the lanes past the vocabulary become -inf."""
    for i in range(0, vocab, 16):
        store(z + i, first(maximum(load(logits + i), splat(-np.inf)), vocab - i, -np.inf))


@helper
def _weigh(z: Ptr, size: int, best: int, ints: Ptr, settings: Ptr, weights: Ptr, heap: Ptr) -> None:
    """Write each token's weight relative to the best token's.

    Tokens that min-p or top-k drops get 0.
    """
    top, temperature = splat(z[best]), splat(settings[TEMPERATURE])
    for i in range(0, size, 16):
        store(weights + i, exp((load(z + i) - top) / temperature))
    if settings[MIN_P] > 0:
        least = settings[MIN_P]
        for t in range(size):
            weights[t] = weights[t] if weights[t] >= least else np.float32(0)
    if ints[TOP_K] > 0:
        _leaders(z, size, ints[TOP_K], heap)
        _drop_from(z, weights, size, z[heap[0]], heap[0] + 1)


@helper
def _keep_nucleus(z: Ptr, weights: Ptr, size: int, best: int, top_p: float) -> None:
    """Drop the tokens outside the top-p nucleus.

    Each tested token decides all tokens on one side of it, so in a scrambled order few need a test.
    """
    nucleus = np.float64(top_p) * _mass_before(z, weights, size, -np.inf, 0)
    inside = best  # the last token known to be inside
    for i in range(size):
        t = i * LARGE_PRIME % size
        if weights[t] > 0 and _precedes(z[inside], inside, z[t], t):
            if _mass_before(z, weights, size, z[t], t) < nucleus:
                inside = t
            else:
                _drop_from(z, weights, size, z[t], t)


@helper
def _has_nan(logits: Ptr, vocab: int) -> bool:
    found = False
    for t in range(vocab):
        found |= logits[t] != logits[t]
    return found


@helper
def _edit(z: Ptr, vocab: int, extras: Ptr) -> None:
    ids, numbers = as_int32(extras[EDITS]), as_float32(extras[EDITS])
    for i in range(0, 3 * extras[NUM_EDITS], 3):
        value, penalty = z[ids[i]], numbers[i + 1]
        z[ids[i]] = (value / penalty if value > 0 else value * penalty) + numbers[i + 2]
    if extras[ALLOWED]:
        bits = as_int32(extras[ALLOWED])
        for t in range(vocab):
            z[t] = z[t] if bits[t >> 5] >> (t & 31) & 1 else np.float32(-np.inf)


@helper
def _precedes(value: Any, token: Any, other_value: Any, other: Any) -> Any:
    return (value > other_value) | ((value == other_value) & (token < other))


@helper
def _best(z: Ptr, size: int) -> int:
    best, top = 0, np.float32(-np.inf)
    for i in range(0, size, 16):
        if any_above(load(z + i), splat(top)):
            best, top = i, lane_max(maximum(load(z + i), splat(top)))
    for t in range(best, best + 16):
        if z[t] == top:
            return t
    return 0


@helper
def _sink(z: Ptr, heap: Ptr, count: int, at: int) -> None:
    while 2 * at + 1 < count:
        child = 2 * at + 1
        if child + 1 < count:
            child += _precedes(z[heap[child]], heap[child], z[heap[child + 1]], heap[child + 1])
        if _precedes(z[heap[child]], heap[child], z[heap[at]], heap[at]):
            break
        heap[at], heap[child] = heap[child], heap[at]
        at = child


@helper
def _leaders(z: Ptr, size: int, count: int, heap: Ptr) -> None:
    """The first `count` tokens in order, as a heap with the last of them on top."""
    for t in range(count - 1, -1, -1):
        heap[t] = t
        _sink(z, heap, count, t)
    for i in range(count // 16 * 16, size, 16):
        if any_above(load(z + i), splat(z[heap[0]])):
            for t in range(max(i, count), i + 16):
                if z[t] > z[heap[0]]:
                    heap[0] = t
                    _sink(z, heap, count, 0)


@helper
def _drop_from(z: Ptr, weights: Ptr, size: int, value: float, token: int) -> None:
    for t in range(size):
        weights[t] = weights[t] if _precedes(z[t], t, value, token) else np.float32(0)


@helper
def _mass_before(z: Ptr, weights: Ptr, size: int, value: float, token: int) -> Any:
    total, bound = np.int64(0), np.float32(value)
    for t in range(size):
        mass = np.int32(weights[t] * np.float32(MASS) + np.float32(0.5))
        total += mass if _precedes(z[t], np.int32(t), bound, np.int32(token)) else np.int32(0)
    return total


@helper
def _scramble(x: Any) -> Any:
    x = np.uint32(np.uint32(x ^ (x >> np.uint32(16))) * np.uint32(0x7FEB352D))
    x = np.uint32(np.uint32(x ^ (x >> np.uint32(15))) * np.uint32(0x846CA68B))
    return np.uint32(x ^ (x >> np.uint32(16)))


@helper
def _hash(key: int, token: int) -> Any:
    inner = _scramble(np.uint32(np.uint32(token) + np.uint32(key)))
    return _scramble(np.uint32(inner ^ np.uint32(key >> 32)))


@helper
def _time(key: int, token: int) -> Any:
    """A token's exponential noise: always finite, at least 2**-33, and never below the token's
    floor.
    """
    return -_log(1.0 - (np.float64(_hash(key, token)) + 0.5) * 2.0**-32)


@helper
def _race(weights: Ptr, floors: Ptr, size: int, key: int, best: int) -> int:
    winner, record = best, _time(key, best)
    for i in range(0, size, 16):
        bound = np.float32(record * 1.001)  # the margin covers float32 rounding
        if any_above(load(weights + i) * splat(bound), load(floors + i)):
            for t in range(i, i + 16):
                if weights[t] * bound > floors[t]:
                    time = _time(key, t) / np.float64(weights[t])
                    if _precedes(-time, t, -record, winner):
                        winner, record = t, time
    return winner


@helper
def _log(x: Any) -> Any:
    """The natural logarithm of a positive float64, from exactly rounded operations."""
    doublings = 0
    while x > 1.5:
        x, doublings = x * 0.5, doublings + 1
    while 0 < x < 0.75:
        x, doublings = x * 2.0, doublings - 1
    s, series = (x - 1.0) / (x + 1.0), 0.0
    for odd in range(21, 0, -2):
        series = series * s * s + 1.0 / odd
    return 2.0 * s * series + doublings * 0.6931471805599453
