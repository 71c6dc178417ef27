"""The operations that models are written in. `reference/ops.py` says what each one means.

Every operation computes each row from that row's inputs alone, in an order fixed by the model's
shape and the row's position. Nothing else in the engine has to think about rounding.

A spec has a field only for what acts inside a kernel's sum, or saves a pass over memory. All other
wiring is a family's own code.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..util.integers import ceil_div
from .blocks import OWN_FORMATS, BlockFormat, Blocks

Array: TypeAlias = NDArray[Any]
# Rows of activations on the device. Rows are read and assigned by index, as in NumPy;
# columns may be padded, so they are the back end's own business.
Tensor: TypeAlias = Any
Vector: TypeAlias = Any  # float32 weights, in whatever form the back end likes
Piece: TypeAlias = Array | Blocks  # some rows of a weight
Constant: TypeAlias = float | Vector
Pointwise: TypeAlias = Literal["add", "multiply", "sigmoid_gate", "silu_gate", "scale", "softcap"]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
STATE_COLUMNS = 32  # each row of a recurrent state is padded to a multiple of this
UNIT_LENGTH_EPS = 1e-6  # added to the squared length of the delta rule's queries and keys
SIGMOID_SUM_EPS = 1e-6  # added to the sum that renormalises experts' sigmoids


class ClampedSwiglu(NamedTuple):
    """An activation for a gated weight: both halves are clamped, and 1 is added to the second."""

    alpha: float  # scales the sigmoid's argument
    limit: float


Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu"] | ClampedSwiglu


class Run(NamedTuple):
    """Neighbouring rows of a weight that are stored in one format."""

    format: BlockFormat
    rows: int


@dataclass(frozen=True, kw_only=True)
class MatrixSpec:
    """A weight of shape [outputs, inputs], and what becomes of its sums."""

    outputs: int
    inputs: int
    dtype: np.dtype[Any]
    experts: int = 1  # how many such weights follow each other
    bits: int | None = None  # the bits to quantise to
    stored: BlockFormat | None = None  # set if the weight is stored quantised
    # In place of `stored`, if no one format holds all rows: each run of an expert's outputs.
    mixed: tuple[Run, ...] = ()
    # With `stored`: the input for each of its columns, unless they are in order.
    input_order: Array | None = field(default=None, compare=False)
    activation: Activation | None = None
    gated: bool = False  # the first half of the outputs is activated, and multiplies the second
    float32_out: bool = False  # for logits, which 16-bit activations would round into ties
    lookup_only: bool = False  # a table that is never multiplied, so a step reads few of its rows

    @property
    def format(self) -> BlockFormat | None:
        return OWN_FORMATS[self.bits] if self.bits else self.stored

    @property
    def stored_formats(self) -> set[BlockFormat]:
        return {self.stored} if self.stored else {run.format for run in self.mixed}

    @property
    def width(self) -> int:
        return self.outputs // 2 if self.gated else self.outputs


class Matrix(Protocol):
    """A weight and its bias, in whatever form the back end likes."""

    @property
    def spec(self) -> MatrixSpec: ...


class LowRank(NamedTuple):
    """Adds (x @ down.T) @ up.T to some of a matrix's sums, before its bias and its activation."""

    matrix: Matrix
    outputs: Array  # the matrix's output for each row of `up`
    down: Array  # float32 [rank, inputs]
    up: Array  # float32 [outputs, rank]


class Adapter(Protocol):
    """Low-rank terms for any of a model's matrices, in whatever form the back end likes."""

    id: int  # never 0; valid for as long as this object lives
    rank: int  # the highest rank on any one matrix


@dataclass(frozen=True, kw_only=True)
class Norm:
    """RMSNorm, or with `centred` LayerNorm."""

    weight: Vector
    width: int
    eps: float
    centred: bool = False
    bias: Vector | None = None
    groups: int = 1  # equal runs of columns, each normalised on its own


class Ids(NamedTuple):
    """The ids that pick each row's entry of a table."""

    name: Literal["tokens", "positions", "token_types", "unpadded_positions"]
    # For token types, the highest type. For unpadded positions, the padding token's id: positions
    # count on from that id and skip that token, which takes the id itself.
    bound: int | None = None


BY_TOKEN, BY_POSITION = Ids("tokens"), Ids("positions")


class Rotary(Protocol):
    dim: int
    axes: Array | None  # each frequency's axis, if positions have several

    def at(self, positions: Array) -> Array:
        """A float32 row for each position: its cosines, then its sines.

        With `axes`, positions may be [axis, row].
        """

    def fit_length(self, max_model_len: int) -> None:
        """Fix the angles for a context length.

        It is called once, before `at`, so angles never depend on a sequence's length.
        """


