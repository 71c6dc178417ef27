"""A mixture of experts: routing, grouping by expert, and the sum of the experts' products.

A pick is one row's choice of one expert. Picks are sorted by expert, so that an expert's rows lie
together and its weights are read once. A product is the usual chain, and a row adds its picks in
order of expert id, so the other rows change nothing.
"""

import numpy as np

from ...ops import SIGMOID_SUM_EPS
from ..runtime.jit import helper
from ..runtime.memory import round_up
from ..runtime.simd import (
    Ptr,
    as_int32,
    exp,
    first,
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from ..runtime.threads import share
from .pointwise import times_sigmoid


def scratch_bytes(experts: int) -> int:
    return 4 * 3 * round_up(experts, 16)


def route(
    task: int,
    tasks: int,
    scratch: Ptr,
    rows: int,
    logits: Ptr,
    logits_stride: int,
    experts: int,
    top_k: int,
    renormalise: int,
    scales: Ptr,
    sigmoids: int,
    bias: Ptr,
    ids: Ptr,
    weights: Ptr,
    stride: int,
) -> None:
    """Each row's experts in order of id, and their weights."""
    padded = (experts + 15) // 16 * 16
    masses, biased, is_chosen = scratch, scratch + padded, as_int32(scratch + 2 * padded)
    start, stop = share(task, tasks, rows)
    for row in range(start, stop):
        ranking = logits + row * logits_stride
        total = _exponentiate(ranking, experts, masses)
        pick, kept = row * stride, total * np.float32(0)  # NaN, if any logit is
        if sigmoids:
            for i in range(0, experts, 16):
                store(masses + i, times_sigmoid(splat(1.0), load(ranking + i)))
                store(biased + i, load(masses + i) + load(bias + i))
            ranking, total, kept = biased, kept + np.float32(1), kept + np.float32(SIGMOID_SUM_EPS)
        _choose(ranking, experts, top_k, is_chosen)
        for expert in range(experts):
            if is_chosen[expert]:
                ids[pick], kept = expert, kept + masses[expert]
                pick += 1
        for pick in range(row * stride, row * stride + top_k):
            weight = masses[ids[pick]] / (kept if renormalise else total)
            weights[pick] = weight * scales[ids[pick]]


@helper
def _exponentiate(logits: Ptr, count: int, masses: Ptr) -> float:
    """Write unnormalised softmax weights, and return their sum."""
    top, total = splat(-np.inf), splat(0.0)
    for i in range(0, count, 16):
        top = maximum(first(load(logits + i), count - i, -np.inf), top)
    top = splat(lane_max(top))
    for i in range(0, count, 16):
        mass = first(exp(load(logits + i) - top), count - i, 0.0)
        store(masses + i, mass)
        total = total + mass
    return lane_sum(total)


@helper
def _choose(logits: Ptr, count: int, top_k: int, is_chosen: Ptr) -> None:
    for expert in range(count):
        is_chosen[expert] = 0
    for _ in range(top_k):
        best = -1
        for expert in range(count):
            if not is_chosen[expert] and (best < 0 or logits[expert] > logits[best]):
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
