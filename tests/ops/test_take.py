import pytest
from support.ops import normal


@pytest.mark.parametrize("wanted", [[0, 3, 4], [69], list(range(70))])
def test_take_and_what_follows_it(bench, wanted):
    def compute(bench):
        norm = bench.norm(normal(100), eps=0.1)
        return bench.run(lambda ops, x: ops.norm(ops.take(x), norm), normal(70, 100), wanted=wanted)

    bench.assert_conforms(compute)
