"""The feed-forward part of a layer."""

from dataclasses import dataclass
from typing import Self

from ..backends.ops import Ops
from ..backends.specs import Activation, Matrix, Tensor
from ..checkpoints.config.settings import Settings
from ..weights.reader import Weights
from .sizes import Sizes

ACTIVATIONS: dict[str, Activation] = {  # keyed by transformers' names
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True, kw_only=True)
class Mlp:
    up: Matrix  # its spec has the activation, and says whether it is gated
    down: Matrix

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.linear(ops.linear(x, self.up), self.down, residual)

    @classmethod
    def read(
        cls, weights: Weights, sizes: Sizes, activation: Activation, *, bias: bool = False
    ) -> Self:
        """Read a gated MLP from tensors with transformers' usual names."""
        halves = {"gate_proj": sizes.inner, "up_proj": sizes.inner}
        return cls(
            up=weights.linear(halves, sizes.hidden, bias=bias, activation=activation, gated=True),
            down=weights.linear({"down_proj": sizes.hidden}, sizes.inner, bias=bias),
        )

    @classmethod
    def read_ungated(
        cls, weights: Weights, up: str, down: str, sizes: Sizes, activation: Activation
    ) -> Self:
        """Read an ungated MLP with biases."""
        return cls(
            up=weights.linear({up: sizes.inner}, sizes.hidden, bias=True, activation=activation),
            down=weights.linear({down: sizes.hidden}, sizes.inner, bias=True),
        )


def read_activation(config: Settings, key: str, default: str) -> Activation:
    if (name := str(config.get(key, default))) not in ACTIVATIONS:
        config.refuse(key, f"; these are: {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]
