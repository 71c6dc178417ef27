"""A mixture of experts: routing, grouping by expert, and the sum of the experts' products.

A pick is one row's choice of one expert. Picks are sorted by expert, so that an expert's rows lie
together and its weights are read once. A product is the usual chain, and a row adds its picks in
order of expert id, so the other rows change nothing.
"""

import numpy as np

from ...specs import Array, Mixture
from ..runtime.jit import helper
from ..runtime.memory import round_up
from ..runtime.simd import Ptr, as_int32, fma, load, splat, sqrt, store
from ..runtime.threads import share
from .pointwise import softplus, times_sigmoid
from .rowwise import exponentiate

WEIGHTINGS = {"softmax": 0, "sigmoid": 1, "root_softplus": 2}
SOFTMAX, SIGMOID, ROOT_SOFTPLUS = WEIGHTINGS.values()
EXPERTS, TOP_K, RENORMALISE, WEIGHTING, GROUPS, TOP_GROUPS = range(6)  # the entries of `rule`


def scratch_bytes(experts: int) -> int:
    return 4 * 4 * round_up(experts, 16)


def rule_of(mixture: Mixture) -> Array:
    choice = [mixture.up.spec.experts, mixture.top_k, mixture.renormalise]
    groups = [mixture.groups, mixture.top_groups]
    return np.array([*choice, WEIGHTINGS[mixture.weighting], *groups], np.int64)


def route(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    logits: Ptr,
    logits_stride: int,
    given_merits: Ptr,
    merits_stride: int,
    rule: Ptr,
    sum_eps: Ptr,
    scales: Ptr,
    bias: Ptr,
    ids: Ptr,
    weights: Ptr,
    stride: int,
) -> None:
    """Each row's experts in order of id, and their weights. A stride of 0 means no given merits."""
    experts, top_k = rule[EXPERTS], rule[TOP_K]
    padded = (experts + 15) // 16 * 16
    masses, biased, is_chosen = scratch, scratch + padded, as_int32(scratch + 2 * padded)
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        merits = logits + row * logits_stride
        total = exponentiate(merits, experts, masses)
        pick, kept = row * stride, total * np.float32(0)  # NaN, if any logit is
        if rule[WEIGHTING] != SOFTMAX:
            for i in range(0, experts, 16):
                if rule[WEIGHTING] == SIGMOID:
                    store(masses + i, times_sigmoid(splat(1.0), load(merits + i)))
                else:
                    store(masses + i, sqrt(softplus(load(merits + i))))
                store(biased + i, load(masses + i) + load(bias + i))
            merits, total, kept = biased, kept + np.float32(1), kept + sum_eps[0]
            if rule[TOP_GROUPS] < rule[GROUPS]:
                _drop_groups(merits, rule, scratch + 3 * padded, is_chosen)
        if merits_stride:
            merits = given_merits + row * merits_stride
        _choose(merits, experts, top_k, is_chosen)
        for expert in range(experts):
            if is_chosen[expert]:
                ids[pick], kept = expert, kept + masses[expert]
                pick += 1
        for pick in range(row * stride, row * stride + top_k):
            weight = masses[ids[pick]] / (kept if rule[RENORMALISE] else total)
            weights[pick] = weight * scales[ids[pick]]


@helper
def _drop_groups(merits: Ptr, rule: Ptr, group_merits: Ptr, is_chosen: Ptr) -> None:
    size = rule[EXPERTS] // rule[GROUPS]
    for group in range(rule[GROUPS]):
        best = second = np.float32(-np.inf)
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, merits[expert]), max(second, min(best, merits[expert]))
        group_merits[group] = best + second
    _choose(group_merits, rule[GROUPS], rule[TOP_GROUPS], is_chosen)
    for expert in range(rule[EXPERTS]):
        if not is_chosen[expert // size]:
            merits[expert] = -np.inf


@helper
def _choose(merits: Ptr, count: int, top_k: int, is_chosen: Ptr) -> None:
    for expert in range(count):
        is_chosen[expert] = 0
    for _ in range(top_k):
        best = -1
        for expert in range(count):
            if not is_chosen[expert] and (best < 0 or merits[expert] > merits[best]):
                best = expert
        is_chosen[best] = 1


def sort_picks(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    experts: int,
    top_k: int,
    ids: Ptr,
    stride: int,
    starts: Ptr,
    places: Ptr,
    sources: Ptr,
) -> None:
    """Finds where each expert's picks start, each pick's place, and the row at each place."""
    counts = as_int32(scratch)
    for expert in range(experts):
        counts[expert] = 0
    for row in range(rows):
        for pick in range(row * stride, row * stride + top_k):
            places[pick] = counts[ids[pick]]
            counts[ids[pick]] += 1
    starts[0] = 0
    for expert in range(experts):
        starts[expert + 1] = starts[expert] + counts[expert]
    for row in range(rows):
        for pick in range(row * stride, row * stride + top_k):
            places[pick] += starts[ids[pick]]
            sources[places[pick]] = row


def combine(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    top_k: int,
    places: Ptr,
    weights: Ptr,
    picks_stride: int,
    results: Ptr,
    width: int,
    has_residual: int,
    residual: Ptr,
    out: Ptr,
    stride: int,
) -> None:
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        for i in range(0, width, 16):
            total, at = splat(0.0), row * stride + i
            for pick in range(row * picks_stride, row * picks_stride + top_k):
                result = load(results + (places[pick] * stride + i))
                total = fma(splat(weights[pick]), result, total)
            store(out + at, load(residual + at) + total if has_residual else total)
