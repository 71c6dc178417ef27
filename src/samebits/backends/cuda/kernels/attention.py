"""Paged attention over a ragged batch, with one arithmetic for prompt rows and decode rows.

Positions are cut into splits at multiples of a fixed length. Each split has a softmax of its own,
and splits are folded together in order of position. A large batch folds them as it goes. A small
one shares them among workers to fill the chip, and a second kernel folds what those stored. The
choice is made at run time, so the same machine code does the sums either way.
"""

import torch
import triton
import triton.language as tl

from ....util.integers import ceil_div
from ...batch import LAST_SEEN, POSITIONS
from ...specs import Attention
from ..cache import CudaCache, locate
from ..runtime.device import Device
from ..runtime.jit import kernel, power_of_two, put
from ..runtime.layout import LAST_POSITIONS, TILE_ROWS, TILES, DeviceBatch
from .functions import softcap

# The peak of a split with no scores. It is finite, so that subtracting it makes no NaN.
NO_PEAK = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)  # for powers of 2 in place of e
# A stored split is its mixed values, its peak and its total, padded to stay aligned.
EXTRA = tl.constexpr(4)
# Positions in a split; more would not stay in registers.
SPLITS = {torch.float16: 64, torch.float32: 32}
MAX_PARTIAL_BYTES = 128 << 20
FOLDED_TOGETHER = 4  # queries in one program of the second kernel


