"""SmolLM3: Llama with no RoPE in every fourth layer."""

from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec
from ..layers.kinds import read_optional_windows
from ..weights.reader import Weights
from .llama import Llama

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


class SmolLm3(Llama):
    def __init__(self, config: Settings, weights: Weights) -> None:
        count, interval = config.size("num_hidden_layers"), config.size("no_rope_layer_interval", 4)
        usual = [(index + 1) % interval != 0 for index in range(count)]
        self.has_rope = config.one_each("no_rope_layers", count, usual)  # despite its name
        super().__init__(config.with_defaults(**DEFAULTS), weights)

    def read_windows(self, config: Settings) -> list[int | None]:
        return read_optional_windows(config, lambda index: not self.has_rope[index])

    def read_attention(self, config: Settings, weights: Weights, index: int) -> SelfAttention:
        rope, bias = self.rope if self.has_rope[index] else None, config.flag("attention_bias")
        spec = attention_spec(self.sizes, rope, window=self.windows[index])
        return SelfAttention.read(weights, self.sizes, spec, qkv_bias=bias, out_bias=bias)
