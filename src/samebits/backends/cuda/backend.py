"""The `Backend` of an NVIDIA GPU."""

from collections import abc
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import triton

from ..base import CacheSpec
from ..batch import CacheGroup
from ..draws import Draw, Score
from ..ops import BFLOAT16, Array, MatrixSpec, Piece
from ..shapes import StageTrace
from .cache import CudaCache
from .kernels import sampling, scoring
from .kernels.matmul import Weight
from .ops import OPERATIONS
from .runtime.device import Device
from .runtime.gpu import Gpu
from .runtime.queue import TYPES, LazyTensor, Queue
from .stage import CudaStage


def open_device(memory_share: float) -> Device:
    if triton.knobs.runtime.interpret:
        from .runtime.interpreter import (
            Interpreter,  # reaches into Triton, which a GPU need not risk
        )

        return Interpreter(memory_share)
    return Gpu(memory_share)


class CudaBackend:
    """With `compute_in_float32`, weights keep their type and all else is float32. Otherwise
    weights and activations share the 16-bit type that suits the first weight to load.
    """

    name = "cuda"
    cache_dtype: np.dtype[Any] = np.dtype(np.float16)
    cache_share = 1.0  # `free_memory` already keeps to gpu_memory_utilization

    def __init__(self, device: Device, *, compute_in_float32: bool) -> None:
        self.identity = f"cuda {device.architecture} triton {triton.__version__}"
        self._device, self._queue = device, Queue(device)
        self._float32 = compute_in_float32
        self._dtype: torch.dtype | None = torch.float32 if compute_in_float32 else None
        self._owned: list[torch.Tensor] = []  # the matrices and the caches

    def implements(self, operation: str) -> bool:
        return operation in OPERATIONS

    def free_memory(self) -> int:
        return self._device.free_memory()

    def matrix_bytes(self, spec: MatrixSpec) -> int:
        return spec.outputs * spec.inputs * self._weight_type(spec.dtype).itemsize

    def matrix(self, spec: MatrixSpec, pieces: Iterable[Piece], bias: Array | None) -> Weight:
        dtype, place = self._weight_type(spec.dtype), self._device.place
        self._dtype = self._dtype or dtype
        data = self._device.empty(spec.outputs, spec.inputs, dtype=dtype)
        self._owned.append(data)
        rows = np.arange(spec.outputs)
        if spec.gated:
            rows = rows % (spec.outputs // 2) * 2 + rows // (spec.outputs // 2)
        targets, start = torch.from_numpy(rows).to(place), 0
        for piece in pieces:
            assert isinstance(piece, np.ndarray)
            data.index_copy_(0, targets[start : start + len(piece)], self._move(piece).to(dtype))
            start += len(piece)
        biases = None if bias is None else self.vector(bias[np.argsort(rows)])
        self._device.wait()
        return Weight(spec, data, biases)

    def vector(self, values: Array) -> torch.Tensor:
        return self._move(np.array(values, np.float32))

    def cache(self, spec: CacheSpec, num_blocks: int) -> CudaCache:
        cache = CudaCache(self._queue, spec, num_blocks)
        self._owned.append(cache.data)
        return cache

    def empty(self, rows: int, width: int) -> torch.Tensor:
        self._owned.append(self._device.empty(rows, width, dtype=torch.float32))
        return self._owned[-1]

    def stage(
        self,
        trace: StageTrace,
        caches: Mapping[CacheGroup, CudaCache],
        states: torch.Tensor | None = None,
    ) -> CudaStage:
        self._dtype = self._dtype or self._weight_type(BFLOAT16)
        return CudaStage(self._queue, trace, caches, self._dtype)

    def upload(self, rows: Array) -> LazyTensor:
        values = np.array(rows, np.float32)
        return LazyTensor.made_by(
            self._queue, len(rows), lambda x: x.view(values.shape).clone(), values
        )

    def download(self, x: LazyTensor, width: int) -> Array:
        return self._queue.fetch(lambda: x.data[:, :width].float())

    def concat(self, parts: abc.Sequence[LazyTensor]) -> LazyTensor:
        held = list(parts)
        if len(held) == 1:
            return held[0][:]
        count = sum(map(len, held))
        return LazyTensor.made_by(self._queue, count, lambda: torch.cat([x.data for x in held]))

    def sample(self, logits: LazyTensor, vocab: int, draws: abc.Sequence[Draw]) -> list[int]:
        return sampling.sample(self._queue, logits, vocab, draws)

    def score(
        self, logits: LazyTensor, vocab: int, tokens: abc.Sequence[int], top: int
    ) -> list[Score]:
        return scoring.score(self._queue, logits, vocab, tokens, top)

    def close(self) -> None:
        """Frees memory at once. Left to PyTorch, it would stay this process's until it ends."""
        self._queue.deferred.clear()
        while self._owned:
            self._owned.pop().untyped_storage().resize_(0)
        self._device.release()

    def _weight_type(self, stored: np.dtype[Any]) -> torch.dtype:
        # The interpreter's bfloat16 arithmetic is wrong.
        has_bfloat16 = not self._device.interpreted
        if self._float32 and stored == BFLOAT16:
            return torch.bfloat16 if has_bfloat16 else torch.float32
        if self._float32:
            return TYPES[stored]
        usual = torch.bfloat16 if has_bfloat16 and stored != np.float16 else torch.float16
        return self._dtype or usual

    def _move(self, values: Array) -> torch.Tensor:
        own = np.require(values, requirements=["C", "W"])
        if own.dtype == BFLOAT16:
            return torch.from_numpy(own.view(np.int16)).view(torch.bfloat16).to(self._device.place)
        return torch.from_numpy(own).to(self._device.place)
