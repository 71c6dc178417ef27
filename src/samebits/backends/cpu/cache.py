"""The paged KV cache in host memory."""

from collections import abc

import numpy as np

from ..base import CacheSpec
from ..specs import Array
from .runtime.memory import allocate


class CpuCache:
    """Keys and values, each as [KV layer, head, block, block_size * width].

    Within a block, values are [slot, dim]. Keys are transposed in runs of `lanes` slots, as [run,
    dim, slot], so that one vector holds the same dimension of neighbouring positions. A cache of
    entries has only the values' array.
    """

    def __init__(self, spec: CacheSpec, num_blocks: int) -> None:
        self.spec, self.num_blocks = spec, num_blocks
        self.lanes = min(spec.block_size, 16)
        shape = (spec.kv_layers, spec.kv_heads, num_blocks, spec.slots * spec.width)
        # On small pages, so that memory is taken only as blocks are used.
        self.parts = [allocate(shape, spec.dtype) for _ in range(spec.parts)]
        self.keys, self.values = self.parts[0], self.parts[-1]

    def read(self, blocks: abc.Sequence[int]) -> Array:
        return np.moveaxis(np.stack([part[:, :, list(blocks)] for part in self.parts]), 3, 0)

    def write(self, blocks: abc.Sequence[int], contents: Array) -> None:
        for part, saved in zip(self.parts, np.moveaxis(contents, 0, 3), strict=True):
            part[:, :, list(blocks)] = saved

    def copy_layers(self, block: int, slot: int, source: range, targets: range) -> None:
        dim, (run, lane) = self.spec.width, divmod(slot, self.lanes)
        start = run * dim * self.lanes
        key = self.keys[:, :, block, start + lane : start + dim * self.lanes : self.lanes]
        value = self.values[:, :, block, slot * dim : (slot + 1) * dim]
        for first in targets[:: len(source)]:
            for token in (key, value):
                token[first : first + len(source)] = token[source.start : source.stop]
