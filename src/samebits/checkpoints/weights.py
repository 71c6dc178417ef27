"""How a family reads its tensors. They go to the back end a piece at a time, and are hashed."""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import xxhash

from ..backends.base import Backend
from ..backends.ops import Activation, Array, Matrix, MatrixSpec, Norm, Vector
from .base import Shape, Tensors

log = logging.getLogger(__name__)

PIECE = 1 << 20  # elements read at once
# Tables and masks that some checkpoints store needlessly.
COMPUTED = ("rotary_emb.inv_freq", "freqs_cis", ".attn.bias", ".attn.masked_bias", "position_ids")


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
        self.lm_head: Literal["needed", "if stored", "none"] = "needed"
        self.hashes: dict[str, str] = {}  # of each tensor that has been read, by name

    def under(self, module: str) -> Self:
        """The same weights, with names that are relative to a module."""
        inner = copy.copy(self)
        inner._prefix = f"{self._prefix}{module}."
        return inner

    def beside(self, module: str) -> Self:
        """Under a sibling of this module."""
        outer = copy.copy(self)
        outer._prefix = self._prefix[: self._prefix.rfind(".", 0, -1) + 1]
        return outer.under(module)

    def unquantised(self) -> Self:
        plain = copy.copy(self)
        plain._bits = None
        return plain

    def has(self, name: str) -> bool:
        return self._prefix + name in self._tensors.names()

    def ignore(self, *modules: str) -> None:
        """Modules that a checkpoint may hold, though the model never runs them."""
        prefixes = tuple(f"{self._prefix}{module}." for module in modules)
        self._used.update(name for name in self._tensors.names() if name.startswith(prefixes))

    def array(self, name: str, *shape: int) -> Array:
        """A whole tensor on the host, for a family that must rearrange it."""
        self._check(name, shape)
        return np.concatenate(list(self._pieces(name, shape)))

    def floats(self, name: str, *shape: int) -> Array:
        return self.array(name, *shape).astype(np.float32, copy=False)

    def vector(self, values: Array) -> Vector:
        return self._backend.vector(values.astype(np.float32))

    def norm(self, module: str, width: int, eps: float, offset: float = 0.0) -> Norm:
        """An RMSNorm. `offset` is added to its weight."""
        weight = self.floats(f"{module}.weight", width)
        return Norm(weight=self.vector(weight + offset if offset else weight), width=width, eps=eps)

    def layer_norm(self, module: str, width: int, eps: float) -> Norm:
        weight, bias = (
            self.vector(self.floats(f"{module}.{x}", width)) for x in ("weight", "bias")
        )
        return Norm(weight=weight, width=width, eps=eps, centred=True, bias=bias)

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
        order: Array | None = None,
    ) -> Matrix:
        """One matrix made of the named modules' weights, stacked. Its rows are taken in `order`.

        One that `decides`, such as an exit gate or a router, is never quantised: it is tiny, and
        its rounding would send a row another way.
        """
        shapes = {f"{module}.weight": (size, inputs) for module, size in outputs.items()}
        dtypes = {self._check(name, shape) for name, shape in shapes.items()}
        spec = MatrixSpec(
            outputs=sum(outputs.values()),
            inputs=inputs,
            dtype=_common_type(dtypes),
            bits=max(self._bits, min_bits) if self._bits and not decides else None,
            activation=activation,
            gated=gated,
            float32_out=float32_out,
        )
        pieces: Iterator[Array] = (
            piece.astype(spec.dtype, copy=False)
            for name, shape in shapes.items()
            for piece in self._pieces(name, shape)
        )
        biases = None
        if bias:
            biases = np.concatenate([self.floats(f"{x}.bias", size) for x, size in outputs.items()])
        if order is not None:
            pieces, biases = _reordered(pieces, order), None if biases is None else biases[order]
        return self._matrix(spec, pieces, biases)

    def experts(
        self,
        name: str,
        shape: tuple[int, int, int],
        modules: Iterable[str] = (),
        *,
        rearrange: Callable[[Array], Array] = lambda weight: weight,
        bias: Array | None = None,
        activation: Activation | None = None,
    ) -> Matrix:
        """A tensor of each expert's matrix, which `rearrange` makes [outputs, inputs]. With an
        activation it is gated. It may be stored as `modules` of each expert, and hashes alike.
        """
        count, rows, columns = shape
        parts: dict[str, Shape] = {name: shape}
        if (modules := list(modules)) and self.has(f"0.{modules[0]}.weight"):
            each = (rows // len(modules), columns)
            parts = {f"{expert}.{x}.weight": each for expert in range(count) for x in modules}
        dtype = _common_type({self._check(*part) for part in parts.items()})
        outputs, inputs = rearrange(np.broadcast_to(np.int8(0), (rows, columns))).shape
        spec = MatrixSpec(
            outputs=outputs,
            inputs=inputs,
            dtype=dtype,
            experts=count,
            bits=self._bits,
            activation=activation,
            gated=activation is not None,
        )
        read = (x.astype(dtype, copy=False) for part in parts.items() for x in self._read(*part))
        pieces = self._hashed(name, dtype, shape, read)
        return self._matrix(spec, (rearrange(x.reshape(-1, columns)) for x in pieces), bias)

    def matrix(
        self,
        weight: Array,
        bias: Array | None = None,
        order: Array | None = None,
        activation: Activation | None = None,
    ) -> Matrix:
        """A matrix made of what `array` gave, with its rows taken in `order`."""
        rows = np.arange(len(weight)) if order is None else order
        spec = MatrixSpec(
            outputs=len(rows),
            inputs=weight.shape[1],
            dtype=weight.dtype,
            bits=self._bits,
            activation=activation,
        )
        return self._matrix(spec, _rows_of(weight, rows), bias)

    def convolution(self, module: str, outputs: int, *kernel: int) -> Matrix:
        """One whose stride is its kernel's size, which is a product with each patch."""
        weight = self.array(f"{module}.weight", outputs, *kernel).reshape(outputs, -1)
        return self.matrix(weight, self.floats(f"{module}.bias", outputs))

    def table(self, module: str, rows: int, width: int) -> Matrix:
        """For `embed`, or a head."""
        return self.linear({module: rows}, width, float32_out=True, min_bits=8)

    def embedding_and_head(
        self, embedding: str, head: str, vocab: int, hidden: int, *, tied: bool
    ) -> tuple[Matrix, Matrix | None]:
        if tied and self.has(f"{head}.weight") and not self.has(f"{embedding}.weight"):
            # safetensors keeps one name of a shared tensor, and it may be this.
            embedding = head
        table = self.table(embedding, vocab, hidden)
        is_absent = not tied and self._tensors.names() and not self.has(f"{head}.weight")
        if self.lm_head == "none" or (self.lm_head == "if stored" and is_absent):
            return table, None
        if tied and not self._differ(f"{embedding}.weight", f"{head}.weight", (vocab, hidden)):
            return table, table
        return table, self.table(head, vocab, hidden)

    def _differ(self, embedding: str, head: str, shape: Shape) -> bool:
        """Whether a tied head is stored all the same, and with other values."""
        if embedding == head or not self.has(head):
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
        """Runs of rows, or one expert at a time."""
        is_stack = len(shape) == 3 and shape[1] > 1
        rows = 1 if is_stack else max(PIECE // math.prod(shape[1:]) // 64, 1) * 64
        for start in range(0, shape[0], rows):
            yield self._tensors.read(self._prefix + name, shape, start, min(start + rows, shape[0]))

    def _pieces(self, name: str, shape: Shape) -> Iterator[Array]:
        return self._hashed(name, self._check(name, shape), shape, self._read(name, shape))

    def _hashed(
        self, name: str, dtype: np.dtype[Any], shape: Shape, pieces: Iterable[Array]
    ) -> Iterator[Array]:
        digest = xxhash.xxh3_128(f"{dtype.name} {shape}".encode())
        for piece in pieces:
            digest.update(piece.view(np.uint8).data)
            yield piece
        self.hashes[self._prefix + name] = digest.hexdigest()


def _reordered(pieces: Iterable[Array], order: Array) -> Iterator[Array]:
    yield from _rows_of(np.concatenate(list(pieces)), order)


def _rows_of(weight: Array, order: Array) -> Iterator[Array]:
    return (weight[order[start : start + 256]] for start in range(0, len(order), 256))


def _common_type(dtypes: set[np.dtype[Any]]) -> np.dtype[Any]:
    return next(iter(dtypes)) if len(dtypes) == 1 else np.dtype(np.float32)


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
