"""The reference's operations, in forms that suit whole sequences. Only their gradients are used."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ..backends.batch import Column
from ..backends.entries import Entries
from ..backends.reference.ops import ReferenceOps, mix, rounded_to, rows_of, taps_of
from ..backends.specs import BY_TOKEN, Attention, Convolution, Ids, Recurrence

QUERY_BLOCK = 512  # rows that share a mask
CHUNK = 64  # positions of a recurrence that are solved together


@dataclass(kw_only=True)
class SequenceOps(ReferenceOps):
    """The reference operations for whole sequences.

    Each span is one sequence, so no cache or state is kept.
    """

    cache_dtype: np.dtype[np.floating]

    def embed(self, table: Any, scale: float = 1.0, ids: Ids = BY_TOKEN) -> torch.Tensor:
        return functional.embedding(self._column(Column(*ids)), table.data, table.padding) * scale

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: Attention,
        sinks: torch.Tensor | None = None,
        bias_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        q = self._rotated(self._heads(q, layer, layer.q_norm), layer)
        k = rounded_to(self._rotated(self._heads(k, layer, layer.k_norm), layer), self.cache_dtype)
        v = rounded_to(self._heads(v, layer, layer.v_norm), self.cache_dtype)
        inputs = (k, v, q, self._ahead(layer), sinks, bias_weights)
        each = [_attend(layer, *(rows_of(x, span) for x in inputs)) for span in self._spans()]
        return torch.cat(each).flatten(1)

    def convolve(
        self, x: torch.Tensor, layer: Convolution, own_taps: torch.Tensor | None = None
    ) -> torch.Tensor:
        padded = (functional.pad(x[span], (0, 0, layer.reach, 0)) for span in self._spans())
        windows = torch.cat([sequence.unfold(0, layer.reach + 1, 1) for sequence in padded])
        out = (windows[..., :: layer.dilation].mT * taps_of(layer, own_taps)).sum(1) + layer.bias
        return functional.silu(out) if layer.silu else out

    def _scan_heads(self, layer: Recurrence, *inputs: torch.Tensor) -> torch.Tensor:
        if layer.rates is None:  # it has no form by chunks here
            return super()._scan_heads(layer, *inputs)
        q, k, v, log_decays, beta = inputs
        inputs = (q, k, v, log_decays[..., 0], beta)
        return torch.cat([_scan(layer, *(x[span] for x in inputs)) for span in self._spans()])

    def _cached(self, x: Any, entries: Entries) -> list[torch.Tensor]:
        x = x.unflatten(1, (entries.heads, -1))
        x = x if entries.is_float32 else rounded_to(x, self.cache_dtype)
        return [x[span][entries.every - 1 :: entries.every] for span in self._spans()]


def _attend(layer: Attention, k: Any, v: Any, *of_each_query: Any) -> torch.Tensor:
    q, ahead, *extras = of_each_query
    window, farthest = min(layer.window or len(q), len(q)), int(ahead.max())
    has_extras = layer.softcap or any(x is not None for x in (layer.sinks, *extras))
    if window == len(q) and not farthest and not has_extras:
        by_head = (x.transpose(0, 1)[None] for x in (q, k, v))
        options: dict[str, Any] = {"is_causal": True, "scale": layer.scale, "enable_gqa": True}
        return functional.scaled_dot_product_attention(*by_head, **options)[0].transpose(0, 1)
    k, v = (x.repeat_interleave(layer.heads // layer.kv_heads, 1) for x in (k, v))
    blocks, positions = [], torch.arange(len(q))
    for start in range(0, len(q), QUERY_BLOCK):
        rows = slice(start, start + QUERY_BLOCK)
        seen = slice(max(start + 1 - window, 0), rows.stop + farthest)
        distances = positions[seen] - positions[rows, None]
        own = (rows_of(x, rows) for x in of_each_query)
        blocks.append(mix(k[seen], v[seen], layer, distances, *own))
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
