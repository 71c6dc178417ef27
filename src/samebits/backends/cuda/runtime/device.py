"""Where kernels run: a GPU, or something that stands in for one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from ...specs import BFLOAT16, Array

# Left to itself, the compiler may fuse a multiply and an add in one kernel and not in another.
OPTIONS = {"enable_fp_fusion": False}

Replay = Callable[[], None]


class Device(ABC):
    place: torch.device
    architecture: str
    processors: int
    shared_bytes: int  # the most shared memory for one program
    interpreted = False

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
        kernel[grid](*arguments, **named, **OPTIONS)

    @torch.inference_mode(False)  # a tensor made in inference mode is read-only outside it
    def empty(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.place)

    def move(self, values: Array) -> torch.Tensor:
        """Copy an array to the device at once, without the queue.

        The result may share the array's memory.
        """
        contiguous = np.require(values, requirements=["C", "W"])
        if contiguous.dtype == BFLOAT16:
            return torch.from_numpy(contiguous.view(np.int16)).view(torch.bfloat16).to(self.place)
        return torch.from_numpy(contiguous).to(self.place)

    def pinned(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        """Host memory that the GPU reads and writes directly."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self.place.type == "cuda")

    @abstractmethod
    def active(self) -> AbstractContextManager[Any]:
        """The context in which this thread may launch kernels."""

    @abstractmethod
    def capture(self, work: Callable[[], Any]) -> tuple[Replay, Any]:
        """Record the launches of `work` without running them. Also returns what it returned.

        Recordings share their memory, so a replay's results last until the next replay of any.
        """

    @abstractmethod
    def wait(self) -> None:
        """Block until everything launched has run."""

    @abstractmethod
    def release(self) -> None:
        """Let other processes have the memory that no tensor holds any more."""

    @abstractmethod
    def free_memory(self) -> int:
        """Bytes that the weights and the cache may still take."""
