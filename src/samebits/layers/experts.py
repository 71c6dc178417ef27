"""A mixture of experts, in the place of an MLP."""

from dataclasses import dataclass
from typing import Self

from ..backends.ops import Activation, Matrix, Mixture, Ops, Tensor
from ..checkpoints.config.settings import Settings
from ..util import checks
from ..weights.reader import Weights
from .model import Sublayer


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
    routed: Experts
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


def read_expert_sizes(
    config: Settings, inner: str, top_k: str = "num_experts_per_tok"
) -> ExpertSizes:
    """Read the experts' sizes.

    `inner` and `top_k` are config keys. The count has two possible keys.
    """
    count = config.size("num_local_experts", config.get("num_experts"))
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
    up, down = (
        (sizes.count, 2 * sizes.inner, sizes.hidden),
        (sizes.count, sizes.hidden, sizes.inner),
    )
    return Mixture(
        up=weights.experts("gate_up_proj", up, ["gate_proj", "up_proj"], activation=activation),
        down=weights.experts("down_proj", down, ["down_proj"]),
        top_k=sizes.top_k,
        renormalise=renormalise,
    )
