"""The `Ops` of a GPU. It only allocates and launches, so a graph can hold all of it.

The types that an operation reads and writes depend on that operation alone, and nothing rounds
between two of them. So it gives the same bits within a stage as on its own, in a policy.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..batch import WANTED, CacheGroup, Column
from ..ops import (
    BY_TOKEN,
    Attention,
    Constant,
    Convolution,
    Ids,
    Mixture,
    Norm,
    Pointwise,
    Recurrence,
)
from ..shapes import StageTrace
from .cache import CudaCache
from .kernels import attention, experts, lora, matmul, recurrent, rope, rowwise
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

    def linear(
        self, x: Activations, weight: CudaMatrix, residual: Activations | None = None
    ) -> Activations:
        inputs, adapted = self.whole(x, self.dtype), None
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

    def experts(
        self,
        x: Activations,
        logits: Activations,
        mixture: Mixture,
        residual: Activations | None = None,
    ) -> Activations:
        picks, weights = experts.route(self.device, self.whole(logits, torch.float32), mixture)
        inner = self._product(self.whole(x, self.dtype), mixture.up, picks=picks)
        results = self._product(inner, mixture.down, picks=picks)
        out = experts.mix(self.device, results, weights, self._added(residual))
        return Activations(out, x.wanted)

    def columns(self, x: Activations, start: int, stop: int) -> Activations:
        return Activations(x.data[:, start:stop], x.wanted)

    def attend(
        self, q: Activations, k: Activations | None, v: Activations | None, layer: Attention
    ) -> Activations:
        cache, kv_index = self.caches[CacheGroup.of(layer)], self.trace.kv_index[layer]
        context = (self.device, cache, self.batch, layer, kv_index)
        queries = rope.rotate_and_cache(*context, *map(self._view, (q, k or q, v or q)))
        return Activations(attention.attend(*context, queries, self.dtype))

    def convolve(self, x: Activations, layer: Convolution) -> Activations:
        slots = self._slots(layer)
        return Activations(recurrent.convolve(self.device, self.batch, slots, layer, self._view(x)))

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

    def _product(self, x: torch.Tensor, weight: Any, **others: Any) -> torch.Tensor:
        if weight.input_order is not None:
            x = rowwise.copy(self.device, x, x.dtype, columns=weight.input_order)
        return matmul.linear(self.device, x, weight, **others)

    def _slots(self, layer: Convolution | Recurrence) -> recurrent.Slots:
        assert self.states
        offset = self.trace.state_offsets[layer]
        return recurrent.Slots.of(self.states.memory.data, offset, self.batch)
