"""Sampling and scoring beside the CPU back end, which has the same noise."""

import numpy as np
import pytest

from samebits.backends.base import EDIT, Draw
from samebits.backends.cpu.backend import CpuBackend
from samebits.backends.cuda.backend import CudaBackend, open_device


@pytest.fixture
def backends():
    return CudaBackend(open_device(0.9), float32=False), CpuBackend(1)


def random_logits(rows, vocab):
    """Coarse, so that there are ties, and with both zeros."""
    return np.round(np.random.default_rng(vocab).normal(0, 4, (rows, vocab))).astype(np.float32) / 2


def draws(count, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, **others):
    keys = np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64).tolist()
    return [Draw(key, temperature, top_k, top_p, min_p, **others) for key in keys]


def sample(backend, logits, given):
    return backend.sample(backend.upload(logits), logits.shape[1], given)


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
def test_the_same_tokens_as_the_cpu(backends, vocab, settings):
    logits = random_logits(6, vocab)
    found, expected = (sample(x, logits, draws(6, **settings)) for x in backends)
    assert found == expected


def test_edits_apply_in_order_and_masks_after_them_and_neither_lasts(backends):
    logits, random = random_logits(8, 301), np.random.default_rng(1)
    given = draws(8, temperature=0.5)
    for row in range(1, 8):
        edits = np.zeros(90 * (row % 4), EDIT)
        edits["token"] = random.integers(280, 301, len(edits))
        edits["penalty"], edits["shift"] = random.uniform(0.5, 2, (2, len(edits)))
        words = random.integers(-(2**31), 2**31, 10, np.int32) if row > 3 else None
        given[row] = given[row]._replace(edits=edits, allowed=words)
    cuda, cpu = backends
    rows = cuda.upload(logits)
    found = cuda.sample(rows, 301, given)
    assert found == sample(cpu, logits, given) != sample(cpu, logits, draws(8, temperature=0.5))
    assert (cuda.download(rows, 301) == logits).all()
    assert found == [sample(cuda, logits[[row]], [given[row]])[0] for row in range(8)]


@pytest.mark.parametrize(("value", "token"), [(np.nan, 7), (-np.inf, 7), (np.inf, 0)])
def test_broken_logits_still_give_a_token(backends, value, token):
    logits = np.full((2, 301), value, np.float32)
    logits[0, 7] = 1
    assert sample(backends[0], logits, draws(2, top_k=5, top_p=0.5)) == [token, 0]


@pytest.mark.parametrize(("vocab", "top"), [(301, 0), (301, 20), (5000, 3), (5, 5)])
def test_scores(backends, vocab, top):
    logits, tokens = random_logits(3, vocab), [0, vocab - 1, 3]
    found, expected = (x.score(x.upload(logits), vocab, tokens, top) for x in backends)
    for own, other in zip(found, expected, strict=True):
        assert (own.rank, own.top_tokens) == (other.rank, other.top_tokens)
        assert [own.logprob, *own.top_logprobs] == pytest.approx(
            [other.logprob, *other.top_logprobs], abs=1e-5
        )
    cuda = backends[0]
    assert cuda.score(cuda.upload(logits[2:]), vocab, tokens[2:], top) == found[2:]
