"""Kernels that work on the equal runs of a row's columns.

A run's last vector may spill into the next run, which then overwrites the spill.
"""

import numpy as np

from ...specs import CLIP_EPS
from ..runtime.jit import helper
from ..runtime.simd import Ptr, first, fma, lane_sum, load, splat, store
from ..runtime.threads import share
from .rowwise import exponentiate

KINDS = {"add": 0, "dot": 1, "softmax": 2, "clip": 3, "sinkhorn": 4}
ADD, DOT, SOFTMAX, CLIP, SINKHORN = KINDS.values()


def groupwise(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    kind: int,
    groups: int,
    length: int,
    constant: Ptr,
    rounds: int,
    x: Ptr,
    x_stride: int,
    out: Ptr,
    stride: int,
) -> None:
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        result = out + row * stride
        for group in range(groups):
            run, target = x + (row * x_stride + group * length), result + group * length
            if kind == ADD:
                for i in range(0, length, 16):
                    store(result + i, load(result + i) + load(run + i) if group else load(run + i))
            elif kind == DOT:
                result[group] = _dot(run, constant, length)
            elif kind == CLIP:
                factor = constant[0] / (np.sqrt(_dot(run, run, length)) + np.float32(CLIP_EPS))
                for i in range(0, length, 16):
                    store(target + i, load(run + i) * splat(min(factor, np.float32(1))))
            else:
                total = splat(exponentiate(run, length, target))
                for i in range(0, length, 16):
                    store(target + i, load(target + i) / total + splat(constant[0]))
        if kind == SINKHORN:
            for turn in range(2 * rounds - 1):
                along, across = (1, length) if turn % 2 else (length, 1)
                _divide_by_sums(result, length, along, across, constant[0])


@helper
def _dot(x: Ptr, y: Ptr, length: int) -> float:
    total = splat(0.0)
    for i in range(0, length, 16):
        left, right = first(load(x + i), length - i, 0.0), first(load(y + i), length - i, 0.0)
        total = fma(left, right, total)
    return lane_sum(total)


@helper
def _divide_by_sums(square: Ptr, size: int, along: int, across: int, eps: float) -> None:
    for line in range(size):
        total = np.float32(0)
        for i in range(size):
            total += square[line * across + i * along]
        for i in range(size):
            square[line * across + i * along] /= total + eps


def blend(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    parts: int,
    sums: int,
    length: int,
    weights: Ptr,
    weights_stride: int,
    x: Ptr,
    x_stride: int,
    has_residual: int,
    residual: Ptr,
    out: Ptr,
    stride: int,
) -> None:
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        runs = x + row * x_stride
        for nth in range(sums):
            factors, at = weights + (row * weights_stride + nth), row * stride + nth * length
            for i in range(0, length, 16):
                total = load(residual + (at + i)) if has_residual else splat(0.0)
                for part in range(parts):
                    total = fma(
                        splat(factors[part * sums]), load(runs + (part * length + i)), total
                    )
                store(out + (at + i), total)


def copy_runs(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    runs: int,
    length: int,
    x: Ptr,
    x_stride: int,
    x_gap: int,
    offset: int,
    gap: int,
    out: Ptr,
    stride: int,
) -> None:
    """Copy runs that start `x_gap` floats apart to places that are `gap` apart. Nothing spills."""
    start, stop = share(task, tasks, rows)
    whole = length // 16 * 16
    for row in range(start, stop):
        for run in range(runs):
            source = x + (row * x_stride + run * x_gap)
            target = out + (row * stride + offset + run * gap)
            for i in range(0, whole, 16):
                store(target + i, load(source + i))
            for i in range(whole, length):
                target[i] = source[i]


def start_heads(task: int, tasks: int, scratch: Ptr, rows: int, heads: int, starts: Ptr) -> None:
    """Write where each head's rows start, when every head has all the rows."""
    for head in range(heads + 1):
        starts[head] = head * rows
