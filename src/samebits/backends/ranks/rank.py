"""What one rank holds, and the commands that it obeys. Commands name objects by number."""

import io
import pickle
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...util import host
from ..base import CacheSpec
from ..batch import Batch, CacheGroup, RowAdapters
from ..cpu.backend import CpuBackend
from ..cpu.cache import CpuCache
from ..cpu.matrix import CpuMatrix
from ..cpu.ops import Recorder
from ..specs import Array, MatrixSpec, Piece
from .exchange import Exchange
from .layout import bounds_of
from .recorder import LaneRecorder
from .shard import Shard

Index = slice | list[int]


class _Heads(NamedTuple):
    """A lane's heads of a cache. Every lane has all of a cache of entries."""

    cache: CpuCache
    heads: slice


class Rank:
    def __init__(self, exchange: Exchange, threads: int, packs: bool | None, neighbours: int):
        """`neighbours` counts the ranks on this machine."""
        recorder: Any = partial(LaneRecorder, exchange) if exchange.lanes > 1 else Recorder
        self.backend, self._exchange = CpuBackend(threads, packs, recorder), exchange
        self.held: dict[int, Any] = {}
        self._neighbours = neighbours

    def drop(self, numbers: list[int]) -> None:
        for number in numbers:
            self.held.pop(number, None)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self, *arguments)

    def free_memory(self) -> int:
        return host.free_memory() // self._neighbours

    def weight_bytes(self) -> int:
        shards = (x for x in self.held.values() if isinstance(x, Shard))
        return sum(self.backend.matrix_bytes(x.local.spec) for x in shards)

    def discard(self, numbers: list[int]) -> None:
        held = (self.held[x] for x in numbers if x in self.held)
        self.backend.discard(
            x.local if isinstance(x, Shard) else x.cache if isinstance(x, _Heads) else x
            for x in held
        )

    # Weights

    def add_matrix(self, number: int, spec: MatrixSpec) -> None:
        self.held[number] = Shard(spec, self._exchange.lane, self._exchange.lanes, self.backend)

    def add_quantized_copy(self, number: int, original: int, spec: MatrixSpec) -> None:
        self.held[number] = self.held[original].quantized_copy(spec)

    def write_rows(self, number: int, rows: Array, piece: Piece) -> None:
        self.held[number].write_rows(rows, [piece])

    def write_bias(self, number: int, bias: Array) -> None:
        self.held[number].write_bias(bias)

    def add_vector(self, number: int, values: Array) -> None:
        self.held[number] = self.backend.vector(values)

    def write_vector(self, number: int, values: Array) -> None:
        self.backend.write_vector(self.held[number], values)

    def add_adapter(self, number: int, terms: list[tuple[int, Array, Array, Array]]) -> None:
        own = (
            self.held[matrix].term(*factors) for matrix, *factors in terms if matrix in self.held
        )
        self.held[number] = self.backend.adapter(x for x in own if len(x.outputs))

    # Caches and recurrent states

    def add_cache(self, number: int, spec: CacheSpec, num_blocks: int) -> None:
        start, stop, lane = 0, spec.kv_heads, self._exchange.lane
        if not spec.entry_every:
            start, stop = bounds_of(spec.kv_heads, self._exchange.lanes)[lane : lane + 2]
        cache = self.backend.cache(replace(spec, kv_heads=stop - start), num_blocks)
        self.held[number] = _Heads(cache, slice(start, stop))

    def read_blocks(self, number: int, blocks: list[int], layers: list[int]) -> tuple[slice, Array]:
        cache, heads = self.held[number]
        return heads, cache.read(blocks)[:, :, layers]

    def write_blocks(self, number: int, blocks: list[int], layers: list[int], saved: Array) -> None:
        cache, heads = self.held[number]
        places = np.ix_(np.array(layers), np.arange(cache.spec.kv_heads), np.array(blocks))
        for part, values in zip(cache.parts, np.moveaxis(saved[:, :, :, heads], 0, 3), strict=True):
            part[places] = values

    def copy_layers(self, number: int, block: int, slot: int, source: range, shifts: range) -> None:
        for shift in shifts:
            target = range(source.start + shift, source.stop + shift)
            self.held[number].cache.copy_layers(block, slot, source, target)

    def add_states(self, number: int, slots: int, width: int) -> None:
        self.held[number] = self.backend.empty(slots, width)

    def read_states(self, number: int, slots: Index, runs: list[slice]) -> list[Array]:
        return [self.held[number][slots, run] for run in runs]

    def write_states(self, number: int, slots: Index, parts: list[tuple[slice, Array]]) -> None:
        for run, values in parts:
            self.held[number][slots, run] = values

    # Stages and their tensors

    def add_stage(
        self, number: int, pickled: bytes, caches: dict[CacheGroup, int], states: int | None
    ) -> None:
        trace = _Unpickler(pickled, self.held).load()
        own = {group: self.held[cache].cache for group, cache in caches.items()}
        slots = None if states is None else self.held[states]
        self.held[number] = trace, self.backend.stage(trace, own, slots)

    def run(
        self,
        number: int,
        described: tuple[Array, list[Array], Array | None] | None,
        inputs: list[int],
        outputs: list[int],
    ) -> None:
        """Run this rank's part of a stage.

        `described` has a batch's starts, its columns, and the number of each row's adapter.
        """
        (trace, stage), batch = self.held[number], None
        if described:
            starts, columns, adapters = described
            owners = () if adapters is None else map(self.held.get, adapters.tolist())
            by_name = dict(zip(trace.columns, columns, strict=True))
            batch = Batch(starts, by_name, RowAdapters.of(list(owners)))
        results = stage(batch, *(self.held[x] for x in inputs))
        self.held.update(zip(outputs, (x.copy() for x in results), strict=True))

    def put(self, number: int, rows: Array) -> None:
        self.held[number] = np.array(rows)

    def get(self, number: int) -> Array:
        return self.held[number]

    def index(self, number: int, source: int, rows: Index) -> None:
        self.held[number] = np.ascontiguousarray(self.held[source][rows])

    def assign(self, number: int, rows: Index, source: int) -> None:
        self.held[number][rows] = self.held[source]

    def concat(self, number: int, parts: Iterable[int]) -> None:
        self.held[number] = np.concatenate([self.held[x] for x in parts])

    def move(
        self, number: int, source: int, shape: tuple[int, int], homes: tuple[int, int]
    ) -> None:
        """Copy a tensor from the first of two homes to the second."""
        if self._exchange.home == homes[0]:
            self._exchange.send(self.held[source], homes[1])
        else:
            self.held[number] = np.empty(shape, np.float32)
            self._exchange.receive(self.held[number], homes[0])


class _Unpickler(pickle.Unpickler):
    """Reads a stage, and puts this rank's matrices and vectors in place of their numbers."""

    def __init__(self, pickled: bytes, held: dict[int, Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._held = held

    def persistent_load(self, number: int) -> Shard | CpuMatrix | Array:
        found = self._held[number]
        return found.local if isinstance(found, Shard) and found.is_whole else found  # type: ignore[return-value]
