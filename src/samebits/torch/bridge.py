"""Carries rows between PyTorch and a back end, on the device where the back end computes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch

from ..backends.base import Backend
from ..backends.specs import Tensor


@runtime_checkable
class Bridge(Protocol):
    """A converter of float32 rows between PyTorch's tensors and a back end's.

    A back end that computes on PyTorch's tensors implements this protocol itself.
    """

    @property
    def place(self) -> torch.device: ...

    def from_torch(self, rows: torch.Tensor) -> Tensor: ...

    def to_torch(self, x: Tensor, width: int) -> torch.Tensor: ...


@dataclass(frozen=True)
class HostBridge:
    """The bridge to a back end whose memory is the host's."""

    backend: Backend
    place = torch.device("cpu")

    def from_torch(self, rows: torch.Tensor) -> Tensor:
        return self.backend.upload(rows.detach().numpy())

    def to_torch(self, x: Tensor, width: int) -> torch.Tensor:
        return torch.from_numpy(self.backend.download(x, width))


def bridge_to(backend: Backend) -> Bridge:
    return backend if isinstance(backend, Bridge) else HostBridge(backend)


@contextmanager
def without_autocast() -> Iterator[None]:
    """Keep PyTorch in float32, whatever mixed precision a trainer has turned on."""
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield
