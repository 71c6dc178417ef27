"""Dory: states of unit length, which each sublayer moves towards its output by learned rates."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends.ops import Ops
from ..backends.specs import Attention, Matrix, Norm, Rotation, Tensor, Vector
from ..checkpoints.config.settings import Settings
from ..layers.attention import attention_spec
from ..layers.kinds import FULL, SLIDING, read_layer_types
from ..layers.model import Model, Sublayer, run_layers
from ..layers.recurrent import split
from ..layers.rope import Rope, read_ropes
from ..layers.sizes import read_sizes
from ..weights.reader import Weights

DEFAULTS = {
    "max_position_embeddings": 8192,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "rope_theta": 1e7,
    "sliding_window": 1024,
}
EPS = 1e-6  # added to a squared length


@dataclass(frozen=True, kw_only=True)
class DoryAttention:
    qkv_and_gate: Matrix
    query_norm: Norm
    key_norm: Norm
    rope: Rope
    query_scales: Vector
    gate_scales: Vector
    spec: Attention
    out_norm: Norm
    out: Matrix

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        wide, narrow = self.query_norm.width, self.key_norm.width
        q, k, v, gate = split(ops, ops.linear(x, self.qkv_and_gate), wide, narrow, narrow, wide)
        q = ops.rotate(ops.norm(q, self.query_norm), Rotation(self.rope, self.spec.heads))
        k = ops.rotate(ops.norm(k, self.key_norm), Rotation(self.rope, self.spec.kv_heads))
        q = ops.pointwise("scale_columns", q, constant=self.query_scales)
        gate = ops.pointwise("scale_columns", gate, constant=self.gate_scales)
        gated = ops.pointwise("sigmoid_gate", ops.attend(q, k, v, self.spec), gate)
        return ops.linear(ops.norm(gated, self.out_norm), self.out, residual)


@dataclass(frozen=True, kw_only=True)
class DoryMlp:
    gate_and_up: Matrix
    scales: Vector
    norm: Norm
    down: Matrix

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        both = ops.pointwise("scale_columns", ops.linear(x, self.gate_and_up), constant=self.scales)
        gate, up = split(ops, both, self.norm.width, self.norm.width)
        inner = ops.norm(ops.pointwise("silu_gate", up, gate), self.norm)
        return ops.linear(inner, self.down, residual)


@dataclass(frozen=True)
class Step:
    """One sublayer: it keeps a share of the normed state, and adds the rest from its output."""

    before: Norm
    sublayer: Sublayer
    kept: Vector
    added: Norm

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        x = ops.norm(x, self.before)
        kept = ops.pointwise("scale_columns", x, constant=self.kept)
        return ops.norm(self.sublayer(ops, x), self.added, residual=kept)


class Dory(Model):
    looped = True

    def __init__(self, config: Settings, weights: Weights) -> None:
        config = config.with_defaults(**DEFAULTS)
        config.require(hidden_act="silu", attention_bias=False, mlp_bias=False, is_causal=True)
        if config.get("recurrent_kv_cache_mode", "per_loop") != "per_loop":
            config.refuse("recurrent_kv_cache_mode", "; its answers depend on how a prompt is cut")
        self.sizes = sizes = read_sizes(config)
        self.default_loops = config.size("n_recurrent_loops", 2)
        self.spread = config.number("initializer_range", 0.0177)  # scales are stored in this unit
        self.kinds, first, last = _read_layout(config)
        self.ropes, self.max_len = read_ropes(
            config, dict.fromkeys((FULL, SLIDING), sizes.head_dim), 10000.0, weights.warn
        )
        self.is_released = not weights.has("model.layers.0.lambda_1")  # transformers' name
        self.embedding, self.unembedding = weights.embedding_and_head(
            "model.embed_tokens",
            "lm_head",
            sizes.vocab,
            sizes.hidden,
            tied=config.flag("tie_word_embeddings"),
        )
        if self.unembedding:
            self.logit_scales = weights.vector(
                weights.floats("lm_head.logit_scale", sizes.vocab) / self.spread
            )
        self.norm = _unit_length(weights, sizes.hidden)
        steps = [self.read_step(config, weights, nth) for nth in range(2 * len(self.kinds))]
        self.stages = steps[: 2 * first], steps[2 * first : 2 * last], steps[2 * last :]

    def prelude(self, ops: Ops) -> tuple[Tensor, ...]:
        x = run_layers(ops, self.stages[0], ops.embed(self.embedding))
        return x, ops.norm(x, self.norm)

    def core(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        x, injected = state
        return (run_layers(ops, self.stages[1], ops.norm(x, self.norm, residual=injected)),)

    def coda(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        return (ops.norm(run_layers(ops, self.stages[2], state[0]), self.norm),)

    def head(self, ops: Ops, x: Tensor) -> tuple[Tensor]:
        [logits] = super().head(ops, x)
        return (ops.pointwise("scale_columns", logits, constant=self.logit_scales),)

    def read_step(self, config: Settings, weights: Weights, nth: int) -> Step:
        index, is_mlp = divmod(nth, 2)
        module, rate = (("self_attn", "lambda_1"), ("mlp", "lambda_2"))[is_mlp]
        if self.is_released:
            module, rate = "mixer", "mlp_alpha" if is_mlp else "attn_alpha"
        weights = weights.under(f"model.layers.{nth if self.is_released else index}")
        hidden = self.sizes.hidden
        own = weights.under(module)
        sublayer = self.read_mlp(own) if is_mlp else self.read_attention(config, own, index)
        rates = abs(
            weights.floats(rate, hidden) * (config.number("ngpt_alpha_init", 0.05) / self.spread)
        )
        added = _unit_length(weights, hidden, rates)
        return Step(self.norm, sublayer, weights.vector(1 - rates), added)

    def read_attention(self, config: Settings, weights: Weights, index: int) -> DoryAttention:
        sizes, kind = self.sizes, self.kinds[index]
        q, kv = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        gate = "gate_proj" if weights.has("gate_proj.weight") else "g_proj"
        outputs = {"q_proj": q, "k_proj": kv, "v_proj": kv, gate: q}
        query_scales = weights.floats("sqk", q) * (math.sqrt(sizes.head_dim) / self.spread)
        gate_scales = weights.floats("s_gate", q) * (
            math.sqrt(math.sqrt(sizes.hidden)) / self.spread
        )
        window = config.size("sliding_window") if kind == SLIDING else None
        return DoryAttention(
            qkv_and_gate=weights.linear(outputs, sizes.hidden),
            query_norm=_unit_length(weights, q, groups=sizes.heads),
            key_norm=_unit_length(weights, kv, groups=sizes.kv_heads),
            rope=self.ropes[kind],
            query_scales=weights.vector(query_scales * query_scales),
            gate_scales=weights.vector(gate_scales * gate_scales),
            spec=attention_spec(sizes, None, window=window),
            out_norm=_unit_length(weights, q),
            out=weights.linear({"o_proj": sizes.hidden}, q),
        )

    def read_mlp(self, weights: Weights) -> DoryMlp:
        hidden, inner = self.sizes.hidden, self.sizes.inner
        scales = weights.join([weights.floats(name, inner) for name in ("suv_gate", "suv_up")])
        return DoryMlp(
            gate_and_up=weights.linear({"gate_proj": inner, "up_proj": inner}, hidden),
            scales=weights.vector(scales * math.sqrt(hidden)),
            norm=_unit_length(weights, inner),
            down=weights.linear({"down_proj": hidden}, inner),
        )


def _unit_length(weights: Weights, width: int, scales: Any = None, groups: int = 1) -> Norm:
    """The norm that gives each group a length of 1, and then multiplies by the scales."""
    length, scales = width // groups, np.ones(width) if scales is None else scales
    weight = weights.vector(scales / math.sqrt(length))
    return Norm(weight=weight, width=width, eps=EPS / length, groups=groups)


def _read_layout(config: Settings) -> tuple[list[str], int, int]:
    """Each layer's kind of attention, and where the looped layers start and stop.

    Released configs count attention and the MLP as a layer each.
    """
    listed = config.get("layer_types")
    unit = 2 if isinstance(listed, list) and "mlp" in listed else 1
    count = config.size("num_hidden_layers") // unit
    first, coda = (config.size(f"n_{x}_layers", 8, least=0) // unit for x in ("input", "output"))
    looped = unit * (count - first - coda)
    if looped < 1 or config.size("n_recurrent_layers", looped) != looped:
        config.refuse("n_recurrent_layers", "; the three stages must add up to num_hidden_layers")
    whole = config.with_values(
        num_hidden_layers=count, layer_types=listed[::2] if unit == 2 else listed
    )
    return read_layer_types(whole, lambda index: (index + 1) % 4), first, count - coda
