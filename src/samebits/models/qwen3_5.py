"""Qwen3.5 and Qwen3-Next: gated delta net in most layers, and gated attention in the others."""

import numpy as np

from ..backends.specs import Array, Matrix, Recurrence
from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec, read_gated_qkv, read_head_norms
from ..layers.decoder import StandardDecoder
from ..layers.experts import has_experts, read_qwen_experts
from ..layers.kinds import read_recurrent_layers
from ..layers.model import Layer, Sublayer
from ..layers.recurrent import GatedDelta
from ..layers.rope import Rope, read_mrope
from ..weights.reader import Weights

DEFAULTS = {
    "vocab_size": 248320,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
MOE_DEFAULTS = {
    "intermediate_size": 5632,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


NEXT_DEFAULTS = {"vocab_size": 151936, "num_experts": 512, "num_experts_per_tok": 10}


class Qwen35(StandardDecoder):
    may_attend_both_ways = False
    defaults = DEFAULTS
    norm_offset = 1.0
    may_have_mlp_bias = False
    may_have_mtp = True

    def read_settings(self, config: Settings, weights: Weights) -> None:
        config.require(hidden_act="silu", attn_output_gate=True)
        interval = config.size("full_attention_interval", 4)
        self.is_recurrent = read_recurrent_layers(config, lambda index: (index + 1) % interval)
        weights.ignore("mtp")  # a draft head, which is read on its own

    def read_mtp_layer(self, config: Settings, weights: Weights) -> Layer:
        config = config.without("mlp_only_layers", "decoder_sparse_step")
        return self.read_layer(config, weights, self.is_recurrent.index(False))

    def read_windows(self, config: Settings) -> list[int | None]:
        return [None] * len(self.is_recurrent)

    def read_rope(self, config: Settings, weights: Weights) -> tuple[Rope, int]:
        return read_mrope(config, self.sizes.head_dim, weights.warn, usual=(11, 11, 10))

    def read_mixer(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        if self.is_recurrent[index]:
            return self.read_gated_delta(config, weights.under("linear_attn"))
        return super().read_mixer(config, weights, index)

    def read_attention(self, config: Settings, weights: Weights, index: int) -> SelfAttention:
        sizes, bias = self.sizes, config.flag("attention_bias")
        return SelfAttention(
            spec=attention_spec(sizes, self.rope, **read_head_norms(weights, sizes, offset=1.0)),
            qkv=read_gated_qkv(weights, sizes, bias),
            out=weights.linear({"o_proj": sizes.hidden}, sizes.heads * sizes.head_dim, bias=bias),
            gated=True,
        )

    def read_gated_delta(self, config: Settings, weights: Weights) -> GatedDelta:
        return GatedDelta.read(config, weights, self.sizes)


class Qwen35Moe(Qwen35):
    defaults = DEFAULTS | MOE_DEFAULTS

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        config.require(norm_topk_prob=True)
        return read_qwen_experts(config, weights, self.sizes, renormalise=True)


class Qwen3Next(Qwen35):
    """Qwen3-Next, which stores the delta net's projections by key head."""

    defaults = DEFAULTS | MOE_DEFAULTS | NEXT_DEFAULTS

    def read_gated_delta(self, config: Settings, weights: Weights) -> GatedDelta:
        return GatedDelta.read(config, weights, self.sizes, _read_by_key_head)

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        if not config.size("num_experts", least=0) or not has_experts(config, index):
            return super().read_mlp(config, weights, index)
        renormalise = config.flag("norm_topk_prob", True)
        return read_qwen_experts(config, weights, self.sizes, renormalise=renormalise)


def _read_by_key_head(weights: Weights, hidden: int, layer: Recurrence) -> tuple[Matrix, Matrix]:
    sharers = layer.heads // layer.key_heads
    values = sharers * layer.value_dim
    wide = _by_part(layer.key_heads, [layer.key_dim, layer.key_dim, values, values])
    narrow = _by_part(layer.key_heads, [sharers, sharers])
    return (
        weights.linear({"in_proj_qkvz": len(wide)}, hidden, order=wide),
        weights.linear({"in_proj_ba": len(narrow)}, hidden, order=narrow, never_quantize=True),
    )


def _by_part(key_heads: int, widths: list[int]) -> Array:
    """The rows of every key head's first part, then those of every second part, and so on."""
    rows = np.arange(key_heads * sum(widths)).reshape(key_heads, -1)
    return np.concatenate(np.hsplit(rows, np.cumsum(widths[:-1])), axis=None)
