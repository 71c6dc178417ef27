"""Mistral: Llama with a sliding window. In Ministral, only some layers have it."""

from ..checkpoints.config.settings import Settings
from ..layers.kinds import read_windows
from ..weights.reader import Weights
from .llama import Llama


class Mistral(Llama):
    def __init__(self, config: Settings, weights: Weights) -> None:
        config = config.with_defaults(max_position_embeddings=131072, sliding_window=4096)
        super().__init__(config, weights)

    def read_windows(self, config: Settings) -> list[int | None]:
        return read_windows(config, lambda index: True)
