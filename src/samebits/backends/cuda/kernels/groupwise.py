"""Kernels that work on the equal runs of a row's columns."""

import torch
import triton.language as tl

from ....util.integers import ceil_div
from ...batch import rotations
from ...specs import CLIP_EPS, Groupwise, Rotation
from ..runtime.device import Device
from ..runtime.jit import kernel, power_of_two, put
from ..runtime.layout import DeviceBatch
from .rowwise import ELEMENTS, by_rows, own_elements


def groupwise(device: Device, x: torch.Tensor, rule: Groupwise) -> torch.Tensor:
    """Launch a groupwise computation on a contiguous tensor. The result is float32."""
    (rows, width), length = x.shape, x.shape[1] // rule.groups
    out = device.empty(rows, rule.result_width(width), dtype=torch.float32)
    if rule.kind == "add":
        by_rows(device, blend_runs, out, ELEMENTS, None, x, None, PARTS=rule.groups, LENGTH=length)
    elif rule.kind == "sinkhorn":
        sizes = {"SIZE": length, "LANES": power_of_two(length), "ROWS": 32, "ROUNDS": rule.rounds}
        device.launch(balance, (ceil_div(rows, 32),), x, float(rule.constant), out, rows, **sizes)
    else:
        runs, is_dot = x.view(-1, length), rule.kind == "dot"
        constants = (rule.constant, 0.0) if is_dot else (None, float(rule.constant))
        settings = {"KIND": rule.kind, "EPS": CLIP_EPS}
        by_rows(device, reduce_runs, runs, length, *constants, out, **settings)
    return out


def blend(
    device: Device,
    weights: torch.Tensor,
    x: torch.Tensor,
    parts: int,
    residual: torch.Tensor | None,
) -> torch.Tensor:
    length = x.shape[1] // parts
    out = device.empty(len(x), weights.shape[1] // parts * length, dtype=x.dtype)
    by_rows(device, blend_runs, out, ELEMENTS, weights, x, residual, PARTS=parts, LENGTH=length)
    return out


def join(
    device: Device, parts: list[torch.Tensor], groups: int, dtype: torch.dtype
) -> torch.Tensor:
    out, offset = device.empty(len(parts[0]), sum(x.shape[1] for x in parts), dtype=dtype), 0
    for part in parts:
        length = part.shape[1] // groups
        sizes = {"LENGTH": length, "GAP": out.shape[1] // groups}
        by_rows(device, spread_runs, part, ELEMENTS, out, offset, part.stride(0), **sizes)
        offset += length
    return out


def rotate(device: Device, batch: DeviceBatch, x: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    rope, heads, start, interleaved, backwards = rotation
    out = device.empty(*x.shape, dtype=x.dtype)
    by_rows(
        *(device, turn, out, ELEMENTS, x, x.stride(0), batch.columns[rotations(rope)]),
        DIM=x.shape[1] // heads,
        START=start,
        HALF=rope.dim // 2,
        INTERLEAVED=interleaved,
        DIRECTION=-1.0 if backwards else 1.0,
    )
    return out


@kernel
def blend_runs(
    weights: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    PARTS: tl.constexpr,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, lane, real = own_elements(rows, WIDTH, LANES, ROWS)
    sums = tl.full((ROWS, LANES), 0, tl.float32)
    if residual is not None:
        sums = tl.load(residual + row * WIDTH + lane, real, 0.0).to(tl.float32)
    for part in range(PARTS):
        values = tl.load(x + (row * PARTS + part) * LENGTH + lane % LENGTH, real, 0.0).to(
            tl.float32
        )
        if weights is not None:
            factors = weights + (row * PARTS + part) * (WIDTH // LENGTH) + lane // LENGTH
            values *= tl.load(factors, real, 0.0)
        sums += values
    put(out + row * WIDTH + lane, sums, real)


@kernel
def reduce_runs(
    vector: tl.tensor,
    limit: tl.float32,
    out: tl.tensor,
    x: tl.tensor,
    rows: tl.int32,
    KIND: tl.constexpr,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A dot product, a clip or a softmax. Each run counts as a row."""
    row, lane, real = own_elements(rows, WIDTH, LANES, ROWS)
    values = tl.load(x + row * WIDTH + lane, real, 0.0).to(tl.float32)
    if KIND == "dot":
        products = values * tl.load(vector + lane, lane < WIDTH, 0.0)
        tl.store(out + row, tl.sum(products, 1)[:, None], row < rows)
    else:
        if KIND == "clip":
            length = tl.sqrt_rn(tl.sum(values * values, 1))[:, None]
            values *= tl.minimum(tl.div_rn(limit, length + EPS), 1.0)
        else:
            values = tl.where(lane < WIDTH, values, float("-inf"))
            values = tl.exp(values - tl.max(values, 1)[:, None])
            values = tl.div_rn(values, tl.sum(values, 1)[:, None])
        tl.store(out + row * WIDTH + lane, values, real)


@kernel
def balance(
    x: tl.tensor,
    eps: tl.float32,
    out: tl.tensor,
    rows: tl.int32,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None, None]
    line, lane = tl.arange(0, LANES)[None, :, None], tl.arange(0, LANES)[None, None, :]
    at, real = (row * SIZE + line) * SIZE + lane, (row < rows) & (line < SIZE) & (lane < SIZE)
    values = tl.where(lane < SIZE, tl.load(x + at, real, 0.0).to(tl.float32), float("-inf"))
    values = tl.exp(values - tl.max(values, 2)[:, :, None])
    values = tl.where(real, tl.div_rn(values, tl.sum(values, 2)[:, :, None]) + eps, 0.0)
    values = tl.div_rn(values, tl.sum(values, 1)[:, None, :] + eps)
    for _ in range(ROUNDS - 1):
        values = tl.div_rn(values, tl.sum(values, 2)[:, :, None] + eps)
        values = tl.div_rn(values, tl.sum(values, 1)[:, None, :] + eps)
    tl.store(out + at, values, real)


@kernel
def spread_runs(
    out: tl.tensor,
    offset: tl.int32,
    x_stride: tl.int32,
    x: tl.tensor,
    rows: tl.int32,
    LENGTH: tl.constexpr,
    GAP: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, lane, real = own_elements(rows, WIDTH, LANES, ROWS)
    values = tl.load(x + row * x_stride + lane, real, 0.0).to(tl.float32)
    run = row * (WIDTH // LENGTH) + lane // LENGTH
    put(out + run * GAP + offset + lane % LENGTH, values, real)


@kernel
def turn(
    x: tl.tensor,
    x_stride: tl.int32,
    cos_sin: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    DIM: tl.constexpr,
    START: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    DIRECTION: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, lane, real = own_elements(rows, WIDTH, LANES, ROWS)
    place = lane % DIM - START
    turns = real & (place >= 0) & (place < 2 * HALF)
    if INTERLEAVED:
        pair, is_low = place // 2, place % 2 == 0
        other = tl.where(is_low, lane + 1, lane - 1)
    else:
        pair, is_low = place % HALF, place < HALF
        other = tl.where(is_low, lane + HALF, lane - HALF)
    values = tl.load(x + row * x_stride + lane, real, 0.0).to(tl.float32)
    partners = tl.load(x + row * x_stride + other, turns, 0.0).to(tl.float32)
    angles = cos_sin + row * (2 * HALF) + pair
    cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + HALF, turns, 0.0) * DIRECTION
    put(out + row * WIDTH + lane, values * cos + partners * tl.where(is_low, -sin, sin), real)
