"""Device memory that outlasts a step: weights, caches and recurrent states."""

from collections import abc
from functools import partial

import torch

from ...specs import Array
from .device import Device
from .queue import LazyTensor, Queue


class Memory:
    """A device tensor that can be freed. It is allocated again on its next use."""

    def __init__(self, device: Device, *shape: int, dtype: torch.dtype) -> None:
        self.dtype, self._take = dtype, partial(device.empty, *shape, dtype=dtype)
        self._data: torch.Tensor | None = self._take()

    @property
    def data(self) -> torch.Tensor:
        if self._data is None:
            self._data = self._take()
        return self._data

    def free(self) -> None:
        """Free the memory at once, whoever still holds the tensor.

        Graphs that use it must be dropped.
        """
        if self._data is not None:
            self._data.untyped_storage().resize_(0)
            self._data = None


class LastingRows:
    """Rows that outlast a step.

    Unlike a `LazyTensor`, they are written in place, so a read makes a copy.
    """

    def __init__(self, queue: Queue, rows: int, width: int) -> None:
        self._queue, self.memory = queue, Memory(queue.device, rows, width, dtype=torch.float32)

    def __getitem__(self, rows: abc.Sequence[int] | Array) -> LazyTensor:
        chosen = list(rows)
        return LazyTensor.made_by(self._queue, len(chosen), lambda: self.memory.data[chosen])

    def __setitem__(self, rows: abc.Sequence[int] | Array, values: LazyTensor) -> None:
        chosen = list(rows)

        def assign() -> None:
            self.memory.data[chosen] = values.data

        self._queue.add(assign)
        self._queue.run()  # or a later step that fails would drop it

    def free(self) -> None:
        self.memory.free()
