"""Zeroed, aligned memory that costs nothing until it is touched."""

import contextlib
import ctypes
import math
import mmap
import sys
from typing import Any

import numpy as np

from ....util.integers import ceil_div
from ...specs import Array

GROUP = 64  # columns that a matmul computes together; every row is padded to whole groups
SLACK = 1024  # bytes after each array, because vector loads may run past its end
HUGE_PAGE = 2 << 20
SLAB = 256 << 20  # what an arena maps at once
# MAP_NORESERVE. A rank maps a whole model's cache, and touches only that of its own layers.
UNRESERVED = 0x4000 if sys.platform == "linux" else 0


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def row_stride(width: int) -> int:
    """The floats between rows: one cache line more than the padded width, or rows would compete for
    the same cache sets.
    """
    return round_up(width, GROUP) + 16


def allocate(shape: tuple[int, ...], dtype: Any, huge_pages: bool = False) -> Array:
    count = math.prod(shape)
    size = count * np.dtype(dtype).itemsize + SLACK
    if huge_pages:
        size += HUGE_PAGE  # room to align
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | UNRESERVED)
    with contextlib.suppress(AttributeError, OSError):  # only Linux takes this advice
        pages.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    start = -np.frombuffer(pages, np.uint8).ctypes.data % HUGE_PAGE if huge_pages else 0
    return np.frombuffer(pages, dtype, count, start).reshape(shape)


def give_back(array: Array) -> None:
    """Free the whole pages within an array. They read as zeros again, or as their mapped file."""
    start = round_up(array.ctypes.data, mmap.PAGESIZE)
    size = (array.ctypes.data + array.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


class Arena:
    """Lays weights end to end on huge pages, in the order in which a forward pass reads them."""

    def __init__(self, slab: int = SLAB, first: Array | None = None) -> None:
        """`first` has bytes to hand out before any are allocated."""
        self._slab = slab
        self._rest: Array = np.empty(0, np.uint8) if first is None else first

    def take(self, shape: tuple[int, ...], dtype: Any) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._rest):
            self._rest = allocate((max(size, self._slab),), np.uint8, huge_pages=True)
        taken, self._rest = self._rest[:size], self._rest[round_up(size, 64) :]
        return taken.view(dtype).reshape(shape)

    def copy(self, values: Array) -> Array:
        taken = self.take(values.shape, values.dtype)
        taken[...] = values
        return taken
