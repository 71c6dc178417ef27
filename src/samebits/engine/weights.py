"""A model's weights once they are loaded: updated, discarded, and read again."""

from collections.abc import Callable
from typing import Any

from ..backends.base import Backend
from ..backends.ops import Array
from ..checkpoints.bindings import Ledger, hash_of, start_hash
from ..checkpoints.loader import Loader
from ..checkpoints.reading import matrix_rows
from ..checkpoints.updates import Rewriting, stage
from ..layers.model import Model
from ..util.errors import RequestError


class LiveWeights:
    def __init__(
        self,
        loader: Loader[Model],
        ledger: Ledger,
        backend: Backend,
        fingerprint_of: Callable[[dict[str, str]], str],
        cache_identity_of: Callable[[dict[str, str]], str],
    ) -> None:
        self.loader, self.ledger, self.backend = loader, ledger, backend
        self._fingerprint_of, self._cache_identity_of = fingerprint_of, cache_identity_of
        self.discarded: set[str] = set()

    def fingerprint(self) -> str:
        return self._fingerprint_of(self.ledger.hashes)

    def cache_identity(self) -> str:
        return self._cache_identity_of(self.ledger.hashes)

    def require_trainable(self) -> None:
        if self.loader.is_fixed:
            raise ValueError(
                f"{self.loader.checkpoint.name} is a GGUF or quantised checkpoint, whose weights "
                "cannot be updated or trained; load the original, or give an adapter"
            )

    def stage(self, given: Any) -> dict[str, Array]:
        """All that can go wrong with an update goes wrong here, while the weights are whole."""
        self.require_trainable()
        return stage(self.ledger, given)

    def write(self, staged: dict[str, Array]) -> None:
        self.loader.build(Rewriting(self.ledger, self.backend, self.loader.bits, staged))
        self.ledger.hashes |= {name: hash_of(values) for name, values in staged.items()}
        self.discarded -= staged.keys()

    def discard(self) -> None:
        matrices = self.ledger.matrices
        self.discarded = {source.name for binding, _ in matrices for source in binding.sources}
        self.backend.discard(matrix for _, matrix in matrices)

    def restore(self) -> None:
        """Read what was discarded from the checkpoint, which must still hold those very values."""
        lost = set(self.discarded)
        for binding, matrix in self.ledger.matrices:
            for source, rows in binding.places():
                if source.name in lost:
                    digest = start_hash(self.ledger.kinds[source.name])
                    pieces = matrix_rows(self.ledger.tensors, source, binding.spec, digest)
                    self.backend.write_rows(matrix, rows, pieces)
                    if digest.hexdigest() != self.ledger.hashes[source.name]:
                        raise RequestError(
                            f"sleep(level=2) discarded {source.name}, and the checkpoint has other "
                            "values for it; update the weights"
                        )
        self.discarded = set()
