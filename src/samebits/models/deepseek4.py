"""DeepSeek 4: attention over a short window and pooled entries, in several streams."""

import copy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..backends.entries import Entries, EntryAttention, Indexer, PositionPool
from ..backends.ops import Ops
from ..backends.specs import Array, ClampedSwiglu, Matrix, Norm, Rotation, Tensor
from ..checkpoints.config.settings import Settings
from ..layers.decoder import StandardDecoder
from ..layers.experts import Experts, WithSharedExpert, read_expert_sizes, with_deepseek_routing
from ..layers.mlp import Mlp
from ..layers.model import Layer, Sublayer
from ..layers.mtp import Merge, StreamsMtp
from ..layers.rope import Rope, read_rope
from ..layers.streams import HyperConnection, StreamScores, StreamsLayer
from ..weights.reader import Weights

SLIDING = "sliding_attention"
SPARSE = "compressed_sparse_attention"
HEAVY = "heavily_compressed_attention"
DEFAULTS = {
    "max_position_embeddings": 1048576,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 1.5,
    "compress_rate_csa": 4,
    "compress_rate_hca": 128,
}


@dataclass(frozen=True, kw_only=True)
class Compressor:
    """Makes the entry of each pool, turned as for the pool's first position."""

    values_and_gates: Matrix
    pool: PositionPool
    norm: Norm
    rotation: Rotation

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        pooled = ops.pool(ops.linear(x, self.values_and_gates), self.pool)
        return ops.rotate(ops.norm(pooled, self.norm), self.rotation)


@dataclass(frozen=True, kw_only=True)
class CompressingIndexer:
    query: Matrix
    rotation: Rotation
    keys: Compressor
    head_weights: Matrix
    spec: Indexer

    def __call__(self, ops: Ops, x: Tensor, low_rank_query: Tensor) -> Tensor:
        q = ops.rotate(ops.linear(low_rank_query, self.query), self.rotation)
        return ops.select(q, ops.linear(x, self.head_weights), self.keys(ops, x), self.spec)


@dataclass(frozen=True, kw_only=True)
class CompressedAttention:
    """Attention in which one vector is every head's key and value, so the output is turned back."""

    query_down: Matrix
    query_norm: Norm
    query: Matrix
    head_norm: Norm
    entry: Matrix
    entry_norm: Norm
    rotation: Rotation
    compressor: Compressor | None
    selector: CompressingIndexer | None
    spec: EntryAttention
    out_down: Matrix
    out: Matrix

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        each_head = self.rotation._replace(heads=self.spec.heads)
        low_rank = ops.norm(ops.linear(x, self.query_down), self.query_norm)
        q = ops.rotate(ops.norm(ops.linear(low_rank, self.query), self.head_norm), each_head)
        entry = ops.rotate(ops.norm(ops.linear(x, self.entry), self.entry_norm), self.rotation)
        selection = self.selector(ops, x, low_rank) if self.selector else None
        pooled = self.compressor(ops, x) if self.compressor else None
        mixed = ops.attend_to_entries(q, entry, self.spec, selection, pooled)
        mixed = ops.rotate(mixed, each_head._replace(backwards=True))
        return ops.linear(ops.linear(mixed, self.out_down), self.out, residual)


@dataclass(frozen=True, eq=False)
class MeritsByToken:
    """`HostRows` with a merit of 1 for each expert that a table lists for the row's token."""

    table: Array
    width: int

    def at(self, positions: Array, tokens: Array) -> Array:
        merits = np.zeros((len(tokens), self.width), np.float32)
        np.put_along_axis(merits, self.table[tokens[:, 0]], 1, axis=1)
        return merits


@dataclass(frozen=True)
class ExpertsByToken:
    experts: Experts
    merits: MeritsByToken

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        logits, merits = ops.linear(x, self.experts.router), ops.from_host(self.merits)
        return ops.experts(x, logits, self.experts.mixture, residual, merits)


