"""Reads the tensors behind a matrix, a piece at a time."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..backends.blocks import Blocks
from ..backends.specs import Array, MatrixSpec, Piece
from ..checkpoints.tensors.base import Tensors
from ..checkpoints.tensors.matrices import StoredMatrix, runs_of
from .ledger import Source, as_it_is

PIECE = 1 << 20  # elements read at once


def read(tensors: Tensors, source: Source) -> Iterator[Array]:
    """A tensor's rows, a piece at a time."""
    name, shape, start, stop = source.name, source.shape, 0, source.shape[0]
    if (stack := source.stack) and is_stacked(tensors, source):
        name, shape = stack.name, stack.shape
        start = stack.expert * shape[1] + stack.rows.start
        stop += start
    rows = _rows_at_once(math.prod(source.shape[1:]))
    for top in range(start, stop, rows):
        yield tensors.read(name, shape, top, min(top + rows, stop), source.shape[1:])


def is_stacked(tensors: Tensors, source: Source) -> bool:
    return bool(source.stack and (source.stack.name in tensors.names() or not tensors.names()))


def stored_matrix(tensors: Tensors, source: Source) -> StoredMatrix | None:
    """A source as a `StoredMatrix`, or None if it is not stored in the matrix's layout."""
    stack = source.stack if is_stacked(tensors, source) else None
    name = stack.name if stack else source.name
    if source.is_widened or (matrix := tensors.matrix(name)) is None:
        return None
    rows, inputs = source.arranged_shape
    experts, each = (stack.shape[0], math.prod(stack.shape[1:]) // inputs) if stack else (1, rows)
    if matrix.shape != (experts * each, inputs):
        implied = (experts * each, inputs)
        raise ValueError(
            f"the tensor {name} has shape {matrix.shape}; the config implies {implied}"
        )
    if not stack:
        return matrix
    start = stack.expert * each + stack.rows.start
    return matrix[start : start + rows]


def matrix_rows(tensors: Tensors, source: Source, spec: MatrixSpec, digest: Any) -> Iterator[Piece]:
    """A source's rows in the form that the spec asks for.

    The stored bytes are added to `digest`.
    """
    matrix = stored_matrix(tensors, source)
    pieces: Iterable[Piece]
    if matrix:
        pieces = _stored_rows(matrix, spec, digest)
    else:
        pieces = (_hashed(piece, digest) for piece in read(tensors, source))
        if source.arrange is not as_it_is:
            pieces = [source.arrange(np.concatenate(list(pieces)))]
    for piece in pieces:
        yield piece if isinstance(piece, Blocks) else piece.astype(spec.dtype, copy=False)


def _stored_rows(matrix: StoredMatrix, spec: MatrixSpec, digest: Any) -> Iterator[Piece]:
    runs = runs_of(matrix.row_formats(np.arange(len(matrix)))) if spec.mixed else []
    described = [f"{form} {count}" for form, count in runs] or matrix.format
    digest.update(f"{described} {spec.stored}".encode())
    if matrix.input_order is not None:
        _hashed(matrix.input_order, digest)
    most, stop = _rows_at_once(matrix.shape[1]), 0
    for count in [run.rows for run in runs] or [len(matrix)]:
        start, stop = stop, stop + count
        for rows in (np.arange(top, min(top + most, stop)) for top in range(start, stop, most)):
            piece = matrix.take_as_stored(rows) if runs else matrix.take(rows)
            for values in piece.arrays().values() if isinstance(piece, Blocks) else [piece]:
                _hashed(values, digest)
            yield piece if runs else matrix.convert(piece, spec.stored)


def stored_fields(whole: StoredMatrix, order: Array | None, experts: int) -> dict[str, Any]:
    """The fields of `MatrixSpec` that keep a matrix's rows as they are stored, if any can."""
    if whole.format:
        return {"stored": whole.format, "input_order": whole.input_order}
    if not whole.quantized_as:
        return {}
    formats = whole.row_formats(np.arange(len(whole)) if order is None else order)
    runs, *others = map(runs_of, formats.reshape(experts, -1))
    is_kept = all(run.format for run in runs) and all(x == runs for x in others)
    return {"mixed": tuple(runs)} if is_kept else {}


def _hashed(values: Array, digest: Any) -> Array:
    digest.update(np.ascontiguousarray(values).view(np.uint8).data)
    return values


def _rows_at_once(width: int) -> int:
    return max(PIECE // width // 64, 1) * 64
