"""The dry trace of a stage."""

import pytest
from support.ops import attend, cpu_bench, normal

from samebits.backends.batch import CacheGroup
from samebits.backends.shapes import TensorShape, trace_stage


@pytest.fixture(scope="module")
def bench():
    return cpu_bench()


def test_a_trace_finds_the_caches_columns_and_costs(bench):
    table, to_qkv = bench.matrix(normal(50, 32)), bench.matrix(normal(64, 32))
    first, other, third = (bench.attention(*x) for x in [(4, 2, 8), (2, 1, 16), (4, 2, 8)])

    def function(ops):
        x = ops.embed(table)
        for layer in (first, other, third):
            x = attend(ops, ops.linear(x, to_qkv), layer)
        return (ops.take(x),)

    trace = trace_stage(function)
    assert trace.outputs == (TensorShape(32, wanted=True),)
    assert trace.kv_layers == {CacheGroup(2, 8): 2, CacheGroup(1, 16): 1}
    assert trace.kv_index == {first: 0, other: 0, third: 1}
    assert (trace.row_cost, trace.position_costs[None]) == (3 * 64 * 32, 3 * 2 * 32)
    names = [column.name for column in trace.columns]
    assert [names.count(x) for x in ("tokens", "rotations", "blocks", "wanted")] == [1, 3, 2, 1]
    assert not trace_stage(lambda ops, x: (ops.linear(x, to_qkv),), TensorShape(32)).columns


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda ops, x, w, a: ops.linear(ops.columns(x, 0, 9), w), "input of linear"),
        (lambda ops, x, w, a: ops.linear(ops.take(x), w, residual=x), "residual of linear"),
        (lambda ops, x, w, a: ops.columns(x, 20, 25), "not within a width of 24"),
        (lambda ops, x, w, a: ops.attend(x, x, x, a), "query of attend"),
        (lambda ops, x, w, a: attend(ops, ops.take(x), a), "query of attend"),
        (lambda ops, x, w, a: (attend(ops, x, a), attend(ops, x, a)), "twice"),
    ],
)
def test_a_familys_mistake_is_caught_before_any_kernel_runs(bench, mistake, message):
    weight, layer = bench.matrix(normal(24, 24)), bench.attention(1, 1, 8)
    with pytest.raises(TypeError, match=message):
        trace_stage(lambda ops, x: (mistake(ops, x, weight, layer),), TensorShape(24))
