"""Matrices as quantised files store them: a row for each output, whatever a family's own layout."""

import itertools
import os
from abc import ABC, abstractmethod
from collections import abc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ...backends.blocks import BlockFormat, Blocks, common_format, join
from ...backends.specs import Array, Piece, Run

SPARSE = 16  # rows that lie farther apart than this, on average, are read one by one


class StoredMatrix(ABC):
    """A stored matrix, with any experts one after another. Nothing is read until rows are taken."""

    shape: tuple[int, int]
    format: BlockFormat | None = None  # the format that `take` gives; None for floats
    dtype: np.dtype[Any] = np.dtype(np.float32)  # a float type that holds the values exactly
    input_order: Array | None = None  # the model's input for each stored column
    quantized_as: str | None = None  # the file's name for the scheme
    row_bytes: float  # a row's size in the file
    files: tuple[Path, ...] = ()  # the files that `take` reads

    @abstractmethod
    def take(self, rows: Array) -> Piece: ...

    def row_formats(self, rows: Array) -> Array:
        """The format that `take_as_stored` gives for each row. None if the row must be widened."""
        return np.full(len(rows), self.format if self.input_order is None else None, object)

    def take_as_stored(self, rows: Array) -> Piece:
        """Rows that have one format, in that format."""
        return self.take(rows)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Array | slice) -> "StoredMatrix":
        indices = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        return Gathered([self], indices)

    def floats(self, start: int = 0, stop: int | None = None) -> Array:
        return np.asarray(self.convert(self.take(np.arange(start, stop or len(self))), None))

    def convert(self, piece: Piece, wanted: BlockFormat | None) -> Piece:
        """Convert taken rows to a block format, or to floats with columns in the model's order."""
        if isinstance(piece, Blocks) and wanted:
            return piece.convert(wanted)
        values = piece.widen() if isinstance(piece, Blocks) else piece
        return values if self.input_order is None else values[:, np.argsort(self.input_order)]


class Gathered(StoredMatrix):
    """Rows of several matrices, numbered end to end.

    They are floats unless one format holds them all.
    """

    def __init__(self, parts: abc.Sequence[StoredMatrix], rows: Array | None = None) -> None:
        self._parts, self._starts = parts, np.cumsum([0, *map(len, parts)])
        self._rows, first = rows, parts[0]
        if any(part.shape[1] != first.shape[1] for part in parts):
            raise ValueError("tensors that are stacked in one matrix differ in width")
        self.shape = int(self._starts[-1]) if rows is None else len(rows), first.shape[1]
        if all(part.dtype == first.dtype for part in parts):
            self.dtype = first.dtype
        formats = {part.format for part in parts if part.format}
        if all(x.format and np.array_equal(x.input_order, first.input_order) for x in parts):  # type: ignore[arg-type]
            self.format = common_format(formats)
        self.input_order = first.input_order if self.format else None
        self.quantized_as = (
            " with ".join(sorted({x.quantized_as for x in parts if x.quantized_as})) or None
        )
        self.row_bytes = sum(x.row_bytes * len(x) for x in parts) / max(self._starts[-1], 1)

    def take(self, rows: Array) -> Piece:
        piece = self._gather(rows, lambda part, own: part.convert(part.take(own), self.format))
        return piece if self.format else np.asarray(piece, self.dtype)

    def row_formats(self, rows: Array) -> Array:
        if self.format:
            return super().row_formats(rows)
        return np.asarray(self._gather(rows, lambda part, own: part.row_formats(own)))

    def take_as_stored(self, rows: Array) -> Piece:
        if self.format:
            return self.take(rows)
        return self._gather(rows, lambda part, own: part.take_as_stored(own))

    def _gather(self, rows: Array, take: Callable[[StoredMatrix, Array], Piece]) -> Piece:
        rows = rows if self._rows is None else self._rows[rows]
        owners = np.searchsorted(self._starts, rows, "right") - 1
        pieces = [
            take(self._parts[owner], rows[owners == owner] - self._starts[owner])
            for owner in np.unique(owners)
        ]
        if len(pieces) == 1:
            return pieces[0]
        return concatenate(pieces)[np.argsort(np.argsort(owners, kind="stable"))]


def read_rows(path: Path, offset: int, row_bytes: int, rows: Array) -> Array:
    """The bytes of some rows of a tensor. They are read, since mapped pages would count twice."""
    first, count = int(rows.min()), int(np.ptp(rows)) + 1
    if count <= SPARSE * len(rows):
        data = np.fromfile(path, np.uint8, count * row_bytes, offset=offset + first * row_bytes)
        return data.reshape(count, row_bytes)[rows - first]
    starts = (offset + rows.astype(np.int64) * row_bytes).tolist()
    with path.open("rb", buffering=0) as file:
        for start in starts if hasattr(os, "posix_fadvise") else ():  # the disk gets all at once
            os.posix_fadvise(file.fileno(), start, row_bytes, os.POSIX_FADV_WILLNEED)
        data = np.frombuffer(
            b"".join(os.pread(file.fileno(), row_bytes, x) for x in starts), np.uint8
        )
    return data.reshape(len(rows), row_bytes)


def runs_of(formats: Array) -> list[Run]:
    """Rows' formats as runs of equal ones."""
    return [Run(form, len(list(rows))) for form, rows in itertools.groupby(formats.tolist())]


def concatenate(pieces: abc.Sequence[Any]) -> Piece:
    if isinstance(pieces[0], Blocks):
        return join(pieces)
    is_mixed = len({piece.dtype for piece in pieces}) > 1
    return np.concatenate([x.astype(np.float32) if is_mixed else x for x in pieces])
