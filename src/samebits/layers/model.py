"""What every model is: a prelude, a core that runs once for each loop, and a coda."""

from abc import ABC, abstractmethod
from collections import abc
from collections.abc import Callable
from typing import Protocol, TypeAlias, runtime_checkable

from ..backends.ops import Array, Matrix, Norm, Ops, Tensor
from ..weights.reader import Weights
from .classifier import Classifier, read_labels
from .wanted import WantedRows

Layer: TypeAlias = Callable[[Ops, Tensor], Tensor]


class Sublayer(Protocol):
    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor: ...


@runtime_checkable
class RunsLayers(Protocol):
    """An `Ops` that is told where each layer begins and ends.

    A trainer uses that to recompute layers.
    """

    def run_layer(self, layer: Layer, x: Tensor) -> Tensor: ...


class Model(ABC):
    """A model as stages: prelude, core, coda and head.

    A row's state is a tuple of tensors, and the core replaces only the first.
    """

    embedding: Matrix
    embedding_scale = 1.0
    unembedding: Matrix | None = None  # None for a model that cannot generate
    classifier: Classifier | None = None
    # A head that reads the pooled row: a projection, or a classifier of the mean.
    pooled_head: Callable[[Ops, Tensor], tuple[Tensor]] | None = None
    pooled_width = 0  # of that head's input
    tower: "Tower | None" = None
    max_len: int
    logit_cap: float | None = None
    extra_eos: tuple[str, ...] = ()  # tokens that end a turn, though no config says so

    causal = True
    overflows_float16 = False  # whether released weights give activations past 65,504
    looped = False
    default_loops = 1
    exit_gate: Matrix | None = None

    def read_classifier(self, weights: Weights, labels: int, per_token: bool) -> Classifier:
        module = "classifier" if weights.has("classifier.weight") else "score"
        out = read_labels(weights, module, labels, self.embedding.spec.inputs)
        return Classifier(out=out, rows="all" if per_token else None)

    def initial_state(self, positions: Array, noise: bool) -> tuple[Array, ...]:
        """The parts of the state that the host makes. They come before the prelude's parts."""
        return ()

    def prelude(self, ops: Ops) -> tuple[Tensor, ...]:
        return (ops.embed(self.embedding, self.embedding_scale),)

    @abstractmethod
    def core(self, ops: Ops, *state: Tensor) -> tuple[Tensor]: ...

    @abstractmethod
    def coda(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        """The hidden rows that the head reads, for the wanted rows only."""

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor]:
        assert self.unembedding
        logits = ops.linear(x, self.unembedding)
        if self.logit_cap:
            logits = ops.pointwise("softcap", logits, constant=self.logit_cap)
        return (logits,)

    def exit_logit(self, ops: Ops, x: Tensor) -> tuple[Tensor]:
        """The logit of the probability that a row exits after this loop."""
        assert self.exit_gate
        return (ops.linear(x, self.exit_gate),)


class Decoder(Model):
    """A model that runs the embedding, each layer once, a final norm and the head."""

    layers: abc.Sequence[Layer]
    norm: Norm

    def core(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        return (run_layers(ops, self.layers[:-1], state[0]),)

    def coda(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        return (ops.norm(run_last_layers(ops, self.layers[-1:], state[0]), self.norm),)


class LoopedDecoder(Decoder):
    """A decoder that runs all its layers and its final norm in every loop."""

    looped = True

    def core(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        return (ops.norm(run_layers(ops, self.layers, state[0]), self.norm),)

    def coda(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        return (ops.take(state[0]),)


class Tower(ABC):
    """An image encoder. A square of `merge` by `merge` patches becomes one token."""

    hidden: int
    merge: int
    patches: Matrix
    layers: abc.Sequence[Layer]
    norm: Norm

    @abstractmethod
    def position_rows(self, coordinates: Array) -> Array:
        """The position embedding of the patch at each [row, column] of a tile.

        The host computes it.
        """

    def body(self, ops: Ops, patches: Tensor, positions: Tensor) -> tuple[Tensor]:
        x = ops.linear(patches, self.patches, residual=positions)
        return (ops.norm(run_layers(ops, self.layers, x), self.norm),)

    @abstractmethod
    def project(self, ops: Ops, x: Tensor) -> tuple[Tensor]:
        """Project a square of patches, laid side by side, to one row of the text model's width."""


def run_layers(ops: Ops, layers: abc.Sequence[Layer], x: Tensor) -> Tensor:
    for layer in layers:
        x = ops.run_layer(layer, x) if isinstance(ops, RunsLayers) else layer(ops, x)
    return x


def run_last_layers(ops: Ops, layers: abc.Sequence[Layer], x: Tensor) -> Tensor:
    """Run the last layers, and return the wanted rows.

    Other rows run only as far as the cache needs.
    """
    x = run_layers(ops, layers[:-1], x)
    wanted = WantedRows(ops)
    return wanted.take(run_layers(wanted, layers[-1:], x))
