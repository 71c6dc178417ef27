"""The reader of a dry run, which checks a checkpoint and sizes it without loading it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..backends.specs import Array, Matrix, MatrixSpec
from ..checkpoints.tensors.matrices import Gathered, StoredMatrix
from .disk_table import DiskTable
from .ledger import Binding, Kind
from .pieces import stored_matrix
from .reader import Weights


class Unloaded(NamedTuple):
    spec: MatrixSpec


class DryWeights(Weights):
    """A dry run: it checks each tensor and counts bytes, and its matrices have only their specs."""

    @property
    def bytes(self) -> int:
        return sum(self._backend.matrix_bytes(x.spec) for x, _ in self.ledger.matrices)

    def quantized(self) -> Iterator[tuple[MatrixSpec, StoredMatrix]]:
        """Each matrix that is stored quantised, with its stored form."""
        for binding, _ in self.ledger.matrices:
            known = list(filter(None, (stored_matrix(self._tensors, x) for x in binding.sources)))
            if known and (whole := Gathered(known)).quantized_as:
                yield binding.spec, whole

    def unused(self) -> list[str]:
        ledger = self.ledger
        names = self._tensors.names() - {*ledger.kinds, *ledger.stacks, *ledger.tied}
        return sorted(name for name in names if not ledger.is_ignored(name))

    def floats(self, name: str, *shape: int) -> Array:
        self._source(name, shape)
        return np.broadcast_to(np.float32(0), shape)

    def warn(self, message: str) -> None:
        """Do nothing, since the real load gives the warning."""

    def _hash_table(self, table: DiskTable, kind: Kind) -> str:
        return ""

    def _matrix(self, binding: Binding) -> Matrix:
        return Unloaded(binding.spec)
