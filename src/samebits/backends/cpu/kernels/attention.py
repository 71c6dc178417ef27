"""Paged attention, for the tiles and teams that `tiling.py` plans.

Tiles and teams only decide what is computed together: a team scores its shared prefix and then each
tail, takes each row's softmax whole, and mixes the prefix and then each tail. `attention_sums.py`
fixes the order of every sum.
"""

from typing import NamedTuple

import numpy as np

from ....util.integers import ceil_div
from ...specs import Array, Attention
from ..cache import CpuCache
from ..runtime.jit import section
from ..runtime.memory import GROUP, round_up
from ..runtime.simd import (
    Ptr,
    load,
    splat,
    store,
)
from ..runtime.threads import share
from .attention_sums import add_basis, add_terms, mix_values, score_keys, weigh
from .cache_scales import width_of
from .chain import ROWS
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


class _Team(NamedTuple):
    """The rows of a team, for one run of query heads."""

    plan: Ptr
    plan_stride: int
    leader: int  # the first row
    shared: int  # how many leading positions all the rows share
    first_head: int
    heads: int
    dim: int
    tables: Ptr
    blocks: Ptr
    block_size: int


class _Lines(NamedTuple):
    """A team's scratch memory, which has a line for each query, tile after tile."""

    queries: int
    q: Ptr  # once a query is scored, its line starts with the sum of its weights
    sums: Ptr
    padded: int  # the length of a line of `q` and of `sums`
    scores: Ptr  # indexed by position
    pitch: int  # the length of a line of `scores`
    spare: Ptr


class _Softmax(NamedTuple):
    """The inputs of a softmax, besides the scores."""

    layout: Ptr
    biases: Ptr
    bias_weights: Ptr
    bias_weights_stride: int
    cap: Ptr
    sinks: Ptr
    sinks_stride: int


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
    heads, padded = layout[HEADS] // (kv_heads * splits), (dim + GROUP - 1) // GROUP * GROUP
    q = scratch + 2 * GROUP * padded
    sums = q + layout[TILE] * heads * padded
    softmax = _Softmax(layout, biases, bias_weights, bias_weights_stride, cap, sinks, sinks_stride)
    start, stop = share(task, tasks, kv_heads * splits * rows)
    for pair in range(start, stop):
        run, leader = pair // rows, pair % rows
        shared = plan[leader * plan_stride + SHARED]
        if shared == FOLLOWS or plan[leader * plan_stride + TILE_ROWS] == 0:
            continue
        team = _Team(
            plan, plan_stride, leader, shared, run * heads, heads, dim, tables, blocks, block_size
        )
        count, longest = _gather_queries(team, queries, stride, q, sums, padded)
        skipped = plan[leader * plan_stride + SEES_FROM] // 16 * 16
        pitch = (longest - skipped + GROUP - 1) // GROUP * GROUP + (GROUP if shared else 0) + 16
        scores = sums + (layout[TILE] * heads * padded - skipped)
        lines = _Lines(count, q, sums, padded, scores, pitch, scratch)

        cached_head = (kv_layers[leader] + layout[KV_INDEX]) * kv_heads + run // splits
        head_start = cached_head * layout[NUM_BLOCKS] * block_size * width_of(keys, dim)
        _weigh_team(team, lines, keys + head_start, softmax)
        _mix_team(team, lines, values + head_start)
        _write_team(team, lines, out, stride)


@section
def _gather_queries(
    team: _Team, queries: Ptr, stride: int, q: Ptr, sums: Ptr, padded: int
) -> tuple[int, int]:
    """Copy a team's queries and clear their sums. Returns their count and the longest context."""
    top, count, longest = team.leader, 0, 0
    while top != NONE:
        tile = team.plan + top * team.plan_stride
        for row in range(top, top + tile[TILE_ROWS]):
            for head in range(team.first_head, team.first_head + team.heads):
                source = queries + (row * stride + head * team.dim)
                for i in range(0, padded, 16):
                    store(q + (count * padded + i), load(source + i))
                    store(sums + (count * padded + i), splat(0.0))
                count += 1
        longest = max(longest, tile[(tile[TILE_ROWS] - 1) * team.plan_stride + SEES_TO])
        top = tile[NEXT]
    return count, longest


