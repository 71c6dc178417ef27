"""Mistral: Llama with a sliding window. In Ministral, only some layers have it."""

from ..checkpoints.settings import Settings
from ..checkpoints.weights import Weights
from ..layers.attention import read_window
from .llama import Llama


class Mistral(Llama):
    def __init__(self, config: Settings, weights: Weights) -> None:
        config = config.with_defaults(max_position_embeddings=131072)
        super().__init__(config.with_values(sliding_window=read_window(config)), weights)
