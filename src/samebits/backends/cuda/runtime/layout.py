"""A batch as one array of words, padded to one of a few capacities so that graphs can be reused."""

import functools
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from ...batch import POSITIONS, Batch, CacheGroup, Column, Paging
from ...ops import Array, Attention
from .jit import ceil_div, power_of_two
from .queue import ALIGNMENT

TILE_ROWS = 64  # the most rows of one span that attention takes as a tile
# The first row and the row count of each tile. A padded one has no rows.
TILES = Column("tiles", length="tiles", width=2)


class Capacity(NamedTuple):
    """These, and nothing else about a batch, decide the launches of a stage."""

    rows: int
    wanted: int = 0
    tiles: int = 0
    context: int = 0
    blocks: int = 0


class DeviceBatch(NamedTuple):
    """A padded row has position -1, and neither caches nor attends."""

    capacity: Capacity
    columns: dict[Column, torch.Tensor]

    def paging(self, layer: Attention) -> list[torch.Tensor]:
        """The rows' positions, KV layers and tables, and the blocks."""
        return [self.columns[x] for x in (POSITIONS, *Paging.of(CacheGroup.of(layer)))]


class Layout:
    """Where a stage's columns lie among the words."""

    def __init__(self, columns: list[Column]) -> None:
        self._attends = POSITIONS in columns
        everything = [*columns, TILES] if self._attends else columns
        # Blocks go last, so that the words can stop short of their capacity.
        self._columns = sorted(everything, key=lambda column: column.length == "blocks")
        self._places = functools.lru_cache(1024)(self._find_places)

    def pack(self, batch: Batch) -> tuple[Capacity, Array]:
        rows, values = padded_rows(batch.rows), batch.columns
        capacity = Capacity(rows, wanted=min(power_of_two(batch.wanted, 64), rows))
        if self._attends:
            values = values | {TILES: _tiles_of(batch)}
            blocks = max(len(values[x]) for x in self._columns if x.length == "blocks")
            capacity = capacity._replace(
                tiles=min(power_of_two(len(values[TILES])), rows),
                context=power_of_two(int(values[POSITIONS].max()) + 1, 2048),
                blocks=power_of_two(blocks, 16384),
            )
        places, last = self._places(capacity), self._columns[-1]
        end = (
            places[last].start + len(values[last]) if last.length == "blocks" else places[last].stop
        )
        words = np.zeros(end, np.int32)
        if self._attends:
            words[places[POSITIONS]] = -1
        for column, place in places.items():
            own = values[column].ravel().view(np.int32)
            words[place.start : place.start + len(own)] = own
        return capacity, words

    def count_words(self, capacity: Capacity) -> int:
        return max((place.stop for place in self._places(capacity).values()), default=0)

    def unpack(self, capacity: Capacity, words: torch.Tensor) -> DeviceBatch:
        places = self._places(capacity)
        columns = {x: words[place].view(getattr(torch, x.dtype)) for x, place in places.items()}
        return DeviceBatch(capacity, columns)

    def _find_places(self, capacity: Capacity) -> dict[Column, slice]:
        places, start = {}, 0
        for column in self._columns:
            size = getattr(capacity, column.length) * column.width
            places[column] = slice(start, start + size)
            start += size + -size % (ALIGNMENT // 4)
        return places


def padded_rows(count: int) -> int:
    return power_of_two(count) if count <= 64 else ceil_div(count, 64) * 64


def _tiles_of(batch: Batch) -> Array:
    tiles = [
        (first, min(stop - first, TILE_ROWS))
        for start, stop in pairwise(batch.starts.tolist())
        for first in range(start, stop, TILE_ROWS)
    ]
    return np.array(tiles, np.int32)
