"""Paged attention. `../cache.py` describes the layout.

A score is one chain over the head's dimensions. The softmax sums lanes that follow absolute
position. A mixed value is one chain over positions. Tiles and teams (`tiling.py`) only decide what
is computed together: a team scores its shared prefix and then each tail, takes each row's softmax
whole, and mixes the prefix and then each tail.
A window is a mask: no block before it is read, and no lane moves.
"""

import numpy as np

from ....util.integers import ceil_div
from ...ops import Array, Attention
from ..cache import CpuCache
from ..runtime.jit import helper, section
from ..runtime.memory import GROUP, round_up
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
from .tiling import FOLLOWS, NEXT, NONE, POSITION, SEES_FROM, SEES_TO, SHARED, TILE_ROWS

QUERIES = 48  # how many queries, at most, share one pass over the keys and values
NO_WINDOW = 2**31
# The entries of the kernels' `layout`.
KV_INDEX, HEADS, KV_HEADS, DIM, NUM_BLOCKS, BLOCK_SIZE, TILE = range(7)
HAS_SINKS, BIAS_REACH, BIAS_FUNCTIONS = range(7, 10)
TEAMS_PER_THREAD = 3  # so that the threads finish evenly


def layout_of(layer: Attention, kv_index: int, cache: CpuCache, has_sinks: bool) -> Array:
    sizes = [layer.heads, layer.kv_heads, layer.head_dim, cache.num_blocks, cache.spec.block_size]
    bias = layer.distance_bias or layer.bias_basis
    functions = layer.bias_basis.functions if layer.bias_basis else 0
    options = [tile_rows(layer), has_sinks, bias.reach if bias else 0, functions]
    return np.array([kv_index, *sizes, *options], np.int64)


def reach(layer: Attention) -> tuple[int, int]:
    """How many positions a row may see before its own, and after it."""
    behind = (layer.window or NO_WINDOW) - 1
    return behind, 0 if layer.causal else behind


def scratch_bytes(layer: Attention) -> int:
    padded = round_up(layer.head_dim, GROUP)
    return 4 * 2 * GROUP * padded + scratch_bytes_per_position(layer) * 2 * (padded + 2 * GROUP)


