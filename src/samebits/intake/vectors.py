"""Arithmetic on pooled rows, in float64. Each sum is exact, or one chain from first to last."""

import math

import numpy as np

from ..backends.ops import Array
from ..checkpoints.config.pooling import Activation
from ..util import exact

SHORTEST = 1e-12  # the smallest norm that normalising divides by


def continue_sum(total: Array, rows: Array) -> Array:
    total = total.copy()
    for row in rows.astype(np.float64):
        total += row
    return total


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
