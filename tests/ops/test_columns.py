"""Every operation takes a view, and never sees the columns beside it."""

import numpy as np
import pytest
from support.checkpoints import BF16
from support.ops import cpu_bench, normal, on_a_grid

WIDTH = 37


def beside_nan(x):
    return np.pad(x, ((0, 0), (5, 40)), constant_values=np.nan)


def view(ops, x):
    return ops.columns(ops.columns(x, 2, 60), 3, 3 + WIDTH)


@pytest.mark.parametrize("use", ["result", "linear", "norm", "take"])
def test_a_view_as_input_and_residual(bench, use):
    def compute(bench):
        matrix, norm = bench.matrix(normal(WIDTH, WIDTH)), bench.norm(normal(WIDTH), eps=0.1)
        function = {
            "result": view,
            "linear": lambda ops, x: ops.linear(view(ops, x), matrix, view(ops, x)),
            "norm": lambda ops, x: ops.norm(view(ops, x), norm, view(ops, x)),
            "take": lambda ops, x: ops.take(view(ops, x)),
        }[use]
        return bench.run(function, beside_nan(normal(9, WIDTH)), wanted=[2, 8])

    bench.assert_conforms(compute)


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_a_view_reaches_no_pair_or_scale_of_the_cpu(bits):
    bench, x = cpu_bench(), normal(9, WIDTH)
    matrix = bench.matrix(on_a_grid(normal(20, WIDTH), -8), dtype=BF16, bits=bits)
    viewed = bench.run(lambda ops, x: ops.linear(view(ops, x), matrix), beside_nan(x))
    assert (viewed == bench.run(lambda ops, x: ops.linear(x, matrix), x)).all()
