"""A batch as one array of words, padded to one of a few capacities so that graphs can be reused."""

import functools
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from ....util.integers import ceil_div
from ...batch import (
    LAST_SEEN,
    POSITIONS,
    STATE_IN,
    STATE_OUT,
    WANTED,
    Batch,
    CacheGroup,
    Column,
    Paging,
)
from ...entries import Entries
from ...shapes import StageTrace
from ...specs import Array, Attention
from .jit import power_of_two
from .queue import ALIGNMENT

TILE_ROWS = 64  # the most rows of one span that attention takes as a tile
# The first row and the row count of each tile, and of each span. A padded one has no rows.
TILES, SPANS = (Column(name, length="tiles", width=2) for name in ("tiles", "spans"))
# The first row and last position of each row's span.
FIRST_ROWS, LAST_POSITIONS = Column("first_rows"), Column("last_positions")
# The id of each row's adapter, in two words.
ADAPTERS, WANTED_ADAPTERS = Column("adapters", width=2), Column("adapters", None, "wanted", 2)
PADDED_WITH_MINUS_ONE = {POSITIONS, LAST_POSITIONS, LAST_SEEN, STATE_IN, STATE_OUT}


class Capacity(NamedTuple):
    """The padded sizes of a batch. They alone decide a stage's launches."""

    rows: int
    wanted: int = 0
    tiles: int = 0
    context: int = 0
    blocks: int = 0
    rank: int = 0  # the adapters' rank


class DeviceBatch(NamedTuple):
    """A batch on the device.

    A padded row has position -1, and neither caches, attends nor keeps a state.
    """

    capacity: Capacity
    columns: dict[Column, torch.Tensor]

    def paging(self, layer: Attention | Entries) -> list[torch.Tensor]:
        """The rows' KV layers and tables, and the blocks."""
        return [self.columns[x] for x in Paging.of(CacheGroup.of(layer))]


class Layout:
    """Where a stage's columns lie among the words."""

    def __init__(self, trace: StageTrace) -> None:
        self._derived = [TILES] if trace.kv_index or trace.state_offsets else []
        if trace.state_offsets:
            self._derived += [SPANS, FIRST_ROWS]
        if not all(layer.causal for layer in trace.kv_index):
            self._derived.append(LAST_POSITIONS)
        # Blocks go last, so that the words can stop short of their capacity.
        self._blocks = [column for column in trace.columns if column.length == "blocks"]
        self._others = [x for x in (*trace.columns, *self._derived) if x not in self._blocks]
        self._places = functools.lru_cache(1024)(self._find_places)

    def pack(self, batch: Batch) -> tuple[Capacity, Array]:
        values = batch.columns | {column: _derive(column, batch) for column in self._derived}
        if batch.adapters:
            ids = batch.adapters.ids
            values |= {ADAPTERS: ids, WANTED_ADAPTERS: ids[values.get(WANTED, [])]}
        capacity = self._capacity(batch, values)
        places, end = self._places(capacity), self.count_words(capacity)
        if self._blocks:
            end = places[self._blocks[-1]].start + len(values[self._blocks[-1]])
        words = np.zeros(end, np.int32)
        for column, place in places.items():
            if column in PADDED_WITH_MINUS_ONE:
                words[place] = -1
            column_words = values[column].ravel().view(np.int32)
            words[place.start : place.start + len(column_words)] = column_words
        return capacity, words

    def count_words(self, capacity: Capacity) -> int:
        return max((place.stop for place in self._places(capacity).values()), default=0)

    def unpack(self, capacity: Capacity, words: torch.Tensor) -> DeviceBatch:
        places = self._places(capacity)
        columns = {x: words[place].view(getattr(torch, x.dtype)) for x, place in places.items()}
        return DeviceBatch(capacity, columns)

    def _capacity(self, batch: Batch, values: dict[Column, Array]) -> Capacity:
        rows = padded_rows(batch.rows)
        sizes = {"wanted": min(power_of_two(batch.wanted, 64), rows)}
        if TILES in values:
            sizes["tiles"] = min(power_of_two(len(values[TILES])), rows)
        if self._blocks:
            sizes["context"] = power_of_two(int(values[POSITIONS].max()) + 1, 2048)
            sizes["blocks"] = power_of_two(max(len(values[x]) for x in self._blocks), 16384)
        if batch.adapters:
            sizes["rank"] = power_of_two(batch.adapters.rank, 16)
        return Capacity(rows, **sizes)

    def _find_places(self, capacity: Capacity) -> dict[Column, slice]:
        adapters = [ADAPTERS, WANTED_ADAPTERS] if capacity.rank else []
        places, start = {}, 0
        for column in (*self._others, *adapters, *self._blocks):
            size = getattr(capacity, column.length) * column.width
            places[column] = slice(start, start + size)
            start += size + -size % (ALIGNMENT // 4)
        return places


def padded_rows(count: int) -> int:
    return power_of_two(count) if count <= 64 else ceil_div(count, 64) * 64


def _derive(column: Column, batch: Batch) -> Array:
    starts, counts = batch.starts[:-1], np.diff(batch.starts)
    if column == SPANS:
        return np.column_stack([starts, counts])
    if column == FIRST_ROWS:
        return starts.repeat(counts)
    if column == LAST_POSITIONS:
        return batch.columns[POSITIONS][starts + counts - 1].repeat(counts)
    tiles = [
        (first, min(stop - first, TILE_ROWS))
        for start, stop in pairwise(batch.starts.tolist())
        for first in range(start, stop, TILE_ROWS)
    ]
    return np.array(tiles, np.int32)
