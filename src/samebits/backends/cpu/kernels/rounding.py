"""Rounds floating-point weights to the engine's own formats of 8 and 4 bits."""

import numpy as np

from ...blocks import BLOCK
from ...specs import Array
from ..runtime.jit import helper
from ..runtime.program import run_once
from ..runtime.simd import (
    Ptr,
    Vec,
    as_int32,
    as_uint16,
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    minimum,
    splat,
    store,
)
from ..runtime.threads import Threads, share
from .products import strip

SCALE_BYTES = 2 * 16  # at the start of a block
ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to an integer


def quantize(threads: Threads, rows: Array, columns: Array, data: Array, bits: int) -> None:
    padding = -rows.shape[1] % BLOCK
    source = np.ascontiguousarray(np.pad(rows, ((0, 0), (0, padding))) if padding else rows)
    (_, groups, size), blocks = data.shape, source.shape[1] // BLOCK
    arguments = (source, len(source), columns, data, groups, blocks, size // blocks, bits)
    run_once(threads, _quantize, threads.count, *arguments, scratch_bytes=4 * BLOCK)


def _quantize(
    task: int,
    tasks: int,
    scratch: Ptr,
    source: Ptr,
    rows: int,
    columns: Ptr,
    out: Ptr,
    groups: int,
    blocks: int,
    size: int,
    bits: int,
) -> None:
    start, stop = share(task, tasks, rows)
    most = np.float32(1 << (bits - 1))
    for top_row in range(start, stop, 32):  # rows that share cache lines are done together
        for block in range(blocks):
            for row in range(top_row, min(top_row + 32, stop)):
                x = source + (row * blocks + block) * BLOCK
                left, right, column = load(x), load(x + 16), columns[row] % 16
                target = out + (strip(columns[row], groups) * blocks + block) * size
                scratch[0] = _best_scale(left, right, most, 0 if bits == 8 else 4)
                # Round the scale to bfloat16 first, so that the integers allow for it.
                as_uint16(target)[column] = top = (as_int32(scratch)[0] + 0x8000) >> 16
                as_int32(scratch)[0] = top << 16
                factor = np.float32(1) / scratch[0] if scratch[0] != 0 else np.float32(0)
                store(scratch, _levels(left, factor, most) + splat(ROUNDER))
                store(scratch + 16, _levels(right, factor, most) + splat(ROUNDER))
                levels, target = as_int32(scratch), target + SCALE_BYTES
                for i in range(16):
                    if bits == 8:
                        target[(i * 16 + column) * 2] = levels[2 * i]
                        target[(i * 16 + column) * 2 + 1] = levels[2 * i + 1]
                    else:
                        low, high = levels[i + (i & 12)] + 8, levels[i + (i & 12) + 4] + 8
                        target[((i >> 2) * 16 + column) * 4 + (i & 3)] = low | high << 4


@helper
def _levels(x: Vec, factor: float, most: float) -> Vec:
    """The nearest integers from -most to most - 1."""
    within = minimum(maximum(x * splat(factor), splat(-most)), splat(most - 1))
    return within + splat(ROUNDER) - splat(ROUNDER)


@helper
def _best_scale(left: Vec, right: Vec, most: float, reach: int) -> float:
    """Put the largest weight near the level -most, wherever the squared error is least."""
    high = lane_max(maximum(left, right))
    low = -lane_max(splat(0.0) - minimum(left, right))
    extreme = high if high > -low else low
    # The second term is zero, unless a weight is not finite; then the scale must show it.
    best, best_fit = -extreme / most + lane_sum((left + right) * splat(0.0)), np.float32(0)
    for i in range(2 * reach + 1):
        shift = i if i <= reach else reach - i
        factor = -(most + np.float32(shift) * np.float32(0.25)) / extreme
        a, b = _levels(left, factor, most), _levels(right, factor, most)
        overlap, norm = lane_sum(fma(left, a, right * b)), lane_sum(fma(a, a, b * b))
        if overlap * overlap > best_fit * norm * np.float32(1.00001):  # a tie is no gain
            best, best_fit = overlap / norm, overlap * overlap / norm
    return best
