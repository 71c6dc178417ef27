"""GLM-4.5 and 4.6: the standard attention with half a head turned, and DeepSeek's experts."""

from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec, read_head_norms
from ..layers.decoder import StandardDecoder
from ..layers.experts import is_sparse, read_deepseek_experts
from ..layers.model import Sublayer
from ..layers.rope import Rope, read_rope
from ..weights.reader import Weights

DEFAULTS = {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
}


class Glm4Moe(StandardDecoder):
    defaults = DEFAULTS
    may_have_mlp_bias = False
    may_have_mtp = True

    def read_rope(self, config: Settings, weights: Weights) -> tuple[Rope, int]:
        return read_rope(config, self.sizes.head_dim, weights.warn, may_be_partial=True)

    def read_attention(self, config: Settings, weights: Weights, index: int) -> SelfAttention:
        norms = read_head_norms(weights, self.sizes) if config.flag("use_qk_norm") else {}
        spec = attention_spec(self.sizes, self.rope, **norms)
        return SelfAttention.read(weights, self.sizes, spec, qkv_bias=config.flag("attention_bias"))

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        if is_sparse(config, index):
            return read_deepseek_experts(config, weights, self.sizes, self.activation)
        return super().read_mlp(config, weights, index)
