"""RoPE, the cache write and paged attention. `../cache.py` describes the layout.

A score is one chain over the head's dimensions. The softmax sums lanes that follow absolute
position. A mixed value is one chain over positions. Tiles only decide what is computed together.
"""

import numpy as np

from ...ops import Array, Attention
from ..cache import CpuCache
from ..runtime.jit import helper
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
from .chain import PANELS, ROWS, chain, streams
from .rowwise import inverse_rms

QUERIES = 48  # how many queries, at most, share one pass over the keys and values
# The entries of the kernels' `layout`, and of `reals`.
KV_INDEX, HEADS, KV_HEADS, DIM, NUM_BLOCKS, BLOCK_SIZE, TILE, HAS_NORM = range(8)
SCALE, Q_EPS, K_EPS = range(3)


def layout_of(layer: Attention, kv_index: int, cache: CpuCache) -> Array:
    sizes = [layer.heads, layer.kv_heads, layer.head_dim, cache.num_blocks, cache.spec.block_size]
    return np.array([kv_index, *sizes, _tile_rows(layer), layer.qk_norm is not None], np.int64)


def head_settings(layer: Attention) -> tuple[Array, Array, Array]:
    """`reals`, `q_norm` and `k_norm`."""
    if layer.qk_norm is None:
        reals = np.array([layer.scale, 0, 0], np.float32)
        return reals, reals, reals  # the norms are not read
    q, k = layer.qk_norm
    return np.array([layer.scale, q.eps, k.eps], np.float32), q.weight, k.weight


def scratch_bytes(layer: Attention) -> int:
    padded = round_up(layer.head_dim, GROUP)
    return 4 * 2 * GROUP * padded + scratch_bytes_per_position(layer) * 2 * (padded + GROUP)


