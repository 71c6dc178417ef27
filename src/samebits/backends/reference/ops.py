"""The written meaning of each operation. It promises values, and no order of any sum."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ..base import CacheSpec
from ..batch import (
    LAST_SEEN,
    NO_STATE,
    POSITIONS,
    STATE_BASE,
    STATE_IN,
    STATE_OUT,
    CacheGroup,
    Column,
    Paging,
)
from ..entries import Entries, EntryAttention, Indexer, PositionPool
from ..shapes import StageTrace
from ..specs import (
    BY_TOKEN,
    UNIT_LENGTH_EPS,
    Attention,
    Convolution,
    Ids,
    Mixture,
    Norm,
    Recurrence,
    Rotation,
)
from . import entries as on_entries
from .rows import RowOps, softcap
from .weights import Weight, apply_experts


@dataclass
class ReferenceCache:
    """A cache with a tensor for each token's keys and values, so that gradients flow through."""

    spec: CacheSpec
    # By KV layer, block and slot: [2, kv_heads, head_dim], or an entry for each head.
    slots: dict[tuple[int, int, int], torch.Tensor] = field(default_factory=dict)

    def copy_layers(self, block: int, slot: int, source: range, targets: range) -> None:
        for nth, target in enumerate(targets):
            self.slots[target, block, slot] = self.slots[source[nth % len(source)], block, slot]


