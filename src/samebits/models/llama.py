"""Llama. A family is a layer's equations, its config keys and its tensor names."""

from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec
from ..layers.mlp import Mlp, read_activation
from ..layers.model import Decoder, Layer, Sublayer
from ..layers.prenorm import PreNormLayer
from ..layers.rope import Rope, read_rope
from ..layers.sizes import read_sizes
from ..weights.reader import Weights


class Llama(Decoder):
    norm_offset = 0.0  # added to the weights of its norms

    def __init__(self, config: Settings, weights: Weights) -> None:
        config.require(is_causal=True)
        config.forbid("rope_interleaved", "per_layer_config")
        self.sizes = sizes = read_sizes(config)
        self.activation = read_activation(config, "hidden_act", "silu")
        self.rope, self.max_len = self.read_rope(config, weights)
        self.windows = self.read_windows(config)

        tied = config.flag("tie_word_embeddings")
        self.embedding, self.unembedding = weights.embedding_and_head(
            "model.embed_tokens", "lm_head", sizes.vocab, sizes.hidden, tied=tied
        )
        self.layers = [
            self.read_layer(config, weights.under(f"model.layers.{index}"), index)
            for index in range(config.size("num_hidden_layers"))
        ]
        self.norm = weights.norm("model.norm", sizes.hidden, sizes.eps, self.norm_offset)

    def read_rope(self, config: Settings, weights: Weights) -> tuple[Rope, int]:
        return read_rope(config, self.sizes.head_dim, weights.warn)

    def read_windows(self, config: Settings) -> list[int | None]:
        """A Llama has none. Engines differ on a config that gives one, but agree within it."""
        self.max_len = min(self.max_len, config.optional_size("sliding_window") or self.max_len)
        return [None] * config.size("num_hidden_layers")

    def read_layer(self, config: Settings, weights: Weights, index: int) -> Layer:
        settings = (self.sizes.hidden, self.sizes.eps, self.norm_offset)
        return PreNormLayer(
            before_mixer=weights.norm("input_layernorm", *settings),
            mixer=self.read_mixer(config, weights, index),
            before_mlp=weights.norm("post_attention_layernorm", *settings),
            mlp=self.read_mlp(config, weights.under("mlp"), index),
        )

    def read_mixer(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        return self.read_attention(config, weights.under("self_attn"), index)

    def read_attention(self, config: Settings, weights: Weights, index: int) -> SelfAttention:
        spec = attention_spec(self.sizes, self.rope, window=self.windows[index])
        bias = config.flag("attention_bias")
        return SelfAttention.read(weights, self.sizes, spec, qkv_bias=bias, out_bias=bias)

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        return Mlp.read(weights, self.sizes, self.activation, bias=config.flag("mlp_bias"))
