"""Runs a stage as kernels, and replays them as a graph for each padded capacity that recurs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from ..base import HostJob
from ..batch import Batch, CacheGroup
from ..shapes import StageTrace
from .cache import CudaCache
from .ops import Activations, Launcher
from .runtime.device import Replay
from .runtime.layout import Capacity, Layout, padded_rows
from .runtime.memory import LastingRows
from .runtime.queue import LazyTensor, Queue

GRAPH_ROWS = 512  # with more, kernels run long enough to hide their launches
MAX_GRAPHS = 128  # for one stage; each holds buffers, and mixed steps have many capacities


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


class Graph(NamedTuple):
    buffers: Buffers
    replay: Replay
    outputs: tuple[torch.Tensor, ...]


class CudaStage:
    def __init__(
        self,
        queue: Queue,
        trace: StageTrace,
        caches: Mapping[CacheGroup, CudaCache],
        states: LastingRows | None,
        dtype: torch.dtype,
    ) -> None:
        self._queue, self._trace, self._layout = queue, trace, Layout(trace)
        self._caches, self._states, self._dtype = caches, states, dtype
        # Keyed by capacity and input types, least recently used first. None marks a capacity that
        # has run only once.
        self.graphs: dict[tuple[object, ...], Graph | None] = {}

    def __call__(
        self, batch: Batch | None, *inputs: LazyTensor, meanwhile: HostJob | None = None
    ) -> tuple[LazyTensor, ...]:
        if meanwhile:  # a step is launched whole, at its end, so nothing can overlap
            meanwhile()
        rows, wanted = (batch.rows, batch.wanted) if batch else (len(inputs[0]), 0)
        counts = [wanted if shape.wanted else rows for shape in self._trace.outputs]
        results = tuple(LazyTensor(self._queue, count) for count in counts)
        if batch and (self._trace.columns or batch.adapters):
            capacity, words = self._layout.pack(batch)
            self._queue.add(partial(self._run, capacity, inputs, results), words)
            self._queue.hold(batch.adapters)  # the words have only their addresses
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
        given = [x.data for x in inputs]
        key = (capacity, *(x.dtype for x in given))
        has_run, graph = key in self.graphs, self.graphs.pop(key, None)
        buffers = graph.buffers if graph else self._new_buffers(capacity, given)
        buffers.fill(words, given)
        # The first run compiles kernels and takes lasting memory, which a capture could not.
        if has_run and not graph:
            captured = self._queue.device.capture(partial(self._launch, capacity, buffers))
            graph = Graph(buffers, *captured)
        if graph:
            graph.replay()
        outputs = graph.outputs if graph else self._launch(capacity, buffers)
        if capacity.rows <= GRAPH_ROWS and self._trace.computes:  # a graph may not be empty
            self.graphs[key] = graph
            if len(self.graphs) > MAX_GRAPHS:
                del self.graphs[next(iter(self.graphs))]
        for result, output in zip(results, outputs, strict=True):
            result.data = output[: len(result)].clone()  # any graph's replay may overwrite it

    def _new_buffers(self, capacity: Capacity, given: list[torch.Tensor]) -> Buffers:
        empty = self._queue.device.empty
        words = empty(self._layout.count_words(capacity), dtype=torch.int32)
        return Buffers(words, [empty(capacity.rows, x.shape[1], dtype=x.dtype) for x in given])

    def _launch(self, capacity: Capacity, buffers: Buffers) -> tuple[torch.Tensor, ...]:
        ops = Launcher(
            device=self._queue.device,
            trace=self._trace,
            caches=self._caches,
            states=self._states,
            dtype=self._dtype,
            batch=self._layout.unpack(capacity, buffers.words),
        )
        outputs = self._trace.function(ops, *map(Activations, buffers.inputs))
        return tuple(ops.whole(x, x.data.dtype) for x in outputs)
