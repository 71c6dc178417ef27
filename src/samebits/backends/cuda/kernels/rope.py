"""RoPE, fused with the per-head norms before it and the cache write after it."""

from typing import Any

import torch
import triton
import triton.language as tl

from ....util.integers import ceil_div
from ...batch import POSITIONS, rotations
from ...specs import Attention
from ..cache import CudaCache, locate
from ..runtime.device import Device
from ..runtime.jit import kernel, power_of_two, put
from ..runtime.layout import DeviceBatch
from .rowwise import ELEMENTS, inverse_root, mean_of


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
    """Rotate and cache, and return the queries as [row, head, dim] in the cache's type.

    A layer with a `kv_source` reads no keys or values, but runs the same binary as a layer that has
    its own, as it does in a policy.
    """
    rows, source = len(q), layer.kv_source or layer
    queries = device.empty(rows, layer.heads, layer.head_dim, dtype=cache.data.dtype)
    heads = layer.heads + (0 if layer.kv_source else 2 * layer.kv_heads)
    lanes = power_of_two(layer.head_dim)
    together = max(ELEMENTS // lanes, 1)
    norms: list[Any] = []
    for norm in (layer.q_norm, source.k_norm, source.v_norm):
        norms += (norm.weight, float(norm.eps)) if norm else (None, 0.0)
    device.launch(
        rotate,
        (ceil_div(rows * heads, together),),
        *(q, q.stride(0), k, k.stride(0), v, v.stride(0), *norms),
        batch.columns[rotations(layer.rope)] if layer.rope else None,
        *(queries, cache.data, batch.columns[POSITIONS], *batch.paging(layer)),
        *(rows, heads, kv_index, *cache.geometry),
        HEADS=layer.heads,
        KV_HEADS=layer.kv_heads,
        DIM=layer.head_dim,
        HALF=layer.rope.dim // 2 if layer.rope else 0,
        LANES=lanes,
        VECTORS=together,
    )
    return queries


@triton.jit
def _norm_where(
    applies: tl.tensor,
    values: tl.tensor,
    mean_square: tl.tensor,
    weights: tl.tensor,
    eps: tl.tensor,
    lane: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    if weights is not None:
        normed = values * inverse_root(mean_square + eps) * tl.load(weights + lane, lane < DIM, 0.0)
        values = tl.where(applies, normed, values)
    return values


@kernel
def rotate(
    q: tl.tensor,
    q_stride: tl.int32,
    k: tl.tensor,
    k_stride: tl.int32,
    v: tl.tensor,
    v_stride: tl.int32,
    q_norm: tl.tensor,
    q_eps: tl.float32,
    k_norm: tl.tensor,
    k_eps: tl.float32,
    v_norm: tl.tensor,
    v_eps: tl.float32,
    cos_sin: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    kv_layers: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    rows: tl.int32,
    all_heads: tl.int32,
    kv_index: tl.int32,
    num_kv_layers: tl.int32,
    slot_bits: tl.int32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    LANES: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """Rotate vectors, each of which is one query, key or value head of one row.

    The first 2 * HALF lanes are rotated.
    """
    vector = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS))[:, None]
    row, head = (vector // all_heads).to(tl.int64), vector % all_heads
    lane = tl.arange(0, LANES)[None, :]
    position = tl.load(positions + row, row < rows, -1)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    is_key, real_row = ~is_query & ~is_value, position >= 0
    real = real_row & (lane < DIM)

    of_q = q + row * q_stride + head * DIM
    of_k = k + row * k_stride + (head - HEADS) * DIM
    of_v = v + row * v_stride + (head - HEADS - KV_HEADS) * DIM
    source = tl.where(is_query, of_q, tl.where(is_value, of_v, of_k))
    values = tl.load(source + lane, real, 0.0).to(tl.float32)
    mean_square = mean_of(values * values, DIM)
    values = _norm_where(is_query, values, mean_square, q_norm, q_eps, lane, DIM)
    values = _norm_where(is_key, values, mean_square, k_norm, k_eps, lane, DIM)
    values = _norm_where(is_value, values, mean_square, v_norm, v_eps, lane, DIM)
    if cos_sin is not None:
        turns, other = real_row & ~is_value & (lane < 2 * HALF), (lane + HALF) % (2 * HALF)
        partners = tl.load(source + other, turns, 0.0).to(tl.float32)
        partners = _norm_where(is_query, partners, mean_square, q_norm, q_eps, other, DIM)
        partners = _norm_where(is_key, partners, mean_square, k_norm, k_eps, other, DIM)
        angles = cos_sin + row * (2 * HALF) + lane % HALF
        cos, sin = tl.load(angles, turns, 0.0), tl.load(angles + HALF, turns, 0.0)
        values = tl.where(turns, values * cos + partners * tl.where(lane < HALF, -sin, sin), values)

    put(queries + (row * HEADS + head) * DIM + lane, values, real & is_query)
    table = blocks + tl.load(tables + row, real_row, 0)
    block = tl.load(table + (position >> slot_bits), real_row, 0)
    kv_layer = tl.load(kv_layers + row, real_row, 0) + kv_index
    slot = position & ((1 << slot_bits) - 1)
    place = locate(block, kv_layer, head - HEADS, slot, num_kv_layers, slot_bits, KV_HEADS)
    put(cache + place * DIM + lane, values, real & ~is_query)
