"""Weights in blocks of integers: their storage, their products and lookups of their rows."""

import functools
import logging

import numpy as np
from numba.core.registry import cpu_target

from ....util.integers import ceil_div
from ...blocks import BLOCK, BlockFormat, Blocks
from ...ops import Array, MatrixSpec
from ..runtime.jit import section
from ..runtime.memory import GROUP, Arena, round_up
from ..runtime.program import Formatted, run_once
from ..runtime.simd import (
    Ptr,
    first,
    load,
    splat,
    store,
)
from ..runtime.threads import Threads, share
from .chain import PANELS, streams
from .dots import (
    FUSED,
    ROWS,
    activation_words,
    dots,
    fused_instruction,
    integer_words,
    read_block,
    round_block,
)
from .layouts import name_of, span_type, write_rows
from .products import Chosen, Ending, Inputs, Layout, count_groups, finish, linear_kernel, strip
from .rounding import quantize

log = logging.getLogger(__name__)

AHEAD = 1024  # bytes between a lone tile's loads and its prefetches


class QuantizedWeights:
    def __init__(self, spec: MatrixSpec, arena: Arena) -> None:
        assert spec.format
        self.format, self.data = spec.format, arena.take(self.shape(spec), np.uint8)
        _, groups, size = self.data.shape
        self.layout = groups, round_up(spec.inputs, self.format.span) // BLOCK, size
        self.pointer = Formatted(self.data, name_of(self.format))
        self.linear, self.embed, self.scratch_bytes = linear, embed, 4 * ROWS * GROUP

    @staticmethod
    def shape(spec: MatrixSpec) -> tuple[int, ...]:
        assert spec.format
        spans = ceil_div(spec.inputs, spec.format.span)
        return PANELS, count_groups(spec), spans * span_type(spec.format).itemsize

    @property
    def multiplied(self) -> Formatted:
        """The pointer for `linear`, which selects the fastest instructions that pass
        their check.
        """
        suffix = FUSED if fused_sums_agree(self.format) else ""
        return self.pointer._replace(format=self.pointer.format + suffix)

    def write(self, threads: Threads, columns: Array, rows: Array | Blocks) -> None:
        groups, _, size = self.layout
        if isinstance(rows, Blocks):
            spans = self.data.reshape(-1, size).view(span_type(self.format))
            write_rows(spans, strip(columns, groups), columns % 16, rows)
        else:
            quantize(threads, rows, columns, self.data, self.format.bits)


@functools.cache
def fused_sums_agree(form: BlockFormat) -> bool:
    """Whether the fused dot instructions give the portable sums.

    Few machines have them, so each one checks for itself.
    """
    if not fused_instruction(cpu_target.target_context, form):
        return False
    random, blocks = np.random.default_rng(0), 2 * form.span // BLOCK
    weights = random.integers(0, 256, (PANELS, 2 * span_type(form).itemsize), np.uint8)
    x = random.integers(-127, 128, (ROWS, blocks, 4 * activation_words(form)), np.int8).view(
        np.float32
    )
    x[..., integer_words(form) :] = 1
    for name in filter(form.has, ("scales", "offsets")):
        weights.view(span_type(form))[name] = 1
    sums, threads = np.zeros((2, ROWS, ROWS * GROUP), np.float32), Threads(1)
    for out, suffix in zip(sums, ("", FUSED), strict=True):
        pointer = Formatted(weights, name_of(form) + suffix)
        run_once(threads, _probe, 1, x, x[0].size, pointer, weights.shape[1], blocks, out)
    if not (agree := sums[0].tobytes() == sums[1].tobytes()):
        log.warning("This CPU's dot-product instructions give wrong sums, so they are not used")
    return agree


def _probe(
    task: int,
    tasks: int,
    scratch: Ptr,
    x: Ptr,
    stride: int,
    weight: Ptr,
    gap: int,
    blocks: int,
    out: Ptr,
) -> None:
    for rows in range(1, ROWS + 1):
        tile_out = out + (rows - 1) * ROWS * GROUP
        dots(x, stride, rows, weight, gap, blocks, tile_out, streams(weight, gap), 0)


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
    inputs: Inputs,
    weights: Layout,
    chosen: Chosen,
    ending: Ending,
    scratch: Ptr,
) -> None:
    """The quantised form of `matmul.multiply`."""
    (start, stop), (x, x_stride, rows), (weight, groups, blocks, length) = items, inputs, weights
    first_group, count, following = chosen
    tiles = (rows + ROWS - 1) // ROWS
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
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        source, target = weight + strip(tokens[row], groups) * size, out + row * stride
        for block in range(blocks):
            read_block(source, block, tokens[row] % 16, target + block * BLOCK)
        for k in range(0, blocks * BLOCK, 16):
            store(target + k, load(target + k) * splat(scale[0]))
