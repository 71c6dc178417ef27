"""Flights, which are rows passing through the loops, and their layout as a batch."""

from array import array
from collections import abc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..backends.batch import NO_STATE, Batch, CacheGroup, Column, RowAdapters
from ..backends.specs import MAX_HISTORY, Adapter, Array, Rotary, Tensor
from ..scheduling.cache.kinds import Window
from ..scheduling.sequence import ExitRule

NEVER = 2**31


@dataclass(eq=False, slots=True, kw_only=True)
class Flight:
    """Consecutive positions of one sequence. Row numbers count from the flight's first position."""

    tokens: list[int]
    start: int
    tables: "Mapping[Window, array[int]]"
    depths: list[int]  # each row's loops; an undecided row holds its limit until it exits
    first_wanted: int  # the first row whose output is read
    wanted_stop: int = NEVER
    adapter: Adapter | None = None
    token_types: abc.Sequence[int] = ()  # by default, all are 0
    earlier: abc.Sequence[int] = ()  # the tokens just before `start`: `MAX_HISTORY`, if there are
    two_way_runs: abc.Sequence[range] = ()
    # Image rows: the first row's index, and what replaces each leading result of the prelude.
    overlay: abc.Sequence[tuple[int, list[Tensor]]] = ()
    locate: Callable[[Array], Array] | None = None  # maps positions to M-RoPE coordinates
    rule: ExitRule = field(default_factory=ExitRule)
    first_undecided: int = NEVER  # the first row that the exit gate may let out early
    state_in: int | None = None  # the slot of the recurrent state at `start`
    states_out: Mapping[int, int] = field(default_factory=dict)  # slots to fill, by position

    active: abc.Sequence[int] = ()  # the rows in the next pass, all in the same loop
    loop: int = 0  # loops that the active rows have completed
    queued: int = 0  # rows that have yet to start, under the shared layout
    # Each row's probability of not having exited.
    survival: dict[int, np.float32] = field(default_factory=dict)
    state: list[Tensor] | None = None  # set if drafting has already run the first loops
    offset: int = 0  # where its rows begin in the runner's state

    @property
    def rows(self) -> range:
        return range(len(self.tokens))

    @property
    def wanted(self) -> range:
        return self.rows[self.first_wanted : self.wanted_stop]

    def writes_for(self, other: "Flight", block_size: int) -> bool:
        """Whether this flight is filling a block that the other reads."""
        filled = slice(self.start // block_size, (self.start + len(self.tokens)) // block_size)
        return any(
            written == read
            for window, table in self.tables.items()
            for written, read in zip(table[filled], other.tables[window][filled], strict=False)
        )


class Part(NamedTuple):
    """The rows of one flight that are in a batch."""

    flight: Flight
    rows: abc.Sequence[int]
    first_kv_layer: Mapping[CacheGroup, int]
    state_base: int = 0


def make_batch(columns: list[Column], parts: list[Part], wanted: abc.Sequence[int] = ()) -> Batch:
    """Fill the columns that a stage's trace asked for."""
    positions = np.array([x.flight.start + row for x in parts for row in x.rows], np.int32)

    def values_of(name: str, owner: Any) -> Any:
        match name:
            case "tokens":
                return [x.flight.tokens[row] for x in parts for row in x.rows]
            case "positions":
                return positions
            case "token_types":
                types = [x.flight.token_types or [0] * len(x.rows) for x in parts]
                return np.minimum(np.concatenate(types), owner)
            case "unpadded_positions":
                counted = [np.array(x.flight.tokens) != owner for x in parts]
                return np.concatenate([owner + np.cumsum(steps) * steps for steps in counted])
            case "wanted":
                return wanted
            case "state_in":
                slots = (x.flight.state_in for x in parts for _ in x.rows)
                return [NO_STATE if slot is None else slot for slot in slots]
            case "state_out":
                return [
                    flight.states_out.get(flight.start + row + 1, NO_STATE)
                    for flight, rows, *_ in parts
                    for row in rows
                ]
            case "state_base":
                return [x.state_base for x in parts for _ in x.rows]
            case "last_seen":
                return np.concatenate([_last_seen(x.flight)[x.rows] for x in parts])
            case "host_rows":
                tokens = [_latest_tokens(x.flight)[x.rows] for x in parts]
                return owner.at(positions, np.concatenate(tokens))
            case "rotations":
                return _rotations(owner, parts, positions)
            case "kv_layers":
                return [x.first_kv_layer[owner] for x in parts for _ in x.rows]
            case "tables":
                return list(_table_starts(parts, owner.window))
            case "blocks":
                tables = [x.flight.tables[owner.window] for x in parts]
                return np.frombuffer(b"".join(tables), np.int32)
        raise KeyError(name)

    return Batch(
        starts=np.array([*_span_starts(parts), len(positions)], np.int32),
        columns={x: np.asarray(values_of(x.name, x.owner), x.dtype) for x in columns},
        adapters=RowAdapters.of([x.flight.adapter for x in parts], [len(x.rows) for x in parts]),
    )


def adapted_rows(adapters: abc.Sequence[Adapter | None]) -> Batch | None:
    """The batch for a stage that needs no columns: None, unless some row has an adapter."""
    if rows := RowAdapters.of(adapters):
        return Batch(np.array([0, len(adapters)], np.int32), {}, rows)
    return None


def _last_seen(flight: Flight) -> Array:
    last = np.arange(flight.start, stop := flight.start + len(flight.tokens))
    for run in flight.two_way_runs:
        last[(last >= run.start) & (last < run.stop)] = min(run.stop, stop) - 1
    return last


def _latest_tokens(flight: Flight) -> Array:
    """Each row's token and the ones before it, the latest first."""
    tokens = np.array([*[-1] * MAX_HISTORY, *flight.earlier, *flight.tokens])
    windows = np.lib.stride_tricks.sliding_window_view(tokens, MAX_HISTORY + 1)
    return windows[-len(flight.tokens) :, ::-1]


def _rotations(rope: Rotary, parts: list[Part], positions: Array) -> Array:
    if rope.lag:
        positions = np.maximum(positions - rope.lag, 0)
    if rope.axes is None or not any(part.flight.locate for part in parts):
        return rope.at(positions)
    each = np.split(positions, np.cumsum([len(part.rows) for part in parts[:-1]], dtype=int))
    located = (
        part.flight.locate(part_values) if part.flight.locate else part_values
        for part, part_values in zip(parts, each, strict=True)
    )
    return np.concatenate([rope.at(coordinates) for coordinates in located])


def _table_starts(parts: list[Part], window: Window) -> Iterator[int]:
    start = 0
    for part in parts:
        yield from [start] * len(part.rows)
        start += len(part.flight.tables[window])


def _span_starts(parts: list[Part]) -> Iterator[int]:
    """The first row of each span in a batch.

    Exited rows leave gaps in a flight, and each gap starts a span.
    """
    start = 0
    for _, rows, *_ in parts:
        yield start
        if rows[-1] - rows[0] >= len(rows):
            yield from (start + i for i in range(1, len(rows)) if rows[i] > rows[i - 1] + 1)
        start += len(rows)
