from typing import get_args

import numpy as np
import pytest
from support.ops import normal

from samebits.backends.specs import ByColumn, OfOne, OfTwo


@pytest.mark.parametrize(("width", "second"), [(1, 1), (100, 100), (100, 1)])
@pytest.mark.parametrize("kind", [*get_args(OfTwo), *get_args(OfOne)])
def test_pointwise(bench, kind, width, second):
    def function(ops, x, y):
        view = ops.columns(y, 3, 3 + second) if kind in get_args(OfTwo) else None
        return ops.pointwise(kind, x, view, 1.7)

    x = normal(19, width) * 10.0 ** np.arange(-9, 10)[:, None]
    for rows in (slice(10), slice(13 if bench.kind == "float16" else None)):
        inputs = x[rows], normal(19, width + 5)[rows]
        bench.assert_conforms(lambda own, inputs=inputs: own.run(function, *inputs))


@pytest.mark.parametrize("kind", get_args(ByColumn))
def test_a_constant_for_each_column(bench, kind):
    def compute(own):
        constants = own.backend.vector(normal(37))
        return own.run(
            lambda ops, x: ops.pointwise(kind, ops.columns(x, 3, 40), constant=constants),
            normal(5, 45),
        )

    bench.assert_conforms(compute)
