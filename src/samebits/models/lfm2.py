"""LFM2: short gated convolutions in the place of most attention."""

from dataclasses import replace

import numpy as np

from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec
from ..layers.decoder import StandardDecoder
from ..layers.experts import Experts, read_expert_sizes
from ..layers.kinds import read_recurrent_layers
from ..layers.mlp import Mlp
from ..layers.model import Layer, Sublayer
from ..layers.prenorm import PreNormLayer
from ..layers.recurrent import ShortConv, read_convolution
from ..layers.sizes import Sizes, read_sizes
from ..weights.reader import Weights

DEFAULTS = {
    "vocab_size": 65536,
    "intermediate_size": 12288,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "rope_theta": 1e6,
}
MOE_DEFAULTS = {
    "intermediate_size": 7168,
    "moe_intermediate_size": 1792,
    "num_experts": 32,
    "num_experts_per_tok": 4,
}


class Lfm2(StandardDecoder):
    may_attend_both_ways = False
    defaults = DEFAULTS
    final_norm = "model.embedding_norm"

    def read_settings(self, config: Settings, weights: Weights) -> None:
        is_listed = config.get("full_attn_idxs") is not None
        attends = config.sizes("full_attn_idxs")
        self.is_recurrent = read_recurrent_layers(config, lambda i: is_listed and i not in attends)

    def read_sizes(self, config: Settings) -> Sizes:
        inner, eps = self.read_inner_size(config), config.number("norm_eps", 1e-5)
        return replace(read_sizes(config), inner=inner, eps=eps)

    def read_windows(self, config: Settings) -> list[int | None]:
        return [None] * len(self.is_recurrent)

    def is_tied(self, config: Settings) -> bool:
        return config.flag("tie_embedding", config.flag("tie_word_embeddings", True))

    def read_layer(self, config: Settings, weights: Weights, index: int) -> Layer:
        return PreNormLayer(
            before_mixer=self.read_norm(weights, "operator_norm"),
            mixer=self.read_mixer(config, weights, index),
            before_mlp=self.read_norm(weights, "ffn_norm"),
            mlp=self.read_mlp(config, weights.under("feed_forward"), index),
        )

    def read_mixer(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        if self.is_recurrent[index]:
            return self.read_convolution(config, weights)
        return super().read_mixer(config, weights, index)

    def read_inner_size(self, config: Settings) -> int:
        inner = config.size("block_ff_dim", config.get("intermediate_size"))
        if not config.flag("block_auto_adjust_ff_dim", True):
            return inner
        inner = 2 * inner // 3
        if config.values.get("block_ffn_dim_multiplier", 1.0) is None:
            return inner
        inner = int(config.number("block_ffn_dim_multiplier", 1.0) * inner)
        return inner + -inner % config.size("block_multiple_of", 256)

    def read_convolution(self, config: Settings, weights: Weights) -> Sublayer:
        hidden, weights = self.sizes.hidden, weights.under("conv")
        taps, bias = config.size("conv_L_cache", 3), config.flag("conv_bias")
        return ShortConv(
            projection=weights.linear({"in_proj": 3 * hidden}, hidden, bias=bias),
            convolution=read_convolution(
                weights.under("conv"), hidden, taps, bias=bias, silu=False
            ),
            out=weights.linear({"out_proj": hidden}, hidden, bias=bias),
        )

    def read_attention(self, config: Settings, weights: Weights, index: int) -> SelfAttention:
        sizes = self.sizes
        norms = {
            f"{x}_norm": weights.norm(f"{x}_layernorm", sizes.head_dim, sizes.eps) for x in "qk"
        }
        spec = attention_spec(sizes, self.rope, **norms)
        return SelfAttention.read(weights, sizes, spec, out="out_proj")

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        return Mlp.read(weights, self.sizes, "silu")


class Lfm2Moe(Lfm2):
    defaults = DEFAULTS | MOE_DEFAULTS

    def read_inner_size(self, config: Settings) -> int:
        return config.size("intermediate_size")

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        if index < config.size("num_dense_layers", 2, least=0):
            return super().read_mlp(config, weights, index)
        sizes = read_expert_sizes(config, inner="moe_intermediate_size")
        renormalise = config.flag("norm_topk_prob", True)
        experts = Experts.read(weights, sizes, "silu", renormalise=renormalise)
        bias = np.zeros(sizes.count)
        if config.flag("use_expert_bias", True):
            bias = weights.floats("expert_bias", sizes.count)
        scales = np.full(sizes.count, config.number("routed_scaling_factor", 1.0))
        mixture = replace(
            experts.mixture,
            weighting="sigmoid",
            bias=weights.vector(bias),
            sum_eps=1e-6,
            scales=weights.vector(scales),
        )
        return replace(experts, mixture=mixture)
