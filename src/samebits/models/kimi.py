"""Kimi Linear: delta attention in most layers, and latent attention without RoPE in the others."""

from ..checkpoints.config.settings import Settings
from ..layers import latent
from ..layers.decoder import StandardDecoder
from ..layers.experts import is_sparse, read_deepseek_experts
from ..layers.kda import DeltaAttention
from ..layers.kinds import read_recurrent_layers
from ..layers.latent import LatentAttention
from ..layers.model import Sublayer
from ..weights.reader import Weights

DEFAULTS = latent.DEFAULTS | {
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-5,
    "linear_num_heads": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.446,
}
ALIASES = {
    "max_position_embeddings": "model_max_length",
    "norm_topk_prob": "moe_renormalize",
    "n_group": "num_expert_group",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
}


class KimiLinear(StandardDecoder):
    defaults, aliases = DEFAULTS, ALIASES
    may_attend_both_ways = may_have_mlp_bias = False

    def read_settings(self, config: Settings, weights: Weights) -> None:
        config.require(hidden_act="silu", mla_use_nope=True, moe_router_activation_func="sigmoid")
        listed = config.section("linear_attn_config").sizes("kda_layers")  # counted from 1
        self.is_recurrent = read_recurrent_layers(
            config, lambda index: index + 1 in listed if listed else not index or index % 4
        )

    def read_rope(self, config: Settings, weights: Weights) -> tuple[None, int]:
        return None, config.size("max_position_embeddings")

    def read_mixer(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        weights = weights.under("self_attn")
        if self.is_recurrent[index]:
            return DeltaAttention.read(config, weights, self.sizes, rates_shape=(1, 1, -1, 1))
        return LatentAttention.read(config, weights, self.sizes, rope=None)

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        if is_sparse(config, index):
            return read_deepseek_experts(config, weights, self.sizes, "silu")
        return super().read_mlp(config, weights, index)
