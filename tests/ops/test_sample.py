"""Sampling and scoring, against sorting. Back ends share their noise, and so their tokens."""

import numpy as np
import pytest
import torch

from samebits.backends.cpu.backend import CpuBackend
from samebits.backends.draws import EDIT, NO_CHOICE, NOT_FINITE, Draw


@pytest.fixture
def backend(bench):
    return bench.backend


def random_logits(rows, vocab):
    """Coarse, so that there are ties, and with both zeros."""
    return np.round(np.random.default_rng(vocab).normal(0, 4, (rows, vocab))).astype(np.float32) / 2


def draws(count, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, **others):
    keys = np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64).tolist()
    return [Draw(key, temperature, top_k, top_p, min_p, **others) for key in keys]


def sample(backend, logits, given):
    return backend.sample(backend.upload(logits), logits.shape[1], given)


def scramble(x):
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16


def by_sorting(logits, draw):
    """The tokens in order, and their weights once they have been filtered, in float64."""
    z = logits.astype(float)
    for token, penalty, shift in [] if draw.edits is None else draw.edits:
        z[token] = (z[token] / penalty if z[token] > 0 else z[token] * penalty) + shift
    if draw.allowed is not None:
        z[
            np.unpackbits(draw.allowed.view(np.uint8), count=len(z), bitorder="little") == 0
        ] = -np.inf
    order = np.argsort(-z, kind="stable")
    if not draw.temperature:
        return order[:1], np.ones(1)
    weights = np.exp((z[order] - z.max()) / draw.temperature)
    weights[weights < draw.min_p] = 0
    weights[draw.top_k or len(z) :] = 0
    weights[1:][np.cumsum(weights)[:-1] >= draw.top_p * weights.sum()] = 0
    return order, weights


def by_racing(logits, draw):
    order, weights = by_sorting(logits, draw)
    low, high = np.uint32(draw.key % 2**32), np.uint32(draw.key >> 32)
    noise = scramble(scramble(order.astype(np.uint32) + low) ^ high)
    return order[np.argmax(weights / -np.log1p(-(noise + 0.5) / 2**32))]


@pytest.mark.parametrize("vocab", [301, 5000])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 1e-50},
        {"temperature": 1.5, "top_k": 10**12},
        {"temperature": 3, "top_k": 7},
        {"temperature": 2, "top_p": 0.3},
        {"temperature": 2, "min_p": 0.2},
        {"temperature": 1e50, "top_k": 40, "top_p": 0.51},
        {"top_p": 1e-50},
    ],
    ids=str,
)
def test_sample(backend, vocab, settings):
    logits, given = random_logits(6, vocab), draws(6, **settings)
    assert sample(backend, logits, given) == list(map(by_racing, logits, given))


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 3, "top_k": 7}, {"top_p": 0.8, "min_p": 0.01}, {"temperature": 0.5}],
    ids=str,
)
def test_processed_logits_are_those_of_what_can_be_drawn(backend, settings):
    allowed = np.random.default_rng(0).integers(-(2**31), 2**31, 10, np.int32)
    logits, given = random_logits(2, 301), draws(2, allowed=allowed, **settings)
    found = backend.download(backend.process(backend.upload(logits), 301, given), 301)
    for processed, row, draw in zip(found, logits, given, strict=True):
        order, weights = by_sorting(row, draw)
        assert np.exp(processed[order] - processed.max()) == pytest.approx(weights, 1e-5, 0)


def test_edits_apply_in_order_and_masks_after_them_and_neither_lasts(backend):
    logits, random = random_logits(8, 301), np.random.default_rng(1)
    given = draws(8, temperature=0.5)
    for row in range(1, 8):
        edits = np.zeros(90 * (row % 4), EDIT)
        edits["token"] = random.integers(280, 301, len(edits))
        edits["penalty"], edits["shift"] = random.uniform(0.5, 2, (2, len(edits)))
        words = random.integers(-(2**31), 2**31, 10, np.int32) if row > 3 else None
        given[row] = given[row]._replace(edits=edits, allowed=words)
    rows = backend.upload(logits)
    found = backend.sample(rows, 301, given)
    assert found == list(map(by_racing, logits, given))
    assert found != sample(CpuBackend(1), logits, draws(8, temperature=0.5))
    assert (backend.download(rows, 301) == logits).all()


@pytest.mark.parametrize(
    ("value", "tokens"),
    [(np.nan, [NOT_FINITE] * 2), (np.inf, [NOT_FINITE] * 2), (-np.inf, [7, NO_CHOICE])],
)
def test_logits_that_are_not_finite(backend, value, tokens):
    logits = np.full((2, 301), value, np.float32)
    logits[0, 7] = 1
    assert sample(backend, logits, draws(2, top_k=5, top_p=0.5)) == tokens


def test_one_nan_shows_even_behind_a_mask(backend):
    logits, only_the_first = random_logits(2, 301), np.array([1] + [0] * 9, np.int32)
    logits[0, 300] = np.nan
    given = [draw._replace(allowed=only_the_first) for draw in draws(2)]
    assert sample(backend, logits, given) == [NOT_FINITE, 0]


def test_a_nan_shows_in_the_scores_of_its_row(backend):
    logits = random_logits(2, 301)
    logits[0, 100] = np.nan
    scores = backend.score(backend.upload(logits), 301, [3, 3], 0)
    assert [np.isnan(score.logprob) for score in scores] == [True, False]


@pytest.mark.parametrize(("vocab", "top"), [(301, 0), (301, 20), (5000, 3), (5, 5)])
def test_score(backend, vocab, top):
    logits, tokens = random_logits(3, vocab), [0, vocab - 1, 3]
    found = backend.score(backend.upload(logits), vocab, tokens, top)
    for score, row, token in zip(found, logits, tokens, strict=True):
        order = np.argsort(-row, kind="stable").tolist()
        logprobs = torch.from_numpy(row).double().log_softmax(0)[[token, *order[:top]]].tolist()
        assert (score.rank, score.top_tokens) == (order.index(token) + 1, order[:top])
        assert [score.logprob, *score.top_logprobs] == pytest.approx(logprobs, abs=1e-5)
    assert backend.score(backend.upload(logits[2:]), vocab, tokens[2:], top) == found[2:]
