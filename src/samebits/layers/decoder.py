"""The skeleton that most families share. A family overrides only the steps where it differs."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from ..backends.specs import Attention, Norm
from ..checkpoints.config.settings import Settings
from ..weights.reader import Weights
from .attention import SelfAttention, attention_spec
from .draft_head import DraftHead
from .mlp import Mlp, read_activation
from .model import Decoder, Layer, Sublayer
from .mtp import Mtp
from .prenorm import PreNormLayer
from .rope import Rope, read_rope
from .sizes import Sizes, read_sizes


class StandardDecoder(Decoder):
    """Pre-norm layers of RoPE attention and a gated MLP, under transformers' usual names."""

    defaults: ClassVar[Mapping[str, Any]] = {}  # transformers' values for absent keys
    aliases: ClassVar[Mapping[str, str]] = {}  # the family's own names for the usual keys
    activation_setting = ("hidden_act", "silu")  # the key, and its default
    final_norm = "model.norm"
    norm_offset = 0.0  # added to the weights of every norm
    may_have_mlp_bias = True
    may_attend_both_ways = True  # false where a layer could not, such as a recurrent one
    is_tied_by_default = False
    may_have_mtp = False  # whether the family's checkpoints can ship a draft head

    def __init__(self, config: Settings, weights: Weights) -> None:
        config = config.with_aliases(**self.aliases).with_defaults(**self.defaults)
        self.config, self.causal = config, self.is_causal(config)
        if not self.causal:
            weights.lm_head = "none"
        config.forbid("rope_interleaved", "per_layer_config")
        self.read_settings(config, weights)
        self.sizes = sizes = replace(self.read_sizes(config), causal=self.causal)
        self.activation = read_activation(config, *self.activation_setting)
        self.rope, self.max_len = self.read_rope(config, weights)
        count, windows = self.count_layers(config), self.read_windows(config)
        self.windows: list[int | None] = windows or [None] * count
        if windows is None and (window := config.optional_size("sliding_window")):
            # Engines differ on a window that the family lacks, but they agree within that window.
            self.max_len = min(self.max_len, window)

        self.embedding, self.unembedding = weights.embedding_and_head(
            "model.embed_tokens",
            "lm_head",
            sizes.vocab,
            sizes.hidden,
            tied=self.is_tied(config),
        )
        self.layers = [
            self.read_layer(config, weights.under(f"model.layers.{index}"), index)
            for index in range(count)
        ]
        self.read_ending(config, weights)

    def read_settings(self, config: Settings, weights: Weights) -> None:
        """Refuse the settings that the family lacks, and read those that only it has."""

    def count_layers(self, config: Settings) -> int:
        return config.size("num_hidden_layers")

    def read_ending(self, config: Settings, weights: Weights) -> None:
        """Read what `finish` needs."""
        self.norm = self.read_norm(weights, self.final_norm)

    def read_mtp(self, config: Settings, weights: Weights) -> DraftHead:
        """Read the checkpoint's own draft head. It is no part of the model."""
        read_layer = partial(self.read_mtp_layer, config)
        return Mtp.read(weights, self.count_layers(config), self.read_norm, read_layer)

    def read_mtp_layer(self, config: Settings, weights: Weights) -> Layer:
        return self.read_layer(config, weights, self.count_layers(config) - 1)

    def read_sizes(self, config: Settings) -> Sizes:
        return read_sizes(config)

    def read_rope(self, config: Settings, weights: Weights) -> tuple[Rope | None, int]:
        """The RoPE if there is one, and the context length that it allows."""
        return read_rope(config, self.sizes.head_dim, weights.warn)

    def read_windows(self, config: Settings) -> list[int | None] | None:
        """Each layer's sliding window, or None for a family that has no windows."""
        return None

    def is_causal(self, config: Settings) -> bool:
        """Whether a row sees only earlier ones. Otherwise the model is an encoder."""
        if self.looped or not self.may_attend_both_ways:
            config.require(is_causal=True)
        return config.flag("is_causal", True)

    def is_tied(self, config: Settings) -> bool:
        return config.flag("tie_word_embeddings", self.is_tied_by_default)

    def read_norm(self, weights: Weights, module: str) -> Norm:
        return weights.norm(module, self.sizes.hidden, self.sizes.eps, self.norm_offset)

    def read_layer(self, config: Settings, weights: Weights, index: int) -> Layer:
        return PreNormLayer(
            before_mixer=self.read_norm(weights, "input_layernorm"),
            mixer=self.read_mixer(config, weights, index),
            before_mlp=self.read_norm(weights, "post_attention_layernorm"),
            mlp=self.read_mlp(config, weights.under("mlp"), index),
        )

    def read_mixer(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        """The sublayer that mixes positions. A hybrid has a recurrent one in some layers."""
        return self.read_attention(config, weights.under("self_attn"), index)

    def read_attention(self, config: Settings, weights: Weights, index: int) -> SelfAttention:
        spec, bias = self.read_attention_spec(config, weights, index), config.flag("attention_bias")
        return SelfAttention.read(weights, self.sizes, spec, qkv_bias=bias, out_bias=bias)

    def read_attention_spec(self, config: Settings, weights: Weights, index: int) -> Attention:
        return attention_spec(self.sizes, self.rope, window=self.windows[index])

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        bias = self.may_have_mlp_bias and config.flag("mlp_bias")
        return Mlp.read(weights, self.sizes, self.activation, bias=bias)
