"""Qwen3-MoE: Qwen3 with experts, in all or some of its layers."""

from ..checkpoints.config.settings import Settings
from ..layers.experts import Experts, has_experts, read_expert_sizes
from ..layers.kinds import read_optional_windows
from ..layers.model import Sublayer
from ..weights.reader import Weights
from .qwen3 import Qwen3

DEFAULTS = {
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


class Qwen3Moe(Qwen3):
    def __init__(self, config: Settings, weights: Weights) -> None:
        head_dim = config.size("hidden_size") // config.size("num_attention_heads")
        config = config.with_values(head_dim=config.get("head_dim", head_dim), layer_types=None)
        super().__init__(config.with_defaults(**DEFAULTS), weights)

    def read_windows(self, config: Settings) -> list[int | None]:
        return read_optional_windows(config, lambda index: True)

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        if not has_experts(config, index):
            return super().read_mlp(config, weights, index)
        sizes = read_expert_sizes(config, inner="moe_intermediate_size")
        renormalise = config.flag("norm_topk_prob")
        return Experts.read(weights, sizes, self.activation, renormalise=renormalise)
