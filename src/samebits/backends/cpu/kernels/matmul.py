"""Weight packing, matrix products and embedding lookups for floating-point weights.

Outputs are computed in groups of 64, as four panels of 16. A weight is stored as
[panel, group, k, output], so a product reads four long streams. In bfloat16, k advances by pairs:
[panel, group, k / 2, output, 2]. In a gated weight each group holds 32 outputs of the first half
and then the 32 that they multiply. Each expert has whole groups of its own.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ...ops import BFLOAT16, Array, ClampedSwiglu, MatrixSpec
from ..runtime.jit import helper, section
from ..runtime.memory import GROUP, round_up
from ..runtime.program import run_once
from ..runtime.simd import Ptr, as_int64, cast_like, load, maximum, minimum, splat, store
from ..runtime.threads import Threads, share
from .chain import PANELS, ROWS, chain, streams
from .lora import add_raised
from .pointwise import gelu, gelu_tanh, times_sigmoid

HALF = GROUP // 2
RUN = 512  # values of k that a few tiles finish together, while those weights are close at hand
FEW = 8
SCRATCH_BYTES = 4 * FEW * ROWS * GROUP
SILU, GELU, GELU_TANH, CLAMPED, GATED, RESIDUAL = 1, 2, 4, 8, 16, 32  # the bits of a product's mode
ACTIVATIONS = {None: 0, "silu": SILU, "gelu": GELU, "gelu_tanh": GELU_TANH}
# What becomes of the sums: the rows that adapters have lowered with their stride, which is 0 if
# there are none; the bias; the mode and its constants; the residual; and the output and its stride.
Ending: TypeAlias = tuple[Ptr, int, Ptr, int, Ptr, Ptr, Ptr, int]


@dataclass(frozen=True)
class Packed:
    spec: MatrixSpec
    data: Array  # [panel, group, k, 16], or as `quantized` has it
    bias: Array  # [group, GROUP]
    index: int  # among its back end's matrices

    @property
    def layout(self) -> tuple[int, int, int]:
        """For the kernels: the groups, the depth and how many values of k interleave. When
        quantised: the groups, the blocks and the bytes of one.
        """
        _, groups, depth, size = self.data.shape
        if self.spec.bits:
            return groups, depth, size
        return groups, depth, 2 if self.data.dtype == BFLOAT16 else 1


def mode_of(spec: MatrixSpec, has_residual: bool) -> tuple[int, Array]:
    """What `finish` does to the sums, and the activation's constants."""
    if isinstance(spec.activation, ClampedSwiglu):
        mode, constants = CLAMPED, np.array(spec.activation, np.float32)
    else:
        mode, constants = ACTIVATIONS[spec.activation], np.zeros(2, np.float32)
    if spec.gated:
        mode |= GATED
    if has_residual:
        mode |= RESIDUAL
    return mode, constants


