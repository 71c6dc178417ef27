"""The kinds of cache group: which blocks a sequence needs, and where it can resume."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from ...util.integers import ceil_div
from ..sequence import Sequence
from .pool import BlockPool

Lookup: TypeAlias = Callable[[int], int | None]  # maps a block's index to its id, or None on a miss
Window: TypeAlias = int | None  # identifies a cache group; None is full attention
SLID_OUT = -1  # a table's entry for a block that has left the window


class Hit(NamedTuple):
    boundary: int  # the count of blocks after which a sequence could resume
    blocks: list[int]  # the cached blocks that it would read from there


class FullGroup:
    """The cache group of full-attention layers.

    It has a pool, and a block table in each sequence.
    """

    window: Window = None

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.pool, self.block_size = BlockPool(num_blocks), block_size

    def first_needed(self, position: int) -> int:
        """The index of the first block that a row at this position reads."""
        return 0

    def peak(self, seq: Sequence, start: int) -> int:
        """The most blocks that a sequence will hold while it computes its known tokens from
        `start`.
        """
        return ceil_div(len(seq.tokens), self.block_size) - self.first_needed(start)

    def longest_hit(self, lookup: Lookup, most: int) -> Hit:
        """The latest boundary, up to `most`, at which `lookup` finds every block that is needed."""
        blocks: list[int] = []
        while len(blocks) < most and (block := lookup(len(blocks))) is not None:
            blocks.append(block)
        return Hit(len(blocks), blocks)

    def slide(self, seq: Sequence) -> None:
        """Free the blocks that have left the sequence's window."""

    def lookup(self, seq: Sequence, index: int) -> int | None:
        return self.pool.lookup(seq.key(index, self.block_size))

    def held(self, seq: Sequence) -> "array[int]":
        return seq.tables[self.window][self.first_needed(seq.computed) :]

    def free_after(self, hits: list[int], victims: Iterable[Sequence]) -> int:
        """The blocks that a new sequence could count on if the victims were preempted: free blocks,
        plus its hits that are in use.
        """
        holders = self.pool.holders
        dropped = Counter(block for victim in victims for block in self.held(victim))
        freed = sum(count == holders[block] for block, count in dropped.items())
        shared = sum(holders.get(block, 0) > dropped[block] for block in hits)
        return self.pool.free + freed + shared


class WindowGroup(FullGroup):
    """The cache group of layers that see only the last `window` positions, the current one
    included.
    """

    window: int

    def __init__(self, num_blocks: int, block_size: int, window: int, longest_chunk: int) -> None:
        super().__init__(num_blocks, block_size)
        self.window = window
        self._most_held = most_held(window, longest_chunk, block_size)

    def first_needed(self, position: int) -> int:
        return max(position - self.window + 1, 0) // self.block_size

    def peak(self, seq: Sequence, start: int) -> int:
        return min(super().peak(seq, start), self._most_held)

    def longest_hit(self, lookup: Lookup, most: int) -> Hit:
        """Find the longest hit, from the right: a miss rules out only the boundaries
        just after it.
        """
        boundary, index, backwards = most, most - 1, list[int]()
        while index >= self.first_needed(boundary * self.block_size):
            if (block := lookup(index)) is None:
                boundary, backwards = index, []
            else:
                backwards.append(block)
            index -= 1
        return Hit(boundary, backwards[::-1])

    def slide(self, seq: Sequence) -> None:
        """Free the blocks that have left the window.

        Published blocks stay indexed until they are evicted.
        """
        table = seq.tables[self.window]
        start = stop = self.first_needed(seq.computed)
        while start and table[start - 1] != SLID_OUT:
            start -= 1
        self.pool.release(table[start:stop])
        table[start:stop] = array("i", [SLID_OUT]) * (stop - start)


def most_held(window: int, longest_chunk: int, block_size: int) -> int:
    """The most blocks that a chunk and the window before it can touch."""
    positions = window - 1 + longest_chunk
    return ceil_div(positions - 1, block_size) + 1
