"""Weight packing, matrix products and embedding lookups for floating-point weights.

A weight is stored as [group of 64 outputs, k, output], so a product reads it as one stream.
In bfloat16, k advances by pairs: [group, k / 2, output, 2]. In a gated weight each group holds
32 gates and then the 32 values that they gate.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base import BFLOAT16, Array, MatrixSpec
from .chain import ROWS, chain
from .jit import helper
from .memory import GROUP, Arena, round_up
from .program import run_once
from .simd import Ptr, as_int64, cast_like, exp, load, splat, store
from .threads import Threads, share

HALF = GROUP // 2
SCRATCH_BYTES = 4096
AHEAD = 128  # weights between a lone tile's loads and its prefetches
PLAIN, RESIDUAL, GATED = range(3)


@dataclass(frozen=True)
class Packed:
    spec: MatrixSpec
    data: Array  # [group, k, GROUP] whatever the order within a group, or as `quantized` has it
    bias: Array  # [group, GROUP]

    @property
    def layout(self) -> tuple[int, int]:
        """For the kernels: the depth and how many values of k interleave, or else the number of
        blocks and the bytes of one.
        """
        _, depth, size = self.data.shape
        return depth, size if self.spec.bits else 2 if self.data.dtype == BFLOAT16 else 1

    @property
    def width(self) -> int:
        return self.spec.outputs // 2 if self.spec.gated else self.spec.outputs


def columns(spec: MatrixSpec) -> Array:
    """The packed column of each output."""
    outputs = np.arange(spec.outputs)
    if not spec.gated:
        return outputs
    side, index = np.divmod(outputs, spec.outputs // 2)
    return index // HALF * GROUP + side * HALF + index % HALF


def count_groups(spec: MatrixSpec) -> int:
    halves = 2 if spec.gated else 1
    return halves * round_up(spec.outputs // halves, GROUP) // GROUP


def pack(threads: Threads, arena: Arena, spec: MatrixSpec, pieces: Iterable[Array]) -> Array:
    paired = spec.dtype == BFLOAT16
    depth = round_up(spec.inputs, 2 if paired else 1)
    data = arena.take((count_groups(spec), depth, GROUP), spec.dtype)
    word: Any = np.uint16 if spec.dtype == np.float16 else np.uint32
    places = columns(spec)
    for piece in pieces:
        if depth > spec.inputs:
            piece = np.pad(piece, ((0, 0), (0, 1)))
        source = np.ascontiguousarray(piece).view(word)
        arguments = (source, *source.shape, places, data.view(word))
        run_once(threads, _transpose, threads.count, *arguments, scratch_bytes=SCRATCH_BYTES)
        places = places[len(piece) :]
    return data


def _transpose(
    task: int, tasks: int, scratch: Ptr, source: Ptr, rows: int, words: int, places: Ptr, out: Ptr
) -> None:
    start, stop = share(task, tasks, rows)
    targets = as_int64(scratch)
    for row in range(start, stop, 16):  # sixteen rows fill whole cache lines
        count = min(16, stop - row)
        for i in range(count):
            targets[i] = places[row + i] // GROUP * words * GROUP + places[row + i] % GROUP
        for word in range(words):
            for i in range(count):
                out[targets[i] + word * GROUP] = source[(row + i) * words + word]


def linear(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    x: Ptr,
    x_stride: int,
    weight: Ptr,
    groups: int,
    depth: int,
    pair: int,
    bias: Ptr,
    mode: int,
    residual: Ptr,
    out: Ptr,
    stride: int,
) -> None:
    start, stop = share(task, tasks, groups)
    tiles, panel = (rows + ROWS - 1) // ROWS, 16 * pair
    for group in range(start, stop):
        w = weight + group * depth * GROUP
        panels = (w, w + panel, w + 2 * panel, w + 3 * panel)
        for tile in range(tiles):
            if tiles == 1:
                to, gap, pace = w + AHEAD, panel, GROUP
            else:  # each tile fetches its part of the next group, so memory never falls idle
                gap, pace = depth * 16, (16 + tiles - 1) // tiles
                to = w + (depth * GROUP + min(tile * pace, 16 - pace) * depth)
            ahead = (to, to + gap, to + 2 * gap, to + 3 * gap)
            top, bottom = share(tile, tiles, rows)
            part, count = x + top * x_stride, bottom - top
            chain(part, x_stride, count, panels, GROUP, depth, scratch, GROUP, False, ahead, pace)
            finish(scratch, top, bottom, group, bias, mode, residual, out, stride)


@helper
def finish(
    sums: Ptr,
    top: int,
    bottom: int,
    group: int,
    biases: Ptr,
    mode: int,
    residual: Ptr,
    out: Ptr,
    stride: int,
) -> None:
    """Add the bias to a tile of sums, then gate it or add the residual, and store it."""
    bias = biases + group * GROUP
    for row in range(top, bottom):
        own = sums + (row - top) * GROUP
        if mode == GATED:
            for i in range(0, HALF, 16):
                gate = load(own + i) + load(bias + i)
                value = load(own + HALF + i) + load(bias + HALF + i)
                silu = gate / (splat(1.0) + exp(splat(0.0) - gate))
                store(out + (row * stride + group * HALF + i), silu * value)
        else:
            for i in range(0, GROUP, 16):
                place, value = row * stride + group * GROUP + i, load(own + i) + load(bias + i)
                store(out + place, load(residual + place) + value if mode == RESIDUAL else value)


def embed(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    tokens: Ptr,
    weight: Ptr,
    depth: int,
    pair: int,
    scale: Ptr,
    out: Ptr,
    stride: int,
) -> None:
    """Read rows back out of a packed weight, so that a tied head is stored once."""
    start, stop = share(task, tasks, rows)
    gathered = cast_like(scratch, weight)
    for k in range(depth, stride):
        gathered[k] = 0
    for row in range(start, stop):
        column = weight + (tokens[row] // GROUP * depth * GROUP + tokens[row] % GROUP * pair)
        for k in range(depth):
            within = k & (pair - 1)
            gathered[k] = column[(k - within) * GROUP + within]
        for k in range(0, stride, 16):
            store(out + (row * stride + k), load(gathered + k) * splat(scale[0]))
