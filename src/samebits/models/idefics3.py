"""Idefics3 and SmolVLM: a SigLIP encoder of square tiles, in front of a Llama."""

from ..backends.ops import Ops
from ..backends.specs import Tensor
from ..checkpoints.config.settings import Settings
from ..layers.decoder import StandardDecoder
from ..layers.siglip import SiglipTower
from ..weights.reader import Weights

# These configs omit every value that equals transformers' default.
TEXT_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}


class Idefics3(StandardDecoder):
    may_attend_both_ways = False
    defaults = TEXT_DEFAULTS

    def read_settings(self, config: Settings, weights: Weights) -> None:
        config.require(model_type="llama")


class Idefics3Tower(SiglipTower):
    def __init__(self, whole: Settings, weights: Weights, width: int) -> None:
        config = whole.section("vision_config").with_defaults(**VISION_DEFAULTS)
        super().__init__(config, weights.under("model.vision_model"))
        self.merge = whole.size("scale_factor", 2)
        connector = {"model.connector.modality_projection.proj": width}
        self.connector = weights.linear(connector, self.hidden * self.merge**2)

    def project(self, ops: Ops, *squares: Tensor) -> tuple[Tensor]:
        return (ops.linear(squares[0], self.connector),)
