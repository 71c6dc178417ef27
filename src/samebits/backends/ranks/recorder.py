"""The `Ops` of a rank that shares its layers with other lanes.

It computes its own outputs of each product and its own heads of attention, and then gathers the
others'. So every tensor is whole, and every lane repeats the remaining operations.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from ..batch import CacheGroup, Column
from ..cpu.calls import ROW_COUNT, Activations
from ..cpu.kernels import exchange as kernels
from ..cpu.ops import Recorder
from ..cpu.product_calls import Picks
from ..cpu.runtime.memory import row_stride
from ..specs import BY_TOKEN, Attention, Ids
from .exchange import Exchange
from .layout import bounds_of
from .shard import Shard


class LaneRecorder(Recorder):
    def __init__(self, exchange: Exchange, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._exchange = exchange

    def embed(self, table: Any, scale: float = 1.0, ids: Ids = BY_TOKEN) -> Activations:
        if not isinstance(table, Shard):
            return super().embed(table, scale, ids)
        column, own = self._column(Column(*ids)), self._new(ROW_COUNT, 1, "int32")
        arguments = (ROW_COUNT, column, table.start, table.stop, own)
        self._call(kernels.own_ids, 1, *arguments, scratch_bytes=0)
        rows = self._look_up(table.parts[0], own, scale)
        parts = self._gather(rows, [rows.stride] * self._exchange.lanes)
        out = self._new(ROW_COUNT, rows.width)
        self._by_rows(kernels.pick_owners, out, column, np.array(table.bounds), rows.width, parts)
        return out

    def attend(
        self,
        q: Activations,
        k: Activations | None,
        v: Activations | None,
        layer: Attention,
        sinks: Activations | None = None,
        bias_weights: Activations | None = None,
    ) -> Activations:
        """Attend with this lane's KV heads, and their queries. A lane may have none."""
        bounds, lane = bounds_of(layer.kv_heads, self._exchange.lanes), self._exchange.lane
        start, stop = bounds[lane : lane + 2]

        def own(x: Any) -> Any:
            each = x.width // layer.kv_heads if x else 0
            return x and self.columns(x, start * each, stop * each)

        mixed = q
        if start < stop:
            place = CacheGroup.of(layer), self._trace.kv_index[layer]
            extras = _some_heads(layer, start, stop), own(sinks), own(bias_weights)
            mixed = self._attend(own(q), own(k), own(v), *extras, *place)
        return self._joined(mixed, [x * q.width // layer.kv_heads for x in bounds])

    def _product(
        self,
        x: Activations,
        weight: Any,
        picks: Picks,
        lowered: Activations | None = None,
        residual: Activations | None = None,
        out: Activations | None = None,
    ) -> Activations:
        if not isinstance(weight, Shard):
            return super()._product(x, weight, picks, lowered, residual, out)
        residual = residual and self.columns(residual, weight.start, weight.stop)
        return self._joined(
            super()._product(x, weight.local, picks, lowered, residual), weight.bounds
        )

    def _joined(self, own: Activations, bounds: list[int]) -> Activations:
        """The whole tensor, of which each lane has the columns between two bounds."""
        strides = [row_stride(stop - start) * (start < stop) for start, stop in pairwise(bounds)]
        parts, out = self._gather(own, strides), self._new(own.count, bounds[-1])
        sizes = (len(strides), np.array(strides), np.array(bounds))
        self._by_rows(kernels.join_parts, out, *sizes, parts)
        return out

    def _gather(self, own: Activations, strides: list[int]) -> Activations:
        parts = self._new(own.count, sum(strides))
        self._exchange.record_gather(self._call, own.count, strides, own, parts)
        return parts


def _some_heads(layer: Attention, start: int, stop: int) -> Attention:
    sharers, bias = layer.heads // layer.kv_heads, layer.distance_bias
    first = start * sharers
    return replace(
        layer,
        heads=(stop - start) * sharers,
        kv_heads=stop - start,
        sinks=None if layer.sinks is None else layer.sinks[first:],
        distance_bias=bias and bias._replace(values=bias.values[first * (2 * bias.reach + 1) :]),
    )
