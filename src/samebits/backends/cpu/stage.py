"""Records a model's operations as kernel calls, once for each power-of-two row count."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base import Array, Batch
from .cache import CpuCache
from .kernels import attention, dots, matmul, quantized, rowwise
from .kernels.matmul import Packed
from .runtime.memory import GROUP, allocate, round_up, row_stride
from .runtime.program import Argument, Input, Program
from .runtime.threads import Threads

# A run's inputs are these counts, the batch's fields, and then the stage's own inputs.
ROWS, WANTED = Input(0, "int"), Input(1, "int")
BATCH: Any = Batch._make(
    Input(number, "float32" if name == "rotations" else "int32")
    for number, name in enumerate(Batch._fields, 2)
)
NO_BATCH = (0,) * len(BATCH)


@dataclass(frozen=True)
class Norm:
    values: Array  # padded with zeros
    width: int


@dataclass(eq=False)
class Rows:
    """Stands for activations while recording. Columns are zero from the width to a whole group."""

    data: Any  # an array or an Input
    count: Input
    stride: int
    spares: list[Array] | None = None

    def __del__(self) -> None:
        # Calls run in order, so once the model drops a result its memory may serve the next.
        if self.spares is not None:
            self.spares.append(self.data)


class Recorder:
    """The `Ops` of the CPU."""

    def __init__(self, threads: Threads, cache: CpuCache, rows: int, wanted: int) -> None:
        self.program, self.cache = Program(threads), cache
        self.scratch_per_position = 0
        self._threads = threads.count
        self._capacity = {ROWS: rows, WANTED: wanted}
        self._spares: dict[tuple[int, int], list[Array]] = defaultdict(list)

    def embed(self, table: Packed, scale: float = 1.0) -> Rows:
        out = self._new(ROWS, row_stride(table.spec.inputs))
        arguments = (BATCH.tokens, table.data, *table.layout, float(scale))
        kernel = quantized.embed if table.spec.bits else matmul.embed
        self._by_rows(kernel, out, *arguments, scratch_bytes=4 * out.stride)
        return out

    def linear(self, x: Rows, weight: Packed, residual: Rows | None = None) -> Rows:
        out = self._new(x.count, row_stride(weight.width))
        mode = matmul.GATED if weight.spec.gated else matmul.RESIDUAL if residual else matmul.PLAIN
        groups, kernel = weight.layout[0], quantized.linear if weight.spec.bits else matmul.linear
        x = self._rounded(x, weight)
        # Few rows are bound by memory, which likes long streams; many want an even finish.
        each = min(max(self._capacity[x.count] // 8, 1), -(-groups // self._threads), 16)
        self.program.call(
            kernel,
            each * self._threads,
            *(x.count, x.data, x.stride, weight.data, *weight.layout),
            *(weight.bias, mode, (residual or out).data, out.data, out.stride),
            scratch_bytes=matmul.SCRATCH_BYTES,
        )
        return out

    def norm(self, x: Rows, weight: Norm, eps: float, residual: Rows | None = None) -> Rows:
        out = self._new(x.count, x.stride)
        added = (residual is not None, (residual or x).data)
        self._by_rows(rowwise.norm, out, x.data, weight.values, weight.width, float(eps), *added)
        return out

    def wanted(self, x: Rows) -> Rows:
        out = self._new(WANTED, x.stride)
        self._by_rows(rowwise.gather, out, BATCH.wanted, x.data)
        return out

    def attend(
        self, qkv: Rows, layer: int, heads: int, qk_norm: tuple[Norm, Norm] | None, eps: float
    ) -> Rows:
        cache, spec = self.cache, self.cache.spec
        layout = [layer, heads, spec.kv_heads, spec.head_dim, cache.num_blocks, spec.block_size]
        paging = (BATCH.positions, BATCH.planes, BATCH.tables, BATCH.blocks)
        context = (*paging, cache.keys, cache.values, np.array(layout, np.int64))
        queries, out = (self._new(ROWS, row_stride(heads * spec.head_dim)) for _ in range(2))
        norms = [norm.values for norm in qk_norm] if qk_norm else [0.0, 0.0]
        rotation = (qkv.data, qkv.stride, BATCH.rotations, bool(qk_norm), *norms, float(eps))
        self._by_rows(attention.rotate_and_cache, queries, *context, *rotation)

        group = heads // spec.kv_heads
        tile = attention.tile_rows(group)
        self.scratch_per_position = 4 * tile * group
        self.program.call(
            attention.attend,
            min(self._capacity[ROWS] * spec.kv_heads, 16 * self._threads),
            *(ROWS, *context, queries.data, tile, out.data, out.stride),
            scratch_bytes=attention.scratch_bytes(group, spec.head_dim, 0),
        )
        return out

    def _rounded(self, x: Rows, weight: Packed) -> Rows:
        """The activations in the form that this weight multiplies."""
        if not weight.spec.bits:
            return x
        blocks, words = weight.layout[1], dots.activation_words(weight.spec.bits)
        out = self._new(x.count, row_stride(blocks * words))
        self._by_rows(quantized.round_rows, out, x.data, x.stride, weight.data, blocks, words)
        return out

    def _new(self, count: Input, stride: int) -> Rows:
        shape = (self._capacity[count], stride)
        spares = self._spares[shape]
        return Rows(spares.pop() if spares else allocate(shape, np.float32), count, stride, spares)

    def _by_rows(
        self, kernel: Callable[..., None], out: Rows, *arguments: Argument, scratch_bytes: int = 0
    ) -> None:
        tasks = min(round_up(self._capacity[out.count], 4) // 4, self._threads)
        everything = (out.count, *arguments, out.data, out.stride)
        self.program.call(kernel, tasks, *everything, scratch_bytes=scratch_bytes)


class CpuStage:
    def __init__(
        self, threads: Threads, function: Callable[..., tuple[Rows, ...]], cache: CpuCache
    ) -> None:
        self._threads, self._function, self._cache = threads, function, cache
        self._recorded: dict[tuple[int, int], tuple[Recorder, tuple[Rows, ...]]] = {}

    def __call__(self, batch: Batch | None, *inputs: Array) -> tuple[Array, ...]:
        counts = (len(batch.tokens), len(batch.wanted)) if batch else (len(inputs[0]), 0)
        key = (_bucket(counts[0]), _bucket(counts[1]))
        if key not in self._recorded:
            ops = Recorder(self._threads, self._cache, *key)
            given = [
                Rows(Input(number, "float32"), ROWS, x.shape[1])
                for number, x in enumerate(inputs, 2 + len(BATCH))
            ]
            self._recorded[key] = ops, self._function(ops, *given)
        ops, results = self._recorded[key]
        context = int(batch.positions.max()) if batch and ops.scratch_per_position else 0
        values: Any = (*counts, *(batch or NO_BATCH), *inputs)
        ops.program.run(values, context * ops.scratch_per_position)
        # A stage with no layers hands back its input.
        arrays = (values[x.data.number] if isinstance(x.data, Input) else x.data for x in results)
        return tuple(a[: counts[x.count.number]] for a, x in zip(arrays, results, strict=True))


def _bucket(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def pad_vector(values: Array) -> Norm:
    padded = np.zeros(round_up(len(values), GROUP), np.float32)
    padded[: len(values)] = values
    return Norm(padded, len(values))
