"""Qwen3: Llama with a norm on each query head and each key head."""

from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec, read_head_norms
from ..layers.kinds import read_optional_windows
from ..weights.reader import Weights
from .llama import Llama


class Qwen3(Llama):
    def __init__(self, config: Settings, weights: Weights) -> None:
        config = config.with_defaults(max_position_embeddings=32768, sliding_window=4096)
        config = config.with_values(head_dim=config.get("head_dim", 128), mlp_bias=False)
        super().__init__(config, weights)

    def read_windows(self, config: Settings) -> list[int | None]:
        first = config.size("max_window_layers", 28, least=0)
        return read_optional_windows(config, lambda index: index >= first)

    def read_attention(self, config: Settings, weights: Weights, index: int) -> SelfAttention:
        sizes, bias = self.sizes, config.flag("attention_bias")
        norms = read_head_norms(weights, sizes)
        spec = attention_spec(sizes, self.rope, window=self.windows[index], **norms)
        return SelfAttention.read(weights, sizes, spec, qkv_bias=bias, out_bias=bias)
