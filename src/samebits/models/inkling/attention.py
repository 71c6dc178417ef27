"""Inkling's attention. It has no RoPE: each query makes its own bias by distance, and a sink."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...backends.ops import Ops
from ...backends.specs import (
    Array,
    Attention,
    BiasBasis,
    Convolution,
    Groupwise,
    Matrix,
    Tensor,
    Vector,
)
from ...checkpoints.config.settings import Settings
from ...layers.recurrent import split
from ...util import exact
from ...weights.reader import Weights


@dataclass(frozen=True)
class LogScale:
    """The factor by which full attention sharpens, past a position. It is `HostRows`."""

    floor: int
    rate: float
    width: int = 1

    def at(self, positions: Array, tokens: Array) -> Array:
        excess = (positions[:, None] + 1) / self.floor
        return np.where(excess > 1, 1 + self.rate * exact.log(excess), 1).astype(np.float32)


@dataclass(frozen=True)
class ShortConvolution:
    """A convolution that is added to its input. It may compute further taps from each row."""

    spec: Convolution  # the input itself, and the factor on the sum, are folded into its taps
    own_taps: Matrix | None = None
    factor: float = 1.0

    def __call__(self, ops: Ops, x: Tensor, source: Tensor | None = None) -> Tensor:
        if not self.own_taps:
            return ops.convolve(x, self.spec)
        taps = ops.pointwise("scale", ops.linear(source, self.own_taps), constant=self.factor)
        return ops.convolve(x, self.spec, taps)

    @classmethod
    def read(cls, config: Settings, weights: Weights, width: int, heads: int = 0) -> Self:
        """Read the weights.

        With `heads`, each head has taps of its own. Those tensors have the newest tap first.
        """
        count, own_taps = config.size("conv_kernel_size", 4), None
        oldest_first = np.arange(count - 1, -1, -1)
        if heads:
            taps = weights.floats("static_w", count, width)[oldest_first]
            order = (oldest_first[:, None] + count * np.arange(heads)).ravel()
            own_taps = weights.unquantised().linear(
                {"weight_proj": heads * count}, config.size("hidden_size"), order=order, suffix=""
            )
        else:
            taps = weights.floats("weight", width, 1, count)[:, 0].T
        factor = 1 / math.sqrt((2 if heads else 1) * count + 1)
        spec = Convolution(
            weight=weights.vector(weights.join([taps[:-1].ravel(), taps[-1] + 1]) * factor),
            bias=weights.vector(np.zeros(width)),
            width=width,
            taps=count,
            silu=False,
        )
        return cls(spec, own_taps, factor)


@dataclass(frozen=True, kw_only=True)
class InklingAttention:
    from_query: Matrix  # the query, the gate, the weights of the bias, and the sinks
    scales: tuple[Vector, Vector]  # of the query, and of the weights of the bias
    clips: tuple[Groupwise, Groupwise]
    log_scale: LogScale | None
    key: Matrix
    key_convolution: ShortConvolution
    key_clip: Groupwise
    value: Matrix
    value_convolution: ShortConvolution
    spec: Attention
    out: Matrix

    def __call__(self, ops: Ops, for_query: Tensor, for_key: Tensor, for_value: Tensor) -> Tensor:
        heads, width = self.spec.heads, self.out.spec.inputs
        rest = self.from_query.spec.outputs - 2 * width - heads
        q, gate, bias, sinks = split(
            ops, ops.linear(for_query, self.from_query), width, width, rest, heads
        )
        q, bias = (self._clipped(ops, x, nth) for nth, x in enumerate((q, bias)))
        k = self.key_convolution(ops, ops.linear(for_key, self.key), for_key)
        v = self.value_convolution(ops, ops.linear(for_value, self.value), for_value)
        mixed = ops.attend(q, ops.groupwise(k, self.key_clip), v, self.spec, sinks, bias)
        return ops.linear(ops.pointwise("sigmoid_gate", mixed, gate), self.out)

    def _clipped(self, ops: Ops, x: Tensor, nth: int) -> Tensor:
        x = ops.groupwise(
            ops.pointwise("scale_columns", x, constant=self.scales[nth]), self.clips[nth]
        )
        return ops.pointwise("multiply", x, ops.from_host(self.log_scale)) if self.log_scale else x

    @classmethod
    def read(cls, config: Settings, weights: Weights, slides: bool, log_scale: LogScale) -> Self:
        own, hidden = "swa_" if slides else "", config.size("hidden_size")
        heads = config.size(f"{own}num_attention_heads", 24)
        dim, kv_key = config.size(f"{own}head_dim", 128), f"{own}num_key_value_heads"
        kv_heads = config.with_defaults(**{kv_key: 8}).divisor(kv_key, heads)
        functions = config.size("d_rel", 16)
        reach = config.size("sliding_window_size" if slides else "rel_extent", 1024)
        basis = weights.floats("rel_logits_proj.proj", functions, reach)
        basis = basis[:, np.arange(reach - 1, -1, -1)]
        longest = config.number("qk_l2_clip_threshold", 22.627416997969522)
        q, kv, dynamic = heads * dim, kv_heads * dim, 0 if slides else kv_heads
        outputs = {"wq_du": q, "gate_attn": q, "wr_du": heads * functions, "attn_sink_proj": heads}
        return cls(
            from_query=weights.linear(outputs, hidden),
            scales=(
                weights.vector(weights.floats("q_l2_clip.scale", heads, dim).ravel()),
                weights.vector(weights.floats("rel_l2_clip.scale", heads, functions).ravel()),
            ),
            clips=(
                Groupwise(kind="clip", groups=heads, constant=longest),
                Groupwise(
                    kind="clip", groups=heads, constant=config.number("rel_l2_clip_threshold", 8.0)
                ),
            ),
            log_scale=None if slides else log_scale,
            key=weights.linear({"wk_dv": kv}, hidden),
            key_convolution=ShortConvolution.read(config, weights.under("k_sconv"), kv, dynamic),
            key_clip=Groupwise(kind="clip", groups=kv_heads, constant=longest),
            value=weights.linear({"wv_dv": kv}, hidden),
            value_convolution=ShortConvolution.read(config, weights.under("v_sconv"), kv, dynamic),
            spec=Attention(
                heads=heads,
                kv_heads=kv_heads,
                head_dim=dim,
                scale=float(1 / np.sqrt(dim)),
                rope=None,
                v_norm=weights.plain_norm(dim, config.number("rms_norm_eps", 1e-6)),
                window=reach if slides else None,
                bias_basis=BiasBasis(
                    values=weights.vector(basis.ravel()), functions=functions, reach=reach
                ),
            ),
            out=weights.linear({"wo_ud": hidden}, q),
        )


def is_sliding(config: Settings, index: int) -> bool:
    count = config.size("num_hidden_layers")
    local = config.sizes("local_layer_ids") or [x for x in range(count) if (x + 1) % 6]
    usual = ["hybrid_sliding" if layer in local else "hybrid" for layer in range(count)]
    kind = config.one_each("layer_types", count, usual)[index]
    if kind not in ("hybrid", "hybrid_sliding"):
        config.refuse("layer_types")
    return bool(kind == "hybrid_sliding")
