"""Qwen2: Llama with biases on the queries, keys and values."""

from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec
from ..layers.kinds import read_optional_windows
from ..weights.reader import Weights
from .llama import Llama


class Qwen2(Llama):
    def __init__(self, config: Settings, weights: Weights) -> None:
        config = config.with_defaults(max_position_embeddings=32768, sliding_window=4096)
        super().__init__(config.with_values(mlp_bias=False), weights)

    def read_windows(self, config: Settings) -> list[int | None]:
        first = config.size("max_window_layers", 28, least=0)
        return read_optional_windows(config, lambda index: index >= first)

    def read_attention(self, config: Settings, weights: Weights, index: int) -> SelfAttention:
        spec = attention_spec(self.sizes, self.rope, window=self.windows[index])
        return SelfAttention.read(weights, self.sizes, spec, qkv_bias=True)
