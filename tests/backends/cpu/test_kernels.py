"""Each kernel against a slow float64 reference, and against itself under other tilings."""

import math

import numpy as np
import pytest
from support.checkpoints import BF16

from samebits.backends.base import Batch, CacheSpec, MatrixSpec
from samebits.backends.cpu.backend import CpuBackend
from samebits.util import exact

random = np.random.default_rng(0)


@pytest.fixture(scope="module")
def backend():
    return CpuBackend(3)


def apply(backend, function, width, *inputs, batch=None, cache=None):
    cache = cache or backend.cache(CacheSpec(1, 1, 2, 2, np.dtype(np.float32)), 1)
    stage = backend.stage(lambda ops, *xs: (function(ops, *xs),), cache)
    return backend.download(stage(batch, *map(backend.upload, inputs))[0], width)


def matrix(backend, weight, bias=None, gated=False, bits=None):
    raw = weight.view(np.uint16) if weight.dtype == BF16 else weight
    spec = MatrixSpec(*weight.shape, raw.dtype, gated, bits)
    return backend.matrix(spec, np.array_split(raw, min(3, len(raw))), bias)


def normal(*shape, dtype=np.float32):
    return random.normal(size=shape).astype(dtype)


def on_a_grid(values, bits):
    """Values that quantising keeps: whole numbers that reach its limit in every block of 32,
    times a power of two for each block. Activations reach the upper limit and weights the lower.
    """
    limit = 2 ** (abs(bits) - 1) - (bits > 0)
    whole = random.integers(1 - limit, limit, values.shape)
    whole[:, ::32] = limit * np.sign(bits)
    scales = 2.0 ** random.integers(-2, 2, values.shape) / 2 ** (abs(bits) - 1)
    return (whole * scales.repeat(32, axis=1)[:, : values.shape[1]]).astype(values.dtype)


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [
        (BF16, None),
        (np.float16, None),
        (np.float32, None),
        (BF16, 8),
        (np.float16, 4),
        (np.float32, 4),
    ],
)
@pytest.mark.parametrize(("outputs", "inputs"), [(2, 1), (302, 77), (128, 256)])
@pytest.mark.parametrize("mode", ["plain", "residual", "gated"])
def test_linear(backend, dtype, bits, outputs, inputs, mode):
    weight, bias, x = normal(outputs, inputs, dtype=dtype), normal(outputs), normal(40, inputs)
    if bits:
        weight, x = on_a_grid(weight, -bits), on_a_grid(x, 2 * bits)
    residual, packed = normal(40, outputs), matrix(backend, weight, bias, mode == "gated", bits)
    expected = x.astype(float) @ weight.astype(float).T + bias + residual * (mode == "residual")
    if mode == "gated":
        gate, value = np.split(expected, 2, axis=1)
        expected = gate / (1 + np.exp(-gate)) * value

    def product(rows):
        def function(ops, x, residual):
            return ops.linear(x, packed, residual if mode == "residual" else None)

        return apply(backend, function, expected.shape[1], x[rows], residual[rows])

    whole = product(slice(None))
    np.testing.assert_allclose(whole, expected, rtol=1e-4, atol=1e-3)
    for count in range(1, 15):
        assert product(slice(count, 2 * count)).tobytes() == whole[count : 2 * count].tobytes()


def test_a_sum_runs_from_the_first_term_to_the_last(backend):
    """With powers of two for weights every product is exact, so NumPy can follow the chain."""
    weight, x = (2.0 ** random.integers(-3, 4, (64, 300))).astype(BF16), normal(7, 300)
    chained = np.zeros((7, 64), np.float32)
    for k in range(300):
        chained += x[:, k, None] * weight[:, k].astype(np.float32)
    packed = matrix(backend, weight)
    assert (apply(backend, lambda ops, x: ops.linear(x, packed), 64, x) == chained).all()


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_weights_are_closer_than_plain_rounding(backend, bits):
    weight = normal(70, 128) * 10.0 ** random.integers(-9, 5, (70, 1)).astype(np.float32)
    weight[0] = 0
    packed = matrix(backend, weight, bits=bits)
    kept = apply(backend, lambda ops, x: ops.linear(x, packed), 70, np.eye(128)).T
    assert not kept[0].any()
    blocks, found = weight[1:].reshape(-1, 32), kept[1:].reshape(-1, 32)
    step = abs(blocks).max(axis=1, keepdims=True) / (2 ** (bits - 1) - 1)
    errors = [(((x - blocks) / step) ** 2).mean() for x in (found, (blocks / step).round() * step)]
    assert 0 < errors[0] < errors[1] * (1.03 if bits == 8 else 0.75)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_sums_hold_their_extremes_and_show_what_is_not_finite(backend, bits):
    weight = np.float32([[-1] * 32, [1] + [-7 / 8] * 31, [np.nan] + [1] * 31])
    x = np.float32([[1] * 32, [-1] * 32, [0] * 32, [1] * 31 + [np.nan], [np.inf] * 32])
    packed = matrix(backend, weight, bits=bits)
    found = apply(backend, lambda ops, x: ops.linear(x, packed), 3, x)
    np.testing.assert_allclose(found[:3], x[:3] @ weight.T, rtol=1e-6)
    assert not np.isfinite(found[3:]).any()


