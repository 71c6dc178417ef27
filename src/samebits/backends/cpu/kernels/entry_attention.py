"""Attention over entries: latent attention, and attention through a selection.

A row lists the entries that it sees: any pooled ones, and then the others, each in order of
position. Only those are read. The list is cut into chunks, and chunk n belongs to stripe
n % STRIPES. A stripe keeps a running softmax over its chunks, and the stripes are folded in order.
So the threads can share one row's stripes, or one thread can take them all, with the same sums.
"""

import numpy as np

from ...entries import EntryAttention
from ...specs import Array
from ..runtime.jit import helper, section
from ..runtime.memory import GROUP, round_up, row_stride
from ..runtime.simd import (
    Ptr,
    as_int64,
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
from .chain import streams
from .entries import CHUNK, WIDTH, WINDOW, multiply, place_of, score, transpose_query, widen
from .entries import HEADS as KV_HEADS

STRIPES = 64
# The entries of `sizes`. A running softmax is its mixed values, and then its peak and its total.
HEADS, RUN, TILE, KEY_DIM, VALUE_DIM, PEAK, SOFTMAX, PITCH = range(8)
EVERY, TOP, FIRST_CHOOSING, IS_POOLED, HAS_SINKS = range(8, 13)
NO_PEAK = -1e30  # finite, so that subtracting it makes no NaN
NEVER = 2**31


def sizes_of(layer: EntryAttention) -> Array:
    """The kernels' `sizes`. A tile is up to GROUP queries: a run of heads in some rows."""
    entries, indexer, peak = layer.entries, layer.indexer, round_up(layer.value_dim, GROUP)
    group = layer.heads // entries.heads
    run = max(n for n in range(1, GROUP + 1) if group % n == 0)
    tile = 1 if entries.window or layer.pooled else GROUP // run
    shape = [layer.heads, run, tile, layer.key_dim, layer.value_dim, peak, peak + 16]
    pools = layer.pooled or (indexer.keys if indexer else entries)
    choice = [indexer.top, indexer.first_choosing] if indexer else [0, NEVER]
    options = [layer.pooled is not None, layer.sinks is not None]
    return np.array([*shape, row_stride(entries.width), pools.every, *choice, *options], np.int64)


def scratch_bytes(sizes: Array) -> int:
    floats = GROUP * (sizes[KEY_DIM] + 2 * sizes[SOFTMAX] + 2 * CHUNK + 16) + CHUNK * (
        sizes[PITCH] + 2
    )
    return int(4 * floats)


def attend(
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
    pooled_kv_layers: Ptr,
    pooled_tables: Ptr,
    pooled_blocks: Ptr,
    pooled_cache: Ptr,
    pooled_layout: Ptr,
    sizes: Ptr,
    scale: Ptr,
    sinks: Ptr,
    selection: Ptr,
    selection_stride: int,
    q: Ptr,
    q_stride: int,
    is_apart: int,
    out: Ptr,
    stride: int,
) -> None:
    """Attend for a batch. If `is_apart`, write each stripe's softmax, for `fold_stripes`."""
    run, key_dim, pitch, size = sizes[RUN], sizes[KEY_DIM], sizes[PITCH], sizes[SOFTMAX]
    runs, parts = sizes[HEADS] // run, STRIPES if is_apart else 1
    folded, running, wide = scratch, scratch + GROUP * size, scratch + 2 * GROUP * size
    scores = wide + CHUNK * pitch
    weights, panels = scores + CHUNK * GROUP, scores + (2 * CHUNK + 16) * GROUP
    places, item = as_int64(panels + GROUP * key_dim), -1
    for row in range(rows):
        if row and _follows(positions, tables, row, sizes):
            continue
        many = 1
        while row + many < rows and _follows(positions, tables, row + many, sizes):
            many += 1
        chosen, position = selection + row * selection_stride, positions[row + many - 1]
        pooled, count = _count_seen(position, sizes, layout)
        stripes, queries = min((count + CHUNK - 1) // CHUNK, STRIPES), many * run
        for unit in range(runs * min(parts, stripes)):
            item += 1
            if item % tasks != task:
                continue
            head, first_stripe = unit % runs * run, unit // runs
            kv_head = head // (sizes[HEADS] // layout[KV_HEADS])
            for j in range(queries):
                query = q + ((row + j // run) * q_stride + (head + j % run) * key_dim)
                transpose_query(query, key_dim, scale[0], j, panels)
                _begin(folded + j * size, sizes, sinks, head + j % run)
            for stripe in range(first_stripe, stripes, parts):
                for j in range(queries):
                    _clear(running + j * size, sizes)
                for start in range(stripe * CHUNK, count, STRIPES * CHUNK):
                    length = min(count - start, CHUNK)
                    for i in range(length):
                        seen = _position_of(start + i, position, pooled, chosen, sizes, layout)
                        if start + i < pooled:
                            table = pooled_blocks + pooled_tables[row]
                            kv_layer = pooled_kv_layers[row]
                            places[i] = place_of(pooled_layout, kv_layer, kv_head, table, seen)
                        else:
                            table = blocks + tables[row]
                            places[i] = place_of(layout, kv_layers[row], kv_head, table, seen)
                    for i in range(length):
                        source = pooled_cache if start + i < pooled else cache
                        widen(source + places[i], layout[WIDTH], wide + i * pitch)
                    keys = wide + (layout[WIDTH] - key_dim)
                    score((keys, pitch, length), panels, queries, key_dim, scores)
                    # Only a tile's last chunk has entries that its earlier rows do not see.
                    is_last = start + length == count
                    for top in range(many if is_last else 1):
                        first_query = top * run
                        some = (first_query, run if is_last else queries)
                        own_length = length - (many - 1 - top if is_last else 0)
                        _mix(scores, weights, wide, running, some, own_length, sizes)
                for j in range(queries):
                    if is_apart:
                        place = ((head + j % run) * STRIPES + stripe) * size
                        widen(running + j * size, size, out + ((row + j // run) * stride + place))
                    else:
                        _fold(folded + j * size, running + j * size, sizes)
            for j in range(0 if is_apart else queries):
                place = (row + j // run) * stride + (head + j % run) * sizes[VALUE_DIM]
                _finish(folded + j * size, sizes, out + place)


def fold_stripes(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    positions: Ptr,
    layout: Ptr,
    sizes: Ptr,
    sinks: Ptr,
    softmaxes: Ptr,
    softmaxes_stride: int,
    out: Ptr,
    stride: int,
) -> None:
    start, stop = share(task, tasks, rows * sizes[HEADS])
    for query in range(start, stop):
        row, head = query // sizes[HEADS], query % sizes[HEADS]
        count = _count_seen(positions[row], sizes, layout)[1]
        _begin(scratch, sizes, sinks, head)
        for stripe in range(min((count + CHUNK - 1) // CHUNK, STRIPES)):
            place = row * softmaxes_stride + (head * STRIPES + stripe) * sizes[SOFTMAX]
            _fold(scratch, softmaxes + place, sizes)
        _finish(scratch, sizes, out + (row * stride + head * sizes[VALUE_DIM]))


@helper
def _follows(positions: Ptr, tables: Ptr, row: int, sizes: Ptr) -> bool:
    """Whether a row is in the tile of the row before. A tile's rows end in the same chunk."""
    position = positions[row]
    is_next = tables[row] == tables[row - 1] and position == positions[row - 1] + 1
    return bool(is_next and position % CHUNK % sizes[TILE] and position < sizes[FIRST_CHOOSING])


@helper
def _count_seen(position: int, sizes: Ptr, layout: Ptr) -> tuple[int, int]:
    """How many pooled entries a row sees, and how many entries in all."""
    every, is_choosing = sizes[EVERY], position >= sizes[FIRST_CHOOSING]
    pooled, others = 0, min(position + 1, layout[WINDOW])
    if sizes[IS_POOLED]:
        pooled = sizes[TOP] if is_choosing else (position + 1) // every
    elif is_choosing:
        others = sizes[TOP] * every + (position + 1) % every
    return pooled, pooled + others


@helper
def _position_of(nth: int, own: int, pooled: int, chosen: Ptr, sizes: Ptr, layout: Ptr) -> int:
    """The position that wrote the nth entry in the list of the row at position `own`."""
    every, is_choosing = sizes[EVERY], own >= sizes[FIRST_CHOOSING]
    if nth < pooled:
        return int(((int(chosen[nth]) if is_choosing else nth) + 1) * every - 1)
    if sizes[IS_POOLED] or not is_choosing:
        return int(max(own + 1 - layout[WINDOW], 0) + nth - pooled)
    pool = int(chosen[nth // every]) if nth // every < sizes[TOP] else (own + 1) // every
    return int(pool * every + nth % every)


@helper
def _clear(softmax: Ptr, sizes: Ptr) -> None:
    for i in range(0, sizes[SOFTMAX], 16):
        store(softmax + i, splat(0.0))
    softmax[sizes[PEAK]] = NO_PEAK


@helper
def _begin(softmax: Ptr, sizes: Ptr, sinks: Ptr, head: int) -> None:
    _clear(softmax, sizes)
    if sizes[HAS_SINKS]:
        softmax[sizes[PEAK]], softmax[sizes[PEAK] + 1] = sinks[head], 1


@helper
def _raise_peak(softmax: Ptr, peak: float, sizes: Ptr) -> float:
    """Rescale a running softmax for a further score, and return its new peak."""
    at = sizes[PEAK]
    if peak > softmax[at]:
        factor = exp(splat(softmax[at] - peak))
        for i in range(0, sizes[VALUE_DIM], 16):
            store(softmax + i, load(softmax + i) * factor)
        softmax[at], softmax[at + 1] = peak, softmax[at + 1] * lane_max(factor)
    return softmax[at]


@section
def _mix(
    scores: Ptr,
    weights: Ptr,
    values: Ptr,
    running: Ptr,
    queries: tuple[int, int],
    length: int,
    sizes: Ptr,
) -> None:
    """Add a chunk's first entries to the running softmaxes of some queries."""
    (top, count), size = queries, sizes[SOFTMAX]
    for j in range(top, top + count):
        own, peaks, total = weights + j * (CHUNK + 16), splat(NO_PEAK), splat(0.0)
        for i in range(length):
            own[i] = scores[i * GROUP + j]
        for i in range(0, length, 16):
            peaks = maximum(first(load(own + i), length - i, NO_PEAK), peaks)
        peak = splat(_raise_peak(running + j * size, lane_max(peaks), sizes))
        for i in range(0, length, 16):
            store(own + i, first(exp(load(own + i) - peak), length - i, 0.0))
            total = total + load(own + i)
        running[j * size + sizes[PEAK] + 1] += lane_sum(total)
    for i in range(0, sizes[VALUE_DIM], GROUP):
        right = (streams(values + i, 16), min(sizes[VALUE_DIM] - i, GROUP), sizes[PITCH], length)
        left = (weights + top * (CHUNK + 16), CHUNK + 16, count)
        multiply(left, right, running + (top * size + i), size, True)


@helper
def _fold(softmax: Ptr, stripe: Ptr, sizes: Ptr) -> None:
    at = sizes[PEAK]
    factor = exp(splat(stripe[at] - _raise_peak(softmax, stripe[at], sizes)))
    for i in range(0, sizes[VALUE_DIM], 16):
        store(softmax + i, load(softmax + i) + load(stripe + i) * factor)
    softmax[at + 1] += stripe[at + 1] * lane_max(factor)


@helper
def _finish(softmax: Ptr, sizes: Ptr, out: Ptr) -> None:
    for i in range(sizes[VALUE_DIM]):
        out[i] = softmax[i] / softmax[sizes[PEAK] + 1]
