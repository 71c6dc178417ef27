"""Tensors in another type than the stored one."""

from collections.abc import Set
from typing import Any

import numpy as np

from ...backends.specs import BFLOAT16, Array
from .base import Shape, Tensors
from .matrices import StoredMatrix

DTYPES: dict[str, Any] = {
    "bfloat16": BFLOAT16,
    "float16": np.float16,
    "half": np.float16,
    "float32": np.float32,
    "float": np.float32,
}


class ConvertedTensors:
    """Tensors converted to one type. Rounding is to nearest, with ties to even, as in PyTorch."""

    def __init__(self, tensors: Tensors, dtype: str) -> None:
        self._tensors, self._dtype = tensors, np.dtype(DTYPES[dtype])

    def names(self) -> Set[str]:
        return self._tensors.names()

    def dtype(self, name: str, shape: Shape) -> np.dtype[Any]:
        self._tensors.dtype(name, shape)
        return self._dtype

    def rows(self, name: str, shape: Shape) -> StoredMatrix:
        return self._tensors.rows(name, shape)

    def matrix(self, name: str) -> StoredMatrix | None:
        return self._tensors.matrix(name)

    def read(self, name: str, shape: Shape, start: int, stop: int, row: Shape) -> Array:
        stored = self._tensors.read(name, shape, start, stop, row)
        if stored.dtype == self._dtype:
            return stored
        with np.errstate(over="ignore"):
            values = stored.astype(np.float32, copy=False).astype(self._dtype, copy=False)
        if np.isfinite(stored[np.isinf(values)]).any():
            raise ValueError(f"the tensor {name} has values too large for dtype {self._dtype.name}")
        return values
