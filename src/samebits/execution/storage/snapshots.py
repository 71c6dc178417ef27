"""A sequence's history and cache as plain arrays: swapped out, or handed to another engine."""

from dataclasses import dataclass

import numpy as np

from ...backends.base import Array, Cache, CacheSpec
from ...scheduling.sequence import Sequence


@dataclass(frozen=True)
class Snapshot:
    fingerprint: str
    block_size: int
    tokens: Array  # of the computed positions
    depths: Array
    blocks: Array  # with every plane


class SnapshotStore:
    """The scheduler's `SwapStore`. `capacity` bounds what preemption may save."""

    def __init__(self, cache: Cache, spec: CacheSpec, fingerprint: str, capacity: float) -> None:
        self._cache, self._spec = cache, spec
        self._fingerprint, self._capacity = fingerprint, capacity
        self.snapshots: dict[Sequence, Snapshot] = {}
        self.bytes = 0

    def take(self, seq: Sequence) -> Snapshot:
        tokens, depths = (np.array(part[: seq.computed]) for part in (seq.tokens, seq.depths))
        blocks = self._cache.read(self._blocks_of(seq))
        return Snapshot(self._fingerprint, self._spec.block_size, tokens, depths, blocks)

    def check(self, seq: Sequence, snapshot: Snapshot) -> None:
        """Refuse a snapshot unless this engine would have computed the same for `seq`."""
        own = {"fingerprint": self._fingerprint, "block_size": self._spec.block_size}
        for name, value in own.items():
            if (given := getattr(snapshot, name)) != value:
                raise ValueError(f"the snapshot's {name} is {given}, but this engine's is {value}")
        count = len(snapshot.tokens)
        if not (
            count < len(seq.tokens)
            and np.array_equal(snapshot.tokens, seq.tokens[:count])
            and np.array_equal(snapshot.depths, seq.depths[:count])
        ):
            raise ValueError("the snapshot is not of this request's earlier tokens and depths")

    def put(self, seq: Sequence, snapshot: Snapshot) -> None:
        """The sequence will start from it when it is admitted."""
        self.snapshots[seq] = snapshot
        self.bytes += len(snapshot.blocks) * self._spec.block_bytes

    def save(self, seq: Sequence) -> None:
        size = len(self._blocks_of(seq)) * self._spec.block_bytes
        if size and self.bytes + size <= self._capacity:
            self.put(seq, self.take(seq))

    def length(self, seq: Sequence) -> int:
        return len(self.snapshots[seq].tokens) if seq in self.snapshots else 0

    def restore(self, seq: Sequence) -> None:
        contents, hit = self.snapshots[seq].blocks, seq.computed // self._spec.block_size
        if hit < len(contents):
            self._cache.write(seq.blocks[hit : len(contents)], contents[hit:])
        self.drop(seq)

    def drop(self, seq: Sequence) -> None:
        if snapshot := self.snapshots.pop(seq, None):
            self.bytes -= len(snapshot.blocks) * self._spec.block_bytes

    def _blocks_of(self, seq: Sequence) -> list[int]:
        return seq.blocks[: -(-seq.computed // self._spec.block_size)].tolist()
