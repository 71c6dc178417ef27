"""The operations that treat each row's runs of columns."""

import numpy as np
import pytest
from support.ops import Span, normal

from samebits.backends.specs import Groupwise, Rotation
from samebits.layers.rope import Rope


def check(bench, function_for, width):
    """Compare with the reference on a view of 19 rows, and each of two rows alone with those."""

    def compute(own, rows=slice(None)):
        function, positions = function_for(own), range(19)[rows]
        return own.run(
            lambda ops, x: function(ops, ops.columns(x, 3, 3 + width)),
            normal(19, width + 5)[rows],
            spans=[Span(positions)],
        )

    whole = bench.assert_conforms(compute)
    assert all((compute(bench, slice(row, row + 1)) == whole[row]).all() for row in (0, 13))


@pytest.mark.parametrize(
    ("kind", "groups", "length"),
    [("add", 3, 37), ("dot", 5, 531), ("softmax", 2, 19), ("clip", 4, 21), ("sinkhorn", 3, 3)],
)
def test_groupwise(bench, kind, groups, length):
    def function_for(own):
        constants = {"dot": own.backend.vector(normal(length)), "clip": 4.5, "sinkhorn": 1e-2}
        rule = Groupwise(kind=kind, groups=groups, constant=constants.get(kind, 0.0), rounds=3)
        return lambda ops, x: ops.groupwise(x, rule)

    check(bench, function_for, groups * length)


@pytest.mark.parametrize(("parts", "sums"), [(1, 3), (3, 1), (3, 3)])
def test_blend(bench, parts, sums):
    def function(ops, x):
        residual = ops.columns(x, 0, 37 * sums) if parts > 1 else None
        weights = ops.columns(x, 1, 1 + parts * sums)
        return ops.blend(weights, ops.columns(x, 0, 37 * parts), parts, residual)

    check(bench, lambda own: function, 111)


@pytest.mark.parametrize("groups", [1, 3])
def test_join(bench, groups):
    check(bench, lambda own: lambda ops, x: ops.join(x, ops.columns(x, 1, 7), groups=groups), 57)


@pytest.mark.parametrize(
    "rotation",
    [
        Rotation(Rope(10, 50.0), heads=3),
        Rotation(Rope(6, 50.0).lagging(3), heads=3, start=12, interleaved=True, backwards=True),
    ],
    ids=["halves", "neighbours"],
)
def test_rotate(bench, rotation):
    check(bench, lambda own: lambda ops, x: ops.rotate(x, rotation), 54)


def test_a_matrix_for_each_head(bench):
    def function_for(own):
        matrix = own.matrix(normal(3 * 21, 37), experts=3, by_heads=True)
        return lambda ops, x: ops.linear(x, matrix)

    check(bench, function_for, 111)


def test_rows_from_the_host(bench):
    class Squares:
        width = 3

        def at(self, positions, tokens):
            return (positions[:, None] * np.arange(3)).astype(np.float32)

    check(bench, lambda own: lambda ops, x, rows=Squares(): ops.join(x, ops.from_host(rows)), 4)  # noqa: B008
