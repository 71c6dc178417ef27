"""A mixture of experts, in the place of an MLP."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..backends.ops import Ops
from ..backends.specs import Activation, Array, Matrix, Mixture, Tensor
from ..checkpoints.config.settings import Settings
from ..util import checks
from ..weights.reader import Weights
from .mlp import Mlp
from .model import Sublayer
from .sizes import Sizes


@dataclass(frozen=True, kw_only=True)
class ExpertSizes:
    count: int
    top_k: int
    hidden: int
    inner: int


@dataclass(frozen=True, kw_only=True)
class Experts:
    router: Matrix
    mixture: Mixture

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.experts(x, ops.linear(x, self.router), self.mixture, residual)

    @classmethod
    def read(
        cls, weights: Weights, sizes: ExpertSizes, activation: Activation, *, renormalise: bool
    ) -> Self:
        """Read the router and the experts from tensors with transformers' usual names."""
        return cls(
            router=read_router(weights, "gate", sizes),
            mixture=read_mixture(weights.under("experts"), sizes, activation, renormalise),
        )


@dataclass(frozen=True, kw_only=True)
class WithSharedExpert:
    routed: Sublayer
    shared: Sublayer  # the expert that every row uses
    gate: Matrix | None = None  # one output, whose sigmoid weighs the shared expert

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        shared = self.shared(ops, x)
        if self.gate:
            shared = ops.pointwise("sigmoid_gate", shared, ops.linear(x, self.gate))
        return ops.pointwise("add", self.routed(ops, x, residual), shared)


def has_experts(config: Settings, index: int) -> bool:
    """Whether layer `index` uses experts, under Qwen's config keys."""
    is_due = (index + 1) % config.size("decoder_sparse_step", 1) == 0
    return is_due and index not in config.sizes("mlp_only_layers")


def is_sparse(config: Settings, index: int) -> bool:
    """Whether layer `index` uses experts, under DeepSeek's config keys."""
    config.require(moe_layer_freq=1)
    count, dense = config.size("num_hidden_layers"), config.size("first_k_dense_replace", least=0)
    usual = ["dense" if layer < dense else "sparse" for layer in range(count)]
    if (kind := config.one_each("mlp_layer_types", count, usual)[index]) not in ("dense", "sparse"):
        config.refuse("mlp_layer_types")
    return bool(kind == "sparse")


def read_qwen_experts(
    config: Settings, weights: Weights, sizes: Sizes, *, renormalise: bool
) -> WithSharedExpert:
    """Read Qwen's softmax experts, and its shared expert with a gate."""
    routed = read_expert_sizes(config, inner="moe_intermediate_size")
    shared = replace(sizes, inner=config.size("shared_expert_intermediate_size"))
    return WithSharedExpert(
        routed=Experts.read(weights, routed, "silu", renormalise=renormalise),
        shared=Mlp.read(weights.under("shared_expert"), shared, "silu"),
        gate=weights.linear({"shared_expert_gate": 1}, sizes.hidden, never_quantize=True),
    )


def read_deepseek_experts(
    config: Settings, weights: Weights, sizes: Sizes, activation: Activation
) -> Sublayer:
    """Read DeepSeek's sigmoid experts, and any shared ones."""
    config.require(scoring_func="sigmoid", topk_method="noaux_tc")
    routed = read_expert_sizes(config, inner="moe_intermediate_size")
    experts = Experts.read(weights, routed, activation, renormalise=True)
    bias = weights.floats("gate.e_score_correction_bias", routed.count)
    experts = replace(
        experts, mixture=with_deepseek_routing(experts.mixture, config, weights, bias)
    )
    if not (shared := config.size("n_shared_experts", least=0)):
        return experts
    sizes = replace(sizes, inner=shared * routed.inner)
    return WithSharedExpert(
        routed=experts, shared=Mlp.read(weights.under("shared_experts"), sizes, activation)
    )


def with_deepseek_routing(
    mixture: Mixture, config: Settings, weights: Weights, bias: Array, **others: Any
) -> Mixture:
    """A mixture that weighs by sigmoids, and chooses by those plus a bias, in the best groups."""
    count, config = mixture.up.spec.experts, config.with_defaults(n_group=1, topk_group=1)
    groups = config.divisor("n_group", count) if config.get("n_group") else 1
    top_groups = checks.integer(
        "topk_group in config.json", config.size("topk_group", 1), 1, groups
    )
    if top_groups < groups and (count < 2 * groups or count // groups * top_groups < mixture.top_k):
        config.refuse("n_group", "; it leaves too few experts in a group")
    usual = replace(
        mixture,
        weighting="sigmoid",
        bias=weights.vector(bias),
        renormalise=config.flag("norm_topk_prob", True),
        sum_eps=1e-20,
        scales=weights.vector(np.full(count, config.number("routed_scaling_factor", 1.0))),
        groups=groups,
        top_groups=top_groups,
    )
    return replace(usual, **others)


def read_expert_sizes(
    config: Settings, inner: str, top_k: str = "num_experts_per_tok"
) -> ExpertSizes:
    """Read the experts' sizes.

    `inner` and `top_k` are config keys. The count has three possible keys.
    """
    count = config.size(
        "num_local_experts", config.get("num_experts", config.get("n_routed_experts"))
    )
    return ExpertSizes(
        count=count,
        top_k=checks.integer(f"{top_k} in config.json", config.size(top_k), 1, count),
        hidden=config.size("hidden_size"),
        inner=config.size(inner),
    )


def read_router(weights: Weights, module: str, sizes: ExpertSizes, bias: bool = False) -> Matrix:
    outputs = {module: sizes.count}
    return weights.linear(outputs, sizes.hidden, bias=bias, float32_out=True, never_quantize=True)


def read_mixture(
    weights: Weights, sizes: ExpertSizes, activation: Activation, renormalise: bool
) -> Mixture:
    up = (sizes.count, 2 * sizes.inner, sizes.hidden)
    down = (sizes.count, sizes.hidden, sizes.inner)
    return Mixture(
        up=_read_stack(weights, "gate_up_proj", up, ["gate_proj", "up_proj"], activation),
        down=_read_stack(weights, "down_proj", down, ["down_proj"], None),
        top_k=sizes.top_k,
        renormalise=renormalise,
    )


def _read_stack(
    weights: Weights,
    name: str,
    shape: tuple[int, int, int],
    modules: list[str],
    activation: Activation | None,
) -> Matrix:
    """Read one matrix of all experts. Qwen3-VL stores each expert's transposed."""
    count, outputs, inputs = shape
    if outputs != inputs and weights.has_shape(name, count, inputs, outputs):
        turned = count, inputs, outputs
        return weights.experts(name, turned, rearrange=lambda x: x.T, activation=activation)
    return weights.experts(name, shape, modules, activation=activation)
