"""Convolution and recurrence. A state is the same float32 in a slot as between two rows."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ....util.integers import ceil_div
from ...batch import STATE_BASE, STATE_IN, STATE_OUT
from ...specs import STATE_COLUMNS, UNIT_LENGTH_EPS, Convolution, Recurrence, padded_for_state
from ..runtime.device import Device
from ..runtime.jit import kernel, power_of_two, put
from ..runtime.layout import FIRST_ROWS, SPANS, DeviceBatch
from .functions import clamp, sigmoid, silu, softplus
from .rowwise import inverse_root

ROWS, LANES = 16, 128  # in one program of a convolution


class Slots(NamedTuple):
    states: torch.Tensor  # starts at this layer's part of the first slot
    size: int
    sources: torch.Tensor  # each row's starting slot
    targets: torch.Tensor
    bases: torch.Tensor

    @classmethod
    def of(cls, states: torch.Tensor, offset: int, batch: DeviceBatch) -> "Slots":
        columns = (batch.columns[x] for x in (STATE_IN, STATE_OUT, STATE_BASE))
        return cls(states[:, offset:], states.shape[1], *columns)


def convolve(
    device: Device,
    batch: DeviceBatch,
    slots: Slots,
    layer: Convolution,
    x: torch.Tensor,
    own_taps: torch.Tensor | None,
) -> torch.Tensor:
    out = device.empty(*x.shape, dtype=x.dtype)
    device.launch(
        convolve_rows,
        (ceil_div(len(x), ROWS), ceil_div(layer.width, LANES)),
        *(*slots, batch.columns[FIRST_ROWS], x, x.stride(0), layer.weight, layer.bias),
        *(own_taps, out, len(x)),
        RUNS=1 if own_taps is None else own_taps.shape[1] // layer.taps,
        DILATION=layer.dilation,
        WIDTH=layer.width,
        PADDED=padded_for_state(layer.width),
        TAPS=layer.taps,
        SILU=layer.silu,
        ROWS=ROWS,
        LANES=LANES,
    )
    return out


def scan(
    device: Device,
    batch: DeviceBatch,
    slots: Slots,
    layer: Recurrence,
    *inputs: torch.Tensor,
) -> torch.Tensor:
    """Launch a recurrence. The inputs are the queries, keys, values, steps and beta."""
    out = device.empty(len(inputs[0]), layer.heads * layer.value_dim, dtype=inputs[0].dtype)
    heads, columns = 1, STATE_COLUMNS
    if device.interpreted:  # the interpreter's time grows with the program count
        heads, columns = power_of_two(layer.heads), power_of_two(layer.value_dim)
    device.launch(
        scan_spans,
        (batch.capacity.tiles, ceil_div(layer.heads, heads), ceil_div(layer.value_dim, columns)),
        *(*slots, batch.columns[SPANS]),
        *(argument for x in inputs for argument in (x, x.stride(0))),
        *(layer.rates, layer.step_bias, layer.skips, *map(float, layer.step_limits), out),
        HEADS=layer.heads,
        SHARERS=layer.heads // layer.key_heads,
        KEY_DIM=layer.key_dim,
        VALUE_DIM=layer.value_dim,
        PADDED=padded_for_state(layer.value_dim),
        DELTA_RULE=layer.delta_rule,
        EPS=UNIT_LENGTH_EPS,
        TOGETHER=heads,
        KEY_LANES=power_of_two(layer.key_dim),
        COLUMNS=columns,
    )
    return out


@kernel
def convolve_rows(
    states: tl.tensor,
    slot_size: tl.int32,
    sources: tl.tensor,
    targets: tl.tensor,
    bases: tl.tensor,
    first_rows: tl.tensor,
    x: tl.tensor,
    x_stride: tl.int32,
    weight: tl.tensor,
    bias: tl.tensor,
    own_taps: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    RUNS: tl.constexpr,
    DILATION: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Convolve rows in parallel.

    The inputs before a row's span come from the span's starting state.
    """
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    lane = (tl.program_id(1) * LANES + tl.arange(0, LANES))[None, :]
    real = (row < rows) & (lane < WIDTH)
    first = tl.load(first_rows + row, row < rows, 0)
    source = tl.load(sources + row, row < rows, -1).to(tl.int64)
    target = tl.load(targets + row, row < rows, -1).to(tl.int64)
    sums = tl.full((ROWS, LANES), 0, tl.float32)
    REACH: tl.constexpr = (TAPS - 1) * DILATION
    own_states = states + tl.load(bases + row, row < rows, 0) + lane
    for place in tl.static_range(REACH + 1):
        seen = row - (REACH - place)
        in_span = tl.load(x + seen * x_stride + lane, real & (seen >= first), 0.0).to(tl.float32)
        kept = own_states + source * slot_size + (seen - first + REACH) * PADDED
        earlier = tl.load(kept, real & (seen < first) & (source >= 0), 0.0)
        values = tl.where(seen >= first, in_span, earlier)
        if place % DILATION == 0:
            sums += values * tl.load(weight + place // DILATION * WIDTH + lane, lane < WIDTH, 0.0)
            if own_taps is not None:
                own = own_taps + (row * TAPS + place // DILATION) * RUNS + lane // (WIDTH // RUNS)
                sums += values * tl.load(own, real, 0.0)
        if place > 0:
            fresh = own_states + target * slot_size + (place - 1) * PADDED
            tl.store(fresh, values, real & (target >= 0))
    sums += tl.load(bias + lane, lane < WIDTH, 0.0)
    put(out + row * WIDTH + lane, silu(sums) if SILU else sums, real)


@triton.jit
def _over_keys(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1)[:, None, :]


@kernel
def scan_spans(
    states: tl.tensor,
    slot_size: tl.int32,
    sources: tl.tensor,
    targets: tl.tensor,
    bases: tl.tensor,
    spans: tl.tensor,
    q: tl.tensor,
    q_stride: tl.int32,
    k: tl.tensor,
    k_stride: tl.int32,
    v: tl.tensor,
    v_stride: tl.int32,
    steps: tl.tensor,
    steps_stride: tl.int32,
    beta: tl.tensor,
    beta_stride: tl.int32,
    rates: tl.tensor,
    step_bias: tl.tensor,
    skips: tl.tensor,
    least_step: tl.float32,
    most_step: tl.float32,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SHARERS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    DELTA_RULE: tl.constexpr,
    EPS: tl.constexpr,
    TOGETHER: tl.constexpr,
    KEY_LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Scan spans.

    Each program takes some columns of some heads' states, [head, key, value], through one span.
    """
    row = tl.load(spans + 2 * tl.program_id(0)).to(tl.int64)
    stop = row + tl.load(spans + 2 * tl.program_id(0) + 1)
    if row == stop:
        return
    head = (tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER))[:, None, None]
    key_lane = tl.arange(0, KEY_LANES)[None, :, None]
    column = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, None, :]
    real_head = head < HEADS
    real_key, real_value = real_head & (key_lane < KEY_DIM), real_head & (column < VALUE_DIM)
    of_key, of_value = head // SHARERS * KEY_DIM + key_lane, head * VALUE_DIM + column
    state_at = states + tl.load(bases + row) + (head * KEY_DIM + key_lane) * PADDED + column
    real = real_key & real_value
    if rates is not None:
        rate = tl.load(rates + head, real_head, 0.0)
        bias = tl.load(step_bias + head, real_head, 0.0)

    source = tl.load(sources + row).to(tl.int64)
    state = tl.full((TOGETHER, KEY_LANES, COLUMNS), 0, tl.float32)
    if source >= 0:
        state = tl.load(state_at + source * slot_size, real, 0.0)
    while row < stop:
        query = tl.load(q + row * q_stride + of_key, real_key, 0.0).to(tl.float32)
        key = tl.load(k + row * k_stride + of_key, real_key, 0.0).to(tl.float32)
        value = tl.load(v + row * v_stride + of_value, real_value, 0.0).to(tl.float32)
        if rates is None:
            state *= tl.exp(
                tl.load(steps + row * steps_stride + of_key, real_key, 0.0).to(tl.float32)
            )
        else:
            step = tl.load(steps + row * steps_stride + head, real_head, 0.0).to(tl.float32)
            step = clamp(softplus(step + bias), least_step, most_step)
            state *= tl.exp(step * rate)
        if DELTA_RULE:
            query *= inverse_root(_over_keys(query * query) + EPS) * KEY_DIM**-0.5
            key *= inverse_root(_over_keys(key * key) + EPS)
            share = tl.load(beta + row * beta_stride + head, real_head, 0.0).to(tl.float32)
            update = (value - _over_keys(state * key)) * sigmoid(share)
        else:
            update = value * step
        state += key * update
        mixed = _over_keys(state * query)
        if skips is not None:
            mixed += value * tl.load(skips + head, real_head, 0.0)
        put(out + row * (HEADS * VALUE_DIM) + of_value, mixed, real_value)
        target = tl.load(targets + row).to(tl.int64)
        if target >= 0:
            tl.store(state_at + target * slot_size, state, real)
        row += 1
