"""Layers that keep a state in the place of keys and values."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from ..backends.ops import Ops
from ..backends.specs import Convolution, Matrix, Norm, Recurrence, Tensor, Vector
from ..checkpoints.config.settings import Settings
from ..weights.reader import Weights
from .sizes import Sizes


def read_delta_projections(
    weights: Weights, hidden: int, layer: Recurrence
) -> tuple[Matrix, Matrix]:
    keys, values = layer.key_heads * layer.key_dim, layer.heads * layer.value_dim
    wide = {"in_proj_qkv": 2 * keys + values, "in_proj_z": values}
    narrow = {"in_proj_b": layer.heads, "in_proj_a": layer.heads}
    return weights.linear(wide, hidden), weights.linear(narrow, hidden, never_quantize=True)


@dataclass(frozen=True, kw_only=True)
class GatedDelta:
    qkv_and_gate: Matrix
    beta_and_steps: Matrix
    convolution: Convolution
    recurrence: Recurrence
    norm: Norm
    out: Matrix
    gating: Literal["silu_gate", "sigmoid_gate"] = "silu_gate"

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        heads, values = self.recurrence.heads, self.norm.width
        keys = self.recurrence.key_heads * self.recurrence.key_dim
        qkv, gate = split(ops, ops.linear(x, self.qkv_and_gate), 2 * keys + values, values)
        beta, steps = split(ops, ops.linear(x, self.beta_and_steps), heads, heads)
        q, k, v = split(ops, ops.convolve(qkv, self.convolution), keys, keys, values)
        mixed = ops.norm(ops.scan(q, k, v, steps, beta, self.recurrence), self.norm)
        return ops.linear(ops.pointwise(self.gating, mixed, gate), self.out, residual)

    @classmethod
    def read(
        cls,
        config: Settings,
        weights: Weights,
        sizes: Sizes,
        projections: Callable[
            [Weights, int, Recurrence], tuple[Matrix, Matrix]
        ] = read_delta_projections,
    ) -> Self:
        heads = config.size("linear_num_value_heads")
        recurrence = Recurrence(
            heads=heads,
            key_heads=config.divisor("linear_num_key_heads", heads),
            key_dim=config.size("linear_key_head_dim"),
            value_dim=config.size("linear_value_head_dim"),
            delta_rule=True,
            **read_decay(weights, heads),
        )
        keys, values = recurrence.key_heads * recurrence.key_dim, heads * recurrence.value_dim
        qkv_and_gate, beta_and_steps = projections(weights, sizes.hidden, recurrence)
        taps = config.size("linear_conv_kernel_dim")
        return cls(
            qkv_and_gate=qkv_and_gate,
            beta_and_steps=beta_and_steps,
            convolution=read_convolution(
                weights.under("conv1d"), 2 * keys + values, taps, bias=False, silu=True
            ),
            recurrence=recurrence,
            norm=weights.head_norm("norm", heads, recurrence.value_dim, sizes.eps),
            out=weights.linear({"out_proj": sizes.hidden}, values),
        )


@dataclass(frozen=True, kw_only=True)
class Mamba2:
    """A Mamba-2 layer. Its papers call the value x, the key B and the query C."""

    projection: Matrix
    convolution: Convolution
    recurrence: Recurrence
    norm: Norm
    out: Matrix

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        heads, values = self.recurrence.heads, self.norm.width
        keys = self.recurrence.key_heads * self.recurrence.key_dim
        projected = ops.linear(x, self.projection)
        gate, vkq, steps = split(ops, projected, values, values + 2 * keys, heads)
        v, k, q = split(ops, ops.convolve(vkq, self.convolution), values, keys, keys)
        mixed = ops.pointwise("silu_gate", ops.scan(q, k, v, steps, None, self.recurrence), gate)
        return ops.linear(ops.norm(mixed, self.norm), self.out, residual)

    @classmethod
    def read(cls, config: Settings, weights: Weights, sizes: Sizes, values: int) -> Self:
        """Read a layer under Granite's config keys. `values` is the width of all heads together."""
        heads, bias = config.divisor("mamba_n_heads", values), config.flag("mamba_proj_bias")
        recurrence = Recurrence(
            heads=heads,
            key_heads=config.divisor("mamba_n_groups", heads),
            key_dim=config.size("mamba_d_state"),
            value_dim=values // heads,
            step_limits=_read_step_limits(config),
            delta_rule=False,
            skips=weights.vector(weights.floats("D", heads)),
            **read_decay(weights, heads),
        )
        convolved, hidden = values + 2 * recurrence.key_heads * recurrence.key_dim, sizes.hidden
        taps, conv_bias = config.size("mamba_d_conv"), config.flag("mamba_conv_bias", True)
        return cls(
            projection=weights.linear({"in_proj": values + convolved + heads}, hidden, bias=bias),
            convolution=read_convolution(
                weights.under("conv1d"), convolved, taps, bias=conv_bias, silu=True
            ),
            recurrence=recurrence,
            norm=replace(weights.norm("norm", values, sizes.eps), groups=recurrence.key_heads),
            out=weights.linear({"out_proj": hidden}, values, bias=bias),
        )


@dataclass(frozen=True, kw_only=True)
class ShortConv:
    """A convolution with a gate on each side."""

    projection: Matrix
    convolution: Convolution
    out: Matrix

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        width = self.convolution.width
        before, after, x = split(ops, ops.linear(x, self.projection), width, width, width)
        mixed = ops.convolve(ops.pointwise("multiply", before, x), self.convolution)
        return ops.linear(ops.pointwise("multiply", after, mixed), self.out, residual)


def split(ops: Ops, x: Tensor, *widths: int) -> list[Tensor]:
    stops = np.cumsum(widths).tolist()
    return [ops.columns(x, stop - width, stop) for width, stop in zip(widths, stops, strict=True)]


def read_convolution(
    weights: Weights, width: int, taps: int, *, bias: bool, silu: bool
) -> Convolution:
    return Convolution(
        weight=weights.vector(weights.floats("weight", width, 1, taps)[:, 0].T.ravel()),
        bias=weights.vector(weights.floats("bias", width) if bias else np.zeros(width)),
        width=width,
        taps=taps,
        silu=silu,
    )


def read_decay(weights: Weights, heads: int) -> dict[str, Vector]:
    """Read the decay fields of `Recurrence` from tensors with transformers' usual names."""
    if weights.has("rates"):  # a GGUF file stores the rates, not their logarithms
        rates = weights.floats("rates", heads)
    else:
        rates = -weights.exp(weights.floats("A_log", heads))
    return {
        "rates": weights.vector(rates),
        "step_bias": weights.vector(weights.floats("dt_bias", heads)),
    }


def _read_step_limits(config: Settings) -> tuple[float, float]:
    """Read `time_step_limit`.

    JSON has no infinity, so transformers writes an object in its place.
    """
    given = config.one_each("time_step_limit", 2, [0.0, math.inf])
    least, most = (math.inf if x == {"__float__": "Infinity"} else x for x in given)
    if not (isinstance(least, int | float) and isinstance(most, int | float) and least <= most):
        config.refuse("time_step_limit")
    return least, most
