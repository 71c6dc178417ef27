"""The interface between the engine and a device."""

from collections import abc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np

from ..util.integers import ceil_div
from .batch import Batch, CacheGroup, Place
from .draws import Draw, Score
from .shapes import StageTrace
from .specs import Adapter, Array, LowRank, Matrix, MatrixSpec, Piece, Tensor, Vector

HostJob: TypeAlias = Callable[[], None]  # work that does not use the back end
SCALE_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class CacheSpec:
    """The shape of one group's cache.

    A KV layer holds the keys and values of one layer in one loop, or its entries.
    """

    kv_layers: int
    kv_heads: int
    head_dim: int
    block_size: int
    dtype: np.dtype[Any]
    entry_every: int = 0

    @classmethod
    def of(
        cls, group: CacheGroup, kv_layers: int, block_size: int, dtype: np.dtype[Any]
    ) -> "CacheSpec":
        return cls(
            kv_layers=kv_layers,
            kv_heads=group.kv_heads,
            head_dim=group.head_dim,
            block_size=block_size,
            dtype=np.dtype(np.float32) if group.is_float32 else dtype,
            entry_every=group.entry_every,
        )

    @property
    def parts(self) -> int:
        """The vectors that a slot has for each head: a key and a value, or an entry."""
        return 1 if self.entry_every else 2

    @property
    def slots(self) -> int:
        """The slots in a block. A pool's entry lies in the block of the pool's last position."""
        return ceil_div(self.block_size, self.entry_every or 1)

    @property
    def width(self) -> int:
        """The elements of one key or value. In int8 the last four hold its scale, a float32."""
        return self.head_dim + (SCALE_BYTES if self.dtype == np.int8 else 0)

    @property
    def block_bytes(self) -> int:
        slot = self.parts * self.kv_heads * self.width * self.dtype.itemsize
        return self.kv_layers * self.slots * slot


class Cache(Protocol):
    spec: CacheSpec

    def read(self, blocks: abc.Sequence[int]) -> Array:
        """A host copy of whole blocks, indexed by block first."""

    def write(self, blocks: abc.Sequence[int], contents: Array) -> None:
        """Put back what `read` returned."""

    def copy_layers(self, block: int, slot: int, source: range, targets: range) -> None:
        """Repeat one token's `source` KV layers across `targets`."""


class Stage(Protocol):
    def __call__(
        self, batch: Batch | None, *inputs: Tensor, meanwhile: HostJob | None = None
    ) -> tuple[Tensor, ...]:
        """Run the stage, and have the host do `meanwhile` beside it.

        Its next call overwrites the results. A stage that has inputs and needs no columns may be
        called without a batch.
        """


class Backend(Protocol):
    """A device. An argument of type `Any` is an object that this back end has made."""

    name: str
    identity: str  # names all that can change an answer in this back end
    cache_dtype: np.dtype[Any]  # what kv_cache_dtype="auto" means
    cache_share: float  # the share of free memory that the cache takes by default
    allocates_lazily: bool  # whether a cache takes memory only as it is written

    def free_memory(self) -> int: ...

    def avoid_float16(self) -> None:
        """Keep activations out of float16, whose range is too small. Call it before `matrix`."""

    def keeps(self, spec: MatrixSpec) -> bool:
        """Whether the kernels read a matrix's stored formats. If not, the matrix is widened."""

    def matrix_bytes(self, spec: MatrixSpec) -> int: ...

    def matrix(self, spec: MatrixSpec, pieces: Iterable[Piece], bias: Array | None) -> Matrix:
        """Take a weight as successive runs of its rows, so that it is never held twice."""

    def quantized_copy(self, matrix: Any, bits: int) -> Matrix:
        """A quantised copy of a matrix.

        Any write, adapter or discard of the matrix also applies to the copy.
        """

    def vector(self, values: Array) -> Vector: ...

    def write_rows(self, matrix: Any, rows: Array, pieces: Iterable[Piece]) -> None:
        """Replace these rows of a weight, as `matrix` would have stored them.

        Prepared stages see the change.
        """

    def write_bias(self, matrix: Any, bias: Array) -> None: ...

    def write_vector(self, vector: Vector, values: Array) -> None: ...

    def adapter(self, terms: Iterable[LowRank]) -> Adapter: ...

    def cache(self, spec: CacheSpec, num_blocks: int) -> Cache: ...

    def empty(self, rows: int, width: int) -> Tensor:
        """Uninitialised float32 rows that outlast a step."""

    def stage(
        self, trace: StageTrace, caches: Mapping[CacheGroup, Any], states: Tensor | None = None
    ) -> Stage:
        """Prepare a traced function. It may be recorded once and then replayed.

        `states` has a row for each slot.
        """

    def upload(self, rows: Array) -> Tensor: ...

    def download(self, x: Tensor, width: int) -> Array: ...

    def concat(self, parts: abc.Sequence[Tensor]) -> Tensor: ...

    def sample(self, logits: Tensor, vocab: int, draws: abc.Sequence[Draw]) -> list[int]:
        """Sample one token for each row. The logits are not changed."""

    def score(
        self, logits: Tensor, vocab: int, tokens: abc.Sequence[int], top: int
    ) -> list[Score]: ...

    def process(self, logits: Tensor, vocab: int, draws: abc.Sequence[Draw]) -> Tensor:
        """The logits of the distributions that `sample` draws from.

        Tokens that it cannot draw get -inf.
        """

    def discard(self, holders: Iterable[Any]) -> None:
        """Free matrices, caches or lasting rows, and all working memory.

        Each must be written before it is read.
        """

    def close(self) -> None: ...


@runtime_checkable
class Pipeline(Protocol):
    """A back end whose layers lie on several ranks. Its stages return before they have run."""

    depth: int  # how many steps it can work on at once

    def locate(self, stage: Any, places: Iterable[Place]) -> None:
        """Note the places of a stage's passes, so that each cache is read where it is written."""

    def prefetch(self, x: Tensor) -> None:
        """Have a tensor sent to the host as soon as it is made, ahead of any later work."""
