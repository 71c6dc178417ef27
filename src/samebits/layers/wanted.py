"""Drops the rows that nobody reads from a model's coda, without any code in the family."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..backends.ops import POSITIONAL, Ops
from ..backends.shapes import StageFunction, TensorShape, trace_stage
from ..backends.specs import Tensor


class WantedRows:
    """An `Ops` that keeps only the wanted rows after the last operation that needs them all."""

    def __init__(self, ops: Ops, inputs: tuple[Tensor, ...], positional: int) -> None:
        """`positional` is how many operations that need all rows will be called."""
        self._ops, self._positional = ops, positional
        # By id: each tensor that has all rows, and its wanted rows once they are taken.
        self._whole = {id(x): x for x in inputs}
        self._taken: dict[int, Tensor] = {}

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        return partial(self._call, name, getattr(self._ops, name))

    def narrowed(self, argument: Any) -> Any:
        if (key := id(argument)) in self._whole and key not in self._taken:
            self._taken[key] = self._ops.take(argument)
        return self._taken.get(key, argument)

    def _call(
        self, name: str, operation: Callable[..., Tensor], *given: Any, **named: Any
    ) -> Tensor:
        if not self._positional and name not in ("embed", "from_host"):
            narrowed = {key: self.narrowed(x) for key, x in named.items()}
            return operation(*map(self.narrowed, given), **narrowed)
        self._positional -= name in POSITIONAL
        result = operation(*given, **named)
        self._whole[id(result)] = result
        return result


def for_wanted_rows(function: StageFunction, *inputs: TensorShape, **context: Any) -> StageFunction:
    """The stage that returns only the wanted rows of a function's results.

    A dry trace finds how far all rows must go. `context` has further arguments of `trace_stage`.
    """

    positional = trace_stage(function, *inputs, **context).positional

    def stage(ops: Ops, *state: Tensor) -> tuple[Tensor, ...]:
        wanted = WantedRows(ops, state, positional)
        return tuple(map(wanted.narrowed, function(wanted, *state)))

    return stage
