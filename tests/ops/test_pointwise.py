import numpy as np
import pytest
from support.ops import normal


@pytest.mark.parametrize("width", [1, 100])
@pytest.mark.parametrize("kind", ["add", "multiply", "scale", "softcap"])
def test_pointwise(bench, kind, width):
    def function(ops, x, y):
        view = ops.columns(y, 3, 3 + width) if kind in ("add", "multiply") else None
        return ops.pointwise(kind, x, view, 1.7)

    x = normal(19, width) * 10.0 ** np.arange(-9, 10)[:, None]
    for rows in (slice(10), slice(None)):
        inputs = x[rows], normal(19, width + 5)[rows]
        bench.assert_conforms(lambda own, inputs=inputs: own.run(function, *inputs))
