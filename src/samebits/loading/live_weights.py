"""A model's weights once they are loaded: updated, discarded, and read again."""

from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple

from ..backends.base import Backend
from ..backends.specs import Array
from ..layers.model import Model
from ..util.errors import RequestError
from ..weights.ledger import Ledger, hash_of, start_hash
from ..weights.loader import Loader
from ..weights.pieces import matrix_rows
from ..weights.updates import Rewriting, stage
from .fingerprint import Fingerprint


class Identity(NamedTuple):
    fingerprint: str
    parts: dict[str, Any]
    cache_identity: str


class LiveWeights:
    def __init__(
        self,
        loader: Loader[Model],
        ledger: Ledger,
        backend: Backend,
        fingerprint_of: Callable[[dict[str, str], Mapping[str, str] | None], Fingerprint],
        cache_identity_of: Callable[[dict[str, str]], str],
    ) -> None:
        self.loader, self.ledger, self.backend = loader, ledger, backend
        self._fingerprint_of, self._cache_identity_of = fingerprint_of, cache_identity_of
        self.discarded: set[str] = set()  # tensors whose values the back end does not hold
        self._saved_floats: dict[str, Array] = {}  # values from before a failed update

    def fingerprint(self, libraries: Mapping[str, str] | None = None) -> Fingerprint:
        return self._fingerprint_of(self.ledger.hashes, libraries)

    def cache_identity(self) -> str:
        return self._cache_identity_of(self.ledger.hashes)

    def require_trainable(self) -> None:
        if not self.loader.checkpoint.is_trainable:
            raise ValueError(
                f"{self.loader.checkpoint.name} is a GGUF or quantised checkpoint, whose weights "
                "cannot be updated or trained; load the original, or give an adapter"
            )

        if self.ledger.is_paged:
            raise ValueError(
                f"{self.loader.checkpoint.name} stays partly on disk, so its weights cannot be "
                "updated or trained; give it more memory, or an adapter"
            )

    def stage(self, given: Any) -> dict[str, Array]:
        """Check and round an update's tensors, while the weights are still whole."""
        self.require_trainable()
        return stage(self.ledger, given)

    def write(self, staged: dict[str, Array]) -> Identity:
        """Write an update in place, and return the identity of the new weights.

        What it touches counts as discarded until all is written. So after a failure, such as a lack
        of memory, the next step first reads the old values again, or else raises.
        """
        hashes = self.ledger.hashes | {name: hash_of(values) for name, values in staged.items()}
        identity = Identity(*self._fingerprint_of(hashes, None), self._cache_identity_of(hashes))
        floats, still_discarded = self.ledger.floats, self.discarded - staged.keys()
        saved = {name: floats[name].copy() for name in staged.keys() & floats.keys()}
        self._saved_floats = saved | self._saved_floats
        self.discarded = self.discarded | staged.keys() | self._sharing_a_matrix(staged.keys())
        self._rewrite(self._saved_floats | staged)
        self.ledger.hashes, self.discarded, self._saved_floats = hashes, still_discarded, {}
        return identity

    def discard(self) -> None:
        matrices = self.ledger.matrices
        if not self.ledger.is_paged:  # those come back from their file by themselves
            self.discarded |= {x.name for binding, _ in matrices for x in binding.sources}
        self.backend.discard(matrix for _, matrix in matrices)

    def restore(self) -> None:
        """Read discarded tensors back from the checkpoint, which must still hold the
        same values.
        """
        lost = set(self.discarded)
        for binding, matrix in self.ledger.matrices:
            for source, rows in binding.places():
                if source.name in lost:
                    digest = start_hash(self.ledger.kinds[source.name])
                    pieces = matrix_rows(self.ledger.tensors, source, binding.spec, digest)
                    self.backend.write_rows(matrix, rows, pieces)
                    if digest.hexdigest() != self.ledger.hashes[source.name]:
                        raise RequestError(
                            f"sleep(level=2) or a failed update discarded {source.name}, and the "
                            "checkpoint has other values for it; update the weights"
                        )
        if self._saved_floats:
            self._rewrite(self._saved_floats)
        self.discarded, self._saved_floats = set(), {}

    def _rewrite(self, tensors: dict[str, Array]) -> None:
        self.loader.build(Rewriting(self.ledger, self.backend, self.loader.bits, tensors))

    def _sharing_a_matrix(self, names: Set[str]) -> set[str]:
        """The tensors that share a matrix with any of these.

        A write may repack the whole matrix.
        """
        matrices = ({x.name for x in binding.sources} for binding, _ in self.ledger.matrices)
        return set().union(*(sources for sources in matrices if not names.isdisjoint(sources)))
