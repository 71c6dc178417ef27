"""The head of a classifier, a reranker or a reward model."""

from dataclasses import dataclass

from ..backends.ops import Ops
from ..backends.specs import Matrix, Tensor
from ..checkpoints.config.pooling import Rows
from ..weights.reader import Weights
from .dense import Dense


@dataclass(frozen=True, kw_only=True)
class Classifier:
    out: Matrix
    dense: Dense | None = None  # comes before `out`
    rows: Rows | None = None  # what it reads; by default an encoder's first row, or else the last

    def __call__(self, ops: Ops, x: Tensor) -> tuple[Tensor]:
        return (ops.linear(self.dense(ops, x) if self.dense else x, self.out),)


def read_labels(weights: Weights, module: str, labels: int, hidden: int) -> Matrix:
    bias = weights.has(f"{module}.bias")
    return weights.linear(
        {module: labels}, hidden, bias=bias, float32_out=True, never_quantize=True
    )


def read_token_classifier(
    weights: Weights, embedding: Matrix, tied: bool, tokens: list[int]
) -> Classifier:
    """A classifier whose logits are those that the language model gives these tokens."""
    is_tied = tied and not weights.has("lm_head.weight")
    name = "model.embed_tokens.weight" if is_tied else "lm_head.weight"
    shape = (embedding.spec.outputs, embedding.spec.inputs)
    out = weights.unquantised().rearranged(name, shape, lambda x: x[tokens], float32_out=True)
    return Classifier(out=out)
