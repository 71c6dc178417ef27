"""The operations that models are written in. `reference/ops.py` says what each one means.

Every operation computes each row from that row's inputs alone, in an order fixed by the model's
shape and the row's position. Nothing else in the engine has to think about rounding.

A spec has a field only for what acts inside a kernel's sum, or saves a pass over memory. All other
wiring is a family's own code.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# Rows of activations on the device. Rows are read and assigned by index, as in NumPy;
# columns may be padded, so they are the back end's own business.
Tensor: TypeAlias = Any
Vector: TypeAlias = Any  # float32 weights, in whatever form the back end likes
Pointwise: TypeAlias = Literal["add", "multiply", "scale", "softcap"]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


class ClampedSwiglu(NamedTuple):
    """For a gated weight: both halves are clamped, and 1 is added to the second."""

    alpha: float  # scales the sigmoid's argument
    limit: float


Activation: TypeAlias = Literal["silu", "gelu_tanh"] | ClampedSwiglu


@dataclass(frozen=True, kw_only=True)
class MatrixSpec:
    """A weight of shape [outputs, inputs], and what becomes of its sums."""

    outputs: int
    inputs: int
    dtype: np.dtype[Any]
    experts: int = 1  # so many such weights, one after another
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
    """RMSNorm, or with `centred` LayerNorm."""

    weight: Vector
    width: int
    eps: float
    centred: bool = False
    bias: Vector | None = None


class Rotary(Protocol):
    dim: int

    def at(self, positions: Array) -> Array:
        """A float32 row for each position: its cosines, then its sines."""

    def fit_length(self, max_model_len: int) -> None:
        """Called once, before `at`. Angles may depend on this, but on no sequence's length."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Attention:
    """One layer's attention. Unless it `shares`, each instance has its own place in the cache."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rotary | None  # it turns the first `rope.dim` dimensions of each query and key head
    q_norm: Norm | None = None  # RMSNorms of each head
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    window: int | None = None  # the most positions that a row sees, its own included
    softcap: float | None = None  # of scores
    sinks: Vector | None = None  # for each head, a score that joins the softmax and has no value
    shares: "Attention | None" = None  # an earlier layer, whose keys and values this one reads


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """MLPs, of which a row takes those with the highest logits. Ties go to the lowest id."""

    up: Matrix
    down: Matrix
    top_k: int
    renormalise: bool  # weights are a softmax over the chosen experts, and not over all
    scales: Vector | None = None  # of each expert's weight


class Ops(Protocol):
    """Bound to a stage's batch and caches. A stage never asks the host anything."""

    def embed(self, table: Matrix, scale: float = 1.0, by_position: bool = False) -> Tensor:
        """The table's row for each token, or for each position."""

    def linear(self, x: Tensor, weight: Matrix, residual: Tensor | None = None) -> Tensor:
        """x @ weight.T + bias, activated and gated as its spec says, plus `residual`."""

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """The norm of x, plus `residual`."""

    def pointwise(
        self, kind: Pointwise, x: Tensor, y: Tensor | None = None, constant: float = 1.0
    ) -> Tensor:
        """x + y, x * y, x * constant, or constant * tanh(x / constant)."""

    def experts(
        self, x: Tensor, logits: Tensor, mixture: Mixture, residual: Tensor | None = None
    ) -> Tensor:
        """The weighted sum of each row's experts, in order of id, plus `residual`."""

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        """A view of some columns."""

    def attend(self, q: Tensor, k: Tensor | None, v: Tensor | None, layer: Attention) -> Tensor:
        """Rotate, cache the whole batch's keys and values, then attend through the cache.

        A layer that shares another's keys and values brings none.
        """

    def take(self, x: Tensor) -> Tensor:
        """Only the wanted rows: those that somebody will read."""
