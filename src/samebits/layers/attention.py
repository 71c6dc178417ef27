"""Self-attention with its projections."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..backends.ops import Ops
from ..backends.specs import Attention, Matrix, Norm, Tensor
from ..weights.reader import Weights
from .rope import Rope
from .sizes import Sizes


@dataclass(frozen=True, kw_only=True)
class SelfAttention:
    # The stacked projections, which run as one product. If there is no value projection, the keys
    # serve as values. A layer with a `kv_source` has only queries.
    qkv: Matrix
    spec: Attention
    out: Matrix
    across_heads: tuple[Norm, Norm] | None = None  # norms over all query heads and all key heads
    gated: bool = False  # whether the sigmoid of a last projection multiplies the output

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        spec = self.spec
        q_end, kv_width = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        end = self.qkv.spec.outputs - (q_end if self.gated else 0)
        qkv = ops.linear(x, self.qkv)
        q, k, v = ops.columns(qkv, 0, q_end), None, None
        if not spec.kv_source:
            k, v = ops.columns(qkv, q_end, q_end + kv_width), ops.columns(qkv, end - kv_width, end)
        if self.across_heads:
            q, k = ops.norm(q, self.across_heads[0]), ops.norm(k, self.across_heads[1])
        mixed = ops.attend(q, k, v, spec)
        if self.gated:
            mixed = ops.pointwise("sigmoid_gate", mixed, ops.columns(qkv, end, end + q_end))
        return ops.linear(mixed, self.out, residual)

    @classmethod
    def read(
        cls,
        weights: Weights,
        sizes: Sizes,
        spec: Attention,
        *,
        projections: str = "qkv",
        out: str = "o_proj",
        qkv_bias: bool = False,
        out_bias: bool = False,
    ) -> Self:
        """Read attention from tensors with transformers' usual names."""
        q, kv = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        outputs = {f"{letter}_proj": q if letter == "q" else kv for letter in projections}
        return cls(
            qkv=weights.linear(outputs, sizes.hidden, bias=qkv_bias),
            spec=spec,
            out=weights.linear({out: sizes.hidden}, q, bias=out_bias),
        )


def attention_spec(sizes: Sizes, rope: Rope | None, **others: Any) -> Attention:
    """The `Attention` spec for these sizes. `others` override its fields.

    Where attention goes both ways, a `window` is the farthest distance seen, as configs give it.
    """
    if not sizes.causal and others.get("window") is not None:
        others["window"] += 1
    usual = Attention(
        heads=sizes.heads,
        kv_heads=sizes.kv_heads,
        head_dim=sizes.head_dim,
        scale=float(1 / np.sqrt(np.float32(sizes.head_dim))),  # float32, as the goldens need
        rope=rope,
        causal=sizes.causal,
    )
    return replace(usual, **others)


def read_gated_qkv(weights: Weights, sizes: Sizes, bias: bool) -> Matrix:
    """Read Qwen's projections as q, k, v and gate. Each head's query is stored beside its gate."""
    q, kv = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
    queries, gates = np.hsplit(np.arange(2 * q).reshape(sizes.heads, -1), 2)
    order = np.concatenate([queries, np.arange(2 * q, 2 * q + 2 * kv), gates], axis=None)
    outputs = {"q_proj": 2 * q, "k_proj": kv, "v_proj": kv}
    return weights.linear(outputs, sizes.hidden, bias=bias, order=order)


def read_head_norms(weights: Weights, sizes: Sizes, offset: float = 0.0) -> dict[str, Norm]:
    """Read the norms that apply to each query head and each key head."""
    return {x: weights.norm(x, sizes.head_dim, sizes.eps, offset) for x in ("q_norm", "k_norm")}
