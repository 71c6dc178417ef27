"""Chooses the pools that each row attends to."""

import numpy as np

from ...entries import UNSELECTED, Indexer
from ..runtime.jit import helper
from ..runtime.memory import GROUP, round_up, row_stride
from ..runtime.simd import Ptr, as_int32, first, fma, lane_sum, load, maximum, splat
from .entries import CHUNK, EVERY, WIDTH, place_of, score, transpose_query, widen

SCRATCH_BYTES_PER_POSITION = 4


def scratch_bytes(layer: Indexer) -> int:
    dim = layer.keys.width
    return 4 * (round_up(layer.heads, GROUP) * dim + CHUNK * (row_stride(dim) + GROUP + 1))


def select(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    positions: Ptr,
    kv_layers: Ptr,
    tables: Ptr,
    blocks: Ptr,
    cache: Ptr,
    layout: Ptr,
    heads: int,
    top: int,
    q: Ptr,
    q_stride: int,
    weights: Ptr,
    weights_stride: int,
    out: Ptr,
    stride: int,
) -> None:
    dim, every = layout[WIDTH], layout[EVERY]
    pitch = (dim + GROUP - 1) // GROUP * GROUP + 16
    panels, keys = scratch, scratch + (heads + GROUP - 1) // GROUP * GROUP * dim
    scores, merits = keys + CHUNK * pitch, keys + CHUNK * (pitch + GROUP)
    for row in range(task, rows, tasks):  # later rows cost more, so the tasks take turns
        count, chosen = (positions[row] + 1) // every, out + row * stride
        if count <= top:
            for i in range(top):
                chosen[i] = i if i < count else UNSELECTED
            continue
        for head in range(heads):
            transpose_query(q + (row * q_stride + head * dim), dim, np.float32(1), head, panels)
        for start in range(0, count, CHUNK):
            length = min(count - start, CHUNK)
            for i in range(length):
                last = (start + i + 1) * every - 1
                place = place_of(layout, kv_layers[row], 0, blocks + tables[row], last)
                widen(cache + place, dim, keys + i * pitch)
                merits[start + i] = 0
            for head in range(0, heads, GROUP):
                many, factors = min(heads - head, GROUP), weights + (row * weights_stride + head)
                score((keys, pitch, length), panels + head * dim, many, dim, scores)
                for i in range(length):
                    merits[start + i] += _weigh(scores + i * GROUP, factors, many)
        _choose(as_int32(merits), count, top, chosen)


@helper
def _weigh(scores: Ptr, factors: Ptr, heads: int) -> float:
    total = splat(0.0)
    for i in range(0, heads, 16):
        positive = first(maximum(splat(0.0), load(scores + i)), heads - i, 0.0)
        total = fma(positive, first(load(factors + i), heads - i, 0.0), total)
    return lane_sum(total)


@helper
def _choose(merits: Ptr, count: int, top: int, chosen: Ptr) -> None:
    """List the best `top`, from the bits of float merits. None is -0, since each began as 0."""
    for i in range(count):  # the integers then order as the floats do
        merits[i] ^= (merits[i] >> 31) & 0x7FFFFFFF
    least = -(2**31)  # it rises to the least chosen merit
    for bit in range(31, -1, -1):
        if _count_from(merits, count, least + (1 << bit)) >= top:
            least += 1 << bit
    ties, taken = top - (_count_from(merits, count, least + 1) if least < 2**31 - 1 else 0), 0
    for i in range(count):
        if merits[i] > least or (merits[i] == least and ties > 0):
            chosen[taken] = i
            ties, taken = ties - (merits[i] == least), taken + 1


@helper
def _count_from(merits: Ptr, count: int, least: int) -> int:
    found = 0
    for i in range(count):
        found += merits[i] >= np.int32(least)
    return found