def attend(
    device: Device,
    cache: CudaCache,
    batch: DeviceBatch,
    layer: Attention,
    kv_index: int,
    queries: torch.Tensor,
    dtype: torch.dtype,
    own_sinks: torch.Tensor | None,
    bias_weights: torch.Tensor | None,
) -> torch.Tensor:
    rows, heads, dim = queries.shape
    lanes, capacity = power_of_two(dim, 16), batch.capacity
    # Wider heads go fewer at a time, both in positions and in queries.
    length, run = (max(x * 128 // max(lanes, 128), 16) for x in (SPLITS[queries.dtype], TILE_ROWS))
    ends = LAST_SEEN if layer.has_two_way_runs else None if layer.causal else LAST_POSITIONS
    places = (batch.columns[POSITIONS], ends and batch.columns[ends])
    bias, sinks = layer.distance_bias or layer.bias_basis, layer.sinks
    sinks = sinks if own_sinks is None else own_sinks
    splits = capacity.context // length
    workers = min(2 * device.processors // (capacity.tiles * cache.spec.kv_heads), splits)
    partial_size = rows * heads * splits * (dim + EXTRA.value)
    apart = workers > 1 and 4 * partial_size <= MAX_PARTIAL_BYTES
    partials = device.empty(partial_size if apart else 1, dtype=torch.float32)
    out = device.empty(rows, heads * dim, dtype=dtype)
    sizes = {"HEADS": heads, "DIM": dim, "LANES": lanes, "SPLIT": length}
    sizes |= {"WINDOW": layer.window or 0, "AHEAD": 0 if layer.causal else layer.window or 0}
    sizes["OWN_SINKS"] = own_sinks is not None
    device.launch(
        attend_to_splits,
        (capacity.tiles, heads * TILE_ROWS // run, workers if apart else 1),
        *(queries, cache.data, sinks, bias and bias.values, bias_weights),
        *(batch.columns[TILES], *places),
        *batch.paging(layer),
        *(out, partials, splits, kv_index, *cache.geometry),
        KV_HEADS=cache.spec.kv_heads,
        QUERIES=run,
        SCALE=float(layer.scale),
        CAP=float(layer.softcap or 0),
        BIAS_REACH=bias.reach if bias else 0,
        FUNCTIONS=layer.bias_basis.functions if layer.bias_basis else 0,
        num_warps=8 if dim > (128 if device.architecture == "sm_90" else 64) else 4,
        maxnreg=255,  # without this, ptxas may use only 32 registers and spill the rest
        **sizes,
    )
    if apart:
        grid = (ceil_div(rows * heads, FOLDED_TOGETHER),)
        arguments = (partials, sinks, *places, out, splits, rows)
        device.launch(fold_splits, grid, *arguments, QUERIES=FOLDED_TOGETHER, **sizes)
    return out


@triton.jit
def seen_by(
    positions: tl.tensor,
    span_ends: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    WINDOW: tl.constexpr,
    AHEAD: tl.constexpr,
) -> tl.tuple:
    """Each row's own position, and the first and the last that it sees.

    WINDOW limits the distance back, and AHEAD the distance forward; 0 means no limit. `span_ends`
    is None for causal attention. A row that is not real sees nothing.
    """
    own = tl.load(positions + row, real, -1)
    first, last = tl.maximum(own + 1 - WINDOW, 0) if WINDOW else own * 0, own
    if span_ends is not None:
        last = tl.load(span_ends + row, real, -1)
        if AHEAD:
            last = tl.minimum(last, own + (AHEAD - 1))
    return own, first, last


@triton.jit
def before_any_split(sinks: tl.tensor, head: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """The peak, the total and the mixed values that a fold starts from."""
    peak, total = tl.full(head.shape, NO_PEAK, tl.float32), tl.full(head.shape, 0, tl.float32)
    if sinks is not None:
        peak, total = tl.load(sinks + head) * LOG2_E, total + 1.0
    return peak, total, tl.full((head.shape[0], LANES), 0, tl.float32)


@triton.jit
def fold(
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    own_peak: tl.tensor,
    own_total: tl.tensor,
    own_mixed: tl.tensor,
) -> tl.tuple:
    """Fold a split into the earlier ones.

    An empty split changes no bit: it scales by 1 and adds 0.
    """
    highest = tl.maximum(peak, own_peak)
    old, new = tl.exp2(peak - highest), tl.exp2(own_peak - highest)
    return highest, total * old + own_total * new, mixed * old[:, None] + own_mixed * new[:, None]


@kernel
def attend_to_splits(
    queries: tl.tensor,
    cache: tl.tensor,
    sinks: tl.tensor,
    biases: tl.tensor,
    bias_weights: tl.tensor,
    tiles: tl.tensor,
    positions: tl.tensor,
    span_ends: tl.tensor,
    kv_layers: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    splits: tl.int32,
    kv_index: tl.int32,
    num_kv_layers: tl.int32,
    slot_bits: tl.int32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    SPLIT: tl.constexpr,
    QUERIES: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BIAS_REACH: tl.constexpr,
    FUNCTIONS: tl.constexpr,
    WINDOW: tl.constexpr,
    AHEAD: tl.constexpr,
    OWN_SINKS: tl.constexpr,
) -> None:
    """Attend over splits.

    A tile's queries for one KV head are numbered row by row, and each program takes a run of them.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile, workers = tiles + 2 * tl.program_id(0), tl.num_programs(2)
    first, count = tl.load(tile), tl.load(tile + 1) * GROUP
    runs = tl.num_programs(1) // KV_HEADS
    kv_head, start = tl.program_id(1) // runs, tl.program_id(1) % runs * QUERIES
    if start >= count:
        return
    number, lane = start + tl.arange(0, QUERIES), tl.arange(0, LANES)[None, :]
    row, real, inside = first + number // GROUP, number < count, lane < DIM
    head = kv_head * GROUP + number % GROUP
    query = row.to(tl.int64) * HEADS + head
    at, real_lane = query[:, None] * DIM + lane, real[:, None] & inside
    q = tl.load(queries + at, real_lane, 0.0)
    own, own_first, own_last = seen_by(positions, span_ends, row, real, WINDOW, AHEAD)
    last = tl.max(own_last, 0)
    earliest = tl.min(tl.where(real, own_first, last), 0)
    table, kv_layer = blocks + tl.load(tables + first), tl.load(kv_layers + first) + kv_index
    to_values, slot_mask = (KV_HEADS << slot_bits) * DIM, (1 << slot_bits) - 1

    sink = tl.where(real, query, 0) if OWN_SINKS else head
    peak, total, mixed = before_any_split(sinks, sink, LANES)
    split = earliest // SPLIT + tl.program_id(2)
    while split * SPLIT <= last:
        seen = split * SPLIT + tl.arange(0, SPLIT)
        # Other slots may be freed, or hold NaN, which a weight of 0 would not hide.
        written = (seen >= earliest) & (seen <= last)
        block, slot = tl.load(table + (seen >> slot_bits), written, 0), seen & slot_mask
        place = locate(block, kv_layer, kv_head, slot, num_kv_layers, slot_bits, KV_HEADS)
        keys, readable = cache + place[:, None] * DIM + lane, written[:, None] & inside
        k, v = tl.load(keys, readable, 0.0), tl.load(keys + to_values, readable, 0.0)

        visible = (seen[None, :] >= own_first[:, None]) & (seen[None, :] <= own_last[:, None])
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if FUNCTIONS:
            distance = seen[None, :] - own[:, None] + (BIAS_REACH - 1)
            for nth in range(FUNCTIONS):
                factor = tl.load(bias_weights + query * FUNCTIONS + nth, real, 0.0) * (1 / SCALE)
                function = tl.load(
                    biases + nth * BIAS_REACH + distance, visible & (distance >= 0), 0.0
                )
                scores += factor[:, None] * function
        elif biases is not None:
            bias = biases + (head * (2 * BIAS_REACH + 1) + BIAS_REACH - own)[:, None]
            scores += tl.load(bias + seen[None, :], visible, 0.0) * (1 / SCALE)
        scores = softcap(scores * SCALE, CAP) * LOG2_E if CAP > 0 else scores * (SCALE * LOG2_E)
        # A weight of 0 would not hide a later row's NaN either. It moves from value to score.
        finite = tl.abs(v.to(tl.float32)) < float("inf")
        v = tl.where(finite, v, 0.0)
        scores = tl.where(tl.min(finite.to(tl.int32), 1)[None, :] > 0, scores, float("nan"))
        scores = tl.where(visible, scores, float("-inf"))
        own_peak = tl.maximum(tl.max(scores, 1), NO_PEAK)
        weights = tl.exp2(scores - own_peak[:, None])
        own_total = tl.sum(weights, 1)
        own_mixed = tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        if workers > 1:
            partial = partials + (query * splits + split) * (DIM + EXTRA)
            tl.store(partial[:, None] + lane, own_mixed, real_lane)
            tl.store(partial + DIM, own_peak, real)
            tl.store(partial + DIM + 1, own_total, real)
        else:
            peak, total, mixed = fold(peak, total, mixed, own_peak, own_total, own_mixed)
        split += workers
    if workers == 1:
        put(out + at, mixed * tl.div_rn(1.0, total)[:, None], real_lane)


@kernel
def fold_splits(
    partials: tl.tensor,
    sinks: tl.tensor,
    positions: tl.tensor,
    span_ends: tl.tensor,
    out: tl.tensor,
    splits: tl.int32,
    rows: tl.int32,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    SPLIT: tl.constexpr,
    QUERIES: tl.constexpr,
    WINDOW: tl.constexpr,
    AHEAD: tl.constexpr,
    OWN_SINKS: tl.constexpr,
) -> None:
    query = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    lane = tl.arange(0, LANES)[None, :]
    row = query // HEADS
    _, own_first, own_last = seen_by(positions, span_ends, row, row < rows, WINDOW, AHEAD)
    last = tl.max(own_last, 0)
    sink = tl.where(row < rows, query, 0) if OWN_SINKS else query % HEADS
    peak, total, mixed = before_any_split(sinks, sink, LANES)
    own_start = own_first // SPLIT
    start = tl.min(tl.where(own_last >= 0, own_start, tl.max(own_start, 0)), 0)
    while start * SPLIT <= last:
        for ahead in tl.static_range(4):  # unrolled, so that the loads overlap
            stored = (start + ahead >= own_start) & ((start + ahead) * SPLIT <= own_last)
            partial = partials + (query * splits + start + ahead) * (DIM + EXTRA)
            own_mixed = tl.load(partial[:, None] + lane, stored[:, None] & (lane < DIM), 0.0)
            own_peak = tl.load(partial + DIM, stored, NO_PEAK)
            own_total = tl.load(partial + DIM + 1, stored, 0.0)
            peak, total, mixed = fold(peak, total, mixed, own_peak, own_total, own_mixed)
        start += 4
    real = (own_last[:, None] >= 0) & (lane < DIM)
    put(out + query[:, None] * DIM + lane, mixed * tl.div_rn(1.0, total)[:, None], real)
