"""What acts on each number alone: activations, soft caps, sums and products."""

import numpy as np

from ..runtime.jit import helper
from ..runtime.simd import Ptr, Vec, exp, fma, load, splat, store
from ..runtime.threads import share

KINDS = {"add": 0, "multiply": 1, "scale": 2, "softcap": 3}
ADD, MULTIPLY, SCALE, SOFTCAP = KINDS.values()
GELU_LINEAR = 2 * 0.7978845608028654  # twice the root of 2 / pi
GELU_CUBIC = GELU_LINEAR * 0.044715


@helper
def times_sigmoid(x: Vec, of: Vec) -> Vec:
    return x / (splat(1.0) + exp(splat(0.0) - of))


@helper
def gelu_tanh(x: Vec) -> Vec:
    """(1 + tanh(u)) / 2 is the sigmoid of 2u."""
    return times_sigmoid(x, x * fma(x * x, splat(GELU_CUBIC), splat(GELU_LINEAR)))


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
    constant: Ptr,
    width: int,
    out: Ptr,
    stride: int,
) -> None:
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        for i in range(0, width, 16):
            value = load(x + (row * x_stride + i))
            if kind == ADD:
                value = value + load(y + (row * y_stride + i))
            elif kind == MULTIPLY:
                value = value * load(y + (row * y_stride + i))
            elif kind == SCALE:
                value = value * splat(constant[0])
            else:
                value = softcap(value, constant[0])
            store(out + (row * stride + i), value)
