"""GLM-5-Next: delta attention, latent attention by an indexer of pools, and several streams."""

from dataclasses import dataclass, replace
from functools import partial

from ..backends.entries import Entries, Indexer, PositionPool
from ..backends.ops import Ops
from ..backends.specs import ClampedSwiglu, Groupwise, Matrix, Norm, Tensor
from ..checkpoints.config.settings import Settings
from ..layers.decoder import StandardDecoder
from ..layers.experts import is_sparse, read_deepseek_experts
from ..layers.kda import DeltaAttention
from ..layers.kinds import read_recurrent_layers
from ..layers.latent import LatentAttention
from ..layers.mlp import Mlp
from ..layers.model import Layer, Sublayer
from ..layers.prenorm import PreNormLayer
from ..layers.sizes import Sizes, read_sizes
from ..layers.streams import HyperConnection, StreamsLayer
from ..weights.reader import Weights

DEFAULTS = {
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 0,
    "qk_nope_head_dim": 256,
    "v_head_dim": 256,
    "linear_num_heads": 64,
    "linear_lower_bound": -5.0,
    "first_k_dense_replace": 3,
    "n_routed_experts": 288,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.5,
}


@dataclass(frozen=True, kw_only=True)
class PoolingIndexer:
    query: Matrix
    key: Matrix
    key_norm: Norm
    gates: Matrix
    head_weights: Matrix
    pool: PositionPool
    spec: Indexer

    def __call__(self, ops: Ops, x: Tensor, low_rank_query: Tensor) -> Tensor:
        key = ops.norm(ops.linear(x, self.key), self.key_norm)
        pooled = ops.pool(ops.join(key, ops.linear(x, self.gates)), self.pool)
        q, weights = ops.linear(low_rank_query, self.query), ops.linear(x, self.head_weights)
        return ops.select(q, weights, pooled, self.spec)


@dataclass(frozen=True)
class SharingLayers:
    """Consecutive layers, in which latent attention reuses the selection of the first."""

    layers: list[StreamsLayer]

    def __call__(self, ops: Ops, streams: Tensor) -> Tensor:
        selections: list[Tensor] = []
        for layer in self.layers:
            if isinstance(layer.mixer, LatentAttention):
                layer = replace(layer, mixer=partial(layer.mixer, selections=selections))
            streams = layer(ops, streams)
        return streams


