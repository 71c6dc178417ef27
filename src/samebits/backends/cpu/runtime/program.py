"""A list of kernel calls, recorded once and replayed with new inputs.

Replay costs Python a few microseconds however many layers the list covers.
"""

from collections import abc
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from ...base import HostJob
from ...specs import Array
from .jit import compiled
from .threads import CALL_WORDS, Threads


class Input(NamedTuple):
    """An argument that is given anew for each run."""

    number: int
    kind: str  # "int", or the dtype of an array
    offset: int = 0  # bytes into the array
    times: int = 1  # a multiplier for an int


class Formatted(NamedTuple):
    """A pointer to bytes in a named format. A kernel is compiled for each format."""

    data: Array
    format: str


Argument: TypeAlias = int | float | Array | Input | Formatted


class Program:
    def __init__(self, threads: Threads) -> None:
        self.threads = threads
        self._words: list[int] = []
        self._inputs: list[tuple[int, ...]] = []  # (word, input number, offset, times)
        self._arrays: list[Array] = []  # the words point into these
        self._scratch_bytes = 0
        self._calls: Array | None = None

    def call(
        self, kernel: Callable[..., None], tasks: int, *arguments: Argument, scratch_bytes: int = 0
    ) -> None:
        """Append a call. A float reaches the kernel as a pointer to one float32."""
        kinds, words = ["int", "int", "float32"], [0, tasks]
        for argument in arguments:
            if isinstance(argument, float):
                argument = np.array([argument], np.float32)
            if isinstance(argument, np.ndarray):
                argument = Formatted(argument, argument.dtype.type.__name__)
            if isinstance(argument, Input):
                word = len(self._words) + len(words)
                self._inputs.append((word, argument.number, argument.offset, argument.times))
                kinds.append(argument.kind)
                words.append(0)
            elif isinstance(argument, Formatted):
                self._arrays.append(argument.data)
                kinds.append(argument.format)
                words.append(argument.data.ctypes.data)
            else:
                kinds.append("int")
                words.append(argument)
        words[0] = compiled(kernel, tuple(kinds)).address
        assert tasks > 0 and len(words) <= CALL_WORDS
        self._words += words + [0] * (CALL_WORDS - len(words))
        self._scratch_bytes = max(self._scratch_bytes, scratch_bytes)

    def run(
        self,
        inputs: abc.Sequence[int | Array] = (),
        extra_scratch_bytes: int = 0,
        meanwhile: HostJob | None = None,
    ) -> None:
        if self._calls is None:
            table = np.array(self._inputs, np.int64).reshape(-1, 4)
            self._where, self._which, self._offsets, self._times = table.T.copy()
            self._calls = np.array(self._words + [0] * CALL_WORDS, np.int64)
            self._address = self._calls.ctypes.data
        if inputs:
            values = np.array([x if isinstance(x, int) else x.ctypes.data for x in inputs])
            self._calls[self._where] = values[self._which] * self._times + self._offsets
        self.threads.run(self._address, self._scratch_bytes + extra_scratch_bytes, meanwhile)


def run_once(
    threads: Threads,
    kernel: Callable[..., None],
    tasks: int,
    *arguments: Argument,
    scratch_bytes: int = 0,
) -> None:
    program = Program(threads)
    program.call(kernel, tasks, *arguments, scratch_bytes=scratch_bytes)
    program.run()
