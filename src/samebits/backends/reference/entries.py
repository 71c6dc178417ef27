"""The meaning of the operations on entries, for some consecutive rows of one sequence.

Each function takes the rows' positions, and the sequence's entries from its start as [entry, head,
width]. Entries that have left a window are zeros.
"""

import torch
from torch.nn import functional

from ..entries import UNSELECTED, EntryAttention, Indexer, PositionPool


def pool(positions: torch.Tensor, cached: torch.Tensor, layer: PositionPool) -> torch.Tensor:
    span, every = layer.rows.window or 0, layer.every
    pooled = positions[:, None] + torch.arange(1 - span, 1)  # [row, place]
    rows = cached[pooled.clamp(min=0), 0]
    values, gates = rows, torch.zeros_like(rows)
    if layer.gate_bias is not None:
        values, gates = rows.chunk(2, -1)
        gates = gates + layer.gate_bias.view(every, -1)[pooled % every]
    if layer.overlaps:
        values, gates = (
            torch.cat([x[:, :every, : layer.width], x[:, every:, layer.width :]], 1)
            for x in (values, gates)
        )
    weights = gates.masked_fill(pooled[..., None] < 0, -torch.inf).softmax(1)
    return torch.where((positions[:, None] + 1) % every == 0, (weights * values).sum(1), 0)


def select(
    positions: torch.Tensor,
    keys: torch.Tensor,
    q: torch.Tensor,
    weights: torch.Tensor | None,
    layer: Indexer,
) -> torch.Tensor:
    scores = torch.einsum("qhd,pd->qhp", q.unflatten(1, (layer.heads, -1)), keys[:, 0]).relu()
    merits = (scores if weights is None else scores * weights[..., None]).sum(1)
    whole = (positions[:, None] + 1) // layer.keys.every
    merits = functional.pad(merits, (0, layer.top))
    merits = merits.masked_fill(torch.arange(merits.shape[1]) >= whole, -torch.inf)
    best = merits.argsort(dim=1, descending=True, stable=True)[:, : layer.top].sort(1).values
    return torch.where(best < whole, best, UNSELECTED).to(q.dtype)


def attend(
    positions: torch.Tensor,
    entries: torch.Tensor,
    pools: torch.Tensor | None,
    q: torch.Tensor,
    selection: torch.Tensor | None,
    layer: EntryAttention,
) -> torch.Tensor:
    own, cached = positions[:, None], torch.arange(len(entries))
    is_seen = (cached <= own) & (own - cached < (layer.entries.window or 2**31))
    if layer.pooled and pools is not None:
        sees_pool = torch.arange(len(pools)) < (own + 1) // layer.pooled.every
        if selection is not None:
            sees_pool = _is_selected(selection, len(pools))
        entries, is_seen = torch.cat([pools, entries]), torch.cat([sees_pool, is_seen], 1)
    elif layer.indexer and selection is not None:
        every = layer.indexer.keys.every
        is_unfinished = cached // every == (own + 1) // every
        is_seen &= _is_selected(selection, len(entries))[:, cached // every] | is_unfinished
    q = q.unflatten(1, (layer.entries.heads, -1, layer.key_dim))
    scores = torch.einsum("qkhd,pkd->qkhp", q, entries[..., -layer.key_dim :]) * layer.scale
    scores = scores.masked_fill(~is_seen[:, None, None], -torch.inf)
    if layer.sinks is not None:
        scores = torch.cat(
            [scores, layer.sinks.view(*q.shape[1:3], 1).expand(len(q), -1, -1, 1)], -1
        )
    weights = scores.softmax(-1)[..., : len(entries)]
    return torch.einsum("qkhp,pkd->qkhd", weights, entries[..., : layer.value_dim]).flatten(1)


def _is_selected(selection: torch.Tensor, pools: int) -> torch.Tensor:
    """A mask of [row, pool]. The padding of a selection marks a last, spare column."""
    mask = torch.zeros(len(selection), pools + 1, dtype=torch.bool)
    mask[torch.arange(len(selection))[:, None], selection.long()] = True
    return mask[:, :pools]
