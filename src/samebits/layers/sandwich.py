"""A layer with a norm on each side of its attention and of its MLP."""

from dataclasses import dataclass

from ..backends.ops import Ops
from ..backends.specs import Norm, Tensor
from .attention import SelfAttention
from .model import Sublayer


@dataclass(frozen=True, kw_only=True)
class SandwichLayer:
    before_attention: Norm
    attention: SelfAttention
    after_attention: Norm
    before_mlp: Norm
    mlp: Sublayer
    after_mlp: Norm

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        mixed = self.attention(ops, ops.norm(x, self.before_attention))
        x = ops.norm(mixed, self.after_attention, residual=x)
        return ops.norm(self.mlp(ops, ops.norm(x, self.before_mlp)), self.after_mlp, residual=x)
