import numpy as np
import pytest
from support.checkpoints import BF16
from support.ops import Span, cpu_bench, normal, on_a_grid

TOKENS = [0, 300, 63, 64, 64]


def embed(bench, weight, **spec):
    table = bench.matrix(weight, **spec)
    return bench.run(lambda ops: ops.embed(table, 2.0), spans=[Span(TOKENS)])


def test_embed(bench):
    bench.assert_conforms(lambda own: embed(own, normal(301, 77)))


@pytest.mark.parametrize(
    ("dtype", "bits"), [(BF16, None), (np.float16, None), (np.float32, None), (BF16, 8)]
)
def test_rows_come_back_exactly_from_every_packing_of_the_cpu(dtype, bits):
    weight = normal(301, 77).astype(dtype)
    weight = on_a_grid(weight, -bits) if bits else weight
    found = embed(cpu_bench(), weight, dtype=dtype, bits=bits)
    assert (found == 2 * weight[TOKENS].astype(np.float32)).all()
