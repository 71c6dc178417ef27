"""A stage as a list of operations, which can be cut into segments and sent to other processes."""

import itertools
from collections import abc, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ..ops import Ops
from ..shapes import ShapeOps, StageFunction, StageTrace, TensorShape
from ..specs import MatrixSpec, Mixture, Tensor


@dataclass(frozen=True, eq=False)
class Value:
    shape: TensorShape


class Node(NamedTuple):
    name: str  # of the operation
    given: tuple[Any, ...]
    named: dict[str, Any]
    result: Value

    @property
    def arguments(self) -> tuple[Any, ...]:
        return *self.given, *self.named.values()

    @property
    def matrices(self) -> Iterator[Any]:
        for x in self.arguments:
            if isinstance(x, Mixture):
                yield from (x.up, x.down)
            elif isinstance(getattr(x, "spec", None), MatrixSpec):
                yield x

    def run(self, ops: Any, tensor_of: Callable[[Value], Tensor]) -> Tensor:
        def resolved(x: Any) -> Any:
            return tensor_of(x) if isinstance(x, Value) else x

        named = {name: resolved(x) for name, x in self.named.items()}
        return getattr(ops, self.name)(*map(resolved, self.given), **named)


class Noting:
    """An `Ops` that notes each operation as a node."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._shapes = ShapeOps(StageTrace(function=tuple, inputs=()), defaultdict(int))

    def __getattr__(self, name: str) -> Callable[..., Value]:
        getattr(self._shapes, name)
        return partial(self._note, name)

    def _note(self, name: str, *given: Any, **named: Any) -> Value:
        node = Node(name, given, named, Value(TensorShape(0)))
        result = Value(node.run(self._shapes, lambda x: x.shape))
        self.nodes.append(node._replace(result=result))
        return result


@dataclass(frozen=True)
class Graph:
    """Nodes in the order in which they run. A graph can be called as a stage's function."""

    inputs: abc.Sequence[Value]
    nodes: abc.Sequence[Node]
    outputs: abc.Sequence[Value]

    @classmethod
    def of(cls, function: StageFunction, shapes: abc.Sequence[TensorShape]) -> "Graph":
        noting, inputs = Noting(), list(map(Value, shapes))
        return cls(inputs, noting.nodes, function(noting, *inputs))

    def __call__(self, ops: Ops, *inputs: Tensor) -> tuple[Tensor, ...]:
        tensors = dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            tensors[node.result] = node.run(ops, tensors.__getitem__)
        return tuple(tensors[x] for x in self.outputs)

    def trace(self) -> StageTrace:
        """A trace of these nodes alone, which shows the layers that they cache."""
        trace = StageTrace(function=self, inputs=tuple(x.shape for x in self.inputs))
        ops: Any = ShapeOps(trace, defaultdict(int))
        trace.outputs = self(ops, *trace.inputs)
        return trace

    def cut(self, homes: abc.Sequence[int]) -> "list[tuple[int, Graph]]":
        """A segment for each run of nodes that have one home.

        A segment takes the values that it does not make, and returns those that are used later.
        """
        segments, needed = [], set(self.outputs)
        runs = itertools.groupby(zip(homes, self.nodes, strict=True), key=lambda x: x[0])
        for home, nodes in reversed([(home, [x for _, x in run]) for home, run in runs]):
            made = dict.fromkeys(node.result for node in nodes)
            used = (x for node in nodes for x in node.arguments if isinstance(x, Value))
            inputs = [x for x in dict.fromkeys(used) if x not in made]
            segments.append((home, Graph(inputs, nodes, [x for x in made if x in needed])))
            needed.update(inputs)
        return segments[::-1]
