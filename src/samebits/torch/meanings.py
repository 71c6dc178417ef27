"""The reference's operations, in forms that suit whole sequences. Only their gradients are used."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ..backends.batch import Column
from ..backends.ops import BY_TOKEN, Attention, Convolution, Ids, Recurrence
from ..backends.reference.ops import ReferenceOps, mix, rounded_to

QUERY_BLOCK = 512  # rows that share a mask
CHUNK = 64  # positions of a recurrence that are solved together


@dataclass
class SequenceOps(ReferenceOps):
    """The reference operations for whole sequences.

    Each span is one sequence, so no cache or state is kept.
    """

    cache_dtype: np.dtype[np.floating]

    def embed(self, table: Any, scale: float = 1.0, ids: Ids = BY_TOKEN) -> torch.Tensor:
        return functional.embedding(self._column(Column(*ids)), table.data, table.padding) * scale

    def attend(
        self, q: torch.Tensor, k: torch.Tensor | None, v: torch.Tensor | None, layer: Attention
    ) -> torch.Tensor:
        q = self._rotated(self._heads(q, layer, layer.q_norm), layer)
        k = rounded_to(self._rotated(self._heads(k, layer, layer.k_norm), layer), self.cache_dtype)
        v = rounded_to(self._heads(v, layer, layer.v_norm), self.cache_dtype)
        return torch.cat(
            [_attend(layer, *sequence) for sequence in self._sequences(q, k, v)]
        ).flatten(1)

    def convolve(self, x: torch.Tensor, layer: Convolution) -> torch.Tensor:
        weight = layer.weight.view(layer.taps, layer.width).T[:, None]
        padded = (
            functional.pad(sequence.T, (layer.taps - 1, 0)) for [sequence] in self._sequences(x)
        )
        each = [
            functional.conv1d(sequence, weight, layer.bias, groups=layer.width).T
            for sequence in padded
        ]
        return functional.silu(torch.cat(each)) if layer.silu else torch.cat(each)

    def _scan_heads(self, layer: Recurrence, *inputs: torch.Tensor) -> torch.Tensor:
        return torch.cat([_scan(layer, *sequence) for sequence in self._sequences(*inputs)])

    def _sequences(self, *tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
        assert self.batch
        lengths = np.diff(self.batch.starts).tolist()
        return zip(*(x.split(lengths) for x in tensors), strict=True)


def _attend(layer: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    window = min(layer.window or len(q), len(q))
    if window == len(q) and not layer.softcap and layer.sinks is None:
        by_head = (x.transpose(0, 1)[None] for x in (q, k, v))
        options: dict[str, Any] = {"is_causal": True, "scale": layer.scale, "enable_gqa": True}
        return functional.scaled_dot_product_attention(*by_head, **options)[0].transpose(0, 1)
    k, v = (x.repeat_interleave(layer.heads // layer.kv_heads, 1) for x in (k, v))
    blocks = []
    for start, block in zip(range(0, len(q), QUERY_BLOCK), q.split(QUERY_BLOCK), strict=True):
        first, stop = max(start + 1 - window, 0), start + len(block)
        distances = torch.arange(first, stop) - torch.arange(start, stop)[:, None]
        blocks.append(mix(block, k[first:stop], v[first:stop], layer, distances))
    return torch.cat(blocks)


def _scan(layer: Recurrence, *inputs: torch.Tensor) -> torch.Tensor:
    """A recurrence, solved by chunks.

    Within a chunk it is attention with a decay, so only one state is held for each chunk.
    """
    state, outputs = torch.zeros(layer.heads, layer.key_dim, layer.value_dim), []
    chunks = (x.transpose(0, 1).split(CHUNK, 1) for x in inputs)  # [head, position, ...]
    for q, k, v, log_decays, beta in zip(*chunks, strict=True):
        is_after = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).tril(-1)
        # Sums from each position on, since differences of one running sum would lose digits.
        between = (log_decays[..., None] * is_after).cumsum(1).exp().tril()
        since_start = log_decays.cumsum(1).exp()[..., None]
        updates = beta[..., None] * v
        if layer.delta_rule:  # each update depends on those before it
            recalls = beta[..., None] * between * (k @ k.mT)
            lacking = updates - beta[..., None] * since_start * (k @ state)
            updates = torch.linalg.solve_triangular(
                recalls.tril(-1), lacking, upper=False, unitriangular=True
            )
        outputs.append(since_start * (q @ state) + (between * (q @ k.mT)) @ updates)
        state = since_start[:, -1:] * state + (k * between[:, -1, :, None]).mT @ updates
    return torch.cat(outputs, 1).transpose(0, 1)
