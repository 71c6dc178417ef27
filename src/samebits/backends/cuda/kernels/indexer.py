"""Chooses the pools that each row attends to."""

import torch
import triton
import triton.language as tl

from ....util.integers import ceil_div
from ...batch import POSITIONS
from ...entries import UNSELECTED, Indexer
from ..runtime.device import Device
from ..runtime.jit import kernel, power_of_two
from ..runtime.layout import DeviceBatch
from .entries import Paged, find

CHUNK = 32  # pools that are scored together
KEY_STEP = 16  # dimensions in one product; more would spill registers, since it is in float32
WORKERS = 32  # programs that share one row's chunks
COUNTED = 1024  # merits that are compared together


def select(
    device: Device,
    batch: DeviceBatch,
    paged: Paged,
    layer: Indexer,
    q: torch.Tensor,
    weights: torch.Tensor | None,
) -> torch.Tensor:
    rows, dim, positions = len(q), layer.keys.width, batch.columns[POSITIONS]
    pools = ceil_div(batch.capacity.context, layer.keys.every)
    merits = device.empty(rows, pools, dtype=torch.int32)
    sizes = {"EVERY": layer.keys.every, "TOP": layer.top}
    device.launch(
        score_pools,
        (rows, 1 if device.interpreted else WORKERS),
        *(paged, positions, q, weights, merits, pools),
        HEADS=layer.heads,
        DIM=dim,
        HEAD_LANES=power_of_two(layer.heads, 16),
        KEY_STEP=KEY_STEP,
        CHUNK=CHUNK,
        num_warps=8,
        num_stages=1,
        **sizes,
    )
    out = device.empty(rows, layer.top, dtype=torch.float32)
    arguments = (positions, merits, pools, out)
    device.launch(list_best, (rows,), *arguments, PADDING=UNSELECTED, LANES=COUNTED, **sizes)
    return out


@kernel
def score_pools(
    paged: Paged,
    positions: tl.tensor,
    q: tl.tensor,
    weights: tl.tensor,
    merits: tl.tensor,
    pools: tl.int32,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    KEY_STEP: tl.constexpr,
    CHUNK: tl.constexpr,
    EVERY: tl.constexpr,
    TOP: tl.constexpr,
) -> None:
    """Write each pool's merit, as an integer that orders as the float does."""
    row = tl.program_id(0).to(tl.int64)
    count = (tl.load(positions + row) + 1) // EVERY
    if count <= TOP:
        return
    head, start = tl.arange(0, HEAD_LANES)[:, None], tl.program_id(1) * CHUNK
    while start < count:
        pool = start + tl.arange(0, CHUNK)
        entry = find(paged, row, 0, (pool + 1) * EVERY - 1, pool < count, 1, EVERY, DIM)
        scores = tl.full((HEAD_LANES, CHUNK), 0, tl.float32)
        for first in range(0, DIM, KEY_STEP):
            dim = (first + tl.arange(0, KEY_STEP))[None, :]
            queries = tl.load(
                q + (row * HEADS + head) * DIM + dim, (head < HEADS) & (dim < DIM), 0.0
            )
            keys = tl.load(entry[:, None] + dim, (pool < count)[:, None] & (dim < DIM), 0.0)
            scores = tl.dot(queries, tl.trans(keys), scores, input_precision="ieee")
        scores = tl.where(scores < 0, 0.0, scores)
        if weights is not None:
            scores *= tl.load(weights + row * HEADS + head, head < HEADS, 0.0)
        sums = tl.sum(scores, 0)
        bits = tl.where(sums == 0, 0, sums.to(tl.int32, bitcast=True))
        tl.store(merits + row * pools + pool, bits ^ ((bits >> 31) & 0x7FFFFFFF), pool < count)
        start += tl.num_programs(1) * CHUNK


@triton.jit
def _count_from(
    merits: tl.tensor, count: tl.tensor, least: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    found, start = 0, 0
    while start < count:
        pool = start + tl.arange(0, LANES)
        reaches = (pool < count) & (tl.load(merits + pool, pool < count, 0) >= least)
        found += tl.sum(reaches.to(tl.int32), 0)
        start += LANES
    return found


@kernel
def list_best(
    positions: tl.tensor,
    all_merits: tl.tensor,
    pools: tl.int32,
    out: tl.tensor,
    PADDING: tl.constexpr,
    LANES: tl.constexpr,
    EVERY: tl.constexpr,
    TOP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    count, chosen = (tl.load(positions + row) + 1) // EVERY, out + row * TOP
    if count <= TOP:
        for first in range(0, TOP, LANES):
            nth = first + tl.arange(0, LANES)
            tl.store(chosen + nth, tl.where(nth < count, nth.to(tl.float32), PADDING), nth < TOP)
        return
    merits, step = all_merits + row * pools, tl.full((), 2**31, tl.int64)
    least = -step  # it rises to the least chosen merit
    for _ in range(32):
        least += tl.where(_count_from(merits, count, least + step, LANES) >= TOP, step, 0)
        step //= 2
    ties, taken, start = TOP - _count_from(merits, count, least + 1, LANES), 0, 0
    while start < count:
        pool = start + tl.arange(0, LANES)
        merit = tl.load(merits + pool, pool < count, 0)
        is_tied = ((pool < count) & (merit == least)).to(tl.int32)
        is_chosen = (pool < count) & (
            (merit > least) | ((is_tied > 0) & (tl.cumsum(is_tied, 0) <= ties))
        )
        places = taken + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
        tl.store(chosen + places, pool.to(tl.float32), is_chosen)
        ties -= tl.sum(is_tied, 0)
        taken += tl.sum(is_chosen.to(tl.int32), 0)
        start += LANES