class Glm5Next(StandardDecoder):
    defaults = DEFAULTS
    may_attend_both_ways = False
    may_have_mtp = True

    def __init__(self, config: Settings, weights: Weights) -> None:
        super().__init__(config, weights)
        runs: list[list[StreamsLayer]] = []
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, StreamsLayer)
            if any(owner < index <= sharer for sharer, owner in self.owners.items()):
                runs[-1].append(layer)
            else:
                runs.append([layer])
        self.layers = list(map(SharingLayers, runs))

    def read_settings(self, config: Settings, weights: Weights) -> None:
        config.require(hidden_act="silu", qk_rope_head_dim=0, index_kpool_always_select_tail=True)
        self.is_recurrent = read_recurrent_layers(config, lambda index: index % 4 != 3)
        self.shares, self.streams = _read_sharing(config), config.size("hc_mult", 4)
        self.swiglu = ClampedSwiglu(1.0, config.number("swiglu_limit", 10.0), offset=0.0)
        self.indexers: dict[int, Indexer] = {}
        self.owners: dict[int, int] = {}  # for each layer that reuses a selection, whose it is

    def read_sizes(self, config: Settings) -> Sizes:
        return read_sizes(config.without("head_dim"))

    def read_rope(self, config: Settings, weights: Weights) -> tuple[None, int]:
        return None, config.size("max_position_embeddings")

    def prelude(self, ops: Ops) -> tuple[Tensor, ...]:
        return (ops.join(*super().prelude(ops) * self.streams),)

    def finish(self, ops: Ops, x: Tensor) -> Tensor:
        total = ops.groupwise(x, Groupwise(kind="add", groups=self.streams))
        return super().finish(ops, ops.pointwise("scale", total, constant=1 / self.streams))

    def read_layer(self, config: Settings, weights: Weights, index: int) -> Layer:
        connection = partial(HyperConnection.read, config, weights, self.sizes)
        return StreamsLayer(
            around_mixer=connection("hc_attn", "input_layernorm"),
            mixer=self.read_mixer(config, weights.under("self_attn"), index),
            around_mlp=connection("hc_ffn", "post_attention_layernorm"),
            mlp=self.read_mlp(config, weights.under("mlp"), index),
        )

    def read_mtp_layer(self, config: Settings, weights: Weights) -> Layer:
        """Read a layer of one stream, with its own indexer and with experts."""
        return PreNormLayer(
            before_mixer=self.read_norm(weights, "input_layernorm"),
            mixer=self.read_mixer(config, weights.under("self_attn"), min(self.indexers)),
            before_mlp=self.read_norm(weights, "post_attention_layernorm"),
            mlp=read_deepseek_experts(config, weights.under("mlp"), self.sizes, self.swiglu),
        )

    def read_mixer(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        if self.is_recurrent[index]:
            return DeltaAttention.read(
                config, weights, self.sizes, (-1,), _read_least_decay(config)
            )
        read = partial(LatentAttention.read, config, weights, self.sizes, None, eps=self.sizes.eps)
        if not self.shares[index]:
            selector = self.read_selector(config, weights.under("indexer"))
            self.indexers[index] = selector.spec
            return read(selector=selector)
        if not self.indexers:
            config.refuse("indexer_types", "; the first latent attention needs its own indexer")
        self.owners[index] = max(self.indexers)
        return read(indexer=self.indexers[self.owners[index]])

    def read_selector(self, config: Settings, weights: Weights) -> PoolingIndexer:
        heads, dim = config.size("index_n_heads", 32), config.size("index_head_dim", 128)
        budget, hidden = config.size("index_topk", 2048), self.sizes.hidden
        every = config.with_defaults(index_kpool=16).divisor("index_kpool", budget)
        narrow = partial(weights.linear, inputs=hidden, never_quantize=True)
        gate_bias = weights.floats("index_kpool_compress_ape", every, dim).ravel()
        return PoolingIndexer(
            query=weights.linear({"wq_b": heads * dim}, config.size("q_lora_rank"), min_bits=8),
            key=narrow({"wk": dim}),
            key_norm=weights.layer_norm("k_norm", dim, 1e-6),
            gates=narrow({"index_kpool_compress_gate": dim}, suffix=""),
            head_weights=narrow({"weights_proj": heads}),
            pool=PositionPool.of(dim, every, weights.vector(gate_bias)),
            spec=Indexer(
                heads=heads,
                keys=Entries(width=dim, every=every, is_float32=True),
                top=budget // every,
            ),
        )

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        if is_sparse(config, index):
            return read_deepseek_experts(config, weights, self.sizes, self.swiglu)
        return Mlp.read(weights, self.sizes, self.swiglu)


def _read_sharing(config: Settings) -> list[bool]:
    """Whether each layer, if it has latent attention, reuses an earlier layer's selection."""
    count, period = config.size("num_hidden_layers"), config.size("index_topk_freq", 1)
    offset = config.size("index_skip_topk_offset", 2, least=0)
    usual = ["shared" if max(index - offset + 1, 0) % period else "full" for index in range(count)]
    key = "indexer_types" if config.get("indexer_types") else "index_topk_pattern"
    kinds = config.get(key, usual)
    is_listed = isinstance(kinds, list | str) and len(kinds) >= count
    if not is_listed or any(kind not in ("full", "shared", "F", "S") for kind in kinds):
        config.refuse(key)
    return [kind in ("shared", "S") for kind in kinds]


def _read_least_decay(config: Settings) -> float | None:
    own = config.section("linear_attn_config")
    bound = own.values.get("gate_lower_bound", config.get("linear_lower_bound"))
    if bound is None:
        return -5.0 if own.values and own.flag("safe_gate", True) else None
    if not isinstance(bound, int | float) or bound >= 0:
        config.refuse("linear_lower_bound")
    return float(bound)
