"""The disk tier of the prefix cache.

It writes computed blocks, and reads them back as snapshots.
"""

import functools
import hashlib
import time
from collections import abc
from concurrent import futures
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from ..backends.specs import Array
from ..execution.caches import DeviceCaches
from ..execution.drafting.head_cache import HeadCache
from ..execution.kept_scores import KeptScores
from ..scheduling.cache.kinds import SLID_OUT, FullGroup
from ..scheduling.cache.tables import BlockTables
from ..scheduling.sequence import ScoredBlock, Sequence, Span
from .directory import Directory
from .snapshots import SnapshotStore
from .writer import Writer

Part = int | str  # a number, or a draft head's identity
STATE = -1  # the part number of the recurrent state at a block's end
SCORES = -2  # scores with k top logprobs are stored as part `SCORES - k`
# A read that is slower than this is abandoned, and its positions are recomputed.
GRACE_SECONDS, SLOWEST_BYTES_A_SECOND = 2.0, 20e6


class _Found(NamedTuple):
    blocks: int
    contents: tuple[Array, ...]
    state: Array | None
    heads: dict[str, Array]


class _Read(NamedTuple):
    future: futures.Future[_Found | None]
    deadline: float


class DiskTier:
    """Stores each block in parts: one for each KV cache, and optionally a state, scores, and each
    draft head's cache.
    """

    def __init__(
        self,
        directory: Directory,
        caches: DeviceCaches,
        head: HeadCache | None,
        tables: BlockTables,
        snapshots: SnapshotStore,
        scores: KeptScores,
    ) -> None:
        self.directory, self._caches, self._tables = directory, caches, tables
        self._snapshots, self._size = snapshots, tables.block_size
        self._scores, self._head = scores, head
        self.identity = ""  # a hash of all that decides a block's contents, besides its key
        self.hits = 0  # positions that were found only on the disk
        self.writer = Writer(directory)
        self._reader = futures.ThreadPoolExecutor(1, "samebits-disk")
        groups = {group.window: group for group in tables.groups}
        self._parts = [
            (cache, groups[cache_group.window]) for cache_group, cache in caches.kv.items()
        ]
        # Sample blocks, for their shapes.
        self._blocks = [cache.read([0]) for cache, _ in self._parts]
        # How many leading blocks were offered to the writer.
        self._offered = WeakKeyDictionary[Sequence, int]()
        self._looked_up = WeakSet[Sequence]()
        self._reads = WeakKeyDictionary[Sequence, _Read]()

    def read_ahead(self, line: abc.Sequence[Sequence], may_block: bool) -> set[Sequence]:
        """Start reading waiting sequences' prefixes, and return the sequences that must keep
        waiting. One prefix is read at a time. That bounds memory, and lets later sequences find its
        blocks in the prefix cache.
        """
        for place, seq in enumerate(line):
            if seq not in self._looked_up:
                self._look_up(seq)
            if seq in self._reads:
                self._await(seq, may_block and place == 0)
            if seq in self._reads:
                return set(line[place:])
            if self._snapshots.length(seq):
                return {x for x in line[place:] if x not in self._looked_up or x in self._reads}
        return set()

    def write_behind(self, span: Span) -> None:
        """Write a landed span's new blocks.

        Call this before the commit, which frees blocks that leave a window.
        """
        seq, head, entries = span.seq, self._head, {}
        whole = min(span.stop, seq.cacheable, len(seq.depths)) // self._size
        for index in range(self._offered.get(seq, 0), whole):
            for part, (cache, group) in enumerate(self._parts):
                name, block = self._name(seq, index, part), seq.tables[group.window][index]
                if block != SLID_OUT and self.writer.wants(name):
                    entries[name] = cache.read([block])
            if head and self.writer.wants(name := self._name(seq, index, head.identity)):
                saved = head.read([seq.tables[None][index]])
                if saved["state"].any():  # zeros stand in for a part that was missing
                    entries[name] = saved
            for top, contents in seq.scored[index : index + 1]:
                if self.writer.wants(name := self._name(seq, index, SCORES - top)):
                    entries[name] = contents
        self._offered[seq] = whole
        if states := self._tables.states:
            entries |= self._states(seq, states.lasting(seq, whole * self._size))
        if entries:
            self.writer.write(entries)

    def release(self, seq: Sequence) -> None:
        """Write a finishing sequence's last states, and mark its blocks as used."""
        self._reads.pop(seq, None)
        if (states := self._tables.states) and (entries := self._states(seq, states.latest(seq))):
            self.writer.write(entries)
        if count := self._offered.pop(seq, 0):
            keys = [seq.key(index, self._size) for index in range(count)]
            parts: list[Part] = [*range(STATE if self._tables.states else 0, len(self._parts))]
            parts += [self._head.identity] if self._head else []
            name = partial(_entry_name, self.identity)
            self.writer.touch(lambda: [name(key, part) for key in keys for part in parts])

    def close(self) -> None:
        self._reader.shutdown(wait=False, cancel_futures=True)
        self.writer.close()

    def _look_up(self, seq: Sequence) -> None:
        self._looked_up.add(seq)
        if self._snapshots.length(seq):
            return
        self._read_scores(seq)
        least, most = self._tables.find_prefix(seq).cached // self._size, self._tables.reusable(seq)
        keys = [seq.key(index, self._size) for index in range(most)]
        junction, stored = self._longest(self.identity, keys) if most > least else (0, 0)
        # The next request to branch here will then find a state.
        if self._tables.states and junction > least:
            seq.junctions.add(junction * self._size)
        if stored > least:
            size = stored * sum(block.nbytes for block in self._blocks)
            deadline = time.monotonic() + GRACE_SECONDS + size / SLOWEST_BYTES_A_SECOND
            future = self._reader.submit(self._read, self.identity, keys[:stored], least)
            self._reads[seq] = _Read(future, deadline)

    def _read_scores(self, seq: Sequence) -> None:
        """Read a prompt's stored scores.

        They are small, and they decide how many blocks are worth reading.
        """
        index, top, names = self._tables.scores, seq.scored_top or 0, list[str]()
        while (count := index.gather(seq)) < index.keepable(seq):
            contents = np.empty((), self._scores.dtype(top))
            name = self._name(seq, count, SCORES - top)
            if not self.directory.read(name, contents.reshape(-1).view("u1").data):
                break
            index.add(seq, ScoredBlock(top, contents))
            names.append(name)
        if names:
            self.writer.touch(lambda: names)

    def _await(self, seq: Sequence, may_block: bool) -> None:
        future, deadline = self._reads[seq]
        futures.wait([future], max(deadline - time.monotonic(), 0) if may_block else 0)
        if not future.done() and time.monotonic() < deadline:
            return
        del self._reads[seq]
        if future.done() and (found := future.result()):
            length = found.blocks * self._size
            snapshot = self._snapshots.of(seq, length, found.contents, found.state, found.heads)
            self._snapshots.put(seq, snapshot)
            self.hits += max(length - self._tables.find_prefix(seq).cached, 0)
            seq.cached = length if seq.cached is None else seq.cached
        future.cancel()

    def _longest(self, identity: str, keys: list[bytes]) -> tuple[int, int]:
        """How many of these blocks the disk holds, and after how many a sequence can resume."""

        @functools.cache
        def has(index: int, part: int) -> bool:
            return self.directory.has(_entry_name(identity, keys[index], part))

        def lookup(group: FullGroup, index: int) -> int | None:
            parts = (part for part, (_, owner) in enumerate(self._parts) if owner is group)
            return index if all(has(index, part) for part in parts) else None

        def last_state(position: int) -> int:
            while self._tables.states and position and not has(position // self._size - 1, STATE):
                position -= self._size
            return position

        junction, resumable, _ = self._tables.longest_resumable(len(keys), lookup, last_state)
        return junction // self._size, resumable // self._size

    def _needed(self, count: int) -> abc.Iterator[tuple[int, int]]:
        for part, (_, group) in enumerate(self._parts):
            yield from ((x, part) for x in range(group.first_needed(count * self._size), count))

    def _read(self, identity: str, keys: list[bytes], least: int) -> _Found | None:
        """Read the longest stored prefix, if it has more than `least` blocks.

        A damaged entry shortens the prefix.
        """

        def fill(values: Array, index: int, part: int) -> bool:
            name = _entry_name(identity, keys[index], part)
            return self.directory.read(name, values.reshape(-1).view("u1").data)

        while (count := self._longest(identity, keys)[1]) > least:
            firsts = [group.first_needed(count * self._size) for _, group in self._parts]
            pairs = zip(firsts, self._blocks, strict=True)
            contents = tuple(np.empty((count - at, *x.shape[1:]), x.dtype) for at, x in pairs)
            wanted = [
                (contents[part][x - firsts[part]], x, part) for x, part in self._needed(count)
            ]
            state = None
            if self._tables.states:
                state = np.empty((1, self._caches.state_size), np.float32)
                wanted.append((state, count - 1, STATE))
            damaged = [index for values, index, part in wanted if not fill(values, index, part)]
            if not damaged:
                return _Found(count, contents, state, self._read_head(identity, keys[:count]))
            keys = keys[: min(damaged)]
        return None

    def _read_head(self, identity: str, keys: list[bytes]) -> dict[str, Array]:
        """Read the draft head's part of these blocks, with zeros where it is not stored."""
        if not self._head:
            return {}
        contents = np.zeros(len(keys), self._head.block_dtype)
        for key, values in zip(keys, contents.view("u1").reshape(len(keys), -1), strict=True):
            name = _entry_name(identity, key, self._head.identity)
            if not self.directory.read(name, values.data):
                values[:] = 0
        return {self._head.identity: contents}

    def _states(self, seq: Sequence, slots: dict[int, int]) -> dict[str, Array]:
        names = {
            self._name(seq, position // self._size - 1, STATE): x for position, x in slots.items()
        }
        return {
            name: self._caches.read_state(x) for name, x in names.items() if self.writer.wants(name)
        }

    def _name(self, seq: Sequence, index: int, part: Part) -> str:
        return _entry_name(self.identity, seq.key(index, self._size), part)


def _entry_name(identity: str, key: bytes, part: Part) -> str:
    return hashlib.sha256(f"{identity} {part} ".encode() + key).hexdigest()
