"""Qwen2: Llama with biases on the queries, keys and values."""

from ..checkpoints.settings import Settings
from ..checkpoints.weights import Weights
from ..layers.attention import SelfAttention, read_optional_window
from .llama import Llama


class Qwen2(Llama):
    def __init__(self, config: Settings, weights: Weights) -> None:
        config = config.with_defaults(max_position_embeddings=32768)
        window = read_optional_window(config)
        super().__init__(config.with_values(sliding_window=window, mlp_bias=False), weights)

    def read_attention(self, config: Settings, weights: Weights) -> SelfAttention:
        return SelfAttention.read(weights, self.sizes, self.rope, qkv_bias=True)
