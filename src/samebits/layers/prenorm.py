"""The usual layer, with a norm before each of its halves."""

from dataclasses import dataclass

from ..backends.ops import Norm, Ops, Tensor
from .model import Sublayer


@dataclass(frozen=True, kw_only=True)
class PreNormLayer:
    before_mixer: Norm
    mixer: Sublayer  # attention or a recurrent layer
    before_mlp: Norm
    mlp: Sublayer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        x = self.mixer(ops, ops.norm(x, self.before_mixer), residual=x)
        return self.mlp(ops, ops.norm(x, self.before_mlp), residual=x)
