"""Whether a difference in score is more than noise. The unit is the item, never the sample."""

import math
from collections import abc
from typing import NamedTuple

import numpy as np

CONFIDENCE, POWER = 0.95, 0.8


class Difference(NamedTuple):
    mean: float
    low: float
    high: float
    items_needed: int | None  # to show a true difference of this size; None if it is 0

    @property
    def verdict(self) -> str:
        return "better" if self.low > 0 else "worse" if self.high < 0 else "unsettled"


def paired_difference(differences: abc.Sequence[float], score_range: float) -> Difference:
    """Student's interval over the items' differences.

    It adds Agresti and Min's two made-up items: one that ties, and one that is half a whole win and
    half a whole loss. Without them, few changed items would give far too narrow an interval.
    """
    from scipy import stats

    values = np.array([*differences, 0, score_range, -score_range])
    weights, count = np.array([*np.ones(len(differences)), 1, 0.5, 0.5]), len(differences) + 2
    centre = np.average(values, weights=weights)
    deviation = math.sqrt(np.average((values - centre) ** 2, weights=weights))
    low, high = stats.t.interval(CONFIDENCE, count - 1, centre, deviation / math.sqrt(count))
    mean, needed = math.fsum(differences) / len(differences), None
    if abs(mean) > 1e-12 * score_range:
        # The made-up items add the same sum of squares however many real items there are.
        z = stats.norm.ppf((1 + CONFIDENCE) / 2) + stats.norm.ppf(POWER)
        half = (z * np.std(differences) / mean) ** 2 / 2
        needed = math.ceil(half + math.hypot(half, z * score_range / mean))
    return Difference(mean, min(float(low), mean), max(float(high), mean), needed)
