"""A real device: its streams, graphs and memory."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from .device import Device, Replay

# For activations, logits and graphs, which are allocated after the cache has been sized.
WORKING_MEMORY = 1 << 30


class Gpu(Device):
    def __init__(self, memory_share: float) -> None:
        self.place = torch.device("cuda", torch.cuda.current_device())
        facts = torch.cuda.get_device_properties(self.place)
        self.architecture = f"sm_{facts.major}{facts.minor}"
        self.processors = facts.multi_processor_count
        self.shared_bytes = facts.shared_memory_per_block_optin
        # Memory that this process already holds is not this engine's, and does not count against
        # its limit.
        self._limit = int(memory_share * facts.total_memory)
        self._limit += torch.cuda.memory_allocated(self.place)
        self._capturing = torch.cuda.Stream(self.place)  # the default stream cannot capture
        # A pool dies with its last graph, and may not be named after that, so one graph is kept.
        self._pool_holder: Any = None

    def active(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.place)

    def capture(self, work: Callable[[], Any]) -> tuple[Replay, Any]:
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        pool = self._pool_holder.pool() if self._pool_holder else torch.cuda.graph_pool_handle()
        self.wait()
        gc.disable()  # collecting another engine's graphs would void the capture
        try:
            with torch.cuda.stream(self._capturing):
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    results = work()
                finally:
                    graph.capture_end()
        except BaseException:
            self._pool_holder = None  # a failed capture may leave its pool unusable
            raise
        finally:
            if collecting:
                gc.enable()
        self._pool_holder = graph
        return graph.replay, results

    def wait(self) -> None:
        torch.cuda.current_stream(self.place).synchronize()

    def release(self) -> None:
        torch.cuda.empty_cache()

    def free_memory(self) -> int:
        self.release()
        free, _ = torch.cuda.mem_get_info(self.place)
        allowed = self._limit - torch.cuda.memory_allocated(self.place)
        return max(min(free, allowed) - WORKING_MEMORY, 0)
