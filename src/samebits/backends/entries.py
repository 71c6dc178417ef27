"""Specs of the operations that cache one vector, an entry, in place of a key and a value.

Latent attention, indexers and the pooling of positions all read such a cache. `ops.py` declares the
operations.
"""

from dataclasses import dataclass
from typing import Any

UNSELECTED = -1.0  # pads a selection that has fewer pools than its width


@dataclass(frozen=True, kw_only=True, eq=False)
class Entries:
    """One layer's cached entries. They form a KV layer.

    With `every` above 1, an entry stands for a pool of that many positions. Pools start at the
    multiples of `every`. A pool's last row writes the entry, and no earlier row sees it.
    """

    width: int
    heads: int = 1
    every: int = 1
    window: int | None = None
    is_float32: bool = False  # set where rounding could change which entries are chosen


@dataclass(frozen=True, kw_only=True, eq=False)
class Indexer:
    """Chooses the pools that a row attends to.

    A pool's score is the weighted sum, over the heads, of ReLU(query · entry). Ties go to the
    lowest position. A selection lists the numbers of the chosen pools in rising order, as floats.
    """

    heads: int
    keys: Entries
    top: int  # how many pools a row takes

    @property
    def first_choosing(self) -> int:
        """The first position that has more whole pools than it may take."""
        return (self.top + 1) * self.keys.every - 1


@dataclass(frozen=True, kw_only=True, eq=False)
class EntryAttention:
    """Causal attention over entries. An entry begins with its value, and ends with its key.

    The two overlap in latent attention. A selection chooses among the `pooled` entries. If there
    are none, a row sees the positions of the selected pools, and those of its own unfinished pool.
    """

    heads: int
    entries: Entries
    key_dim: int
    value_dim: int
    scale: float
    pooled: Entries | None = None  # further entries, which join the same softmax
    indexer: Indexer | None = None  # the indexer that made the selection
    sinks: Any = None  # a vector: for each head, a score that joins the softmax and has no value


@dataclass(frozen=True, kw_only=True, eq=False)
class PositionPool:
    """Averages each pool of `every` positions. The result is in the pool's last row.

    Other rows get zeros. With `gate_bias`, a row has values and then as many gates, and each column
    is weighted by the softmax of its gates over the pool. With `overlaps`, the values and the gates
    each have two halves: a pool takes its own rows' second halves, and the previous pool's first.
    """

    rows: Entries  # the cached inputs, under a window that covers the rows of one result
    width: int  # of the result
    every: int
    gate_bias: Any = None  # a vector of [place in the pool, gate]
    overlaps: bool = False

    @classmethod
    def of(
        cls, width: int, every: int, gate_bias: Any = None, overlaps: bool = False
    ) -> "PositionPool":
        halves, parts = 2 if overlaps else 1, 1 if gate_bias is None else 2
        rows = Entries(width=width * halves * parts, window=every * halves, is_float32=True)
        return cls(rows=rows, width=width, every=every, gate_bias=gate_bias, overlaps=overlaps)
