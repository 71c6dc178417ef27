"""Rows on their way through the loops, and their layout as a batch."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..backends.base import Batch, Tensor
from ..layers.rope import Rope
from ..scheduling.sequence import ExitRule

NEVER = 2**31


@dataclass(eq=False, slots=True)
class Flight:
    """Consecutive positions of one sequence. Rows are counted from its first."""

    tokens: list[int]
    start: int
    table: "array[int]"
    depths: list[int]  # for each row; an undecided one holds its limit until it exits
    wanted: int  # the first row whose output is read
    rule: ExitRule = field(default_factory=ExitRule)
    undecided: int = NEVER  # the first row that the gate may let out early

    active: Sequence[int] = ()  # the rows in the next pass, all in the same loop
    loop: int = 0  # loops that they have completed
    queued: int = 0  # rows that have yet to start, under the shared layout
    survival: dict[int, np.float32] = field(default_factory=dict)  # chance of no exit so far
    state: list[Tensor] | None = None  # where drafting has already made its first loops
    offset: int = 0  # where its rows begin in the runner's state

    @property
    def rows(self) -> range:
        return range(len(self.tokens))

    def writes_for(self, other: "Flight", block_size: int) -> bool:
        """Whether this flight is filling a block that the other reads."""
        own = slice(self.start // block_size, (self.start + len(self.tokens)) // block_size)
        return any(a == b for a, b in zip(self.table[own], other.table[own], strict=False))


def make_batch(
    parts: Iterable[tuple[Flight, Sequence[int], int]], rope: Rope, wanted: Sequence[int] = ()
) -> Batch:
    """Each part is a flight, which of its rows to take, and their first plane."""
    tokens, positions, planes, tables, blocks = [], [], [], [], array("i")
    for flight, rows, plane in parts:
        for row in rows:
            tokens.append(flight.tokens[row])
            positions.append(flight.start + row)
            planes.append(plane)
            tables.append(len(blocks))
        blocks += flight.table
    a, b, c, d = np.array([tokens, positions, planes, tables], np.int32)
    rotations = rope.at(b, max(positions) + 1)
    return Batch(a, b, c, d, np.frombuffer(blocks, np.int32), rotations, np.array(wanted, np.int32))
