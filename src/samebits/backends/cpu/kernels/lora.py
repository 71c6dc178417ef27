"""Low-rank adapters. Each row has its own, by the address of that adapter's table.

`lower` multiplies a row by the `down` factors, and `add_raised` adds the products with `up` to a
matrix's sums. Both chains run over the adapter's own rank, so other rows change nothing.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ...specs import Array
from ..runtime.jit import helper
from ..runtime.memory import GROUP, HUGE_PAGE, Arena, round_up
from ..runtime.simd import (
    Ptr,
    as_float32,
    as_int64,
    first,
    fma,
    lane_sum,
    load,
    prefetch,
    splat,
    store,
)
from ..runtime.threads import share

# A table has these words for each matrix. Its ranks are those of all of its terms, end to end.
DOWN, RANK, UP, GROUPS, WORDS = range(5)
# `GROUPS` has these words for each 64 outputs: a count of ranks, where their vectors begin in `UP`,
# and the first rank of each of the four panels.
RANKS, OFFSET, FIRST_RANKS, GROUP_WORDS = 0, 1, 2, 6
HEADER = 16  # floats before a lowered row; they hold the address of its matrix's words, or 0
AT_ONCE = 4  # ranks in one pass over a row


class Term(NamedTuple):
    columns: Array  # the packed column of each row of `up`
    down: Array
    up: Array


class CpuAdapter:
    def __init__(self, matrices: int) -> None:
        self._table = np.zeros((matrices, WORDS), np.int64)
        self._arena = Arena(HUGE_PAGE)
        self._arrays: list[Array] = []  # the table points into these
        self.id, self.rank = self._table.ctypes.data, 0

    def add(self, index: int, width: int, terms: Iterable[Term]) -> None:
        """Add all the terms of one matrix, which has `width` packed columns."""
        terms = list(terms)
        down = np.concatenate([term.down for term in terms])
        rank, inputs = round_up(len(down), AT_ONCE), down.shape[1]
        down = np.pad(down, ((0, rank - len(down)), (0, -inputs % 16)))
        up, start = np.zeros((width, rank), np.float32), 0
        used = np.zeros((width // 16, rank), bool)
        for term in terms:
            term_ranks = slice(start, start := start + len(term.down))
            up[term.columns, term_ranks], used[term.columns // 16, term_ranks] = term.up, True
        # Stacked modules share a matrix, but a panel needs only the ranks of its own.
        firsts, stops = used.argmax(1), rank - used[:, ::-1].argmax(1)
        counts = ((stops - firsts) * used.any(1)).reshape(-1, 4).max(1)
        firsts = np.minimum(firsts, rank - counts.repeat(4))
        ranks = (firsts[:, None] + np.arange(counts.max())) % rank
        by_panel = np.take_along_axis(up.reshape(-1, 16, rank), ranks[:, None], 2)
        by_rank = by_panel.reshape(len(counts), GROUP, -1).swapaxes(1, 2)
        vectors = by_rank[np.arange(counts.max()) < counts[:, None]]
        offsets = GROUP * (counts.cumsum() - counts)
        groups = np.column_stack([counts, offsets, firsts.reshape(-1, 4)]).astype(np.int64)
        arrays = [self._arena.copy(x) for x in (down, vectors, groups)]
        self._table[index, [DOWN, UP, GROUPS]] = [x.ctypes.data for x in arrays]
        self._table[index, RANK] = rank
        self._arrays += arrays
        self.rank = max(self.rank, rank)


def lower(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    adapters: Ptr,
    has_indices: int,
    indices: Ptr,
    matrix: int,
    x: Ptr,
    x_stride: int,
    width: int,
    most_ranks: int,
    out: Ptr,
    stride: int,
) -> None:
    passes, pitch = most_ranks // AT_ONCE, (width + 15) // 16 * 16
    start, stop = share(task, tasks, rows * passes)
    previous = 0  # the factors that the previous item read
    for item in range(start, stop):
        rank, row = item // rows * AT_ONCE, item % rows
        table = adapters[indices[row] if has_indices else row]
        address = table + 8 * WORDS * matrix
        ranks = as_int64(address)[RANK] if table else 0
        if rank == 0:
            as_int64(out + row * stride)[0] = address if ranks else 0
        if rank >= ranks:
            continue
        down = as_float32(as_int64(address)[DOWN]) + rank * pitch
        is_new, previous = table + rank != previous, table + rank
        a = b = c = d = splat(0.0)
        for k in range(0, width, 16):
            if is_new:
                for later in range(AT_ONCE, 2 * AT_ONCE):
                    prefetch(down + (later * pitch + k))
            value = load(x + (row * x_stride + k))
            if width - k < 16:
                value = first(value, width - k, 0.0)
            a, b = fma(value, load(down + k), a), fma(value, load(down + (pitch + k)), b)
            c = fma(value, load(down + (2 * pitch + k)), c)
            d = fma(value, load(down + (3 * pitch + k)), d)
        to = out + (row * stride + HEADER + rank)
        to[0], to[1], to[2], to[3] = lane_sum(a), lane_sum(b), lane_sum(c), lane_sum(d)


@helper
def add_raised(sums: Ptr, lowered: Ptr, stride: int, row: int, group: int) -> None:
    """Add the adapter's term to one row's 64 sums.

    A row with no term for this matrix is left as it is.
    """
    address = as_int64(lowered + row * stride)[0]
    if address == 0:
        return
    is_new = row == 0 or address != as_int64(lowered + (row - 1) * stride)[0]
    words = as_int64(as_int64(address)[GROUPS]) + group * GROUP_WORDS
    up, count = as_float32(as_int64(address)[UP]) + words[OFFSET], words[RANKS]
    firsts, values = words + FIRST_RANKS, lowered + (row * stride + HEADER)
    a, b, c, d = load(sums), load(sums + 16), load(sums + 32), load(sums + 48)
    for rank in range(count):
        up_row = up + GROUP * rank
        if is_new:
            for line in range(0, GROUP, 16):
                prefetch(up_row + (GROUP * count + line))  # for the next group
        a = fma(splat(values[firsts[0] + rank]), load(up_row), a)
        b = fma(splat(values[firsts[1] + rank]), load(up_row + 16), b)
        c = fma(splat(values[firsts[2] + rank]), load(up_row + 32), c)
        d = fma(splat(values[firsts[3] + rank]), load(up_row + 48), d)
    store(sums, a)
    store(sums + 16, b)
    store(sums + 32, c)
    store(sums + 48, d)
