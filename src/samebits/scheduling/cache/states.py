"""Slots for recurrent states: the states that sequences hold, and those saved for later requests.

A state is never overwritten. So sequences share a saved state as they share a block, and saving a
state only indexes its slot.
"""

import heapq
import itertools
import math
from collections import Counter

from ...util.integers import ceil_div
from ..sequence import Sequence, Slots
from .pool import BlockPool

# A sequence's current state, a fresh one, and the states saved at the end of its prompt and its
# answer.
SLOTS_PER_SEQUENCE = 4
# How many tokens at the end of a prompt or an answer the next chat turn may rewrite.
REWRITTEN = 8
SHORTEST_INTERVAL, LONGEST_INTERVAL = 256, 4096  # every block size divides the shortest


class StatePool(BlockPool):
    """Allocates state slots, and evicts the least recently used.

    A state that saves more work is kept longer, by up to one turnover of the pool.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.worth: dict[int, float] = {}  # each saved state's worth, from 0 to 1
        self._clock = itertools.count()
        self._expiries: dict[int, float] = {}
        self._heap: list[tuple[float, int]] = []  # (expiry, slot) pairs; some are stale

    @property
    def saved(self) -> int:
        """How many saved states no sequence holds."""
        return len(self._evictable)

    def discard(self, key: bytes) -> None:
        if (slot := self.lookup(key)) is not None:
            self.unpublish(slot)
            if slot not in self.holders:
                del self._evictable[slot]
                self._keyless.append(slot)

    def _make_evictable(self, block: int) -> None:
        super()._make_evictable(block)
        self._expiries[block] = next(self._clock) + self.size * self.worth[block]
        heapq.heappush(self._heap, (self._expiries[block], block))
        if len(self._heap) > 2 * self.size:
            self._heap = sorted((self._expiries[slot], slot) for slot in self._evictable)

    def _next_victim(self) -> int:
        while True:
            expiry, slot = heapq.heappop(self._heap)
            if slot in self._evictable and expiry == self._expiries[slot]:
                return slot


class StateGroup:
    """The cache group of all recurrent layers. One slot holds every layer's state.

    The number of running sequences is limited so that each can always get a fresh slot. Saved
    states and drafts use the remaining slots.
    """

    def __init__(self, num_slots: int, block_size: int, state_tokens: float) -> None:
        """`state_tokens` is how many positions' keys and values take as much memory as
        one state.
        """
        self.pool, self.block_size = StatePool(num_slots), block_size
        self.max_seqs = num_slots // SLOTS_PER_SEQUENCE
        self._state_tokens = state_tokens
        # States at this interval take no more memory than the blocks between them.
        multiples = ceil_div(min(int(state_tokens) + 1, LONGEST_INTERVAL), SHORTEST_INTERVAL)
        self.interval = multiples * SHORTEST_INTERVAL
        # Provisional states by key. Each is dropped once all its sequences have saved later states.
        self._provisional = Counter[bytes]()

    @property
    def spare(self) -> int:
        """How many slots drafts may take. Half of the pool is left to saved states."""
        return max(self.pool.free - min(self.pool.saved, self.pool.size // 2), 0)

    def last_saved(self, seq: Sequence, most: int, least: int = 0) -> int:
        """The last position up to `most` that has a saved state, if it is past `least`."""
        for position in range(self._boundary(most), least, -self.block_size):
            if self.pool.lookup(self._key(seq, position)) is not None:
                return position
        return least

    def adopt(self, seq: Sequence, slots: Slots, position: int) -> None:
        """Start from a saved state."""
        key = self._key(seq, position)
        slots.position, slots.current = position, self.pool.lookup(key)
        assert slots.current is not None
        self.pool.share(slots.current)
        self._provisional.pop(key, None)

    def reserve(self, slots: Slots, position: int) -> None:
        """Reserve a fresh slot for the state at `position`."""
        slots.fresh[position] = self.pool.allocate()

    def reserve_saves(self, seq: Sequence, slots: Slots, stop: int, most: int) -> None:
        """Reserve up to `most` fresh slots, for the states before `stop` that are worth saving."""
        size, start = self.block_size, slots.position
        if (last := self._boundary(min(stop, _keyed(seq)))) <= start:
            return
        boundaries = range(last, self._boundary(start), -size)
        ranked = sorted(boundaries, key=lambda position: position % self.interval == 0)
        lasting = [position for position in ranked if self._is_lasting(seq, position)]
        for position in (*lasting, last):
            is_new = self.pool.lookup(self._key(seq, position)) is None
            if is_new and position not in slots.fresh and most:
                self.reserve(slots, position)
                most -= 1

    def commit(self, seq: Sequence, slots: Slots, position: int) -> None:
        """Adopt the fresh state at `position`, save those before it, and free all the others."""
        for passed in sorted(slots.fresh):
            if passed <= min(position, _keyed(seq)) and passed % self.block_size == 0:
                self._save(seq, slots, passed)
        if slots.current is not None:
            self.pool.release([slots.current])
        slots.position, slots.current = position, slots.fresh.pop(position)
        self.retract(slots)
        # An answer could end at any token, so the state at its last block boundary is always kept.
        while len(slots.provisional) > 1 and slots.provisional[1] <= position - REWRITTEN:
            self._pass_on(self._key(seq, slots.provisional.pop(0)))

    def lasting(self, seq: Sequence, most: int) -> dict[int, int]:
        """The fresh slots up to position `most` that will be saved permanently, by position."""
        fresh = ((at, slot) for at, slot in seq.slots.fresh.items() if at % self.block_size == 0)
        return {at: slot for at, slot in fresh if at <= most and self._is_lasting(seq, at)}

    def latest(self, seq: Sequence) -> dict[int, int]:
        """The slots that would stay saved if the sequence ended now, by position."""
        slots = {at: self.pool.lookup(self._key(seq, at)) for at in seq.slots.provisional}
        return {at: slot for at, slot in slots.items() if slot is not None}

    def retract(self, slots: Slots, before: float = math.inf) -> None:
        """Free a sequence's fresh slots. Slots that have been saved stay in the index."""
        self.pool.release(slots.fresh.pop(x) for x in sorted(slots.fresh) if x < before)

    def release(self, seq: Sequence, slots: Slots) -> None:
        """Release a sequence's slots.

        Its last saved states stay, for its next turn or its readmission.
        """
        self.retract(slots)
        if slots.current is not None:
            self.pool.release([slots.current])
        for position in slots.provisional:
            self._provisional.pop(self._key(seq, position), None)
        slots.position, slots.current, slots.provisional = 0, None, []

    def _is_lasting(self, seq: Sequence, position: int) -> bool:
        ends_prompt = self._boundary(seq.prompt_len - REWRITTEN) <= position <= seq.prompt_len
        return ends_prompt or position in seq.junctions or position % self.interval == 0

    def _save(self, seq: Sequence, slots: Slots, position: int) -> None:
        key, slot = self._key(seq, position), slots.fresh[position]
        is_new = self.pool.lookup(key) is None
        if is_new:
            self.pool.worth[slot] = min(position / self._state_tokens, 1)
            self.pool.publish(slot, key)
        if self._is_lasting(seq, position):
            self._provisional.pop(key, None)
        elif is_new or key in self._provisional:
            self._provisional[key] += 1
        slots.provisional.append(position)

    def _pass_on(self, key: bytes) -> None:
        if self._provisional[key] > 1:
            self._provisional[key] -= 1
        elif self._provisional.pop(key, 0):
            self.pool.discard(key)

    def _boundary(self, position: int) -> int:
        return position - position % self.block_size

    def _key(self, seq: Sequence, position: int) -> bytes:
        return seq.key(position // self.block_size - 1, self.block_size)


def _keyed(seq: Sequence) -> int:
    """How many positions have keys, and so can be saved.

    A drafter may run ahead of the exit gate.
    """
    return min(seq.cacheable, len(seq.depths))
