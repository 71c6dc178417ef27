"""A pooling request in the engine: the rows read so far, and the result that they give."""

from array import array
from typing import Any

import numpy as np

from ..backends.specs import Adapter, Array
from ..checkpoints.config.pooling import modes_of
from ..config import EngineConfig
from ..execution.executor import Executor
from ..execution.reading import SpanResult
from ..intake.checked import CheckedPooling, ModelInfo
from ..intake.vectors import activate, finish, fold
from ..outputs import PoolingOutput, PoolingRequestOutput
from ..scheduling.cache.keys import key_root
from ..scheduling.sequence import Sequence
from ..storage.snapshots import Snapshot
from ..util.errors import Aborted, EngineError, RequestError
from .choices import Taken

NOT_FINITE = "the model's output is not finite: a weight is NaN, or an activation overflowed"


class PoolingRequest:
    """A pooling request, which also serves as its own single choice."""

    sampler = cursor = prompt_logprobs = None
    snapshot: Snapshot | None = None
    index = token_count = 0

    def __init__(
        self,
        request_id: str,
        checked: CheckedPooling,
        info: ModelInfo,
        config: EngineConfig,
        adapter: Adapter | None,
        executor: Executor,
    ) -> None:
        self.id, self.checked, length = request_id, checked, len(checked.tokens)
        self.seq = self.leader = Sequence(
            request_id=request_id,
            tokens=array("i", checked.tokens),
            depths=array("i", [info.num_loops]) * length,
            max_len=length,
            priority=checked.priority if config.scheduling_policy == "priority" else 0,
            key_root=key_root(checked.cache_salt, checked.adapter),
            cacheable=length if config.enable_prefix_caching else 0,
            adapter=adapter,
            tiles=checked.tiles,
            has_two_way_prompt=info.traits.has_two_way_prompt,
            token_types=checked.token_types,
            pooled=checked.positions,
        )
        self.seq.hash_prompt(config.block_size)
        self.error: RequestError | EngineError | None = None
        self.finished = False
        self.fingerprint: str | None = None  # of the request's latest step
        self._executor, self._modes = executor, modes_of(checked.rows)
        # Each mode's running value, keyed by the next position, so that a span can be retaken after
        # a failed step.
        self._folded: dict[int, list[Any]] = {}
        self._rows: Array = np.empty((0, checked.width), np.float32)  # before the activation
        self.restart()

    @property
    def request(self) -> "PoolingRequest":
        return self

    @property
    def choices(self) -> list["PoolingRequest"]:
        return [self]

    @property
    def done(self) -> bool:
        return self.finished

    def take_snapshot(self) -> None:
        """Return nothing: a pooling request ends with its prompt, so it never has a snapshot."""

    def take(self, result: SpanResult) -> Taken:
        if result.rows is not None and len(result.rows):
            self._add(self.seq.first_wanted or 0, result.rows)
        if result.span.stop == self.seq.prompt_len:
            self.finished = True
        return Taken([], has_output=self.finished)

    def transcribe(self) -> None:
        """Do nothing, since pooling makes no text."""

    def fail(self, error: RequestError | EngineError) -> None:
        self.error, self.finished = error, True

    def abort(self) -> None:
        self.fail(Aborted("the request was aborted"))

    def restart(self) -> None:
        self.seq.first_wanted = start = self.checked.positions.start
        self._folded = {start: [None] * len(self._modes)}

    def output(self) -> PoolingRequestOutput:
        return PoolingRequestOutput(
            request_id=self.id,
            outputs=PoolingOutput(np.empty(0, np.float32) if self.error else self._data()),
            prompt_token_ids=list(self.checked.tokens),
            num_cached_tokens=self.seq.cached or 0,
            error=str(self.error) if self.error else None,
            fingerprint=self.fingerprint,
        )

    def _add(self, start: int, rows: Array) -> None:
        positions, width, stop = self.checked.positions, self.checked.width, start + len(rows)
        if not np.isfinite(rows).all():
            self.fail(EngineError(NOT_FINITE))
        elif not self._modes:
            if not len(self._rows):
                self._rows = np.empty((len(positions), width), np.float32)
            self._rows[start - positions.start : stop - positions.start] = rows[:, :width]
        else:
            before = self._folded[start]
            after = [fold(*x, rows, start) for x in zip(self._modes, before, strict=True)]
            self._folded = {start: before, stop: after}
            if stop == positions.stop:
                self._pool(after)

    def _pool(self, folded: list[Array]) -> None:
        parts = [finish(*x, self.checked.positions) for x in zip(self._modes, folded, strict=True)]
        row = self._executor.runner.read_pooled(np.concatenate(parts), self.seq.adapter)
        self._rows = row[None, : self.checked.width]
        if not np.isfinite(row).all():
            self.fail(EngineError(NOT_FINITE))

    def _data(self) -> Array:
        checked, rows = self.checked, list(self._rows)
        if checked.contrast:
            yes, no = checked.contrast
            rows = [row[[yes]].astype(np.float64) - row[[no]] for row in rows]
        data = np.array([activate(row, checked.activation) for row in rows], np.float32)
        return data if checked.rows == "all" else data[0]
