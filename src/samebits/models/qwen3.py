"""Qwen3, Qwen3-MoE and Qwen3-VL: the standard decoder, with a norm on each query and key head."""

from dataclasses import replace

from ..backends.ops import Ops
from ..backends.specs import Attention, Tensor
from ..checkpoints.config.settings import Settings
from ..layers.attention import attention_spec, read_head_norms
from ..layers.decoder import StandardDecoder
from ..layers.experts import Experts, has_experts, read_expert_sizes
from ..layers.kinds import read_optional_windows
from ..layers.model import Sublayer, run_layers
from ..layers.rope import Rope, read_mrope
from ..layers.sizes import Sizes, read_sizes
from ..weights.reader import Weights

DEFAULTS: dict[str, float] = {"max_position_embeddings": 32768, "sliding_window": 4096}
MOE_DEFAULTS = DEFAULTS | {
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
VL_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5}


class Qwen3(StandardDecoder):
    defaults = DEFAULTS
    may_have_mlp_bias = False

    def read_sizes(self, config: Settings) -> Sizes:
        return replace(read_sizes(config), head_dim=config.size("head_dim", 128))

    def read_windows(self, config: Settings) -> list[int | None]:
        first = config.size("max_window_layers", 28, least=0)
        return read_optional_windows(config, lambda index: index >= first)

    def read_attention_spec(self, config: Settings, weights: Weights, index: int) -> Attention:
        norms = read_head_norms(weights, self.sizes)
        return attention_spec(self.sizes, self.rope, window=self.windows[index], **norms)


class Qwen3Moe(Qwen3):
    """Qwen3 with experts in all or some of its layers."""

    defaults = MOE_DEFAULTS

    def read_sizes(self, config: Settings) -> Sizes:
        return read_sizes(config)

    def read_windows(self, config: Settings) -> list[int | None]:
        is_on = config.flag("use_sliding_window")
        window = config.optional_size("sliding_window") if is_on else None
        return [window] * config.size("num_hidden_layers")

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        if not has_experts(config, index):
            return super().read_mlp(config, weights, index)
        sizes = read_expert_sizes(config, inner="moe_intermediate_size")
        renormalise = config.flag("norm_topk_prob")
        return Experts.read(weights, sizes, self.activation, renormalise=renormalise)


class Qwen3Vl(Qwen3):
    """Qwen3 with M-RoPE. The encoder's tapped layers add to image rows after the first layers."""

    defaults = VL_DEFAULTS
    may_attend_both_ways = False

    def read_rope(self, config: Settings, weights: Weights) -> tuple[Rope, int]:
        return read_mrope(config, self.sizes.head_dim, weights.warn, usual=(24, 20, 20))

    def prelude(self, ops: Ops) -> tuple[Tensor, ...]:
        x, taps = ops.embed(self.embedding), self.tower.taps if self.tower else ()
        if len(taps) >= len(self.layers):
            raise ValueError(
                "config.json has fewer text layers than deepstack_visual_indexes needs"
            )
        return x, *(ops.pointwise("scale", x, constant=0.0) for _ in taps)

    def core(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        x, *tapped = state
        for layer, rows in zip(self.layers, tapped, strict=False):
            x = ops.pointwise("add", run_layers(ops, [layer], x), rows)
        return (run_layers(ops, self.layers[len(tapped) : -1], x),)


class Qwen3VlMoe(Qwen3Vl, Qwen3Moe):
    defaults = VL_DEFAULTS | {"norm_topk_prob": True}
