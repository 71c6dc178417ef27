"""Qwen3.5 and Qwen3-Next: gated delta net in most layers, and gated attention in the others."""

from dataclasses import replace

import numpy as np

from ..backends.ops import Array, Matrix, Norm, Recurrence
from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec, read_head_norms
from ..layers.decoder import StandardDecoder
from ..layers.experts import Experts, WithSharedExpert, has_experts, read_expert_sizes
from ..layers.kinds import read_recurrent_layers
from ..layers.mlp import Mlp
from ..layers.model import Sublayer
from ..layers.recurrent import GatedDelta, read_convolution, read_decay
from ..layers.rope import Rope, read_rope
from ..layers.sizes import Sizes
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

    def read_settings(self, config: Settings, weights: Weights) -> None:
        config.require(hidden_act="silu", attn_output_gate=True)
        interval = config.size("full_attention_interval", 4)
        self.is_recurrent = read_recurrent_layers(config, lambda index: (index + 1) % interval)
        weights.ignore("mtp")  # a draft head

    def read_windows(self, config: Settings) -> list[int | None]:
        return [None] * len(self.is_recurrent)

    def read_rope(self, config: Settings, weights: Weights) -> tuple[Rope, int]:
        """Read M-RoPE, whose frequencies take three position axes in turn.

        For text, all axes are equal.
        """
        sections = {
            name: config.section(name).without("mrope_section", "mrope_interleaved").values
            for name in ("rope_parameters", "rope_scaling")
        }
        rope, max_len = read_rope(
            config.with_values(**sections), self.sizes.head_dim, weights.warn, may_be_partial=True
        )
        counts = [config.section(name).sizes("mrope_section") for name in sections]
        _, rows, columns = next((x for x in counts if len(x) == 3), (11, 11, 10))
        rope.axes = np.zeros(rope.dim // 2, np.intp)
        rope.axes[1 : 3 * rows : 3], rope.axes[2 : 3 * columns : 3] = 1, 2
        return rope, max_len

    def read_mixer(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        if self.is_recurrent[index]:
            return self.read_gated_delta(config, weights.under("linear_attn"))
        return super().read_mixer(config, weights, index)

    def read_attention(self, config: Settings, weights: Weights, index: int) -> SelfAttention:
        sizes, bias = self.sizes, config.flag("attention_bias")
        spec = attention_spec(sizes, self.rope, **read_head_norms(weights, sizes, offset=1.0))
        q, kv = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        outputs = {"q_proj": 2 * q, "k_proj": kv, "v_proj": kv}
        # Each head's query is stored beside its gate.
        queries, gates = np.hsplit(np.arange(2 * q).reshape(sizes.heads, -1), 2)
        order = np.concatenate([queries, np.arange(2 * q, 2 * q + 2 * kv), gates], axis=None)
        return SelfAttention(
            qkv=weights.linear(outputs, sizes.hidden, bias=bias, order=order),
            spec=spec,
            out=weights.linear({"o_proj": sizes.hidden}, q, bias=bias),
            gated=True,
        )

    def read_gated_delta(self, config: Settings, weights: Weights) -> GatedDelta:
        heads = config.size("linear_num_value_heads")
        recurrence = Recurrence(
            heads=heads,
            key_heads=config.divisor("linear_num_key_heads", heads),
            key_dim=config.size("linear_key_head_dim"),
            value_dim=config.size("linear_value_head_dim"),
            delta_rule=True,
            **read_decay(weights, heads),
        )
        keys, values = recurrence.key_heads * recurrence.key_dim, heads * recurrence.value_dim
        qkv_and_gate, beta_and_steps = self.read_projections(weights, recurrence)
        taps = config.size("linear_conv_kernel_dim")
        each_head = weights.join([weights.floats("norm.weight", recurrence.value_dim)] * heads)
        return GatedDelta(
            qkv_and_gate=qkv_and_gate,
            beta_and_steps=beta_and_steps,
            convolution=read_convolution(
                weights.under("conv1d"), 2 * keys + values, taps, bias=False, silu=True
            ),
            recurrence=recurrence,
            norm=Norm(
                weight=weights.vector(each_head), width=values, eps=self.sizes.eps, groups=heads
            ),
            out=weights.linear({"out_proj": self.sizes.hidden}, values),
        )

    def read_projections(self, weights: Weights, layer: Recurrence) -> tuple[Matrix, Matrix]:
        keys, values = layer.key_heads * layer.key_dim, layer.heads * layer.value_dim
        wide = {"in_proj_qkv": 2 * keys + values, "in_proj_z": values}
        narrow = {"in_proj_b": layer.heads, "in_proj_a": layer.heads}
        hidden = self.sizes.hidden
        return weights.linear(wide, hidden), weights.linear(narrow, hidden, never_quantize=True)


class Qwen35Moe(Qwen35):
    defaults = DEFAULTS | MOE_DEFAULTS

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        config.require(norm_topk_prob=True)
        return read_experts(config, weights, self.sizes, renormalise=True)


def read_experts(
    config: Settings, weights: Weights, sizes: Sizes, *, renormalise: bool
) -> WithSharedExpert:
    routed = read_expert_sizes(config, inner="moe_intermediate_size")
    shared = replace(sizes, inner=config.size("shared_expert_intermediate_size"))
    return WithSharedExpert(
        routed=Experts.read(weights, routed, "silu", renormalise=renormalise),
        shared=Mlp.read(weights.under("shared_expert"), shared, "silu"),
        gate=weights.linear({"shared_expert_gate": 1}, sizes.hidden, never_quantize=True),
    )


class Qwen3Next(Qwen35):
    """Qwen3-Next, which stores the delta net's projections by key head."""

    defaults = DEFAULTS | MOE_DEFAULTS | NEXT_DEFAULTS

    def read_projections(self, weights: Weights, layer: Recurrence) -> tuple[Matrix, Matrix]:
        sharers, hidden = layer.heads // layer.key_heads, self.sizes.hidden
        values = sharers * layer.value_dim
        wide = _by_part(layer.key_heads, [layer.key_dim, layer.key_dim, values, values])
        narrow = _by_part(layer.key_heads, [sharers, sharers])
        return (
            weights.linear({"in_proj_qkvz": len(wide)}, hidden, order=wide),
            weights.linear({"in_proj_ba": len(narrow)}, hidden, order=narrow, never_quantize=True),
        )

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        if not config.size("num_experts", least=0) or not has_experts(config, index):
            return super().read_mlp(config, weights, index)
        renormalise = config.flag("norm_topk_prob", True)
        return read_experts(config, weights, self.sizes, renormalise=renormalise)


def _by_part(key_heads: int, widths: list[int]) -> Array:
    """The rows of every key head's first part, then those of every second part, and so on."""
    rows = np.arange(key_heads * sum(widths)).reshape(key_heads, -1)
    return np.concatenate(np.hsplit(rows, np.cumsum(widths[:-1])), axis=None)
