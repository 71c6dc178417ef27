"""Mixtral: Llama with experts in place of the MLP, and perhaps a sliding window."""

from ..checkpoints.config.settings import Settings
from ..layers.experts import Experts, read_expert_sizes
from ..layers.model import Sublayer
from ..weights.reader import Weights
from .llama import Llama

DEFAULTS = {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_key_value_heads": 8,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}


class Mixtral(Llama):
    def __init__(self, config: Settings, weights: Weights) -> None:
        super().__init__(config.with_defaults(**DEFAULTS), weights)

    def read_windows(self, config: Settings) -> list[int | None]:
        return [config.optional_size("sliding_window")] * config.size("num_hidden_layers")

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        sizes = read_expert_sizes(config, inner="intermediate_size")
        return Experts.read(weights, sizes, self.activation, renormalise=True)
