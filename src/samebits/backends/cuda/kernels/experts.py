"""Mixtures of experts. Nothing here tells the host who chose what, so a graph can hold it."""

import torch
import triton
import triton.language as tl

from ....util.integers import ceil_div
from ...specs import Mixture
from ..runtime.device import Device
from ..runtime.jit import kernel, power_of_two, put
from .functions import sigmoid, softplus
from .matmul import Picks
from .ranking import LOWEST, sort_key_of
from .rowwise import ELEMENTS


def route(
    device: Device, logits: torch.Tensor, mixture: Mixture, merits: torch.Tensor | None
) -> tuple[Picks, torch.Tensor]:
    """Choose each row's experts, and return the picks and their weights.

    A row's picks are ranked by expert id.
    """
    rows, experts = logits.shape
    ranks, numbers = (device.empty(experts, rows, dtype=torch.int32) for _ in range(2))
    weights = device.empty(rows, mixture.top_k, dtype=torch.float32)
    lanes = power_of_two(experts)
    together = max(ELEMENTS // 4 // lanes, 1)
    device.launch(
        choose_experts,
        (ceil_div(rows, together),),
        *(logits, merits, mixture.bias, mixture.scales, ranks, weights, rows),
        WEIGHTING=mixture.weighting,
        GROUPS=mixture.groups,
        TOP_GROUPS=mixture.top_groups,
        EXPERTS=experts,
        TOP_K=mixture.top_k,
        RENORMALISE=mixture.renormalise,
        EPS=float(mixture.sum_eps),
        LANES=lanes,
        ROWS=together,
    )
    counts = device.empty(experts, dtype=torch.int32)
    sizes = {"EXPERTS": experts, "TOP_K": mixture.top_k, "TOGETHER": 16, "ROWS": 128}
    device.launch(list_picks, (ceil_div(experts, 16),), ranks, numbers, counts, rows, **sizes)
    return Picks(numbers, counts, mixture.top_k), weights


def mix(
    device: Device, results: torch.Tensor, weights: torch.Tensor, residual: torch.Tensor | None
) -> torch.Tensor:
    (rows, top_k), width = weights.shape, results.shape[1]
    out = device.empty(rows, width, dtype=results.dtype)
    sizes = {"TOP_K": top_k, "WIDTH": width, "LANES": 128, "ROWS": 16}
    grid = (ceil_div(rows, 16), ceil_div(width, 128))
    device.launch(add_picks, grid, results, weights, residual, out, rows, **sizes)
    return out


@triton.jit
def _without_best(keys: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    for _ in range(COUNT):
        keys = tl.where(keys == tl.max(keys, 1)[:, None], LOWEST, keys)
    return keys


@triton.jit
def _in_best_groups(
    merits: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    """The merits, but -inf outside the best groups. A group's lanes all hold its sort key."""
    group_merits = tl.full(merits.shape, 0, tl.float32)
    for nth in range(GROUPS):
        own = tl.where(group == nth, merits, float("-inf"))
        best = tl.max(own, 1)[:, None]
        others = tl.max(tl.where(own == best, float("-inf"), own), 1)[:, None]
        is_tied = tl.sum((own == best).to(tl.int32), 1)[:, None] > 1
        group_merits = tl.where(group == nth, best + tl.where(is_tied, best, others), group_merits)
    keys = tl.where(group < GROUPS, sort_key_of(group_merits, group), LOWEST)
    return tl.where(_without_best(keys, TOP_GROUPS) == LOWEST, merits, float("-inf"))


@kernel
def choose_experts(
    logits: tl.tensor,
    given_merits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    ranks: tl.tensor,
    weights: tl.tensor,
    rows: tl.int32,
    WEIGHTING: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    EPS: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Write `ranks`, which is [expert, row], with -1 where the row did not choose the expert."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    expert = tl.arange(0, LANES)[None, :]
    exists = expert < EXPERTS
    real = (row < rows) & exists
    merits = tl.load(logits + row * EXPERTS + expert, real, float("-inf"))
    if WEIGHTING == "softmax":
        masses = tl.exp(merits - tl.max(merits, 1)[:, None])
        masses = tl.div_rn(masses, tl.sum(masses, 1)[:, None])
    else:
        masses = sigmoid(merits) if WEIGHTING == "sigmoid" else tl.sqrt_rn(softplus(merits))
        merits = masses + tl.load(bias + expert, exists, 0.0)
        masses += tl.sum(masses, 1)[:, None] * 0.0  # so that any NaN spoils the row
    if TOP_GROUPS < GROUPS:
        merits = _in_best_groups(merits, expert // (EXPERTS // GROUPS), GROUPS, TOP_GROUPS)
    if given_merits is not None:
        merits = tl.load(given_merits + row * EXPERTS + expert, real, float("-inf"))

    left = _without_best(tl.where(exists, sort_key_of(merits, expert), LOWEST), TOP_K)
    chosen = exists & (left == LOWEST)
    if RENORMALISE:
        masses = tl.div_rn(masses, tl.sum(tl.where(chosen, masses, 0.0), 1)[:, None] + EPS)
    if scales is not None:
        masses *= tl.load(scales + expert, exists, 0.0)
    rank = tl.cumsum(chosen.to(tl.int32), 1) - 1
    tl.store(ranks + expert * rows + row, tl.where(chosen, rank, -1), real)
    tl.store(weights + row * TOP_K + rank, masses, real & chosen)


@kernel
def list_picks(
    ranks: tl.tensor,
    numbers: tl.tensor,
    counts: tl.tensor,
    rows: tl.int32,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOGETHER: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    expert = (tl.program_id(0) * TOGETHER + tl.arange(0, TOGETHER))[:, None]
    count, start = tl.full((TOGETHER, 1), 0, tl.int32), 0
    while start < rows:
        row = (start + tl.arange(0, ROWS))[None, :]
        rank = tl.load(ranks + expert * rows + row, (expert < EXPERTS) & (row < rows), -1)
        chose = (rank >= 0).to(tl.int32)
        place = count + tl.cumsum(chose, 1) - 1
        tl.store(numbers + expert * rows + place, row * TOP_K + rank, rank >= 0)
        count += tl.sum(chose, 1)[:, None]
        start += ROWS
    tl.store(counts + expert, count, expert < EXPERTS)


@kernel
def add_picks(
    results: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    lane = (tl.program_id(1) * LANES + tl.arange(0, LANES))[None, :]
    real = (row < rows) & (lane < WIDTH)
    sums = tl.full((ROWS, LANES), 0, tl.float32)
    for rank in range(TOP_K):
        pick = row * TOP_K + rank
        result = tl.load(results + pick * WIDTH + lane, real, 0.0).to(tl.float32)
        sums += result * tl.load(weights + pick, row < rows, 0.0)
    if residual is not None:
        sums += tl.load(residual + row * WIDTH + lane, real, 0.0).to(tl.float32)
    put(out + row * WIDTH + lane, sums, real)
