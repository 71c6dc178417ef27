"""The paged KV cache in device memory."""

from collections import abc

import numpy as np
import torch
import triton
import triton.language as tl

from ..base import CacheSpec
from ..specs import Array
from .runtime.jit import kernel, power_of_two
from .runtime.memory import Memory
from .runtime.queue import TYPES, Queue


class CudaCache:
    """Keys and values in one tensor: [block, KV layer, head, slot, dim], with the key heads before
    the value heads. A cache of entries has just one vector for each head.
    """

    def __init__(self, queue: Queue, spec: CacheSpec, num_blocks: int) -> None:
        self.spec, self._queue = spec, queue
        shape = (num_blocks, spec.kv_layers, spec.parts * spec.kv_heads, spec.slots, spec.head_dim)
        self._memory = Memory(queue.device, *shape, dtype=TYPES[spec.dtype])
        # Given to kernels at run time, so that every block size runs the same binary.
        self.geometry = (spec.kv_layers, spec.block_size.bit_length() - 1)
        self._copies: list[tuple[int, ...]] = []
        if spec.entry_every:
            layouts = [(kv_index, *self.geometry, spec.slots) for kv_index in range(spec.kv_layers)]
            self._layouts = queue.device.move(np.array(layouts, np.int32))

    @property
    def data(self) -> torch.Tensor:
        return self._memory.data

    def layout(self, kv_index: int) -> torch.Tensor:
        """The numbers that locate one layer's entries, on the device."""
        return self._layouts[kv_index]

    def free(self) -> None:
        self._memory.free()

    @torch.inference_mode(False)
    def read(self, blocks: abc.Sequence[int]) -> Array:
        """Copy blocks to pinned host memory. Copying one block at a time needs no device memory."""
        saved = self._queue.device.pinned(len(blocks), *self.data.shape[1:], dtype=self.data.dtype)

        def save() -> None:
            for target, block in zip(saved, blocks, strict=True):
                target.copy_(self.data[block], non_blocking=True)

        self._queue.add(save)
        self._queue.run()
        return saved.numpy()

    def write(self, blocks: abc.Sequence[int], contents: Array) -> None:
        saved = torch.from_numpy(np.require(contents, requirements=["C", "W"]))

        def restore() -> None:
            for source, block in zip(saved, blocks, strict=True):
                self.data[block].copy_(source, non_blocking=True)

        self._queue.add(restore)
        self._queue.run()

    def copy_layers(self, block: int, slot: int, source: range, targets: range) -> None:
        """Queue a copy of one token's KV layers.

        Tokens that exit in the same pass share a launch.
        """
        last = self._queue.deferred[-1] if self._queue.deferred else None
        if not (last and last.work == self._copy):
            self._copies = []
            self._queue.add(self._copy, self._copies)
        self._copies.append((block, slot, source.start, len(source), targets.start, len(targets)))

    def _copy(self, copies: torch.Tensor) -> None:
        spec = self.spec
        self._queue.device.launch(
            repeat_layers,
            (len(copies) // 6, spec.kv_layers),
            *(self.data, copies, *self.geometry),
            KV_HEADS=spec.kv_heads,
            DIM=spec.head_dim,
            HEAD_LANES=power_of_two(2 * spec.kv_heads),
            LANES=power_of_two(spec.head_dim),
        )


@triton.jit
def locate(
    block: tl.tensor,
    kv_layer: tl.tensor,
    head: tl.tensor,
    slot: tl.tensor,
    num_kv_layers: tl.tensor,
    slot_bits: tl.tensor,
    KV_HEADS: tl.constexpr,
) -> tl.tensor:
    """The index of a head's vector. It has 64 bits, as a cache may pass 2**31 elements."""
    return (
        ((block.to(tl.int64) * num_kv_layers + kv_layer) * (2 * KV_HEADS) + head) << slot_bits
    ) + slot


@kernel
def repeat_layers(
    cache: tl.tensor,
    copies: tl.tensor,
    num_kv_layers: tl.int32,
    slot_bits: tl.int32,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Copy KV layers. Each program fills one target KV layer of one token."""
    copy, nth = copies + 6 * tl.program_id(0), tl.program_id(1)
    if nth < tl.load(copy + 5):
        block, slot = tl.load(copy), tl.load(copy + 1)
        source, target = tl.load(copy + 2) + nth % tl.load(copy + 3), tl.load(copy + 4) + nth
        head, lane = tl.arange(0, HEAD_LANES)[:, None], tl.arange(0, LANES)[None, :]
        real = (head < 2 * KV_HEADS) & (lane < DIM)
        old = locate(block, source, head, slot, num_kv_layers, slot_bits, KV_HEADS)
        new = locate(block, target, head, slot, num_kv_layers, slot_bits, KV_HEADS)
        tl.store(cache + new * DIM + lane, tl.load(cache + old * DIM + lane, real), real)
