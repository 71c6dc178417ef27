"""Keeps bfloat16 weights packed or plain, whichever is faster for this CPU and the current load.

Packed weights save a quarter of the memory reads, and cost arithmetic. Few rows gain, many rows
lose, and the crossing differs between CPUs. So a probe matrix is timed in both forms, at the row
counts that steps really have. Both forms give the same bits.
"""

import logging
import statistics
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple
from weakref import WeakSet

import numpy as np

from ...util import host
from ...util.integers import ceil_div
from ..shapes import TensorShape, trace_stage
from ..specs import BFLOAT16, MatrixSpec
from .matrix import CpuMatrix
from .runtime.memory import GROUP, HUGE_PAGE, SLAB, Arena, row_stride
from .runtime.threads import Threads
from .runtime.workspace import Workspace
from .stage import CpuStage, Product

log = logging.getLogger(__name__)

MIN_WEIGHTS = 20_000_000  # smaller models stay packed, since their products take no time
MAX_ROWS = 64  # with more rows, unpacking is a negligible part of a product
FIRST_PASSES = 3  # passes over the weights before the first timing, so that no start is delayed
TIMINGS = 5  # for each row count; their median counts
RETIME_EVERY = 32  # passes
PROBE_INPUTS, PROBE_OUTPUTS_PER_THREAD = 2048, 1024
# Where the probe's forms are level, a whole model is some 5% slower packed. So that form must win.
PACKED_HANDICAP = 1.1


class Conversions(NamedTuple):
    """The seconds that it takes to change one weight's form."""

    unpack: float
    pack: float


class Probe:
    """One made-up matrix in both forms. A pass over the model leaves both as cold as a layer."""

    def __init__(self, threads: Threads) -> None:
        outputs = PROBE_OUTPUTS_PER_THREAD * min(threads.count, 16)
        spec = MatrixSpec(outputs=outputs, inputs=PROBE_INPUTS, dtype=BFLOAT16)
        rows = np.random.default_rng(0).normal(0, 0.02, (GROUP, PROBE_INPUTS)).astype(BFLOAT16)
        self._threads, self._weights = threads, outputs * PROBE_INPUTS
        self._x = np.ones((MAX_ROWS, row_stride(PROBE_INPUTS)), np.float32)
        packed, plain = (CpuMatrix(spec, 0, Arena(HUGE_PAGE), packs=True) for _ in range(2))
        for matrix in (packed, plain):
            matrix.write(threads, np.arange(outputs), [rows] * (outputs // GROUP))
        self._convert(plain, packs=False)  # loads the kernel, so this one is not timed
        self.conversions = Conversions(self._convert(packed, False), self._convert(packed, True))
        self._stages = [self._stage(matrix) for matrix in (packed, plain)]

    def plain_saving(self, rows: int) -> float:
        """The seconds for each weight that the plain form saves. It may be negative."""
        # An empty run first, or the first timing would include the host's cold start.
        self._stages[0](None, self._x[:0])
        for stage in self._stages:
            stage(None, self._x[:rows])
        packed, plain = self._stages
        return (PACKED_HANDICAP * packed.seconds - plain.seconds) / self._weights

    def _convert(self, matrix: CpuMatrix, packs: bool) -> float:
        began = time.perf_counter()
        matrix.convert(self._threads, Arena(HUGE_PAGE), packs)
        return (time.perf_counter() - began) / self._weights

    def _stage(self, matrix: CpuMatrix) -> CpuStage:
        trace = trace_stage(lambda ops, x: (ops.linear(x, matrix),), TensorShape(PROBE_INPUTS))
        return CpuStage(self._threads, Workspace(), trace, {}, None)


class _Kind:
    """Matrices that meet the same numbers of rows: dense ones, or those of so many experts."""

    def __init__(self) -> None:
        self.matrices = WeakSet[CpuMatrix]()
        self.weights = 0
        self.packs = True
        self.lost_seconds = 0.0  # what the other form would have saved lately


class FormChooser:
    """Changes the weights' form once the other form would have repaid the change.

    It unpacks early, since plain weights are the safe choice. It packs again only after the gain
    would have paid for both changes, so a load that alternates does not convert back and forth.
    """

    def __init__(self, threads: Threads, forget_recordings: Callable[[], None]) -> None:
        self._threads, self._forget_recordings = threads, forget_recordings
        self._kinds: dict[int, _Kind] = defaultdict(_Kind)  # by the number of experts
        self._weights = self._passes = 0
        self._multiplied = Counter[tuple[int, int]]()  # weights in this pass, by experts and rows
        self._savings: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=TIMINGS))
        self._probe: Probe | None = None
        self._unclaimed = 2**63  # free bytes that no cache will grow into

    def add(self, matrix: CpuMatrix) -> None:
        kind = self._kinds[matrix.spec.experts]
        kind.matrices.add(matrix)
        kind.weights += matrix.weights
        self._weights += matrix.weights

    def set_aside(self, size: int) -> None:
        """Keep memory free for a cache, which takes it only as it fills."""
        self._unclaimed = min(self._unclaimed, host.free_memory()) - size

    def observe(self, products: Iterable[Product]) -> None:
        """Note a stage's products. Call it between stages, since it may change the form."""
        if self._weights < MIN_WEIGHTS:
            return
        for experts, rows, weights in products:
            used = weights * min(rows, experts) // experts
            self._multiplied[experts, ceil_div(rows, experts)] += used
        if self._multiplied.total() >= self._weights:
            multiplied, self._multiplied = self._multiplied, Counter()
            self._review({key: x for key, x in multiplied.items() if 0 < key[1] <= MAX_ROWS})

    def _review(self, multiplied: dict[tuple[int, int], int]) -> None:
        self._passes += bool(multiplied)
        if not multiplied or self._passes <= FIRST_PASSES:
            return
        self._probe = probe = self._probe or Probe(self._threads)
        commonest_first = sorted(multiplied, key=multiplied.__getitem__, reverse=True)
        for _, rows in commonest_first:  # one timing for each pass, or the probe would be warm
            if len(self._savings[rows]) < TIMINGS or self._passes % RETIME_EVERY == 0:
                self._savings[rows].append(probe.plain_saving(rows))
                break
        for (experts, rows), weights in multiplied.items():
            if len(savings := self._savings[rows]) > TIMINGS // 2:
                kind, saving = self._kinds[experts], statistics.median(savings) * weights
                kind.lost_seconds = max(kind.lost_seconds + (saving if kind.packs else -saving), 0)
                cost = probe.conversions.unpack / 4 if kind.packs else sum(probe.conversions)
                if kind.lost_seconds > cost * kind.weights:
                    self._change_form(kind)

    def _change_form(self, kind: _Kind) -> None:
        kind.lost_seconds, growth = 0.0, kind.weights // 2  # from 12 bits to 16
        if kind.packs and 2 * growth + SLAB > min(self._unclaimed, host.free_memory()):
            return
        log.debug("%s the weights, to suit the load", "Unpacking" if kind.packs else "Packing")
        self._forget_recordings()
        arena = Arena()
        for matrix in sorted(kind.matrices, key=lambda matrix: matrix.index):
            matrix.convert(self._threads, arena, not kind.packs)
        kind.packs = not kind.packs
