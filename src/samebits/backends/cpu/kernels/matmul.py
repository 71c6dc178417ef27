"""Floating-point weights as they are: their storage, their products and lookups of their rows.

A strip is [k, output]. In bfloat16, k advances by pairs: [k / 2, output, 2].
"""

from typing import Any

import numpy as np

from ...specs import BFLOAT16, Array, MatrixSpec
from ..runtime.jit import section
from ..runtime.memory import GROUP, Arena, round_up
from ..runtime.program import run_once
from ..runtime.simd import Ptr, as_int64, cast_like, is_bfloat16, load, splat, store
from ..runtime.threads import Threads, share
from .chain import PANELS, ROWS, chain, streams
from .products import Ending, Inputs, Layout, count_groups, finish, linear_kernel, strip

RUN = 512  # values of k that a few tiles finish together, while those weights are in cache
FEW = 8
SUMS = FEW * ROWS * GROUP  # floats of scratch memory


class PlainWeights:
    def __init__(self, spec: MatrixSpec, arena: Arena) -> None:
        self.data = self.pointer = arena.take(self.shape(spec), spec.dtype)
        _, groups, depth, _ = self.data.shape
        self.layout = groups, depth, 16 * depth
        self.linear, self.embed, self.scratch_bytes = linear, embed, 4 * SUMS

    @staticmethod
    def shape(spec: MatrixSpec) -> tuple[int, ...]:
        return (
            spec.experts * PANELS,
            count_groups(spec),
            round_up(spec.inputs, 2 if spec.dtype == BFLOAT16 else 1),
            16,
        )

    def write(self, threads: Threads, columns: Array, rows: Array) -> None:
        groups, depth, _ = self.layout
        if depth > rows.shape[1]:
            rows = np.pad(rows, ((0, 0), (0, 1)))
        word: Any = np.uint16 if rows.dtype == np.float16 else np.uint32
        source = np.ascontiguousarray(rows).view(word)
        arguments = (source, *source.shape, columns, self.data.view(word), groups)
        run_once(threads, _transpose, threads.count, *arguments, scratch_bytes=8 * 16)


def _transpose(
    task: int,
    tasks: int,
    scratch: Ptr,
    source: Ptr,
    rows: int,
    words: int,
    columns: Ptr,
    out: Ptr,
    groups: int,
) -> None:
    start, stop = share(task, tasks, rows)
    targets = as_int64(scratch)
    for row in range(start, stop, 16):  # sixteen rows fill whole cache lines
        count = min(16, stop - row)
        for i in range(count):
            targets[i] = strip(columns[row + i], groups) * words * 16 + columns[row + i] % 16
        for word in range(words):
            for i in range(count):
                out[targets[i] + word * 16] = source[(row + i) * words + word]


@section
def multiply(
    items: tuple[int, int],
    inputs: Inputs,
    weights: Layout,
    ending: Ending,
    scratch: Ptr,
) -> None:
    (start, stop), (x, x_stride, rows) = items, inputs
    weight, groups, depth, size, following = weights
    tiles, gap = (rows + ROWS - 1) // ROWS, groups * size
    pace = (16 + tiles - 1) // tiles
    run = min(RUN, depth) if tiles <= FEW else depth
    for group in range(start // tiles, (stop + tiles - 1) // tiles):
        for k in range(0, depth, run):
            w, length = weight + (group * size + k * 16), min(run, depth - k)
            next_run = w + run * 16
            if group == groups - 1 and k + length == depth:
                next_run = following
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
                    finish(sums, top, bottom, group, ending)


linear = linear_kernel(multiply, ROWS)


def embed(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    tokens: Ptr,
    weight: Ptr,
    groups: int,
    depth: int,
    size: int,
    scale: Ptr,
    out: Ptr,
    stride: int,
) -> None:
    """Read rows back out of a weight, so that a tied head is stored once."""
    start, stop = share(task, tasks, rows)
    gathered, pair = cast_like(scratch, weight), 2 if is_bfloat16(weight) else 1
    for row in range(start, stop):
        column = weight + (strip(tokens[row], groups) * size + tokens[row] % 16 * pair)
        for k in range(depth):
            within = k & (pair - 1)
            gathered[k] = column[(k - within) * 16 + within]
        for k in range(0, depth, 16):
            store(out + (row * stride + k), load(gathered + k) * splat(scale[0]))
