"""The meaning of a weight matrix, and of a mixture of experts."""

from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch.nn import functional

from ..specs import CappedSwiglu, ClampedSwiglu, MatrixSpec, Mixture
from .rows import softcap

ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": torch.relu,
    "relu2": lambda x: x.relu().square(),
}
WEIGHTINGS = {
    "softmax": partial(torch.softmax, dim=-1),
    "sigmoid": torch.sigmoid,
    "root_softplus": lambda x: functional.softplus(x).sqrt(),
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
            alpha, limit, offset = spec.activation
            out, multipliers = out.clamp(max=limit), multipliers.clamp(-limit, limit) + offset
            out = out * (alpha * out).sigmoid()
        elif isinstance(spec.activation, CappedSwiglu):
            out = softcap(out, spec.activation.gate_cap) * out.sigmoid()
            multipliers = softcap(multipliers, spec.activation.multiplier_cap)
        elif spec.activation:
            out = ACTIVATIONS[spec.activation](out)
        return out * multipliers if spec.gated else out


def apply_experts(
    x: torch.Tensor, logits: torch.Tensor, mixture: Mixture, merits: torch.Tensor | None
) -> torch.Tensor:
    masses = WEIGHTINGS[mixture.weighting](logits)
    if merits is None:
        merits = logits if mixture.bias is None else _in_best_groups(masses + mixture.bias, mixture)
    chosen = _best(merits, mixture.top_k)
    weights = masses.gather(-1, chosen)
    if mixture.renormalise:
        weights = weights / (weights.sum(-1, keepdim=True) + mixture.sum_eps)
    if mixture.scales is not None:
        weights = weights * mixture.scales.expand_as(masses).gather(-1, chosen)
    up, down = cast(Weight, mixture.up), cast(Weight, mixture.down)
    out = x.new_zeros(len(x), down.spec.width)
    for expert in chosen.unique().tolist():
        rows, ranks = torch.where(chosen == expert)
        expert_out = down.apply(up.apply(x[rows], expert), expert)
        out = out.index_add(0, rows, expert_out * weights[rows, ranks, None])
    return out


def _in_best_groups(merits: torch.Tensor, mixture: Mixture) -> torch.Tensor:
    if mixture.top_groups == mixture.groups:
        return merits
    grouped = merits.unflatten(1, (mixture.groups, -1))
    best = _best(grouped.topk(2).values.sum(2), mixture.top_groups)
    is_best = functional.one_hot(best, mixture.groups).sum(1).bool()
    return grouped.masked_fill(~is_best[..., None], -torch.inf).flatten(1)


def _best(merits: torch.Tensor, count: int) -> torch.Tensor:
    return merits.argsort(dim=-1, descending=True, stable=True)[:, :count]
