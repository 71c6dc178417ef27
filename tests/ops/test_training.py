"""Adapters, and weights that change under a stage."""

import numpy as np
import pytest
from support.ops import Span, normal

from samebits.backends.specs import LowRank

GATED = {"activation": "silu", "gated": True}
WEIGHT, BIAS, X = normal(90, 300) / 17, normal(90), normal(7, 300)


def test_each_row_has_its_own_adapter(bench):
    matrix, other = bench.matrix(WEIGHT, BIAS, **GATED), bench.matrix(normal(4, 4))
    halves = np.arange(45), np.arange(45, 90)

    def term(outputs, rank):
        return LowRank(matrix, outputs, normal(rank, 300) / 17, normal(45, rank) / 4)

    terms = [[], [term(halves[1], 3)], [term(halves[0], 18), term(halves[1], 2)]]
    elsewhere = LowRank(other, np.arange(4), normal(1, 4), normal(4, 1))
    adapters = [None, *(bench.backend.adapter(own) for own in (*terms[1:], [elsewhere]))]
    chosen, wanted = [2, 0, 1, 3, 1, 2, 0], [1, 2, 3, 5]
    stage = bench.stage(lambda ops, x: ops.linear(ops.take(x), matrix), 300)
    found = stage(X, wanted=wanted, adapters=[adapters[nth] for nth in chosen])
    for row, own in zip(wanted, found, strict=True):
        merged = WEIGHT.copy()
        for _, outputs, down, up in terms[chosen[row] % 3]:
            merged[outputs] += up @ down
        reference = bench.reference()
        weight = reference.matrix(merged, BIAS, **GATED)
        [expected] = reference.run(lambda ops, x, w=weight: ops.linear(x, w), X[[row]])
        assert own == pytest.approx(expected, abs=bench.error * abs(expected).max())
        assert (own == stage(X[[row]], wanted=[0], adapters=[adapters[chosen[row]]])).all()


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("discarding", [False, True])
def test_a_stage_follows_what_is_written(bench, bits, discarding):
    def build(weight, bias, scales):
        matrix, norm = bench.matrix(weight, bias, bits=bits, **GATED), bench.norm(scales, 0.1)
        stage = bench.stage(lambda ops, x: ops.norm(ops.linear(x, matrix), norm), 300)
        return matrix, norm, lambda: stage(X, spans=[Span(range(7))])

    matrix, norm, changing = build(-WEIGHT[::-1], -BIAS, np.ones(45))
    before = [changing() for _ in range(2)][-1]  # a GPU records it the second time
    if discarding:
        bench.backend.discard([matrix])
    for rows in (np.arange(0, 90, 2), np.arange(1, 90, 2)):
        bench.backend.write_rows(matrix, rows, [WEIGHT[rows].astype(bench.kind)])
    bench.backend.write_bias(matrix, BIAS)
    bench.backend.write_vector(norm.weight, normal(45))
    assert (changing() == build(WEIGHT, BIAS, normal(45))[2]()).all()
    assert (changing() != before).any()
