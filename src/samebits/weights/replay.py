"""Readers that run a family's constructor again, over weights that are already loaded."""

from ..backends.base import Backend
from ..backends.specs import Array, Matrix, Vector
from ..checkpoints.tensors.base import Shape
from .disk_table import DiskTable
from .ledger import Binding, Ledger
from .reader import Weights


class Replay(Weights):
    """A reader that runs a constructor again, following the ledger of the first load."""

    def __init__(self, loaded: Ledger, backend: Backend, bits: int | None) -> None:
        super().__init__(loaded.tensors, backend, bits)
        self._loaded, self._vectors = loaded, iter(loaded.vectors)
        self._matrices = (matrix for _, matrix in loaded.matrices)

    def warn(self, message: str) -> None:
        """Do nothing, since the load has given the warning."""

    def integers(self, name: str, usual: Array) -> Array:
        return self._loaded.integers[self._prefix + name]

    def disk_table(self, module: str, rows: int, width: int, shards: int) -> DiskTable:
        return self._loaded.disk_tables[f"{self._prefix}{module}.weight"]

    def _differ(self, embedding: str, head: str, shape: Shape) -> bool:
        return head not in self._loaded.tied


class QuantizedCopy(Replay):
    """A reader that builds a quantised copy of the loaded model.

    The copy shares the small tensors, and its matrices follow every update.
    """

    def floats(self, name: str, *shape: int) -> Array:
        return self._loaded.floats[self._prefix + name]

    def vector(self, values: Array) -> Vector:
        return next(self._vectors)

    def _matrix(self, binding: Binding) -> Matrix:
        matrix, bits = next(self._matrices), binding.spec.bits
        form = matrix.spec.format
        if bits is None or matrix.spec.mixed or (form and form.bits <= bits + 1):
            return matrix
        return self._backend.quantized_copy(matrix, bits)
