"""OLMo 2 and 3: norms after the sublayers, and across all query heads and all key heads."""

from dataclasses import dataclass, replace

from ..backends.ops import Ops
from ..backends.specs import Attention, Norm, Tensor
from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec
from ..layers.decoder import StandardDecoder
from ..layers.kinds import FULL, SLIDING, read_layer_types, read_windows
from ..layers.model import Layer, Sublayer
from ..layers.rope import Rope, read_ropes
from ..weights.reader import Weights

DEFAULTS = {"rms_norm_eps": 1e-5}
OLMO3_DEFAULTS = DEFAULTS | {"rope_theta": 500000.0, "sliding_window": 4096}


@dataclass(frozen=True, kw_only=True)
class OlmoLayer:
    attention: SelfAttention
    after_attention: Norm
    mlp: Sublayer
    after_mlp: Norm

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        x = ops.norm(self.attention(ops, x), self.after_attention, residual=x)
        return ops.norm(self.mlp(ops, x), self.after_mlp, residual=x)


class Olmo2(StandardDecoder):
    defaults = DEFAULTS

    def read_settings(self, config: Settings, weights: Weights) -> None:
        config.forbid("clip_qkv", "mlp_bias")

    def read_layer(self, config: Settings, weights: Weights, index: int) -> Layer:
        sizes = self.sizes
        attention = self.read_attention(config, weights.under("self_attn"), index)
        across_heads = (
            weights.norm("self_attn.q_norm", sizes.heads * sizes.head_dim, sizes.eps),
            weights.norm("self_attn.k_norm", sizes.kv_heads * sizes.head_dim, sizes.eps),
        )
        return OlmoLayer(
            attention=replace(attention, across_heads=across_heads),
            after_attention=self.read_norm(weights, "post_attention_layernorm"),
            mlp=self.read_mlp(config, weights.under("mlp"), index),
            after_mlp=self.read_norm(weights, "post_feedforward_layernorm"),
        )


class Olmo3(Olmo2):
    """OLMo 3. Three layers of four have a window, and only the other layers' RoPE is scaled."""

    defaults = OLMO3_DEFAULTS

    def read_rope(self, config: Settings, weights: Weights) -> tuple[Rope, int]:
        self.kinds = read_layer_types(config, _slides)
        dims = dict.fromkeys((FULL, SLIDING), self.sizes.head_dim)
        theta = config.section("rope_parameters").number("rope_theta", config.get("rope_theta"))
        self.ropes, max_len = read_ropes(config, dims, theta, weights.warn)
        return self.ropes[FULL], max_len

    def read_windows(self, config: Settings) -> list[int | None]:
        return read_windows(config, _slides)

    def read_attention_spec(self, config: Settings, weights: Weights, index: int) -> Attention:
        return attention_spec(self.sizes, self.ropes[self.kinds[index]], window=self.windows[index])


def _slides(index: int) -> bool:
    return index % 4 != 3
