"""Packed bfloat16 weights: their storage, their products and lookups of their rows.

A strip is a block for each run along K. `packing.py` describes a block.
"""

import numpy as np

from ....util.integers import ceil_div
from ...specs import BFLOAT16, Array, MatrixSpec
from ..runtime.jit import helper, section
from ..runtime.memory import GROUP, Arena, allocate
from ..runtime.program import Formatted, run_once
from ..runtime.simd import Ptr, as_bfloat16, as_int32, as_uint16, load, splat, store
from ..runtime.threads import Threads, share
from .chain import PANELS, ROWS, chain, streams
from .matmul import FEW, RUN, SUMS
from .packing import (
    FIRST_PATCH,
    HEADER_BYTES,
    OTHER_PATCHES,
    UNIT,
    UNIT_BYTES,
    UNIT_DEPTH,
    pack_unit,
    packed_chain,
    unpack,
)
from .products import Ending, Inputs, Layout, count_groups, finish, linear_kernel, strip

K_BYTES = UNIT_BYTES // UNIT_DEPTH  # bytes for each value of k
BLOCK_BYTES = HEADER_BYTES + RUN * K_BYTES
PADDING = 2 * UNIT  # between unpacked strips, or they would compete for the same cache sets
# The largest share of weights with patches; more would cost more time than packing saves.
MAX_PATCHES = 1 / 200


