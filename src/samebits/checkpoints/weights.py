"""How a family reads its tensors. They go to the back end a piece at a time, and are hashed."""

import copy
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash

from ..backends.base import Backend
from ..backends.ops import Activation, Array, Matrix, MatrixSpec, Norm
from .base import Shape, Tensors

log = logging.getLogger(__name__)

PIECE = 1 << 20  # elements read at once
COMPUTED = ("rotary_emb.inv_freq", "freqs_cis")  # tables that some checkpoints store needlessly


class Weights:
    def __init__(
        self,
        tensors: Tensors,
        backend: Backend,
        bits: int | None,
        progress: Callable[[int], object] = lambda size: None,
    ) -> None:
        self._tensors, self._backend, self._progress = tensors, backend, progress
        self._bits = bits
        self._prefix = ""
        self._used: set[str] = set()
        self.hashes: dict[str, str] = {}  # of each tensor that has been read, by name

    def under(self, module: str) -> Self:
        """The same weights, with names that are relative to a module."""
        inner = copy.copy(self)
        inner._prefix = f"{self._prefix}{module}."
        return inner

    def array(self, name: str, *shape: int) -> Array:
        """A whole tensor on the host, for a family that must rearrange it."""
        self._check(name, shape)
        return np.concatenate(list(self._pieces(name, shape)))

    def floats(self, name: str, *shape: int) -> Array:
        return self.array(name, *shape).astype(np.float32, copy=False)

    def norm(self, module: str, width: int, eps: float) -> Norm:
        weight = self._backend.vector(self.floats(f"{module}.weight", width))
        return Norm(weight=weight, width=width, eps=eps)

    def linear(
        self,
        outputs: dict[str, int],
        inputs: int,
        *,
        bias: bool = False,
        activation: Activation | None = None,
        gated: bool = False,
        float32_out: bool = False,
        min_bits: int = 0,
        decides: bool = False,
    ) -> Matrix:
        """One matrix made of the named modules' weights, stacked in order.

        One that `decides`, such as an exit gate or a router, is never quantised: it is tiny, and
        its rounding would send a row another way.
        """
        shapes = {f"{module}.weight": (size, inputs) for module, size in outputs.items()}
        dtypes = {self._check(name, shape) for name, shape in shapes.items()}
        spec = MatrixSpec(
            outputs=sum(outputs.values()),
            inputs=inputs,
            dtype=dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32),
            bits=max(self._bits, min_bits) if self._bits and not decides else None,
            activation=activation,
            gated=gated,
            float32_out=float32_out,
        )
        pieces = (
            piece.astype(spec.dtype, copy=False)
            for name, shape in shapes.items()
            for piece in self._pieces(name, shape)
        )
        biases = None
        if bias:
            biases = np.concatenate([self.floats(f"{x}.bias", size) for x, size in outputs.items()])
        return self._matrix(spec, pieces, biases)

    def matrix(
        self, weight: Array, bias: Array | None = None, order: Array | None = None
    ) -> Matrix:
        """A matrix made of what `array` gave, with its rows taken in `order`."""
        rows = np.arange(len(weight)) if order is None else order
        pieces = (weight[rows[start : start + 256]] for start in range(0, len(rows), 256))
        spec = MatrixSpec(
            outputs=len(rows), inputs=weight.shape[1], dtype=weight.dtype, bits=self._bits
        )
        return self._matrix(spec, pieces, bias)

    def embedding_and_head(
        self, embedding: str, head: str, vocab: int, hidden: int, *, tied: bool
    ) -> tuple[Matrix, Matrix]:
        def read(module: str) -> Matrix:
            return self.linear({module: vocab}, hidden, float32_out=True, min_bits=8)

        stored = self._tensors.names()
        if tied and {f"{embedding}.weight", f"{head}.weight"} & stored == {f"{head}.weight"}:
            table = read(head)  # safetensors keeps one name of a shared tensor, and it may be this
            return table, table
        table = read(embedding)
        if tied and not self._differ(f"{embedding}.weight", f"{head}.weight", (vocab, hidden)):
            return table, table
        return table, read(head)

    def _differ(self, embedding: str, head: str, shape: Shape) -> bool:
        """Whether a tied head is stored all the same, and with other values."""
        if self._prefix + head not in self._tensors.names():
            return False
        self._check(head, shape)
        pairs = zip(self._read(embedding, shape), self._read(head, shape), strict=True)
        if all(a.dtype == b.dtype and a.tobytes() == b.tobytes() for a, b in pairs):
            return False
        self.warn(f"config.json ties {embedding} to {head}, but they differ; using both")
        return True

    def warn(self, message: str) -> None:
        log.warning(message)

    def _matrix(self, spec: MatrixSpec, pieces: Iterator[Array], bias: Array | None) -> Matrix:
        matrix = self._backend.matrix(spec, pieces, bias)
        self._progress(self._backend.matrix_bytes(spec))
        return matrix

    def _check(self, name: str, shape: Shape) -> np.dtype[Any]:
        self._used.add(self._prefix + name)
        return self._tensors.dtype(self._prefix + name, shape)

    def _read(self, name: str, shape: Shape) -> Iterator[Array]:
        rows = max(PIECE // math.prod(shape[1:]) // 64, 1) * 64
        for start in range(0, shape[0], rows):
            yield self._tensors.read(self._prefix + name, shape, start, min(start + rows, shape[0]))

    def _pieces(self, name: str, shape: Shape) -> Iterator[Array]:
        digest = xxhash.xxh3_128(f"{self._check(name, shape).name} {shape}".encode())
        for piece in self._read(name, shape):
            digest.update(piece.view(np.uint8).data)
            yield piece
        self.hashes[self._prefix + name] = digest.hexdigest()


class Unloaded(NamedTuple):
    spec: MatrixSpec


class DryWeights(Weights):
    """A dry run: it checks each tensor and counts bytes, and its matrices have only their specs."""

    def __init__(self, tensors: Tensors, backend: Backend, bits: int | None) -> None:
        super().__init__(tensors, backend, bits)
        self._specs: list[MatrixSpec] = []

    @property
    def bytes(self) -> int:
        return sum(map(self._backend.matrix_bytes, self._specs))

    def unused(self) -> list[str]:
        return sorted(x for x in self._tensors.names() - self._used if not x.endswith(COMPUTED))

    def array(self, name: str, *shape: int) -> Array:
        return np.broadcast_to(np.zeros((), self._check(name, shape)), shape)

    def warn(self, message: str) -> None:
        """The real load will say it."""

    def _matrix(self, spec: MatrixSpec, pieces: Iterator[Array], bias: Array | None) -> Matrix:
        self._specs.append(spec)
        return Unloaded(spec)
