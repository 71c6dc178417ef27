"""Packed bfloat16 weights, against the same numbers in float32, which are never packed."""

import numpy as np
import pytest
from support.checkpoints import BF16, REAL
from support.driving import answer, greedy, run
from support.ops import Span, cpu_bench, normal

from samebits import LLM
from samebits.backends.cpu.kernels.packed import PackedWeights

OUTPUTS, INPUTS = 150, 1100
EVERY_FINITE = np.arange(2**16, dtype=np.uint16)[np.arange(2**16) & 0x7F80 != 0x7F80].view(BF16)


def usual(seed=0):
    return (normal(OUTPUTS, INPUTS, seed=seed) / 50).astype(BF16)


def sprinkled(values, count):
    weight = usual()
    weight.flat[np.random.default_rng(0).choice(weight.size, count, replace=False)] = values
    return weight


def with_a_dead_input():
    weight = usual()
    weight[:, [0, 511, 512, -1]] = 1e-30
    return weight


CASES = {
    "usual": (usual, True),
    "zeros": (lambda: np.zeros((OUTPUTS, INPUTS), BF16), True),
    "pruned": (lambda: sprinkled([0.0, -0.0] * 40_000, 80_000), True),
    "some subnormals": (lambda: sprinkled(EVERY_FINITE[:300], 300), True),
    "only subnormals": (lambda: np.resize(EVERY_FINITE[:128], (OUTPUTS, INPUTS)), True),
    "a dead input": (with_a_dead_input, True),
    "outliers": (lambda: sprinkled(1e20, 20), False),
    "every value": (lambda: np.resize(EVERY_FINITE[::-1], (OUTPUTS, INPUTS)), False),
}


def assert_holds(bench, matrix, weight):
    rows = bench.run(
        lambda ops, _: ops.embed(matrix), np.zeros((1, 1)), spans=[Span(range(OUTPUTS))]
    )
    assert rows.tobytes() == weight.astype(np.float32).tobytes()
    plain = bench.matrix(weight, dtype=np.float32)
    for count in (1, 2, 4, 6, 13, 60):
        x = normal(count, INPUTS) * np.float32(2**-20)
        found, expected = (
            bench.run(lambda ops, x, w=w: ops.linear(x, w), x) for w in (matrix, plain)
        )
        assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", CASES)
def test_any_weights_come_back_exactly(name):
    bench, (make, packs) = cpu_bench(), CASES[name]
    matrix = bench.matrix(make(), dtype=BF16)
    assert isinstance(matrix.storage, PackedWeights) == packs
    assert not packs or matrix.storage.data.nbytes < 0.76 * 2 * 192 * INPUTS
    assert_holds(bench, matrix, make())


def test_what_is_not_finite_stays_so():
    bench = cpu_bench()
    weight = sprinkled([np.nan, np.inf, -np.inf], 3)
    matrix = bench.matrix(weight, dtype=BF16)
    rows = bench.run(
        lambda ops, _: ops.embed(matrix), np.zeros((1, 1)), spans=[Span(range(OUTPUTS))]
    )
    np.testing.assert_array_equal(rows, weight.astype(np.float32))


@pytest.mark.parametrize(("name", "packs"), [("a dead input", True), ("every value", False)])
def test_a_stage_follows_an_update_of_some_rows(name, packs):
    bench, weight, x = cpu_bench(), usual(seed=1), normal(3, INPUTS) * np.float32(2**-20)
    matrix = bench.matrix(weight, dtype=BF16)
    stage = bench.stage(lambda ops, x: ops.linear(x, matrix), INPUTS)
    before, rows = stage(x), np.r_[140, 5:40, 99]
    weight[rows] = CASES[name][0]()[rows]
    bench.backend.write_rows(matrix, rows, [weight[rows]])
    assert isinstance(matrix.storage, PackedWeights) == packs
    assert_holds(bench, matrix, weight)
    plain = bench.matrix(weight, dtype=np.float32)
    assert stage(x).tobytes() == bench.run(lambda ops, x: ops.linear(x, plain), x).tobytes()
    assert stage(x).tobytes() != before.tobytes()


def test_the_option_turns_it_off_and_changes_no_answer():
    outputs, packed = [], []
    for packs in (True, False):
        with LLM(REAL, pack_weights=packs) as llm:
            head = llm.engine.parts.executor.runner.model.unembedding
            packed.append(isinstance(head.storage, PackedWeights))
            outputs.append(run(llm, [5, 6, 7], greedy(4)))
    assert packed == [True, False]
    assert answer(outputs[0]) == answer(outputs[1])
    assert outputs[0].fingerprint == outputs[1].fingerprint
