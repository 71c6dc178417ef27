"""The index of blocks whose prompt logprobs are cached. A scoring request can hit only those."""

from collections import OrderedDict

from ..sequence import ScoredBlock, Sequence

MAX_TOP = 32  # scores with more top logprobs than this are too large to cache


class ScoreIndex:
    """Cached scores by block key, which outlive the blocks that leave a window.

    It holds as many entries as there are blocks, and evicts the least recently used.
    """

    def __init__(self, capacity: int, block_size: int) -> None:
        self._capacity, self.block_size = capacity, block_size
        self._blocks = OrderedDict[bytes, ScoredBlock]()

    def keepable(self, seq: Sequence) -> int:
        """How many of a sequence's leading blocks could have cached scores."""
        if seq.scored_top is None or seq.scored_top > MAX_TOP:
            return 0
        return min(seq.prompt_len, seq.cacheable) // self.block_size

    def gather(self, seq: Sequence) -> int:
        """Attach cached scores to a sequence, so that eviction cannot lose them.

        Returns how many leading blocks have scores.
        """
        for index in range(len(seq.scored), self.keepable(seq)):
            block = self._blocks.get(key := seq.key(index, self.block_size))
            if block is None or block.top < (seq.scored_top or 0):
                break
            self._blocks.move_to_end(key)
            seq.scored.append(block)
        return len(seq.scored)

    def add(self, seq: Sequence, block: ScoredBlock) -> None:
        """Cache the scores of a sequence's next block."""
        key = seq.key(len(seq.scored), self.block_size)
        seq.scored.append(block)
        if self._blocks.setdefault(key, block).top < block.top:
            self._blocks[key] = block
        if len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)

    def will_serve(self, other: Sequence, seq: Sequence) -> bool:
        """Whether the scores that `other` is computing would serve `seq` too."""
        are_kept = self.keepable(seq) > 0 and self.keepable(other) > 0
        return are_kept and (other.scored_top or 0) >= (seq.scored_top or 0)

    def forget_all(self) -> None:
        self._blocks.clear()
