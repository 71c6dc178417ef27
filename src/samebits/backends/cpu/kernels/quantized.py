"""Weight packing, matrix products and embedding lookups for weights of 8 or 4 bits.

A weight is stored as [panel, group, block of 32 inputs, bytes]; `dots.py` describes the
bytes, and `matmul.py` the order of the outputs.
"""

from typing import Any

import numpy as np

from ...ops import Array, MatrixSpec
from ..runtime.jit import helper, section
from ..runtime.memory import Arena, round_up
from ..runtime.program import run_once
from ..runtime.simd import (
    Ptr,
    Vec,
    as_int32,
    as_uint16,
    first,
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
from .chain import PANELS, streams
from .dots import BLOCK, ROWS, SCALE_BYTES, block_bytes, dots, round_block
from .products import Ending, count_groups, finish, linear_kernel, strip

AHEAD = 1024  # bytes between a lone tile's loads and its prefetches
ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to an integer


class QuantizedWeights:
    def __init__(self, spec: MatrixSpec, arena: Arena) -> None:
        self.data = self.pointer = arena.take(
            self.shape(spec), np.int8 if spec.bits == 8 else np.uint8
        )
        _, groups, blocks, size = self.data.shape
        self.layout, self.bits = (groups, blocks, size), spec.bits
        self.linear, self.embed, self.scratch_bytes = linear, embed, 4 * ROWS * 64

    @staticmethod
    def shape(spec: MatrixSpec) -> tuple[int, ...]:
        assert spec.bits
        return (
            PANELS,
            count_groups(spec),
            round_up(spec.inputs, BLOCK) // BLOCK,
            block_bytes(spec.bits),
        )

    def write(self, threads: Threads, columns: Array, rows: Array) -> None:
        padding = -rows.shape[1] % BLOCK
        source = np.ascontiguousarray(np.pad(rows, ((0, 0), (0, padding))) if padding else rows)
        arguments: Any = (
            source,
            len(source),
            columns,
            self.data.view(np.uint8),
            *self.layout,
            self.bits,
        )
        run_once(threads, _quantize, threads.count, *arguments, scratch_bytes=256)


def _quantize(
    task: int,
    tasks: int,
    scratch: Ptr,
    source: Ptr,
    rows: int,
    places: Ptr,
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
                left, right, column = load(x), load(x + 16), places[row] % 16
                target = out + (strip(places[row], groups) * blocks + block) * size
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


def round_rows(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    x: Ptr,
    x_stride: int,
    width: int,
    weight: Ptr,
    words: int,
    out: Ptr,
    stride: int,
) -> None:
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        for k in range(0, width, BLOCK):
            block = x + (row * x_stride + k)
            if width - k < BLOCK:  # what lies past the width must not reach the scale
                for i in range(0, BLOCK, 16):
                    store(scratch + i, first(load(block + i), width - k - i, 0.0))
                block = scratch
            round_block(block, out + (row * stride + k // BLOCK * words), weight)


@section
def multiply(
    items: tuple[int, int],
    inputs: tuple[Ptr, int, int],
    weights: tuple[Ptr, int, int, int],
    chosen: tuple[int, int, int],
    ending: Ending,
    scratch: Ptr,
) -> None:
    """As `matmul.multiply`."""
    (start, stop), (x, x_stride, rows), (weight, groups, blocks, size) = items, inputs, weights
    first_group, count, following = chosen
    tiles, length = (rows + ROWS - 1) // ROWS, blocks * size
    pace, gap = (64 + tiles - 1) // tiles, groups * length
    for group in range(start // tiles, (stop + tiles - 1) // tiles):
        w = weight + (first_group + group) * length
        next_group = weight + following * length if group == count - 1 else w + length
        for tile in range(max(start - group * tiles, 0), min(stop - group * tiles, tiles)):
            # Each tile fetches its part of the next group, so memory never falls idle.
            ahead = next_group + min(tile * pace, 64 - pace) * length // 64
            if tiles == 1:
                ahead = w + AHEAD
            top, bottom = share(tile, tiles, rows)
            dots(
                x + top * x_stride,
                x_stride,
                bottom - top,
                w,
                gap,
                blocks,
                scratch,
                streams(ahead, gap),
                pace,
            )
            finish(scratch, top, bottom, first_group, group, ending)


linear = linear_kernel(multiply, ROWS)


def embed(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    tokens: Ptr,
    weight: Ptr,
    groups: int,
    blocks: int,
    size: int,
    scale: Ptr,
    out: Ptr,
    stride: int,
) -> None:
    """Read rows back out of an 8-bit weight."""
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        first_block, column = strip(tokens[row], groups) * blocks, tokens[row] % 16
        for block in range(blocks):
            source = weight + (first_block + block) * size
            as_int32(scratch)[0] = as_uint16(source)[column] << 16
            for k in range(BLOCK):
                level = source[SCALE_BYTES + (k // 2 * 16 + column) * 2 + k % 2]
                out[row * stride + block * BLOCK + k] = np.float32(level) * scratch[0] * scale[0]
