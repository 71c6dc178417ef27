"""The sequences that wait, by urgency and then by arrival."""

import heapq

from .sequence import Sequence

Entry = tuple[int, int, Sequence]


class WaitingQueue:
    """The waiting sequences.

    Long prompts have their own heap, so that skipping them all costs nothing.
    """

    def __init__(self) -> None:
        self._short: list[Entry] = []  # heaps, which may hold finished sequences
        self._long: list[Entry] = []

    def push(self, seq: Sequence) -> None:
        heapq.heappush(self._line_of(seq), (seq.priority, seq.arrival, seq))

    def head(self, with_long: bool = True) -> Sequence | None:
        lines = (self._short, self._long) if with_long else (self._short,)
        for line in lines:
            while line and line[0][2].finished:
                heapq.heappop(line)
        firsts = [line[0] for line in lines if line]
        return min(firsts)[2] if firsts else None

    def pop(self, head: Sequence) -> None:
        heapq.heappop(self._line_of(head))

    def _line_of(self, seq: Sequence) -> list[Entry]:
        return self._long if seq.is_long else self._short
