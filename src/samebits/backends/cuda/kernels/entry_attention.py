"""Attention over entries. A program takes some heads of one row through that row's list of entries.

The list has any pooled entries and then the others, each in order of position.
"""

import torch
import triton.language as tl

from ....util.integers import ceil_div
from ...batch import POSITIONS
from ...entries import EntryAttention
from ..runtime.device import Device
from ..runtime.jit import kernel, power_of_two, put
from ..runtime.layout import DeviceBatch
from .attention import LOG2_E, NO_PEAK, before_any_split, fold
from .entries import Paged, find

CHUNK, QUERIES, KEY_STEP = 32, 16, 64
NEVER = 2**30


def attend(
    device: Device,
    batch: DeviceBatch,
    layer: EntryAttention,
    caches: tuple[Paged, Paged],
    q: torch.Tensor,
    selection: torch.Tensor | None,
) -> torch.Tensor:
    """Launch attention. `caches` has the entries, and the pooled entries if there are any."""
    entries, indexer, group = layer.entries, layer.indexer, layer.heads // layer.entries.heads
    out = device.empty(len(q), layer.heads * layer.value_dim, dtype=q.dtype)
    device.launch(
        attend_to_list,
        (len(q), entries.heads, ceil_div(group, QUERIES)),
        *(*caches, batch.columns[POSITIONS], q, selection, layer.sinks, out),
        KV_HEADS=entries.heads,
        GROUP=group,
        DIM=entries.width,
        KEY_DIM=layer.key_dim,
        VALUE_DIM=layer.value_dim,
        LANES=power_of_two(layer.value_dim, 16),
        SCALE=float(layer.scale),
        WINDOW=entries.window or NEVER,
        IS_POOLED=layer.pooled is not None,
        EVERY=(layer.pooled or (indexer.keys if indexer else entries)).every,
        TOP=indexer.top if indexer else 0,
        FIRST_CHOOSING=indexer.first_choosing if indexer else NEVER,
        CHUNK=CHUNK,
        QUERIES=QUERIES,
        KEY_STEP=KEY_STEP,
        num_warps=8,
        num_stages=1,
        maxnreg=255,
    )
    return out


@kernel
def attend_to_list(
    paged: Paged,
    pools: Paged,
    positions: tl.tensor,
    q: tl.tensor,
    selection: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    LANES: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    IS_POOLED: tl.constexpr,
    EVERY: tl.constexpr,
    TOP: tl.constexpr,
    FIRST_CHOOSING: tl.constexpr,
    CHUNK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEY_STEP: tl.constexpr,
) -> None:
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    known = tl.load(positions + row) + 1
    if known == 0:
        return
    number, lane = tl.program_id(2) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, LANES)[None, :]
    head = kv_head * GROUP + tl.minimum(number, GROUP - 1)
    query, is_choosing = (row * (KV_HEADS * GROUP) + head)[:, None], known > FIRST_CHOOSING
    pooled, others = known * 0, tl.minimum(known, WINDOW)
    if IS_POOLED:
        pooled = tl.where(is_choosing, TOP, known // EVERY)
    elif selection is not None:
        others = tl.where(is_choosing, TOP * EVERY + known % EVERY, others)

    peak, total, mixed = before_any_split(sinks, head, LANES)
    start = 0
    while start < pooled + others:
        nth = start + tl.arange(0, CHUNK)
        exists, position = nth < pooled + others, known - others + nth - pooled
        if IS_POOLED:
            pool = nth
            if selection is not None:
                pool = tl.load(selection + row * TOP + nth, nth < pooled, 0.0).to(tl.int32)
            last = (pool + 1) * EVERY - 1
            entry = tl.where(
                nth < pooled,
                find(pools, row, kv_head, last, nth < pooled, KV_HEADS, EVERY, DIM),
                find(paged, row, kv_head, position, exists & (nth >= pooled), KV_HEADS, 1, DIM),
            )
        else:
            if selection is not None:  # the unfinished pool's positions stay as they are
                is_listed = nth < tl.where(is_choosing, TOP * EVERY, 0)
                pool = tl.load(selection + row * TOP + nth // EVERY, is_listed, 0.0).to(tl.int32)
                position = tl.where(is_listed, pool * EVERY + nth % EVERY, position)
            entry = find(paged, row, kv_head, position, exists, KV_HEADS, 1, DIM)

        scores = tl.full((QUERIES, CHUNK), 0, tl.float32)
        for first in range(0, KEY_DIM, KEY_STEP):
            dim = (first + tl.arange(0, KEY_STEP))[None, :]
            keys = tl.load(
                entry[:, None] + (DIM - KEY_DIM) + dim, exists[:, None] & (dim < KEY_DIM), 0.0
            )
            queries = tl.load(q + query * KEY_DIM + dim, dim < KEY_DIM, 0.0).to(keys.dtype)
            scores = tl.dot(queries, tl.trans(keys), scores, input_precision="ieee")
        scores = tl.where(exists[None, :], scores * (SCALE * LOG2_E), float("-inf"))
        own_peak = tl.maximum(tl.max(scores, 1), NO_PEAK)
        weights = tl.exp2(scores - own_peak[:, None])
        values = tl.load(entry[:, None] + lane, exists[:, None] & (lane < VALUE_DIM), 0.0)
        own_mixed = tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        peak, total, mixed = fold(peak, total, mixed, own_peak, tl.sum(weights, 1), own_mixed)
        start += CHUNK
    real = (number < GROUP)[:, None] & (lane < VALUE_DIM)
    put(out + query * VALUE_DIM + lane, mixed * tl.div_rn(1.0, total)[:, None], real)
