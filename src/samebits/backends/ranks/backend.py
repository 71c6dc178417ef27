"""The `Backend` of several ranks, as the engine sees it. Only sampling runs in its own process."""

import weakref
from collections import abc
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..base import CacheSpec
from ..batch import CacheGroup, Place
from ..cpu.backend import CpuBackend
from ..cpu.runtime.memory import give_back
from ..draws import Draw, Score
from ..shapes import StageTrace
from ..specs import Array, LowRank, MatrixSpec, Piece
from .caches import SpreadCache, SpreadRows
from .group import Group, Handle, Settings
from .stage import SpreadStage
from .tensors import Rows


class SpreadMatrix(Handle):
    def __init__(self, group: Group, spec: MatrixSpec, homes: Collection[int]) -> None:
        super().__init__(group)
        self.spec, self.homes, self.ranks = spec, homes, group.layout.ranks_of(*homes)


class SpreadAdapter(Handle):
    def __init__(self, group: Group, rank: int) -> None:
        super().__init__(group)
        self.id, self.rank = self.number, rank


class RanksBackend:
    name = identity = CpuBackend.identity  # the number of ranks changes no answer
    cache_dtype, allocates_lazily = CpuBackend.cache_dtype, True

    def __init__(self, settings: Settings, launcher: str | None, address: str | None) -> None:
        self._settings, self._launcher, self._address = settings, launcher, address
        self.layout, self.depth = settings.layout, settings.layout.homes
        # Every lane has a whole copy of the recurrent states, and of a cache of entries.
        self.cache_share = CpuBackend.cache_share / self.layout.lanes
        self._own = CpuBackend(1, settings.packs is not False)
        self._group: Group | None = None

    @property
    def group(self) -> Group:
        """The ranks. They start when they are first needed, after the options have been checked."""
        if not self._group:
            self._group = Group(self._settings, self._launcher, self._address)
            weakref.finalize(self, self._group.close)
        return self._group

    def free_memory(self) -> int:
        group = self.group
        return group.layout.size * int(min(group.gather(group.everyone, "free_memory")))

    def weight_bytes(self) -> list[int]:
        """The size of each rank's matrices."""
        return self.group.gather(self.group.everyone, "weight_bytes")

    def tasks_done(self) -> int:
        return Group.beats

    def avoid_float16(self) -> None:
        """Do nothing, since activations are always float32."""

    def keeps(self, spec: MatrixSpec) -> bool:
        return self._own.keeps(spec)

    def matrix_bytes(self, spec: MatrixSpec) -> int:
        return self._own.matrix_bytes(spec)

    def empty_matrix(
        self, spec: MatrixSpec, bias: Array | None, homes: Collection[int] | None
    ) -> SpreadMatrix:
        """A matrix whose rows have yet to be written. By default it lies at the last home."""
        matrix = SpreadMatrix(self.group, spec, homes or [self.depth - 1])
        self.group.tell(matrix.ranks, "add_matrix", matrix.number, spec)
        if bias is not None:
            self.write_bias(matrix, bias)
        return matrix

    def matrix(self, spec: MatrixSpec, pieces: Iterable[Piece], bias: Array | None) -> SpreadMatrix:
        matrix = self.empty_matrix(spec, bias, None)
        self.write_rows(matrix, np.arange(spec.experts * spec.outputs), pieces)
        return matrix

    def quantized_copy(self, matrix: SpreadMatrix, bits: int) -> SpreadMatrix:
        copy = SpreadMatrix(self.group, replace(matrix.spec, bits=bits, stored=None), matrix.homes)
        self.group.gather(copy.ranks, "add_quantized_copy", copy.number, matrix.number, copy.spec)
        return copy

    def write_rows(self, matrix: SpreadMatrix, rows: Array, pieces: Iterable[Piece]) -> None:
        """Write rows, and wait for every rank. So an update that fails on one is undone on all."""
        for piece in pieces:
            own, rows = np.split(rows, [len(piece)])
            self.group.gather(matrix.ranks, "write_rows", matrix.number, own, piece)

    def write_bias(self, matrix: SpreadMatrix, bias: Array) -> None:
        self.group.tell(matrix.ranks, "write_bias", matrix.number, np.array(bias))

    def vector(self, values: Array) -> Handle:
        vector = Handle(self.group)
        self.group.tell(self.group.everyone, "add_vector", vector.number, np.array(values))
        return vector

    def write_vector(self, vector: Handle, values: Array) -> None:
        self.group.tell(self.group.everyone, "write_vector", vector.number, np.array(values))

    def adapter(self, terms: Iterable[LowRank]) -> SpreadAdapter:
        numbered: list[Any] = [(getattr(x.matrix, "number"), *x[1:]) for x in terms]  # noqa: B009
        adapter = SpreadAdapter(self.group, max(len(down) for _, _, down, _ in numbered))
        self.group.gather(self.group.everyone, "add_adapter", adapter.number, numbered)
        return adapter

    def cache(self, spec: CacheSpec, num_blocks: int) -> SpreadCache:
        return SpreadCache(self.group, spec, num_blocks)

    def empty(self, rows: int, width: int) -> SpreadRows:
        return SpreadRows(self.group, rows, width)

    def stage(
        self,
        trace: StageTrace,
        caches: Mapping[CacheGroup, SpreadCache],
        states: SpreadRows | None = None,
    ) -> SpreadStage:
        return SpreadStage(self.group, trace, caches, states)

    def locate(self, stage: SpreadStage, places: Iterable[Place]) -> None:
        stage.locate(places)

    def prefetch(self, x: Rows) -> None:
        x.prefetch()

    def upload(self, rows: Array) -> Rows:
        self.group.check()
        return Rows.of(self.group, self._own.upload(rows))

    def download(self, x: Rows, width: int) -> Array:
        return self._own.download(x.values(), width)

    def concat(self, parts: abc.Sequence[Rows]) -> Rows:
        return Rows.concat(parts)

    def sample(self, logits: Rows, vocab: int, draws: abc.Sequence[Draw]) -> list[int]:
        return self._own.sample(logits.values(), vocab, draws)

    def score(self, logits: Rows, vocab: int, tokens: abc.Sequence[int], top: int) -> list[Score]:
        return self._own.score(logits.values(), vocab, tokens, top)

    def process(self, logits: Rows, vocab: int, draws: abc.Sequence[Draw]) -> Rows:
        return Rows.of(self.group, self._own.process(logits.values(), vocab, draws))

    def discard(self, holders: Iterable[Handle]) -> None:
        holders = list(holders)
        for holder in holders:
            if isinstance(holder, SpreadRows):
                give_back(holder.own)
        self.group.gather(self.group.everyone, "discard", [x.number for x in holders])

    def close(self) -> None:
        if self._group:
            self._group.close()
        self._own.close()
