"""Qwen2: the standard decoder, with biases on the queries, keys and values."""

from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention
from ..layers.decoder import StandardDecoder
from ..layers.kinds import read_optional_windows
from ..weights.reader import Weights

DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}


class Qwen2(StandardDecoder):
    defaults = DEFAULTS
    may_have_mlp_bias = False

    def read_windows(self, config: Settings) -> list[int | None]:
        first = config.size("max_window_layers", 28, least=0)
        return read_optional_windows(config, lambda index: index >= first)

    def read_attention(self, config: Settings, weights: Weights, index: int) -> SelfAttention:
        spec = self.read_attention_spec(config, weights, index)
        return SelfAttention.read(weights, self.sizes, spec, qkv_bias=True)
