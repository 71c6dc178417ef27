"""One rank's part of a matrix: some of its outputs, in every expert."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

import numpy as np

from ..cpu.backend import CpuBackend
from ..cpu.runtime.memory import GROUP
from ..specs import Array, LowRank, MatrixSpec, Piece, Run
from .layout import bounds_of

NARROWEST = 32  # every lane holds the whole of a matrix that has fewer outputs


class Shard:
    def __init__(self, spec: MatrixSpec, lane: int, lanes: int, backend: CpuBackend) -> None:
        self.spec, self._backend = spec, backend
        self.is_whole = lanes == 1 or spec.width < max(NARROWEST, lanes)
        lane, lanes = (0, 1) if self.is_whole else (lane, lanes)
        # Each lane's columns. Those of a gated matrix keep their gates.
        self.bounds = bounds_of(spec.width, lanes, GROUP if spec.width >= GROUP * lanes else 1)
        self.start, self.stop = self.bounds[lane : lane + 2]
        own, _ = self._find(np.arange(spec.outputs))
        formats = [form for form, rows in spec.mixed for _ in range(rows)]
        runs = groupby(formats[row] for row in own if formats)
        mixed = tuple(Run(form, len(list(rows))) for form, rows in runs)
        self.local = backend.matrix(replace(spec, outputs=len(own), mixed=mixed), (), None)
        self.index, self.parts = self.local.index, self.local.parts

    def quantized_copy(self, spec: MatrixSpec) -> "Shard":
        assert spec.bits
        other, local = copy.copy(self), self._backend.quantized_copy(self.parts[0], spec.bits)
        other.spec, other.local, other.parts = spec, local, local.parts
        return other

    def write_rows(self, rows: Array, pieces: Iterable[Piece]) -> None:
        """Write those of the whole matrix's rows that this rank holds."""
        for piece in pieces:
            (own, local), rows = self._find(rows[: len(piece)]), rows[len(piece) :]
            if len(own):
                kept = piece if len(own) == len(piece) else piece[own]
                self._backend.write_rows(self.local, local, [kept])

    def write_bias(self, bias: Array) -> None:
        self._backend.write_bias(self.local, bias[self._find(np.arange(len(bias)))[0]])

    def term(self, outputs: Array, down: Array, up: Array) -> LowRank:
        own, local = self._find(outputs)
        return LowRank(self.local, local, down, up[own])

    def _find(self, rows: Array) -> tuple[Array, Array]:
        """The indices of the rows that this rank holds, and their rows in its own matrix."""
        runs, columns = np.divmod(rows, self.spec.width)
        own = np.flatnonzero((columns >= self.start) & (columns < self.stop))
        return own, runs[own] * (self.stop - self.start) + columns[own] - self.start
