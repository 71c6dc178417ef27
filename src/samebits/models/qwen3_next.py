"""Qwen3-Next: Qwen3.5's layers, with projections that are stored by key head."""

import numpy as np

from ..backends.ops import Array, Matrix, Recurrence
from ..checkpoints.config.settings import Settings
from ..layers.experts import has_experts
from ..layers.model import Sublayer
from ..weights.reader import Weights
from .qwen3_5 import MOE_DEFAULTS, Qwen35, read_experts

DEFAULTS = MOE_DEFAULTS | {"vocab_size": 151936, "num_experts": 512, "num_experts_per_tok": 10}


class Qwen3Next(Qwen35):
    def __init__(self, config: Settings, weights: Weights) -> None:
        super().__init__(config.with_defaults(**DEFAULTS), weights)

    def read_projections(self, weights: Weights, layer: Recurrence) -> tuple[Matrix, Matrix]:
        sharers, hidden = layer.heads // layer.key_heads, self.sizes.hidden
        values = sharers * layer.value_dim
        wide = _by_part(layer.key_heads, [layer.key_dim, layer.key_dim, values, values])
        narrow = _by_part(layer.key_heads, [sharers, sharers])
        return (
            weights.linear({"in_proj_qkvz": len(wide)}, hidden, order=wide),
            weights.linear({"in_proj_ba": len(narrow)}, hidden, order=narrow, decides=True),
        )

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        if not config.size("num_experts", least=0) or not has_experts(config, index):
            return super().read_mlp(config, weights, index)
        renormalise = config.flag("norm_topk_prob", True)
        return read_experts(config, weights, self.sizes, renormalise=renormalise)


def _by_part(key_heads: int, widths: list[int]) -> Array:
    """The rows of every key head's first part, then those of every second part, and so on."""
    rows = np.arange(key_heads * sum(widths)).reshape(key_heads, -1)
    return np.concatenate(np.hsplit(rows, np.cumsum(widths[:-1])), axis=None)
