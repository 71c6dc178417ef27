"""Which blocks have their prompt logprobs kept. A request that scores can hit only those."""

from collections import OrderedDict

from ..sequence import ScoredBlock, Sequence

MAX_TOP = 32  # scores with more of the best tokens than this are too large to keep


class ScoreIndex:
    """By key, since a window's early blocks go while their scores are still wanted. It holds as
    many as there are blocks, and evicts the least recently used.
    """

    def __init__(self, capacity: int, block_size: int) -> None:
        self._capacity, self.block_size = capacity, block_size
        self._blocks = OrderedDict[bytes, ScoredBlock]()

    def keepable(self, seq: Sequence) -> int:
        """How many of its leading blocks could have scores here."""
        if seq.scored_top is None or seq.scored_top > MAX_TOP:
            return 0
        return min(seq.prompt_len, seq.cacheable) // self.block_size

    def gather(self, seq: Sequence) -> int:
        """Returns how many leading blocks have scores. It holds those, so they cannot be lost."""
        for index in range(len(seq.scored), self.keepable(seq)):
            block = self._blocks.get(key := seq.key(index, self.block_size))
            if block is None or block.top < (seq.scored_top or 0):
                break
            self._blocks.move_to_end(key)
            seq.scored.append(block)
        return len(seq.scored)

    def add(self, seq: Sequence, block: ScoredBlock) -> None:
        """The one after those that the sequence holds."""
        key = seq.key(len(seq.scored), self.block_size)
        seq.scored.append(block)
        if self._blocks.setdefault(key, block).top < block.top:
            self._blocks[key] = block
        if len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)

    def will_serve(self, other: Sequence, seq: Sequence) -> bool:
        """Whether the scores that the other is making would do for `seq`."""
        are_kept = self.keepable(seq) > 0 and self.keepable(other) > 0
        return are_kept and (other.scored_top or 0) >= (seq.scored_top or 0)

    def forget_all(self) -> None:
        self._blocks.clear()
