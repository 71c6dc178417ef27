"""gpt-oss: attention sinks, alternating windows, and experts with biases and a clamped SwiGLU."""

from ..backends.specs import Array, ClampedSwiglu, Mixture
from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec
from ..layers.decoder import StandardDecoder
from ..layers.experts import Experts, read_expert_sizes, read_router
from ..layers.kinds import read_windows
from ..layers.model import Sublayer
from ..weights.reader import Weights

DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "sliding_window": 128,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}


class GptOss(StandardDecoder):
    extra_eos = ("<|call|>", "<|return|>")

    defaults = DEFAULTS

    def read_settings(self, config: Settings, weights: Weights) -> None:
        config.require(hidden_act="silu")

    def read_windows(self, config: Settings) -> list[int | None]:
        return read_windows(config, lambda index: index % 2 == 0)

    def read_attention(self, config: Settings, weights: Weights, index: int) -> SelfAttention:
        sizes, bias = self.sizes, config.flag("attention_bias", True)
        sinks = weights.vector(weights.floats("sinks", sizes.heads))
        spec = attention_spec(sizes, self.rope, window=self.windows[index], sinks=sinks)
        return SelfAttention.read(weights, sizes, spec, qkv_bias=bias, out_bias=bias)

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        """Read the experts.

        Each is stored as [inputs, outputs], with gates and multipliers alternating.
        """
        sizes, experts = read_expert_sizes(config, "intermediate_size"), weights.under("experts")
        count, hidden, inner = sizes.count, sizes.hidden, sizes.inner
        alpha, limit = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0)
        up = experts.experts(
            "gate_up_proj",
            (count, hidden, 2 * inner),
            rearrange=lambda weight: _in_halves(weight).T,
            bias=_in_halves(experts.floats("gate_up_proj_bias", count, 2 * inner)).ravel(),
            activation=ClampedSwiglu(alpha, limit),
        )
        down = experts.experts(
            "down_proj",
            (count, inner, hidden),
            rearrange=lambda weight: weight.T,
            bias=experts.floats("down_proj_bias", count, hidden).ravel(),
        )
        return Experts(
            router=read_router(weights, "router", sizes, bias=True),
            mixture=Mixture(up=up, down=down, top_k=sizes.top_k, renormalise=True),
        )


def _in_halves(alternating: Array) -> Array:
    return alternating.reshape(len(alternating), -1, 2).swapaxes(1, 2).reshape(alternating.shape)
