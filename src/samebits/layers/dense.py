"""A linear layer with an activation, as classifiers and embedding models have after their body."""

from dataclasses import dataclass
from typing import Literal, Self

from ..backends.ops import Ops
from ..backends.specs import Activation, Matrix, Norm, Tensor
from ..checkpoints.config.dense_module import DenseModule
from ..weights.reader import Weights


@dataclass(frozen=True, kw_only=True)
class Dense:
    matrix: Matrix  # its spec has any activation but the tanh
    has_tanh: bool = False
    norm: Norm | None = None  # comes last

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        x = ops.linear(x, self.matrix)
        if self.has_tanh:
            x = ops.pointwise("softcap", x, constant=1.0)
        return ops.norm(x, self.norm) if self.norm else x

    @classmethod
    def read(
        cls,
        weights: Weights,
        module: str,
        shape: tuple[int, int],
        activation: Activation | Literal["tanh"] | None,
        bias: bool = True,
    ) -> Self:
        """Read the layer's weights. `shape` is [outputs, inputs]."""
        fused = None if activation == "tanh" else activation
        matrix = weights.linear({module: shape[0]}, shape[1], bias=bias, activation=fused)
        return cls(matrix=matrix, has_tanh=activation == "tanh")


@dataclass(frozen=True)
class Projection:
    """sentence-transformers' Dense modules, which follow the pooling."""

    layers: list[Dense]

    def __call__(self, ops: Ops, x: Tensor) -> tuple[Tensor]:
        for layer in self.layers:
            x = layer(ops, x)
        return (x,)

    @classmethod
    def read(cls, weights: Weights, modules: tuple[DenseModule, ...]) -> Self:
        plain = weights.unquantised()
        return cls([Dense.read(plain, x.name, x.shape, x.activation, x.bias) for x in modules])
