"""The sums of paged attention. `../cache.py` describes the layout.

A score is one chain over the head's dimensions. The softmax sums lanes that follow absolute
position. A mixed value is one chain over positions. A window is a mask: no block before it is read,
and no lane moves.
"""

import numpy as np

from ..runtime.jit import helper, section
from ..runtime.memory import GROUP
from ..runtime.simd import (
    Ptr,
    cast_like,
    exp,
    first,
    fma,
    is_int8,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from ..runtime.threads import share
from .cache_scales import scale_scores, scale_weights, width_of
from .chain import ROWS, chain, streams
from .pointwise import softcap


@helper
def slot_of(table: Ptr, block_size: int, position: int) -> int:
    block: int = table[position // block_size]
    return block * block_size + (position & (block_size - 1))


@helper
def _key_panels(keys: Ptr, paging: tuple[Ptr, int, int], start: int, length: int) -> Ptr:
    """Pointers to four runs of sixteen keys.

    Past the end the last run is repeated, and later masked.
    """
    table, block_size, dim = paging
    last, width = (length - 1) // 16 * 16, width_of(keys, dim)
    return (
        keys + slot_of(table, block_size, min(start, last)) * width,
        keys + slot_of(table, block_size, min(start + 16, last)) * width,
        keys + slot_of(table, block_size, min(start + 32, last)) * width,
        keys + slot_of(table, block_size, min(start + 48, last)) * width,
    )


@section
def score_keys(
    q: Ptr,
    q_stride: int,
    count: int,
    keys: Ptr,
    paging: tuple[Ptr, int, int],
    seen: tuple[int, int],
    scores: Ptr,
    pitch: int,
    spare: Ptr,
) -> None:
    """Score `count` queries against the keys of a run of positions."""
    (table, block_size, dim), (earliest, length) = paging, seen
    ahead = _key_panels(keys, paging, earliest // 16 * 16, length)
    for start in range(earliest // 16 * 16, length, GROUP):
        panels, ahead, step = ahead, _key_panels(keys, paging, start + GROUP, length), 16
        if block_size < 16:  # too short for a vector, so line the keys up first
            lined, step = cast_like(spare + GROUP * dim, keys), GROUP
            panels = streams(lined, 16)
            for t in range(max(earliest - start, 0), min(GROUP, length - start)):
                lane, width = t % block_size, width_of(keys, dim)
                key = keys + ((slot_of(table, block_size, start + t) - lane) * width + lane)
                for i in range(width):
                    lined[i * GROUP + t] = key[i * block_size]
        inputs, outputs = (q, q_stride, count), (scores + start, pitch, False)
        columns = min(length - start, GROUP)
        _products(inputs, (panels, columns, step, dim), outputs, ahead, 16, spare)
        if is_int8(keys):
            scale_scores(scores + start, pitch, count, panels, columns, step, dim)


@helper
def _products(
    inputs: tuple[Ptr, int, int],
    cached: tuple[Ptr, int, int, int],
    outputs: tuple[Ptr, int, bool],
    ahead: Ptr,
    pace: int,
    spare: Ptr,
) -> None:
    """Run `chain` for any number of rows. For many rows, the panels are widened only once."""
    (x, x_stride, count), (out, stride, resume) = inputs, outputs
    panels, columns, step, depth = cached
    if count <= ROWS:
        chain(x, x_stride, count, panels, columns, step, depth, out, stride, resume, ahead, pace)
        return
    wide = streams(spare, 16 * depth)
    for p in range((columns + 15) // 16):
        for k in range(depth):
            store(wide[p] + 16 * k, load(panels[p] + k * step))
    tiles = (count + ROWS - 1) // ROWS
    for tile in range(tiles):
        top, bottom = share(tile, tiles, count)
        part, rows, to = x + top * x_stride, bottom - top, out + top * stride
        chain(part, x_stride, rows, wide, columns, 16, depth, to, stride, resume, ahead, pace)


@helper
def add_terms(scores: Ptr, terms: Ptr, start: int, stop: int) -> None:
    whole = start + (stop - start) // 16 * 16
    for i in range(start, whole, 16):
        store(scores + i, load(scores + i) + load(terms + i))
    for i in range(whole, stop):
        scores[i] += terms[i]


@helper
def add_basis(
    scores: Ptr, basis: Ptr, factors: Ptr, shape: tuple[int, int], start: int, stop: int
) -> None:
    """Add a weighted sum of functions of distance. The last vector spills into masked scores."""
    functions, reach = shape
    for i in range(max(start, stop - reach), stop, 16):
        total = splat(0.0)
        for nth in range(functions):
            total = fma(splat(factors[nth]), load(basis + ((nth + 1) * reach - stop + i)), total)
        store(scores + i, load(scores + i) + total)


@helper
def weigh(scores: Ptr, earliest: int, length: int, cap: float, sink: float) -> float:
    """Turn scores into unnormalised softmax weights, and return their sum. A cap of 0 is none."""
    start, last = earliest // 16 * 16, (length - 1) // 16 * 16
    if cap:
        for i in range(start, length, 16):
            store(scores + i, softcap(load(scores + i), cap))
    for i in range(start, earliest):
        scores[i] = -np.inf
    store(scores + last, first(load(scores + last), length - last, -np.inf))
    top, total = splat(sink), splat(0.0)
    for i in range(start, length, 16):
        top = maximum(load(scores + i), top)
    top = splat(lane_max(top))
    for i in range(start, length, 16):
        weight = exp(load(scores + i) - top)
        store(scores + i, weight)
        total = total + weight
    return lane_sum(total) + lane_max(exp(splat(sink) - top))


@section
def mix_values(
    weights: Ptr,
    pitch: int,
    count: int,
    values: Ptr,
    paging: tuple[Ptr, int, int],
    seen: tuple[int, int],
    sums: Ptr,
    spare: Ptr,
) -> None:
    """Continue the chains in `sums` over a run of positions."""
    (table, block_size, dim), (start, stop) = paging, seen
    padded, width = (dim + GROUP - 1) // GROUP * GROUP, width_of(values, dim)
    while start < stop:
        slot, end = slot_of(table, block_size, start), (start | (block_size - 1)) + 1
        while (
            end < min(stop, start + GROUP) and slot_of(table, block_size, end) - slot == end - start
        ):
            end += block_size  # adjacent blocks make one longer run
        end = min(end, stop, start + GROUP)
        following = slot_of(table, block_size, min(end, stop - 1))
        if is_int8(values):
            scale_weights(weights + start, pitch, count, values + slot * width, end - start, dim)
        for i in range(0, dim, GROUP):
            v, n = values + (slot * width + i), values + (following * width + i)
            inputs, outputs = (weights + start, pitch, count), (sums + i, padded, True)
            cached = (streams(v, 16), min(dim - i, GROUP), width, end - start)
            _products(inputs, cached, outputs, streams(n, 16), width, spare)
        start = end
