"""Functions of single float32 values."""

import triton
import triton.language as tl


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, 1.0 + tl.exp(-x))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(x, 1.0 + tl.exp(-x))


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    """GELU in its tanh form. (1 + tanh(u)) / 2 is the sigmoid of 2u."""
    return x * sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))


@triton.jit
def softcap(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    falling = tl.exp(tl.abs(x) * (-2.0 / cap))
    size = tl.div_rn(1.0 - falling, 1.0 + falling) * cap
    return tl.where(x < 0, -size, size)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """max(x, 0) + log(1 + exp(-|x|)), where a series keeps what adding 1 would round away."""
    small = tl.exp(-tl.abs(x))
    series = small * (1.0 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4))))
    return tl.where(x > 0, x, 0.0) + tl.where(small < 1 / 64, series, tl.log(1.0 + small))


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Clamp a value, but keep a NaN."""
    return tl.where(x < low, low, tl.where(x > high, high, x))
