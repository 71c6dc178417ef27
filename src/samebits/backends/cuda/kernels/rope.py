"""RoPE, fused with the per-head norms before it and the cache write after it."""

from typing import Any

import torch
import triton.language as tl

from ...batch import rotations
from ...ops import Attention
from ..cache import CudaCache, locate
from ..runtime.device import Device
from ..runtime.jit import ceil_div, kernel, power_of_two, put
from ..runtime.layout import DeviceBatch
from .rowwise import ELEMENTS, inverse_rms


def rotate_and_cache(
    device: Device,
    cache: CudaCache,
    batch: DeviceBatch,
    layer: Attention,
    kv_index: int,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
) -> torch.Tensor:
    """Returns the queries, as [row, head, dim] in the cache's type."""
    assert layer.rope
    rows, heads, spec = len(q), layer.heads, cache.spec
    queries = device.empty(rows, heads, spec.head_dim, dtype=cache.data.dtype)
    lanes = power_of_two(spec.head_dim // 2)
    together = max(ELEMENTS // 2 // lanes, 1)
    norms: tuple[Any, ...] = (None, None, 0.0, 0.0)
    if (q_norm := layer.q_norm) and (k_norm := layer.k_norm):
        norms = (q_norm.weight, k_norm.weight, float(q_norm.eps), float(k_norm.eps))
    device.launch(
        rotate,
        (ceil_div(rows * (heads + 2 * spec.kv_heads), together),),
        *(q, k, v, batch.columns[rotations(layer.rope)], *norms, queries, cache.data),
        *(*batch.paging(layer), rows, kv_index, *cache.geometry),
        Q_STRIDE=q.stride(0),
        K_STRIDE=k.stride(0),
        V_STRIDE=v.stride(0),
        HEADS=heads,
        KV_HEADS=spec.kv_heads,
        DIM=spec.head_dim,
        LANES=lanes,
        VECTORS=together,
    )
    return queries


@kernel
def rotate(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cos_sin: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    q_eps: tl.float32,
    k_eps: tl.float32,
    queries: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    kv_layers: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    rows: tl.int32,
    kv_index: tl.int32,
    num_kv_layers: tl.int32,
    slot_bits: tl.int32,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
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

    of_q = q + row * Q_STRIDE + head * DIM
    of_k = k + row * K_STRIDE + (head - HEADS) * DIM
    of_v = v + row * V_STRIDE + (head - HEADS - KV_HEADS) * DIM
    source = tl.where(is_query, of_q, tl.where(is_value, of_v, of_k)) + lane
    low = tl.load(source, real, 0.0).to(tl.float32)
    high = tl.load(source + HALF, real, 0.0).to(tl.float32)
    a, b = low, high
    if q_norm is not None:
        scale = inverse_rms(a * a + b * b, tl.where(is_query, q_eps, k_eps), DIM)
        weight, inside = tl.where(is_query, q_norm, k_norm) + lane, lane < HALF
        a = a * scale * tl.load(weight, inside)
        b = b * scale * tl.load(weight + HALF, inside)
    angles = cos_sin + row * DIM + lane
    cos, sin = tl.load(angles, real, 0.0), tl.load(angles + HALF, real, 0.0)
    low = tl.where(is_value, low, a * cos - b * sin)
    high = tl.where(is_value, high, b * cos + a * sin)

    query = queries + (row * HEADS + head) * DIM + lane
    put(query, low, real & is_query)
    put(query + HALF, high, real & is_query)

    table = blocks + tl.load(tables + row, real_row, 0)
    block = tl.load(table + (position >> slot_bits), real_row, 0)
    kv_layer = tl.load(kv_layers + row, real_row, 0) + kv_index
    slot = position & ((1 << slot_bits) - 1)
    place = locate(block, kv_layer, head - HEADS, slot, num_kv_layers, slot_bits, KV_HEADS)
    cached, is_cached = cache + place * DIM + lane, real & (head >= HEADS)
    put(cached, low, is_cached)
    put(cached + HALF, high, is_cached)
