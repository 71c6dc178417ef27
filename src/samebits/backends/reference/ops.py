"""The written meaning of each operation. It promises values, and no order of any sum."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import cast

import torch

from ..base import CacheSpec
from ..batch import POSITIONS, TOKENS, WANTED, Batch, CacheGroup, Column, Paging, rotations
from ..ops import Attention, ClampedSwiglu, MatrixSpec, Mixture, Norm, Pointwise
from ..shapes import StageTrace

ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class Weight:
    spec: MatrixSpec
    data: torch.Tensor  # [experts * outputs, inputs]
    bias: torch.Tensor

    def apply(self, x: torch.Tensor, expert: int = 0) -> torch.Tensor:
        spec = self.spec
        own = slice(expert * spec.outputs, (expert + 1) * spec.outputs)
        sums = x @ self.data[own].T + self.bias[own]
        out, multipliers = sums[:, : spec.width], sums[:, spec.width :]
        if isinstance(spec.activation, ClampedSwiglu):
            alpha, limit = spec.activation
            out = out.clamp(max=limit)
            out, multipliers = out * (alpha * out).sigmoid(), multipliers.clamp(-limit, limit) + 1
        elif spec.activation:
            out = ACTIVATIONS[spec.activation](out)
        return out * multipliers if spec.gated else out


@dataclass
class ReferenceCache:
    """A token's keys and values are one tensor, so gradients flow through the cache."""

    spec: CacheSpec
    # By KV layer, block and slot: [2, kv_heads, head_dim].
    slots: dict[tuple[int, int, int], torch.Tensor] = field(default_factory=dict)

    def copy_layers(self, block: int, slot: int, source: range, targets: range) -> None:
        for nth, target in enumerate(targets):
            self.slots[target, block, slot] = self.slots[source[nth % len(source)], block, slot]

    def rounded(self, x: torch.Tensor) -> torch.Tensor:
        """To the cache's type, saturating. The gradient passes through unchanged."""
        stored = getattr(torch, self.spec.dtype.name)
        largest = torch.finfo(stored).max
        return x.detach().clamp(-largest, largest).to(stored).to(x.dtype) + _zero_with_gradient(x)


@dataclass
class ReferenceOps:
    trace: StageTrace
    caches: Mapping[CacheGroup, ReferenceCache]
    batch: Batch | None

    def embed(self, table: Weight, scale: float = 1.0, by_position: bool = False) -> torch.Tensor:
        return table.data[self._column(POSITIONS if by_position else TOKENS)] * scale

    def linear(
        self, x: torch.Tensor, weight: Weight, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        out = weight.apply(x)
        return out if residual is None else residual + out

    def norm(
        self, x: torch.Tensor, norm: Norm, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        if norm.centred:
            x = x - x.mean(-1, keepdim=True)
        out = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
        if norm.bias is not None:
            out = out + norm.bias
        return out if residual is None else residual + out

    def pointwise(
        self, kind: Pointwise, x: torch.Tensor, y: torch.Tensor | None = None, constant: float = 1.0
    ) -> torch.Tensor:
        match kind:
            case "add":
                return x + y
            case "multiply":
                return x * y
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
        chosen = logits.argsort(dim=-1, descending=True, stable=True)[:, : mixture.top_k]
        weights = logits.softmax(-1).gather(-1, chosen)
        if mixture.renormalise:
            weights = weights / weights.sum(-1, keepdim=True)
        if mixture.scales is not None:
            weights = weights * mixture.scales[chosen]
        up, down = cast(Weight, mixture.up), cast(Weight, mixture.down)
        out = x.new_zeros(len(x), down.spec.width)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            own = down.apply(up.apply(x[rows], expert), expert)
            out = out.index_add(0, rows, own * weights[rows, ranks, None])
        return out if residual is None else residual + out

    def columns(self, x: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        return x[:, start:stop]

    def attend(
        self, q: torch.Tensor, k: torch.Tensor | None, v: torch.Tensor | None, layer: Attention
    ) -> torch.Tensor:
        cache, positions = self.caches[CacheGroup.of(layer)], self._column(POSITIONS).tolist()
        q = self._rotated(self._heads(q, layer, layer.q_norm), layer)
        if not layer.shares:
            k = self._rotated(self._heads(k, layer, layer.k_norm), layer)
            v = self._heads(v, layer, layer.v_norm)
            for row, entry in enumerate(cache.rounded(torch.stack([k, v], 1))):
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
                seen = context[first_seen(row) - earliest : positions[row] + 1 - earliest]
                mixed.append(_mix(q[row], seen[:, 0], seen[:, 1], layer))
        return torch.stack(mixed).flatten(1)

    def take(self, x: torch.Tensor) -> torch.Tensor:
        return x[self._column(WANTED)]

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


def _mix(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, layer: Attention
) -> torch.Tensor:
    scores = torch.einsum("hd,phd->hp", query, keys) * layer.scale
    if layer.softcap:
        scores = _softcap(scores, layer.softcap)
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks[:, None]], -1)
    return torch.einsum("hp,phd->hd", scores.softmax(-1)[:, : len(values)], values)


def _softcap(x: torch.Tensor, cap: float) -> torch.Tensor:
    return cap * (x / cap).tanh()


def _zero_with_gradient(x: torch.Tensor) -> torch.Tensor:
    finite = x.nan_to_num()
    return finite - finite.detach()