class DistanceBias(NamedTuple):
    """A term of each score that depends on the head, and on the key's position less the query's."""

    values: Vector  # for each head, the distances from -reach to reach
    reach: int  # at least the longest sequence's last position


@dataclass(frozen=True, kw_only=True, eq=False)
class Attention:
    """One layer's attention. A causal layer without a `kv_source` has its own KV layer."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rotary | None  # it turns the first `rope.dim` dimensions of each query and key head
    q_norm: Norm | None = None  # RMSNorms of each head
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    window: int | None = None  # a row sees only positions that are less than this far from its own
    distance_bias: DistanceBias | None = None  # added before any soft cap
    softcap: float | None = None  # a soft cap on scores
    sinks: Vector | None = None  # for each head, a score that joins the softmax and has no value
    kv_source: "Attention | None" = None  # an earlier layer, whose keys and values this one reads
    # If false, a row also sees the later rows of its span, which is a whole sequence. No later step
    # reads those keys and values, so each such layer overwrites the last one's.
    causal: bool = True


@dataclass(frozen=True, kw_only=True, eq=False)
class Convolution:
    """A causal depthwise convolution. Its state is the inputs of the last `taps - 1` positions."""

    weight: Vector  # [taps, width], the oldest tap first
    bias: Vector
    width: int
    taps: int
    silu: bool

    @property
    def state_size(self) -> int:
        return (self.taps - 1) * padded_for_state(self.width)


@dataclass(frozen=True, kw_only=True, eq=False)
class Recurrence:
    """The gated delta rule, or Mamba-2. Each head's state is a [key_dim, value_dim] matrix.

    At each position it decays by exp(rate * step), gains the outer product of the key and an
    update, and is then multiplied by the query.
    """

    heads: int
    key_heads: int  # heads of queries and keys; neighbouring value heads share one
    key_dim: int
    value_dim: int
    rates: Vector  # each head's decay rate, which is negative
    step_bias: Vector  # a step is the softplus of its input plus this
    step_limits: tuple[float, float] = (0.0, float("inf"))
    # Under the delta rule, queries and keys have unit length, and the update is a share of what the
    # state lacks of the value. Otherwise the update is the value times the step.
    delta_rule: bool
    skips: Vector | None = None  # how much of each head's value is added to its output

    @property
    def state_size(self) -> int:
        return self.heads * self.key_dim * padded_for_state(self.value_dim)


def padded_for_state(width: int) -> int:
    return ceil_div(width, STATE_COLUMNS) * STATE_COLUMNS


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """A mixture of MLPs.

    A row takes those with the highest logits, and ties go to the lowest id.
    """

    up: Matrix
    down: Matrix
    top_k: int
    renormalise: bool  # whether the chosen experts' weights are divided by their sum
    scales: Vector | None = None  # a multiplier for each expert's weight
    # With this, weights are sigmoids and not a softmax, and the highest weight plus bias wins.
    sigmoid_bias: Vector | None = None


class Ops(Protocol):
    """The operations of a stage, bound to its batch and caches.

    A stage never asks the host anything.
    """

    def embed(self, table: Matrix, scale: float = 1.0, ids: Ids = BY_TOKEN) -> Tensor:
        """The table's row for each token, or for each of other ids."""

    def linear(self, x: Tensor, weight: Matrix, residual: Tensor | None = None) -> Tensor:
        """x @ weight.T + bias, activated and gated as its spec says, plus `residual`."""

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """The norm of x, plus `residual`."""

    def pointwise(
        self, kind: Pointwise, x: Tensor, y: Tensor | None = None, constant: Constant = 1.0
    ) -> Tensor:
        """x + y, x * y, x * sigmoid(y), x * silu(y), x * c, or c * tanh(x / c).

        `c` is the constant, or a vector of one number. A `y` of one column serves for all.
        """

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

    def convolve(self, x: Tensor, layer: Convolution) -> Tensor:
        """Convolve each span from its starting state, which is not changed.

        A row may write a fresh state.
        """

    def scan(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        steps: Tensor,
        beta: Tensor | None,
        layer: Recurrence,
    ) -> Tensor:
        """Run a recurrence token by token, with states as in `convolve`.

        `steps` and `beta` have a column a head. The delta rule takes the sigmoid of `beta`.
        """

    def take(self, x: Tensor) -> Tensor:
        """Keep only the wanted rows, which are the rows that will be read."""
