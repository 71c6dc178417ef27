"""The interface of every source of tensors."""

from collections.abc import Set
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...backends.ops import Array
from .matrices import StoredMatrix

Shape = tuple[int, ...]


class TensorEntry(NamedTuple):
    """Where a tensor lies in a weights file."""

    path: Path
    offset: int
    dtype: str  # as safetensors names it
    shape: Shape


class Tensors(Protocol):
    """Where tensors come from."""

    def names(self) -> Set[str]:
        """The tensors that are stored."""

    def dtype(self, name: str, shape: Shape) -> np.dtype[Any]:
        """The tensor's type, after checking that it exists and has that shape."""

    def read(self, name: str, shape: Shape, start: int, stop: int, row: Shape) -> Array:
        """A run of its rows. `row` is their shape, which is some of the last of its axes."""

    def matrix(self, name: str) -> StoredMatrix | None:
        """The tensor, if it is stored as a matrix's rows and not as transformers has it."""
