"""The pool of cache blocks and the index of their contents. No operation walks the pool."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """Allocates blocks.

    Free blocks go out in this order: keyless, never used, least recently used.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders: dict[int, int] = {}  # reference counts of the blocks in use
        self._keyless: list[int] = []
        self._never_used = iter(range(size))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._keys: dict[int, bytes] = {}
        # A key may have several blocks, written side by side.
        self._index: dict[bytes, list[int]] = {}

    @property
    def free(self) -> int:
        return self.size - len(self.holders)

    def allocate(self) -> int:
        block = self._keyless.pop() if self._keyless else next(self._never_used, None)
        if block is None:
            block = self._next_victim()
            del self._evictable[block]
            self.unpublish(block)
        self.holders[block] = 1
        return block

    def share(self, block: int) -> None:
        self._evictable.pop(block, None)
        self.holders[block] = self.holders.get(block, 0) + 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.holders[block] -= 1
            if not self.holders[block]:
                del self.holders[block]
                if block in self._keys:
                    self._make_evictable(block)
                else:
                    self._keyless.append(block)

    def lookup(self, key: bytes) -> int | None:
        return self._index[key][0] if key in self._index else None

    def publish(self, block: int, key: bytes) -> None:
        self._keys[block] = key
        self._index.setdefault(key, []).append(block)

    def unpublish(self, block: int) -> None:
        if (key := self._keys.pop(block, None)) is not None:
            self._index[key].remove(block)
            if not self._index[key]:
                del self._index[key]

    def forget_all(self) -> None:
        self._keyless += self._evictable
        for table in (self._evictable, self._keys, self._index):
            table.clear()

    def _make_evictable(self, block: int) -> None:
        self._evictable[block] = None

    def _next_victim(self) -> int:
        return next(iter(self._evictable))
