"""A batch as one array of words, padded to one of a few shapes so that graphs can be reused."""

import functools
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from ...base import Array, Batch
from .jit import ceil_div, power_of_two
from .queue import ALIGNMENT

TILE_ROWS = 64  # the most rows of one sequence that attention takes as a tile


class Shape(NamedTuple):
    """Capacities. These, and nothing else about a batch, decide the launches of a stage."""

    rows: int
    wanted: int = 0
    tiles: int = 0
    context: int = 0
    blocks: int = 0


class DeviceBatch(NamedTuple):
    """`Batch` on the device. A padded row has position -1, and neither caches nor attends."""

    tokens: torch.Tensor
    positions: torch.Tensor
    planes: torch.Tensor
    tables: torch.Tensor
    rotations: torch.Tensor
    wanted: torch.Tensor
    tiles: torch.Tensor  # the first row and the row count of each; a padded one has no rows
    blocks: torch.Tensor


def padded_rows(count: int) -> int:
    return power_of_two(count) if count <= 64 else ceil_div(count, 64) * 64


def pack(batch: Batch) -> tuple[Shape, Array]:
    """The words stop after the last block, short of the shape's capacity."""
    tiles, rows = _find_tiles(batch), padded_rows(len(batch.tokens))
    shape = Shape(
        rows,
        wanted=min(power_of_two(len(batch.wanted), 64), rows),
        tiles=min(power_of_two(len(tiles)), rows),
        context=power_of_two(int(batch.positions.max()) + 1, 2048),
        blocks=power_of_two(len(batch.blocks), 16384),
    )
    fields = _fields(shape, batch.rotations.shape[1])
    words = np.zeros(fields["blocks"].start + len(batch.blocks), np.int32)
    words[fields["positions"]] = -1
    for name, field in fields.items():
        values = (tiles if name == "tiles" else getattr(batch, name)).ravel().view(np.int32)
        words[field.start : field.start + len(values)] = values
    return shape, words


def count_words(shape: Shape, head_dim: int) -> int:
    return _fields(shape, head_dim)["blocks"].stop


def unpack(shape: Shape, head_dim: int, words: torch.Tensor) -> DeviceBatch:
    batch = DeviceBatch(*(words[field] for field in _fields(shape, head_dim).values()))
    return batch._replace(rotations=batch.rotations.view(torch.float32))


@functools.lru_cache(1024)
def _fields(shape: Shape, head_dim: int) -> dict[str, slice]:
    sizes = [shape.rows] * 4 + [shape.rows * head_dim, shape.wanted, 2 * shape.tiles, shape.blocks]
    fields, start = {}, 0
    for name, size in zip(DeviceBatch._fields, sizes, strict=True):
        fields[name] = slice(start, start + size)
        start += size + -size % (ALIGNMENT // 4)
    return fields


def _find_tiles(batch: Batch) -> Array:
    """Runs of rows that read the same keys: those of one sequence in one loop."""
    tiles: list[tuple[int, int]] = []
    start = 0
    for _, run in groupby(zip(batch.tables.tolist(), batch.planes.tolist(), strict=True)):
        stop = start + len(list(run))
        tiles += [(first, min(stop - first, TILE_ROWS)) for first in range(start, stop, TILE_ROWS)]
        start = stop
    return np.array(tiles, np.int32)
