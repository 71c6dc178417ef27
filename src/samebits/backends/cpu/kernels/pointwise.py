"""Elementwise kernels: activations, soft caps, sums and products."""

import numpy as np

from ..runtime.jit import helper
from ..runtime.simd import Ptr, Vec, exp, fma, load, maximum, minimum, sign, splat, sqrt, store
from ..runtime.threads import share

ADD, MULTIPLY, SIGMOID_GATE, SILU_GATE, SOFTCAP, SIGMOID, SOFTPLUS, SIGNED_ROOT = range(8)
KINDS = {
    **dict.fromkeys(("add", "shift", "shift_columns"), ADD),
    **dict.fromkeys(("multiply", "scale", "scale_columns"), MULTIPLY),
    "sigmoid_gate": SIGMOID_GATE,
    "silu_gate": SILU_GATE,
    "softcap": SOFTCAP,
    "sigmoid": SIGMOID,
    "softplus": SOFTPLUS,
    "signed_root": SIGNED_ROOT,
}
GELU_LINEAR = 2 * 0.7978845608028654  # twice the root of 2 / pi
GELU_CUBIC = GELU_LINEAR * 0.044715
# Abramowitz and Stegun's 7.1.26, which gives erfc within 1.5e-7.
ERFC_SCALE = 0.3275911 * 0.7071067811865476
A1, A2, A3, A4, A5 = 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429


@helper
def times_sigmoid(x: Vec, of: Vec) -> Vec:
    return x / (splat(1.0) + exp(splat(0.0) - of))


@helper
def gelu_tanh(x: Vec) -> Vec:
    """GELU in its tanh form. (1 + tanh(u)) / 2 is the sigmoid of 2u."""
    return times_sigmoid(x, x * fma(x * x, splat(GELU_CUBIC), splat(GELU_LINEAR)))


@helper
def gelu(x: Vec) -> Vec:
    """Exact GELU: max(x, 0) - |x| * erfc(|x| / sqrt(2)) / 2."""
    size = maximum(splat(0.0) - x, x)
    t = splat(1.0) / fma(size, splat(ERFC_SCALE), splat(1.0))
    series = fma(fma(splat(A5), t, splat(A4)), t, splat(A3))
    series = fma(fma(series, t, splat(A2)), t, splat(A1))
    factor = size * splat(-0.5) * t * series
    return fma(factor, exp(x * x * splat(-0.5)), maximum(splat(0.0), x))


@helper
def softplus(x: Vec) -> Vec:
    """max(x, 0) + log(1 + exp(-|x|)). The logarithm is twice the inverse tanh of at most 1/3."""
    small = exp(minimum(splat(0.0) - x, x))
    ratio, series = small / (small + splat(2.0)), splat(0.0)
    for odd in range(15, 0, -2):
        series = fma(series, ratio * ratio, splat(np.float32(2) / np.float32(odd)))
    return fma(series, ratio, maximum(splat(0.0), x))


@helper
def softcap(x: Vec, cap: float) -> Vec:
    falling = exp(x * splat(np.float32(-2) / cap))
    return (splat(1.0) - falling) / (splat(1.0) + falling) * splat(cap)


def pointwise(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    kind: int,
    x: Ptr,
    x_stride: int,
    y: Ptr,
    y_stride: int,
    y_is_one_column: int,
    width: int,
    out: Ptr,
    stride: int,
) -> None:
    """An elementwise operation. Constants come as a `y` with a stride of 0."""
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        second = y + row * y_stride
        for i in range(0, width, 16):
            value = load(x + (row * x_stride + i))
            other = splat(second[0]) if y_is_one_column else load(second + i)
            if kind == ADD:
                value = value + other
            elif kind == MULTIPLY:
                value = value * other
            elif kind == SIGMOID_GATE:
                value = times_sigmoid(value, other)
            elif kind == SILU_GATE:
                value = times_sigmoid(value * other, other)
            elif kind == SOFTCAP:
                value = softcap(value, second[0])
            elif kind == SIGMOID:
                value = times_sigmoid(other, value)
            elif kind == SOFTPLUS:
                value = softplus(value)
            else:
                value = sign(value) * sqrt(maximum(other, value * sign(value)))
            store(out + (row * stride + i), value)
