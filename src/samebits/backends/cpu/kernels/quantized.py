"""Weights in blocks of integers: their storage, their products and lookups of their rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ....util.integers import ceil_div
from ...blocks import BLOCK, Blocks
from ...ops import Array, MatrixSpec
from ..runtime.jit import section
from ..runtime.memory import GROUP, Arena, round_up
from ..runtime.program import Formatted
from ..runtime.simd import (
    Ptr,
    first,
    load,
    splat,
    store,
)
from ..runtime.threads import Threads, share
from . import amx
from .chain import PANELS, streams
from .dots import (
    ROWS,
    dots,
    read_block,
    round_block,
)
from .layouts import name_of, span_type, write_rows
from .products import Chosen, Ending, Inputs, Layout, count_groups, finish, linear_kernel, strip
from .rounding import quantize

SCRATCH_BYTES = 4 * amx.ROWS * GROUP  # the sums of the tallest tile
AHEAD = 1024  # bytes between a lone tile's loads and its prefetches


class QuantizedWeights:
    def __init__(self, spec: MatrixSpec, arena: Arena) -> None:
        assert spec.format
        self.format, self.data = spec.format, arena.take(self.shape(spec), np.uint8)
        _, groups, size = self.data.shape
        self.layout = groups, round_up(spec.inputs, self.format.span) // BLOCK, size
        self.pointer = Formatted(self.data, name_of(self.format))
        self.linear, self.embed, self.scratch_bytes = linear, embed, SCRATCH_BYTES

    @staticmethod
    def shape(spec: MatrixSpec) -> tuple[int, ...]:
        assert spec.format
        spans = ceil_div(spec.inputs, spec.format.span)
        return PANELS, count_groups(spec), spans * span_type(spec.format).itemsize

    def write(self, threads: Threads, columns: Array, rows: Array | Blocks) -> None:
        groups, _, size = self.layout
        if isinstance(rows, Blocks):
            spans = self.data.reshape(-1, size).view(span_type(self.format))
            write_rows(spans, strip(columns, groups), columns % 16, rows)
        else:
            quantize(threads, rows, columns, self.data, self.format.bits)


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


def linear_around(dots: Any, tile_rows: int) -> Callable[..., None]:
    """The quantised form of `matmul.linear`, around an inner loop that takes so many rows."""

    @section
    def multiply(
        items: tuple[int, int],
        inputs: Inputs,
        weights: Layout,
        chosen: Chosen,
        ending: Ending,
        scratch: Ptr,
    ) -> None:
        (start, stop), (x, x_stride, rows), (weight, groups, blocks, length) = (
            items,
            inputs,
            weights,
        )
        first_group, count, following = chosen
        tiles = (rows + tile_rows - 1) // tile_rows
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

    return linear_kernel(multiply, tile_rows)


linear = linear_around(dots, ROWS)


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
