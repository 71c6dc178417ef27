"""Multi-token prediction: the draft head that a checkpoint ships, which is one more layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from ..backends.ops import Ops
from ..backends.specs import Matrix, Norm, Tensor
from ..weights.reader import Weights
from .draft_head import DraftHead
from .model import Layer
from .taps import Taps

# Where a head lies under Qwen's names. The head of a GGUF file gets these names too.
QWEN_MODULES = ("mtp", "model.mtp")


def under_qwen_names(weights: Weights) -> Weights | None:
    """The head's weights, if they are stored under Qwen's names."""
    heads = map(weights.under, QWEN_MODULES)
    return next((x for x in heads if x.has("pre_fc_norm_hidden.weight")), None)


def is_stored(weights: Weights, layers: int) -> bool:
    """Whether the checkpoint of a model with this many layers holds a head."""
    others = (f"model.layers.{layers}", "model.mtp.0")
    return bool(under_qwen_names(weights)) or any(weights.has(f"{x}.hnorm.weight") for x in others)


@dataclass(frozen=True, kw_only=True)
class Merge:
    """Makes the layer's input from the token's embedding and each stream of the previous state."""

    embedding_norm: Norm
    state_norm: Norm  # it has a group for each stream
    # One matrix for the embedding and a stream side by side, or a matrix for each of the two.
    matrices: tuple[Matrix, ...]

    def __call__(self, ops: Ops, embedded: Tensor, previous: Tensor) -> Tensor:
        token, state = ops.norm(embedded, self.embedding_norm), ops.norm(previous, self.state_norm)
        width, first = self.embedding_norm.width, self.matrices[0]
        streams = [ops.columns(state, x, x + width) for x in range(0, self.state_norm.width, width)]
        if len(self.matrices) == 1:
            merged = [ops.linear(ops.join(token, stream), first) for stream in streams]
        else:
            token = ops.linear(token, first)
            merged = [ops.linear(stream, self.matrices[1], token) for stream in streams]
        return ops.join(*merged) if len(merged) > 1 else merged[0]


@dataclass(kw_only=True, eq=False)
class Mtp(DraftHead):
    """A head whose state is like the target's hidden rows, after the final norm."""

    merge: Merge
    layer: Layer
    norm: Norm

    def __post_init__(self) -> None:
        self.taps = Taps(last="hidden")
        self.width = self.tapped_width = self.norm.width

    def advance(self, ops: Ops, embedded: Tensor, previous: Tensor) -> Tensor:
        return ops.norm(self.layer(ops, self.merge(ops, embedded, previous)), self.norm)

    @classmethod
    def read(
        cls,
        weights: Weights,
        layers: int,
        read_norm: Callable[[Weights, str], Norm],
        read_layer: Callable[[Weights], Layer],
    ) -> Self:
        """Read a head under Qwen's names, or as DeepSeek stores it, after the model's `layers`."""
        if own := under_qwen_names(weights):
            names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
            matrix, layer = "fc", own.under("layers.0")
        else:
            own = layer = weights.under(f"model.layers.{layers}")
            names, matrix = ("enorm", "hnorm", "shared_head.norm"), "eh_proj"
        embedding_norm, state_norm, norm = (read_norm(own, name) for name in names)
        matrices = (own.linear({matrix: norm.width}, 2 * norm.width),)
        merge = Merge(embedding_norm=embedding_norm, state_norm=state_norm, matrices=matrices)
        return cls(merge=merge, layer=read_layer(layer), norm=norm)


@dataclass(kw_only=True, eq=False)
class StreamsMtp(DraftHead):
    """A head whose state is like the residual streams that leave the target's last layer."""

    merge: Merge
    layer: Layer
    ending: Layer  # from the streams to the hidden rows

    def __post_init__(self) -> None:
        self.taps = Taps(last="output")
        self.width = self.tapped_width = self.merge.state_norm.width

    def advance(self, ops: Ops, embedded: Tensor, previous: Tensor) -> Tensor:
        return self.layer(ops, self.merge(ops, embedded, previous))

    def finish(self, ops: Ops, state: Tensor) -> Tensor:
        return self.ending(ops, state)
