"""What every matrix product shares, however its weights are stored.

Outputs are computed in groups of 64, as four panels of 16. A strip is one panel of one group, along
all of K. Strips are stored as [panel, group], so a product reads four long streams. In a gated
weight each group holds 32 outputs of the first half and then the 32 that they multiply. Each expert
has whole groups of its own.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ...ops import Array, ClampedSwiglu, MatrixSpec
from ..runtime.jit import helper
from ..runtime.memory import GROUP, round_up
from ..runtime.simd import Ptr, load, maximum, minimum, splat, store
from ..runtime.threads import share
from .lora import add_raised
from .pointwise import gelu, gelu_tanh, times_sigmoid

HALF = GROUP // 2
# The bits of a product's mode.
SILU, GELU, GELU_TANH, RELU, CLAMPED, GATED, RESIDUAL = 1, 2, 4, 8, 16, 32, 64
ACTIVATIONS = {None: 0, "silu": SILU, "gelu": GELU, "gelu_tanh": GELU_TANH, "relu": RELU}
# A product's epilogue: the rows that adapters have lowered, and their stride, which is 0 if there
# are none; the bias; the mode and its constants; the residual; and the output and its stride.
Ending: TypeAlias = tuple[Ptr, int, Ptr, int, Ptr, Ptr, Ptr, int]
Inputs: TypeAlias = tuple[Ptr, int, int]  # the activations, their stride and their rows
Layout: TypeAlias = tuple[
    Ptr, int, int, int
]  # the weight, its groups, its depth and a strip's size
# The first of a weight's groups that are used, their count, and the group that is read after them.
Chosen: TypeAlias = tuple[int, int, int]


def mode_of(spec: MatrixSpec, has_residual: bool) -> tuple[int, Array]:
    """The mode bits that tell `finish` what to do to the sums, and the activation's constants."""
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
    """The stored column of each output."""
    within = np.arange(spec.outputs)
    if spec.gated:
        side, index = np.divmod(within, spec.outputs // 2)
        within = index // HALF * GROUP + side * HALF + index % HALF
    firsts = np.arange(spec.experts) * (count_groups(spec) // spec.experts * GROUP)
    return (firsts[:, None] + within).ravel()


@helper
def strip(column: int, groups: int) -> int:
    """Which [panel, group] holds a stored column."""
    return column % GROUP // 16 * groups + column // GROUP


def count_groups(spec: MatrixSpec) -> int:
    halves = 2 if spec.gated else 1
    return spec.experts * halves * round_up(spec.outputs // halves, GROUP) // GROUP


def linear_kernel(multiply: Any, tile_rows: int) -> Callable[..., None]:
    """The kernel around a storage's `multiply`, whose items are one tile of rows in one group.

    With several experts the rows are sorted by expert, and `starts` says where each one's begin.
    """

    def linear(
        task: int,
        tasks: int,
        scratch: Ptr,
        rows: int,
        experts: int,
        starts: Ptr,
        x: Ptr,
        x_stride: int,
        weight: Ptr,
        groups: int,
        depth: int,
        size: int,
        lowered: Ptr,
        lowered_stride: int,
        bias: Ptr,
        mode: int,
        constants: Ptr,
        residual: Ptr,
        out: Ptr,
        stride: int,
    ) -> None:
        each, tiles = groups // experts, 0
        for expert in range(experts):
            tiles += (_count_rows(starts, experts, expert, rows) + tile_rows - 1) // tile_rows
        start, stop = share(task, tasks, each * tiles)
        for expert in range(experts):
            top, count = starts[expert], _count_rows(starts, experts, expert, rows)
            items = each * ((count + tile_rows - 1) // tile_rows)
            if max(start, 0) < min(stop, items):
                to = out + top * stride
                multiply(
                    (max(start, 0), min(stop, items)),
                    (x + top * x_stride, x_stride, count),
                    (weight, groups, depth, size),
                    (expert * each, each, _next_chosen(starts, experts, expert) * each),
                    (lowered, lowered_stride, bias, mode, constants, residual, to, stride),
                    scratch,
                )
            start, stop = start - items, stop - items

    return linear


@helper
def _count_rows(starts: Ptr, experts: int, expert: int, rows: int) -> int:
    return rows if experts == 1 else starts[expert + 1] - starts[expert]


@helper
def _next_chosen(starts: Ptr, experts: int, expert: int) -> int:
    """The next expert that has rows. The last one is followed by itself."""
    for later in range(expert + 1, experts):
        if starts[later + 1] > starts[later]:
            return later
    return expert


@helper
def finish(sums: Ptr, top: int, bottom: int, first_group: int, group: int, ending: Ending) -> None:
    """Add the bias to a tile of sums, do what the mode says, and store it."""
    lowered, lowered_stride, biases, mode, constants, residual, out, stride = ending
    bias = biases + (first_group + group) * GROUP
    width = HALF if mode & GATED else GROUP
    for row in range(top, bottom):
        row_sums = sums + (row - top) * GROUP
        if lowered_stride:
            add_raised(row_sums, lowered, lowered_stride, row, group)
        for i in range(0, width, 16):
            place = row * stride + group * width + i
            value = load(row_sums + i) + load(bias + i)
            if mode & SILU:
                value = times_sigmoid(value, value)
            elif mode & GELU:
                value = gelu(value)
            elif mode & GELU_TANH:
                value = gelu_tanh(value)
            elif mode & RELU:
                value = maximum(splat(0.0), value)
            elif mode & CLAMPED:
                value = minimum(splat(constants[1]), value)
                value = times_sigmoid(value, value * splat(constants[0]))
            if mode & GATED:
                multiplier = load(row_sums + HALF + i) + load(bias + HALF + i)
                if mode & CLAMPED:
                    multiplier = minimum(splat(constants[1]), multiplier)
                    multiplier = maximum(splat(-constants[1]), multiplier) + splat(1.0)
                value = value * multiplier
            if mode & RESIDUAL:
                value = load(residual + place) + value
            store(out + place, value)
