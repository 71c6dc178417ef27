"""Phi-3 and Phi-4: stacked projections, and LongRoPE over all or part of each head."""

from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention
from ..layers.decoder import StandardDecoder
from ..layers.mlp import Mlp
from ..layers.model import Sublayer
from ..layers.rope import Rope, read_rope
from ..weights.reader import Weights

DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


class Phi3(StandardDecoder):
    defaults = DEFAULTS

    def read_settings(self, config: Settings, weights: Weights) -> None:
        config.forbid("attention_bias", "mlp_bias", "lm_head_bias")
        # Phi-4-multimodal wraps each projection in adapters, which text does not use.
        is_multimodal = config.get("model_type") == "phi4mm"
        is_wrapped = weights.has("model.layers.0.mlp.down_proj.base_layer.weight")
        self.suffix = ".base_layer" if is_multimodal and is_wrapped else ""

    def read_rope(self, config: Settings, weights: Weights) -> tuple[Rope, int]:
        for layout in ("rope_scaling", "rope_parameters"):
            rope = config.section(layout)
            if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # LongRoPE's older names
                config = config.with_values(**{layout: rope.values | {"rope_type": "longrope"}})
        return read_rope(config, self.sizes.head_dim, weights.warn, may_be_partial=True)

    def read_windows(self, config: Settings) -> list[int | None]:
        return [config.optional_size("sliding_window")] * config.size("num_hidden_layers")

    def read_attention(self, config: Settings, weights: Weights, index: int) -> SelfAttention:
        sizes = self.sizes
        q, kv = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        return SelfAttention(
            qkv=weights.linear({f"qkv_proj{self.suffix}": q + 2 * kv}, sizes.hidden),
            spec=self.read_attention_spec(config, weights, index),
            out=weights.linear({f"o_proj{self.suffix}": sizes.hidden}, q),
        )

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        hidden, inner = self.sizes.hidden, self.sizes.inner
        halves = {f"gate_up_proj{self.suffix}": 2 * inner}
        return Mlp(
            up=weights.linear(halves, hidden, activation=self.activation, gated=True),
            down=weights.linear({f"down_proj{self.suffix}": hidden}, inner),
        )
