"""Where kernels run: a GPU, or something that stands in for one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

# Left to itself, the compiler may fuse a multiply and an add in one kernel and not in another.
OPTIONS = {"enable_fp_fusion": False}

Replay = Callable[[], None]


class Device:
    place: torch.device
    architecture: str
    processors: int
    shared_bytes: int  # the most that one program may use
    interpreted = False

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
        kernel[grid](*arguments, **named, **OPTIONS)

    def empty(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.place)

    def pinned(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        """Host memory that the GPU reads and writes directly."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self.place.type == "cuda")

    def active(self) -> AbstractContextManager[Any]:
        """The context in which this thread may launch kernels."""
        raise NotImplementedError

    def capture(self, work: Callable[[], Any]) -> tuple[Replay, Any]:
        """Record the launches of `work` without running them. Also returns what it returned.

        Recordings share their memory, so a replay's results last until the next replay of any.
        """
        raise NotImplementedError

    def wait(self) -> None:
        """Block until everything launched has run."""

    def free_memory(self) -> int:
        raise NotImplementedError
