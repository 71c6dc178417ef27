"""Finds each intermediate result a place in one stretch of memory."""

from collections import abc
from dataclasses import dataclass

import numpy as np

from ...specs import Array
from .memory import allocate

KEPT_FLOATS = 12 << 20  # 48 MiB, which holds the logits of a full batch


@dataclass(frozen=True, eq=False)
class Buffer:
    floats: int


class Workspace:
    """Memory that serves one run after another, so that a run need not fault its pages in."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._memory: Array = np.empty(0, np.float32)
        self.address = 0

    def take(self, floats: int) -> Array:
        """Memory for at least `floats` floats.

        A large run's memory is returned once a smaller run follows.
        """
        if not floats <= len(self._memory) <= max(floats, KEPT_FLOATS):
            self._memory = allocate((floats,), np.float32)
            self.address = self._memory.ctypes.data
        return self._memory


def place_buffers(uses: abc.Sequence[abc.Collection[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset and the size of the whole, in floats. `uses` lists the buffers of each
    call. Calls run in order, so after a buffer's last call its place may serve others.
    """
    last_use = {buffer: call for call, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    live: dict[Buffer, int] = {}
    for call, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in offsets:
                offsets[buffer] = live[buffer] = _first_gap(live, buffer.floats)
        live = {buffer: offset for buffer, offset in live.items() if last_use[buffer] > call}
    return offsets, max((offset + x.floats for x, offset in offsets.items()), default=0)


def _first_gap(live: abc.Mapping[Buffer, int], floats: int) -> int:
    start = 0
    for offset, size in sorted((offset, buffer.floats) for buffer, offset in live.items()):
        if offset - start >= floats:
            break
        start = offset + size
    return start
