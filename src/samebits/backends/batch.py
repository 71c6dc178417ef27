"""What a stage is told about its rows: where the spans start, and named columns.

A stage's trace lists the columns that it needs. The runner fills those, and each back end lays
them out from the same description.
"""

from collections import abc
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from .entries import Entries
from .specs import Adapter, Array, Attention, HostRows, Rotary


class CacheGroup(NamedTuple):
    """The layers that share a cache: those of one geometry and window.

    Groups of one window share block tables.
    """

    kv_heads: int
    head_dim: int
    window: int | None = None
    entry_every: int = 0  # the positions for each entry, or 0 if it has keys and values
    is_float32: bool = False

    @classmethod
    def of(cls, layer: Attention | Entries) -> "CacheGroup":
        if isinstance(layer, Entries):
            return cls(layer.heads, layer.width, layer.window, layer.every, layer.is_float32)
        return cls(layer.kv_heads, layer.head_dim, layer.window if layer.causal else None)


class Place(NamedTuple):
    """Where one pass of a stage keeps its KV layers in each group, and its states in a slot."""

    first_kv_layer: Mapping[CacheGroup, int]
    state_base: int = 0


class Column(NamedTuple):
    """The name and shape of one contiguous array of a batch."""

    name: str
    owner: CacheGroup | Rotary | HostRows | int | None = None
    # What the column has one entry for.
    length: Literal["rows", "wanted", "blocks", "tiles"] = "rows"
    width: int = 1
    dtype: Literal["int32", "float32"] = "int32"


TOKENS = Column("tokens")
POSITIONS = Column("positions")
LAST_SEEN = Column("last_seen")  # the last position of a row's two-way run, or else the row's own
WANTED = Column("wanted", length="wanted")  # the indices of the rows that `Ops.take` keeps
# Slots of recurrent states: the one that a row's span starts from, and the one that it fills.
STATE_IN, STATE_OUT = Column("state_in"), Column("state_out")
NO_STATE = -1  # in those columns: start from zeros, or write nothing
STATE_BASE = Column("state_base")  # where in a slot the states of the row's stage and loop begin


class Paging(NamedTuple):
    """The columns that find a row's place in one group's cache."""

    kv_layers: Column  # the KV layer of the stage's first attention in this group
    tables: Column  # where the row's block table starts in `blocks`
    blocks: Column  # all block tables, end to end

    @classmethod
    def of(cls, group: CacheGroup) -> "Paging":
        return cls(
            kv_layers=Column("kv_layers", group),
            tables=Column("tables", group),
            blocks=Column("blocks", group, length="blocks"),
        )


def rotations(rope: Rotary) -> Column:
    return Column("rotations", rope, width=rope.dim, dtype="float32")


def host_rows(rows: HostRows) -> Column:
    return Column("host_rows", rows, width=rows.width, dtype="float32")


class RowAdapters(NamedTuple):
    ids: Array  # int64, for each row; 0 is none
    rank: int  # the highest rank among the adapters
    owners: abc.Sequence[Adapter | None] = ()  # references that keep those ids valid

    @classmethod
    def of(
        cls, adapters: abc.Sequence[Adapter | None], rows: abc.Sequence[int] | int = 1
    ) -> "RowAdapters | None":
        """Repeat each adapter's id for its rows. None if no row has an adapter."""
        if not any(adapters):
            return None
        ids = np.array([adapter.id if adapter else 0 for adapter in adapters], np.int64)
        rank = max(adapter.rank for adapter in adapters if adapter)
        return cls(ids.repeat(rows), rank, adapters)


class Batch(NamedTuple):
    """The rows that a stage runs on, in spans.

    A span is consecutive positions of one sequence, all in the same loop.
    """

    starts: Array  # int32: the first row of each span, and then the number of rows
    columns: dict[Column, Array]
    adapters: RowAdapters | None = None

    @property
    def rows(self) -> int:
        return int(self.starts[-1])

    @property
    def wanted(self) -> int:
        return len(self.columns.get(WANTED, ()))
