"""OLMo 2: norms after the sublayers, and across all query heads and all key heads."""

from dataclasses import dataclass, replace

from ..backends.ops import Norm, Ops, Tensor
from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention
from ..layers.model import Layer, Sublayer
from ..weights.reader import Weights
from .llama import Llama


@dataclass(frozen=True, kw_only=True)
class OlmoLayer:
    attention: SelfAttention
    after_attention: Norm
    mlp: Sublayer
    after_mlp: Norm

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        x = ops.norm(self.attention(ops, x), self.after_attention, residual=x)
        return ops.norm(self.mlp(ops, x), self.after_mlp, residual=x)


class Olmo2(Llama):
    def __init__(self, config: Settings, weights: Weights) -> None:
        config.forbid("clip_qkv", "mlp_bias")
        super().__init__(config.with_defaults(rms_norm_eps=1e-5), weights)

    def read_layer(self, config: Settings, weights: Weights, index: int) -> Layer:
        sizes = self.sizes
        attention = self.read_attention(config, weights.under("self_attn"), index)
        across_heads = (
            weights.norm("self_attn.q_norm", sizes.heads * sizes.head_dim, sizes.eps),
            weights.norm("self_attn.k_norm", sizes.kv_heads * sizes.head_dim, sizes.eps),
        )
        return OlmoLayer(
            attention=replace(attention, across_heads=across_heads),
            after_attention=weights.norm("post_attention_layernorm", sizes.hidden, sizes.eps),
            mlp=self.read_mlp(config, weights.under("mlp"), index),
            after_mlp=weights.norm("post_feedforward_layernorm", sizes.hidden, sizes.eps),
        )
