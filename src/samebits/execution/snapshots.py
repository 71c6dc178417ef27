"""A sequence's history and cache as plain arrays, and the bounded store that swapping uses."""

from dataclasses import dataclass

import numpy as np

from ..backends.base import Array, Cache, CacheSpec
from ..scheduling.sequence import Sequence


@dataclass(frozen=True)
class Snapshot:
    tokens: Array  # of the computed positions
    depths: Array
    blocks: Array


class SnapshotStore:
    """The scheduler's `SwapStore`."""

    def __init__(self, cache: Cache, spec: CacheSpec, capacity: float) -> None:
        self._cache, self._spec, self._capacity = cache, spec, capacity
        self.snapshots: dict[Sequence, Snapshot] = {}
        self.bytes = 0

    def save(self, seq: Sequence) -> None:
        blocks = seq.blocks[: -(-seq.computed // self._spec.block_size)]
        size = len(blocks) * self._spec.block_bytes
        if blocks and self.bytes + size <= self._capacity:
            history = (np.array(part[: seq.computed]) for part in (seq.tokens, seq.depths))
            self.snapshots[seq] = Snapshot(next(history), next(history), self._cache.read(blocks))
            self.bytes += size

    def length(self, seq: Sequence) -> int:
        return len(self.snapshots[seq].tokens) if seq in self.snapshots else 0

    def restore(self, seq: Sequence) -> None:
        contents, hit = self.snapshots[seq].blocks, seq.computed // self._spec.block_size
        self._cache.write(seq.blocks[hit : len(contents)], contents[hit:])
        self.drop(seq)

    def drop(self, seq: Sequence) -> None:
        if snapshot := self.snapshots.pop(seq, None):
            self.bytes -= len(snapshot.blocks) * self._spec.block_bytes
