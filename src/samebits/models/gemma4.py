"""Gemma 4, whose full-attention layers have wider heads.

Depending on its size, a model has per-layer embeddings, late layers that read earlier layers'
caches, keys that serve as values, or experts beside the MLP.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..backends.ops import Ops
from ..backends.specs import Attention, Matrix, Mixture, Norm, Tensor, Vector
from ..checkpoints.config.settings import Settings
from ..layers.attention import SelfAttention, attention_spec, read_head_norms
from ..layers.experts import read_expert_sizes, read_mixture, read_router
from ..layers.kinds import FULL, SLIDING, read_layer_types
from ..layers.mlp import Mlp, read_activation
from ..layers.model import Layer, Model, run_layers
from ..layers.rope import read_ropes
from ..layers.sizes import Sizes, read_sizes
from ..weights.reader import Weights

DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    },
}
UNIFIED = {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
ROOT_HALF = math.sqrt(0.5)


@dataclass(frozen=True, kw_only=True)
class ExpertBranch:
    after_dense: Norm
    before_router: Norm
    router: Matrix
    before_experts: Norm
    mixture: Mixture
    after_experts: Norm

    def __call__(self, ops: Ops, x: Tensor, dense: Tensor) -> Tensor:
        logits = ops.linear(ops.norm(x, self.before_router), self.router)
        mixed = ops.experts(ops.norm(x, self.before_experts), logits, self.mixture)
        return ops.norm(mixed, self.after_experts, residual=ops.norm(dense, self.after_dense))


@dataclass(frozen=True, kw_only=True)
class LayerInput:
    """Adds a layer's slice of the per-layer embedding, and of the main embedding's projection."""

    start: int
    of_projection: Norm
    gate: Matrix
    out: Matrix
    after: Norm

    def __call__(self, ops: Ops, x: Tensor, *inputs: Tensor) -> Tensor:
        stop = self.start + self.of_projection.width
        projected, embedded = (ops.columns(each, self.start, stop) for each in inputs)
        layer_input = ops.norm(projected, self.of_projection, residual=embedded)
        gated = ops.pointwise("multiply", ops.linear(x, self.gate), layer_input)
        return ops.norm(ops.linear(gated, self.out), self.after, residual=x)


@dataclass(frozen=True, kw_only=True)
class Gemma4Layer:
    before_attention: Norm
    attention: SelfAttention
    after_attention: Norm
    before_mlp: Norm
    mlp: Mlp
    experts: ExpertBranch | None
    after_mlp: Norm
    layer_input: LayerInput | None
    scalar: Vector

    def __call__(self, ops: Ops, x: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        mixed = self.attention(ops, ops.norm(x, self.before_attention))
        x = ops.norm(mixed, self.after_attention, residual=x)
        fed = self.mlp(ops, ops.norm(x, self.before_mlp))
        if self.experts:
            fed = self.experts(ops, x, fed)
        x = ops.norm(fed, self.after_mlp, residual=x)
        if self.layer_input:
            x = self.layer_input(ops, x, *inputs)
        return ops.pointwise("scale", x, constant=self.scalar)


class Gemma4(Model):
    """Gemma 4. The layers that share keys and values form the coda, so most prompt rows
    skip them.
    """

    overflows_float16 = True

    def __init__(self, config: Settings, weights: Weights) -> None:
        is_unified = "unified" in str(config.get("model_type"))
        config = config.with_defaults(**DEFAULTS | (UNIFIED if is_unified else {}))
        # Only image tokens attend both ways.
        config.require(use_bidirectional_attention="vision", is_causal=True)
        self.sizes = sizes = read_sizes(config)
        self.activation = read_activation(config, "hidden_activation", "gelu_pytorch_tanh")
        self.kinds = [*read_layer_types(config, lambda index: index % 6 != 5)[:-1], FULL]
        self.layer_sizes = _read_layer_sizes(config, self.kinds)
        dims = {
            kind: layer.head_dim for kind, layer in zip(self.kinds, self.layer_sizes, strict=True)
        }
        self.ropes, self.max_len = read_ropes(config, dims, 10000.0, weights.warn)
        self.embedding_scale = math.sqrt(sizes.hidden)
        self.logit_cap = config.optional_number("final_logit_softcapping")
        count = len(self.kinds)
        self.first_shared = count - config.size("num_kv_shared_layers", 0, least=0)
        if self.first_shared < 1 or set(self.kinds[: self.first_shared]) != set(self.kinds):
            config.refuse("num_kv_shared_layers", "; each kind of layer needs one with a cache")

        tied = config.flag("tie_word_embeddings", True)
        self.embedding, self.unembedding = weights.embedding_and_head(
            "model.embed_tokens", "lm_head", sizes.vocab, sizes.hidden, tied=tied
        )
        self.input_width = config.size("hidden_size_per_layer_input", 0, least=0)
        if self.input_width:
            self.read_layer_inputs(config, weights.under("model"))
        self.latest: dict[str, Attention] = {}  # the last layer of each kind that has a cache
        self.layers = [
            self.read_layer(config, weights.under(f"model.layers.{index}"), index)
            for index in range(count)
        ]
        self.norm = weights.norm("model.norm", sizes.hidden, sizes.eps)

    def prelude(self, ops: Ops) -> tuple[Tensor, ...]:
        x = ops.embed(self.embedding, self.embedding_scale)
        if not self.input_width:
            return (x,)
        embedded = ops.embed(self.input_table, math.sqrt(self.input_width) * ROOT_HALF)
        return x, ops.linear(x, self.input_projection), embedded

    def core(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        return (run_layers(ops, self.bound(state)[: self.coda_start], state[0]),)

    def coda(self, ops: Ops, *state: Tensor) -> tuple[Tensor]:
        x = run_layers(ops, self.bound(state)[self.coda_start :], state[0])
        return (ops.norm(x, self.norm),)

    @property
    def coda_start(self) -> int:
        return min(self.first_shared, len(self.layers) - 1)

    def bound(self, state: tuple[Tensor, ...]) -> list[Layer]:
        return [partial(layer, inputs=state[1:]) for layer in self.layers]

    def read_layer_inputs(self, config: Settings, weights: Weights) -> None:
        sizes, width = self.sizes, self.input_width
        everything, rows = len(self.kinds) * width, config.size("vocab_size_per_layer_input")
        if rows < sizes.vocab:
            config.refuse("vocab_size_per_layer_input", "; it must cover vocab_size")
        self.input_table = weights.table("embed_tokens_per_layer", rows, everything)
        self.input_projection = weights.linear(
            {"per_layer_model_projection": everything}, sizes.hidden
        )
        # The projection is first divided by the root of `hidden`, which only scales the epsilon.
        weight = weights.vector(
            weights.floats("per_layer_projection_norm.weight", width) * ROOT_HALF
        )
        self.input_norm = Norm(weight=weight, width=width, eps=sizes.eps * sizes.hidden)

    def read_layer(self, config: Settings, weights: Weights, index: int) -> Gemma4Layer:
        sizes = self.sizes
        if index >= self.first_shared and config.flag("use_double_wide_mlp"):
            sizes = replace(sizes, inner=2 * sizes.inner)
        return Gemma4Layer(
            before_attention=self.read_norm(weights, "input_layernorm"),
            attention=self.read_attention(config, weights.under("self_attn"), index),
            after_attention=self.read_norm(weights, "post_attention_layernorm"),
            before_mlp=self.read_norm(weights, "pre_feedforward_layernorm"),
            mlp=Mlp.read(weights.under("mlp"), sizes, self.activation),
            experts=self.read_experts(config, weights) if config.flag("enable_moe_block") else None,
            after_mlp=self.read_norm(weights, "post_feedforward_layernorm"),
            layer_input=self.read_layer_input(weights, index) if self.input_width else None,
            scalar=weights.vector(weights.floats("layer_scalar", 1)),
        )

    def read_attention(self, config: Settings, weights: Weights, index: int) -> SelfAttention:
        sizes = self.layer_sizes[index]
        kind = self.kinds[index]
        bias = config.flag("attention_bias")
        if index >= self.first_shared:
            weights.ignore("k_proj", "v_proj", "k_norm")
            source, projections = self.latest[kind], "q"
            q_norm = weights.norm("q_norm", sizes.head_dim, sizes.eps)
            spec = replace(source, kv_source=source, q_norm=q_norm, k_norm=None, v_norm=None)
        else:
            projections = "qk" if kind == FULL and config.flag("attention_k_eq_v") else "qkv"
            ones = weights.vector(np.ones(sizes.head_dim))
            spec = self.latest[kind] = attention_spec(
                sizes,
                self.ropes[kind],
                scale=1.0,
                window=config.size("sliding_window") if kind == SLIDING else None,
                v_norm=Norm(weight=ones, width=sizes.head_dim, eps=sizes.eps),
                **read_head_norms(weights, sizes),
            )
        return SelfAttention.read(
            weights, sizes, spec, projections=projections, qkv_bias=bias, out_bias=bias
        )

    def read_experts(self, config: Settings, weights: Weights) -> ExpertBranch:
        sizes = read_expert_sizes(config, inner="moe_intermediate_size", top_k="top_k_experts")
        scale = weights.floats("router.scale", sizes.hidden) / math.sqrt(sizes.hidden)
        mixture = read_mixture(weights.under("experts"), sizes, self.activation, renormalise=True)
        scales = weights.vector(weights.floats("router.per_expert_scale", sizes.count))
        return ExpertBranch(
            after_dense=self.read_norm(weights, "post_feedforward_layernorm_1"),
            before_router=Norm(
                weight=weights.vector(scale), width=sizes.hidden, eps=self.sizes.eps
            ),
            router=read_router(weights, "router.proj", sizes),
            before_experts=self.read_norm(weights, "pre_feedforward_layernorm_2"),
            mixture=replace(mixture, scales=scales),
            after_experts=self.read_norm(weights, "post_feedforward_layernorm_2"),
        )

    def read_layer_input(self, weights: Weights, index: int) -> LayerInput:
        hidden, width = self.sizes.hidden, self.input_width
        return LayerInput(
            start=index * width,
            of_projection=self.input_norm,
            gate=weights.linear(
                {"per_layer_input_gate": width}, hidden, activation=self.activation
            ),
            out=weights.linear({"per_layer_projection": hidden}, width),
            after=self.read_norm(weights, "post_per_layer_input_norm"),
        )

    def read_norm(self, weights: Weights, module: str) -> Norm:
        return weights.norm(module, self.sizes.hidden, self.sizes.eps)


def _read_layer_sizes(config: Settings, kinds: list[str]) -> list[Sizes]:
    """Each layer's sizes.

    Released configs give the full-attention heads once; transformers lists them by layer.
    """
    listed = config.section("per_layer_config")
    if "per_layer_config" in config.values:
        if not all(key.isdecimal() for key in listed.values):
            config.refuse("per_layer_config", "; its keys must be layers' indices")
        keys = {int(key): key for key in listed.values}
        changes = [listed.section(keys.get(index, "")).values for index in range(len(kinds))]
    else:
        full = {"head_dim": config.size("global_head_dim")}
        if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            full["num_key_value_heads"] = config.size("num_global_key_value_heads")
        changes = [full if kind == FULL else {} for kind in kinds]
    by_kind = dict(zip(kinds, changes, strict=True))
    for kind, change in zip(kinds, changes, strict=True):
        if change != by_kind[kind] or change.keys() - {"head_dim", "num_key_value_heads"}:
            config.refuse("per_layer_config", "; only the heads may differ, by the kind of layer")
    return [read_sizes(config.with_values(**change)) for change in changes]
