"""A file of byte ranges with checksums, which are mapped or read a unit at a time."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

import numpy as np
import xxhash
from numpy.typing import NDArray

from .integers import ceil_div

PAGE = 4096  # ranges start at multiples of this, as reads that bypass the page cache need
SUM_DIGITS = 16


class DamagedFile(OSError):
    pass


class Extent(NamedTuple):
    """A range of a file. Each unit of it has a checksum, and the last unit may be short."""

    offset: int
    size: int
    unit: int
    sums: str  # end to end, in hexadecimal

    @property
    def units(self) -> int:
        return ceil_div(self.size, self.unit)

    def place_of(self, nth: int) -> tuple[int, int]:
        """A unit's offset in the file, and its size."""
        return self.offset + nth * self.unit, min(self.unit, self.size - nth * self.unit)


def append_extent(file: BinaryIO, arrays: Iterable[NDArray[Any]], unit: int) -> Extent:
    """Write arrays end to end, and then a spare page, since kernels read past an array's end."""
    offset, size, sums, digest = file.tell(), 0, [], xxhash.xxh3_64()
    for array in arrays:
        file.write(rest := array.reshape(-1).view(np.uint8).data)
        while len(rest):
            part, rest = rest[: unit - size % unit], rest[unit - size % unit :]
            digest.update(part)
            if (size := size + len(part)) % unit == 0:
                sums.append(digest.hexdigest())
                digest.reset()
    if size % unit:
        sums.append(digest.hexdigest())
    file.write(bytes(PAGE + -file.tell() % PAGE))
    return Extent(offset, size, unit, "".join(sums))


def delete_if_same(path: Path, descriptor: int) -> None:
    """Delete an open file, unless another process has put a new one in its place."""
    with contextlib.suppress(OSError):
        if os.path.samestat(path.stat(), os.fstat(descriptor)):
            path.unlink()


class CheckedFile:
    """Nothing may use a unit's bytes before `verify` or `read` has passed that unit.

    A file that turns out damaged is deleted, so that the next start makes it again.
    """

    def __init__(self, path: Path, descriptor: int, is_writable: bool) -> None:
        """Take over an open file. Writes to a writable one's views stay in this process."""
        self.path, self._descriptor, self._direct = path, descriptor, descriptor
        weakref.finalize(self, os.close, descriptor)
        self._opened_as = self._state()
        access = mmap.ACCESS_COPY if is_writable else mmap.ACCESS_READ
        self._pages = mmap.mmap(descriptor, 0, access=access)
        self._bytes = np.frombuffer(self._pages, np.uint8)
        with contextlib.suppress(AttributeError, OSError):  # some systems have no direct reads
            self._direct = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_DIRECT)
            weakref.finalize(self, os.close, self._direct)

    def view(self, extent: Extent) -> NDArray[np.uint8]:
        return self._bytes[extent.offset : extent.offset + extent.size]

    def advise(self, advice: str, offset: int, size: int) -> None:
        """Give the system the advice MADV_<advice> about a range, if it knows that advice."""
        with contextlib.suppress(AttributeError, OSError):
            skew = offset % mmap.PAGESIZE
            self._pages.madvise(getattr(mmap, f"MADV_{advice}"), offset - skew, size + skew)

    def verify(self, extent: Extent, units: Iterable[int]) -> None:
        for nth in units:
            offset, size = extent.place_of(nth)
            self._check(extent, nth, self._bytes[offset : offset + size])

    def read(self, extent: Extent, nth: int, buffer: NDArray[np.uint8]) -> int:
        """Read a unit past the page cache, into whole pages. Returns its start in `buffer`."""
        offset, size = extent.place_of(nth)
        skew, done = offset % PAGE, 0
        whole = buffer[: ceil_div(skew + size, PAGE) * PAGE]
        while done < len(whole):
            if not (count := os.preadv(self._direct, [whole[done:].data], offset - skew + done)):
                self._refuse("it has been cut short")
            done += count
        self._check(extent, nth, buffer[skew : skew + size])
        return skew

    def check_unchanged(self) -> None:
        """Raise if somebody has written to the file, whose mapped bytes would follow."""
        if self._state() != self._opened_as:
            self._refuse("it was changed while in use")

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _check(self, extent: Extent, nth: int, data: NDArray[np.uint8]) -> None:
        expected = extent.sums[nth * SUM_DIGITS : (nth + 1) * SUM_DIGITS]
        if xxhash.xxh3_64_hexdigest(data.data) != expected:
            self._refuse(f"the bytes from {extent.place_of(nth)[0]} on fail their checksum")

    def _refuse(self, cause: str) -> NoReturn:
        delete_if_same(self.path, self._descriptor)
        raise DamagedFile(f"{self.path} is damaged: {cause}. The next start makes it again.")
