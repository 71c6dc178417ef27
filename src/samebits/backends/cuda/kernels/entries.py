"""The cache of entries: writing it, pooling from it, and finding an entry in it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...batch import POSITIONS
from ...entries import Entries, PositionPool
from ..cache import CudaCache
from ..runtime.device import Device
from ..runtime.jit import kernel, put
from ..runtime.layout import DeviceBatch
from .rowwise import ELEMENTS, by_rows, own_elements


class Paged(NamedTuple):
    """One layer's entries, and the columns that find them."""

    data: torch.Tensor
    kv_layers: torch.Tensor
    tables: torch.Tensor
    blocks: torch.Tensor
    layout: torch.Tensor  # int32: the layer's index, the cache's KV layers, slot bits and slots


def write(
    device: Device,
    batch: DeviceBatch,
    cache: CudaCache,
    kv_index: int,
    x: torch.Tensor,
    spec: Entries,
) -> Paged:
    kv_layers, tables, blocks = batch.paging(spec)
    paged = Paged(cache.data, kv_layers, tables, blocks, cache.layout(kv_index))
    sizes = {"HEADS": spec.heads, "EVERY": spec.every}
    by_rows(
        device, write_entries, x, ELEMENTS, paged, batch.columns[POSITIONS], x.stride(0), **sizes
    )
    return paged


def pool(device: Device, batch: DeviceBatch, paged: Paged, layer: PositionPool) -> torch.Tensor:
    out = device.empty(batch.capacity.rows, layer.width, dtype=torch.float32)
    sizes = {"EVERY": layer.every, "SPAN": layer.rows.window, "CACHED": layer.rows.width}
    by_rows(device, pool_rows, out, 256, paged, batch.columns[POSITIONS], layer.gate_bias, **sizes)
    return out


@triton.jit
def find(
    paged: Paged,
    row: tl.tensor,
    head: tl.tensor,
    position: tl.tensor,
    exists: tl.tensor,
    HEADS: tl.constexpr,
    EVERY: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """A pointer to the entry that this position of a row's sequence writes."""
    slot_bits, table = tl.load(paged.layout + 2), paged.blocks + tl.load(paged.tables + row)
    block = tl.load(table + (position >> slot_bits), exists, 0).to(tl.int64)
    kv_layer = block * tl.load(paged.layout + 1) + tl.load(paged.kv_layers + row)
    cached_head = (kv_layer + tl.load(paged.layout)) * HEADS + head
    slot = (position & ((1 << slot_bits) - 1)) // EVERY
    return paged.data + (cached_head * tl.load(paged.layout + 3) + slot) * DIM


@kernel
def write_entries(
    paged: Paged,
    positions: tl.tensor,
    x_stride: tl.int32,
    x: tl.tensor,
    rows: tl.int32,
    HEADS: tl.constexpr,
    EVERY: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    DIM: tl.constexpr = WIDTH // HEADS
    row, lane, real = own_elements(rows, WIDTH, LANES, ROWS)
    position = tl.load(positions + row, row < rows, -1)
    writes = (position >= 0) & ((position + 1) % EVERY == 0)
    entry = find(paged, tl.minimum(row, rows - 1), lane // DIM, position, writes, HEADS, EVERY, DIM)
    values = tl.load(x + row * x_stride + lane, real, 0.0).to(tl.float32)
    put(entry + lane % DIM, values, real & writes)


@kernel
def pool_rows(
    paged: Paged,
    positions: tl.tensor,
    gate_bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    EVERY: tl.constexpr,
    SPAN: tl.constexpr,
    CACHED: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Average each pool that ends here, with a running softmax in order of position."""
    GATES: tl.constexpr = SPAN // EVERY * WIDTH
    row, lane, real = own_elements(rows, WIDTH, LANES, ROWS)
    end = tl.load(positions + row, row < rows, -1) + 1
    ends_pool = (end > 0) & (end % EVERY == 0)
    peak = tl.full((ROWS, LANES), -1e30, tl.float32)
    total, sums = tl.full((ROWS, LANES), 0, tl.float32), tl.full((ROWS, LANES), 0, tl.float32)
    for place in range(SPAN):
        position, column = end - SPAN + place, place // EVERY * WIDTH + lane
        exists = ends_pool & (position >= 0)
        cached = find(paged, tl.minimum(row, rows - 1), 0, position, exists, 1, 1, CACHED) + column
        gate = tl.full((ROWS, LANES), 0, tl.float32)
        if gate_bias is not None:
            gate = tl.load(cached + GATES, real & exists, 0.0)
            gate += tl.load(gate_bias + place % EVERY * GATES + column, lane < WIDTH, 0.0)
        gate = tl.where(exists, gate, float("-inf"))
        highest = tl.maximum(peak, gate)
        old, new = tl.exp(peak - highest), tl.exp(gate - highest)
        sums = sums * old + tl.load(cached, real & exists, 0.0) * new
        peak, total = highest, total * old + new
    tl.store(out + row * WIDTH + lane, tl.div_rn(sums, tl.where(ends_pool, total, 1.0)), real)