def scratch_bytes_per_position(layer: Attention) -> int:
    """A float for each query of a tile."""
    return 4 * _tile_rows(layer) * (layer.heads // layer.kv_heads)


def _tile_rows(layer: Attention) -> int:
    return max(QUERIES // (layer.heads // layer.kv_heads), 1)


def rotate_and_cache(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    positions: Ptr,
    kv_layers: Ptr,
    tables: Ptr,
    blocks: Ptr,
    keys: Ptr,
    values: Ptr,
    layout: Ptr,
    q: Ptr,
    q_stride: int,
    k: Ptr,
    k_stride: int,
    v: Ptr,
    v_stride: int,
    rotations: Ptr,
    reals: Ptr,
    q_norm: Ptr,
    k_norm: Ptr,
    queries: Ptr,
    stride: int,
) -> None:
    heads, kv_heads, dim = layout[HEADS], layout[KV_HEADS], layout[DIM]
    num_blocks, block_size = layout[NUM_BLOCKS], layout[BLOCK_SIZE]
    lanes, half = min(block_size, 16), dim // 2
    normed, turned = scratch, scratch + (dim + 16)
    narrow = cast_like(scratch + 2 * (dim + 16), keys)
    scale = reals[SCALE]
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        cos, sin = rotations + row * dim, rotations + (row * dim + half)
        slot = _slot(blocks + tables[row], block_size, positions[row])
        for head in range(heads + 2 * kv_heads):
            if head < heads:
                x = q + (row * q_stride + head * dim)
            elif head < heads + kv_heads:
                x = k + (row * k_stride + (head - heads) * dim)
            else:
                x = v + (row * v_stride + (head - heads - kv_heads) * dim)
            if head < heads + kv_heads:
                if layout[HAS_NORM]:
                    weight = q_norm if head < heads else k_norm
                    by = inverse_rms(x, dim, reals[Q_EPS if head < heads else K_EPS])
                    for i in range(0, dim, 16):
                        store(normed + i, load(x + i) * splat(by) * load(weight + i))
                    x = normed
                for i in range(half):
                    turned[i] = x[i] * cos[i] - x[half + i] * sin[i]
                for i in range(half):
                    turned[half + i] = x[half + i] * cos[i] + x[i] * sin[i]
                x = turned
            if head < heads:
                for i in range(dim):
                    queries[row * stride + head * dim + i] = x[i] * scale
                continue
            for i in range(0, dim, 16):
                store(narrow + i, load(x + i))
            own = (kv_layers[row] + layout[KV_INDEX]) * kv_heads + (head - heads) % kv_heads
            place = own * num_blocks * block_size + slot
            if head < heads + kv_heads:
                key = keys + ((place - slot % lanes) * dim + slot % lanes)
                for i in range(dim):
                    key[i * lanes] = narrow[i]
            else:
                for i in range(dim):
                    values[place * dim + i] = narrow[i]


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
    queries: Ptr,
    out: Ptr,
    stride: int,
) -> None:
    """Tasks divide the (KV head, row) pairs. The first row of a tile does the whole tile's work.

    A tile ends with its span, or at a position that is a multiple of its size.
    """
    heads, kv_heads, dim = layout[HEADS], layout[KV_HEADS], layout[DIM]
    num_blocks, block_size = layout[NUM_BLOCKS], layout[BLOCK_SIZE]
    group, padded = heads // kv_heads, (dim + GROUP - 1) // GROUP * GROUP
    tile, span = layout[TILE], 0
    q = scratch + 2 * GROUP * padded
    sums = q + tile * group * padded
    scores = sums + tile * group * padded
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
        own = (kv_layer * kv_heads + head) * num_blocks * block_size * dim
        paging = (blocks + tables[top], block_size, dim)
        shortest = positions[top] + 1
        longest = shortest + count - 1
        pitch = (longest + GROUP - 1) // GROUP * GROUP + 16
        _score(q, padded, count * group, keys + own, paging, longest, scores, pitch, scratch)
        for j in range(count * group):
            q[j] = _weigh(scores + j * pitch, shortest + j // group)
        # First the positions that every row sees, then each later row's few more.
        for row in range(count):
            j, many = row * group, group if row else count * group
            seen = (shortest, shortest + row) if row else (0, shortest)
            _mix(
                scores + j * pitch,
                pitch,
                many,
                values + own,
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
def _slot(table: Ptr, block_size: int, position: int) -> int:
    block: int = table[position // block_size]
    return block * block_size + (position & (block_size - 1))


@helper
def _key_panels(keys: Ptr, paging: tuple[Ptr, int, int], start: int, length: int) -> Ptr:
    """Four runs of sixteen keys. Past the end the last run is repeated, and later masked."""
    table, block_size, dim = paging
    last = (length - 1) // 16 * 16
    return (
        keys + _slot(table, block_size, min(start, last)) * dim,
        keys + _slot(table, block_size, min(start + 16, last)) * dim,
        keys + _slot(table, block_size, min(start + 32, last)) * dim,
        keys + _slot(table, block_size, min(start + 48, last)) * dim,
    )


@helper
def _score(
    q: Ptr,
    q_stride: int,
    count: int,
    keys: Ptr,
    paging: tuple[Ptr, int, int],
    length: int,
    scores: Ptr,
    pitch: int,
    spare: Ptr,
) -> None:
    table, block_size, dim = paging
    ahead = _key_panels(keys, paging, 0, length)
    for start in range(0, length, GROUP):
        panels, ahead, step = ahead, _key_panels(keys, paging, start + GROUP, length), 16
        if block_size < 16:  # too short for a vector, so line the keys up first
            lined, step = cast_like(spare + GROUP * dim, keys), GROUP
            panels = streams(lined, 16)
            for t in range(min(GROUP, length - start)):
                lane = t % block_size
                key = keys + ((_slot(table, block_size, start + t) - lane) * dim + lane)
                for i in range(dim):
                    lined[i * GROUP + t] = key[i * block_size]
        inputs, outputs = (q, q_stride, count), (scores + start, pitch, False)
        _products(inputs, (panels, step, dim), outputs, ahead, 16, spare)


@helper
def _products(
    inputs: tuple[Ptr, int, int],
    cached: tuple[Ptr, int, int],
    outputs: tuple[Ptr, int, bool],
    ahead: Ptr,
    ahead_step: int,
    spare: Ptr,
) -> None:
    """`chain` for any number of rows. For many, the panels are widened just once."""
    (x, x_stride, count), (panels, step, depth), (out, stride, resume) = inputs, cached, outputs
    if count <= ROWS:
        chain(x, x_stride, count, panels, step, depth, out, stride, resume, ahead, ahead_step)
        return
    wide = streams(spare, 16 * depth)
    for p in range(PANELS):
        for k in range(depth):
            store(wide[p] + 16 * k, load(panels[p] + k * step))
    tiles = (count + ROWS - 1) // ROWS
    for tile in range(tiles):
        top, bottom = share(tile, tiles, count)
        part, to = x + top * x_stride, out + top * stride
        chain(part, x_stride, bottom - top, wide, 16, depth, to, stride, resume, ahead, ahead_step)


@helper
def _weigh(scores: Ptr, length: int) -> float:
    """Turn scores into unnormalised softmax weights, and return their sum."""
    last = (length - 1) // 16 * 16
    store(scores + last, first(load(scores + last), length - last, -np.inf))
    top, total = splat(-np.inf), splat(0.0)
    for i in range(0, length, 16):
        top = maximum(load(scores + i), top)
    top = splat(lane_max(top))
    for i in range(0, length, 16):
        weight = exp(load(scores + i) - top)
        store(scores + i, weight)
        total = total + weight
    return lane_sum(total)


@helper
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
        slot, end = _slot(table, block_size, start), (start | (block_size - 1)) + 1
        while (
            end < min(stop, start + GROUP) and _slot(table, block_size, end) - slot == end - start
        ):
            end += block_size  # neighbouring blocks make one longer run
        end = min(end, stop, start + GROUP)
        following = _slot(table, block_size, min(end, stop - 1))
        for i in range(0, dim, GROUP):
            v, n = values + (slot * dim + i), values + (following * dim + i)
            inputs, outputs = (weights + start, pitch, count), (sums + i, padded, True)
            _products(
                inputs, (streams(v, 16), dim, end - start), outputs, streams(n, 16), dim, spare
            )
        start = end
