import numpy as np
import pytest
from support.formats import BASIC, COMMON, FORMATS, random_blocks
from support.marks import full_except
from support.ops import Span, cpu_bench, normal, on_a_grid

from samebits.backends.specs import MatrixSpec, Mixture


def stored(bench, name, outputs, inputs=None, experts=1, **spec):
    inputs = inputs or (256 if FORMATS[name].span > 32 else 160)
    blocks = random_blocks(name, np.random.default_rng(0), experts * outputs, inputs)
    sizes = {"outputs": outputs, "inputs": inputs, "experts": experts}
    spec = MatrixSpec(**sizes, dtype=np.dtype("f"), stored=blocks.format, **spec)
    return bench.backend.matrix(spec, [blocks[:3], blocks[3:]], None)


def rows_of(bench, table):
    spans = [Span(range(table.spec.outputs))]
    return bench.run(lambda ops: ops.embed(table), spans=spans)


@pytest.mark.parametrize("name", full_except(BASIC, *set(BASIC) & set(COMMON)))
def test_each_format(bench, name):
    """The activations lie on a grid that the CPU's rounding keeps."""
    inputs = stored(bench, name, 20).spec.inputs
    order = np.arange(inputs).reshape(-1, 32)[::-1].ravel()
    largest = abs(random_blocks(name, np.random.default_rng(0), 20, inputs).widen()).max()
    x = on_a_grid(normal(5, inputs), 8) * 2.0 ** -np.ceil(np.log2(largest))

    def compute(bench, rows=slice(None)):
        weight = stored(bench, name, 20, input_order=order, activation="silu", gated=True)
        return bench.run(lambda ops, x: ops.linear(x, weight), x[rows])

    assert (bench.assert_conforms(compute, 1e-4)[3] == compute(bench, slice(3, 4))).all()
    found = bench.assert_conforms(lambda own: rows_of(own, stored(own, name, 20)))
    if bench.kind == "float32":
        assert (found == random_blocks(name, np.random.default_rng(0), 20, inputs).widen()).all()


@pytest.mark.full
def test_experts(bench):
    def compute(bench):
        up, down = stored(bench, "MXFP4", 32, 64, 3), stored(bench, "Q5_1", 20, 32, 3)
        mixture = Mixture(up=up, down=down, top_k=2, renormalise=True)
        inputs = normal(9, 64) / 8, normal(9, 3)
        return bench.run(lambda ops, x, logits: ops.experts(x, logits, mixture), *inputs)

    bench.assert_conforms(compute, 0.02)


@pytest.mark.parametrize("bits", [8, 4])
def test_back_ends_round_weights_alike_and_a_copy_follows_its_original(bench, bits):
    values, newer = (normal(21, 77, seed=seed).astype(np.float16) for seed in range(2))
    values[3] = 0
    original = bench.matrix(values)
    copy = bench.backend.quantized_copy(original, bits)
    rounded = rows_of(bench, bench.matrix(values, bits=bits))
    expected = rows_of(cpu := cpu_bench(), cpu.matrix(values, bits=bits))
    assert 0 < abs(rounded - values).max() < 2.0 ** (3 - bits)
    assert np.isclose(rounded, expected, rtol=2**-8).mean() > 0.97
    if bench.kind != "bfloat16":  # which has rounded the original
        assert (rows_of(bench, copy) == rounded).all()
        bench.backend.write_rows(original, np.arange(21), [newer.astype(bench.kind)])
        assert (rows_of(bench, copy) == rows_of(bench, bench.matrix(newer, bits=bits))).all()
