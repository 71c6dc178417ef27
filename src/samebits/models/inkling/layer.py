"""Inkling's layer. Each sublayer reads a softmax mix of the sums of earlier blocks of layers."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from ...backends.ops import Ops
from ...backends.specs import CappedSwiglu, Groupwise, Matrix, Mixture, Norm, Tensor, Vector
from ...checkpoints.config.settings import Settings
from ...layers.experts import Experts, read_expert_sizes, read_router, with_deepseek_routing
from ...util.integers import ceil_div
from ...weights.reader import Weights
from .attention import InklingAttention, LogScale, ShortConvolution, is_sliding

SOFTMAX = Groupwise(kind="softmax")


class State(NamedTuple):
    partial: Tensor  # the sum of the current block's sublayers so far
    blocks: Tensor  # the normed sums of the closed blocks, side by side; None before the first


class Messages(NamedTuple):
    sources: Tensor  # the previous pass's normed blocks
    count: int  # type: ignore[assignment]
    has_run: Tensor  # one column, which is 0 in the first pass and 1 in the others


@dataclass(frozen=True, kw_only=True)
class Context:
    """What all the layers share."""

    hidden: int
    eps: float
    block: int  # layers in a block
    block_norm: Norm
    gate_norm: Norm
    log_scale: LogScale

    @classmethod
    def read(cls, config: Settings, weights: Weights) -> Self:
        hidden, eps = config.size("hidden_size"), config.number("rms_norm_eps", 1e-6)
        return cls(
            hidden=hidden,
            eps=eps,
            block=config.size("n_layers_per_attn_res_block", 6),
            block_norm=weights.plain_norm(hidden, 1e-6),
            gate_norm=weights.plain_norm(2 * hidden, eps, groups=2),
            log_scale=LogScale(
                config.size("log_scaling_n_floor", 8192), config.number("log_scaling_alpha", 0.1)
            ),
        )

    def query(self, weights: Weights, values: Any) -> Vector:
        return weights.vector(values / math.sqrt(self.hidden))

    def blocks_before(self, index: int) -> int:
        return ceil_div(index, self.block)

    def stack(self, ops: Ops, blocks: Tensor, x: Tensor) -> Tensor:
        normed = ops.norm(x, self.block_norm)
        return normed if blocks is None else ops.join(blocks, normed)

    def mix(self, ops: Ops, stack: Tensor, count: int, query: Vector) -> Tensor:
        scores = ops.groupwise(stack, Groupwise(kind="dot", groups=count, constant=query))
        return ops.blend(ops.groupwise(scores, SOFTMAX), stack, count)


@dataclass(frozen=True, kw_only=True)
class MessageGate:
    """Lets a message from the previous pass into an input, and lets it forget part of the input."""

    query: Vector
    down: Matrix
    forget_and_gain: Matrix

    def __call__(self, ops: Ops, context: Context, x: Tensor, messages: Messages) -> Tensor:
        message = context.mix(ops, messages.sources, messages.count, self.query)
        both, hidden = ops.join(x, message), context.hidden
        low_rank = ops.linear(ops.norm(both, context.gate_norm), self.down)
        low_rank = ops.pointwise("multiply", low_rank, messages.has_run)
        gates = ops.pointwise("softcap", ops.linear(low_rank, self.forget_and_gain))
        gated = ops.pointwise("multiply", both, gates)
        forgotten = ops.pointwise("scale", ops.columns(gated, 0, hidden), constant=-1.0)
        kept = ops.pointwise("add", x, forgotten)
        return ops.pointwise("add", kept, ops.columns(gated, hidden, 2 * hidden))


@dataclass(frozen=True, kw_only=True)
class InklingLayer:
    context: Context
    index: int
    # For the inputs of the query, the key and the value: one for all three, or one for each.
    attention_queries: list[Vector]
    attention_norms: list[Norm]
    attention: InklingAttention
    after_attention: ShortConvolution
    mlp_query: Vector
    mlp_norm: Norm
    mlp: Experts
    after_mlp: ShortConvolution
    gates: list[MessageGate]  # in a looped layer: for those three inputs, and for the MLP's
    messages: Messages | None = None

    def with_messages(self, messages: Messages) -> Self:
        return replace(self, messages=messages)

    def __call__(self, ops: Ops, state: State) -> State:
        (partial, blocks), context = state, self.context
        stack, count = context.stack(ops, blocks, partial), context.blocks_before(self.index) + 1
        mixes = [context.mix(ops, stack, count, query) for query in self.attention_queries]
        inputs = mixes or [partial]
        inputs = [self._gated(ops, inputs[nth % len(inputs)], nth) for nth in range(3)]
        normed = [
            ops.norm(x, self.attention_norms[nth % len(self.attention_norms)])
            for nth, x in enumerate(inputs)
        ]
        x = self.after_attention(ops, self.attention(ops, *normed))
        if self.index % context.block:
            partial = ops.pointwise("add", partial, x)
        else:
            partial, blocks, count = x, stack, count + 1
        x = context.mix(ops, context.stack(ops, blocks, partial), count, self.mlp_query)
        x = self.mlp(ops, ops.norm(self._gated(ops, x, 3), self.mlp_norm))
        return State(ops.pointwise("add", partial, self.after_mlp(ops, x)), blocks)

    def _gated(self, ops: Ops, x: Tensor, nth: int) -> Tensor:
        return self.gates[nth](ops, self.context, x, self.messages) if self.messages else x

    @classmethod
    def read(
        cls, config: Settings, model: Weights, context: Context, index: int, looped: range
    ) -> Self:
        weights, hidden = model.under(f"layers.{index}"), context.hidden
        slides = is_sliding(config, index)
        norms = ["attn_norm"] if slides else [f"{x}_input_norm" for x in "qkv"]
        shape, queries = (hidden,) if slides else (3, hidden), []
        if index:
            queries = list(
                model.floats(f"attn_res.attn_queries.{index - 1}", *shape).reshape(-1, hidden)
            )
        return cls(
            context=context,
            index=index,
            attention_queries=[context.query(weights, query) for query in queries],
            attention_norms=[weights.norm(name, hidden, context.eps) for name in norms],
            attention=InklingAttention.read(
                config, weights.under("attn"), slides, context.log_scale
            ),
            after_attention=ShortConvolution.read(config, weights.under("attn_sconv"), hidden),
            mlp_query=context.query(weights, model.floats(f"attn_res.mlp_queries.{index}", hidden)),
            mlp_norm=weights.norm("mlp_norm", hidden, context.eps),
            mlp=_read_experts(config, weights.under("mlp")),
            after_mlp=ShortConvolution.read(config, weights.under("mlp_sconv"), hidden),
            gates=_read_gates(config, model, context, index, looped) if index in looped else [],
        )


def _read_gates(
    config: Settings, model: Weights, context: Context, index: int, looped: range
) -> list[MessageGate]:
    hidden, rank = context.hidden, config.size("loop_gate_rank")

    def pair_of(name: str) -> Any:
        pairs = model.floats(f"middle_cycle_cross_pass_{name}", 2 * len(looped), hidden)
        return pairs.reshape(-1, 2, hidden)[looped.index(index)]

    query, mlp = pair_of("queries")
    key, value = pair_of("kv_queries")
    gates = []
    for name, values in {"attn": query, "k": key, "v": value, "mlp": mlp}.items():
        weights = model.under(f"layers.{index}.controllers.{name}").unquantised()
        both = dict.fromkeys(("forget_weight", "gain_weight"), hidden)
        gates.append(
            MessageGate(
                query=context.query(weights, values),
                down=weights.linear({"down_weight": rank}, 2 * hidden, suffix=""),
                forget_and_gain=weights.linear(both, rank, suffix=""),
            )
        )
    return gates


def _read_experts(config: Settings, weights: Weights) -> Experts:
    """Read the experts, whose gates and multipliers alternate."""
    sizes, each = read_expert_sizes(config, "moe_intermediate_size"), weights.under("experts")
    count, hidden, inner = sizes.count, sizes.hidden, sizes.inner
    caps = config.number("mlp_gate_softcap", 4.0), config.number("mlp_up_softcap", 25.0)
    mixture = Mixture(
        up=each.experts(
            "w13_weight",
            (count, 2 * inner, hidden),
            rearrange=lambda x: x.reshape(inner, 2, hidden).swapaxes(0, 1).reshape(-1, hidden),
            activation=CappedSwiglu(*caps),
        ),
        down=each.experts("w2_weight", (count, hidden, inner)),
        top_k=sizes.top_k,
        renormalise=True,
    )
    mixture = with_deepseek_routing(mixture, config, weights, weights.floats("gate.bias", count))
    return Experts(router=read_router(weights, "gate", sizes), mixture=mixture)