@section
def _weigh_team(team: _Team, lines: _Lines, keys: Ptr, softmax: _Softmax) -> None:
    """Find every query's softmax weights. The first turn scores the shared prefix for them all."""
    top, line, is_prefix = team.leader, 0, team.shared > 0
    while top != NONE:
        tile = team.plan + top * team.plan_stride
        bottom = tile + (tile[TILE_ROWS] - 1) * team.plan_stride
        count = tile[TILE_ROWS] * team.heads
        seen = (max(tile[SEES_FROM], team.shared), bottom[SEES_TO])
        if is_prefix:
            count, seen = lines.queries, (0, team.shared)
        q, scores = lines.q + line * lines.padded, lines.scores + line * lines.pitch
        paging = (team.blocks + team.tables[top], team.block_size, team.dim)
        score_keys(q, lines.padded, count, keys, paging, seen, scores, lines.pitch, lines.spare)
        if not is_prefix:
            for k in range(count):
                row, head = top + k // team.heads, team.first_head + k % team.heads
                own = team.plan + row * team.plan_stride
                q[k * lines.padded] = _weigh_query(
                    scores + k * lines.pitch, own, row, head, softmax
                )
            top, line = tile[NEXT], line + count
        is_prefix = False


@section
def _weigh_query(scores: Ptr, row_plan: Ptr, row: int, head: int, softmax: _Softmax) -> float:
    """Add any bias to one query's scores, turn them into weights, and return the weights' sum."""
    earliest, length = row_plan[SEES_FROM], row_plan[SEES_TO]
    functions, bias_reach = softmax.layout[BIAS_FUNCTIONS], softmax.layout[BIAS_REACH]
    if functions:
        factors = softmax.bias_weights + (row * softmax.bias_weights_stride + head * functions)
        add_basis(scores, softmax.biases, factors, (functions, bias_reach), earliest, length)
    elif bias_reach:
        middle = (2 * head + 1) * bias_reach + head
        add_terms(scores, softmax.biases + (middle - row_plan[POSITION]), earliest, length)
    sink = np.float32(-np.inf)
    if softmax.layout[HAS_SINKS]:
        sink = softmax.sinks[row * softmax.sinks_stride + head]
    return weigh(scores, earliest, length, softmax.cap[0], sink)


@section
def _mix_team(team: _Team, lines: _Lines, values: Ptr) -> None:
    """Mix every query's values in order of position. The first turn takes the shared prefix.

    A tile then takes the first few positions of each earlier row, those that all its rows see, and
    each later row's extra ones.
    """
    top, line, is_prefix = team.leader, 0, team.shared > 0
    while top != NONE:
        tile = team.plan + top * team.plan_stride
        bottom = tile + (tile[TILE_ROWS] - 1) * team.plan_stride
        latest, shortest = max(bottom[SEES_FROM], team.shared), tile[SEES_TO]  # all rows see those
        is_even = is_prefix or (bottom[SEES_FROM] == 0 and bottom[SEES_TO] == shortest)
        others = 0 if is_even else tile[TILE_ROWS] - 1
        paging = (team.blocks + team.tables[top], team.block_size, team.dim)
        for part in range(-others, others + 1):
            row, count = part, team.heads
            if is_prefix:
                count, seen = lines.queries, (0, team.shared)
            elif part < 0:
                row = part + others
                seen = (max(tile[row * team.plan_stride + SEES_FROM], team.shared), latest)
            elif part == 0:
                count, seen = tile[TILE_ROWS] * team.heads, (latest, shortest)
            else:
                seen = (shortest, tile[row * team.plan_stride + SEES_TO])
            k = line + row * team.heads
            weights, sums = lines.scores + k * lines.pitch, lines.sums + k * lines.padded
            mix_values(weights, lines.pitch, count, values, paging, seen, sums, lines.spare)
        if not is_prefix:
            top, line = tile[NEXT], line + tile[TILE_ROWS] * team.heads
        is_prefix = False


@section
def _write_team(team: _Team, lines: _Lines, out: Ptr, stride: int) -> None:
    """Write each query's mixed values, divided by the sum of its weights."""
    top, line, dim = team.leader, 0, team.dim
    while top != NONE:
        tile = team.plan + top * team.plan_stride
        for row in range(top, top + tile[TILE_ROWS]):
            for head in range(team.first_head, team.first_head + team.heads):
                target = out + (row * stride + head * dim)
                sums, total = lines.sums + line * lines.padded, lines.q[line * lines.padded]
                for i in range(0, dim - 15, 16):
                    store(target + i, load(sums + i) / splat(total))
                for i in range(dim // 16 * 16, dim):
                    target[i] = sums[i] / total
                line += 1
        top = tile[NEXT]
