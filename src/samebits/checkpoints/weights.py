"""Moves tensors to a back end a piece at a time, and hashes them on the way."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xxhash

from ..backends.base import Array, Backend, Matrix, MatrixSpec, Vector, to_float32
from .safetensors import Shape, Tensors

log = logging.getLogger(__name__)

PIECE = 1 << 20  # elements read at once
HARMLESS = ("rotary_emb.inv_freq", "freqs_cis")  # tables that are computed, not loaded


class Weights:
    """Without `progress` this is a dry run: it checks every tensor and counts bytes, no more."""

    def __init__(
        self,
        tensors: Tensors,
        backend: Backend,
        bits: int | None,
        progress: Callable[[int], object] | None = None,
    ) -> None:
        self._tensors, self._backend, self._progress = tensors, backend, progress
        self._bits = bits
        self._used: set[str] = set()
        self.bytes = 0
        self.hash = xxhash.xxh3_128()

    def array(self, name: str, *shape: int) -> Array:
        """A whole tensor on the host, for a model that must rearrange it."""
        dtype = self._check(name, shape)
        if not self._progress:
            return np.broadcast_to(np.zeros((), dtype), shape)
        return np.concatenate(list(self._pieces(name, shape)))

    def floats(self, name: str, *shape: int) -> Array:
        return to_float32(self.array(name, *shape))

    def vector(self, name: str, size: int) -> Vector:
        return self._backend.vector(self.floats(f"{name}.weight", size))

    def linear(
        self,
        outputs: dict[str, int],
        inputs: int,
        bias: bool = False,
        gated: bool = False,
        delicate: bool = False,
    ) -> Matrix:
        """One matrix made of the named modules' weights, stacked in order. A delicate one is
        never quantised below 8 bits.
        """
        shapes = {f"{name}.weight": (size, inputs) for name, size in outputs.items()}
        dtypes = {self._check(name, shape) for name, shape in shapes.items()}
        dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)
        pieces = (
            piece if piece.dtype == dtype else to_float32(piece)
            for name, shape in shapes.items()
            for piece in self._pieces(name, shape)
        )
        biases = [self.floats(f"{name}.bias", size) for name, size in outputs.items() if bias]
        joined = np.concatenate(biases) if bias else None
        bits = self._bits and (8 if delicate else self._bits)
        return self._matrix(
            MatrixSpec(sum(outputs.values()), inputs, dtype, gated, bits), pieces, joined
        )

    def matrix(
        self, weight: Array, bias: Array | None = None, order: Array | None = None
    ) -> Matrix:
        """A matrix made of what `array` gave, with its rows taken in `order`."""
        rows = np.arange(len(weight)) if order is None else order
        pieces = (weight[rows[start : start + 256]] for start in range(0, len(rows), 256))
        return self._matrix(
            MatrixSpec(len(rows), weight.shape[1], weight.dtype, bits=self._bits), pieces, bias
        )

    def embedding_and_head(
        self, embedding: str, head: str, shape: tuple[int, int], tied: bool
    ) -> tuple[Matrix, Matrix]:
        table = self.linear({embedding: shape[0]}, shape[1], delicate=True)
        names = f"{embedding}.weight", f"{head}.weight"
        if tied and names[1] in self._tensors.names():
            self._check(names[1], shape)
            pairs = zip(*(self._read(name, shape) for name in names), strict=True)
            tied = all(a.dtype == b.dtype and a.tobytes() == b.tobytes() for a, b in pairs)
            if not tied and self._progress:
                log.warning("config.json ties %s to %s, but they differ; using both", *names)
        return table, table if tied else self.linear({head: shape[0]}, shape[1], delicate=True)

    def unused(self) -> list[str]:
        return sorted(x for x in self._tensors.names() - self._used if not x.endswith(HARMLESS))

    def _matrix(self, spec: MatrixSpec, pieces: Iterator[Array], bias: Array | None) -> Matrix:
        size = self._backend.matrix_bytes(spec)
        self.bytes += size
        if not self._progress:
            return spec
        matrix = self._backend.matrix(spec, pieces, bias)
        self._progress(size)
        return matrix

    def _check(self, name: str, shape: Shape) -> np.dtype[Any]:
        self._used.add(name)
        return self._tensors.dtype(name, shape)

    def _read(self, name: str, shape: Shape) -> Iterator[Array]:
        rows = max(PIECE // math.prod(shape[1:]) // 64, 1) * 64
        for start in range(0, shape[0], rows):
            yield self._tensors.read(name, shape, start, min(start + rows, shape[0]))

    def _pieces(self, name: str, shape: Shape) -> Iterator[Array]:
        self.hash.update(f"{name}:{self._tensors.dtype(name, shape)}".encode())
        for piece in self._read(name, shape):
            self.hash.update(piece.view(np.uint8).data)
            yield piece
