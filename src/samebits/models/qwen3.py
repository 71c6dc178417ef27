"""Qwen3: Llama with a norm on each query head and each key head."""

from ..checkpoints.settings import Settings
from ..checkpoints.weights import Weights
from ..layers.attention import SelfAttention, read_optional_window
from .llama import Llama


class Qwen3(Llama):
    def __init__(self, config: Settings, weights: Weights) -> None:
        config = config.with_defaults(max_position_embeddings=32768).with_values(
            head_dim=config.get("head_dim", 128),
            sliding_window=read_optional_window(config),
            mlp_bias=False,
        )
        super().__init__(config, weights)

    def read_attention(self, config: Settings, weights: Weights) -> SelfAttention:
        bias = config.flag("attention_bias")
        return SelfAttention.read(
            weights, self.sizes, self.rope, qkv_bias=bias, out_bias=bias, qk_norm=True
        )
