import numpy as np
import pytest
from support.checkpoints import BF16
from support.ops import cpu_bench, normal, on_a_grid

from samebits.backends.specs import ClampedSwiglu

MODES = {
    "plain": {},
    "residual": {"bias": True, "residual": True},
    "activated": {"activation": "silu"},
    "gated": {"bias": True, "activation": "silu", "gated": True},
    "ReLU": {"bias": True, "activation": "relu"},
    "GELU": {"bias": True, "activation": "gelu_tanh"},
    "exact GELU": {"bias": True, "activation": "gelu"},
    "clamped": {"activation": ClampedSwiglu(1.7, 0.8), "gated": True},
    "gated, residual": {"activation": "silu", "gated": True, "residual": True},
}
SIZES = [(2, 1), (302, 77), (128, 256), (66, 1101)]  # the last is deeper than two runs along K


def product(bench, weight, x, rows=slice(None), bias=False, residual=False, **spec):
    matrix = bench.matrix(weight, normal(len(weight)) if bias else None, **spec)
    added = normal(len(x), matrix.spec.width, seed=1)
    return bench.run(
        lambda ops, a, b: ops.linear(a, matrix, b if residual else None), x[rows], added[rows]
    )


def check(bench, weight, x, counts, **options):
    """Against the reference, and then against itself in batches of other sizes."""
    whole = bench.assert_conforms(lambda own: product(own, weight, x, **options))
    for count in counts:
        rows = slice(count // 2, count // 2 + count)
        assert product(bench, weight, x, rows, **options).tobytes() == whole[rows].tobytes()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("outputs", "inputs"), SIZES)
def test_linear(bench, outputs, inputs, mode):
    weight = normal(outputs, inputs) / inputs**0.5
    check(bench, weight, normal(70, inputs), [1, 7], **MODES[mode])


@pytest.mark.parametrize("mode", ["residual", "gated"])
@pytest.mark.parametrize(("outputs", "inputs"), SIZES)
@pytest.mark.parametrize(
    ("dtype", "bits"),
    [(BF16, None), (np.float16, None), (np.float32, None), (BF16, 8), (np.float16, 4), ("f", 4)],
)
def test_every_weight_type_and_tile_of_the_cpu(dtype, bits, outputs, inputs, mode):
    weight, x = normal(outputs, inputs), normal(100, inputs)
    if bits:
        weight, x = on_a_grid(weight, -bits), on_a_grid(x, 2 * bits)
    counts = [*range(1, 15), 48, 49]  # up to 48 rows, a deep sum is kept between runs
    check(cpu_bench(), weight, x, counts, dtype=dtype, bits=bits, **MODES[mode])


def test_float32_out_is_not_rounded_to_the_type_of_activations(bench):
    weight, x = np.array([[1, 2**-14], [-32768, -32768]]), np.ones((1, 2))
    assert product(bench, weight, x, float32_out=True).tolist() == [[1 + 2**-14, -65536]]