@dataclass(kw_only=True)
class ReferenceOps(RowOps):
    trace: StageTrace
    caches: Mapping[CacheGroup, ReferenceCache]
    states: torch.Tensor | None

    def embed(self, table: Weight, scale: float = 1.0, ids: Ids = BY_TOKEN) -> torch.Tensor:
        return table.data[self._column(Column(*ids))] * scale

    def linear(
        self, x: torch.Tensor, weight: Weight, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        heads = x.chunk(weight.spec.experts, 1)
        out = torch.cat([weight.apply(part, head) for head, part in enumerate(heads)], 1)
        return out if residual is None else residual + out

    def experts(
        self,
        x: torch.Tensor,
        logits: torch.Tensor,
        mixture: Mixture,
        residual: torch.Tensor | None = None,
        merits: torch.Tensor | None = None,
    ) -> torch.Tensor:
        out = apply_experts(x, logits, mixture, merits)
        return out if residual is None else residual + out

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: Attention,
        sinks: torch.Tensor | None = None,
        bias_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        cache, positions = self.caches[CacheGroup.of(layer)], self._column(POSITIONS).tolist()
        q = self._rotated(self._heads(q, layer, layer.q_norm), layer)
        if not layer.kv_source:
            k = self._rotated(self._heads(k, layer, layer.k_norm), layer)
            v = self._heads(v, layer, layer.v_norm)
            for row, entry in enumerate(rounded_to(torch.stack([k, v], 1), cache.spec.dtype)):
                [slot] = self._slots(layer, row, range(positions[row], positions[row] + 1))
                cache.slots[slot] = entry

        def first_seen(row: int) -> int:
            return max(positions[row] + 1 - layer.window, 0) if layer.window else 0

        mixed, ahead = [], self._ahead(layer)
        for span in self._spans():
            earliest = first_seen(span.start)
            slots = self._slots(layer, span.start, range(earliest, positions[span.stop - 1] + 1))
            context = torch.stack([cache.slots[slot] for slot in slots])
            context = context.repeat_interleave(layer.heads // layer.kv_heads, 2)
            for row in range(span.start, span.stop):
                last = positions[row] + int(ahead[row])
                seen = context[first_seen(row) - earliest : last + 1 - earliest]
                distances = torch.arange(len(seen))[None] + first_seen(row) - positions[row]
                own = (x if x is None else x[row, None] for x in (q, ahead, sinks, bias_weights))
                mixed.append(mix(seen[:, 0], seen[:, 1], layer, distances, *own))
        return torch.cat(mixed).flatten(1)

    def pool(self, x: torch.Tensor, layer: PositionPool) -> torch.Tensor:
        each = zip(self._spans(), self._cached(x, layer.rows), strict=True)
        positions = self._column(POSITIONS)
        return torch.cat([on_entries.pool(positions[span], rows, layer) for span, rows in each])

    def select(
        self, q: torch.Tensor, weights: torch.Tensor | None, keys: torch.Tensor, layer: Indexer
    ) -> torch.Tensor:
        each = zip(self._spans(), self._cached(keys, layer.keys), strict=True)
        positions = self._column(POSITIONS)
        return torch.cat(
            [
                on_entries.select(positions[span], cached, q[span], rows_of(weights, span), layer)
                for span, cached in each
            ]
        )

    def attend_to_entries(
        self,
        q: torch.Tensor,
        entries: torch.Tensor,
        layer: EntryAttention,
        selection: torch.Tensor | None = None,
        pooled: torch.Tensor | None = None,
    ) -> torch.Tensor:
        spans, positions, mixed = list(self._spans()), self._column(POSITIONS), []
        pools = self._cached(pooled, layer.pooled) if layer.pooled else [None] * len(spans)
        for span, own, more in zip(spans, self._cached(entries, layer.entries), pools, strict=True):
            chosen = rows_of(selection, span)
            mixed.append(on_entries.attend(positions[span], own, more, q[span], chosen, layer))
        return torch.cat(mixed)

    def convolve(
        self, x: torch.Tensor, layer: Convolution, own_taps: torch.Tensor | None = None
    ) -> torch.Tensor:
        weights = taps_of(layer, own_taps).expand(len(x), -1, -1)

        def advance(state: torch.Tensor, row: int) -> tuple[torch.Tensor, torch.Tensor]:
            seen = torch.cat([state, x[row, None]])
            return seen[1:], (seen[:: layer.dilation] * weights[row]).sum(0) + layer.bias

        out = self._recur(layer, (layer.reach, layer.width), advance)
        return torch.nn.functional.silu(out) if layer.silu else out

    def scan(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        steps: torch.Tensor,
        beta: torch.Tensor | None,
        layer: Recurrence,
    ) -> torch.Tensor:
        sharers = layer.heads // layer.key_heads
        q, k = (x.unflatten(1, (-1, layer.key_dim)).repeat_interleave(sharers, 1) for x in (q, k))
        v = v.unflatten(1, (-1, layer.value_dim))
        if layer.rates is None:
            log_decays = steps.unflatten(1, (layer.heads, -1))
        else:
            steps = torch.nn.functional.softplus(steps + layer.step_bias).clamp(*layer.step_limits)
            log_decays = (steps * layer.rates)[..., None]
        if layer.delta_rule:
            q, k = (
                x * (x.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS).rsqrt() for x in (q, k)
            )
            q = q / layer.key_dim**0.5
        beta = steps if beta is None else beta.sigmoid()
        out = self._scan_heads(layer, q, k, v, log_decays, beta)
        if layer.skips is not None:
            out = out + v * layer.skips[:, None]
        return out.flatten(1)

    def _scan_heads(self, layer: Recurrence, *inputs: torch.Tensor) -> torch.Tensor:
        q, k, v, log_decays, beta = inputs

        def advance(state: torch.Tensor, row: int) -> tuple[torch.Tensor, torch.Tensor]:
            state = state * log_decays[row, ..., None].exp()
            recalled = torch.einsum("hkv,hk->hv", state, k[row]) if layer.delta_rule else 0
            update = (v[row] - recalled) * beta[row, :, None]
            state = state + torch.einsum("hk,hv->hkv", k[row], update)
            return state, torch.einsum("hkv,hk->hv", state, q[row])

        return self._recur(layer, (layer.heads, layer.key_dim, layer.value_dim), advance)

    def _recur(
        self,
        layer: Convolution | Recurrence,
        shape: tuple[int, ...],
        advance: Callable[[torch.Tensor, int], tuple[torch.Tensor, torch.Tensor]],
    ) -> torch.Tensor:
        """Run a recurrent layer.

        `advance` takes a state and a row, and gives the next state and the row's output.
        """
        sources, targets, bases = map(self._column, (STATE_IN, STATE_OUT, STATE_BASE))
        outputs = []
        for span in self._spans():
            state, slots = torch.zeros(shape, dtype=self.dtype), self.states
            offset = bases[span.start] + self.trace.state_offsets[layer]
            state_columns = slice(offset, offset + state.numel())
            if slots is not None and sources[span.start] != NO_STATE:
                state = slots[sources[span.start], state_columns].clone().view(shape)
            for row in range(span.start, span.stop):
                state, output = advance(state, row)
                outputs.append(output)
                if slots is not None and targets[row] != NO_STATE:
                    slots[targets[row], state_columns] = state.flatten()
        return torch.stack(outputs)

    def _cached(self, x: Any, entries: Entries) -> list[torch.Tensor]:
        """Cache entries, and give each span those of its sequence."""
        cache, every = self.caches[CacheGroup.of(entries)], entries.every
        positions, found = self._column(POSITIONS).tolist(), []
        x = rounded_to(x.unflatten(1, (entries.heads, -1)), cache.spec.dtype)
        for row, position in enumerate(positions):
            if (position + 1) % every == 0:
                cache.slots[self._slots(entries, row, range(position, position + 1))[0]] = x[row]
        for span in self._spans():
            gone = max(positions[span.start] + 1 - (entries.window or 2**31), 0)
            kept = range(gone + every - 1, positions[span.stop - 1] + 1, every)
            held = (cache.slots[slot][None] for slot in self._slots(entries, span.start, kept))
            found.append(torch.cat([x.new_zeros(gone, *x.shape[1:]), *held]))
        return found

    def _spans(self) -> Iterator[slice]:
        assert self.batch
        return (slice(*bounds) for bounds in pairwise(self.batch.starts.tolist()))

    def _ahead(self, layer: Attention) -> torch.Tensor:
        """How many later positions each row may see, if its span has them."""
        positions = self._column(POSITIONS)
        if layer.has_two_way_runs:
            return self._column(LAST_SEEN) - positions
        return torch.full_like(positions, 0 if layer.causal else (layer.window or 2**30) - 1)

    def _heads(self, x: torch.Tensor, layer: Attention, norm: Norm | None) -> torch.Tensor:
        heads = x.unflatten(1, (-1, layer.head_dim))  # [row, head, dim]
        return self.norm(heads, norm) if norm else heads

    def _rotated(self, x: torch.Tensor, layer: Attention) -> torch.Tensor:
        if layer.rope is None:
            return x
        return self.rotate(x.flatten(1), Rotation(layer.rope, x.shape[1])).view_as(x)

    def _slots(
        self, layer: Attention | Entries, row: int, positions: range
    ) -> list[tuple[int, int, int]]:
        """Where these positions of a row's sequence are cached."""
        group = CacheGroup.of(layer)
        kv_layers, tables, blocks = map(self._column, Paging.of(group))
        indices: dict[Any, int] = {**self.trace.kv_index, **self.trace.entry_index}
        kv_layer = int(kv_layers[row]) + indices[layer]
        table, size = blocks[tables[row] :].tolist(), self.caches[group].spec.block_size
        return [(kv_layer, table[position // size], position % size) for position in positions]


def mix(
    keys: torch.Tensor,
    values: torch.Tensor,
    layer: Attention,
    distances: torch.Tensor,
    *of_each_query: Any,
) -> torch.Tensor:
    """Attention over [position, head, dim] tensors.

    `distances` is [query, key]: the key's position less the query's. After it come the queries, how
    far each sees ahead, and any sinks and bias weights.
    """
    queries, ahead, sinks, bias_weights = of_each_query
    scores = torch.einsum("qhd,phd->hqp", queries, keys) * layer.scale
    if bias := layer.distance_bias:
        scores = scores + bias.values.view(layer.heads, -1)[:, distances + bias.reach]
    if basis := layer.bias_basis:
        places = distances + basis.reach - 1
        functions = basis.values.view(basis.functions, -1)[:, places.clamp(0, basis.reach - 1)]
        factors = bias_weights.unflatten(1, (layer.heads, -1))
        scores = scores + torch.einsum("qhf,fqp->hqp", factors, functions * (places >= 0))
    if layer.softcap:
        scores = softcap(scores, layer.softcap)
    is_hidden = (distances > ahead[:, None]) | (-distances >= (layer.window or 2**31))
    scores = scores.masked_fill(is_hidden, -torch.inf)
    if layer.sinks is not None:
        sinks = layer.sinks.expand(len(queries), -1)
    if sinks is not None:
        scores = torch.cat([scores, sinks.T[..., None]], -1)
    return torch.einsum("hqp,phd->qhd", scores.softmax(-1)[..., : len(values)], values)


def taps_of(layer: Convolution, own_taps: torch.Tensor | None) -> Any:
    """A convolution's weights as [row, tap, column]. Without `own_taps`, one row serves for all."""
    weights = layer.weight.view(1, layer.taps, layer.width)
    if own_taps is None:
        return weights
    own = own_taps.unflatten(1, (layer.taps, -1))
    return weights + own.repeat_interleave(layer.width // own.shape[2], 2)


def rows_of(x: torch.Tensor | None, rows: slice) -> torch.Tensor | None:
    return None if x is None else x[rows]


def rounded_to(x: torch.Tensor, dtype: np.dtype[Any]) -> torch.Tensor:
    """Round values as a cache does, saturating. The gradient passes through unchanged."""
    if dtype == np.int8:  # each head of each row has its own scale
        top = x.detach().abs().amax(-1, keepdim=True)
        whole = (x.detach() * torch.where(top > 0, 127 / top, 0)).round()
        return whole * (top / 127) + _zero_with_gradient(x)
    stored = getattr(torch, dtype.name)
    largest = torch.finfo(stored).max
    return x.detach().clamp(-largest, largest).to(stored).to(x.dtype) + _zero_with_gradient(x)


def _zero_with_gradient(x: torch.Tensor) -> torch.Tensor:
    finite = x.nan_to_num()
    return finite - finite.detach()
