"""SigLIP, the image encoder of square tiles that several families share."""

from ..backends.specs import Array
from ..checkpoints.config.settings import Settings
from ..weights.reader import Weights
from .attention import SelfAttention, attention_spec
from .mlp import Mlp, read_activation
from .model import Layer, Tower
from .prenorm import PreNormLayer
from .sizes import read_sizes


class SiglipTower(Tower):
    """The encoder without its projection, which each family adds."""

    def __init__(self, config: Settings, weights: Weights) -> None:
        config.require(num_channels=3)
        eps = config.number("layer_norm_eps", 1e-6)
        self.sizes = read_sizes(config.with_values(vocab_size=1, rms_norm_eps=eps))
        self.hidden = hidden = self.sizes.hidden
        patch = config.size("patch_size")
        self.side = side = config.size("image_size") // patch  # in patches

        self.patches = weights.convolution("embeddings.patch_embedding", hidden, 3, patch, patch)
        table = weights.floats("embeddings.position_embedding.weight", side * side, hidden)
        self._positions = table.reshape(side, side, hidden)
        self.layers = [
            self.read_layer(config, weights.under(f"encoder.layers.{index}"))
            for index in range(config.size("num_hidden_layers"))
        ]
        self.norm = weights.layer_norm("post_layernorm", hidden, eps)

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
