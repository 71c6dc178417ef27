"""Kernels that treat each row on its own. How many rows share a program depends on the width."""

from typing import Any, get_args

import torch
import triton
import triton.language as tl

from ....util.integers import ceil_div
from ...specs import ByColumn, Constant, MatrixSpec, Norm, Pointwise
from ..runtime.device import Device
from ..runtime.jit import kernel, power_of_two, put
from .functions import sigmoid, silu, softcap, softplus
from .stored import STEP, Stored, depth_of, read_weights

ELEMENTS = 2048  # in one program, unless a norm's row has more


def embed(
    device: Device,
    spec: MatrixSpec,
    table: Stored,
    ids: torch.Tensor,
    dtype: torch.dtype,
    scale: float = 1.0,
) -> torch.Tensor:
    out = device.empty(len(ids), spec.inputs, dtype=dtype)
    stored = {"DEPTH": depth_of(spec.inputs, spec.format), "FORMAT": spec.format}
    by_rows(device, look_up, out, STEP, table, ids, float(scale), **stored)
    return out


def norm(
    device: Device, x: torch.Tensor, spec: Norm, residual: torch.Tensor | None
) -> torch.Tensor:
    out = device.empty(*x.shape, dtype=x.dtype)
    groups = out.view(-1, spec.width // spec.groups)
    arguments = (x, spec.weight, spec.bias, residual, float(spec.eps))
    settings = {"GROUPS": spec.groups, "CENTRED": spec.centred}
    by_rows(device, normalise, groups, spec.width, *arguments, **settings)
    return out


def pointwise(
    device: Device,
    kind: Pointwise,
    x: torch.Tensor,
    y: torch.Tensor | None,
    constant: Constant,
    dtype: torch.dtype,
) -> torch.Tensor:
    out = device.empty(*x.shape, dtype=dtype)
    second = (None, 0, 0) if y is None else (y, y.stride(0), int(y.shape[1] > 1))
    if kind in get_args(ByColumn):
        second, constant = (constant, 0, 1), 0.0
    constants = (constant, 0.0) if isinstance(constant, torch.Tensor) else (None, float(constant))
    by_rows(device, combine, out, ELEMENTS, x, x.stride(0), *second, *constants, KIND=kind)
    return out


def copy(
    device: Device,
    x: torch.Tensor,
    dtype: torch.dtype,
    *,
    rows: torch.Tensor | None = None,
    columns: torch.Tensor | None = None,
) -> torch.Tensor:
    """Copy these rows and columns, by default all of them."""
    out = device.empty(len(x if rows is None else rows), x.shape[1], dtype=dtype)
    by_rows(device, gather, out, ELEMENTS, x, rows, columns, STRIDE=x.stride(0))
    return out


def by_rows(
    device: Device, function: Any, out: torch.Tensor, most: int, *arguments: Any, **named: Any
) -> None:
    """Launch a row-wise kernel, with about `most` columns at most in each program."""
    rows, width = out.shape
    lanes = power_of_two(min(width, most))
    together = max(ELEMENTS // lanes, 1)
    grid = (ceil_div(rows, together), ceil_div(width, lanes))
    shape = {"WIDTH": width, "LANES": lanes, "ROWS": together, "num_warps": 8}
    device.launch(function, grid, *arguments, out, rows, **shape, **named)


@triton.jit
def own_elements(
    rows: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    lane = (tl.program_id(1) * LANES + tl.arange(0, LANES))[None, :]
    return row, lane, (row < rows) & (lane < WIDTH)


@triton.jit
def mean_of(values: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.sum(values, 1)[:, None] * (1.0 / WIDTH)


@triton.jit
def inverse_root(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, tl.sqrt_rn(x))


@kernel
def look_up(
    table: Stored,
    ids: tl.tensor,
    scale: tl.float32,
    out: tl.tensor,
    rows: tl.int32,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, lane, real = own_elements(rows, WIDTH, LANES, ROWS)
    source = tl.load(ids + row, row < rows, -1).to(tl.int64)
    values = read_weights(
        table, source, source >= 0, tl.program_id(1) * LANES, DEPTH, LANES, FORMAT
    )
    put(out + row * WIDTH + lane, values.to(tl.float32) * scale, real)


@kernel
def normalise(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    eps: tl.float32,
    out: tl.tensor,
    rows: tl.int32,
    GROUPS: tl.constexpr,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Normalise rows. Each group of columns counts as a row."""
    row, lane, real = own_elements(rows, WIDTH, LANES, ROWS)
    at, column = row * WIDTH + lane, row % GROUPS * WIDTH + lane
    values = tl.load(x + at, real, 0.0).to(tl.float32)
    if CENTRED:
        values = tl.where(real, values - mean_of(values, WIDTH), 0.0)
    values *= inverse_root(mean_of(values * values, WIDTH) + eps)
    values *= tl.load(weight + column, real, 0.0)
    if bias is not None:
        values += tl.load(bias + column, real, 0.0)
    if residual is not None:
        values += tl.load(residual + at, real, 0.0).to(tl.float32)
    put(out + at, values, real)


@kernel
def combine(
    x: tl.tensor,
    x_stride: tl.int32,
    y: tl.tensor,
    y_stride: tl.int32,
    y_step: tl.int32,
    constants: tl.tensor,
    constant: tl.float32,
    out: tl.tensor,
    rows: tl.int32,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, lane, real = own_elements(rows, WIDTH, LANES, ROWS)
    values = tl.load(x + row * x_stride + lane, real, 0.0).to(tl.float32)
    if y is not None:
        other = tl.load(y + row * y_stride + lane * y_step, real, 0.0).to(tl.float32)
    elif constants is not None:
        other = tl.load(constants)
    else:
        other = constant
    if KIND == "add" or KIND == "shift" or KIND == "shift_columns":
        values += other
    elif KIND == "sigmoid":
        values = sigmoid(values) * other
    elif KIND == "softplus":
        values = softplus(values)
    elif KIND == "signed_root":
        root = tl.sqrt_rn(tl.maximum(tl.abs(values), other))
        values = tl.where(values > 0, root, tl.where(values < 0, -root, values))
    elif KIND == "softcap":
        values = softcap(values, other)
    elif KIND == "sigmoid_gate":
        values *= sigmoid(other)
    elif KIND == "silu_gate":
        values *= silu(other)
    else:
        values *= other
    put(out + row * WIDTH + lane, values, real)


@kernel
def gather(
    x: tl.tensor,
    row_indices: tl.tensor,
    column_indices: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, lane, real = own_elements(rows, WIDTH, LANES, ROWS)
    source, column = row, lane
    if row_indices is not None:
        source = tl.load(row_indices + row, row < rows, 0).to(tl.int64)
    if column_indices is not None:
        column = tl.load(column_indices + lane, lane < WIDTH, 0)
    values = tl.load(x + source * STRIDE + column, real, 0.0)
    put(out + row * WIDTH + lane, values.to(tl.float32), real)
