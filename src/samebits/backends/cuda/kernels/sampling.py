"""Keyed sampling on the device, with the CPU back end's noise.

Gumbel-max is run as a race: a token's speed is its weight over an exponential time from its own
keyed hash, and the fastest wins. Top-k and top-p both raise a floor on who may enter.
"""

from collections import abc

import numpy as np
import torch
import triton
import triton.language as tl

from ....util.integers import ceil_div
from ... import draws as shared
from ...draws import Draw, pack_draws
from ...specs import Array
from ..runtime.jit import kernel
from ..runtime.queue import LazyTensor, Queue
from .ranking import (
    HIGHEST,
    LOWEST,
    best_below,
    floor_of_best,
    read,
    row_options,
    sort_key_of,
    token_of,
)

MASS = tl.constexpr(shared.MASS)
KEY, TOP_K, INTEGERS = map(tl.constexpr, (shared.KEY, shared.TOP_K, shared.INTEGERS))
TEMPERATURE, TOP_P = tl.constexpr(shared.TEMPERATURE), tl.constexpr(shared.TOP_P)
MIN_P, REALS = tl.constexpr(shared.MIN_P), tl.constexpr(shared.REALS)
NOT_FINITE, NO_CHOICE = tl.constexpr(shared.NOT_FINITE), tl.constexpr(shared.NO_CHOICE)
EDIT_LANES, MASK_LANES = 256, 1024


def sample(queue: Queue, logits: LazyTensor, vocab: int, draws: abc.Sequence[Draw]) -> list[int]:
    device = queue.device
    if any(draw.edits is not None or draw.allowed is not None for draw in draws):
        logits = _filtered_copy(queue, logits, vocab, draws)

    def work(integers: torch.Tensor, reals: torch.Tensor) -> torch.Tensor:
        tokens = device.empty(len(draws), dtype=torch.int32)
        options = row_options(vocab, logits.data.shape[1])
        device.launch(sample_row, (len(draws),), logits.data, integers, reals, tokens, **options)
        return tokens

    return queue.fetch(work, *pack_draws(draws, vocab)).tolist()


def process(queue: Queue, logits: LazyTensor, vocab: int, draws: abc.Sequence[Draw]) -> LazyTensor:
    processed = _filtered_copy(queue, logits, vocab, draws)

    def work(integers: torch.Tensor, reals: torch.Tensor) -> None:
        options = row_options(vocab, processed.data.shape[1])
        queue.device.launch(process_row, (len(draws),), processed.data, integers, reals, **options)

    queue.add(work, *pack_draws(draws, vocab))
    return processed


def _filtered_copy(
    queue: Queue, logits: LazyTensor, vocab: int, draws: abc.Sequence[Draw]
) -> LazyTensor:
    copy = LazyTensor.made_by(queue, len(draws), lambda: logits.data.clone())
    _edit(queue, copy, draws)
    _mask(queue, copy, vocab, draws)
    return copy


def _edit(queue: Queue, logits: LazyTensor, draws: abc.Sequence[Draw]) -> None:
    given = {row: x.edits for row, x in enumerate(draws) if x.edits is not None and len(x.edits)}
    if not given:
        return
    edits = np.concatenate(list(given.values()))
    rows = np.repeat(list(given), [len(row_edits) for row_edits in given.values()])
    places = rows.astype(np.int64) << 32 | edits["token"]
    order = np.argsort(places, kind="stable")

    def work(*arrays: torch.Tensor) -> None:
        grid, stride = (ceil_div(len(edits), EDIT_LANES),), logits.data.shape[1]
        arguments = (logits.data, *arrays, len(edits))
        queue.device.launch(edit_logits, grid, *arguments, STRIDE=stride, LANES=EDIT_LANES)

    queue.add(work, places[order], edits["penalty"][order], edits["shift"][order])


def _mask(queue: Queue, logits: LazyTensor, vocab: int, draws: abc.Sequence[Draw]) -> None:
    given = {row: x.allowed for row, x in enumerate(draws) if x.allowed is not None}
    if not given:
        return
    words: Array = np.stack([allowed[: ceil_div(vocab, 32)] for allowed in given.values()])

    def work(*arrays: torch.Tensor) -> None:
        grid = (len(given), ceil_div(vocab, MASK_LANES))
        sizes = {"VOCAB": vocab, "STRIDE": logits.data.shape[1], "LANES": MASK_LANES}
        queue.device.launch(mask_logits, grid, logits.data, *arrays, **sizes)

    queue.add(work, np.array(list(given), np.int64), words.view(np.int32))


