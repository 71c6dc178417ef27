"""The cache of entries: writing it, pooling from it, and scoring its entries against queries.

A cache is [KV layer, head, block, slot, width]. Queries are transposed, so that a vector's lanes
hold different queries, and any list of entries can be scored as it lies.
"""

import numpy as np

from ...entries import Entries
from ...specs import Array
from ..cache import CpuCache
from ..runtime.jit import helper
from ..runtime.memory import GROUP
from ..runtime.simd import Ptr, cast_like, exp, fma, load, maximum, splat, store
from ..runtime.threads import share
from .chain import ROWS, chain, streams

CHUNK = 64  # entries that are scored together
KV_INDEX, HEADS, NUM_BLOCKS, BLOCK_SIZE, SLOTS, EVERY, WIDTH, WINDOW = range(8)  # of `layout`
NO_WINDOW = 2**31


def layout_of(entries: Entries, kv_index: int, cache: CpuCache) -> Array:
    blocks = [cache.num_blocks, cache.spec.block_size, cache.spec.slots]
    sizes = [entries.every, entries.width, entries.window or NO_WINDOW]
    return np.array([kv_index, entries.heads, *blocks, *sizes], np.int64)


@helper
def place_of(layout: Ptr, kv_layer: int, head: int, table: Ptr, position: int) -> int:
    """Where in the cache the entry lies that this position writes."""
    cached_head = (kv_layer + layout[KV_INDEX]) * layout[HEADS] + head
    block = cached_head * layout[NUM_BLOCKS] + table[position // layout[BLOCK_SIZE]]
    slot = position % layout[BLOCK_SIZE] // layout[EVERY]
    return int((block * layout[SLOTS] + slot) * layout[WIDTH])


def write(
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
    x: Ptr,
    x_stride: int,
) -> None:
    width, narrowed = layout[WIDTH], cast_like(scratch, cache)
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        is_last_of_pool = (positions[row] + 1) % layout[EVERY] == 0
        for head in range(layout[HEADS] if is_last_of_pool else 0):
            for i in range(0, width, 16):
                store(narrowed + i, load(x + (row * x_stride + head * width + i)))
            place = place_of(layout, kv_layers[row], head, blocks + tables[row], positions[row])
            for i in range(width):
                cache[place + i] = narrowed[i]


def pool(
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
    every: int,
    width: int,
    is_gated: int,
    gate_bias: Ptr,
    out: Ptr,
    stride: int,
) -> None:
    """Average the rows of each pool that ends here, in order of position."""
    gates = layout[WINDOW] // every * width  # how many a cached row has, after as many values
    peaks, totals = scratch, scratch + (width + 16)
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        end, sums = positions[row] + 1, out + row * stride
        for i in range(0, width, 16):
            store(sums + i, splat(0.0))
            store(totals + i, splat(0.0))
            store(peaks + i, splat(-np.inf))
        if end % every:
            continue
        for finds_peaks in (True, False):
            for position in range(max(end - layout[WINDOW], 0), end):
                half = gates - width if position >= end - every else 0
                place = place_of(layout, kv_layers[row], 0, blocks + tables[row], position)
                values, bias = cache + (place + half), gate_bias + (position % every * gates + half)
                for i in range(0, width, 16):
                    gate = load(values + (gates + i)) + load(bias + i) if is_gated else splat(0.0)
                    if finds_peaks:
                        store(peaks + i, maximum(gate, load(peaks + i)))
                    else:
                        weight = exp(gate - load(peaks + i))
                        store(totals + i, load(totals + i) + weight)
                        store(sums + i, fma(weight, load(values + i), load(sums + i)))
        for i in range(0, width, 16):
            store(sums + i, load(sums + i) / load(totals + i))


@helper
def widen(entry: Ptr, width: int, out: Ptr) -> None:
    for i in range(0, width, 16):
        store(out + i, load(entry + i))


@helper
def transpose_query(query: Ptr, dim: int, scale: float, lane: int, panels: Ptr) -> None:
    """Write a query into its lane of [panel, dim, 16]."""
    target = panels + (lane // 16 * 16 * dim + lane % 16)
    for i in range(dim):
        target[16 * i] = query[i] * scale


@helper
def multiply(
    left: tuple[Ptr, int, int],
    right: tuple[Ptr, int, int, int],
    out: Ptr,
    stride: int,
    resume: bool,
) -> None:
    """Run `chain` for any number of rows.

    `left` is the rows, their stride and their count. `right` is the panels, their columns, the step
    between two of a panel's lines, and the depth.
    """
    (x, x_stride, count), (panels, columns, step, depth) = left, right
    tiles = (count + ROWS - 1) // ROWS
    for tile in range(tiles):
        top, bottom = share(tile, tiles, count)
        part, rows, to = x + top * x_stride, bottom - top, out + top * stride
        chain(part, x_stride, rows, panels, columns, step, depth, to, stride, resume, panels, step)


@helper
def score(keys: tuple[Ptr, int, int], panels: Ptr, queries: int, dim: int, scores: Ptr) -> None:
    """Write [key, GROUP] scores for up to GROUP transposed queries. Each is one chain."""
    multiply(keys, (streams(panels, 16 * dim), queries, 16, dim), scores, GROUP, False)