class PackedWeights:
    def __init__(self, spec: MatrixSpec, arena: Arena) -> None:
        self.data = arena.take(self.shape(spec), np.uint8)
        panels, groups, size = self.data.shape
        self.pointer, self.layout = Formatted(self.data, "packed"), (groups, spec.inputs, size)
        self.linear, self.embed = linear, embed
        self.scratch_bytes = 4 * SUMS + 2 * PANELS * (16 * spec.inputs + PADDING)
        self._patches = np.empty(panels * groups, object)  # what each strip's headers point into
        self._patch_counts = np.zeros(panels * groups, np.int64)

    @staticmethod
    def suits(spec: MatrixSpec) -> bool:
        return spec.dtype == BFLOAT16 and spec.inputs % UNIT_DEPTH == 0

    @staticmethod
    def shape(spec: MatrixSpec) -> tuple[int, ...]:
        size = ceil_div(spec.inputs, RUN) * HEADER_BYTES + spec.inputs * K_BYTES
        return spec.experts * PANELS, count_groups(spec), size

    @property
    def packs_well(self) -> bool:
        weights = 16 * self.layout[1] * len(self._patches)
        return bool(self._patch_counts.sum() <= MAX_PATCHES * weights)

    def write(self, threads: Threads, columns: Array, rows: Array) -> None:
        groups, depth, _ = self.layout
        strips, which = np.unique(strip(columns, groups), return_inverse=True)
        sources = np.full((len(strips), 16), -1)
        sources[which, columns % 16] = np.arange(len(rows)) * (depth // 2)
        self._pack(threads, strips, np.ascontiguousarray(rows), sources, step=1)

    def pack_from(self, threads: Threads, plain: Array) -> None:
        strips = np.arange(len(self._patches))
        sources = strips[:, None] * (8 * self.layout[1]) + np.arange(16)
        self._pack(threads, strips, plain, sources, step=16)

    def unpack_into(self, threads: Threads, plain: Array) -> None:
        (_, depth, size), strips = self.layout, len(self._patches)
        run_once(threads, _unpack, threads.count, self.pointer, strips, depth, size, plain)

    def image(self) -> list[Array]:
        """The data and then its patches, for a file. The storage is of no use afterwards."""
        # A strip of padding has never been written, and has no patches.
        arrays = {id(patches): patches for patches in self._patches if patches is not None}
        ends = self.data.nbytes + np.cumsum([patches.nbytes for patches in arrays.values()])
        moves = {
            key: self.data.ctypes.data + end - patches.nbytes - patches.ctypes.data
            for (key, patches), end in zip(arrays.items(), ends, strict=True)
        }
        headers = self._headers(np.arange(len(self._patches)))
        by_strip = np.array([moves.get(id(patches), 0) for patches in self._patches])
        self.data.ravel().view(np.int64)[(headers + OTHER_PATCHES) // 8] += by_strip[:, None]
        return [self.data, *arrays.values()]

    def _headers(self, strips: Array) -> Array:
        """The first byte of each block of these strips."""
        _, depth, size = self.layout
        return strips[:, None] * size + np.arange(ceil_div(depth, RUN)) * BLOCK_BYTES

    def _pack(
        self, threads: Threads, strips: Array, weights: Array, sources: Array, step: int
    ) -> None:
        _, depth, size = self.layout
        blocks = ceil_div(depth, RUN)
        counts = np.empty((len(strips), blocks), np.int64)
        # Untouched pages take no memory.
        room = allocate((len(strips), 16 * depth + blocks), np.int32)
        given = (weights.view(np.int32), len(strips), strips, sources, step)
        arguments = (*given, self.pointer, depth, size, room, counts)
        run_once(threads, _pack, threads.count, *arguments, scratch_bytes=2 * 16 * RUN)

        lengths = counts.sum(1)
        patches = np.concatenate(
            [strip_room[:n] for strip_room, n in zip(room, lengths, strict=True)]
        )
        starts = counts.cumsum().reshape(counts.shape) - counts
        headers = self._headers(strips)
        distances = patches.ctypes.data + 4 * (starts + 1) - (self.data.ctypes.data + headers)
        self.data.ravel().view(np.int64)[(headers + OTHER_PATCHES) // 8] = distances
        self._patch_counts[strips] = lengths - blocks
        for index in strips:
            self._patches[index] = patches


def _pack(
    task: int,
    tasks: int,
    scratch: Ptr,
    pairs: Ptr,
    count: int,
    strips: Ptr,
    sources: Ptr,
    step: int,
    weight: Ptr,
    depth: int,
    size: int,
    patches: Ptr,
    counts: Ptr,
) -> None:
    """Pack rows into strips.

    `sources` says where each column begins in `pairs`, or has -1 to keep that column. A column's
    pairs are `step` apart.
    """
    blocks, plain = (depth + RUN - 1) // RUN, as_int32(scratch)
    start, stop = share(task, tasks, count)
    for index in range(start, stop):
        rows, strip_patches = sources + 16 * index, patches + index * (16 * depth + blocks)
        for block in range(blocks):
            target = weight + (strips[index] * size + block * BLOCK_BYTES)
            length = min(RUN, depth - block * RUN)
            for column in range(16):
                if rows[column] < 0:
                    unpack(target, length, plain)
                    break
            for column in range(16):
                if rows[column] >= 0:
                    source = pairs + (rows[column] + block * RUN // 2 * step)
                    for pair in range(length // 2):
                        plain[16 * pair + column] = source[pair * step]
            counts[index * blocks + block] = _pack_block(
                as_uint16(plain), 16 * length, target, strip_patches
            )
            strip_patches = strip_patches + counts[index * blocks + block]


@helper
def _pack_block(plain: Ptr, count: int, block: Ptr, patches: Ptr) -> int:
    """Pack one block, and return the length of its patches.

    Its table has the eight highest magnitudes, or seven and 0.
    """
    highest = np.uint16(0)
    for i in range(count):
        highest = max(highest, np.uint16(plain[i] & np.uint16(0x7F00)))
    # `lead` is how much commoner 0 is than `base`.
    base, lead = max(int(highest >> 8) - 7, 0), np.int16(0)
    for i in range(count):
        bits = np.uint16(plain[i] & np.uint16(0x7F00))
        lead = np.int16(
            lead + np.int16(bits == np.uint16(0)) - np.int16(bits == np.uint16(base << 8))
        )
    lowest = 0 if lead > 0 else base
    for code in range(16):
        block[code] = (base + code % 8 if code % 8 else lowest) | code // 8 << 7

    length = 0
    for unit in range(count // UNIT):
        if pack_unit(plain + unit * UNIT, base, lowest, block + (HEADER_BYTES + unit * UNIT_BYTES)):
            for i in range(unit * UNIT, (unit + 1) * UNIT):
                size = plain[i] >> 8 & 0x7F
                if size <= base and size != lowest:
                    patches[length] = (UNIT + i) << 16 | plain[i]
                    length += 1
    patches[length] = 0
    as_int32(block + FIRST_PATCH)[0] = patches[0]
    return length + 1


def _unpack(
    task: int, tasks: int, scratch: Ptr, weight: Ptr, strips: int, depth: int, size: int, out: Ptr
) -> None:
    start, stop = share(task, tasks, strips)
    for index in range(start, stop):
        _unpack_strip(weight + index * size, depth, out + index * 16 * depth)


@helper
def _unpack_strip(source: Ptr, depth: int, out: Ptr) -> None:
    for k in range(0, depth, RUN):
        unpack(source + k // RUN * BLOCK_BYTES, min(RUN, depth - k), out + 16 * k)


@section
def multiply(
    items: tuple[int, int],
    inputs: Inputs,
    weights: Layout,
    ending: Ending,
    scratch: Ptr,
) -> None:
    """The packed form of `matmul.multiply`.

    The first tile unpacks the weights, and later tiles reuse them.
    """
    (start, stop), (x, x_stride, rows) = items, inputs
    weight, groups, depth, size, following = weights
    tiles, gap = (rows + ROWS - 1) // ROWS, groups * size
    pace = (K_BYTES + tiles - 1) // tiles
    run, plain = RUN if tiles <= FEW else depth, as_bfloat16(scratch + SUMS)
    pitch = 16 * min(run, depth) + PADDING
    for group in range(start // tiles, (stop + tiles - 1) // tiles):
        # If there are several tiles, each has at least three rows.
        first_tile = max(start - group * tiles, 0)
        for k in range(0, depth, run):
            w = weight + (group * size + k // RUN * BLOCK_BYTES)
            length, next_run = min(run, depth - k), w + (BLOCK_BYTES if tiles <= FEW else size)
            if group == groups - 1 and k + length == depth:
                next_run = following
            for tile in range(first_tile, min(stop - group * tiles, tiles)):
                ahead = next_run + min(tile * pace, K_BYTES - pace) * length
                top, bottom = share(tile, tiles, rows)
                part, height = x + (top * x_stride + k), bottom - top
                sums = scratch + top * GROUP if run < depth else scratch
                if tile > first_tile:
                    unpacked = streams(plain, pitch)
                    chain(
                        part,
                        x_stride,
                        height,
                        unpacked,
                        GROUP,
                        16,
                        length,
                        sums,
                        GROUP,
                        k > 0,
                        streams(ahead, gap),
                        pace,
                    )
                else:
                    for i in range(0, length, RUN):
                        blocks = streams(w + i // RUN * BLOCK_BYTES, gap)
                        packed_chain(
                            (part + i, x_stride, height),
                            (blocks, streams(plain + 16 * i, pitch)),
                            16 if tiles > 1 else 0,
                            min(RUN, length - i),
                            (sums, k + i > 0),
                            (streams(ahead + i * pace, gap), pace),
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
    start, stop = share(task, tasks, rows)
    plain, gathered, held = as_int32(scratch), as_int32(scratch + 8 * depth), -1
    for row in range(start, stop):
        if strip(tokens[row], groups) != held:
            held = strip(tokens[row], groups)
            _unpack_strip(weight + held * size, depth, as_uint16(plain))
        for pair in range(depth // 2):
            gathered[pair] = plain[16 * pair + tokens[row] % 16]
        for k in range(0, depth, 16):
            store(out + (row * stride + k), load(as_bfloat16(gathered) + k) * splat(scale[0]))
