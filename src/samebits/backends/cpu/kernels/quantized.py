"""Weights in blocks of integers: their storage, their products and lookups of their rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ....util.integers import ceil_div
from ...blocks import BLOCK, Blocks
from ...specs import Array, MatrixSpec
from ..runtime.jit import section
from ..runtime.memory import GROUP, Arena, round_up
from ..runtime.program import Formatted
from ..runtime.simd import Ptr, cast_like, first, load, splat, store
from ..runtime.threads import Threads, share
from .chain import PANELS, streams
from .dots import ROWS, dots, read_block
from .expansion import ROOM_BYTES, RUN, expand, panel_bytes
from .layouts import name_of, span_type, write_rows
from .products import Ending, Inputs, Layout, count_groups, finish, linear_kernel, strip
from .rounding import quantize
from .terms import activation_words, round_block

SHARING_ROWS = 512  # the most rows that share one expansion
SCRATCH_BYTES = 4 * SHARING_ROWS * GROUP + ROOM_BYTES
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
        return spec.experts * PANELS, count_groups(spec), spans * span_type(spec.format).itemsize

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
    out: Ptr,
    stride: int,
) -> None:
    (start, stop), words = share(task, tasks, rows), activation_words(weight)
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
    items: tuple[int, int], inputs: Inputs, weights: Layout, ending: Ending, scratch: Ptr
) -> None:
    """The quantised form of `matmul.multiply`. Each tile decodes the weights for itself."""
    (start, stop), (x, x_stride, rows) = items, inputs
    weight, groups, blocks, size, following = weights
    tiles = (rows + ROWS - 1) // ROWS
    pace, gap = (64 + tiles - 1) // tiles, groups * size
    for group in range(start // tiles, (stop + tiles - 1) // tiles):
        w = weight + group * size
        next_group = following if group == groups - 1 else w + size
        for tile in range(max(start - group * tiles, 0), min(stop - group * tiles, tiles)):
            # Each tile fetches its part of the next group, so memory never falls idle.
            ahead = next_group + min(tile * pace, 64 - pace) * size // 64
            if tiles == 1:
                ahead = w + AHEAD
            top, bottom = share(tile, tiles, rows)
            part = x + top * x_stride
            dots(part, x_stride, bottom - top, w, gap, blocks, scratch, streams(ahead, gap), pace)
            finish(scratch, top, bottom, group, ending)


linear = linear_kernel(multiply, ROWS)


def expanding_linear(dots: Any, tile_rows: int) -> Callable[..., None]:
    """The kernel in which tiles share expanded weights. Its inner loop takes so many rows."""

    @section
    def multiply(
        items: tuple[int, int], inputs: Inputs, weights: Layout, ending: Ending, scratch: Ptr
    ) -> None:
        (start, stop), (x, x_stride, rows) = items, inputs
        weight, groups, blocks, size, following = weights
        tiles, gap = (rows + tile_rows - 1) // tile_rows, groups * size
        room, words = cast_like(scratch + SHARING_ROWS * GROUP, weight), activation_words(weight)
        while start < stop:
            group, first_tile = start // tiles, start % tiles
            count = min(tiles - first_tile, stop - start, SHARING_ROWS // tile_rows)
            w, top = weight + group * size, first_tile * tile_rows
            bottom = min(top + count * tile_rows, rows)
            for i in range(0, (bottom - top) * GROUP, 16):
                store(scratch + i, splat(0.0))
            for block in range(0, blocks, RUN):
                length = min(RUN, blocks - block)
                ahead = streams(w + (block + length) * size // blocks, gap)
                if block + length == blocks and group == groups - 1:
                    ahead = streams(following, gap)
                expand(w, gap, block, length, room, ahead)
                for row in range(top, bottom, tile_rows):
                    part = x + (row * x_stride + block * words)
                    height, sums = min(tile_rows, bottom - row), scratch + (row - top) * GROUP
                    dots(part, x_stride, height, room, panel_bytes(room), length, sums, ahead, 0)
            finish(scratch, top, bottom, group, ending)
            start += count

    return linear_kernel(multiply, tile_rows)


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
