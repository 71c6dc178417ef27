"""Layers that keep a state in the place of keys and values."""

from dataclasses import dataclass

import numpy as np

from ..backends.ops import Convolution, Matrix, Norm, Ops, Recurrence, Tensor, Vector
from ..weights.reader import Weights


@dataclass(frozen=True, kw_only=True)
class GatedDelta:
    qkv_and_gate: Matrix
    beta_and_steps: Matrix
    convolution: Convolution
    recurrence: Recurrence
    norm: Norm
    out: Matrix

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        heads, values = self.recurrence.heads, self.norm.width
        keys = self.recurrence.key_heads * self.recurrence.key_dim
        qkv, gate = split(ops, ops.linear(x, self.qkv_and_gate), 2 * keys + values, values)
        beta, steps = split(ops, ops.linear(x, self.beta_and_steps), heads, heads)
        q, k, v = split(ops, ops.convolve(qkv, self.convolution), keys, keys, values)
        mixed = ops.norm(ops.scan(q, k, v, steps, beta, self.recurrence), self.norm)
        return ops.linear(ops.pointwise("silu_gate", mixed, gate), self.out, residual)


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
