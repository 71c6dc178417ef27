"""The written meaning of each operation. It promises values, and no order of any sum."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import torch

from ..base import CacheSpec
from ..batch import POSITIONS, TOKENS, WANTED, Batch, CacheGroup, Column, Paging, rotations
from ..ops import Attention, MatrixSpec, Norm
from ..shapes import StageTrace

ACTIVATIONS = {"silu": torch.nn.functional.silu}


@dataclass(frozen=True)
class Weight:
    spec: MatrixSpec
    data: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor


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

    def embed(self, table: Weight, scale: float = 1.0) -> torch.Tensor:
        return table.data[self._column(TOKENS)] * scale

    def linear(
        self, x: torch.Tensor, weight: Weight, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        spec = weight.spec
        sums = x @ weight.data.T + weight.bias
        out = sums[:, : spec.width]
        if spec.activation:
            out = ACTIVATIONS[spec.activation](out)
        if spec.gated:
            out = out * sums[:, spec.width :]
        return out if residual is None else residual + out

    def norm(
        self, x: torch.Tensor, norm: Norm, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        out = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
        return out if residual is None else residual + out

    def columns(self, x: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        return x[:, start:stop]

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layer: Attention
    ) -> torch.Tensor:
        q, k, v = (x.unflatten(1, (-1, layer.head_dim)) for x in (q, k, v))  # [row, head, dim]
        if layer.qk_norm:
            q, k = self.norm(q, layer.qk_norm[0]), self.norm(k, layer.qk_norm[1])
        cos, sin = self._column(rotations(layer.rope))[:, None].chunk(2, -1)
        q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)

        cache = self.caches[CacheGroup.of(layer)]
        positions = self._column(POSITIONS).tolist()
        for row, entry in enumerate(cache.rounded(torch.stack([k, v], 1))):
            [slot] = self._slots(layer, row, range(positions[row], positions[row] + 1))
            cache.slots[slot] = entry

        assert self.batch
        mixed = []
        for start, stop in pairwise(self.batch.starts.tolist()):
            slots = self._slots(layer, start, range(positions[stop - 1] + 1))
            context = torch.stack([cache.slots[slot] for slot in slots])
            context = context.repeat_interleave(layer.heads // layer.kv_heads, 2)
            for row in range(start, stop):
                keys, values = context[: positions[row] + 1].unbind(1)
                scores = torch.einsum("hd,phd->hp", q[row], keys) * layer.scale
                mixed.append(torch.einsum("hp,phd->hd", scores.softmax(-1), values))
        return torch.stack(mixed).flatten(1)

    def take(self, x: torch.Tensor) -> torch.Tensor:
        return x[self._column(WANTED)]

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


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _zero_with_gradient(x: torch.Tensor) -> torch.Tensor:
    finite = x.nan_to_num()
    return finite - finite.detach()
