"""Decides which home holds each matrix, and which runs each operation."""

from collections import abc, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..shapes import StageTrace
from ..specs import Attention, MatrixSpec, Tensor
from .graph import Node, Noting, Value


class _NotingLayers(Noting):
    def __init__(self) -> None:
        super().__init__()
        self.layers: list[tuple[int, int]] = []  # each one's first and last node

    def run_layer(self, layer: Callable[[Any, Tensor], Tensor], x: Tensor) -> Tensor:
        first, result = len(self.nodes), layer(self, x)
        self.layers.append((first, len(self.nodes) - 1))
        return result


def place_matrices(
    stages: Iterable[StageTrace], homes: int, size_of: Callable[[MatrixSpec], int]
) -> dict[int, set[int]]:
    """The homes of each matrix that these stages use, by the matrix's `id`.

    Homes get runs of whole layers, of nearly equal size. An embedding that is also the head lies at
    both ends, so that the first home never waits for the last.
    """
    noting = _NotingLayers()
    for stage in stages:
        stage.function(noting, *map(Value, stage.inputs))
    nodes, uses = noting.nodes, defaultdict[tuple[int, bool], list[int]](list)
    sizes = np.zeros(len(nodes))
    for index, node in enumerate(nodes):
        is_lookup = node.name == "embed"
        caches = [x.kv_source or x for x in node.arguments if isinstance(x, Attention)]
        for held in (*node.matrices, *caches):
            uses[id(held), is_lookup].append(index)
        sizes[index] = sum(
            size_of(x.spec) for x in node.matrices if x.spec.lookup_only >= is_lookup
        )
    # No cut lies within a layer, or between two uses of a weight or of a layer's keys.
    may_start = np.ones(len(nodes), bool)
    for first, *_, last in (*noting.layers, *(x for x in uses.values() if len(x) > 1)):
        may_start[first + 1 : last + 1] = False
    pieces = np.cumsum(may_start) - 1
    piece_sizes = np.bincount(pieces, sizes)
    middles = (np.cumsum(piece_sizes) - piece_sizes / 2) / piece_sizes.sum()
    home_of = np.minimum(middles * homes, homes - 1).astype(int)[pieces]
    placed = defaultdict[int, set[int]](set)
    for node, home in zip(nodes, home_of.tolist(), strict=True):
        for matrix in node.matrices:
            placed[id(matrix)].add(home)
    return placed


def place_nodes(nodes: abc.Sequence[Node], last_home: int) -> list[int]:
    """Each node's home. A node that has no matrix runs with the next one that has."""
    homes: list[int] = []
    home = None
    for index, node in enumerate(nodes):
        if matrix := next(node.matrices, None):
            if home not in matrix.homes:
                home = min(matrix.homes) if node.name == "embed" else max(matrix.homes)
            assert home is not None
            homes += [home] * (index + 1 - len(homes))
    return homes + [last_home if home is None else home] * (len(nodes) - len(homes))
