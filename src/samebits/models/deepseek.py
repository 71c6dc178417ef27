"""DeepSeek 3 and its kin: latent attention and grouped experts. 3.2 adds an indexer."""

from dataclasses import dataclass

from ..backends.entries import Entries, Indexer
from ..backends.ops import Ops
from ..backends.specs import Matrix, Norm, Rotation, Tensor
from ..checkpoints.config.settings import Settings
from ..layers import latent
from ..layers.decoder import StandardDecoder
from ..layers.experts import is_sparse, read_deepseek_experts
from ..layers.latent import LatentAttention, Selector
from ..layers.model import Sublayer
from ..layers.rope import Rope, read_rope
from ..weights.reader import Weights

DEFAULTS = latent.DEFAULTS | {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
GLM_DEFAULTS = DEFAULTS | {
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}


class DeepseekV3(StandardDecoder):
    defaults = DEFAULTS
    may_attend_both_ways = may_have_mlp_bias = False
    may_have_mtp = True

    def read_rope(self, config: Settings, weights: Weights) -> tuple[Rope, int]:
        return read_rope(config, config.size("qk_rope_head_dim"), weights.warn)

    def read_mixer(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        weights = weights.under("self_attn")
        selector = self.read_selector(config, weights.under("indexer"))
        return LatentAttention.read(config, weights, self.sizes, self.rope, selector=selector)

    def read_selector(self, config: Settings, weights: Weights) -> Selector | None:
        return None

    def read_mlp(self, config: Settings, weights: Weights, index: int) -> Sublayer:
        if is_sparse(config, index):
            return read_deepseek_experts(config, weights, self.sizes, self.activation)
        return super().read_mlp(config, weights, index)


class Glm4MoeLite(DeepseekV3):
    """GLM-4.7-Flash, which differs from DeepSeek 3 only in its sizes."""

    defaults = GLM_DEFAULTS


@dataclass(frozen=True, kw_only=True)
class LightningIndexer:
    query: Matrix
    key: Matrix
    key_norm: Norm
    head_weights: Matrix
    rotation: Rotation
    spec: Indexer

    def __call__(self, ops: Ops, x: Tensor, low_rank_query: Tensor) -> Tensor:
        q = ops.linear(low_rank_query, self.query)
        q = ops.rotate(q, self.rotation._replace(heads=self.spec.heads))
        key = ops.rotate(ops.norm(ops.linear(x, self.key), self.key_norm), self.rotation)
        return ops.select(q, ops.linear(x, self.head_weights), key, self.spec)


class DeepseekV32(DeepseekV3):
    defaults = DEFAULTS | {"max_position_embeddings": 163840}

    def read_selector(self, config: Settings, weights: Weights) -> Selector:
        config.require(rope_interleave=True)
        heads, dim = config.size("index_n_heads", 64), config.size("index_head_dim", 128)
        assert self.rope
        if dim < self.rope.dim:
            config.refuse("index_head_dim", "; it is less than qk_rope_head_dim")
        return LightningIndexer(
            query=weights.linear({"wq_b": heads * dim}, config.size("q_lora_rank"), min_bits=8),
            key=weights.linear({"wk": dim}, self.sizes.hidden, never_quantize=True),
            key_norm=weights.layer_norm("k_norm", dim, 1e-6),
            head_weights=weights.linear(
                {"weights_proj": heads}, self.sizes.hidden, never_quantize=True
            ),
            rotation=Rotation(self.rope),
            spec=Indexer(
                heads=heads,
                keys=Entries(width=dim, is_float32=True),
                top=config.size("index_topk", 2048),
            ),
        )
