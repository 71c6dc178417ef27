"""Granite. Each kind has four multipliers, and Granite 4's hybrids have Mamba-2 in most layers."""

from dataclasses import dataclass

from ..backends.ops import Ops
from ..backends.specs import Attention, Tensor
from ..checkpoints.config.settings import Settings
from ..layers.attention import attention_spec
from ..layers.decoder import StandardDecoder
from ..layers.experts import Experts, WithSharedExpert, read_expert_sizes, read_mixture, read_router
from ..layers.kinds import read_recurrent_layers
from ..layers.mlp import Mlp
from ..layers.model import Sublayer
from ..layers.recurrent import Mamba2
from ..weights.reader import Weights

DEFAULTS = {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
}


@dataclass(frozen=True)
class ScaledSublayer:
    sublayer: Sublayer
    multiplier: float

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        scaled = ops.pointwise("scale", self.sublayer(ops, x), constant=self.multiplier)
        return scaled if residual is None else ops.pointwise("add", residual, scaled)


class GraniteHybrid(StandardDecoder):
    may_attend_both_ways = False
    defaults = DEFAULTS

    def read_settings(self, config: Settings, weights: Weights) -> None:
        config.require(hidden_act="silu")
        self.is_recurrent, self.has_rope = self.read_layer_kinds(config)
        self.embedding_scale = config.number("embedding_multiplier", 1.0)
        self.logit_scale = 1 / config.number("logits_scaling", 1.0)
        self.residual_scale = config.number("residual_multiplier", 1.0)

    def read_layer_kinds(self, config: Settings) -> tuple[list[bool], bool]:
        """Which layers are recurrent, and whether the other layers have RoPE."""
        if (positions := config.get("position_embedding_type")) not in (None, "nope", "rope"):
            config.refuse("position_embedding_type")
        key = "layers_block_type" if config.get("layer_types") is None else "layer_types"
        return read_recurrent_layers(config, lambda index: True, key), positions == "rope"

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor]:
        [logits] = super().head(ops, x)
        return (ops.pointwise("scale", logits, constant=self.logit_scale),)

    def read_mixer(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        if self.is_recurrent[index]:
            return ScaledSublayer(
                self.read_mamba(config, weights.under("mamba")), self.residual_scale
            )
        return ScaledSublayer(super().read_mixer(config, weights, index), self.residual_scale)

    def read_attention_spec(self, config: Settings, weights: Weights, index: int) -> Attention:
        scale = config.number("attention_multiplier", 1.0)
        return attention_spec(self.sizes, self.rope if self.has_rope else None, scale=scale)

    def read_mamba(self, config: Settings, weights: Weights) -> Mamba2:
        values = config.size("mamba_expand") * self.sizes.hidden
        if config.get("mamba_d_head") != "auto":
            config.require(mamba_d_head=values // config.divisor("mamba_n_heads", values))
        return Mamba2.read(config, weights, self.sizes, values)

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        if not config.size("num_local_experts", least=0):
            return ScaledSublayer(self.read_shared_mlp(config, weights), self.residual_scale)
        has_shared = config.size("shared_intermediate_size", least=0)
        shared = self.read_shared_mlp(config, weights) if has_shared else None
        sizes = read_expert_sizes(config, inner="intermediate_size")
        routed = Experts(
            router=read_router(weights, "router", sizes),
            mixture=read_mixture(weights.under("experts"), sizes, "silu", renormalise=True),
        )
        mlp = WithSharedExpert(routed=routed, shared=shared) if shared else routed
        return ScaledSublayer(mlp, self.residual_scale)

    def read_shared_mlp(self, config: Settings, weights: Weights) -> Mlp:
        shared = weights.beside("shared_mlp")
        hidden, inner = self.sizes.hidden, config.size("shared_intermediate_size")
        return Mlp(
            up=shared.linear({"input_linear": 2 * inner}, hidden, activation="silu", gated=True),
            down=shared.linear({"output_linear": hidden}, inner),
        )


class GraniteMoe(GraniteHybrid):
    """Granite with experts. Every layer attends, and a shared expert is optional."""

    may_attend_both_ways = True
    defaults = DEFAULTS | {"shared_intermediate_size": 0}

    def read_layer_kinds(self, config: Settings) -> tuple[list[bool], bool]:
        return [False] * config.size("num_hidden_layers"), True


class Granite(GraniteMoe):
    """The dense models, with the standard MLP."""

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        mlp = Mlp.read(weights, self.sizes, self.activation, bias=config.flag("mlp_bias"))
        return ScaledSublayer(mlp, self.residual_scale)
