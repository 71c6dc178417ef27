"""Self-attention with its projections."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..backends.ops import Attention, Matrix, Norm, Ops, Tensor
from ..checkpoints.settings import Settings
from ..checkpoints.weights import Weights
from .rope import Rope
from .sizes import Sizes


@dataclass(frozen=True, kw_only=True)
class SelfAttention:
    qkv: Matrix  # the three projections, stacked so that they are one product
    spec: Attention
    out: Matrix

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        spec = self.spec
        q_end = spec.heads * spec.head_dim
        k_end = q_end + spec.kv_heads * spec.head_dim
        qkv = ops.linear(x, self.qkv)
        q = ops.columns(qkv, 0, q_end)
        k = ops.columns(qkv, q_end, k_end)
        v = ops.columns(qkv, k_end, self.qkv.spec.outputs)
        return ops.linear(ops.attend(q, k, v, spec), self.out, residual)

    @classmethod
    def read(
        cls,
        weights: Weights,
        sizes: Sizes,
        rope: Rope,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: bool = False,
    ) -> Self:
        """Under transformers' usual names."""
        q, kv = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        norms = None
        if qk_norm:
            norms = (
                weights.norm("q_norm", sizes.head_dim, sizes.eps),
                weights.norm("k_norm", sizes.head_dim, sizes.eps),
            )
        projections = {"q_proj": q, "k_proj": kv, "v_proj": kv}
        return cls(
            qkv=weights.linear(projections, sizes.hidden, bias=qkv_bias),
            spec=attention_spec(sizes, rope, norms),
            out=weights.linear({"o_proj": sizes.hidden}, q, bias=out_bias),
        )


def attention_spec(sizes: Sizes, rope: Rope, qk_norm: tuple[Norm, Norm] | None = None) -> Attention:
    return Attention(
        heads=sizes.heads,
        kv_heads=sizes.kv_heads,
        head_dim=sizes.head_dim,
        scale=float(1 / np.sqrt(np.float32(sizes.head_dim))),  # in float32, as the goldens have it
        rope=rope,
        qk_norm=qk_norm,
    )


def read_window(config: Settings) -> int | None:
    """The sliding window, unless `layer_types` gives it to no layer."""
    kinds = config.get("layer_types", ["sliding_attention"])
    known = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or any(kind not in known for kind in kinds):
        config.refuse("layer_types")
    if "sliding_attention" not in kinds:
        return None
    return config.with_defaults(sliding_window=4096).optional_size("sliding_window")


def read_optional_window(config: Settings) -> int | None:
    """For families that turn a window on with `use_sliding_window`, and only in later layers."""
    slides = config.get("layer_types") or (
        config.size("max_window_layers", 28, least=0) < config.size("num_hidden_layers")
    )
    is_on = config.flag("use_sliding_window") and slides
    return read_window(config if is_on else config.with_values(sliding_window=None))