@kernel
def edit_logits(
    logits: tl.tensor,
    places: tl.tensor,
    penalties: tl.tensor,
    shifts: tl.tensor,
    count: tl.int32,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Apply edits to logits.

    One logit's edits are adjacent, and the first one's lane applies them all in order.
    """
    edit = tl.program_id(0) * LANES + tl.arange(0, LANES)
    place = tl.load(places + edit, edit < count, -1)
    leads = place != tl.load(places + edit - 1, (edit > 0) & (edit < count), -1)
    logit = logits + (place >> 32) * STRIDE + (place & 0x7FFFFFFF)
    value = tl.load(logit, leads, 0.0)
    going = leads
    while tl.max(going.to(tl.int32), 0) > 0:
        penalty, shift = tl.load(penalties + edit, going, 1.0), tl.load(shifts + edit, going, 0.0)
        value = tl.where(value > 0, tl.div_rn(value, penalty), value * penalty) + shift
        edit += 1
        going = going & (tl.load(places + edit, edit < count, -1) == place)
    tl.store(logit, value, leads)


@kernel
def mask_logits(
    logits: tl.tensor,
    rows: tl.tensor,
    words: tl.tensor,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    nth, token = tl.program_id(0), tl.program_id(1) * LANES + tl.arange(0, LANES)
    word = tl.load(words + nth * ((VOCAB + 31) // 32) + (token >> 5), token < VOCAB, -1)
    banned = ((word >> (token & 31)) & 1) == 0
    logit = logits + tl.load(rows + nth) * STRIDE + token
    value = tl.load(logit, banned, 0.0)
    tl.store(logit, float("-inf"), banned & (value == value))  # a NaN must still show


@triton.jit
def scramble(x: tl.tensor) -> tl.tensor:
    x = tl.mul(x ^ (x >> 16), 0x7FEB352D, sanitize_overflow=False)
    x = tl.mul(x ^ (x >> 15), 0x846CA68B, sanitize_overflow=False)
    return x ^ (x >> 16)


@triton.jit
def race_time(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    """-log(1 - u) for a u of 32 bits: always finite, and at least 2**-33."""
    low, high = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    bits = scramble(scramble(tl.add(token.to(tl.uint32), low, sanitize_overflow=False)) ^ high)
    u = (bits.to(tl.float32) + 0.5) * 2.0**-32
    rest = ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    # Small times decide races, and 1 - u would round them away.
    series = u * (1.0 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return tl.where(u < 1 / 32, series, -tl.log(rest))


@triton.jit
def weigh(
    logits: tl.tensor,
    token: tl.tensor,
    reals: tl.tensor,
    peak: tl.tensor,
    floor: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """A token's chance over the best token's; 0 below the floor or below min-p."""
    value, sort_key = read(logits, token, VOCAB)
    weight = tl.exp(tl.div_rn(value - peak, tl.load(reals + TEMPERATURE)))
    return tl.where((sort_key >= floor) & (weight >= tl.load(reals + MIN_P)), weight, 0.0)


@triton.jit
def race(
    logits: tl.tensor,
    key: tl.tensor,
    reals: tl.tensor,
    peak: tl.tensor,
    floor: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    fastest = tl.full((LANES,), LOWEST, tl.int64)
    for start in range(0, VOCAB, LANES):
        token = start + tl.arange(0, LANES)
        speed = tl.div_rn(weigh(logits, token, reals, peak, floor, VOCAB), race_time(key, token))
        fastest = tl.maximum(fastest, sort_key_of(speed, token))
    return token_of(tl.max(fastest, 0))


@triton.jit
def mass_from(
    logits: tl.tensor,
    reals: tl.tensor,
    peak: tl.tensor,
    floor: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    masses = tl.full((LANES,), 0, tl.int64)
    for start in range(0, VOCAB, LANES):
        weight = weigh(logits, start + tl.arange(0, LANES), reals, peak, floor, VOCAB)
        masses += (weight * MASS + 0.5).to(tl.int32)
    return tl.sum(masses, 0).to(tl.float64)


@triton.jit
def has_nan(logits: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    found = tl.full((LANES,), 0, tl.int32)
    for start in range(0, VOCAB, LANES):
        token = start + tl.arange(0, LANES)
        value = tl.load(logits + token, token < VOCAB, 0.0)
        found |= (value != value).to(tl.int32)
    return tl.max(found, 0) > 0


@kernel
def sample_row(
    logits: tl.tensor,
    integers: tl.tensor,
    reals: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * STRIDE
    integers += row * INTEGERS
    reals += row * REALS
    best = token_of(best_below(logits, tl.full((), HIGHEST, tl.int64), VOCAB, LANES))
    peak, winner = read(logits, best, VOCAB)[0], best
    # An infinite peak gives no weights to race with.
    if (tl.load(reals + TEMPERATURE) > 0) & (tl.abs(peak) < float("inf")):
        key, top_k = tl.load(integers + KEY), tl.load(integers + TOP_K).to(tl.int32)
        top_p = tl.load(reals + TOP_P)
        floor = tl.full((), LOWEST, tl.int64)
        if top_k > 0:
            floor = floor_of_best(logits, top_k, VOCAB, LANES)
        winner = race(logits, key, reals, peak, floor, VOCAB, LANES)
        if top_p < 1:
            nucleus = top_p.to(tl.float64) * mass_from(logits, reals, peak, floor, VOCAB, LANES)
            # If the winner lies outside the nucleus, so does everything after it: race the rest.
            outside = winner != best
            while outside:
                floor = read(logits, winner, VOCAB)[1] + 1
                outside = mass_from(logits, reals, peak, floor, VOCAB, LANES) >= nucleus
                if outside:
                    winner = race(logits, key, reals, peak, floor, VOCAB, LANES)
                    outside = winner != best
    winner = tl.where(peak == float("-inf"), NO_CHOICE, winner)
    not_finite = (peak == float("inf")) | has_nan(logits, VOCAB, LANES)
    tl.store(tokens + row, tl.where(not_finite, NOT_FINITE, winner))


@kernel
def process_row(
    logits: tl.tensor,
    integers: tl.tensor,
    reals: tl.tensor,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Turn a row's logits into those that sampling draws from, in place.

    A greedy row is unchanged, and a temperature of 1 changes no bit.
    """
    row = tl.program_id(0).to(tl.int64)
    logits += row * STRIDE
    reals += row * REALS
    best = best_below(logits, tl.full((), HIGHEST, tl.int64), VOCAB, LANES)
    peak, temperature = read(logits, token_of(best), VOCAB)[0], tl.load(reals + TEMPERATURE)
    if (temperature == 0) | (tl.abs(peak) == float("inf")):
        return
    top_k, top_p = tl.load(integers + row * INTEGERS + TOP_K).to(tl.int32), tl.load(reals + TOP_P)
    floor = tl.full((), LOWEST, tl.int64)
    if top_k > 0:
        floor = floor_of_best(logits, top_k, VOCAB, LANES)
    if top_p < 1:
        nucleus = top_p.to(tl.float64) * mass_from(logits, reals, peak, floor, VOCAB, LANES)
        # Bisect for the lowest sort key whose better tokens do not yet fill the nucleus.
        high = best
        while floor < high:
            middle = floor + (high - floor) // 2
            is_inside = mass_from(logits, reals, peak, middle + 1, VOCAB, LANES) < nucleus
            floor, high = tl.where(is_inside, floor, middle + 1), tl.where(is_inside, middle, high)
    truncates = (top_k > 0) | (top_p < 1) | (tl.load(reals + MIN_P) > 0)
    tl.debug_barrier()  # every thread has read what the others now overwrite
    for start in range(0, VOCAB, LANES):
        token = start + tl.arange(0, LANES)
        is_dropped = truncates & (weigh(logits, token, reals, peak, floor, VOCAB) == 0)
        value = tl.load(logits + token, token < VOCAB, 0.0)
        value = tl.where(temperature == 1, value, tl.div_rn(value - peak, temperature))
        value = tl.where(is_dropped & (value == value), float("-inf"), value)
        tl.store(logits + token, value, token < VOCAB)
