"""MiniMax-M2: norms across all query heads and all key heads, and sigmoid experts throughout."""

from dataclasses import replace

from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec
from ..layers.decoder import StandardDecoder
from ..layers.experts import Experts, read_expert_sizes
from ..layers.model import Sublayer
from ..layers.rope import Rope, read_rope
from ..weights.reader import Weights

DEFAULTS = {
    "max_position_embeddings": 196608,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 5e6,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}


class MiniMaxM2(StandardDecoder):
    defaults = DEFAULTS

    def read_settings(self, config: Settings, weights: Weights) -> None:
        config.require(use_qk_norm=True, qk_norm_type="per_layer", shared_intermediate_size=0)
        config.require(scoring_func="sigmoid", use_routing_bias=True)
        config.require(attn_type_list=[1] * config.size("num_hidden_layers"))

    def read_rope(self, config: Settings, weights: Weights) -> tuple[Rope, int]:
        if turned := config.optional_size("rotary_dim"):
            config = config.with_defaults(partial_rotary_factor=turned / self.sizes.head_dim)
        return read_rope(config, self.sizes.head_dim, weights.warn, may_be_partial=True)

    def read_attention(self, config: Settings, weights: Weights, index: int) -> SelfAttention:
        sizes = self.sizes
        q_norm = weights.norm("q_norm", sizes.heads * sizes.head_dim, sizes.eps)
        k_norm = weights.norm("k_norm", sizes.kv_heads * sizes.head_dim, sizes.eps)
        attention = SelfAttention.read(weights, sizes, attention_spec(sizes, self.rope))
        return replace(attention, across_heads=(q_norm, k_norm))

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        sizes = read_expert_sizes(config, inner="intermediate_size")
        experts = Experts.read(weights, sizes, self.activation, renormalise=True)
        bias = weights.vector(weights.floats("e_score_correction_bias", sizes.count))
        return replace(experts, mixture=replace(experts.mixture, weighting="sigmoid", bias=bias))
