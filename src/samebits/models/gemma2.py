"""Gemma 2: sandwich norms with a weight of 1 + w, alternating windows, and soft caps."""

import math

from ..backends.ops import Attention, Norm
from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec
from ..layers.kinds import read_windows
from ..layers.mlp import Mlp, read_activation
from ..layers.model import Decoder, Layer
from ..layers.rope import read_rope
from ..layers.sandwich import SandwichLayer
from ..layers.sizes import read_sizes
from ..weights.reader import Weights

DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 8192,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}


class Gemma2(Decoder):
    overflows_float16 = True

    def __init__(self, config: Settings, weights: Weights) -> None:
        config = config.with_defaults(**DEFAULTS)
        config.forbid("use_bidirectional_attention", "per_layer_config")
        self.sizes = sizes = read_sizes(config)
        self.read_positions(config, weights)
        self.embedding_scale = math.sqrt(sizes.hidden)
        self.logit_cap = config.optional_number("final_logit_softcapping")

        tied = config.flag("tie_word_embeddings", True)
        self.embedding, self.unembedding = weights.embedding_and_head(
            "model.embed_tokens", "lm_head", sizes.vocab, sizes.hidden, tied=tied
        )
        self.layers = [
            self.read_layer(config, weights.under(f"model.layers.{index}"), index)
            for index in range(config.size("num_hidden_layers"))
        ]
        self.norm = self.read_norm(weights, "model.norm")

    def read_positions(self, config: Settings, weights: Weights) -> None:
        self.rope, self.max_len = read_rope(config, self.sizes.head_dim, weights.warn)
        self.windows = read_windows(config, lambda index: index % 2 == 0)

    def read_layer(self, config: Settings, weights: Weights, index: int) -> Layer:
        sizes, bias = self.sizes, config.flag("attention_bias")
        activation = read_activation(config, "hidden_activation", "gelu_pytorch_tanh")
        attention = weights.under("self_attn")
        spec = self.read_spec(config, attention, index)
        return SandwichLayer(
            before_attention=self.read_norm(weights, "input_layernorm"),
            attention=SelfAttention.read(attention, sizes, spec, qkv_bias=bias, out_bias=bias),
            after_attention=self.read_norm(weights, "post_attention_layernorm"),
            before_mlp=self.read_norm(weights, "pre_feedforward_layernorm"),
            mlp=Mlp.read(weights.under("mlp"), sizes, activation),
            after_mlp=self.read_norm(weights, "post_feedforward_layernorm"),
        )

    def read_spec(self, config: Settings, weights: Weights, index: int) -> Attention:
        return attention_spec(
            self.sizes,
            self.rope,
            scale=1 / math.sqrt(config.number("query_pre_attn_scalar")),
            window=self.windows[index],
            softcap=config.optional_number("attn_logit_softcapping"),
        )

    def read_norm(self, weights: Weights, module: str) -> Norm:
        return weights.norm(module, self.sizes.hidden, self.sizes.eps, offset=1.0)
