from dataclasses import replace

import numpy as np
import pytest
from support.checkpoints import BF16
from support.ops import cpu_bench, normal, on_a_grid

from samebits.backends.specs import CappedSwiglu, ClampedSwiglu, Mixture

RULES = {
    "softmax over all": {"count": 19, "top_k": 3, "renormalise": False},
    "one": {"count": 2, "top_k": 1},
    "every expert": {"count": 5, "top_k": 5, "scales": True},
    "sigmoids": {"count": 19, "top_k": 3, "sigmoids": True, "scales": True},
    "sigmoids as they are": {"count": 5, "top_k": 2, "sigmoids": True, "renormalise": False},
    "groups": {
        "count": 12,
        "top_k": 3,
        "sigmoids": True,
        "routing": {"groups": 4, "top_groups": 2},
    },
    "roots": {"count": 7, "top_k": 2, "sigmoids": True, "routing": {"weighting": "root_softplus"}},
    "capped": {"count": 3, "top_k": 2, "activation": CappedSwiglu(0.8, 1.5)},
    "many": {"count": 130, "top_k": 8, "hidden": 33, "inner": 5},
    "clamped": {"count": 6, "top_k": 2, "activation": ClampedSwiglu(1.7, 0.8), "bias": True},
    "deep": {"count": 3, "top_k": 2, "hidden": 531, "inner": 1101, "activation": "gelu_tanh"},
}


def mixture_of(
    bench, count, top_k, hidden=100, inner=77, activation="silu", bias=False, scales=False, **others
):
    renormalise, sigmoids = others.pop("renormalise", True), others.pop("sigmoids", False)
    routing = {"weighting": "sigmoid" if sigmoids else "softmax"} | others.pop("routing", {})

    def matrix(outputs, inputs, **spec):
        weight = normal(count * outputs, inputs) / inputs**0.5
        if bits := others.get("bits"):
            weight = on_a_grid(weight, -bits) / 8
        biases = normal(len(weight)) if bias else None
        return bench.matrix(weight, biases, experts=count, **spec, **others)

    return Mixture(
        up=matrix(2 * inner, hidden, activation=activation, gated=True),
        down=matrix(hidden, inner),
        top_k=top_k,
        renormalise=renormalise,
        scales=bench.backend.vector(normal(count)) if scales else None,
        bias=bench.backend.vector(normal(count, seed=1) / 4) if sigmoids else None,
        **routing,
    )


def mix(bench, mixture, rows=slice(None), logits=None):
    spec = mixture.up.spec
    x, residual = (normal(70, spec.inputs, seed=seed) for seed in range(2))
    logits = normal(70, spec.experts) if logits is None else logits
    inputs = (x[rows], logits[rows], residual[rows])
    return bench.run(lambda ops, x, logits, y: ops.experts(x, logits, mixture, y), *inputs)


def check(bench, error=0, **rule):
    whole = bench.assert_conforms(lambda own: mix(own, mixture_of(own, **rule)), error)
    mixture = mixture_of(bench, **rule)
    for count in (1, 2, 7, 33):
        rows = slice(count, 2 * count)
        assert mix(bench, mixture, rows).tobytes() == whole[rows].tobytes()


@pytest.mark.parametrize("rule", RULES)
def test_experts(bench, rule):
    check(bench, **RULES[rule])


@pytest.mark.parametrize("rule", ["clamped", "deep"])
@pytest.mark.parametrize(
    ("dtype", "bits", "error"),
    [(BF16, None, 0), (np.float16, None, 0), (BF16, 8, 1e-3), ("f", 4, 0.05)],
)
def test_every_weight_type_of_the_cpu(rule, dtype, bits, error):
    """Weights lie on the grid, so the error is that of rounding the activations."""
    check(cpu_bench(), error, dtype=dtype, bits=bits, **RULES[rule])


def test_ties_go_to_the_lowest_id(bench):
    mixture, tied = mixture_of(bench, 6, 2), np.tile([0.0, 3, -1, 3, 3, 3], (70, 1))
    untied = tied - [0, 0, 0, 0, 99, 99]
    assert (mix(bench, mixture, logits=tied) == mix(bench, mixture, logits=untied)).all()


def test_a_logit_that_is_nan_spoils_its_own_row_and_no_other(bench):
    mixture, logits = mixture_of(bench, 6, 2), normal(70, 6)
    clean = mix(bench, mixture, logits=logits)
    logits[3, 5] = np.nan
    found = mix(bench, mixture, logits=logits)
    assert np.isnan(found[3]).all() and (np.delete(found, 3, 0) == np.delete(clean, 3, 0)).all()


@pytest.mark.parametrize("bits", [None, 4])
def test_the_cpu_uses_no_expert_that_nobody_chose(bits):
    bench, logits = cpu_bench(), normal(70, 6) - [0, 99, 0, 99, 99, 0]
    mixture = mixture_of(bench, 6, 2, bits=bits)
    clean = mix(bench, mixture, logits=logits)
    for weight in (mixture.up, mixture.down):
        experts = weight.storage.data.view(np.uint8).reshape(6, -1)
        experts[[1, 3, 4]] = 0xFF  # NaN, as a weight or a scale
    assert (mix(bench, mixture, logits=logits) == clean).all()


def test_tied_groups_go_to_the_lowest_id(bench):
    def mixed(logits):
        routing = {"groups": 4, "top_groups": 1, "bias": bench.backend.vector(np.zeros(8))}
        mixture = replace(mixture_of(bench, 8, 2, sigmoids=True), **routing)
        return mix(bench, mixture, slice(1), np.array([logits], np.float32))

    tied = mixed([0, 0, 1, 2, 2, 1, 1, 2])
    assert (tied == mixed([0, 0, 1, 2, 0, 0, 0, 0])).all()
    assert (tied != mixed([0, 0, 0, 0, 2, 1, 0, 0])).any()