@pytest.mark.parametrize("width", [1, 24, 100, 576])
def test_norm(backend, width):
    x, weight, residual = normal(9, width), normal(width), normal(9, width)
    vector = backend.vector(weight)
    found = apply(backend, lambda ops, x, r: ops.norm(x, vector, 0.01, r), width, x, residual)
    expected = x / np.sqrt((x.astype(float) ** 2).mean(axis=1, keepdims=True) + 0.01) * weight
    np.testing.assert_allclose(found, expected + residual, atol=1e-5)


def batch_of(positions, table, dim, tokens=None):
    zeros = np.zeros(len(positions), np.int32)
    unturned = np.tile(np.repeat(np.float32([1, 0]), dim // 2), (len(positions), 1))
    tokens = zeros if tokens is None else np.int32(tokens)
    return Batch(tokens, np.int32(positions), zeros, zeros, np.int32(table), unturned, zeros[:0])


@pytest.mark.parametrize(
    ("dtype", "bits"), [(BF16, None), (np.float16, None), (np.float32, None), (BF16, 8)]
)
def test_embedding_rows_come_back_out_of_a_packed_matrix(backend, dtype, bits):
    weight, tokens = normal(301, 77, dtype=dtype), [0, 300, 63, 64, 64]
    weight = on_a_grid(weight, -bits) if bits else weight
    table, batch = matrix(backend, weight, bits=bits), batch_of(range(5), [0], 2, tokens)
    found = apply(backend, lambda ops: ops.embed(table, 2.0), 77, batch=batch)
    assert (found == 2 * weight[tokens].astype(np.float32)).all()


def attention(backend, qkv, shape, dtype, block_size, chunk):
    heads, kv_heads, dim = shape
    table = random.permutation(-(-len(qkv) // block_size))
    cache = backend.cache(CacheSpec(1, kv_heads, dim, block_size, np.dtype(dtype)), len(table))
    cache.write(table, np.full_like(cache.read(table), np.nan))
    parts = []
    for rows in np.split(np.arange(len(qkv)), range(chunk, len(qkv), chunk)):
        options = {"batch": batch_of(rows, table, dim), "cache": cache}
        parts.append(
            apply(
                backend,
                lambda ops, x: ops.attend(x, 0, heads, None, 0),
                heads * dim,
                qkv[rows],
                **options,
            )
        )
    return np.concatenate(parts)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("shape", [(1, 1, 2), (4, 2, 24), (9, 3, 64), (2, 2, 96), (32, 1, 128)])
def test_attention(backend, dtype, shape):
    (heads, kv_heads, dim), length = shape, 150
    qkv = normal(length, (heads + 2 * kv_heads) * dim)
    q, k, v = np.split(qkv.reshape(length, -1, dim), [heads, heads + kv_heads], axis=1)
    k, v = (np.repeat(x.astype(dtype).astype(float), heads // kv_heads, axis=1) for x in (k, v))
    weights = np.exp(np.einsum("ihd,jhd->hij", q, k) / dim**0.5) * np.tri(length)
    expected = np.einsum("hij,jhd->ihd", weights / weights.sum(axis=2, keepdims=True), v)

    whole = attention(backend, qkv, shape, dtype, 16, length)
    np.testing.assert_allclose(whole, expected.reshape(length, -1), atol=1e-5)
    for block_size, chunk in [(2, 1), (4, 7), (8, 64), (32, 3), (256, 33)]:
        assert attention(backend, qkv, shape, dtype, block_size, chunk).tobytes() == whole.tobytes()


def test_a_later_token_cannot_poison_an_earlier_one_in_its_chunk(backend):
    qkv = normal(10, 3 * 16)
    clean = attention(backend, qkv, (1, 1, 16), np.float32, 16, 10)
    qkv[9] = np.nan
    assert (attention(backend, qkv, (1, 1, 16), np.float32, 16, 10)[:9] == clean[:9]).all()


def test_the_float16_cache_rounds_to_even_and_saturates(backend):
    values = np.float32([1e9, -np.inf, 65519, 1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, 6e-5])
    found = attention(backend, np.r_[np.zeros(16), values][None], (1, 1, 8), np.float16, 16, 1)
    assert (found[0] == np.clip(values, -65504, 65504).astype(np.float16)).all()


def test_exact_functions_agree_with_libm():
    x = np.r_[random.uniform(-30, 30, 500), 0]
    np.testing.assert_allclose(exact.exp(x), [math.exp(v) for v in x], rtol=1e-13)
    np.testing.assert_allclose(exact.log(np.exp(x)), x, atol=1e-13)
    np.testing.assert_allclose(
        exact.cos_sin(x * 1e5), [np.cos(x * 1e5), np.sin(x * 1e5)], atol=1e-13
    )
    quantiles = exact.normal_quantiles()
    assert abs(quantiles.mean()) < 1e-4 and abs(quantiles.std() - 0.98658) < 1e-4
    assert abs(quantiles).max() < 3
    assert (exact.random_shorts(1, 9, start=7) == exact.random_shorts(1, 16)[7:]).all()
