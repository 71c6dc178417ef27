"""A dry trace of a stage: it checks widths, and finds out what the stage needs and costs."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from .batch import POSITIONS, TOKENS, WANTED, CacheGroup, Column, Paging, rotations
from .ops import Attention, Matrix, Norm, Tensor

StageFunction: TypeAlias = Callable[..., tuple[Tensor, ...]]  # takes `Ops`, then its inputs


class TensorShape(NamedTuple):
    width: int
    wanted: bool = False  # whether it has only the wanted rows


@dataclass(kw_only=True)
class StageTrace:
    function: StageFunction
    inputs: tuple[TensorShape, ...]
    outputs: tuple[TensorShape, ...] = ()
    operations: set[str] = field(default_factory=set)
    columns: list[Column] = field(default_factory=list)
    kv_layers: Counter[CacheGroup] = field(default_factory=Counter)  # how many each group has
    kv_index: dict[Attention, int] = field(default_factory=dict)  # counted from the stage's first
    row_cost: int = 0  # multiply-adds of one row in products with weights
    position_cost: int = 0  # and in attention, for each position that it sees


def trace_stage(function: StageFunction, *inputs: TensorShape) -> StageTrace:
    trace = StageTrace(function=function, inputs=inputs)
    trace.outputs = function(ShapeOps(trace), *inputs)
    return trace


class ShapeOps:
    """`Ops` on shapes. It computes nothing, and fills in a trace."""

    def __init__(self, trace: StageTrace) -> None:
        self._trace = trace

    def embed(self, table: Matrix, scale: float = 1.0) -> TensorShape:
        self._needs("embed", TOKENS)
        return TensorShape(table.spec.inputs)

    def linear(
        self, x: TensorShape, weight: Matrix, residual: TensorShape | None = None
    ) -> TensorShape:
        spec = weight.spec
        self._needs("linear")
        _expect("the input of linear", x, TensorShape(spec.inputs, x.wanted))
        out = TensorShape(spec.width, x.wanted)
        _expect("the residual of linear", residual or out, out)
        self._trace.row_cost += spec.outputs * spec.inputs
        return out

    def norm(self, x: TensorShape, norm: Norm, residual: TensorShape | None = None) -> TensorShape:
        self._needs("norm")
        out = TensorShape(norm.width, x.wanted)
        _expect("the input of norm", x, out)
        _expect("the residual of norm", residual or out, out)
        return out

    def columns(self, x: TensorShape, start: int, stop: int) -> TensorShape:
        self._needs("columns")
        if not 0 <= start < stop <= x.width:
            raise TypeError(f"columns {start} to {stop} are not within a width of {x.width}")
        return TensorShape(stop - start, x.wanted)

    def attend(
        self, q: TensorShape, k: TensorShape, v: TensorShape, layer: Attention
    ) -> TensorShape:
        trace, group = self._trace, CacheGroup.of(layer)
        self._needs("attend", POSITIONS, rotations(layer.rope), *Paging.of(group))
        out = TensorShape(layer.heads * layer.head_dim)
        _expect("the query of attend", q, out)
        _expect("the key of attend", k, TensorShape(layer.kv_heads * layer.head_dim))
        _expect("the value of attend", v, k)
        per_head = [layer.rope.dim, *(norm.width for norm in layer.qk_norm or ())]
        if set(per_head) != {layer.head_dim}:
            raise TypeError(f"RoPE and the norms of attend must have a width of {layer.head_dim}")
        if layer in trace.kv_index:
            raise TypeError("a stage attends twice with one layer; put that layer in the core")
        trace.kv_index[layer] = trace.kv_layers[group]
        trace.kv_layers[group] += 1
        trace.position_cost += 2 * out.width
        return out

    def take(self, x: TensorShape) -> TensorShape:
        self._needs("take", WANTED)
        _expect("the input of take", x, TensorShape(x.width))
        return TensorShape(x.width, wanted=True)

    def _needs(self, operation: str, *columns: Column) -> None:
        self._trace.operations.add(operation)
        self._trace.columns += [column for column in columns if column not in self._trace.columns]


def _expect(what: str, found: TensorShape, expected: TensorShape) -> None:
    if found != expected:
        raise TypeError(f"{what} is {found}, where {expected} is needed")
