"""A dry trace of a stage: it checks widths, and finds out what the stage needs and costs."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, get_args

from .batch import (
    LAST_SEEN,
    POSITIONS,
    STATE_BASE,
    STATE_IN,
    STATE_OUT,
    WANTED,
    CacheGroup,
    Column,
    Paging,
    host_rows,
    rotations,
)
from .entries import Entries, EntryAttention, Indexer, PositionPool
from .specs import (
    BY_TOKEN,
    Attention,
    Constant,
    Convolution,
    Groupwise,
    HostRows,
    Ids,
    Matrix,
    MatrixSpec,
    Mixture,
    Norm,
    OfTwo,
    Pointwise,
    Recurrence,
    Rotation,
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
    entry_index: dict[Entries, int] = field(default_factory=dict)  # likewise
    # Where each recurrent layer's state lies among this stage's, and the floats that all take.
    state_offsets: dict[Convolution | Recurrence, int] = field(default_factory=dict)
    state_size: int = 0
    positional: int = 0  # how many of its operations need all the rows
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

    def from_host(self, rows: HostRows) -> TensorShape:
        self._needs(host_rows(rows))
        return TensorShape(rows.width)

    def linear(
        self, x: TensorShape, weight: Matrix, residual: TensorShape | None = None
    ) -> TensorShape:
        spec = weight.spec
        out = self._product("linear", x, spec)
        _expect("the residual of linear", residual, None if spec.by_heads else residual and out)
        self._trace.row_cost += spec.experts * spec.outputs * spec.inputs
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
        expected = x if kind in get_args(OfTwo) else None
        if expected and y and y.width == 1:
            expected = TensorShape(1, x.wanted)
        _expect(f"the second input of {kind}", y, expected)
        return x

    def groupwise(self, x: TensorShape, rule: Groupwise) -> TensorShape:
        _expect_runs(rule.kind, x, rule.groups)
        if rule.kind == "sinkhorn":
            _expect("the input of sinkhorn", x, TensorShape(rule.groups**2, x.wanted))
        return TensorShape(rule.result_width(x.width), x.wanted)

    def blend(
        self, weights: TensorShape, x: TensorShape, parts: int, residual: TensorShape | None = None
    ) -> TensorShape:
        _expect_runs("blend", x, parts)
        sums = weights.width // parts
        _expect("the weights of blend", weights, TensorShape(parts * sums, x.wanted))
        out = TensorShape(x.width // parts * sums, x.wanted)
        _expect("the residual of blend", residual or out, out)
        return out

    def experts(
        self,
        x: TensorShape,
        logits: TensorShape,
        mixture: Mixture,
        residual: TensorShape | None = None,
        merits: TensorShape | None = None,
    ) -> TensorShape:
        _expect("the merits of experts", merits or logits, logits)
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

    def join(self, *parts: TensorShape, groups: int = 1) -> TensorShape:
        for part in parts:
            _expect_runs("join", part, groups)
            _expect("a part of join", part, TensorShape(part.width, parts[0].wanted))
        return TensorShape(sum(part.width for part in parts), parts[0].wanted)

    def rotate(self, x: TensorShape, rotation: Rotation) -> TensorShape:
        self._needs_all_rows(rotations(rotation.rope))
        _expect_runs("rotate", x, rotation.heads)
        if x.wanted or rotation.start + rotation.rope.dim > x.width // rotation.heads:
            raise TypeError("rotate needs all rows, and heads that hold the turned dimensions")
        return x

    def attend(
        self,
        q: TensorShape,
        k: TensorShape | None,
        v: TensorShape | None,
        layer: Attention,
        sinks: TensorShape | None = None,
        bias_weights: TensorShape | None = None,
    ) -> TensorShape:
        trace, group, basis = self._trace, CacheGroup.of(layer), layer.bias_basis
        angles = [rotations(layer.rope)] if layer.rope else []
        self._needs_all_rows(POSITIONS, *angles, *Paging.of(group))
        if layer.has_two_way_runs:
            self._needs(LAST_SEEN)
        _expect("the sinks of attend", sinks, sinks and TensorShape(layer.heads))
        weights = TensorShape(layer.heads * basis.functions) if basis else None
        _expect("the bias weights of attend", bias_weights, weights)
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

    def pool(self, x: TensorShape, layer: PositionPool) -> TensorShape:
        self._needs_all_rows(POSITIONS)
        self._caches("pool", x, layer.rows)
        return TensorShape(layer.width)

    def select(
        self, q: TensorShape, weights: TensorShape | None, keys: TensorShape, layer: Indexer
    ) -> TensorShape:
        self._needs_all_rows(POSITIONS)
        self._caches("select", keys, layer.keys)
        _expect("the query of select", q, TensorShape(layer.heads * layer.keys.width))
        _expect("the weights of select", weights, weights and TensorShape(layer.heads))
        self._trace.position_costs[None] += q.width // layer.keys.every
        return TensorShape(layer.top)

    def attend_to_entries(
        self,
        q: TensorShape,
        entries: TensorShape,
        layer: EntryAttention,
        selection: TensorShape | None = None,
        pooled: TensorShape | None = None,
    ) -> TensorShape:
        indexer, cost = layer.indexer, layer.heads * (layer.key_dim + layer.value_dim)
        self._needs_all_rows(POSITIONS)
        self._caches("attend_to_entries", entries, layer.entries)
        _expect("the query of attend_to_entries", q, TensorShape(layer.heads * layer.key_dim))
        _expect("the selection", selection, TensorShape(indexer.top) if indexer else None)
        limit = indexer.first_choosing if indexer else None
        if layer.pooled:
            self._caches("the pools of attend_to_entries", pooled, layer.pooled)
            self._trace.position_costs[limit] += cost // layer.pooled.every
        self._trace.position_costs[layer.entries.window or limit] += cost
        return TensorShape(layer.heads * layer.value_dim)

    def convolve(
        self, x: TensorShape, layer: Convolution, own_taps: TensorShape | None = None
    ) -> TensorShape:
        self._keeps_state(layer)
        if own_taps:
            _expect_runs("convolve", own_taps, layer.taps)
            _expect_runs("convolve", x, own_taps.width // layer.taps)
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
        each_key_dim = TensorShape(layer.heads * layer.key_dim)
        _expect("the steps of scan", steps, each_key_dim if layer.rates is None else each_head)
        if layer.rates is None and not (layer.delta_rule and layer.heads == layer.key_heads):
            raise TypeError(
                "a decay for each dimension needs the delta rule, and a key for each head"
            )
        _expect("the beta of scan", beta, each_head if layer.delta_rule else None)
        self._trace.row_cost += 4 * layer.state_size
        return v

    def take(self, x: TensorShape) -> TensorShape:
        self._needs(WANTED)
        _expect("the input of take", x, TensorShape(x.width))
        return TensorShape(x.width, wanted=True)

    def _caches(self, operation: str, x: TensorShape | None, entries: Entries) -> None:
        trace, group = self._trace, CacheGroup.of(entries)
        self._needs(*Paging.of(group))
        _expect(f"the entries of {operation}", x, TensorShape(entries.heads * entries.width))
        if entries in trace.entry_index:
            raise TypeError("a stage caches one layer's entries twice")
        trace.entry_index[entries] = trace.kv_layers[group]
        trace.kv_layers[group] += 1

    def _keeps_state(self, layer: Convolution | Recurrence) -> None:
        self._needs_all_rows(STATE_IN, STATE_OUT, STATE_BASE)
        if layer in self._trace.state_offsets:
            raise TypeError("a stage runs one recurrent layer twice")
        self._trace.state_offsets[layer] = self._trace.state_size
        self._trace.state_size += layer.state_size

    def _product(self, operation: str, x: TensorShape, spec: MatrixSpec) -> TensorShape:
        heads = spec.experts if spec.by_heads else 1
        _expect(f"the input of {operation}", x, TensorShape(heads * spec.inputs, x.wanted))
        return TensorShape(heads * spec.width, x.wanted)

    def _needs_all_rows(self, *columns: Column) -> None:
        """Note one operation that is in `POSITIONAL`."""
        self._needs(*columns)
        self._trace.positional += 1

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


def _expect_runs(operation: str, x: TensorShape, runs: int) -> None:
    if x.width % runs:
        raise TypeError(f"{operation} cannot cut a width of {x.width} into {runs} equal runs")


def _expect(what: str, found: TensorShape | None, expected: TensorShape | None) -> None:
    if found != expected:
        raise TypeError(f"{what} is {found}, where {expected} is needed")
