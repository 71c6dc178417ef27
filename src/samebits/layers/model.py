"""What every model is: a prelude, a core that runs once for each loop, and a coda."""

from abc import ABC, abstractmethod
from collections import abc
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, runtime_checkable

from ..backends.ops import Ops
from ..backends.specs import Array, Matrix, Norm, Tensor
from ..weights.reader import Weights
from .classifier import Classifier, read_labels

Layer: TypeAlias = Callable[[Ops, Any], Any]  # it maps a tensor, or a tuple of them, to the next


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

    A row's state is a tuple of tensors. The core returns its leading parts, and the others stay.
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
    has_two_way_prompt = False  # whether the rows of a prompt all see each other
    has_two_way_images = False  # whether the rows of an image all see each other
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
    def core(self, ops: Ops, *state: Tensor) -> tuple[Tensor, ...]: ...

    @abstractmethod
    def coda(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        """The hidden rows that the head reads. The engine drops unwanted rows as soon as it can."""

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

    def core(self, ops: Ops, *state: Tensor) -> tuple[Tensor, ...]:
        return (run_layers(ops, self.layers[:-1], state[0]),)

    def coda(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        return (self.finish(ops, run_layers(ops, self.layers[-1:], state[0])),)

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        """The hidden rows that the last layer's output stands for."""
        return ops.norm(x, self.norm)


class LoopedDecoder(Decoder):
    """A decoder that runs all its layers and its final norm in every loop."""

    looped = True

    def core(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        return (ops.norm(run_layers(ops, self.layers, state[0]), self.norm),)

    def coda(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        return (state[0],)


class Tower(ABC):
    """An image encoder. A square of `merge` by `merge` patches becomes one token."""

    hidden: int
    merge: int
    taps: abc.Sequence[int] = ()  # the inner layers whose outputs reach the text model too
    patches: Matrix
    layers: abc.Sequence[Layer]
    norm: Norm

    @abstractmethod
    def position_rows(self, coordinates: Array) -> Array:
        """The position embedding of the patch at each [row, column] of a tile.

        The host computes it.
        """

    def body(self, ops: Ops, patches: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        """The normed output of the last layer, and then the outputs of the tapped layers."""
        x, tapped = ops.linear(patches, self.patches, residual=positions), []
        for index, layer in enumerate(self.layers):
            x = layer(ops, x)
            tapped += [x] * (index in self.taps)
        return ops.norm(x, self.norm), *tapped

    @abstractmethod
    def project(self, ops: Ops, *squares: Tensor) -> tuple[Tensor, ...]:
        """Project each of the body's results to the text model's width.

        An input row is a square of patches, side by side. The results replace the prelude's.
        """


def run_layers(ops: Ops, layers: abc.Sequence[Layer], x: Tensor) -> Tensor:
    for layer in layers:
        x = ops.run_layer(layer, x) if isinstance(ops, RunsLayers) else layer(ops, x)
    return x
