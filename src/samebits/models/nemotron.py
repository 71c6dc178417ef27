"""Nemotron-H: each layer is just one of Mamba-2, attention without RoPE, an MLP, or experts."""

from dataclasses import dataclass

from ..backends.ops import Ops
from ..backends.specs import Matrix, Mixture, Norm, Tensor
from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec
from ..layers.decoder import StandardDecoder
from ..layers.experts import (
    Experts,
    WithSharedExpert,
    read_expert_sizes,
    read_router,
    with_deepseek_routing,
)
from ..layers.mlp import Mlp
from ..layers.model import Layer, Sublayer
from ..layers.recurrent import Mamba2
from ..weights.reader import Weights

MAMBA, ATTENTION, MLP, EXPERTS = "M*-E"  # as `hybrid_override_pattern` has them
KINDS = {"mamba": MAMBA, "linear_attention": MAMBA, "mlp": MLP, "moe": EXPERTS}
KINDS |= {"attention": ATTENTION, "full_attention": ATTENTION}
DEFAULTS = {
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mamba_n_heads": 128,
    "mamba_head_dim": 64,
    "mamba_n_groups": 8,
    "mamba_d_state": 128,
    "mamba_d_conv": 4,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
}
ALIASES = {
    "rms_norm_eps": "layer_norm_epsilon",
    "head_dim": "attention_head_dim",
    "mamba_n_heads": "mamba_num_heads",
    "mamba_n_groups": "n_groups",
    "mamba_d_state": "ssm_state_size",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_proj_bias": "use_bias",
    "time_step_limit": "mamba_dt_limit",
}


@dataclass(frozen=True)
class SingleLayer:
    norm: Norm
    mixer: Sublayer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return self.mixer(ops, ops.norm(x, self.norm), residual=x)


@dataclass(frozen=True, kw_only=True)
class LatentExperts:
    """Experts that work in a narrower width. The router still reads the whole."""

    experts: Experts
    down: Matrix
    up: Matrix

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        logits = ops.linear(x, self.experts.router)
        mixed = ops.experts(ops.linear(x, self.down), logits, self.experts.mixture)
        return ops.linear(mixed, self.up, residual)


class NemotronH(StandardDecoder):
    defaults, aliases = DEFAULTS, ALIASES
    activation_setting = ("mlp_hidden_act", "relu2")
    final_norm = "model.norm_f"
    may_attend_both_ways = False

    def read_settings(self, config: Settings, weights: Weights) -> None:
        config.require(mamba_hidden_act="silu", attention_bias=False, n_shared_experts=1)
        key = "layers_block_type" if config.get("layers_block_type") else "hybrid_override_pattern"
        given = config.get(key)
        listed = given if isinstance(given, list | str) else []
        self.kinds = [KINDS.get(str(kind), kind) for kind in listed]
        if ATTENTION not in self.kinds or not all(kind in KINDS.values() for kind in self.kinds):
            config.refuse(key, "; layers are M, *, - or E, and at least one must attend")

    def count_layers(self, config: Settings) -> int:
        return len(self.kinds)

    def read_rope(self, config: Settings, weights: Weights) -> tuple[None, int]:
        return None, config.size("max_position_embeddings")

    def read_layer(self, config: Settings, weights: Weights, index: int) -> Layer:
        norm = self.read_norm(weights, "norm")
        return SingleLayer(norm, self.read_mixer(config, weights.under("mixer"), index))

    def read_mixer(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        if self.kinds[index] == MAMBA:
            values = config.size("mamba_n_heads") * config.size("mamba_head_dim")
            return Mamba2.read(config, weights, self.sizes, values)
        if self.kinds[index] == ATTENTION:
            return SelfAttention.read(weights, self.sizes, attention_spec(self.sizes, None))
        if self.kinds[index] == MLP:
            return self.read_ungated(config, weights, self.sizes.inner)
        shared = config.size("moe_shared_expert_intermediate_size")
        return WithSharedExpert(
            routed=self.read_routed(config, weights),
            shared=self.read_ungated(config, weights.under("shared_experts"), shared),
        )

    def read_ungated(self, config: Settings, weights: Weights, inner: int) -> Mlp:
        hidden, bias = self.sizes.hidden, config.flag("mlp_bias")
        return Mlp(
            up=weights.linear({"up_proj": inner}, hidden, bias=bias, activation=self.activation),
            down=weights.linear({"down_proj": hidden}, inner, bias=bias),
        )

    def read_routed(self, config: Settings, weights: Weights) -> Sublayer:
        sizes, each = read_expert_sizes(config, "moe_intermediate_size"), weights.under("experts")
        latent, bias = config.optional_size("moe_latent_size"), config.flag("mlp_bias")
        count, width = sizes.count, latent or sizes.hidden
        mixture = Mixture(
            up=each.experts(
                "up_proj", (count, sizes.inner, width), activation=self.activation, gated=False
            ),
            down=each.experts("down_proj", (count, width, sizes.inner)),
            top_k=sizes.top_k,
            renormalise=True,
        )
        merits = weights.floats("gate.e_score_correction_bias", count)
        mixture = with_deepseek_routing(mixture, config, weights, merits)
        experts = Experts(router=read_router(weights, "gate", sizes), mixture=mixture)
        if not latent:
            return experts
        return LatentExperts(
            experts=experts,
            down=weights.linear({"fc1_latent_proj": latent}, sizes.hidden, bias=bias),
            up=weights.linear({"fc2_latent_proj": sizes.hidden}, latent, bias=bias),
        )