class DeepseekV4(StandardDecoder):
    defaults, aliases = DEFAULTS, {"intermediate_size": "moe_intermediate_size"}
    may_attend_both_ways = False
    may_have_mtp = True

    def read_settings(self, config: Settings, weights: Weights) -> None:
        config.require(hidden_act="silu", scoring_func="sqrtsoftplus", norm_topk_prob=True)
        config.require(
            num_key_value_heads=1, n_shared_experts=1, attention_bias=False, mlp_bias=False
        )
        self.kinds, self.streams = _read_kinds(config), config.size("hc_mult", 4)
        self.swiglu = ClampedSwiglu(1.0, config.number("swiglu_limit", 10.0), offset=0.0)

    def read_rope(self, config: Settings, weights: Weights) -> tuple[Rope, int]:
        """Read the RoPE of the layers that have only a window, and that of the others."""
        dim = self.sizes.head_dim
        share = config.size("qk_rope_head_dim", dim // 8) / dim
        both = config.section("rope_parameters")
        if not both.get("compress"):
            scaling = {"attention_factor": 1.0} | (config.get("rope_scaling") or both.values)
            theta = config.number("compress_rope_theta", 160000.0)
            is_yarn = "yarn" in (scaling.get("type"), scaling.get("rope_type"))
            both = Settings({"compress": (scaling if is_yarn else {}) | {"rope_theta": theta}})
        config = config.without("rope_scaling").with_defaults(partial_rotary_factor=share)
        (main, _), (self.pooling_rope, max_len) = (
            read_rope(
                config.with_values(rope_parameters=both.get(x)),
                dim,
                weights.warn,
                may_be_partial=True,
            )
            for x in ("main", "compress")
        )
        self.lagging_ropes: dict[int, Rope] = {}
        return main, max_len

    def read_windows(self, config: Settings) -> list[int | None]:
        return [config.size("sliding_window")] * len(self.kinds)

    def read_ending(self, config: Settings, weights: Weights) -> None:
        super().read_ending(config, weights)
        self.last_mix = StreamScores.read(
            config, weights, self.sizes, "model.hc_head", [self.streams]
        )

    def prelude(self, ops: Ops) -> tuple[Tensor, ...]:
        return (ops.join(*super().prelude(ops) * self.streams),)

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        return super().finish(ops, self.last_mix(ops, x)[0])

    def read_mtp(self, config: Settings, weights: Weights) -> StreamsMtp:
        """Read a layer that has only a window, and whose router chooses the experts."""
        own, sizes, twin = weights.under("model.mtp.0"), self.sizes, copy.copy(self)
        twin.kinds, twin.norm = [SLIDING], self.read_norm(own, "norm")
        twin.last_mix = StreamScores.read(config, own, sizes, "hc_head", [self.streams])
        merge = Merge(
            embedding_norm=self.read_norm(own, "enorm"),
            state_norm=own.head_norm("hnorm", self.streams, sizes.hidden, sizes.eps),
            matrices=tuple(own.linear({f"{x}_proj": sizes.hidden}, sizes.hidden) for x in "eh"),
        )
        layer = twin.read_layer(config.with_values(mlp_layer_types=["moe"]), own, 0)
        return StreamsMtp(merge=merge, layer=layer, ending=twin.finish)

    def read_layer(self, config: Settings, weights: Weights, index: int) -> Layer:
        connection = partial(HyperConnection.read, config, weights, self.sizes)
        return StreamsLayer(
            around_mixer=connection("hc_attn", "attn_norm"),
            mixer=self.read_mixer(config, weights.under("attn"), index),
            around_mlp=connection("hc_ffn", "ffn_norm"),
            mlp=self.read_mlp(config, weights.under("ffn"), index),
        )

    def read_mixer(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        sizes, kind, low_rank = self.sizes, self.kinds[index], config.size("q_lora_rank")
        hidden, heads, dim = sizes.hidden, sizes.heads, sizes.head_dim
        groups = config.divisor("o_groups", heads * dim)
        narrowed = groups * config.size("o_lora_rank")
        compressor = None if kind == SLIDING else self.read_compressor(config, weights, kind, dim)
        selector = self.read_selector(config, weights.under("indexer")) if kind == SPARSE else None
        return CompressedAttention(
            query_down=weights.linear({"wq_a": low_rank}, hidden),
            query_norm=weights.norm("q_norm", low_rank, sizes.eps),
            query=weights.linear({"wq_b": heads * dim}, low_rank),
            head_norm=weights.plain_norm(heads * dim, sizes.eps, groups=heads),
            entry=weights.linear({"wkv": dim}, hidden),
            entry_norm=weights.norm("kv_norm", dim, sizes.eps),
            rotation=_at_the_end(
                self.pooling_rope if compressor or not self.rope else self.rope, dim
            ),
            compressor=compressor,
            selector=selector,
            spec=EntryAttention(
                heads=heads,
                entries=Entries(width=dim, window=self.windows[index]),
                key_dim=dim,
                value_dim=dim,
                scale=float(1 / np.sqrt(dim)),
                pooled=Entries(width=dim, every=compressor.pool.every) if compressor else None,
                indexer=selector.spec if selector else None,
                sinks=weights.vector(weights.floats("attn_sink", heads)),
            ),
            out_down=weights.by_heads("wo_a.weight", (narrowed, heads * dim // groups), groups),
            out=weights.linear({"wo_b": hidden}, narrowed),
        )

    def read_compressor(
        self, config: Settings, weights: Weights, kind: str, dim: int
    ) -> Compressor:
        usual = config.size("compress_rate_csa" if kind == SPARSE else "compress_rate_hca")
        every = config.section("compress_rates").size(kind, usual)
        weights = weights.under("compressor")
        width = 2 * dim if kind == SPARSE else dim
        gate_bias = weights.vector(weights.floats("ape", every, width).ravel())
        rope = self.lagging_ropes.setdefault(every, self.pooling_rope.lagging(every - 1))
        return Compressor(
            values_and_gates=weights.linear(
                {"wkv": width, "wgate": width}, self.sizes.hidden, min_bits=8
            ),
            pool=PositionPool.of(dim, every, gate_bias, overlaps=kind == SPARSE),
            norm=weights.norm("norm", dim, self.sizes.eps),
            rotation=_at_the_end(rope, dim),
        )

    def read_selector(self, config: Settings, weights: Weights) -> CompressingIndexer:
        heads, dim = config.size("index_n_heads", 64), config.size("index_head_dim", 128)
        keys, hidden = self.read_compressor(config, weights, SPARSE, dim), self.sizes.hidden
        return CompressingIndexer(
            query=weights.linear({"wq_b": heads * dim}, config.size("q_lora_rank"), min_bits=8),
            rotation=_at_the_end(self.pooling_rope, dim)._replace(heads=heads),
            keys=keys,
            head_weights=weights.linear({"weights_proj": heads}, hidden, never_quantize=True),
            spec=Indexer(
                heads=heads,
                keys=Entries(width=dim, every=keys.pool.every, is_float32=True),
                top=config.size("index_topk", 512),
            ),
        )

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        sizes = read_expert_sizes(config, inner="moe_intermediate_size")
        count, hashed = len(self.kinds), config.size("num_hash_layers", 3, least=0)
        usual = ["hash_moe" if layer < hashed else "moe" for layer in range(count)]
        is_by_token = config.one_each("mlp_layer_types", count, usual)[index] == "hash_moe"
        bias = np.zeros(sizes.count) if is_by_token else weights.floats("gate.bias", sizes.count)
        experts = Experts.read(weights, sizes, self.swiglu, renormalise=True)
        mixture = with_deepseek_routing(
            experts.mixture,
            config.without("n_group", "topk_group"),
            weights,
            bias,
            weighting="root_softplus",
        )
        experts = replace(experts, mixture=mixture)
        return WithSharedExpert(
            routed=self.read_table(weights, experts) if is_by_token else experts,
            shared=Mlp.read(weights.under("shared_experts"), self.sizes, self.swiglu),
        )

    def read_table(self, weights: Weights, experts: Experts) -> ExpertsByToken:
        count, top_k = experts.router.spec.outputs, experts.mixture.top_k
        in_turn = np.arange(self.sizes.vocab * top_k).reshape(-1, top_k) % count
        weights.require("gate.tid2eid")
        table = np.sort(weights.integers("gate.tid2eid", in_turn))
        if table.min() < 0 or table.max() >= count or not np.diff(table).all():
            raise ValueError(f"a row of tid2eid must name {top_k} different experts below {count}")
        return ExpertsByToken(experts, MeritsByToken(table, count))


def _at_the_end(rope: Rope, dim: int) -> Rotation:
    if rope.dim > dim:
        raise ValueError(f"config.json turns {rope.dim} dimensions of a head that has {dim}")
    return Rotation(rope, start=dim - rope.dim, interleaved=True)


def _read_kinds(config: Settings) -> list[str]:
    count = config.size("num_hidden_layers")
    usual = [SPARSE if index > 2 and index % 2 else HEAVY for index in range(count)]
    if ratios := config.sizes("compress_ratios"):
        usual = [{0: SLIDING, 4: SPARSE, 128: HEAVY}.get(ratio, "") for ratio in ratios]
    kinds = config.one_each("layer_types", count, usual)
    if any(kind not in (SLIDING, SPARSE, HEAVY) for kind in kinds):
        config.refuse("layer_types" if config.get("layer_types") else "compress_ratios")
    return kinds
