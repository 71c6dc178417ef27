"""The operations that models are written in. `reference/ops.py` says what each one means.

Every operation computes each row from that row's inputs alone, in an order fixed by the model's
shape and the row's position. Nothing else in the engine has to think about rounding.

A spec has a field only for what acts inside a kernel's sum, or saves a pass over memory. All other
wiring is a family's own code.
"""

from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# Rows of activations on the device. Rows are read and assigned by index, as in NumPy;
# columns may be padded, so they are the back end's own business.
Tensor: TypeAlias = Any
Vector: TypeAlias = Any  # float32 weights, in whatever form the back end likes
Activation: TypeAlias = Literal["silu"]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


@dataclass(frozen=True, kw_only=True)
class MatrixSpec:
    """A weight of shape [outputs, inputs], and what becomes of its sums."""

    outputs: int
    inputs: int
    dtype: np.dtype[Any]
    bits: int | None = None  # to quantise to
    activation: Activation | None = None
    gated: bool = False  # the first half of the outputs is activated, and multiplies the second
    float32_out: bool = False  # for logits, which 16-bit activations would round into ties

    @property
    def width(self) -> int:
        return self.outputs // 2 if self.gated else self.outputs


class Matrix(Protocol):
    """A weight and its bias, in whatever form the back end likes."""

    @property
    def spec(self) -> MatrixSpec: ...


@dataclass(frozen=True, kw_only=True)
class Norm:
    """RMSNorm."""

    weight: Vector
    width: int
    eps: float


class Rotary(Protocol):
    dim: int

    def at(self, positions: Array) -> Array:
        """A float32 row for each position: its cosines, then its sines."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Attention:
    """One layer's attention. Each instance has keys and values of its own in the cache."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rotary
    qk_norm: tuple[Norm, Norm] | None = None  # of each query head and each key head


class Ops(Protocol):
    """Bound to a stage's batch and caches. A stage never asks the host anything."""

    def embed(self, table: Matrix, scale: float = 1.0) -> Tensor:
        """The table's row for each token."""

    def linear(self, x: Tensor, weight: Matrix, residual: Tensor | None = None) -> Tensor:
        """x @ weight.T + bias, activated and gated as its spec says, plus `residual`."""

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """The norm of x, plus `residual`."""

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        """A view of some columns."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: Attention) -> Tensor:
        """Rotate, cache the whole batch's keys and values, then attend through the cache."""

    def take(self, x: Tensor) -> Tensor:
        """Only the wanted rows: those that somebody will read."""
