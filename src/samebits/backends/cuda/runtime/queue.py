"""Holds work back until the host needs a result, so that a step's inputs travel together."""

from collections import abc, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from ...specs import Array
from .device import Device

ALIGNMENT = 16  # bytes; Triton compiles another binary for a pointer that is less aligned
TYPES: dict[Any, torch.dtype] = {
    np.dtype(name): getattr(torch, name) for name in ("int32", "int64", "float16", "float32")
}


class Deferred(NamedTuple):
    work: Callable[..., Any]
    arrays: tuple[Any, ...]  # `work` is called with a flat copy of each on the device


class Queue:
    """Deferred device work.

    Every run ends by waiting, so between runs no work is under way on any stream.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.deferred: deque[Deferred] = deque()
        self._held: list[object] = []

    def add(self, work: Callable[..., Any], *arrays: Any) -> None:
        """Queue some work. Its arrays are read when the queue runs."""
        self.deferred.append(Deferred(work, arrays))

    def hold(self, owner: object) -> None:
        """Keep an object alive until the work queued so far has run."""
        self._held.append(owner)

    def fetch(self, work: Callable[..., torch.Tensor], *arrays: Array) -> Array:
        """Run everything, `work` last, and bring its result to the host."""
        found = []
        self.add(lambda *given: found.append(self._receive(work(*given))), *arrays)
        self.run()
        return found[0]

    def run(self) -> None:
        # A step ends with a run, so the work that an error drops is all of the step that failed.
        deferred, self.deferred = self.deferred, deque()
        with self.at_once():
            sent = iter(self._send([np.asarray(x) for item in deferred for x in item.arrays]))
            while deferred:
                item = deferred.popleft()  # and with it the tensors that only it needed
                item.work(*[next(sent) for _ in item.arrays])
        self._held.clear()

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """A context for work that is not queued, and has finished when the context exits."""
        # A tensor made in a caller's inference mode could never be written outside that mode.
        with self.device.active(), torch.inference_mode(False):
            try:
                yield
            finally:
                self.device.wait()

    def _send(self, arrays: list[Array]) -> list[torch.Tensor]:
        if not arrays:
            return []
        starts = [0]
        for array in arrays:
            starts.append(starts[-1] + array.nbytes + -array.nbytes % ALIGNMENT)
        staged = self.device.pinned(starts.pop(), dtype=torch.uint8)
        raw = staged.numpy()
        for start, array in zip(starts, arrays, strict=True):
            raw[start : start + array.nbytes] = array.ravel().view(np.uint8)
        sent = staged.to(self.device.place, non_blocking=True)
        return [
            sent[start : start + array.nbytes].view(TYPES[array.dtype])
            for start, array in zip(starts, arrays, strict=True)
        ]

    def _receive(self, result: torch.Tensor) -> Array:
        return result.to("cpu", copy=True).numpy()


class LazyTensor:
    """The `Tensor` of this back end. It has `data` once the work that makes it has run.

    `data` is replaced and never written to, so taking every row, as decode does, copies nothing.
    """

    data: torch.Tensor

    def __init__(self, queue: Queue, count: int) -> None:
        self._queue, self._count = queue, count

    @classmethod
    def made_by(
        cls, queue: Queue, count: int, make: Callable[..., torch.Tensor], *arrays: Array
    ) -> "LazyTensor":
        rows = cls(queue, count)
        queue.add(lambda *given: setattr(rows, "data", make(*given)), *arrays)
        return rows

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: abc.Sequence[int] | Array | slice) -> "LazyTensor":
        chosen = self._resolve(index)
        if chosen is None:
            return self.made_by(self._queue, self._count, lambda: self.data)
        return self.made_by(
            self._queue, len(chosen), lambda at: self.data.index_select(0, at), chosen
        )

    def __setitem__(self, index: abc.Sequence[int] | Array | slice, rows: "LazyTensor") -> None:
        def assign(at: torch.Tensor | None = None) -> None:
            if at is None:
                self.data = rows.data
            else:  # only operations may round
                dtype = torch.promote_types(self.data.dtype, rows.data.dtype)
                self.data = self.data.to(dtype).index_copy(0, at, rows.data.to(dtype))

        chosen = self._resolve(index)
        self._queue.add(assign, *(() if chosen is None else (chosen,)))

    def _resolve(self, index: Any) -> Array | None:
        """An index as checked row numbers, or None for all rows in order.

        On a GPU, an index out of range would end the context.
        """
        every = np.arange(self._count, dtype=np.int64)
        chosen = every[index]
        return None if chosen.tobytes() == every.tobytes() else chosen
