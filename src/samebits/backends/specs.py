"""The weights and specs that operations take. `ops.py` declares the operations.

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
# Elementwise operations on a second tensor, on one constant, and on a constant for each column.
OfTwo: TypeAlias = Literal["add", "multiply", "sigmoid_gate", "silu_gate"]
OfOne: TypeAlias = Literal["scale", "shift", "softcap", "sigmoid", "softplus", "signed_root"]
ByColumn: TypeAlias = Literal["scale_columns", "shift_columns"]
Pointwise: TypeAlias = OfTwo | OfOne | ByColumn

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
STATE_COLUMNS = 32  # each row of a recurrent state is padded to a multiple of this
UNIT_LENGTH_EPS = 1e-6  # added to the squared length of the delta rule's queries and keys
CLIP_EPS = 1e-6  # added to the length of a run that is clipped
MAX_HISTORY = 7  # the most earlier tokens that `HostRows` can see


class ClampedSwiglu(NamedTuple):
    """An activation for a gated weight, in which both halves are clamped."""

    alpha: float  # scales the sigmoid's argument
    limit: float
    offset: float = 1.0  # added to the second half


class CappedSwiglu(NamedTuple):
    """An activation for a gated weight: softcap(gate) * sigmoid(gate) * softcap(multiplier)."""

    gate_cap: float
    multiplier_cap: float


Activation: TypeAlias = (
    Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"] | ClampedSwiglu | CappedSwiglu
)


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
    by_heads: bool = False  # the nth of those weights multiplies the nth run of every row's columns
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
    def is_routed(self) -> bool:
        """Whether each row chooses among the matrix's experts."""
        return self.experts > 1 and not self.by_heads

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


@dataclass(frozen=True, kw_only=True)
class Groupwise:
    """A computation on the equal runs of a row's columns.

    - `add`: the sum of the runs.
    - `dot`: for each run, its dot product with the constant, which is a vector.
    - `softmax`: the softmax of each run.
    - `clip`: each run, shortened to the constant's length if it is longer.
    - `sinkhorn`: the runs are the rows of a square matrix. The constant is added to their softmax,
      and to each sum that divides. Then the columns, and `rounds - 1` times both the rows and the
      columns, are divided by their sums.
    """

    kind: Literal["add", "dot", "softmax", "clip", "sinkhorn"]
    groups: int = 1
    constant: Constant = 0.0
    rounds: int = 0

    def result_width(self, width: int) -> int:
        return {"add": width // self.groups, "dot": self.groups}.get(self.kind, width)


class HostRows(Protocol):
    """Values that the host makes for each row, from nothing but its position and latest tokens."""

    @property
    def width(self) -> int: ...

    def at(self, positions: Array, tokens: Array) -> Array:
        """A float32 row for each position.

        `tokens[row, n]` is the token n positions back, or -1 before the sequence's start.
        """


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
    lag: int  # a row is turned as for the position that lies this far before its own

    def at(self, positions: Array) -> Array:
        """A float32 row for each position: its cosines, then its sines.

        With `axes`, positions may be [axis, row].
        """

    def fit_length(self, max_model_len: int) -> None:
        """Fix the angles for a context length.

        It is called once, before `at`, so angles never depend on a sequence's length.
        """


class Rotation(NamedTuple):
    """RoPE on each head of a tensor, outside attention."""

    rope: Rotary
    heads: int = 1
    start: int = 0  # the first dimension of a head that is turned
    interleaved: bool = False  # whether a pair is two neighbours, and not half the width apart
    backwards: bool = False


@dataclass(frozen=True, kw_only=True)
class BiasBasis:
    """Functions of the distance to an earlier key. Each query's weighted sum of them joins its
    scores.
    """

    values: Vector  # [function, distance], from `reach - 1` down to 0; farther keys get no bias
    functions: int
    reach: int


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
    bias_basis: BiasBasis | None = None
    softcap: float | None = None  # a soft cap on scores
    sinks: Vector | None = None  # for each head, a score that joins the softmax and has no value
    kv_source: "Attention | None" = None  # an earlier layer, whose keys and values this one reads
    # If false, a row also sees the later rows of its span, which is a whole sequence. No later step
    # reads those keys and values, so each such layer overwrites the last one's.
    causal: bool = True
    # Whether a row in a two-way run, such as an image, also sees the run's later rows.
    has_two_way_runs: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class Convolution:
    """A causal depthwise convolution. Its state is the inputs of the last `reach` positions."""

    weight: Vector  # [taps, width], the oldest tap first
    bias: Vector
    width: int
    taps: int
    silu: bool
    dilation: int = 1  # the positions between two taps

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation

    @property
    def state_size(self) -> int:
        return self.reach * padded_for_state(self.width)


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
    # Each head's decay rate, which is negative. If None, the delta rule decays each key dimension
    # on its own, and its steps are the logarithms of those decays.
    rates: Vector | None
    step_bias: Vector | None  # a step is the softplus of its input plus this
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

    A row takes the experts of the highest merit, and ties go to the lowest id. Under a softmax the
    merit is the logit, and otherwise the weight plus the bias.
    """

    up: Matrix
    down: Matrix
    top_k: int
    renormalise: bool  # whether the chosen experts' weights are divided by their sum
    scales: Vector | None = None  # a multiplier for each expert's weight
    weighting: Literal["softmax", "sigmoid", "root_softplus"] = "softmax"
    bias: Vector | None = None  # needed by every weighting but the softmax
    sum_eps: float = 0.0  # added to the sum that renormalises
    # Experts form equal groups, which rank by the sum of their two best merits. Only the experts of
    # the best `top_groups` compete, and ties between groups go to the lowest id too.
    groups: int = 1
    top_groups: int = 1
