"""A stage that runs as segments, each at the home of its matrices."""

import io
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ..base import HostJob
from ..batch import Batch, CacheGroup, Place
from ..cpu.runtime.memory import row_stride
from ..shapes import StageTrace
from .caches import SpreadCache, SpreadRows
from .graph import Graph
from .group import Group, Handle
from .placement import place_nodes
from .tensors import Rows


class SpreadStage:
    def __init__(
        self,
        group: Group,
        trace: StageTrace,
        caches: Mapping[CacheGroup, SpreadCache],
        states: SpreadRows | None,
    ) -> None:
        self._group, self._trace, self._caches, self._states = group, trace, caches, states
        self._graph = graph = Graph.of(trace.function, trace.inputs)
        homes = place_nodes(graph.nodes, group.layout.homes - 1)
        self._segments = [(home, segment, Handle(group)) for home, segment in graph.cut(homes)]
        held = {name: x.number for name, x in caches.items()}, states.number if states else None
        for home, segment, handle in self._segments:
            # The whole stage's trace numbers the KV layers and the states, as on one rank.
            own = replace(trace, function=segment, inputs=tuple(x.shape for x in segment.inputs))
            group.tell(
                group.layout.ranks_of(home), "add_stage", handle.number, _pickled(own), *held
            )

    def locate(self, places: Iterable[Place]) -> None:
        whole, traces = self._trace, [(home, x.trace()) for home, x, _ in self._segments]
        for first, base in places:
            for home, own in traces:
                indices = {x: whole.kv_index[x] for x in own.kv_index if not x.kv_source}
                entries = {x: whole.entry_index[x] for x in own.entry_index}
                for layer, index in (indices | entries).items():
                    name = CacheGroup.of(layer)
                    self._caches[name].layers[home].add(first[name] + index)
                for recurrent in own.state_offsets:
                    assert self._states
                    start = base + whole.state_offsets[recurrent]
                    self._states.runs[home].add((start, start + recurrent.state_size))

    def __call__(
        self, batch: Batch | None, *inputs: Rows, meanwhile: HostJob | None = None
    ) -> tuple[Rows, ...]:
        group, described = self._group, None
        rows, wanted = (batch.rows, batch.wanted) if batch else (len(inputs[0]), 0)
        if batch:
            columns = [batch.columns[x] for x in self._trace.columns]
            described = batch.starts, columns, batch.adapters.ids if batch.adapters else None
        tensors = dict(zip(self._graph.inputs, inputs, strict=True))
        for home, segment, handle in self._segments:
            sources = [tensors[x].at(home) for x in segment.inputs]
            for x in segment.outputs:
                shape = (wanted if x.shape.wanted else rows, row_stride(x.shape.width))
                tensors[x] = Rows(group, shape, home)
            numbers = [x.number for x in sources], [tensors[x].number for x in segment.outputs]
            group.tell(group.layout.ranks_of(home), "run", handle.number, described, *numbers)
        if meanwhile:
            group.flush()
            meanwhile()
        return tuple(tensors[x] for x in self._graph.outputs)


class _HostRows:
    """Stands in for rows that the host makes, of which a rank needs only the width."""


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, trace: StageTrace) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._host_rows = {id(x.owner) for x in trace.columns if x.name == "host_rows"}

    def persistent_id(self, held: Any) -> int | None:
        return held.number if isinstance(held, Handle) else None

    def reducer_override(self, held: Any) -> Any:
        return (
            (_HostRows, (), {"width": held.width})
            if id(held) in self._host_rows
            else NotImplemented
        )


def _pickled(trace: StageTrace) -> bytes:
    _Pickler(file := io.BytesIO(), trace).dump(trace)
    return file.getvalue()
