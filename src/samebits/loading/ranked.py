"""Loads a model onto several ranks. Each reads the checkpoint, and keeps only its own share."""

import logging
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import replace

from ..backends.ranks.backend import RanksBackend
from ..backends.ranks.placement import place_matrices
from ..backends.ranks.rank import Rank
from ..backends.specs import Matrix
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.tensors.base import Tensors
from ..config import EngineConfig
from ..execution.model_trace import ModelTrace
from ..layers.model import Model
from ..util.units import gib
from ..weights.disk_table import DiskTable
from ..weights.dry import DryWeights, Unloaded
from ..weights.ledger import Binding, Kind, Ledger
from ..weights.loader import Loader
from ..weights.reader import Weights
from .model import open_model

log = logging.getLogger(__name__)


def load_on_ranks(loader: Loader[Model], config: EngineConfig) -> tuple[Model, Ledger]:
    backend = loader.backend
    assert isinstance(backend, RanksBackend)
    loader.check_memory(dry := loader.inspect(config.load_format))
    tensors, group = dry.ledger.tensors, backend.group
    weights = _PlacedWeights(
        tensors, backend, loader.bits, _homes(loader, tensors, backend, config)
    )
    model, ledger = loader.build(weights), weights.ledger
    arguments = (loader.checkpoint, config, model.tower is not None, weights.numbers)
    for rank, hashes in enumerate(group.gather(group.everyone, "call", _load_share, *arguments)):
        for name, digest in hashes.items():
            if ledger.hashes.setdefault(name, digest) != digest:
                raise ValueError(
                    f"rank {rank} has read other values for {name} than the rest; every machine "
                    f"needs the same files as {loader.checkpoint.path}"
                )
    log.info("%d ranks hold up to %s each", config.ranks, gib(max(backend.weight_bytes())))
    return model, ledger


def _homes(
    loader: Loader[Model], tensors: Tensors, backend: RanksBackend, config: EngineConfig
) -> list[Collection[int] | None]:
    """The homes of each matrix, in the order of the family's constructor."""
    model = loader.build(dry := DryWeights(tensors, backend, loader.bits))
    trace = ModelTrace(model, config)
    stages = [trace.tower.body, trace.tower.project] if trace.tower else []
    stages += [trace.prelude, trace.core, replace(trace.coda, function=model.coda), trace.head]
    placed = place_matrices(stages, backend.depth, backend.matrix_bytes)
    return [placed.get(id(matrix)) for _, matrix in dry.ledger.matrices]


class _PlacedWeights(Weights):
    """The engine's reader. It reads the small tensors, and only makes room for the matrices."""

    def __init__(
        self,
        tensors: Tensors,
        backend: RanksBackend,
        bits: int | None,
        homes: Iterable[Collection[int] | None],
    ) -> None:
        super().__init__(tensors, backend, bits)
        self._ranks, self._homes = backend, iter(homes)
        self.numbers: list[int] = []

    def _matrix(self, binding: Binding) -> Matrix:
        matrix = self._ranks.empty_matrix(binding.spec, binding.bias, next(self._homes))
        self.numbers.append(matrix.number)
        return matrix


class _ShareWeights(Weights):
    """A rank's reader. It hashes every matrix whole, and writes the rows that the rank holds."""

    def __init__(self, tensors: Tensors, rank: Rank, bits: int | None, numbers: list[int]) -> None:
        super().__init__(tensors, rank.backend, bits)
        self._shards = map(rank.held.get, numbers)

    def warn(self, message: str) -> None:
        """Do nothing, since the engine gives the warning."""

    def _hash_table(self, table: DiskTable, kind: Kind) -> str:
        return ""  # only the engine reads such a table

    def _matrix(self, binding: Binding) -> Matrix:
        shard = next(self._shards)
        for source, rows in binding.places():
            pieces = self._rows_of(source, binding.spec)
            if shard and shard.spec == binding.spec:
                shard.write_rows(rows, pieces)
            elif shard:
                raise ValueError(
                    f"a rank's files hold {source.name} in another type than the engine's"
                )
            deque(pieces, maxlen=0)
        return Unloaded(binding.spec)


def _load_share(
    rank: Rank, checkpoint: Checkpoint, config: EngineConfig, with_vision: bool, numbers: list[int]
) -> dict[str, str]:
    """Run on each rank. Returns the hash of each tensor."""
    loader = open_model(checkpoint, rank.backend, config, with_vision)
    weights = _ShareWeights(loader.tensors(config.load_format), rank, loader.bits, numbers)
    loader.build(weights)
    return {name: digest for name, digest in weights.ledger.hashes.items() if digest}
