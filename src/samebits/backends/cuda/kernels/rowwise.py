"""Kernels that treat each row on its own. How many rows share a program depends on the width."""

from typing import Any

import torch
import triton
import triton.language as tl

from ...ops import Norm
from ..runtime.device import Device
from ..runtime.jit import ceil_div, kernel, power_of_two, put

ELEMENTS = 2048  # in one program, unless a row has more


def norm(
    device: Device, x: torch.Tensor, spec: Norm, residual: torch.Tensor | None
) -> torch.Tensor:
    out = device.empty(*x.shape, dtype=x.dtype)
    _by_rows(device, normalise, out, x, spec.weight, residual, float(spec.eps))
    return out


def copy_rows(
    device: Device,
    x: torch.Tensor,
    indices: torch.Tensor | None,
    dtype: torch.dtype,
    scale: float = 1.0,
) -> torch.Tensor:
    """Without indices, every row."""
    out = device.empty(len(x if indices is None else indices), x.shape[1], dtype=dtype)
    _by_rows(device, take_rows, out, x, indices, float(scale), STRIDE=x.stride(0))
    return out


def _by_rows(
    device: Device, function: Any, out: torch.Tensor, *arguments: Any, **named: int
) -> None:
    rows, width = out.shape
    lanes = power_of_two(width)
    together = max(ELEMENTS // lanes, 1)
    shape = {"WIDTH": width, "LANES": lanes, "ROWS": together, "num_warps": 8}
    device.launch(function, (ceil_div(rows, together),), *arguments, out, rows, **shape, **named)


@triton.jit
def inverse_rms(squares: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.div_rn(1.0, tl.sqrt_rn(tl.sum(squares, 1)[:, None] * (1.0 / WIDTH) + eps))


@kernel
def normalise(
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    eps: tl.float32,
    out: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    at, real = row * WIDTH + lane, (row < rows) & (lane < WIDTH)
    values = tl.load(x + at, real, 0.0).to(tl.float32)
    scales = tl.load(weight + lane, lane < WIDTH, 0.0)
    values = values * inverse_rms(values * values, eps, WIDTH) * scales
    if residual is not None:
        values += tl.load(residual + at, real, 0.0).to(tl.float32)
    put(out + at, values, real)


@kernel
def take_rows(
    table: tl.tensor,
    indices: tl.tensor,
    scale: tl.float32,
    out: tl.tensor,
    rows: tl.int32,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    real = (row < rows) & (lane < WIDTH)
    source = row
    if indices is not None:
        source = tl.load(indices + row, row < rows, 0).to(tl.int64)
    values = tl.load(table + source * STRIDE + lane, real, 0.0).to(tl.float32)
    put(out + row * WIDTH + lane, values * scale, real)
