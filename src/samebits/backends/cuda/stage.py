"""Runs a stage as kernels, and replays them as a graph for each padded capacity."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch

from ..batch import Batch, CacheGroup
from ..shapes import StageTrace
from .cache import CudaCache
from .ops import Launcher
from .runtime.device import Replay
from .runtime.layout import Capacity, Layout, padded_rows
from .runtime.queue import LazyTensor, Queue

GRAPH_ROWS = 512  # with more, kernels run long enough to hide their launches
MOST_GRAPHS = 128  # of one stage; each holds buffers, and mixed steps come in many capacities


@dataclass
class Buffers:
    """Where a stage's kernels read their inputs. A graph holds these addresses."""

    words: torch.Tensor
    inputs: list[torch.Tensor]

    def fill(self, words: torch.Tensor | None, inputs: list[torch.Tensor]) -> None:
        # Padded rows keep what they held. No kernel lets one row's values reach another's.
        for target, source in zip((self.words, *self.inputs), (words, *inputs), strict=True):
            if source is not None:
                target[: len(source)].copy_(source)


class CudaStage:
    def __init__(
        self,
        queue: Queue,
        trace: StageTrace,
        caches: Mapping[CacheGroup, CudaCache],
        dtype: torch.dtype,
    ) -> None:
        self._queue, self._trace, self._caches, self._dtype = queue, trace, caches, dtype
        self._layout = Layout(trace.columns)
        self._graphs: dict[Capacity, tuple[Buffers, Replay, tuple[torch.Tensor, ...]]] = {}

    def __call__(self, batch: Batch | None, *inputs: LazyTensor) -> tuple[LazyTensor, ...]:
        rows, wanted = (batch.rows, batch.wanted) if batch else (len(inputs[0]), 0)
        counts = [wanted if shape.wanted else rows for shape in self._trace.outputs]
        results = tuple(LazyTensor(self._queue, count) for count in counts)
        if batch and self._trace.columns:
            capacity, words = self._layout.pack(batch)
            self._queue.add(partial(self._run, capacity, inputs, results), words)
        else:
            self._queue.add(partial(self._run, Capacity(padded_rows(rows)), inputs, results))
        if not any(counts):
            self._queue.run()  # nobody will ask for a result, so the step ends here
        return results

    def _run(
        self,
        capacity: Capacity,
        inputs: tuple[LazyTensor, ...],
        results: tuple[LazyTensor, ...],
        words: torch.Tensor | None = None,
    ) -> None:
        device, given = self._queue.device, [x.data for x in inputs]
        if capacity in self._graphs:
            buffers, replay, outputs = self._graphs[capacity] = self._graphs.pop(capacity)
            buffers.fill(words, given)
            replay()
        else:
            buffers = Buffers(
                device.empty(self._layout.count_words(capacity), dtype=torch.int32),
                [device.empty(capacity.rows, x.shape[1], dtype=self._dtype) for x in given],
            )
            buffers.fill(words, given)
            # This compiles and loads the kernels too, which cannot be done while capturing.
            outputs = self._launch(capacity, buffers)
            # Without layers, a stage launches nothing, and a graph may not be empty.
            if capacity.rows <= GRAPH_ROWS and self._trace.operations:
                captured = device.capture(partial(self._launch, capacity, buffers))
                self._graphs[capacity] = (buffers, *captured)
                if len(self._graphs) > MOST_GRAPHS:
                    del self._graphs[next(iter(self._graphs))]  # the one unused for longest
        for result, output in zip(results, outputs, strict=True):
            result.data = output[: len(result)].clone()  # any graph's replay may overwrite it

    def _launch(self, capacity: Capacity, buffers: Buffers) -> tuple[torch.Tensor, ...]:
        ops = Launcher(
            device=self._queue.device,
            trace=self._trace,
            caches=self._caches,
            dtype=self._dtype,
            batch=self._layout.unpack(capacity, buffers.words),
        )
        return tuple(map(ops.whole, self._trace.function(ops, *buffers.inputs)))
