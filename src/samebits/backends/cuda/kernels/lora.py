"""Low-rank adapters. Each row has its own, by the address of that adapter's table.

So a graph serves any adapters. Each sum runs over its row's own rank, in float32.
"""

from collections.abc import Iterable

import numpy as np
import torch
import triton
import triton.language as tl

from ....util.integers import ceil_div
from ...specs import LowRank
from ..matrix import CudaMatrix
from ..runtime.device import Device
from ..runtime.jit import kernel

# A table has these words for each matrix. Its ranks are those of all of its terms, end to end.
DOWN, UP, RANK, WORDS = map(tl.constexpr, range(4))
RANKS, LANES = 16, 256  # in one program


class CudaAdapter:
    def __init__(self, device: Device, matrices: int, terms: Iterable[LowRank]) -> None:
        by_matrix: dict[CudaMatrix, list[LowRank]] = {}
        for term in terms:
            assert isinstance(term.matrix, CudaMatrix)
            by_matrix.setdefault(term.matrix, []).append(term)
        table = np.zeros((matrices, WORDS.value), np.int64)
        self._factors: list[torch.Tensor] = []  # the table points into these
        for matrix, matrix_terms in by_matrix.items():
            down = device.move(np.concatenate([term.down for term in matrix_terms]))
            up = device.move(
                np.concatenate([_over_all_outputs(matrix, term) for term in matrix_terms])
            )
            table[matrix.index] = down.data_ptr(), up.data_ptr(), len(down)
            self._factors += [down, up]
        self._table = device.move(table)
        self.id, self.rank = self._table.data_ptr(), int(table[:, RANK.value].max())


def _over_all_outputs(matrix: CudaMatrix, term: LowRank) -> np.ndarray:
    up = np.zeros((len(term.down), matrix.spec.outputs), np.float32)
    up[:, matrix.places(term.outputs)] = term.up.T
    return up


def adapt(
    device: Device, x: torch.Tensor, weight: CudaMatrix, adapters: torch.Tensor, rank: int
) -> torch.Tensor:
    """The terms that the rows' adapters add to a product's sums.

    `rank` is at least the highest of their ranks.
    """
    (rows, inputs), outputs = x.shape, weight.spec.outputs
    lowered, out = (device.empty(rows, width, dtype=torch.float32) for width in (rank, outputs))
    # The interpreter's time grows with the program count.
    together = 64 if device.interpreted else 1
    shared = (adapters, weight.index, rows, lowered, rank)
    sizes = {"ROWS": together, "LANES": LANES}
    grid = (ceil_div(rows, together), rank // RANKS)
    device.launch(lower_rows, grid, *shared, x, INPUTS=inputs, RANKS=RANKS, **sizes)
    grid = (ceil_div(rows, together), ceil_div(outputs, LANES))
    device.launch(raise_rows, grid, *shared, out, OUTPUTS=outputs, **sizes)
    return out


@triton.jit
def _factor_of(
    adapters: tl.tensor, matrix: tl.tensor, row: tl.tensor, rows: tl.tensor, WHICH: tl.constexpr
) -> tl.tuple:
    """Each row's factor and its rank, which is 0 where it has none."""
    table = tl.load(adapters + row, row < rows, 0)
    words = table.to(tl.pointer_type(tl.int64)) + matrix * WORDS
    factor = tl.load(words + WHICH, table != 0, 0).to(tl.pointer_type(tl.float32))
    return factor, tl.load(words + RANK, table != 0, 0).to(tl.int32)


@kernel
def lower_rows(
    adapters: tl.tensor,
    matrix: tl.int32,
    rows: tl.int32,
    lowered: tl.tensor,
    width: tl.int32,
    x: tl.tensor,
    INPUTS: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None, None]
    down, rank = _factor_of(adapters, matrix, row, rows, DOWN)
    nth = (tl.program_id(1) * RANKS + tl.arange(0, RANKS))[None, :, None]
    sums = tl.full((ROWS, RANKS, LANES), 0, tl.float32)
    for start in range(0, INPUTS, LANES):
        k = (start + tl.arange(0, LANES))[None, None, :]
        values = tl.load(x + row * INPUTS + k, (rank > 0) & (k < INPUTS), 0.0).to(tl.float32)
        sums += values * tl.load(down + nth * INPUTS + k, (nth < rank) & (k < INPUTS), 0.0)
    tl.store(lowered + row * width + nth, tl.sum(sums, 2)[:, :, None], nth < rank)


@kernel
def raise_rows(
    adapters: tl.tensor,
    matrix: tl.int32,
    rows: tl.int32,
    lowered: tl.tensor,
    width: tl.int32,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    up, rank = _factor_of(adapters, matrix, row, rows, UP)
    column = (tl.program_id(1) * LANES + tl.arange(0, LANES))[None, :]
    sums, nth, highest = tl.full((ROWS, LANES), 0, tl.float32), 0, tl.max(rank)
    while nth < highest:
        factors = tl.load(up + nth * OUTPUTS + column, (nth < rank) & (column < OUTPUTS), 0.0)
        sums += tl.load(lowered + row * width + nth, nth < rank, 0.0) * factors
        nth += 1
    tl.store(out + row * OUTPUTS + column, sums, (row < rows) & (column < OUTPUTS))
