"""Gemma 3: Gemma 2 with head norms in place of the cap on scores, and two RoPEs."""

import math

from ..backends.ops import Attention
from ..checkpoints.config.settings import Settings
from ..layers.attention import attention_spec, read_head_norms
from ..layers.kinds import FULL, SLIDING, read_layer_types, read_windows
from ..layers.rope import read_ropes
from ..weights.reader import Weights
from .gemma2 import Gemma2

DEFAULTS = {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "final_logit_softcapping": None,
}


class Gemma3(Gemma2):
    def __init__(self, config: Settings, weights: Weights) -> None:
        config.forbid("attn_logit_softcapping")  # transformers ignores it, and vLLM obeys it
        super().__init__(config.with_defaults(**DEFAULTS), weights)

    def read_positions(self, config: Settings, weights: Weights) -> None:
        def slides(index: int) -> bool:
            return (index + 1) % config.size("sliding_window_pattern", 6) != 0

        dims = dict.fromkeys((FULL, SLIDING), self.sizes.head_dim)
        sliding_theta = config.number("rope_local_base_freq", 10000.0)
        self.ropes, self.max_len = read_ropes(config, dims, sliding_theta, weights.warn)
        self.kinds, self.windows = read_layer_types(config, slides), read_windows(config, slides)

    def read_spec(self, config: Settings, weights: Weights, index: int) -> Attention:
        return attention_spec(
            self.sizes,
            self.ropes[self.kinds[index]],
            scale=1 / math.sqrt(config.number("query_pre_attn_scalar")),
            window=self.windows[index],
            **read_head_norms(weights, self.sizes, offset=1.0),
        )
