"""The meaning of the operations that have no weight matrix, and treat each row on its own."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from ..batch import WANTED, Batch, Column, host_rows, rotations
from ..specs import CLIP_EPS, Constant, Groupwise, HostRows, Norm, Pointwise, Rotation


@dataclass(kw_only=True)
class RowOps:
    batch: Batch | None
    dtype: torch.dtype = torch.float64  # of the tensors that come from the batch

    def from_host(self, rows: HostRows) -> torch.Tensor:
        return self._column(host_rows(rows)).to(self.dtype)

    def norm(
        self, x: torch.Tensor, norm: Norm, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        x = x.unflatten(-1, (norm.groups, -1))
        if norm.centred:
            x = x - x.mean(-1, keepdim=True)
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)
        out = x.flatten(-2) * norm.weight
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
        other = constant if y is None else y
        match kind:
            case "add" | "shift" | "shift_columns":
                return x + other
            case "multiply" | "scale" | "scale_columns":
                return x * other
            case "sigmoid_gate":
                return x * torch.sigmoid(other)
            case "silu_gate":
                return x * functional.silu(other)
            case "softcap":
                return softcap(x, constant)
            case "sigmoid":
                return x.sigmoid() * constant
            case "softplus":
                return functional.softplus(x)
            case "signed_root":
                return x.sign() * x.abs().clamp(min=constant).sqrt()

    def groupwise(self, x: torch.Tensor, rule: Groupwise) -> torch.Tensor:
        runs, constant = x.unflatten(1, (rule.groups, -1)), rule.constant
        match rule.kind:
            case "add":
                return runs.sum(1)
            case "dot":
                return runs @ constant
            case "softmax":
                return runs.softmax(2).flatten(1)
            case "clip":
                lengths = runs.norm(dim=2, keepdim=True)
                return (runs * (constant / (lengths + CLIP_EPS)).clamp(max=1)).flatten(1)
            case "sinkhorn":
                runs = runs.softmax(2) + constant
                for turn in range(2 * rule.rounds - 1):
                    runs = runs / (runs.sum(1 + turn % 2, keepdim=True) + constant)
                return runs.flatten(1)

    def blend(
        self,
        weights: torch.Tensor,
        x: torch.Tensor,
        parts: int,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        out = (weights.unflatten(1, (parts, -1)).mT @ x.unflatten(1, (parts, -1))).flatten(1)
        return out if residual is None else residual + out

    def columns(self, x: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        return x[:, start:stop]

    def join(self, *parts: torch.Tensor, groups: int = 1) -> torch.Tensor:
        return torch.cat([part.unflatten(1, (groups, -1)) for part in parts], 2).flatten(1)

    def rotate(self, x: torch.Tensor, rotation: Rotation) -> torch.Tensor:
        rope, heads, start, interleaved, backwards = rotation
        cos, sin = self._column(rotations(rope))[:, None].chunk(2, -1)
        sin, x = -sin if backwards else sin, x.unflatten(1, (heads, -1))
        before, turned, after = x.tensor_split([start, start + rope.dim], 2)
        axis = 3 if interleaved else 2
        low, high = turned.unflatten(2, (-1, 2) if interleaved else (2, -1)).unbind(axis)
        turned = torch.stack([low * cos - high * sin, high * cos + low * sin], axis).flatten(2)
        return torch.cat([before, turned, after], 2).flatten(1)

    def take(self, x: torch.Tensor) -> torch.Tensor:
        return x[self._column(WANTED)]

    def _column(self, column: Column) -> torch.Tensor:
        assert self.batch
        return torch.tensor(self.batch.columns[column])


def softcap(x: torch.Tensor, cap: float) -> torch.Tensor:
    return cap * (x / cap).tanh()
