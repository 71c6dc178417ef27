"""A sequence's history and cache as plain arrays: swapped out, or handed to another engine."""

from dataclasses import dataclass

import numpy as np

from ...backends.base import Cache
from ...backends.ops import Array
from ...scheduling.sequence import Sequence


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    fingerprint: str
    block_size: int
    tokens: Array  # of the computed positions
    depths: Array
    contents: tuple[Array, ...]  # its blocks in each cache group

    @property
    def bytes(self) -> int:
        return sum(blocks.nbytes for blocks in self.contents)


class SnapshotStore:
    """The scheduler's `SwapStore`. `capacity` bounds what preemption may save."""

    def __init__(
        self, caches: list[Cache], block_size: int, fingerprint: str, capacity: float
    ) -> None:
        self._caches, self._block_size = caches, block_size
        self._block_bytes = sum(cache.spec.block_bytes for cache in caches)
        self._fingerprint, self._capacity = fingerprint, capacity
        self.snapshots: dict[Sequence, Snapshot] = {}
        self.bytes = 0

    def take(self, seq: Sequence) -> Snapshot:
        return Snapshot(
            fingerprint=self._fingerprint,
            block_size=self._block_size,
            tokens=np.array(seq.tokens[: seq.computed]),
            depths=np.array(seq.depths[: seq.computed]),
            contents=tuple(cache.read(self._blocks_of(seq)) for cache in self._caches),
        )

    def check(self, seq: Sequence, snapshot: Snapshot) -> None:
        """Refuse a snapshot unless this engine would have computed the same for `seq`."""
        own = {"fingerprint": self._fingerprint, "block_size": self._block_size}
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
        self.bytes += snapshot.bytes

    def save(self, seq: Sequence) -> None:
        size = len(self._blocks_of(seq)) * self._block_bytes
        if size and self.bytes + size <= self._capacity:
            self.put(seq, self.take(seq))

    def length(self, seq: Sequence) -> int:
        return len(self.snapshots[seq].tokens) if seq in self.snapshots else 0

    def restore(self, seq: Sequence) -> None:
        hit = seq.computed // self._block_size
        for cache, blocks in zip(self._caches, self.snapshots[seq].contents, strict=True):
            if hit < len(blocks):
                cache.write(seq.blocks[hit : len(blocks)], blocks[hit:])
        self.drop(seq)

    def drop(self, seq: Sequence) -> None:
        if snapshot := self.snapshots.pop(seq, None):
            self.bytes -= snapshot.bytes

    def _blocks_of(self, seq: Sequence) -> list[int]:
        return seq.blocks[: -(-seq.computed // self._block_size)].tolist()
