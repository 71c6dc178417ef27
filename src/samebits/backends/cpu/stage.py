"""Records a stage as kernel calls, once for each power-of-two row count, and replays them."""

import itertools
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...util.checked_file import CheckedFile
from ..base import HostJob
from ..batch import POSITIONS, Batch, CacheGroup, RowAdapters
from ..shapes import StageTrace
from ..specs import Array
from .cache import CpuCache
from .calls import (
    FIRST_COLUMN,
    INTERMEDIATES,
    RESULTS,
    ROW_COUNT,
    WANTED_COUNT,
    Activations,
    Driver,
)
from .ops import Recorder
from .runtime.memory import row_stride
from .runtime.program import Input, Program
from .runtime.threads import Threads
from .runtime.workspace import Buffer, Workspace, place_buffers

NO_ADAPTERS = RowAdapters(np.zeros(1, np.int64), 0)


class Product(NamedTuple):
    """Packable weights that one run of a stage has multiplied."""

    experts: int
    rows: int  # over all experts
    weights: int


class Recording:
    def __init__(self, trace: StageTrace, recorder: Recorder, threads: Threads) -> None:
        inputs = [
            Activations(
                memory=Input(number, "float32"),
                count=WANTED_COUNT if shape.wanted else ROW_COUNT,
                width=shape.width,
                stride=row_stride(shape.width),
            )
            for number, shape in enumerate(trace.inputs, FIRST_COLUMN + len(trace.columns))
        ]
        self.results = [recorder.whole(x) for x in trace.function(recorder, *inputs)]
        self.scratch_per_position, self.packable = recorder.scratch_per_position, recorder.packable
        results = _buffers_of(self.results)
        uses = [
            [x for x in _buffers_of(call.arguments) if x not in results] for call in recorder.calls
        ]
        self._offsets, self.intermediate_floats = place_buffers(uses)
        self.result_offsets, self.result_floats = place_buffers([results])
        # One program, unless weights are on disk: a call with a driver has a program to itself.
        self._programs: list[tuple[Program, Driver | None]] = [(Program(threads), None)]
        for call in recorder.calls:
            if call.driver or self._programs[-1][1]:
                self._programs.append((Program(threads), call.driver))
            arguments = (
                self._address(x) if isinstance(x, Activations) else x for x in call.arguments
            )
            program = self._programs[-1][0]
            program.call(call.kernel, call.tasks, *arguments, scratch_bytes=call.scratch_bytes)

    def run(self, given: list[Any], scratch_bytes: int, meanwhile: HostJob | None) -> None:
        values = [x if isinstance(x, int) else x.ctypes.data for x in given]
        self._programs[0][0].run(values, scratch_bytes, meanwhile)
        for program, driver in itertools.islice(self._programs, 1, None):
            run = partial(program.run, values, scratch_bytes)
            if driver:
                driver(run, given)
            else:
                run()

    def _address(self, x: Activations) -> Input:
        skipped = x.first_column or 0
        if isinstance(x.memory, Input):
            return x.memory._replace(offset=4 * skipped)
        if x.memory in self.result_offsets:
            return RESULTS._replace(offset=4 * (self.result_offsets[x.memory] + skipped))
        return INTERMEDIATES._replace(kind=x.dtype, offset=4 * (self._offsets[x.memory] + skipped))


class CpuStage:
    """A recorded stage.

    Only its results have their own memory, since they must outlast other stages' calls.
    """

    def __init__(
        self,
        threads: Threads,
        intermediates: Workspace,
        trace: StageTrace,
        caches: Mapping[CacheGroup, CpuCache],
        states: Array | None,
        observe: Callable[[Iterable[Product]], None] | None = None,
        files: Iterable[CheckedFile] = (),
        new_recorder: Callable[..., Recorder] = Recorder,
    ) -> None:
        """`files` hold mapped weights."""
        self._threads, self._trace, self._caches, self._states = threads, trace, caches, states
        self._recordings: dict[tuple[int, int, int], Recording] = {}
        self._intermediates, self.results = intermediates, Workspace()
        self._observe, self._files, self._new_recorder = observe, files, new_recorder
        self.seconds = 0.0  # how long the latest run's kernels took

    def __call__(
        self, batch: Batch | None, *inputs: Array, meanwhile: HostJob | None = None
    ) -> tuple[Array, ...]:
        if batch is None:
            batch = Batch(np.array([0, len(inputs[0])], np.int32), {})
        rows, wanted = batch.rows, batch.wanted
        adapters, rank, _ = batch.adapters or NO_ADAPTERS
        recording = self._recording_for(_bucket(rows), _bucket(wanted), rank)
        self._intermediates.take(recording.intermediate_floats)
        result_memory = self.results.take(recording.result_floats)
        columns = [batch.columns[column] for column in self._trace.columns]
        memory = (self._intermediates.address, self.results.address)
        given: list[Any] = [rows, wanted, *memory, batch.starts, adapters, *columns, *inputs]
        context = int(batch.columns[POSITIONS].max()) if recording.scratch_per_position else 0
        began = time.perf_counter()
        self._check_files()  # before the run too, since a cut file would crash the kernels
        recording.run(given, context * recording.scratch_per_position, meanwhile)
        self.seconds = time.perf_counter() - began
        self._check_files()
        if self._observe and recording.packable:
            self._observe(
                Product(experts, given[count.number] * count.times, weights)
                for (experts, count), weights in recording.packable.items()
            )

        results = []
        for x in recording.results:
            if isinstance(x.memory, Input):  # a stage with no layers hands back its input
                results.append(given[x.memory.number])
            else:
                start = recording.result_offsets[x.memory]
                floats = result_memory[start : start + given[x.count.number] * x.stride]
                results.append(floats.reshape(-1, x.stride))
        return tuple(results)

    def forget_recordings(self) -> None:
        self._recordings.clear()

    def _check_files(self) -> None:
        for file in self._files:
            file.check_unchanged()

    def _recording_for(self, rows: int, wanted: int, rank: int) -> Recording:
        """The recording for these capacities, made on first use.

        A rank of 0 records no adapter calls.
        """
        if (rows, wanted, rank) not in self._recordings:
            capacity = {ROW_COUNT: rows, WANTED_COUNT: wanted}
            recorder = self._new_recorder(
                self._trace, self._caches, self._states, self._threads.count, capacity, rank
            )
            self._recordings[rows, wanted, rank] = Recording(self._trace, recorder, self._threads)
        return self._recordings[rows, wanted, rank]


def _bucket(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _buffers_of(arguments: Iterable[object]) -> list[Buffer]:
    memories = (x.memory for x in arguments if isinstance(x, Activations))
    return [memory for memory in memories if isinstance(memory, Buffer)]
