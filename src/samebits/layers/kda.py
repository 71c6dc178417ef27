"""Kimi's delta attention: the gated delta rule, with a decay for each key dimension."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..backends.ops import Ops
from ..backends.specs import Convolution, Matrix, Norm, Recurrence, Tensor, Vector
from ..checkpoints.config.settings import Settings
from ..weights.reader import Weights
from .recurrent import split
from .sizes import Sizes


@dataclass(frozen=True, kw_only=True)
class DeltaAttention:
    qkv: Matrix
    narrow: Matrix  # the low-rank inputs of the decay and of the gate, and then beta
    decay: Matrix
    gate: Matrix
    convolution: Convolution
    rates: Vector  # for each key dimension
    # A log decay is this times sigmoid(rate * x). If None, it is rate * softplus(x).
    least_log_decay: float | None
    recurrence: Recurrence
    norm: Norm
    out: Matrix

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        heads, dim = self.recurrence.heads, self.recurrence.key_dim
        qkv = ops.convolve(ops.linear(x, self.qkv), self.convolution)
        decay, gate, beta = split(ops, ops.linear(x, self.narrow), dim, dim, heads)
        q, k, v = split(ops, qkv, *[heads * dim] * 3)
        mixed = ops.scan(q, k, v, self._log_decays(ops, decay), beta, self.recurrence)
        mixed = ops.norm(mixed, self.norm)
        gated = ops.pointwise("sigmoid_gate", mixed, ops.linear(gate, self.gate))
        return ops.linear(gated, self.out, residual)

    def _log_decays(self, ops: Ops, low_rank: Tensor) -> Tensor:
        x = ops.linear(low_rank, self.decay)
        if self.least_log_decay is None:
            return ops.pointwise("scale_columns", ops.pointwise("softplus", x), constant=self.rates)
        x = ops.pointwise("scale_columns", x, constant=self.rates)
        return ops.pointwise("sigmoid", x, constant=self.least_log_decay)

    @classmethod
    def read(
        cls,
        config: Settings,
        weights: Weights,
        sizes: Sizes,
        rates_shape: tuple[int, ...],
        least_log_decay: float | None = None,
    ) -> Self:
        """Read the layer's weights. `rates_shape` is that of `A_log`, with -1 for the heads."""
        own = config.section("linear_attn_config")
        heads = own.size("num_heads", config.size("linear_num_heads"))
        dim = own.size("head_dim", config.size("linear_head_dim", 128))
        taps = own.size("short_conv_kernel_size", config.size("linear_conv_kernel_dim", 4))
        width, hidden = heads * dim, sizes.hidden
        if weights.has("rates"):  # a GGUF file stores the rates, not their logarithms
            rates = weights.floats("rates", heads)
        else:
            shape = [heads if size < 0 else size for size in rates_shape]
            rates = -weights.exp(weights.floats("A_log", *shape).ravel())
        rates = rates[np.arange(width) // dim]
        parts = [f"{x}_conv1d.weight" for x in "qkv"]
        filters = weights.joined_floats("conv1d.weight", parts, width, 1, taps)
        narrow = {"f_a_proj": dim, "g_a_proj": dim, "b_proj": heads}
        return cls(
            qkv=weights.linear({f"{x}_proj": width for x in "qkv"}, hidden),
            narrow=weights.linear(narrow, hidden, never_quantize=True),
            decay=weights.linear(
                {"f_b_proj": width}, dim, bias=weights.floats("dt_bias", width), never_quantize=True
            ),
            gate=weights.linear({"g_b_proj": width}, dim),
            convolution=Convolution(
                weight=weights.vector(filters[:, 0].T.ravel()),
                bias=weights.vector(np.zeros(3 * width)),
                width=3 * width,
                taps=taps,
                silu=True,
            ),
            rates=weights.vector(rates if least_log_decay is None else -rates),
            least_log_decay=least_log_decay,
            recurrence=Recurrence(
                heads=heads,
                key_heads=heads,
                key_dim=dim,
                value_dim=dim,
                rates=None,
                step_bias=None,
                delta_rule=True,
            ),
            norm=weights.head_norm("o_norm", heads, dim, sizes.eps),
            out=weights.linear({"o_proj": hidden}, width),
        )
