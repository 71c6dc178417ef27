"""Seeded tensors, made from config.json alone."""

import math
import zlib
from typing import Any

import numpy as np

from ...backends.specs import BFLOAT16, Array
from ...util import exact
from .base import Shape
from .matrices import StoredMatrix


class DummyTensors:
    """Seeded tensors: norm weights near 1 and small matrices, so activations stay in their usual
    range.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        named = config.get("dtype") or config.get("torch_dtype")
        self._dtype = np.dtype(named) if named in ("float16", "float32") else BFLOAT16
        self._tables: dict[tuple[float, float], Array] = {}

    def names(self) -> set[str]:
        return set()

    def dtype(self, name: str, shape: Shape) -> np.dtype[Any]:
        return self._dtype

    def read(self, name: str, shape: Shape, start: int, stop: int, row: Shape) -> Array:
        is_scale = len(shape) == 1 and not name.endswith("bias")
        table = self._table(1.0, 0.1) if is_scale else self._table(0.0, 1 / math.sqrt(shape[-1]))
        size = math.prod(row)
        picks = exact.random_shorts(zlib.crc32(name.encode()), (stop - start) * size, start * size)
        return table.take(picks).reshape(-1, *row)

    def rows(self, name: str, shape: Shape) -> StoredMatrix:
        return _DummyRows(self, name, (shape[0], shape[1]))

    def matrix(self, name: str) -> None:
        return None

    def _table(self, mean: float, spread: float) -> Array:
        if (mean, spread) not in self._tables:
            values = (mean + spread * exact.normal_quantiles()).astype(np.float32)
            if self._dtype == BFLOAT16:  # cut short, not rounded
                values = (values.view(np.uint32) & 0xFFFF0000).view(np.float32)
            self._tables[mean, spread] = values.astype(self._dtype)
        return self._tables[mean, spread]


class _DummyRows(StoredMatrix):
    def __init__(self, tensors: DummyTensors, name: str, shape: tuple[int, int]) -> None:
        self._tensors, self._name, self.shape = tensors, name, shape
        self.dtype = tensors.dtype(name, shape)
        self.row_bytes = shape[1] * self.dtype.itemsize

    def take(self, rows: Array) -> Array:
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        bounds = [(int(run[0]), int(run[-1]) + 1) for run in runs]
        read = self._tensors.read
        return np.concatenate([read(self._name, self.shape, *x, self.shape[1:]) for x in bounds])
