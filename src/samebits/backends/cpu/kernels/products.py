"""What every matrix product shares, however its weights are stored.

Outputs are computed in groups of 64, as four panels of 16. A strip is one panel of one group, along
all of K. Strips are stored as [expert, panel, group], so a product reads four long streams. In a
gated weight each group holds 32 outputs of the first half and then the 32 that they multiply.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ...specs import Array, CappedSwiglu, ClampedSwiglu, MatrixSpec
from ..runtime.jit import helper
from ..runtime.memory import GROUP, round_up
from ..runtime.simd import Ptr, load, maximum, minimum, splat, store
from ..runtime.threads import share
from .chain import PANELS
from .lora import add_raised
from .pointwise import gelu, gelu_tanh, softcap, times_sigmoid

HALF = GROUP // 2
# The bits of a product's mode.
SILU, GELU, GELU_TANH, RELU, SQUARED, CLAMPED, CAPPED, GATED, RESIDUAL = (2**n for n in range(9))
ACTIVATIONS = {None: 0, "silu": SILU, "gelu": GELU, "gelu_tanh": GELU_TANH, "relu": RELU}
ACTIVATIONS["relu2"] = RELU | SQUARED
# A product's epilogue: the rows that adapters have lowered, and their stride, which is 0 if there
# are none; the bias; the mode and its constants; the residual; and the output and its stride.
Ending: TypeAlias = tuple[Ptr, int, Ptr, int, Ptr, Ptr, Ptr, int]
Inputs: TypeAlias = tuple[Ptr, int, int]  # the activations, their stride and their rows
# An expert's weights, its groups, their depth, a strip's size, and the weights that are read next.
Layout: TypeAlias = tuple[Ptr, int, int, int, Ptr]
ABSENT = -1  # the offset of an expert that a product passes over


def mode_of(spec: MatrixSpec, has_residual: bool) -> tuple[int, Array]:
    """The mode bits that tell `finish` what to do to the sums, and the activation's constants."""
    if isinstance(spec.activation, ClampedSwiglu | CappedSwiglu):
        mode = CLAMPED if isinstance(spec.activation, ClampedSwiglu) else CAPPED
        constants = np.array(spec.activation, np.float32)
    else:
        mode, constants = ACTIVATIONS[spec.activation], np.zeros(2, np.float32)
    if spec.gated:
        mode |= GATED
    if has_residual:
        mode |= RESIDUAL
    return mode, constants


def columns(spec: MatrixSpec, rows: Array | None = None) -> Array:
    """The stored column of each of these rows: by default, of all."""
    rows = np.arange(spec.experts * spec.outputs) if rows is None else rows
    experts, within = np.divmod(rows, spec.outputs)
    if spec.gated:
        side, index = np.divmod(within, spec.outputs // 2)
        within = index // HALF * GROUP + side * HALF + index % HALF
    return np.asarray(experts * (count_groups(spec) * GROUP) + within)


@helper
def strip(column: int, groups: int) -> int:
    """Which [expert, panel, group] holds a stored column. `groups` counts one expert's."""
    expert, group = column // GROUP // groups, column // GROUP % groups
    return (expert * PANELS + column % GROUP // 16) * groups + group


def count_groups(spec: MatrixSpec) -> int:
    """The groups of one expert."""
    halves = 2 if spec.gated else 1
    return halves * round_up(spec.outputs // halves, GROUP) // GROUP


def linear_kernel(multiply: Any, tile_rows: int) -> Callable[..., None]:
    """The kernel around a storage's `multiply`, whose items are one tile of rows in one group.

    With several experts the rows are sorted by expert, and `starts` says where each one's begin.
    `offsets` says how far after `weight` each expert's weights lie.
    """

    def linear(
        task: int,
        tasks: int,
        scratch: Ptr,
        rows: int,
        experts: int,
        starts: Ptr,
        offsets: Ptr,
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
        tiles, routing = 0, (experts, starts, offsets, rows)
        for expert in range(experts):
            tiles += (_count_rows(routing, expert) + tile_rows - 1) // tile_rows
        start, stop = share(task, tasks, groups * tiles)
        for expert in range(experts):
            top, count = starts[expert], _count_rows(routing, expert)
            items = groups * ((count + tile_rows - 1) // tile_rows)
            if max(start, 0) < min(stop, items):
                biases, to = bias + expert * groups * GROUP, out + top * stride
                following = weight + offsets[_next_chosen(routing, expert)]
                multiply(
                    (max(start, 0), min(stop, items)),
                    (x + top * x_stride, x_stride, count),
                    (weight + offsets[expert], groups, depth, size, following),
                    (lowered, lowered_stride, biases, mode, constants, residual, to, stride),
                    scratch,
                )
            start, stop = start - items, stop - items

    return linear


@helper
def _count_rows(routing: tuple[int, Ptr, Ptr, int], expert: int) -> int:
    experts, starts, offsets, rows = routing
    if offsets[expert] == ABSENT:
        return 0
    return rows if experts == 1 else starts[expert + 1] - starts[expert]


@helper
def _next_chosen(routing: tuple[int, Ptr, Ptr, int], expert: int) -> int:
    """The next expert that has rows. The last one is followed by itself."""
    for later in range(expert + 1, routing[0]):
        if _count_rows(routing, later):
            return later
    return expert


@helper
def finish(sums: Ptr, top: int, bottom: int, group: int, ending: Ending) -> None:
    """Add the bias to a tile of sums, do what the mode says, and store it."""
    lowered, lowered_stride, biases, mode, constants, residual, out, stride = ending
    bias = biases + group * GROUP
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
                if mode & SQUARED:
                    value = value * value
            elif mode & CAPPED:
                value = times_sigmoid(softcap(value, constants[0]), value)
            elif mode & CLAMPED:
                value = minimum(splat(constants[1]), value)
                value = times_sigmoid(value, value * splat(constants[0]))
            if mode & GATED:
                multiplier = load(row_sums + HALF + i) + load(bias + HALF + i)
                if mode & CLAMPED:
                    multiplier = minimum(splat(constants[1]), multiplier)
                    multiplier = maximum(splat(-constants[1]), multiplier) + splat(constants[2])
                elif mode & CAPPED:
                    multiplier = softcap(multiplier, constants[1])
                value = value * multiplier
            if mode & RESIDUAL:
                value = load(residual + place) + value
            store(out + place, value)
