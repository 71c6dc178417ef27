"""Ends the product of a mixed matrix: puts its parts' sums in order, and applies the epilogue."""

from ..runtime.jit import section
from ..runtime.memory import GROUP
from ..runtime.simd import Ptr, load, store
from .products import Ending, Inputs, Layout, finish, linear_kernel

SCRATCH_BYTES = 4 * GROUP
ROWS = 16


@section
def _select(
    items: tuple[int, int], inputs: Inputs, weights: Layout, ending: Ending, scratch: Ptr
) -> None:
    """Put the parts' sums in order.

    In place of weights, `weights` names for each stored column the input that holds its sum.
    """
    (start, stop), (x, x_stride, rows), tiles = items, inputs, (inputs[2] + ROWS - 1) // ROWS
    for item in range(start, stop):
        group, top = item // tiles, item % tiles * ROWS
        sources = weights[0] + group * GROUP
        for row in range(top, min(top + ROWS, rows)):
            sums = x + row * x_stride
            for i in range(0, GROUP, 16):
                if sources[i] < 0:  # sixteen neighbours, the first of which is complemented
                    store(scratch + i, load(sums + ~sources[i]))
                else:
                    for column in range(i, i + 16):
                        scratch[column] = sums[sources[column]]
            finish(scratch, row, row + 1, group, ending)


linear = linear_kernel(_select, ROWS)
