"""OLMo 3: OLMo 2 with a window in three layers of four. Only the others' RoPE is scaled."""

from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec
from ..layers.kinds import FULL, SLIDING, read_layer_types, read_windows
from ..layers.rope import Rope, read_ropes
from ..weights.reader import Weights
from .olmo2 import Olmo2


class Olmo3(Olmo2):
    def __init__(self, config: Settings, weights: Weights) -> None:
        self.kinds = read_layer_types(config, _slides)
        super().__init__(config.with_defaults(rope_theta=500000.0, sliding_window=4096), weights)

    def read_rope(self, config: Settings, weights: Weights) -> tuple[Rope, int]:
        dims = dict.fromkeys((FULL, SLIDING), self.sizes.head_dim)
        theta = config.section("rope_parameters").number("rope_theta", config.get("rope_theta"))
        self.ropes, max_len = read_ropes(config, dims, theta, weights.warn)
        return self.ropes[FULL], max_len

    def read_windows(self, config: Settings) -> list[int | None]:
        return read_windows(config, _slides)

    def read_attention(self, config: Settings, weights: Weights, index: int) -> SelfAttention:
        spec = attention_spec(self.sizes, self.ropes[self.kinds[index]], window=self.windows[index])
        bias = config.flag("attention_bias")
        return SelfAttention.read(weights, self.sizes, spec, qkv_bias=bias, out_bias=bias)


def _slides(index: int) -> bool:
    return index % 4 != 3
