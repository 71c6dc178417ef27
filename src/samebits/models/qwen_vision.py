"""The image encoder of Qwen3-VL and Qwen3.5. It takes a whole image of any size as one tile."""

import math

import numpy as np

from ..backends.ops import Ops
from ..backends.specs import Array, Tensor
from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec
from ..layers.mlp import Mlp, read_activation
from ..layers.model import Layer, Tower
from ..layers.prenorm import PreNormLayer
from ..layers.rope import axial_rope
from ..layers.sizes import read_sizes
from ..weights.reader import Weights

DEFAULTS = {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "depth": 27}
EPS = 1e-6


class QwenTower(Tower):
    """Qwen3.5's encoder, of which only the last layer reaches the text model."""

    def __init__(self, whole: Settings, weights: Weights, width: int) -> None:
        config = whole.section("vision_config").with_defaults(**DEFAULTS)
        config.require(in_channels=3, out_hidden_size=width)
        self.taps = self.read_taps(config)
        heads = config.size("num_heads")
        self.sizes = read_sizes(config.with_values(vocab_size=1, num_attention_heads=heads))
        self.hidden = hidden = self.sizes.hidden
        self.merge, patch = config.size("spatial_merge_size", 2), config.size("patch_size", 16)
        base = config.section("rope_parameters").number("rope_theta", 10000.0)
        self.rope = axial_rope(self.sizes.head_dim, base)
        side = math.isqrt(config.size("num_position_embeddings", 2304))

        visual, frames = weights.under("model.visual"), config.size("temporal_patch_size", 2)
        self.patches = visual.convolution("patch_embed.proj", hidden, 3, frames, patch, patch)
        self._positions = visual.floats("pos_embed.weight", side**2, hidden).reshape(side, side, -1)
        self.layers = [
            self.read_layer(config, visual.under(f"blocks.{index}"))
            for index in range(config.size("depth"))
        ]
        self.norm, merged = visual.layer_norm("merger.norm", hidden, EPS), hidden * self.merge**2
        self.merger = _read_merger(visual.under("merger"), merged, width)
        mergers = [visual.under(f"deepstack_merger_list.{nth}") for nth in range(len(self.taps))]
        self.tap_mergers = [
            (x.layer_norm("norm", merged, EPS), _read_merger(x, merged, width)) for x in mergers
        ]

    def read_taps(self, config: Settings) -> list[int]:
        config.forbid("deepstack_visual_indexes")
        return []

    def read_layer(self, config: Settings, weights: Weights) -> Layer:
        sizes, hidden = self.sizes, self.sizes.hidden
        activation = read_activation(config, "hidden_act", "gelu_pytorch_tanh")
        return PreNormLayer(
            before_mixer=weights.layer_norm("norm1", hidden, EPS),
            mixer=SelfAttention(
                qkv=weights.linear({"attn.qkv": 3 * hidden}, hidden, bias=True),
                spec=attention_spec(sizes, self.rope, causal=False),
                out=weights.linear({"attn.proj": hidden}, hidden, bias=True),
            ),
            before_mlp=weights.layer_norm("norm2", hidden, EPS),
            mlp=Mlp.read_ungated(weights, "mlp.linear_fc1", "mlp.linear_fc2", sizes, activation),
        )

    def position_rows(self, coordinates: Array) -> Array:
        """The learned grid, stretched over the tile from corner to corner."""
        stretched = _stretch(self._positions, coordinates[0].max() + 1).swapaxes(0, 1)
        return _stretch(stretched, coordinates[1].max() + 1)[coordinates[1], coordinates[0]]

    def project(self, ops: Ops, *squares: Tensor) -> tuple[Tensor, ...]:
        tapped = zip(squares[1:], self.tap_mergers, strict=True)
        return self.merger(ops, squares[0]), *(mlp(ops, ops.norm(x, n)) for x, (n, mlp) in tapped)


class Qwen3VlTower(QwenTower):
    """Qwen3-VL's encoder, of which some inner layers reach the text model too."""

    def read_taps(self, config: Settings) -> list[int]:
        key = "deepstack_visual_indexes"
        taps = list(config.with_defaults(**{key: [8, 16, 24]}).sizes(key))
        if taps != sorted(set(taps)) or max(taps, default=0) >= config.size("depth"):
            config.refuse(key, "; it must list layers of the encoder in rising order")
        return taps


def _read_merger(weights: Weights, merged: int, width: int) -> Mlp:
    return Mlp(
        up=weights.linear({"linear_fc1": merged}, merged, bias=True, activation="gelu"),
        down=weights.linear({"linear_fc2": width}, merged, bias=True),
    )


def _stretch(grid: Array, length: int) -> Array:
    """Linear interpolation along the first axis."""
    before, rest = np.divmod(np.arange(length) * (len(grid) - 1), max(length - 1, 1))
    share = (rest / max(length - 1, 1)).astype(np.float32)[:, None, None]
    return grid[before] * (1 - share) + grid[np.minimum(before + 1, len(grid) - 1)] * share
