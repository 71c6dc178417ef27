"""Llama. A family is a layer's equations, its config keys and its tensor names."""

from dataclasses import dataclass

from ..backends.ops import Norm, Ops, Tensor
from ..checkpoints.settings import Settings
from ..checkpoints.weights import Weights
from ..layers.attention import SelfAttention, attention_spec
from ..layers.mlp import FeedForward, Mlp, read_activation
from ..layers.model import Decoder, Layer
from ..layers.rope import Rope, read_rope
from ..layers.sizes import read_sizes


@dataclass(frozen=True, kw_only=True)
class LlamaLayer:
    before_attention: Norm
    attention: SelfAttention
    before_mlp: Norm
    mlp: FeedForward

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        x = self.attention(ops, ops.norm(x, self.before_attention), residual=x)
        return self.mlp(ops, ops.norm(x, self.before_mlp), residual=x)


class Llama(Decoder):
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
        self.norm = weights.norm("model.norm", sizes.hidden, sizes.eps)

    def read_rope(self, config: Settings, weights: Weights) -> tuple[Rope, int]:
        return read_rope(config, self.sizes.head_dim, weights.warn)

    def read_windows(self, config: Settings) -> list[int | None]:
        """A Llama has none. Engines differ on a config that gives one, but agree within it."""
        self.max_len = min(self.max_len, config.optional_size("sliding_window") or self.max_len)
        return [None] * config.size("num_hidden_layers")

    def read_layer(self, config: Settings, weights: Weights, index: int) -> Layer:
        sizes = self.sizes
        return LlamaLayer(
            before_attention=weights.norm("input_layernorm", sizes.hidden, sizes.eps),
            attention=self.read_attention(config, weights.under("self_attn"), index),
            before_mlp=weights.norm("post_attention_layernorm", sizes.hidden, sizes.eps),
            mlp=self.read_mlp(config, weights.under("mlp"), index),
        )

    def read_attention(self, config: Settings, weights: Weights, index: int) -> SelfAttention:
        spec = attention_spec(self.sizes, self.rope, window=self.windows[index])
        bias = config.flag("attention_bias")
        return SelfAttention.read(weights, self.sizes, spec, qkv_bias=bias, out_bias=bias)

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> FeedForward:
        return Mlp.read(weights, self.sizes, self.activation, bias=config.flag("mlp_bias"))
