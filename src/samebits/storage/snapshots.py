"""A sequence's history and cache as plain arrays: swapped out, or handed to another engine."""

from dataclasses import dataclass, field

import numpy as np

from ..backends.base import Cache
from ..backends.specs import Array
from ..execution.caches import DeviceCaches
from ..execution.drafting.head_cache import HeadCache
from ..scheduling.cache.kinds import SLID_OUT
from ..scheduling.sequence import Sequence, tile_digests
from ..util.integers import ceil_div


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    fingerprint: str
    block_size: int
    tokens: Array  # the tokens of the computed positions
    depths: Array
    contents: tuple[Array, ...]  # for each cache, the blocks that the next position reads
    state: Array | None = None  # the recurrent layers' state
    tiles: dict[int, bytes] = field(default_factory=dict)  # image tiles' digests, by position
    heads: dict[str, Array] = field(default_factory=dict)  # a draft head's blocks, by its identity

    @property
    def bytes(self) -> int:
        parts = (*self.contents, self.state, *self.heads.values())
        return sum(part.nbytes for part in parts if part is not None)


class SnapshotStore:
    """The scheduler's `SwapStore`. `capacity` bounds what preemption may save."""

    def __init__(
        self, caches: DeviceCaches, head: HeadCache | None, block_size: int, capacity: float
    ) -> None:
        self._head = head
        self._caches, self._block_size, self._capacity = caches, block_size, capacity
        self.fingerprint = ""
        self.snapshots: dict[Sequence, Snapshot] = {}
        self.bytes = 0

    def take(self, seq: Sequence) -> Snapshot:
        state = self._caches.read_state(seq.slots.current) if self._caches.state_size else None
        contents = tuple(cache.read(blocks) for cache, blocks in self._blocks_of(seq))
        heads = {}
        if self._head:
            self._head.settle(seq)
            blocks = seq.tables[None][: ceil_div(seq.computed, self._block_size)]
            heads[self._head.identity] = self._head.read(blocks)
        return self.of(seq, seq.computed, contents, state, heads)

    def of(
        self,
        seq: Sequence,
        length: int,
        contents: tuple[Array, ...],
        state: Array | None,
        heads: dict[str, Array],
    ) -> Snapshot:
        return Snapshot(
            fingerprint=self.fingerprint,
            block_size=self._block_size,
            tokens=np.array(seq.tokens[:length]),
            depths=np.array(seq.depths[:length]),
            contents=contents,
            state=state,
            tiles=tile_digests(seq.tiles),
            heads=heads,
        )

    def check(self, seq: Sequence, snapshot: Snapshot) -> None:
        """Refuse a snapshot unless this engine would have computed the same for `seq`."""
        expected = {"fingerprint": self.fingerprint, "block_size": self._block_size}
        for name, value in expected.items():
            if (given := getattr(snapshot, name)) != value:
                raise ValueError(f"the snapshot's {name} is {given}, but this engine's is {value}")
        count = len(snapshot.tokens)
        if not (
            count < len(seq.tokens)
            and np.array_equal(snapshot.tokens, seq.tokens[:count])
            and np.array_equal(snapshot.depths, seq.depths[:count])
            and snapshot.tiles == tile_digests(seq.tiles)
        ):
            raise ValueError("the snapshot does not match this request's tokens, depths and images")

    def put(self, seq: Sequence, snapshot: Snapshot) -> None:
        """Hold a snapshot that the sequence will start from, in place of any earlier one."""
        self.drop(seq)
        self.snapshots[seq] = snapshot
        self.bytes += snapshot.bytes

    def save(self, seq: Sequence) -> None:
        size = sum(len(blocks) * cache.spec.block_bytes for cache, blocks in self._blocks_of(seq))
        if self._head:
            size += ceil_div(seq.computed, self._block_size) * self._head.block_dtype.itemsize
        if size and self.bytes + size + self._caches.state_bytes <= self._capacity:
            self.put(seq, self.take(seq))

    def length(self, seq: Sequence) -> int:
        return len(self.snapshots[seq].tokens) if seq in self.snapshots else 0

    def restore(self, seq: Sequence, cached: int) -> None:
        """Copy a sequence's snapshot into its blocks, except the first `cached` positions, which
        are shared.
        """
        snapshot = self.snapshots[seq]
        stop = ceil_div(len(snapshot.tokens), self._block_size)
        for (group, cache), saved in zip(self._caches.kv.items(), snapshot.contents, strict=True):
            if (count := min(stop - cached // self._block_size, len(saved))) > 0:
                cache.write(seq.tables[group.window][stop - count : stop], saved[-count:])
        if self._head and (first := cached // self._block_size) < stop:
            own = snapshot.heads.get(self._head.identity)
            self._head.write(seq.tables[None][first:stop], None if own is None else own[first:])
        if snapshot.state is not None and cached < len(snapshot.tokens):
            self._caches.write_state(seq.slots.current, snapshot.state)
        self.drop(seq)

    def drop(self, seq: Sequence) -> None:
        if snapshot := self.snapshots.pop(seq, None):
            self.bytes -= snapshot.bytes

    def _blocks_of(self, seq: Sequence) -> list[tuple[Cache, list[int]]]:
        stop = ceil_div(seq.computed, self._block_size)
        return [
            (cache, [block for block in seq.tables[group.window][:stop] if block != SLID_OUT])
            for group, cache in self._caches.kv.items()
        ]
