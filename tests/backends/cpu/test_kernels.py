"""What only the CPU promises: the order of a sum, its quantisation and its cache's rounding."""

import numpy as np
import pytest
from support.checkpoints import BF16
from support.ops import attend_in_steps, cpu_bench, normal


def product(weight, x, **spec):
    bench = cpu_bench()
    matrix = bench.matrix(weight, **spec)
    return bench.run(lambda ops, x: ops.linear(x, matrix), x)


@pytest.mark.parametrize("rows", [1, 7, 48, 60])
def test_a_sum_runs_from_the_first_term_to_the_last(rows):
    """With powers of two for weights every product is exact, so NumPy can follow the chain."""
    depth = 1300
    weight = 2.0 ** np.random.default_rng(0).integers(-3, 4, (64, depth))
    x, chained = normal(rows, depth), np.zeros((rows, 64), np.float32)
    for k in range(depth):
        chained += x[:, k, None] * weight[:, k].astype(np.float32)
    assert (product(weight, x, dtype=BF16) == chained).all()


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_weights_are_closer_than_plain_rounding(bits):
    sizes = 10.0 ** np.random.default_rng(0).integers(-9, 5, (70, 1)).astype(np.float32)
    weight = normal(70, 128) * sizes
    weight[0] = 0
    kept = product(weight, np.eye(128), bits=bits).T
    assert not kept[0].any()
    blocks, found = weight[1:].reshape(-1, 32), kept[1:].reshape(-1, 32)
    step = abs(blocks).max(axis=1, keepdims=True) / (2 ** (bits - 1) - 1)
    errors = [(((x - blocks) / step) ** 2).mean() for x in (found, (blocks / step).round() * step)]
    assert 0 < errors[0] < errors[1] * (1.03 if bits == 8 else 0.75)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_sums_hold_their_extremes_and_show_what_is_not_finite(bits):
    weight = np.float32([[-1] * 32, [1] + [-7 / 8] * 31, [np.nan] + [1] * 31])
    x = np.float32([[1] * 32, [-1] * 32, [0] * 32, [1] * 31 + [np.nan], [np.inf] * 32])
    found = product(weight, x, bits=bits)
    np.testing.assert_allclose(found[:3], x[:3] @ weight.T, rtol=1e-6)
    assert not np.isfinite(found[3:]).any()


def test_the_float16_cache_rounds_to_even_and_saturates():
    values = np.float32([1e9, -np.inf, 65519, 1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, 6e-5])
    bench, qkv = cpu_bench(cache="float16"), np.r_[np.zeros(16), values][None, None]
    found = attend_in_steps(bench, bench.attention(1, 1, 8), [[(0, [0])]], qkv)
    assert (found[0] == np.clip(values, -65504, 65504).astype(np.float16)).all()
