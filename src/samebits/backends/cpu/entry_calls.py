"""Records the operations that cache entries."""

from collections.abc import Mapping

import numpy as np

from ..batch import POSITIONS, CacheGroup, Paging
from ..entries import Entries, EntryAttention, Indexer, PositionPool
from .cache import CpuCache
from .calls import NO_FLOATS, ROW_COUNT, Activations, Arguments, Calls
from .kernels import entries, entry_attention, indexer
from .runtime.memory import row_stride

TASKS_PER_THREAD = 4


class EntryCalls(Calls):
    _caches: Mapping[CacheGroup, CpuCache]

    def pool(self, x: Activations, layer: PositionPool) -> Activations:
        context, out = self._write(x, layer.rows), self._new(ROW_COUNT, layer.width)
        gates = (False, NO_FLOATS) if layer.gate_bias is None else (True, layer.gate_bias)
        arguments = (self._column(POSITIONS), *context, layer.every, layer.width, *gates)
        self._by_rows(entries.pool, out, *arguments, scratch_bytes=8 * out.stride)
        return out

    def select(
        self, q: Activations, weights: Activations | None, keys: Activations, layer: Indexer
    ) -> Activations:
        context, out = self._write(keys, layer.keys), self._new(ROW_COUNT, layer.top)
        ones = np.ones(row_stride(layer.heads), np.float32)
        factors: Arguments = (weights, weights.stride) if weights else (ones, 0)
        self._call(
            indexer.select,
            min(self._capacity[ROW_COUNT], TASKS_PER_THREAD * self._threads),
            *(ROW_COUNT, self._column(POSITIONS), *context, layer.heads, layer.top),
            *(q, q.stride, *factors, out, out.stride),
            scratch_bytes=indexer.scratch_bytes(layer),
        )
        needed = indexer.SCRATCH_BYTES_PER_POSITION
        self.scratch_per_position = max(self.scratch_per_position, needed)
        return out

    def attend_to_entries(
        self,
        q: Activations,
        entries: Activations,
        layer: EntryAttention,
        selection: Activations | None = None,
        pooled: Activations | None = None,
    ) -> Activations:
        """Record attention. If there are too few tiles for the threads, they share the stripes."""
        context = self._write(entries, layer.entries)
        pools = self._write(pooled, layer.pooled) if pooled and layer.pooled else context
        sizes, positions = entry_attention.sizes_of(layer), self._column(POSITIONS)
        sinks = NO_FLOATS if layer.sinks is None else layer.sinks
        chosen = (selection, selection.stride) if selection else (NO_FLOATS, 0)
        tiles = self._capacity[ROW_COUNT] * layer.heads // int(sizes[entry_attention.RUN])
        is_apart = self._threads > 1 and tiles < 2 * self._threads
        out = target = self._new(ROW_COUNT, layer.heads * layer.value_dim)
        if is_apart:
            each = entry_attention.STRIPES * int(sizes[entry_attention.SOFTMAX])
            target = self._new(ROW_COUNT, layer.heads * each)
        scratch = entry_attention.scratch_bytes(sizes)
        self._call(
            entry_attention.attend,
            TASKS_PER_THREAD * self._threads,
            *(ROW_COUNT, positions, *context, *pools, sizes, float(layer.scale), sinks, *chosen),
            *(q, q.stride, is_apart, target, target.stride),
            scratch_bytes=scratch,
        )
        if is_apart:
            self._call(
                entry_attention.fold_stripes,
                min(layer.heads, self._threads),
                *(ROW_COUNT, positions, context[-1], sizes, sinks),
                *(target, target.stride, out, out.stride),
                scratch_bytes=scratch,
            )
        return out

    def _write(self, x: Activations, spec: Entries) -> Arguments:
        """Cache entries. Returns what finds them: the paging columns, the cache and its layout."""
        cache = self._caches[group := CacheGroup.of(spec)]
        layout = entries.layout_of(spec, self._trace.entry_index[spec], cache)
        context: Arguments = (*map(self._column, Paging.of(group)), cache.values, layout)
        arguments = (ROW_COUNT, self._column(POSITIONS), *context, x, x.stride)
        tasks, scratch = self._row_tasks(ROW_COUNT), 4 * row_stride(spec.width)
        self._call(entries.write, tasks, *arguments, scratch_bytes=scratch)
        return context
