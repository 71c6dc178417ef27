"""The written meaning of each operation. It promises values, and no order of any sum."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch

from ..base import CacheSpec
from ..batch import (
    NO_STATE,
    POSITIONS,
    STATE_IN,
    STATE_OUT,
    WANTED,
    Batch,
    CacheGroup,
    Column,
    Paging,
    rotations,
)
from ..ops import (
    BY_TOKEN,
    SIGMOID_SUM_EPS,
    UNIT_LENGTH_EPS,
    Attention,
    ClampedSwiglu,
    Constant,
    Convolution,
    Ids,
    MatrixSpec,
    Mixture,
    Norm,
    Pointwise,
    Recurrence,
)
from ..shapes import StageTrace

ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh"),
    "relu": torch.relu,
}


@dataclass(frozen=True)
class Weight:
    spec: MatrixSpec
    data: torch.Tensor  # [experts * outputs, inputs]
    bias: torch.Tensor

    def sums(self, x: torch.Tensor, expert: int) -> torch.Tensor:
        expert_rows = slice(expert * self.spec.outputs, (expert + 1) * self.spec.outputs)
        return x @ self.data[expert_rows].T + self.bias[expert_rows]

    def apply(self, x: torch.Tensor, expert: int = 0) -> torch.Tensor:
        spec, sums = self.spec, self.sums(x, expert)
        out, multipliers = sums.chunk(2, -1) if spec.gated else (sums, sums)
        if isinstance(spec.activation, ClampedSwiglu):
            alpha, limit = spec.activation
            out = out.clamp(max=limit)
            out, multipliers = out * (alpha * out).sigmoid(), multipliers.clamp(-limit, limit) + 1
        elif spec.activation:
            out = ACTIVATIONS[spec.activation](out)
        return out * multipliers if spec.gated else out


@dataclass
class ReferenceCache:
    """A cache that keeps each token's keys and values as one tensor, so that gradients flow through
    it.
    """

    spec: CacheSpec
    # By KV layer, block and slot: [2, kv_heads, head_dim].
    slots: dict[tuple[int, int, int], torch.Tensor] = field(default_factory=dict)

    def copy_layers(self, block: int, slot: int, source: range, targets: range) -> None:
        for nth, target in enumerate(targets):
            self.slots[target, block, slot] = self.slots[source[nth % len(source)], block, slot]


@dataclass
class ReferenceOps:
    trace: StageTrace
    caches: Mapping[CacheGroup, ReferenceCache]
    states: torch.Tensor | None
    batch: Batch | None

    def embed(self, table: Weight, scale: float = 1.0, ids: Ids = BY_TOKEN) -> torch.Tensor:
        return table.data[self._column(Column(*ids))] * scale

    def linear(
        self, x: torch.Tensor, weight: Weight, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        out = weight.apply(x)
        return out if residual is None else residual + out

    def norm(
        self, x: torch.Tensor, norm: Norm, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        x = x.unflatten(-1, (norm.groups, -1))
        if norm.centred:
            x = x - x.mean(-1, keepdim=True)
        out = (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)).flatten(
            -2
        ) * norm.weight
        if norm.bias is not None:
            out = out + norm.bias
        return out if residual is None else residual + out

    def pointwise(
        self,
        kind: Pointwise,
        x: torch.Tensor,
        y: torch.Tensor | None = None,
        constant: Constant = 1.0,
    ) -> torch.Tensor:
        match kind:
            case "add":
                return x + y
            case "multiply":
                return x * y
            case "sigmoid_gate":
                return x * torch.sigmoid(y)
            case "silu_gate":
                return x * torch.nn.functional.silu(y)
            case "scale":
                return x * constant
            case "softcap":
                return _softcap(x, constant)

    def experts(
        self,
        x: torch.Tensor,
        logits: torch.Tensor,
        mixture: Mixture,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        masses, ranking, eps = logits.softmax(-1), logits, 0.0
        if mixture.sigmoid_bias is not None:
            masses, eps = logits.sigmoid(), SIGMOID_SUM_EPS
            ranking = masses + mixture.sigmoid_bias
        chosen = ranking.argsort(dim=-1, descending=True, stable=True)[:, : mixture.top_k]
        weights = masses.gather(-1, chosen)
        if mixture.renormalise:
            weights = weights / (weights.sum(-1, keepdim=True) + eps)
        if mixture.scales is not None:
            weights = weights * mixture.scales.expand_as(masses).gather(-1, chosen)
        up, down = cast(Weight, mixture.up), cast(Weight, mixture.down)
        out = x.new_zeros(len(x), down.spec.width)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            expert_out = down.apply(up.apply(x[rows], expert), expert)
            out = out.index_add(0, rows, expert_out * weights[rows, ranks, None])
        return out if residual is None else residual + out

    def columns(self, x: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        return x[:, start:stop]

    def attend(
        self, q: torch.Tensor, k: torch.Tensor | None, v: torch.Tensor | None, layer: Attention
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

        assert self.batch
        mixed = []
        for start, stop in pairwise(self.batch.starts.tolist()):
            earliest = first_seen(start)
            slots = self._slots(layer, start, range(earliest, positions[stop - 1] + 1))
            context = torch.stack([cache.slots[slot] for slot in slots])
            context = context.repeat_interleave(layer.heads // layer.kv_heads, 2)
            for row in range(start, stop):
                last_row = row if layer.causal else min(row + (layer.window or stop), stop) - 1
                seen = context[first_seen(row) - earliest : positions[last_row] + 1 - earliest]
                distances = torch.arange(len(seen))[None] + first_seen(row) - positions[row]
                mixed.append(mix(q[row, None], seen[:, 0], seen[:, 1], layer, distances))
        return torch.cat(mixed).flatten(1)

    def convolve(self, x: torch.Tensor, layer: Convolution) -> torch.Tensor:
        weight = layer.weight.view(layer.taps, layer.width)

        def advance(state: torch.Tensor, row: int) -> tuple[torch.Tensor, torch.Tensor]:
            seen = torch.cat([state, x[row, None]])
            return seen[1:], (seen * weight).sum(0) + layer.bias

        out = self._recur(layer, (layer.taps - 1, layer.width), advance)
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
        steps = torch.nn.functional.softplus(steps + layer.step_bias).clamp(*layer.step_limits)
        if layer.delta_rule:
            q, k = (
                x * (x.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS).rsqrt() for x in (q, k)
            )
            q = q / layer.key_dim**0.5
        beta = steps if beta is None else beta.sigmoid()
        out = self._scan_heads(layer, q, k, v, steps * layer.rates, beta)
        if layer.skips is not None:
            out = out + v * layer.skips[:, None]
        return out.flatten(1)

    def take(self, x: torch.Tensor) -> torch.Tensor:
        return x[self._column(WANTED)]

    def _scan_heads(self, layer: Recurrence, *inputs: torch.Tensor) -> torch.Tensor:
        q, k, v, log_decays, beta = inputs

        def advance(state: torch.Tensor, row: int) -> tuple[torch.Tensor, torch.Tensor]:
            state = state * log_decays[row, :, None, None].exp()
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
        assert self.batch and self.states is not None
        sources, targets = self._column(STATE_IN), self._column(STATE_OUT)
        offset, outputs = self.trace.state_offsets[layer], []
        for start, stop in pairwise(self.batch.starts.tolist()):
            state = self.states.new_zeros(shape)
            state_columns = slice(offset, offset + state.numel())
            if sources[start] != NO_STATE:
                state = self.states[sources[start], state_columns].clone().view(shape)
            for row in range(start, stop):
                state, output = advance(state, row)
                outputs.append(output)
                if targets[row] != NO_STATE:
                    self.states[targets[row], state_columns] = state.flatten()
        return torch.stack(outputs)

    def _heads(self, x: torch.Tensor, layer: Attention, norm: Norm | None) -> torch.Tensor:
        heads = x.unflatten(1, (-1, layer.head_dim))  # [row, head, dim]
        return self.norm(heads, norm) if norm else heads

    def _rotated(self, x: torch.Tensor, layer: Attention) -> torch.Tensor:
        if layer.rope is None:
            return x
        cos, sin = self._column(rotations(layer.rope))[:, None].chunk(2, -1)
        (low, high), rest = x[..., : layer.rope.dim].chunk(2, -1), x[..., layer.rope.dim :]
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)

    def _column(self, column: Column) -> torch.Tensor:
        assert self.batch
        return torch.tensor(self.batch.columns[column])

    def _slots(self, layer: Attention, row: int, positions: range) -> list[tuple[int, int, int]]:
        """Where these positions of a row's sequence are cached."""
        group = CacheGroup.of(layer)
        kv_layers, tables, blocks = map(self._column, Paging.of(group))
        kv_layer = int(kv_layers[row]) + self.trace.kv_index[layer]
        table, size = blocks[tables[row] :].tolist(), self.caches[group].spec.block_size
        return [(kv_layer, table[position // size], position % size) for position in positions]


def mix(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    layer: Attention,
    distances: torch.Tensor,
) -> torch.Tensor:
    """Attention over [position, head, dim] tensors.

    `distances` is [query, key]: the key's position less the query's.
    """
    scores = torch.einsum("qhd,phd->hqp", queries, keys) * layer.scale
    if bias := layer.distance_bias:
        scores = scores + bias.values.view(layer.heads, -1)[:, distances + bias.reach]
    if layer.softcap:
        scores = _softcap(scores, layer.softcap)
    if layer.causal:
        scores = scores.masked_fill(distances > 0, -torch.inf)
    if layer.window:
        scores = scores.masked_fill(distances.abs() >= layer.window, -torch.inf)
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks[:, None, None].expand(-1, len(queries), 1)], -1)
    return torch.einsum("hqp,phd->qhd", scores.softmax(-1)[..., : len(values)], values)


def rounded_to(x: torch.Tensor, dtype: np.dtype[Any]) -> torch.Tensor:
    """Round values as a cache does, saturating. The gradient passes through unchanged."""
    if dtype == np.int8:  # each head of each row has its own scale
        top = x.detach().abs().amax(-1, keepdim=True)
        whole = (x.detach() * torch.where(top > 0, 127 / top, 0)).round()
        return whole * (top / 127) + _zero_with_gradient(x)
    stored = getattr(torch, dtype.name)
    largest = torch.finfo(stored).max
    return x.detach().clamp(-largest, largest).to(stored).to(x.dtype) + _zero_with_gradient(x)


def _softcap(x: torch.Tensor, cap: float) -> torch.Tensor:
    return cap * (x / cap).tanh()


def _zero_with_gradient(x: torch.Tensor) -> torch.Tensor:
    finite = x.nan_to_num()
    return finite - finite.detach()
