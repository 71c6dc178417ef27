"""The usual layer, with a norm before each of its halves."""

from dataclasses import dataclass

from ..backends.ops import Ops
from ..backends.specs import Norm, Tensor
from .model import Sublayer


@dataclass(frozen=True, kw_only=True)
class PreNormLayer:
    before_mixer: Norm | None
    mixer: Sublayer  # attention or a recurrent layer
    before_mlp: Norm
    mlp: Sublayer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        normed = ops.norm(x, self.before_mixer) if self.before_mixer else x
        x = self.mixer(ops, normed, residual=x)
        return self.mlp(ops, ops.norm(x, self.before_mlp), residual=x)
