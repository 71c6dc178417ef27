"""A weight whose rows are stored in several formats, as when a file's keys and values differ."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from ..blocks import BlockFormat, Blocks
from ..specs import Array, MatrixSpec, Piece
from .kernels.products import columns, count_groups
from .matrix import CpuMatrix
from .runtime.memory import GROUP
from .runtime.threads import Threads


def part_specs(spec: MatrixSpec) -> list[MatrixSpec]:
    """A plain product for each of a matrix's formats; or the matrix itself, if it has only one."""
    counts: dict[BlockFormat, int] = {}
    for form, rows in spec.mixed:
        counts[form] = counts.get(form, 0) + rows
    plain = replace(spec, mixed=(), activation=None, gated=False)
    return [replace(plain, stored=form, outputs=rows) for form, rows in counts.items()] or [spec]


class MixedMatrix:
    """A matrix whose rows have several formats, kept as one part for each format.

    Each part multiplies on its own. One more kernel then orders and finishes their sums.
    """

    def __init__(
        self, spec: MatrixSpec, index: int, new: Callable[[MatrixSpec], CpuMatrix]
    ) -> None:
        self.spec, self.index, self.parts = spec, index, list(map(new, part_specs(spec)))
        self.bias = np.zeros(spec.experts * count_groups(spec) * GROUP, np.float32)
        self._formats = [part.spec.stored for part in self.parts]
        widths = [count_groups(part.spec) * GROUP for part in self.parts]
        *self.first_sums, self.sums_width = np.cumsum([0, *widths]).tolist()

        forms, counts = zip(*spec.mixed, strict=True)
        owners = np.repeat(list(map(self._formats.index, forms)), counts)
        self._part_rows = np.empty(spec.outputs, np.int64)  # for each output, its row in its part
        for nth, part in enumerate(self.parts):
            self._part_rows[owners == nth] = np.arange(part.spec.outputs)
        self.sources = np.zeros(count_groups(spec) * GROUP, np.int32)  # see `selection.py`
        self.sources[columns(spec)[: spec.outputs]] = (
            np.take(self.first_sums, owners) + self._part_rows
        )
        runs = self.sources.reshape(-1, 16)
        runs[(np.diff(runs) == 1).all(1), 0] ^= -1

    def write(self, threads: Threads, rows: Array, pieces: Iterable[Piece]) -> None:
        """Write pieces that each have one of the formats."""
        for piece in pieces:
            assert isinstance(piece, Blocks)
            part = self.parts[self._formats.index(piece.format)]
            own, rows = np.split(rows, [len(piece)])
            experts, outputs = np.divmod(own, self.spec.outputs)
            part.write(threads, experts * part.spec.outputs + self._part_rows[outputs], [piece])
