"""Taps: the rows inside a decoder that a draft head reads, taken without any code in the family."""

from typing import Any, Literal, NamedTuple

from ..backends.ops import Ops
from ..backends.specs import Tensor
from .model import Decoder, Layer, run_layers


class Taps(NamedTuple):
    inputs_of: tuple[int, ...] = ()  # layers whose inputs form one result, side by side
    # A further result: the last layer's output, or the hidden rows that the logits are made of.
    last: Literal["output", "hidden"] | None = None


class _NotingInputs:
    """An `Ops` that notes each layer's input."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self.inputs: list[Tensor] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def run_layer(self, layer: Layer, x: Tensor) -> Tensor:
        self.inputs.append(x)
        return layer(self._ops, x)


def tapped_core(model: Decoder, taps: Taps, ops: Ops, *state: Tensor) -> tuple[Tensor, Tensor]:
    """The core's result, and then the inputs of the tapped layers."""
    noting: Any = _NotingInputs(ops)
    [x] = model.core(noting, *state)
    inputs = [*noting.inputs, x]
    return x, ops.join(*(inputs[index] for index in taps.inputs_of))


def tapped_coda(model: Decoder, taps: Taps, ops: Ops, *state: Tensor) -> tuple[Tensor, Tensor]:
    """The wanted hidden rows, and then the last tap for all rows."""
    x = run_layers(ops, model.layers[-1:], state[0])
    if taps.last == "output":
        return model.finish(ops, ops.take(x)), x
    hidden = model.finish(ops, x)
    return ops.take(hidden), hidden
