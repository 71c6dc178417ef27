"""RoPE: alone, or with the per-head norms before it and the cache write after it."""

import numpy as np

from ...specs import Array, Attention
from ..runtime.simd import Ptr, cast_like, load, splat, store
from ..runtime.threads import share
from .attention import BLOCK_SIZE, DIM, HEADS, KV_HEADS, KV_INDEX, NUM_BLOCKS
from .attention_sums import slot_of
from .cache_scales import narrow, width_of
from .rowwise import inverse_rms

QUERY, KEY, VALUE = range(3)
# The entries of `settings` that follow each part's epsilon, which is -1 if it has no norm.
SCALE, ROTARY_DIM, PARTS = range(3, 6)


def head_settings(layer: Attention) -> list[Array]:
    """The kernel's `settings` array, and the three norms' weights."""
    norms = (layer.q_norm, layer.k_norm, layer.v_norm)
    epsilons = [norm.eps if norm else -1 for norm in norms]
    rotary_dim, parts = layer.rope.dim if layer.rope else 0, 1 if layer.kv_source else 3
    settings = np.array([*epsilons, layer.scale, rotary_dim, parts], np.float32)
    return [settings, *(norm.weight if norm else settings for norm in norms)]


def rotate(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    rotations: Ptr,
    half: int,
    heads: int,
    dim: int,
    first_turned: int,
    interleaved: int,
    direction: Ptr,
    x: Ptr,
    x_stride: int,
    out: Ptr,
    stride: int,
) -> None:
    step, gap = (2, 1) if interleaved else (1, half)
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        source, target = x + row * x_stride, out + row * stride
        for i in range(0, heads * dim, 16):
            store(target + i, load(source + i))
        for pair in range(half):
            cos = rotations[row * 2 * half + pair]
            sin = rotations[(row * 2 + 1) * half + pair] * direction[0]
            for at in range(first_turned + pair * step, heads * dim, dim):
                low, high = source[at], source[at + gap]
                target[at], target[at + gap] = low * cos - high * sin, high * cos + low * sin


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
    settings: Ptr,
    q_norm: Ptr,
    k_norm: Ptr,
    v_norm: Ptr,
    queries: Ptr,
    stride: int,
) -> None:
    heads, kv_heads, dim = layout[HEADS], layout[KV_HEADS], layout[DIM]
    num_blocks, block_size = layout[NUM_BLOCKS], layout[BLOCK_SIZE]
    lanes, half, scale = min(block_size, 16), int(settings[ROTARY_DIM]) // 2, settings[SCALE]
    normed, turned = scratch, scratch + (dim + 16)
    stored, width = cast_like(scratch + 2 * (dim + 16), keys), width_of(keys, dim)
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        cos, sin = rotations + row * 2 * half, rotations + (row * 2 + 1) * half
        slot = slot_of(blocks + tables[row], block_size, positions[row])
        inputs = (q + row * q_stride, k + row * k_stride, v + row * v_stride)
        for part in range(int(settings[PARTS])):
            for head in range(heads if part == QUERY else kv_heads):
                x = inputs[part] + head * dim
                if settings[part] >= 0:
                    weight, by = (q_norm, k_norm, v_norm)[part], inverse_rms(x, dim, settings[part])
                    for i in range(0, dim, 16):
                        store(normed + i, load(x + i) * splat(by) * load(weight + i))
                    x = normed
                if part != VALUE:
                    for i in range(half):
                        turned[i] = x[i] * cos[i] - x[half + i] * sin[i]
                    for i in range(half):
                        turned[half + i] = x[half + i] * cos[i] + x[i] * sin[i]
                    for i in range(2 * half, dim, 16):
                        store(turned + i, load(x + i))
                    x = turned
                if part == QUERY:
                    for i in range(0, dim, 16):  # the next head overwrites what spills
                        store(queries + (row * stride + head * dim + i), load(x + i) * splat(scale))
                    continue
                narrow(x, dim, stored)
                cached_head = (kv_layers[row] + layout[KV_INDEX]) * kv_heads + head
                place = cached_head * num_blocks * block_size + slot
                if part == KEY:
                    key = keys + ((place - slot % lanes) * width + slot % lanes)
                    for i in range(width):
                        key[i * lanes] = stored[i]
                else:
                    for i in range(width):
                        values[place * width + i] = stored[i]
