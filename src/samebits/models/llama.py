"""Llama. A family is a layer's equations, its config keys and its tensor names."""

from dataclasses import dataclass

from ..backends.ops import Norm, Ops, Tensor
from ..checkpoints.settings import Settings
from ..checkpoints.weights import Weights
from ..layers.attention import SelfAttention
from ..layers.mlp import Mlp
from ..layers.model import Decoder, Layer
from ..layers.rope import read_rope
from ..layers.sizes import read_sizes


@dataclass(frozen=True, kw_only=True)
class LlamaLayer:
    before_attention: Norm
    attention: SelfAttention
    before_mlp: Norm
    mlp: Mlp

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        x = self.attention(ops, ops.norm(x, self.before_attention), residual=x)
        return self.mlp(ops, ops.norm(x, self.before_mlp), residual=x)


class Llama(Decoder):
    def __init__(self, config: Settings, weights: Weights) -> None:
        if config.get("hidden_act") != "swish":  # another name for it
            config.require(hidden_act="silu")
        config.require(is_causal=True)
        config.forbid("rope_interleaved")
        self.sizes = sizes = read_sizes(config)
        self.rope, self.max_len = read_rope(config, sizes.head_dim, weights.warn)
        self.sliding_window = config.optional_size("sliding_window")

        tied = config.flag("tie_word_embeddings")
        self.embedding, self.unembedding = weights.embedding_and_head(
            "model.embed_tokens", "lm_head", sizes.vocab, sizes.hidden, tied=tied
        )
        self.layers = [
            self.read_layer(config, weights.under(f"model.layers.{index}"))
            for index in range(config.size("num_hidden_layers"))
        ]
        self.norm = weights.norm("model.norm", sizes.hidden, sizes.eps)

    def read_layer(self, config: Settings, weights: Weights) -> Layer:
        sizes = self.sizes
        return LlamaLayer(
            before_attention=weights.norm("input_layernorm", sizes.hidden, sizes.eps),
            attention=self.read_attention(config, weights.under("self_attn")),
            before_mlp=weights.norm("post_attention_layernorm", sizes.hidden, sizes.eps),
            mlp=Mlp.read(weights.under("mlp"), sizes, "silu", bias=config.flag("mlp_bias")),
        )

    def read_attention(self, config: Settings, weights: Weights) -> SelfAttention:
        bias = config.flag("attention_bias")
        return SelfAttention.read(weights, self.sizes, self.rope, qkv_bias=bias, out_bias=bias)