def columns(spec: MatrixSpec) -> Array:
    """The packed column of each output."""
    within = np.arange(spec.outputs)
    if spec.gated:
        side, index = np.divmod(within, spec.outputs // 2)
        within = index // HALF * GROUP + side * HALF + index % HALF
    firsts = np.arange(spec.experts) * (count_groups(spec) // spec.experts * GROUP)
    return (firsts[:, None] + within).ravel()


@helper
def strip(column: int, groups: int) -> int:
    """Which [panel, group] holds a packed column."""
    return column % GROUP // 16 * groups + column // GROUP


def count_groups(spec: MatrixSpec) -> int:
    halves = 2 if spec.gated else 1
    return spec.experts * halves * round_up(spec.outputs // halves, GROUP) // GROUP


def shape(spec: MatrixSpec) -> tuple[int, int, int, int]:
    return PANELS, count_groups(spec), round_up(spec.inputs, 2 if spec.dtype == BFLOAT16 else 1), 16


def pack(
    threads: Threads, spec: MatrixSpec, data: Array, places: Array, pieces: Iterable[Array]
) -> None:
    """`places` has the packed column of each of the pieces' rows."""
    depth = data.shape[2]
    word: Any = np.uint16 if spec.dtype == np.float16 else np.uint32
    for piece in pieces:
        if depth > spec.inputs:
            piece = np.pad(piece, ((0, 0), (0, 1)))
        source = np.ascontiguousarray(piece).view(word)
        arguments = (source, *source.shape, places, data.view(word), data.shape[1])
        run_once(threads, _transpose, threads.count, *arguments, scratch_bytes=SCRATCH_BYTES)
        places = places[len(piece) :]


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
    lowered: Ptr,
    lowered_stride: int,
    bias: Ptr,
    mode: int,
    constants: Ptr,
    residual: Ptr,
    out: Ptr,
    stride: int,
) -> None:
    if rows == 0:
        return
    items = share(task, tasks, groups * ((rows + ROWS - 1) // ROWS))
    ending = (lowered, lowered_stride, bias, mode, constants, residual, out, stride)
    multiply(
        items, (x, x_stride, rows), (weight, groups, depth), (0, groups, groups), ending, scratch
    )


@section
def multiply(
    items: tuple[int, int],
    inputs: tuple[Ptr, int, int],
    weights: tuple[Ptr, int, int],
    chosen: tuple[int, int, int],
    ending: Ending,
    scratch: Ptr,
) -> None:
    """An item is one tile of rows in one group. `chosen` is the first of the weight's groups that
    are used, their count, and the group that will be read after them.
    """
    (start, stop), (x, x_stride, rows), (weight, groups, depth) = items, inputs, weights
    first_group, count, following = chosen
    tiles, gap = (rows + ROWS - 1) // ROWS, groups * depth * 16
    pace = (16 + tiles - 1) // tiles
    run = min(RUN, depth) if tiles <= FEW else depth
    for group in range(start // tiles, (stop + tiles - 1) // tiles):
        for k in range(0, depth, run):
            w, length = weight + ((first_group + group) * depth + k) * 16, min(run, depth - k)
            next_run = w + run * 16
            if group == count - 1 and k + length == depth:
                next_run = weight + following * depth * 16
            for tile in range(max(start - group * tiles, 0), min(stop - group * tiles, tiles)):
                # Each tile fetches its part of the next run, so memory never falls idle.
                ahead = next_run + min(tile * pace, 16 - pace) * length
                top, bottom = share(tile, tiles, rows)
                part = x + (top * x_stride + k)
                # Between runs, every tile's sums must be kept.
                sums = scratch + top * GROUP if run < depth else scratch
                chain(
                    part,
                    x_stride,
                    bottom - top,
                    streams(w, gap),
                    GROUP,
                    16,
                    length,
                    sums,
                    GROUP,
                    k > 0,
                    streams(ahead, gap),
                    pace,
                )
                if k + length == depth:
                    finish(sums, top, bottom, first_group, group, ending)


@helper
def finish(sums: Ptr, top: int, bottom: int, first_group: int, group: int, ending: Ending) -> None:
    """Add the bias to a tile of sums, do what the mode says, and store it."""
    lowered, lowered_stride, biases, mode, constants, residual, out, stride = ending
    bias = biases + (first_group + group) * GROUP
    width = HALF if mode & GATED else GROUP
    for row in range(top, bottom):
        own = sums + (row - top) * GROUP
        if lowered_stride:
            add_raised(own, lowered + row * lowered_stride, group)
        for i in range(0, width, 16):
            place = row * stride + group * width + i
            value = load(own + i) + load(bias + i)
            if mode & SILU:
                value = times_sigmoid(value, value)
            elif mode & GELU:
                value = gelu(value)
            elif mode & GELU_TANH:
                value = gelu_tanh(value)
            elif mode & CLAMPED:
                value = minimum(splat(constants[1]), value)
                value = times_sigmoid(value, value * splat(constants[0]))
            if mode & GATED:
                multiplier = load(own + HALF + i) + load(bias + HALF + i)
                if mode & CLAMPED:
                    multiplier = minimum(splat(constants[1]), multiplier)
                    multiplier = maximum(splat(-constants[1]), multiplier) + splat(1.0)
                value = value * multiplier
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