def scratch_bytes_per_position(layer: Attention) -> int:
    """The scratch bytes for each position: a float for each query of a tile."""
    return 4 * tile_rows(layer) * (layer.heads // layer.kv_heads)


def team_rows(layer: Attention, rows: int, threads: int) -> int:
    """The most rows in a team. Larger teams read less, but leave fewer tasks for the threads."""
    if layer.window or not layer.causal:
        return 0
    fills_a_chain = ceil_div(ROWS, layer.heads // layer.kv_heads)
    return min(
        max(rows * layer.kv_heads // (TEAMS_PER_THREAD * threads), fills_a_chain), tile_rows(layer)
    )


def head_splits(layer: Attention, rows: int, threads: int) -> int:
    """Among how many tasks to divide each KV head's queries, so that every thread gets a task."""
    group = layer.heads // layer.kv_heads
    enough = (n for n in range(1, group) if group % n == 0 and n * rows * layer.kv_heads >= threads)
    return next(enough, group)


def tile_rows(layer: Attention) -> int:
    """The rows in a tile.

    They never exceed the window, so that some position is visible to them all.
    """
    return min(max(QUERIES // (layer.heads // layer.kv_heads), 1), layer.window or NO_WINDOW)


def attend(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    plan: Ptr,
    plan_stride: int,
    splits: int,
    kv_layers: Ptr,
    tables: Ptr,
    blocks: Ptr,
    keys: Ptr,
    values: Ptr,
    layout: Ptr,
    biases: Ptr,
    bias_weights: Ptr,
    bias_weights_stride: int,
    cap: Ptr,
    sinks: Ptr,
    sinks_stride: int,
    queries: Ptr,
    out: Ptr,
    stride: int,
) -> None:
    """Attend for a batch, with tasks dividing the (run of query heads, row) pairs.

    Each KV head's queries form `splits` runs. The first row of a team does the whole team's work.
    """
    kv_heads, dim, block_size = layout[KV_HEADS], layout[DIM], layout[BLOCK_SIZE]
    group, padded = layout[HEADS] // (kv_heads * splits), (dim + GROUP - 1) // GROUP * GROUP
    q = scratch + 2 * GROUP * padded
    sums = q + layout[TILE] * group * padded
    start, stop = share(task, tasks, kv_heads * splits * rows)
    for pair in range(start, stop):
        run, leader = pair // rows, pair % rows
        shared = plan[leader * plan_stride + SHARED]
        if shared == FOLLOWS or plan[leader * plan_stride + TILE_ROWS] == 0:
            continue
        top, count, longest = leader, 0, 0  # `count` is the team's queries
        while top != NONE:
            tile = plan + top * plan_stride
            for j in range(tile[TILE_ROWS] * group):
                source = queries + ((top + j // group) * stride + (run * group + j % group) * dim)
                for i in range(0, padded, 16):
                    store(q + (count * padded + i), load(source + i))
                    store(sums + (count * padded + i), splat(0.0))
                count += 1
            longest = max(longest, tile[(tile[TILE_ROWS] - 1) * plan_stride + SEES_TO])
            top = tile[NEXT]

        cached_head = (kv_layers[leader] + layout[KV_INDEX]) * kv_heads + run // splits
        head_start = cached_head * layout[NUM_BLOCKS] * block_size * width_of(keys, dim)
        skipped = plan[leader * plan_stride + SEES_FROM] // 16 * 16
        pitch = (longest - skipped + GROUP - 1) // GROUP * GROUP + (GROUP if shared else 0) + 16
        scores = sums + (layout[TILE] * group * padded - skipped)  # indexed by position

        # Each loop over the tiles starts with the shared prefix, for all the team's queries.
        top, j, is_prefix = leader, 0, shared > 0
        while top != NONE:
            tile, paging = plan + top * plan_stride, (blocks + tables[top], block_size, dim)
            many, bottom = tile[TILE_ROWS] * group, tile + (tile[TILE_ROWS] - 1) * plan_stride
            seen = (max(tile[SEES_FROM], shared), bottom[SEES_TO])
            if is_prefix:
                many, seen = count, (0, shared)
            tile_q, tile_scores = q + j * padded, scores + j * pitch
            _score(
                tile_q, padded, many, keys + head_start, paging, seen, tile_scores, pitch, scratch
            )
            if not is_prefix:
                for k in range(many):
                    own, head = tile + k // group * plan_stride, run * group + k % group
                    earliest, length = own[SEES_FROM], own[SEES_TO]
                    if layout[BIAS_FUNCTIONS]:
                        factors = bias_weights + (top + k // group) * bias_weights_stride
                        factors = factors + head * layout[BIAS_FUNCTIONS]
                        row_scores = tile_scores + k * pitch
                        _add_basis(row_scores, biases, factors, layout, earliest, length)
                    elif layout[BIAS_REACH]:
                        middle = (2 * head + 1) * layout[BIAS_REACH] + head
                        bias = biases + (middle - own[POSITION])  # indexed by position
                        _add(tile_scores + k * pitch, bias, earliest, length)
                    sink = np.float32(-np.inf)
                    if layout[HAS_SINKS]:
                        sink = sinks[(top + k // group) * sinks_stride + head]
                    # The sum of the weights takes the place of a query that has been used.
                    tile_q[k * padded] = _weigh(
                        tile_scores + k * pitch, earliest, length, cap[0], sink
                    )
                top, j = tile[NEXT], j + many
            is_prefix = False

        top, j, is_prefix = leader, 0, shared > 0
        while top != NONE:
            tile, paging = plan + top * plan_stride, (blocks + tables[top], block_size, dim)
            many, bottom = tile[TILE_ROWS] * group, tile + (tile[TILE_ROWS] - 1) * plan_stride
            latest, shortest = max(bottom[SEES_FROM], shared), tile[SEES_TO]  # all rows see those
            is_even = is_prefix or (bottom[SEES_FROM] == 0 and bottom[SEES_TO] == shortest)
            others = 0 if is_even else tile[TILE_ROWS] - 1
            # Mix in order of position: the first few of each earlier row, then those that all rows
            # see, then each later row's extra ones.
            for part in range(-others, others + 1):
                row, width = part, group
                if is_prefix:
                    width, seen = count, (0, shared)
                elif part < 0:
                    row = part + others
                    seen = (max(tile[row * plan_stride + SEES_FROM], shared), latest)
                elif part == 0:
                    width, seen = many, (latest, shortest)
                else:
                    seen = (shortest, tile[row * plan_stride + SEES_TO])
                k = j + row * group
                weights, mixed = scores + k * pitch, sums + k * padded
                _mix(weights, pitch, width, values + head_start, paging, seen, mixed, scratch)
            if not is_prefix:
                for k in range(many):
                    target = out + ((top + k // group) * stride + (run * group + k % group) * dim)
                    mixed, total = sums + (j + k) * padded, q[(j + k) * padded]
                    for i in range(0, dim - 15, 16):
                        store(target + i, load(mixed + i) / splat(total))
                    for i in range(dim // 16 * 16, dim):
                        target[i] = mixed[i] / total
                top, j = tile[NEXT], j + many
            is_prefix = False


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
def _add(scores: Ptr, terms: Ptr, start: int, stop: int) -> None:
    whole = start + (stop - start) // 16 * 16
    for i in range(start, whole, 16):
        store(scores + i, load(scores + i) + load(terms + i))
    for i in range(whole, stop):
        scores[i] += terms[i]


@helper
def _add_basis(scores: Ptr, basis: Ptr, factors: Ptr, layout: Ptr, start: int, stop: int) -> None:
    """Add a weighted sum of functions of distance. The last vector spills into masked scores."""
    reach = layout[BIAS_REACH]
    for i in range(max(start, stop - reach), stop, 16):
        total = splat(0.0)
        for nth in range(layout[BIAS_FUNCTIONS]):
            total = fma(splat(factors[nth]), load(basis + ((nth + 1) * reach - stop + i)), total)
        store(scores + i, load(scores + i) + total)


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
