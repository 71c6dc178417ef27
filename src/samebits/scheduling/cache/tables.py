"""Gives sequences their blocks, and shares those that hold the same prefix."""

from collections import Counter
from collections.abc import Iterable

from ..sequence import Sequence
from .pool import BlockPool


class BlockTables:
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.pool, self.block_size = BlockPool(num_blocks), block_size

    def blocks_for(self, positions: int) -> int:
        return -(-positions // self.block_size)

    def lacking(self, seq: Sequence, positions: int) -> int:
        return max(-(-positions // self.block_size) - len(seq.blocks), 0)

    def grow(self, seq: Sequence, positions: int) -> None:
        while len(seq.blocks) * self.block_size < positions:
            seq.blocks.append(self.pool.allocate())

    def trim(self, seq: Sequence, positions: int) -> None:
        while len(seq.blocks) > self.blocks_for(positions):
            self.pool.release([seq.blocks.pop()])

    def release(self, seq: Sequence) -> None:
        """Tail first, so that the start of a prefix is evicted last."""
        self.pool.release(reversed(seq.blocks))
        del seq.blocks[:]
        seq.computed = seq.draft_computed = seq.published = 0

    def count_prefix(self, seq: Sequence) -> int:
        """An estimate of `len(find_prefix(seq))` that costs only what has changed since the last.

        Prefixes come and go at their ends. A gap, such as a reset leaves, can be missed.
        """
        size, lookup, most = self.block_size, self.pool.lookup, self._reusable(seq)
        count = min(seq.found, most)
        while count and lookup(seq.key(count - 1, size)) is None:
            count -= 1
        while count < most and lookup(seq.key(count, size)) is not None:
            count += 1
        seq.found = count
        return count

    def find_prefix(self, seq: Sequence) -> list[int]:
        """Cached blocks to start from."""
        hits: list[int] = []
        for index in range(self._reusable(seq)):
            if (block := self.pool.lookup(seq.key(index, self.block_size))) is None:
                break
            hits.append(block)
        return hits

    def adopt(self, seq: Sequence, hits: list[int]) -> None:
        for block in hits:
            self.pool.share(block)
        seq.blocks.extend(hits)
        seq.published, seq.computed = len(hits), len(hits) * self.block_size

    def publish(self, seq: Sequence, positions: int) -> None:
        """Index the full blocks below `positions` whose depths are all decided."""
        while (end := (seq.published + 1) * self.block_size) <= positions:
            if end > seq.cacheable or end > len(seq.depths):
                return
            self.pool.publish(seq.blocks[seq.published], seq.key(seq.published, self.block_size))
            seq.published += 1

    def retract(self, seq: Sequence) -> set[int]:
        """Unpublish the blocks that were promised but not completed, and return them."""
        whole = seq.computed // self.block_size
        unwritten = set(seq.blocks[whole:])
        for block in unwritten:
            self.pool.unpublish(block)
        seq.published = min(seq.published, whole)
        return unwritten

    def spare_after(self, seq: Sequence, hits: list[int], victims: Iterable[Sequence]) -> int:
        """Free blocks left if the victims went and `seq` took blocks for all its known tokens."""
        holders = self.pool.holders
        dropped = Counter(block for victim in victims for block in victim.blocks)
        freed = sum(count == holders[block] for block, count in dropped.items())
        shared = sum(holders.get(block, 0) > dropped[block] for block in hits)
        return self.pool.free + freed + shared - self.blocks_for(len(seq.tokens))

    def _reusable(self, seq: Sequence) -> int:
        """How many blocks may come from the cache: none with a position that must give logits."""
        limit = len(seq.tokens) - 1 if seq.unscored is None else seq.unscored
        return min(limit, seq.cacheable) // self.block_size
