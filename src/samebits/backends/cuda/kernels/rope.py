"""RoPE, fused with the per-head norms before it and the cache write after it."""

import torch
import triton.language as tl

from ..cache import CudaCache, locate
from ..runtime.device import Device
from ..runtime.jit import ceil_div, kernel, power_of_two, put
from ..runtime.layout import DeviceBatch
from .rowwise import ELEMENTS, inverse_rms


def rotate_and_cache(
    device: Device,
    cache: CudaCache,
    batch: DeviceBatch,
    qkv: torch.Tensor,
    layer: int,
    heads: int,
    qk_norm: tuple[torch.Tensor, torch.Tensor] | None,
    eps: float,
) -> torch.Tensor:
    """Returns the queries, as [row, head, dim] in the cache's type."""
    rows, spec = len(qkv), cache.spec
    queries = device.empty(rows, heads, spec.head_dim, dtype=cache.data.dtype)
    lanes = power_of_two(spec.head_dim // 2)
    together = max(ELEMENTS // 2 // lanes, 1)
    device.launch(
        rotate,
        (ceil_div(rows * (heads + 2 * spec.kv_heads), together),),
        *(qkv, batch.rotations, *(qk_norm or (None, None)), float(eps), queries, cache.data),
        *(batch.positions, batch.planes, batch.tables, batch.blocks, rows, layer, *cache.geometry),
        HEADS=heads,
        KV_HEADS=spec.kv_heads,
        DIM=spec.head_dim,
        LANES=lanes,
        VECTORS=together,
    )
    return queries


@kernel
def rotate(
    qkv: tl.tensor,
    rotations: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    eps: tl.float32,
    queries: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    planes: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    rows: tl.int32,
    layer: tl.int32,
    num_planes: tl.int32,
    slot_bits: tl.int32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """A vector is one query, key or value head of one row, and is held as its two halves."""
    HALF: tl.constexpr = DIM // 2
    vector = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS))[:, None]
    row, head = (vector // (HEADS + 2 * KV_HEADS)).to(tl.int64), vector % (HEADS + 2 * KV_HEADS)
    lane = tl.arange(0, LANES)[None, :]
    position = tl.load(positions + row, row < rows, -1)
    real_row, is_query, is_value = position >= 0, head < HEADS, head >= HEADS + KV_HEADS
    real = real_row & (lane < HALF)

    source = qkv + vector.to(tl.int64) * DIM + lane
    low = tl.load(source, real, 0.0).to(tl.float32)
    high = tl.load(source + HALF, real, 0.0).to(tl.float32)
    a, b = low, high
    if q_norm is not None:
        scale = inverse_rms(a * a + b * b, eps, DIM)
        q, k, inside = q_norm + lane, k_norm + lane, lane < HALF
        a = a * scale * tl.where(is_query, tl.load(q, inside), tl.load(k, inside))
        b = b * scale * tl.where(is_query, tl.load(q + HALF, inside), tl.load(k + HALF, inside))
    angles = rotations + row * DIM + lane
    cos, sin = tl.load(angles, real, 0.0), tl.load(angles + HALF, real, 0.0)
    low = tl.where(is_value, low, a * cos - b * sin)
    high = tl.where(is_value, high, b * cos + a * sin)

    query = queries + (row * HEADS + head) * DIM + lane
    put(query, low, real & is_query)
    put(query + HALF, high, real & is_query)

    table = blocks + tl.load(tables + row, real_row, 0)
    block = tl.load(table + (position >> slot_bits), real_row, 0)
    plane, slot = tl.load(planes + row, real_row, 0) + layer, position & ((1 << slot_bits) - 1)
    place = locate(block, plane, head - HEADS, slot, num_planes, slot_bits, KV_HEADS)
    cached, is_cached = cache + place * DIM + lane, real & (head >= HEADS)
    put(cached, low, is_cached)
    put(cached + HALF, high, is_cached)
