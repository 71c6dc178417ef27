"""Paged attention. `../cache.py` describes the layout.

A score is one chain over the head's dimensions. The softmax sums lanes that follow absolute
position. A mixed value is one chain over positions. Tiles only decide what is computed together.
A window is a mask: no block before it is read, and no lane moves.
"""

import numpy as np

from ...ops import Array, Attention
from ..cache import CpuCache
from ..runtime.jit import helper, section
from ..runtime.memory import GROUP, round_up
from ..runtime.simd import (
    Ptr,
    cast_like,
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
from .chain import ROWS, chain, streams
from .pointwise import softcap

QUERIES = 48  # how many queries, at most, share one pass over the keys and values
NO_WINDOW = 2**31
# The entries of the kernels' `layout`.
KV_INDEX, HEADS, KV_HEADS, DIM, NUM_BLOCKS, BLOCK_SIZE, TILE, WINDOW, HAS_SINKS, CAUSAL = range(10)


def layout_of(layer: Attention, kv_index: int, cache: CpuCache) -> Array:
    sizes = [layer.heads, layer.kv_heads, layer.head_dim, cache.num_blocks, cache.spec.block_size]
    options = [_tile_rows(layer), layer.window or NO_WINDOW, layer.sinks is not None, layer.causal]
    return np.array([kv_index, *sizes, *options], np.int64)


def scratch_bytes(layer: Attention) -> int:
    padded = round_up(layer.head_dim, GROUP)
    return 4 * 2 * GROUP * padded + scratch_bytes_per_position(layer) * 2 * (padded + GROUP)


def scratch_bytes_per_position(layer: Attention) -> int:
    """The scratch bytes for each position: a float for each query of a tile."""
    return 4 * _tile_rows(layer) * (layer.heads // layer.kv_heads)


def _tile_rows(layer: Attention) -> int:
    """The rows in a tile.

    They never exceed the window, so that some position is visible to them all.
    """
    return min(max(QUERIES // (layer.heads // layer.kv_heads), 1), layer.window or NO_WINDOW)


def attend(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    span_starts: Ptr,
    positions: Ptr,
    kv_layers: Ptr,
    tables: Ptr,
    blocks: Ptr,
    keys: Ptr,
    values: Ptr,
    layout: Ptr,
    cap: Ptr,
    sinks: Ptr,
    queries: Ptr,
    out: Ptr,
    stride: int,
) -> None:
    """Attend for a batch, with tasks dividing the (KV head, row) pairs.

    The first row of a tile does the whole tile's work. A tile ends with its span, or at a position
    that is a multiple of its size.
    """
    heads, kv_heads, dim = layout[HEADS], layout[KV_HEADS], layout[DIM]
    num_blocks, block_size = layout[NUM_BLOCKS], layout[BLOCK_SIZE]
    group, padded = heads // kv_heads, (dim + GROUP - 1) // GROUP * GROUP
    tile, window, span = layout[TILE], layout[WINDOW], 0
    q = scratch + 2 * GROUP * padded
    sums = q + tile * group * padded
    start, stop = share(task, tasks, kv_heads * rows)
    for pair in range(start, stop):
        head, top = pair // rows, pair % rows
        if top == 0:
            span = 0
        while span_starts[span + 1] <= top:
            span += 1
        within_tile = positions[top] % tile
        if top > span_starts[span] and within_tile > 0:
            continue
        count = min(span_starts[span + 1] - top, tile - within_tile)
        for j in range(count * group):
            source = queries + ((top + j // group) * stride + (head * group + j % group) * dim)
            for i in range(0, padded, 16):
                store(q + (j * padded + i), load(source + i))
                store(sums + (j * padded + i), splat(0.0))

        kv_layer = kv_layers[top] + layout[KV_INDEX]
        head_start = (kv_layer * kv_heads + head) * num_blocks * block_size * dim
        paging = (blocks + tables[top], block_size, dim)
        growth = layout[CAUSAL]  # how many more positions each row sees than the one before
        shortest = positions[top if growth else span_starts[span + 1] - 1] + 1
        longest = shortest + growth * (count - 1)
        # Where the windows start.
        earliest, latest = max(shortest - window, 0), max(longest - window, 0)
        skipped = earliest // 16 * 16
        pitch = (longest - skipped + GROUP - 1) // GROUP * GROUP + 16
        scores = sums + (tile * group * padded - skipped)  # indexed by position
        seen = (earliest, longest)
        _score(q, padded, count * group, keys + head_start, paging, seen, scores, pitch, scratch)
        for j in range(count * group):
            length = shortest + growth * (j // group)
            sink = sinks[head * group + j % group] if layout[HAS_SINKS] else np.float32(-np.inf)
            q[j] = _weigh(scores + j * pitch, max(length - window, 0), length, cap[0], sink)
        # Mix in order of position: the first few of each earlier row, then those that all rows see,
        # then each later row's extra ones.
        for part in range(shortest - longest, longest - shortest + 1):
            if part < 0:
                row = part + count - 1
                seen = (max(shortest + row - window, 0), latest)
            elif part == 0:
                row, seen = 0, (latest, shortest)
            else:
                row, seen = part, (shortest, shortest + part)
            j, many = row * group, group if part else count * group
            _mix(
                scores + j * pitch,
                pitch,
                many,
                values + head_start,
                paging,
                seen,
                sums + j * padded,
                scratch,
            )

        for j in range(count * group):
            target = out + ((top + j // group) * stride + (head * group + j % group) * dim)
            mixed, total = sums + j * padded, q[j]
            for i in range(dim):
                target[i] = mixed[i] / total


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
    last = (length - 1) // 16 * 16
    return (
        keys + slot_of(table, block_size, min(start, last)) * dim,
        keys + slot_of(table, block_size, min(start + 16, last)) * dim,
        keys + slot_of(table, block_size, min(start + 32, last)) * dim,
        keys + slot_of(table, block_size, min(start + 48, last)) * dim,
    )


@section
def _score(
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
    (table, block_size, dim), (earliest, length) = paging, seen
    ahead = _key_panels(keys, paging, earliest // 16 * 16, length)
    for start in range(earliest // 16 * 16, length, GROUP):
        panels, ahead, step = ahead, _key_panels(keys, paging, start + GROUP, length), 16
        if block_size < 16:  # too short for a vector, so line the keys up first
            lined, step = cast_like(spare + GROUP * dim, keys), GROUP
            panels = streams(lined, 16)
            for t in range(max(earliest - start, 0), min(GROUP, length - start)):
                lane = t % block_size
                key = keys + ((slot_of(table, block_size, start + t) - lane) * dim + lane)
                for i in range(dim):
                    lined[i * GROUP + t] = key[i * block_size]
        inputs, outputs = (q, q_stride, count), (scores + start, pitch, False)
        _products(
            inputs, (panels, min(length - start, GROUP), step, dim), outputs, ahead, 16, spare
        )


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
def _weigh(scores: Ptr, earliest: int, length: int, cap: float, sink: float) -> float:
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
def _mix(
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
    padded = (dim + GROUP - 1) // GROUP * GROUP
    while start < stop:
        slot, end = slot_of(table, block_size, start), (start | (block_size - 1)) + 1
        while (
            end < min(stop, start + GROUP) and slot_of(table, block_size, end) - slot == end - start
        ):
            end += block_size  # adjacent blocks make one longer run
        end = min(end, stop, start + GROUP)
        following = slot_of(table, block_size, min(end, stop - 1))
        for i in range(0, dim, GROUP):
            v, n = values + (slot * dim + i), values + (following * dim + i)
            inputs, outputs = (weights + start, pitch, count), (sums + i, padded, True)
            cached = (streams(v, 16), min(dim - i, GROUP), dim, end - start)
            _products(inputs, cached, outputs, streams(n, 16), dim, spare)
        start = end
