"""What models and the runner may ask of a device.

Every operation computes each row from that row's inputs alone, in an order fixed by the model's
shape and the row's position. Nothing else in the engine has to think about rounding.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# Rows of activations on the device. Rows are read and assigned by index, as in NumPy;
# columns may be padded, so they are the back end's own business.
Tensor: TypeAlias = Any
# Weights in whatever form the back end likes.
Matrix: TypeAlias = Any
Vector: TypeAlias = Any

# NumPy has no bfloat16, so such weights travel as their bits.
BFLOAT16 = np.dtype(np.uint16)


def to_float32(values: Array) -> Array:
    if values.dtype == BFLOAT16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False)


@dataclass(frozen=True)
class MatrixSpec:
    """A weight of shape [outputs, inputs]."""

    outputs: int
    inputs: int
    dtype: np.dtype[Any]
    # The first half of the outputs gates the second: silu(first) * second.
    gated: bool = False
    bits: int | None = None  # to quantise to


@dataclass(frozen=True)
class CacheSpec:
    """A plane holds the keys and values of one layer in one loop."""

    planes: int
    kv_heads: int
    head_dim: int
    block_size: int
    dtype: np.dtype[Any]

    @property
    def block_bytes(self) -> int:
        slot = 2 * self.kv_heads * self.head_dim * self.dtype.itemsize
        return self.planes * self.block_size * slot


class Batch(NamedTuple):
    """Where each row stands. All are contiguous int32 with one entry a row, except as noted."""

    tokens: Array
    positions: Array
    planes: Array  # the plane of the stage's first layer
    tables: Array  # where the row's block table starts in `blocks`
    blocks: Array  # all block tables, end to end
    rotations: Array  # float32 [rows, head_dim]: RoPE's cosines, then its sines
    wanted: Array  # indices of the rows that `Ops.wanted` keeps


class Draw(NamedTuple):
    """How to choose a token from one row of logits."""

    key: int  # 64 bits that, with the token id, decide the noise
    temperature: float  # 0 is greedy
    top_k: int  # 0 is off
    top_p: float
    min_p: float
    edits: Array | None = None  # of dtype EDIT, applied in order
    allowed: Array | None = None  # int32 words, one bit a token


# A positive logit is divided by `penalty` and a negative one multiplied; then `shift` is added.
EDIT = np.dtype([("token", np.int32), ("penalty", np.float32), ("shift", np.float32)])


class Score(NamedTuple):
    """A token's place in the unfiltered distribution, and that distribution's best tokens."""

    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]


class Cache(Protocol):
    def read(self, blocks: Sequence[int]) -> Array:
        """A host copy of whole blocks, indexed by block first."""

    def write(self, blocks: Sequence[int], contents: Array) -> None:
        """Put back what `read` returned."""

    def copy_planes(self, block: int, slot: int, source: range, targets: range) -> None:
        """Repeat one token's `source` planes across `targets`."""


class Ops(Protocol):
    """The operations inside a stage, bound to its batch and cache."""

    def embed(self, table: Matrix, scale: float = 1.0) -> Tensor:
        """The table's row for each token."""

    def linear(self, x: Tensor, weight: Matrix, residual: Tensor | None = None) -> Tensor:
        """x @ weight.T + bias, then gated if the weight is, or added to `residual`."""

    def norm(self, x: Tensor, weight: Vector, eps: float, residual: Tensor | None = None) -> Tensor:
        """rms_norm(x) * weight + residual."""

    def attend(
        self, qkv: Tensor, layer: int, heads: int, qk_norm: tuple[Vector, Vector] | None, eps: float
    ) -> Tensor:
        """Rotate, cache the whole batch's keys and values, then attend through the cache."""

    def wanted(self, x: Tensor) -> Tensor:
        """Only the rows that somebody will read."""


class Stage(Protocol):
    def __call__(self, batch: Batch | None, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run on a batch. The results are overwritten by this stage's next call."""


class Backend(Protocol):
    identity: str  # whatever about the back end can change an answer
    cache_dtype: np.dtype[Any]  # what kv_cache_dtype="auto" means
    cache_share: float  # of free memory, that the cache takes by default

    def free_memory(self) -> int: ...

    def matrix_bytes(self, spec: MatrixSpec) -> int: ...

    def matrix(self, spec: MatrixSpec, pieces: Iterable[Array], bias: Array | None) -> Matrix:
        """Take a weight as successive runs of its rows, so that it is never held twice."""

    def vector(self, values: Array) -> Vector: ...

    def cache(self, spec: CacheSpec, num_blocks: int) -> Cache: ...

    def stage(self, function: Callable[..., tuple[Tensor, ...]], cache: Cache) -> Stage:
        """Prepare `function(ops, *inputs)`. It may be recorded once and then replayed."""

    def upload(self, rows: Array) -> Tensor: ...

    def download(self, x: Tensor, width: int) -> Array: ...

    def concat(self, parts: Sequence[Tensor]) -> Tensor: ...

    def sample(self, logits: Tensor, vocab: int, draws: Sequence[Draw]) -> list[int]:
        """One token a row. The logits are left as they were."""

    def score(self, logits: Tensor, vocab: int, tokens: Sequence[int], top: int) -> list[Score]: ...

    def close(self) -> None: ...
