"""The head of a classifier, a reranker or a reward model."""

from dataclasses import dataclass

from ..backends.ops import Matrix, Ops, Tensor
from ..checkpoints.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Classifier:
    out: Matrix
    dense: Matrix | None = None  # with a tanh, before `out`
    per_token: bool = False  # otherwise it reads one row of a sequence

    def __call__(self, ops: Ops, x: Tensor) -> tuple[Tensor]:
        if self.dense:
            x = ops.pointwise("softcap", ops.linear(x, self.dense), constant=1.0)
        return (ops.linear(x, self.out),)


def read_labels(weights: Weights, module: str, labels: int, hidden: int) -> Matrix:
    bias = weights.has(f"{module}.bias")
    return weights.linear({module: labels}, hidden, bias=bias, float32_out=True, decides=True)
