"""A model's KV caches and recurrent states on its device."""

from collections.abc import Mapping

from ..backends.base import Backend
from ..backends.specs import Array, Tensor
from ..scheduling.cache.kinds import Window
from .model_trace import ModelTrace


class DeviceCaches:
    def __init__(
        self, trace: ModelTrace, backend: Backend, num_blocks: Mapping[Window, int], num_slots: int
    ) -> None:
        self._backend = backend
        self.state_size, self.state_bytes = trace.state_size, trace.state_bytes
        self.kv = {
            group: backend.cache(spec, num_blocks[group.window])
            for group, spec in trace.cache_specs(backend).items()
        }
        self.states: Tensor = backend.empty(num_slots, self.state_size) if self.state_size else None

    def read_state(self, slot: int | None) -> Array:
        return self._backend.download(self.states[[slot]], self.state_size)

    def write_state(self, slot: int | None, state: Array) -> None:
        self.states[[slot]] = self._backend.upload(state)

    def discard(self) -> None:
        """Give the memory back to the system. The caches stay usable, with undefined contents."""
        self._backend.discard([*self.kv.values(), *([self.states] if self.state_size else [])])
