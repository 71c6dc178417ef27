"""Kernels that treat each row on its own."""

import numpy as np

from ..runtime.jit import helper
from ..runtime.simd import Ptr, exp, first, fma, lane_max, lane_sum, load, maximum, splat, store
from ..runtime.threads import share

SCRATCH_BYTES = 256


@helper
def inverse_rms(x: Ptr, width: int, eps: float) -> float:
    squares = splat(0.0)
    for i in range(0, width, 16):
        value = first(load(x + i), width - i, 0.0)
        squares = fma(value, value, squares)
    return np.float32(1) / np.sqrt(lane_sum(squares) / np.float32(width) + eps)


@helper
def exponentiate(logits: Ptr, count: int, masses: Ptr) -> float:
    """Write unnormalised softmax weights, and return their sum."""
    top, total = splat(-np.inf), splat(0.0)
    for i in range(0, count, 16):
        top = maximum(first(load(logits + i), count - i, -np.inf), top)
    top = splat(lane_max(top))
    for i in range(0, count, 16):
        mass = first(exp(load(logits + i) - top), count - i, 0.0)
        store(masses + i, mass)
        total = total + mass
    return lane_sum(total)


@helper
def _centre(x: Ptr, width: int, out: Ptr) -> Ptr:
    total = splat(0.0)
    for i in range(0, width, 16):
        total = total + first(load(x + i), width - i, 0.0)
    mean = splat(lane_sum(total) / np.float32(width))
    for i in range(0, width, 16):
        store(out + i, load(x + i) - mean)
    return out


def norm(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    x: Ptr,
    weight: Ptr,
    centred: int,
    has_bias: int,
    bias: Ptr,
    groups: int,
    width: int,
    eps: Ptr,
    has_residual: int,
    residual: Ptr,
    out: Ptr,
    stride: int,
) -> None:
    """Normalise each group of `width` columns.

    A group's last vector may spill, and the next group overwrites that.
    """
    start, stop = share(task, tasks, rows)
    for row in range(start * stride, stop * stride, stride):
        for group in range(0, groups * width, width):
            source = x + (row + group)
            if centred:
                source = _centre(source, width, out + row)
            scale = splat(inverse_rms(source, width, eps[0]))
            for i in range(group, group + width, 16):
                value = load(source + (i - group)) * scale * load(weight + i)
                if has_bias:
                    value = value + load(bias + i)
                if has_residual:
                    value = load(residual + (row + i)) + value
                store(out + (row + i), value)


def copy_rows(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    has_indices: int,
    indices: Ptr,
    x: Ptr,
    x_stride: int,
    width: int,
    out: Ptr,
    stride: int,
) -> None:
    """Copy rows. The rest of a row's last vector is written as zeros."""
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        source = x + (indices[row] if has_indices else row) * x_stride
        for i in range(0, width, 16):
            store(out + (row * stride + i), first(load(source + i), width - i, 0.0))


def pick_columns(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    x: Ptr,
    x_stride: int,
    columns: Ptr,
    width: int,
    out: Ptr,
    stride: int,
) -> None:
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        for i in range(width):
            out[row * stride + i] = x[row * x_stride + columns[i]]
