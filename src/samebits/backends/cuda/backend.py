"""The `Backend` of an NVIDIA GPU."""

from collections import abc
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
import triton

from ..base import CacheSpec
from ..batch import CacheGroup
from ..draws import Draw, Score
from ..shapes import StageTrace
from ..specs import BFLOAT16, Array, LowRank, MatrixSpec, Piece
from .cache import CudaCache
from .kernels import lora, sampling, scoring
from .matrix import CudaMatrix
from .runtime.device import Device
from .runtime.gpu import Gpu
from .runtime.memory import LastingRows
from .runtime.queue import TYPES, LazyTensor, Queue
from .stage import CudaStage

Holder = CudaMatrix | CudaCache | LastingRows


def open_device(memory_share: float) -> Device:
    if triton.knobs.runtime.interpret:
        # Imported late, since it reaches into Triton's internals.
        from .runtime.interpreter import Interpreter

        return Interpreter(memory_share)
    return Gpu(memory_share)


class CudaBackend:
    """A GPU's back end.

    With `compute_in_float32`, weights keep their type and all else is float32. Otherwise weights
    and activations share the 16-bit type that suits the first weight to load.
    """

    name = "cuda"
    cache_dtype: np.dtype[Any] = np.dtype(np.float16)
    cache_share = 1.0  # `free_memory` already keeps to gpu_memory_utilization
    allocates_lazily = False

    def __init__(self, device: Device, *, compute_in_float32: bool) -> None:
        bits = 32 if compute_in_float32 else 16
        self.identity = f"cuda {device.architecture} triton {triton.__version__} in {bits} bits"
        self._device, self._queue, self.place = device, Queue(device), device.place
        self._float32 = compute_in_float32
        self._dtype: torch.dtype | None = torch.float32 if compute_in_float32 else None
        self._holders, self._stages = WeakSet[Holder](), WeakSet[CudaStage]()
        self._matrices = 0

    def free_memory(self) -> int:
        return self._device.free_memory()

    def avoid_float16(self) -> None:
        if not self._float32:  # the interpreter has no bfloat16
            self._dtype = torch.float32 if self._device.interpreted else torch.bfloat16
            self.identity += ", without float16"

    def keeps(self, spec: MatrixSpec) -> bool:
        return not spec.mixed and all(form.is_basic for form in spec.stored_formats)

    def matrix_bytes(self, spec: MatrixSpec) -> int:
        return CudaMatrix.bytes_for(spec, self._weight_type(spec.dtype))

    def matrix(self, spec: MatrixSpec, pieces: Iterable[Piece], bias: Array | None) -> CudaMatrix:
        dtype = self._weight_type(spec.dtype)
        self._dtype = self._dtype or dtype
        matrix = CudaMatrix(self._device, spec, dtype, self._matrices)
        self._matrices += 1
        self._holders.add(matrix)
        self.write_rows(matrix, np.arange(spec.experts * spec.outputs), pieces)
        if bias is not None:
            self.write_bias(matrix, bias)
        return matrix

    def write_rows(self, matrix: CudaMatrix, rows: Array, pieces: Iterable[Piece]) -> None:
        with self._queue.at_once():
            matrix.write(rows, pieces)

    def write_bias(self, matrix: CudaMatrix, bias: Array) -> None:
        with self._queue.at_once():
            matrix.write_bias(bias)

    def quantized_copy(self, matrix: CudaMatrix, bits: int) -> CudaMatrix:
        with self._queue.at_once():
            return matrix.quantized_copy(bits)

    def vector(self, values: Array) -> torch.Tensor:
        vector = self._device.empty(len(values), dtype=torch.float32)
        self.write_vector(vector, values)
        return vector

    def write_vector(self, vector: torch.Tensor, values: Array) -> None:
        with self._queue.at_once():
            vector.copy_(self._device.move(np.asarray(values, np.float32)))

    def adapter(self, terms: Iterable[LowRank]) -> lora.CudaAdapter:
        with self._queue.at_once():
            return lora.CudaAdapter(self._device, self._matrices, terms)

    def cache(self, spec: CacheSpec, num_blocks: int) -> CudaCache:
        self._holders.add(cache := CudaCache(self._queue, spec, num_blocks))
        return cache

    def empty(self, rows: int, width: int) -> LastingRows:
        self._holders.add(lasting := LastingRows(self._queue, rows, width))
        return lasting

    def discard(self, holders: Iterable[Holder]) -> None:
        self._queue.deferred.clear()  # work left by an interrupted step
        for stage in self._stages:
            stage.graphs.clear()
        for holder in holders:
            holder.free()
        self._device.release()

    def stage(
        self,
        trace: StageTrace,
        caches: Mapping[CacheGroup, CudaCache],
        states: LastingRows | None = None,
    ) -> CudaStage:
        self._dtype = self._dtype or self._weight_type(BFLOAT16)
        self._stages.add(stage := CudaStage(self._queue, trace, caches, states, self._dtype))
        return stage

    def upload(self, rows: Array) -> LazyTensor:
        values = np.array(rows, np.float32)
        return LazyTensor.made_by(
            self._queue, len(rows), lambda x: x.view(values.shape).clone(), values
        )

    def download(self, x: LazyTensor, width: int) -> Array:
        return self._queue.fetch(lambda: x.data[:, :width].float())

    def from_torch(self, rows: torch.Tensor) -> LazyTensor:
        """A copy of a trainer's rows, made on the device."""
        copy = partial(rows.detach().clone, memory_format=torch.contiguous_format)
        return LazyTensor.made_by(self._queue, len(rows), copy)

    def to_torch(self, x: LazyTensor, width: int) -> torch.Tensor:
        self._queue.run()
        return x.data[:, :width].float().contiguous()

    def concat(self, parts: abc.Sequence[LazyTensor]) -> LazyTensor:
        held = list(parts)
        if len(held) == 1:
            return held[0][:]
        count = sum(map(len, held))
        return LazyTensor.made_by(self._queue, count, lambda: torch.cat([x.data for x in held]))

    def sample(self, logits: LazyTensor, vocab: int, draws: abc.Sequence[Draw]) -> list[int]:
        return sampling.sample(self._queue, logits, vocab, draws)

    def process(self, logits: LazyTensor, vocab: int, draws: abc.Sequence[Draw]) -> LazyTensor:
        return sampling.process(self._queue, logits, vocab, draws)

    def score(
        self, logits: LazyTensor, vocab: int, tokens: abc.Sequence[int], top: int
    ) -> list[Score]:
        return scoring.score(self._queue, logits, vocab, tokens, top)

    def close(self) -> None:
        """Free the memory at once. PyTorch would keep it until the process ends."""
        self.discard(list(self._holders))

    def _weight_type(self, stored: np.dtype[Any]) -> torch.dtype:
        # The interpreter's bfloat16 arithmetic is wrong.
        has_bfloat16 = not self._device.interpreted
        if self._float32 and stored == BFLOAT16:
            return torch.bfloat16 if has_bfloat16 else torch.float32
        if self._float32:
            return TYPES[stored]
        usual = torch.bfloat16 if has_bfloat16 and stored != np.float16 else torch.float16
        return self._dtype or usual
