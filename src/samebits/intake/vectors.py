"""Arithmetic on pooled rows, in float64. Each sum is exact, or one chain from first to last."""

import math

import numpy as np

from ..backends.specs import Array
from ..checkpoints.config.pooling import Activation, Mode
from ..util import exact

SHORTEST = 1e-12  # the smallest norm that normalising divides by


def fold(mode: Mode, so_far: Array | None, rows: Array, start: int) -> Array:
    """A mode's running value after further rows, of which the first has the position `start`."""
    rows = rows.astype(np.float64)
    if mode == "first":
        return rows[0] if so_far is None else so_far
    if mode == "last":
        return rows[-1]
    if mode == "max":
        return rows.max(0) if so_far is None else np.maximum(so_far, rows.max(0))
    total = np.zeros(rows.shape[1]) if so_far is None else so_far.copy()
    for count, row in enumerate(rows, start + 1):
        total += row * count if mode == "weighted_mean" else row
    return total


def finish(mode: Mode, folded: Array, positions: range) -> Array:
    """A mode's result, from its running value after the rows at these positions."""
    count = len(positions)
    divisors = {"mean": count, "root_mean": math.sqrt(count)}
    return folded / (divisors | {"weighted_mean": sum(positions) + count}).get(mode, 1)


def activate(row: Array, activation: Activation) -> Array:
    row = row.astype(np.float64)
    match activation:
        case "normalize":
            return row / max(math.sqrt(_sum(row * row)), SHORTEST)
        case "sigmoid":
            return 1 / (1 + exact.exp(-row))
        case "softmax":
            masses = exact.exp(row - row.max())
            return masses / _sum(masses)
    return row


def cosine(a: Array, b: Array) -> float:
    return _sum(activate(a, "normalize") * activate(b, "normalize"))


def _sum(values: Array) -> float:
    return math.fsum(values.tolist())
