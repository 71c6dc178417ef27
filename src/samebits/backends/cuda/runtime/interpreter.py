"""Triton's interpreter, standing in for a GPU on CPU tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import Lock
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from ....util import host
from .device import Device, Replay

_TURN = Lock()  # the interpreter keeps a launch's state in globals


class Interpreter(Device):
    """Replays launches with their arguments frozen, as a graph does, so it fails as one would."""

    place = torch.device("cpu")
    architecture = "interpreter"
    processors, shared_bytes = 1, 1 << 20
    interpreted = True

    def __init__(self, memory_share: float) -> None:
        self._memory_share = memory_share
        self._recording: list[Replay] | None = None

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
        call = partial(super().launch, kernel, grid, *arguments, **named)
        if self._recording is None:
            call()
        else:
            self._recording.append(call)

    def empty(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        """A tensor full of NaN, as a GPU's memory may be, unless it is too large to fill."""
        fresh = super().empty(*shape, dtype=dtype)
        return fresh.fill_(np.nan) if dtype.is_floating_point and fresh.nbytes < 1 << 24 else fresh

    @contextmanager
    def active(self) -> Iterator[None]:
        with _TURN, np.errstate(all="ignore"):  # padded rows and masked lanes compute nonsense
            interpreter_builder.create_dot = _dot
            try:
                yield
            finally:
                del interpreter_builder.create_dot

    def capture(self, work: Callable[[], Any]) -> tuple[Replay, Any]:
        calls: list[Replay] = []
        self._recording = calls
        try:
            results = work()
        finally:
            self._recording = None

        def replay() -> None:
            for call in calls:
                call()

        return replay, results

    def wait(self) -> None:
        """Do nothing, since each launch has run by the time it returns."""

    def release(self) -> None:
        """Do nothing, since PyTorch keeps no host memory back."""

    def free_memory(self) -> int:
        return int(self._memory_share * host.free_memory())


def _dot(a: Any, b: Any, sums: Any, *_: Any) -> Any:
    """A product that treats all rows alike, as a tensor core does.

    The interpreter's BLAS rounds rows by their place.
    """
    right = np.ascontiguousarray(b.data, np.float64)
    products = np.zeros(sums.data.shape)
    rows = a.data.any(axis=1) | ~np.isfinite(right).all()  # padding gives 0, but 0 * NaN is NaN
    products[rows] = np.einsum("mk,kn->mn", a.data[rows].astype(np.float64), right)
    return TensorHandle((products + sums.data).astype(np.float32), tl.float32)
