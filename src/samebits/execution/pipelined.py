"""Runs spans on a pipeline of ranks, with a step in flight for each of its homes."""

import time
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

from ..backends.base import HostJob, Pipeline
from ..backends.specs import Tensor
from ..scheduling.sequence import Span, Tile
from .executor import Executor
from .flight import Flight
from .reading import Logits, SpanResult


class _Step(NamedTuple):
    """A step whose work the ranks have been given, up to its logits."""

    landed: dict[Flight, SpanResult]
    hidden: Tensor
    tapped: list[Tensor]
    logits: list[Logits]
    awaited: Tensor  # the step has run once this has arrived
    began: float
    passes: int


class PipelinedExecutor(Executor):
    """The ranks take steps in order, so a step may read the blocks that an earlier one writes."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert isinstance(self.runner.backend, Pipeline)
        self._pipeline: Pipeline = self.runner.backend
        self._steps = deque[_Step]()
        self._timed: tuple[list[Span], float] | None = None

    def run(
        self, spans: list[Span], tiles: Collection[Tile], meanwhile: HostJob
    ) -> list[SpanResult]:
        """Start these spans. Return the oldest step's, unless there is room to start another."""
        self._timed = None
        if launched := self._launch(spans, tiles, meanwhile):
            landed, hidden = launched
            logits = list(self._reader.sampled_logits(landed, hidden))
            awaited = [x for _, x in logits] or [hidden[:0]]
            for tensor in awaited:
                self._pipeline.prefetch(tensor)
            runner, began = self.runner, time.perf_counter()
            step = _Step(landed, hidden, runner.tapped, logits, awaited[-1], began, runner.passes)
            self._steps.append(step)
        if not self._steps or (launched and len(self._steps) < self._pipeline.depth):
            return []
        step = self._steps.popleft()
        self.runner.backend.download(step.awaited, 0)
        if step.passes:
            seconds = (time.perf_counter() - step.began) * max(self.runner.loops / step.passes, 1)
            self._timed = [x.span for x in step.landed.values()], seconds
        return self._land(step.landed, step.hidden, step.tapped, step.logits)

    def timing(self, flying: list[Span], elapsed: float) -> tuple[list[Span], float] | None:
        return self._timed

    def clear(self) -> None:
        super().clear()
        self._steps.clear()
