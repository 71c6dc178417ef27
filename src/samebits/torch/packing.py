"""Lays sequences out as rows. Those that begin alike, as a group's do, share their first rows."""

from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..backends.batch import POSITIONS, TOKENS, Batch, RowAdapters
from ..backends.specs import Adapter
from ..execution.flight import Flight, Part, make_batch
from ..execution.runner import Runner
from ..util.integers import ceil_div
from .sequences import Scored


class Packing:
    """Sequences as shared rows.

    Only operations that mix positions need the `whole` sequences; the rest run on the distinct
    `rows`.
    """

    def __init__(
        self, runner: Runner, sequences: list[Scored], adapter: Adapter | None, place: torch.device
    ) -> None:
        self.whole, self.blocks = _end_to_end(runner, sequences)
        # Keyed by the previous row, the token and the depth.
        rows: dict[tuple[Any, int, int], int] = {}
        places, wanted = [], []
        for sequence in sequences:
            # The rows of a two-way prompt depend on all of it.
            row: Any = tuple(sequence.prompt) if runner.model.has_two_way_prompt else -1
            for token, depth in zip(sequence.inputs, sequence.depths, strict=True):
                places.append(row := rows.setdefault((row, token, depth), len(rows)))
            wanted += places[-len(sequence.targets) :]
        firsts = np.unique(places, return_index=True)[1]
        self._places, self._firsts, self.wanted = (
            torch.as_tensor(x, device=place) for x in (places, firsts, wanted)
        )
        self.depths = torch.tensor([depth for _, _, depth in rows])  # read on the host
        self.rows = plain_batch(len(rows), adapter)
        for column, values in self.whole.columns.items():
            if column in (TOKENS, POSITIONS) or column.name == "host_rows":
                self.rows.columns[column] = values[firsts]

    def over_sequences(self, mix: Callable[..., torch.Tensor], *arguments: object) -> torch.Tensor:
        """Run an operation that mixes positions on the whole sequences.

        It gathers with `index_select`, whose gradient adds in a fixed order, unlike that of `[]`.
        """
        if len(self._firsts) == len(self._places):
            return mix(*arguments)
        spread = (
            x.index_select(0, self._places) if isinstance(x, torch.Tensor) else x for x in arguments
        )
        return mix(*spread).index_select(0, self._firsts)


def plain_batch(rows: int, adapter: Adapter | None) -> Batch:
    return Batch(np.array([0, rows], np.int32), {}, RowAdapters.of([adapter], rows))


def _end_to_end(runner: Runner, sequences: list[Scored]) -> tuple[Batch, int]:
    """A batch of the sequences laid end to end, and how many blocks its tables use."""
    trace, parts, blocks = runner.trace, [], 0
    for sequence in sequences:
        count = ceil_div(len(sequence.inputs), runner.config.block_size)
        tables = dict.fromkeys(trace.windows, array("i", range(blocks, blocks + count)))
        flight = Flight(tokens=sequence.inputs, start=0, tables=tables, depths=[], first_wanted=0)
        if runner.model.has_two_way_prompt:
            flight.two_way_runs = [range(len(sequence.prompt))]
        parts.append(Part(flight, flight.rows, *trace.prelude_place))
        blocks += count
    columns = {POSITIONS, *trace.prelude.columns, *trace.core.columns, *trace.coda.columns}
    return make_batch(list(columns), parts), blocks
