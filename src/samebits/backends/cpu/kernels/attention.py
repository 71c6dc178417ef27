"""RoPE, the cache write and paged attention. `cache.py` describes the layout.

A score is one chain over the head's dimensions. The softmax sums lanes that follow absolute
position. A mixed value is one chain over positions. Tiles only decide what is computed together.
"""

import numpy as np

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


def tile_rows(group: int) -> int:
    return max(QUERIES // group, 1)


def scratch_bytes(group: int, dim: int, context: int) -> int:
    padded, queries = round_up(dim, GROUP), tile_rows(group) * group
    return 4 * (2 * GROUP * padded + queries * (2 * padded + context + 2 * GROUP))


def rotate_and_cache(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    positions: Ptr,
    planes: Ptr,
    tables: Ptr,
    blocks: Ptr,
    keys: Ptr,
    values: Ptr,
    layout: Ptr,
    qkv: Ptr,
    qkv_stride: int,
    rotations: Ptr,
    has_norm: int,
    q_norm: Ptr,
    k_norm: Ptr,
    eps: Ptr,
    queries: Ptr,
    stride: int,
) -> None:
    layer, heads, kv_heads, dim = layout[0], layout[1], layout[2], layout[3]
    num_blocks, block_size = layout[4], layout[5]
    lanes, half = min(block_size, 16), dim // 2
    normed, turned = scratch, scratch + (dim + 16)
    narrow = cast_like(scratch + 2 * (dim + 16), keys)
    scale = np.float32(1) / np.sqrt(np.float32(dim))
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        cos, sin = rotations + row * dim, rotations + (row * dim + half)
        slot = _slot(blocks + tables[row], block_size, positions[row])
        for head in range(heads + 2 * kv_heads):
            x = qkv + (row * qkv_stride + head * dim)
            if head < heads + kv_heads:
                if has_norm:
                    weight, by = q_norm if head < heads else k_norm, inverse_rms(x, dim, eps[0])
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
            own = (planes[row] + layer) * kv_heads + (head - heads) % kv_heads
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
    positions: Ptr,
    planes: Ptr,
    tables: Ptr,
    blocks: Ptr,
    keys: Ptr,
    values: Ptr,
    layout: Ptr,
    queries: Ptr,
    tile: int,
    out: Ptr,
    stride: int,
) -> None:
    """A job is one KV head of one row. The first row of a tile does the whole tile's work."""
    layer, heads, kv_heads, dim = layout[0], layout[1], layout[2], layout[3]
    num_blocks, block_size = layout[4], layout[5]
    group, padded = heads // kv_heads, (dim + GROUP - 1) // GROUP * GROUP
    q = scratch + 2 * GROUP * padded
    sums = q + tile * group * padded
    scores = sums + tile * group * padded
    start, stop = share(task, tasks, kv_heads * rows)
    for job in range(start, stop):
        head, top = job // rows, job % rows
        if _continues(top, positions, planes, tables, tile):
            continue
        count = 1
        while top + count < rows and _continues(top + count, positions, planes, tables, tile):
            count += 1
        for j in range(count * group):
            source = queries + ((top + j // group) * stride + (head * group + j % group) * dim)
            for i in range(0, padded, 16):
                store(q + (j * padded + i), load(source + i))
                store(sums + (j * padded + i), splat(0.0))

        own = ((planes[top] + layer) * kv_heads + head) * num_blocks * block_size * dim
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
            span = (shortest, shortest + row) if row else (0, shortest)
            _mix(
                scores + j * pitch,
                pitch,
                many,
                values + own,
                paging,
                span,
                sums + j * padded,
                scratch,
            )

        for j in range(count * group):
            target = out + ((top + j // group) * stride + (head * group + j % group) * dim)
            mixed, total = sums + j * padded, q[j]
            for i in range(dim):
                target[i] = mixed[i] / total
        if head == 0:
            for row in range(top, top + count):
                for i in range(heads * dim, stride):
                    out[row * stride + i] = 0


@helper
def _continues(row: int, positions: Ptr, planes: Ptr, tables: Ptr, tile: int) -> bool:
    return bool(
        row > 0
        and tables[row] == tables[row - 1]
        and planes[row] == planes[row - 1]
        and positions[row] == positions[row - 1] + 1
        and positions[row] % tile != 0
    )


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
    span: tuple[int, int],
    sums: Ptr,
    spare: Ptr,
) -> None:
    """Continue the chains in `sums` over a span of positions."""
    (table, block_size, dim), (start, stop) = paging, span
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
