"""Convolution and recurrence. Slots start as NaN, so reading an unwritten one shows."""

import numpy as np
import pytest
from support.ops import Span, normal

from samebits.backends.specs import Convolution, Recurrence
from samebits.layers.recurrent import split

LENGTH = 41


def convolution(bench, width, taps, silu=True, dilation=1, own_runs=0):
    weight, bias = map(bench.backend.vector, (normal(taps * width), normal(width, seed=1)))
    sizes = {"width": width, "taps": taps, "dilation": dilation}
    layer = Convolution(weight=weight, bias=bias, silu=silu, **sizes)

    def function(ops, x):
        own_taps = ops.columns(x, 1, 1 + taps * own_runs) if own_runs else None
        return ops.convolve(ops.columns(x, 3, 3 + width), layer, own_taps)

    return function, width + 5


def kimis_rule(bench, heads, dim):
    sizes = {"heads": heads, "key_heads": heads, "key_dim": dim, "value_dim": dim}
    layer = Recurrence(**sizes, rates=None, step_bias=None, delta_rule=True)

    def function(ops, x):
        *inputs, decays, beta = split(ops, x, *[heads * dim] * 4, heads)
        return ops.scan(*inputs, ops.pointwise("sigmoid", decays, constant=-0.5), beta, layer)

    return function, heads * (4 * dim + 1)


def recurrence(bench, heads, key_heads, key_dim, value_dim, delta_rule, rate=0.2, **others):
    vector = bench.backend.vector
    layer = Recurrence(
        heads=heads,
        key_heads=key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        rates=vector(-rate * abs(normal(heads))),
        step_bias=vector(4 * normal(heads, seed=1)),
        delta_rule=delta_rule,
        skips=None if delta_rule else vector(normal(heads, seed=2)),
        **others,
    )
    widths = (key_heads * key_dim, key_heads * key_dim, heads * value_dim, heads, heads)

    def function(ops, x):
        *inputs, beta = split(ops, x, *widths)
        return ops.scan(*inputs, beta if delta_rule else None, layer)

    return function, sum(widths)


LAYERS = {
    "four taps": lambda bench: convolution(bench, 100, 4),
    "three taps, unactivated": lambda bench: convolution(bench, 7, 3, silu=False),
    "dilated": lambda bench: convolution(bench, 37, 4, dilation=3),
    "a row's own taps": lambda bench: convolution(bench, 42, 4, silu=False, own_runs=2),
    "a decay for each dimension": lambda bench: kimis_rule(bench, 3, 21),
    "the delta rule": lambda bench: recurrence(bench, 6, 2, 21, 37, True),
    "released heads": lambda bench: recurrence(bench, 2, 2, 128, 128, True),
    "many small heads that forget at once": lambda x: recurrence(x, 19, 1, 3, 5, True, rate=90),
    "Mamba-2": lambda bench: recurrence(bench, 4, 2, 19, 50, False),
    "limited steps": lambda bench: recurrence(bench, 17, 1, 16, 16, False, step_limits=(0.3, 1)),
}


def in_chunks(bench, name, size):
    """Two sequences side by side. Each chunk starts from the state of the last row but one of the
    chunk before, as after a rejected draft.
    """
    function, width = LAYERS[name](bench)
    stage, x = bench.stage(function, width), normal(2, LENGTH, width)
    found = {}
    for step, start in enumerate(range(0, LENGTH, size)):
        rows = range(start, min(start + size + 1, LENGTH))
        spans = [
            Span(
                rows,
                state_in=2 * seq + step % 2 if start else -1,
                states_out={start + size - 1: 2 * seq + (step + 1) % 2, start + size: 4 + seq},
            )
            for seq in range(2)
        ]
        places = [(seq, row) for seq in range(2) for row in rows]
        results = stage(np.stack([x[place] for place in places]), spans=spans)
        found |= zip(places, results, strict=True)
    return np.stack([found[place] for place in sorted(found)])


@pytest.mark.parametrize("name", LAYERS)
def test_any_chunks_give_the_bits_of_one_span(bench, name):
    found = bench.assert_conforms(lambda own: in_chunks(own, name, 17))
    for size in (1, 2, LENGTH):
        assert (in_chunks(bench, name, size) == found).all()
