"""The `Backend` of the CPU."""

import math
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ...util import host
from ..base import CacheSpec
from ..batch import CacheGroup
from ..draws import Draw, Score, pack_draws
from ..ops import Array, MatrixSpec
from ..shapes import StageTrace
from .cache import CpuCache
from .kernels import matmul, quantized, sampling
from .kernels.matmul import Packed
from .runtime.memory import GROUP, HUGE_PAGE, Arena, allocate, row_stride
from .runtime.program import Argument, run_once
from .runtime.threads import Threads
from .runtime.workspace import Workspace
from .stage import CpuStage


class CpuBackend:
    name = identity = "cpu"
    cache_dtype: np.dtype[Any] = np.dtype(np.float16)
    cache_share = 0.5

    def __init__(self, threads: int) -> None:
        self._threads = Threads(threads)
        self._arena = Arena()
        self._intermediates = Workspace()  # stages run one at a time, so they share it

    def implements(self, operation: str) -> bool:
        return True

    def free_memory(self) -> int:
        return host.free_memory()

    def tasks_done(self) -> int:
        return self._threads.tasks_done

    def matrix_bytes(self, spec: MatrixSpec) -> int:
        if spec.bits:
            return math.prod(quantized.shape(spec))
        return matmul.count_groups(spec) * GROUP * spec.inputs * spec.dtype.itemsize

    def matrix(self, spec: MatrixSpec, pieces: Iterable[Array], bias: Array | None) -> Packed:
        data = (quantized if spec.bits else matmul).pack(self._threads, self._arena, spec, pieces)
        biases = np.zeros(matmul.count_groups(spec) * GROUP, np.float32)
        if bias is not None:
            biases[matmul.columns(spec)] = bias
        return Packed(spec, data, biases)

    def vector(self, values: Array) -> Array:
        padded = np.zeros(row_stride(len(values)), np.float32)
        padded[: len(values)] = values
        return padded

    def cache(self, spec: CacheSpec, num_blocks: int) -> CpuCache:
        return CpuCache(spec, num_blocks)

    def empty(self, rows: int, width: int) -> Array:
        return allocate((rows, row_stride(width)), np.float32, huge_pages=4 * width >= HUGE_PAGE)

    def stage(
        self, trace: StageTrace, caches: Mapping[CacheGroup, CpuCache], states: Array | None = None
    ) -> CpuStage:
        return CpuStage(self._threads, self._intermediates, trace, caches, states)

    def upload(self, rows: Array) -> Array:
        padded = np.zeros((len(rows), row_stride(rows.shape[1])), np.float32)
        padded[:, : rows.shape[1]] = rows
        return padded

    def download(self, x: Array, width: int) -> Array:
        return x[:, :width].copy()

    def concat(self, parts: abc.Sequence[Array]) -> Array:
        return np.concatenate(parts)

    def sample(self, logits: Array, vocab: int, draws: abc.Sequence[Draw]) -> list[int]:
        extras = np.zeros((len(draws), sampling.EXTRAS), np.int64)
        for row, draw in enumerate(draws):
            if draw.edits is not None:
                extras[row, sampling.EDITS] = draw.edits.ctypes.data
                extras[row, sampling.NUM_EDITS] = len(draw.edits)
            if draw.allowed is not None:
                extras[row, sampling.ALLOWED] = draw.allowed.ctypes.data
        tokens = np.empty(len(draws), np.int32)
        self._by_rows(sampling.sample, logits, vocab, *pack_draws(draws, vocab), extras, tokens)
        return tokens.tolist()

    def score(self, logits: Array, vocab: int, tokens: abc.Sequence[int], top: int) -> list[Score]:
        ids = np.empty((len(tokens), top + 1), np.int32)
        ids[:, 0] = tokens
        logprobs, ranks = np.empty(ids.shape, np.float32), np.empty(len(ids), np.int32)
        self._by_rows(sampling.score, logits, vocab, top, ids, logprobs, ranks)
        rows = zip(logprobs.tolist(), ranks.tolist(), ids.tolist(), strict=True)
        return [Score(values[0], rank, best[1:], values[1:]) for values, rank, best in rows]

    def close(self) -> None:
        self._threads.close()

    def _by_rows(
        self, kernel: Callable[..., None], logits: Array, vocab: int, *arguments: Argument
    ) -> None:
        rows, stride = logits.shape
        everything = (rows, logits, stride, vocab, *arguments)
        run_once(
            self._threads, kernel, rows, *everything, scratch_bytes=sampling.scratch_bytes(vocab)
        )
