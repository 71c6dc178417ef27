"""Matrix products, with the bias, activation and residual applied to the float32 sums.

An output is one chain along K, in steps that the type alone fixes. K is never split. Tiles divide
the outputs, and none has under 64 rows: Triton would give a shorter one another family of
tensor-core instructions, which nothing obliges to round alike.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl

from ...ops import MatrixSpec
from ..runtime.device import Device
from ..runtime.jit import ceil_div, kernel, power_of_two, put


@dataclass(frozen=True)
class Weight:
    spec: MatrixSpec
    data: torch.Tensor  # [outputs, inputs]; if gated, the rows of the two halves alternate
    bias: torch.Tensor | None  # float32, in the same order


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int  # steps along K that are in shared memory at once


# Largest first. The narrow ones spread a few rows' weights over the whole chip.
TILES = [Tile(128, 128, 8, 3), Tile(64, 64, 4, 3), Tile(64, 32, 4, 4), Tile(64, 16, 4, 6)]
FLOAT32_TILE = Tile(64, 64, 4, 2)
STEP, FLOAT32_STEP = 128, 32


def choose_tile(device: Device, rows: int, outputs: int, dtype: torch.dtype) -> Tile:
    """The largest tile that fits in shared memory and leaves few processors idle."""
    if device.interpreted:
        return Tile(64, min(power_of_two(outputs, 16), 512), 4, 1)  # its time goes by programs
    if dtype == torch.float32:
        return FLOAT32_TILE
    for tile in TILES:
        room = device.shared_bytes // ((tile.rows + tile.columns) * STEP * dtype.itemsize)
        programs = ceil_div(rows, tile.rows) * ceil_div(outputs, tile.columns)
        if room >= 2 and tile.rows < 2 * max(rows, 64) and programs >= 0.9 * device.processors:
            break
    return tile._replace(stages=min(tile.stages, room))


def linear(
    device: Device,
    x: torch.Tensor,
    weight: Weight,
    residual: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    rows, (outputs, inputs) = len(x), weight.data.shape
    out = device.empty(rows, weight.spec.width, dtype=dtype)
    tile = choose_tile(device, rows, outputs, x.dtype)
    device.launch(
        multiply,
        (ceil_div(rows, tile.rows), ceil_div(outputs, tile.columns)),
        *(x, weight.data, weight.bias, residual, out, rows),
        OUTPUTS=outputs,
        INPUTS=inputs,
        ACTIVATION=weight.spec.activation,
        GATED=weight.spec.gated,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        K_STEP=FLOAT32_STEP if x.dtype == torch.float32 else STEP,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@kernel
def multiply(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    K_STEP: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    k = tl.arange(0, K_STEP)
    real_row, real_column = row < rows, column < OUTPUTS
    left, right = x + row * INPUTS + k[None, :], weight + column * INPUTS + k[:, None]
    sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for start in range(0, INPUTS, K_STEP):
        if INPUTS % K_STEP == 0:
            a = tl.load(left + start, real_row, 0.0)
            b = tl.load(right + start, real_column, 0.0)
        else:
            a = tl.load(left + start, real_row & (k[None, :] < INPUTS - start), 0.0)
            b = tl.load(right + start, real_column & (k[:, None] < INPUTS - start), 0.0)
        sums = tl.dot(a, b.to(a.dtype), sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + column, real_column, 0.0)
    if GATED:
        values, multipliers = tl.split(tl.reshape(sums, (ROWS, COLUMNS // 2, 2)))
        pair = (tl.program_id(1) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2))[None, :]
        at, real = row * (OUTPUTS // 2) + pair, real_row & (pair < OUTPUTS // 2)
    else:
        values = sums
        at, real = row * OUTPUTS + column, real_row & real_column
    if ACTIVATION == "silu":
        values = tl.div_rn(values, 1.0 + tl.exp(-values))
    if GATED:
        values *= multipliers
    if residual is not None:
        values += tl.load(residual + at, real, 0.0).to(tl.float32)
    put(out + at, values, real)
