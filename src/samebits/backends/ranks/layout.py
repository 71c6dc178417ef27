"""How ranks are numbered, and how they divide a count."""

from typing import NamedTuple

from ...util.integers import ceil_div


class Layout(NamedTuple):
    homes: int  # pipeline_parallel_size
    lanes: int  # tensor_parallel_size: the ranks of one home

    @property
    def size(self) -> int:
        return self.homes * self.lanes

    def ranks_of(self, *homes: int) -> list[int]:
        return [home * self.lanes + lane for home in homes for lane in range(self.lanes)]


def bounds_of(count: int, parts: int, unit: int = 1) -> list[int]:
    """Where each of nearly equal parts starts, at a multiple of `unit`, and then `count`."""
    units = ceil_div(count, unit)
    return [min(ceil_div(units * part, parts) * unit, count) for part in range(parts + 1)]
