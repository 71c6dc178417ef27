"""The interface of every source of tensors."""

from collections.abc import Set
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...backends.specs import Array
from .matrices import StoredMatrix

Shape = tuple[int, ...]


class TensorEntry(NamedTuple):
    """Where a tensor lies in a weights file."""

    path: Path
    offset: int
    dtype: str  # as safetensors names it
    shape: Shape


class Tensors(Protocol):
    """A source of tensors by name."""

    def names(self) -> Set[str]:
        """The tensors that are stored."""

    def dtype(self, name: str, shape: Shape) -> np.dtype[Any]:
        """The tensor's type, after checking that it exists and has that shape."""

    def read(self, name: str, shape: Shape, start: int, stop: int, row: Shape) -> Array:
        """Rows `start` to `stop` of a tensor.

        `row` is one row's shape, made of the tensor's last axes.
        """

    def rows(self, name: str, shape: Shape) -> StoredMatrix:
        """A tensor of floats or integers, in its stored type, from which any rows can be taken."""

    def matrix(self, name: str) -> StoredMatrix | None:
        """The tensor as a `StoredMatrix`, or None if it is stored in transformers' own layout."""
