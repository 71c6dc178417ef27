"""Mistral: Llama with a sliding window."""

from ..checkpoints.settings import Settings
from ..checkpoints.weights import Weights
from .llama import Llama


class Mistral(Llama):
    def __init__(self, config: Settings, weights: Weights) -> None:
        super().__init__(config.with_defaults(sliding_window=4096), weights)
