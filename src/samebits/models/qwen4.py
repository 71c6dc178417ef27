"""Qwen 4: Qwen3.5's layers in several streams, with an indexer of pools and n-gram embeddings."""

from dataclasses import dataclass, replace

import numpy as np

from ..backends.entries import Entries, EntryAttention, Indexer, PositionPool
from ..backends.ops import Ops
from ..backends.specs import Groupwise, Matrix, Norm, Rotation, Tensor
from ..checkpoints.config.settings import Settings
from ..layers.attention import read_gated_qkv
from ..layers.decoder import StandardDecoder
from ..layers.experts import read_qwen_experts
from ..layers.kinds import read_recurrent_layers
from ..layers.mlp import Mlp
from ..layers.model import Layer, Sublayer
from ..layers.mtp import Merge, StreamsMtp, under_qwen_names
from ..layers.ngrams import NgramInput
from ..layers.recurrent import GatedDelta, split
from ..layers.rope import Rope, read_mrope
from ..layers.streams import StreamsLayer
from ..weights.reader import Weights

DEFAULTS = {
    "vocab_size": 248320,
    "max_position_embeddings": 32768,
    "intermediate_size": 12288,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "indexer_n_heads": 16,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
MOE_DEFAULTS = DEFAULTS | {
    "indexer_n_heads": 4,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


@dataclass(frozen=True, kw_only=True)
class GatedStreams:
    """Reads the streams through a low-rank gate on each column, and adds to each by a gain."""

    norm: Norm  # its weight is divided by the count of streams, which every use of it needs
    down: Matrix
    up: Matrix
    gains: Matrix | None

    def __call__(self, ops: Ops, streams: Tensor, sublayer: Sublayer) -> Tensor:
        assert self.gains
        normed = ops.norm(streams, self.norm)
        gains = ops.pointwise("sigmoid", ops.linear(normed, self.gains), constant=2.0)
        return ops.blend(gains, sublayer(ops, self.mix(ops, normed)), 1, streams)

    def collapse(self, ops: Ops, streams: Tensor) -> Tensor:
        return self.mix(ops, ops.norm(streams, self.norm))

    def mix(self, ops: Ops, normed: Tensor) -> Tensor:
        gates = ops.linear(ops.linear(normed, self.down), self.up)
        gated = ops.pointwise("sigmoid_gate", normed, gates)
        return ops.groupwise(gated, Groupwise(kind="add", groups=self.norm.groups))


@dataclass(frozen=True, kw_only=True)
class MeanIndexer:
    """An indexer whose key for a pool is the mean of its rows, turned as for the first row."""

    queries_and_key: Matrix
    query_norm: Norm
    key_norm: Norm
    rotations: tuple[Rotation, Rotation]  # of the queries, and of the key
    pool: PositionPool
    spec: Indexer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        projected = ops.linear(x, self.queries_and_key)
        q, key = split(ops, projected, self.query_norm.width, self.key_norm.width)
        q = ops.rotate(ops.norm(q, self.query_norm), self.rotations[0])
        key = ops.rotate(ops.norm(ops.pool(key, self.pool), self.key_norm), self.rotations[1])
        return ops.select(q, None, key, self.spec)


@dataclass(frozen=True, kw_only=True)
class SparseAttention:
    qkv_and_gate: Matrix
    query_norm: Norm
    key_norm: Norm
    rope: Rope
    selector: MeanIndexer
    spec: EntryAttention
    out: Matrix

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        wide, narrow, kv_heads = self.query_norm.width, self.key_norm.width, self.key_norm.groups
        q, k, v, gate = split(ops, ops.linear(x, self.qkv_and_gate), wide, narrow, narrow, wide)
        q = ops.rotate(ops.norm(q, self.query_norm), Rotation(self.rope, self.spec.heads))
        k = ops.rotate(ops.norm(k, self.key_norm), Rotation(self.rope, kv_heads))
        entries = ops.join(v, k, groups=kv_heads)
        mixed = ops.attend_to_entries(q, entries, self.spec, self.selector(ops, x))
        return ops.linear(ops.pointwise("sigmoid_gate", mixed, gate), self.out, residual)


@dataclass(frozen=True)
class AfterNgrams:
    ngrams: NgramInput
    layer: Layer

    def __call__(self, ops: Ops, streams: Tensor) -> Tensor:
        return self.layer(ops, self.ngrams(ops, streams))


class Qwen4(StandardDecoder):
    defaults = DEFAULTS
    may_attend_both_ways = False
    may_have_mtp = True

    def read_settings(self, config: Settings, weights: Weights) -> None:
        config.require(hidden_act="silu", indexer_kv_heads=1)
        if config.get("output_gate_type", "silu") not in ("silu", "sigmoid"):
            config.refuse("output_gate_type")
        interval = config.size("full_attention_interval", 4)
        self.is_recurrent = read_recurrent_layers(config, lambda index: (index + 1) % interval)
        self.streams = config.size("hc_count", 4)
        self.ngram_layers = sorted({number - 1 for number in config.sizes("ple_layer_ids")})
        weights.ignore("mtp")  # a draft head, which is read on its own

    def read_rope(self, config: Settings, weights: Weights) -> tuple[Rope, int]:
        rope, max_len = read_mrope(config, self.sizes.head_dim, weights.warn, usual=(11, 11, 10))
        if rope.dim > config.size("indexer_head_dim"):
            config.refuse("indexer_head_dim", f"; RoPE turns {rope.dim} dimensions")
        self.pool_size = config.divisor("indexer_compress_ratio", config.size("indexer_budget"))
        self.ropes = rope, rope.lagging(self.pool_size - 1)
        return rope, max_len

    def read_ending(self, config: Settings, weights: Weights) -> None:
        self.last_mix = self.read_streams(
            config, weights.under("model.hyper_connection_mixer"), False
        )

    def prelude(self, ops: Ops) -> tuple[Tensor, ...]:
        return (ops.join(*super().prelude(ops) * self.streams),)

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        return self.last_mix.collapse(ops, x)

    def read_mtp(self, config: Settings, weights: Weights) -> StreamsMtp:
        own = under_qwen_names(weights) or weights.under("mtp")
        hidden, eps = self.sizes.hidden, self.sizes.eps
        inputs = {"fc": 2 * hidden}  # as in a GGUF file
        if not own.has("fc.weight"):
            inputs = {"fc_embedding": hidden, "fc_hidden": hidden}
        state_norm = own.norm("pre_fc_norm_hidden", self.streams * hidden, eps, offset=1.0)
        merge = Merge(
            embedding_norm=own.norm("pre_fc_norm_embedding", hidden, eps, offset=1.0),
            state_norm=replace(state_norm, groups=self.streams),
            matrices=tuple(own.linear({name: hidden}, width) for name, width in inputs.items()),
        )
        layer = self.read_plain_layer(config, own.under("layers.0"), self.is_recurrent.index(False))
        last_mix = self.read_streams(config, own.under("hyper_connection_mixer"), False)
        return StreamsMtp(merge=merge, layer=layer, ending=last_mix.collapse)

    def read_plain_layer(self, config: Settings, weights: Weights, index: int) -> Layer:
        return StreamsLayer(
            around_mixer=self.read_streams(config, weights.under("attn_hyper_connection")),
            mixer=self.read_mixer(config, weights, index),
            around_mlp=self.read_streams(config, weights.under("mlp_hyper_connection")),
            mlp=self.read_mlp(config, weights.under("mlp"), index),
        )

    def read_layer(self, config: Settings, weights: Weights, index: int) -> Layer:
        layer = self.read_plain_layer(config, weights, index)
        if index not in self.ngram_layers:
            return layer
        nth, own = self.ngram_layers.index(index), weights.under("ple")
        return AfterNgrams(NgramInput.read(config, own, self.sizes, self.streams, nth), layer)

    def read_streams(self, config: Settings, weights: Weights, adds: bool = True) -> GatedStreams:
        count, rank = self.streams, config.size("hc_lowrank", 320)
        width = count * self.sizes.hidden
        scale = weights.vector((weights.floats("hc_norm.weight", width) + 1) / count)
        gains = {"block_inject_weight": count}
        return GatedStreams(
            norm=Norm(weight=scale, width=width, eps=self.sizes.eps, groups=count),
            down=weights.linear(
                {"input_mix_weight_down": rank}, width, min_bits=8, activation="silu"
            ),
            up=weights.linear({"input_mix_weight_up": width}, rank, min_bits=8),
            gains=weights.linear(gains, width, never_quantize=True) if adds else None,
        )

    def read_mixer(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        if self.is_recurrent[index]:
            delta = GatedDelta.read(config, weights.under("linear_attn"), self.sizes)
            is_sigmoid = config.get("output_gate_type") == "sigmoid"
            return replace(delta, gating="sigmoid_gate") if is_sigmoid else delta
        sizes, weights, bias = self.sizes, weights.under("self_attn"), config.flag("attention_bias")
        dim, selector = sizes.head_dim, self.read_selector(config, weights.under("indexer"))
        return SparseAttention(
            qkv_and_gate=read_gated_qkv(weights, sizes, bias),
            query_norm=weights.head_norm("q_norm", sizes.heads, dim, sizes.eps, offset=1.0),
            key_norm=weights.head_norm("k_norm", sizes.kv_heads, dim, sizes.eps, offset=1.0),
            rope=self.ropes[0],
            selector=selector,
            spec=EntryAttention(
                heads=sizes.heads,
                entries=Entries(width=2 * dim, heads=sizes.kv_heads),
                key_dim=dim,
                value_dim=dim,
                scale=float(1 / np.sqrt(dim)),
                indexer=selector.spec,
            ),
            out=weights.linear({"o_proj": sizes.hidden}, sizes.heads * dim, bias=bias),
        )

    def read_selector(self, config: Settings, weights: Weights) -> MeanIndexer:
        heads, dim = config.size("indexer_n_heads"), config.size("indexer_head_dim")
        every, eps, outputs = self.pool_size, self.sizes.eps, {"index_qk_proj": (heads + 1) * dim}
        return MeanIndexer(
            queries_and_key=weights.linear(outputs, self.sizes.hidden, min_bits=8),
            query_norm=weights.head_norm("q_layernorm", heads, dim, eps, offset=1.0),
            key_norm=weights.norm("k_layernorm", dim, eps, offset=1.0),
            rotations=(Rotation(self.ropes[0], heads), Rotation(self.ropes[1])),
            pool=PositionPool.of(dim, every),
            spec=Indexer(
                heads=heads,
                keys=Entries(width=dim, every=every, is_float32=True),
                top=config.size("indexer_budget") // every,
            ),
        )

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        return Mlp.read(weights, self.sizes, "silu")


class Qwen4Moe(Qwen4):
    defaults = MOE_DEFAULTS

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        renormalise = config.flag("norm_topk_prob", True)
        return read_qwen_experts(config, weights, self.sizes, renormalise=renormalise)
