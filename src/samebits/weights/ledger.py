"""Which tensors each of a model's weights was made from, so that it can be made again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ..backends.specs import Array, Matrix, MatrixSpec, Vector
from ..checkpoints.config.multimodal import is_of_text_model
from ..checkpoints.tensors.base import Shape, Tensors
from ..checkpoints.tensors.names import COMPUTED, spellings
from .disk_table import DiskTable


class Stack(NamedTuple):
    """The place of one expert's tensor within a tensor that stacks all experts."""

    name: str
    shape: Shape
    expert: int
    rows: slice


def as_it_is(tensor: Any) -> Any:
    return tensor


@dataclass(frozen=True, kw_only=True)
class Source:
    """A tensor that gives a run of a matrix's rows."""

    name: str
    shape: Shape
    # Turns the tensor into [rows, inputs], using only operations that NumPy and PyTorch share.
    arrange: Callable[[Any], Any] = as_it_is
    stack: Stack | None = None
    # Whether a quantised tensor is widened and then arranged. If not, it is stored as arranged.
    is_widened: bool = False

    @property
    def arranged_shape(self) -> Shape:
        return self.arrange(np.broadcast_to(np.int8(0), self.shape)).shape


@dataclass(frozen=True, kw_only=True)
class Binding:
    spec: MatrixSpec
    sources: list[Source]
    order: Array | None = None  # the matrix's rows, as indices into those of the sources
    bias: Any = None  # in the matrix's order

    def places(self) -> Iterator[tuple[Source, Array]]:
        """Each source, with the matrix row that each of its rows becomes."""
        count = self.spec.experts * self.spec.outputs
        rows = np.arange(count) if self.order is None else np.argsort(self.order)
        for source in self.sources:
            source_rows, rows = np.split(rows, [source.arranged_shape[0]])
            yield source, source_rows


class Kind(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]


@dataclass(kw_only=True)
class Ledger:
    """The record of a load: which tensors made which weights.

    Lists follow the order of a family's constructor.
    """

    tensors: Tensors  # the source of the load
    kinds: dict[str, Kind] = field(default_factory=dict)  # for each tensor that the model uses
    hashes: dict[str, str] = field(default_factory=dict)
    # The small tensors, which the host keeps.
    floats: dict[str, Array] = field(default_factory=dict)
    # The tensors that no update changes.
    integers: dict[str, Array] = field(default_factory=dict)
    disk_tables: dict[str, DiskTable] = field(default_factory=dict)
    stacks: dict[str, list[Source]] = field(default_factory=dict)
    joined: dict[str, list[str]] = field(default_factory=dict)  # a trainer's tensor, and its parts
    tied: dict[str, str] = field(default_factory=dict)  # other names of a tensor
    ignored: list[str] = field(default_factory=list)  # prefixes of tensors that are never read
    matrices: list[tuple[Binding, Matrix]] = field(default_factory=list)
    vectors: list[Vector] = field(default_factory=list)
    is_paged: bool = False  # whether some matrices stay on disk

    def find(self, name: str) -> str | None:
        """The ledger's name for a tensor or a stack, or None if the model never reads it."""
        for spelling in spellings(name):
            if any(spelling in x for x in (self.kinds, self.stacks, self.tied, self.joined)):
                return spelling
        is_unread = any(map(self.is_ignored, spellings(name)))
        is_other_modality = not is_of_text_model(name) and all(map(is_of_text_model, self.kinds))
        if is_unread or is_other_modality or self.tensors.names() & set(spellings(name)):
            return None
        raise ValueError(f"the model has no tensor {name}")

    def is_ignored(self, name: str) -> bool:
        return name.endswith(COMPUTED) or name.startswith(tuple(self.ignored))


def start_hash(kind: Kind) -> Any:
    return xxhash.xxh3_128(f"{kind.dtype.name} {kind.shape}".encode())


def hash_of(values: Array) -> str:
    digest = start_hash(Kind(values.shape, values.dtype))
    digest.update(values.view(np.uint8).data)
    return digest.hexdigest()
