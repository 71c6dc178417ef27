import pytest
from support.ops import normal


@pytest.mark.parametrize("width", [1, 24, 100, 576, 2500])
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("centred", [False, True])
def test_norm(bench, width, residual, centred):
    def compute(bench, rows=slice(None)):
        norm = bench.norm(normal(width), 0.1, normal(width, seed=2) if centred else None, centred)
        inputs = normal(19, width)[rows] + 0.5, normal(19, width, seed=1)[rows]
        return bench.run(lambda ops, x, y: ops.norm(x, norm, y if residual else None), *inputs)

    whole = bench.assert_conforms(compute)
    assert (compute(bench, slice(17, 18)) == whole[17]).all()


@pytest.mark.parametrize(("groups", "width"), [(6, 37), (64, 1), (2, 128)])
def test_groups(bench, groups, width):
    def compute(bench):
        norm = bench.norm(normal(groups * width), 0.1, groups=groups)
        return bench.run(lambda ops, x: ops.norm(x, norm, x), normal(19, groups * width))

    bench.assert_conforms(compute)
