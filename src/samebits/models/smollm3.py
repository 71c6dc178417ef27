"""SmolLM3: the standard decoder, with no RoPE in every fourth layer."""

from ..backends.specs import Attention
from ..checkpoints.config.settings import Settings
from ..layers.attention import attention_spec
from ..layers.decoder import StandardDecoder
from ..layers.kinds import read_optional_windows
from ..weights.reader import Weights

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


class SmolLm3(StandardDecoder):
    defaults = DEFAULTS

    def read_settings(self, config: Settings, weights: Weights) -> None:
        count, interval = config.size("num_hidden_layers"), config.size("no_rope_layer_interval", 4)
        usual = [(index + 1) % interval != 0 for index in range(count)]
        self.has_rope = config.one_each("no_rope_layers", count, usual)  # true means RoPE

    def read_windows(self, config: Settings) -> list[int | None]:
        return read_optional_windows(config, lambda index: not self.has_rope[index])

    def read_attention_spec(self, config: Settings, weights: Weights, index: int) -> Attention:
        rope = self.rope if self.has_rope[index] else None
        return attention_spec(self.sizes, rope, window=self.windows[index])
