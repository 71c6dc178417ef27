"""Finds each intermediate result a place in one stretch of memory."""

from collections import abc, defaultdict
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Buffer:
    floats: int


def place_buffers(uses: abc.Sequence[abc.Collection[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset and the size of the whole, in floats. `uses` lists the buffers of each
    call. Calls run in order, so after a buffer's last call its place may serve another.
    """
    last_use = {buffer: call for call, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    vacant: dict[int, list[int]] = defaultdict(list)  # offsets, by size
    size = 0
    for call, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer in offsets:
                continue
            if vacant[buffer.floats]:
                offsets[buffer] = vacant[buffer.floats].pop()
            else:
                offsets[buffer] = size
                size += buffer.floats
        for buffer in dict.fromkeys(buffers):
            if last_use[buffer] == call:
                vacant[buffer.floats].append(offsets[buffer])
    return offsets, size
