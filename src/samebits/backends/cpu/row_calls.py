"""Records the operations that have no weight matrix, and treat each row on its own."""

from dataclasses import replace
from typing import get_args

import numpy as np

from ..batch import WANTED, host_rows, rotations
from ..specs import ByColumn, Constant, Groupwise, HostRows, Norm, Pointwise, Rotation
from .calls import NO_FLOATS, ROW_COUNT, WANTED_COUNT, Activations, Arguments, Calls
from .kernels import groupwise, pointwise, rope, rowwise
from .runtime.program import Argument


class RowCalls(Calls):
    def from_host(self, rows: HostRows) -> Activations:
        out, source = self._new(ROW_COUNT, rows.width), self._column(host_rows(rows))
        self._by_rows(groupwise.copy_runs, out, 1, rows.width, source, rows.width, 0, 0, 0)
        return out

    def norm(self, x: Activations, norm: Norm, residual: Activations | None = None) -> Activations:
        x, out = self.whole(x), self._new(x.count, x.width)
        added = (residual is not None, self.whole(residual or x))
        bias = (norm.bias is not None, NO_FLOATS if norm.bias is None else norm.bias)
        groups = (norm.groups, norm.width // norm.groups)
        settings = (norm.weight, norm.centred, *bias, *groups, float(norm.eps))
        self._by_rows(rowwise.norm, out, x, *settings, *added)
        return out

    def pointwise(
        self,
        kind: Pointwise,
        x: Activations,
        y: Activations | None = None,
        constant: Constant = 1.0,
    ) -> Activations:
        out, by_column = self._new(x.count, x.width), kind in get_args(ByColumn)
        second: Arguments = (
            (y, y.stride, y.width < x.width) if y else (_given(constant), 0, not by_column)
        )
        operands = (x, x.stride, *second, x.width)
        self._by_rows(pointwise.pointwise, out, pointwise.KINDS[kind], *operands)
        return out

    def groupwise(self, x: Activations, rule: Groupwise) -> Activations:
        out = self._new(x.count, rule.result_width(x.width))
        settings = (rule.groups, x.width // rule.groups, _given(rule.constant), rule.rounds)
        self._by_rows(groupwise.groupwise, out, groupwise.KINDS[rule.kind], *settings, x, x.stride)
        return out

    def blend(
        self, weights: Activations, x: Activations, parts: int, residual: Activations | None = None
    ) -> Activations:
        sums, length = weights.width // parts, x.width // parts
        out = self._new(x.count, sums * length)
        added = (residual is not None, self.whole(residual) if residual else out)
        operands = (weights, weights.stride, x, x.stride, *added)
        self._by_rows(groupwise.blend, out, parts, sums, length, *operands)
        return out

    def columns(self, x: Activations, start: int, stop: int) -> Activations:
        return replace(x, first_column=(x.first_column or 0) + start, width=stop - start)

    def join(self, *parts: Activations, groups: int = 1) -> Activations:
        out, offset = self._new(parts[0].count, sum(part.width for part in parts)), 0
        for part in parts:
            length = part.width // groups
            runs = (groups, length, part, part.stride, length)
            self._by_rows(groupwise.copy_runs, out, *runs, offset, out.width // groups)
            offset += length
        return out

    def rotate(self, x: Activations, rotation: Rotation) -> Activations:
        out, (table, heads, start, interleaved, backwards) = self._new(x.count, x.width), rotation
        angles = (self._column(rotations(table)), table.dim // 2)
        pairs = (heads, x.width // heads, start, interleaved, -1.0 if backwards else 1.0)
        self._by_rows(rope.rotate, out, *angles, *pairs, x, x.stride)
        return out

    def take(self, x: Activations) -> Activations:
        out = self._new(WANTED_COUNT, x.width)
        self._by_rows(rowwise.copy_rows, out, True, self._column(WANTED), x, x.stride, x.width)
        return out


def _given(constant: Constant) -> Argument:
    return constant if isinstance(constant, np.ndarray) else float(constant)
