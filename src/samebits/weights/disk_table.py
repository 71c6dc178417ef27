"""A table that stays in the checkpoint's files. The host reads the rows that a step needs."""

from collections import abc

import numpy as np

from ..backends.blocks import Blocks
from ..backends.specs import Array
from ..checkpoints.tensors.matrices import Gathered, StoredMatrix
from ..util.errors import EngineError

PIECE_ROWS = 1 << 15  # rows that are hashed or compared at once


class DiskTable:
    def __init__(self, name: str, shards: abc.Mapping[str, StoredMatrix]) -> None:
        """`shards` has each tensor that holds a run of the rows, in order."""
        self.name, self.shards, self._whole = name, shards, Gathered(list(shards.values()))
        self._files = sorted({path for shard in shards.values() for path in shard.files})
        self._stamp, self.dtype = self._read_stamp(), self._whole.dtype

    def take(self, rows: Array) -> Array:
        """The given rows in float32, with the values that the fingerprint has hashed."""
        distinct, places = np.unique(rows, return_inverse=True)
        self._check_unchanged()
        values = np.asarray(self._whole.convert(self._whole.take(distinct), None), np.float32)
        self._check_unchanged()
        return values[places]

    def contents(self) -> abc.Iterator[Array]:
        """The table's stored values, a piece at a time."""
        for rows in _pieces(len(self._whole)):
            piece = self._whole.take(rows)
            yield from piece.arrays().values() if isinstance(piece, Blocks) else [piece]

    def holds(self, name: str, values: Array) -> bool:
        """Whether the table, or the shard of this name, has these values."""
        stored = self.shards.get(name, self._whole)
        return stored.shape == values.shape and all(
            np.array_equal(stored.floats(rows[0], rows[-1] + 1), values[rows])
            for rows in _pieces(len(stored))
        )

    def _check_unchanged(self) -> None:
        if self._read_stamp() != self._stamp:
            raise EngineError(f"the file that holds {self.name} has changed; load the model again")

    def _read_stamp(self) -> list[tuple[int, ...]]:
        statuses = [path.stat() for path in self._files]
        return [(x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in statuses]


def _pieces(count: int) -> abc.Iterator[Array]:
    return (
        np.arange(start, min(start + PIECE_ROWS, count)) for start in range(0, count, PIECE_ROWS)
    )
