"""Caches and recurrent states whose parts lie on several ranks.

They are read and written whole, in the CPU's layout, so a snapshot suits any number of ranks.
"""

from collections import abc, defaultdict

import numpy as np

from ..base import CacheSpec
from ..cpu.runtime.memory import allocate, row_stride
from ..specs import Array
from .group import Group, Handle, results_of
from .tensors import Index, Rows


class SpreadCache(Handle):
    def __init__(self, group: Group, spec: CacheSpec, num_blocks: int) -> None:
        super().__init__(group)
        self.spec = spec
        self.layers = defaultdict[int, set[int]](set)  # the KV layers that each home writes
        group.tell(group.everyone, "add_cache", self.number, spec, num_blocks)

    def read(self, blocks: abc.Sequence[int]) -> Array:
        spec, group, asked = self.spec, self.group, []
        for home, layers in self._sorted_layers():
            ranks = group.layout.ranks_of(home)[: 1 if spec.entry_every else None]
            asked.append((layers, group.ask(ranks, "read_blocks", self.number, [*blocks], layers)))
        shape = (len(blocks), spec.parts, spec.kv_layers, spec.kv_heads, spec.slots * spec.width)
        contents = np.zeros(shape, spec.dtype)
        for layers, replies in asked:
            for heads, part in results_of(replies):
                contents[:, :, layers, heads] = part
        return contents

    def write(self, blocks: abc.Sequence[int], contents: Array) -> None:
        for home, layers in self._sorted_layers():
            arguments = (self.number, [*blocks], layers, contents[:, :, layers])
            self.group.tell(self.group.layout.ranks_of(home), "write_blocks", *arguments)

    def copy_layers(self, block: int, slot: int, source: range, targets: range) -> None:
        shifts = range(targets.start - source.start, targets.stop - source.start, len(source))
        for home, layers in self.layers.items():
            if own := layers.intersection(source):
                arguments = (self.number, block, slot, range(min(own), max(own) + 1), shifts)
                self.group.tell(self.group.layout.ranks_of(home), "copy_layers", *arguments)

    def _sorted_layers(self) -> list[tuple[int, list[int]]]:
        return [(home, sorted(layers)) for home, layers in self.layers.items()]


class SpreadRows(Handle):
    """Rows that outlast a step. The engine keeps them, unless they are a stage's states."""

    def __init__(self, group: Group, count: int, width: int) -> None:
        super().__init__(group)
        self.own = allocate((count, row_stride(width)), np.float32)
        self.runs = defaultdict[int, set[tuple[int, int]]](set)  # the columns that each home writes
        group.tell(group.everyone, "add_states", self.number, count, width)

    def __getitem__(self, slots: Index) -> Rows:
        values = np.array(self.own[slots])
        for home, runs in self._slices():
            first = self.group.layout.ranks_of(home)[:1]
            [parts] = self.group.gather(first, "read_states", self.number, slots, runs)
            for run, part in zip(runs, parts, strict=True):
                values[:, run] = part
        return Rows.of(self.group, values)

    def __setitem__(self, slots: Index, rows: Rows) -> None:
        if not self.runs:
            self.own[slots] = rows.values()
        for home, runs in self._slices():
            parts = [(run, rows.values()[:, run]) for run in runs]
            ranks = self.group.layout.ranks_of(home)
            self.group.tell(ranks, "write_states", self.number, slots, parts)

    def _slices(self) -> list[tuple[int, list[slice]]]:
        return [(home, [slice(*run) for run in runs]) for home, runs in self.runs.items()]
