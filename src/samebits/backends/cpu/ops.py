"""The `Ops` of the CPU. It computes nothing itself, but records the kernel calls that do."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ..batch import (
    LAST_SEEN,
    POSITIONS,
    STATE_BASE,
    STATE_IN,
    STATE_OUT,
    CacheGroup,
    Paging,
    rotations,
)
from ..shapes import StageTrace
from ..specs import Array, Attention, Convolution, Mixture, Recurrence
from .cache import CpuCache
from .calls import NO_FLOATS, ROW_COUNT, SPAN_STARTS, Activations
from .entry_calls import EntryCalls
from .kernels import attention, experts, recurrent, rope, tiling
from .paging import start_reading
from .product_calls import Picks, ProductCalls
from .row_calls import RowCalls
from .runtime.memory import row_stride
from .runtime.program import Argument, Input


class Recorder(ProductCalls, RowCalls, EntryCalls):
    def __init__(
        self,
        trace: StageTrace,
        caches: Mapping[CacheGroup, CpuCache],
        states: Array | None,
        threads: int,
        capacity: Mapping[Input, int],
        adapter_rank: int = 0,
    ) -> None:
        super().__init__(trace, threads, capacity, adapter_rank)
        self._caches, self._states = caches, states
        self._tile_plans: dict[tuple[CacheGroup, tuple[Argument, ...]], Activations] = {}

    def experts(
        self,
        x: Activations,
        logits: Activations,
        mixture: Mixture,
        residual: Activations | None = None,
        merits: Activations | None = None,
    ) -> Activations:
        """Record a mixture of experts.

        Task counts are fixed, and the kernels read each expert's rows from `starts`.
        """
        up: Any = mixture.up
        down: Any = mixture.down
        rows, count, top_k = x.count, up.spec.experts, mixture.top_k
        scratch = experts.scratch_bytes(count)
        scales = np.ones(count, np.float32) if mixture.scales is None else mixture.scales
        weights = self._new(rows, top_k)
        ids, places, sources = (self._new(rows, top_k, "int32") for _ in range(3))
        rule = (experts.rule_of(mixture), float(mixture.sum_eps), scales, _or_none(mixture.bias))
        ranking = (logits, logits.stride, *_strided(merits))
        self._by_rows(experts.route, weights, *ranking, *rule, ids, scratch_bytes=scratch)
        starts = np.zeros(count + 1, np.int32)
        sorting = (rows, count, top_k, ids, ids.stride, starts, places, sources)
        self._call(experts.sort_picks, 1, *sorting, scratch_bytes=scratch)

        if paged := [part.pages for part in (*up.parts, *down.parts) if part.pages]:
            self._drive(partial(start_reading, paged, starts))
        inner = self._product(x, up, Picks(starts, sources, top_k))
        results = self._product(inner, down, Picks(starts))

        out = self._new(rows, results.width)
        added = (residual is not None, self.whole(residual) if residual else out)
        picked = (top_k, places, weights, weights.stride)
        self._by_rows(experts.combine, out, *picked, results, results.width, *added)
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
        place = CacheGroup.of(layer), self._trace.kv_index[layer]
        return self._attend(q, k, v, layer, sinks, bias_weights, *place)

    def _attend(
        self,
        q: Activations,
        k: Activations | None,
        v: Activations | None,
        layer: Attention,
        sinks: Activations | None,
        bias_weights: Activations | None,
        group: CacheGroup,
        kv_index: int,
    ) -> Activations:
        cache = self._caches[group]
        has_sinks = sinks is not None or layer.sinks is not None
        layout = attention.layout_of(layer, kv_index, cache, has_sinks)
        positions, *paging = map(self._column, (POSITIONS, *Paging.of(group)))
        context: tuple[Argument, ...] = (*paging, cache.keys, cache.values, layout)

        queries, k, v = self._new(ROW_COUNT, q.width), k or q, v or q
        angles = self._column(rotations(layer.rope)) if layer.rope else NO_FLOATS
        self._by_rows(
            rope.rotate_and_cache,
            queries,
            *(positions, *context, q, q.stride, k, k.stride, v, v.stride),
            *(angles, *rope.head_settings(layer)),
            scratch_bytes=attention.scratch_bytes(layer),
        )
        out = self._new(ROW_COUNT, q.width)
        bias = layer.distance_bias or layer.bias_basis
        biases = (bias.values if bias else NO_FLOATS, *_strided(bias_weights))
        all_sinks = _strided(sinks) if sinks else (_or_none(layer.sinks), 0)
        softmax = (*biases, float(layer.softcap or 0), *all_sinks)
        rows, plan = self._capacity[ROW_COUNT], self._tile_plan(layer, group)
        splits = attention.head_splits(layer, rows, self._threads)
        self._call(
            attention.attend,
            min(rows * layer.kv_heads * splits, 16 * self._threads),
            *(ROW_COUNT, plan, plan.stride, splits, *context, *softmax, queries, out, out.stride),
            scratch_bytes=attention.scratch_bytes(layer),
        )
        needed = attention.scratch_bytes_per_position(layer)
        self.scratch_per_position = max(self.scratch_per_position, needed)
        return out

    def convolve(
        self, x: Activations, layer: Convolution, own_taps: Activations | None = None
    ) -> Activations:
        out, zeros = self._new(ROW_COUNT, x.width), np.zeros(row_stride(x.width), np.float32)
        layout = recurrent.convolution_layout(
            layer, own_taps.width // layer.taps if own_taps else 0
        )
        settings = (layout, layer.weight, layer.bias, zeros, *_strided(own_taps))
        self._call(
            recurrent.convolve,
            self._threads,
            *(*self._slots(layer), *settings, x, x.stride, out, out.stride),
            scratch_bytes=0,
        )
        return out

    def scan(
        self,
        q: Activations,
        k: Activations,
        v: Activations,
        steps: Activations,
        beta: Activations | None,
        layer: Recurrence,
    ) -> Activations:
        layout, beta = recurrent.layout_of(layer), beta or steps
        factors = self._new(ROW_COUNT, recurrent.factors_width(layer))
        self._by_rows(
            recurrent.prepare_scan,
            factors,
            *(layout, _or_none(layer.rates), _or_none(layer.step_bias)),
            np.array(layer.step_limits, np.float32),
            *(q, q.stride, k, k.stride, steps, steps.stride, beta, beta.stride),
        )
        out = self._new(ROW_COUNT, v.width)
        skips = np.zeros(layer.heads, np.float32) if layer.skips is None else layer.skips
        self._call(
            recurrent.scan,
            min(recurrent.count_tiles(layer), 4 * self._threads),
            *(*self._slots(layer), layout, skips, factors, factors.stride),
            *(v, v.stride, out, out.stride),
            scratch_bytes=recurrent.scratch_bytes(layer),
        )
        return out

    def _slots(self, layer: Convolution | Recurrence) -> tuple[Argument, ...]:
        """The spans, their slots, the layer's part of the first slot, and the size of a slot."""
        assert self._states is not None
        places = map(self._column, (STATE_IN, STATE_OUT, STATE_BASE))
        layer_states = self._states[0, self._trace.state_offsets[layer] :]
        return ROW_COUNT, SPAN_STARTS, *places, layer_states, self._states.shape[1]

    def _tile_plan(self, layer: Attention, group: CacheGroup) -> Activations:
        """The tiles and teams of a layer's rows. Layers of one shape share a plan."""
        team_rows = attention.team_rows(layer, self._capacity[ROW_COUNT], self._threads)
        last_seen = self._column(LAST_SEEN if layer.has_two_way_runs else POSITIONS)
        sizes = (*attention.reach(layer), last_seen, attention.tile_rows(layer), team_rows)
        if (group, sizes) not in self._tile_plans:
            plan = self._tile_plans[group, sizes] = self._new(ROW_COUNT, tiling.COLUMNS, "int32")
            paging = map(self._column, (POSITIONS, *Paging.of(group)))
            batch = (ROW_COUNT, SPAN_STARTS, *paging, self._caches[group].spec.block_size)
            arguments: tuple[Any, ...] = (*batch, *sizes, plan, plan.stride)
            self._call(tiling.plan_tiles, 1, *arguments, scratch_bytes=tiling.SCRATCH_BYTES)
        return self._tile_plans[group, sizes]


def _or_none(vector: Array | None) -> Array:
    return NO_FLOATS if vector is None else vector


def _strided(x: Activations | None) -> tuple[Activations | Array, int]:
    return (x, x.stride) if x else (NO_FLOATS, 0)
