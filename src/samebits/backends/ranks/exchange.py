"""How ranks exchange activations. An exchange copies numbers, and never computes with them."""

import ctypes
import os
import time
from collections import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ..specs import Tensor
from .layout import Layout

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request

BUSY_SECONDS = 1e-3  # how long a wait for another home polls, before it sleeps between polls
PAUSE_SECONDS = 1e-4


class Exchange(Protocol):
    """What a library such as MPI or NCCL provides."""

    home: int
    lane: int
    lanes: int

    def send(self, rows: Tensor, home: int) -> None:
        """Send rows to the rank of another home that has this rank's lane."""

    def receive(self, rows: Tensor, home: int) -> None: ...

    def record_gather(
        self, call: Callable[..., None], rows: Any, strides: abc.Sequence[int], x: Any, parts: Any
    ) -> None:
        """Record a call that puts the rows of this home's lanes end to end, on each of them.

        It is recorded since a stage never asks the host anything.
        """


class MpiExchange:
    def __init__(self, world: "Intracomm", layout: Layout) -> None:
        from mpi4py import MPI

        self.lanes, (self.home, self.lane) = layout.lanes, divmod(world.rank, layout.lanes)
        self._across_homes = world.Split(self.lane)
        self._within_home = within = world.Split(self.home)
        within.Set_errhandler(MPI.ERRORS_ARE_FATAL)  # the kernel cannot report an error
        library = ctypes.CDLL(MPI.__file__)
        functions = (library.MPI_Iallgatherv, library.MPI_Test)
        addresses = [ctypes.cast(x, ctypes.c_void_p).value for x in functions]
        words = [*addresses, MPI.FLOAT.handle, within.handle, self.lane, self.lanes]
        self._library = np.array(words, np.uint64).view(np.int64)

    def send(self, rows: Tensor, home: int) -> None:
        _wait(self._across_homes.Isend(rows, home))

    def receive(self, rows: Tensor, home: int) -> None:
        self._wait_for(lambda: self._across_homes.Iprobe(home))
        _wait(self._across_homes.Irecv(rows, home))

    def record_gather(
        self, call: Callable[..., None], rows: Any, strides: abc.Sequence[int], x: Any, parts: Any
    ) -> None:
        from ..cpu.kernels import exchange  # a rank imports Numba only once it is pinned

        arguments = (rows, self._library, np.array(strides, np.int64), x, parts)
        call(exchange.all_gather, 1, *arguments, scratch_bytes=exchange.scratch_bytes(self.lanes))

    @staticmethod
    def _wait_for(is_ready: Callable[[], bool]) -> None:
        """Wait for a home that may be computing for long, without keeping a core busy."""
        began = time.perf_counter()
        while not is_ready():
            time.sleep(0 if time.perf_counter() - began < BUSY_SECONDS else PAUSE_SECONDS)


def _wait(request: "Request") -> None:
    while not request.Test():
        os.sched_yield()
