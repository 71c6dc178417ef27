"""Runs a model's operations as kernels, and replays them as a graph for each padded shape."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..base import Batch
from .cache import CudaCache
from .kernels import attention, matmul, rope, rowwise
from .kernels.matmul import Weight
from .runtime import layout
from .runtime.device import Device, Replay
from .runtime.layout import DeviceBatch, Shape
from .runtime.queue import Queue, Rows

GRAPH_ROWS = 512  # with more, kernels run long enough to hide their launches
MOST_GRAPHS = 128  # of one stage; each holds buffers, and mixed steps come in many shapes


@dataclass
class Launcher:
    """The `Ops` of this back end. It only allocates and launches, so a graph can hold all of it."""

    device: Device
    cache: CudaCache
    dtype: torch.dtype
    shape: Shape
    batch: DeviceBatch | None

    def embed(self, table: Weight, scale: float = 1.0) -> torch.Tensor:
        assert self.batch
        return rowwise.gather(self.device, table.data, self.batch.tokens, scale, self.dtype)

    def linear(
        self, x: torch.Tensor, weight: Weight, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        # A stage without a batch makes logits, which 16 bits would round into ties.
        dtype = self.dtype if self.batch else torch.float32
        return matmul.linear(self.device, x, weight, residual, dtype)

    def norm(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        eps: float,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return rowwise.norm(self.device, x, weight, eps, residual)

    def attend(
        self,
        qkv: torch.Tensor,
        layer: int,
        heads: int,
        qk_norm: tuple[torch.Tensor, torch.Tensor] | None,
        eps: float,
    ) -> torch.Tensor:
        assert self.batch
        context = self.device, self.cache, self.batch
        queries = rope.rotate_and_cache(*context, qkv, layer, heads, qk_norm, eps)
        return attention.attend(*context, self.shape, queries, layer, self.dtype)

    def wanted(self, x: torch.Tensor) -> torch.Tensor:
        assert self.batch
        return rowwise.gather(self.device, x, self.batch.wanted, 1.0, x.dtype)


class RowCounter:
    """`Ops` on stand-ins, each of which says whether it has only the wanted rows."""

    def embed(self, *_: Any, **__: Any) -> bool:
        return False

    def linear(self, x: bool, *_: Any, **__: Any) -> bool:
        return x

    norm = attend = linear

    def wanted(self, x: bool) -> bool:
        return True


@dataclass
class Buffers:
    """Where a stage's kernels read their inputs. A graph holds these addresses."""

    words: torch.Tensor | None
    inputs: list[torch.Tensor]

    def fill(self, words: torch.Tensor | None, inputs: list[torch.Tensor]) -> None:
        # Padded rows keep what they held. No kernel lets one row's values reach another's.
        for target, source in zip((self.words, *self.inputs), (words, *inputs), strict=True):
            if target is not None and source is not None:
                target[: len(source)].copy_(source)


class CudaStage:
    def __init__(
        self,
        queue: Queue,
        function: Callable[..., tuple[Any, ...]],
        cache: CudaCache,
        dtype: torch.dtype,
    ) -> None:
        self._queue, self._function, self._cache, self._dtype = queue, function, cache, dtype
        self._only_wanted: tuple[bool, ...] = ()  # for each result
        self._graphs: dict[Shape, tuple[Buffers, Replay, tuple[torch.Tensor, ...]]] = {}

    def __call__(self, batch: Batch | None, *inputs: Rows) -> tuple[Rows, ...]:
        if not self._only_wanted:
            self._only_wanted = self._function(RowCounter(), *[False] * len(inputs))
        rows, wanted = (len(batch.tokens), len(batch.wanted)) if batch else (len(inputs[0]), 0)
        results = tuple(Rows(self._queue, wanted if only else rows) for only in self._only_wanted)
        shape, *words = layout.pack(batch) if batch else (Shape(layout.padded_rows(rows)),)
        self._queue.add(partial(self._run, shape, inputs, results), *words)
        if not any(results):
            self._queue.run()  # nobody will ask for a result, so the step ends here
        return results

    def _run(
        self,
        shape: Shape,
        inputs: tuple[Rows, ...],
        results: tuple[Rows, ...],
        words: torch.Tensor | None = None,
    ) -> None:
        device, given = self._queue.device, [x.data for x in inputs]
        if shape in self._graphs:
            buffers, replay, outputs = self._graphs[shape] = self._graphs.pop(shape)
            buffers.fill(words, given)
            replay()
        else:
            size = layout.count_words(shape, self._cache.spec.head_dim)
            buffers = Buffers(
                None if words is None else device.empty(size, dtype=torch.int32),
                [device.empty(shape.rows, x.shape[1], dtype=self._dtype) for x in given],
            )
            buffers.fill(words, given)
            # This compiles and loads the kernels too, which cannot be done while capturing.
            outputs = self._launch(shape, buffers)
            # Without layers, a stage may launch nothing, and a graph may not be empty.
            if shape.rows <= GRAPH_ROWS and not any(x is outputs[0] for x in buffers.inputs):
                captured = device.capture(partial(self._launch, shape, buffers))
                self._graphs[shape] = (buffers, *captured)
                if len(self._graphs) > MOST_GRAPHS:
                    del self._graphs[next(iter(self._graphs))]  # the one unused for longest
        for result, output in zip(results, outputs, strict=True):
            result.data = output[: len(result)].clone()  # any graph's replay may overwrite it

    def _launch(self, shape: Shape, buffers: Buffers) -> tuple[torch.Tensor, ...]:
        cache, words = self._cache, buffers.words
        batch = None if words is None else layout.unpack(shape, cache.spec.head_dim, words)
        ops = Launcher(self._queue.device, cache, self._dtype, shape, batch)
        return self._function(ops, *buffers.inputs)
