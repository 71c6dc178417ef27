"""A dry trace of a stage: it checks widths, and finds out what the stage needs and costs."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from .batch import (
    POSITIONS,
    STATE_IN,
    STATE_OUT,
    WANTED,
    CacheGroup,
    Column,
    Paging,
    rotations,
)
from .ops import (
    BY_TOKEN,
    Attention,
    Constant,
    Convolution,
    Ids,
    Matrix,
    MatrixSpec,
    Mixture,
    Norm,
    Pointwise,
    Recurrence,
    Tensor,
)

StageFunction: TypeAlias = Callable[..., tuple[Tensor, ...]]  # takes `Ops`, then its inputs


class TensorShape(NamedTuple):
    width: int
    wanted: bool = False  # whether it has only the wanted rows


@dataclass(kw_only=True)
class StageTrace:
    function: StageFunction
    inputs: tuple[TensorShape, ...]
    outputs: tuple[TensorShape, ...] = ()
    columns: list[Column] = field(default_factory=list)
    # How many KV layers each group has.
    kv_layers: Counter[CacheGroup] = field(default_factory=Counter)
    kv_index: dict[Attention, int] = field(default_factory=dict)  # counted from the stage's first
    # Where each recurrent layer's state lies in a slot, and the floats that this stage and the
    # earlier ones take there.
    state_offsets: dict[Convolution | Recurrence, int] = field(default_factory=dict)
    state_size: int = 0
    row_cost: int = 0  # multiply-adds of one row with weights and states
    # The part of those that is in experts, by the share of experts that a row chooses.
    expert_costs: Counter[float] = field(default_factory=Counter)
    # Multiply-adds in attention for each position that a row sees, by window.
    position_costs: Counter[int | None] = field(default_factory=Counter)

    @property
    def computes(self) -> bool:
        """Whether the stage is sure to launch a kernel."""
        return bool(self.columns or self.row_cost)


def trace_stage(
    function: StageFunction, *inputs: TensorShape, earlier: StageTrace | None = None
) -> StageTrace:
    """Trace a stage.

    A stage that caches nothing may read the keys and values of the `earlier` stage.
    """
    trace = StageTrace(function=function, inputs=inputs)
    trace.state_size = earlier.state_size if earlier else 0
    ops = ShapeOps(trace, earlier.kv_index if earlier else {})
    trace.outputs = function(ops, *inputs)
    if trace.kv_layers and any(
        x.kv_source not in trace.kv_index for x in trace.kv_index if x.kv_source
    ):
        raise TypeError("a stage that shares an earlier stage's keys and values can cache none")
    return trace


class ShapeOps:
    """`Ops` on shapes. It computes nothing, and fills in a trace."""

    def __init__(self, trace: StageTrace, earlier_kv_index: dict[Attention, int]) -> None:
        self._trace, self._earlier_kv_index = trace, earlier_kv_index

    def embed(self, table: Matrix, scale: float = 1.0, ids: Ids = BY_TOKEN) -> TensorShape:
        self._needs(Column(*ids))
        return TensorShape(table.spec.inputs)

    def linear(
        self, x: TensorShape, weight: Matrix, residual: TensorShape | None = None
    ) -> TensorShape:
        out = self._product("linear", x, weight.spec)
        _expect("the residual of linear", residual or out, out)
        self._trace.row_cost += weight.spec.outputs * weight.spec.inputs
        return out

    def norm(self, x: TensorShape, norm: Norm, residual: TensorShape | None = None) -> TensorShape:
        if norm.width % norm.groups or (norm.centred and norm.groups > 1):
            raise TypeError("the groups of a norm must divide its width, and cannot be centred")
        out = TensorShape(norm.width, x.wanted)
        _expect("the input of norm", x, out)
        _expect("the residual of norm", residual or out, out)
        return out

    def pointwise(
        self,
        kind: Pointwise,
        x: TensorShape,
        y: TensorShape | None = None,
        constant: Constant = 1.0,
    ) -> TensorShape:
        expected = None if kind in ("scale", "softcap") else x
        if expected and y and y.width == 1:
            expected = TensorShape(1, x.wanted)
        _expect(f"the second input of {kind}", y, expected)
        return x

    def experts(
        self,
        x: TensorShape,
        logits: TensorShape,
        mixture: Mixture,
        residual: TensorShape | None = None,
    ) -> TensorShape:
        up, down = mixture.up.spec, mixture.down.spec
        _expect("the logits of experts", logits, TensorShape(up.experts, x.wanted))
        out = self._product("experts", self._product("experts", x, up), down)
        _expect("the residual of experts", residual or out, out)
        cost = mixture.top_k * (up.outputs * up.inputs + down.outputs * down.inputs)
        self._trace.row_cost += cost
        self._trace.expert_costs[mixture.top_k / up.experts] += cost
        return out

    def columns(self, x: TensorShape, start: int, stop: int) -> TensorShape:
        if not 0 <= start < stop <= x.width:
            raise TypeError(f"columns {start} to {stop} are not within a width of {x.width}")
        return TensorShape(stop - start, x.wanted)

    def attend(
        self, q: TensorShape, k: TensorShape | None, v: TensorShape | None, layer: Attention
    ) -> TensorShape:
        trace, group = self._trace, CacheGroup.of(layer)
        angles = [rotations(layer.rope)] if layer.rope else []
        self._needs(POSITIONS, *angles, *Paging.of(group))
        out = TensorShape(layer.heads * layer.head_dim)
        cached = None if layer.kv_source else TensorShape(layer.kv_heads * layer.head_dim)
        _expect("the query of attend", q, out)
        _expect("the key of attend", k, cached)
        _expect("the value of attend", v, cached)
        _check_heads(layer)
        if layer in trace.kv_index:
            raise TypeError("a stage attends twice with one layer; put that layer in the core")
        if layer.kv_source:
            trace.kv_index[layer] = (self._earlier_kv_index | trace.kv_index)[layer.kv_source]
        elif not layer.causal:
            trace.kv_index[layer], trace.kv_layers[group] = 0, 1
        else:
            trace.kv_index[layer] = trace.kv_layers[group]
            trace.kv_layers[group] += 1
        trace.position_costs[layer.window] += 2 * out.width
        return out

    def convolve(self, x: TensorShape, layer: Convolution) -> TensorShape:
        self._keeps_state(layer)
        _expect("the input of convolve", x, TensorShape(layer.width))
        self._trace.row_cost += layer.taps * layer.width
        return x

    def scan(
        self,
        q: TensorShape,
        k: TensorShape,
        v: TensorShape,
        steps: TensorShape,
        beta: TensorShape | None,
        layer: Recurrence,
    ) -> TensorShape:
        self._keeps_state(layer)
        keys, each_head = TensorShape(layer.key_heads * layer.key_dim), TensorShape(layer.heads)
        _expect("the query of scan", q, keys)
        _expect("the key of scan", k, keys)
        _expect("the value of scan", v, TensorShape(layer.heads * layer.value_dim))
        _expect("the steps of scan", steps, each_head)
        _expect("the beta of scan", beta, each_head if layer.delta_rule else None)
        self._trace.row_cost += 4 * layer.state_size
        return v

    def take(self, x: TensorShape) -> TensorShape:
        self._needs(WANTED)
        _expect("the input of take", x, TensorShape(x.width))
        return TensorShape(x.width, wanted=True)

    def _keeps_state(self, layer: Convolution | Recurrence) -> None:
        self._needs(STATE_IN, STATE_OUT)
        if layer in self._trace.state_offsets:
            raise TypeError("a stage runs one recurrent layer twice")
        self._trace.state_offsets[layer] = self._trace.state_size
        self._trace.state_size += layer.state_size

    def _product(self, operation: str, x: TensorShape, spec: MatrixSpec) -> TensorShape:
        _expect(f"the input of {operation}", x, TensorShape(spec.inputs, x.wanted))
        return TensorShape(spec.width, x.wanted)

    def _needs(self, *columns: Column) -> None:
        self._trace.columns += [column for column in columns if column not in self._trace.columns]


def _check_heads(layer: Attention) -> None:
    for norm in filter(None, (layer.q_norm, layer.k_norm, layer.v_norm)):
        if norm.width != layer.head_dim or norm.centred or norm.bias is not None:
            raise TypeError(f"the norms of attend must be RMSNorms of width {layer.head_dim}")
    if layer.rope and layer.rope.dim > layer.head_dim:
        raise TypeError(f"the RoPE of attend must have a width of at most {layer.head_dim}")
    if layer.kv_source and not layer.causal:
        raise TypeError("only causal attention can share keys and values")
    if layer.kv_source and CacheGroup.of(layer.kv_source) != CacheGroup.of(layer):
        raise TypeError("a layer can share only keys and values of its own geometry and window")


def _expect(what: str, found: TensorShape | None, expected: TensorShape | None) -> None:
    if found != expected:
        raise TypeError(f"{what} is {found}, where {expected} is needed")
