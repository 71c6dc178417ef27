"""Idefics3 and SmolVLM: a SigLIP encoder of square tiles, in front of a Llama."""

from ..backends.ops import Array, Ops, Tensor
from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec
from ..layers.decoder import StandardDecoder
from ..layers.mlp import Mlp, read_activation
from ..layers.model import Layer, Tower
from ..layers.prenorm import PreNormLayer
from ..layers.sizes import read_sizes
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


class Idefics3Tower(Tower):
    def __init__(self, whole: Settings, weights: Weights, width: int) -> None:
        config = whole.section("vision_config").with_defaults(**VISION_DEFAULTS)
        config.require(num_channels=3)
        eps = config.number("layer_norm_eps", 1e-6)
        self.sizes = read_sizes(config.with_values(vocab_size=1, rms_norm_eps=eps))
        self.hidden = hidden = self.sizes.hidden
        self.merge, patch = whole.size("scale_factor", 2), config.size("patch_size")
        side = config.size("image_size") // patch

        vision = weights.under("model.vision_model")
        self.patches = vision.convolution("embeddings.patch_embedding", hidden, 3, patch, patch)
        table = vision.floats("embeddings.position_embedding.weight", side * side, hidden)
        self._positions = table.reshape(side, side, hidden)
        self.layers = [
            self.read_layer(config, vision.under(f"encoder.layers.{index}"))
            for index in range(config.size("num_hidden_layers"))
        ]
        self.norm = vision.layer_norm("post_layernorm", hidden, eps)
        connector = {"model.connector.modality_projection.proj": width}
        self.connector = weights.linear(connector, hidden * self.merge**2)

    def read_layer(self, config: Settings, weights: Weights) -> Layer:
        sizes, activation = self.sizes, read_activation(config, "hidden_act", "gelu_pytorch_tanh")
        spec = attention_spec(sizes, rope=None, causal=False)
        return PreNormLayer(
            before_mixer=weights.layer_norm("layer_norm1", sizes.hidden, sizes.eps),
            mixer=SelfAttention.read(
                weights.under("self_attn"),
                sizes,
                spec,
                out="out_proj",
                qkv_bias=True,
                out_bias=True,
            ),
            before_mlp=weights.layer_norm("layer_norm2", sizes.hidden, sizes.eps),
            mlp=Mlp.read_ungated(weights, "mlp.fc1", "mlp.fc2", sizes, activation),
        )

    def position_rows(self, coordinates: Array) -> Array:
        return self._positions[coordinates[0], coordinates[1]]

    def project(self, ops: Ops, x: Tensor) -> tuple[Tensor]:
        return (ops.linear(x, self.connector),)
