"""The `Ops` of the CPU. It computes nothing itself, but records the kernel calls that do."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...util.integers import ceil_div
from ..batch import (
    POSITIONS,
    STATE_IN,
    STATE_OUT,
    WANTED,
    CacheGroup,
    Column,
    Paging,
    rotations,
)
from ..ops import (
    BY_TOKEN,
    Array,
    Attention,
    Constant,
    Convolution,
    Ids,
    Mixture,
    Norm,
    Pointwise,
    Recurrence,
)
from ..shapes import StageTrace
from . import instructions
from .cache import CpuCache
from .kernels import (
    amx,
    attention,
    dots,
    experts,
    lora,
    pointwise,
    products,
    quantized,
    recurrent,
    rope,
    rowwise,
    tiling,
)
from .matrix import CpuMatrix
from .runtime.memory import round_up, row_stride
from .runtime.program import Argument, Input
from .runtime.workspace import Buffer

# A run's inputs are these, then the batch's columns, and then the stage's own inputs.
ROW_COUNT, WANTED_COUNT = Input(0, "int"), Input(1, "int")
INTERMEDIATES, RESULTS = Input(2, "float32"), Input(3, "float32")
SPAN_STARTS, ADAPTERS = Input(4, "int32"), Input(5, "int64")
FIRST_COLUMN = 6

NO_INDICES, NO_FLOATS = np.zeros(1, np.int32), np.zeros(1, np.float32)


@dataclass(frozen=True, kw_only=True, eq=False)
class Activations:
    """A placeholder for a tensor while recording. Columns past the width may hold anything."""

    memory: Buffer | Input
    count: Input  # the row count
    width: int
    stride: int
    first_column: int | None = None  # set if this is a view
    dtype: str = "float32"  # or int32, within one operation


class Call(NamedTuple):
    kernel: Callable[..., None]
    tasks: int
    arguments: tuple[Argument | Activations, ...]
    scratch_bytes: int


class Recorder:
    def __init__(
        self,
        trace: StageTrace,
        caches: Mapping[CacheGroup, CpuCache],
        states: Array | None,
        threads: int,
        capacity: Mapping[Input, int],
        adapter_rank: int = 0,
    ) -> None:
        """`capacity` has the most rows, and the most wanted rows, that the calls will meet."""
        self._trace, self._caches, self._states = trace, caches, states
        self._threads, self._capacity = threads, capacity
        self._adapter_rank = adapter_rank
        self.calls: list[Call] = []
        self._tile_plans: dict[tuple[CacheGroup, tuple[int, ...]], Activations] = {}
        # The weights that may be packed, by their matrices' experts and the row count they meet.
        self.packable = Counter[tuple[int, Input]]()
        self.scratch_per_position = 0  # bytes that attention needs for each position it sees

    def embed(self, table: CpuMatrix, scale: float = 1.0, ids: Ids = BY_TOKEN) -> Activations:
        out, storage = self._new(ROW_COUNT, table.spec.inputs), table.storage
        arguments = (self._column(Column(*ids)), storage.pointer, *storage.layout, float(scale))
        scratch_bytes = storage.scratch_bytes + 4 * out.stride
        self._by_rows(storage.embed, out, *arguments, scratch_bytes=scratch_bytes)
        return out

    def linear(
        self, x: Activations, weight: CpuMatrix, residual: Activations | None = None
    ) -> Activations:
        lowered = self._lower(x, weight) if self._adapter_rank else None
        return self._product(self._operand(x, weight), weight, NO_INDICES, lowered, residual)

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
        y, out = y or x, self._new(x.count, x.width)
        constant = constant if isinstance(constant, np.ndarray) else float(constant)
        operands = (x, x.stride, y, y.stride, y.width < x.width, constant, x.width)
        self._by_rows(pointwise.pointwise, out, pointwise.KINDS[kind], *operands)
        return out

    def experts(
        self,
        x: Activations,
        logits: Activations,
        mixture: Mixture,
        residual: Activations | None = None,
    ) -> Activations:
        """Record a mixture of experts.

        Task counts are fixed, and the kernels read each expert's rows from `starts`.
        """
        up: Any = mixture.up
        down: Any = mixture.down
        rows, count, top_k = x.count, up.spec.experts, mixture.top_k
        scratch = experts.scratch_bytes(count)
        scales = np.ones(count, np.float32) if mixture.scales is None else mixture.scales
        weights = self._new(rows, top_k)
        ids, places, sources = (self._new(rows, top_k, "int32") for _ in range(3))
        sigmoids = mixture.sigmoid_bias is not None
        bias = NO_FLOATS if mixture.sigmoid_bias is None else mixture.sigmoid_bias
        rule = (count, top_k, mixture.renormalise, scales, sigmoids, bias)
        self._by_rows(
            experts.route, weights, logits, logits.stride, *rule, ids, scratch_bytes=scratch
        )
        starts = np.zeros(count + 1, np.int32)
        sorting = (rows, count, top_k, ids, ids.stride, starts, places, sources)
        self._call(experts.sort_picks, 1, *sorting, scratch_bytes=scratch)

        x = self._operand(x, up)
        picks = self._new(rows._replace(times=top_k), x.width)
        self._by_rows(rowwise.copy_rows, picks, True, sources, x, x.stride, x.width)
        inner = self._product(picks, up, starts)
        results = self._product(self._operand(inner, down), down, starts)

        out = self._new(rows, results.width)
        added = (residual is not None, self.whole(residual) if residual else out)
        picked = (top_k, places, weights, weights.stride)
        self._by_rows(experts.combine, out, *picked, results, results.width, *added)
        return out

    def columns(self, x: Activations, start: int, stop: int) -> Activations:
        return replace(x, first_column=(x.first_column or 0) + start, width=stop - start)

    def attend(
        self, q: Activations, k: Activations | None, v: Activations | None, layer: Attention
    ) -> Activations:
        group = CacheGroup.of(layer)
        cache = self._caches[group]
        layout = attention.layout_of(layer, self._trace.kv_index[layer], cache)
        positions, *paging = map(self._column, (POSITIONS, *Paging.of(group)))
        context: tuple[Argument, ...] = (*paging, cache.keys, cache.values, layout)

        queries, k, v = self._new(ROW_COUNT, q.width), k or q, v or q
        angles = self._column(rotations(layer.rope)) if layer.rope else NO_FLOATS
        self._by_rows(
            rope.rotate_and_cache,
            queries,
            *(positions, *context, q, q.stride, k, k.stride, v, v.stride),
            *(angles, *rope.head_settings(layer)),
            scratch_bytes=attention.scratch_bytes(layer),
        )
        out = self._new(ROW_COUNT, q.width)
        biases = layer.distance_bias.values if layer.distance_bias else NO_FLOATS
        sinks = NO_FLOATS if layer.sinks is None else layer.sinks
        softmax = (biases, float(layer.softcap or 0), sinks)
        rows, plan = self._capacity[ROW_COUNT], self._tile_plan(layer)
        splits = attention.head_splits(layer, rows, self._threads)
        self._call(
            attention.attend,
            min(rows * layer.kv_heads * splits, 16 * self._threads),
            *(ROW_COUNT, plan, plan.stride, splits, *context, *softmax, queries, out, out.stride),
            scratch_bytes=attention.scratch_bytes(layer),
        )
        needed = attention.scratch_bytes_per_position(layer)
        self.scratch_per_position = max(self.scratch_per_position, needed)
        return out

    def convolve(self, x: Activations, layer: Convolution) -> Activations:
        out, zeros = self._new(ROW_COUNT, x.width), np.zeros(row_stride(x.width), np.float32)
        settings = (layer.weight, layer.bias, layer.width, layer.taps, layer.silu, zeros)
        self._call(
            recurrent.convolve,
            self._threads,
            *(*self._slots(layer), *settings, x, x.stride, out, out.stride),
            scratch_bytes=0,
        )
        return out

    def scan(
        self,
        q: Activations,
        k: Activations,
        v: Activations,
        steps: Activations,
        beta: Activations | None,
        layer: Recurrence,
    ) -> Activations:
        layout, beta = recurrent.layout_of(layer), beta or steps
        factors = self._new(ROW_COUNT, recurrent.factors_width(layer))
        self._by_rows(
            recurrent.prepare_scan,
            factors,
            *(layout, layer.rates, layer.step_bias, np.array(layer.step_limits, np.float32)),
            *(q, q.stride, k, k.stride, steps, steps.stride, beta, beta.stride),
        )
        out = self._new(ROW_COUNT, v.width)
        skips = np.zeros(layer.heads, np.float32) if layer.skips is None else layer.skips
        self._call(
            recurrent.scan,
            min(recurrent.count_tiles(layer), 4 * self._threads),
            *(*self._slots(layer), layout, skips, factors, factors.stride),
            *(v, v.stride, out, out.stride),
            scratch_bytes=recurrent.scratch_bytes(layer),
        )
        return out

    def take(self, x: Activations) -> Activations:
        out = self._new(WANTED_COUNT, x.width)
        self._by_rows(rowwise.copy_rows, out, True, self._column(WANTED), x, x.stride, x.width)
        return out

    def whole(self, x: Activations) -> Activations:
        """The tensor, copied if it is a view, for kernels that take no stride."""
        return x if x.first_column is None else self._copy(x)

    def _slots(self, layer: Convolution | Recurrence) -> tuple[Argument, ...]:
        """The spans, their slots, the layer's part of the first slot, and the size of a slot."""
        assert self._states is not None
        layer_states, size = (
            self._states[0, self._trace.state_offsets[layer] :],
            self._states.shape[1],
        )
        return (
            ROW_COUNT,
            SPAN_STARTS,
            self._column(STATE_IN),
            self._column(STATE_OUT),
            layer_states,
            size,
        )

    def _lower(self, x: Activations, weight: CpuMatrix) -> Activations:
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
        weight: CpuMatrix,
        starts: Array,
        lowered: Activations | None = None,
        residual: Activations | None = None,
    ) -> Activations:
        out, storage = self._new(x.count, weight.spec.width), weight.storage
        kernel, pointer = self._kernel_for(x, weight)
        if weight.may_pack:
            self.packable[weight.spec.experts, x.count] += weight.weights
        operands = (x.count, weight.spec.experts, starts, x, x.stride, pointer)
        adapted = (lowered, lowered.stride) if lowered else (NO_FLOATS, 0)
        added = self.whole(residual) if residual else out
        mode = products.mode_of(weight.spec, has_residual=residual is not None)
        self._call(
            kernel,
            self._product_tasks(x, weight),
            *(*operands, *storage.layout, *adapted, weight.bias, *mode, added, out, out.stride),
            scratch_bytes=storage.scratch_bytes,
        )
        return out

    def _kernel_for(
        self, x: Activations, weight: CpuMatrix
    ) -> tuple[Callable[..., None], Argument]:
        """A product's kernel, and the weight's pointer under the name that the kernel expects."""
        if not isinstance(storage := weight.storage, quantized.QuantizedWeights):
            return storage.linear, storage.pointer
        fills_tiles = self._most(x.count) >= amx.ROWS * weight.spec.experts
        choose = instructions.for_many_rows if fills_tiles else instructions.for_few_rows
        kernel, suffix = choose(storage.format)
        return kernel, storage.pointer._replace(format=storage.pointer.format + suffix)

    def _product_tasks(self, x: Activations, weight: CpuMatrix) -> int:
        """How many tasks a product gets.

        With few rows, memory favours long streams; with many, small tasks finish evenly.
        """
        groups_each = ceil_div(weight.storage.layout[0], self._threads)
        return min(max(self._most(x.count) // 8, 1), groups_each, 16) * self._threads

    def _operand(self, x: Activations, weight: CpuMatrix) -> Activations:
        """The activations in the form that this weight multiplies."""
        if (order := weight.spec.input_order) is not None:
            given, x = x, self._new(x.count, x.width)
            self._by_rows(
                rowwise.pick_columns, x, given, given.stride, order.astype(np.int32), x.width
            )
        if isinstance(weight.storage, quantized.QuantizedWeights):
            x = self.whole(x)
            # 8-bit floats multiply unrounded activations.
            if weight.storage.format.table == "float8":
                return x
            blocks, words = weight.storage.layout[1], dots.activation_words(weight.storage.format)
            out = self._new(x.count, blocks * words)
            self._by_rows(
                quantized.round_rows, out, x, x.stride, x.width, weight.storage.pointer, words
            )
            return out
        if (
            weight.storage.layout[1] > x.width
        ):  # bfloat16 goes by pairs, and a copy's next column is zero
            return self._copy(x)
        return self.whole(x)

    def _copy(self, x: Activations) -> Activations:
        out = self._new(x.count, x.width)
        self._by_rows(rowwise.copy_rows, out, False, NO_INDICES, x, x.stride, x.width)
        return out

    def _tile_plan(self, layer: Attention) -> Activations:
        """The tiles and teams of a layer's rows. Layers of one shape share a plan."""
        group = CacheGroup.of(layer)
        team_rows = attention.team_rows(layer, self._capacity[ROW_COUNT], self._threads)
        sizes = (*attention.reach(layer), attention.tile_rows(layer), team_rows)
        if (group, sizes) not in self._tile_plans:
            plan = self._tile_plans[group, sizes] = self._new(ROW_COUNT, tiling.COLUMNS, "int32")
            paging = map(self._column, (POSITIONS, *Paging.of(group)))
            batch = (ROW_COUNT, SPAN_STARTS, *paging, self._caches[group].spec.block_size)
            arguments: tuple[Any, ...] = (*batch, *sizes, plan, plan.stride)
            self._call(tiling.plan_tiles, 1, *arguments, scratch_bytes=tiling.SCRATCH_BYTES)
        return self._tile_plans[group, sizes]

    def _column(self, column: Column) -> Input:
        return Input(FIRST_COLUMN + self._trace.columns.index(column), column.dtype)

    def _most(self, count: Input) -> int:
        return self._capacity[count._replace(times=1)] * count.times

    def _new(self, count: Input, width: int, dtype: str = "float32") -> Activations:
        stride = row_stride(width)
        memory = Buffer(floats=self._most(count) * stride)
        return Activations(memory=memory, count=count, width=width, stride=stride, dtype=dtype)

    def _by_rows(
        self,
        kernel: Callable[..., None],
        out: Activations,
        *arguments: Argument | Activations,
        scratch_bytes: int = rowwise.SCRATCH_BYTES,
    ) -> None:
        tasks = min(round_up(self._most(out.count), 4) // 4, self._threads)
        everything = (out.count, *arguments, out, out.stride)
        self._call(kernel, tasks, *everything, scratch_bytes=scratch_bytes)

    def _call(
        self,
        kernel: Callable[..., None],
        tasks: int,
        *arguments: Argument | Activations,
        scratch_bytes: int,
    ) -> None:
        self.calls.append(Call(kernel, tasks, arguments, scratch_bytes))
