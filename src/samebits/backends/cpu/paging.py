"""Weights that stay on disk: experts that are read after routing, and tables read by their rows.

A product takes its experts in waves, as they arrive. Rows are independent, so no bit changes.
"""

import time
from collections import abc, deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from ...util.checked_file import PAGE, CheckedFile, Extent
from ..specs import Array
from .kernels.products import ABSENT, strip
from .runtime.memory import Arena, give_back, round_up
from .runtime.program import Argument, Formatted

READERS = 16  # reads in flight for one matrix; a disk needs several to reach its speed
WAVE = 4  # the most experts in a wave while others wait for their slots
DECAY = 0.97  # what an expert's score keeps from one step to the next
TABLE_BYTES = 16 << 20  # what a table on disk keeps mapped
TRIAL_BYTES = 64 << 20
NONE = -1


def slot_bytes(expert_bytes: int) -> int:
    """The room for one expert, whose bytes may start anywhere in a page."""
    return expert_bytes if expert_bytes % PAGE == 0 else round_up(expert_bytes, PAGE) + PAGE


class Pager:
    """What the paged matrices of one model share."""

    def __init__(self, share: float) -> None:
        """`share` is the part of each matrix's experts that stays in memory."""
        self.share, self.arena = share, Arena()
        self.readers = ThreadPoolExecutor(2 * READERS, "samebits-reader")
        self.matrices: list[ExpertPages] = []
        self.reads = self.bytes_read = 0

    def measure_disk(self) -> float:
        """The bytes a second at which the first matrices' experts arrive."""
        began, before = time.perf_counter(), self.bytes_read
        for pages in self.matrices:
            if self.bytes_read - before < TRIAL_BYTES:
                pages.want(np.arange(min(len(pages.offsets), READERS)))
                pages.multiply(lambda: None, ())
        return (self.bytes_read - before) / (time.perf_counter() - began)


class ExpertPages:
    """One matrix's experts: slots for those that were used most of late, and reads of the others.

    Each matrix has slots of its own. A step passes through all layers, so with shared slots each
    layer would evict what the next one is about to use.
    """

    def __init__(self, pager: Pager, file: CheckedFile, extent: Extent, itemsize: int) -> None:
        self._pager, self._file, self._extent, self._itemsize = pager, file, extent, itemsize
        count = min(max(int(pager.share * extent.units), 1), extent.units)
        self.slots = pager.arena.take((count, slot_bytes(extent.unit)), np.uint8)
        self.offsets = np.full(extent.units, ABSENT)  # the kernel's, for the current wave
        self._scores = np.zeros(extent.units + 1)  # the last is an empty slot's, which stays 0
        self._reading: dict[Future[int], tuple[int, int]] = {}  # each read's expert and slot
        pager.matrices.append(self)
        self.clear()

    def clear(self) -> None:
        self._abandon_reads()
        self._owners = np.full(len(self.slots), NONE)
        self._slot_of = np.full(len(self.offsets), NONE)
        self._places = np.zeros(len(self.offsets), np.int64)  # of the experts that have slots
        give_back(self.slots)

    def pointer_like(self, pointer: Argument) -> Argument:
        """The slots, under the type of the storage's own pointer."""
        if isinstance(pointer, Formatted):
            return pointer._replace(data=self.slots)
        assert isinstance(pointer, np.ndarray)
        return self.slots.view(pointer.dtype)

    def want(self, experts: Array) -> None:
        """Start to read those of a step's experts that have no slot."""
        self._abandon_reads()
        self._scores *= DECAY
        self._scores[experts] += 1
        experts = experts[np.argsort(self._scores[experts], kind="stable")]
        is_held = self._slot_of[experts] != NONE
        # The least used come first, since later reads will take their slots.
        self._ready, self._missing = experts[is_held].tolist(), deque(experts[~is_held].tolist())
        self._is_needed = np.zeros(len(self.slots), bool)
        self._is_needed[self._slot_of[self._ready]] = True
        self._start_reads()

    def multiply(self, run: Callable[[], None], inputs: abc.Sequence[Any]) -> None:
        while self._ready or self._reading:
            self._collect_reads()
            wave = self._ready[: WAVE if self._missing else None]
            del self._ready[: len(wave)]
            self.offsets[:] = ABSENT
            self.offsets[wave] = self._places[wave]
            run()
            self._is_needed[self._slot_of[wave]] = False
            self._start_reads()

    def _start_reads(self) -> None:
        if not self._missing:
            return
        pager, spare = self._pager, np.flatnonzero(~self._is_needed)
        spare = spare[np.argsort(self._scores[self._owners[spare]], kind="stable")]
        for slot in spare[: min(len(self._missing), READERS - len(self._reading))].tolist():
            if (owner := self._owners[slot]) != NONE:
                self._slot_of[owner] = self._owners[slot] = NONE
            expert, self._is_needed[slot] = self._missing.popleft(), True
            read = pager.readers.submit(self._file.read, self._extent, expert, self.slots[slot])
            self._reading[read] = expert, slot
            pager.reads, pager.bytes_read = pager.reads + 1, pager.bytes_read + self._extent.unit

    def _collect_reads(self) -> None:
        """Adopt the reads that have ended. If no expert is ready, wait for one."""
        if not self._ready:
            wait(self._reading, return_when=FIRST_COMPLETED)
        for read in [read for read in self._reading if read.done()]:
            expert, slot = self._reading.pop(read)
            self._places[expert] = (slot * self.slots.shape[1] + read.result()) // self._itemsize
            self._owners[slot], self._slot_of[expert] = expert, slot
            self._ready.append(expert)

    def _abandon_reads(self) -> None:
        """Let the reads of a failed step end, so that none writes to a slot later."""
        if self._reading:
            wait(self._reading)
            self._reading.clear()


def start_reading(
    matrices: Iterable[ExpertPages],
    starts: Array,
    run: Callable[[], None],
    inputs: abc.Sequence[Any],
) -> None:
    """The driver of the call that sorts a mixture's picks. All its matrices then start to read."""
    run()
    experts = np.flatnonzero(np.diff(starts))
    for pages in matrices:
        pages.want(experts)


class TablePages:
    """A mapped table, of which only the rows that steps look up are read and checked."""

    def __init__(self, file: CheckedFile, extent: Extent, groups: int, strip_bytes: int) -> None:
        self._file = file
        self._extent = extent
        self._groups = groups
        self._strip_bytes = strip_bytes
        self.mapped_units: set[int] = set()
        file.advise("RANDOM", extent.offset, extent.size)

    def look_up(self, column: int, run: Callable[[], None], inputs: abc.Sequence[Any]) -> None:
        file, extent, size = self._file, self._extent, self._strip_bytes
        starts = np.unique(strip(inputs[column].astype(np.int64), self._groups)) * size
        spans = (
            range(x // extent.unit, (x + size - 1) // extent.unit + 1) for x in starts.tolist()
        )
        units = set[int]().union(*spans) - self.mapped_units
        for nth in units:  # so that the disk has all the reads at once
            file.advise("WILLNEED", *extent.place_of(nth))
        file.verify(extent, units)
        self.mapped_units |= units
        run()
        if len(self.mapped_units) * extent.unit > TABLE_BYTES:
            file.advise("DONTNEED", extent.offset, extent.size)
            self.mapped_units.clear()
