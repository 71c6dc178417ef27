"""A pooling request in the engine: the rows read so far, and the result that they give."""

from array import array

import numpy as np

from ..backends.ops import Adapter, Array
from ..config import EngineConfig
from ..execution.executor import SpanResult
from ..intake.checked import CheckedPooling, ModelInfo
from ..intake.vectors import activate, continue_sum
from ..outputs import PoolingOutput, PoolingRequestOutput
from ..scheduling.cache.keys import key_root
from ..scheduling.sequence import Sequence
from ..storage.snapshots import Snapshot
from ..util.errors import EngineError, RequestError
from .choices import Taken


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
            token_types=checked.token_types,
            pooled=checked.positions,
            first_wanted=checked.positions.start,
        )
        self.seq.hash_prompt(config.block_size)
        self.error: RequestError | EngineError | None = None
        self.finished = False
        self.fingerprint: str | None = None  # set by the request's first step
        # Running sums of rows, keyed by the next position, so that a span can be retaken after a
        # failed step.
        self._sums: dict[int, Array] = {0: np.zeros(checked.width)}
        self._rows: Array = np.empty((0, checked.width), np.float32)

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
            self._add(self.seq.first_wanted or 0, result.rows[:, : self.checked.width])
        if result.span.stop == self.seq.prompt_len:
            self.finished = True
        return Taken([], has_output=self.finished)

    def transcribe(self) -> None:
        """Do nothing, since pooling makes no text."""

    def fail(self, error: RequestError | EngineError) -> None:
        self.error, self.finished = error, True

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
        positions = self.checked.positions
        if not np.isfinite(rows).all():
            cause = "a weight is NaN, or an activation overflowed"
            self.fail(EngineError(f"the model's output is not finite: {cause}"))
        elif self.checked.rows == "mean":
            before = self._sums[start]
            self._sums = {start: before, start + len(rows): continue_sum(before, rows)}
        else:
            if not len(self._rows):
                self._rows = np.empty((len(positions), self.checked.width), np.float32)
            self._rows[start - positions.start :][: len(rows)] = rows

    def _data(self) -> Array:
        checked, length = self.checked, len(self.checked.tokens)
        rows = [self._sums[length] / length] if checked.rows == "mean" else list(self._rows)
        if checked.contrast:
            yes, no = checked.contrast
            rows = [row[[yes]].astype(np.float64) - row[[no]] for row in rows]
        data = np.array([activate(row, checked.activation) for row in rows], np.float32)
        return data if checked.rows == "all" else data[0]
