"""A list of kernel calls over placeholders for activations, which a stage turns into programs."""

from collections import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..batch import Column
from ..shapes import StageTrace
from .kernels import rowwise
from .runtime.memory import round_up, row_stride
from .runtime.program import Argument, Input
from .runtime.workspace import Buffer

# A run's inputs are these, then the batch's columns, and then the stage's own inputs.
ROW_COUNT, WANTED_COUNT = Input(0, "int"), Input(1, "int")
INTERMEDIATES, RESULTS = Input(2, "float32"), Input(3, "float32")
SPAN_STARTS, ADAPTERS = Input(4, "int32"), Input(5, "int64")
FIRST_COLUMN = 6

NO_INDICES, NO_FLOATS = np.zeros(1, np.int32), np.zeros(1, np.float32)

# Host code around a call whose weights are on disk. It gets a function that makes the call, and
# the run's inputs.
Driver: TypeAlias = Callable[[Callable[[], None], abc.Sequence[Any]], None]


@dataclass(frozen=True, kw_only=True, eq=False)
class Activations:
    """A placeholder for a tensor while recording. Columns past the width may hold anything."""

    memory: Buffer | Input
    count: Input  # the row count
    width: int
    stride: int
    first_column: int | None = None  # set if this is a view
    dtype: str = "float32"  # or int32, within one operation


Arguments: TypeAlias = tuple[Argument | Activations, ...]


class Call(NamedTuple):
    kernel: Callable[..., None]
    tasks: int
    arguments: Arguments
    scratch_bytes: int
    driver: Driver | None = None


class Calls:
    def __init__(self, trace: StageTrace, threads: int, capacity: Mapping[Input, int]) -> None:
        """`capacity` has the most rows, and the most wanted rows, that the calls will meet."""
        self._trace, self._threads, self._capacity = trace, threads, capacity
        self.calls: list[Call] = []
        self.scratch_per_position = 0  # bytes that attention needs for each position it sees

    def whole(self, x: Activations) -> Activations:
        """The tensor, copied if it is a view, for kernels that take no stride."""
        return x if x.first_column is None else self._copy(x)

    def _copy(self, x: Activations) -> Activations:
        out = self._new(x.count, x.width)
        self._by_rows(rowwise.copy_rows, out, False, NO_INDICES, x, x.stride, x.width)
        return out

    def _column(self, column: Column) -> Input:
        return Input(FIRST_COLUMN + self._trace.columns.index(column), column.dtype)

    def _most(self, count: Input) -> int:
        return self._capacity[count._replace(times=1)] * count.times

    def _new(self, count: Input, width: int, dtype: str = "float32") -> Activations:
        stride = row_stride(width)
        memory = Buffer(floats=self._most(count) * stride)
        return Activations(memory=memory, count=count, width=width, stride=stride, dtype=dtype)

    def _by_rows(
        self,
        kernel: Callable[..., None],
        out: Activations,
        *arguments: Argument | Activations,
        scratch_bytes: int = rowwise.SCRATCH_BYTES,
    ) -> None:
        everything = (out.count, *arguments, out, out.stride)
        self._call(kernel, self._row_tasks(out.count), *everything, scratch_bytes=scratch_bytes)

    def _row_tasks(self, count: Input) -> int:
        return min(round_up(self._most(count), 4) // 4, self._threads)

    def _call(
        self,
        kernel: Callable[..., None],
        tasks: int,
        *arguments: Argument | Activations,
        scratch_bytes: int,
    ) -> None:
        self.calls.append(Call(kernel, tasks, arguments, scratch_bytes))

    def _drive(self, driver: Driver) -> None:
        """Hand the latest call to a driver."""
        self.calls[-1] = self.calls[-1]._replace(driver=driver)
