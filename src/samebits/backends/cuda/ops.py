"""The `Ops` of a GPU. It only allocates and launches, so a graph can hold all of it.

The types that an operation reads and writes depend on that operation alone, and nothing rounds
between two of them. So it gives the same bits within a stage as on its own, in a policy.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..batch import WANTED, CacheGroup, Column, host_rows
from ..entries import Entries, EntryAttention, Indexer, PositionPool
from ..shapes import StageTrace
from ..specs import (
    BY_TOKEN,
    Attention,
    Constant,
    Convolution,
    Groupwise,
    HostRows,
    Ids,
    Mixture,
    Norm,
    Pointwise,
    Recurrence,
    Rotation,
)
from .cache import CudaCache
from .kernels import (
    attention,
    entries,
    entry_attention,
    experts,
    groupwise,
    indexer,
    lora,
    matmul,
    recurrent,
    rope,
    rowwise,
)
from .matrix import CudaMatrix
from .runtime.device import Device
from .runtime.layout import ADAPTERS, WANTED_ADAPTERS, DeviceBatch
from .runtime.memory import LastingRows


class Activations(NamedTuple):
    data: torch.Tensor
    wanted: bool = False  # whether it has only the wanted rows


@dataclass(kw_only=True)
class Launcher:
    device: Device
    trace: StageTrace
    caches: Mapping[CacheGroup, CudaCache]
    states: LastingRows | None
    dtype: torch.dtype  # of activations
    batch: DeviceBatch

    def embed(self, table: CudaMatrix, scale: float = 1.0, ids: Ids = BY_TOKEN) -> Activations:
        column = self.batch.columns[Column(*ids)]
        out = rowwise.embed(self.device, table.spec, table.stored, column, self.dtype, scale)
        return Activations(out)

    def from_host(self, rows: HostRows) -> Activations:
        values = self.batch.columns[host_rows(rows)].view(-1, rows.width)
        return Activations(rowwise.copy(self.device, values, torch.float32))

    def linear(
        self, x: Activations, weight: CudaMatrix, residual: Activations | None = None
    ) -> Activations:
        inputs, adapted = self.whole(x, self.dtype), None
        if weight.spec.by_heads:
            heads = self._product(inputs.view(-1, weight.spec.inputs), weight)
            return Activations(heads.view(len(inputs), -1), x.wanted)
        if rank := self.batch.capacity.rank:
            adapters = self.batch.columns[WANTED_ADAPTERS if x.wanted else ADAPTERS]
            adapted = lora.adapt(self.device, inputs, weight, adapters.view(torch.int64), rank)
        out = self._product(inputs, weight, adapted=adapted, residual=self._added(residual))
        return Activations(out, x.wanted)

    def norm(self, x: Activations, norm: Norm, residual: Activations | None = None) -> Activations:
        out = rowwise.norm(self.device, self.whole(x, self.dtype), norm, self._added(residual))
        return Activations(out, x.wanted)

    def pointwise(
        self,
        kind: Pointwise,
        x: Activations,
        y: Activations | None = None,
        constant: Constant = 1.0,
    ) -> Activations:
        """An elementwise operation.

        With one input it may be working on logits, so its result is then float32.
        """
        second, dtype = (y.data, self.dtype) if y else (None, torch.float32)
        out = rowwise.pointwise(self.device, kind, x.data, second, constant, dtype)
        return Activations(out, x.wanted)

    def groupwise(self, x: Activations, rule: Groupwise) -> Activations:
        out = groupwise.groupwise(self.device, self.whole(x, torch.float32), rule)
        return Activations(out, x.wanted)

    def blend(
        self, weights: Activations, x: Activations, parts: int, residual: Activations | None = None
    ) -> Activations:
        inputs = (self.whole(weights, torch.float32), self.whole(x, self.dtype))
        out = groupwise.blend(self.device, *inputs, parts, self._added(residual))
        return Activations(out, x.wanted)

    def experts(
        self,
        x: Activations,
        logits: Activations,
        mixture: Mixture,
        residual: Activations | None = None,
        merits: Activations | None = None,
    ) -> Activations:
        scores = self.whole(logits, torch.float32)
        picks, weights = experts.route(self.device, scores, mixture, self._floats(merits))
        inner = self._product(self.whole(x, self.dtype), mixture.up, picks=picks)
        results = self._product(inner, mixture.down, picks=picks)
        out = experts.mix(self.device, results, weights, self._added(residual))
        return Activations(out, x.wanted)

    def columns(self, x: Activations, start: int, stop: int) -> Activations:
        return Activations(x.data[:, start:stop], x.wanted)

    def join(self, *parts: Activations, groups: int = 1) -> Activations:
        out = groupwise.join(self.device, [part.data for part in parts], groups, self.dtype)
        return Activations(out, parts[0].wanted)

    def rotate(self, x: Activations, rotation: Rotation) -> Activations:
        return Activations(groupwise.rotate(self.device, self.batch, self._view(x), rotation))

    def attend(
        self,
        q: Activations,
        k: Activations | None,
        v: Activations | None,
        layer: Attention,
        sinks: Activations | None = None,
        bias_weights: Activations | None = None,
    ) -> Activations:
        cache, kv_index = self.caches[CacheGroup.of(layer)], self.trace.kv_index[layer]
        context = (self.device, cache, self.batch, layer, kv_index)
        queries = rope.rotate_and_cache(*context, *map(self._view, (q, k or q, v or q)))
        extras = map(self._floats, (sinks, bias_weights))
        return Activations(attention.attend(*context, queries, self.dtype, *extras))

    def pool(self, x: Activations, layer: PositionPool) -> Activations:
        return Activations(entries.pool(self.device, self.batch, self._write(x, layer.rows), layer))

    def select(
        self, q: Activations, weights: Activations | None, keys: Activations, layer: Indexer
    ) -> Activations:
        paged = self._write(keys, layer.keys)
        inputs = (self.whole(q, torch.float32), self._floats(weights))
        return Activations(indexer.select(self.device, self.batch, paged, layer, *inputs))

    def attend_to_entries(
        self,
        q: Activations,
        entries: Activations,
        layer: EntryAttention,
        selection: Activations | None = None,
        pooled: Activations | None = None,
    ) -> Activations:
        paged = self._write(entries, layer.entries)
        caches = (paged, self._write(pooled, layer.pooled) if pooled and layer.pooled else paged)
        inputs = (self.whole(q, self.dtype), self._floats(selection))
        return Activations(entry_attention.attend(self.device, self.batch, layer, caches, *inputs))

    def convolve(
        self, x: Activations, layer: Convolution, own_taps: Activations | None = None
    ) -> Activations:
        slots, inputs = self._slots(layer), (self._view(x), self._floats(own_taps))
        return Activations(recurrent.convolve(self.device, self.batch, slots, layer, *inputs))

    def scan(
        self,
        q: Activations,
        k: Activations,
        v: Activations,
        steps: Activations,
        beta: Activations | None,
        layer: Recurrence,
    ) -> Activations:
        slots, inputs = self._slots(layer), map(self._view, (q, k, v, steps, beta or steps))
        return Activations(recurrent.scan(self.device, self.batch, slots, layer, *inputs))

    def take(self, x: Activations) -> Activations:
        out = rowwise.copy(self.device, x.data, x.data.dtype, rows=self.batch.columns[WANTED])
        return Activations(out, wanted=True)

    def whole(self, x: Activations, dtype: torch.dtype) -> torch.Tensor:
        """The activations in that type, as a contiguous tensor."""
        if x.data.dtype == dtype and x.data.stride(0) == x.data.shape[1]:
            return x.data
        return rowwise.copy(self.device, x.data, dtype)

    def _view(self, x: Activations) -> torch.Tensor:
        """The activations in the working type, possibly as a view, for a kernel that takes a
        stride.
        """
        return x.data if x.data.dtype == self.dtype else self.whole(x, self.dtype)

    def _added(self, residual: Activations | None) -> torch.Tensor | None:
        return self.whole(residual, self.dtype) if residual else None

    def _floats(self, x: Activations | None) -> torch.Tensor | None:
        return self.whole(x, torch.float32) if x else None

    def _write(self, x: Activations, spec: Entries) -> entries.Paged:
        cache, kv_index = self.caches[CacheGroup.of(spec)], self.trace.entry_index[spec]
        return entries.write(self.device, self.batch, cache, kv_index, x.data, spec)

    def _product(self, x: torch.Tensor, weight: Any, **others: Any) -> torch.Tensor:
        if weight.input_order is not None:
            x = rowwise.copy(self.device, x, x.dtype, columns=weight.input_order)
        return matmul.linear(self.device, x, weight, **others)

    def _slots(self, layer: Convolution | Recurrence) -> recurrent.Slots:
        assert self.states
        offset = self.trace.state_offsets[layer]
        return recurrent.Slots.of(self.states.memory.data, offset, self.batch)
