"""Records the kernel calls that read weights: lookups of rows, and products."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ...util.integers import ceil_div
from ..batch import WANTED, Column
from ..shapes import StageTrace
from ..specs import BY_TOKEN, Array, Ids
from . import instructions
from .calls import ADAPTERS, NO_FLOATS, NO_INDICES, ROW_COUNT, WANTED_COUNT, Activations, Calls
from .kernels import groupwise, lora, products, quantized, rowwise, selection
from .kernels.terms import terms_named
from .matrix import CpuMatrix
from .mixed_matrix import MixedMatrix
from .runtime.program import Argument, Formatted, Input


class Picks(NamedTuple):
    """How the rows of a product are sorted by expert."""

    starts: Array = NO_INDICES  # each expert's first row
    # If the input still has one row for all its `top_k` picks: the row behind each pick.
    sources: Activations | None = None
    top_k: int = 1

    def rows(self, x: Activations) -> Input:
        return x.count._replace(times=self.top_k) if self.sources else x.count


class Product(NamedTuple):
    """The arguments of a kernel from `linear_kernel` that do not concern its epilogue."""

    kernel: Callable[..., None]
    x: Activations
    offsets: Array
    pointer: Argument
    layout: tuple[int, int, int]
    scratch_bytes: int


class ProductCalls(Calls):
    def __init__(
        self, trace: StageTrace, threads: int, capacity: Mapping[Input, int], adapter_rank: int
    ) -> None:
        super().__init__(trace, threads, capacity)
        self._adapter_rank = adapter_rank
        # The weights that may be packed, by their matrices' experts and the row count they meet.
        self.packable = Counter[tuple[int, Input]]()

    def embed(self, table: CpuMatrix, scale: float = 1.0, ids: Ids = BY_TOKEN) -> Activations:
        out = self._look_up(table, column := self._column(Column(*ids)), scale)
        if table.rows_on_disk:
            self._drive(partial(table.rows_on_disk.look_up, column.number))
        return out

    def _look_up(self, table: CpuMatrix, ids: Input | Activations, scale: float) -> Activations:
        out, storage = self._new(ROW_COUNT, table.spec.inputs), table.storage
        arguments = (ids, storage.pointer, *storage.layout, float(scale))
        scratch_bytes = storage.scratch_bytes + 4 * out.stride
        self._by_rows(storage.embed, out, *arguments, scratch_bytes=scratch_bytes)
        return out

    def linear(
        self, x: Activations, weight: CpuMatrix | MixedMatrix, residual: Activations | None = None
    ) -> Activations:
        if weight.spec.by_heads:
            return self._by_heads(x, weight)
        lowered = self._lower(x, weight) if self._adapter_rank else None
        return self._product(x, weight, Picks(), lowered, residual)

    def _by_heads(self, x: Activations, weight: CpuMatrix | MixedMatrix) -> Activations:
        """Multiply each head as an expert that every row has picked."""
        heads, inputs, width = weight.spec.experts, weight.spec.inputs, weight.spec.width
        starts, rows = np.zeros(heads + 1, np.int32), x.count
        self._call(groupwise.start_heads, 1, rows, heads, starts, scratch_bytes=0)
        spread = self._new(rows._replace(times=heads), inputs)
        target = (0, rows._replace(times=spread.stride), spread, spread.stride)
        arguments = (rows, heads, inputs, x, x.stride, inputs, *target)
        self._call(groupwise.copy_runs, self._row_tasks(rows), *arguments, scratch_bytes=0)
        sums, out = self._product(spread, weight, Picks(starts)), self._new(rows, heads * width)
        source = (sums, sums.stride, rows._replace(times=sums.stride))
        self._by_rows(groupwise.copy_runs, out, heads, width, *source, 0, width)
        return out

    def _lower(self, x: Activations, weight: CpuMatrix | MixedMatrix) -> Activations:
        out = self._new(x.count, lora.HEADER + self._adapter_rank)
        indices = (True, self._column(WANTED)) if x.count == WANTED_COUNT else (False, NO_INDICES)
        self._call(
            lora.lower,
            self._threads,
            *(x.count, ADAPTERS, *indices, weight.index, x, x.stride, x.width),
            *(self._adapter_rank, out, out.stride),
            scratch_bytes=0,
        )
        return out

    def _product(
        self,
        x: Activations,
        weight: CpuMatrix | MixedMatrix,
        picks: Picks,
        lowered: Activations | None = None,
        residual: Activations | None = None,
        out: Activations | None = None,
    ) -> Activations:
        assert not weight.spec.lookup_only
        if isinstance(weight, MixedMatrix):
            product = self._parts_side_by_side(x, weight, picks)
        else:
            product = self._with_operand(x, weight, picks)
        x, experts = product.x, weight.spec.experts
        out = out or self._new(x.count, weight.spec.width)
        operands = (x.count, experts, picks.starts, product.offsets, x, x.stride, product.pointer)
        adapted = (lowered, lowered.stride) if lowered else (NO_FLOATS, 0)
        added = self.whole(residual) if residual else out
        mode = products.mode_of(weight.spec, has_residual=residual is not None)
        # With few rows, memory favours long streams; with many, small tasks finish evenly.
        groups_each = ceil_div(experts * product.layout[0], self._threads)
        self._call(
            product.kernel,
            min(max(self._most(x.count) // 8, 1), groups_each, 16) * self._threads,
            *(*operands, *product.layout, *adapted, weight.bias, *mode, added, out, out.stride),
            scratch_bytes=product.scratch_bytes,
        )
        if isinstance(weight, CpuMatrix) and weight.pages:
            self._drive(weight.pages.multiply)
        return out

    def _parts_side_by_side(self, x: Activations, weight: MixedMatrix, picks: Picks) -> Product:
        sums = self._new(picks.rows(x), weight.sums_width)
        for part, first in zip(weight.parts, weight.first_sums, strict=True):
            self._product(x, part, picks, out=replace(sums, first_column=first))
        offsets = np.zeros(weight.spec.experts, np.int64)
        layout = (products.count_groups(weight.spec), 0, 0)
        return Product(
            selection.linear, sums, offsets, weight.sources, layout, selection.SCRATCH_BYTES
        )

    def _with_operand(self, x: Activations, weight: CpuMatrix, picks: Picks) -> Product:
        """A weight's kernel, with the activations in the form that the kernel multiplies."""
        storage, count = weight.storage, picks.rows(x)
        kernel, pointer = storage.linear, storage.pointer
        if weight.may_pack:
            self.packable[weight.spec.experts, count] += weight.weights
        if (order := weight.spec.input_order) is not None:
            given, x = x, self._new(x.count, x.width)
            arguments = (given, given.stride, order.astype(np.int32), x.width)
            self._by_rows(rowwise.pick_columns, x, *arguments)
        if isinstance(storage, quantized.QuantizedWeights):
            has_many = self._most(count) >= instructions.MANY_ROWS * weight.spec.experts
            choose = instructions.for_many_rows if has_many else instructions.for_few_rows
            kernel, suffix = choose(storage.format)
            pointer = storage.pointer._replace(format=storage.pointer.format + suffix)
            x = self._rounded(self.whole(x), pointer, storage.layout[1])
        else:  # bfloat16 goes by pairs, and a copy's next column is zero
            x = self._copy(x) if storage.layout[1] > x.width else self.whole(x)
        if picks.sources:
            given, x = x, self._new(count, x.width)
            self._by_rows(rowwise.copy_rows, x, True, picks.sources, given, given.stride, x.width)
        offsets = weight.offsets
        if pages := weight.pages:
            pointer, offsets = pages.pointer_like(pointer), pages.offsets
        return Product(kernel, x, offsets, pointer, storage.layout, storage.scratch_bytes)

    def _rounded(self, x: Activations, pointer: Formatted, blocks: int) -> Activations:
        terms = terms_named(pointer.format)
        if terms.form.table == "float8":  # those multiply unrounded activations
            return x
        out = self._new(x.count, blocks * terms.activation_words)
        self._by_rows(quantized.round_rows, out, x, x.stride, x.width, pointer)
        return out
