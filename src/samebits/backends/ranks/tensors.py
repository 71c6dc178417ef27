"""Tensors that lie at a home or with the engine. Work on them is queued, and not waited for."""

from collections import abc
from concurrent.futures import Future
from typing import Any

import numpy as np

from ..specs import Array
from .group import Group, Handle

Index = slice | list[int]


class Rows:
    def __init__(self, group: Group, shape: tuple[int, ...], home: int | None) -> None:
        """A home of None is the engine."""
        self.group, self.shape, self.home = group, shape, home
        self._handle = Handle(group)
        self._values: Future[Array] | None = None  # the engine's copy, once it has been asked for

    @classmethod
    def of(cls, group: Group, values: Array) -> "Rows":
        rows = cls(group, values.shape, None)
        rows._values = Future()
        rows._values.set_result(values)
        return rows

    @classmethod
    def concat(cls, parts: "abc.Sequence[Rows]") -> "Rows":
        group, homes = parts[0].group, [x.home for x in parts if x.home is not None]
        if not homes:
            return cls.of(group, np.concatenate([x.values() for x in parts]))
        whole = cls(group, (sum(map(len, parts)), parts[0].shape[1]), homes[-1])
        moved = [x.at(homes[-1]) for x in parts]
        whole._tell("concat", [x.number for x in moved])
        return whole

    @property
    def number(self) -> int:
        return self._handle.number

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Index) -> "Rows":
        if self._values:
            return Rows.of(self.group, self.values()[index])
        count = len(range(len(self))[index] if isinstance(index, slice) else index)
        some = Rows(self.group, (count, self.shape[1]), self.home)
        some._tell("index", self.number, index)
        return some

    def __setitem__(self, index: Index, rows: "Rows") -> None:
        """Assign rows. This tensor moves to their home, since its own has gone on to other work."""
        if self.home is None and rows.home is None:
            self.values()[index] = rows.values()
            return
        home = self.home if rows.home is None else rows.home
        assert home is not None
        if isinstance(index, slice) and len(rows) == len(self):
            moved = Rows.concat([rows.at(home)])
        else:
            moved, source = self.at(home), rows.at(home)
            moved._tell("assign", index, source.number)
        self.home, self._handle, self._values = home, moved._handle, None

    def at(self, home: int) -> "Rows":
        """This tensor if it lies at that home, and otherwise a copy there."""
        if home == self.home:
            return self
        copy = Rows(self.group, self.shape, home)
        if self.home is None:
            copy._tell("put", self.values().copy())
        else:
            both = (self.home, home)
            ranks = self.group.layout.ranks_of(*both)
            self.group.tell(ranks, "move", copy.number, self.number, self.shape, both)
        return copy

    def prefetch(self) -> Future[Array]:
        if not self._values:
            assert self.home is not None
            [self._values] = self.group.ask(self._ranks[:1], "get", self.number)
        return self._values

    def values(self) -> Array:
        return self.prefetch().result()

    @property
    def _ranks(self) -> list[int]:
        assert self.home is not None
        return self.group.layout.ranks_of(self.home)

    def _tell(self, name: str, *arguments: Any) -> None:
        self.group.tell(self._ranks, name, self.number, *arguments)
