"""The paired interval, by simulation."""

import numpy as np
import pytest
from scipy import stats

from samebits.comparison.intervals import paired_difference
from samebits.comparison.results import Comparison, ItemResult, Sample

TRIALS = 400


def comparison_of(a, b):
    """From scores of [item, sample]."""

    def item(ours, theirs):
        pairs = zip(ours, theirs, strict=True)
        samples = [Sample(texts=("", ""), scores=x, first_difference=None) for x in pairs]
        return ItemResult(custom_id="", samples=samples)

    results = list(map(item, a.tolist(), b.tolist()))
    return Comparison(names=(), fingerprints=(), fingerprint_differences=[], results=results)


def simulate(random, items, samples, wins, losses):
    """Each item has a chance of its own. B redraws the chance of some items, higher or lower."""
    chance, kind = random.random((items, 1)), random.random((items, 1))
    other = np.where(kind < wins, 1, np.where(kind > 1 - losses, 0, chance))
    noise = random.random((items, samples))
    return (noise < chance) * 1.0, (noise < other) * 1.0


@pytest.mark.parametrize(
    ("items", "samples", "wins", "losses"),
    [
        (10, 1, 0.3, 0.1),
        (24, 1, 0.02, 0.1),
        (24, 16, 0.2, 0.2),
        (40, 8, 0.05, 0),
        (150, 2, 0.3, 0.1),
    ],
)
def test_the_interval_covers_the_true_difference(items, samples, wins, losses):
    random, truth, covered, naive = np.random.default_rng(0), (wins - losses) / 2, 0, 0
    for _ in range(TRIALS):
        a, b = simulate(random, items, samples, wins, losses)
        found = comparison_of(a, b).difference
        covered += found.low <= truth <= found.high
        naive += abs((b - a).mean() - truth) <= 1.96 * stats.sem(b - a, axis=None)
    assert covered / TRIALS >= 0.93  # two standard errors under 95%
    assert items < 100 or covered / TRIALS <= 0.975
    assert samples < 8 or naive / TRIALS < 0.8  # were samples counted as independent


def test_the_items_needed_settle_four_times_in_five():
    random = np.random.default_rng(0)
    needed = paired_difference([1] * 6 + [-1] * 2 + [0] * 32, 1).items_needed
    trials = random.choice([1, -1, 0], (TRIALS, needed), p=[0.15, 0.05, 0.8])
    settled = sum(paired_difference(trial, 1).verdict == "better" for trial in trials)
    assert 0.74 < settled / TRIALS < 0.88
