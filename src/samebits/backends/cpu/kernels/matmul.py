"""Weight packing, matrix products and embedding lookups for floating-point weights.

Outputs are computed in groups of 64, as four panels of 16. A weight is stored as
[panel, group, k, output], so a product reads four long streams. In bfloat16, k advances by pairs:
[panel, group, k / 2, output, 2]. In a gated weight each group holds 32 outputs of the first half
and then the 32 that they multiply.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...ops import BFLOAT16, Array, MatrixSpec
from ..runtime.jit import helper
from ..runtime.memory import GROUP, Arena, round_up
from ..runtime.program import run_once
from ..runtime.simd import Ptr, as_int64, cast_like, exp, load, splat, store
from ..runtime.threads import Threads, share
from .chain import PANELS, ROWS, chain, streams

HALF = GROUP // 2
RUN = 512  # values of k that a few tiles finish together, while those weights are close at hand
FEW = 8
SCRATCH_BYTES = 4 * FEW * ROWS * GROUP
SILU, GATED, RESIDUAL = 1, 2, 4  # the bits of a product's mode
ACTIVATIONS = {None: 0, "silu": SILU}


@dataclass(frozen=True)
class Packed:
    spec: MatrixSpec
    data: Array  # [panel, group, k, 16], or as `quantized` has it
    bias: Array  # [group, GROUP]

    @property
    def layout(self) -> tuple[int, int, int]:
        """For the kernels: the groups, the depth and how many values of k interleave. When
        quantised: the groups, the blocks and the bytes of one.
        """
        _, groups, depth, size = self.data.shape
        if self.spec.bits:
            return groups, depth, size
        return groups, depth, 2 if self.data.dtype == BFLOAT16 else 1


def mode_of(spec: MatrixSpec, has_residual: bool) -> int:
    """What `finish` does to the sums."""
    mode = ACTIVATIONS[spec.activation]
    if spec.gated:
        mode |= GATED
    if has_residual:
        mode |= RESIDUAL
    return mode


def columns(spec: MatrixSpec) -> Array:
    """The packed column of each output."""
    outputs = np.arange(spec.outputs)
    if not spec.gated:
        return outputs
    side, index = np.divmod(outputs, spec.outputs // 2)
    return index // HALF * GROUP + side * HALF + index % HALF


@helper
def strip(column: int, groups: int) -> int:
    """Which [panel, group] holds a packed column."""
    return column % GROUP // 16 * groups + column // GROUP


def count_groups(spec: MatrixSpec) -> int:
    halves = 2 if spec.gated else 1
    return halves * round_up(spec.outputs // halves, GROUP) // GROUP


def pack(threads: Threads, arena: Arena, spec: MatrixSpec, pieces: Iterable[Array]) -> Array:
    paired = spec.dtype == BFLOAT16
    depth = round_up(spec.inputs, 2 if paired else 1)
    data = arena.take((PANELS, count_groups(spec), depth, 16), spec.dtype)
    word: Any = np.uint16 if spec.dtype == np.float16 else np.uint32
    places = columns(spec)
    for piece in pieces:
        if depth > spec.inputs:
            piece = np.pad(piece, ((0, 0), (0, 1)))
        source = np.ascontiguousarray(piece).view(word)
        arguments = (source, *source.shape, places, data.view(word), data.shape[1])
        run_once(threads, _transpose, threads.count, *arguments, scratch_bytes=SCRATCH_BYTES)
        places = places[len(piece) :]
    return data


def _transpose(
    task: int,
    tasks: int,
    scratch: Ptr,
    source: Ptr,
    rows: int,
    words: int,
    places: Ptr,
    out: Ptr,
    groups: int,
) -> None:
    start, stop = share(task, tasks, rows)
    targets = as_int64(scratch)
    for row in range(start, stop, 16):  # sixteen rows fill whole cache lines
        count = min(16, stop - row)
        for i in range(count):
            targets[i] = strip(places[row + i], groups) * words * 16 + places[row + i] % 16
        for word in range(words):
            for i in range(count):
                out[targets[i] + word * 16] = source[(row + i) * words + word]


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
    if rows == 0:
        return
    tiles, gap = (rows + ROWS - 1) // ROWS, groups * depth * 16
    pace = (16 + tiles - 1) // tiles
    run = min(RUN, depth) if tiles <= FEW else depth
    start, stop = share(task, tasks, groups * tiles)
    for group in range(start // tiles, (stop + tiles - 1) // tiles):
        for k in range(0, depth, run):
            w, length = weight + (group * depth + k) * 16, min(run, depth - k)
            for tile in range(max(start - group * tiles, 0), min(stop - group * tiles, tiles)):
                # Each tile fetches its part of the next run, so memory never falls idle.
                ahead = w + (run * 16 + min(tile * pace, 16 - pace) * length)
                top, bottom = share(tile, tiles, rows)
                part = x + (top * x_stride + k)
                # Between runs, every tile's sums must be kept.
                sums = scratch + top * GROUP if run < depth else scratch
                chain(
                    part,
                    x_stride,
                    bottom - top,
                    streams(w, gap),
                    16,
                    length,
                    sums,
                    GROUP,
                    k > 0,
                    streams(ahead, gap),
                    pace,
                )
                if k + length == depth:
                    finish(sums, top, bottom, group, bias, mode, residual, out, stride)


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
    """Add the bias to a tile of sums, do what the mode says, and store it."""
    bias = biases + group * GROUP
    width = HALF if mode & GATED else GROUP
    for row in range(top, bottom):
        own = sums + (row - top) * GROUP
        for i in range(0, width, 16):
            place = row * stride + group * width + i
            value = load(own + i) + load(bias + i)
            if mode & SILU:
                value = value / (splat(1.0) + exp(splat(0.0) - value))
            if mode & GATED:
                value = value * (load(own + HALF + i) + load(bias + HALF + i))
            if mode & RESIDUAL:
                value = load(residual + place) + value
            store(out + place, value)


def embed(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    tokens: Ptr,
    weight: Ptr,
    groups: int,
    depth: int,
    pair: int,
    scale: Ptr,
    out: Ptr,
    stride: int,
) -> None:
    """Read rows back out of a packed weight, so that a tied head is stored once."""
    start, stop = share(task, tasks, rows)
    gathered = cast_like(scratch, weight)
    for row in range(start, stop):
        column = weight + (strip(tokens[row], groups) * depth * 16 + tokens[row] % 16 * pair)
        for k in range(depth):
            within = k & (pair - 1)
            gathered[k] = column[(k - within) * 16 + within]
        for k in range(0, depth, 16):
            store(out + (row * stride + k), load(gathered + k) * splat(scale[0]))
