"""Mistral, Ministral and Mixtral: the standard decoder with sliding windows, or with experts."""

from ..checkpoints.config.settings import Settings
from ..layers.decoder import StandardDecoder
from ..layers.experts import Experts, read_expert_sizes
from ..layers.kinds import read_windows
from ..layers.model import Sublayer
from ..weights.reader import Weights

DEFAULTS = {"max_position_embeddings": 131072, "sliding_window": 4096}
MIXTRAL_DEFAULTS = {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_key_value_heads": 8,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}


class Mistral(StandardDecoder):
    """Mistral. Every layer has the window, unless `layer_types` says otherwise, as in Ministral."""

    defaults = DEFAULTS

    def read_windows(self, config: Settings) -> list[int | None]:
        return read_windows(config, lambda index: True)


class Mixtral(StandardDecoder):
    defaults = MIXTRAL_DEFAULTS

    def read_windows(self, config: Settings) -> list[int | None]:
        return [config.optional_size("sliding_window")] * config.size("num_hidden_layers")

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        sizes = read_expert_sizes(config, inner="intermediate_size")
        return Experts.read(weights, sizes, self.activation, renormalise=True)
