"""A weight in the CPU's memory, in whichever storage suits it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..blocks import Blocks
from ..specs import Array, MatrixSpec, Piece
from .kernels.matmul import PlainWeights
from .kernels.packed import PackedWeights
from .kernels.products import columns, count_groups
from .kernels.quantized import QuantizedWeights
from .paging import ExpertPages, TablePages
from .runtime.memory import GROUP, Arena, give_back, row_stride
from .runtime.program import Argument, run_once
from .runtime.threads import Threads

PIECE = 1 << 21  # elements that are written at once


class Storage(Protocol):
    data: Array
    layout: tuple[int, int, int]  # an expert's groups, the depth, and the size of a strip
    scratch_bytes: int

    @property
    def pointer(self) -> Argument: ...

    @property
    def linear(self) -> Callable[..., None]: ...

    @property
    def embed(self) -> Callable[..., None]: ...

    def write(self, threads: Threads, columns: Array, rows: Any) -> None:
        """Put each row in its stored column."""


class Image(NamedTuple):
    """A matrix's storage, as arrays that lie end to end in a file."""

    arrays: list[Array]
    is_packed: bool


class CpuMatrix:
    def __init__(
        self,
        spec: MatrixSpec,
        index: int,
        arena: Arena,
        packs: bool = False,
        image: Array | None = None,
    ) -> None:
        """`index` is the matrix's number within its back end. `image` is its mapped storage."""
        self.spec, self.index, self._arena = spec, index, arena
        memory = arena if image is None else Arena(first=image)
        self.storage: Storage = _storage_for(spec, packs)(spec, memory)
        self.may_pack = isinstance(self.storage, PackedWeights)
        self.weights = spec.experts * spec.outputs * spec.inputs
        self.bias = np.zeros(spec.experts * count_groups(spec) * GROUP, np.float32)
        self.copies: list[CpuMatrix] = []
        # One of these is set if the weights stay on disk.
        self.pages: ExpertPages | None = None
        self.rows_on_disk: TablePages | None = None

    @property
    def parts(self) -> "list[CpuMatrix]":
        return [self]

    @property
    def offsets(self) -> Array:
        """The first element of each expert in the storage."""
        return np.arange(self.spec.experts) * (self.storage.data.size // self.spec.experts)

    def image(self) -> Image:
        """The storage's bytes for a file. The matrix is of no use afterwards."""
        if isinstance(self.storage, PackedWeights):
            return Image(self.storage.image(), is_packed=True)
        return Image([self.storage.data], is_packed=False)

    @staticmethod
    def bytes_for(spec: MatrixSpec, packs: bool) -> int:
        storage = _storage_for(spec, packs)
        return math.prod(storage.shape(spec)) * (
            spec.dtype.itemsize if storage is PlainWeights else 1
        )

    def write(self, threads: Threads, rows: Array, pieces: Iterable[Piece]) -> None:
        places, most = columns(self.spec, rows), self._rows_at_once
        for piece in pieces:
            for start in range(0, len(piece), most):
                part = piece[start : start + most]
                self._write(threads, places[: len(part)], part)
                for copy in self.copies:
                    copy._write(
                        threads,
                        places[: len(part)],
                        part.widen() if isinstance(part, Blocks) else part,
                    )
                places = places[len(part) :]

    def quantized_copy(self, threads: Threads, bits: int) -> "CpuMatrix":
        copy = CpuMatrix(replace(self.spec, bits=bits, stored=None), self.index, self._arena)
        copy.bias, places, most = self.bias, columns(self.spec), self._rows_at_once
        for start in range(0, len(places), most):
            piece_places = places[start : start + most]
            copy._write(threads, piece_places, self._read(threads, piece_places))
        self.copies.append(copy)
        return copy

    def convert(self, threads: Threads, arena: Arena, packs: bool) -> None:
        """Move a bfloat16 matrix into `arena`, packed or plain. Recordings of it become stale."""
        old, new = self.storage, _storage_for(self.spec, packs and self.may_pack)
        if isinstance(old, new):
            return
        storage = new(self.spec, arena)
        if isinstance(old, PackedWeights):
            old.unpack_into(threads, storage.data)
        elif isinstance(storage, PackedWeights):
            storage.pack_from(threads, old.data)
        self.storage, self._arena = storage, arena
        give_back(old.data)
        self._unpack_if_patchy(threads)

    def discard(self) -> None:
        if self.pages:
            self.pages.clear()
        for matrix in (self, *self.copies):
            give_back(matrix.storage.data)

    @property
    def _rows_at_once(self) -> int:
        return max(PIECE // self.spec.inputs // GROUP, 1) * GROUP

    def _read(self, threads: Threads, places: Array) -> Array:
        storage, stride = self.storage, row_stride(self.spec.inputs)
        rows = np.empty((len(places), stride), np.float32)
        arguments = (len(rows), places.astype(np.int32), storage.pointer, *storage.layout, 1.0)
        scratch_bytes = storage.scratch_bytes + 4 * stride
        run_once(
            threads,
            storage.embed,
            threads.count,
            *arguments,
            rows,
            stride,
            scratch_bytes=scratch_bytes,
        )
        return rows[:, : self.spec.inputs]

    def _write(self, threads: Threads, places: Array, rows: Piece) -> None:
        self.storage.write(threads, places, rows)
        self._unpack_if_patchy(threads)

    def _unpack_if_patchy(self, threads: Threads) -> None:
        """A matrix that turns out not to pack well is stored plain from then on."""
        if isinstance(self.storage, PackedWeights) and not self.storage.packs_well:
            self.may_pack = False
            self.convert(threads, self._arena, packs=False)


def _storage_for(
    spec: MatrixSpec, packs: bool
) -> type[QuantizedWeights | PackedWeights | PlainWeights]:
    if spec.format:
        return QuantizedWeights
    return PackedWeights if packs and PackedWeights.suits(spec) else PlainWeights
